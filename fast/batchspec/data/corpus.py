"""The one reader: any input becomes a memory-mapped Arrow table of tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from batchspec.data.blocks import BadRow
from batchspec.data.formats import read_blocks
from batchspec.data.shapes import Tokenized, detect_tokenized, keys_of
from batchspec.data.sources import Source
from batchspec.data.spool import Spooler, map_arrow, write_arrow
from batchspec.data.tokenize import Text, detect_text
from batchspec.fast.arrow import numpy_type
from batchspec.spec import InputError

Progress = Callable[[str, int], Callable[[int], None]]
"""Called with a stage's name and size. It returns what to call with each amount of progress."""

_SAMPLE_ROWS = 100


def no_progress(stage: str, total: int) -> Callable[[int], None]:
    return lambda amount: None


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """How to get tokens from the rows of a file."""

    tokenizer: str | None = None
    eos_token: str | None = None
    text_column: str | None = None
    columns: Sequence[str] | None = None


@dataclass
class Corpus:
    """The tokens of some files.

    Attributes:
        table: The per-token columns, memory-mapped.
        left_out: The input's other columns.
    """

    table: pa.Table
    left_out: list[str]


def read_corpus(sources: list[Source], options: ReadOptions, folder: Path, progress: Progress) -> Corpus:
    """Read the sources, spooling them into `folder`."""
    shape, left_out = _detect(sources, options)
    advance = progress("Reading", sum(source.path.stat().st_size for source in sources))
    spooler = Spooler(shape)
    paths = [
        path
        for number, source in enumerate(sources)
        for path in spooler.spool(source, folder / f"spool-{number}", advance)
    ]
    return Corpus(
        _join([map_arrow(path) for path in paths] or [shape.schema.empty_table()], folder), left_out
    )


def _detect(sources: list[Source], options: ReadOptions) -> tuple[Tokenized | Text, list[str]]:
    sample: list[dict[str, Any]] = []
    where = sources[0].name
    for source in sources:
        rows = ((block, index, row) for block in read_blocks(source) for index, row in block.records())
        for block, index, row in islice(rows, _SAMPLE_ROWS):
            if not isinstance(row, BadRow):
                sample.append(row)
            elif not sample:
                raise InputError(f"{block.place(index)}: {row}. Mend or remove that row.", "PACK-12")
        if sample:
            where = source.name
            break
    text = None
    if options.tokenizer is not None:
        text = detect_text(sample, options.tokenizer, options.eos_token, options.text_column, where)
    shape = text or detect_tokenized(sample, options.columns, where)
    used = text.keys if text else shape.schema.names
    return shape, [key for key in keys_of(sample) if key not in used]


def _join(tables: list[pa.Table], folder: Path) -> pa.Table:
    """One table, in types that hold the values of all. Tables of narrower types are written again."""
    fields = []
    for name in tables[0].column_names:
        kinds = {table.schema.field(name).type for table in tables}
        if len(kinds) > 1:
            dtypes = [numpy_type(kind.value_type) for kind in kinds]
            widest = np.result_type(*dtypes)
            if widest.kind == "f" and all(
                dtype.kind != "f" for dtype in dtypes
            ):  # uint64 beside a signed type
                widest = np.dtype(np.int64)
            lists = pa.large_list if any(map(pa.types.is_large_list, kinds)) else pa.list_
            kinds = {lists(pa.from_numpy_dtype(widest))}
        fields.append((name, kinds.pop()))
    schema = pa.schema(fields)
    for number, table in enumerate(tables):
        if table.schema.types != schema.types:
            path = folder / f"widened-{number}.arrow"
            write_arrow(path, (pa.Table.from_batches([batch]).cast(schema) for batch in table.to_batches()))
            table = map_arrow(path)
        tables[number] = pa.Table.from_arrays(table.columns, schema=schema)
    return pa.concat_tables(tables)
