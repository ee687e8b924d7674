"""Shuffling by windows of shards (STEP-14)."""

from collections.abc import Sequence
from typing import TypeVar

from batchspec.reference.packing.planning import plan_rows
from batchspec.reference.packing.rows import Plan, Row, Rows
from batchspec.reference.randomness import permutation
from batchspec.spec import Ledger
from batchspec.spec.options.packing import PackingOptions

Item = TypeVar("Item")


def shard_of_each(sizes: Sequence[int]) -> list[int]:
    """Each document's shard."""
    return [shard for shard, size in enumerate(sizes) for _ in range(size)]


def plan_shards(
    lengths: list[int], sizes: Sequence[int], options: PackingOptions, images: list[int] | None = None
) -> Plan:
    """Each shard is packed alone, and the rows follow each other."""
    rows: list[Row] = []
    ledger, first = Ledger(), 0
    for size in sizes:
        own = slice(first, first + size)
        plan = plan_rows(lengths[own], options, None if images is None else images[own])
        rows += renumbered(plan, first)
        ledger, first = ledger + plan.ledger, first + size
    return Plan(Rows(rows), ledger, lower_bound=0)


def shuffled_rows(
    rows: list[Row], sizes: Sequence[int], window: int | None, shards_key: Sequence[int], key: Sequence[int]
) -> list[Row]:
    """The rows in a fresh order. Their documents are numbered from 0 through shards of these sizes."""
    if window is None:
        return shuffled(rows, key)
    shard_of, order = shard_of_each(sizes), permutation(len(sizes), *shards_key)
    served = []
    for number, first in enumerate(range(0, len(order), window)):
        listed = [
            row
            for shard in order[first : first + window]
            for row in rows
            if shard_of[row[0].document] == shard
        ]
        served += shuffled(listed, [*key, number])
    return served


def shuffled(items: list[Item], key: Sequence[int]) -> list[Item]:
    return [items[place] for place in permutation(len(items), *key)]


def renumbered(rows: list[Row], shift: int) -> list[Row]:
    return [[piece._replace(document=piece.document + shift) for piece in row] for row in rows]
