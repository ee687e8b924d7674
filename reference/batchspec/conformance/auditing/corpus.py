"""The examples laid end to end, and finding a run of tokens among them."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import chain
from operator import mul
from typing import Any, NamedTuple

import numpy as np

from batchspec.conformance.meaning.faults import Undecodable
from batchspec.conformance.meaning.reading import Array, as_array
from batchspec.spec import InputError
from batchspec.spec.columns import IGNORE, TARGET_MASKS

GAP = -1
"""Stands before and after each text, so that no match runs from one into the next."""

GRAM = 8
"""A run is looked up by this many of its tokens, or by fewer if it is shorter."""

_FACTORS = [pow(0x9E3779B97F4A7C15, power + 1, 2**64) for power in range(GRAM)]
_FURTHER_CANDIDATES = 64


class ExpectedText(NamedTuple):
    """What should become one document: an example, one of its segments, or a side of a pair."""

    tokens: Array
    labels: Array | None


def _texts(example: Any) -> list[ExpectedText]:
    if not isinstance(example, Mapping):
        example = {"input_ids": example}

    def column(key: str, length: int | None = None) -> Array:
        values = as_array(key, example[key])
        if values.ndim != 1 or length not in (None, len(values)):
            raise Undecodable(f"{key} has the shape {values.shape}, not one value for each token")
        return values.astype(np.int64)

    if example.get("input_ids") is None:
        sides = [column(key) for key in ("chosen_ids", "rejected_ids", "completion_ids") if key in example]
        if not sides:
            raise Undecodable(f"it has no input_ids and no chosen_ids, only {list(example)}")
        if example.get("prompt_ids") is None:
            return [ExpectedText(side, None) for side in sides]
        prompt = column("prompt_ids")
        return [
            ExpectedText(np.append(prompt, side), np.append(np.full(len(prompt), IGNORE), side))
            for side in sides
        ]

    tokens = column("input_ids")
    labels = None if example.get("labels") is None else column("labels", len(tokens))
    for key in TARGET_MASKS:
        if example.get(key) is not None:
            labels = np.where(column(key, len(tokens)), tokens if labels is None else labels, IGNORE)
    if example.get("attention_mask") is not None:
        real = column("attention_mask", len(tokens)) != 0
        tokens, labels = tokens[real], None if labels is None else labels[real]
    if labels is not None and example.get("image_spans") is not None:
        for start, end in example["image_spans"]:
            labels[start:end] = IGNORE
    if example.get("seq_lengths") is None:
        return [ExpectedText(tokens, labels)]
    ends = np.cumsum(column("seq_lengths")).tolist()
    spans = [slice(start, end) for start, end in zip([0, *ends], ends)]
    return [ExpectedText(tokens[span], None if labels is None else labels[span]) for span in spans]


def _each(examples: Any) -> Iterator[Any]:
    if isinstance(examples, Mapping | str) or not (
        isinstance(examples, Iterable) or hasattr(examples, "__len__")
    ):
        raise InputError(
            f"examples is a {type(examples).__name__}. Give a list of examples, or one data set."
        )
    if isinstance(examples, Iterable):
        return iter(examples)
    return (examples[number] for number in range(len(examples)))


class ExpectedTexts:
    """All texts that have tokens.

    Attributes:
        labels: Each token's label. Where an example gives none, it is the token.
        labelled: For each text, whether its example gives labels or a mask.
        examples: For each text, the number of its example.
        starts: Where each text begins.
        packed: Whether the examples are rows with ``seq_lengths``.
    """

    def __init__(self, examples: Any) -> None:
        texts: list[ExpectedText] = []
        numbers: list[int] = []
        self.packed = False
        for number, example in enumerate(_each(examples)):
            try:
                own = [text for text in _texts(example) if len(text.tokens)]
            except Undecodable as error:
                raise InputError(
                    f"example {number} cannot be read: {error}. Give tokenized examples."
                ) from None
            self.packed |= isinstance(example, Mapping) and example.get("seq_lengths") is not None
            texts += own
            numbers += [number] * len(own)
        gap = np.array([GAP])
        self.tokens: Array = np.concatenate([gap, *chain.from_iterable((text.tokens, gap) for text in texts)])
        labels = (text.tokens if text.labels is None else text.labels for text in texts)
        self.labels: Array = np.concatenate([gap, *chain.from_iterable((own, gap) for own in labels)])
        self.labels[self.tokens == GAP] = IGNORE
        self.labelled = np.array([text.labels is not None for text in texts], bool)
        self.examples = np.array(numbers, np.int64)
        self.lengths = np.array([len(text.tokens) for text in texts], np.int64)
        self.starts = np.cumsum(self.lengths + 1) - self.lengths
        self.bytes = self.tokens.tobytes()
        self.copies: dict[bytes, list[int]] = {}
        for start, text in zip(self.starts.tolist(), texts):
            self.copies.setdefault(text.tokens.tobytes(), []).append(start)

    @cached_property
    def _in_order(self) -> list[bytes]:
        return sorted(self.copies)

    def text_that_opens(self, tokens: Array) -> int:
        """The length of a whole text that these tokens begin with, or 0. It may miss one that opens another text."""
        key = tokens.tobytes()
        at = bisect_right(self._in_order, key)
        return len(self._in_order[at - 1]) // 8 if at and key.startswith(self._in_order[at - 1]) else 0


class Match(NamedTuple):
    """Where a run stands in the corpus, and whether no other place could be meant."""

    place: int
    certain: bool


class Finder:
    """Finds runs of tokens in the places of a corpus that are not `taken`. Places may be taken later."""

    def __init__(self, corpus: ExpectedTexts, taken: bytearray) -> None:
        self._corpus, self._taken = corpus, taken
        self._indexes: dict[int, tuple[Array, Array]] = {}
        self._last_hit: dict[tuple[int, int], int] = {}
        self._absent: set[tuple[bytes, int | None, bool]] = set()

    def _index(self, gram: int) -> tuple[Array, Array]:
        """The hashes of the grams that begin at free places, in order, and those places."""
        if gram not in self._indexes:
            places = np.flatnonzero(np.frombuffer(self._taken, np.uint8) == 0)
            tokens = np.append(self._corpus.tokens, [GAP] * gram).view(np.uint64)
            hashes = np.zeros(len(places), np.uint64)
            for shift in range(gram):
                hashes += tokens[shift:][places] * np.uint64(_FACTORS[shift])
            order = np.argsort(hashes, kind="stable")
            self._indexes[gram] = hashes[order], places[order]
        return self._indexes[gram]

    def find(self, run: Array, gap_at: int | None = None, last_may_be_taken: bool = False) -> Match | None:
        """A free place with these tokens, preferably one that borders on taken ones.

        `gap_at` is -1 for a run that must begin a text, and its length for one that must end a text.
        The last token may be taken if it is only a target, since the next piece then begins with it.
        """
        key, length = run.tobytes(), len(run)
        if (key, gap_at, last_may_be_taken) in self._absent:
            return None
        free = length - last_may_be_taken
        gram = min(GRAM, 1 << free.bit_length() - 1)
        hashes, places = self._index(gram)
        shifts = [0, (free - gram) // 2, free - gram]
        probes = [sum(map(mul, run[shift : shift + gram].tolist(), _FACTORS)) % 2**64 for shift in shifts]
        lows, highs = (
            hashes.searchsorted(np.array(probes, np.uint64), side).tolist() for side in ("left", "right")
        )
        count, low, shift = min((high - low, low, shift) for low, high, shift in zip(lows, highs, shifts))

        # Going on from the last hit keeps the time linear where many texts are alike.
        first = self._last_hit.get((gram, low), 0)
        best, best_borders, turns = None, -1, count
        for turn in range(count):
            if turn >= turns or best_borders == 3:
                break
            candidate = (first + turn) % count
            place = places.item(low + candidate) - shift
            if place < 1 or self._taken.find(1, place, place + free) >= 0:
                continue
            if not self._corpus.bytes.startswith(key, 8 * place):
                continue
            if gap_at is not None and self._corpus.tokens[place + gap_at] != GAP:
                continue
            borders = 2 * self._taken[place - 1] + self._taken[place + free]
            if borders > best_borders:
                best, best_borders, turns = place, borders, min(turns, turn + _FURTHER_CANDIDATES)
                self._last_hit[gram, low] = candidate
        if best is None:
            self._absent.add((key, gap_at, last_may_be_taken))
            return None
        return Match(best, certain=count == 1 and (length >= GRAM or best_borders > 0))
