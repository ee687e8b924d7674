"""The only source of randomness: the RAND rules."""

from collections.abc import Iterator
from functools import cache
from itertools import count

WORD = 2**64


def hash_words(*words: int, state: int = 0) -> int:
    """RAND-1. `state` is the hash of any words that come before these."""
    for word in words:
        state = (state + (word + 1) * 0x9E3779B97F4A7C15) % WORD
        state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % WORD
        state = (state ^ state >> 27) * 0x94D049BB133111EB % WORD
        state ^= state >> 31
    return state


def permutation(size: int, *key: int) -> list[int]:
    """RAND-2: the item at each position of the shuffle."""
    half: int = 2 ** max(4, ((size - 1).bit_length() + 1) // 2)

    round_keys = [hash_words(*key, number) for number in range(8)]
    scramble = cache(lambda round_key, right: hash_words(right, state=round_key))

    def encipher(value: int) -> int:
        left, right = divmod(value, half)
        for round_key in round_keys:
            left, right = right, (left + scramble(round_key, right)) % half
        return left * half + right

    def item_at(position: int) -> int:
        value = encipher(position)
        while value >= size:
            value = encipher(value)
        return value

    return [item_at(position) for position in range(size)]


def wide_numbers(*key: int) -> Iterator[int]:
    """RAND-3: a stream of 128-bit numbers."""
    for counter in count(step=2):
        yield hash_words(*key, counter) * WORD + hash_words(*key, counter + 1)


def draw(odds: list[int], numbers: Iterator[int]) -> int:
    """RAND-3: an index, with a probability in exact proportion to its odds."""
    total = sum(odds)
    candidates = (number % 2 ** (total - 1).bit_length() for number in numbers)
    ticket = next(candidate for candidate in candidates if candidate < total)
    return next(index for index in range(len(odds)) if ticket < sum(odds[: index + 1]))
