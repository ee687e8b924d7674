"""Comparing attention by segment with each layer's own definition, in outputs and in gradients.

It runs inside a probe of the user's model, so it meets the shapes, types, device and kernel that training will.
"""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from batchspec.train.model.boundaries import Segments
from batchspec.train.model.interface import AUDIT, SEGMENTS, Unservable, eager_attention, end_to_end
from batchspec.train.model.kernels import Attention, attend

_ABOUT_THE_BATCH = {
    "position_ids",
    "cache_position",
    "cu_seq_lens_q",
    "cu_seq_lens_k",
    "seq_idx",
    "logits_to_keep",
}
_KNOWN_EXTRAS = {"s_aux": "attention sinks", "position_bias": "a bias by position"}
_TINY_WINDOW = 5  # A real window is wider than any probe, so the kernel is tried with this one too.
_TOLERANCE, _HALF_TOLERANCE = 0.005, 0.04  # The first leaves room for TensorFloat-32.


class Audit:
    """Is called by each attention layer of a probe, and raises `Unservable` at the first that differs.

    Attributes:
        layers: How many layers have attended by segment.
    """

    def __init__(self) -> None:
        self.layers = 0

    def __call__(
        self,
        layer: torch.nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        segments: Segments,
        attention: Attention,
        options: Mapping[str, Any],
    ) -> None:
        self.layers += 1
        for name, option in options.items():
            if torch.is_tensor(option) and name not in _ABOUT_THE_BATCH:
                raise Unservable(f"its attention takes {_KNOWN_EXTRAS.get(name, repr(name))}")
        eager = eager_attention(layer)
        if eager is None:
            raise Unservable("it has no eager attention to compare with")
        own_options = {name: option for name, option in options.items() if name not in (AUDIT, SEGMENTS)}
        definition = partial(eager, layer, **own_options)

        # Random values, since an untrained model attends evenly to all tokens, which would hide a wrong scale.
        generator = torch.Generator().manual_seed(self.layers)
        spread = 2 / (attention.scale * query.shape[-1] ** 0.5)
        inputs = [
            (torch.randn(tensor.shape, generator=generator, device="cpu") * factor).to(tensor)
            for tensor, factor in ((query, spread), (key, 1), (value, 1))
        ]
        for window in (attention.window, _TINY_WINDOW):
            difference = _compare(definition, inputs, segments, attention._replace(window=window))
            if difference is not None:
                raise Unservable(
                    f"the {difference} of {type(layer).__name__} differ from those of its eager attention"
                )


def _compare(
    definition: Callable[..., tuple[Tensor, Any]],
    inputs: list[Tensor],
    segments: Segments,
    attention: Attention,
) -> str | None:
    """What differs, if anything."""

    def by_segment(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return attend(end_to_end(query), end_to_end(key), end_to_end(value), segments, attention)

    def by_definition(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        mask = _dense_mask(segments, attention.window, rows=len(query)).to(query.device)
        with torch.autocast(query.device.type, enabled=False):
            output, _ = definition(query, key, value, mask)
        return output.flatten(0, 1)

    actual = _output_and_gradients(by_segment, inputs)
    expected = _output_and_gradients(by_definition, [tensor.float() for tensor in inputs])
    tolerance = _HALF_TOLERANCE if actual[0].element_size() < 4 else _TOLERANCE
    for what, ours, theirs in zip(("outputs", "gradients", "gradients", "gradients"), actual, expected):
        if not (ours.float() - theirs).norm() <= tolerance * theirs.norm():
            return what
    return None


def _output_and_gradients(function: Callable[..., Tensor], inputs: list[Tensor]) -> list[Tensor]:
    with torch.inference_mode(False), torch.enable_grad():
        leaves = [tensor.clone().requires_grad_() for tensor in inputs]
        output = function(*leaves)
        upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(0), device="cpu")
        return [output.detach(), *torch.autograd.grad(output, leaves, upstream.to(output))]


def _dense_mask(segments: Segments, window: int | None, rows: int) -> Tensor:
    """The additive mask of a small probe, written out token by token."""
    bounds = segments.host_bounds.tolist()
    width = bounds[-1] // rows
    mask = torch.full(
        (rows, 1, width, width), torch.finfo(torch.float32).min, dtype=torch.float32, device="cpu"
    )
    paths = [list(range(start, end)) for start, end in pairwise(bounds)]
    if segments.paths is not None:
        paths = [
            path.tolist() for path in segments.paths.tokens.split(segments.paths.host_bounds.diff().tolist())
        ]
    for path in paths:
        for depth, token in enumerate(path):
            row, place = divmod(token, width)
            earliest = 0 if window is None else max(0, depth - window + 1)
            mask[row, 0, place, [seen % width for seen in path[earliest : depth + 1]]] = 0
    return mask
