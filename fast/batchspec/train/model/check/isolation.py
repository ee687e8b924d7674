"""The model check: whether a document gets what it has alone, in a packed batch or in a prefix tree.

Isolation is judged by gradients alone. A tolerance can only add a refusal, for a model that keeps documents apart and
still computes something else.
"""

import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from batchspec.fast.kernels import Ints
from batchspec.spec.shapes import Batch
from batchspec.train.model import lengths
from batchspec.train.model.check.leaks import gradient_at_strangers
from batchspec.train.model.check.probes import PADDING, Prober
from batchspec.train.model.finding import Conditions
from batchspec.train.model.layout import Unservable
from batchspec.train.model.lengths import Extent, Threshold
from batchspec.train.upstream.transformers import has_own_autocast

_BEFORE, _PROBE, _PREFIX = 9, 7, 17
_FILLER = 64
_AUDIT_WIDTH = 160  # Wider than one tile of the kernel.
_TOLERANCE, _HALF_TOLERANCE = 0.01, 0.5  # Half precision rounds differently at another shape.
# Past a length that the configuration names, a change is expected, and no rounding is assumed to explain it.
_PAST_A_THRESHOLD = 1e-4


@dataclass(frozen=True)
class Isolation:
    """The verdict on a model. It is true when the model isolates documents.

    Both figures are shares of what they would be with no boundary between a document and the one before it.

    Attributes:
        isolates: Whether a packed document gets the logits that it has alone.
        leak: The gradient from a document's outputs to its neighbours' embeddings. It must be exactly 0.
        drift: The change in its outputs from running it alone, from moving it to the end of a long row, or from
            putting a long document beside it. It catches positions that do not restart, and models that heed a
            row's length.
        message: The verdict in words.
    """

    isolates: bool
    leak: float
    drift: float
    message: str

    def __bool__(self) -> bool:
        return self.isolates


def describe_failure(model: torch.nn.Module, error: Exception) -> str:
    """Which of the model's layers has raised an error, and what that says."""
    modules = set(map(id, model.modules()))
    callers = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
    layer = next((caller for caller in reversed(callers) if id(caller) in modules), model)
    first_line = str(error).strip().partition("\n")[0].rstrip(".")
    return f"its {type(layer).__name__} fails on a batch that has boundaries and no mask ({first_line})"


