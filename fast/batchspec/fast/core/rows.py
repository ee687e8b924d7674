"""Rows of pieces, held in four arrays.

Kernels follow these arrays into raw memory. So rows that a caller makes are checked when they are made, and again
by `read_rows` at every public call, since the caller can change an array in between.
"""

import operator
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import overload

import numpy as np

from batchspec.fast.core.lengths import offsets_of
from batchspec.fast.kernels import Ints
from batchspec.fast.kernels import copy as kernels
from batchspec.spec import InputError, Ledger, Piece, faults, trees
from batchspec.spec.options.checks import check_flag
from batchspec.spec.results import AnyRows

_make_piece = partial(tuple.__new__, Piece)  # Twice as quick as Piece's own constructor.


class Rows(Sequence[list[Piece]]):
    """Rows of pieces, with no Python object for a row until one is asked for.

    Row ``r`` holds the pieces from ``offsets[r]`` up to ``offsets[r + 1]``. All four arrays are int64. A slice
    keeps both flags, and its part of `shared`.

    Attributes:
        offsets: Where each row's pieces begin, and where the last row's end.
        documents: Each piece's document.
        starts: Where each piece begins in its document.
        lengths: Each piece's number of tokens.
        decomposed: Whether the rows come from Dataset Decomposition, and so have one piece each.
        next_token: Whether a collator reads one token past each piece, for ``shift_labels``.
        shared: In rows of trees, the tokens that each piece shares with the one before it. Otherwise None.
    """

    def __init__(
        self,
        offsets: Ints,
        documents: Ints,
        starts: Ints,
        lengths: Ints,
        *,
        decomposed: bool = False,
        next_token: bool = False,
        shared: Ints | None = None,
    ) -> None:
        self.offsets, self.documents, self.starts, self.lengths = _check_arrays(
            offsets, documents, starts, lengths
        )
        self.decomposed = check_flag("decomposed", decomposed, "DD-11")
        self.next_token = check_flag("next_token", next_token, "DD-11")
        self.shared = _check_shared(shared, len(self.lengths))
        negative = (self.documents | self.starts | self.lengths) < 0
        if negative.any():
            raise InputError(
                f"the piece {piece_at(self, int(negative.argmax()))} (document, start, length) has a negative "
                "number. Count each from 0.",
                "PACK-12",
            )

    def __len__(self) -> int:
        return max(0, len(self.offsets) - 1)

    def rows(self) -> list[list[Piece]]:
        """Every row, as a list of ``(document, start, length)``."""
        pieces = list(
            map(_make_piece, zip(self.documents.tolist(), self.starts.tolist(), self.lengths.tolist()))
        )
        return [pieces[low:high] for low, high in pairwise(self.offsets.tolist())]

    @overload
    def __getitem__(self, index: int) -> list[Piece]: ...

    @overload
    def __getitem__(self, index: slice) -> "Rows": ...

    def __getitem__(self, index: int | slice) -> "list[Piece] | Rows":
        chosen = range(len(self))[index]
        if isinstance(chosen, int):
            [row] = self[chosen : chosen + 1].rows()
            return row
        if chosen.step != 1:
            return take_rows(self, np.array(chosen, np.int64))
        offsets = self.offsets[chosen.start : chosen.start + len(chosen) + 1]
        return _take_pieces(self, offsets - offsets[0], slice(offsets[0], offsets[-1]))

    def __iter__(self) -> Iterator[list[Piece]]:
        for low in range(0, len(self), 1024):
            yield from self[low : low + 1024].rows()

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


def sound_rows(
    offsets: Ints,
    documents: Ints,
    starts: Ints,
    lengths: Ints,
    like: object = None,
    shared: Ints | None = None,
) -> Rows:
    """Rows that this back end has made, which need no check. They have the flags of `like`."""
    rows = Rows.__new__(Rows)
    rows.offsets, rows.documents, rows.starts, rows.lengths = offsets, documents, starts, lengths
    rows.shared = shared
    rows.decomposed = bool(getattr(like, "decomposed", False))
    rows.next_token = bool(getattr(like, "next_token", False))
    return rows


def one_piece_each(documents: Ints, starts: Ints, lengths: Ints, next_token: bool = False) -> Rows:
    """DD-11: sound rows that a collator lays out with no boundaries."""
    rows = sound_rows(np.arange(len(documents) + 1), documents, starts, lengths)
    rows.decomposed, rows.next_token = True, next_token
    return rows


def plan_of(rows: Rows, ledger: Ledger, lower_bound: int) -> Plan:
    """The plan of sound rows."""
    plan = Plan.__new__(Plan)
    vars(plan).update(vars(rows), ledger=ledger, lower_bound=lower_bound)
    return plan


def read_rows(rows: AnyRows) -> Rows:
    """A caller's rows, with arrays that fit together. `check_pieces` then holds them against the data."""
    if isinstance(rows, Rows):
        arrays = _check_arrays(rows.offsets, rows.documents, rows.starts, rows.lengths)
        return sound_rows(*arrays, like=rows, shared=_check_shared(rows.shared, len(rows.lengths)))
    try:
        listed = list(rows)
        flat = [[operator.index(part) for part in piece] for row in listed for piece in row]
        documents, starts, lengths = np.array(flat, np.int64).reshape(len(flat), 3).T.copy()
        offsets = offsets_of(np.array([len(row) for row in listed], np.int64))
    except (TypeError, ValueError, OverflowError):
        raise faults.malformed_rows() from None
    return sound_rows(*_check_arrays(offsets, documents, starts, lengths), like=rows)


