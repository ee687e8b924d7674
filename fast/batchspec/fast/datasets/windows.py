"""Reading a stream of examples a window at a time."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TYPE_CHECKING

from batchspec.fast.storage.store import TokenStore
from batchspec.spec.shapes import Example

if TYPE_CHECKING:
    from datasets import IterableDataset


def is_datasets_stream(stream: object) -> bool:
    return hasattr(stream, "column_names") and hasattr(stream, "set_epoch")


def gives_arrow(stream: "IterableDataset") -> bool:
    """Whether a stream knows its types. Where ``datasets`` would guess them, it fails on an empty example."""
    return stream.features is not None or stream._ex_iterable.iter_arrow is not None


def read_windows(
    stream: "IterableDataset | Iterable[Example]", size: int, epoch: int
) -> Iterator[TokenStore]:
    """A store of each `size` examples of the stream in this epoch."""
    if is_datasets_stream(stream):
        return _read_batches(stream, size, epoch)
    if hasattr(stream, "set_epoch"):
        stream.set_epoch(epoch)
    examples = iter(stream)
    return map(TokenStore.from_examples, iter(lambda: list(islice(examples, size)), []))


def _read_batches(stream: "IterableDataset", size: int, epoch: int) -> Iterator[TokenStore]:
    in_arrow = gives_arrow(stream)
    view = stream.with_format("arrow" if in_arrow else None)
    view.set_epoch(epoch)
    for batch in view.iter(size):
        if in_arrow:
            yield TokenStore.from_arrow(batch)
        else:
            yield TokenStore.from_examples(dict(zip(batch, values)) for values in zip(*batch.values()))
