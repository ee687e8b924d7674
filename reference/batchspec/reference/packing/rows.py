"""Rows of pieces, and the ledger that follows from them."""

import operator
from collections import Counter
from collections.abc import Iterable
from typing import SupportsIndex, overload

from batchspec.spec import Ledger, Piece, faults, trees
from batchspec.spec.options.checks import as_integer
from batchspec.spec.results import AnyRows

Row = list[Piece]


class Rows(list[Row]):
    """A list of rows, each a list of pieces.

    Attributes:
        decomposed: Whether a collator lays them out as the rows of a bucket (DD-11).
        next_token: Whether it reads one token past each piece (DD-11).
        shared: In rows of trees, the tokens that each piece shares with the one before it (SHARE-7).
    """

    def __init__(
        self,
        rows: Iterable[Row] = (),
        *,
        decomposed: bool = False,
        next_token: bool = False,
        shared: list[list[int]] | None = None,
    ) -> None:
        super().__init__(rows)
        self.decomposed = decomposed
        self.next_token = next_token
        self.shared = shared

    @overload
    def __getitem__(self, index: SupportsIndex) -> Row: ...

    @overload
    def __getitem__(self, index: slice) -> "Rows": ...

    def __getitem__(self, index: SupportsIndex | slice) -> "Row | Rows":
        """DD-11: a slice of rows makes the same batch as those rows do in the whole."""
        if isinstance(index, slice):
            shared = None if self.shared is None else self.shared[index]
            return Rows(
                super().__getitem__(index),
                decomposed=self.decomposed,
                next_token=self.next_token,
                shared=shared,
            )
        return super().__getitem__(index)

    def rows(self) -> list[Row]:
        """The rows, as plain lists."""
        return [list(row) for row in self]


class Plan(Rows):
    """Rows, and the ledger that accounts for them."""

    def __init__(self, rows: Rows, ledger: Ledger, lower_bound: int) -> None:
        super().__init__(rows, decomposed=rows.decomposed, next_token=rows.next_token)
        self.ledger = ledger
        self.lower_bound = lower_bound


def read_rows(rows: AnyRows) -> Rows:
    """PACK-12: any rows, as lists of pieces with named fields."""
    try:
        listed = [[Piece(*map(operator.index, piece)) for piece in row] for row in rows]
    except TypeError:
        raise faults.malformed_rows() from None
    shared = rows.shared if isinstance(rows, Rows) else None
    if shared is not None and list(map(len, shared)) != list(map(len, listed)):
        raise trees.not_one_for_each_piece()
    return Rows(
        listed,
        decomposed=getattr(rows, "decomposed", False),
        next_token=getattr(rows, "next_token", False),
        shared=shared,
    )


def check_piece(piece: Piece, lengths: list[int]) -> None:
    """PACK-12: a piece lies inside its document."""
    if not 0 <= piece.document < len(lengths):
        raise faults.bad_piece(piece, len(lengths))
    if not 0 <= piece.start <= piece.start + piece.length <= lengths[piece.document]:
        raise faults.bad_piece(piece, len(lengths))


def tokens_in(rows: Iterable[Row]) -> int:
    return sum(piece.length for row in rows for piece in row)


def read_lengths(lengths: Iterable[int]) -> list[int]:
    """PACK-12: the lengths as a list of integers."""
    if not isinstance(lengths, Iterable):
        raise faults.not_lengths(lengths)
    checked = []
    for document, value in enumerate(lengths):
        length = as_integer(value)
        if length is None or length < 0:
            raise faults.bad_length(document, value)
        checked.append(length)
    if sum(checked) > faults.MAX_TOKENS:
        raise faults.too_many_tokens()
    return checked


def account(lengths: list[int], rows: list[Row], dropped: dict[str, int], padding: int) -> Ledger:
    """PACK-2: count what the rows hold of each document."""
    kept = [0] * len(lengths)
    pieces: Counter[int] = Counter()
    for row in rows:
        for piece in row:
            kept[piece.document] += piece.length
            pieces[piece.document] += 1
    return Ledger(
        tokens_in=sum(lengths),
        tokens_out=sum(kept),
        dropped=dropped,
        padding=padding,
        documents_in=len(lengths),
        documents_cut=sum(0 < tokens < length for tokens, length in zip(kept, lengths)),
        documents_split=sum(count > 1 for count in pieces.values()),
        documents_dropped=kept.count(0),
    )
