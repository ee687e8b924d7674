"""A batch's documents in the form in which they are compared with the examples."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from batchspec.conformance.auditing.examples.corpus import GAP, HIGHEST_ID, ExpectedTexts
from batchspec.conformance.meaning import reading
from batchspec.conformance.meaning.boundaries import changes
from batchspec.conformance.meaning.decoding import Decoded
from batchspec.conformance.meaning.faults import Undecodable
from batchspec.conformance.meaning.forms import widened
from batchspec.conformance.meaning.reading import Array, as_array, type_name
from batchspec.spec.columns import IGNORE

_ROUNDING = {"bfloat16": 2**-7, "float16": 2**-10}


class ServedColumn(NamedTuple):
    """A column's value for each served token, NaN where it means nothing, and how far rounding may move it."""

    values: Array
    tolerance: float


@dataclass
class Served:
    """Documents laid end to end. A target past a document's end counts as one more token of it.

    Attributes:
        labels: The label that each token was predicted as.
        weights: The weight of that target.
        label_places: Where that label stands in the batch. In a tree, several documents may have the same.
        lengths: Each document's tokens.
        cores: Those that are surely no padding. The rest are one repeated id, and no targets.
        open_ends: Whether its last token is only such a target.
        rows: Its row in the batch.
        slots: Its number among the batch's examples or sides of pairs, or -1 for padding.
        slot_count: How many such numbers there are.
        labelled: Whether the batch names its targets.
        weighted: Whether it has weights.
        shared: Whether each token's label is also another document's. None outside trees.
    """

    tokens: Array
    labels: Array
    weights: Array
    label_places: Array
    lengths: Array
    cores: Array
    open_ends: Array
    rows: Array
    slots: Array
    slot_count: int
    labelled: bool
    weighted: bool
    shared: Array | None = None
    columns: dict[str, ServedColumn] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.starts = np.cumsum(self.lengths) - self.lengths
        self.data = self.tokens.tobytes()

    def find_shared(self) -> None:
        is_target = self.labels != IGNORE
        uses = np.bincount(self.label_places[is_target], minlength=self.label_places.max(initial=0) + 1)
        self.shared = is_target & (uses[self.label_places] > 1)


def served_in(parts: Sequence[Decoded]) -> Served:
    """Where each side of the pairs has keys of its own, the rejected documents follow the chosen ones."""
    first, *others = map(_of_part, parts)
    for other in others:
        other.slots = np.where(other.slots < 0, -1, other.slots + first.slot_count)
        other.label_places = other.label_places + parts[0].sheet.size
        joined: dict[str, Any] = {
            key: np.append(values, getattr(other, key))
            for key, values in vars(first).items()
            if isinstance(values, np.ndarray) and key != "starts"
        }
        first = replace(first, **joined, slot_count=first.slot_count + other.slot_count)
    return first


def _of_part(decoded: Decoded) -> Served:
    starts, ends = decoded.offsets[:-1], decoded.offsets[1:]
    cores, is_open = ends - starts, decoded.predicts[ends - 1]
    if len(starts) and (not decoded.masked or decoded.dense):
        after = np.arange(1, len(decoded.tokens) + 1)
        last_run = np.maximum.reduceat((after - 1) * (changes(decoded.tokens) | decoded.begins), starts)
        last_target = np.maximum.reduceat((after + 1) * decoded.predicts * decoded.labelled, starts)
        cores = np.where(is_open, cores, np.maximum(last_run, last_target) - starts)
    rows = decoded.places[starts] // max(decoded.sheet.width, 1)
    slots, slot_count = _slots(decoded, rows, cores > 0)
    tokens = _with_open_ends(decoded, decoded.tokens, decoded.targets)
    return Served(
        tokens=np.where(tokens < 0, HIGHEST_ID, tokens).clip(GAP, HIGHEST_ID).astype(np.int32),
        labels=_as_predicted(decoded, decoded.targets, IGNORE).clip(IGNORE, HIGHEST_ID).astype(np.int32),
        weights=_as_predicted(decoded, decoded.weights, 0),
        label_places=_as_predicted(decoded, decoded.target_places, 0),
        lengths=ends - starts + is_open,
        cores=cores + is_open,
        open_ends=is_open,
        rows=rows,
        slots=slots,
        slot_count=slot_count,
        labelled=decoded.labelled,
        weighted=bool(decoded.sheet.present(reading.WEIGHTS)),
    )


