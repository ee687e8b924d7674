"""Dividing trees into bundles, which a sampler then packs as it would documents."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from batchspec.fast.core.lengths import length_bytes, offsets_of
from batchspec.fast.core.rows import Rows, sound_rows
from batchspec.fast.core.trees import Trees, stored_tokens
from batchspec.fast.kernels import Ints
from batchspec.fast.kernels import trees as kernels
from batchspec.fast.kernels.trees import APART
from batchspec.spec import Ledger


def divide_trees(lengths: Ints, links: Ints, capacity: int) -> tuple[Ints, Ints]:
    """SHARE-5: the first place of each place's bundle, and its link to the place before it in that bundle."""
    leaders, within = np.empty_like(lengths), np.empty_like(lengths)
    kernels.divide_trees(lengths, links, capacity, leaders, within, np.empty((4, len(lengths)), np.int64))
    return leaders, within


class Bundles:
    """SHARE-6: the bundles of some trees, in the order of their lowest documents.

    Attributes:
        sizes: The tokens that each stores.
        lowest: The lowest number among each one's documents.
    """

    def __init__(self, trees: Trees, max_length: int) -> None:
        lengths = trees.lengths[trees.order]
        leaders, shared = np.arange(len(lengths)), np.zeros_like(lengths)
        fitting = np.flatnonzero(lengths <= max_length)
        if len(fitting):
            common = np.minimum.reduceat(trees.shared[: fitting[-1] + 1], np.append(0, fitting[:-1] + 1))
            firsts, links = divide_trees(
                lengths[fitting], np.where(common > 1, common - 1, APART), max_length
            )
            leaders[fitting], shared[fitting] = fitting[firsts], links + 1

        lowest = np.full(len(lengths), len(lengths))
        np.minimum.at(lowest, leaders, trees.order)
        places = np.argsort(lowest[leaders], kind="stable")
        begins = np.flatnonzero(leaders[places] == places)
        self._offsets, self._documents = np.append(begins, len(places)), trees.order[places]
        self._lengths, self._shared = lengths[places], shared[places]
        self.sizes: Ints = np.add.reduceat(stored_tokens(self._lengths, self._shared), begins)
        self.lowest: Ints = lowest[places[begins]]

    def expand(self, rows: Rows) -> Rows:
        """Rows of documents, for rows of bundles. Only a bundle of one document is ever cut."""
        firsts = self._offsets[rows.documents]
        counts = self._offsets[rows.documents + 1] - firsts
        offsets = offsets_of(counts)
        members = np.repeat(firsts - offsets[:-1], counts) + np.arange(offsets[-1])
        lengths = self._lengths[members]
        lengths[offsets[:-1][counts == 1]] = rows.lengths[counts == 1]
        starts = np.repeat(rows.starts, counts)
        return sound_rows(
            offsets[rows.offsets], self._documents[members], starts, lengths, shared=self._shared[members]
        )

    def described(self) -> Iterator[bytes]:
        """What a state's digest takes in after the sizes."""
        yield from length_bytes(self._documents)
        yield from length_bytes(self._shared)


def bundles_of(trees: object, max_length: int) -> Bundles | None:
    """SHARE-6: None for plain lengths, and if every document would be alone."""
    if not isinstance(trees, Trees) or not trees.shared.any():
        return None
    bundles = Bundles(trees, max_length)
    return bundles if len(bundles.sizes) < len(trees.lengths) else None


def count_documents(of_bundles: Ledger, lengths: Ints) -> Ledger:
    """SHARE-6: the ledger of documents with these lengths, from that of their bundles."""
    tokens = int(lengths.sum())
    dropped = {**of_bundles.dropped, "shared_prompt": tokens - of_bundles.tokens_in}
    return replace(of_bundles, tokens_in=tokens, dropped=dropped, documents_in=len(lengths))
