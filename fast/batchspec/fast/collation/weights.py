"""Per-token loss weights: COLL-19."""

from typing import Any

import numpy as np

from batchspec.fast.collation.layout import Arrangement
from batchspec.fast.kernels import Array
from batchspec.fast.kernels.layout import DOCUMENT, PADDING, PART, SEGMENT, STORED_SEGMENT
from batchspec.spec.columns import IGNORE
from batchspec.spec.shapes import Batch


def segment_weights(layout: Arrangement, weights: Array | None, stored_segments: bool) -> Array:
    """The weight of each of the batch's segments, from that of each example or of each stored segment."""
    by_segment = np.ones(len(layout.cu_seq_lens) - 1, np.float32)
    if weights is not None:
        runs = layout.runs[layout.runs[:, PART] != PADDING]
        by_segment[runs[:, SEGMENT]] = weights[runs[:, STORED_SEGMENT if stored_segments else DOCUMENT]]
    return by_segment


def loss_weights(batch: Batch, weights: Any, per_example: bool) -> Any:
    """Spread the segments' weights over their targets. The arrays are all NumPy's, or all on one torch device."""
    segments = batch["seq_idx"]
    targets: Any = batch.get("shift_labels", batch["labels"]) != IGNORE
    if "shift_labels" not in batch:
        targets[:, 0] = False
    if isinstance(segments, np.ndarray):
        counts = np.bincount(segments[targets], minlength=len(weights)).astype(np.float32)
        return np.where(
            targets, (weights / counts.clip(1) if per_example else weights)[segments], np.float32(0)
        )
    counts = segments.new_zeros(len(weights)).index_add_(0, segments.flatten(), targets.flatten().int())
    return (weights / counts.clamp(min=1) if per_example else weights)[segments].masked_fill_(~targets, 0)
