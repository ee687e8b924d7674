"""From a document's number back to the record that it was made from."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from batchspec.fast.kernels import Ints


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
