"""Tokenized examples in Arrow's memory, for collators to gather from."""

import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from batchspec.fast.arrow import Column, convert_lists, from_numpy, read_column, row_indices
from batchspec.fast.examples import Examples
from batchspec.fast.kernels import Ints
from batchspec.fast.kernels.read import KINDS, OTHER
from batchspec.fast.plan import are_pieces
from batchspec.fast.source import Lists, Renderer, Source
from batchspec.spec import InputError, faults
from batchspec.spec.collation import preference_form
from batchspec.spec.options import as_integer, as_python

_MEASURED = (
    "input_ids",
    "attention_mask",
    "seq_lengths",
    "image_spans",
    "prompt_ids",
    "chosen_ids",
    "rejected_ids",
)


class TokenStore(Source):
    """Tokenized examples that collators gather from, with no copy and no Python list.

    It is a map-style data set. Give a ``DataLoader`` the store and a collator as its ``collate_fn``, with a
    batch size or with one of the samplers as its ``batch_sampler``.

    Make one with `from_arrow` or `from_examples`.
    """

    def __init__(self, open_table: Callable[[], pa.Table], indices: Ints | None = None) -> None:
        super().__init__()
        self._open, self._indices = open_table, indices
        self._table = open_table()
        self._columns: dict[str, Column] = {}

    @classmethod
    def from_arrow(cls, table: Any) -> "TokenStore":
        """View an Arrow table or a ``datasets.Dataset``, however it is chunked, sliced, shuffled or mapped.

        A spawned worker maps a ``Dataset``'s files again. A bare table is copied to it.
        """
        if isinstance(table, pa.RecordBatch):
            table = pa.Table.from_batches([table])
        if hasattr(table, "_indices") and hasattr(table, "data"):
            return cls(partial(getattr, table.data, "table"), row_indices(table))
        if isinstance(getattr(table, "table", None), pa.Table):
            return cls(partial(getattr, table, "table"))
        if not isinstance(table, pa.Table):
            raise InputError(
                f"from_arrow takes an Arrow table or a Dataset, not {type(table).__name__}. "
                "Pick one split, or use from_examples."
            )
        return cls(partial(pa.table, table))

    @classmethod
    def from_examples(cls, examples: Iterable[Mapping[str, Any]]) -> "TokenStore":
        """Copy examples into a store. Only numbers, and lists of them, are kept."""
        listed = list(examples)
        Examples(listed)
        columns = {} if listed else {"input_ids": pa.array([], pa.list_(pa.int64()))}
        for name in dict.fromkeys(key for example in listed for key in example):
            values = [example.get(name) for example in listed]
            if name == "image_spans":
                values = [own and [as_python(span) for span in own] for own in map(as_python, values)]
            depth = next((depth for depth in map(_depth, values) if depth is not None), 1)
            if depth == 0:
                columns[name] = pa.array([as_python(value) for value in values])
            elif depth == 1 or name == "image_spans":
                columns[name] = convert_lists(name, values, "COLL-14")
        return cls.from_arrow(pa.table(columns))

    @property
    def lengths(self) -> Ints:
        """Each example's tokens, to plan from. A preference example's are those of all its rows."""
        if "lengths" not in self._known:
            self._known["lengths"] = self._measure()
        lengths: Ints = self._known["lengths"]
        return lengths

    def _measure(self) -> Ints:
        keys = self._keys(_MEASURED)
        if "input_ids" in keys or not {"chosen_ids", "completion_ids"} & set(keys):
            lengths = self._documents(keys).lengths.view()
        else:
            form = preference_form(keys)
            parts = [*form.sides, *["prompt"] * (len(form.sides) if form.prompt else 0)]
            lengths = np.sum([self._lists(f"{part}_ids").lengths for part in parts], axis=0)
        lengths.flags.writeable = False  # The kernels trust them.
        return lengths

    def to(self, device: Any, *, fused: bool | None = None) -> "TokenStore":
        """A store whose batches are made on a torch device, with its tokens there in their narrowest type.

        The host keeps the lengths and a summary, so gathering sends only indices and never waits. For a store
        that does not fit, see `DeviceLoader`.

        Args:
            device: Any torch device, ``"cpu"`` included.
            fused: Whether one Triton kernel writes a batch, or plain torch operations. By default Triton on
                CUDA, if it is installed.
        """
        from batchspec.fast.device.renderers import Resident

        return self._rendered_by(Resident(self, device, fused))

    def _rendered_by(self, renderer: Renderer | None) -> "TokenStore":
        """The same examples, sharing all that is known about them."""
        twin = TokenStore.__new__(TokenStore)
        vars(twin).update(vars(self), _device=renderer)
        return twin

    def _placement(self) -> tuple[Any, bool | None] | None:
        renderer: Any = self._device
        return None if renderer is None else (renderer.device, renderer.fused)

    def __len__(self) -> int:
        return len(self._table if self._indices is None else self._indices)

    def __getitem__(self, index: int) -> dict[str, Any]:
        example: dict[str, Any] = self._table.slice(self._row(index), 1).to_pylist()[0]
        return example

    def __getitems__(self, batch: Any) -> "Selection":
        return Selection(self, batch)

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self._open, self._indices, self._placement())

    def __repr__(self) -> str:
        return f"<TokenStore: {len(self)} examples of {', '.join(self._table.column_names)}>"

    def _row(self, index: int) -> int:
        index = range(len(self))[operator.index(index)]
        return index if self._indices is None else int(self._indices[index])

    def _take(self, indices: Ints) -> "TokenStore":
        return _reopen(
            self._open, indices if self._indices is None else self._indices[indices], self._placement()
        )

    def _read_indices(self, indices: Any) -> Ints:
        """Checked indices of examples."""
        if not isinstance(indices, Iterable):
            raise InputError(f"gather takes a list of indices, not {indices!r}.", "COLL-15")
        given = indices if isinstance(indices, np.ndarray | list) else list(as_python(indices))
        if not len(given):
            raise faults.empty_batch()
        try:
            array = np.asarray(given)
        except ValueError:
            array = np.empty(0, object)
        if array.ndim == 1 and array.dtype.kind in "iu":
            array = np.ascontiguousarray(array, np.int64)
            if array.view(np.uint64).max() < len(self):
                return array
        for index in as_python(given):
            if as_integer(index) is None or not 0 <= index < len(self):
                raise faults.bad_index(index, len(self))
        return np.array([operator.index(index) for index in given], np.int64)

    def _arrow(self, name: str) -> pa.ChunkedArray:
        """A column, copied to leave out the rows that the store does not show."""
        data = self._table[name]
        return data if self._indices is None else data.take(from_numpy(self._indices))

    def _keys(self, used: Iterable[str]) -> Collection[str]:
        if "keys" not in self._known:
            names = self._table.column_names
            nulls = {
                name: self._arrow(name).null_count if self._table[name].null_count else 0 for name in names
            }
            keys = dict.fromkeys(name for name in names if nulls[name] < max(1, len(self)))
            self._known["keys"] = keys, [name for name in keys if nulls[name]]
        keys, partly = self._known["keys"]
        for name in partly:
            if name in used:
                lacking = self._arrow(name).is_null().to_pylist()
                raise faults.key_on_some(name, lacking.index(False), lacking.index(True))
        return list(keys)

    def _read_lists(self, name: str) -> Lists:
        if name not in self._keys([name]):
            raise faults.missing_column(name, self._keys(()), "COLL-14")
        data, indices = self._table[name], self._indices
        if data.null_count:
            data, indices = self._arrow(name), None
        if getattr(data.type, "value_type", None) == pa.float16():
            data = data.cast(pa.large_list(pa.float32()))
        column = read_column(name, data, "COLL-14")
        self._columns[name] = column = column if indices is None else column.take(indices)
        kind = OTHER if column.lookup is not None else KINDS[column.dtype]
        return Lists(column.addresses, column.lengths, np.array([kind]))

    def _has_nulls(self, name: str) -> bool:
        return len(self._columns[name].nulls) > 0

    def _check_nulls(self, name: str, documents: Ints, starts: Ints, lengths: Ints) -> None:
        self._columns[name].check_nulls(name, documents, starts, lengths, "COLL-14")

    def _python(self, name: str, example: int | None = None) -> Any:
        return (
            self._arrow(name).to_pylist()
            if example is None
            else self._table[name][self._row(example)].as_py()
        )


