"""From a padded batch to one row that holds its prefix tree, and back."""

import inspect
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding, pad
from transformers import DynamicCache, PreTrainedModel
from transformers.utils import ModelOutput

from batchspec.fast.kernels import Array, Ints
from batchspec.fast.planning.prefixes import plan_prefixes
from batchspec.spec import InputError
from batchspec.spec.shapes import Batch
from batchspec.train.model import lengths
from batchspec.train.model.finding import argument_names
from batchspec.train.model.heads import mark_nodes
from batchspec.train.model.layout import NO_PARENT, Forest
from batchspec.train.upstream.transformers import CACHE_ARGUMENTS

_READ = ("input_ids", "attention_mask", "position_ids", "labels", "logits_to_keep")


class PaddedRows(NamedTuple):
    """A padded batch on the host: its ids, the positions that the model would use, and which tokens are real."""

    ids: Ints
    positions: Ints
    is_real: Array

    @classmethod
    def of(cls, batch: Batch, counts_real_tokens: bool) -> "PaddedRows":
        """`counts_real_tokens` tells whether the model's own positions leave padding out, or are the columns."""
        ids, mask = batch["input_ids"].cpu().numpy(), batch.get("attention_mask")
        is_real = np.ones(ids.shape, np.bool_) if mask is None else (mask != 0).cpu().numpy()
        if is_real.shape != ids.shape:
            raise InputError(
                f"attention_mask has the shape {is_real.shape}, and input_ids {ids.shape}. Give each token one value.",
                "COLL-1",
            )
        if batch.get("position_ids") is not None:
            positions = batch["position_ids"].cpu().numpy()
        elif counts_real_tokens:
            positions = is_real.cumsum(axis=1) - 1
        else:
            positions = np.arange(ids.shape[1])
        return cls(ids, np.broadcast_to(positions, ids.shape), is_real)

    def has_left_padding(self) -> bool:
        return bool((self.is_real[:, 1:] > self.is_real[:, :-1]).any())


@dataclass(frozen=True, eq=False)
class SharedRow:
    """A padded batch as one row of nodes.

    Attributes:
        ids: The nodes' ids, of the shape (1, nodes).
        positions: Their positions, likewise.
        layout: Their runs and parents.
        nodes: The node at each place of the padded batch. Padding has the number after the last node.
        host_nodes: The same on the host.
    """

    ids: Tensor
    positions: Tensor
    layout: Forest
    nodes: Tensor
    host_nodes: Ints

    @classmethod
    def of(cls, rows: PaddedRows, device: torch.device, offsets: Ints | None = None) -> "SharedRow":
        """`offsets` tells where each document begins among the real tokens. By default each row holds one."""
        if offsets is None:
            offsets = np.concatenate([[0], rows.is_real.sum(axis=1).cumsum()])
        real_ids, real_positions = rows.ids[rows.is_real], rows.positions[rows.is_real]
        plan = plan_prefixes(real_ids, real_positions, offsets)
        parents = np.where(plan.starts > 0, plan.nodes[offsets[plan.documents] + plan.starts - 1], NO_PARENT)

        ids, positions = np.empty((2, 1, plan.lengths.sum()), np.int64)
        ids[0, plan.nodes], positions[0, plan.nodes] = real_ids, real_positions
        nodes = np.full(rows.ids.shape, ids.size)
        nodes[rows.is_real] = plan.nodes
        on_device = [torch.from_numpy(values).to(device) for values in (ids, positions, nodes)]
        return cls(on_device[0], on_device[1], Forest.of(plan.lengths, parents, device), on_device[2], nodes)

    def spread(self, values: Tensor, is_wanted: Tensor | None = None) -> Tensor:
        """From a value for each node to one for each place of the padded batch, or for the wanted ones as one row."""
        nodes = self.nodes if is_wanted is None else self.nodes[is_wanted.to(self.nodes.device)][None]
        spread = embedding(nodes.to(values.device), pad(values.reshape(self.ids.numel(), -1), (0, 0, 0, 1)))
        if spread.requires_grad and self.ids.numel() in self.host_nodes:
            spread.register_hook(partial(_refuse_read_padding, nodes == self.ids.numel()))
        return spread

    @torch.compiler.disable
    def spread_output(self, output: ModelOutput, is_wanted: Tensor | None, has_cache: bool) -> ModelOutput:
        """What the backbone would have returned for the padded batch. Padding gets zeros."""
        values = dict(output)
        values["last_hidden_state"] = self.spread(output.last_hidden_state, is_wanted)
        if is_wanted is None:
            mark_nodes(values["last_hidden_state"], self.host_nodes)
        if values.get("hidden_states"):
            values["hidden_states"] = tuple(
                None if hidden is None else self.spread(hidden) for hidden in output.hidden_states
            )
        if values.get("router_logits"):  # Each copy of a token counts in the balancing loss, as it did.
            values["router_logits"] = tuple(
                self.spread(logits).flatten(0, 1) for logits in output.router_logits
            )
        if has_cache:
            fields = inspect.signature(type(output)).parameters
            values |= {name: _NoCache() for name in CACHE_ARGUMENTS if name in fields}
        return type(output)(**values)


