"""Fetching the shards of a store at a URL before their batches are due."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from batchspec.fast.core.rows import are_pieces, read_rows
from batchspec.fast.storage.selection import read_indices
from batchspec.fast.storage.store import TokenStore

_BATCHES_AHEAD = 32


class _FetchingAhead:
    def __init__(self, store: TokenStore, batch_sampler: Iterable[Sequence[Any]]) -> None:
        self._store, self._batch_sampler = store, batch_sampler

    def __iter__(self) -> Iterator[Sequence[Any]]:
        return self._batches(iter(self._batch_sampler))

    def _batches(self, batches: Iterator[Sequence[Any]]) -> Iterator[Sequence[Any]]:
        waiting, size = deque[Sequence[Any]](), len(self._store)
        for batch in batches:
            documents = read_rows(batch).documents if are_pieces(batch) else read_indices(batch, size)
            self._store.fetch(documents[(documents >= 0) & (documents < size)], wait=False)
            waiting.append(batch)
            if len(waiting) > _BATCHES_AHEAD:
                yield waiting.popleft()
        yield from waiting


def fetching_ahead(store: object, batch_sampler: Iterable[Sequence[Any]]) -> Iterable[Sequence[Any]]:
    """The same batches. For a store at a URL, they are drawn early, and their shards are asked for."""
    if isinstance(store, TokenStore) and store.is_remote:
        return _FetchingAhead(store, batch_sampler)
    return batch_sampler
