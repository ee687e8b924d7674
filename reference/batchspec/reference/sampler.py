"""What the reference's samplers have in common: a whole epoch, written out as a list."""

import struct
from abc import abstractmethod
from collections.abc import Iterator

from batchspec.reference.plan import Rows
from batchspec.spec.results import Piece
from batchspec.spec.sampling import Sampler

GlobalStep = list[list[Piece]]


class ListSampler(Sampler[Rows]):
    """Defines the global steps first, and gives each rank adjacent rows of them (STEP-1)."""

    _lengths: list[int]
    _listed: tuple[int, list[GlobalStep]] | None = None

    @abstractmethod
    def _list_steps(self, epoch: int) -> list[GlobalStep]:
        """STEP-2: the steps of an epoch, which depend on nothing but it, the lengths and the options."""

    def _steps(self) -> list[GlobalStep]:
        if self._listed is None or self._listed[0] != self.epoch:
            self._listed = self.epoch, self._list_steps(self.epoch)
        return self._listed[1]

    def _share(self, step: int, part: int, parts: int) -> Rows:
        rows = self._steps()[step]
        size = len(rows) // parts
        return Rows(list(row) for row in rows[part * size : (part + 1) * size])

    def _length_bytes(self) -> Iterator[bytes]:
        return (struct.pack("<q", length) for length in self._lengths)
