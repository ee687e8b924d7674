"""Telling what the rows hold, and checking rows that are tokenized already."""

import reprlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from batchspec.fast.core.arrow import is_list, is_number, list_offsets, to_numpy
from batchspec.fast.core.masks import find_mask
from batchspec.fast.core.notes import Notes
from batchspec.fast.core.records import BadRow, Record, renamed
from batchspec.spec import InputError, OptionError, faults
from batchspec.spec.columns import (
    BITS,
    COLUMNS,
    PER_TOKEN,
    Column,
    Role,
    Scope,
    column_names,
    describe_column,
    looks_like_mask,
    refuse_masks_in_examples,
)
from batchspec.spec.preferences import PAIR_IDS, PAIRED, UNPAIRED

WEIGHT = "example_weight"
GROUP = "prefix_group"
PADDING_MASK = "attention_mask"
OTHER_WEIGHTS = ("loss_weight", "sample_weight")
"""What other trainers call ``example_weight``."""

_CARRY = "name it with --column (columns, in Python), which also leaves out those that are not named"


@dataclass(frozen=True)
class Tokenized:
    """Rows that hold lists of numbers.

    Attributes:
        schema: The columns to keep, with the types to try first when a file has none of its own.
        forbidden: Columns that would change the meaning of a row, and that the first rows lack.
        drops_mask: Whether a row's ``attention_mask`` only tells its padding, and is not kept.
        seen: The columns of the first rows.
        rename: The user's new names for the file's columns. The other attributes have the new ones.
    """

    schema: pa.Schema
    forbidden: tuple[str, ...]
    drops_mask: bool = False
    seen: tuple[str, ...] = ()
    rename: dict[str, str] = field(default_factory=dict)

    @property
    def expected(self) -> pa.Schema:
        """Every column that is looked at."""
        others = [*self.forbidden, PADDING_MASK] if self.drops_mask else self.forbidden
        kinds = dict(zip(self.schema.names, self.schema.types)) | dict.fromkeys(others, pa.list_(pa.int32()))
        return pa.schema(kinds | {old: kinds[new] for old, new in self.rename.items() if new in kinds})

    def used_keys(self, kept: Sequence[str]) -> set[str]:
        """The columns that are `kept`, or that tell the padding, under the names that the files have."""
        names = {*kept, PADDING_MASK}
        return (names - {*self.rename, *self.rename.values()}) | {
            old for old, new in self.rename.items() if new in names
        }

    def accept(self, table: pa.Table) -> pa.Table | None:
        """The columns to keep, if every row is sound. Otherwise `check` must find the faults."""
        names = self.schema.names
        if self.rename:
            table = table.rename_columns([self.rename.get(name, name) for name in table.column_names])
        if any(table.column_names.count(name) > 1 for name in (*self.forbidden, PADDING_MASK)):
            return None
        if any(table.column_names.count(name) != 1 for name in names):
            return None
        if any(table[name].null_count < len(table) for name in self.forbidden if name in table.column_names):
            return None
        checked = names
        if (
            self.drops_mask
            and PADDING_MASK in table.column_names
            and table[PADDING_MASK].null_count < len(table)
        ):
            checked = [*names, PADDING_MASK]
        for batch in table.select(checked).to_batches():
            if len(batch) and not _sound_batch(batch):
                return None
        return table.select(names)

    def refuse_masks(self, table: Callable[[], pa.Table], left_out: list[str]) -> None:
        """COLL-20, once all the rows are read. Of a column that the first rows lack, only the name is known."""
        late = [self.rename.get(name, name) for name in left_out]
        masks = [name for name in late if name not in self.seen and named_as_mask(name)]
        if set(self.schema.names).difference(COLUMNS) and (name := find_mask(table(), COLUMNS)):
            masks.append(name)
        if masks:
            raise faults.unknown_mask(masks[0], "input_ids" in self.schema.names, _CARRY)

    def check(self, record: Record, place: str) -> Record:
        """The columns to keep of one row. Raises `BadRow`."""
        record = renamed(record, self.rename)
        for name in self.forbidden:
            if record.get(name) is not None:
                raise BadRow(f"it has {name!r}, which the first rows lack")
        names = self.schema.names
        if self.drops_mask and record.get(PADDING_MASK) is not None:
            names = [*names, PADDING_MASK]
        first = names[0]
        for name in names:
            if name not in record:
                raise BadRow(f"it has no {name!r} (it has: {', '.join(map(repr, record)) or 'nothing'})")
            values = record[name]
            column = describe_column(name)
            if not column.is_list:
                check_number(name, values)
                continue
            if not isinstance(values, list):
                raise BadRow(f"its {name!r} is {reprlib.repr(values)}, not a list")
            if column.scope is Scope.TOKEN and len(values) != len(record[first]):
                raise BadRow(f"it has {len(record[first])} values in {first!r} but {len(values)} in {name!r}")
            _check_values(column, values)
        row = {name: record[name] for name in names}
        return _without_padding(row) if 0 in row.get(PADDING_MASK, ()) else row

    def convert(self, rows: list[Record], notes: Notes) -> pa.Table:
        """Checked rows as a table, in wider types where their values need them."""
        columns = {}
        for name, kind in zip(self.schema.names, self.schema.types):
            lists, column = [row[name] for row in rows], describe_column(name)
            if not column.is_list:
                columns[name] = pa.array(lists, kind)
                continue
            found = {type(value) for values in lists for value in values}
            if column.values == BITS and found - {int}:
                lists, found = [list(map(int, values)) for values in lists], {int}
            elif bool in found:
                lists = [[value + 0 for value in values] for values in lists]
            try:
                columns[name] = pa.array(lists, pa.list_(pa.float64()) if float in found else kind)
            except (pa.ArrowInvalid, OverflowError):
                columns[name] = pa.array(lists, pa.list_(pa.int64()))
        return pa.table(columns)


