"""Tokenized examples in Arrow's memory, for collators to gather from."""

import hashlib
import operator
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from batchspec.fast.core.arrow import (
    ArrowColumn,
    from_numpy,
    is_in_arrow,
    read_column,
    row_indices,
    visible_columns,
)
from batchspec.fast.core.lengths import offsets_of
from batchspec.fast.core.masks import refuse_masks_in_table
from batchspec.fast.core.trees import Trees
from batchspec.fast.kernels import Ints
from batchspec.fast.storage.documents import example_lengths, lists_of
from batchspec.fast.storage.examples import table_of_examples
from batchspec.fast.storage.joining import join_columns, ones_like
from batchspec.fast.storage.origins import Origin, Origins, Whereabouts
from batchspec.fast.storage.selection import Selection
from batchspec.fast.storage.source import ArrowSource, DevicePlacement, Lists, lists_in
from batchspec.fast.storage.stamps import CheckOnLoad, Stamp, Watch
from batchspec.fast.storage.trees import find_trees
from batchspec.spec import InputError, faults
from batchspec.spec.columns import IMPLIED
from batchspec.spec.errors import require
from batchspec.spec.shapes import Example

if TYPE_CHECKING:
    import datasets
    import torch
    from datasets import Dataset


class TokenStore(ArrowSource):
    """Tokenized examples that collators gather from, with no copy and no Python list.

    It is a map-style data set. Give a ``DataLoader`` the store and a collator as its ``collate_fn``, with a
    batch size or with one of the samplers as its ``batch_sampler``.

    Make one with `from_arrow`, `from_examples` or `concatenate`.
    """

    is_sharded = False
    """Whether a batch should locate only its own documents."""

    def __init__(
        self,
        open_table: Callable[[], pa.Table],
        indices: Ints | None = None,
        watch: Watch | None = None,
        origins: Origins | None = None,
    ) -> None:
        super().__init__()
        self._origins = origins
        self._open, self._indices, self._watch = open_table, indices, watch or Watch(())
        self._table = open_table()
        self._columns: dict[str, ArrowColumn] = {}

    @classmethod
    def from_arrow(cls, table: "pa.Table | pa.RecordBatch | Dataset") -> "TokenStore":
        """View an Arrow table or a ``datasets.Dataset``, however it is chunked, sliced, shuffled or mapped.

        The examples are what ``dataset[i]`` gives, so a transform is run once, and its results are copied.
        A spawned worker maps a ``Dataset``'s files again. A bare table is copied to it.
        """
        if isinstance(table, pa.RecordBatch):
            table = pa.Table.from_batches([table])
        if hasattr(table, "_indices") and hasattr(table, "data"):
            if not is_in_arrow(table):
                return cls.from_examples(table[index] for index in range(len(table)))
            files = filter(
                os.path.exists, require("datasets.table", "datasets").list_table_cache_files(table.data)
            )
            stored = partial(_stored_columns, table.data, visible_columns(table))
            return cls(stored, row_indices(table), Watch(map(Stamp.of, files)))
        if isinstance(getattr(table, "table", None), pa.Table):
            return cls(partial(getattr, table, "table"))
        if not isinstance(table, pa.Table):
            raise InputError(
                f"from_arrow takes an Arrow table or a Dataset, not {type(table).__name__}. "
                "Pick one split, or use from_examples."
            )
        return cls(partial(pa.table, table))

    @classmethod
    def from_examples(cls, examples: Iterable[Example]) -> "TokenStore":
        """Copy examples into a store. Only numbers, and lists of them, are kept."""
        return cls.from_arrow(table_of_examples(examples))

    @classmethod
    def concatenate(cls, stores: "Iterable[TokenStore] | Mapping[str, TokenStore]") -> "TokenStore":
        """The examples of several stores, in order. No token is copied, and mapped files stay mapped.

        The stores may differ in the type of their tokens. Where only some have ``labels``, a mask or
        ``example_weight``, the examples of the others count in full, as they do alone.

        Args:
            stores: Stores on the host, or a dict of them, such as the sources of a `MixedSampler`.
        """
        if isinstance(stores, Mapping):
            stores = stores.values()
        if isinstance(stores, TokenStore) or not isinstance(stores, Iterable) or not (parts := list(stores)):
            raise InputError("concatenate takes a list or a dict of one or more stores.")
        for number, part in enumerate(parts):
            if not isinstance(part, TokenStore):
                raise InputError(
                    f"store {number} is a {type(part).__name__}, not a TokenStore. Use TokenStore.from_arrow."
                )
            if part.placement is not None:
                raise InputError(f"store {number} is on a device. Concatenate first, and move the result.")
        return _Concatenation([part for part in parts if len(part)] or parts[:1])

    @property
    def lengths(self) -> Ints:
        """Each example's tokens, to plan from. A preference example's are those of all its rows."""
        return example_lengths(self)

    def trees(self, share: bool | None = None) -> Trees:
        """The prefixes that its documents share. Give a sampler this in place of `lengths`, and it packs trees.

        Args:
            share: By default, documents are compared within each ``prefix_group``. True compares them all, and
                False none. A prefix of less than a sixteenth of the shorter document is not worth sharing.
        """
        self.look_at_files()
        return self.remember(("trees", repr(share)), partial(find_trees, self, share))

    def to(self, device: "str | torch.device", *, fused: bool | None = None) -> "TokenStore":
        """A store whose batches are made on a torch device, with its tokens there in their narrowest type.

        The host keeps the lengths and a summary, so gathering sends only indices and never waits. For a store
        that does not fit, see `DeviceLoader`.

        Args:
            device: Any torch device, ``"cpu"`` included.
            fused: Whether one Triton kernel writes a batch, or plain torch operations. By default Triton on
                CUDA, if it runs there.
        """
        require("torch", "torch")
        from batchspec.fast.device.renderers import Resident

        return self.with_placement(Resident(self, device, fused))

    def with_placement(self, placement: DevicePlacement | None) -> "TokenStore":
        """The same examples, sharing all that is known about them. None places them on the host."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), placement=placement)
        return twin

    def _reopening(self, indices: Ints | None) -> Callable[[], "TokenStore"]:
        """What makes a store of these rows of the table, on the same device. It pickles."""
        if self.placement is None:
            return self._reopening_on_host(indices)
        on_host = self._reopening_on_host(indices)
        return partial(_open_on_device, on_host, self.placement.device, self.placement.fused)

    def _reopening_on_host(self, indices: Ints | None) -> Callable[[], "TokenStore"]:
        return partial(TokenStore, self._open, indices, self._watch, self._origins)

    def origin(self, document: int) -> Origin | None:
        """The file and the record that a document was made from. None unless ``data.read`` gave the store."""
        return None if self._origins is None else self._origins.origin(self._row(document))

    @property
    def identity(self) -> str | None:
        """A digest of all its content, if the manifests of ``batchspec tokenize`` tell it. No token is read."""
        return None

    def identity_of(self, documents: range) -> str | None:
        """The `identity` of the store that holds just these documents: this one, or one that it has joined."""
        return self.identity if len(documents) == len(self) else None

    def whereabouts(self, documents: range) -> Whereabouts | None:
        """Where the stores lie that hold just these documents, if ``batchspec tokenize`` wrote them."""
        return None

    @property
    def total_tokens(self) -> int:
        return int(self.lengths.sum())

    @property
    def shard_sizes(self) -> Ints:
        """The documents in each of its shards. A store that was not written in shards counts as one."""
        return np.array([len(self)])

    @property
    def is_remote(self) -> bool:
        """Whether some of its shards are fetched when they are needed."""
        return False

    def fetch(self, documents: Ints, wait: bool = True) -> None:
        """Bring the shards of these documents to this machine. Without `wait`, it only begins to."""

    def __len__(self) -> int:
        return len(self._table if self._indices is None else self._indices)

    def __getitem__(self, index: int) -> dict[str, Any]:
        self.look_at_files()
        example: dict[str, Any] = self._table.slice(self._row(index), 1).to_pylist()[0]
        return example

    def __getitems__(self, batch: Sequence[Any]) -> "Selection[TokenStore]":
        return Selection(self, batch)

    def __reduce__(self) -> tuple[Callable[..., "TokenStore"], tuple[Any, ...]]:
        return _reopen, (CheckOnLoad(self.stamps), self._reopening(self._indices))

    @property
    def stamps(self) -> tuple[Stamp, ...]:
        """The files that it maps, as they were when they were first read."""
        return self._watch.stamps

    def look_at_files(self) -> None:
        """Refuse to go on if a file that the store maps was written to."""
        self._watch.look()

    def __repr__(self) -> str:
        return f"<TokenStore: {len(self)} examples of {', '.join(self.present_columns())}>"

    def _row(self, index: int) -> int:
        index = range(len(self))[operator.index(index)]
        return index if self._indices is None else int(self._indices[index])

    def take_examples(self, indices: Ints) -> "TokenStore":
        """A store of some of the examples. No token is copied on the host."""
        return self._reopening(indices if self._indices is None else self._indices[indices])()

    def indices_in(self, whole: "TokenStore") -> Ints:
        """The indices with which `take_examples` made this store of `whole`."""
        assert self._indices is not None
        if whole._indices is None:
            return self._indices
        order = np.argsort(whole._indices, kind="stable")
        return order[np.searchsorted(whole._indices, self._indices, sorter=order)]

    def _arrow(self, name: str) -> pa.ChunkedArray:
        """A column, copied to leave out the rows that the store does not show."""
        data = self._table[name]
        return data if self._indices is None else data.take(from_numpy(self._indices))

    def present_columns(self, used: Iterable[str] = ()) -> Collection[str]:
        nulls = self.remember("nulls", self._count_nulls)
        for name, count in nulls.items():
            if count and name in used:
                lacking = self._arrow(name).is_null().to_pylist()
                raise faults.key_on_some(name, lacking.index(False), lacking.index(True))
        return list(nulls)

    def refuse_unknown_masks(self, used: Sequence[str]) -> None:
        self.remember(("masks", *used), partial(refuse_masks_in_table, self._table, used, self._indices))

    def _count_nulls(self) -> dict[str, int]:
        """The examples that lack each column. A column that all of them lack is left out."""
        nulls = {}
        for name in self._table.column_names:
            count = self._arrow(name).null_count if self._table[name].null_count else 0
            if count < max(1, len(self)):
                nulls[name] = count
        return nulls

    def column_type(self, name: str) -> pa.DataType:
        return self._table.schema.field(name).type

    def arrow_column(self, name: str) -> ArrowColumn:
        lists_of(self, name)
        return self._columns[name]

    def locate_lists(self, name: str) -> Lists:
        if name not in self.present_columns([name]):
            raise faults.missing_column(name, self.present_columns(), "COLL-14")
        # Another thread may have come first. Its column must stay, since kernels are reading that memory.
        return lists_in(self._columns.setdefault(name, self._view_column(name)))

    def locate_documents(self, name: str, documents: Ints) -> ArrowColumn:
        """A column of lists, of these documents only."""
        return self.arrow_column(name).take(documents)

    def _view_column(self, name: str) -> ArrowColumn:
        data, indices = self._table[name], self._indices
        if data.null_count:
            data, indices = self._arrow(name), None
        if getattr(data.type, "value_type", None) == pa.float16():
            data = data.cast(pa.large_list(pa.float32()))
        column = read_column(name, data, "COLL-14")
        return column if indices is None else column.take(indices)

    def has_hidden_nulls(self, name: str) -> bool:
        return len(self._columns[name].nulls) > 0

    def refuse_hidden_nulls(self, name: str, documents: Ints, starts: Ints, lengths: Ints) -> None:
        self._columns[name].check_nulls(name, documents, starts, lengths, "COLL-14")

    def read_column(self, name: str) -> list[Any]:
        values: list[Any] = self._arrow(name).to_pylist()
        return values

    def read_value(self, name: str, example: int) -> Any:
        return self._table[name][self._row(example)].as_py()


class _Concatenation(TokenStore):
    """Stores end to end. A part that lacks one of the `IMPLIED` columns shows what that absence means."""

    def __init__(self, parts: list[TokenStore], indices: Ints | None = None) -> None:
        ArrowSource.__init__(self)
        self._parts, self._indices, self._columns = parts, indices, {}
        self._watch = Watch(stamp for part in parts for stamp in part.stamps)
        self._firsts = offsets_of(np.array([len(part) for part in parts]))
        self.is_sharded = any(part.is_sharded for part in parts)

    def _reopening_on_host(self, indices: Ints | None) -> Callable[[], TokenStore]:
        return partial(_Concatenation, self._parts, indices)

    def __len__(self) -> int:
        return int(self._firsts[-1]) if self._indices is None else len(self._indices)

    def _part_of(self, index: int) -> tuple[TokenStore, int]:
        row = self._row(index)
        number = int(np.searchsorted(self._firsts, row, side="right")) - 1
        return self._parts[number], row - int(self._firsts[number])

    def _by_part(self, documents: Ints) -> Iterator[tuple[TokenStore, Ints, Ints]]:
        """Each part, the places of its own among `documents`, and their numbers in it."""
        rows = documents if self._indices is None else self._indices[documents]
        numbers = np.searchsorted(self._firsts, rows, side="right") - 1
        for number in np.unique(numbers).tolist() or [0]:
            places = np.flatnonzero(numbers == number)
            yield self._parts[number], places, rows[places] - self._firsts[number]

    def origin(self, document: int) -> Origin | None:
        part, row = self._part_of(document)
        return part.origin(row)

    @property
    def lengths(self) -> Ints:
        def join() -> Ints:
            lengths = np.concatenate([part.lengths for part in self._parts])
            lengths = lengths if self._indices is None else lengths[self._indices]
            lengths.flags.writeable = False
            return lengths

        return self.remember("lengths", join) if self.is_sharded else example_lengths(self)

    @property
    def identity(self) -> str | None:
        identities = [part.identity for part in self._parts]
        if None in identities:
            return None
        if self._indices is None and len(identities) == 1:
            return identities[0]
        chosen = b"" if self._indices is None else self._indices.tobytes()
        return hashlib.sha256(" ".join(map(str, identities)).encode() + chosen).hexdigest()

    def identity_of(self, documents: range) -> str | None:
        for part, first in zip(self._parts, self._firsts):
            if self._indices is None and documents == range(first, first + len(part)):
                return part.identity
        return super().identity_of(documents)

    def whereabouts(self, documents: range) -> Whereabouts | None:
        for part, first in zip(self._parts, self._firsts):
            if self._indices is None and documents == range(first, first + len(part)):
                return part.whereabouts(range(len(part)))
        folders = []
        for part in self._parts:
            found = part.whereabouts(range(len(part)))
            if found is None or found.kept is not None:
                return None
            folders += found.folders
        return Whereabouts(folders).showing(self._indices) if len(documents) == len(self) else None

    @property
    def total_tokens(self) -> int:
        return (
            sum(part.total_tokens for part in self._parts) if self._indices is None else super().total_tokens
        )

    @property
    def shard_sizes(self) -> Ints:
        if self._indices is not None:
            return super().shard_sizes
        return np.concatenate([part.shard_sizes for part in self._parts])

    @property
    def is_remote(self) -> bool:
        return any(part.is_remote for part in self._parts)

    def fetch(self, documents: Ints, wait: bool = True) -> None:
        for part, _, rows in self._by_part(documents) if self.is_remote else ():
            part.fetch(rows, wait)

    def __getitem__(self, index: int) -> dict[str, Any]:
        part, row = self._part_of(index)
        example = part[row]
        for name in self.present_columns():
            if example.get(name) is None:
                example[name] = _implied_value(name, example)
        return example

    def present_columns(self, used: Iterable[str] = ()) -> Collection[str]:
        used = tuple(used)
        return self.remember(("present", used), partial(self._columns_of_parts, used))

    def refuse_unknown_masks(self, used: Sequence[str]) -> None:
        for part in self._parts:
            part.refuse_unknown_masks(used)

    def _columns_of_parts(self, used: Collection[str]) -> list[str]:
        of_parts = [part.present_columns(used) for part in self._parts]
        names = list(dict.fromkeys(name for columns in of_parts for name in columns))
        for name in names:
            has_it = [name in columns for columns in of_parts]
            if name in used and name not in IMPLIED and not all(has_it):
                first_with, first_without = self._firsts[[has_it.index(True), has_it.index(False)]].tolist()
                raise faults.key_on_some(name, first_with, first_without)
        return names

    def column_type(self, name: str) -> pa.DataType:
        return next(part.column_type(name) for part in self._parts if name in part.present_columns())

    def _view_column(self, name: str) -> ArrowColumn:
        joined = join_columns([_column_or_implied(part, name, part.arrow_column) for part in self._parts])
        return joined if self._indices is None else joined.take(self._indices)

    def locate_documents(self, name: str, documents: Ints) -> ArrowColumn:
        columns, order = [], []
        for part, places, rows in self._by_part(documents):
            columns.append(_column_or_implied(part, name, partial(part.locate_documents, documents=rows)))
            order.append(places)
        return join_columns(columns).take(np.argsort(np.concatenate(order)))

    def read_column(self, name: str) -> list[Any]:
        values: list[Any] = []
        for part in self._parts:
            if name in part.present_columns():
                values += part.read_column(name)
            elif name == "example_weight":
                values += [1.0] * len(part)
            elif name not in IMPLIED:
                values += [None] * len(part)
            else:
                values += [_implied_value(name, part[index]) for index in range(len(part))]
        return values if self._indices is None else [values[index] for index in self._indices]

    def read_value(self, name: str, example: int) -> Any:
        part, row = self._part_of(example)
        value = part.read_value(name, row) if name in part.present_columns() else None
        return self[example][name] if value is None else value


def _column_or_implied(part: TokenStore, name: str, locate: Callable[[str], ArrowColumn]) -> ArrowColumn:
    if name in part.present_columns():
        return locate(name)
    return locate("input_ids") if name == "labels" else ones_like(locate("input_ids").lengths)


def _implied_value(name: str, example: Example) -> object:
    if name not in IMPLIED or example.get("input_ids") is None:
        return None
    if name == "example_weight":
        return 1.0
    return list(example["input_ids"]) if name == "labels" else [1] * len(example["input_ids"])


def _stored_columns(data: "datasets.table.Table", names: list[str]) -> pa.Table:
    return data.table.select(names)


def _reopen(checked: None, reopening: Callable[[], TokenStore]) -> TokenStore:
    return reopening()


def _open_on_device(
    on_host: Callable[[], TokenStore], device: "torch.device", fused: bool | None
) -> TokenStore:
    return on_host().to(device, fused=fused)
