"""Where each of a batch's signals says that documents begin."""

from typing import NamedTuple

import numpy as np

from batchspec.conformance.meaning import faults, reading
from batchspec.conformance.meaning.faults import Fault, Kind
from batchspec.conformance.meaning.reading import Array, BatchColumn, Sheet, as_array


class Signal(NamedTuple):
    """One key's word on the tokens that are not masked as padding.

    Attributes:
        begins: Whether each begins a document.
        if_missed: What it means if this signal lacks a boundary that another has.
        leaks: Whether each lies in a segment that this signal also joins to a distant one.
    """

    key: str
    begins: Array
    if_missed: Kind = faults.DISAGREEMENT
    leaks: Array | None = None


def changes(values: Array) -> Array:
    """Whether each value differs from the one before. The first does."""
    changed = np.ones(len(values), bool)
    changed[1:] = values[1:] != values[:-1]
    return changed


def from_segment_ids(column: BatchColumn, places: Array, rows: Array) -> Signal:
    """Tokens of a row with the same id see each other, so an id must not come back."""
    ids = column.values[places].astype(np.int64)
    begins = changes(ids) | changes(rows)
    first = np.flatnonzero(begins)
    order = np.lexsort((ids[first], rows[first]))
    comes_back = np.zeros(len(first), bool)
    comes_back[order] = ~(changes(ids[first][order]) | changes(rows[first][order]))
    leaks = comes_back[np.cumsum(begins) - 1] if comes_back.any() else None
    return Signal(column.key, begins, leaks=leaks)


def from_offsets(sheet: Sheet, key: str, places: Array, found: list[Fault]) -> Signal:
    """Offsets or lengths: for each row, for the rows laid end to end, or for their tokens without the padding."""
    lists = sheet.lists(key)
    if key.startswith("cu_") and (given_type := reading.type_name(sheet.batch[key])) not in ("", "int32"):
        found.append(Fault(faults.WIDE_OFFSETS, 0, detail=f"{key} is {given_type}"))
    room = sheet.size // len(lists)
    marks = np.zeros(sheet.size + 1, bool)
    longest = 0
    for number, given in enumerate(lists):
        offsets = np.append(0, np.cumsum(given)) if key in reading.LENGTHS else _without_filler(given)
        lengths = np.diff(offsets)
        if not len(offsets) or offsets[0] != 0 or (lengths < 0).any() or offsets[-1] > room:
            detail = f"{key} does not rise from 0 to the number of tokens"
            found.append(Fault(faults.DISAGREEMENT, number * room, detail=detail))
            return Signal(key, changes(places // sheet.width))
        longest = max(longest, int(lengths.max(initial=0)))
        marks[number * room + offsets] = True
    _check_longest(sheet, key, longest, found)

    if len(lists) == 1 and offsets[-1] == len(places):
        segments = np.cumsum(marks[: len(places)])
    else:
        segments = np.cumsum(marks[:-1])[places]
    begins, rows = changes(segments), places // sheet.width
    runs_into_row = changes(rows) & ~begins
    # What lies past the last offset is attended by nothing, which suits only padding.
    beyond = np.zeros(len(places), bool)
    if len(lists) == 1 and offsets[-1] != len(places):
        beyond = places >= offsets[-1]
    if beyond.any() and key in ("cu_seq_lens_q", "cu_seq_lens_k"):  # Their kernels leave the rest unwritten.
        found.append(Fault(faults.DISAGREEMENT, int(offsets[-1]), detail=f"{key} ends before the batch does"))
    if (runs_into_row & ~beyond).any():
        place = int(places[runs_into_row.argmax()])
        found.append(Fault(faults.LEAK, place, detail=f"{key} runs from one row into the next"))
    return Signal(key, begins | beyond)


def _without_filler(offsets: Array) -> Array:
    """Offsets may be filled up with -1."""
    filler = np.logical_and.accumulate(offsets[::-1] == -1).sum()
    return offsets[: len(offsets) - filler]


def _check_longest(sheet: Sheet, key: str, longest: int, found: list[Fault]) -> None:
    if key in reading.OFFSETS:
        for name in sheet.present(reading.LONGEST):
            if as_array(name, sheet.batch[name]).max(initial=0) < longest:
                found.append(Fault(faults.DISAGREEMENT, 0, detail=f"{name} is below the longest segment"))


def read_positions(sheet: Sheet) -> BatchColumn | None:
    """Of four planes of positions, the first is the text's. Three planes do not count tokens, and are left out."""
    for key in sheet.present(reading.POSITIONS):
        positions = as_array(key, sheet.batch[key])
        if positions.shape == (3, sheet.rows, sheet.width):
            return None
        return sheet.column(
            key, positions[0] if positions.shape == (4, sheet.rows, sheet.width) else positions
        )
    return None


def read_signals(
    sheet: Sheet, places: Array, mask: BatchColumn | None, positions: BatchColumn | None, found: list[Fault]
) -> list[Signal]:
    """Every signal but a dense mask. Faults in a signal's own form are added to `found`."""
    rows = places // max(sheet.width, 1)
    signals = [from_segment_ids(column, places, rows) for column in sheet.columns(reading.SEGMENT_IDS)]
    for key in sheet.present(reading.OFFSETS + reading.LENGTHS):
        signals.append(from_offsets(sheet, key, places, found))
    if positions is not None:
        signals.append(Signal(positions.key, positions.values[places] == 0, faults.POSITIONS))
    if mask is not None and mask.values.max(initial=0) > 1:
        signals.append(from_segment_ids(mask, places, rows))
    elif mask is not None and not sheet.present(("segment_ids", "document_ids", "doc_lens")):
        # transformers looks for no boundaries beside such a mask. Models that read those keys do.
        signals.append(Signal(mask.key, changes(rows), faults.FLAT_MASK))
    return signals
