"""Keeping the padding of packed rows out of the balancing loss of a mixture of experts.

A packed batch has no ``attention_mask``, so transformers would count its padding as tokens.
"""

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from batchspec.spec.columns import IGNORE
from batchspec.spec.shapes import Batch, GivenBatch
from batchspec.train.model.finding import find_backbones
from batchspec.train.model.layout import NO_PARENT

_REAL_TOKENS = "batchspec_real_tokens"


def has_router(model: PreTrainedModel) -> bool:
    return hasattr(model.config.get_text_config(), "output_router_logits")


def route_real_tokens(model: PreTrainedModel) -> None:
    """Make the model report its router's logits for real tokens only, in batches that `mark_real_tokens` has seen."""
    if has_router(model) and not hasattr(model, "batchspec_router_hook"):
        outermost = find_backbones(model)[0]
        model.batchspec_router_hook = outermost.register_forward_hook(_drop_padding, with_kwargs=True)


def mark_real_tokens(batch: Batch) -> None:
    """Add to a packed batch, or to one of trees, which of its places are no padding."""
    if "run_lengths" in batch:
        batch[_REAL_TOKENS] = _in_trained_runs(batch)
    elif "cu_seq_lens_unpadded" in batch:
        segments = batch["seq_idx"].flatten().long()
        places = torch.arange(len(segments), device=segments.device) - batch["cu_seq_lens_q"][segments]
        batch[_REAL_TOKENS] = places < batch["cu_seq_lens_unpadded"].diff()[segments]


def _in_trained_runs(batch: GivenBatch) -> Tensor:
    """Among trees, padding is a run that has no target and is in no tree."""
    lengths, parents = np.array(batch["run_lengths"]), np.array(batch["run_parents"])
    runs = np.repeat(np.arange(len(lengths)), lengths)
    is_real = parents != NO_PARENT
    is_real[runs[parents[is_real]]] = True
    is_real[runs[(batch["labels"].flatten() != IGNORE).cpu().numpy()]] = True
    return torch.from_numpy(is_real[runs])


def _drop_padding(
    backbone: PreTrainedModel, arguments: object, batch: GivenBatch, output: ModelOutput
) -> None:
    if _REAL_TOKENS not in batch or not getattr(output, "router_logits", None):
        return
    is_real = batch[_REAL_TOKENS].clone()
    is_real[0] |= ~is_real.any()  # The balance of no tokens is undefined.
    output["router_logits"] = tuple(
        logits.reshape(len(is_real), -1)[is_real.to(logits.device)] for logits in output.router_logits
    )
