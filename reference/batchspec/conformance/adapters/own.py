"""The adapter of batchspec's own back ends, which share their names and arguments."""

from typing import Any

from batchspec.conformance.values import plain


class Backend:
    """Presents ``batchspec.reference`` or ``batchspec.fast``, with every call that the vectors make."""

    def __init__(self, library: Any) -> None:
        self.library = library

    def plan_packing(self, lengths: list[int], **options: Any) -> dict[str, Any]:
        plan = self.library.plan_packing(lengths, **options)
        return {"rows": plan.rows(), "ledger": plan.ledger}

    def pack(self, documents: list[Any], write_seq_lengths: bool = False, **options: Any) -> dict[str, Any]:
        examples = [
            document if isinstance(document, dict) else {"input_ids": document} for document in documents
        ]
        names = examples[0] if examples else ["input_ids"]
        columns = {name: [example[name] for example in examples] for name in names}
        plan = self.library.plan_packing([len(ids) for ids in columns["input_ids"]], **options)
        packed = self.library.gather(plan, columns)
        if options.get("strategy") != "wrapped" or write_seq_lengths:
            columns["seq_lengths"] = []
        return {**{name: plain(packed[name]) for name in columns}, "ledger": plan.ledger}

    def collate_sft(self, examples: list[Any], **options: Any) -> dict[str, Any]:
        collator = self.library.SFTCollator(return_tensors="np", **options)
        return {**collator(examples), "ledger": collator.ledger}

    def collate_preference(self, examples: list[Any], **options: Any) -> dict[str, Any]:
        collator = self.library.PreferenceCollator(return_tensors="np", **options)
        return {**collator(examples), "ledger": collator.ledger}

    def gather_rows(self, data: dict[str, Any], **options: Any) -> dict[str, Any]:
        collator = self.library.SFTCollator(return_tensors="np", **options)
        batch = collator.gather_rows(self.library.TokenStore.from_examples(data["examples"]), data["rows"])
        return {**batch, "ledger": collator.ledger}

    def screen(self, examples: list[Any], **options: Any) -> dict[str, Any]:
        kind = self.library.SFTCollator if "input_ids" in examples[0] else self.library.PreferenceCollator
        kept, ledger = kind(return_tensors="np", **options).screen(examples)
        return {"examples": kept, "ledger": ledger}
