"""Turning a source into Arrow data that can be memory-mapped."""

import importlib
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby, takewhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from batchspec.data.engines import Advance
from batchspec.data.readers.blocks import Block
from batchspec.data.readers.formats import read_blocks
from batchspec.data.readers.origins import OriginLog, SavedOrigins
from batchspec.data.readers.shapes import Tokenized
from batchspec.data.readers.source import FileSource
from batchspec.data.readers.texts import Text, TextRow
from batchspec.data.writers.tables import write_arrow
from batchspec.fast.core.notes import Notes
from batchspec.fast.core.records import BadRow
from batchspec.fast.core.threads import cpu_count, map_ahead
from batchspec.fast.kernels import Ints
from batchspec.fast.storage.stamps import Stamp, require_unchanged
from batchspec.runtime.garbage import rare_collections
from batchspec.spec import InputError

_CONVERT_ROWS, _CONVERT_TOKENS = 2048, 2**21  # The most that are held as Python values.
_CHARACTERS_A_TOKEN = 4
SHOWN_FAULTS = 3


@dataclass(frozen=True)
class CorpusPart:
    """Sound rows in a file that can be mapped: an input as it is, or a spool."""

    source: FileSource
    schema: pa.Schema
    rows: int

    def table(self) -> pa.Table:
        module = importlib.import_module(f"batchspec.data.readers.formats.{self.source.format}")
        require_unchanged(self.source.stamps)
        return module.map_table(self.source, self.schema.names)


def write_part(path: Path, tables: Iterator[pa.Table]) -> CorpusPart:
    schema, rows = write_arrow(path, tables)
    return CorpusPart(FileSource(path, str(path), "arrow", stamps=(Stamp.of(path),)), schema, rows)


def bad_row(place: str, fault: BadRow) -> InputError:
    return InputError(f"{place}: {fault}. Mend that row, or pass --skip-bad-rows.", "PACK-12")


class SourceBlock(NamedTuple):
    source: FileSource
    block: Block


def _read_all(sources: list[FileSource], columns: Collection[str]) -> Iterator[SourceBlock]:
    return (SourceBlock(source, block) for source in sources for block in read_blocks(source, columns))


def blocks_for(shape: Tokenized | Text, sources: list[FileSource]) -> Iterator[SourceBlock]:
    """The blocks of the sources, with the columns that the shape looks at."""
    return _read_all(sources, shape.keys if isinstance(shape, Text) else shape.expected.names)


class _CheckedRows(NamedTuple):
    """Sound rows, as a table or still to be converted, and where they stood."""

    rows: pa.Table | list[Any]
    stretch: int
    numbers: Ints


def count_rows(sources: list[FileSource], advance: Advance) -> int:
    count = 0
    for _, block in _read_all(sources, ()):
        count += len(block)
        advance(block.size)
    return count


