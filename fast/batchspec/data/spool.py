"""Turning a source into Arrow files that can be memory-mapped."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, groupby
from pathlib import Path

import pyarrow as pa

from batchspec.data.blocks import BadRow, Block
from batchspec.data.formats import read_blocks
from batchspec.data.shapes import Tokenized
from batchspec.data.sources import Source
from batchspec.data.tokenize import Text
from batchspec.spec import InputError

_CONVERT_ROWS = 2048


def write_arrow(path: Path, tables: Iterable[pa.Table]) -> None:
    """Write one or more tables of one schema as an Arrow stream, which is what ``datasets`` maps."""
    rest = iter(tables)
    first = next(rest)
    with pa.OSFile(str(path), "wb") as sink, pa.ipc.new_stream(sink, first.schema) as writer:
        for table in chain([first], rest):
            writer.write_table(table)


def map_arrow(path: Path) -> pa.Table:
    """An Arrow stream's table, without reading it."""
    return pa.ipc.open_stream(pa.memory_map(str(path))).read_all()


@dataclass
class Spooler:
    """Checks and converts the rows of sources."""

    shape: Tokenized | Text

    def spool(self, source: Source, stem: Path, advance: Callable[[int], None]) -> list[Path]:
        """Write the source's rows next to `stem`: one file, or more if the types change on the way."""
        paths: list[Path] = []
        for _, tables in groupby(self._tables(source, advance), lambda table: table.schema):
            paths.append(stem.with_name(f"{stem.name}-{len(paths)}.arrow"))
            write_arrow(paths[-1], tables)
        return paths

    def _tables(self, source: Source, advance: Callable[[int], None]) -> Iterator[pa.Table]:
        shape = self.shape
        for block in read_blocks(
            source, shape.expected.names if isinstance(shape, Tokenized) else shape.keys
        ):
            table = block.table(shape.expected) if isinstance(shape, Tokenized) else None
            if isinstance(shape, Tokenized) and table is not None:
                table = shape.accept(table)
            yield from self._row_by_row(block) if table is None else [table]
            advance(block.size)

    def _row_by_row(self, block: Block) -> Iterator[pa.Table]:
        rows: list = []  # type: ignore[type-arg]
        for index, record in block.records():
            try:
                if isinstance(record, BadRow):
                    raise record
                rows.append(self.shape.check(record))
            except BadRow as fault:
                raise InputError(
                    f"{block.place(index)}: {fault}. Mend or remove that row.", "PACK-12"
                ) from None
            if len(rows) == _CONVERT_ROWS:
                yield self.shape.convert(rows)
                rows = []
        if rows:
            yield self.shape.convert(rows)
