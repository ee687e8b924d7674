"""Laying cut examples out as a batch: padding, segments and positions."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from operator import methodcaller
from typing import Any, TypeVar

from batchspec.reference.examples import Token, float32
from batchspec.spec.collation import LOWEST_FLOAT32, CollatorOptions

Batch = dict[str, Any]
Segment = list[Token]
Item = TypeVar("Item")


@dataclass(frozen=True)
class Cell:
    """One place in a batch. Padding has no token."""

    token: Token | None
    segment: int
    position: int


Grid = list[list[Cell]]


def cut(tokens: list[Item], options: CollatorOptions) -> list[Item]:
    """TRUNC-1, TRUNC-4: a token carries all its columns, so they are cut together."""
    if options.max_length is None:
        return tokens
    if options.truncation_mode == "keep_start":
        return tokens[: options.max_length]
    return tokens[-options.max_length :]


def lay_out(rows: list[list[Segment]], options: CollatorOptions) -> Grid:
    """COLL-1, COLL-3, COLL-4, COLL-8, COLL-16. The options are checked so that TRUNC-2 follows."""
    if options.padding_free:
        rows = [[segment for row in rows for segment in row]]
    multiple = options.segment_multiple or 1
    padded = [[[*segment, *[None] * (-len(segment) % multiple)] for segment in row] for row in rows]
    longest = max(1, *(sum(map(len, row)) for row in padded))
    width = longest + -longest % math.lcm(multiple, options.pad_to_multiple_of or 1)

    grid: Grid = []
    number = 0
    for row in padded:
        grid.append([])
        padding: list[Token | None] = [None] * (width - sum(map(len, row)))
        for segment in filter(None, [*row, padding]):
            for at, token in enumerate(segment):
                grid[-1].append(
                    Cell(token, number, at if token is None or token.place is None else token.place)
                )
            number += 1
    return grid


def column(grid: Grid, value: Callable[[Token], Any], padding: Any) -> list[list[Any]]:
    return [[value(cell.token) if cell.token else padding for cell in row] for row in grid]


def token_columns(grid: Grid, options: CollatorOptions) -> Batch:
    """``input_ids``, and the extra columns, such as the token types of VIS-2."""
    batch = {"input_ids": column(grid, lambda token: token.read("input_ids"), options.pad_token_id)}
    for name, padding in options.extra_columns.items():
        blank = float32(padding) if isinstance(padding, float) else padding
        batch[name] = column(grid, methodcaller("read", name, padding), blank)
    return batch


def attention_mask(grid: Grid) -> Batch:
    """COLL-1."""
    return {"attention_mask": column(grid, lambda token: 1, 0)}


def positions(grid: Grid) -> Batch:
    """COLL-4."""
    return {"position_ids": [[cell.position for cell in row] for row in grid]}


def boundaries(grid: Grid) -> Batch:
    """COLL-6, COLL-7."""
    segments = [cell.segment for row in grid for cell in row]
    lengths = [segments.count(segment) for segment in range(segments[-1] + 1)]
    return {
        **positions(grid),
        "seq_idx": [[cell.segment for cell in row] for row in grid],
        "cu_seq_lens_q": [0, *accumulate(lengths)],
        "cu_seq_lens_k": [0, *accumulate(lengths)],
        "max_length_q": max(lengths),
        "max_length_k": max(lengths),
        "use_cache": False,
    }


def unpadded_boundaries(grid: Grid) -> Batch:
    """COLL-16."""
    real = [cell.segment for row in grid for cell in row if cell.token]
    return {"cu_seq_lens_unpadded": [0, *accumulate(map(real.count, range(grid[-1][-1].segment + 1)))]}


def shared_mask(cells: list[Cell]) -> Batch:
    """COLL-18."""
    sides = [cell.token.side if cell.token else -1 for cell in cells]

    def sees(query: int, key: int) -> bool:
        return (
            key <= query and cells[key].segment == cells[query].segment and sides[key] in (-1, sides[query])
        )

    places = range(len(cells))
    return {
        "attention_mask": [
            [[[0.0 if sees(query, key) else LOWEST_FLOAT32 for key in places] for query in places]]
        ]
    }
