"""A batch's examples, read where they lie."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from batchspec.fast.core.arrow import convert_lists
from batchspec.fast.kernels.read import KINDS, LIST, OTHER, TUPLE
from batchspec.fast.storage.source import ColumnSource, Lists
from batchspec.spec import faults
from batchspec.spec.columns import refuse_masks_in_examples
from batchspec.spec.options.checks import as_python
from batchspec.spec.shapes import Example

_ALL_LISTS = np.array([LIST])


class Examples(ColumnSource):
    """Dicts of lists, tuples, arrays or tensors. Nothing is converted that a kernel can read as it is."""

    def __init__(self, examples: Sequence[Example]) -> None:
        super().__init__()
        self._examples = examples
        self._alive: list[object] = []
        if set(map(type, examples)) != {dict}:
            for index, example in enumerate(examples):
                if not isinstance(example, Mapping):
                    raise faults.not_an_example(index, example)

    def present_columns(self, used: Iterable[str] = ()) -> Collection[str]:
        for key in sorted(set().union(*self._examples).intersection(used)):
            lacking = [example.get(key) is None for example in self._examples]
            if True in lacking and False in lacking:
                raise faults.key_on_some(key, lacking.index(False), lacking.index(True))
        return [key for key, value in self._examples[0].items() if value is not None]

    def refuse_unknown_masks(self, used: Sequence[str]) -> None:
        refuse_masks_in_examples(self._examples, used)

    def locate_lists(self, name: str) -> Lists:
        values = [example.get(name) for example in self._examples]
        self._alive.append(values)
        if set(map(type, values)) == {list}:
            table = np.array([*map(id, values), *map(len, values)], np.int64)  # type: ignore[arg-type]
            return Lists(table[: len(values)], table[len(values) :], _ALL_LISTS)
        if values[0] is None:
            raise faults.missing_column(name, self.present_columns(), "COLL-14")
        located = [self._locate(index, name, value) for index, value in enumerate(values)]
        return Lists(*np.array(list(zip(*located)), np.int64))

    def _locate(self, index: int, name: str, value: Any) -> tuple[int, int, int]:
        """A value's address, length and kind."""
        if hasattr(value, "detach"):
            value = value.detach().cpu()
            value = (value.float() if value.is_floating_point() and value.itemsize < 4 else value).numpy()
        if isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype != object:
            if value.dtype.kind == "b":
                value = value.view(np.uint8)
            dtype = np.dtype(np.float32) if value.dtype == np.float16 else value.dtype.newbyteorder("=")
            if not (value.flags.c_contiguous and value.flags.aligned and value.dtype == dtype):
                value = np.array(value, dtype, order="C")
            self._alive.append(value)
            return value.ctypes.data, len(value), KINDS.get(dtype, OTHER)
        if not isinstance(value, list | tuple):
            value = as_python(value)
            if not isinstance(value, Sequence) or isinstance(value, str):
                raise faults.not_a_list(index, name, value, "COLL-14")
            value = list(value)
        self._alive.append(value)
        return id(value), len(value), LIST if isinstance(value, list) else TUPLE

    def read_column(self, name: str) -> list[Any]:
        return [as_python(example[name]) for example in self._examples]

    def read_value(self, name: str, example: int) -> Any:
        return as_python(self._examples[example][name])


def table_of_examples(examples: Iterable[Example]) -> pa.Table:
    """A copy of their numbers, and of their lists of numbers."""
    listed = list(examples)
    Examples(listed)
    columns = {} if listed else {"input_ids": pa.array([], pa.list_(pa.int64()))}
    for name in dict.fromkeys(key for example in listed for key in example):
        values = [example.get(name) for example in listed]
        if name == "image_spans":
            values = [spans and list(map(as_python, spans)) for spans in map(as_python, values)]
        depth = next((depth for depth in map(_depth, values) if depth is not None), 1)
        if depth == 0:
            columns[name] = pa.array([as_python(value) for value in values])
        elif depth == 1 or name == "image_spans":
            columns[name] = convert_lists(name, values, "COLL-14")
    return pa.table(columns)


def _depth(value: object) -> int | None:
    """How deep in lists a value's numbers lie: -1 if it holds something else, None if it shows nothing."""
    if value is None:
        return None
    if hasattr(value, "ndim"):
        return int(value.ndim) if getattr(getattr(value, "dtype", None), "kind", "i") in "biuf" else -1
    if isinstance(value, list | tuple | range):
        inner = next((depth for depth in map(_depth, value) if depth is not None), None)
        return inner if inner is None or inner < 0 else inner + 1
    return 0 if isinstance(value, int | float) else -1
