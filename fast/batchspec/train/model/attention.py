"""Making a model attend segment by segment."""

import inspect
import warnings
from functools import partial
from typing import Any, Literal, TypeVar, get_args

import torch
from transformers import PreTrainedModel

from batchspec.spec import BatchSpecWarning, InputError, OptionError
from batchspec.spec.options.checks import check_integer
from batchspec.train.model import lengths
from batchspec.train.model.audit import Audit
from batchspec.train.model.boundaries import keep_apart, read_segments
from batchspec.train.model.finding import (
    PREFIX,
    Conditions,
    attention_name,
    find_backbones,
    find_model,
    has_weights,
    name_attention,
    probing,
)
from batchspec.train.model.interface import (
    AUDIT,
    REPLACEABLE,
    SEGMENTS,
    Unservable,
    empty_mask,
    is_empty_mask,
    refuse_settings,
)
from batchspec.train.model.isolation import check_isolation, first_line
from batchspec.train.model.lengths import Extent
from batchspec.train.model.probes import Prober
from batchspec.train.versions import check_versions

AnyModel = TypeVar("AnyModel", bound=torch.nn.Module)
AttentionChoice = Literal["auto", "model"]
ATTENTIONS: tuple[str, ...] = get_args(AttentionChoice)
_AUDIT_WIDTH = 160  # Wider than one tile of the kernel.


def use_attention(model: AnyModel, *, max_length: int | None = None) -> AnyModel:
    """Make packed and padding-free batches attend segment by segment, and return the model.

    A token then costs the same in a row of any length. On CUDA in half precision, torch's ``varlen_attn`` does
    the work. Padded batches, ``generate`` and the saved model stay as they were, and so does a model that has
    FlashAttention or FlexAttention.

    The model is checked now, and again at its first packed batch on another kind of device or in another
    precision. If its weights are not in place yet, only then.

    Args:
        model: A transformers causal language model, or a wrapper of one such as PEFT's.
        max_length: The widest row that it will get. It matters only to a model that changes past some length,
            such as one with longrope.

    Raises:
        OptionError: If a packed document would not get the logits that it has alone. The model is left as it was.
    """
    check_versions("transformers")
    if max_length is not None:
        max_length = check_integer("max_length", max_length, None)
    inner, extent = find_model(model), Extent.of_rows(max_length)
    if _attends_sparsely(inner):
        return model
    try:
        if has_weights(inner):
            _switch_and_prove(Prober(inner, model, inner.device), extent)
        else:
            _switch(inner, extent)
    except Unservable as error:
        raise _refusal(inner, error) from None
    return model


def choose_attention(prober: Prober, extent: Extent, attention: str, way_out: str) -> None:
    """Turn attention by segment on where it is right, and refuse a model that mixes packed documents.

    Args:
        prober: The model, under the conditions of training.
        extent: The batches that it will get.
        attention: One of `ATTENTIONS`.
        way_out: What a refusal advises.
    """
    model, why_not = prober.model, None
    if _is_switched(model) or (attention == "auto" and not _attends_sparsely(model)):
        try:
            _switch_and_prove(prober, extent)
            return
        except Unservable as error:
            why_not = error.reason
            _switch_back(model)

    verdict = check_isolation(prober, extent)
    if not verdict:
        raise OptionError(f"{verdict.message} {way_out}", "COLL-7")
    if why_not is not None:
        warnings.warn(
            f"{type(model).__name__} cannot attend by segment: {why_not}. It trains rightly with its own "
            f"{attention_name(model)} attention, which is slower on long rows. "
            "Pass attention='model' to choose that without this warning.",
            BatchSpecWarning,
            stacklevel=2,
        )


def _attends_sparsely(model: PreTrainedModel) -> bool:
    """Whether the model's own attention already skips what lies outside a segment."""
    return "flash" in attention_name(model) or attention_name(model) == "flex_attention"


def _switch_and_prove(prober: Prober, extent: Extent) -> None:
    """Switch a model to attention by segment, or raise `Unservable` and leave it as it was."""
    model = prober.model
    was_switched = _is_switched(model)
    entry = _switch(model, extent)
    extent_before, entry.extent = entry.extent, extent
    try:
        entry.prove(prober)
    except BaseException:
        entry.extent = extent_before
        if not was_switched:
            _switch_back(model)
        raise


def _is_switched(model: PreTrainedModel) -> bool:
    return hasattr(model, "batchspec_entry")


def _switch(model: PreTrainedModel, extent: Extent) -> "_Entry":
    own_name = attention_name(model).removeprefix(PREFIX)
    if own_name not in REPLACEABLE:
        raise Unservable(f"it has an attention of its own, {own_name!r}")
    refuse_settings(model)
    if model.get_output_embeddings() is None and hasattr(model, "score"):
        raise Unservable("its head gives one value for a whole row, whatever the documents in it")
    if not _is_switched(model):
        model.batchspec_entry = _Entry(model, extent)
    name_attention(model, PREFIX + own_name)
    entry: _Entry = model.batchspec_entry
    return entry


