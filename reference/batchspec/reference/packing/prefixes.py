"""The prefix tree of some documents: the SHARE rules."""

from collections.abc import Sequence
from typing import NamedTuple

from batchspec.spec import Piece


class PlacedToken(NamedTuple):
    id: int
    position: int


class PrefixTree(NamedTuple):
    """Pieces that hold each distinct prefix once.

    Attributes:
        pieces: Their tokens, laid end to end, are the nodes.
        nodes: For each document, the node of each of its tokens.
    """

    pieces: list[Piece]
    nodes: list[list[int]]


def plan_prefixes(ids: Sequence[Sequence[int]], positions: Sequence[Sequence[int]]) -> PrefixTree:
    sequences = [list(map(PlacedToken, *sequence)) for sequence in zip(ids, positions)]
    node_of_prefix: dict[
        tuple[PlacedToken, ...], int
    ] = {}  # SHARE-1: a node is a token with all that comes before it.
    pieces = []
    for document in sorted(range(len(sequences)), key=lambda document: sequences[document]):  # SHARE-2
        sequence = sequences[document]
        new = [prefix for prefix in prefixes_of(sequence) if prefix not in node_of_prefix]
        for prefix in new:
            node_of_prefix[prefix] = len(node_of_prefix)
        if new:
            pieces.append(Piece(document, start=len(sequence) - len(new), length=len(new)))

    # SHARE-3: a token's path is the nodes of its own sequence.
    nodes = [[node_of_prefix[prefix] for prefix in prefixes_of(sequence)] for sequence in sequences]
    return PrefixTree(pieces, nodes)


def prefixes_of(sequence: list[PlacedToken]) -> list[tuple[PlacedToken, ...]]:
    return [tuple(sequence[:length]) for length in range(1, len(sequence) + 1)]
