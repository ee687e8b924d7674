"""Batches that hold every item once and in order, on any number of ranks."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch

from batchspec.fast.collation.collator import Collator
from batchspec.fast.core.rows import Rows
from batchspec.fast.storage.store import TokenStore
from batchspec.spec.shapes import Batch, Example

REAL_ROWS = "batchspec_real_rows"
"""A batch's key for how many rows each rank has in this step. A rank that has none runs a dummy."""


@dataclass(frozen=True)
class Shares:
    """Divides the items of a step among the ranks, in order. An item is an example, its number, or a row."""

    collate: Callable[[Any], Batch]
    batch_size: int
    rank: int
    world_size: int

    @property
    def step_size(self) -> int:
        return self.batch_size * self.world_size

    def batch(self, step: Sequence[object]) -> Batch:
        shares = [
            step[first : first + self.batch_size] for first in range(0, self.step_size, self.batch_size)
        ]
        return self.collate(shares[self.rank] or step[:1]) | {REAL_ROWS: list(map(len, shares))}


@dataclass(frozen=True)
class IndexedBatches:
    """A data set of this rank's batches of `items`, for a ``DataLoader`` without a batch size."""

    items: Sequence[object]
    shares: Shares

    def __len__(self) -> int:
        return math.ceil(len(self.items) / self.shares.step_size)

    def __getitem__(self, step: int) -> Batch:
        size = self.shares.step_size
        return self.shares.batch(self.items[step * size : (step + 1) * size])


class StreamedBatches(torch.utils.data.IterableDataset):  # type: ignore[misc]
    """The same for a stream of examples."""

    def __init__(self, stream: Iterable[Example], shares: Shares) -> None:
        self._stream, self._shares = stream, shares

    def __iter__(self) -> Iterator[Batch]:
        examples = iter(self._stream)
        while step := list(islice(examples, self._shares.step_size)):
            yield self._shares.batch(step)


def gather_padded(collator: Collator, store: TokenStore, rows: Rows) -> Batch:
    """Rows of one piece each, with their padding masked, so that a router's balancing loss leaves it out."""
    batch = collator.gather_rows(store, rows)
    places = batch.pop("position_ids").new_tensor(range(batch["input_ids"].shape[1]))
    return batch | {"attention_mask": (places < places.new_tensor(rows.lengths)[:, None]).long()}
