"""Laying cut examples out as a batch: padding, segments and positions."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, groupby
from typing import TypeVar

from batchspec.reference.collation.examples import Token
from batchspec.reference.numbers import float32
from batchspec.spec.options.collation import LOWEST_FLOAT32, CollatorOptions
from batchspec.spec.shapes import Batch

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


def rounded_up(length: int, multiple: int) -> int:
    return length + -length % multiple


def lay_out(rows: list[list[Segment]], options: CollatorOptions, least_width: int = 1) -> Grid:
    """Give each token its cell, and pad the rest. The options are checked so that TRUNC-2 follows."""
    if options.padding_free:  # COLL-8
        rows = [[segment for row in rows for segment in row]]

    segment_multiple = options.segment_multiple or 1  # COLL-16
    used = [sum(rounded_up(len(segment), segment_multiple) for segment in row) for row in rows]
    width = rounded_up(
        max(least_width, *used), math.lcm(segment_multiple, options.pad_to_multiple_of or 1)
    )  # COLL-3

    if options.max_segments is not None and options.max_length is not None:  # COLL-23
        width = rounded_up(width, options.max_length)

    grid = []
    numbers = itertools.count()
    for row in rows:
        cells: list[Cell] = []
        for segment in row:
            if segment:
                cells += segment_cells(segment, next(numbers), rounded_up(len(segment), segment_multiple))
        if len(cells) < width:  # COLL-1: a row's padding is one more segment.
            cells += segment_cells([], next(numbers), width - len(cells))
        grid.append(cells)
    return grid


def segment_cells(tokens: Segment, number: int, size: int) -> list[Cell]:
    """COLL-4: positions count from 0, and run on through the padding that fills `size`."""
    cells = []
    for position, token in enumerate(tokens):
        cells.append(Cell(token, number, position if token.place is None else token.place))
    for position in range(len(tokens), size):
        cells.append(Cell(None, number, position))
    return cells


def per_token(grid: Grid, value: Callable[[Token], Item], padding: Item) -> list[list[Item]]:
    """An output with a value for each token."""
    return [[padding if cell.token is None else value(cell.token) for cell in row] for row in grid]


def token_columns(grid: Grid, options: CollatorOptions) -> Batch:
    """``input_ids``, and the extra columns, such as the token types of VIS-2."""
    batch: Batch = {"input_ids": per_token(grid, lambda token: token.read("input_ids"), options.pad_token_id)}
    for column in options.extras:
        padding = float32(column.padding) if column.values.floats else column.padding
        batch[column.name] = per_token(grid, partial(Token.read_column, column=column), padding)
    return batch


def attention_mask(grid: Grid) -> Batch:
    """COLL-1."""
    return {"attention_mask": per_token(grid, lambda token: 1, 0)}


def positions(grid: Grid) -> Batch:
    """COLL-4."""
    return {"position_ids": [[cell.position for cell in row] for row in grid]}


def segments(grid: Grid) -> Batch:
    """COLL-4, COLL-6, COLL-7: what tells the segments of a row apart."""
    return positions(grid) | {"seq_idx": [[cell.segment for cell in row] for row in grid], "use_cache": False}


def cells_by_segment(grid: Grid) -> list[list[Cell]]:
    cells = [cell for row in grid for cell in row]
    return [list(group) for _, group in groupby(cells, lambda cell: cell.segment)]


def boundaries(grid: Grid) -> Batch:
    """COLL-6."""
    lengths = [len(cells) for cells in cells_by_segment(grid)]
    return {
        "cu_seq_lens_q": [0, *accumulate(lengths)],
        "cu_seq_lens_k": [0, *accumulate(lengths)],
        "max_length_q": max(lengths),
        "max_length_k": max(lengths),
    }


def unpadded_boundaries(grid: Grid) -> Batch:
    """COLL-16."""
    real = [sum(cell.token is not None for cell in cells) for cells in cells_by_segment(grid)]
    return {"cu_seq_lens_unpadded": [0, *accumulate(real)]}


def fixed_boundaries(batch: Batch, grid: Grid, options: CollatorOptions) -> Batch:
    """COLL-23: what changes in a packed batch, so that it has the same shape as every other."""
    if options.max_segments is None:
        return {}
    rows, width = shape_of(grid)
    options.check_segments(len(cells_by_segment(grid)), rows)
    fixed: Batch = {"max_length_q": width, "max_length_k": width}
    for key in ("cu_seq_lens_q", "cu_seq_lens_k", "cu_seq_lens_unpadded"):
        if key in batch:
            fixed[key] = list(batch[key])
            while len(fixed[key]) <= rows * (options.max_segments + 1):
                fixed[key].append(batch[key][-1])
    return fixed


def shared_mask(cells: list[Cell]) -> Batch:
    """COLL-18: a token sees the earlier ones of its segment that are in the prompt, or on its own side."""
    sides = [-1 if cell.token is None else cell.token.side for cell in cells]

    def sees(query: int, key: int) -> bool:
        if key > query or cells[key].segment != cells[query].segment:
            return False
        return sides[key] in (-1, sides[query])

    places = range(len(cells))
    mask = [[0.0 if sees(query, key) else LOWEST_FLOAT32 for key in places] for query in places]
    return {"attention_mask": [[mask]]}


def shape_of(grid: Grid) -> tuple[int, int]:
    return len(grid), len(grid[0])
