"""A batch as documents: for each token, what it sees and what it is trained to predict."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, pairwise
from typing import Any

import numpy as np

from batchspec.conformance.meaning import faults, reading
from batchspec.conformance.meaning.boundaries import Signal, changes, read_positions, read_signals
from batchspec.conformance.meaning.faults import Fault, Kind
from batchspec.conformance.meaning.masks import DenseMask, read_masks, unfold
from batchspec.conformance.meaning.reading import Array, BatchColumn, Sheet
from batchspec.conformance.meaning.runs import read_runs
from batchspec.spec.columns import IGNORE


@dataclass
class Decoded:
    """Documents laid end to end. A token sees those before it in its document, and its position is their number.

    Where that is not so, `faults` says why. Padding that no mask marks stays in, as tokens that predict nothing.

    Attributes:
        places: Where each token stands in the batch, with the rows laid end to end.
        begins: Whether it begins a document.
        targets: The id that it is trained to predict, or -100.
        target_places: Where that label stands.
        weights: The weight of that target in the loss.
        labelled: Whether the batch names its targets. If not, every token but a document's first counts as one.
        masked: Whether a mask says what is padding.
        dense: Whether that mask has an entry for each pair of places.
        signals: The keys, other than a mask of 0 and 1, that can say where documents begin.
        branched: Whether documents share places, as the paths of a tree do.
    """

    sheet: Sheet
    places: Array
    begins: Array
    tokens: Array
    targets: Array
    target_places: Array
    weights: Array
    labelled: bool = True
    masked: bool = False
    dense: bool = False
    branched: bool = False
    signals: list[str] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)

    @cached_property
    def offsets(self) -> Array:
        """Where each document begins, and then the number of tokens."""
        return np.append(np.flatnonzero(self.begins), len(self.begins))

    @cached_property
    def predicts(self) -> Array:
        return np.asarray(self.targets != IGNORE)

    @cached_property
    def live(self) -> Array:
        """Whether each token is seen by one that predicts. Nothing is learnt from the others."""
        count = len(self.begins)
        next_predictor = np.minimum.accumulate(np.where(self.predicts, np.arange(count), count)[::-1])[::-1]
        return np.asarray(next_predictor < np.repeat(self.offsets[1:], np.diff(self.offsets)))

    def documents(self) -> Iterator[slice]:
        return (slice(start, end) for start, end in pairwise(self.offsets.tolist()))

    def report(self, kind: Kind, places: Array, detail: str = "") -> None:
        """Add a fault, if it has any places."""
        if len(places):
            self.faults.append(Fault(kind, int(places[0]), len(places), detail))


@dataclass
class Labels:
    """What a batch says of its targets, for each place.

    Attributes:
        unshifted: The labels that stand at their tokens.
        shifted: Those that stand at the tokens that predict them.
        implied: Whether `unshifted` are only the ids, so that a document's first one is no target.
    """

    unshifted: Array | None
    shifted: Array | None
    weights: Array
    implied: bool
    named: bool


def decode(batch: Any) -> Decoded:
    """Raises Undecodable where a key's shape or type makes no sense."""
    sheet = Sheet(batch)
    found: list[Fault] = []
    ids = _integers(sheet.ids, found, allowed=0)
    mask, dense = read_masks(sheet)
    real = np.ones(sheet.size, bool)
    if mask is not None:
        real &= mask.values != 0
    if dense is not None:
        real &= dense.real
    labels = _read_labels(sheet, ids, real, found)
    positions = read_positions(sheet)
    if positions is not None and positions.values.dtype.kind == "f" and sheet.size:
        found.append(Fault(faults.TYPES, 0, detail=f"{positions.key} is {positions.values.dtype}"))

    places = np.flatnonzero(real)
    signals = read_signals(sheet, places, mask, positions, found)
    keys = [signal.key for signal in signals if signal.if_missed is not faults.FLAT_MASK]
    begins = changes(places // max(sheet.width, 1))
    parents = None
    if sheet.present(reading.RUNS):
        parents, places, begins = read_runs(sheet, real, found)
        keys, signals = [*keys, "run_parents"], []
    elif dense is not None and _branches(dense, places):
        parents = dense.parents
        given = labels.unshifted if labels.shifted is None else labels.shifted
        paths = unfold(dense, places, np.asarray(given != IGNORE))
        places = np.fromiter(chain.from_iterable(paths), np.int64)
        begins = changes(np.repeat(np.arange(len(paths)), [len(path) for path in paths]))
        signals = []  # No list of boundaries can describe a tree.
    elif dense is not None:
        signals = [signal for signal in signals if signal.if_missed is not faults.FLAT_MASK]
        signals.append(Signal(dense.key, dense.parents[places] < 0, faults.LEAK))
    row_begins = begins
    for signal in signals:
        begins = begins | signal.begins

    decoded = _with_targets(sheet, ids, real, places, begins, labels, parents)
    decoded.branched = parents is not None
    decoded.faults += found
    decoded.masked, decoded.dense = mask is not None or dense is not None, dense is not None
    decoded.signals = keys if dense is None else [*keys, dense.key]
    _check_signals(decoded, signals, row_begins)
    if positions is not None:
        _check_positions(decoded, positions)
    if dense is not None:
        _check_dense(decoded, dense)
    elif sheet.batch.get("use_cache") is True:
        decoded.report(faults.CACHE, places[begins & ~row_begins & decoded.live])
    return decoded


def _integers(column: BatchColumn, found: list[Fault], allowed: int) -> Array:
    """A copy as int64. The only negative value that may occur is `allowed`."""
    if column.values.dtype.kind not in "iu" and len(column.values):
        found.append(Fault(faults.TYPES, 0, detail=f"{column.key} is {column.values.dtype}"))
    values = (np.nan_to_num(column.values) if column.values.dtype.kind == "f" else column.values).astype(
        np.int64
    )
    if (negative := (values < 0) & (values != allowed)).any():
        found.append(Fault(faults.TYPES, int(negative.argmax()), detail=f"{column.key} has a negative id"))
    return values


def _read_labels(sheet: Sheet, ids: Array, real: Array, found: list[Fault]) -> Labels:
    weights = np.ones(sheet.size)
    for column in sheet.columns(reading.WEIGHTS):
        weights = weights * column.values
        if not (finite := np.isfinite(column.values)).all():
            found.append(Fault(faults.TYPES, int(finite.argmin()), detail=f"{column.key} is not finite"))
    unshifted, shifted = (
        None if column is None else _integers(column, found, IGNORE)
        for column in (sheet.first(["labels"]), sheet.first(reading.SHIFTED_LABELS))
    )
    if shifted is not None:
        shifted[weights == 0] = IGNORE
        if unshifted is not None:
            unshifted[1:][weights[:-1] == 0] = IGNORE
        return Labels(unshifted, shifted, weights, implied=False, named=True)
    if unshifted is not None:
        return Labels(np.where(weights == 0, IGNORE, unshifted), None, weights, implied=False, named=True)

    choices = [column.values != 0 for column in sheet.columns(["completion_mask"])]
    choices += [column.values >= 0 for column in sheet.columns(["side_ids"])]
    chosen = choices[0] if choices else real
    if choices and (differs := choices[0] != choices[-1]).any():
        found.append(Fault(faults.DISAGREEMENT, int(differs.argmax()), detail="completion_mask and side_ids"))
    weighted = bool(sheet.present(reading.WEIGHTS))
    implied_labels = np.where(chosen & (weights != 0), ids, IGNORE)
    return Labels(implied_labels, None, weights, implied=not weighted, named=weighted or bool(choices))


def _branches(mask: DenseMask, places: Array) -> bool:
    parents = mask.parents[places[1:]]
    return bool(((parents >= 0) & (parents != places[:-1])).any())


def _with_targets(
    sheet: Sheet, ids: Array, real: Array, places: Array, begins: Array, labels: Labels, parents: Array | None
) -> Decoded:
    """A label is predicted from the place before it. With side_ids, it is from the last token that it sees.

    In a tree, a branch that begins with a copy of the next place's token has that place's target too.
    """
    following = np.roll(places, -1)
    continues = ~np.roll(begins, -1)
    if not sheet.present(["side_ids"]):
        if parents is not None:
            beside = np.minimum(places + 1, sheet.size - 1)
            following = np.where(
                (parents[beside] == places) & (ids[beside] == ids[following]), beside, following
            )
        continues &= following == places + 1
    elif len(places):  # A shared prefix is trained on once.
        continues &= np.isin(np.arange(len(places)), np.unique(following, return_index=True)[1])
    stray = np.zeros(sheet.size, bool)
    if labels.unshifted is not None:
        targets = np.where(continues, labels.unshifted[following], IGNORE)
        stray = labels.unshifted != IGNORE
        stray[following[continues]] = False
        stray[:: max(sheet.width, 1)] = False  # Nothing predicts a row's first label.

    disagreeing = np.zeros(len(places), bool)
    target_places = following
    if labels.shifted is not None:
        if labels.unshifted is not None:
            disagreeing = continues & (targets != labels.shifted[places])
        targets, target_places = labels.shifted[places], places
        if parents is not None:  # A target belongs to the branches that go on with it.
            goes_on = targets == ids[following]
            targets = np.where(~goes_on & np.isin(places, places[goes_on]), IGNORE, targets)
    weights = labels.weights[target_places]
    decoded = Decoded(sheet, places, begins, ids[places], targets, target_places, weights, labels.named)

    decoded.report(faults.DISAGREEMENT, places[disagreeing], "labels and the shifted labels")
    decoded.report(faults.PADDING_TARGET, np.flatnonzero(stray & ~real))
    if not labels.implied and stray.any():
        after_token = np.roll(real, 1)
        decoded.report(faults.CROSSING, np.flatnonzero(stray & real & after_token))
        decoded.report(faults.FROM_PADDING, np.flatnonzero(stray & real & ~after_token))
    if labels.shifted is not None:
        decoded.report(faults.FROM_PADDING, np.flatnonzero((labels.shifted != IGNORE) & ~real))
    return decoded


def _check_signals(decoded: Decoded, signals: list[Signal], row_begins: Array) -> None:
    """Each signal must have every boundary that a target lies behind."""
    for signal in signals:
        if signal.leaks is not None:
            leaking = signal.leaks & decoded.predicts
            decoded.report(faults.LEAK, decoded.places[leaking], f"{signal.key} gives two segments one id")
        missed = decoded.begins & ~signal.begins & ~row_begins
        if not missed.any():
            continue
        # Under this signal, a segment with no target may be the start of one that has.
        segments = np.cumsum(signal.begins | row_begins)
        last_predictor = np.full(segments[-1] + 1, -1)
        last_predictor[segments[decoded.predicts]] = np.flatnonzero(decoded.predicts)
        missed &= np.arange(len(segments)) <= last_predictor[segments]
        if missed.any():
            other = next(other.key for other in signals if other.begins[missed.argmax()])
            detail = f"{other} has a boundary that {signal.key} lacks"
            decoded.report(signal.if_missed, decoded.places[missed], detail)


def _check_positions(decoded: Decoded, positions: BatchColumn) -> None:
    counted = np.arange(len(decoded.places)) - np.repeat(decoded.offsets[:-1], np.diff(decoded.offsets))
    wrong = positions.values[decoded.places] != counted
    if wrong.any() and not any(fault.kind is faults.POSITIONS for fault in decoded.faults):
        decoded.report(faults.POSITIONS, decoded.places[wrong & decoded.live])


def _check_dense(decoded: Decoded, mask: DenseMask) -> None:
    """A token may look ahead only within its document, and not at a target: so do prompts and images in some models."""
    width, live = decoded.sheet.width, decoded.places[decoded.live]
    decoded.report(faults.NO_KEY, np.flatnonzero(mask.blind), f"in {mask.key}")
    decoded.report(faults.LEAK, live[mask.sees_more[live]], f"through {mask.key}")
    decoded.report(faults.WINDOW, live[mask.sees_less[live]])
    is_target = np.zeros(decoded.sheet.size + 1, bool)
    is_target[decoded.places[decoded.predicts] + 1] = True
    looking_ahead = []
    for document in decoded.documents():
        queries = decoded.places[document][decoded.live[document]]
        if len(queries):
            row = queries[0] // width
            forbidden = np.ones(width, bool)
            forbidden[decoded.places[document] % width] = is_target[decoded.places[document]]
            ahead = np.arange(width) > (queries % width)[:, None]
            looking_ahead += queries[
                (mask.sees[row, queries % width] & ahead & forbidden).any(axis=1)
            ].tolist()
    decoded.report(faults.FUTURE, np.array(looking_ahead, np.int64))


def longest_stretch(decoded: Decoded, flat: bool) -> int:
    """What ``max_length`` bounds: the width, or, in a flat batch, the longest document and the highest position."""
    if not flat:
        return decoded.sheet.width
    longest = int(np.diff(decoded.offsets).max(initial=0))
    positions = read_positions(decoded.sheet)
    return longest if positions is None else max(longest, int(positions.values.max(initial=-1)) + 1)
