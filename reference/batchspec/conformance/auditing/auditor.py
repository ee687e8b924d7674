"""An audit of a loader: one pass over each rank's batches, for each epoch."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from batchspec.conformance.auditing import kinds
from batchspec.conformance.auditing.examples.comparing import BatchComparison
from batchspec.conformance.auditing.examples.corpus import ExpectedTexts
from batchspec.conformance.auditing.examples.coverage import Coverage
from batchspec.conformance.auditing.examples.index import RunIndex
from batchspec.conformance.auditing.examples.outcome import EpochOutcome
from batchspec.conformance.auditing.examples.weights import WeightJudge
from batchspec.conformance.auditing.findings import Findings
from batchspec.conformance.auditing.inspection import Inspector
from batchspec.conformance.auditing.kinds import Intent
from batchspec.conformance.auditing.loaders import Event, Mishap, check_batches, events_by_rank, is_function
from batchspec.conformance.auditing.report import Audit
from batchspec.conformance.auditing.schedule import Schedule
from batchspec.conformance.meaning import reading
from batchspec.conformance.meaning.decoding import Decoded, decode
from batchspec.conformance.meaning.faults import Undecodable
from batchspec.conformance.meaning.forms import Naming
from batchspec.spec import OptionError
from batchspec.spec.columns import IGNORE
from batchspec.spec.options.checks import check_integer

_BY_CHANCE = 1e-3


def audit(
    batches: Iterable[Any] | Callable[..., Iterable[Any]],
    examples: Iterable[Any] | None = None,
    *,
    max_length: int | None = None,
    intended: Iterable[str] | str | None = None,
    world_size: int = 1,
    epochs: int = 1,
    accumulation: int | None = None,
    keys: Mapping[str, str] | Sequence[str] | None = None,
    ignore_index: int = IGNORE,
) -> Audit:
    """Judge what a model would learn from any batches.

    Args:
        batches: A DataLoader, or any iterable of batches. Or a function that makes one, and takes any of ``rank``,
            ``world_size`` and ``epoch`` by keyword.
        examples: The tokenized examples that each epoch should hold once. With them, the audit also finds what was
            lost, repeated or cut, and judges pairs, weights and other columns.
        max_length: The most tokens that a row may have. In a batch of one flat row, it bounds each document.
        intended: What the batches are meant to do, such as ``["split", "drop_last"]``. Anything else is then a fault.
        world_size: How many ranks to run, each in a process of its own.
        epochs: How many epochs to read.
        accumulation: How many of a rank's batches make a step. With a function, it is 1 by default.
        keys: The usual name for each of your own keys, or the names of a tuple's items.
        ignore_index: The label of a token that is no target.
    """
    if max_length is not None:
        max_length = check_integer("max_length", max_length, "TRUNC-3")
    world_size, epochs = check_integer("world_size", world_size, None), check_integer("epochs", epochs, None)
    if accumulation is not None or is_function(batches):
        accumulation = check_integer("accumulation", 1 if accumulation is None else accumulation, None)
    if isinstance(keys, str) or not isinstance(keys, Mapping | Sequence | None):
        raise OptionError(
            f"keys is {keys!r}. Give a dict from your names to the usual ones, or a tuple of names."
        )
    check_batches(batches, world_size, epochs)
    naming = Naming(keys, check_integer("ignore_index", ignore_index, None, low=-(2**63)))
    findings = Findings(Intent(intended))
    # The examples are read first, since a collator may change them.
    corpus = None if examples is None else ExpectedTexts(examples, naming)
    auditor = _Auditor(corpus, findings, Schedule(findings, world_size, accumulation), max_length, epochs)
    with events_by_rank(batches, naming, world_size, epochs, findings) as ranks:
        for epoch in range(epochs):
            auditor.read_epoch(epoch, ranks)
    return auditor.result()


class _Auditor:
    def __init__(
        self,
        corpus: ExpectedTexts | None,
        findings: Findings,
        schedule: Schedule,
        max_length: int | None,
        epochs: int,
    ) -> None:
        self._corpus, self._findings, self._schedule = corpus, findings, schedule
        self._max_length, self._epochs = max_length, epochs
        has_labels = corpus is not None and bool(corpus.labelled.any())
        self._inspector = Inspector(findings, max_length, corpus is not None, has_labels)
        if corpus is not None:
            self._index, self._weights = RunIndex(corpus), WeightJudge(corpus, findings)
        self._batches = self._tokens = self._targets = 0
        self._keys: dict[str, None] = {}
        self._left_out: list[frozenset[int]] = []

    def read_epoch(self, epoch: int, ranks: list[Iterator[Event]]) -> None:
        findings, tokens_before = self._findings, self._tokens
        divides = findings.intent.allows(kinds.PARTED)
        coverage = None if self._corpus is None else Coverage(self._corpus, self._index, divides)
        for rank, events in enumerate(ranks):
            names = [f"epoch {epoch}"] * (self._epochs > 1) + [f"rank {rank}"] * (len(ranks) > 1)
            number = 0
            while (event := next(events)) is not None:
                findings.where = ", ".join([*names, f"batch {number}"]).capitalize()
                if isinstance(event, Mishap):
                    findings.add(event.kind, f"{findings.where}: {event.detail}.")
                    if event.kind is not kinds.UNDECODABLE:
                        continue
                self._schedule.add(
                    rank, [] if isinstance(event, Mishap) else self._judge(event, coverage, rank)
                )
                number, self._batches, findings.batch = number + 1, self._batches + 1, findings.batch + 1
        prefix = f"Epoch {epoch}. " if self._epochs > 1 else ""
        self._schedule.end_epoch(epoch, prefix, coverage is not None, kinds.RAISED not in findings.seen)
        is_all_read = kinds.UNDECODABLE not in findings.seen and kinds.RAISED not in findings.seen
        if self._tokens == tokens_before:
            if is_all_read:
                findings.add(kinds.EMPTY, prefix.strip())
            if coverage is not None:
                findings.note("What became of the examples, since no batch could be read.")
        elif coverage is not None:
            coverage.settle()
            outcome = EpochOutcome(coverage, findings, self._max_length, prefix)
            outcome.judge_repeats()
            outcome.judge_targets()
            if is_all_read:
                self._left_out.append(outcome.judge_losses(self._schedule.step))
            else:
                findings.note("What was lost or cut, since not every batch could be read.")

    def _judge(self, batch: dict[str, Any], coverage: Coverage | None, rank: int) -> list[Decoded]:
        try:
            parts = [decode(part) for part in reading.parts_of(batch)]
            for decoded in parts:
                self._tokens += len(decoded.tokens)
                self._targets += int(np.count_nonzero(decoded.predicts))
                self._inspector.inspect(decoded)
            if coverage is not None and any(len(decoded.tokens) for decoded in parts):
                BatchComparison(batch, parts, coverage, self._findings).judge(self._weights, rank)
        except Undecodable as error:
            self._findings.add(kinds.UNDECODABLE, f"{self._findings.where}: {error}.")
            return []
        self._keys |= {key: None for key, value in batch.items() if value is not None}
        return parts

    def result(self) -> Audit:
        self._inspector.finish()
        self._judge_leftovers()
        self._note_what_is_open()
        findings = self._findings
        return Audit(
            self._batches, self._tokens, self._targets, findings.by_cause(), list(findings.not_judged)
        )

    def _judge_leftovers(self) -> None:
        if self._corpus is None or len(self._left_out) < 2 or len(set(self._left_out)) > 1:
            return
        left_out = self._left_out[0]
        chance = math.comb(int(self._corpus.examples.max(initial=0)) + 1, len(left_out)) ** (
            len(self._left_out) - 1
        )
        if chance > 1 / _BY_CHANCE and self._findings.intent.allows(kinds.LAST_STEP):
            self._findings.add(
                kinds.SAME_LEFTOVER, f"Example {min(left_out)} is in no epoch.", examples=left_out
            )

    def _note_what_is_open(self) -> None:
        corpus, note = self._corpus, self._findings.note
        shared = {} if corpus is None else corpus.other_keys
        plain = {key: key.removeprefix("chosen_").removeprefix("rejected_") for key in self._keys}
        if unread := [
            key for key in self._keys if plain[key] not in reading.UNDERSTOOD and key not in shared
        ]:
            note(
                f"The batches' {', '.join(unread)}: no example has such a key. If it has another name there, pass keys."
            )
        if self._max_length is None:
            note("Whether rows pass a limit. Pass max_length.")
        if corpus is None:
            note("What was lost, repeated, cut or joined, and pairs and weights. Pass the examples.")
            return
        dropped = [
            key for key, holds_numbers in sorted(shared.items()) if holds_numbers and key not in self._keys
        ]
        if dropped := [key for key in dropped if key != "example_weight"]:
            note(f"The examples' {', '.join(dropped)}: no batch has such a key.")
        if corpus.packed:
            note("What packing lost or cut: the examples are packed already. Pass those from before it.")
        elif corpus.lengths.max(initial=0) == self._max_length:
            note("Whether the examples were cut before: the longest has just max_length tokens.")
        if not corpus.labelled.all():
            note("Which tokens should be targets: the examples have no labels and no completion_mask.")
