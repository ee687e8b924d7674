"""What training draws its batches from."""

import json
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from batchspec.fast.collation.collator import Collator
from batchspec.fast.core.exiting import pause_at_exit
from batchspec.fast.core.tensors import check_device
from batchspec.fast.feed.position import LoadedStep, Position
from batchspec.fast.feed.sampled import (
    SampledSteps,
    StoreSampler,
    join_sources,
    not_of_fixed_shape,
    usage_at,
    with_sources,
)
from batchspec.fast.feed.targets import count_targets, total_weight
from batchspec.fast.sampling.mixed_sampler import MixedSampler
from batchspec.fast.sampling.packed_sampler import PackedSampler
from batchspec.fast.sampling.stream_sampler import StreamSampler
from batchspec.fast.storage.store import TokenStore
from batchspec.fast.vision.collators import MeasuredExamples, VisionCollator
from batchspec.spec import InputError, Ledger, OptionError, SourceUsage, mixing
from batchspec.spec.errors import require
from batchspec.spec.options.checks import check_flag, check_integer
from batchspec.spec.shapes import Batch, Example, JsonObject
from batchspec.spec.states import STATE_FORMAT

if TYPE_CHECKING:
    import torch

    from batchspec.fast.feed.streamed import ScreenedStream


class Step(NamedTuple):
    """One optimizer step on this rank.

    Attributes:
        batches: Its micro-batches, on the feed's device. In a short last step, one may hold no target.
        targets: The number of targets in the whole step, on all ranks, as a tensor on that device.
        weight: The sum of the step's ``loss_weights`` on all ranks, likewise. Without weights, it equals `targets`.
    """

    batches: list[Batch]
    targets: "torch.Tensor"
    weight: "torch.Tensor"


class _StepReader(Protocol):
    """Where a feed's steps come from: a sampler over a store, or a stream."""

    def first_position(self) -> Position: ...

    def start_of(self, epoch: int) -> Position: ...

    def describe_run(self) -> JsonObject: ...

    def read(self, start: Position) -> Iterator[LoadedStep]: ...

    def ledger_at(self, position: Position) -> Ledger: ...

    def state_at(self, position: Position) -> JsonObject: ...

    def position_of(self, state: Mapping[str, Any]) -> Position: ...


