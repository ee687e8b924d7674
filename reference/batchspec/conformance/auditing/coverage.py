"""What became of the examples: lost, repeated, cut, joined, or trained on with other targets."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import fields

import numpy as np

from batchspec.conformance.auditing.corpus import GAP, ExpectedTexts
from batchspec.conformance.auditing.matching import Matcher, Placement, Served
from batchspec.conformance.auditing.report import Finding, counted
from batchspec.conformance.meaning import faults
from batchspec.conformance.meaning.faults import Kind
from batchspec.conformance.meaning.reading import Array
from batchspec.spec.columns import IGNORE

LOST = Kind(
    "lost",
    "PACK-2",
    "examples are in no batch",
    "data vanishes. It is meant only under drop_last, or on one of several ranks.",
)
REPEATED = Kind(
    "repeated", "PACK-2", "examples are served more than once", "some text counts double in each epoch."
)
CUT = Kind(
    "cut",
    "TRUNC-1",
    "examples lose tokens that fit",
    "the model never sees part of the text, often the answer.",
)
PIECES_LOST = Kind(
    "cut",
    "PACK-2",
    "examples that come in pieces lose some of them",
    "text vanishes. It is meant only under drop_last, on one of several ranks, or for a decomposition's tails.",
)
JOINED = Kind(
    "leak", "PACK-4", "documents see each other: examples are joined with no boundary", faults.LEAK.harm
)
FOREIGN = Kind(
    "foreign", "PACK-2", "batches hold text that is in no example", "the model learns text that nobody wrote."
)
EXTRA_TARGETS = Kind(
    "targets", "COLL-2", "tokens that the examples mask are targets", "the model learns to write prompts."
)
LOST_TARGETS = Kind(
    "targets", "COLL-2", "targets of the examples are masked", "part of each answer is never learnt."
)
OTHER_TARGETS = Kind("targets", "COLL-2", "targets are not the examples' labels")
NO_END = Kind(
    "targets", "COLL-1", "the last token of examples is no target", "the model never learns to stop."
)
NEVER_A_TARGET = Kind(
    "targets",
    "COLL-1",
    "one token is masked wherever it stands among targets, as when the pad token also ends a turn",
    "the model never learns to write it, and so never learns to stop there.",
)
CUT_AT_LIMIT = Kind("cut", "", "examples longer than max_length are cut")
DROPPED = Kind("lost", "", "examples that are longer than max_length, or have no target, are left out")
SPLIT = Kind("split", "", "examples are served in pieces")
ADDED = Kind("added", "", "documents have one or two tokens that their examples lack, such as an end token")

_ADDED_TOKENS = 2


def _ranges(starts: Array, lengths: Array) -> Array:
    """The integers of each range, one range after another."""
    return np.asarray(np.repeat(starts - np.cumsum(lengths) + lengths, lengths) + np.arange(lengths.sum()))


def _shown(values: Array) -> str:
    return f"[{', '.join(map(str, values[:10].tolist()))}{', ...' * (len(values) > 10)}]"


class Coverage:
    """The served documents, matched with the examples."""

    def __init__(self, corpus: ExpectedTexts, batches: list[Served], max_length: int | None) -> None:
        self._corpus, self._max_length = corpus, max_length
        joined = (np.concatenate([getattr(batch, own.name) for batch in batches]) for own in fields(Served))
        self._served = served = Served(*joined)
        matcher = Matcher(corpus, served)
        table = np.array(matcher.placements(), np.int64).reshape(-1, len(Placement._fields))
        is_placed = table[:, Placement._fields.index("place")] >= 0
        self._strange = dict(zip(Placement._fields, table[~is_placed].T))
        self._runs = runs = dict(zip(Placement._fields, table[is_placed].T))
        self._owners = np.searchsorted(corpus.starts, runs["place"], "right") - 1
        self._sources = _ranges(runs["start"], runs["length"])
        self._places = _ranges(runs["place"], runs["length"])
        self._times = np.bincount(self._places[~served.beyond[self._sources]], minlength=len(corpus.tokens))
        self._present = self._times > 0
        self._present[self._places] = True
        if matcher.splits:
            self._settle()

    def _settle(self) -> None:
        """Short pieces of like texts, such as of a system prompt, may take each other's places, or find none.

        Their tokens are moved to the places that lack such tokens.
        """
        tokens, runs, times = self._corpus.tokens, self._runs, self._times
        missing = np.flatnonzero(~self._present & (tokens != GAP))
        owners = np.searchsorted(self._corpus.starts, missing, "right") - 1
        missing = missing[self._per_text(self._present)[owners] > 0]
        lacking = Counter(tokens[missing].tolist())
        movable = Counter(np.delete(self._served.tokens, self._sources).tolist())

        is_piece = (runs["certain"] == 0) & (runs["length"] < self._corpus.lengths[self._owners])
        doubtful = np.zeros(len(tokens), bool)
        doubtful[self._places[np.repeat(is_piece, runs["length"])]] = True
        twice = np.flatnonzero(doubtful & (times > 1))
        surplus = Counter(tokens[twice].repeat(times[twice] - 1).tolist())
        if surplus <= lacking:
            times[twice] = 1
            movable += surplus

        sources = _ranges(self._strange["start"], self._strange["length"])
        if Counter(self._served.tokens[sources].tolist()) <= lacking:
            self._strange = {name: values[:0] for name, values in self._strange.items()}
        for place, token in zip(missing.tolist(), tokens[missing].tolist()):
            if movable[token] > 0:
                movable[token] -= 1
                self._present[place] = True

    def findings(self) -> Iterator[Finding]:
        yield from self._joins()
        yield from self._strange_text()
        yield from self._targets()
        yield from self._counts()

    def _per_text(self, flags: Array) -> Array:
        starts = self._corpus.starts
        return np.add.reduceat(flags, starts, dtype=np.int64) if len(starts) else np.zeros(0, np.int64)

    def _about(self, kind: Kind, texts: Array, case: str) -> Finding:
        examples = np.unique(self._corpus.examples[texts]).tolist()
        extent = counted(len(examples), "example")
        harm = kind.harm if kind.rule else ""
        return Finding(kind.name, kind.rule, kind.message, extent, case, harm, bool(kind.rule), examples)

    def _where(self, document: int) -> str:
        return f"Batch {self._served.batches[document]}, row {self._served.rows[document]}"

    def _joins(self) -> Iterator[Finding]:
        clear = self._runs["clear"] != 0
        order = np.argsort(self._runs["start"][clear])
        documents, owners = self._runs["document"][clear][order], self._owners[clear][order]
        joins = np.flatnonzero((documents[1:] == documents[:-1]) & (owners[1:] != owners[:-1]))
        if len(joins):
            before, after = self._corpus.examples[owners[joins[0] : joins[0] + 2]]
            case = f"{self._where(documents[joins[0]])}: example {after} goes on from example {before}."
            yield self._about(JOINED, owners[joins + 1], case)

    def _strange_text(self) -> Iterator[Finding]:
        """Runs that are in no example: padding if they repeat one id."""
        runs, served = self._strange, self._served
        sources, documents = (
            _ranges(runs["start"], runs["length"]),
            np.repeat(runs["document"], runs["length"]),
        )
        order = np.argsort(sources)
        sources, documents = sources[order], documents[order]
        numbers, firsts, sizes = np.unique(documents, return_index=True, return_counts=True)
        if not len(numbers):
            return
        tokens = served.tokens[sources]
        one_id = np.minimum.reduceat(tokens, firsts) == np.maximum.reduceat(tokens, firsts)
        trained = np.logical_or.reduceat((served.labels[sources] != IGNORE) & served.judged[sources], firsts)
        is_padding = one_id & (sizes > 1) & trained
        for kind, chosen in (
            (faults.PADDING_TARGET, is_padding),
            (FOREIGN, ~is_padding & (sizes > _ADDED_TOKENS)),
            (ADDED, ~is_padding & (sizes <= _ADDED_TOKENS)),
        ):
            if chosen.any():
                at = chosen.argmax()
                case = f"{self._where(numbers[at])}: {_shown(tokens[firsts[at] : firsts[at] + sizes[at]])}"
                extent, harm = counted(int(chosen.sum()), "document"), kind.harm if kind.rule else ""
                yield Finding(kind.name, kind.rule, kind.message, extent, case, harm, bool(kind.rule))

    def _targets(self) -> Iterator[Finding]:
        """Where an example has no labels, the collator may choose them, but should not mask just the end."""
        corpus, runs = self._corpus, self._runs
        judged = np.repeat(runs["certain"] != 0, runs["length"]) & self._served.judged[self._sources]
        judged[np.cumsum(runs["length"]) - runs["length"]] = False  # A run's first token has no context.
        owners = np.repeat(self._owners, runs["length"])
        wanted, given = corpus.labels[self._places], self._served.labels[self._sources]
        differs = judged & (wanted != given)
        masked, labelled = given == IGNORE, corpus.labelled[owners]
        is_last = self._places == (corpus.starts + corpus.lengths - 1)[owners]
        lost_end = differs & masked & is_last & ~np.roll(masked, 1)
        is_target = judged & ~masked
        is_lone = differs & masked & ~labelled & np.roll(is_target, 1) & np.roll(is_target, -1)
        if is_lone.any():
            is_lone &= ~np.isin(wanted, given[is_target])
        for kind, chosen in (
            (EXTRA_TARGETS, differs & (wanted == IGNORE)),
            (NO_END, lost_end),
            (NEVER_A_TARGET, is_lone),
            (LOST_TARGETS, differs & masked & labelled & ~lost_end),
            (OTHER_TARGETS, differs & ~masked & (wanted != IGNORE)),
        ):
            if chosen.any():
                at = int(chosen.argmax())
                case = (
                    f"Example {corpus.examples[owners[at]]}, token {self._places[at] - corpus.starts[owners[at]]}: "
                    f"the label is {given[at]}, and should be {wanted[at]}."
                )
                yield self._about(kind, owners[chosen], case)

    def _counts(self) -> Iterator[Finding]:
        corpus, limit, times, present = self._corpus, self._max_length, self._times, self._present
        kept, repeated = self._per_text(present), self._per_text(times > 1)
        is_target = corpus.labels != IGNORE
        is_target[corpus.starts] = False
        teaches = self._per_text(is_target) > 0
        too_long = np.zeros(len(kept), bool) if limit is None else corpus.lengths > limit
        is_cut = (kept > 0) & (kept < corpus.lengths)
        at_limit = too_long & (abs(kept - (limit or 0)) <= _ADDED_TOKENS)
        pieces = np.bincount(self._owners, minlength=len(kept))
        cut = CUT._replace(message="examples are cut, and no max_length was given") if limit is None else CUT
        loader_divides = bool(((pieces > 1) & (repeated == 0)).any())
        in_pieces = (pieces > 1) | loader_divides
        for kind, chosen in (
            (REPEATED, repeated > 0),
            (LOST, (kept == 0) & teaches & ~too_long),
            (cut, is_cut & ~at_limit & ~in_pieces),
            (PIECES_LOST, is_cut & ~at_limit & in_pieces),
            (CUT_AT_LIMIT, is_cut & at_limit),
            (DROPPED, (kept == 0) & (too_long | ~teaches)),
            (SPLIT, (pieces > 1) & (repeated == 0) & ~is_cut),
        ):
            if chosen.any():
                text = int(chosen.argmax())
                span = slice(corpus.starts[text], corpus.starts[text] + corpus.lengths[text])
                case = f"Example {corpus.examples[text]}, {_shown(corpus.tokens[span])}: "
                case += f"{kept[text]:,} of its {counted(int(corpus.lengths[text]), 'token')} are served"
                case += f", up to {times[span].max()} times." if kind is REPEATED else "."
                yield self._about(kind, np.flatnonzero(chosen), case)
