"""What one source gives to a mixture: its packed rows, or its part of a bucket."""

import math
from collections.abc import Iterator
from fractions import Fraction
from itertools import count

from batchspec.reference.packing.planning import plan_rows
from batchspec.reference.packing.rows import Row
from batchspec.reference.randomness import permutation
from batchspec.spec import Piece, mixing
from batchspec.spec.options.mixing import MixedOptions
from batchspec.spec.sampler import SOURCE_DOCUMENTS, SOURCE_ROWS


class PackedSource:
    """MIX-4: one source, packed alone.

    Attributes:
        name: Its name.
        number: Its place among the sources.
        documents: The numbers that its documents have in the mixture.
        lengths: Their lengths.
        plan: Its rows, in which the documents are numbered from 0.
    """

    def __init__(
        self, name: str, number: int, first_document: int, lengths: list[int], options: MixedOptions
    ) -> None:
        self.name = name
        self.number = number
        self.documents = range(first_document, first_document + len(lengths))
        self.lengths = lengths
        self._seed = options.seed
        self.plan = plan_rows(lengths, options, None)
        if len(self.plan) == 0:
            raise mixing.empty_source(name, self.plan.ledger.dropped.get("overlong", 0))

    def rows(self) -> Iterator[Row]:
        """Pass after pass over the plan, each in a fresh order and with other documents in its rows."""
        for pass_number in count():
            stand_in = self._stand_ins(pass_number)
            for row in permutation(len(self.plan), self._seed, SOURCE_ROWS, pass_number, self.number):
                yield [
                    Piece(self.documents[stand_in[piece.document]], piece.start, piece.length)
                    for piece in self.plan[row]
                ]

    def _stand_ins(self, pass_number: int) -> dict[int, int]:
        """The documents of each length trade places."""
        stand_in = {}
        for length in set(self.lengths):
            group = [document for document, its_length in enumerate(self.lengths) if its_length == length]
            order = permutation(len(group), self._seed, SOURCE_DOCUMENTS, pass_number, self.number, length)
            for document, place in zip(group, order):
                stand_in[document] = group[place]
        return stand_in


def divide(pieces: int, weights: list[int]) -> list[int]:
    """MIX-10: the first half of the sources gets its share, to the nearest piece, and each half divides its own."""
    if pieces == 0:
        return [0] * len(weights)
    if len(weights) == 1:
        return [pieces]
    first, second = weights[: len(weights) // 2], weights[len(weights) // 2 :]
    to_first = math.floor(pieces * Fraction(sum(first), sum(weights)) + Fraction(1, 2))
    return divide(to_first, first) + divide(pieces - to_first, second)


def divide_within(pieces: int, weights: list[int], held: list[int]) -> list[int]:
    """MIX-10: a source that is asked for more than it holds gives all of that, and the others divide the rest."""
    parts = divide(pieces, weights)
    short = [source for source in range(len(parts)) if parts[source] > held[source]]
    if not short:
        return parts
    other_weights = list(weights)
    for source in short:
        other_weights[source] = 0
    parts = divide_within(pieces - sum(held[source] for source in short), other_weights, held)
    for source in short:
        parts[source] = held[source]
    return parts
