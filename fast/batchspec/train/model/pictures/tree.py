"""From what a language model gets of a padded batch with pictures to the same for its prefix tree."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from batchspec.spec.shapes import Batch
from batchspec.train.model.layout import Unservable
from batchspec.train.model.prefixes import SharedRow

_DEEPSTACK, _ITS_PLACES = "deepstack_visual_embeds", "visual_pos_masks"
_DIFFER = "equal prompts reach its language model with different inputs"
_KEYS_PER_WIDTH = (
    6  # A token's other work in a layer costs what attending to this many keys for each hidden unit does.
)


class TreeInputs:
    """Takes each node's inputs from its first copy, and raises `Unservable` if another copy has other inputs.

    So two tokens are never one node on the word of their ids alone.
    """

    def __init__(self, row: SharedRow) -> None:
        self._row, count = row, row.ids.numel()
        _, firsts = np.unique(row.host_nodes, return_index=True)
        self._firsts = torch.from_numpy(firsts[:count]).to(row.nodes.device)
        self._is_real = row.nodes < count

    def of(self, batch: Batch, names: list[str]) -> Batch:
        """The inputs with these names, apart from the mask."""
        inputs: Batch = {}
        for name in names:
            value = batch.get(name)
            if name == "attention_mask" or not isinstance(value, Tensor | list | Mapping):
                continue
            if name == "position_ids":
                inputs[name] = self._take_positions(value)
            elif name == _DEEPSTACK:
                inputs[name] = [self._take_at(batch[_ITS_PLACES], layer) for layer in value]
            elif isinstance(value, Tensor) and value.shape[:2] == self._row.nodes.shape:
                inputs[name] = self._take(value)
            else:
                raise Unservable(f"its language model gets a further input, {name}")
        return {"position_ids": self._row.positions} | inputs

    def _take(self, values: Tensor) -> Tensor:
        taken = values.flatten(0, 1)[self._firsts.to(values.device)]
        is_real = self._is_real.to(values.device)
        if not taken.detach()[self._row.nodes.to(values.device)[is_real]].equal(values.detach()[is_real]):
            raise Unservable(_DIFFER)
        return taken[None]

    def _take_positions(self, positions: Tensor) -> Tensor:
        """One row of positions may stand for all, and several axes come before the rows."""
        by_token = positions.expand(*positions.shape[:-2], *self._row.nodes.shape)
        if positions.ndim == 2:
            return self._take(by_token)
        return self._take(by_token.movedim(0, 2)).movedim(2, 0)

    def _take_at(self, is_there: Tensor, values: Tensor) -> Tensor:
        """The same for values that only some places have."""
        is_there = is_there.to(values.device)
        everywhere = values.new_zeros(*is_there.shape, values.shape[-1]).index_put((is_there,), values)
        return self._take(everywhere)[self._take(is_there)]

    def dense_masks_pay(self, hidden_size: int) -> bool:
        """Whether the tree costs less than the padded batch, though each node is scored against all others."""
        (rows, width), count = self._row.nodes.shape, len(self._firsts)
        other_work = _KEYS_PER_WIDTH * hidden_size
        return bool(count * (other_work + count) < rows * width * (other_work + width))

    def dense_mask(self, mask: object) -> Tensor:
        """The model's own mask, as one among the nodes. It lets the tokens of a picture see each other."""
        rows, width = self._row.nodes.shape
        if not isinstance(mask, Tensor) or mask.shape != (rows, 1, width, width):
            raise Unservable("its images attend by a mask of their own, which needs eager attention or SDPA")
        nodes, count, is_real = self._row.nodes, len(self._firsts), self._is_real
        sees = (mask[:, 0] if mask.dtype == torch.bool else mask[:, 0] == 0).to(nodes.device)
        sees = sees & is_real[:, None]
        by_node = sees.new_zeros(count + 1, count + 1)
        by_node[:count].scatter_(1, nodes[self._firsts // width], sees.flatten(0, 1)[self._firsts])
        # Every copy of a node must see the same nodes, and no others.
        agrees = (by_node[nodes[:, :, None], nodes[:, None, :]] == sees).all(dim=2)
        agrees &= by_node.sum(dim=1)[nodes] == sees.sum(dim=2)
        if not agrees[is_real].all():
            raise Unservable("its prompts attend both ways, past the place where they begin to differ")
        by_node = by_node[None, None, :count, :count].to(mask.device).contiguous()
        if mask.dtype == torch.bool:
            return by_node
        return mask.new_zeros(by_node.shape).masked_fill(~by_node, torch.finfo(mask.dtype).min)
