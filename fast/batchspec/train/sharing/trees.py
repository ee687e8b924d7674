"""From a padded batch to one row that holds its prefix tree, and back."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding, pad

from batchspec.fast.kernels import Array, Ints
from batchspec.fast.planning.prefixes import plan_prefixes
from batchspec.train.model.boundaries import Paths, Segments


class Tree(NamedTuple):
    """A padded batch as one row of nodes.

    Attributes:
        ids: The nodes' ids, of the shape (1, nodes).
        positions: Their positions, likewise.
        segments: The pieces and their paths.
        nodes: The node at each place of the padded batch. Padding has the number after the last node.
        host_nodes: The same on the host.
    """

    ids: Tensor
    positions: Tensor
    segments: Segments
    nodes: Tensor
    host_nodes: Ints

    def spread(self, values: Tensor) -> Tensor:
        """From a vector for each node to one for each place of the padded batch. Padding gets zeros."""
        table = pad(values.reshape(self.ids.numel(), -1), (0, 0, 0, 1))
        return embedding(self.nodes.to(values.device), table)


def grow_tree(ids: Ints, positions: Ints, is_real: Array, device: torch.device) -> Tree:
    """The three arrays have the shape of the padded batch."""
    offsets = _bounds(is_real.sum(axis=1))
    real_ids, real_positions = ids[is_real], positions[is_real]
    plan = plan_prefixes(real_ids, real_positions, offsets)
    count = int(plan.lengths.sum())

    node_ids, node_positions = np.empty((2, count), np.int64)
    node_ids[plan.nodes], node_positions[plan.nodes] = real_ids, real_positions
    nodes = np.full(ids.shape, count)
    nodes[is_real] = plan.nodes

    def to_device(values: Ints) -> Tensor:
        return torch.from_numpy(values).to(device)

    paths = None
    if plan.starts.any():
        tokens = np.concatenate(
            [plan.nodes[offsets[row] : offsets[row + 1]] for row in plan.documents.tolist()]
        )
        path_lengths = plan.starts + plan.lengths
        path_bounds = torch.from_numpy(_bounds(path_lengths)).int()
        paths = Paths(to_device(tokens), path_bounds.to(device), path_bounds, int(path_lengths.max()))
    bounds = torch.from_numpy(_bounds(plan.lengths)).int()
    segments = Segments(bounds.to(device), bounds, int(plan.lengths.max()), paths)
    return Tree(to_device(node_ids[None]), to_device(node_positions[None]), segments, to_device(nodes), nodes)


def _bounds(lengths: Ints) -> Ints:
    return np.concatenate([[0], lengths.cumsum()]).astype(np.int64)
