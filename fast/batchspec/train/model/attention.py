"""The calls for packed batches: making a model compute them segment by segment, and checking that it does."""

import warnings
from typing import Literal, TypeVar, get_args

import torch
from transformers import PreTrainedModel

from batchspec.spec import BatchSpecWarning, OptionError
from batchspec.spec.options.checks import check_integer
from batchspec.train.model.check.isolation import Isolation, describe_failure, judge_packing
from batchspec.train.model.check.probes import Prober, probing
from batchspec.train.model.finding import find_backbones, find_model, has_weights
from batchspec.train.model.gate import gate_of, opening, refusal
from batchspec.train.model.layers.interface import DENSE, own_attention, refuse_indexer
from batchspec.train.model.layers.recurrence import find_mixers
from batchspec.train.model.layout import Unservable
from batchspec.train.model.lengths import Extent
from batchspec.train.upstream.transformers import check_model_names

AnyModel = TypeVar("AnyModel", bound=torch.nn.Module)
AttentionChoice = Literal["auto", "model"]
ATTENTIONS: tuple[str, ...] = get_args(AttentionChoice)


def use_attention(model: AnyModel, *, max_length: int | None = None) -> AnyModel:
    """Make a model compute packed and padding-free batches segment by segment, and return it.

    A token then costs the same in a row of any length. On CUDA in half precision, torch's ``varlen_attn`` does
    the work. Recurrent and convolutional layers begin anew with each segment. Padded batches, ``generate`` and the
    saved model stay as they were, and so does a model that has only FlashAttention or FlexAttention.

    The model is checked now, and again at its first packed batch on another kind of device or in another
    precision. If its weights are not in place yet, only then.

    Args:
        model: A transformers causal language model, or a wrapper of one such as PEFT's.
        max_length: The widest row that it will get. It matters only to a model that changes past some length,
            such as one with longrope.

    Raises:
        OptionError: If a packed document would not get the logits that it has alone. The model is left as it was.
    """
    extent, inner = _checked_extent(max_length), find_model(model)
    if needs_layout(inner):
        try:
            _pack(inner, extent, Prober(inner, model, inner.device) if has_weights(inner) else None)
        except Unservable as error:
            raise refusal(inner, error.reason, branches=False) from None
    return model


def check_model(model: torch.nn.Module, *, max_length: int | None = None) -> Isolation:
    """Run packed and padding-free batches through a loaded causal language model, as it is configured.

    It needs no tokenizer, and leaves the model's mode, its gradients and the random generators as they were. Call it
    under the autocast that training will use.

    Args:
        model: A transformers model, or a wrapper of one such as PEFT's.
        max_length: The widest row that it will get. By default, any that its configuration allows.
    """
    extent, inner = _checked_extent(max_length), find_model(model)
    if not has_weights(inner):
        raise OptionError(
            f"{type(inner).__name__} has weights that are empty or on the meta device, so it cannot be run. "
            "Load them first. In a trainer, batchspec waits for them by itself."
        )
    return _judge_as_it_is(Prober(inner, model, inner.device), extent)


def choose_attention(prober: Prober, extent: Extent, attention: str, way_out: str) -> None:
    """Turn attention by segment on where it is right, and refuse a model that mixes packed documents.

    Args:
        prober: The model, under the conditions of training.
        extent: The batches that it will get.
        attention: One of `ATTENTIONS`.
        way_out: What a refusal advises.
    """
    check_model_names()
    model, why_not = prober.model, None
    if packs(model) or (attention == "auto" and needs_layout(model)):
        try:
            _pack(model, extent, prober)
            return
        except Unservable as error:
            why_not = error.reason
        if (gate := gate_of(model)) is not None:
            gate.extent = None
            gate.remove_if_unused()

    verdict = _judge_as_it_is(prober, extent)
    if not verdict:
        if why_not is not None and why_not not in verdict.message:
            way_out = f"It cannot attend by segment either: {why_not}. {way_out}"
        elif why_not is None and needs_layout(model):
            way_out = f"Leave attention='model' out, so that batchspec can keep them apart. {way_out}"
        raise OptionError(f"{verdict.message} {way_out}", "COLL-7")
    if why_not is not None:
        warnings.warn(
            f"{type(model).__name__} cannot attend by segment: {why_not}. It trains rightly with its own "
            f"{own_attention(model)} attention, which is slower on long rows. "
            "Pass attention='model' to choose that without this warning.",
            BatchSpecWarning,
            stacklevel=2,
        )


def serve_trees(prober: Prober, extent: Extent) -> None:
    """Have a model compute packed trees, or raise `Unservable` and leave it as it was."""
    check_model_names()
    with opening(prober.model) as gate:
        _pack(prober.model, extent, prober)
        gate.prove(prober, branches=True)


def packs(model: PreTrainedModel) -> bool:
    """Whether the model computes packed batches by their layout."""
    gate = gate_of(model)
    return gate is not None and gate.extent is not None


def _checked_extent(max_length: int | None) -> Extent:
    check_model_names()
    return Extent.of_rows(None if max_length is None else check_integer("max_length", max_length, None))


def needs_layout(model: PreTrainedModel) -> bool:
    """False if all that mixes the model's tokens is an attention which already skips other segments."""
    return not _attends_sparsely(model) or bool(find_mixers(find_backbones(model)[-1]))


def _attends_sparsely(model: PreTrainedModel) -> bool:
    return "flash" in own_attention(model) or own_attention(model) == "flex_attention"


def _pack(model: PreTrainedModel, extent: Extent, prober: Prober | None) -> None:
    """Have a model compute packed batches by their layout, or raise `Unservable` and leave it as it was."""
    if own_attention(model) not in DENSE and not _attends_sparsely(model):
        raise Unservable(f"it has an attention of its own, {own_attention(model)!r}")
    if model.get_output_embeddings() is None and hasattr(model, "score"):
        raise Unservable("its head gives one value for a whole row, whatever the documents in it")
    with opening(model) as gate:
        gate.extent = extent
        if prober is not None:
            gate.prove(prober, branches=False)


def _judge_as_it_is(prober: Prober, extent: Extent) -> Isolation:
    model = prober.model
    attention = "attention by segment" if packs(model) else f"{own_attention(model)} attention"
    name = f"{type(model).__name__} with {attention}"
    try:
        refuse_indexer(model)
        with probing(model, prober.device):
            return judge_packing(prober, extent, name)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # A model that knows no boundaries can fail in any way on them.
        reason = error.reason if isinstance(error, Unservable) else describe_failure(model, error)
        return Isolation(False, 1.0, 1.0, f"{name} does not take packed batches: {reason}.")
