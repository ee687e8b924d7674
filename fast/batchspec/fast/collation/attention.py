"""Arguments and masks for attention kernels that keep the segments of a row apart.

Each function takes a packed, padding-free or shared-prompt batch, on any device, or segment lengths: one list
for each row, or a single list for one row. Short rows get one more segment, for their padding. None waits for
the device, unless it is asked to move a batch from there to the host.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from batchspec.fast.core.lengths import offsets_of, read_lengths
from batchspec.fast.core.tensors import check_device, move_batch, send
from batchspec.fast.kernels import Array
from batchspec.spec import InputError
from batchspec.spec.errors import require
from batchspec.spec.options.checks import as_python, check_integer
from batchspec.spec.options.collation import LOWEST_FLOAT32
from batchspec.spec.shapes import GivenBatch

if TYPE_CHECKING:
    import torch
    from torch import Tensor
    from torch.nn.attention.flex_attention import BlockMask

Segments = GivenBatch | Sequence[Sequence[int]] | Sequence[int]


def _as_batch(segments: Segments, device: "str | torch.device | None") -> GivenBatch:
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
        return tensors if device is None else move_batch(tensors, check_device(device))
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


def hidden_from(batch: GivenBatch, places: Any) -> Any:
    """For each row, query and key, whether the key is hidden. It works on arrays and on tensors."""
    owners = batch["seq_idx"]
    hidden = (places > places[:, None]) | (owners[:, :, None] != owners[:, None, :])
    if "side_ids" in batch:
        sides = batch["side_ids"]
        hidden |= (sides[:, None, :] >= 0) & (sides[:, None, :] != sides[:, :, None])
    return hidden


def additive(hidden: Array) -> Array:
    return np.where(hidden, np.float32(LOWEST_FLOAT32), np.float32(0))[:, None]


def varlen_arguments(segments: Segments, *, device: "str | torch.device | None" = None) -> dict[str, Any]:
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


def additive_mask(
    segments: Segments, *, dtype: "torch.dtype | None" = None, device: "str | torch.device | None" = None
) -> "Tensor":
    """A causal mask of shape ``(rows, 1, width, width)``: 0 where a token may attend, else the type's minimum.

    `dtype` is the model's, and float32 by default. It takes memory in the square of the width.
    """
    torch = require("torch", "torch")
    batch = _as_batch(segments, device)
    hidden = hidden_from(batch, torch.arange(batch["seq_idx"].shape[1], device=batch["seq_idx"].device))
    mask = torch.zeros(hidden.shape, dtype=dtype or torch.float32, device=hidden.device)
    return mask.masked_fill_(hidden, torch.finfo(mask.dtype).min)[:, None]


def block_mask(
    segments: Segments, *, block_size: int = 128, device: "str | torch.device | None" = None
) -> "BlockMask":
    """A causal ``BlockMask`` for FlexAttention, built from the boundaries with no token-by-token mask."""
    torch, flex = require("torch", "torch"), require("torch.nn.attention.flex_attention", "torch")
    size = check_integer("block_size", block_size, None)
    batch = _as_batch(segments, device)
    # Where each token's segment starts.
    starts = torch.searchsorted(batch["seq_idx"], batch["seq_idx"], out_int32=True)
    rows, width = starts.shape
    count = -(-width // size)
    starts = torch.nn.functional.pad(starts, (0, count * size - width), value=width)

    # Query block i sees the key blocks from seen[i] to i, and all of those from whole[i] up to i.
    blocks = torch.arange(count, dtype=torch.int32, device=starts.device).repeat(rows, 1)
    seen = starts[:, ::size] // size
    whole = torch.minimum((starts[:, size - 1 :: size] + size - 1) // size, blocks)
    sides = None
    if "cu_seq_lens_q" not in batch:  # In a shared prompt, any block may hold part of the other side.
        sides, whole = torch.nn.functional.pad(batch["side_ids"], (0, count * size - width)), blocks
    # Both only rise, so key block j is seen by the query blocks from j up to seen_by[j], and likewise whole.
    seen_by = torch.searchsorted(seen, blocks, right=True, out_int32=True)
    whole_by = torch.searchsorted(whole, blocks, right=True, out_int32=True)

    def listed(first: "Tensor", end: "Tensor", diagonal: bool) -> tuple["Tensor", "Tensor"]:
        """The number and the indices of the blocks in a range, and perhaps then the one on the diagonal."""
        indices = first[:, :, None] + blocks[0]
        indices = torch.where(indices < end[:, :, None], indices, blocks[:, :, None])
        return (end - first + int(diagonal))[:, None], indices[:, None]

    def mask_mod(row: "Tensor", _head: "Tensor", query: "Tensor", key: "Tensor") -> "Tensor":
        visible = (key <= query) & (key >= starts[row, query])
        return (
            visible
            if sides is None
            else visible & ((sides[row, key] < 0) | (sides[row, key] == sides[row, query]))
        )

    lists = (
        listed(seen, whole, True),
        listed(whole, blocks, False),
        listed(whole_by, seen_by, True),
        listed(blocks + 1, whole_by, False),
    )
    return flex.BlockMask(
        (width, width), *(tensor for pair in lists for tensor in pair), (size, size), mask_mod
    )
