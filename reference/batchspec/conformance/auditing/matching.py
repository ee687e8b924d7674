"""Finding which part of which example each served document is."""

import heapq
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from batchspec.conformance.auditing.corpus import GAP, GRAM, ExpectedTexts, Finder, Match
from batchspec.conformance.meaning.boundaries import changes
from batchspec.conformance.meaning.decoding import Decoded
from batchspec.conformance.meaning.reading import Array
from batchspec.spec.columns import IGNORE

_MOST_SCRAPS = 16
"""After so many runs in a row that are no clear part of an example, the rest of a document is not searched."""


@dataclass
class Served:
    """The documents of batches, laid end to end. A target past a document's end counts as one more token of it.

    Attributes:
        labels: The label that each token was predicted as.
        beyond: Whether it is only such a target.
        judged: Whether its batch names its targets.
        lengths: Each document's tokens.
        cores: Those that are surely no padding. The rest are one repeated id, and no targets.
        batches: The number of its batch.
        rows: Its row there.
    """

    tokens: Array
    labels: Array
    beyond: Array
    judged: Array
    lengths: Array
    cores: Array
    batches: Array
    rows: Array


def served_in(decoded: Decoded, batch: int) -> Served:
    starts, ends = decoded.offsets[:-1], decoded.offsets[1:]
    labels = np.roll(decoded.targets, 1)
    labels[starts] = IGNORE
    cores = ends - starts
    is_open = decoded.predicts[ends - 1]
    if not decoded.masked or decoded.dense:
        after = np.arange(1, len(labels) + 1)
        last_run = np.maximum.reduceat((after - 1) * (changes(decoded.tokens) | decoded.begins), starts)
        last_target = np.maximum.reduceat(after * (labels != IGNORE) * decoded.labelled, starts)
        cores = np.where(is_open, cores, np.maximum(last_run, last_target) - starts)
    tokens, beyond = decoded.tokens, np.zeros(len(labels), bool)
    if is_open.any():
        at, extra = ends[is_open], decoded.targets[ends[is_open] - 1]
        tokens, labels, beyond = (
            np.insert(tokens, at, extra),
            np.insert(labels, at, extra),
            np.insert(beyond, at, 1),
        )
    return Served(
        tokens=tokens,
        labels=labels,
        beyond=beyond,
        judged=np.full(len(tokens), decoded.labelled),
        lengths=ends - starts + is_open,
        cores=cores + is_open,
        batches=np.full(len(starts), batch),
        rows=decoded.places[starts] // decoded.sheet.width,
    )


class Placement(NamedTuple):
    """A run of a served document, and where it stands in the corpus, or -1.

    Attributes:
        certain: Whether no other text, with other labels, could be meant.
        clear: Whether the match is too long or too well placed to be chance.
    """

    document: int
    start: int
    length: int
    place: int
    certain: bool = False
    clear: bool = False