def _switch_back(model: PreTrainedModel) -> None:
    """Give a model its own attention again."""
    if not hasattr(model, "batchspec_sharer"):
        name_attention(model, attention_name(model).removeprefix(PREFIX))
    if _is_switched(model):
        for hook in model.batchspec_entry.hooks:
            hook.remove()
        del model.batchspec_entry


def _refusal(model: PreTrainedModel, error: Unservable) -> OptionError:
    return OptionError(
        f"{type(model).__name__} cannot attend by segment: {error.reason}. Leave use_attention out, and ask "
        "check_model whether its own attention keeps packed documents apart.",
        "COLL-7",
    )


class _Entry:
    """Stands before a model's backbone, and marks the packed batches that enter it."""

    def __init__(self, model: PreTrainedModel, extent: Extent) -> None:
        self.extent = extent
        self.proved: list[Conditions] = []
        self.proving = False
        config = model.config.get_text_config()
        self.heeds_place = lengths.place_threshold(config) is not None
        self.heeds_longest = lengths.position_threshold(config) is not None
        self.most_positions = lengths.longest_segment(config, Extent())
        self.hooks = []
        for backbone in find_backbones(model):
            names = list(inspect.signature(type(backbone).forward).parameters)[1:]
            self.hooks.append(
                backbone.register_forward_pre_hook(partial(self.enter, names), with_kwargs=True)
            )

    def enter(
        self, names: list[str], backbone: PreTrainedModel, arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        batch = dict(zip(names, arguments)) | options
        tokens = batch.get("inputs_embeds") if batch.get("input_ids") is None else batch["input_ids"]
        # An outer backbone may have marked the batch already, or the user may have chosen another attention.
        if tokens is None or is_empty_mask(batch.get("attention_mask")) or SEGMENTS in batch:
            return None
        if not attention_name(backbone).startswith(PREFIX):
            return None
        segments = read_segments(batch, tokens)
        if segments is None:
            changes = keep_apart(batch)
            return ((), batch | changes) if changes else None
        if not self.proving:
            self._refuse_unchecked_lengths(tokens.shape[1], segments.longest)
            if Conditions.of(backbone, tokens.device) not in self.proved:
                self._prove_in_place(names, backbone, tokens.device)
        return (), batch | {"attention_mask": empty_mask(tokens), "use_cache": False, SEGMENTS: segments}

    def _refuse_unchecked_lengths(self, width: int, longest: int) -> None:
        for heeded, what, length, bound in (
            (self.heeds_place, "row", width, self.extent.row),
            (self.heeds_longest, "segment", longest, self.extent.segment or self.most_positions),
        ):
            if heeded and bound is not None and length > bound:
                raise InputError(
                    f"a {what} has {length} tokens, but this model changes with length and was checked up to "
                    f"{bound}. Cut the batch, or call use_attention with a larger max_length.",
                    "COLL-7",
                )

    @torch.compiler.disable
    def _prove_in_place(self, names: list[str], backbone: PreTrainedModel, device: torch.device) -> None:
        """Check the backbone from inside its call, where FSDP and ZeRO have gathered the weights."""

        def forward(**batch: Any) -> Any:
            _, marked = self.enter(names, backbone, (), batch) or ((), batch)
            return backbone.forward(**marked)

        try:
            self.prove(Prober(backbone, forward, device))
        except Unservable as error:
            raise _refusal(backbone, error) from None

    def prove(self, prober: Prober) -> None:
        """Raise `Unservable` unless attention by segment is right for the model, under the present conditions."""
        self.proving = True
        try:
            _audit_layers(prober, self.extent)
            verdict = check_isolation(prober, self.extent, name="it")
        finally:
            self.proving = False
        if not verdict:
            raise Unservable(verdict.message.rstrip("."))
        self.proved.append(Conditions.of(prober.model, prober.device))


def _audit_layers(prober: Prober, extent: Extent) -> None:
    width = min(_AUDIT_WIDTH, lengths.longest_segment(prober.config, extent), extent.row or _AUDIT_WIDTH)
    width = max(width, 8)
    rows = [prober.document(length) for length in (width - 5, 2, 3)], [prober.document(width // 2)]
    audit = Audit()
    try:
        with probing(prober.model, prober.device):
            prober.run(prober.pack(*rows) | {AUDIT: audit}, [0])
    except (torch.OutOfMemoryError, Unservable):
        raise
    except Exception as error:  # A model that reads its mask can fail in any way on an empty one.
        raise Unservable(f"it fails on a packed batch that has no mask ({first_line(error)})") from error
    if audit.layers == 0:
        raise Unservable("its layers do not attend through transformers' AttentionInterface")
