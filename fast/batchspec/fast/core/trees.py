"""Documents as trees, without their tokens."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from batchspec.fast.core.lengths import offsets_of, read_lengths
from batchspec.fast.core.rows import Rows
from batchspec.fast.kernels import Ints


@dataclass(frozen=True, eq=False)
class Trees:
    """What `TokenStore.trees` finds. A `PackedSampler` or a `MixedSampler` takes it in place of lengths.

    Attributes:
        lengths: Each document's number of tokens.
        order: The documents, sorted by their tokens within each group.
        shared: For each place in `order`, the tokens that its document shares with the one before.
    """

    lengths: Ints
    order: Ints
    shared: Ints


def flat_trees(lengths: Ints) -> Trees:
    """Trees that share nothing."""
    return Trees(lengths, np.arange(len(lengths)), np.zeros_like(lengths))


def read_documents(given: Iterable[int] | Trees) -> Ints:
    """The checked lengths of documents that may have come as trees."""
    return read_lengths(given.lengths if isinstance(given, Trees) else given)


def shares_anything(given: object) -> bool:
    return isinstance(given, Trees) and bool(given.shared.any())


def join_trees(parts: Sequence[Trees]) -> Trees:
    """MIX-1: the documents of each part, numbered on from those before."""
    firsts = offsets_of(np.array([len(part.lengths) for part in parts]))
    return Trees(
        np.concatenate([part.lengths for part in parts]),
        np.concatenate([part.order + first for part, first in zip(parts, firsts)]),
        np.concatenate([part.shared for part in parts]),
    )


def stored_tokens(lengths: Ints, shared: Ints) -> Ints:
    """SHARE-7: a branch begins with its own copy of the last shared token. A document that adds nothing has none."""
    return np.where(shared == lengths, 0, lengths - np.maximum(shared - 1, 0))


def computed_tokens(rows: Rows) -> int:
    """The tokens of some rows, in which a shared prefix counts once."""
    return int((rows.lengths if rows.shared is None else stored_tokens(rows.lengths, rows.shared)).sum())
