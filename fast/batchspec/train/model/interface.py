"""The mask function and the attention function that batchspec registers with transformers.

A packed batch enters the backbone with an empty ``attention_mask``. For that, the mask function gives each kind
of layer an empty mask whose shape holds its window, and the attention function then attends by segment. Any other
batch goes to the model's own functions, unchanged.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from batchspec.spec import OptionError
from batchspec.train.model.boundaries import Segments
from batchspec.train.model.finding import PREFIX, attention_name
from batchspec.train.model.kernels import Attention, attend

REPLACEABLE = ("sdpa", "eager")
"""The attentions that reach a packed row through a dense mask."""

SEGMENTS = "batchspec_segments"
"""The keyword under which a batch's `Segments` travel to the layers, also when checkpointing runs them again."""

AUDIT = "batchspec_audit"
"""The keyword of a function that each layer reports to, during the model check."""

MaskFunction = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
_OTHER_PATTERN = "its mask is neither causal nor a sliding window (it may attend in chunks, or both ways)"
_ATTENTIONS, _MASKS = AttentionInterface(), AttentionMaskInterface()


class Unservable(OptionError):
    """The model does something in its attention that attention by segment does not.

    Attributes:
        reason: What that is, to follow the model's name.
    """

    def __init__(self, reason: str) -> None:
        super().__init__(
            f"the model cannot attend by segment: {reason}. Pass attention='model', or leave use_attention out.",
            "COLL-7",
        )
        self.reason = reason


def refuse_settings(model: PreTrainedModel) -> None:
    config = model.config.get_text_config()
    if config.output_attentions:
        raise Unservable("its configuration sets output_attentions, which asks for weights of the row's size")
    if attention_name(model).removeprefix(PREFIX) == "eager" and getattr(
        config, "reorder_and_upcast_attn", False
    ):
        raise Unservable("its reorder_and_upcast_attn works only under the name of eager attention")


def empty_mask(tokens: Tensor) -> Tensor:
    """The ``attention_mask`` that marks a packed batch."""
    return torch.empty(len(tokens), 0, dtype=torch.bool, device=tokens.device)


def is_empty_mask(mask: object) -> bool:
    return isinstance(mask, Tensor) and bool(mask.numel() == 0)


def eager_attention(layer: torch.nn.Module) -> Callable[..., tuple[Tensor, Any]] | None:
    """The plain attention that defines what a layer means. transformers keeps it beside the layer's class."""
    return getattr(sys.modules[type(layer).forward.__module__], "eager_attention_forward", None)


def _make_mask(own_mask: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    if not is_empty_mask(options.get("attention_mask")):
        return own_mask(*arguments, **options)
    rows, window, device = options["batch_size"], options.get("local_size"), options["attention_mask"].device
    if window != 0:  # Qwen2-MoE makes a mask for a window of 0, which no layer uses.
        _refuse_other_patterns(options["mask_function"], rows, options["q_length"], window, device)
    return torch.empty(rows, 1, 0, window or 0, dtype=torch.bool, device=device)


def _refuse_other_patterns(
    mask_function: MaskFunction, rows: int, width: int, window: int | None, device: torch.device
) -> None:
    """Ask the model's own mask about the keys at both edges of what each query should see."""
    row, query = torch.arange(rows, device=device)[:, None, None], torch.arange(width, device=device)[:, None]
    reach = window or width
    key = (query + torch.tensor([-reach, 1 - reach, 0, 1], device=device)).clamp(0, width - 1)
    expected = (key <= query) & (key > query - reach)
    agrees = (mask_function(row, torch.zeros_like(row), query, key) == expected).all()
    if torch.compiler.is_compiling():
        torch._assert_async(agrees, _OTHER_PATTERN)
    elif not agrees:
        raise Unservable(_OTHER_PATTERN)


def _attend(
    own_attention: Callable[..., Any],
    layer: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *arguments: Any,
    **options: Any,
) -> Any:
    if attention_mask is None or not is_empty_mask(attention_mask):
        if SEGMENTS in options and options[SEGMENTS].paths is not None:
            raise Unservable("its layers do not take their mask from transformers' AttentionMaskInterface")
        return own_attention(layer, query, key, value, attention_mask, *arguments, **options)

    segments: Segments | None = options.get(SEGMENTS)
    if segments is None or arguments:
        raise Unservable("its layers do not pass keyword arguments on to their attention")
    if options.get("output_attentions"):
        raise Unservable("output_attentions=True asks for weights of the row's size")
    rows, _, width, size = query.shape
    if key.shape[2] != width:
        raise Unservable("its layers attend to other keys than the tokens'")
    attention = Attention(
        scale=size**-0.5 if options.get("scaling") is None else float(options["scaling"]),
        window=attention_mask.shape[-1] or None,
        softcap=options.get("softcap"),
        dropout=float(options.get("dropout") or 0),
    )
    if AUDIT in options:
        options[AUDIT](layer, query, key, value, segments, attention, options)
    output = attend(end_to_end(query), end_to_end(key), end_to_end(value), segments, attention)
    return output.unflatten(0, (rows, width)), None


def end_to_end(heads: Tensor) -> Tensor:
    """From transformers' (rows, heads, width, size) to (tokens, heads, size)."""
    return heads.transpose(1, 2).flatten(0, 1)


def serve_under(name: str) -> None:
    """Let batches with an empty mask through under an attention's own name, so that no model has to change it."""
    if name.startswith(PREFIX):
        return
    if name not in _ATTENTIONS or name not in _MASKS:
        raise Unservable(f"it has an attention of its own, {name!r}")
    for interface, ours in ((_ATTENTIONS, _attend), (_MASKS, _make_mask)):
        if getattr(interface[name], "func", None) is not ours:
            interface.register(name, partial(ours, interface[name]))


def _named_attention(name: str, layer: torch.nn.Module, *arguments: Any, **options: Any) -> Any:
    function: Any = eager_attention(layer) if name == "eager" else _ATTENTIONS[name]
    return function(layer, *arguments, **options)


def _named_mask(name: str, *arguments: Any, **options: Any) -> Any:
    return _MASKS[name](*arguments, **options)


for _name in REPLACEABLE:
    AttentionInterface.register(PREFIX + _name, partial(_attend, partial(_named_attention, _name)))
    AttentionMaskInterface.register(PREFIX + _name, partial(_make_mask, partial(_named_mask, _name)))
