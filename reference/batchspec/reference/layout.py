"""Laying cut examples out as a batch: padding, segments and positions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, TypeVar

from batchspec.reference.examples import Token
from batchspec.spec.collation import CollatorOptions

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


def round_up(number: int, multiple: int | None) -> int:
    return number if multiple is None else -(-number // multiple) * multiple


def lay_out(rows: list[list[Segment]], options: CollatorOptions) -> Grid:
    """COLL-1, COLL-3, COLL-4, COLL-8. The options are checked so that TRUNC-2 follows."""
    if options.padding_free:
        rows = [[segment for row in rows for segment in row]]
    longest = max(sum(map(len, row)) for row in rows)
    width = round_up(max(longest, 1), options.pad_to_multiple_of)

    grid: Grid = []
    number = 0
    for row in rows:
        padding = [None] * (width - sum(map(len, row)))
        segments: list[Sequence[Token | None]] = [*row, padding]
        grid.append([])
        for segment in segments:
            grid[-1] += [Cell(token, number, position) for position, token in enumerate(segment)]
            number += len(segment) > 0
    return grid


def column(grid: Grid, value: Callable[[Token], Any], padding: Any) -> list[list[Any]]:
    return [[value(cell.token) if cell.token else padding for cell in row] for row in grid]


def token_columns(grid: Grid, options: CollatorOptions) -> Batch:
    """``input_ids``, and the extra columns."""
    batch = {"input_ids": column(grid, lambda token: token.read("input_ids"), options.pad_token_id)}
    for name, padding in options.extra_columns.items():
        blank = Token(0, 0, {name: padding}, {})
        batch[name] = [[(cell.token or blank).read(name, padding) for cell in row] for row in grid]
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