def _with_open_ends(decoded: Decoded, values: Array, last_values: Array) -> Array:
    """The values, with that of `last_values` put after each last token that has a target."""
    lasts = decoded.offsets[1:] - 1
    lasts = lasts[decoded.predicts[lasts]]
    return np.insert(values, lasts + 1, last_values[lasts]) if len(lasts) else values


def _as_predicted(decoded: Decoded, values: Array, first: float) -> Array:
    """Values that stand at the predicting tokens, moved to the tokens that they predict."""
    moved = np.roll(values, 1)
    moved[decoded.offsets[:-1]] = first
    return _with_open_ends(decoded, moved, values)


def _slots(decoded: Decoded, rows: Array, is_real: Array) -> tuple[Array, int]:
    sheet = decoded.sheet
    if len(rows) and (sides := sheet.first(["side_ids"])) is not None:
        slots = np.maximum.reduceat(sides.values[decoded.places].astype(np.int64), decoded.offsets[:-1])
        pairs = sheet.batch.get("num_pairs")
        return slots, int(slots.max()) + 1 if pairs is None else 2 * int(as_array("num_pairs", pairs).sum())
    if changes(rows[is_real]).all():
        return np.where(is_real, rows, -1), sheet.rows
    return np.where(is_real, np.cumsum(is_real) - 1, -1), int(is_real.sum())


def read_column(
    key: str, batch: Mapping[str, Any], parts: Sequence[Decoded], served: Served, corpus: ExpectedTexts
) -> ServedColumn:
    """A column that the examples have too. Raises Undecodable where its shape fits nothing."""
    given = as_array(key, batch[key])
    values, sheet = given.astype(np.float64), parts[0].sheet
    tolerance = _ROUNDING.get(type_name(batch[key]), 1e-6) if given.dtype.kind == "f" else 0.0
    if (
        key in corpus.example_columns
        and (by_document := _for_each_document(values, served, sheet)) is not None
    ):
        return ServedColumn(np.repeat(by_document, served.lengths), tolerance)
    is_known = key in corpus.token_columns or key in corpus.example_columns
    values = widened(np.atleast_2d(values), sheet.width, np.nan)
    if len(parts) > 1 or not is_known or values.shape != (sheet.rows, sheet.width):
        raise Undecodable(f"its shape, {given.shape}, cannot be matched with the examples' values")

    # Floats, and an example's one value, are of use only in the loss, and so stand where the labels do.
    decoded, values = parts[0], values.reshape(-1)
    if given.dtype.kind == "f" or key not in corpus.token_columns:
        in_loss = np.where(np.isnan(values), np.inf, values)[served.label_places]
        return ServedColumn(np.where(served.labels != IGNORE, in_loss, np.nan), tolerance)
    at_tokens = values[decoded.places]
    if len(served.starts) > len(decoded.offsets) - 1:
        raise Undecodable("it lies in a tree whose documents end inside one another")
    return ServedColumn(_with_open_ends(decoded, at_tokens, np.full(len(at_tokens), np.nan)), tolerance)


def _for_each_document(values: Array, served: Served, sheet: reading.Sheet) -> Array | None:
    """One value for each slot, pair or document, or a row of values for each row's documents."""
    slots, count = served.slots, served.slot_count
    if (
        values.ndim == 2
        and len(values) == sheet.rows
        and count != sheet.rows
        and values.shape[1] < sheet.width
    ):
        real = np.flatnonzero(slots >= 0)
        in_row = np.arange(len(real)) - np.searchsorted(served.rows[real], served.rows[real])
        if in_row.max(initial=0) >= values.shape[1]:
            return None
        by_document = np.full(len(slots), np.nan)
        by_document[real] = values[served.rows[real], in_row]
        return by_document
    if values.size != len(np.atleast_1d(values)) or not values.size:
        return None
    values = values.reshape(-1)
    if len(values) == count or 2 * len(values) == count:
        return np.where(slots < 0, np.nan, values[slots % len(values)])
    return values if len(values) == len(slots) else None


def shared_keys(batch: Collection[str], corpus: ExpectedTexts) -> list[str]:
    return [key for key in batch if key in corpus.other_keys and key not in reading.UNDERSTOOD]
