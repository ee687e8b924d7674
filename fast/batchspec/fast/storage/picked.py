"""The documents of one batch, picked from a store that is too large to be located as a whole."""

import copy
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa

from batchspec.fast.core.arrow import ArrowColumn
from batchspec.fast.kernels import Ints
from batchspec.fast.storage.documents import lists_of
from batchspec.fast.storage.source import ArrowSource, Lists, lists_in
from batchspec.fast.storage.store import TokenStore
from batchspec.spec import InputError, faults


class PickedDocuments(ArrowSource):
    """Some documents of a store, numbered from 0."""

    def __init__(self, store: TokenStore, documents: Ints) -> None:
        super().__init__()
        self._store, self._documents = store, documents
        self._columns: dict[str, ArrowColumn] = {}

    def __len__(self) -> int:
        return len(self._documents)

    def present_columns(self, used: Iterable[str] = ()) -> Collection[str]:
        return self._store.present_columns(used)

    def refuse_unknown_masks(self, used: Sequence[str]) -> None:
        self._store.refuse_unknown_masks(used)

    def column_type(self, name: str) -> pa.DataType:
        return self._store.column_type(name)

    def arrow_column(self, name: str) -> ArrowColumn:
        lists_of(self, name)
        return self._columns[name]

    def locate_lists(self, name: str) -> Lists:
        if name not in self.present_columns([name]):
            raise faults.missing_column(name, self.present_columns(), "COLL-14")
        self._columns[name] = self._store.locate_documents(name, self._documents)
        return lists_in(self._columns[name])

    def has_hidden_nulls(self, name: str) -> bool:
        return len(self._columns[name].nulls) > 0

    def refuse_hidden_nulls(self, name: str, documents: Ints, starts: Ints, lengths: Ints) -> None:
        self._columns[name].check_nulls(name, documents, starts, lengths, "COLL-14")

    def read_column(self, name: str) -> list[Any]:
        return [self.read_value(name, example) for example in range(len(self))]

    def read_value(self, name: str, example: int) -> Any:
        return self._store.read_value(name, int(self._documents[example]))


def needs_picking(store: TokenStore) -> bool:
    """A store that was moved to a device has been read whole already."""
    return store.is_sharded and (store.placement is None or not store.placement.holds_tokens)


@contextmanager
def picking(store: TokenStore, documents: Ints) -> Iterator[tuple[ArrowSource, Ints]]:
    """A source of only these documents, and their numbers in it."""
    distinct, numbers = np.unique(documents, return_inverse=True)
    for edge in (*distinct[:1].tolist(), *distinct[-1:].tolist()):
        if not 0 <= edge < len(store):
            raise faults.bad_index(edge, len(store))
    store.fetch(distinct)
    source = PickedDocuments(store, distinct)
    if store.placement is not None:
        on_host, source = source, copy.copy(source)
        source.placement = store.placement.with_store(on_host)
    try:
        yield source, numbers
    except InputError as error:
        if error.rule in ("COLL-14", "PACK-12"):
            error.add_note(
                "The examples are numbered within this batch. In the store, they are "
                f"{np.array2string(distinct, separator=', ', threshold=64)}."
            )
        raise
