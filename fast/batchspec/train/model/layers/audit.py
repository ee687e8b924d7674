"""Comparing attention by a layout with each layer's own definition, in outputs and in gradients.

It runs inside a probe of the user's model, so it meets the shapes, types, device and kernel that training will.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from batchspec.train.model.boundaries import BOUNDARY_KEYS
from batchspec.train.model.layers.kernels import Attention, attend
from batchspec.train.model.layout import LAYOUT, NO_PARENT, Forest, Unservable
from batchspec.train.upstream.transformers import eager_attention

AUDIT = "batchspec_audit"
"""The keyword of the `AttentionAudit` that each layer reports to, during the model check."""

_UNDERSTOOD = {*BOUNDARY_KEYS, "position_ids", "cache_position", "seq_idx", "logits_to_keep", "s_aux"}
_UNDERSTOOD |= {"cu_seq_lens_unpadded"}
_TINY_WINDOW = 5  # A real window is wider than any probe, so the kernel is tried with this one too.
_TOLERANCE, _HALF_TOLERANCE = 0.005, 0.04  # The first leaves room for TensorFloat-32.


class AttentionAudit:
    """Is called by each attention layer of a probe, and raises `Unservable` at the first that differs.

    Attributes:
        layers: How many layers have attended by the layout.
    """

    def __init__(self) -> None:
        self.layers = 0

    def __call__(
        self,
        layer: torch.nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        layout: Forest,
        attention: Attention,
        options: Mapping[str, Any],
    ) -> None:
        self.layers += 1
        layer_name, eager = type(layer).__name__, eager_attention(layer)
        for name, option in options.items():
            if torch.is_tensor(option) and name not in _UNDERSTOOD:
                raise Unservable(f"its {layer_name} gives attention a further input, {name}")
        if eager is None:
            raise Unservable(f"its {layer_name} has no eager attention to compare with")
        own_options = {name: option for name, option in options.items() if name not in (AUDIT, LAYOUT)}
        definition = partial(eager, layer, **own_options)

        # Random values, since an untrained model attends evenly to all tokens, which would hide a wrong scale.
        spread = 2 / (attention.scale * query.shape[-1] ** 0.5)
        inputs = [noise_like(query, 1) * spread, noise_like(key, 2), noise_like(value, 3)]
        for window in (attention.window, _TINY_WINDOW):
            tried = attention._replace(window=window)
            difference = _compare(definition, inputs, layout, tried, options.get("s_aux"))
            if difference is not None:
                raise Unservable(f"the {difference} of {layer_name} differ from those of its eager attention")


def _compare(
    definition: Callable[..., tuple[Tensor, Any]],
    inputs: list[Tensor],
    layout: Forest,
    attention: Attention,
    sinks: Tensor | None,
) -> str | None:
    def by_layout(*heads: Tensor) -> Tensor:
        query, key, value = (tensor.transpose(1, 2).flatten(0, 1) for tensor in heads)
        return attend(query, key, value, layout, attention, sinks)

    def by_definition(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        mask = _dense_mask(layout, attention.window, rows=len(query)).to(query.device)
        with torch.autocast(query.device.type, enabled=False):
            output, _ = definition(query, key, value, mask)
        return output.flatten(0, 1)

    actual = output_and_gradients(by_layout, inputs)
    return what_differs(actual, output_and_gradients(by_definition, [tensor.float() for tensor in inputs]))


def noise_like(tensor: Tensor, seed: int = 0) -> Tensor:
    return torch.randn(tensor.shape, generator=torch.Generator().manual_seed(seed), device="cpu").to(tensor)


def output_and_gradients(function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    with torch.enable_grad():
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        output = function(*leaves)
        return [output.detach(), *torch.autograd.grad(output, leaves, noise_like(output))]


def what_differs(actual: list[Tensor], expected: list[Tensor]) -> str | None:
    """Whether two results of `output_and_gradients` differ by more than rounding, and in which part."""
    is_half = actual[0].element_size() < 4 or torch.is_autocast_enabled(actual[0].device.type)
    tolerance = _HALF_TOLERANCE if is_half else _TOLERANCE
    for index, (ours, theirs) in enumerate(zip(actual, expected)):
        if not (ours.float() - theirs.float()).norm() <= tolerance * theirs.float().norm():
            return "gradients" if index else "outputs"
    return None


def _dense_mask(layout: Forest, window: int | None, rows: int) -> Tensor:
    """The additive mask of a small probe, written out token by token."""
    previous_tokens = layout.previous_tokens().tolist()
    width = len(previous_tokens) // rows
    mask = torch.full(
        (rows, 1, width, width), torch.finfo(torch.float32).min, dtype=torch.float32, device="cpu"
    )
    paths: dict[int, list[int]] = {NO_PARENT: []}
    for token, previous in enumerate(previous_tokens):
        row, place = divmod(token, width)
        paths[token] = [*paths[previous], place]
        mask[row, 0, place, paths[token][-(window or width) :]] = 0
    return mask
