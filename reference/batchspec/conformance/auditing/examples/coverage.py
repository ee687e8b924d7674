"""How often each token of the examples was served in an epoch, and how often it was a target."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from batchspec.conformance.auditing.examples.corpus import GAP, ExpectedTexts
from batchspec.conformance.auditing.examples.index import RunIndex
from batchspec.conformance.auditing.examples.matching import MatchedRun
from batchspec.conformance.auditing.examples.served import Served
from batchspec.conformance.meaning.reading import Array
from batchspec.spec.columns import IGNORE

_SEEN, _TRAINED, _OFFERED, _BEGUN = (np.uint8(1 << bit) for bit in range(4))


class Serving(NamedTuple):
    """A run, without the batch that it came in.

    Attributes:
        tokens: Their bytes.
        targets: One byte for each token, which is _TRAINED for a target.
        inputs: How many of the tokens the model read. The last may be only a target.
        places: Where it may stand. None if there are many such places.
    """

    tokens: bytes
    targets: bytes
    inputs: int
    places: tuple[int, ...] | None
    labelled: bool
    follows_hole: bool
    is_plain: bool
    rank: int


class Coverage:
    """A run that may stand in several places waits for the epoch's end, when it is clear which are still free.

    Attributes:
        claimed: The places of whole texts that a document has taken.
        pieces: For each text, how many documents hold a part of it.
        divides: Whether any text has several, or is meant to.
        holes: The texts whose middle was left out.
        late: Those with targets in a piece that lacks the text's start.
        overlapping: Those whose pieces have tokens in common.
        repeated: Those with a piece that is trained on twice.
        windowed: Those with targets that two different pieces have.
        crossed: Those with targets that two ranks have.
    """

    def __init__(self, corpus: ExpectedTexts, index: RunIndex, divides: bool) -> None:
        self.corpus, self.index = corpus, index
        self.claimed: set[int] = set()
        self.pieces = np.zeros(len(corpus.starts), np.int64)
        self.divides = divides
        self.holes: set[int] = set()
        self.late: set[int] = set()
        self.overlapping: set[int] = set()
        self.repeated: set[int] = set()
        self.windowed: set[int] = set()
        self.crossed: set[int] = set()
        self._flags = np.zeros(len(corpus.tokens), np.uint8)
        self._ranks: dict[int, int] = {}
        self._waiting = Counter[Serving]()

    @property
    def present(self) -> Array:
        return np.asarray(self._flags & (_SEEN | _TRAINED) != 0)

    @property
    def trained(self) -> Array:
        return np.asarray(self._flags & _TRAINED != 0)

    @property
    def passed_over(self) -> Array:
        """Whether a token came after another of its text, in a batch with labels, and yet was never a target."""
        return np.asarray(self._flags & (_OFFERED | _TRAINED) == _OFFERED)

    def unclaimed(self, places: list[int]) -> Iterator[int]:
        return (place for place in places if place not in self.claimed)

    def add(self, served: Served, run: MatchedRun, rank: int) -> None:
        targets = (served.labels[run.start : run.end] != IGNORE) * _TRAINED
        targets[0] = 0
        document = run.document
        is_open = served.open_ends[document] and run.end == served.starts[document] + served.lengths[document]
        is_certain = len(run.places) == 1 and not run.is_plain
        serving = Serving(
            b"" if is_certain else served.tokens[run.start : run.end].tobytes(),
            targets.tobytes(),
            run.length - bool(is_open),
            None if run.is_common else tuple(run.places),
            served.labelled,
            run.follows_hole,
            run.is_plain,
            rank,
        )
        if is_certain:
            self._put(serving, run.place, is_certain=True)
        else:
            self._waiting[serving] += 1

    def _put(self, serving: Serving, place: int, is_certain: bool) -> None:
        corpus, targets = self.corpus, np.frombuffer(serving.targets, np.uint8)
        text, flags = corpus.text_of(place), self._flags[place : place + len(targets)]
        teaches, is_new = _TRAINED in serving.targets, True
        if self.pieces[text]:
            is_again = teaches and bool((flags & targets).any())
            if is_again:
                (self.repeated if flags[0] & _BEGUN else self.windowed).add(text)
                if flags[0] & _BEGUN and self._ranks.get(text, serving.rank) != serving.rank:
                    self.crossed.add(text)
            is_new = not (flags[: serving.inputs] & _SEEN).all()
            if is_new and (flags[: serving.inputs] & _SEEN).any():
                self.overlapping.add(text)
        if serving.follows_hole:
            self.holes.add(text)
        else:
            self.pieces[text] += is_new
            self.divides |= bool(self.pieces[text] > 1)
            if teaches and place not in corpus.text_at:
                self.late.add(text)
        if teaches:
            self._ranks.setdefault(text, serving.rank)
            flags |= targets
            flags[0] |= _BEGUN
        flags[: serving.inputs] |= _SEEN
        if serving.labelled and is_certain:
            flags[1:] |= _OFFERED

    def settle(self) -> None:
        """Place the waiting runs: the longest first, and what may be padding last."""
        left_over = Counter[Serving]()
        for serving in sorted(self._waiting, key=lambda own: (own.is_plain, -len(own.targets))):
            left_over[serving] = self._waiting[serving] - self._place(serving, self._waiting[serving])
        self._waiting.clear()
        self._reconcile(+left_over)

    def _place(self, serving: Serving, count: int) -> int:
        """Put it in so many free places, those that border on served ones first. Returns how many there were."""
        corpus, flags, inputs = self.corpus, self._flags, serving.inputs
        targets, teaches = np.frombuffer(serving.targets, np.uint8), _TRAINED in serving.targets
        places = self._candidates(serving)
        first, last, before, after = (flags[places + at] & _SEEN for at in (0, inputs - 1, -1, inputs))
        begins, ends = corpus.tokens[places - 1] == GAP, corpus.tokens[places + inputs] == GAP
        scores = 4 * (first + last == 0) + 2 * (before | begins) + (after | ends)
        usable = first + last == 0
        if not self.divides:  # Then it is more likely all that a cut has left of a text.
            scores = scores + 8 * (begins | ends) * (
                self.pieces[corpus.starts.searchsorted(places, "right") - 1] == 0
            )
        if serving.is_plain:  # Padding often has the id of an end token, and must not hide that one was cut.
            usable &= (begins & (inputs > 2)) | ((before | after) > 0) & self.divides
        elif teaches and (self.overlapping or not self.divides):
            usable |= flags[places + int(targets.argmax())] & _TRAINED == 0
        placed = 0
        for place in places[usable][np.argsort(-scores[usable].astype(np.int64), kind="stable")].tolist():
            own = flags[place : place + len(targets)]
            if not corpus.holds(place, serving.tokens) or (own & targets).any():
                continue
            if (own[:inputs] & _SEEN).any() and not (
                teaches and (self.overlapping or (own[:inputs] & _SEEN).all())
            ):
                continue
            is_whole = corpus.is_gap(place - 1) and corpus.is_gap(place + len(targets))
            self._put(serving, place, is_certain=is_whole and serving.places is not None)
            if (placed := placed + 1) == count:
                break
        return placed

    def _candidates(self, serving: Serving) -> Array:
        if serving.places is None:
            return self.index.candidates(np.frombuffer(serving.tokens, np.int32))
        return np.array(serving.places)

    def _reconcile(self, left_over: Counter[Serving]) -> None:
        """Short pieces of like texts, such as of a system prompt, may have taken each other's places.

        A piece that found no place is set against the places that lack such tokens. If none do, it is a repeat.
        """
        tokens, lacking = self.corpus.tokens, dict[int, list[int]]()
        if left_over and self.divides:
            wanted = np.unique(np.frombuffer(b"".join(serving.tokens for serving in left_over), np.int32))
            lacks = self.passed_over if self.overlapping else np.zeros(len(tokens), bool)
            missing = np.flatnonzero((~self.present | lacks) & (tokens != GAP))
            missing = missing[np.isin(tokens[missing], wanted)]
            is_served = self.pieces[self.corpus.starts.searchsorted(missing, "right") - 1] > 0
            for place in missing[np.argsort(is_served, kind="stable")].tolist():
                lacking.setdefault(int(tokens[place]), []).append(place)
        for serving, count in left_over.items():
            own = np.frombuffer(serving.tokens, np.int32)
            if self.overlapping:
                own = own[np.frombuffer(serving.targets, np.uint8) > 0]
            needed = Counter(own[: serving.inputs].tolist())
            while (
                count
                and needed
                and all(len(lacking.get(token, ())) >= times for token, times in needed.items())
            ):
                self._flags[[lacking[token].pop() for token in needed.elements()]] |= _SEEN | _TRAINED
                count -= 1
            if count and _TRAINED in serving.targets:
                places = [
                    place
                    for place in self._candidates(serving).tolist()
                    if self.corpus.holds(place, serving.tokens)
                ]
                self._put(
                    serving, max(places, key=lambda place: self._flags[place] & _BEGUN), is_certain=False
                )