class Matcher:
    """Places whole texts first, and then the other runs, longest first. A run takes a free place if there is one.

    Attributes:
        splits: Whether some example was found in several pieces.
    """

    def __init__(self, corpus: ExpectedTexts, served: Served) -> None:
        self._corpus, self._served = corpus, served
        self._starts: list[int] = (np.cumsum(served.lengths) - served.lengths).tolist()
        self._lengths: list[int] = served.lengths.tolist()
        self._cores: list[int] = served.cores.tolist()
        gaps = (corpus.tokens == GAP).tobytes()
        self._taken = bytearray(gaps)
        self._free, self._anywhere = Finder(corpus, self._taken), Finder(corpus, bytearray(gaps))
        self._unused = {key: list(reversed(places)) for key, places in corpus.copies.items()}
        self._by_labels: dict[bytes, dict[bytes, list[int]]] = {}
        self._waiting: list[tuple[int, int, int]] = []
        self._placements: list[Placement] = []
        self.splits = False

    def placements(self) -> list[Placement]:
        data, plain_runs = self._served.tokens.tobytes(), []
        for document, (start, length, core) in enumerate(zip(self._starts, self._lengths, self._cores)):
            # An end token may look like the padding after it.
            sizes = (
                (length,)
                if core == length
                else (length, *range(min(core + 2, length - 1), max(core, 1) - 1, -1))
            )
            if core == 0:
                plain_runs.append(document)
            elif not any(
                self._place_whole(document, start, data[8 * start : 8 * (start + size)]) for size in sizes
            ):
                self._waiting.append((-core, document, start))
        heapq.heapify(self._waiting)
        while self._waiting:
            negative_length, document, start = heapq.heappop(self._waiting)
            if -negative_length == self._cores[document]:
                self._place_document(document)
            else:
                self._place_part(document, start, -negative_length)
        self._place_plain_runs(plain_runs)
        return self._placements

    def _take(self, document: int, start: int, length: int, match: Match, clear: bool = True) -> None:
        inputs = length - self._served.beyond.item(start + length - 1)
        self._taken[match.place : match.place + inputs] = b"\1" * inputs
        self._placements.append(Placement(document, start, length, match.place, match.certain, clear))

    def _place_whole(self, document: int, start: int, key: bytes) -> bool:
        """Of equal texts, take one with the same labels."""
        places, length = self._unused.get(key), len(key) // 8
        if not places:
            return False
        alike: list[int] = []
        if len(self._corpus.copies[key]) > 1:
            if key not in self._by_labels:
                self._by_labels[key] = {}
                for place in places:
                    labels = self._corpus.labels[place + 1 : place + length].tobytes()
                    self._by_labels[key].setdefault(labels, []).append(place)
            alike = self._by_labels[key].get(self._served.labels[start + 1 : start + length].tobytes(), [])
        for candidates in (alike, places):
            while candidates:
                if not self._taken[place := candidates.pop()]:
                    self._take(document, start, length, Match(place, certain=True))
                    return True
        return False

    def _find(self, start: int, length: int) -> Match | None:
        """A free place, or else one that is served already."""
        run = self._served.tokens[start : start + length]
        ends_in_target = length > 1 and self._served.beyond.item(start + length - 1)
        match = self._free.find(run, last_may_be_taken=ends_in_target)
        if match is None and (copies := self._corpus.copies.get(run.tobytes())):
            return Match(copies[0], certain=False)
        return match or self._anywhere.find(run)

    def _place_document(self, document: int) -> None:
        start, core = self._starts[document], self._cores[document]
        if (match := self._find(start, core)) is None:
            return self._divide(document, start, start + core)
        rest = self._served.tokens[start + core : start + self._lengths[document]]
        for token, following in zip(rest, self._corpus.tokens[match.place + core :]):
            if token != following or self._taken[match.place + core] > self._taken[match.place]:
                break
            core += 1
        self._take(document, start, core, match)

    def _divide(self, document: int, start: int, end: int) -> None:
        """A document that is no part of one text waits again, as the runs that are."""
        tokens, scraps, first = self._served.tokens, 0, start
        while start < end and scraps < _MOST_SCRAPS:
            length = self._corpus.text_that_opens(tokens[start:end])
            if length < GRAM:
                length = max(length, self._longest_known(tokens[start:end]))
            scraps = (
                scraps + 1
                if length < GRAM and tokens[start : start + length].tobytes() not in self._unused
                else 0
            )
            if length == 0 or length == end - first:
                length = max(length, 1)
                self._placements.append(Placement(document, start, length, -1))
            else:
                heapq.heappush(self._waiting, (-length, document, start))
            start += length
        if start < end:
            self._placements.append(Placement(document, start, end - start, -1))

    def _longest_known(self, tokens: Array) -> int:
        """How many of the first tokens stand somewhere in the corpus."""
        known, unknown = 0, len(tokens) + 1
        trying = min(GRAM, len(tokens))
        while unknown - known > 1:
            if self._anywhere.find(tokens[:trying]):
                known = trying
            else:
                unknown = trying
            trying = (known + unknown) // 2
        return known

    def _place_part(self, document: int, start: int, length: int) -> None:
        """A short run may stand anywhere by chance. It is clear only at the edge that it shares with its neighbour."""
        run = self._served.tokens[start : start + length]
        if self._place_whole(document, start, run.tobytes()):
            return
        opens = start == self._starts[document]
        match = self._free.find(run, gap_at=length if opens else -1)
        if match is None and length >= GRAM:
            match = self._find(start, length)
        if match is not None:
            self._take(document, start, length, match)
        elif (match := self._free.find(run)) is not None:
            self._take(document, start, length, Match(match.place, certain=False), clear=False)
        else:
            self._placements.append(Placement(document, start, length, -1))

    def _is_served(self, place: int) -> bool:
        return bool(self._taken[place]) and self._corpus.tokens.item(place) != GAP

    def _place_plain_runs(self, documents: list[int]) -> None:
        """One repeated id with no target is padding, unless a served example lacks just that.

        Padding often has the id of an end token. So if several such runs have one id, they are taken for pieces
        only where other examples come in pieces too.
        """
        self.splits = any(own.place > 0 and self._is_served(own.place - 1) for own in self._placements)
        runs_by_id = Counter(self._served.tokens.item(self._starts[document]) for document in documents)
        for document in sorted(documents, key=self._lengths.__getitem__, reverse=True):
            start, length = self._starts[document], self._lengths[document]
            run = self._served.tokens[start : start + length]
            if self._place_whole(document, start, run.tobytes()):
                continue
            if self.splits or runs_by_id[run.item(0)] == 1:
                match = self._free.find(run)
                if match and (self._is_served(match.place - 1) or self._is_served(match.place + length)):
                    self._take(document, start, length, Match(match.place, certain=False))