def check_number(name: str, value: object) -> float:
    """The value of a column that has one for each row, such as a weight (COLL-19)."""
    if name == GROUP:
        if type(value) is not int or not COLUMNS[GROUP].values.allow(value):
            raise BadRow(f"its {name!r} is {reprlib.repr(value)}, not an integer of 64 bits")
        return value
    if not isinstance(value, int | float) or not abs(value) < 2**53:
        raise BadRow(f"its {name!r} is {reprlib.repr(value)}, not a number")
    return float(value)


def _without_padding(row: Record) -> Record:
    """COLL-9."""
    mask = row[PADDING_MASK]
    start = mask.index(1) if 1 in mask else 0
    real = slice(start, start + mask.count(1))
    if 0 in mask[real]:
        raise BadRow("its 'attention_mask' has a 0 between 1s")
    return {
        name: values[real] if describe_column(name).scope is Scope.TOKEN else values
        for name, values in row.items()
    }


def _sound_batch(batch: pa.RecordBatch) -> bool:
    """Whether every row of a batch is sound, and has no padding."""
    lengths = None
    for name, data in zip(batch.schema.names, batch.columns):
        column = describe_column(name)
        if data.null_count or not (is_list(data.type) if column.is_list else is_number(data.type)):
            return False
        if name == GROUP:
            if not pa.types.is_signed_integer(data.type):
                return False
            continue
        if not column.is_list:
            if not (np.abs(to_numpy(data).astype(np.float64)) < 2**53).all():
                return False
            continue
        offsets = list_offsets(data)
        if lengths is None:
            lengths = np.diff(offsets)
        elif column.scope is Scope.TOKEN and not np.array_equal(np.diff(offsets), lengths):
            return False
        if not _sound_values(column, data.values[offsets[0] : offsets[-1]]):
            return False
    return True


def _sound_values(column: Column, values: pa.Array) -> bool:
    allowed = column.values
    if values.null_count or not is_number(values.type):
        return False
    if allowed.floats or not len(values):
        return True
    numbers = to_numpy(values)
    if numbers.dtype.kind == "f" or (pa.types.is_boolean(values.type) and allowed != BITS):
        return False
    if np.iinfo(numbers.dtype).max > allowed.most and numbers.max() > allowed.most:
        return False
    if column.role is Role.PADDING_MASK:
        return bool(numbers.min() == 1)  # Padding is removed row by row.
    if np.iinfo(numbers.dtype).min >= allowed.least or numbers.min() >= allowed.least:
        return True
    return (
        allowed.exception is not None
        and not ((numbers < allowed.least) & (numbers != allowed.exception)).any()
    )


def _check_values(column: Column, values: list[Any]) -> None:
    allowed = column.values
    all_integers = set(map(type, values)) <= {int}
    if all_integers and min(values, default=0) >= allowed.least and max(values, default=0) <= allowed.most:
        return
    for position, value in enumerate(values):
        if type(value) is int:
            sound = allowed.least <= value <= allowed.most or value == allowed.exception
        elif type(value) is bool:
            sound = allowed == BITS or allowed.floats
        else:
            sound = type(value) is float and (allowed.floats or (allowed == BITS and value in (0, 1)))
        if not sound:
            shown = "null" if value is None else reprlib.repr(value)
            raise BadRow(f"position {position} of its {column.name!r} is {shown}, not {allowed.called}")


def named_as_mask(name: str) -> bool:
    """Whether a column of this name would look like a mask of targets, if it held a 0."""
    return looks_like_mask(str(name), (0, 1), per_token=False)


def check_rename(rename: object) -> dict[str, str]:
    names = {} if rename is None else rename
    if not isinstance(names, Mapping) or not all(
        isinstance(own, str) and own for own in (*names, *names.values())
    ):
        raise OptionError(
            f"rename is {reprlib.repr(rename)}. Give each old name its new one, as in {{'body': 'text'}}, or with "
            "--rename body=text."
        )
    return dict(names)


def keys_of(sample: Sequence[Record]) -> list[str]:
    """Every key of the rows, in the order first seen."""
    return list(dict.fromkeys(key for record in sample for key in record))


