"""From a document's number back to the record that it was made from."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from batchspec.fast.kernels import Ints

_MOST_RUNS = 2**16


class Origin(NamedTuple):
    """The record of an input file that a document was made from.

    Attributes:
        file: The file, as it was named when it was read.
        unit: What `record` counts: ``"line"``, ``"row"`` or ``"entry"``.
        record: Its number in the file, from 1.
        tokenizer: The name of the tokenizer, if batchspec tokenized it.
    """

    file: str
    unit: str
    record: int
    tokenizer: str | None


class Whereabouts(NamedTuple):
    """What opens a store again.

    Attributes:
        folders: The paths or URLs of stores that ``batchspec tokenize`` wrote, end to end.
        kept: If it shows only some of their documents, the first and the end of each run of those.
    """

    folders: list[str]
    kept: list[list[int]] | None = None

    def showing(self, indices: Ints | None) -> "Whereabouts | None":
        """The same for a choice of the documents. None if that is too scattered to be written down."""
        if indices is None:
            return self
        begins = np.flatnonzero(np.diff(indices, prepend=-2) != 1)
        if not 0 < len(begins) <= _MOST_RUNS:
            return None
        lasts = np.append(begins[1:], len(indices)) - 1
        return self._replace(kept=np.stack([indices[begins], indices[lasts] + 1], axis=1).tolist())


class Origins(Protocol):
    """The origins of all the rows of a store."""

    def origin(self, row: int) -> Origin: ...


class FileStretch(NamedTuple):
    """A stretch of an input file. The numbers of its records leave out the `lines_before` it."""

    file: str
    unit: str
    lines_before: int


def find_origin(runs: Ints, stretches: Sequence[FileStretch], document: int, tokenizer: str | None) -> Origin:
    """A run is the three numbers (document, stretch, record). Each further document comes from the next record."""
    first, stretch, record = runs[np.searchsorted(runs[:, 0], document, side="right") - 1].tolist()
    file, unit, lines_before = stretches[stretch]
    return Origin(file, unit, lines_before + record + document - first, tokenizer)
