"""COLL-20 for Arrow tables: finding a column that looks like a mask of targets."""

from collections.abc import Collection

import numpy as np
import pyarrow as pa

from batchspec.fast.core.arrow import from_numpy, is_list, is_number, list_offsets, to_numpy
from batchspec.fast.kernels import Ints
from batchspec.spec import faults
from batchspec.spec.columns import IGNORE, looks_like_mask, may_be_mask

_VALUES_AT_ONCE = 2**20


def find_mask(table: pa.Table, used: Collection[str], rows: Ints | None = None) -> str | None:
    """The first column, other than those `used`, that looks like a mask in these rows. By default, in all."""
    for name in sorted(set(table.column_names).difference(used)):
        kind = table.schema.field(name).type
        if not (is_list(kind) and is_number(kind.value_type) and may_be_mask(name)):
            continue
        chosen = np.arange(len(table)) if rows is None else rows
        if table[name].null_count:
            is_valid = np.concatenate([to_numpy(chunk.is_valid()) for chunk in table[name].chunks])
            chosen = chosen[is_valid[chosen] > 0]
        per_token = "input_ids" in table.column_names and is_list(table["input_ids"].type)
        if per_token:
            per_token = np.array_equal(_lengths(table[name])[chosen], _lengths(table["input_ids"])[chosen])
        if not looks_like_mask(name, (0, 1, IGNORE), per_token):  # No values could make it one.
            continue
        column = table[name] if rows is None else table[name].take(from_numpy(chosen))
        if looks_like_mask(name, _values(column), per_token):
            return str(name)
    return None


def refuse_masks_in_table(table: pa.Table, used: Collection[str], rows: Ints | None = None) -> None:
    if name := find_mask(table, used, rows):
        raise faults.unknown_mask(name, has_input_ids="input_ids" in table.column_names)


def _lengths(column: pa.ChunkedArray) -> Ints:
    lengths = [np.diff(list_offsets(chunk)) for chunk in column.chunks if len(chunk)]
    return np.concatenate([np.empty(0, np.int64), *lengths])


def _values(column: pa.ChunkedArray) -> set[int]:
    """Those of 0, 1 and -100 that the lists hold, and 2 if they hold any other number."""
    found: set[int] = set()
    for chunk in column.chunks:
        flat = chunk.flatten()
        for low in range(0, len(flat), _VALUES_AT_ONCE):
            part = flat[low : low + _VALUES_AT_ONCE]
            values = to_numpy(part.drop_null() if part.null_count else part)
            counts = {value: int(np.count_nonzero(values == value)) for value in (0, 1, IGNORE)}
            counts[2] = len(values) - sum(counts.values())
            found.update(value for value, count in counts.items() if count)
    return found
