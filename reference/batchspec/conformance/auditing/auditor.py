"""One pass over a DataLoader."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchspec.conformance.auditing.corpus import ExpectedTexts
from batchspec.conformance.auditing.coverage import Coverage
from batchspec.conformance.auditing.matching import Served, served_in
from batchspec.conformance.auditing.report import Audit, Finding, counted
from batchspec.conformance.meaning import faults, reading
from batchspec.conformance.meaning.decoding import Decoded, decode, longest_stretch
from batchspec.conformance.meaning.faults import Fault, Kind, Undecodable
from batchspec.conformance.meaning.reading import Array, Sheet, as_array, parts_of
from batchspec.spec import InputError
from batchspec.spec.options.checks import check_integer

TOO_LONG = Kind("too long", "TRUNC-2", "rows are longer than max_length")
SHIFTED = Kind(
    "shifted",
    "COLL-2",
    "labels are shifted already",
    "a model that shifts them again learns to skip a token. If yours does not, audit them as shift_labels.",
)
MISALIGNED = Kind(
    "misaligned", "COLL-2", "labels are not the tokens at their places", "the loss lands on the wrong tokens."
)
NO_TARGETS = Kind("no targets", "TRUNC-8", "batches have no target")
OVERWRITTEN = Kind(
    "overwritten",
    "COLL-13",
    "a batch changes when the next one is made",
    "a trainer that fetches ahead trains on one batch twice, and on another never.",
)
UNDECODABLE = Kind("undecodable", "", "batches cannot be decoded", "unknown: they were not judged.")
RAISED = Kind(
    "raised", "", "the loader raised an exception", "training stops there. Later batches were not judged."
)
EMPTY = Kind(
    "empty", "", "there are no tokens to judge", "unknown. An iterator that was used up gives no batches."
)

_SHIFTED_CROSSING = faults.CROSSING._replace(
    message="a shifted target is the next document's first token, or padding"
)
_SHOWN_KEYS = (
    *("labels", "completion_mask"),
    *(reading.SHIFTED_LABELS + reading.WEIGHTS + reading.POSITIONS + reading.MASKS + reading.SEGMENT_IDS),
)


def audit(
    batches: Iterable[Any], examples: Iterable[Any] | None = None, *, max_length: int | None = None
) -> Audit:
    """Judge what a model would learn from any batches.

    Args:
        batches: A DataLoader, or any iterable of dicts of lists, arrays or tensors. It is read once, to its end.
        examples: The tokenized examples that the batches should hold once each. With them, the audit also finds what
            was lost, repeated or cut.
        max_length: The most tokens that a row may have. In a batch of one flat row, it bounds each document.
    """
    if max_length is not None:
        max_length = check_integer("max_length", max_length, "TRUNC-3")
    if isinstance(batches, Mapping | str) or not (
        isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
    ):
        raise InputError(f"batches is a {type(batches).__name__}. Give a DataLoader, or a list of batches.")
    # The examples are read first, since a collator may change them.
    auditor = _Auditor(None if examples is None else ExpectedTexts(examples), max_length)
    for batch in auditor.fetch(batches):
        auditor.add(batch)
    return auditor.result()


@dataclass
class _Tally:
    """A kind of fault over all batches."""

    message: str
    case: str
    places: int = 0
    batches: int = 0
    last_batch: int = -1


def _excerpt(sheet: Sheet, place: int) -> list[str]:
    """The values around a place, in aligned columns."""
    row, column = divmod(place, sheet.width)
    columns = range(max(column - 4, 0), min(column + 4, sheet.width))
    table = {}
    for key in (sheet.ids.key, *sheet.present(_SHOWN_KEYS)):
        try:
            values = sheet.column(key).values[row * sheet.width :]
        except Undecodable:  # A dense mask, or planes of positions.
            continue
        table[key] = [
            f"{values[at]:.3g}" if values.dtype.kind == "f" else str(int(values[at])) for at in columns
        ]
    table[""] = ["^" * (at == column) for at in columns]
    key_width, width = max(map(len, table)), 1 + max(len(cell) for cells in table.values() for cell in cells)
    return [
        (key.ljust(key_width) + "".join(cell.rjust(width) for cell in cells)).rstrip()
        for key, cells in table.items()
    ]


class _Auditor:
    def __init__(self, corpus: ExpectedTexts | None, max_length: int | None) -> None:
        self._corpus, self._max_length = corpus, max_length
        self._batches = self._tokens = self._targets = 0
        self._tallies: dict[Kind, _Tally] = {}
        self._not_judged: dict[str, None] = {}
        self._served: list[Served] = []
        self._held: list[tuple[str, Any, Array]] = []
        self._open_ends = 0

    def fetch(self, batches: Iterable[Any]) -> Iterator[Any]:
        try:
            yield from batches
        except Exception as error:
            self._count(RAISED, f"Batch {self._batches}: {type(error).__name__}: {error}")

    def add(self, batch: Any) -> None:
        self._check_held()
        try:
            for part in parts_of(batch):
                self._judge(decode(part))
        except Undecodable as error:
            self._count(UNDECODABLE, f"Batch {self._batches}: {error}.")
        self._batches += 1

    def _count(self, kind: Kind, case: str, places: int = 0, message: str = "") -> None:
        tally = self._tallies.setdefault(kind, _Tally(message or kind.message, case))
        tally.places += places
        tally.batches += tally.last_batch != self._batches
        tally.last_batch = self._batches

    def _note(self, sentence: str) -> None:
        self._not_judged[sentence] = None

    def _check_held(self) -> None:
        """The last batch must be as it was, now that the next one is made."""
        for key, value, copy in self._held:
            if not np.array_equal(as_array(key, value), copy):
                self._count(OVERWRITTEN, f"Batch {self._batches - 1}: {key} changed.")
        self._held = []

    def _judge(self, decoded: Decoded) -> None:
        sheet, targets = decoded.sheet, int(np.count_nonzero(decoded.predicts))
        self._tokens += len(decoded.tokens)
        self._targets += targets
        for key in sheet.present((sheet.ids.key, "labels", *reading.POSITIONS)):
            self._held.append((key, sheet.batch[key], as_array(key, sheet.batch[key]).copy()))
        if not targets and decoded.labelled:
            self._count(NO_TARGETS, f"Batch {self._batches}, of shape {(sheet.rows, sheet.width)}.")
        self._check_targets(decoded)
        self._check_width(decoded)
        self._note_limits(decoded)
        for fault in decoded.faults:
            if fault.kind is faults.WINDOW:
                self._note(
                    "Whether the mask's sliding window is meant: some tokens see only part of their document."
                )
            else:
                case = "" if fault.kind in self._tallies else self._case(sheet, fault)
                self._count(fault.kind, case, fault.places, fault.message)
        if self._corpus is not None and len(decoded.tokens):
            self._served.append(served_in(decoded, self._batches))

    def _case(self, sheet: Sheet, fault: Fault) -> str:
        if not sheet.size:
            return f"Batch {self._batches}."
        row, column = divmod(fault.place, sheet.width)
        return "\n".join(
            [f"Batch {self._batches}, row {row}, column {column}:", *_excerpt(sheet, fault.place)]
        )

    def _check_targets(self, decoded: Decoded) -> None:
        """A target should be the next token. One past a document's end may be the next of a longer text."""
        sheet, ends = decoded.sheet, np.roll(decoded.begins, -1)
        inner = decoded.predicts & ~ends
        wrong = inner & (decoded.targets != np.roll(decoded.tokens, -1))
        if wrong.any():
            comparable = inner & ~np.roll(ends, -1)
            skipping = (decoded.targets == np.roll(decoded.tokens, -2))[comparable]
            if skipping.any() and skipping.all():
                decoded.report(SHIFTED, decoded.target_places[wrong])
            elif self._corpus is None or not self._corpus.labelled.any():
                decoded.report(MISALIGNED, decoded.target_places[wrong])
        open_ends = decoded.predicts & ends & ((decoded.places + 1) % max(sheet.width, 1) != 0)
        if open_ends.any():
            places = decoded.places[open_ends]
            self._open_ends += len(places)
            decoded.report(
                _SHIFTED_CROSSING, places[decoded.targets[open_ends] == sheet.ids.values[places + 1]]
            )

    def _check_width(self, decoded: Decoded) -> None:
        if self._max_length is None:
            return
        sheet = decoded.sheet
        flat = sheet.rows == 1 and bool(decoded.signals)
        if (longest := longest_stretch(decoded, flat)) > self._max_length:
            what = "a document" if flat else "each row, with its padding,"
            self._count(
                TOO_LONG, f"Batch {self._batches}: {what} has {longest:,} places, past {self._max_length:,}."
            )
        elif sheet.width > self._max_length:
            self._note(
                "The width of batches of one row. They were taken as padding-free, so max_length bounded each document."
            )

    def _note_limits(self, decoded: Decoded) -> None:
        sheet = decoded.sheet
        packed = len(decoded.offsets) - 1 > sheet.rows
        has_positions = bool(sheet.present(reading.POSITIONS))
        if not decoded.labelled:
            self._note(
                "The targets: batches have no labels, so every token but a document's first was taken as one."
            )
        if self._corpus is None and not decoded.masked:
            self._note("Whether padding is a target: no mask marks it. Pass the examples.")
        if packed and not decoded.dense:
            self._note("Whether the model honours the boundaries. Run batchspec check-model.")
            if has_positions and not decoded.masked and "use_cache" not in sheet.batch:
                self._note(
                    "Whether the model is called with use_cache=False. If not, transformers lets documents mix."
                )
        left_padded = len(decoded.places) > 0 and bool((decoded.places[decoded.begins] % sheet.width).any())
        if not has_positions and (packed or left_padded):
            self._note(
                "Positions: batches have none, so they were taken to count from each document's first token."
            )
        if has_positions and not set(decoded.signals) & set(reading.POSITIONS):
            self._note("Positions in three planes, which do not count tokens.")
        if sheet.present(["pixel_values"]):
            self._note("Whether images match their placeholders.")

    def result(self) -> Audit:
        if not self._tokens and not self._tallies:
            self._count(EMPTY, "")
        # A piece's last target equals the next piece's first token now and then, by chance.
        crossing = self._tallies.get(_SHIFTED_CROSSING)
        if crossing is not None and 2 * crossing.places <= self._open_ends:
            del self._tallies[_SHIFTED_CROSSING]
        findings = []
        for kind, tally in self._tallies.items():
            extent = f"In {counted(tally.batches, 'batch', 'batches')}"
            if tally.places:
                extent = f"{counted(tally.places, 'place')} in {counted(tally.batches, 'batch', 'batches')}"
            findings.append(Finding(kind.name, kind.rule, tally.message, extent, tally.case, kind.harm))
        findings += self._compare_with_examples()
        if self._max_length is None:
            self._note("Whether rows pass a limit. Pass max_length.")
        findings.sort(key=lambda finding: (not finding.harmful, finding.kind in ("no targets", "too long")))
        return Audit(self._batches, self._tokens, self._targets, findings, list(self._not_judged))

    def _compare_with_examples(self) -> list[Finding]:
        if self._corpus is None:
            self._note(
                "What was lost, repeated or cut, and documents joined with no boundary. Pass the examples."
            )
            return []
        if not self._served:
            self._note("What became of the examples, since no batch could be read.")
            return []
        findings = list(Coverage(self._corpus, self._served, self._max_length).findings())
        if self._corpus.packed:
            self._note(
                "What packing lost or cut: the examples are packed already. Pass those from before it."
            )
        elif self._corpus.lengths.max(initial=0) == self._max_length:
            self._note("Whether the examples were cut before: the longest has just max_length tokens.")
        if not self._corpus.labelled.all():
            self._note("Which tokens should be targets: the examples have no labels and no completion_mask.")
        if UNDECODABLE in self._tallies or RAISED in self._tallies:
            self._note("What was lost or cut, since not every batch could be read.")
            return [finding for finding in findings if finding.kind not in ("lost", "cut")]
        if SHIFTED in self._tallies:
            return [finding for finding in findings if finding.kind != "targets"]
        return findings
