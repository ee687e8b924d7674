"""Finding which part of which example each served document is."""

from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from batchspec.conformance.auditing import kinds
from batchspec.conformance.auditing.examples.corpus import ID_BYTES, ExpectedTexts
from batchspec.conformance.auditing.examples.index import GRAM, RunIndex, common_length
from batchspec.conformance.auditing.examples.served import Served
from batchspec.conformance.auditing.findings import Findings
from batchspec.conformance.auditing.report import shown
from batchspec.conformance.meaning import faults
from batchspec.conformance.meaning.faults import Kind
from batchspec.spec.columns import IGNORE

MOST_PLACES = 64
"""A run that stands in more places than these is only counted, and is not compared with any one of them."""

ADDED_TOKENS = 2
_MOST_SCRAPS = 16
"""After so many runs in a row that are no clear part of an example, the rest of a document is not searched."""


@dataclass
class MatchedRun:
    """A run of a served document that stands in the examples.

    Attributes:
        start: Where it begins among the served tokens.
        places: Where it may stand among the examples' tokens.
        searched: Whether those are the result of a search. If not, they are the whole texts that equal it.
        follows_hole: Whether the run before it is an earlier part of the same text.
        is_plain: Whether it is one repeated id with no target, and so may be padding.
        place: The one of `places` that it is compared with, or -1.
    """

    document: int
    start: int
    length: int
    places: list[int] = field(default_factory=list)
    searched: bool = True
    follows_hole: bool = False
    is_plain: bool = False
    place: int = -1

    @property
    def end(self) -> int:
        return self.start + self.length

    @property
    def is_common(self) -> bool:
        """Whether it has further places."""
        return self.searched and len(self.places) > MOST_PLACES


