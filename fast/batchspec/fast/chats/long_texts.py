"""Tokenizing a long text a stretch at a time, since a tokenizer needs hundreds of bytes for each token that it holds.

A stretch ends where the tokenizer itself ended a word, well before the text that it was shown ran out. The next one
must then give the same tokens after that place, with the same characters. So the ids are those of the whole text.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from batchspec.fast.kernels import Array

_CHARACTERS = 2**16
_OVERLAP = 64  # In tokens. As many again follow it, which the end of the stretch may have changed.
_ADDED = -1  # The word of a start or an end token that the tokenizer adds.


def encode_by_stretches(encode: Callable[[str], Any], text: str) -> tuple[Array, Array] | None:
    """The ids, and the start and end of each one's characters. None if the text cannot be divided in this way."""
    kept, start, overlap = list[Array](), 0, np.empty((0, 3), np.int32)
    while True:
        encoding = encode(text[start : start + _CHARACTERS])
        words = np.array([_ADDED if word is None else word for word in encoding.word_ids])
        places = np.array(encoding.offsets, np.int32).reshape(-1, 2) + start
        tokens = np.column_stack([np.array(encoding.ids, np.int32), places])
        if start:
            first = int(np.argmax(words != _ADDED)) if len(words) else 0
            words, tokens = words[first:], tokens[first:]
        if not np.array_equal(tokens[: len(overlap)], overlap):
            return None
        if start + _CHARACTERS >= len(text):
            whole = np.concatenate([*kept, tokens])
            return whole[:, 0].copy(), whole[:, 1:]
        words = words[: -2 * _OVERLAP]
        begins = np.flatnonzero((words[1:] != words[:-1]) & (words[:-1] != _ADDED)) + 1
        if not len(begins) or tokens[begins[-1] - 1, 2] <= start:
            return None
        end = int(begins[-1])
        kept.append(tokens[:end])
        start, overlap = int(tokens[end - 1, 2]), tokens[end : end + _OVERLAP]
