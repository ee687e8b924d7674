"""The steps of a sampler over a store."""

from collections.abc import Iterator, Mapping
from itertools import islice, takewhile
from typing import TYPE_CHECKING, Any, TypeAlias, cast

from batchspec.fast.collation.collator import Collator, as_store
from batchspec.fast.collation.sft import SFTCollator
from batchspec.fast.core.rows import Rows
from batchspec.fast.core.trees import Trees
from batchspec.fast.feed.loading import DeviceLoader, WorkerLoader
from batchspec.fast.feed.position import LoadedStep, Position, identify_tokens, same_tokens
from batchspec.fast.sampling.dd_sampler import DDSampler
from batchspec.fast.sampling.mixed_sampler import MixedSampler
from batchspec.fast.sampling.packed_sampler import PackedSampler
from batchspec.fast.sampling.prompts import refuse_parted_prompts
from batchspec.fast.storage.store import TokenStore
from batchspec.fast.vision.collators import MeasuredExamples, VisionCollator
from batchspec.spec import InputError, Ledger, OptionError, SourceUsage, StateError, states
from batchspec.spec.sampler import SavedPosition
from batchspec.spec.shapes import JsonObject
from batchspec.spec.trees import looks_for_trees

if TYPE_CHECKING:
    import torch

StoreSampler: TypeAlias = PackedSampler | DDSampler | MixedSampler


class _MicroBatchRows:
    """This rank's rows in some steps of an epoch, one micro-batch after another, from the position `start` on."""

    def __init__(self, sampler: StoreSampler, steps: range) -> None:
        self._sampler, self._steps, self.start = sampler, steps, Position(0)

    def steps_from(self, start: Position) -> Iterator[int]:
        served = self._sampler.steps_from(start.epoch, max(start.next_step, self._steps.start))
        return takewhile(lambda step: step < self._steps.stop, served)

    def __iter__(self) -> Iterator[Rows]:
        return self._rows(self.start)

    def _rows(self, start: Position) -> Iterator[Rows]:
        for step in self.steps_from(start):
            self._sampler.set_epoch(start.epoch)
            rows = self._sampler.step(step)
            size = len(rows) // self._sampler.micro_batches
            for first in range(0, len(rows), size):
                yield rows[first : first + size]


def _fixed_collators(sampler: StoreSampler, collator: Collator | VisionCollator) -> dict[range, SFTCollator]:
    """COLL-23: for the steps of each length, a collator that has room for any row."""
    if isinstance(sampler, DDSampler) or not isinstance(collator, SFTCollator):
        raise not_of_fixed_shape()
    if isinstance(sampler, MixedSampler):
        shapes = [(shape.first_step, shape.max_length) for shape in sampler.shapes]
    else:
        shapes = [(0, sampler.max_length)]
    ends, most = [*(first for first, _ in shapes[1:]), sampler.num_steps], sampler.most_pieces
    collators = {
        range(first, end): collator.with_options(share_ledger=True, max_length=max_length, max_segments=most)
        for (first, max_length), end in zip(shapes, ends)
    }
    if sampler.serves_trees:
        next(iter(collators.values())).options.check_trees()
    return collators


def not_of_fixed_shape() -> OptionError:
    return OptionError(
        "fixed_shape needs an SFTCollator, and a PackedSampler or a MixedSampler. For a stream, give the collator "
        "max_segments. Dataset Decomposition has one shape for each length already.",
        "COLL-23",
    )


