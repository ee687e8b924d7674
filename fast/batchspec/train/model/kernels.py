"""Causal attention within each segment: by torch's variable-length kernel, or else by groups of segments.

Queries, keys and values have the shape (tokens, heads, size), with the rows of a batch laid end to end.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import pairwise, starmap
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

from batchspec.train.model.boundaries import Paths, Segments

_VARLEN_SHARES_KEY_HEADS = "enable_gqa" in inspect.signature(varlen_attn).parameters
_VARLEN_LARGEST_HEAD = 256
_SMALLEST_BLOCK, _LARGEST_BLOCK = 64, 1024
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


def attend(query: Tensor, key: Tensor, value: Tensor, segments: Segments, attention: Attention) -> Tensor:
    """Each token's attention to the tokens of its segment, or of its path, up to itself."""
    # Under autocast, rotary embeddings leave queries and keys in float32.
    dtype = value.dtype
    if torch.is_autocast_enabled(query.device.type):
        dtype = torch.get_autocast_dtype(query.device.type)
    query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)

    if _varlen_serves(query, value, attention):
        return _attend_varlen(query, key, value, segments, attention)
    paths = segments.paths
    path_bounds, path_tokens = (None, None) if paths is None else (paths.host_bounds, paths.tokens)
    layout = segments.host_bounds, path_bounds, path_tokens
    # torch.compile cannot follow the groups, and a soft cap's scores are too large to keep for every layer.
    if torch.compiler.is_compiling() or attention.softcap is not None:
        seed = torch.randint(2**62, (), device="cpu") if attention.dropout else None
        return _attend_and_recompute(query, key, value, *layout, seed, *attention)
    return _attend_by_groups(query, key, value, *layout, attention)


def has_varlen_kernel(device: torch.device) -> bool:
    """The kernel is FlashAttention 2, which needs an Ampere GPU or a later one."""
    return bool(device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0))


def _varlen_serves(query: Tensor, value: Tensor, attention: Attention) -> bool:
    size = query.shape[-1]
    return bool(
        query.dtype in (torch.float16, torch.bfloat16)
        and attention.softcap is None
        and attention.dropout == 0
        and size == value.shape[-1]
        and size <= _VARLEN_LARGEST_HEAD
        and size % 8 == 0
        and has_varlen_kernel(query.device)
    )


def _attend_varlen(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, attention: Attention
) -> Tensor:
    paths: Paths | Segments = segments
    if segments.paths is not None:  # The kernel aligns a segment's last query with its path's last key.
        paths = segments.paths
        key, value = key.index_select(0, paths.tokens), value.index_select(0, paths.tokens)
    options = {}
    if query.shape[1] != key.shape[1]:
        if _VARLEN_SHARES_KEY_HEADS:
            options["enable_gqa"] = True
        else:
            key, value = _one_head_for_each(query, key), _one_head_for_each(query, value)
    earlier_tokens = -1 if attention.window is None else attention.window - 1
    return varlen_attn(
        query.contiguous(),
        key.contiguous(),
        value.contiguous(),
        segments.bounds,
        paths.bounds,
        segments.longest,
        paths.longest,
        scale=attention.scale,
        window_size=(earlier_tokens, 0),
        **options,
    )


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
    bounds: Tensor,
    path_bounds: Tensor | None,
    path_tokens: Tensor | None,
    attention: Attention,
) -> Tensor:
    path_bounds = bounds if path_bounds is None else path_bounds
    grouping = _group(tuple(bounds.tolist()), tuple(path_bounds.tolist()), query.device)

    def stack(tokens: Tensor, places: Tensor, shapes: list[tuple[int, int]]) -> list[Tensor]:
        stacked = tokens.index_select(0, places if path_tokens is None else path_tokens[places])
        parts = stacked.split([count * width for count, width in shapes])
        return [part.unflatten(0, shape).transpose(1, 2) for part, shape in zip(parts, shapes)]

    outputs = []
    for group_query, group_key, group_value in zip(
        stack(query, grouping.queries, grouping.query_shapes),
        stack(key, grouping.keys, grouping.key_shapes),
        stack(value, grouping.keys, grouping.key_shapes),
    ):
        output = _attend_densely(group_query, group_key, group_value, attention)
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs).index_select(0, grouping.places)


def _attend_densely(query: Tensor, key: Tensor, value: Tensor, attention: Attention) -> Tensor:
    """Causal attention in a dense batch of the shape (segments, heads, width, size). The queries are the last keys'."""
    key, value = _one_head_for_each(query, key), _one_head_for_each(query, value)
    width = key.shape[2]
    window, skipped = min(attention.window or width, width), width - query.shape[2]
    if window == width and skipped == 0 and attention.softcap is None:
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
        outputs.append(_attend_masked(block_query, key[:, :, seen], value[:, :, seen], visible, attention))
    return torch.cat(outputs, dim=2)


def _attend_masked(
    query: Tensor, key: Tensor, value: Tensor, visible: Tensor, attention: Attention
) -> Tensor:
    if attention.softcap is None:
        return scaled_dot_product_attention(
            query, key, value, visible, dropout_p=attention.dropout, scale=attention.scale
        )
    scores = torch.tanh(query @ key.mT * (attention.scale / attention.softcap)) * attention.softcap
    precise = torch.promote_types(scores.dtype, torch.float32)
    weights = scores.masked_fill(~visible, -torch.inf).softmax(-1, dtype=precise).to(value.dtype)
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
    bounds: Tensor,
    path_bounds: Tensor | None,
    path_tokens: Tensor | None,
    seed: Tensor | None,
    scale: float,
    window: int | None,
    softcap: float | None,
    dropout: float,
) -> Tensor:
    """`_attend_by_groups` as one operator, which keeps only its inputs for the backward pass."""
    with _repeatable(seed, query.device):
        return _attend_by_groups(
            query, key, value, bounds, path_bounds, path_tokens, Attention(scale, window, softcap, dropout)
        )


@torch.library.custom_op("batchspec::attention_gradients", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def _gradients(
    upstream: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: Tensor,
    path_bounds: Tensor | None,
    path_tokens: Tensor | None,
    seed: Tensor | None,
    scale: float,
    window: int | None,
    softcap: float | None,
    dropout: float,
) -> list[Tensor]:
    # An operator runs below autograd. Leaving inference mode is torch's public way to get it back.
    with torch.inference_mode(False), torch.enable_grad(), _repeatable(seed, query.device):
        query, key, value = (tensor.detach().requires_grad_() for tensor in (query, key, value))
        output = _attend_by_groups(
            query, key, value, bounds, path_bounds, path_tokens, Attention(scale, window, softcap, dropout)
        )
        gradients = torch.autograd.grad(output, (query, key, value), upstream)
    return [gradient.contiguous() for gradient in gradients]


@_attend_and_recompute.register_fake
def _output_shape(query: Tensor, key: Tensor, value: Tensor, *_: object) -> Tensor:
    return query.new_empty(*query.shape[:2], value.shape[2])


@_gradients.register_fake
def _gradient_shapes(upstream: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: object) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in (query, key, value)]


def _keep_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    settings = len(Attention._fields)
    ctx.save_for_backward(*inputs[:-settings])
    ctx.attention = inputs[-settings:]


def _backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    query, key, value = _gradients(upstream, *ctx.saved_tensors, *ctx.attention)
    return query, key, value, *[None] * (len(ctx.needs_input_grad) - 3)


_attend_and_recompute.register_autograd(_backward, setup_context=_keep_inputs)
