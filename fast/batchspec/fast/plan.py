"""Rows of pieces, held in four arrays."""

import operator
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any, Self, overload

import numpy as np

from batchspec.fast.kernels import Array, Ints
from batchspec.spec import InputError, Ledger, faults
from batchspec.spec.options import as_integer
from batchspec.spec.results import Piece


class Rows(Sequence[list[Piece]]):
    """Rows of pieces, with no Python object for a row until one is asked for.

    Row ``r`` holds the pieces from ``offsets[r]`` up to ``offsets[r + 1]``. All four arrays are int64.

    Attributes:
        offsets: Where each row's pieces begin, and where the last row's end.
        documents: Each piece's document.
        starts: Where each piece begins in its document.
        lengths: Each piece's number of tokens.
        decomposed: Whether the rows come from Dataset Decomposition, and so have one piece each.
        next_token: Whether a collator reads one token past each piece, for ``shift_labels``.
    """

    decomposed = False
    next_token = False

    def __init__(self, offsets: Ints, documents: Ints, starts: Ints, lengths: Ints) -> None:
        self.offsets, self.documents, self.starts, self.lengths = offsets, documents, starts, lengths

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def rows(self) -> list[list[Piece]]:
        """Every row, as a list of ``(document, start, length)``."""
        pieces = list(zip(self.documents.tolist(), self.starts.tolist(), self.lengths.tolist()))
        return [pieces[low:high] for low, high in pairwise(self.offsets.tolist())]

    @overload
    def __getitem__(self, index: int) -> list[Piece]: ...

    @overload
    def __getitem__(self, index: slice) -> "Rows": ...

    def __getitem__(self, index: int | slice) -> "list[Piece] | Rows":
        chosen = range(len(self))[index]
        if isinstance(chosen, int):
            return self[chosen : chosen + 1].rows()[0]
        if chosen.step != 1:
            return take_rows(self, np.array(chosen, np.int64))
        offsets = self.offsets[chosen.start : chosen.start + len(chosen) + 1]
        pieces = slice(offsets[0], offsets[-1])
        part = Rows(offsets - offsets[0], self.documents[pieces], self.starts[pieces], self.lengths[pieces])
        return part._like(self)

    def __iter__(self) -> Iterator[list[Piece]]:
        for low in range(0, len(self), 1024):
            yield from self[low : low + 1024].rows()

    def _like(self, other: object) -> Self:
        self.decomposed, self.next_token = (
            getattr(other, "decomposed", False),
            getattr(other, "next_token", False),
        )
        return self

    def _piece(self, index: int) -> Piece:
        return int(self.documents[index]), int(self.starts[index]), int(self.lengths[index])

    def __eq__(self, other: object) -> bool:
        return self.rows() == list(other) if isinstance(other, Sequence) else NotImplemented

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {len(self)} rows of {len(self.lengths)} pieces>"


class Plan(Rows):
    """Rows, and the ledger that accounts for them.

    Attributes:
        ledger: Where every token of the input goes.
        lower_bound: A number of rows that no packing of these pieces can go below.
    """

    def __init__(
        self, offsets: Ints, documents: Ints, starts: Ints, lengths: Ints, ledger: Ledger, lower_bound: int
    ) -> None:
        super().__init__(offsets, documents, starts, lengths)
        self.ledger, self.lower_bound = ledger, lower_bound


def offsets_of(counts: Ints) -> Ints:
    """Zero, and then the running totals."""
    offsets = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=offsets[1:])
    return offsets


def take_rows(rows: Rows, indices: Ints) -> Rows:
    """The rows at `indices`, in that order."""
    firsts = rows.offsets[indices]
    counts = rows.offsets[indices + 1] - firsts
    offsets = offsets_of(counts)
    pieces = np.repeat(firsts - offsets[:-1], counts) + np.arange(offsets[-1])
    return Rows(offsets, rows.documents[pieces], rows.starts[pieces], rows.lengths[pieces])._like(rows)


def join_rows(parts: Sequence[Rows]) -> Rows:
    """The rows of each part, one after another."""
    offsets = offsets_of(np.concatenate([np.diff(part.offsets) for part in parts]))
    arrays = zip(*((part.documents, part.starts, part.lengths) for part in parts))
    return Rows(offsets, *map(np.concatenate, arrays))


def take_or_fill(rows: Rows, indices: Ints, count: int) -> Rows:
    """The rows at `indices`, and then empty ones up to `count`."""
    taken = take_rows(rows, indices)
    taken.offsets = np.pad(taken.offsets, (0, count - len(taken)), "edge")
    return taken


def are_pieces(batch: Any) -> bool:
    """Whether a batch sampler gave rows of pieces, and not indices."""
    return isinstance(batch, Rows) or (len(batch) > 0 and isinstance(batch[0], list))


def as_rows(rows: Iterable[Sequence[Piece]]) -> Rows:
    """Array-backed rows from any rows of pieces."""
    if isinstance(rows, Rows):
        return rows
    try:
        listed = list(rows)
        flat = [[operator.index(part) for part in piece] for row in listed for piece in row]
        pieces = np.array(flat, np.int64).reshape(len(flat), 3)
    except (TypeError, ValueError, OverflowError):
        raise InputError(
            "the rows are malformed. Pass a list of rows, each a list of (document, start, length).",
            "PACK-12",
        ) from None
    return Rows(offsets_of(np.array([len(row) for row in listed], np.int64)), *pieces.T.copy())._like(rows)


def read_lengths(lengths: Any) -> Ints:
    """The lengths as a checked int64 array, which is `lengths` itself if it is one."""
    if not isinstance(lengths, Iterable):
        raise faults.not_lengths(lengths)
    if getattr(lengths, "null_count", 0):
        lengths = lengths.to_pylist()  # type: ignore[attr-defined]
    array = np.asarray(lengths) if hasattr(lengths, "__array__") else None
    if array is not None and array.ndim != 1:
        raise faults.not_lengths(lengths)
    if array is None or array.dtype.kind not in "iu":
        values = list(lengths) if array is None else array.tolist()
        if not set(map(type, values)) <= {int}:
            for document, value in enumerate(values):
                if as_integer(value) is None:
                    raise faults.bad_length(document, value)
        try:
            array = np.array(values, np.int64)
        except OverflowError:
            array = np.array(values, object)
    # One pass in the usual case: a negative length, or a huge one, sets a high bit.
    bits = int(np.bitwise_or.reduce(array))
    if bits < 0:
        document = int(np.argmax(array < 0))
        raise faults.bad_length(document, int(array[document]))
    if bits * len(array) > faults.MAX_TOKENS and sum(array.tolist()) > faults.MAX_TOKENS:
        raise faults.too_many_tokens()
    return np.ascontiguousarray(array, np.int64)


def length_bytes(lengths: Array) -> Iterator[bytes]:
    """The lengths as little-endian int64, a part at a time."""
    return (lengths[low : low + 2**16].astype("<i8").tobytes() for low in range(0, len(lengths), 2**16))
