"""Why a step's gradient is not that of its documents: the boundaries, the denominator, or the labels.

Each token shows two things. Its last hidden state says whether it saw what it sees alone. The gradient by that state
says which target it was trained on, and by which factor: under a cross-entropy, the two gradients point the same way.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from batchspec.conformance.meaning import faults
from batchspec.conformance.meaning.faults import Kind
from batchspec.conformance.meaning.reading import Array

NOISE_FACTOR = 6
"""A difference counts if it is so many times what rounding makes."""

_LEAST_STATE_ERROR = 2e-5
_LEAST_SPREAD, _MOST_SPREAD = 2e-5, 1e-3

_DENOMINATOR_HARM = "targets do not count the same, and the result depends on how they fall into batches."
MODEL_LEAK = Kind("leak", "COLL-6", "documents see each other in the model", faults.LEAK.harm)
CONTEXT = Kind(
    "context",
    "COLL-7",
    "documents are computed otherwise than alone: they see padding or later tokens, or have other positions",
    faults.LEAK.harm,
)
SCALE = Kind(
    "denominator",
    "",
    "the loss is not divided by the number of targets",
    "the gradient has another size than it should, so that clipping and the logged loss are off.",
)
BATCH_MEANS = Kind("denominator", "", "the loss is a mean of the micro-batches' means", _DENOMINATOR_HARM)
RANK_MEANS = Kind("denominator", "", "the loss is a mean of the ranks' means", _DENOMINATOR_HARM)
BATCH_SCALES = Kind(
    "denominator", "", "each micro-batch's loss has a denominator of its own", _DENOMINATOR_HARM
)
ROW_MEANS = Kind("denominator", "", "the loss is a mean of the rows' means", _DENOMINATOR_HARM)
DOCUMENT_MEANS = Kind(
    "denominator",
    "",
    "the loss is a mean of the documents' means",
    "a target of a long answer counts less than one of a short answer. If that is meant, state it in loss_weights.",
)
UNWEIGHTED = Kind(
    "weights", "COLL-19", "the loss ignores the batches' weights", "every target counts the same."
)
MISWEIGHTED = Kind(
    "weights",
    "COLL-19",
    "the loss gives targets the weights of others, or changes them",
    "some targets count more than was meant, and others less.",
)
UNTRAINED = Kind(
    "targets", "COLL-2", "targets of the batches get no gradient", "part of the data is never learnt."
)
OVERTRAINED = Kind(
    "targets",
    "COLL-2",
    "places that the batches give no target are trained",
    "the model learns to write prompts, padding, or the next document.",
)
UNSHIFTED = Kind(
    "shifted", "COLL-2", "each token is trained to predict itself", "the model learns to copy its input."
)
SHIFTED_TWICE = Kind("shifted", "COLL-2", "the labels are shifted twice", "the model learns to skip a token.")
BACKWARD = Kind(
    "backward",
    "",
    "the loss is right, but its gradient does not reach the weights whole",
    "part of the model, or of each step's data, is not trained.",
)


@dataclass
class Evidence:
    """For each place of the step's batches, on all ranks.

    Attributes:
        where: Its rank, batch, row and column.
        documents: A number for its document, or -1 if it is in none that has targets.
        is_first: Whether that document opens its batch, and so has nothing before it.
        weights: The weight of the target that it should predict.
        losses: That target's loss.
        states, gradients: Each has the trainer's, those of the documents alone, and those again with other rounding.
    """

    where: Array
    documents: Array
    is_first: Array
    weights: Array
    losses: Array
    states: Array
    gradients: Array

    def place(self, chosen: Array) -> str:
        rank, batch, row, column = self.where[chosen.argmax()].tolist()
        return f"{f'Rank {rank}, batch' if self.where[:, 0].any() else 'Batch'} {batch}, row {row}, column {column}"

    def groups(self, level: int) -> Array:
        """A number for each rank (1), micro-batch (2) or row (3)."""
        return np.unique(self.where[:, :level], axis=0, return_inverse=True)[1].reshape(-1)


class Cause(NamedTuple):
    kind: Kind
    case: str


class NotJudged(Exception):
    """The step cannot be judged. The message says why."""


def _norms(values: Array) -> Array:
    return np.asarray(np.linalg.norm(values, axis=-1))


def _mean_square(values: Array) -> float:
    return float(np.sqrt(np.mean(np.square(values)))) if len(values) else 0.0


def _factors(given: Array, wanted: Array) -> tuple[Array, Array]:
    """The multiple of each wanted gradient that is nearest to the given one, and the share of that which is left."""
    tiny = np.finfo(np.float64).tiny
    factors = (given * wanted).sum(axis=1) / (np.square(wanted).sum(axis=1) + tiny)
    return factors, _norms(given - factors[:, None] * wanted) / (_norms(given) + tiny)


def wrong_context(evidence: Evidence) -> Cause | None:
    given, alone, again = evidence.states
    known, sizes = evidence.documents >= 0, _norms(alone).clip(1e-30)
    errors, noise = (
        _norms(given - alone) / sizes * known,
        _mean_square((_norms(again - alone) / sizes)[known]),
    )
    tolerance = max(_LEAST_STATE_ERROR, NOISE_FACTOR * noise)
    first, later = (
        _mean_square(errors[known & chosen]) for chosen in (evidence.is_first, ~evidence.is_first)
    )
    if first > max(tolerance, _MOST_SPREAD):
        kind, worst = CONTEXT, first
    elif later > max(tolerance, NOISE_FACTOR * first):
        worst, opens_row = later, _opens_row(evidence)
        is_in_rows = _mean_square(errors[known & ~opens_row]) > tolerance
        kind = MODEL_LEAK if is_in_rows else CONTEXT
    else:
        return None
    is_off = errors >= worst * 0.999
    distance = f"{errors[is_off.argmax()]:.2g} from that of its document alone"
    return Cause(kind, f"{evidence.place(is_off)}: the hidden state is {distance}.")


def _opens_row(evidence: Evidence) -> Array:
    """Whether each place's document is the first of its row."""
    rows, documents = evidence.groups(3), evidence.documents
    firsts = np.full(rows.max() + 1, documents.max() + 1)
    np.minimum.at(firsts, rows[documents >= 0], documents[documents >= 0])
    return np.asarray(documents == firsts[rows])


