"""The one record of a batch's layout, and how it travels to a model's layers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from batchspec.fast.kernels import Ints
from batchspec.spec import OptionError

LAYOUT = "batchspec_layout"
"""The keyword under which a `Forest` reaches the layers, also when checkpointing runs them again."""

NO_PARENT = -1


class Unservable(OptionError):
    """The model does something that cannot be computed by a layout.

    Attributes:
        reason: What that is, to follow the model's name.
    """

    def __init__(self, reason: str) -> None:
        super().__init__(
            f"the model cannot attend by segment: {reason}. Pass attention='model', or leave use_attention out.",
            "COLL-7",
        )
        self.reason = reason


@dataclass(frozen=True, eq=False)
class Forest:
    """A batch's tokens as runs, with the rows laid end to end.

    A run begins a document, or follows some token of an earlier run: its parent. A token sees its **path**, which is
    its ancestors and itself. A packed batch is the forest in which no run has a parent.

    It is no tuple, since accelerate moves each tensor in a tuple to the layer's device.

    Attributes:
        bounds: Where each run begins, and then the total, as int32 on the batch's device. A run may be empty.
        host_bounds: The same on the host, so that no layer waits for the device.
        longest: A length that no run passes.
        parents: For each run, the token that it follows, or `NO_PARENT`. None if no run has a parent.
        paths: With parents, the paths of the runs' last tokens, as a packed batch of their own.
        path_tokens: With parents, the token at each place of `paths`, on the batch's device.
        derived: What the first layer has worked out from this record, for the others.
    """

    bounds: Tensor
    host_bounds: Tensor
    longest: int
    parents: Ints | None = None
    paths: "Forest | None" = None
    path_tokens: Tensor | None = None
    derived: dict[object, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, lengths: Ints, parents: Ints | None, device: torch.device) -> "Forest":
        """The forest of runs with these lengths and parents."""
        bounds = np.concatenate([[0], np.cumsum(lengths)])
        host_bounds = torch.from_numpy(bounds).int()
        runs = host_bounds.to(device), host_bounds, int(np.max(lengths))
        if parents is None or (parents == NO_PARENT).all():
            return cls(*runs)

        paths: list[Ints] = []
        parent_runs = np.searchsorted(bounds, parents, side="right") - 1
        for (start, end), parent, parent_run in zip(pairwise(bounds), parents, parent_runs):
            path = np.arange(start, end)
            if parent != NO_PARENT:
                after_parent = bounds[parent_run + 1] - parent - 1
                path = np.concatenate([paths[parent_run][: len(paths[parent_run]) - after_parent], path])
            paths.append(path)
        as_runs = cls.of(np.array(list(map(len, paths))), None, device)
        return cls(*runs, parents, as_runs, torch.from_numpy(np.concatenate(paths)).to(device))

    def depths(self) -> Ints:
        """For each token, how many tokens lie before it on its path."""
        bounds = self.host_bounds.numpy()
        path_lengths = np.diff((self.paths or self).host_bounds.numpy())
        depths: Ints = np.arange(bounds[-1]) + np.repeat(path_lengths - bounds[1:], np.diff(bounds))
        return depths

    def previous_tokens(self) -> Ints:
        """For each token, the one before it on its path, or `NO_PARENT`."""
        bounds = self.host_bounds.numpy()
        is_filled = np.diff(bounds) > 0
        previous = np.arange(bounds[-1]) - 1
        previous[bounds[:-1][is_filled]] = NO_PARENT if self.parents is None else self.parents[is_filled]
        return previous

    def in_chunks(self, size: int) -> "Forest":
        """The forest in which each path begins anew after every `size` tokens."""
        if ("chunks", size) not in self.derived:
            previous = np.where(self.depths() % size == 0, NO_PARENT, self.previous_tokens())
            starts = np.flatnonzero((previous == NO_PARENT) | (previous != np.arange(len(previous)) - 1))
            lengths = np.diff(starts, append=len(previous))
            self.derived["chunks", size] = Forest.of(lengths, previous[starts], self.bounds.device)
        chunks: Forest = self.derived["chunks", size]
        return chunks


def empty_mask(tokens: Tensor) -> Tensor:
    """The ``attention_mask`` of a batch that has a layout. It keeps transformers from building a real one."""
    return torch.empty(len(tokens), 0, dtype=torch.bool, device=tokens.device)


def is_empty_mask(mask: object) -> bool:
    return isinstance(mask, Tensor) and bool(mask.numel() == 0)


def mask_with_keywords(tokens: Tensor, keywords: Mapping[str, Any]) -> Tensor:
    """An empty mask that carries keywords past a module which passes on only its mask, as Mamba's do."""
    mask = empty_mask(tokens)
    mask.batchspec_keywords = keywords
    return mask


def keywords_in(mask: object) -> dict[str, Any]:
    return dict(getattr(mask, "batchspec_keywords", {}))
