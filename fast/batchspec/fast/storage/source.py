"""The interface through which a collator reads examples."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

import numpy as np
import pyarrow as pa

from batchspec.fast.core.arrow import ArrowColumn
from batchspec.fast.kernels import Ints
from batchspec.fast.kernels.read import KINDS, OTHER

if TYPE_CHECKING:
    import torch

Found = TypeVar("Found")


class Lists(NamedTuple):
    """One list of numbers for each example, where it lies in memory.

    Attributes:
        addresses: Where each list is.
        lengths: Each list's number of values.
        kinds: How each is stored, in the terms of ``kernels.read``. One entry stands for all.
    """

    addresses: Ints
    lengths: Ints
    kinds: Ints


def lists_in(column: ArrowColumn) -> Lists:
    kinds = np.array([KINDS[column.dtype]]) if column.kinds is None else column.kinds
    return Lists(column.addresses, column.lengths, kinds if column.lookup is None else np.array([OTHER]))


class DevicePlacement(Protocol):
    """Where a source's batches are made, if not on the host."""

    device: "torch.device"
    fused: bool | None
    holds_tokens: bool

    def with_store(self, store: "ArrowSource") -> "DevicePlacement":
        """The same placement for other examples. It is only for one that holds no tokens."""


class ColumnSource(ABC):
    """Examples, by column. `TokenStore` is one, and so is a list of examples, wrapped in `Examples`.

    A source implements the abstract methods. ``documents.py`` derives all else that a collator needs.
    """

    placement: DevicePlacement | None = None

    def __init__(self) -> None:
        self._found: dict[Hashable, Any] = {}

    @abstractmethod
    def present_columns(self, used: Iterable[str] = ()) -> Collection[str]:
        """The examples' keys. Those that are `used` must be on all of them."""

    @abstractmethod
    def locate_lists(self, name: str) -> Lists:
        """A column of lists. The source keeps their memory alive."""

    @abstractmethod
    def read_column(self, name: str) -> list[Any]:
        """Every example's value, as Python objects."""

    @abstractmethod
    def read_value(self, name: str, example: int) -> Any:
        """One example's value, as Python objects."""

    @abstractmethod
    def refuse_unknown_masks(self, used: Sequence[str]) -> None:
        """COLL-20: refuse a column, other than those `used`, that looks like a mask."""

    def has_hidden_nulls(self, name: str) -> bool:
        """Whether a located column has nulls that a kernel would read as numbers."""
        return False

    def refuse_hidden_nulls(self, name: str, documents: Ints, starts: Ints, lengths: Ints) -> None:  # noqa: B027
        """Raise if one of these pieces holds such a null."""

    def remember(self, key: Hashable, find: Callable[[], Found]) -> Found:
        """What `find` gives. It runs once for each key, so that a store is read and checked only once."""
        if key not in self._found:
            self._found.setdefault(key, find())  # Of several threads, the first one's answer holds.
        found: Found = self._found[key]
        return found


class ArrowSource(ColumnSource):
    """A source whose columns are Arrow's, so that a device can copy them whole. `TokenStore` is the one."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def column_type(self, name: str) -> pa.DataType:
        """A column's Arrow type."""

    @abstractmethod
    def arrow_column(self, name: str) -> ArrowColumn:
        """A column of lists, with its type and its nulls."""
