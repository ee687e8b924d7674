"""What the reference's samplers have in common: a whole epoch, written out as a list."""

import struct
from abc import abstractmethod
from collections.abc import Iterator

from batchspec.reference.packing.rows import Rows, read_rows
from batchspec.reference.packing.trees import Bundles
from batchspec.spec.sampler import Options, Sampler


class ListSampler(Sampler[Rows, Options]):
    """Defines the global steps first, and gives each rank adjacent rows of them (STEP-1)."""

    _lengths: list[int]
    _bundles: Bundles | None = None  # SHARE-6: with these, the listed steps hold bundles.
    _listed_epoch: int | None = None
    _listed_steps: list[Rows]

    @abstractmethod
    def _list_steps(self, epoch: int) -> list[Rows]:
        """STEP-2: the steps of an epoch, which depend on nothing but it, the lengths and the options."""

    def _steps(self) -> list[Rows]:
        if self._listed_epoch != self.epoch:
            self._listed_steps = self._list_steps(self.epoch)
            self._listed_epoch = self.epoch
        return self._listed_steps

    def _share(self, step: int, part: int, parts: int) -> Rows:
        rows = self._steps()[step]
        size = len(rows) // parts
        share = read_rows(rows[part * size : (part + 1) * size])  # A copy, which the caller may change.
        return share if self._bundles is None else self._bundles.expand(share)

    @property
    def serves_trees(self) -> bool:
        return self._bundles is not None

    def _length_bytes(self) -> Iterator[bytes]:
        numbers = self._lengths if self._bundles is None else self._lengths + self._bundles.described()
        return (struct.pack("<q", number) for number in numbers)
