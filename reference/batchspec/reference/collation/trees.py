"""SHARE-7, SHARE-8: laying documents out as trees."""

from dataclasses import dataclass, field
from typing import NamedTuple

from batchspec.reference.collation.finding import LabelledIds, common_prefix
from batchspec.reference.collation.layout import rounded_up
from batchspec.reference.numbers import float32
from batchspec.reference.packing.trees import stored_tokens
from batchspec.spec import trees
from batchspec.spec.columns import IGNORE
from batchspec.spec.options.collation import CollatorOptions
from batchspec.spec.shapes import Batch


class FlatDocument(NamedTuple):
    """A piece as it would be trained alone, and the tokens that it is said to share with the one before."""

    tokens: LabelledIds
    weights: list[float]
    claimed: int


@dataclass(eq=False)
class Node:
    """A token of the batch."""

    id: int
    position: int
    label: int = IGNORE
    weight: float = 0.0


@dataclass
class Branch:
    """The run of one piece, or of padding, and the node that it follows."""

    nodes: list[Node] = field(default_factory=list)
    parent: Node | None = None


def grow(row: list[FlatDocument]) -> list[Branch]:
    """A branch for each piece of a row. That of a piece which adds no token is empty."""
    branches = []
    path: list[Node] = []  # The nodes that hold the labels of the piece before.
    for place, (tokens, weights, claimed) in enumerate(row):
        shared = min(claimed, common_prefix(row[place - 1].tokens, tokens)) if place else 0
        start = len(tokens.ids) - stored_tokens(len(tokens.ids), shared)
        nodes = [Node(tokens.ids[position], position) for position in range(start, len(tokens.ids))]
        branches.append(Branch(nodes, path[start - 1] if start else None))
        path = path[:shared] + [node for node in nodes if node.position >= shared]
        for node, label, weight in zip(path, tokens.labels, weights):  # SHARE-8
            if label != IGNORE:
                node.label, node.weight = label, float32(node.weight + weight)
    return branches


def tokens_of(branches: list[Branch]) -> int:
    return sum(len(branch.nodes) for branch in branches)


def tree_batch(rows: list[list[Branch]], options: CollatorOptions, least_width: int) -> Batch:
    for row in rows:
        if options.max_length is not None and tokens_of(row) > options.max_length:
            raise trees.row_too_long(tokens_of(row), options.max_length)
    if options.padding_free:
        rows = [[branch for row in rows for branch in row]]
    width = rounded_up(max(least_width, *map(tokens_of, rows)), options.pad_to_multiple_of or 1)
    rows = [
        [*row, Branch([Node(options.pad_token_id, position) for position in range(width - tokens_of(row))])]
        for row in rows
    ]

    runs = [branch for row in rows for branch in row if branch.nodes]
    grid = [[node for branch in row for node in branch.nodes] for row in rows]
    place_of = {node: place for place, node in enumerate(node for nodes in grid for node in nodes)}
    return {
        "tree_ids": [[node.id for node in nodes] for nodes in grid],
        "labels": [[node.label for node in nodes] for nodes in grid],
        "position_ids": [[node.position for node in nodes] for nodes in grid],
        "loss_weights": [[node.weight for node in nodes] for nodes in grid],
        "run_lengths": [len(run.nodes) for run in runs],
        "run_parents": [-1 if run.parent is None else place_of[run.parent] for run in runs],
        "use_cache": False,
    }