class Matcher:
    """Divides one batch's documents into runs, and reports what is in no example."""

    def __init__(self, corpus: ExpectedTexts, index: RunIndex, served: Served, findings: Findings) -> None:
        self._corpus, self._index, self._served, self._findings = corpus, index, served, findings

    def runs(self) -> list[MatchedRun]:
        served, found = self._served, []
        sizes = zip(served.starts.tolist(), served.lengths.tolist(), served.cores.tolist())
        for document, (start, length, core) in enumerate(sizes):
            if core == 0:
                plain = self._whole(document, start, length) or self._searched(document, start, length)
                plain.is_plain = plain.searched
                found += [plain] if plain.places else []
            else:
                found += self._of_document(document, start, length, core)
        return found

    def search(self, run: MatchedRun) -> None:
        """A run that equals a whole text may also be a piece of a longer one."""
        if not run.searched:
            found = self._index.places(self._served.tokens[run.start : run.end], MOST_PLACES + 1)
            run.places, run.searched = found, True

    def _whole(self, document: int, start: int, length: int) -> MatchedRun | None:
        places = self._corpus.copies.get(
            hash(self._served.data[ID_BYTES * start : ID_BYTES * (start + length)])
        )
        return MatchedRun(document, start, length, places, searched=False) if places else None

    def _searched(self, document: int, start: int, length: int) -> MatchedRun:
        places = self._index.places(self._served.tokens[start : start + length], MOST_PLACES + 1)
        return MatchedRun(document, start, length, places)

    def _of_document(self, document: int, start: int, length: int, core: int) -> list[MatchedRun]:
        # An end token may look like the padding after it.
        sizes = [length, *range(min(core + ADDED_TOKENS, length - 1), core - 1, -1)]
        for size in sizes:
            if (whole := self._whole(document, start, size)) is not None:
                return [whole]
        for size in sizes:
            if (piece := self._searched(document, start, size)).places:
                return [piece]
        parts = self._divided(document, start, start + core)
        last = parts[-1] if parts else None
        if last is not None and last.end == start + core < start + length:
            longer = self._searched(document, last.start, last.length + 1)
            parts[-1] = longer if longer.places else last
        self._judge_seams(parts)
        ends = [start, *(end for part in parts for end in (part.start, part.end)), start + core]
        for number, (first, end) in enumerate(zip(ends[::2], ends[1::2])):
            if first < end:
                before, after = (
                    parts[number - 1] if number else None,
                    parts[number] if parts[number:] else None,
                )
                self._judge_strange(document, first, end, before, after)
        return parts

    def _divided(self, document: int, first: int, end: int) -> list[MatchedRun]:
        """The longest known runs, from the left. A short one may stand anywhere by chance, unless at a text's edge."""
        for before, after in ((0, 1), (1, 0), (1, 1)):
            if end - first > before + after and (
                whole := self._whole(document, first + before, end - first - before - after)
            ):
                return [whole]
        tokens, parts, start, scraps = self._served.tokens, [], first, 0
        while start < end and scraps < _MOST_SCRAPS:
            length = self._index.longest_known(tokens[start:end])
            part = self._whole(document, start, length) or self._searched(document, start, max(length, 1))
            if part.places and self._is_clear(part, first, end):
                parts.append(part)
                start, scraps = part.end, 0
            else:
                start, scraps = start + 1, scraps + 1
        return parts

    def _is_clear(self, part: MatchedRun, first: int, end: int) -> bool:
        rest = end - first - part.length
        if part.length >= GRAM or not part.searched or rest <= min(ADDED_TOKENS, part.length):
            return True
        if part.length <= ADDED_TOKENS and "joined" not in self._findings.intent.words:
            return False
        if part.start > first:
            return self._begins_a_text(part) or (
                part.end == end and self._ends_a_text(part) and part.length > 2
            )
        return self._ends_a_text(part) or (self._begins_a_text(part) and part.length > 2)

    def _begins_a_text(self, part: MatchedRun) -> bool:
        return part.is_common or any(self._corpus.is_gap(place - 1) for place in part.places)

    def _ends_a_text(self, part: MatchedRun) -> bool:
        return any(self._corpus.is_gap(place + part.length) for place in part.places)

    def _where(self, document: int) -> str:
        return f"{self._findings.where}, row {self._served.rows[document]}"

    def _judge_seams(self, parts: list[MatchedRun]) -> None:
        for before, after in pairwise(parts):
            if self._is_hole(before, after):
                after.follows_hole = True
                continue
            earlier, later = (self._corpus.example_of(part.places[0]) for part in (before, after))
            if earlier == later and before.searched and after.searched and not self._corpus.packed:
                case = (
                    f"{self._where(after.document)}: parts of example {later} are repeated, or out of order."
                )
                self._findings.add(kinds.FOREIGN, case)
            else:
                case = f"{self._where(after.document)}: example {later} goes on from example {earlier}."
                self._findings.add(kinds.JOINED, case, examples=[earlier, later])

    def _is_hole(self, before: MatchedRun, after: MatchedRun) -> bool:
        """Whether both are parts of one text, in order. The first may have run on, by chance, in a like text."""
        corpus, tokens = self._corpus, self._served.tokens
        if not after.searched:
            return False
        for place in after.places:
            text_start = int(corpus.starts[corpus.text_of(place)])
            earlier = [own for own in before.places if text_start <= own <= place - before.length]
            if earlier:
                before.places, before.searched, after.places = earlier[:1], True, [place]
                return True
            head = common_length(tokens[before.start : before.end], corpus.tokens[text_start:])
            seam = before.start + head
            moved = place - (after.start - seam)
            if (
                head
                and moved >= text_start + head
                and corpus.holds(moved, tokens[seam : after.start].tobytes())
            ):
                before.length, before.places, before.searched = head, [text_start], True
                after.start, after.length, after.places = seam, after.end - seam, [moved]
                return True
        return False

    def _judge_strange(
        self, document: int, start: int, end: int, before: MatchedRun | None, after: MatchedRun | None
    ) -> None:
        """Tokens that are in no example."""
        served, neighbour = self._served, before or after
        tokens = served.tokens[start:end]
        trained = served.labelled and bool((served.labels[start:end] != IGNORE).any())
        kind: Kind = kinds.FOREIGN
        if trained and len(tokens) > 1 and np.all(tokens == tokens[0]):
            kind = faults.PADDING_TARGET
        elif neighbour is None:
            if served.labelled and not trained:  # A filler teaches nothing, whatever it holds.
                return
        elif len(tokens) <= ADDED_TOKENS:
            kind = self._kind_of_addition(start, end, before, after, trained or not served.labelled)
        case = f"{self._where(document)}: {shown(tokens)}"
        if neighbour is None or kind is kinds.FOREIGN or neighbour.is_common:
            self._findings.add(kind, f"{case}.")
        else:
            example = self._corpus.example_of(neighbour.places[0])
            case += f" {'follows' if before else 'precedes'} example {example}."
            self._findings.add(kind, case, examples=[example])

    def _kind_of_addition(
        self, start: int, end: int, before: MatchedRun | None, after: MatchedRun | None, trained: bool
    ) -> Kind:
        tokens = self._served.tokens
        if before is None:
            return kinds.DOUBLED if tokens[end - 1] == tokens[end] else kinds.ADDED
        if self._ends_a_text(before):
            return kinds.DOUBLED if tokens[start] == tokens[start - 1] else kinds.ADDED
        if after is not None:
            return kinds.ADDED if self._begins_a_text(after) else kinds.FOREIGN
        return kinds.FALSE_END if trained else kinds.ADDED
