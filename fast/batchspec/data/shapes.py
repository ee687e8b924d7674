"""Telling what the rows hold, and checking rows that are tokenized already."""

import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from batchspec.data.blocks import BadRow
from batchspec.fast.arrow import is_list, is_number, list_offsets, to_numpy
from batchspec.spec import InputError

MASKS = ("completion_mask", "assistant_masks", "attention_mask")
KNOWN = ("input_ids", "labels", *MASKS)
PAIR = ("prompt_ids", "chosen_ids", "rejected_ids")
WEIGHT = "example_weight"
_UNALIGNED = (*PAIR, "seq_lengths", "seq_weights", WEIGHT)
_LEAST = {"labels": -100, **dict.fromkeys(("input_ids", *MASKS, *PAIR, "seq_lengths"), 0)}


@dataclass(frozen=True)
class Tokenized:
    """Rows that hold lists of numbers.

    Attributes:
        schema: The columns to keep, with the types to try first when a file has none of its own.
        forbidden: Columns that would change the meaning of a row, and that the first rows lack.
    """

    schema: pa.Schema
    forbidden: tuple[str, ...]

    @property
    def expected(self) -> pa.Schema:
        """Every column that is looked at."""
        return pa.schema([*self.schema, *((name, pa.list_(pa.int32())) for name in self.forbidden)])

    def accept(self, table: pa.Table) -> pa.Table | None:
        """The columns to keep, if every row is sound. Otherwise `check` must find the faults."""
        names = self.schema.names
        if any(table.column_names.count(name) != 1 for name in names):
            return None
        if any(table[name].null_count < len(table) for name in self.forbidden if name in table.column_names):
            return None
        table = table.select(names)
        for batch in table.to_batches():
            first = None
            for name, lists in zip(names, batch.columns if len(batch) else ()):
                if name == WEIGHT and is_number(lists.type) and not lists.null_count:
                    continue
                if name == WEIGHT or not is_list(lists.type) or lists.null_count:
                    return None
                offsets = list_offsets(lists)
                first = np.diff(offsets) if first is None else first
                if name not in _UNALIGNED and not np.array_equal(np.diff(offsets), first):
                    return None
                if not _sound(name, lists.values[offsets[0] : offsets[-1]]):
                    return None
        return table

    def check(self, record: dict[str, Any]) -> dict[str, Any]:
        """The columns to keep of one row. Raises `BadRow`."""
        for name in self.forbidden:
            if record.get(name) is not None:
                raise BadRow(f"it has {name!r}, which the first rows lack")
        first = self.schema.names[0]
        for name in self.schema.names:
            if name not in record:
                raise BadRow(f"it has no {name!r} (it has: {', '.join(map(repr, record)) or 'nothing'})")
            values = record[name]
            if name == WEIGHT:
                check_weight(values)
                continue
            if not isinstance(values, list):
                raise BadRow(f"its {name!r} is {reprlib.repr(values)}, not a list")
            if name not in _UNALIGNED and len(values) != len(record[first]):
                raise BadRow(f"it has {len(record[first])} values in {first!r} but {len(values)} in {name!r}")
            _check_values(name, values)
        row = {name: record[name] for name in self.schema.names}
        return _without_padding(row) if 0 in row.get("attention_mask", ()) else row

    def convert(self, rows: list[dict[str, Any]]) -> pa.Table:
        """Checked rows as a table, in wider types where their values need them."""
        columns = {}
        for field in self.schema:
            lists = [row[field.name] for row in rows]
            if field.name == WEIGHT:
                columns[WEIGHT] = pa.array(lists, pa.float64())
                continue
            found = {type(value) for values in lists for value in values}
            if bool in found:
                lists = [[value + 0 for value in values] for values in lists]
            try:
                columns[field.name] = pa.array(
                    lists, pa.list_(pa.float64()) if float in found else field.type
                )
            except (pa.ArrowInvalid, OverflowError):
                columns[field.name] = pa.array(lists, pa.list_(pa.int64()))
        return pa.table(columns)


def check_weight(weight: object) -> float:
    """COLL-19."""
    if not isinstance(weight, int | float) or not abs(weight) < 2**53:
        raise BadRow(f"its {WEIGHT!r} is {reprlib.repr(weight)}, not a number")
    return float(weight)


def _without_padding(row: dict[str, Any]) -> dict[str, Any]:
    """COLL-9."""
    mask = row["attention_mask"]
    start = mask.index(1) if 1 in mask else 0
    real = slice(start, start + sum(mask))
    if 0 in mask[real]:
        raise BadRow("its 'attention_mask' has a 0 between 1s")
    return {name: values if name in _UNALIGNED else values[real] for name, values in row.items()}


