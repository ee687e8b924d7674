"""The mask function and the attention function that batchspec registers with transformers, under its own names.

A batch with a layout enters the backbone with an empty ``attention_mask``. For that, the mask function gives each kind
of layer an empty mask whose shape holds its chunk and its window, and the attention function then attends by the
layout. Any other batch goes to the model's own functions, unchanged.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from batchspec.train.model.layers.audit import AUDIT
from batchspec.train.model.layers.kernels import Attention, attend
from batchspec.train.model.layout import LAYOUT, Forest, Unservable, is_empty_mask
from batchspec.train.upstream import transformers as upstream

PREFIX = "batchspec_"
"""A model that attends by a layout has this before the name of its own attention, as in ``batchspec_sdpa``."""

DENSE = ("sdpa", "eager")
"""The attentions that reach a packed row through a dense mask."""

MaskFunction = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
_OTHER_PATTERN = "its mask is not causal, a sliding window or in chunks (it may attend both ways)"
_ATTENTIONS, _MASKS = AttentionInterface(), AttentionMaskInterface()


def own_attention(model: PreTrainedModel) -> str:
    return upstream.attention_name(model).removeprefix(PREFIX)


def refuse_settings(model: PreTrainedModel) -> None:
    config, own = model.config.get_text_config(), own_attention(model)
    if own not in DENSE and (own not in _ATTENTIONS or own not in _MASKS):
        raise Unservable(f"it has an attention of its own, {own!r}")
    if config.output_attentions:
        raise Unservable("its configuration sets output_attentions, which asks for weights of the row's size")
    if own == "eager" and getattr(config, "reorder_and_upcast_attn", False):
        raise Unservable("its reorder_and_upcast_attn works only under the name of eager attention")
    refuse_indexer(model)


def refuse_indexer(model: PreTrainedModel) -> None:
    """No gradient shows its choice of keys, and a probe is too short for it to leave any out."""
    if any(type(module).__name__.endswith("Indexer") for module in model.modules()):
        raise Unservable(
            "its sparse attention has an indexer, which picks each token's keys from the whole row"
        )


def switch_attention(model: PreTrainedModel) -> None:
    """Send a model's attention through this module, whichever attention the user has chosen last."""
    name = upstream.attention_name(model)
    if not name.startswith(PREFIX):
        _register(name)
        upstream.name_attention(model, PREFIX + name)


def switch_back(model: PreTrainedModel) -> None:
    upstream.name_attention(model, own_attention(model))


def _register(own: str) -> None:
    AttentionInterface.register(PREFIX + own, partial(_attend, own))
    AttentionMaskInterface.register(PREFIX + own, partial(_make_mask, own))


def _make_mask(own: str, *arguments: Any, **options: Any) -> Any:
    if not is_empty_mask(options.get("attention_mask")):
        return _MASKS[own](*arguments, **options)
    rows, reach, device = options["batch_size"], options.get("local_size"), options["attention_mask"].device
    chunk = window = 0
    if reach is not None and reach == getattr(options.get("config"), "attention_chunk_size", None):
        chunk = reach
    elif reach is not None:
        window = reach
    if reach != 0:  # Qwen2-MoE makes a mask for a window of 0, which no layer uses.
        _refuse_other_patterns(options["mask_function"], rows, options["q_length"], chunk, window, device)
    return torch.empty(rows, 1, chunk, window, dtype=torch.bool, device=device)


def _refuse_other_patterns(
    mask_function: MaskFunction, rows: int, width: int, chunk: int, window: int, device: torch.device
) -> None:
    """Ask the model's own mask about the keys at both edges of what each query should see."""
    row, query = torch.arange(rows, device=device)[:, None, None], torch.arange(width, device=device)[:, None]
    first = query - query % chunk if chunk else query + 1 - (window or width)
    key = torch.cat([first - 1, first, query, query + 1], dim=1).clamp(0, width - 1)
    agrees = (
        mask_function(row, torch.zeros_like(row), query, key) == ((first <= key) & (key <= query))
    ).all()
    if torch.compiler.is_compiling():
        torch._assert_async(agrees, _OTHER_PATTERN)
    elif not agrees:
        raise Unservable(_OTHER_PATTERN)


def _attend(
    own: str,
    layer: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *arguments: Any,
    **options: Any,
) -> Any:
    if attention_mask is None or not is_empty_mask(attention_mask):
        if LAYOUT in options and options[LAYOUT].parents is not None:
            raise Unservable(
                f"its {type(layer).__name__} does not use the mask of transformers' mask functions"
            )
        return _attend_as_before(own, layer, query, key, value, attention_mask, *arguments, **options)

    layout: Forest | None = options.get(LAYOUT)
    if layout is None or arguments:
        raise Unservable(f"its layers do not pass keyword arguments on to {type(layer).__name__}")
    if options.get("output_attentions"):
        raise Unservable("output_attentions=True asks for weights of the row's size")
    rows, _, width, size = query.shape
    if key.shape[2] != width:
        raise Unservable(f"its {type(layer).__name__} attends to other keys than the tokens'")
    chunk, window = attention_mask.shape[-2:]
    attention = Attention(
        scale=size**-0.5 if options.get("scaling") is None else float(options["scaling"]),
        window=window or None,
        softcap=options.get("softcap"),
        dropout=float(options.get("dropout") or 0),
    )
    if upstream.warms_queries(layer, width):
        query = _warm_by_depth(layer, query, layout)
    if chunk and (layout.paths or layout).longest > chunk:
        layout = _in_chunks(layout, chunk)
    if AUDIT in options:
        options[AUDIT](layer, query, key, value, layout, attention, options)
    query, key, value = (heads.transpose(1, 2).flatten(0, 1) for heads in (query, key, value))
    output = attend(query, key, value, layout, attention, options.get("s_aux"))
    return output.unflatten(0, (rows, width)), None


def _attend_as_before(own: str, layer: torch.nn.Module, *arguments: Any, **options: Any) -> Any:
    function: Any = upstream.eager_attention(layer) if own == "eager" else _ATTENTIONS[own]
    if "flash" not in own:
        return function(layer, *arguments, **options)
    with upstream.attention_named(layer, own):
        return function(layer, *arguments, **options)


_in_chunks = torch.compiler.disable(Forest.in_chunks)


@torch.compiler.disable
def _warm_by_depth(layer: torch.nn.Module, query: Tensor, layout: Forest) -> Tensor:
    """Scale each query as in the column that it would have in a row of its own."""
    rows, _, width, _ = query.shape
    depths = torch.from_numpy(layout.depths()).to(query.device).view(rows, width)
    columns = torch.arange(width, device=query.device)
    factors = upstream.query_warmth(layer, depths) / upstream.query_warmth(layer, columns)
    return (query * factors[:, None, :, None]).to(query.dtype)


for _own in DENSE:  # A pickled model arrives with its name already changed.
    _register(_own)
