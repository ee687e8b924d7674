"""What is wrong with a batch in itself, and what it leaves open."""

import numpy as np

from batchspec.conformance.auditing import kinds
from batchspec.conformance.auditing.findings import Findings
from batchspec.conformance.meaning import faults, reading
from batchspec.conformance.meaning.decoding import Decoded, longest_stretch
from batchspec.conformance.meaning.faults import Fault, Undecodable
from batchspec.conformance.meaning.reading import Sheet

_SHOWN_KEYS = (
    *("labels", "completion_mask"),
    *(reading.SHIFTED_LABELS + reading.WEIGHTS + reading.POSITIONS + reading.MASKS + reading.SEGMENT_IDS),
)


def excerpt(sheet: Sheet, place: int, where: str) -> str:
    """The values around a place, in aligned columns."""
    if not sheet.size:
        return f"{where}."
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
    lines = [
        (key.ljust(key_width) + "".join(cell.rjust(width) for cell in cells)).rstrip()
        for key, cells in table.items()
    ]
    return "\n".join([f"{where}, row {row}, column {column}:", *lines])


def label_faults(decoded: Decoded) -> list[Fault]:
    """A target should be the next token. One past a document's end may be the next of a longer text."""
    ends = np.roll(decoded.begins, -1)
    inner = decoded.predicts & ~ends
    wrong = inner & (decoded.targets != np.roll(decoded.tokens, -1))
    if not wrong.any():
        return []
    skipping = (decoded.targets == np.roll(decoded.tokens, -2))[inner & ~np.roll(ends, -1)]
    kind = kinds.SHIFTED if skipping.any() and skipping.all() else kinds.MISALIGNED
    return [Fault(kind, int(decoded.target_places[wrong.argmax()]), int(wrong.sum()))]


class Inspector:
    """`has_labels` says that examples with labels are given, which then decide what a target should be."""

    def __init__(
        self, findings: Findings, max_length: int | None, has_examples: bool, has_labels: bool
    ) -> None:
        self._findings, self._max_length = findings, max_length
        self._has_examples, self._has_labels = has_examples, has_labels
        self._open_ends = 0

    def inspect(self, decoded: Decoded) -> None:
        findings = self._findings
        decoded.faults += [
            own for own in label_faults(decoded) if own.kind is kinds.SHIFTED or not self._has_labels
        ]
        self._check_open_ends(decoded)
        self._check_width(decoded)
        self._note_limits(decoded)
        for fault in decoded.faults:
            if fault.kind is faults.WINDOW:
                findings.note(
                    "Whether the mask's sliding window is meant: some tokens see only part of their document."
                )
            else:
                case = (
                    "" if fault.kind in findings.seen else excerpt(decoded.sheet, fault.place, findings.where)
                )
                findings.add(fault.kind, case, places=fault.places, message=fault.message)

    def finish(self) -> None:
        """A piece's last target equals the next piece's first token now and then, by chance."""
        crossing = self._findings.seen.get(kinds.SHIFTED_CROSSING)
        if crossing is not None and 2 * crossing.places <= self._open_ends:
            del self._findings.seen[kinds.SHIFTED_CROSSING]

    def _check_open_ends(self, decoded: Decoded) -> None:
        sheet, lasts = decoded.sheet, decoded.offsets[1:] - 1
        lasts = lasts[decoded.predicts[lasts] & ((decoded.places[lasts] + 1) % max(sheet.width, 1) != 0)]
        places = decoded.places[lasts]
        self._open_ends += len(places)
        decoded.report(kinds.SHIFTED_CROSSING, places[decoded.targets[lasts] == sheet.ids.values[places + 1]])

    def _check_width(self, decoded: Decoded) -> None:
        if self._max_length is None:
            return
        sheet, findings = decoded.sheet, self._findings
        flat = sheet.rows == 1 and bool(decoded.signals)
        if (longest := longest_stretch(decoded, flat)) > self._max_length:
            what = "a document" if flat else "each row, with its padding,"
            findings.add(
                kinds.TOO_LONG, f"{findings.where}: {what} has {longest:,} places, past {self._max_length:,}."
            )
        elif sheet.width > self._max_length:
            findings.note(
                "The width of batches of one row. They were taken as padding-free, so max_length bounded each document."
            )

    def _note_limits(self, decoded: Decoded) -> None:
        sheet, note = decoded.sheet, self._findings.note
        packed = len(decoded.offsets) - 1 > sheet.rows
        has_positions = bool(sheet.present(reading.POSITIONS))
        if not decoded.labelled:
            note(
                "The targets: batches have no labels, so every token but a document's first was taken as one."
            )
        if not self._has_examples and not decoded.masked:
            note("Whether padding is a target: no mask marks it. Pass the examples.")
        if packed and not decoded.dense:
            note("Whether the model honours the boundaries. Run audit_step, or batchspec check-model.")
            if has_positions and not decoded.masked and "use_cache" not in sheet.batch:
                note(
                    "Whether the model is called with use_cache=False. If not, transformers lets documents mix."
                )
        left_padded = len(decoded.places) > 0 and bool((decoded.places[decoded.begins] % sheet.width).any())
        if not has_positions and (packed or left_padded):
            note(
                "Positions: batches have none, so they were taken to count from each document's first token."
            )
        if has_positions and not set(decoded.signals) & set(reading.POSITIONS):
            note("Positions in three planes, which do not count tokens.")
        if sheet.present(["pixel_values"]):
            note("Whether images match their placeholders.")
