"""Whether a model really keeps packed documents apart."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from batchspec.fast.kernels import Ints
from batchspec.spec import OptionError
from batchspec.spec.options.checks import check_integer
from batchspec.train.model import lengths
from batchspec.train.model.finding import Conditions, describe, find_model, has_weights, probing
from batchspec.train.model.interface import Unservable
from batchspec.train.model.lengths import Extent, Threshold
from batchspec.train.model.probes import Prober
from batchspec.train.versions import check_versions

_BEFORE, _PROBE = 9, 7
_PROBE_PLACES = range(-_PROBE, 0)
_FILLER = 64


class Tolerances(NamedTuple):
    """The largest changes that count as rounding. Half precision rounds differently at another shape."""

    leak: float
    drift: float


_FULL_PRECISION, _HALF_PRECISION = Tolerances(0.01, 0.01), Tolerances(0.1, 0.5)
# Past a length that the configuration names, a change is expected, and no rounding is assumed to explain it.
_PAST_A_THRESHOLD = 1e-4


@dataclass(frozen=True)
class Isolation:
    """The verdict on a model. It is true when the model isolates documents.

    Both figures are changes in a document's logits, as shares of the change that full attention to the document
    before it would make.

    Attributes:
        isolates: Whether a packed document gets the logits that it has alone.
        leak: The change when only the document before it is replaced. It is exactly 0 in most sound models, in any
            precision, because the shapes stay the same.
        drift: The change from running it alone, from moving it to the end of a long row, or from putting a long
            document beside it. It catches positions that do not restart, and models that heed a row's length.
        message: The verdict in words.
    """

    isolates: bool
    leak: float
    drift: float
    message: str

    def __bool__(self) -> bool:
        return self.isolates


def check_model(model: torch.nn.Module, *, max_length: int | None = None) -> Isolation:
    """Run packed and padding-free batches through a loaded causal language model, as it is configured.

    It needs no tokenizer, and leaves the model's mode and the random generators as they were. Call it under the
    autocast that training will use.

    Args:
        model: A transformers model, or a wrapper of one such as PEFT's.
        max_length: The widest row that it will get. By default, any that its configuration allows.
    """
    check_versions("transformers")
    if max_length is not None:
        max_length = check_integer("max_length", max_length, None)
    inner = find_model(model)
    if not has_weights(inner):
        raise OptionError(
            f"{type(inner).__name__} has weights that are empty or on the meta device, so it cannot be run. "
            "Load them first. In a trainer, batchspec waits for them by itself."
        )
    return check_isolation(Prober(inner, model, inner.device), Extent.of_rows(max_length))


def check_isolation(prober: Prober, extent: Extent, name: str | None = None) -> Isolation:
    """`check_model`, for batches of an extent. `name` is what the message calls the model."""
    name = name or describe(prober.model)
    try:
        with probing(prober.model, prober.device):
            return _judge(prober, extent, name)
    except (torch.OutOfMemoryError, Unservable):
        raise
    except (TypeError, ValueError, IndexError, RuntimeError, AssertionError) as error:
        return Isolation(False, 1.0, 1.0, f"{name} does not take packed batches: {first_line(error)}.")


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")


def tolerances_of(prober: Prober) -> Tolerances:
    # accelerate keeps the original forward when it puts autocast around a model's.
    has_autocast = hasattr(prober.model, "_original_forward")
    is_half = has_autocast or Conditions.of(prober.model, prober.device).dtype.itemsize < 4
    return _HALF_PRECISION if is_half else _FULL_PRECISION


def _judge(prober: Prober, extent: Extent, name: str) -> Isolation:
    tolerances = tolerances_of(prober)
    probe, first, second = prober.document(_PROBE), prober.document(_BEFORE), prober.document(_BEFORE)

    alone = prober.run(prober.plain(probe), _PROBE_PLACES)
    seeing_first = prober.run(prober.plain(first, probe), _PROBE_PLACES)
    seeing_second = prober.run(prober.plain(second, probe), _PROBE_PLACES)
    full_effect = seeing_first - alone
    leak = drift = 0.0
    for padding_free in (False, True):
        after_first = prober.run(
            prober.pack([probe], [first, probe], padding_free=padding_free), _PROBE_PLACES
        )
        after_second = prober.run(
            prober.pack([probe], [second, probe], padding_free=padding_free), _PROBE_PLACES
        )
        leak = max(leak, share_of(after_first - after_second, seeing_first - seeing_second))
        drift = max(drift, share_of(after_first - alone, full_effect))
    if leak > tolerances.leak:
        return Isolation(False, leak, drift, f"{name} lets packed documents see each other.")
    if drift > tolerances.drift:
        return Isolation(
            False, leak, drift, f"{name} gives a packed document other logits than it has alone."
        )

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
            return Isolation(False, leak, drift, f"{message}, {fix}.")
        if change > tolerances.drift:
            return Isolation(False, leak, drift, f"{message}.")
    return Isolation(True, leak, drift, f"{name} isolates packed documents.")


def _change_by_place(prober: Prober, probe: Ints, width: int) -> Tensor:
    """The probe at the end of a row, less the probe at its start. Short documents between them keep it cheap."""
    between = max(0, width - 2 * _PROBE)
    filler = min(_FILLER, getattr(prober.config, "max_position_embeddings", None) or _FILLER)
    sizes = [min(filler, between - done) for done in range(0, between, filler)]
    batch = prober.pack([probe, *map(prober.document, sizes), probe])
    at_start, at_end = prober.run(batch, [*range(_PROBE), *_PROBE_PLACES]).chunk(2)
    return at_end - at_start


def _change_by_neighbour(prober: Prober, probe: Ints, longest: int) -> Tensor:
    """The probe beside the last positions of a long segment, less the probe beside the first ones."""
    batch = prober.pack([prober.document(_BEFORE), probe])
    beside_short = prober.run(batch, _PROBE_PLACES)
    positions = batch["position_ids"].clone()
    positions[0, :_BEFORE] += max(0, longest - _BEFORE)
    beside_long = prober.run(batch | {"position_ids": positions}, _PROBE_PLACES)
    prober.run(batch, _PROBE_PLACES)  # Dynamic rotary embeddings keep their frequencies until a short batch.
    return beside_long - beside_short


def share_of(change: Tensor, full: Tensor) -> float:
    share = float(change.abs().mean() / full.abs().mean().clamp(min=1e-30))
    return share if np.isfinite(share) else 1.0
