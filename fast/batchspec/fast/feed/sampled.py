"""The steps of a sampler over a store."""

import copy
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeAlias

from batchspec.fast.collation.collator import Collator, as_store
from batchspec.fast.core.rows import Rows
from batchspec.fast.feed.loading import DeviceLoader, WorkerLoader
from batchspec.fast.feed.position import LoadedStep, Position, digest_examples
from batchspec.fast.sampling.dd_sampler import DDSampler
from batchspec.fast.sampling.mixed_sampler import MixedSampler
from batchspec.fast.sampling.packed_sampler import PackedSampler
from batchspec.fast.sampling.prompts import refuse_parted_prompts
from batchspec.fast.storage.store import TokenStore
from batchspec.fast.vision.collators import MeasuredExamples, VisionCollator
from batchspec.spec import InputError, Ledger, OptionError, SourceUsage, StateError
from batchspec.spec.shapes import JsonObject

if TYPE_CHECKING:
    import torch

StoreSampler: TypeAlias = PackedSampler | DDSampler | MixedSampler


class _MicroBatchRows:
    """This rank's rows, one micro-batch after another, from the position `start` to the end of its epoch."""

    def __init__(self, sampler: StoreSampler) -> None:
        self._sampler, self.start = sampler, Position(0)

    def __iter__(self) -> Iterator[Rows]:
        return self._rows(self.start)

    def _rows(self, start: Position) -> Iterator[Rows]:
        for step in range(start.next_step, self._sampler.num_steps):
            self._sampler.set_epoch(start.epoch)
            rows = self._sampler.step(step)
            size = len(rows) // self._sampler.micro_batches
            for first in range(0, len(rows), size):
                yield rows[first : first + size]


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
    ) -> None:
        if isinstance(store, TokenStore):
            refuse_parted_prompts(store, sampler)
        self._store, self._sampler, self._rows = store, sampler, _MicroBatchRows(sampler)
        self._ledgers: dict[int, Ledger] = {}
        self._loader: WorkerLoader | DeviceLoader
        if prefetch is None:
            self._loader = WorkerLoader(store, self._rows, collator, device, loading)
        elif device is None or loading or not isinstance(collator, Collator):
            raise OptionError(
                "prefetch makes text batches on a device, in place of a DataLoader. Pass device and a text collator, "
                "and no option of DataLoader. Or leave prefetch out."
            )
        else:
            self._loader = DeviceLoader(as_store(store), self._rows, collator, device, prefetch=prefetch)

    def first_position(self) -> Position:
        """Where the sampler stands, as after it has loaded a state."""
        return self._at(self._sampler.epoch, self._sampler.state_dict()["next_step"])

    def _at(self, epoch: int, next_step: int) -> Position:
        return Position(epoch, next_step, finished=next_step == self._sampler.num_steps)

    def read(self, start: Position) -> Iterator[LoadedStep]:
        self._rows.start = start
        batches = iter(self._loader)
        for step in range(start.next_step, self._sampler.num_steps):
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
        state = self._sampler.state_dict(position.next_step) | {"epoch": position.epoch}
        digest = digest_examples(self._store)
        return state if digest is None else state | {"data": digest}

    def position_of(self, state: Mapping[str, Any]) -> Position:
        copy.copy(self._sampler).load_state_dict(state)
        if "within_step" in state:
            raise StateError(
                "the state is from the middle of a step. Load one from between two steps.", "STEP-3"
            )
        if "data" in state and state["data"] != digest_examples(self._store):
            raise StateError(
                "the state is from other tokens, although their lengths are the same. Give the feed the data that "
                "it had.",
                "STEP-4",
            )
        return self._at(state["epoch"], state["next_step"])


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
        if (tokens := int(stores[name].lengths.sum())) != source.available:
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
