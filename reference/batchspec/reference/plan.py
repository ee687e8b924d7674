"""Rows of pieces, and the ledger that follows from them."""

from collections import Counter
from collections.abc import Iterable
from typing import Self

from batchspec.spec import Ledger, faults
from batchspec.spec.options import as_integer
from batchspec.spec.results import Piece


class Rows(list[list[Piece]]):
    """A list of rows, each a list of ``(document, start, length)``."""

    decomposed = False
    next_token = False

    def _of_decomposition(self, next_token: bool) -> Self:
        """DD-11: mark the rows, so that a collator lays them out as buckets."""
        self.decomposed, self.next_token = True, next_token
        return self

    def rows(self) -> list[list[Piece]]:
        """The rows, as plain lists."""
        return [list(row) for row in self]


class Plan(Rows):
    """Rows, and the ledger that accounts for them."""

    def __init__(self, rows: Iterable[list[Piece]], ledger: Ledger, lower_bound: int) -> None:
        super().__init__(rows)
        self.ledger = ledger
        self.lower_bound = lower_bound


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


def account(lengths: list[int], rows: list[list[Piece]], dropped: dict[str, int], padding: int) -> Ledger:
    """PACK-2: count what the rows hold of each document."""
    kept = [0] * len(lengths)
    pieces: Counter[int] = Counter()
    for row in rows:
        for document, _, length in row:
            kept[document] += length
            pieces[document] += 1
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
