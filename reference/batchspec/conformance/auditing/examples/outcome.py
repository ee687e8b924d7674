"""What became of the examples in an epoch: lost, repeated, cut, split, or left without their targets."""

from collections.abc import Iterable

import numpy as np

from batchspec.conformance.auditing import kinds
from batchspec.conformance.auditing.examples.corpus import UNPAIRED
from batchspec.conformance.auditing.examples.coverage import Coverage
from batchspec.conformance.auditing.examples.matching import ADDED_TOKENS
from batchspec.conformance.auditing.findings import Findings
from batchspec.conformance.auditing.report import counted, shown
from batchspec.conformance.auditing.schedule import StepSize
from batchspec.conformance.meaning.faults import Kind
from batchspec.conformance.meaning.reading import Array
from batchspec.spec.columns import IGNORE


class EpochOutcome:
    """Reports on a coverage that is settled. `prefix` names the epoch in each case."""

    def __init__(self, coverage: Coverage, findings: Findings, max_length: int | None, prefix: str) -> None:
        self._coverage, self._findings, self._limit, self._prefix = coverage, findings, max_length, prefix
        self._corpus = corpus = coverage.corpus
        self._kept = corpus.per_text(coverage.present)
        self._is_wanted = corpus.labels != IGNORE
        self._is_wanted[corpus.starts] = False
        self._wanted = corpus.per_text(self._is_wanted)
        self._teaches = (self._wanted > 0) & (corpus.weights != 0)

    def _flags(self, texts: Iterable[int]) -> Array:
        flags = np.zeros(len(self._kept), bool)
        flags[list(texts)] = True
        return flags

    def _add(self, kind: Kind, chosen: Array, words: str = "") -> None:
        if not chosen.any():
            return
        corpus, text = self._corpus, int(chosen.argmax())
        start, length = int(corpus.starts[text]), int(corpus.lengths[text])
        words = words or f"{self._kept[text]:,} of its {counted(length, 'token')} are served"
        tokens = shown(corpus.tokens[start : start + length])
        case = f"{self._prefix}Example {corpus.examples[text]}, {tokens}: {words}."
        self._findings.add(kind, case, examples=corpus.examples[chosen].tolist())

    def judge_repeats(self) -> None:
        coverage, intent = self._coverage, self._findings.intent
        crossed, repeated = self._flags(coverage.crossed), self._flags(coverage.repeated)
        self._add(kinds.OVERLAP, crossed, "two ranks train on it")
        self._add(kinds.REPEATED, repeated & ~crossed, "its targets are trained on more than once")
        self._add(
            kinds.WINDOWS, self._flags(coverage.windowed) & ~repeated, "two of its pieces share targets"
        )

        # Windows that overlap bring their context with them.
        in_pieces = (
            (coverage.pieces > 1) & ~repeated & ~self._flags(() if intent.stated else coverage.overlapping)
        )
        has_prompt = self._corpus.labelled & (self._wanted < self._corpus.lengths - 1)
        parted = in_pieces & has_prompt & self._flags(coverage.late)
        self._add(kinds.PARTED, parted, "a piece with targets lacks its start")
        self._add(kinds.SPLIT, in_pieces & ~parted & (self._kept == self._corpus.lengths))

    def judge_targets(self) -> None:
        """Where an example has no labels, the collator may choose them, but should not mask just the end."""
        corpus, trained = self._corpus, self._coverage.trained
        places = np.flatnonzero(self._coverage.passed_over & self._is_wanted)
        texts = corpus.starts.searchsorted(places, "right") - 1
        places, texts = places[self._teaches[texts]], texts[self._teaches[texts]]
        is_end = (places == (corpus.starts + corpus.lengths - 1)[texts]) & trained[places - 1]
        has_none = (corpus.per_text(trained) == 0) & (self._kept == corpus.lengths)
        is_given = (corpus.labelled | has_none | self._flags(self._coverage.overlapping))[texts]
        is_lone = ~is_given & trained[places - 1] & trained[places + 1]
        if is_lone.any():
            is_lone &= ~np.isin(corpus.tokens[places], corpus.tokens[trained])
        for kind, chosen in (
            (kinds.NO_END, is_end),
            (kinds.NEVER_A_TARGET, is_lone),
            (kinds.LOST_TARGETS, is_given & ~is_end),
        ):
            if chosen.any():
                place, text = places[chosen.argmax()], texts[chosen.argmax()]
                case = (
                    f"{self._prefix}Example {corpus.examples[text]}, token {place - corpus.starts[text]}: "
                    f"the label is {IGNORE}, and should be {corpus.labels[place]}."
                )
                self._findings.add(kind, case, examples=corpus.examples[texts[chosen]].tolist())

    def judge_losses(self, step: StepSize) -> frozenset[int]:
        """Returns the examples that a dropped last step may have held."""
        corpus, coverage, kept, limit = self._corpus, self._coverage, self._kept, self._limit
        intent = self._findings.intent
        too_long = np.zeros(len(kept), bool) if limit is None else corpus.lengths > limit
        slack = ADDED_TOKENS * (kinds.ADDED in self._findings.seen or kinds.FALSE_END in self._findings.seen)
        at_limit = too_long & ((kept >= (limit or 0) - slack) | self._flags(coverage.holes))
        at_limit &= kept <= (limit or 0) + 1
        if len(kept) and corpus.sides[0] != UNPAIRED:  # Both sides of a pair may lose what one has too much.
            at_limit = too_long = np.isin(corpus.examples, corpus.examples[too_long])
        is_cut, is_gone = (kept > 0) & (kept < corpus.lengths), (kept == 0) & self._teaches
        divides = bool((coverage.pieces > 1).any())
        missing = {
            kinds.LOST: is_gone & ~too_long,
            kinds.DROPPED_LONG: is_gone & too_long,
            kinds.PIECES_LOST: is_cut & ~at_limit & divides,
            kinds.CUT_AT_LIMIT: is_cut & at_limit,
        }

        # What no other intent explains may be the last step.
        candidates = [
            kinds.LOST,
            kinds.DROPPED_LONG,
            *([kinds.PIECES_LOST, kinds.CUT_AT_LIMIT] if divides else []),
        ]
        unexplained = [kind for kind in candidates if not intent.allows(kind)]
        in_last_step = np.logical_or.reduce([self._flags(()), *(missing[kind] for kind in unexplained)])
        sizes = np.minimum(corpus.lengths - kept, limit or corpus.lengths)[in_last_step]
        if not step.could_hold_more_than(len(sizes), int(sizes.sum())):
            in_last_step[:] = False
        elif intent.allows(kinds.LAST_STEP):
            missing = {kind: chosen for kind, chosen in missing.items() if kind not in unexplained}
            missing[kinds.LAST_STEP] = in_last_step
        elif in_last_step.any() and not (coverage.repeated or coverage.windowed):
            self._findings.note(
                'Whether what is lost is a dropped last step. If so, add "drop_last" to intended.'
            )
        self._add(kinds.CUT_WITHOUT_LIMIT if limit is None else kinds.CUT, is_cut & ~at_limit & (not divides))
        for kind, chosen in missing.items():
            self._add(kind, chosen)
        self._add(kinds.DROPPED_UNTRAINABLE, (kept == 0) & ~self._teaches)
        return frozenset(corpus.examples[in_last_step].tolist())
