"""Running a model's head only where it is needed: once for each node, or at the targets alone.

The head stays the model's own, and gets hidden states in the batch's shape. They carry their nodes as a mark, which
is lost when anything but a slice is made of them, or when they are written to. The head then runs on every place.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from batchspec.fast.kernels import Ints
from batchspec.spec.columns import IGNORE
from batchspec.spec.shapes import Batch

WANTED = "batchspec_wanted"
"""The keyword of a mask in the batch's shape. The backbone then returns the hidden states there alone, as one row."""

_MOST_DISTINCT = 0.75  # With more distinct places than this share, copying the logits costs what it saves.
# Any other tensor might have to stay aligned with the labels.
_KNOWN_TENSORS = (
    *("input_ids", "attention_mask", "position_ids", "labels", "num_items_in_batch"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "seq_idx"),
)


class _Mark(NamedTuple):
    nodes: Ints
    version: int


def mark_nodes(hidden: Tensor, nodes: Ints) -> None:
    if not hidden.is_inference():  # Nothing would tell whether such a tensor was written to.
        hidden.batchspec_mark = _Mark(nodes, hidden._version)  # noqa: SLF001


def share_head(model: PreTrainedModel) -> list[torch.utils.hooks.RemovableHandle]:
    head, sharer = model.get_output_embeddings(), _HeadSharer()
    if head is None:
        return []
    return [
        head.register_forward_pre_hook(sharer.keep_distinct),
        head.register_forward_hook(sharer.spread_logits, prepend=True),
        model.register_forward_pre_hook(_want_targets, with_kwargs=True),
        model.register_forward_hook(_spread_scores, with_kwargs=True, prepend=True),
    ]


class _HeadSharer:
    """Holds the places during the head's call. Other hooks may replace its input, so that cannot carry them."""

    def __init__(self) -> None:
        self._places: Tensor | None = None

    @torch.compiler.disable
    def keep_distinct(self, head: torch.nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor] | None:
        self._places = None
        nodes = _nodes_of(arguments[0]) if len(arguments) == 1 else None
        if nodes is None:
            return None
        _, firsts, inverse = np.unique(nodes, return_index=True, return_inverse=True)
        if len(firsts) > _MOST_DISTINCT * nodes.size:
            return None
        [hidden] = arguments
        self._places = torch.from_numpy(inverse.reshape(nodes.shape))
        return (hidden.flatten(0, 1).index_select(0, torch.from_numpy(firsts).to(hidden.device))[None],)

    @torch.compiler.disable
    def spread_logits(self, head: torch.nn.Module, arguments: object, logits: Tensor) -> Tensor | None:
        places, self._places = self._places, None
        return None if places is None else embedding(places.to(logits.device), logits[0])


def _nodes_of(hidden: Tensor) -> Ints | None:
    """The nodes of marked hidden states, or of their last columns, which ``logits_to_keep`` takes."""
    whole = hidden if hidden._base is None else hidden._base
    mark: _Mark | None = getattr(whole, "batchspec_mark", None)
    if mark is None or mark.version != whole._version or hidden.ndim != 3:  # noqa: SLF001
        return None
    first = whole.shape[1] - hidden.shape[1]
    return mark.nodes[:, first:] if hidden.is_set_to(whole[:, first:]) else None


@torch.compiler.disable
def _want_targets(
    model: PreTrainedModel, arguments: tuple[Any, ...], batch: Batch
) -> tuple[tuple[Any, ...], Batch] | None:
    """TRL's fused head never calls the model's own, and on a CPU it would score every place, padding included."""
    labels = batch.get("labels")
    if not batch.get("fused_lm_head") or labels is None or labels.device.type != "cpu":
        return None
    if any(torch.is_tensor(value) and name not in _KNOWN_TENSORS for name, value in batch.items()):
        return None
    next_labels = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORE)
    is_wanted = next_labels != IGNORE
    if not is_wanted.any():
        return None
    return arguments, batch | {"shift_labels": next_labels[is_wanted][None], WANTED: is_wanted}


@torch.compiler.disable
def _spread_scores(model: PreTrainedModel, arguments: object, batch: Batch, output: ModelOutput) -> None:
    """The fused head gives zeros at the other places, and so does this."""
    if WANTED not in batch or not batch.get("fused_lm_head"):
        return
    is_wanted: Tensor = batch[WANTED][:, :-1]
    for name, scores in list(output.items()):
        if scores.ndim == 2:
            output[name] = scores.new_zeros(is_wanted.shape).masked_scatter(is_wanted, scores)
