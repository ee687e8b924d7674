"""The documents of a tree that have no leaf of their own, since another document begins with all their tokens.

They show only in the weights: their targets count more than the documents with leaves account for.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from batchspec.conformance.auditing.examples.corpus import ID_BYTES, ExpectedTexts
from batchspec.conformance.auditing.examples.index import RunIndex
from batchspec.conformance.auditing.examples.matching import MOST_PLACES
from batchspec.conformance.auditing.examples.served import Served
from batchspec.conformance.meaning.reading import Array
from batchspec.spec.columns import IGNORE

_ROOM = 0.99


class Opening(NamedTuple):
    """The first tokens of a served document, and the places in the examples that they may be."""

    document: int
    length: int
    places: list[int]


def with_inner_documents(
    served: Served, corpus: ExpectedTexts, index: RunIndex, claimed: Collection[int]
) -> Served:
    leaves, inner = _openings(served, corpus, index)
    if not inner and all(len(leaf.places) < 2 for leaf in leaves):
        return served
    readings = [_explain(served, corpus, leaves, inner, claimed, by_example) for by_example in (False, True)]
    _, found = min(readings, key=lambda reading: reading[0])
    if not found:
        return served
    documents = np.append(np.arange(len(served.starts)), [own.document for own in found])
    lengths = np.append(served.lengths, [own.length for own in found])
    sources = np.concatenate(
        [np.arange(start, start + length) for start, length in zip(served.starts[documents], lengths)]
    )
    is_inner = np.arange(len(documents)) >= len(served.starts)
    return replace(
        served,
        tokens=served.tokens[sources],
        labels=served.labels[sources],
        weights=served.weights[sources],
        label_places=served.label_places[sources],
        lengths=lengths,
        cores=np.where(is_inner, lengths, served.cores[documents]),
        open_ends=served.open_ends[documents] & ~is_inner,
        rows=served.rows[documents],
        slots=np.where(is_inner, -1, served.slots[documents]),
    )


def _openings(served: Served, corpus: ExpectedTexts, index: RunIndex) -> tuple[list[Opening], list[Opening]]:
    """Each document that has targets, and each whole text that one of them begins with."""
    leaves, inner = [], {}
    for document, (start, length) in enumerate(zip(served.starts.tolist(), served.lengths.tolist())):
        tokens = served.tokens[start : start + length]
        if (served.labels[start : start + length] != IGNORE).any():
            places = corpus.copies.get(hash(tokens.tobytes())) or index.places(tokens, MOST_PLACES)
            leaves.append(Opening(document, length, places))
            for size in corpus.lengths_that_end_as(tokens[:-1]):
                if copies := corpus.copies.get(
                    hash(served.data[ID_BYTES * start : ID_BYTES * (start + size)])
                ):
                    inner[copies[0], served.label_places.item(start + size - 1)] = Opening(
                        document, size, copies
                    )
    return leaves, list(inner.values())


def _explain(
    served: Served,
    corpus: ExpectedTexts,
    leaves: list[Opening],
    inner: list[Opening],
    claimed: Collection[int],
    by_example: bool,
) -> tuple[float, list[Opening]]:
    """The weight that is left unexplained, and the further documents that explain the rest."""
    is_target = served.labels != IGNORE
    left = np.zeros(served.label_places.max(initial=0) + 1)
    left[served.label_places[is_target]] = served.weights[is_target]
    taken: set[int] = set()

    def wanted(opening: Opening, place: int) -> tuple[Array, Array]:
        targets = 1 + np.flatnonzero(corpus.labels[place + 1 : place + opening.length] != IGNORE)
        weights = corpus.weights_at(place, targets) / (max(len(targets), 1) if by_example else 1)
        return served.label_places[served.starts[opening.document] + targets], weights

    def take(opening: Opening) -> bool:
        for place in (place for place in opening.places if place not in taken and place not in claimed):
            places, weights = wanted(opening, place)
            if len(places) and (left[places] >= _ROOM * weights).all():
                left[places] -= weights
                taken.add(place)
                return True
        return False

    for leaf in leaves:
        if not take(leaf) and leaf.places:
            places, weights = wanted(leaf, leaf.places[0])
            left[places] -= weights
            taken.add(leaf.places[0])
    found = []
    for opening in sorted([*leaves, *inner], key=lambda own: -own.length):
        while take(opening):
            found.append(opening)
    return float(np.abs(left).sum()), found
