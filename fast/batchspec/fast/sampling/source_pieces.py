"""How the sources share a bucket of Dataset Decomposition (MIX-10)."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from batchspec.fast.core.lengths import offsets_of
from batchspec.fast.kernels import Ints


def divide(count: int, weights: Sequence[int]) -> list[int]:
    """Whole parts of `count`, in proportion to the weights. No part shrinks as `count` grows."""
    running = list(accumulate(weights, initial=0))
    parts = [0] * len(weights)
    waiting = [(0, len(weights), count)]
    while waiting:
        first, end, share = waiting.pop()
        if end - first == 1:
            parts[first] = share
        elif share:
            middle, total = (first + end) // 2, running[end] - running[first]
            left = (2 * share * (running[middle] - running[first]) + total) // (2 * total)
            waiting += [(first, middle, left), (middle, end, share - left)]
    return parts


class SourcePieces:
    """One bucket. Its pieces are numbered through the sources in order. A row of tails counts as one piece.

    Args:
        held: Each source's pieces.
        weights: Each source's weight.
        count: The pieces that an epoch serves. The sources with a weight hold at least as many.

    Attributes:
        firsts: The number of each source's first piece, and then the number of pieces.
        wanted: The pieces that each source's weight asks for.
        given: The pieces that each source serves.
    """

    def __init__(self, held: Sequence[int], weights: Sequence[int], count: int) -> None:
        self.firsts = offsets_of(np.array(held))
        self.wanted = self.given = divide(count, weights)
        is_spent = [False] * len(held)
        while any(given > pieces for given, pieces in zip(self.given, held)):
            is_spent = [spent or given > pieces for spent, given, pieces in zip(is_spent, self.given, held)]
            rest = count - sum(pieces for pieces, spent in zip(held, is_spent) if spent)
            parts = divide(rest, [0 if spent else weight for weight, spent in zip(weights, is_spent)])
            self.given = [pieces if spent else part for pieces, part, spent in zip(held, parts, is_spent)]

    def among_first(self, count: int) -> list[int]:
        """Each source's part of the first `count` pieces that are served."""
        return divide(count, self.given)

    def step(self, turn: int, rows: int, places: Ints) -> tuple[Ints, Ints]:
        """For `places` in the bucket's step number `turn`: each one's source, and its place in that source's order."""
        before = np.array(self.among_first(turn * rows))
        firsts = offsets_of(np.array(self.among_first((turn + 1) * rows)) - before)
        sources = np.searchsorted(firsts, places, side="right") - 1
        return sources, before[sources] + places - firsts[sources]
