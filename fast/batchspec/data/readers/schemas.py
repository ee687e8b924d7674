"""Giving the parts of a corpus one schema."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from batchspec.data.engines import Advance, Engine
from batchspec.data.readers.shapes import GROUP
from batchspec.data.readers.spool import CorpusPart, write_part
from batchspec.fast.core.arrow import from_numpy, list_array, list_offsets, numpy_type, widest_type
from batchspec.spec import InputError
from batchspec.spec.columns import IMPLIED, describe_column


def widest_schema(schemas: Sequence[pa.Schema]) -> pa.Schema:
    """The columns of all, in types that hold the values of all."""
    fields = []
    for name in dict.fromkeys(name for schema in schemas for name in schema.names):
        kinds = [schema.field(name).type for schema in schemas if name in schema.names]
        if len(kinds) < len(schemas):
            if name == GROUP:  # It only says what may be shared.
                continue
            if name not in IMPLIED:
                raise InputError(
                    f"only some sources have the column {name!r}. Name the columns to keep with --column."
                )
            if name == "labels":  # The tokens stand in for them.
                kinds += [schema.field("input_ids").type for schema in schemas]
        fields.append((name, _widest_of(name, kinds)))
    return pa.schema(fields)


def _widest_of(name: str, kinds: list[pa.DataType]) -> pa.DataType:
    if name == GROUP:
        return pa.int64()
    if not describe_column(name).is_list:
        return kinds[0] if len(set(kinds)) == 1 else pa.float64()
    if len(set(kinds)) == 1:
        return kinds[0]
    lists = pa.large_list if any(map(pa.types.is_large_list, kinds)) else pa.list_
    return lists(pa.from_numpy_dtype(widest_type({numpy_type(kind.value_type) for kind in kinds})))


def conform(parts: Sequence[CorpusPart], schema: pa.Schema, folder: Path, engine: Engine) -> list[CorpusPart]:
    """The parts, of which those with other types or columns than `schema` are copied to `folder`."""
    conformed = list(parts)
    unlike = [
        at
        for at, part in enumerate(parts)
        if (part.schema.names, part.schema.types) != (schema.names, schema.types)
    ]
    tasks = (partial(_copy, parts[at], schema, folder / f"widened-{at}.arrow") for at in unlike)
    for at, part in zip(unlike, engine.run(tasks, lambda amount: None)):
        conformed[at] = part
    return conformed


def _copy(part: CorpusPart, schema: pa.Schema, path: Path, advance: Advance) -> CorpusPart:
    # Taking the rows copies them, so that a cast does not convert the whole list that they are a slice of.
    batches = (batch.take(np.arange(len(batch))) for batch in part.table().to_batches(max_chunksize=1024))
    return replace(write_part(path, (widened(rows, schema) for rows in batches)), schema=schema)


def widened(rows: pa.RecordBatch, schema: pa.Schema) -> pa.Table:
    """The rows in the columns and types of `widest_schema`."""
    columns = [rows[name] if name in rows.schema.names else _implied(name, rows) for name in schema.names]
    return pa.Table.from_arrays(columns, schema.names).cast(schema)


def _implied(name: str, rows: pa.RecordBatch) -> pa.Array:
    """The values that a column's absence stands for."""
    if name == "example_weight":
        return from_numpy(np.ones(len(rows)))
    if name == "labels":
        return rows["input_ids"]
    offsets = list_offsets(rows["input_ids"])
    return list_array(offsets, from_numpy(np.ones(offsets[-1], np.int8)))