def _check_arrays(
    offsets: Ints, documents: Ints, starts: Ints, lengths: Ints
) -> tuple[Ints, Ints, Ints, Ints]:
    offsets, documents = _as_int64("offsets", offsets), _as_int64("documents", documents)
    starts, lengths = _as_int64("starts", starts), _as_int64("lengths", lengths)
    if not len(documents) == len(starts) == len(lengths):
        raise InputError(
            f"the rows have {len(documents)} documents, {len(starts)} starts and {len(lengths)} lengths. "
            "Give one of each for every piece.",
            "PACK-12",
        )
    if not kernels.offsets_cover(offsets, len(documents)):
        raise InputError(
            f"the offsets of the rows are {np.array2string(offsets, threshold=12)}. They must begin at 0, never "
            f"fall, and end at the number of pieces, {len(documents)}.",
            "PACK-12",
        )
    return offsets, documents, starts, lengths


def _check_shared(shared: Ints | None, pieces: int) -> Ints | None:
    if shared is None:
        return None
    checked = _as_int64("shared", shared)
    if len(checked) != pieces or checked.min(initial=0) < 0:
        raise trees.not_one_for_each_piece()
    return checked


def _as_int64(name: str, values: object) -> Ints:
    try:
        array = np.asarray(values)
    except ValueError:
        array = np.empty((0, 0))
    if array.ndim != 1 or (array.dtype.kind not in "iu" and len(array)):
        raise InputError(f"the {name} of the rows are not a flat array of integers. Pass one.", "PACK-12")
    return np.ascontiguousarray(array, np.int64)


def check_pieces(rows: Rows, lengths: Ints, beyond: int = 0) -> None:
    """Refuse pieces outside the documents, or that have fewer than `beyond` tokens after them."""
    piece = kernels.first_outside(rows.documents, rows.starts, rows.lengths, lengths, beyond)
    if piece >= 0:
        raise faults.bad_piece(piece_at(rows, piece), len(lengths))


def piece_at(rows: Rows, index: int) -> Piece:
    return Piece(int(rows.documents[index]), int(rows.starts[index]), int(rows.lengths[index]))


def take_rows(rows: Rows, indices: Ints) -> Rows:
    """The rows at `indices`, in that order. They are int64, also if `rows` are kept in narrower types."""
    firsts = rows.offsets[indices]
    counts = rows.offsets[indices + 1] - firsts
    offsets = offsets_of(counts)
    pieces = np.repeat(firsts - offsets[:-1], counts) + np.arange(offsets[-1])
    return _take_pieces(rows, offsets, pieces)


def _take_pieces(rows: Rows, offsets: Ints, pieces: Ints | slice) -> Rows:
    shared = None if rows.shared is None else rows.shared[pieces]
    documents, starts, lengths = (
        np.asarray(array[pieces], np.int64) for array in (rows.documents, rows.starts, rows.lengths)
    )
    return sound_rows(offsets, documents, starts, lengths, rows, shared)


def join_rows(parts: Sequence[Rows]) -> Rows:
    """The rows of each part, one after another. They have the flags of the first."""
    shared = [part.shared for part in parts if part.shared is not None]
    return sound_rows(
        offsets_of(np.concatenate([np.diff(part.offsets) for part in parts])),
        np.concatenate([part.documents for part in parts]),
        np.concatenate([part.starts for part in parts]),
        np.concatenate([part.lengths for part in parts]),
        like=parts[0],
        shared=np.concatenate(shared) if len(shared) == len(parts) else None,
    )


def take_or_fill(rows: Rows, indices: Ints, count: int) -> Rows:
    """The rows at `indices`, and then empty ones up to `count`."""
    taken = take_rows(rows, indices)
    taken.offsets = np.pad(taken.offsets, (0, count - len(taken)), "edge")
    return taken


def spread_rows(rows: Rows, count: int) -> Rows:
    """STEP-9: `count` rows, of which the given ones lie at even distances, and the others are empty."""
    rows_before = -(-np.arange(count + 1) * len(rows) // count)
    return _take_pieces(rows, rows.offsets[rows_before], slice(None))


def divide(rows: Rows, tokens: int) -> Iterator[Rows]:
    """Adjacent parts of the rows, of about `tokens` tokens each. There is always at least one."""
    begins = offsets_of(rows.lengths)[rows.offsets]
    cuts = sorted({0, *np.searchsorted(begins[:-1], np.arange(0, begins[-1], tokens)).tolist()} - {len(rows)})
    del begins
    for low, high in pairwise([*(cuts or [0]), len(rows)]):
        yield rows[low:high]


def are_pieces(batch: Sequence[object]) -> bool:
    """Whether a batch sampler gave rows of pieces, and not indices."""
    return isinstance(batch, Rows) or (len(batch) > 0 and isinstance(batch[0], list))
