"""The adapter of batchspec's own back ends, which share their names and arguments."""

import warnings
from collections.abc import Sequence
from itertools import islice
from types import ModuleType
from typing import Any

from batchspec.conformance.values import plain
from batchspec.spec import BatchSpecWarning, Piece, SourceUsage
from batchspec.spec.results import AnyRows
from batchspec.spec.shapes import JsonObject

_CUT_IS_CHOSEN: JsonObject = {"strategy": "bfd"}  # STEP-10


def _by_piece(shared: Any) -> list[int]:
    """The reference has a list for each row, and the fast back end one array."""
    return [tokens for row in shared for tokens in row] if isinstance(shared, list) else list(shared.tolist())


def _by_source(usage: dict[str, SourceUsage]) -> JsonObject:
    return {
        "tokens": {name: used.tokens for name, used in usage.items()},
        "usage": {name: used._asdict() for name, used in usage.items()},
    }


class Backend:
    """Presents ``batchspec.reference`` or ``batchspec.fast``, with every call that the vectors make."""

    refuses_bad_input = True

    def __init__(self, library: ModuleType, randomness: ModuleType) -> None:
        self.library, self.randomness = library, randomness

    def plan_packing(self, lengths: list[int], **options: object) -> JsonObject:
        plan = self.library.plan_packing(lengths, **options)
        return {"rows": plan.rows(), "ledger": plan.ledger, "lower_bound": plan.lower_bound}

    def plan_micro_batches(self, lengths: list[int], **options: object) -> JsonObject:
        plan = self.library.plan_micro_batches(lengths, **options)
        return {
            "rows": plan.rows(),
            "tokens": plan.tokens,
            "ledger": plan.ledger,
            "lower_bound": plan.lower_bound,
        }

    def restore_order(self, data: JsonObject, **options: object) -> JsonObject:
        return {
            "results": self.library.plan_micro_batches(data["lengths"], **options).restore(data["results"])
        }

    def pack(
        self, documents: Sequence[JsonObject | list[int]], write_seq_lengths: bool = False, **options: object
    ) -> JsonObject:
        examples = [
            document if isinstance(document, dict) else {"input_ids": document} for document in documents
        ]
        names = examples[0] if examples else ["input_ids"]
        columns = {name: [example[name] for example in examples] for name in names}
        plan = self.library.plan_packing([len(ids) for ids in columns["input_ids"]], **options)
        packed = self.library.gather(plan, columns)
        if options.get("strategy") != "wrapped" or write_seq_lengths:
            columns["seq_lengths"] = []
        if "example_weight" in columns:
            columns["seq_weights"] = columns.pop("example_weight")
        return {**{name: plain(packed[name]) for name in columns}, "ledger": plan.ledger}

    def collate_sft(self, examples: list[JsonObject], **options: object) -> JsonObject:
        collator = self.library.SFTCollator(return_tensors="np", **options)
        return {**collator(examples), "ledger": collator.ledger}

    def collate_preference(self, examples: list[JsonObject], **options: object) -> JsonObject:
        collator = self.library.PreferenceCollator(return_tensors="np", **options)
        return {**collator(examples), "ledger": collator.ledger}

    def pack_columns(self, examples: list[JsonObject], **options: Any) -> JsonObject:
        return self.pack(examples, **options)

    pack_weighted = pack_columns
    collate_vision_sft = collate_sft
    collate_reward = collate_unpaired = collate_vision_preference = collate_preference

    def gather_rows(self, data: JsonObject, **options: object) -> JsonObject:
        collator = self.library.SFTCollator(return_tensors="np", **options)
        batch = collator.gather_rows(self.library.TokenStore.from_examples(data["examples"]), data["rows"])
        return {**batch, "ledger": collator.ledger}

    def screen(self, examples: list[JsonObject], **options: object) -> JsonObject:
        kind = self.library.SFTCollator if "input_ids" in examples[0] else self.library.PreferenceCollator
        kept, ledger = kind(return_tensors="np", **options).screen(examples)
        return {"examples": kept, "ledger": ledger}

    def decompose(self, lengths: list[int], **options: object) -> JsonObject:
        plan = self.library.decompose(lengths, **options)
        return {"rows": plan.rows(), "ledger": plan.ledger}

    def dd_steps(self, lengths: list[int], epoch: int = 0, **options: object) -> JsonObject:
        sampler = self.library.DDSampler(lengths, **options)
        sampler.set_epoch(epoch)
        facts = {name: getattr(sampler, name) for name in ("cycle_boundaries", "ledger")}
        return {"steps": [batch.rows() for batch in sampler], "step_lengths": sampler.step_lengths(), **facts}

    def packed_steps(self, lengths: list[int], epoch: int = 0, **options: object) -> JsonObject:
        if "window" in options:
            steps = list(self.library.StreamSampler(**_CUT_IS_CHOSEN | options).steps(lengths, epoch))
            return {"steps": [step.rows.rows() for step in steps], "ledger": steps[-1].ledger}
        sampler = self.library.PackedSampler(lengths, **_CUT_IS_CHOSEN | options)
        sampler.set_epoch(epoch)
        return {"steps": [batch.rows() for batch in sampler], "ledger": sampler.ledger}

    def find_trees(self, examples: list[JsonObject], share: bool | None = None) -> JsonObject:
        trees = self.library.TokenStore.from_examples(examples).trees(share)
        return {"order": trees.order, "shared": trees.shared}

    def tree_steps(
        self, examples: list[JsonObject], share: bool | None = None, epoch: int = 0, **options: object
    ) -> JsonObject:
        trees = self.library.TokenStore.from_examples(examples).trees(share)
        sampler = self.library.PackedSampler(trees, **_CUT_IS_CHOSEN | options)
        sampler.set_epoch(epoch)
        steps = list(sampler)
        shared = [_by_piece(step.shared) for step in steps] if sampler.serves_trees else None
        return {"steps": [step.rows() for step in steps], "shared": shared, "ledger": sampler.ledger}

    def plan_tree_micro_batches(self, examples: list[JsonObject], **options: object) -> JsonObject:
        return self.plan_micro_batches(self.library.TokenStore.from_examples(examples), **options)

    def dd_sampler(self, lengths: list[int], **options: object) -> object:
        return self.library.DDSampler(lengths, **options)

    def packed_sampler(self, lengths: list[int], **options: object) -> object:
        return self.library.PackedSampler(lengths, **_CUT_IS_CHOSEN | options)

    def mixed_sampler(self, sources: JsonObject, **options: object) -> object:
        return self.library.MixedSampler(sources, **options)

    def epoch_batches(
        self,
        examples: list[JsonObject],
        max_length: int,
        pad_token_id: int,
        pad_to_multiple_of: int | None = None,
        epoch: int = 0,
        **options: object,
    ) -> list[JsonObject]:
        collator = self.library.SFTCollator(
            pad_token_id, max_length=max_length, pad_to_multiple_of=pad_to_multiple_of, return_tensors="np"
        )
        sampler = self.library.PackedSampler(
            [len(own["input_ids"]) for own in examples], max_length=max_length, **_CUT_IS_CHOSEN | options
        )
        sampler.set_epoch(epoch)
        return [self._step_batch(collator, examples, step.rows()) for step in sampler]

    def _step_batch(self, collator: Any, examples: list[JsonObject], rows: list[list[Piece]]) -> Any:
        """The reference reads a whole store for each batch, so this one holds just the step's examples."""
        used = sorted({document for row in rows for document, _, _ in row})
        store = self.library.TokenStore.from_examples([examples[document] for document in used or [0]])
        renumbered = [
            [(used.index(document), start, length) for document, start, length in row] for row in rows
        ]
        return collator.gather_rows(store, renumbered)

    def mixed_steps(self, sources: JsonObject, **options: object) -> JsonObject:
        sampler = self.library.MixedSampler(sources, **options)
        facts = {"stages": sampler.stages, "ledger": sampler.ledger, **_by_source(sampler.usage())}
        return {"steps": [batch.rows() for batch in sampler], **facts}

    def mixed_resume(
        self, sources: JsonObject, stop: int, changes: JsonObject, **options: object
    ) -> JsonObject:
        first = self.library.MixedSampler(sources, **options)
        list(islice(first, stop))
        state = first.state_dict()
        second = self.library.MixedSampler(sources, **options | changes)
        second.load_state_dict(state)
        return {"steps": [batch.rows() for batch in second], "state": state}

    def dd_mixed_steps(self, sources: JsonObject, epoch: int = 0, **options: object) -> JsonObject:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", BatchSpecWarning)  # bucket_shares says the same.
            sampler = self.library.DDSampler(sources, **{"fill_in": True} | options)
        sampler.set_epoch(epoch)
        facts = {name: getattr(sampler, name) for name in ("cycle_boundaries", "bucket_shares", "ledger")}
        steps = {"steps": [batch.rows() for batch in sampler], "step_lengths": sampler.step_lengths()}
        return {**steps, **facts, **_by_source(sampler.usage())}

    def dd_batch(self, examples: list[JsonObject], pad_token_id: int, **options: object) -> JsonObject:
        store = self.library.TokenStore.from_examples(examples)
        collator = self.library.SFTCollator(pad_token_id, return_tensors="np")
        return dict(collator.gather_rows(store, self.library.decompose(store.lengths, **options)))

    def average_lengths(self, rows: AnyRows) -> JsonObject:
        return dict(self.library.average_lengths(rows)._asdict())

    def hash(self, words: list[int]) -> JsonObject:
        return {"hash": f"{self.randomness.hash_words(*words):016x}"}

    def shuffle(self, size: int, key: list[int]) -> JsonObject:
        return {"order": self.randomness.permutation(size, *key)}

    def resume(self, lengths: list[int], state: JsonObject, **options: object) -> JsonObject:
        kind = self.library.DDSampler if "tokens_per_step" in options else self.library.PackedSampler
        sampler = kind(lengths, **options)
        sampler.load_state_dict(state)
        return {"steps": [batch.rows() for batch in sampler], "state": sampler.state_dict()}

    def dd_resume(
        self, lengths: list[int], stop: int, changes: JsonObject, epoch: int = 0, **options: object
    ) -> list[AnyRows]:
        first, second = (
            self.library.DDSampler(lengths, **options),
            self.library.DDSampler(lengths, **options | changes),
        )
        first.set_epoch(epoch)
        list(islice(first, stop))
        second.load_state_dict(first.state_dict())
        return list(second)
