"""Whether each target counts as much as its example says. A batch may scale all its weights alike."""

import numpy as np

from batchspec.conformance.auditing import kinds
from batchspec.conformance.auditing.examples.corpus import ExpectedTexts
from batchspec.conformance.auditing.examples.matching import MatchedRun
from batchspec.conformance.auditing.examples.served import Served
from batchspec.conformance.auditing.findings import Findings
from batchspec.conformance.meaning.reading import Array
from batchspec.spec.columns import IGNORE

_TOLERANCE = 0.01
"""It leaves room for weights in half precision."""


class WeightJudge:
    def __init__(self, corpus: ExpectedTexts, findings: Findings) -> None:
        self._corpus, self._findings = corpus, findings
        self._has_weights = "loss_weights" in corpus.token_columns or bool((corpus.weights != 1).any())
        self._first_scale: float | None = None

    def judge(self, served: Served, runs: list[MatchedRun], is_passed_on: bool) -> None:
        """`is_passed_on` says that the batch has the examples' weights as a column, for the loss to apply."""
        targets = np.flatnonzero(served.labels != IGNORE)
        is_mean_meant = "example_mean" in self._findings.intent.words
        if not (self._has_weights or served.weighted or is_mean_meant or _has_repeats(served, targets)):
            return
        wanted, examples = self._wanted(served, runs, is_passed_on)
        counts = np.bincount(
            np.searchsorted(served.starts, targets, "right") - 1, minlength=len(served.starts)
        )
        means = wanted / np.repeat(counts.clip(1), served.lengths)
        by_token, by_example = (_ratios(served, targets, own[targets]) for own in (wanted, means))
        is_by_token, is_by_example = (not _outliers(own).any() for own in (by_token, by_example))
        if is_by_token and (is_by_example or not is_mean_meant):
            self._compare_scales(served, by_token, is_by_example)
        elif is_by_example:
            self._findings.add(kinds.EXAMPLE_MEAN, f"{self._findings.where}.")
        elif is_by_token:
            self._findings.add(kinds.TOKEN_MEAN, f"{self._findings.where}.")
        else:
            ratios = by_example if is_mean_meant else by_token
            wrong = _outliers(ratios)
            at, scale = targets[wrong.argmax()], np.nanmedian(ratios)
            case = (
                f"{self._findings.where}: a target of example {examples[at]} has the weight {served.weights[at]:.4g}. "
                f"Beside the others, it should have {served.weights[at] / ratios[wrong.argmax()] * scale:.4g}."
            )
            self._findings.add(kinds.WEIGHTS, case, examples=np.unique(examples[targets[wrong]]).tolist())

    def _wanted(self, served: Served, runs: list[MatchedRun], is_passed_on: bool) -> tuple[Array, Array]:
        """Each served token's weight by its example, NaN where that is not known, and that example."""
        corpus = self._corpus
        wanted, examples = np.full(len(served.tokens), np.nan), np.full(len(served.tokens), -1)
        for run in runs:
            texts = [corpus.text_of(place) for place in run.places]
            is_in_doubt = run.is_common or len(set(corpus.weights[texts])) > 1
            if self._has_weights and is_in_doubt:
                if not run.is_plain:
                    self._findings.note(
                        "The weights of documents that several examples of unlike weights hold."
                    )
                continue
            place = run.place if run.place >= 0 else run.places[0]
            own, span = slice(run.start + 1, run.end), slice(place + 1, place + run.length)
            wanted[own] = corpus.weights_at(place, np.arange(1, run.length))
            if is_passed_on:
                wanted[own] /= corpus.weights[texts[0]] or 1
            wanted[own][corpus.labels[span] == IGNORE] = np.nan
            examples[own] = corpus.example_of(place)
        return wanted, examples

    def _compare_scales(self, served: Served, ratios: Array, may_be_a_mean: bool) -> None:
        """With no weights in the batches, no scale can differ from one to the next."""
        if np.isnan(ratios).all() or (served.weighted and may_be_a_mean):
            return
        scale = float(np.nanmedian(ratios))
        self._first_scale = self._first_scale or scale
        if abs(scale / self._first_scale - 1) <= _TOLERANCE:
            return
        if served.weighted:
            self._findings.note(
                "Whether it is meant that the scale of the weights changes from batch to batch."
            )
        else:
            self._findings.add(kinds.WEIGHTS, f"{self._findings.where} has no loss_weights.")


def _has_repeats(served: Served, targets: Array) -> bool:
    """Outside a tree, the places of the labels only rise."""
    return bool((np.diff(served.label_places[targets]) <= 0).any())


def _ratios(served: Served, targets: Array, wanted: Array) -> Array:
    """Each target's weight over what is wanted of it, by all the documents that have it."""
    places = served.label_places[targets]
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.asarray(served.weights[targets] / np.bincount(places, wanted)[places])


def _outliers(ratios: Array) -> Array:
    if np.isnan(ratios).all():
        return np.zeros(len(ratios), bool)
    usual = np.nanmedian(ratios)
    if not 0 < usual < np.inf:
        return np.asarray(~np.isnan(ratios))
    return np.asarray(np.abs(ratios / usual - 1) > _TOLERANCE)
