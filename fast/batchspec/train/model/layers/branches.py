"""Attention in a deep tree on a CPU, with no mask and no copy of any path.

Each run attends to itself. Each stretch of keys between two branch points is then seen whole by the runs below it.
torch's flash kernel gives every such block's log-sum-exp, by which the blocks' outputs are merged. Given the merged
output, its backward pass gives each block's exact part of the gradients.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from batchspec.train.model.layout import NO_PARENT, Forest

# torch has no public call that returns the log-sum-exp on a CPU.
_FORWARD = "_scaled_dot_product_flash_attention_for_cpu"
_BACKWARD = f"{_FORWARD}_backward"
HAS_KERNEL = hasattr(torch.ops.aten, _FORWARD) and hasattr(torch.ops.aten, _BACKWARD)


class _KeyBlock(NamedTuple):
    """Adjacent queries, and adjacent keys that they see. If the two are the same tokens, they see them causally."""

    queries: slice
    keys: slice


def attend_by_branches(query: Tensor, key: Tensor, value: Tensor, layout: Forest, scale: float) -> Tensor:
    """All three have the shape (tokens, heads, size)."""
    if "key blocks" not in layout.derived:
        layout.derived["key blocks"] = list(_key_blocks(layout))
    heads = [tensor.transpose(0, 1)[None] for tensor in (query, key, value)]
    return _BlockAttention.apply(*heads, layout.derived["key blocks"], scale)[0].transpose(0, 1)


def _key_blocks(layout: Forest) -> Iterator[_KeyBlock]:
    """Every run with itself, and then the blocks that join it to the runs below."""
    bounds = layout.host_bounds.tolist()
    runs = [slice(start, stop) for start, stop in pairwise(bounds)]
    yield from (_KeyBlock(run, run) for run in runs if run.stop > run.start)

    parents = [NO_PARENT] * len(runs) if layout.parents is None else layout.parents.tolist()
    parent_runs = (np.searchsorted(bounds, parents, side="right") - 1).tolist()
    hanging: list[dict[int, list[slice]]] = [
        {} for _ in runs
    ]  # By the token that they follow, with their subtrees.
    for number in reversed(range(len(runs))):
        below: list[slice] = []
        tokens = sorted(hanging[number], reverse=True)
        for last, before in zip(tokens, [*tokens[1:], runs[number].start - 1]):
            below = _joined(below + hanging[number][last])
            yield from (_KeyBlock(queries, slice(before + 1, last + 1)) for queries in below)
        if parents[number] != NO_PARENT:
            hanging[parent_runs[number]].setdefault(parents[number], []).extend([runs[number], *below])


def _joined(ranges: list[slice]) -> list[slice]:
    """The same tokens in as few ranges as can be. Where documents are sorted, a subtree is one."""
    joined: list[slice] = []
    for tokens in sorted(ranges, key=lambda tokens: tokens.start):
        if joined and joined[-1].stop == tokens.start:
            joined[-1] = slice(joined[-1].start, tokens.stop)
        elif tokens.stop > tokens.start:
            joined.append(tokens)
    return joined


class _BlockAttention(torch.autograd.Function):  # type: ignore[misc]
    """Tensors have the shape (1, heads, tokens, size)."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, blocks: list[_KeyBlock], scale: float
    ) -> Tensor:
        precise = torch.promote_types(query.dtype, torch.float32)
        output = torch.empty_like(query, dtype=precise)
        log_sum = query.new_empty(query.shape[:3], dtype=precise)
        for queries, keys in blocks:
            part, part_log_sum = getattr(torch.ops.aten, _FORWARD)(
                query[:, :, queries],
                key[:, :, keys],
                value[:, :, keys],
                is_causal=queries == keys,
                scale=scale,
            )
            if queries == keys:
                output[:, :, queries], log_sum[:, :, queries] = part, part_log_sum
            else:
                share = torch.sigmoid(part_log_sum - log_sum[:, :, queries])
                output[:, :, queries].lerp_(part.to(precise), share[..., None])
                log_sum[:, :, queries] = torch.logaddexp(log_sum[:, :, queries], part_log_sum)
        output = output.to(query.dtype)
        ctx.save_for_backward(query, key, value, output, log_sum)
        ctx.blocks, ctx.scale = blocks, scale
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, log_sum = ctx.saved_tensors
        totals = [torch.zeros_like(tensor, dtype=log_sum.dtype) for tensor in (query, key, value)]
        for queries, keys in ctx.blocks:
            parts = getattr(torch.ops.aten, _BACKWARD)(
                upstream[:, :, queries],
                query[:, :, queries],
                key[:, :, keys],
                value[:, :, keys],
                output[:, :, queries],
                log_sum[:, :, queries],
                dropout_p=0.0,
                is_causal=queries == keys,
                scale=ctx.scale,
            )
            for total, tokens, part in zip(totals, (queries, keys, keys), parts):
                total[:, :, tokens] += part
        return *(total.to(query.dtype) for total in totals), None, None