def _refuse_read_padding(is_padding: Tensor, gradient: Tensor | None) -> None:
    """Whatever the loss is, it has read padding if a gradient arrives there."""
    # Not `!= 0`: an overflow in half precision leaves NaN everywhere.
    if gradient is not None and (gradient[is_padding.to(gradient.device)].abs() > 0).any():
        raise InputError(
            "the loss reads outputs at padding, which use_sharing does not compute. Give the label -100 to padding, "
            "and to the first token after left padding. To train on padding, leave use_sharing out.",
            "SHARE-3",
        )


class _NoCache(DynamicCache):  # type: ignore[misc]
    """Stands where a model would have returned a cache, so that going on from it is an error."""


def expects_cache(backbone: PreTrainedModel, batch: Batch) -> bool:
    """Whether the model would have returned a cache."""
    if backbone.training and getattr(backbone, "gradient_checkpointing", False):
        return False
    if batch.get("use_cache") is not None:
        return bool(batch["use_cache"])
    return bool(getattr(backbone.config.get_text_config(), "use_cache", False))


def generates(backbone: PreTrainedModel, batch: Batch) -> bool:
    caches = [batch[name] for name in CACHE_ARGUMENTS if batch.get(name) is not None]
    if any(isinstance(cache, _NoCache) for cache in caches):
        raise InputError(
            "this cache is empty, since the batch before it shared its prefixes. Pass use_cache=True to both calls, "
            "and in training mode give the first one a DynamicCache as past_key_values.",
            "SHARE-3",
        )
    return bool(caches) or bool(batch.get("use_cache") and not backbone.training)


def is_padded(batch: Batch) -> bool:
    """False for packed batches, and for those whose mask says in full what each token sees."""
    mask, positions = batch.get("attention_mask"), batch.get("position_ids")
    if batch.get("cu_seq_lens_q") is not None:
        return False
    if mask is not None:
        return getattr(mask, "ndim", None) == 2
    return positions is None or bool((positions.diff() == 1).all())


def other_input(backbone: PreTrainedModel, batch: Batch) -> str | None:
    """An input that could tell equal tokens apart, such as images."""
    if batch.get("output_attentions"):
        return "output_attentions"
    if batch.get("is_causal") is False:
        return "is_causal=False"
    if batch.get("position_ids") is not None and batch["position_ids"].ndim != 2:
        return "positions on several axes"
    for name in argument_names(backbone):
        value = batch.get(name)
        if name not in _READ and (torch.is_tensor(value) or isinstance(value, list | dict)):
            return name
    return None


def heeded_padding(backbone: PreTrainedModel, rows: PaddedRows, recurs: bool, pools: bool) -> str | None:
    """Padding that bears on the results at real tokens, in a model that has recurrent layers or a pooling head."""
    config, (ids, positions, is_real) = backbone.config.get_text_config(), rows
    width = is_real.shape[1]
    has_gaps = np.diff(is_real.astype(np.int8), prepend=0).clip(min=0).sum(axis=1).max() > 1
    if has_gaps and recurs:
        return "padding inside a row, which takes steps of the recurrent layers,"
    if has_gaps and width > (getattr(config, "sliding_window", None) or width):
        return "padding inside a row, which takes room in the sliding window,"
    by_place = lengths.place_threshold(config)
    if by_place is not None and width > by_place.length and rows.has_left_padding():
        return f"padding before real tokens, in a row past the model's {by_place.name},"
    by_position = lengths.position_threshold(config)
    last_real = positions[is_real].max(initial=0)
    if by_position is not None and positions.max() >= max(by_position.length, last_real + 1):
        return f"padding past the model's {by_position.name}"
    if pools:  # A classifier finds the end of a row by the ids, and not by the mask.
        last = (np.arange(width) * (ids != config.pad_token_id)).argmax(axis=1)
        if not is_real[np.arange(len(ids)), last].all():
            return "other padding than the model's pad_token_id, by which its head finds a row's end,"
    return None
