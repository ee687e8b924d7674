"""Choosing examples of a store, by their indices or as rows of pieces."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from batchspec.fast.core.rows import are_pieces
from batchspec.fast.kernels import Ints
from batchspec.spec import InputError, faults
from batchspec.spec.options.checks import as_integer, as_python


class _GivesExamples(Protocol):
    def __getitem__(self, index: int) -> dict[str, Any]: ...


Store = TypeVar("Store", bound=_GivesExamples)


def read_indices(indices: Iterable[int], size: int) -> Ints:
    """Checked indices of a store of `size` examples."""
    if not isinstance(indices, Iterable):
        raise InputError(f"gather takes a list of indices, not {indices!r}.", "COLL-15")
    given = indices if isinstance(indices, np.ndarray | list) else list(as_python(indices))
    if not len(given):
        return np.empty(0, np.int64)
    try:
        array = np.asarray(given)
    except ValueError:
        array = np.empty(0, object)
    if array.ndim == 1 and array.dtype.kind in "iu":
        array = np.ascontiguousarray(array, np.int64)
        if array.view(np.uint64).max() < size:
            return array
    for index in as_python(given):
        if as_integer(index) is None or not 0 <= index < size:
            raise faults.bad_index(index, size)
    return np.array([operator.index(index) for index in given], np.int64)


class Selection(Sequence[dict[str, Any]], Generic[Store]):
    """What a ``DataLoader`` fetches from a store: a note of which examples, or rows of pieces, to gather."""

    def __init__(self, store: Store, batch: Sequence[Any]) -> None:
        self.store, self.batch = store, batch
        self.pieces = are_pieces(batch)

    def __len__(self) -> int:
        return len(self.batch)

    def __getitem__(self, index: int | slice) -> Any:
        if self.pieces:
            raise InputError(
                "rows of pieces need a batchspec collator. Pass one as the DataLoader's collate_fn."
            )
        return (
            Selection(self.store, self.batch[index])
            if isinstance(index, slice)
            else self.store[self.batch[index]]
        )
