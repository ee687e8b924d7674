"""Counting what a batch's loss is divided by."""

from typing import TYPE_CHECKING

from batchspec.spec.columns import IGNORE
from batchspec.spec.shapes import Batch

if TYPE_CHECKING:
    import torch


def count_targets(batch: Batch) -> "torch.Tensor":
    """The tokens that the loss counts. Nothing predicts the first label of a row."""
    if "shift_labels" in batch:
        return (batch["shift_labels"] != IGNORE).sum()
    if "labels" in batch:
        return (batch["labels"][:, 1:] != IGNORE).sum()
    if "completion_mask" in batch:
        return batch["completion_mask"][:, 1:].sum()
    return batch["input_ids"].new_zeros(())  # Reward pairs have no targets.


def total_weight(batch: Batch) -> "torch.Tensor":
    """COLL-19: what the sum of the weighted losses is divided by."""
    return batch["loss_weights"].sum() if "loss_weights" in batch else count_targets(batch)
