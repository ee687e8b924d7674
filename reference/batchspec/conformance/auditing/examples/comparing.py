"""Comparing what a batch says of each token with what its example says: the label, the weight, and other columns."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from batchspec.conformance.auditing import kinds
from batchspec.conformance.auditing.examples.corpus import ID_BYTES, UNPAIRED, ExpectedTexts
from batchspec.conformance.auditing.examples.coverage import Coverage
from batchspec.conformance.auditing.examples.matching import MOST_PLACES, MatchedRun, Matcher
from batchspec.conformance.auditing.examples.pairs import PairJudge
from batchspec.conformance.auditing.examples.served import read_column, served_in, shared_keys
from batchspec.conformance.auditing.examples.trees import with_inner_documents
from batchspec.conformance.auditing.examples.weights import WeightJudge
from batchspec.conformance.auditing.findings import Findings
from batchspec.conformance.meaning.decoding import Decoded
from batchspec.conformance.meaning.faults import Kind, Undecodable
from batchspec.conformance.meaning.reading import Array
from batchspec.spec.columns import IGNORE, Role, column_names


class Difference(NamedTuple):
    """The first token of a run at which one column is not the example's."""

    kind: Kind
    key: str
    offset: int
    given: float
    wanted: float


class BatchComparison:
    """One batch against the examples."""

    def __init__(
        self, batch: Mapping[str, Any], parts: Sequence[Decoded], coverage: Coverage, findings: Findings
    ) -> None:
        self._batch, self._parts, self._coverage, self._findings = batch, parts, coverage, findings
        self._corpus: ExpectedTexts = coverage.corpus
        self._served = served_in(parts)
        if any(part.branched for part in parts):
            if self._served.weighted and len(self._corpus.starts):
                self._served = with_inner_documents(
                    self._served, self._corpus, coverage.index, coverage.claimed
                )
            self._served.find_shared()
        self._matcher = Matcher(self._corpus, coverage.index, self._served, findings)

    def judge(self, weights: WeightJudge, rank: int) -> None:
        served, corpus = self._served, self._corpus
        runs = self._matcher.runs()
        has_pairs = len(corpus.sides) > 0 and corpus.sides[0] != UNPAIRED
        if has_pairs and PairJudge(corpus, served, self._matcher, self._findings).takes_turns(runs):
            served.slots = np.where(
                served.slots < 0, -1, served.slots // 2 + served.slots % 2 * served.slot_count // 2
            )
        self._read_columns()
        self._label_data = served.labels.tobytes()
        for run in runs:
            self._choose(run)
        if served.shared is not None:
            self._share_targets(runs, served.shared)
        for run in runs:
            if run.place >= 0 and (served.columns or not self._has_its_labels(run, run.place)):
                self._report(run)
            self._coverage.add(served, run, rank)
        weights.judge(served, runs, "example_weight" in served.columns)

    def _read_columns(self) -> None:
        corpus, batch = self._corpus, self._batch
        for key in shared_keys([key for key in batch if batch[key] is not None], corpus):
            try:
                if not corpus.other_keys[key]:
                    raise Undecodable("it does not hold numbers")
                self._served.columns[key] = read_column(key, batch, self._parts, self._served, corpus)
            except Undecodable as error:
                if not any(note.startswith(f"The column {key}:") for note in self._findings.not_judged):
                    self._findings.note(f"The column {key}: {error}.")
        for key in column_names(Role.PASSED_ON) if corpus.in_parts else ():
            if key in corpus.example_columns and batch.get(key) is None:
                self._findings.add(kinds.COLUMN_LOST, f"{self._findings.where} has no {key}.")

    def _has_its_labels(self, run: MatchedRun, place: int) -> bool:
        labels = self._label_data[ID_BYTES * (run.start + 1) : ID_BYTES * run.end]
        return self._corpus.label_data.startswith(labels, ID_BYTES * (place + 1))

    def _differences(self, run: MatchedRun, place: int) -> Iterator[Difference]:
        """A masked target is none, since another piece may have it. A run's first token has no context."""
        corpus, served = self._corpus, self._served
        own, span = slice(run.start, run.end), slice(place, place + run.length)
        if served.labelled and not self._has_its_labels(run, place):
            given, wanted = served.labels[own], corpus.labels[span]
            differs = (given != IGNORE) & (given != wanted)
            differs[0] = False
            if served.shared is not None:
                differs &= ~served.shared[own]
            for kind, chosen in (
                (kinds.EXTRA_TARGETS, wanted == IGNORE),
                (kinds.OTHER_TARGETS, wanted != IGNORE),
            ):
                if (chosen := chosen & differs).any():
                    at = int(chosen.argmax())
                    yield Difference(kind, "the label", at, given[at], wanted[at])
        for key, (values, tolerance) in served.columns.items():
            given = values[own]
            if key in corpus.token_columns:
                wanted = corpus.token_columns[key][span]
                given = given.astype(np.float32)
            else:
                wanted = np.full(len(given), corpus.example_columns[key][corpus.example_of(place)])
            if (differs := np.abs(given - wanted) > tolerance * np.abs(wanted)).any():
                at = int(differs.argmax())
                yield Difference(kinds.COLUMN, key, at, given[at], wanted[at])

    def _misfit(self, run: MatchedRun, place: int) -> tuple[int, bool, bool]:
        """How much is wrong there, whether a target is masked, and whether the weight is another."""
        served, text = self._served, self._corpus.text_of(place)
        is_free = not served.labelled or not self._corpus.labelled[text]
        masks = not is_free and not self._has_its_labels(run, place)
        if masks and served.shared is not None:
            wanted = self._corpus.labels[place + 1 : place + run.length] != IGNORE
            masks = bool((wanted & (served.labels[run.start + 1 : run.end] == IGNORE)).any())
        wrong = sum(
            1 if own.key in self._corpus.example_columns else 2 for own in self._differences(run, place)
        )
        if not served.weighted or served.shared is not None:
            return wrong, masks, False
        weights = served.weights[run.start : run.end][served.labels[run.start : run.end] != IGNORE]
        is_its_own = (
            not len(weights) or np.isclose(self._corpus.weights[text], [weights[0], weights.sum()]).any()
        )
        return wrong, masks, not is_its_own

    def _choose(self, run: MatchedRun) -> None:
        """Leave a run the places that fit it best. A whole text takes one of them that is still free."""
        if not run.searched:
            free = list(islice(self._coverage.unclaimed(run.places), 1 if len(run.places) == 1 else 256))
            if len(run.places) == 1 and free and self._has_its_labels(run, free[0]):
                return self._claim(run, free[0])
            for place in free:
                if not any(self._misfit(run, place)[: 2 + (len(run.places) > 1)]):
                    return self._claim(run, place)
            whole = run.places
            self._matcher.search(run)
            is_short = run.is_common and len(whole) <= MOST_PLACES  # Or it opens many texts.
            if is_short and free and (self._served.labels[run.start : run.end] != IGNORE).any():
                run.places = whole
        if run.is_common:
            if self._served.columns and not run.is_plain:
                self._findings.note("The columns of documents that very many examples hold.")
            return None
        if len(run.places) > 1:
            misfits = [self._misfit(run, place) for place in run.places]
            best = min(misfits)
            run.places = [place for place, own in zip(run.places, misfits) if own == best]
        run.place = next(chain(self._coverage.unclaimed(run.places), run.places))
        return None

    def _claim(self, run: MatchedRun, place: int) -> None:
        if (self._served.labels[run.start + 1 : run.end] != IGNORE).any() or len(run.places) > 1:
            self._coverage.claimed.add(place)
        run.place, run.places = place, [place]

    def _share_targets(self, runs: list[MatchedRun], shared: Array) -> None:
        """A target on a shared path belongs to the documents that have it. If none does, it is one too many."""
        served = self._served
        is_wanted = np.ones(len(shared), bool)
        for run in runs:
            if run.place >= 0:
                labels = self._corpus.labels[run.place : run.place + run.length]
                is_wanted[run.start : run.end] = labels != IGNORE
        is_owned = np.isin(served.label_places, served.label_places[shared & is_wanted])
        served.labels[shared & is_owned & ~is_wanted] = IGNORE
        served.shared, self._label_data = None, served.labels.tobytes()

    def _report(self, run: MatchedRun) -> None:
        corpus, text = self._corpus, self._corpus.text_of(run.place)
        example = int(corpus.examples[text])
        for kind, key, offset, given, wanted in self._differences(run, run.place):
            token = run.place + offset - corpus.starts[text]
            case = f"Example {example}, token {token}: {key} is {given:.9g}, and should be {wanted:.9g}."
            if kind is kinds.COLUMN:
                kind = kind._replace(message=f"the column {key} does not have the examples' values")
            self._findings.add(kind, case, examples=[example])
