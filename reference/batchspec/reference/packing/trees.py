"""Documents as trees, and the bundles that they travel in. No token is read here."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import pairwise

from batchspec.reference.packing.rows import Rows, read_lengths
from batchspec.spec import Ledger, Piece

APART = -1
"""The link of a document that begins a tree."""


@dataclass(frozen=True)
class Trees:
    """SHARE-4.

    Attributes:
        lengths: Each document's number of tokens.
        order: The documents, sorted.
        shared: For each place in `order`, the tokens that its document shares with the one before.
    """

    lengths: list[int]
    order: list[int]
    shared: list[int]


def read_trees(given: Iterable[int] | Trees) -> Trees:
    """Lengths are trees that share nothing."""
    if isinstance(given, Trees):
        return given
    lengths = read_lengths(given)
    return Trees(lengths, list(range(len(lengths))), [0] * len(lengths))


def join_trees(parts: Iterable[Trees]) -> Trees:
    """MIX-1: the documents of each part, numbered on from those before."""
    joined = Trees([], [], [])
    for part in parts:
        joined.order.extend(len(joined.lengths) + document for document in part.order)
        joined.lengths.extend(part.lengths)
        joined.shared.extend(part.shared)
    return joined


@dataclass(frozen=True)
class Neighbours:
    """SHARE-5: documents in a sorted order. A bundle is a rising list of places in that order.

    Attributes:
        lengths: The length at each place.
        links: The tokens that each place saves beside the place before, or `APART`.
    """

    lengths: list[int]
    links: list[int]

    def link(self, earlier: int, later: int) -> int:
        return min(self.links[earlier + 1 : later + 1])

    def tokens(self, bundle: list[int]) -> int:
        saved = sum(self.link(earlier, later) for earlier, later in pairwise(bundle))
        return sum(self.lengths[place] for place in bundle) - saved

    def _divided_at(self, places: list[int], link: int) -> list[list[int]]:
        parts: list[list[int]] = []
        for place in places:
            if not parts or self.link(parts[-1][-1], place) == link:
                parts.append([])
            parts[-1].append(place)
        return parts

    def trees(self) -> list[list[int]]:
        return self._divided_at(list(range(len(self.lengths))), APART)

    def branches(self, bundle: list[int]) -> list[list[int]]:
        """The parts into which several documents fall at their weakest link."""
        return self._divided_at(bundle, self.link(bundle[0], bundle[-1]))

    def heaviest_first(self, bundles: Iterable[list[int]]) -> list[list[int]]:
        return sorted(bundles, key=lambda bundle: (-self.tokens(bundle), bundle[0]))

    def divide(self, tree: list[int], capacity: int) -> list[list[int]]:
        """The bundles of a tree. Those of its branches go, heaviest first, into the first that holds them."""
        if self.tokens(tree) <= capacity:
            return [tree]
        parts = [part for branch in self.branches(tree) for part in self.divide(branch, capacity)]
        bundles: list[list[int]] = []
        for part in self.heaviest_first(parts):
            fitting = [bundle for bundle in bundles if self.tokens(sorted(bundle + part)) <= capacity]
            if fitting:
                fitting[0][:] = sorted(fitting[0] + part)
            else:
                bundles.append(part)
        return bundles


def stored_tokens(length: int, shared: int) -> int:
    """SHARE-7: a branch begins with its own copy of the last shared token. A document that adds nothing has none."""
    if shared == length:
        return 0
    return length - max(0, shared - 1)


def computed_tokens(rows: Rows) -> int:
    """The tokens of some rows, in which a shared prefix counts once."""
    lengths = [piece.length for row in rows for piece in row]
    if rows.shared is None:
        return sum(lengths)
    return sum(map(stored_tokens, lengths, (tokens for row in rows.shared for tokens in row)))


class Bundles:
    """SHARE-6: what a sampler packs in place of documents.

    Attributes:
        members: Each bundle's documents.
        shared: For each of those, the tokens that it shares with the one before.
        sizes: The tokens that each bundle stores.
    """

    def __init__(self, trees: Trees, max_length: int) -> None:
        self._lengths = trees.lengths
        everything = Neighbours([trees.lengths[document] for document in trees.order], trees.shared)
        fitting = [place for place, length in enumerate(everything.lengths) if length <= max_length]
        common = [everything.link(earlier, later) for earlier, later in pairwise(fitting)]
        neighbours = Neighbours(
            [everything.lengths[place] for place in fitting],
            [APART, *(tokens - 1 if tokens > 1 else APART for tokens in common)],
        )

        bundles = [[place] for place in range(len(trees.order)) if place not in fitting]
        for tree in neighbours.trees():
            for bundle in neighbours.divide(tree, max_length):
                bundles.append([fitting[place] for place in bundle])
        bundles.sort(key=lambda bundle: min(trees.order[place] for place in bundle))

        self.members = [[trees.order[place] for place in bundle] for bundle in bundles]
        self.shared = [
            [0, *(everything.link(earlier, later) for earlier, later in pairwise(bundle))]
            for bundle in bundles
        ]
        self.sizes = [
            sum(stored_tokens(trees.lengths[document], tokens) for document, tokens in zip(members, shared))
            for members, shared in zip(self.members, self.shared)
        ]

    def expand(self, rows: Rows) -> Rows:
        """Rows of documents, for rows of bundles. Only a bundle of one document is ever cut."""
        pieces_by_row, shared_by_row = [], []
        for row in rows:
            pieces, shared = [], []
            for bundle, start, length in row:
                members = self.members[bundle]
                if len(members) == 1:
                    pieces.append(Piece(members[0], start, length))
                else:
                    pieces += [Piece(document, 0, self._lengths[document]) for document in members]
                shared += self.shared[bundle]
            pieces_by_row.append(pieces)
            shared_by_row.append(shared)
        return Rows(pieces_by_row, shared=shared_by_row)

    def described(self) -> list[int]:
        """What a state's digest takes in after the sizes."""
        return [number for lists in (self.members, self.shared) for listed in lists for number in listed]


def bundles_of(trees: Trees, max_length: int) -> Bundles | None:
    """SHARE-6: None if every document would be alone."""
    if not any(trees.shared):
        return None
    bundles = Bundles(trees, max_length)
    return bundles if len(bundles.sizes) < len(trees.lengths) else None


def count_documents(of_bundles: Ledger, lengths: list[int]) -> Ledger:
    """SHARE-6: the ledger of documents with these lengths, from that of their bundles."""
    saved = sum(lengths) - of_bundles.tokens_in
    return replace(
        of_bundles,
        tokens_in=sum(lengths),
        dropped={**of_bundles.dropped, "shared_prompt": saved},
        documents_in=len(lengths),
    )
