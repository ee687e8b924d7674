"""What a sampler is given for a source: lengths, trees or a store."""

from collections.abc import Callable, Iterable
from typing import Protocol, TypeAlias, TypeGuard

import numpy as np

from batchspec.fast.core.lengths import length_bytes, read_lengths
from batchspec.fast.kernels import Ints
from batchspec.fast.planning.stored import PlanCache
from batchspec.spec.options.shards import Shards, read_shards
from batchspec.spec.states import digest_of


class MeasuredStore(Protocol):
    """A `TokenStore`, as far as a sampler reads it."""

    @property
    def lengths(self) -> Ints: ...

    @property
    def identity(self) -> str | None: ...

    @property
    def shard_sizes(self) -> Ints: ...

    def __len__(self) -> int: ...


LengthsOrStore: TypeAlias = Iterable[int] | MeasuredStore


def _is_store(given: object) -> TypeGuard[MeasuredStore]:
    return hasattr(type(given), "shard_sizes")


class SourceLengths:
    """One source's lengths. Those of a store whose plans are stored are read only if a plan is missing.

    Args:
        given: A store, or what `read` takes.
        read: Checks lengths, and makes an array of them.
    """

    def __init__(self, given: object, read: Callable[..., Ints] = read_lengths) -> None:
        self.store = given if _is_store(given) else None
        self.identity = None if self.store is None else self.store.identity
        self._given = read(given) if self.store is None else self.store

    def __len__(self) -> int:
        return len(self._given)

    def read(self) -> Ints:
        return self._given if isinstance(self._given, np.ndarray) else read_lengths(self._given.lengths)

    def digest(self) -> str:
        """STEP-3."""
        return PlanCache.of(self.identity).value("digest", lambda: digest_of(length_bytes(self.read())))


def shards_of(sources: Iterable[SourceLengths], shard_window: int | None, shard_sizes: object) -> Shards:
    """STEP-14. Stores know their own shards."""
    listed = list(sources)
    stores = [source.store for source in listed if source.store is not None]
    if shard_window is not None and shard_sizes is None and len(stores) == len(listed):
        shard_sizes = np.concatenate([store.shard_sizes for store in stores])
    return read_shards(shard_sizes, shard_window, [len(source) for source in listed])