def _reopen(
    open_table: Callable[[], pa.Table], indices: Ints | None, placement: tuple[Any, bool | None] | None
) -> TokenStore:
    store = TokenStore(open_table, indices)
    return store if placement is None else store.to(placement[0], fused=placement[1])


def _depth(value: Any) -> int | None:
    """How deep in lists a value's numbers lie: -1 if it holds something else, None if it shows nothing."""
    if value is None:
        return None
    if hasattr(value, "ndim"):
        return int(value.ndim) if getattr(value.dtype, "kind", "i") in "biuf" else -1
    if isinstance(value, list | tuple | range):
        inner = next((depth for depth in map(_depth, value) if depth is not None), None)
        return inner if inner is None or inner < 0 else inner + 1
    return 0 if isinstance(value, int | float) else -1


class Selection(Sequence[dict[str, Any]]):
    """What a ``DataLoader`` fetches from a store: a note of which examples, or rows of pieces, to gather."""

    def __init__(self, store: TokenStore, batch: Any) -> None:
        self.store, self.batch = store, batch
        self.pieces = are_pieces(batch)

    def __len__(self) -> int:
        return len(self.batch)

    def __getitem__(self, index: Any) -> Any:
        if self.pieces:
            raise InputError(
                "rows of pieces need a batchspec collator. Pass one as the DataLoader's collate_fn."
            )
        return (
            Selection(self.store, self.batch[index])
            if isinstance(index, slice)
            else self.store[self.batch[index]]
        )
