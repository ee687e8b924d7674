"""Kernels of Dataset Decomposition.

Buckets are known by their exponents, from `low` to `high`. Below `high`, a document has a piece in a bucket
exactly when that bit of its length is set. `spare` is 1 for next-token targets, and otherwise 0.
"""

import numpy as np

from batchspec.fast.kernels import Array, Ints, inline, kernel

BLOCK = 128
"""The documents for each entry of the index."""


@inline
def _usable(length: int, spare: int) -> int:
    return max(int(np.int64(length)) - spare, 0)


@kernel
def index_buckets(lengths: Ints, low: int, spare: int, copy: Array, block: Ints, index: Ints) -> None:
    """Copy the lengths, and count in `index` each bucket's pieces before each block of documents."""
    top = len(index) - 1
    for number in range(index.shape[1] - 1):
        given, kept = (
            lengths[number * BLOCK : (number + 1) * BLOCK],
            copy[number * BLOCK : (number + 1) * BLOCK],
        )
        for at in range(len(given)):
            kept[at] = given[at]
            block[at] = _usable(given[at], spare)
        for bucket in range(top + 1):
            count, mask = 0, -1 if bucket == top else 1
            for at in range(len(given)):
                count += np.int64(np.uint64(block[at]) >> np.uint64(low + bucket)) & mask  # type: ignore[assignment]
            index[bucket, number + 1] = index[bucket, number] + count


@kernel
def locate(
    lengths: Array, before: Ints, exponent: int, top: bool, spare: int, items: Ints, starts: Ints
) -> None:
    """Turn numbers of a bucket's pieces into their documents, in place, and find their starts."""
    mask = -1 if top else 1
    for at in range(len(items)):
        block, span = 0, len(before) - 1
        while span > 1:
            half = span >> 1
            block += half if before[block + half] <= items[at] else 0
            span -= half
        document, left = block * BLOCK, items[at] - before[block]
        while True:
            length = _usable(lengths[document], spare)
            count = (length >> exponent) & mask
            if left < count:
                break
            left -= count
            document += 1
        items[at] = document
        starts[at] = left << exponent if top else length >> (exponent + 1) << (exponent + 1)


@kernel
def account(
    lengths: Array, low: int, high: int, spare: int, with_tails: bool
) -> tuple[int, int, int, int, int, int, int]:
    """Count tokens in, tokens out, last tokens, pieces, and the documents cut, split and dropped."""
    tokens = out = last = pieces = cut = divided = dropped = 0
    for given in lengths:
        length = int(np.int64(given))
        usable = _usable(length, spare)
        kept, count = usable >> low << low, usable >> high
        for exponent in range(low, high):
            count += (usable >> exponent) & 1
        if with_tails and kept < usable:
            kept, count = usable, count + 1
        tokens, out, last, pieces = tokens + length, out + kept, last + length - usable, pieces + count
        cut += 0 < kept < length
        divided += count > 1
        dropped += kept == 0
    return tokens, out, last, pieces, cut, divided, dropped


@kernel
def list_pieces(
    lengths: Ints, low: int, high: int, spare: int, documents: Ints, starts: Ints, sizes: Ints
) -> None:
    piece = 0
    for document in range(len(lengths)):
        usable, start = _usable(lengths[document], spare), 0
        for exponent in range(high, low - 1, -1):
            for _ in range((usable - start) >> exponent):
                documents[piece], starts[piece], sizes[piece] = document, start, 1 << exponent
                start += 1 << exponent
                piece += 1
