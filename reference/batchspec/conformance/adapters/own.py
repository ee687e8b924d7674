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
