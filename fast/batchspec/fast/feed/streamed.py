"""The steps of a stream, which is packed by windows."""

import hashlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from batchspec.fast.collation.collator import Collator
from batchspec.fast.core.rows import Rows, sound_rows
from batchspec.fast.core.tensors import move_batch
from batchspec.fast.datasets.windows import read_windows
from batchspec.fast.feed.loading import make_loader, read_for
from batchspec.fast.feed.position import LoadedStep, Position
from batchspec.fast.feed.screening import screen_store
from batchspec.fast.kernels import Ints
from batchspec.fast.sampling.stream_sampler import StreamSampler
from batchspec.fast.storage.store import TokenStore
from batchspec.spec import InputError, Ledger, StateError, faults, states
from batchspec.spec.options.checks import check_integer
from batchspec.spec.options.collation import Policy
from batchspec.spec.shapes import Batch, Example, JsonObject


@dataclass(frozen=True)
class ScreenedStream:
    """A stream, and what becomes of its examples that have no target."""

    examples: Iterable[Example]
    untrainable: Policy = "keep"


class _Window(NamedTuple):
    first_document: int
    store: TokenStore


class _OpenWindows:
    """The windows of one epoch that were read, and that a step may still need."""

    def __init__(self, stream: ScreenedStream, sampler: StreamSampler, collator: Collator) -> None:
        self._stream, self._sampler, self._collator = stream, sampler, collator
        self._windows: deque[_Window] = deque()
        self.screened, self.digest = Ledger(), hashlib.sha256()

    def read_lengths(self, epoch: int) -> Iterator[Ints]:
        first = 0
        for window in read_windows(self._stream.examples, self._sampler.window, epoch):
            if "seq_lengths" in window.present_columns():
                raise faults.already_packed()
            self.digest.update(window.lengths.tobytes() + repr(window.read_value("input_ids", 0)).encode())
            store, ledger = screen_store(
                window, self._collator, self._sampler.options, self._stream.untrainable
            )
            self.screened += ledger
            if len(store):
                self._windows.append(_Window(first, store))
            first += len(store)
            yield store.lengths

    def close_before(self, rows: Rows) -> None:
        """Rows come in the order of their windows, so no later step needs an earlier one."""
        while (
            len(rows.documents)
            and len(self._windows) > 1
            and self._windows[1].first_document <= rows.documents[0]
        ):
            self._windows.popleft()

    def collate(self, rows: Rows) -> Batch:
        self.close_before(rows)
        first, store = self._windows[0]
        last = int(rows.documents.max(initial=first))
        if last >= first + len(store):
            store = TokenStore.concatenate([own.store for own in self._windows if own.first_document <= last])
        own = sound_rows(rows.offsets, rows.documents - first, rows.starts, rows.lengths)
        return self._collator.gather_rows(store, own)


class _Epoch(torch.utils.data.IterableDataset):  # type: ignore[misc]
    """The rest of one epoch. It may run in a worker, so each step carries its position."""

    def __init__(
        self, stream: ScreenedStream, sampler: StreamSampler, collator: Collator, start: Position
    ) -> None:
        self._stream, self._sampler, self._collator, self._start = stream, sampler, collator, start

    def __iter__(self) -> Iterator[LoadedStep]:
        sampler, start = self._sampler, self._start
        windows = _OpenWindows(self._stream, sampler, self._collator)
        steps = sampler.steps_of_windows(windows.read_lengths(start.epoch), start.epoch)
        for done, (rows, ledger, is_last) in enumerate(steps, 1):
            digest = windows.digest.hexdigest()[:16]
            if done <= start.next_step:  # The steps before the position are planned again, and not gathered.
                if (is_last or done == start.next_step) and digest != start.digest:
                    raise StateError(
                        f"the first {start.next_step:,} steps of the stream are not those that the state was saved "
                        "after. Give it the same files, and the same seed if it shuffles.",
                        "STEP-4",
                    )
                windows.close_before(rows)
                continue
            size = len(rows) // sampler.micro_batches
            batches = [windows.collate(rows[first : first + size]) for first in range(0, len(rows), size)]
            yield LoadedStep(batches, Position(start.epoch, done, is_last, digest, ledger + windows.screened))


def _as_it_is(step: LoadedStep) -> LoadedStep:
    return step


class StreamedSteps:
    """Reads the steps of a stream from any position. It keeps no position of its own."""

    def __init__(
        self,
        stream: ScreenedStream | Iterable[Example],
        sampler: StreamSampler,
        collator: Collator,
        device: "torch.device | None",
        loading: Mapping[str, Any],
    ) -> None:
        self._stream = stream if isinstance(stream, ScreenedStream) else ScreenedStream(stream)
        examples = self._stream.examples
        if not isinstance(examples, Iterable) or isinstance(examples, Iterator | Mapping | str):
            raise InputError(
                f"a StreamSampler takes one stream that can be read again, not a {type(examples).__name__}. Pass an "
                "IterableDataset, such as datasets.IterableDataset.from_generator makes."
            )
        self._sampler, self._collator, self._device = sampler, collator, device
        # Several workers would each read some of the files, and so the steps would depend on their number.
        self._loading = {**loading, "num_workers": min(1, loading.get("num_workers", 0))}
        self._loading.pop("persistent_workers", None)

    def first_position(self) -> Position:
        return Position(0)

    def start_of(self, epoch: int) -> Position:
        return Position(epoch)

    def describe_run(self) -> JsonObject:
        return states.describe(self._sampler.options, (), (), None)

    def read(self, start: Position) -> Iterator[LoadedStep]:
        epoch = _Epoch(self._stream, self._sampler, self._collator, start)
        loader = make_loader(epoch, batch_size=None, collate_fn=_as_it_is, **self._loading)
        for batches, after in read_for(self._device, loader):
            if self._device is not None:
                batches = [move_batch(batch, self._device) for batch in batches]
            yield LoadedStep(batches, after)

    def ledger_at(self, position: Position) -> Ledger:
        return position.ledger

    def state_at(self, position: Position) -> JsonObject:
        return {
            "format": states.STATE_FORMAT,
            **states.describe(self._sampler.options, (), (), position.next_step),
            "epoch": position.epoch,
            "next_step": position.next_step,
            "stream": {
                "finished": position.finished,
                "digest": position.digest,
                "ledger": position.ledger.to_dict(),
            },
        }

    def position_of(self, state: Mapping[str, Any]) -> Position:
        if (
            not isinstance(state, Mapping)
            or state.get("format") != states.STATE_FORMAT
            or "stream" not in state
        ):
            raise StateError(
                f"this is not a stream's state of format {states.STATE_FORMAT}. Pass what state_dict returned, and "
                "if a later release wrote it, upgrade batchspec.",
                "STEP-3",
            )
        states.check_past(state, self._sampler.options, (), (), 0)
        try:
            epoch, next_step = (
                check_integer(name, state[name], None, low=0) for name in ("epoch", "next_step")
            )
            stream = state["stream"]
            return Position(
                epoch, next_step, stream["finished"], stream["digest"], Ledger(**stream["ledger"])
            )
        except (KeyError, TypeError, ValueError, AssertionError):
            raise states.damaged() from None
