"""Causal attention along the paths of a forest: by torch's variable-length kernel, or else by groups of runs.

Queries, keys and values have the shape (tokens, heads, size), with the rows of a batch laid end to end.
"""

import inspect
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, lru_cache, partial
from itertools import pairwise, starmap
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import AuxRequest, varlen_attn
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from batchspec.train.model.layers import branches
from batchspec.train.model.layout import Forest

_VARLEN_SHARES_KEY_HEADS = "enable_gqa" in inspect.signature(varlen_attn).parameters
_VARLEN_LARGEST_HEAD = 256
_HEAD_MULTIPLE = 8
_SMALLEST_BLOCK, _LARGEST_BLOCK = 64, 1024
_DEEP_TREE = 2  # The paths of a deep tree hold more than this many times its tokens.
_SKIPPED_MULTIPLE = 32  # Pieces that branch off near each other then fall into one group.


class Attention(NamedTuple):
    """How a layer attends.

    Attributes:
        scale: The factor on the scores.
        window: The most tokens that a token sees, itself included. None for no limit.
        softcap: The bound that scores are squashed to, if any.
        dropout: The share of the attention weights that are dropped.
    """

    scale: float
    window: int | None = None
    softcap: float | None = None
    dropout: float = 0.0


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: Forest,
    attention: Attention,
    sinks: Tensor | None = None,
) -> Tensor:
    """Each token's attention to its path. `sinks` gives each head one more score, whose value is zero."""
    # Under autocast, rotary embeddings leave queries and keys in float32.
    dtype = value.dtype
    if torch.is_autocast_enabled(query.device.type):
        dtype = torch.get_autocast_dtype(query.device.type)
    # The fused kernels need one size of head, which latent attention does not have. Zeros change no score.
    value_size, size = value.shape[-1], max(query.shape[-1], value.shape[-1])
    size += -size % _HEAD_MULTIPLE
    query, key, value = (_widen(tensor.to(dtype), size) for tensor in (query, key, value))

    # The kernels take a copy of the keys for each path. A deep tree's copies are too large to keep for every layer.
    is_deep = layout.path_tokens is not None and len(layout.path_tokens) > _DEEP_TREE * len(query)
    if _varlen_serves(query, attention):
        varlen = partial(checkpoint, _attend_varlen, use_reentrant=False) if is_deep else _attend_varlen
        return varlen(query, key, value, sinks, layout, attention)[..., :value_size]
    if is_deep and sinks is None and _branches_serve(query, layout, attention):
        key, value = _one_head_for_each(query, key), _one_head_for_each(query, value)
        return branches.attend_by_branches(query, key, value, layout, attention.scale)[..., :value_size]
    runs = layout.host_bounds, (layout.paths or layout).host_bounds, layout.path_tokens
    # torch.compile cannot follow the groups, and a soft cap's scores are too large to keep for every layer.
    if torch.compiler.is_compiling() or attention.softcap is not None or is_deep:
        seed = torch.randint(2**62, (), device="cpu") if attention.dropout else None
        return _attend_and_recompute(query, key, value, sinks, *runs, seed, *attention)[..., :value_size]
    return _attend_by_groups(query, key, value, sinks, *runs, attention)[..., :value_size]


def _widen(heads: Tensor, size: int) -> Tensor:
    return heads if heads.shape[-1] == size else pad(heads, (0, size - heads.shape[-1]))


@torch.compiler.assume_constant_result
def has_varlen_kernel(device: torch.device) -> bool:
    """Whether this build of torch has FlashAttention for the device."""
    return (
        device.type == "cuda"
        and torch.backends.cuda.is_flash_attention_available()
        and _has_flash_attention(device)
    )


@cache
def _has_flash_attention(device: torch.device) -> bool:
    heads = torch.empty(1, 1, 8, 64, dtype=torch.float16, device=device)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        call = torch.backends.cuda.SDPAParams(heads, heads, heads, None, 0.0, True, False)
        return bool(torch.backends.cuda.can_use_flash_attention(call))


