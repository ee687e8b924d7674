"""Finding where the documents of a token file end, a block at a time."""

import gzip
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from batchspec.data.engines import Advance
from batchspec.data.readers.formats import reading
from batchspec.data.readers.tokens.layouts import TYPE_OPTION, Boundaries, TokenLayout, damaged, map_array
from batchspec.fast.core.arrow import to_numpy
from batchspec.fast.kernels import Ints
from batchspec.spec import InputError

BLOCK = 2**20
"""The tokens, or the ends, that are looked at together."""


def write_offsets(layout: TokenLayout, separator_id: int | None, path: Path, advance: Advance) -> None:
    """Write 0 and then each document's end to `path`, as int64. The documents cover every token once."""
    last = 0
    with path.open("wb") as file:
        file.write(np.int64(0).tobytes())
        for ends in _ends(layout, separator_id):
            if len(ends):
                file.write(ends.tobytes())
                last = int(ends[-1])
    if last != layout.count:
        raise InputError(
            f"{layout.name} disagrees with its index: it holds {layout.count:,} tokens of {layout.token_type}, "
            f"and {layout.index} describes {last:,}. If either is cut short, copy it again. "
            f"Otherwise correct {TYPE_OPTION}."
        )
    advance(layout.count)


def _ends(layout: TokenLayout, separator_id: int | None) -> Iterator[Ints]:
    if layout.index is None:
        if layout.boundaries is Boundaries.ROWS:
            return _row_ends(layout)
        return _separated_ends(layout, separator_id)
    if layout.boundaries is Boundaries.INDEX:
        return _index_ends(layout.index, layout.name)
    return _table_ends(layout.index, layout.name)


def _row_ends(layout: TokenLayout) -> Iterator[Ints]:
    rows = layout.count // max(layout.row_length, 1)
    for first in range(0, rows, BLOCK):
        yield (np.arange(first, min(first + BLOCK, rows), dtype=np.int64) + 1) * layout.row_length


def _separated_ends(layout: TokenLayout, separator_id: int | None) -> Iterator[Ints]:
    tokens = layout.tokens()
    for first in range(0, len(tokens), BLOCK):
        ends = np.flatnonzero(tokens[first : first + BLOCK] == separator_id) + first
        if layout.boundaries is Boundaries.SEPARATOR_AFTER:
            ends += 1
        yield ends[(ends > 0) & (ends < len(tokens))]
    if len(tokens):
        yield np.array([len(tokens)], np.int64)


def _index_ends(index: Path, name: str) -> Iterator[Ints]:
    if index.stat().st_size % 8:
        raise damaged(name, f"{index.name} is cut short")
    all_ends, last = map_array(index, "int64"), 0
    for first in range(0, len(all_ends), BLOCK):
        ends = all_ends[first : first + BLOCK]
        backward = ends < np.append(last, ends[:-1])
        if backward.any():
            number = first + backward.argmax() + 1
            raise damaged(name, f"in {index.name}, document {number} ends before it begins")
        last = ends[-1]
        yield ends


def _table_ends(table: Path, name: str) -> Iterator[Ints]:
    last = rows = 0
    for batch in _table_batches(table):
        starts, ends = to_numpy(batch["f0"]), to_numpy(batch["f1"])
        expected = np.append(last, ends[:-1])
        wrong = (starts != expected) | (ends < starts)
        if wrong.any():
            at = wrong.argmax()
            if starts[at] > expected[at]:
                what = f"leaves a gap: it begins at token {starts[at]:,}, not {expected[at]:,}"
            elif starts[at] < expected[at]:
                what = f"overlaps what comes before: it begins at token {starts[at]:,}, not {expected[at]:,}"
            else:
                what = "ends before it begins"
            raise damaged(name, f"row {rows + at + 1} of {table.name} {what}")
        last, rows = ends[-1], rows + len(ends)
        yield ends


def _table_batches(table: Path) -> Iterator[pa.RecordBatch]:
    """The first two columns of dolma's table, which has no header."""
    with reading(str(table)):
        with gzip.open(table) as file:
            if not file.read(1):
                return
        columns = {"f0": pa.int64(), "f1": pa.int64()}
        with pa.input_stream(str(table), compression="gzip") as stream:
            batches = pyarrow.csv.open_csv(
                stream,
                pyarrow.csv.ReadOptions(autogenerate_column_names=True, use_threads=False),
                pyarrow.csv.ParseOptions(newlines_in_values=True),
                pyarrow.csv.ConvertOptions(
                    column_types=columns, include_columns=list(columns), null_values=[]
                ),
            )
            yield from filter(len, batches)