def audit_batch(prober: Prober, extent: Extent, branches: bool) -> Batch:
    """The batch on which each layer is compared with its own definition."""
    width = min(_AUDIT_WIDTH, lengths.longest_segment(prober.config, extent), extent.row or _AUDIT_WIDTH)
    if not branches:
        width = max(width, 8)
        return prober.pack(
            [prober.document(length) for length in (width - 5, 2, 3)], [prober.document(width // 2)]
        )
    prompt = prober.document(max(2, width - _PROBE - 2 * PADDING))
    return prober.pad(
        [prompt, prober.document(_PROBE)],
        [prompt, prober.document(1)],
        [prompt[: len(prompt) // 3], prober.document(len(prompt) // 2)],
        [prompt[:2], prober.document(len(prompt))],
    )


def judge_packing(prober: Prober, extent: Extent, name: str, by_gradient: bool = True) -> Isolation:
    """The verdict on packed and padding-free batches of an extent. `name` is what its message calls the model."""
    probe, stranger = prober.document(_PROBE), prober.stranger(_BEFORE)
    rows = [probe, prober.stranger(2)], [stranger, probe]
    batches = [prober.pack(*rows, padding_free=padding_free) for padding_free in (False, True)]

    alone = _at_probe(prober, prober.plain(probe))
    full_effect = _at_probe(prober, prober.plain(stranger, probe)) - alone
    drift = max(share_of(_at_probe(prober, batch) - alone, full_effect) for batch in batches)
    for batch in batches if by_gradient else []:
        leak, layer = gradient_at_strangers(prober, batch)
        if leak:
            full_leak, _ = gradient_at_strangers(prober, prober.plain(stranger, probe))
            message = f"{name} lets packed documents see each other{_through(layer)}."
            return Isolation(False, leak / max(full_leak, leak), drift, message)
    if _embeddings_differ(prober.embed(batches[0]), prober.embed(prober.plain(probe))):
        return Isolation(
            False, 0.0, drift, f"{name} embeds a packed document at other positions than it has alone."
        )
    if drift > tolerance_of(prober):
        return Isolation(False, 0.0, drift, f"{name} gives a packed document other logits than it has alone.")

    width, longest = lengths.widest_row(prober.config, extent), lengths.longest_segment(prober.config, extent)
    by_length = (
        (_change_by_place, width, lengths.place_threshold, f"at the end of a row of {width:,} tokens"),
        (
            _change_by_neighbour,
            longest,
            lengths.position_threshold,
            f"beside a segment of {longest:,} tokens",
        ),
    )
    for measure, length, find_threshold, where in by_length:
        threshold: Threshold | None = find_threshold(prober.config)
        change = share_of(measure(prober, probe, length), full_effect)
        drift = max(drift, change)
        message = f"{name} gives a packed document other logits {where}"
        if threshold is not None and length > threshold.length and change > _PAST_A_THRESHOLD:
            fix = f"because of its {threshold.name}. Keep max_length at {threshold.length:,} or less"
            return Isolation(False, 0.0, drift, f"{message}, {fix}.")
        if change > tolerance_of(prober):
            return Isolation(False, 0.0, drift, f"{message}.")
    return Isolation(True, 0.0, drift, f"{name} isolates packed documents.")


def refuse_leaking_branches(prober: Prober) -> None:
    """Raise `Unservable` if a branch sees the one that lies between it and its prefix."""
    prefix = prober.document(_PREFIX)
    batch = prober.pad([prefix, prober.stranger(_PROBE)], [prefix, prober.document(_PROBE)])
    leak, layer = gradient_at_strangers(prober, batch)
    if leak:
        raise Unservable(f"it lets the branches of a prefix see each other{_through(layer)}")


def shares_rightly(prober: Prober, unshared: Callable[[], AbstractContextManager[None]], before: int) -> bool:
    """Whether a branch gets what it has in the padded batch, with `before` places of padding on the left."""
    prefix, sibling, probe = prober.document(_PREFIX), prober.stranger(_PROBE), prober.document(_PROBE)

    batch, other = (
        prober.pad([each, sibling], [each, probe], before=before)
        for each in (prefix, prober.document(_PREFIX))
    )
    places = -1, slice(-_PROBE - PADDING, -PADDING)
    with unshared():
        embedded, expected = prober.embed(batch), prober.run(batch)[places]
        full_effect = prober.run(other)[places] - expected
    if embedded is not None and _embeddings_differ(prober.embed(batch), embedded[:-PADDING]):
        return False
    return share_of(prober.run(batch)[places] - expected, full_effect) <= tolerance_of(prober)


def _embeddings_differ(actual: Tensor | None, expected: Tensor | None) -> bool:
    """At the probe, which comes last. No rounding has built up before the first block, so wrong positions show."""
    if actual is None or expected is None:
        return False
    return share_of(actual[-_PROBE:] - expected[-_PROBE:], expected[-_PROBE:]) > _TOLERANCE


def _through(layer: str | None) -> str:
    return "" if layer is None else f", through {layer}"


def tolerance_of(prober: Prober) -> float:
    is_half = has_own_autocast(prober.model) or Conditions.of(prober.model, prober.device).dtype.itemsize < 4
    return _HALF_TOLERANCE if is_half else _TOLERANCE


def _at_probe(prober: Prober, batch: Batch) -> Tensor:
    return prober.run(batch)[-1, -_PROBE:]


def _change_by_place(prober: Prober, probe: Ints, width: int) -> Tensor:
    """The probe at the end of a row, less the probe at its start. Short documents between them keep it cheap."""
    between = max(0, width - 2 * _PROBE)
    filler = min(_FILLER, lengths.most_positions(prober.config) or _FILLER)
    sizes = [min(filler, between - done) for done in range(0, between, filler)]
    [hidden] = prober.run(prober.pack([probe, *map(prober.document, sizes), probe]))
    return hidden[-_PROBE:] - hidden[:_PROBE]


def _change_by_neighbour(prober: Prober, probe: Ints, longest: int) -> Tensor:
    """The probe beside the last positions of a long segment, less the probe beside the first ones."""
    batch = prober.pack([prober.document(_BEFORE), probe])
    beside_short = _at_probe(prober, batch)
    positions = batch["position_ids"].clone()
    positions[0, :_BEFORE] += max(0, longest - _BEFORE)
    beside_long = _at_probe(prober, batch | {"position_ids": positions})
    prober.run(batch)  # Dynamic rotary embeddings keep their frequencies until a short batch.
    return beside_long - beside_short


def share_of(change: Tensor, full: Tensor) -> float:
    share = float(change.abs().mean() / full.abs().mean().clamp(min=1e-30))
    return share if np.isfinite(share) else 1.0