def _without_cudnn() -> AbstractContextManager[None]:
    """cuDNN builds a plan for each new shape, and nearly every batch brings some."""
    if not torch.backends.cuda.cudnn_sdp_enabled():
        return nullcontext()
    others: AbstractContextManager[None] = sdpa_kernel(
        [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    )
    return others


def _varlen_serves(query: Tensor, attention: Attention) -> bool:
    return bool(
        query.dtype in (torch.float16, torch.bfloat16)
        and attention.softcap is None
        and attention.dropout == 0
        and query.shape[-1] <= _VARLEN_LARGEST_HEAD
        and has_varlen_kernel(query.device)
    )


def _branches_serve(query: Tensor, layout: Forest, attention: Attention) -> bool:
    longest = (layout.paths or layout).longest
    is_plain = (
        attention.softcap is None and attention.dropout == 0 and (attention.window or longest) >= longest
    )
    return (
        is_plain and query.device.type == "cpu" and branches.HAS_KERNEL and not torch.compiler.is_compiling()
    )


def _attend_varlen(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, layout: Forest, attention: Attention
) -> Tensor:
    if layout.path_tokens is not None:  # The kernel aligns a run's last query with its path's last key.
        tokens = layout.path_tokens.to(key.device)
        key, value = key.index_select(0, tokens), value.index_select(0, tokens)
    earlier_tokens = -1 if attention.window is None else attention.window - 1
    options: dict[str, Any] = {"scale": attention.scale, "window_size": (earlier_tokens, 0)}
    if query.shape[1] != key.shape[1]:
        if _VARLEN_SHARES_KEY_HEADS:
            options["enable_gqa"] = True
        else:
            key, value = _one_head_for_each(query, key), _one_head_for_each(query, value)
    query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
    paths = layout.paths or layout
    runs = layout.bounds.to(key.device), paths.bounds.to(key.device), layout.longest, paths.longest

    with _without_cudnn():
        if sinks is None:
            return varlen_attn(query, key, value, *runs, **options)
        output, log_sum = varlen_attn(query, key, value, *runs, return_aux=AuxRequest(lse=True), **options)
        log_sum = log_sum.detach().T
        if query.requires_grad or key.requires_grad:
            # The kernel passes no gradient through its log-sum-exp. The mean score, under fixed weights, has the same.
            mean_key = varlen_attn(query.detach(), key.detach(), key, *runs, **options)
            mean_score = (query.float() * mean_key).sum(-1) * attention.scale
            log_sum = log_sum + (mean_score - mean_score.detach())
    return (output * torch.sigmoid(log_sum - sinks)[..., None]).to(output.dtype)


def _one_head_for_each(query: Tensor, shared: Tensor) -> Tensor:
    """Repeat the heads of keys or values, which several heads of the queries share."""
    if query.shape[1] == shared.shape[1]:
        return shared
    return shared.repeat_interleave(query.shape[1] // shared.shape[1], dim=1)


class _Member(NamedTuple):
    """A segment in a group.

    Attributes:
        skipped: How many of its path's first tokens ask no query.
        path: Its places among the paths. Without a tree, that is the segment itself.
        segment: Its own tokens, which are the last of the path.
    """

    skipped: int
    path: range
    segment: range


class _Grouping(NamedTuple):
    """Segments of like length, stacked into dense batches. Padding on the right needs no mask: nothing sees it.

    Attributes:
        query_shapes: Each group's number of segments, and the width of its queries.
        key_shapes: The same for its keys.
        queries: For each query of the groups, its place among the paths.
        keys: The same for each key.
        places: For each token, its place among the groups' queries.
    """

    query_shapes: list[tuple[int, int]]
    key_shapes: list[tuple[int, int]]
    queries: Tensor
    keys: Tensor
    places: Tensor


def _members(bounds: tuple[int, ...], path_bounds: tuple[int, ...]) -> Iterator[_Member]:
    for segment, path in zip(starmap(range, pairwise(bounds)), starmap(range, pairwise(path_bounds))):
        shared = len(path) - len(segment)
        # For a short prefix, asking its queries again is cheaper than a mask, under which no work is skipped.
        skipped = shared - shared % _SKIPPED_MULTIPLE if shared > len(segment) else 0
        if segment:
            yield _Member(skipped, path, segment)


@lru_cache(maxsize=2)  # Every layer asks for the same.
def _group(bounds: tuple[int, ...], path_bounds: tuple[int, ...], device: torch.device) -> _Grouping:
    """A call for each segment would leave a GPU idle on short ones. A group pads its queries by an eighth at most."""
    groups: list[list[_Member]] = []
    for member in sorted(
        _members(bounds, path_bounds), key=lambda member: (member.skipped, -len(member.path))
    ):
        widest = len(member.path) + (len(member.path) - member.skipped) // 8
        if not groups or groups[-1][0].skipped != member.skipped or len(groups[-1][0].path) > widest:
            groups.append([])
        groups[-1].append(member)

    queries, keys, places, filled = [], [], np.empty(bounds[-1], np.int64), 0
    for group in groups:
        width = len(group[0].path)
        for skipped, path, segment in group:
            keys.append(np.minimum(path.start + np.arange(width), path.stop - 1))
            queries.append(keys[-1][skipped:])
            end = filled + len(path) - skipped
            places[segment.start : segment.stop] = np.arange(end - len(segment), end)
            filled += width - skipped
    with torch.inference_mode(False):  # A training step may find these in the cache.
        return _Grouping(
            [(len(group), len(group[0].path) - group[0].skipped) for group in groups],
            [(len(group), len(group[0].path)) for group in groups],
            torch.from_numpy(np.concatenate(queries)).to(device),
            torch.from_numpy(np.concatenate(keys)).to(device),
            torch.from_numpy(places).to(device),
        )


def _attend_by_groups(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    bounds: Tensor,
    path_bounds: Tensor,
    path_tokens: Tensor | None,
    attention: Attention,
) -> Tensor:
    grouping = _group(tuple(bounds.tolist()), tuple(path_bounds.tolist()), query.device)

    def stack(tokens: Tensor, places: Tensor, shapes: list[tuple[int, int]]) -> list[Tensor]:
        stacked = tokens.index_select(
            0, places if path_tokens is None else path_tokens.to(places.device)[places]
        )
        parts = stacked.split([count * width for count, width in shapes])
        return [part.unflatten(0, shape).transpose(1, 2) for part, shape in zip(parts, shapes)]

    outputs = []
    with _without_cudnn():
        for group_query, group_key, group_value in zip(
            stack(query, grouping.queries, grouping.query_shapes),
            stack(key, grouping.keys, grouping.key_shapes),
            stack(value, grouping.keys, grouping.key_shapes),
        ):
            output = _attend_densely(group_query, group_key, group_value, sinks, attention)
            outputs.append(output.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs).index_select(0, grouping.places)


def _attend_densely(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, attention: Attention
) -> Tensor:
    """Causal attention in a dense batch of the shape (segments, heads, width, size). The queries are the last keys'."""
    key, value = _one_head_for_each(query, key), _one_head_for_each(query, value)
    width = key.shape[2]
    window, skipped = min(attention.window or width, width), width - query.shape[2]
    if window == width and skipped == 0 and attention.softcap is None and sinks is None:
        return scaled_dot_product_attention(
            query, key, value, dropout_p=attention.dropout, is_causal=True, scale=attention.scale
        )

    # A block of queries at a time, with only the keys that it can see, so that no mask grows with the segment.
    block = min(max(window // 4, _SMALLEST_BLOCK), _LARGEST_BLOCK)
    places = torch.arange(width, device=query.device)
    outputs = []
    for first, block_query in zip(range(skipped, width, block), query.split(block, dim=2)):
        seen = slice(max(0, first - window + 1), first + block)
        distance = places[first : first + block, None] - places[seen]
        visible = (distance >= 0) & (distance < window)
        outputs.append(
            _attend_masked(block_query, key[:, :, seen], value[:, :, seen], visible, sinks, attention)
        )
    return torch.cat(outputs, dim=2)


def _attend_masked(
    query: Tensor, key: Tensor, value: Tensor, visible: Tensor, sinks: Tensor | None, attention: Attention
) -> Tensor:
    if sinks is not None and attention.softcap is None:
        # A sink is one more key, which scores in a dimension of its own. As a bias it would rule out the fused kernels.
        size = query.shape[-1]
        sink_key = pad((sinks / attention.scale).to(key.dtype)[:, None, None], (size, _HEAD_MULTIPLE - 1))
        key = torch.cat([sink_key.expand(len(key), -1, -1, -1), pad(key, (0, _HEAD_MULTIPLE))], dim=2)
        query, value = pad(query, (0, _HEAD_MULTIPLE), value=1), pad(value, (0, _HEAD_MULTIPLE, 1, 0))
        return _attend_masked(query, key, value, pad(visible, (1, 0), value=True), None, attention)[
            ..., :size
        ]
    if attention.softcap is None:
        return scaled_dot_product_attention(
            query, key, value, visible, dropout_p=attention.dropout, scale=attention.scale
        )
    scores = torch.tanh(query @ key.mT * (attention.scale / attention.softcap)) * attention.softcap
    precise = torch.promote_types(scores.dtype, torch.float32)
    scores = scores.masked_fill(~visible, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:-1], 1)], dim=-1)
    weights = scores.softmax(-1, dtype=precise)[..., : key.shape[2]].to(value.dtype)
    return torch.nn.functional.dropout(weights, attention.dropout) @ value


@contextmanager
def _repeatable(seed: Tensor | None, device: torch.device) -> Iterator[None]:
    """Make dropout draw the same in both passes, and leave the generators as they were."""
    if seed is None:
        yield
        return
    on_gpu = device.type == "cuda"
    with torch.random.fork_rng(devices=[device] if on_gpu else []):
        generator = torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator
        generator.manual_seed(int(seed))
        yield


@torch.library.custom_op("batchspec::attend_by_groups", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def _attend_and_recompute(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    bounds: Tensor,
    path_bounds: Tensor,
    path_tokens: Tensor | None,
    seed: Tensor | None,
    scale: float,
    window: int | None,
    softcap: float | None,
    dropout: float,
) -> Tensor:
    """`_attend_by_groups` as one operator, which keeps only its inputs for the backward pass."""
    attention = Attention(scale, window, softcap, dropout)
    with _repeatable(seed, query.device):
        return _attend_by_groups(query, key, value, sinks, bounds, path_bounds, path_tokens, attention)


@torch.library.custom_op("batchspec::attention_gradients", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def _gradients(
    upstream: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    bounds: Tensor,
    path_bounds: Tensor,
    path_tokens: Tensor | None,
    seed: Tensor | None,
    scale: float,
    window: int | None,
    softcap: float | None,
    dropout: float,
) -> list[Tensor]:
    attention = Attention(scale, window, softcap, dropout)
    # An operator runs below autograd. Leaving inference mode is torch's public way to get it back.
    with torch.inference_mode(False), torch.enable_grad(), _repeatable(seed, query.device):
        query, key, value = (tensor.detach().requires_grad_() for tensor in (query, key, value))
        sinks = None if sinks is None else sinks.detach().requires_grad_()
        output = _attend_by_groups(query, key, value, sinks, bounds, path_bounds, path_tokens, attention)
        inputs = [tensor for tensor in (query, key, value, sinks) if tensor is not None]
        gradients = torch.autograd.grad(output, inputs, upstream)
    return [gradient.contiguous() for gradient in gradients]


@_attend_and_recompute.register_fake
def _output_shape(query: Tensor, key: Tensor, value: Tensor, *_: object) -> Tensor:
    return query.new_empty(*query.shape[:2], value.shape[2])


@_gradients.register_fake
def _gradient_shapes(upstream: Tensor, *inputs: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in inputs[:4] if tensor is not None]


def _keep_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    settings = len(Attention._fields)
    ctx.save_for_backward(*inputs[:-settings])
    ctx.attention = inputs[-settings:]


def _backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    gradients = _gradients(upstream, *ctx.saved_tensors, *ctx.attention)
    return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))


_attend_and_recompute.register_autograd(_backward, setup_context=_keep_inputs)
