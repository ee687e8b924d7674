"""Inputs for attention kernels that keep the segments of a row apart.

Each function takes a packed, padding-free or shared-prompt batch, on any device, or segment lengths: one list
for each row, or a single list for one row. Short rows get one more segment, for their padding. None waits for
the device.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from batchspec.fast.kernels import Array
from batchspec.fast.plan import offsets_of, read_lengths
from batchspec.spec import InputError
from batchspec.spec.collation import LOWEST_FLOAT32
from batchspec.spec.errors import require
from batchspec.spec.options import as_python, check_integer

Segments = Mapping[str, Any] | Sequence[Sequence[int]] | Sequence[int]


def _as_batch(segments: Segments, device: Any) -> Mapping[str, Any]:
    from batchspec.fast.device.arena import check_device, send

    torch = require("torch", "torch")
    if isinstance(segments, Mapping):
        if "seq_idx" not in segments:
            raise InputError(
                "the batch has no segments. Pass a packed or padding-free batch, or lengths.", "COLL-6"
            )
        tensors = {
            key: torch.as_tensor(value) if isinstance(value, np.ndarray) else value
            for key, value in segments.items()
        }
        if device is None:
            return tensors
        return {
            key: value.to(device, non_blocking=True) if torch.is_tensor(value) else value
            for key, value in tensors.items()
        }
    listed = as_python(segments)
    rows = [
        read_lengths(row) for row in (listed if len(listed) and hasattr(listed[0], "__len__") else [listed])
    ]
    width = max(int(row.sum()) for row in rows)
    if not 0 < width * len(rows) < 2**31:
        raise InputError("the segments must hold from 1 to 2^31 - 1 tokens.", "COLL-6")
    lengths = np.concatenate([np.append(row, width - row.sum()) for row in rows])
    lengths = lengths[lengths > 0]
    bounds = send(offsets_of(lengths).astype(np.int32), check_device(device or "cpu"))
    places = torch.arange(width * len(rows), dtype=torch.int32, device=bounds.device).view(len(rows), width)
    owners = torch.searchsorted(bounds[1:], places, right=True, out_int32=True)
    return {"cu_seq_lens_q": bounds, "max_length_q": int(lengths.max()), "seq_idx": owners}


def hidden_from(batch: Mapping[str, Any], places: Any) -> Any:
    """For each row, query and key, whether the key is hidden. It works on arrays and on tensors."""
    owners = batch["seq_idx"]
    hidden = (places > places[:, None]) | (owners[:, :, None] != owners[:, None, :])
    if "side_ids" in batch:
        sides = batch["side_ids"]
        hidden |= (sides[:, None, :] >= 0) & (sides[:, None, :] != sides[:, :, None])
    return hidden


def additive(hidden: Array) -> Array:
    return np.where(hidden, np.float32(LOWEST_FLOAT32), np.float32(0))[:, None]


def varlen_arguments(segments: Segments, *, device: Any = None) -> dict[str, Any]:
    """The keyword arguments of ``torch.nn.attention.varlen.varlen_attn``, for the rows laid end to end.

    They make the attention causal.
    """
    batch = _as_batch(segments, device)
    if "cu_seq_lens_q" not in batch:
        raise InputError("variable-length attention cannot share a prompt. Use a mask.", "COLL-18")
    bounds, longest = batch["cu_seq_lens_q"], batch["max_length_q"]
    return {
        "cu_seq_q": bounds,
        "cu_seq_k": bounds,
        "max_q": longest,
        "max_k": longest,
        "window_size": (-1, 0),
    }


def additive_mask(segments: Segments, *, dtype: Any = None, device: Any = None) -> Any:
    """A causal mask of shape ``(rows, 1, width, width)``: 0 where a token may attend, else the type's minimum.

    `dtype` is the model's, and float32 by default. It takes memory in the square of the width.
    """
    torch = require("torch", "torch")
    batch = _as_batch(segments, device)
    hidden = hidden_from(batch, torch.arange(batch["seq_idx"].shape[1], device=batch["seq_idx"].device))
    mask = torch.zeros(hidden.shape, dtype=dtype or torch.float32, device=hidden.device)
    return mask.masked_fill_(hidden, torch.finfo(mask.dtype).min)[:, None]


def block_mask(segments: Segments, *, block_size: int = 128, device: Any = None) -> Any:
    """A causal ``BlockMask`` for FlexAttention, built from the boundaries with no token-by-token mask."""
    torch, flex = require("torch", "torch"), require("torch.nn.attention.flex_attention", "torch")
    size = check_integer("block_size", block_size, None)
    batch = _as_batch(segments, device)
    # Where each token's segment starts.
    starts = torch.searchsorted(batch["seq_idx"], batch["seq_idx"], out_int32=True)
    rows, width = starts.shape
    count = -(-width // size)
    if width % size:
        starts = torch.nn.functional.pad(starts, (0, -width % size), value=width)

    # Query block i sees the key blocks from seen[i] to i, and all of those from whole[i] up to i.
    steps = torch.arange(count, dtype=torch.int32, device=starts.device)
    blocks, seen, sides = steps.expand(rows, count), starts[:, ::size] // size, None
    if "cu_seq_lens_q" in batch:
        whole = torch.minimum((starts[:, size - 1 :: size] + (size - 1)) // size, blocks)
    else:  # In a shared prompt, any block may hold part of the other side.
        sides, whole = torch.nn.functional.pad(batch["side_ids"], (0, -width % size)), blocks
    # Both only rise, so key block j is seen by the query blocks from j up to seen_by[j], and likewise whole.
    seen_by, whole_by = torch.searchsorted(
        torch.stack([seen, whole]), torch.stack([blocks, blocks]), right=True, out_int32=True
    ).unbind()

    # The four lists at once, since launches are most of the time. The partial ones end on the diagonal.
    ranges = torch.stack([seen, whole, whole_by, blocks + 1, whole, blocks, seen_by, whole_by])
    firsts, ends = ranges.view(2, 4, rows, 1, count, 1).unbind()
    indices, counts = firsts + steps, (ends - firsts).squeeze(-1)
    indices = torch.where(indices < ends, indices, steps[:, None])
    counts[::2].add_(1)

    def mask_mod(row: Any, _head: Any, query: Any, key: Any) -> Any:
        visible = (key <= query) & (key >= starts[row, query])
        return (
            visible
            if sides is None
            else visible & ((sides[row, key] < 0) | (sides[row, key] == sides[row, query]))
        )

    lists = (tensor for pair in zip(counts.unbind(), indices.unbind()) for tensor in pair)
    return flex.BlockMask((width, width), *lists, (size, size), mask_mod)
