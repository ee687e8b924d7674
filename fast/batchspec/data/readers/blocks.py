"""Blocks of rows, as every file format hands them to the reader."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from batchspec.data.readers.source import FileSource
from batchspec.fast.core.arrow import from_numpy, is_list
from batchspec.fast.core.records import BadRow, Record
from batchspec.fast.kernels import Ints

_MAPPED_ROWS = 2**14
_LISTED_ROWS, _LISTED_BYTES = 128, 2**20  # The most that become Python values at once.


class Block(ABC):
    """Adjacent rows of one file.

    Attributes:
        size: About how many bytes of the file the rows take, for showing progress.
        mapped: Whether its table is a view of the file.
        columns: The names of all its columns, read or not. A block of text knows them once `table` has worked.
        blank_rows: The indices of rows that hold only spaces, which are not among its rows.
        unit: What its `numbers` count.
        lines_reached: If they count from the start of the source's part, the line ends from there to its own end.
    """

    size: int
    mapped = False
    columns: Sequence[str] = ()
    blank_rows: Sequence[int] = ()
    unit = "line"
    lines_reached = 0

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def take(self, rows: Ints) -> "Block":
        """Only these of its rows, in order. They keep their places."""

    def table(self, expected: pa.Schema) -> pa.Table | None:
        """The quick way: those of the expected columns that it has, unchecked. None if that does not work."""
        return None

    @abstractmethod
    def records(self) -> Iterator[tuple[int, Record | BadRow]]:
        """The slow way: each row as Python values, with its index for `place`."""

    @abstractmethod
    def place(self, index: int) -> str:
        """Where a row is, in words."""

    @abstractmethod
    def numbers(self, count: int | None = None) -> Ints:
        """Each row's number in its file, from 1. `count` is the block's length, if the caller knows it."""


@dataclass
class TableBlock(Block):
    """Rows that are in Arrow's form already. `first` counts the rows before them."""

    rows: pa.Table
    name: str
    first: int
    size: int
    mapped: bool = False
    taken: Ints | None = None
    columns: Sequence[str] = ()
    unit = "row"

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, rows: Ints) -> "TableBlock":
        return replace(self, rows=self.rows.take(from_numpy(rows)), mapped=False, taken=rows)

    def table(self, expected: pa.Schema) -> pa.Table:
        return self.rows.select(
            [at for at, name in enumerate(self.rows.column_names) if name in expected.names]
        )

    def records(self) -> Iterator[tuple[int, Record | BadRow]]:
        nested = [field for field in self.rows.schema if _needs_restoring(field.type)]
        size = self.rows.get_total_buffer_size()
        step = min(_LISTED_ROWS, 1 + len(self.rows) * _LISTED_BYTES // max(1, size))
        for low in range(0, len(self.rows), step):
            for index, record in enumerate(_as_records(self.rows.slice(low, step)), low):
                try:
                    yield (
                        index,
                        record | {field.name: _restore(record[field.name], field.type) for field in nested},
                    )
                except ValueError:
                    yield index, BadRow("a column that is typed as JSON holds something else")

    def place(self, index: int) -> str:
        return f"{self.name}, row {self.first + (index if self.taken is None else self.taken[index]) + 1}"

    def numbers(self, count: int | None = None) -> Ints:
        return (np.arange(len(self.rows)) if self.taken is None else self.taken) + self.first + 1


class Unreadable:
    """Stands for a value that Python cannot hold. It spoils its row only if its column is used."""

    def __repr__(self) -> str:
        return "beyond Python's types"


def _as_records(rows: pa.Table) -> list[Record]:
    records: list[Record] = [{} for _ in range(len(rows))]
    for name, column in zip(rows.column_names, rows.columns):
        for record, value in zip(records, _as_values(column)):
            record[name] = value
    return records


def _as_values(column: pa.ChunkedArray) -> list[Any]:
    try:
        return list(column.to_pylist())
    except (OverflowError, ValueError, pa.ArrowException):  # As for a time past the year 9999.
        if len(column) == 1:
            return [Unreadable()]
        return [value for row in range(len(column)) for value in _as_values(column.slice(row, 1))]


def mapped_blocks(table: pa.Table, source: FileSource) -> Iterator[Block]:
    """The blocks of a table that is a view of the source's files."""
    for first in range(0, len(table), _MAPPED_ROWS):
        rows = table.slice(first, _MAPPED_ROWS)
        size = source.size * len(rows) // len(table)
        yield TableBlock(
            rows, source.name, source.start + first, size, mapped=True, columns=table.column_names
        )


def _needs_restoring(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind) or pa.types.is_map(kind) or isinstance(kind, pa.JsonType):
        return True
    return is_list(kind) and _needs_restoring(kind.value_type)


def _restore(value: Any, kind: pa.DataType) -> Any:
    """A value as JSON had it. Arrow gives each object the keys of all the others, or else stores it as text."""
    if value is None or isinstance(value, Unreadable):
        return value
    if isinstance(kind, pa.JsonType):
        return json.loads(value)
    if pa.types.is_struct(kind):
        return {
            field.name: _restore(value[field.name], field.type)
            for field in kind
            if value[field.name] is not None
        }
    if pa.types.is_map(kind):
        return {key: _restore(item, kind.item_type) for key, item in value}
    return [_restore(item, kind.value_type) for item in value] if is_list(kind) else value


@dataclass
class RecordBlock(Block):
    """Rows that are parsed already, each with the number of the line where it begins."""

    rows: list[tuple[int, Record | BadRow]]
    name: str
    size: int
    blank_rows: Sequence[int] = ()

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, rows: Ints) -> "RecordBlock":
        return replace(self, rows=[self.rows[row] for row in rows])

    def records(self) -> Iterator[tuple[int, Record | BadRow]]:
        return iter(self.rows)

    def place(self, index: int) -> str:
        return f"{self.name}, line {index}"

    def numbers(self, count: int | None = None) -> Ints:
        return np.array([line for line, _ in self.rows], np.int64)


@dataclass
class EntryBlock(RecordBlock):
    """Entries of a file that may have them all on one line. `first` counts the entries before them."""

    first: int = 0
    unit = "entry"

    def numbers(self, count: int | None = None) -> Ints:
        return np.arange(len(self.rows)) + self.first + 1
