"""Whether each pair of a batch is the chosen and the rejected side of one example."""

from collections.abc import Iterator

from batchspec.conformance.auditing import kinds
from batchspec.conformance.auditing.examples.corpus import CHOSEN, REJECTED, ExpectedTexts
from batchspec.conformance.auditing.examples.matching import MatchedRun, Matcher
from batchspec.conformance.auditing.examples.served import Served
from batchspec.conformance.auditing.findings import Findings
from batchspec.spec.columns import IGNORE


class PairJudge:
    """Judges one batch. A side that several examples have is left with the places that its partner allows."""

    def __init__(self, corpus: ExpectedTexts, served: Served, matcher: Matcher, findings: Findings) -> None:
        self._corpus, self._served, self._matcher, self._findings = corpus, served, matcher, findings

    def takes_turns(self, runs: list[MatchedRun]) -> bool:
        """Reports what is wrong, and says whether each pair's rows are next to each other."""
        served, count = self._served, self._served.slot_count
        sides: dict[int, MatchedRun] = {}
        for run in sorted(runs, key=lambda own: own.length):
            sides[int(served.slots[run.document])] = run
        if count % 2:
            if any(map(self._teaches, runs)):
                self._findings.add(kinds.MISPAIRED, f"{self._findings.where} has {count} sides.")
            return False
        halves = list(self._pairs(sides, [(slot, slot + count // 2) for slot in range(count // 2)]))
        turns = list(self._pairs(sides, [(slot, slot + 1) for slot in range(0, count, 2)]))
        is_meant = "interleaved" in self._findings.intent.words
        if not is_meant and not all(self._examples(*pair) for pair in halves):
            is_meant = bool(turns) and all(self._examples(*pair) for pair in turns)
            if is_meant:
                self._findings.add(kinds.INTERLEAVED, f"{self._findings.where}: rows 0 and 1 are one pair.")
        for chosen, rejected in turns if is_meant else halves:
            self._judge(chosen, rejected)
        return is_meant

    def _teaches(self, run: MatchedRun) -> bool:
        return bool((self._served.labels[run.start : run.end] != IGNORE).any())

    def _pairs(
        self, sides: dict[int, MatchedRun], slots: list[tuple[int, int]]
    ) -> Iterator[tuple[MatchedRun, MatchedRun]]:
        for first, second in slots:
            if (
                first in sides
                and second in sides
                and (self._teaches(sides[first]) or self._teaches(sides[second]))
            ):
                yield sides[first], sides[second]

    def _on_side(self, run: MatchedRun, side: int) -> dict[int, int]:
        """Its places on one side, by example."""
        texts = ((self._corpus.text_of(place), place) for place in run.places)
        return {
            int(self._corpus.examples[text]): place
            for text, place in texts
            if self._corpus.sides[text] == side
        }

    def _examples(self, chosen: MatchedRun, rejected: MatchedRun) -> set[int]:
        """Those that the two may be the sides of."""
        both = self._on_side(chosen, CHOSEN).keys() & self._on_side(rejected, REJECTED).keys()
        if both or (chosen.searched and rejected.searched):
            return both
        self._matcher.search(chosen)
        self._matcher.search(rejected)
        return self._examples(chosen, rejected)

    def _judge(self, chosen: MatchedRun, rejected: MatchedRun) -> None:
        rows = f"documents {chosen.document} and {rejected.document}"
        if examples := self._examples(chosen, rejected):
            for run, side in ((chosen, CHOSEN), (rejected, REJECTED)):
                if not run.is_common:
                    places = self._on_side(run, side)
                    run.places = [places[example] for example in sorted(examples)]
        elif chosen.is_common or rejected.is_common:
            self._findings.note("The pairs with a side that very many examples have.")
        elif swapped := self._examples(rejected, chosen):
            case = f"{self._findings.where}, {rows}: the rejected side of example {min(swapped)} comes first."
            self._findings.add(kinds.SWAPPED, case, examples=[min(swapped)])
        else:
            owners = [self._corpus.example_of(side.places[0]) for side in (chosen, rejected)]
            case = f"{self._findings.where}: {rows} are a pair, from examples {owners[0]} and {owners[1]}."
            self._findings.add(kinds.MISPAIRED, case, examples=owners)
