"""The result types that the back ends share."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import NamedTuple

from batchspec.spec.shapes import JsonObject


class Piece(NamedTuple):
    """Adjacent tokens of one document. It compares and prints as the plain tuple ``(document, start, length)``.

    Attributes:
        document: The document's number.
        start: Where the piece begins in the document.
        length: Its number of tokens.
    """

    document: int
    start: int
    length: int

    def __repr__(self) -> str:
        return repr(tuple(self))


AnyRows = Iterable[Sequence[tuple[int, int, int]]]
"""Rows as a caller may give them: a plan, a sampler's step, or lists of ``(document, start, length)``."""


@dataclass(frozen=True, kw_only=True)
class Ledger:
    """Where every token went: ``tokens_in == tokens_out + sum(dropped.values())``.

    Ledgers add up with ``+``.

    Attributes:
        tokens_in: Tokens in the input.
        tokens_out: Tokens in the output, without padding.
        dropped: Tokens left out, by reason. A reason with no tokens is absent.
        padding: Places in the output's rows that hold no token.
        documents_in: Documents, or examples, in the input.
        documents_cut: Documents that lost some of their tokens, but not all.
        documents_split: Documents that became more than one piece.
        documents_dropped: Documents with no token in the output. Empty ones count.
        untrainable: Examples that teach the model nothing, whether kept or dropped.
        bad_rows: Rows of a file that were skipped as broken. They are in no other count.
    """

    tokens_in: int = 0
    tokens_out: int = 0
    dropped: Mapping[str, int] = field(default_factory=dict)
    padding: int = 0
    documents_in: int = 0
    documents_cut: int = 0
    documents_split: int = 0
    documents_dropped: int = 0
    untrainable: int = 0
    bad_rows: int = 0

    def __post_init__(self) -> None:
        dropped = {reason: count for reason, count in sorted(self.dropped.items()) if count}
        object.__setattr__(self, "dropped", dropped)
        if self.tokens_in != self.tokens_out + sum(dropped.values()):
            raise AssertionError(f"the ledger does not balance: {self}")

    @property
    def fill(self) -> float:
        """The share of the output's places that hold a token; 0 when there is no output."""
        return self.tokens_out / (self.tokens_out + self.padding) if self.tokens_out else 0.0

    def __add__(self, other: "Ledger") -> "Ledger":
        names = [count.name for count in fields(self) if count.name != "dropped"]
        return Ledger(
            dropped={
                reason: self.dropped.get(reason, 0) + other.dropped.get(reason, 0)
                for reason in {*self.dropped, *other.dropped}
            },
            **{name: getattr(self, name) + getattr(other, name) for name in names},
        )

    def to_dict(self) -> JsonObject:
        """The ledger as JSON values."""
        return asdict(self)


class Averages(NamedTuple):
    """The averages of DD-10.

    Attributes:
        length: The average length of a piece.
        context: The average number of earlier tokens that a token can attend to.
    """

    length: float
    context: float


class SourceUsage(NamedTuple):
    """What a run has taken from one source, on all ranks together (MIX-9).

    Attributes:
        tokens: The real tokens served.
        passes: `tokens` over the tokens that one whole pass serves.
        available: The source's tokens.
        unused: Its tokens that have never been served, cut ones included.
    """

    tokens: int
    passes: float
    available: int
    unused: int


class BucketShare(NamedTuple):
    """One source's part of one bucket of Dataset Decomposition, in an epoch (MIX-10).

    Attributes:
        length: The length of the bucket's pieces.
        source: The source's name.
        wanted: The tokens that its weight asks for.
        given: The tokens that it serves: fewer if it has too few, and more if it fills in for another.
    """

    length: int
    source: str
    wanted: int
    given: int
