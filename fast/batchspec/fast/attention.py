"""Inputs for attention kernels that keep the segments of a row apart.

Each function takes a packed or padding-free batch, on any device, or segment lengths: one list for each row, or
a single list for one row. Short rows get one more segment, for their padding. None waits for the device.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from batchspec.fast.plan import offsets_of, read_lengths
from batchspec.spec import InputError
from batchspec.spec.errors import require
from batchspec.spec.options import as_python, check_integer

Segments = Mapping[str, Any] | Sequence[Sequence[int]] | Sequence[int]


def _as_batch(segments: Segments, device: Any) -> Mapping[str, Any]:
    from batchspec.fast.device.arena import check_device, send

    torch = require("torch", "torch")
    if isinstance(segments, Mapping):
        if "cu_seq_lens_q" not in segments:
            raise InputError(
                "the batch has no segments. Pass a packed or padding-free batch, or lengths.", "COLL-6"
            )
        tensors = {
            key: torch.as_tensor(value) if hasattr(value, "shape") else value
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
    owners = torch.repeat_interleave(bounds.diff(), output_size=width * len(rows)).view(len(rows), width)
    return {"cu_seq_lens_q": bounds, "max_length_q": int(lengths.max()), "seq_idx": owners}


def _segment_starts(batch: Mapping[str, Any]) -> Any:
    """For each token, where its segment begins in its row."""
    owners = batch["seq_idx"]
    return batch["cu_seq_lens_q"][owners] % owners.shape[1]


def varlen_arguments(segments: Segments, *, device: Any = None) -> dict[str, Any]:
    """The keyword arguments of ``torch.nn.attention.varlen.varlen_attn``, for the rows laid end to end.

    They make the attention causal.
    """
    batch = _as_batch(segments, device)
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
    starts = _segment_starts(_as_batch(segments, device))
    places = torch.arange(starts.shape[1], device=starts.device)
    hidden = (places > places[:, None]) | (places < starts[:, :, None])
    mask = torch.zeros(hidden.shape, dtype=dtype or torch.float32, device=starts.device)
    return mask.masked_fill_(hidden, torch.finfo(mask.dtype).min)[:, None]


def block_mask(segments: Segments, *, block_size: int = 128, device: Any = None) -> Any:
    """A causal ``BlockMask`` for FlexAttention, built from the boundaries with no token-by-token mask."""
    torch, flex = require("torch", "torch"), require("torch.nn.attention.flex_attention", "torch")
    size = check_integer("block_size", block_size, None)
    starts = _segment_starts(_as_batch(segments, device))
    rows, width = starts.shape
    count = -(-width // size)
    starts = torch.nn.functional.pad(starts, (0, count * size - width), value=width)

    # Query block i sees the key blocks from seen[i] to i, and all of those from whole[i] up to i.
    blocks = torch.arange(count, dtype=torch.int32, device=starts.device).repeat(rows, 1)
    seen = starts[:, ::size] // size
    whole = torch.minimum((starts[:, size - 1 :: size] + size - 1) // size, blocks)
    # Both only rise, so key block j is seen by the query blocks from j up to seen_by[j], and likewise whole.
    seen_by = torch.searchsorted(seen, blocks, right=True, out_int32=True)
    whole_by = torch.searchsorted(whole, blocks, right=True, out_int32=True)

    def listed(first: Any, end: Any, diagonal: bool) -> tuple[Any, Any]:
        """The number and the indices of the blocks in a range, and perhaps then the one on the diagonal."""
        indices = first[:, :, None] + blocks[0]
        indices = torch.where(indices < end[:, :, None], indices, blocks[:, :, None])
        return (end - first + int(diagonal))[:, None], indices[:, None]

    def mask_mod(row: Any, _head: Any, query: Any, key: Any) -> Any:
        return (key <= query) & (key >= starts[row, query])

    lists = (
        listed(seen, whole, True),
        listed(whole, blocks, False),
        listed(whole_by, seen_by, True),
        listed(blocks + 1, whole_by, False),
    )
    return flex.BlockMask(
        (width, width), *(tensor for pair in lists for tensor in pair), (size, size), mask_mod
    )
