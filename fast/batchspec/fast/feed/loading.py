"""Making batches ahead of training, and bringing them to its device."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, cast

from batchspec.fast.collation.collator import Collator, as_store
from batchspec.fast.core.tensors import move_batch, tensors_in, working_on
from batchspec.fast.core.threads import map_ahead
from batchspec.fast.feed.fetching import fetching_ahead
from batchspec.fast.storage.selection import Selection
from batchspec.fast.storage.store import TokenStore
from batchspec.fast.vision.collators import MeasuredExamples, VisionCollator
from batchspec.spec.errors import require
from batchspec.spec.options.checks import check_integer
from batchspec.spec.shapes import Batch

if TYPE_CHECKING:
    import torch
    from torch.utils.data import DataLoader

Item = TypeVar("Item")


def make_loader(dataset: object, **options: object) -> "DataLoader[Any]":
    """A ``DataLoader`` that draws nothing from torch's global generator, so that resuming leaves dropout as it was."""
    torch = require("torch", "torch")
    generator = torch.Generator().manual_seed(torch.initial_seed())
    return torch.utils.data.DataLoader(dataset, **{"generator": generator, **options})


def read_for(device: "torch.device | None", loader: Iterable[Item]) -> Iterator[Item]:
    """Iterate over a loader with `device` as the current one. Pinning memory would otherwise touch GPU 0."""
    device = device or require("torch", "torch").device("cpu")
    with working_on(device):
        items = iter(loader)
    while True:
        with working_on(device):
            item = next(items, None)
        if item is None:
            return
        yield item


class WorkerLoader:
    """Iterates over the batches of `batch_sampler`, made by a ``DataLoader`` and then moved to the device."""

    def __init__(
        self,
        store: TokenStore | MeasuredExamples,
        batch_sampler: Iterable[Sequence[Any]],
        collator: Collator | VisionCollator,
        device: "torch.device | None",
        loading: Mapping[str, object],
    ) -> None:
        batch_sampler = fetching_ahead(store, batch_sampler)
        self._make = partial(make_loader, store, batch_sampler=batch_sampler, collate_fn=collator, **loading)
        self._idle, self._device = [self._make()], device

    def __iter__(self) -> Iterator[Batch]:
        """Loops that overlap each get a ``DataLoader``, since persistent workers would serve both from one queue."""
        loader = self._idle.pop() if self._idle else self._make()
        try:
            for batch in read_for(self._device, loader):
                yield batch if self._device is None else move_batch(batch, self._device)
        finally:
            self._idle = [loader]


class DeviceLoader:
    """Iterates over batches on a device, for a corpus that is larger than its memory.

    A thread gathers each batch's narrow tokens into pinned memory. They are copied and expanded on a side
    stream while the model works, and the consumer's stream waits for them without the host waiting.

    This is how a `Feed` with ``prefetch`` loads. Use it alone for batches that come from no batchspec sampler.

    Args:
        store: A store on the host.
        batch_sampler: A sampler, or any iterable of lists of indices or of rows of pieces. The loader reads
            ahead of training, so pass the consumed position to the sampler's ``state_dict``.
        collator: A text collator.
        device: Any torch device.
        prefetch: How many batches are made ahead.
        fused: As in `TokenStore.to`.
    """

    def __init__(
        self,
        store: TokenStore,
        batch_sampler: Iterable[Sequence[Any]],
        collator: Collator,
        device: "str | torch.device" = "cuda",
        *,
        prefetch: int = 2,
        fused: bool | None = None,
    ) -> None:
        require("torch", "torch")
        from batchspec.fast.device.renderers import Staged

        self.batch_sampler, self._collator = batch_sampler, collator
        self._prefetch = check_integer("prefetch", prefetch, None, low=0)
        staged = Staged(as_store(store), device, fused)
        self._store, self._device = store.with_placement(staged), staged.device

    def __len__(self) -> int:
        return len(cast(Sized, self.batch_sampler))

    def __iter__(self) -> Iterator[Batch]:
        import torch

        stream = torch.cuda.Stream(self._device) if self._device.type == "cuda" else None

        def make(rows: Sequence[Any]) -> tuple[Batch, "torch.cuda.Event | None"]:
            if stream is None:
                return self._collator(Selection(self._store, rows)), None
            torch.cuda.set_device(
                self._device
            )  # A new thread begins on GPU 0, and would open a context there.
            with torch.cuda.stream(stream):
                return self._collator(Selection(self._store, rows)), stream.record_event()

        for batch, ready in map_ahead(make, fetching_ahead(self._store, self.batch_sampler), self._prefetch):
            if ready is not None:
                consumer = torch.cuda.current_stream(self._device)
                consumer.wait_event(ready)
                for value in tensors_in(batch):
                    value.record_stream(consumer)  # Or the side stream could reuse its memory too soon.
            yield batch
