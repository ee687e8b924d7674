"""Blocks of rows, as every file format hands them to the reader."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa


class BadRow(Exception):
    """One row cannot be used. The rows after it still can."""


class Block(ABC):
    """Adjacent rows of one file.

    Attributes:
        size: About how many bytes of the file the rows take, for showing progress.
    """

    size: int

    def table(self, expected: pa.Schema) -> pa.Table | None:
        """The quick way: those of the expected columns that it has, unchecked. None if that does not work."""
        return None

    @abstractmethod
    def records(self) -> Iterator[tuple[int, dict[str, Any] | BadRow]]:
        """The slow way: each row as Python values, with its index for `place`."""

    @abstractmethod
    def place(self, index: int) -> str:
        """Where a row is, in words."""


@dataclass
class TableBlock(Block):
    """Rows that are in Arrow's form already. `first` counts the rows before them."""

    rows: pa.Table
    name: str
    first: int
    size: int

    def table(self, expected: pa.Schema) -> pa.Table:
        return self.rows.select([name for name in expected.names if name in self.rows.column_names])

    def records(self) -> Iterator[tuple[int, dict[str, Any]]]:
        for low in range(0, len(self.rows), 128):
            yield from enumerate(self.rows.slice(low, 128).to_pylist(), low)

    def place(self, index: int) -> str:
        return f"{self.name}, row {self.first + index + 1}"


@dataclass
class RecordBlock(Block):
    """Rows that are parsed already."""

    rows: list[tuple[int, dict[str, Any] | BadRow]]
    describe: Callable[[int], str]
    size: int

    def records(self) -> Iterator[tuple[int, dict[str, Any] | BadRow]]:
        return iter(self.rows)

    def place(self, index: int) -> str:
        return self.describe(index)
