"""Moving per-token columns by a plan."""

from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from batchspec.fast.core.arrow import (
    ArrowColumn,
    common_lengths,
    from_numpy,
    is_number,
    list_array,
    read_column,
    to_numpy,
)
from batchspec.fast.core.lengths import offsets_of
from batchspec.fast.core.rows import Rows, check_pieces, divide, read_rows, sound_rows
from batchspec.fast.core.threads import cpu_count
from batchspec.fast.kernels import Array, Ints
from batchspec.fast.kernels import copy as kernels
from batchspec.spec import InputError, faults
from batchspec.spec.columns import Scope, column_names
from batchspec.spec.options.checks import as_python
from batchspec.spec.results import AnyRows

Columns: TypeAlias = "Mapping[str, Any] | pa.Table"

_BYTES_FOR_A_THREAD = 2**22
_CHUNK_TOKENS = 2**30  # A chunk of an Arrow list holds fewer than 2^31 values.


def gather(rows: AnyRows, columns: Columns) -> pa.Table:
    """Move every column into `rows`.

    Args:
        rows: A plan, or any rows of ``(document, start, length)``.
        columns: An Arrow table, or a mapping from names to Arrow arrays or sequences, with one list of values
            for each document. Arrow data is read in place. ``example_weight`` has one number for each
            document, and becomes ``seq_weights``. ``prefix_group`` is left out.

    Returns:
        Those rows, with every column in its own type, and ``seq_lengths``.
    """
    return gather_table(read_rows(rows), read_columns(columns))


def read_columns(data: Columns, documents: Ints | None = None) -> dict[str, ArrowColumn]:
    """View per-token columns that are about to be packed: all their documents, or some, in order."""
    if not isinstance(data, Mapping) and not hasattr(data, "column_names"):
        raise InputError(
            f"gather takes an Arrow table or a dict of columns, not {type(data).__name__}. "
            "To gather from a TokenStore, on any device, use a collator's gather_rows."
        )
    names = list(data) if isinstance(data, Mapping) else data.column_names
    if any(name in names for name in column_names(scope=Scope.SEGMENT)):
        raise faults.already_packed()
    per_token = [name for name in names if name not in ("example_weight", "prefix_group")]
    if not per_token:
        raise faults.missing_column("input_ids", names)
    columns = {name: read_column(name, data[name], documents=documents) for name in per_token}
    common_lengths(columns)
    if "example_weight" in names:
        if len(data["example_weight"]) != len(data[per_token[0]]):
            raise faults.unequal_documents(
                (per_token[0], len(data[per_token[0]])), ("example_weight", len(data["example_weight"]))
            )
        columns["seq_weights"] = _read_weights(data["example_weight"], documents)
    return columns


def _read_weights(
    weights: pa.Array | pa.ChunkedArray | Iterable[object], documents: Ints | None
) -> ArrowColumn:
    """COLL-19: each document's weight, as a list of one value."""
    if isinstance(weights, pa.Array | pa.ChunkedArray) and is_number(weights.type) and not weights.null_count:
        chosen = weights if documents is None else weights.take(from_numpy(documents))
        values: Array | list[object] = np.concatenate(
            [[], *map(to_numpy, getattr(chosen, "chunks", [chosen]))]
        )
    else:
        values = weights.to_pylist() if hasattr(weights, "to_pylist") else list(map(as_python, weights))
        for example, value in enumerate(values):
            if not isinstance(value, int | float):
                raise faults.bad_number(example, "example_weight", value)
    return read_column(
        "example_weight", list_array(np.arange(len(values) + 1), from_numpy(np.array(values, np.float32)))
    )


def lengths_of(columns: Mapping[str, ArrowColumn]) -> Ints:
    return next(iter(columns.values())).lengths


def gather_table(
    rows: Rows,
    columns: Mapping[str, ArrowColumn],
    *,
    write_seq_lengths: bool = True,
    threads: int | None = None,
) -> pa.Table:
    """`gather`, for columns that are viewed already."""
    if "seq_weights" in columns and not write_seq_lengths:
        raise faults.weights_without_boundaries()
    check_pieces(rows, lengths_of(columns))
    for name, column in columns.items():
        column.check_nulls(name, rows.documents, rows.starts, rows.lengths, "PACK-12")
    batches = []
    for part in divide(rows, _CHUNK_TOKENS):
        ends = offsets_of(part.lengths)
        arrays = {}
        for name, column in columns.items():
            pieces, begins = part, ends
            if name == "seq_weights":  # One value for each piece.
                pieces = sound_rows(
                    part.offsets, part.documents, np.zeros_like(part.starts), np.ones_like(part.starts)
                )
                begins = np.arange(len(ends))
            values = from_numpy(copy_pieces(pieces, begins, column, threads))
            if column.lookup is not None:
                values = column.lookup.take(values).combine_chunks()
            elif values.type != column.type.value_type:
                values = values.cast(column.type.value_type)
            arrays[name] = list_array(begins[part.offsets], values, column.type)
        if write_seq_lengths:
            arrays["seq_lengths"] = list_array(part.offsets, from_numpy(part.lengths.astype(np.int32)))
        batches.append(pa.RecordBatch.from_arrays(list(arrays.values()), list(arrays)))
    return pa.Table.from_batches(batches)


def copy_pieces(rows: Rows, begins: Ints, column: ArrowColumn, threads: int | None = None) -> Array:
    """The values of checked pieces, end to end. `begins` are the running totals of their lengths."""
    values = np.empty(begins[-1], column.dtype)
    if threads is None:
        threads = min(cpu_count(), 16, values.nbytes // _BYTES_FOR_A_THREAD)

    def copy(pieces: slice) -> None:
        target = values.ctypes.data + int(begins[pieces.start]) * values.itemsize
        arrays = rows.documents[pieces], rows.starts[pieces], rows.lengths[pieces]
        kernels.copy_pieces(target, column.addresses, values.itemsize, *arrays)

    if threads <= 1:
        copy(slice(0, None))
    else:
        cuts = np.searchsorted(begins, [len(values) * share // threads for share in range(threads + 1)])
        with ThreadPoolExecutor(threads) as pool:  # One for each call: a pool does not survive a fork.
            list(pool.map(copy, [slice(low, high) for low, high in pairwise(cuts)]))
    return values
