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
from batchspec.fast.kernels.read import KINDS
from batchspec.fast.storage.documents import NOTHING
from batchspec.fast.storage.origins import Origin
from batchspec.fast.storage.source import ArrowSource
from batchspec.fast.storage.stamps import Watch
from batchspec.fast.storage.store import TokenStore
from batchspec.spec import InputError
from batchspec.spec.columns import may_be_mask


class _ListChunk(NamedTuple):
    """The lists of one column in one batch of a shard."""

    offsets: memoryview
    address: int
    values: Array


class MappedShard:
    """A shard's batches. It holds nothing for each document, since the offsets are read where they are mapped."""

    def __init__(self, name: str, batches: list[pa.RecordBatch]) -> None:
        self.name, self.batches = name, batches
        self._firsts = list(accumulate(map(len, batches[:-1]), initial=0))
        self._chunks: dict[tuple[str, int], _ListChunk] = {}

    def batch_of(self, row: int) -> tuple[pa.RecordBatch, int]:
        """The batch that holds a row, and its place there."""
        number = bisect_right(self._firsts, row) - 1
        return self.batches[number], row - self._firsts[number]

    def locate(self, name: str, row: int) -> tuple[int, int, Array]:
        """The address and the length of one list, and what keeps its memory alive."""
        number = bisect_right(self._firsts, row) - 1
        offsets, address, values = self._chunks.get((name, number)) or self._view(name, number)
        row -= self._firsts[number]
        begin, end = offsets[row], offsets[row + 1]
        if not 0 <= begin <= end <= len(values):
            raise InputError(f"the list offsets in {self.name} are corrupt. Copy or write it again.")
        return address + begin * values.itemsize, end - begin, values

    def _view(self, name: str, number: int) -> _ListChunk:
        lists = self.batches[number][name]
        values = to_numpy(lists.values)
        self._chunks[name, number] = chunk = _ListChunk(list_offsets(lists).data, values.ctypes.data, values)
        return chunk


class ShardFiles(Protocol):
    """The files of a store that ``batchspec tokenize`` wrote. Their rows are sound, and have no nulls.

    Attributes:
        firsts: The number of each shard's first document, and then the number of documents.
    """

    schema: pa.Schema
    firsts: Ints
    tokens: int
    identity: str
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

    def _batch_of(self, index: int) -> tuple[pa.RecordBatch, int]:
        row = self._row(index)
        number = int(self._files.firsts.searchsorted(row, side="right")) - 1
        return self._files.shard(number).batch_of(row - int(self._files.firsts[number]))

    def __getitem__(self, index: int) -> dict[str, Any]:
        self.look_at_files()
        batch, row = self._batch_of(index)
        example: dict[str, Any] = batch.slice(row, 1).to_pylist()[0]
        return example

    def read_value(self, name: str, example: int) -> Any:
        batch, row = self._batch_of(example)
        return batch[name][row].as_py()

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
        kind, shard = self.column_type(name), self._files.shard
        numbers, rows = self._places(documents)
        found = [shard(number).locate(name, row) for number, row in zip(numbers.tolist(), rows.tolist())]
        addresses, lengths, owners = zip(*found) if found else ((), (), ())
        return ArrowColumn(
            addresses=np.array(addresses, np.int64),
            lengths=np.array(lengths, np.int64),
            dtype=numpy_type(kind.value_type),
            type=kind,
            nulls=NOTHING,
            lookup=None,
            owners=list(owners),
        )