def filled_keys(sample: Sequence[Record]) -> set[str]:
    """The keys that are not null in some row."""
    return {key for record in sample for key, value in record.items() if value is not None}


def detect_tokenized(
    sample: Sequence[Record],
    columns: Sequence[str] | None,
    where: str,
    rename: Mapping[str, str] | None = None,
) -> Tokenized:
    """The shape of tokenized rows, from the first few."""
    rename, rows = check_rename(rename), []
    for record in sample:
        with suppress(BadRow):  # It is reported when its turn comes.
            rows.append(renamed(record, rename))
    return replace(_detect(rows or sample, columns, where), rename=rename)


def _detect(sample: Sequence[Record], columns: Sequence[str] | None, where: str) -> Tokenized:
    """Without `columns`, a column is kept if it has a known name, or one number for each token in most rows."""
    present, filled = keys_of(sample), filled_keys(sample)
    seen = tuple(present)
    for name in ("input_ids", "prompt_ids"):
        if sample and all(isinstance(record.get(name), str) for record in sample):
            raise InputError(
                f"{where} holds {name!r} as text, such as {reprlib.repr(sample[0][name])}. A CSV file cannot hold "
                "lists, and programs shorten long ones when they write them so. Save it as Parquet or JSON Lines.",
                "PACK-12",
            )
    if columns is None:
        _refuse_unapplied(sample, where)
    if sample and "input_ids" not in present and set(PAIR_IDS) <= filled:
        numbers = [name for name in PAIRED.numbers if name in filled]
        return Tokenized(pa.schema(_field(name, sample) for name in (*PAIR_IDS, *numbers)), (), seen=seen)
    if sample and "input_ids" not in present and {"prompt_ids", "completion_ids", "label"} <= filled:
        others = [name for name in ("KL_completion_ids", *UNPAIRED.numbers) if name in filled]
        return Tokenized(
            pa.schema(_field(name, sample) for name in ("prompt_ids", "completion_ids", *others)),
            (),
            seen=seen,
        )
    for name in ("input_ids", *(columns or ())) if sample else ():
        if name not in present:
            hint = "Check the name."
            if name == "input_ids":
                hint = (
                    "To tokenize text, pass --tokenizer. If one holds token ids, pass --rename OLD=input_ids."
                )
            raise InputError(
                f"{where} has no column {name!r}. The columns present are: "
                f"{', '.join(map(repr, present)) or 'none'}. {hint}",
                "PACK-12",
            )
    if columns is None:
        unknown = [name for name in present if name not in COLUMNS and _is_per_token(sample, name)]
        per_token = [*(name for name in PER_TOKEN if name in filled), *unknown]
        forbidden = [name for name in PER_TOKEN if name != "input_ids" and name not in filled]
        forbidden += [name for name in present if name not in (*filled, *COLUMNS) and named_as_mask(name)]
    else:
        per_token, forbidden = list(columns), []
    others = [name for name in (*column_names(scope=Scope.SEGMENT), WEIGHT, GROUP) if name in filled]
    fields = [_field(name, sample) for name in dict.fromkeys(["input_ids", *per_token, *others])]
    forbidden += sorted({"seq_lengths", WEIGHT} - filled)
    drops_mask = columns is not None and PADDING_MASK not in columns
    return Tokenized(pa.schema(fields), tuple(forbidden), drops_mask, seen)


def _refuse_unapplied(sample: Sequence[Record], where: str) -> None:
    """COLL-20, on the first rows, so that the refusal comes at once."""
    refuse_masks_in_examples(sample, COLUMNS, _CARRY)
    for name in OTHER_WEIGHTS:
        if any(isinstance(record.get(name), int | float) and record[name] != 1 for record in sample):
            raise InputError(
                f"{where} has the column {name!r}, which is not applied. To scale each row's loss, pass --rename "
                f"{name}={WEIGHT}. To leave it out, name the other columns with --column (columns, in Python).",
                "COLL-19",
            )


def _field(name: str, sample: Sequence[Record]) -> pa.Field:
    """A column, in the type to try first."""
    column = describe_column(name)
    if not column.is_list:
        return pa.field(name, pa.int64() if name == GROUP else pa.float64())
    if column.values == BITS:
        return pa.field(name, pa.list_(pa.int8()))
    lists = [record[name] for record in sample if isinstance(record.get(name), list)]
    if column.values.floats and any(float in set(map(type, values)) for values in lists):
        return pa.field(name, pa.list_(pa.float64()))
    return pa.field(name, pa.list_(pa.int32()))


def _is_per_token(sample: Sequence[Record], name: str) -> bool:
    rows = [(row["input_ids"], row.get(name)) for row in sample if isinstance(row.get("input_ids"), list)]
    matching = sum(
        isinstance(values, list) and len(values) == len(ids) and set(map(type, values)) <= {int, bool, float}
        for ids, values in rows
        if ids
    )
    # Most rows, not all: one broken row must be reported, and not make its column vanish.
    return 2 * matching > sum(1 for ids, _ in rows if ids)