@dataclass
class Spool:
    """The task of checking and converting some sources' rows, and its result.

    Attributes:
        stem: The start of the names of the files that it writes.
        number: Its place among the tasks of its corpus.
        joins_files: Whether several files are copied into one even if each could be mapped.
        wanted: The numbers of the rows to read, in order; None for all.
        parts: The sound rows: one part, or more if the types change on the way.
        faults: What is wrong with the first few of the `bad_rows` that were skipped.
        notes: What else could not be used as it was given.
        records: The sound rows of text, each of which may become several documents.
        used: The columns of text that some row's layout has read.
        columns: Every column that some row has, in the order first seen.
        origins: The record that each of its documents comes from.
    """

    sources: list[FileSource]
    shape: Tokenized | Text
    stem: Path
    skip_bad_rows: bool
    number: int = 0
    joins_files: bool = False
    wanted: Ints | None = None
    parts: list[CorpusPart] = field(default_factory=list)
    bad_rows: int = 0
    faults: list[str] = field(default_factory=list)
    notes: Notes = field(default_factory=Notes)
    records: int = 0
    used: set[str] = field(default_factory=set)
    columns: dict[str, None] = field(default_factory=dict)
    origins: SavedOrigins = field(init=False)

    def __call__(self, advance: Advance) -> "Spool":
        log = OriginLog()
        parts = list(takewhile(bool, (self._as_it_is(source, log) for source in self.sources)))
        if len(parts) < len(self.sources):
            self.write(self._wanted_blocks(), advance)
        else:
            advance(sum(source.size for source in self.sources))
            self.parts, self.origins = list(filter(None, parts)), log.save(Path(f"{self.stem}-origins.npy"))
        return self

    @rare_collections()
    def write(self, blocks: Iterable[SourceBlock], advance: Advance) -> None:
        """Spool the sound rows of these blocks."""
        log = OriginLog()
        for _, tables in groupby(filter(len, self._tables(blocks, log, advance)), lambda table: table.schema):
            self.parts.append(write_part(Path(f"{self.stem}-{len(self.parts)}.arrow"), tables))
        self.origins = log.save(Path(f"{self.stem}-origins.npy"))

    def _quick(self, block: Block) -> pa.Table | None:
        if isinstance(self.shape, Text) or (table := block.table(self.shape.expected)) is None:
            return None
        return self.shape.accept(table)

    def _as_it_is(self, source: FileSource, log: OriginLog) -> CorpusPart | None:
        """The source itself, if it can be mapped and has no bad row."""
        is_copied = self.wanted is not None or (self.joins_files and len(self.sources) > 1)
        if is_copied or self.shape.rename or source.format not in ("arrow", "megatron", "tokens"):
            return None
        schema, rows = None, 0
        for _, block in blocks_for(self.shape, [source]):
            if not block.mapped or (table := self._quick(block)) is None:
                return None
            schema, rows = table.schema, rows + len(table)
            log.add(log.enter(source, block), block.numbers())
            self.columns |= dict.fromkeys(block.columns)
        return CorpusPart(source, schema, rows) if rows else None

    def _wanted_blocks(self) -> Iterator[SourceBlock]:
        first = 0
        for source, block in blocks_for(self.shape, self.sources):
            if self.wanted is not None:
                low, first = first, first + len(block)
                block = block.take(self.wanted[(self.wanted >= low) & (self.wanted < first)] - low)
            yield SourceBlock(source, block)
            if self.wanted is not None and first > self.wanted.max(initial=-1):
                return

    def _tables(self, blocks: Iterable[SourceBlock], log: OriginLog, advance: Advance) -> Iterator[pa.Table]:
        def batches() -> Iterator[_CheckedRows]:
            threads = min(cpu_count(), 4)
            for (source, block), table in map_ahead(
                lambda each: (each, self._quick(each.block)), blocks, threads, threads
            ):
                stretch = log.enter(source, block)
                if table is None:
                    yield from self._row_by_row(block, stretch)
                else:
                    yield _CheckedRows(table, stretch, block.numbers(len(table)))
                self.columns |= dict.fromkeys(block.columns)
                for index in block.blank_rows:
                    self.notes.add("blank_row", block.place(index))
                advance(block.size)

        def convert(checked: _CheckedRows) -> tuple[_CheckedRows, Notes]:
            rows, stretch, numbers = checked
            notes, counts = Notes(), list[int]()
            if isinstance(self.shape, Text):
                rows = self.shape.convert(rows, notes, counts)
                numbers = np.repeat(numbers, counts)
            elif isinstance(rows, list):
                rows = self.shape.convert(rows, notes)
            return _CheckedRows(rows, stretch, numbers), notes

        # A tokenizer works without the GIL, so one batch is encoded while its neighbours are in Python.
        for (table, stretch, numbers), notes in map_ahead(convert, batches(), 2, 2):
            self.notes.extend(notes)
            log.add(stretch, numbers)
            yield table

    def _row_by_row(self, block: Block, stretch: int) -> Iterator[_CheckedRows]:
        rows: list[Any] = []
        numbers, tokens = list[int](), 0
        for (index, record), number in zip(block.records(), block.numbers().tolist(), strict=True):
            try:
                if isinstance(record, BadRow):
                    raise record
                row = self.shape.check(record, block.place(index))
                if isinstance(row, TextRow):
                    rows.append(row._replace(number=(self.number << 40) + self.records))
                    self.records += 1
                    self.used |= row.used
                    tokens += row.characters // _CHARACTERS_A_TOKEN
                else:
                    rows.append(row)
                    tokens += len(row[self.shape.schema.names[0]])
                self.columns |= dict.fromkeys(record)
                numbers.append(number)
            except BadRow as fault:
                if not self.skip_bad_rows:
                    raise bad_row(block.place(index), fault) from None
                self.bad_rows += 1
                if self.bad_rows <= SHOWN_FAULTS:
                    self.faults.append(f"{block.place(index)}: {fault}")
            if len(rows) == _CONVERT_ROWS or tokens > _CONVERT_TOKENS:
                yield _CheckedRows(rows, stretch, np.array(numbers))
                rows, numbers, tokens = [], [], 0
        if rows:
            yield _CheckedRows(rows, stretch, np.array(numbers))
