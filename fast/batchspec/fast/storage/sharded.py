"""A store of many shards, each of which is mapped only when one of its documents is needed."""

import hashlib
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from batchspec.fast.core.arrow import ArrowColumn, is_list, is_number, list_offsets, numpy_type, to_numpy
from batchspec.fast.kernels import Array, Ints
from batchspec.fast.kernels.read import KINDS, locate_in_shards
from batchspec.fast.storage.documents import NOTHING
from batchspec.fast.storage.origins import Origin, Whereabouts
from batchspec.fast.storage.source import ArrowSource
from batchspec.fast.storage.stamps import Watch
from batchspec.fast.storage.store import TokenStore
from batchspec.spec import InputError
from batchspec.spec.columns import may_be_mask


class _ListTable(NamedTuple):
    """The table of one column of a shard for ``locate_in_shards``, and what keeps its memory alive."""

    address: int
    owners: list[Array]


class MappedShard:
    """A shard's batches. It holds nothing for each document, since the offsets are read where they are mapped."""

    def __init__(self, name: str, batches: list[pa.RecordBatch]) -> None:
        self.name, self.batches = name, batches
        self._firsts = list(accumulate(map(len, batches[:-1]), initial=0))
        self._tables: dict[str, _ListTable] = {}

    def row(self, row: int) -> pa.RecordBatch:
        number = bisect_right(self._firsts, row) - 1
        alone = self.batches[number].slice(row - self._firsts[number], 1)
        try:
            alone.validate()
        except pa.ArrowInvalid:
            raise self.corrupt() from None
        return alone

    def corrupt(self) -> InputError:
        return InputError(f"the list offsets in {self.name} are corrupt. Copy or write it again.")

    def table(self, name: str) -> _ListTable:
        if name not in self._tables:
            entries, owners = [], []
            for first, batch in zip(self._firsts, self.batches):
                offsets, values = list_offsets(batch[name]), to_numpy(batch[name].values)
                signed = offsets.ctypes.data * (-1 if offsets.itemsize == 8 else 1)
                entries.append((first + len(batch), first, signed, values.ctypes.data, len(values)))
                owners += [offsets, values]
            table = np.array(entries, np.int64)
            self._tables.setdefault(name, _ListTable(table.ctypes.data, [table, *owners]))
        return self._tables[name]


class ShardFiles(Protocol):
    """The files of a store that ``batchspec tokenize`` wrote. Their rows are sound, and have no nulls.

    Attributes:
        firsts: The number of each shard's first document, and then the number of documents.
    """

    schema: pa.Schema
    firsts: Ints
    tokens: int
    identity: str
    location: str
    is_remote: bool
    watch: Watch

    def shard(self, number: int) -> MappedShard: ...

    def fetch(self, numbers: list[int], wait: bool) -> None:
        """Bring shards that are needed together to this machine."""

    def lengths(self) -> Ints: ...

    def origin(self, row: int) -> Origin: ...


class ShardedStore(TokenStore):
    """A batch touches only the shards of its documents. What needs a whole column maps them all."""

    is_sharded = True

    def __init__(self, files: ShardFiles, indices: Ints | None = None) -> None:
        ArrowSource.__init__(self)
        self._files, self._indices, self._columns = files, indices, {}
        self._origins, self._watch = files, files.watch

    @cached_property
    def _table(self) -> pa.Table:
        numbers = list(range(len(self._files.firsts) - 1))
        self._files.fetch(numbers, wait=True)
        batches = [batch for number in numbers for batch in self._files.shard(number).batches]
        return pa.Table.from_batches(batches, self._files.schema)

    def _reopening_on_host(self, indices: Ints | None) -> Callable[[], TokenStore]:
        return partial(ShardedStore, self._files, indices)

    def __len__(self) -> int:
        return int(self._files.firsts[-1]) if self._indices is None else len(self._indices)

    @property
    def lengths(self) -> Ints:
        def read() -> Ints:
            lengths = self._files.lengths() if self._indices is None else self._files.lengths()[self._indices]
            lengths.flags.writeable = False
            return lengths

        return self.remember("lengths", read)

    @property
    def total_tokens(self) -> int:
        return self._files.tokens if self._indices is None else int(self.lengths.sum())

    @property
    def identity(self) -> str:
        if (indices := self._indices) is None:
            return self._files.identity
        whole = self._files.identity.encode()
        return self.remember("identity", lambda: hashlib.sha256(whole + indices.tobytes()).hexdigest())

    def whereabouts(self, documents: range) -> Whereabouts | None:
        if len(documents) < len(self):
            return None
        return self.remember(
            "whereabouts", partial(Whereabouts([self._files.location]).showing, self._indices)
        )

    @property
    def shard_sizes(self) -> Ints:
        if self._indices is None:
            return np.diff(self._files.firsts)
        if (np.diff(self._indices) < 0).any():
            return np.array([len(self)])
        return np.diff(np.searchsorted(self._indices, self._files.firsts))

    @property
    def is_remote(self) -> bool:
        return self._files.is_remote

    def fetch(self, documents: Ints, wait: bool = True) -> None:
        if self.is_remote:
            self._files.fetch(list(dict.fromkeys(self._places(documents)[0].tolist())), wait)

    def _places(self, documents: Ints) -> tuple[Ints, Ints]:
        """Each document's shard, and its row there."""
        rows = documents if self._indices is None else self._indices[documents]
        numbers = self._files.firsts.searchsorted(rows, side="right") - 1
        return numbers, rows - self._files.firsts[numbers]

    def _one_row(self, index: int) -> pa.RecordBatch:
        row = self._row(index)
        number = int(self._files.firsts.searchsorted(row, side="right")) - 1
        return self._files.shard(number).row(row - int(self._files.firsts[number]))

    def __getitem__(self, index: int) -> dict[str, Any]:
        self.look_at_files()
        example: dict[str, Any] = self._one_row(index).to_pylist()[0]
        return example

    def read_value(self, name: str, example: int) -> Any:
        return self._one_row(example)[name][0].as_py()

    def present_columns(self, used: Iterable[str] = ()) -> Collection[str]:
        return self.remember("names", lambda: list(self._files.schema.names))

    def column_type(self, name: str) -> pa.DataType:
        return self._files.schema.field(name).type

    def refuse_unknown_masks(self, used: Sequence[str]) -> None:
        unused = [name for name in self.present_columns() if name not in used]
        if any(self._holds_lists(name) and may_be_mask(name) for name in unused):
            super().refuse_unknown_masks(used)

    def _holds_lists(self, name: str) -> bool:
        kind = self.column_type(name)
        return is_list(kind) and is_number(kind.value_type) and numpy_type(kind.value_type) in KINDS

    def locate_documents(self, name: str, documents: Ints) -> ArrowColumn:
        if not self.remember(("holds lists", name), partial(self._holds_lists, name)):
            return super().locate_documents(name, documents)
        kind, (numbers, rows) = self.column_type(name), self._places(documents)
        dtype, listed = numpy_type(kind.value_type), numbers.tolist()
        tables = {number: self._files.shard(number).table(name) for number in set(listed)}
        where = np.array([tables[number].address for number in listed], np.int64)
        addresses, lengths = np.empty_like(rows), np.empty_like(rows)
        if (corrupt := locate_in_shards(where, rows, dtype.itemsize, addresses, lengths)) >= 0:
            raise self._files.shard(listed[corrupt]).corrupt()
        owners = [owner for table in tables.values() for owner in table.owners]
        return ArrowColumn(addresses, lengths, dtype, kind, NOTHING, None, owners)
