"""Keys and shuffles."""

import numpy as np

from batchspec.fast.core.lengths import offsets_of
from batchspec.fast.kernels import Ints
from batchspec.fast.kernels import randomness as kernels
from batchspec.spec import OptionError


def hash_words(*words: int) -> np.uint64:
    state = np.uint64(0)
    for word in words:
        state = np.uint64(kernels.absorb(state, np.uint64(word)))
    return state


def shuffled(first: int, count: int, size: int, key: np.uint64) -> Ints:
    """Part of a shuffle of `size` items, in time that does not depend on `first`."""
    if count and not 0 <= first <= size - count:  # The kernel would search for ever.
        raise OptionError(f"there are no items {first} to {first + count - 1} among {size}.", "STEP-1")
    items = np.empty(count, np.int64)
    kernels.shuffle(first, size, key, items)
    return items


def shuffled_in_windows(
    places: Ints, counts: Ints, window: int, shards_key: np.uint64, key: np.uint64
) -> Ints:
    """STEP-14: the items at these places. Items are numbered through the shards, which have `counts` of them."""
    order = shuffled(0, len(counts), len(counts), shards_key)
    firsts = offsets_of(counts[order])
    bounds = np.append(firsts[:-1:window], firsts[-1])
    if (
        len(places) and not 0 <= places.min() <= places.max() < firsts[-1]
    ):  # The kernel would search for ever.
        raise OptionError(
            f"there are no items {places.min()} to {places.max()} among {firsts[-1]}.", "STEP-1"
        )
    places = places.copy()
    windows = np.searchsorted(bounds, places, side="right") - 1
    kernels.shuffle_in_groups(windows, bounds, np.arange(len(bounds)), key, places)
    turns = np.searchsorted(firsts, places, side="right") - 1
    items: Ints = offsets_of(counts)[order[turns]] + places - firsts[turns]
    return items


def permutation(size: int, *words: int) -> Ints:
    return shuffled(0, size, size, hash_words(*words))
