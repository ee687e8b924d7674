"""What can be wrong with a batch in itself, whatever examples it was made from."""

from typing import NamedTuple

from batchspec.spec import rules


class Kind(NamedTuple):
    """One way to go wrong. Its harm is that of its rule, unless it has its own."""

    name: str
    rule: str
    message: str
    own_harm: str = ""

    @property
    def harm(self) -> str:
        return self.own_harm or rules()[self.rule].harm


class Fault(NamedTuple):
    """A kind of fault in one batch: its first place, with the rows laid end to end, and how many it has."""

    kind: Kind
    place: int
    places: int = 1
    detail: str = ""

    @property
    def message(self) -> str:
        return f"{self.kind.message} ({self.detail})" if self.detail else self.kind.message


class Undecodable(Exception):
    """A batch cannot be read. The message has the key and the shape."""


_LEAK = "the model learns from context that it will never have, and nothing fails."

CROSSING = Kind("crossing", "COLL-5", "a target crosses from one document into the next")
LEAK = Kind("leak", "COLL-6", "documents see each other", _LEAK)
FLAT_MASK = Kind("leak", "COLL-7", "documents see each other: a packed batch has a mask of only 0 and 1")
CACHE = Kind("leak", "COLL-7", "documents see each other: a packed batch turns the cache on")
DISAGREEMENT = Kind(
    "disagreement",
    "COLL-6",
    "the batch's signals disagree",
    "depending on which of them the model reads, documents see each other or are torn apart.",
)
FUTURE = Kind(
    "future",
    "COLL-7",
    "a token sees later ones",
    "the model copies its targets, and the loss looks excellent.",
)
WINDOW = Kind(
    "window",
    "COLL-7",
    "a token sees only part of its document",
    "the model learns without the start of the text.",
)
POSITIONS = Kind(
    "positions",
    "COLL-4",
    "positions do not count from 0 through each document",
    "the model is trained at other positions than it is used at, and may find boundaries in the wrong places.",
)
PADDING_TARGET = Kind("padding", "COLL-1", "padding is a target", "the model learns to write padding.")
FROM_PADDING = Kind(
    "padding",
    "COLL-1",
    "a target is predicted from padding",
    "each padded row adds noise to the loss, which so depends on the other rows of the batch.",
)
NO_KEY = Kind(
    "no key",
    "COLL-7",
    "a row of the mask has no key to attend to",
    "its softmax is NaN in many kernels, and that spreads to the loss. Let padding attend to itself.",
)
WIDE_OFFSETS = Kind(
    "types",
    "COLL-6",
    "offsets are not 32-bit integers",
    "the kernels of variable-length attention refuse them.",
)
TYPES = Kind("types", "COLL-12", "values are not of a kind that a model takes")
