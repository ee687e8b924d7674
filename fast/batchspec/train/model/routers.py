"""Keeping the padding of packed rows out of the balancing loss of a mixture of experts.

A packed batch has no ``attention_mask``, so transformers would count its padding as tokens.
"""

import torch
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from batchspec.spec.shapes import GivenBatch
from batchspec.train.model.finding import find_backbones


def has_router(model: PreTrainedModel) -> bool:
    return hasattr(model.config.get_text_config(), "output_router_logits")


def route_real_tokens(model: PreTrainedModel) -> None:
    """Make the model report its router's logits for real tokens only, in batches with ``cu_seq_lens_unpadded``."""
    if has_router(model) and not hasattr(model, "batchspec_router_hook"):
        outermost = find_backbones(model)[0]
        model.batchspec_router_hook = outermost.register_forward_hook(_drop_padding, with_kwargs=True)


def _drop_padding(
    backbone: PreTrainedModel, arguments: object, batch: GivenBatch, output: ModelOutput
) -> None:
    if "cu_seq_lens_unpadded" not in batch or not getattr(output, "router_logits", None):
        return
    segments = batch["seq_idx"].flatten().long()
    places = torch.arange(len(segments), device=segments.device) - batch["cu_seq_lens_q"][segments]
    is_real = places < batch["cu_seq_lens_unpadded"].diff()[segments]
    is_real[0] |= ~is_real.any()  # The balance of no tokens is undefined.
    output["router_logits"] = tuple(
        logits.reshape(len(segments), -1)[is_real.to(logits.device)] for logits in output.router_logits
    )