def _sound(name: str, values: pa.Array) -> bool:
    if values.null_count or not is_number(values.type):
        return False
    if name not in _LEAST or not len(values):
        return True
    numbers = to_numpy(values)
    if numbers.dtype.kind == "f" or (pa.types.is_boolean(values.type) and name not in MASKS):
        return False
    if (name in MASKS or numbers.dtype == np.uint64) and numbers.max() > (1 if name in MASKS else 2**63 - 1):
        return False
    if name == "attention_mask":
        return bool(numbers.min() == 1)  # Padding is removed row by row.
    if numbers.dtype.kind == "u" or numbers.min() >= 0:
        return True
    return name == "labels" and not ((numbers < 0) & (numbers != -100)).any()


def _check_values(name: str, values: list[Any]) -> None:
    least, most = _LEAST.get(name, -(2**63)), 1 if name in MASKS else 2**63 - 1
    if set(map(type, values)) <= {int} and min(values, default=0) >= 0 and max(values, default=0) <= most:
        return
    kinds = (int, bool) if name in MASKS else (int,) if name in _LEAST else (int, bool, float)
    for position, value in enumerate(values):
        sound = type(value) in kinds and (type(value) is float or least <= value <= most)
        if not sound or (name == "labels" and -100 < value < 0):
            wanted = "0 or 1" if name in MASKS else "a token id" if name in _LEAST else "a number"
            shown = "null" if value is None else reprlib.repr(value)
            raise BadRow(f"position {position} of its {name!r} is {shown}, not {wanted}")


def keys_of(sample: Sequence[dict[str, Any]]) -> list[str]:
    """Every key of the rows, in the order first seen."""
    return list(dict.fromkeys(key for record in sample for key in record))


def filled_keys(sample: Sequence[dict[str, Any]]) -> set[str]:
    """The keys that are not null in some row."""
    return {key for record in sample for key, value in record.items() if value is not None}


def detect_tokenized(
    sample: Sequence[dict[str, Any]], columns: Sequence[str] | None, where: str
) -> Tokenized:
    """The shape of tokenized rows, from the first few.

    Without `columns`, a column is kept if it has a known name, or one number for each token in all those rows.
    """
    present, filled = keys_of(sample), filled_keys(sample)
    if sample and "input_ids" not in present and set(PAIR) <= filled:
        return Tokenized(pa.schema([(name, pa.list_(pa.int32())) for name in PAIR]), ())
    for name in ("input_ids", *(columns or ())) if sample else ():
        if name not in present:
            textual = any(isinstance(value, str | list) for value in sample[0].values())
            hint = (
                "To tokenize text, pass --tokenizer."
                if name == "input_ids" and textual
                else "Check the name."
            )
            raise InputError(
                f"{where} has no column {name!r}. The columns present are: "
                f"{', '.join(map(repr, present)) or 'none'}. {hint}",
                "PACK-12",
            )
    names = columns
    if names is None:
        others = [
            name for name in present if name not in (*KNOWN, *_UNALIGNED) and _is_per_token(sample, name)
        ]
        names = [*(name for name in KNOWN if name in filled), *others]
    fields = []
    for name in dict.fromkeys(["input_ids", *names, *sorted(filled & {"seq_lengths", "seq_weights"})]):
        lists = [record[name] for record in sample if isinstance(record.get(name), list)]
        floats = name not in KNOWN and any(float in set(map(type, values)) for values in lists)
        fields.append(
            (name, pa.list_(pa.float64() if floats else pa.int8() if name in MASKS else pa.int32()))
        )
    fields += [(WEIGHT, pa.float64())] * (WEIGHT in filled)
    absent = [name for name in KNOWN[1:] if name not in names] if columns is None else []
    return Tokenized(pa.schema(fields), (*absent, *sorted({"seq_lengths", WEIGHT} - filled)))


def _is_per_token(sample: Sequence[dict[str, Any]], name: str) -> bool:
    rows = [(row["input_ids"], row.get(name)) for row in sample if isinstance(row.get("input_ids"), list)]
    matching = sum(
        isinstance(values, list) and len(values) == len(ids) and set(map(type, values)) <= {int, bool, float}
        for ids, values in rows
        if ids
    )
    # Most rows, not all: one broken row must be reported, and not make its column vanish.
    return 2 * matching > sum(1 for ids, _ in rows if ids)
