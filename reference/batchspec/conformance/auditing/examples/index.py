"""Finding a run of tokens among the examples."""

from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate, islice

import numpy as np

from batchspec.conformance.auditing.examples.corpus import ExpectedTexts
from batchspec.conformance.meaning.reading import Array

_WIDTHS = (10, 6, 4, 4, 4, 4, 4, 4)
"""A place's key has so many bits of the hash of each token from there on. A short run so has a range of keys."""

GRAM = len(_WIDTHS)
_SHIFTS = tuple(64 - used for used in accumulate(_WIDTHS))
_FACTOR = 0x9E3779B97F4A7C15
_BLOCK = 1 << 16
_FEW = 32


def _keys(tokens: Array) -> Array:
    """The key of each place that has GRAM tokens from there on."""
    hashes = tokens.astype(np.uint64) * np.uint64(_FACTOR)
    count = len(tokens) - GRAM + 1
    keys = np.zeros(count, np.uint64)
    for at, (width, shift) in enumerate(zip(_WIDTHS, _SHIFTS)):
        keys |= hashes[at : at + count] >> np.uint64(64 - width) << np.uint64(shift)
    return keys


class RunIndex:
    """One sorted number for each place: its key in the high bits, and the place in the low ones."""

    def __init__(self, corpus: ExpectedTexts) -> None:
        self._corpus = corpus
        self._place_bits = (1 << len(corpus.tokens).bit_length()) - 1

    @cached_property
    def _entries(self) -> Array:
        tokens = self._corpus.tokens
        entries = np.arange(len(tokens), dtype=np.uint64)
        for first in range(0, len(tokens), _BLOCK):
            size = min(_BLOCK, len(tokens) - first)
            block = np.resize(tokens[first : first + size + GRAM - 1], size + GRAM - 1)
            entries[first : first + size] |= _keys(block) & ~np.uint64(self._place_bits)
        entries.sort()
        return entries

    def _range(self, gram: list[int]) -> tuple[int, int]:
        key = 0
        for token, width, shift in zip(gram, _WIDTHS, _SHIFTS):
            key |= (token * _FACTOR % 2**64) >> (64 - width) << shift
        free = self._place_bits | (1 << _SHIFTS[len(gram) - 1]) - 1
        low, high = self._entries.searchsorted(np.array([key & ~free, key | free], np.uint64)).tolist()
        return low, high

    def _rarest(self, run: Array) -> tuple[Array, int]:
        """The entries of one of the run's grams that is rare, and where it stands in the run."""
        offset = max(
            len(run) - GRAM, 0
        )  # Texts that are alike differ at their ends, more than at their starts.
        low, high = self._range(run[offset:].tolist())
        if high - low > _FEW and offset:
            keys, free = _keys(run), np.uint64(self._place_bits | (1 << _SHIFTS[-1]) - 1)
            lows, highs = self._entries.searchsorted(keys & ~free), self._entries.searchsorted(keys | free)
            offset = int((highs - lows).argmin())
            low, high = int(lows[offset]), int(highs[offset])
        return self._entries[low:high], offset

    def _likely(self, run: Array, entries: Array, offset: int) -> Array:
        places = (entries & np.uint64(self._place_bits)).astype(np.int64) - offset
        if len(places) > _FEW:
            tokens = self._corpus.tokens
            places = places[(places > 0) & (places + len(run) < len(tokens))]
            for at in {0, len(run) // 2, len(run) - 1}:
                places = places[tokens[places + at] == run[at]]
        return places

    def candidates(self, run: Array) -> Array:
        """All the run's places, and some others."""
        places = self._likely(run, *self._rarest(run))
        return places[(places > 0) & (places + len(run) < len(self._corpus.tokens))]

    def places(self, run: Array, most: int) -> list[int]:
        """Up to so many of the run's places."""
        return list(islice(self._each_place(run), most))

    def _each_place(self, run: Array) -> Iterator[int]:
        data, (entries, offset) = run.tobytes(), self._rarest(run)
        for first in range(0, len(entries), _BLOCK // 16):
            for place in self._likely(run, entries[first : first + _BLOCK // 16], offset).tolist():
                if self._corpus.holds(place, data):
                    yield place

    def longest_known(self, tokens: Array) -> int:
        """How many of the first tokens stand somewhere in the examples."""
        known = 0
        trying = min(GRAM, len(tokens))
        while trying <= len(tokens):
            if places := self.places(tokens[:trying], 1):
                known = common_length(tokens, self._corpus.tokens[places[0] :])
            elif trying == known + 1:
                break
            trying = known + 1
        return known


def common_length(first: Array, second: Array) -> int:
    """How many of their first values are equal."""
    size = min(len(first), len(second))
    differs = first[:size] != second[:size]
    return int(differs.argmax()) if differs.any() else size