class LossReading:
    """What the gradients by the hidden states say of the trainer's loss, once the states themselves are right."""

    def __init__(self, evidence: Evidence, loss: float, error: float, rounding: float) -> None:
        self._evidence, self._loss, self._error = evidence, loss, error
        given, alone, again = evidence.gradients
        self._given, self._is_trained = given, _norms(given) > 0
        # A target that the model is sure of has too little gradient to show a direction.
        sizes = _norms(alone) / evidence.weights.clip(1e-30)
        self._is_target = (evidence.weights != 0) & (sizes >= 0.05 * np.median(sizes[evidence.weights != 0]))
        self._both = both = self._is_target & self._is_trained
        self._factors, self._rests = _factors(given[both], alone[both])
        factors, rests = _factors(again[both], alone[both])
        allowed = max(min(_MOST_SPREAD, error / 50), _LEAST_SPREAD, 3 * rounding)
        self._spread = max(allowed, NOISE_FACTOR * _mean_square(factors - 1))
        self._rest = max(allowed, NOISE_FACTOR * _mean_square(rests))

    def cause(self, with_labels_moved: Callable[[int], Array]) -> Cause:
        """`with_labels_moved` gives the gradients of the documents alone, if each token predicted one so much later."""
        evidence, is_trained = self._evidence, self._is_trained
        if _mean_square(self._rests) > self._rest:
            for kind, distance in ((UNSHIFTED, 0), (SHIFTED_TWICE, 2)):
                moved = with_labels_moved(distance)
                both = is_trained & (_norms(moved) > 0)
                if both.any() and np.median(_factors(self._given[both], moved[both])[1]) <= self._rest:
                    return Cause(kind, f"{evidence.place(both)}, and the places after it.")
            raise NotJudged(self._no_cross_entropy("its gradients point another way"))
        untrained, overtrained = self._is_target & ~is_trained, is_trained & (evidence.weights == 0)
        denominator = self._denominator()
        if denominator is not None and denominator.kind is MISWEIGHTED:
            return denominator
        for kind, chosen in ((OVERTRAINED, overtrained), (UNTRAINED, untrained)):
            if chosen.any():
                return Cause(kind, f"{evidence.place(chosen)}, and {int(chosen.sum()) - 1:,} more.")
        if denominator is not None:
            return denominator
        if abs(self._loss / self._right_loss - 1) <= max(self._error / 100, self._spread / 100):
            return Cause(
                BACKWARD, "A value is detached, or gradients are cleared or changed after a micro-batch."
            )
        raise NotJudged(self._no_cross_entropy("it has a further term"))

    def _no_cross_entropy(self, how: str) -> str:
        return f"the loss is no plain cross-entropy: {how}. The step's gradient is {self._error:.2g} from that of one"

    @property
    def _right_loss(self) -> float:
        return float(np.average(self._evidence.losses, weights=self._evidence.weights))

    def _is_even(self, factors: Array, groups: Array | None = None) -> bool:
        """Whether the factors are positive, and equal within each group."""
        groups = np.zeros(len(factors), np.int64) if groups is None else groups
        means = (np.bincount(groups, factors) / np.bincount(groups).clip(1))[groups]
        return bool((means > 0).all()) and _mean_square(factors / means - 1) <= self._spread

    def _denominator(self) -> Cause | None:
        evidence, both, factors = self._evidence, self._both, self._factors
        if not both.any():
            return None
        total, batches = evidence.weights.sum(), evidence.groups(2)[both]
        extent = f"Targets count from {factors.min():.3g} to {factors.max():.3g} times what they should."
        if self._is_even(factors):
            scale = float(factors.mean())
            if abs(scale - 1) <= max(_LEAST_SPREAD, min(self._spread, self._error / 2)):
                return None
            self._check_loss_is_linear()
            return Cause(
                SCALE, f"The sum is divided by {total / scale:.6g}, and the targets weigh {total:.6g}."
            )
        levels = (
            (RANK_MEANS, evidence.groups(1)),
            (BATCH_MEANS, evidence.groups(2)),
            (ROW_MEANS, evidence.groups(3)),
            (DOCUMENT_MEANS, evidence.documents + 1),
        )
        for kind, groups in levels:
            shares = factors * np.bincount(groups, evidence.weights)[groups][both]
            if kind in (RANK_MEANS, BATCH_MEANS):
                fits = self._is_even(shares)
            else:
                fits = self._is_even(shares, batches) and not self._is_even(factors, batches)
            if fits:
                return Cause(kind, extent)
        if self._is_even(factors, batches):
            self._check_loss_is_linear()
            return Cause(BATCH_SCALES, extent)
        if self._is_even(factors * evidence.weights[both], batches):
            return Cause(UNWEIGHTED, extent)
        if self._misapplies_weights(batches):
            return Cause(MISWEIGHTED, extent)
        raise NotJudged(self._no_cross_entropy("it weighs the targets in a way of its own"))

    def _misapplies_weights(self, batches: Array) -> bool:
        """Whether the loss has the batches' own weights, but those of a neighbour, of other targets, or changed."""
        weights, both = self._evidence.weights, self._both
        applied = self._factors * weights[both]
        for neighbours in (np.roll(weights, distance)[both] for distance in (1, -1)):
            if neighbours.all() and self._is_even(applied / neighbours, batches):
                return True
        values, groups = np.unique(weights[both], return_inverse=True)
        if not 1 < len(values) <= len(applied) / 3:
            return False
        scaled = applied * values.max() / applied.max()
        nearest = values[np.searchsorted((values[1:] + values[:-1]) / 2, scaled)]
        return self._is_even(scaled / nearest) or self._is_even(applied, groups)

    def _check_loss_is_linear(self) -> None:
        """A function of the mean loss, such as its square, also scales all targets alike."""
        evidence, both = self._evidence, self._both
        if (self._is_trained != (evidence.weights != 0)).any():
            return
        batches = evidence.groups(2)
        factors = (
            np.bincount(batches[both], self._factors, batches.max() + 1)
            / np.bincount(batches[both], minlength=batches.max() + 1).clip(1)
        )[batches]
        scaled = float(np.average(evidence.losses * factors, weights=evidence.weights))
        count = int(evidence.where[:, 1].max()) + 1
        possible = np.array([scaled, scaled * count, self._right_loss])
        if not (np.abs(self._loss / possible - 1) <= max(self._spread, _MOST_SPREAD)).any():
            raise NotJudged(self._no_cross_entropy("it is some function of one, or has a further term"))