class SampledSteps:
    """Reads the steps of a sampler from any position. It keeps no position of its own."""

    def __init__(
        self,
        store: TokenStore | MeasuredExamples,
        sampler: StoreSampler,
        collator: Collator | VisionCollator,
        device: "torch.device | None",
        prefetch: int | None,
        loading: Mapping[str, object],
        fixed_shape: bool,
    ) -> None:
        if isinstance(store, TokenStore):
            refuse_parted_prompts(store, sampler)
        self._store, self._sampler = store, sampler
        self._ledgers: dict[int, Ledger] = {}
        self._loaders: list[tuple[_MicroBatchRows, WorkerLoader | DeviceLoader]] = []
        collators = (
            _fixed_collators(sampler, collator) if fixed_shape else {range(sampler.num_steps): collator}
        )
        for steps, own in collators.items():
            rows = _MicroBatchRows(sampler, steps)
            if prefetch is None:
                self._loaders.append((rows, WorkerLoader(store, rows, own, device, loading)))
            elif device is None or loading or not isinstance(own, Collator):
                raise OptionError(
                    "prefetch makes text batches on a device, in place of a DataLoader. Pass device and a text "
                    "collator, and no option of DataLoader. Or leave prefetch out."
                )
            else:
                self._loaders.append(
                    (rows, DeviceLoader(as_store(store), rows, own, device, prefetch=prefetch))
                )

    def first_position(self) -> Position:
        """Where the sampler stands, as after it has loaded a state."""
        return self._at(self._sampler.epoch, self._sampler.state_dict()["next_step"])

    def _at(self, epoch: int, next_step: int) -> Position:
        return Position(epoch, next_step, finished=not self._sampler.count_steps(epoch, next_step))

    def start_of(self, epoch: int) -> Position:
        return self._at(epoch, 0)

    def read(self, start: Position) -> Iterator[LoadedStep]:
        self._sampler.check_ranks_from(start.next_step)
        for rows, loader in self._loaders:
            rows.start, batches = start, None
            for step in rows.steps_from(start):
                batches = batches or iter(loader)  # No worker starts for steps that lie behind.
                yield LoadedStep(
                    list(islice(batches, self._sampler.micro_batches)), self._at(start.epoch, step + 1)
                )

    def ledger_at(self, position: Position) -> Ledger:
        """It is counted once an epoch, since a trainer may log it at every step."""
        if position.epoch not in self._ledgers:
            self._sampler.set_epoch(position.epoch)
            self._ledgers = {position.epoch: self._sampler.ledger}
        return self._ledgers[position.epoch]

    def state_at(self, position: Position) -> JsonObject:
        state = self._sampler.state_at(SavedPosition(position.epoch, position.next_step, 0))
        if not isinstance(self._store, TokenStore):  # Examples with images are known by their lengths alone.
            return state
        documents = self._documents_by_source()
        used = [source["name"] for source in state["sources"] if source is not None]
        return state | {"data": {name: identify_tokens(self._store, documents[name]) for name in used}}

    def _documents_by_source(self) -> dict[str, range]:
        documents, first = {}, 0
        for name, count, _ in self._sampler.identities:
            documents[name] = range(first, len(self._store) if count is None else first + count)
            first = documents[name].stop
        return documents

    def position_of(self, state: Mapping[str, Any]) -> Position:
        epoch, next_step, micro_batch = self._sampler.position_of(state)
        if micro_batch:
            raise StateError(
                "the state is from the middle of a step. Load one from between two steps.", "STEP-3"
            )
        saved = state.get("data", {})  # A sampler's own state has none.
        if not isinstance(saved, Mapping) or not all(isinstance(known, Mapping) for known in saved.values()):
            raise states.damaged()
        sources = self._documents_by_source()
        for name, documents in sources.items() if isinstance(self._store, TokenStore) else ():
            if not same_tokens(saved.get(name, {}), cast(TokenStore, self._store), documents):
                raise states.other_tokens(name if len(sources) > 1 else None)
        return self._at(epoch, next_step)

    def describe_run(self) -> JsonObject:
        return self._sampler.plan_dict()

    def describe_data(self) -> JsonObject:
        """What tells each source from other data, and where its stores lie."""
        data, stores = {}, {}
        if isinstance(self._store, TokenStore):
            for name, documents in self._documents_by_source().items():
                data[name] = identify_tokens(self._store, documents)
                if (found := self._store.whereabouts(documents)) is not None:
                    stores[name] = found._asdict()
        return {"data": data, "stores": stores}


def trees_or_store(store: TokenStore, share: bool | None) -> Trees | TokenStore:
    """What to give a sampler. The store itself, if it has no trees, so that its plan can be stored."""
    if looks_for_trees(share, store.present_columns()) and (trees := store.trees(share)).shared.any():
        return trees
    return store


def with_sources(sampler: object) -> MixedSampler | DDSampler:
    if not isinstance(sampler, MixedSampler | DDSampler):
        raise OptionError(f"a {type(sampler).__name__} has no sources. Use a MixedSampler.", "MIX-1")
    return sampler


def join_sources(stores: Mapping[str, TokenStore], sources: Mapping[str, SourceUsage]) -> TokenStore:
    """The stores in the sampler's order, once they are known to be its sources."""
    if stores.keys() != sources.keys():
        raise InputError(
            f"the stores are named {list(stores)}, and the sampler's sources {list(sources)}. Use the same names.",
            "MIX-1",
        )
    joined = TokenStore.concatenate([stores[name] for name in sources])
    for name, source in sources.items():
        if (tokens := stores[name].total_tokens) != source.available:
            raise InputError(
                f"the store {name!r} has {tokens:,} tokens, and the sampler's source {source.available:,}. "
                "Make the sampler from the lengths of these stores.",
                "MIX-1",
            )
    return joined


def usage_at(sampler: MixedSampler | DDSampler, position: Position) -> dict[str, SourceUsage]:
    """MIX-9, counted through the epochs. `unused` is that of the last epoch that has begun."""
    sampler.set_epoch(position.epoch)
    epochs, steps = position.epoch, position.next_step
    if epochs and not steps:
        epochs, steps = epochs - 1, sampler.num_steps
    latest = sampler.usage(steps)
    if not epochs:
        return latest
    return {
        name: usage._replace(
            tokens=usage.tokens + epochs * whole.tokens, passes=usage.passes + epochs * whole.passes
        )
        for (name, usage), whole in zip(latest.items(), sampler.usage().values())
    }