class Feed:
    """A store, a sampler and a collator, with the position that training has consumed.

    A loop over it gives the `Step`s from that position to the end of the epoch. If you leave the loop, the next one
    goes on from there. After the end of an epoch the next loop gives the next epoch, but a mixture stays ended.

    A step counts as consumed once it is handed out, however far the workers have read ahead, so save the state after
    the optimizer has stepped.

    Args:
        store: A `TokenStore`, or examples that a vision collator has measured. For a sampler over several
            sources, also a dict of their stores by name. For a `StreamSampler`, an ``IterableDataset``.
        sampler: One of the samplers. Its ``micro_batches`` are the batches of a step.
        collator: A collator that returns tensors.
        device: Where the batches go. By default they stay where the store makes them.
        group: The process group of the sampler's ranks, if that is not the default one.
        prefetch: Make this many batches ahead on `device`, as `DeviceLoader` does, and use no ``DataLoader``.
        fixed_shape: Give every batch the same shapes and the same Python values, so that a compiled model is
            compiled once. Rows are padded to the sampler's ``max_length``. A stage may begin another shape.
        **loading: Options of ``DataLoader``, such as ``num_workers`` and ``pin_memory``. One worker at most reads a
            stream, so that its steps do not depend on their number.
    """

    def __init__(
        self,
        store: "TokenStore | MeasuredExamples | Mapping[str, TokenStore] | Iterable[Example] | ScreenedStream",
        sampler: StoreSampler | StreamSampler,
        collator: Collator | VisionCollator,
        *,
        device: "str | torch.device | None" = None,
        group: "torch.distributed.ProcessGroup | None" = None,
        prefetch: int | None = None,
        fixed_shape: bool = False,
        **loading: object,
    ) -> None:
        require("torch", "torch")
        _check_parts(sampler, collator)
        self.store, self.sampler, self.collator, self._group = store, sampler, collator, group
        device = None if device is None else check_device(device)
        if sampler.world_size > 1:
            pause_at_exit()
        if check_flag("fixed_shape", fixed_shape, "COLL-23") and isinstance(sampler, StreamSampler):
            raise not_of_fixed_shape()
        self._reader: _StepReader
        if isinstance(sampler, StreamSampler):
            from batchspec.fast.feed.streamed import StreamedSteps

            if prefetch is not None or not isinstance(collator, Collator):
                raise OptionError(
                    "a stream takes a text collator and no prefetch. To read ahead, pass num_workers=1."
                )
            self._reader = StreamedSteps(store, sampler, collator, device, loading)  # type: ignore[arg-type]
        else:
            if isinstance(store, Mapping):
                self.store = join_sources(store, with_sources(sampler).usage(0))
            if not isinstance(self.store, TokenStore | MeasuredExamples):
                raise InputError(
                    f"{type(store).__name__} is not a TokenStore. Make one with TokenStore.from_arrow, or give a "
                    "stream a StreamSampler."
                )
            self._reader = SampledSteps(self.store, sampler, collator, device, prefetch, loading, fixed_shape)
        self._position = self._reader.first_position()
        self._looped_to_the_end = False

    def __len__(self) -> int:
        if isinstance(self.sampler, StreamSampler):
            raise TypeError("a feed of a stream has no length.")
        return self.sampler.count_steps(self.epoch)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Step]:
        """The steps up to the end of the epoch."""
        for number, batches in enumerate(self.uncounted_steps()):
            targets, weight = self._count(batches, compare_ranks=number == 0)
            yield Step(batches, targets.long(), weight.float())

    def uncounted_steps(self) -> Iterator[list[Batch]]:
        """Each step's micro-batches, for a trainer that counts their targets itself."""
        if isinstance(self.sampler, PackedSampler) and self.sampler.evaluation:
            self._position = self._reader.start_of(self.epoch)  # Every evaluation sees all the data.
        elif self._looped_to_the_end and not isinstance(self.sampler, MixedSampler):
            self._position = self._reader.start_of(self.epoch + 1)
        reached = None
        while not self._position.finished:
            if self._position is not reached:  # At first, and after the loop's body has moved the position.
                steps = self._reader.read(self._position)
            batches, reached = next(steps)
            self._position, self._looped_to_the_end = reached, reached.finished
            yield batches
        self._looped_to_the_end = True

    def _count(self, batches: list[Batch], compare_ranks: bool) -> "torch.Tensor":
        """The step's targets and their weight, on all ranks."""
        import torch

        totals = sum(
            torch.stack([count_targets(batch).double(), total_weight(batch).double()]) for batch in batches
        )
        ranks = self.sampler.world_size
        if ranks == 1:
            return totals
        joined = torch.distributed.is_available() and torch.distributed.is_initialized()
        size = torch.distributed.get_world_size(self._group) if joined else 1
        if size != ranks:
            raise OptionError(
                f"the sampler has world_size={ranks}, but the process group has {size}. "
                "Call torch.distributed.init_process_group first, and pass the data-parallel ranks as group.",
                "STEP-1",
            )
        checksum = 0
        if compare_ranks:
            checksum = zlib.crc32(json.dumps([self.state_dict(), self._reader.describe_run()]).encode())
        totals = torch.nn.functional.pad(totals, (0, 1), value=checksum)
        torch.distributed.all_reduce(totals, group=self._group)
        if compare_ranks and totals[2] != ranks * checksum:
            raise ranks_disagree()
        return totals[:2]

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch. In an epoch that is under way, and in a mixture, the position stays."""
        if check_integer("epoch", epoch, "STEP-2", low=0) and isinstance(self.sampler, MixedSampler):
            raise mixing.one_epoch(epoch)
        if epoch != self.epoch or (self._looped_to_the_end and not isinstance(self.sampler, MixedSampler)):
            self._position, self._looped_to_the_end = self._reader.start_of(epoch), False

    @property
    def epoch(self) -> int:
        """The current epoch. After `load_state_dict`, the one to go on with."""
        return self._position.epoch

    @property
    def next_step(self) -> int:
        """How many steps of the current epoch have been handed out or skipped."""
        return self._position.next_step

    @property
    def last_step(self) -> int:
        """The number by which ``skip`` names the step that was handed out last: from 0, and on through the epochs."""
        if isinstance(self.sampler, StreamSampler):
            raise TypeError("the steps of a stream have no numbers beyond their epoch.")
        return self.epoch * self.sampler.num_steps + self.next_step - 1

    @property
    def epoch_is_over(self) -> bool:
        """Whether the last step of the current epoch has been handed out."""
        return self._position.finished

    @property
    def ledger(self) -> Ledger:
        """Where the tokens go in the current epoch, on all ranks together. Of a stream, those consumed so far."""
        return self._reader.ledger_at(self._position)

    def usage(self) -> dict[str, SourceUsage]:
        """Each source's tokens and passes up to the consumed position, on all ranks together."""
        return usage_at(with_sources(self.sampler), self._position)

    def state_dict(self) -> JsonObject:
        """The consumed position and what led to it, as JSON values. It is the same on every rank."""
        return self._reader.state_at(self._position)

    def plan_dict(self) -> JsonObject:
        """All that decides the run, and where its stores lie, as JSON values. Save it for ``data.locate``."""
        if not isinstance(self._reader, SampledSteps):
            raise TypeError("a feed of a stream has no plan.")
        return {"format": STATE_FORMAT, **self._reader.describe_run(), **self._reader.describe_data()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved position, at any world size. Inside a loop, that holds from its next step.

        The feed must be one that would have given the same steps so far. What comes later may differ.
        """
        self._position, self._looped_to_the_end = self._reader.position_of(state), False


def ranks_disagree() -> InputError:
    return InputError(
        "the ranks do not have the same data, options and position, so they would lose some rows and repeat others. "
        "Give every rank all the data, with the same seed. Do not split it by node: batchspec divides each step.",
        "STEP-1",
    )


def _check_parts(sampler: object, collator: Collator | VisionCollator) -> None:
    if not isinstance(sampler, StoreSampler | StreamSampler):
        raise OptionError(
            f"{type(sampler).__name__} is not a batchspec sampler. Pass one, such as PackedSampler."
        )
    if not isinstance(collator, Collator | VisionCollator) or collator.options.return_tensors != "pt":
        raise OptionError(
            "a feed takes a batchspec collator that returns tensors. Pass one, such as SFTCollator(0)."
        )
    limit = collator.options.max_length
    if limit is not None and limit < sampler.max_length:
        raise OptionError(
            f"the collator's max_length={limit} is less than the sampler's {sampler.max_length}, so it would cut "
            "rows that the sampler has counted. Leave it out of the collator.",
            "TRUNC-1",
        )
