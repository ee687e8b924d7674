"""The hash and the shuffle of the RAND rules.

A *key* is the hash of a purpose's leading words. All arithmetic on hashes is unsigned: Numba turns a mix of
signed and unsigned integers into floats.

Kernels in other files inline these, and their caches would not notice a change here. The contract fixes every result.
"""

from typing import Any

import numpy as np

from batchspec.fast.kernels import Array, Ints, inline, kernel

_U = np.uint64


@inline
def absorb(state: np.uint64, word: int | np.integer[Any]) -> np.uint64:
    state = state + (_U(word) + _U(1)) * _U(0x9E3779B97F4A7C15)
    state = (state ^ (state >> _U(30))) * _U(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> _U(27))) * _U(0x94D049BB133111EB)
    return state ^ (state >> _U(31))


@inline
def _half_width(size: int) -> np.uint64:
    bits = 4
    while (size - 1) >> (2 * bits) > 0:
        bits += 1
    return _U(bits)


@inline
def _round(value: np.uint64, bits: np.uint64, round_key: np.uint64) -> np.uint64:
    """One round of the network of `item_at`."""
    mask = (_U(1) << bits) - _U(1)
    left, right = value >> bits, value & mask
    return (right << bits) | ((left + absorb(round_key, right)) & mask)


@inline
def item_at(position: int, size: int, key: np.uint64) -> np.int64:
    shift, value = _half_width(size), _U(position)
    mask = (_U(1) << shift) - _U(1)
    while True:
        left, right = value >> shift, value & mask
        for number in range(8):
            left, right = right, (left + absorb(absorb(key, number), right)) & mask
        value = (left << shift) | right
        if value < _U(size):
            return np.int64(value)


@kernel
def shuffle(first: int, size: int, key: np.uint64, out: Ints) -> None:
    """The items at the positions from `first` on, in a shuffle of `size` items."""
    for at in range(len(out)):
        out[at] = item_at(first + at, size, key)


@kernel
def shuffle_in_groups(groups: Ints, bounds: Ints, words: Ints, key: np.uint64, places: Ints) -> None:
    """Move each place to that of its item, in its own group's shuffle. Group g lies from bounds[g] on."""
    for at in range(len(places)):
        group = groups[at]
        first, size = bounds[group], bounds[group + 1] - bounds[group]
        if size > 1:
            places[at] = first + item_at(places[at] - first, size, absorb(key, words[group]))


@kernel
def shuffle_each(places: Ints, sizes: Ints, keys: Array, words: Ints, work: Array) -> None:
    """Move each place to that of its item, in a shuffle with its own size, key and last word.

    The network runs a round at a time, as in `shuffle_all`. `work` has eleven rows as long as `places`.
    """
    values, widths, waiting, round_keys = work[0], work[1], work[2], work[3:]
    count = 0
    for at in range(len(places)):
        if sizes[at] > 1:
            values[count], widths[at], waiting[count] = places[at], _half_width(sizes[at]), at
            key = absorb(keys[at], words[at])
            for number in range(8):
                round_keys[number, at] = absorb(key, number)
            count += 1
    while count > 0:
        for number in range(8):
            for at in range(count):
                values[at] = _round(values[at], widths[waiting[at]], round_keys[number, waiting[at]])
        left = 0
        for at in range(count):
            value, place = values[at], waiting[at]
            places[place] = value
            values[left], waiting[left] = value, place
            left += value >= _U(sizes[place])
        count = left


@inline
def shuffle_all(first: int, size: int, key: np.uint64, work: tuple[Array, Ints], out: Ints) -> None:
    """As `shuffle`, but a round at a time, so that the processor works on many items at once.

    `work` has room for them.
    """
    values, waiting = work
    bits, count = _half_width(size), len(out)
    for at in range(count):
        values[at], waiting[at] = first + at, at
    while count > 0:
        for number in range(8):
            round_key = absorb(key, number)
            for at in range(count):
                values[at] = _round(values[at], bits, round_key)
        left = 0
        for at in range(count):
            value, place = values[at], waiting[at]
            out[place] = value
            values[left], waiting[left] = value, place
            left += value >= _U(size)
        count = left
