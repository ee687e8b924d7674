"""Noting, while rows are read, which record of which file each document comes from."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from batchspec.data.readers.blocks import Block
from batchspec.data.readers.source import FileSource
from batchspec.fast.kernels import Ints
from batchspec.fast.storage.origins import FileStretch, Origin, find_origin


class StretchRead(NamedTuple):
    """What one task read of one part of a file. `start` is that of the part, and `lines` count from there."""

    file: str
    unit: str
    start: int
    lines: int


@dataclass
class OriginLog:
    """The origins of one task's documents, as the runs of `find_origin`."""

    stretches: list[StretchRead] = field(default_factory=list)
    documents: int = 0
    _runs: list[Ints] = field(default_factory=list)
    _source: FileSource | None = None
    _expected: tuple[int, int] | None = None

    def enter(self, source: FileSource, block: Block) -> int:
        """Note that a block is read, and return the number of its stretch."""
        if source is self._source:
            self.stretches.pop()
        self._source = source
        self.stretches.append(StretchRead(source.name, block.unit, source.start, block.lines_reached))
        return len(self.stretches) - 1

    def add(self, stretch: int, records: Ints) -> None:
        """Note the record of each of the next documents."""
        if not len(records):
            return
        follows = self._expected == (stretch, int(records[0]))
        firsts = np.flatnonzero(np.diff(records, prepend=records[0] - follows) != 1)
        if len(firsts):
            self._runs.append(
                np.stack([self.documents + firsts, np.full(len(firsts), stretch), records[firsts]], 1)
            )
        self.documents += len(records)
        self._expected = stretch, int(records[-1]) + 1

    def save(self, path: Path) -> "SavedOrigins":
        np.save(path, np.concatenate([np.empty((0, 3), np.int64), *self._runs]))
        return SavedOrigins(path, self.stretches, self.documents)


class SavedOrigins(NamedTuple):
    """A log whose runs are in a file, since chats may need one for each document."""

    path: Path
    stretches: list[StretchRead]
    documents: int


def place_stretches(of_tasks: Sequence[Sequence[StretchRead]]) -> list[list[FileStretch]]:
    """Count the lines before each stretch. A task that enters a file in the middle cannot know them."""
    placed = _with_lines_before(stretch for stretches in of_tasks for stretch in stretches)
    return [list(islice(placed, len(stretches))) for stretches in of_tasks]


def _with_lines_before(stretches: Iterable[StretchRead]) -> Iterator[FileStretch]:
    lines_before, earlier = 0, None
    for stretch in stretches:
        if earlier is None or stretch.start == 0:
            lines_before = 0
        elif stretch.start != earlier.start:
            lines_before += earlier.lines
        yield FileStretch(stretch.file, stretch.unit, lines_before)
        earlier = stretch


class CorpusOrigins:
    """The origins of the documents of several tasks, end to end."""

    def __init__(self, of_tasks: Sequence[SavedOrigins], tokenizer: str | None) -> None:
        self._paths, self._tokenizer = [saved.path for saved in of_tasks], tokenizer
        self._stretches = place_stretches([saved.stretches for saved in of_tasks])
        self._firsts = list(accumulate((saved.documents for saved in of_tasks), initial=0))

    def origin(self, row: int) -> Origin:
        task = bisect_right(self._firsts, row) - 1
        runs = np.load(self._paths[task], "r")
        return find_origin(runs, self._stretches[task], row - self._firsts[task], self._tokenizer)
