"""Attention masks: which places are padding, and, from a dense mask, what each token sees."""

import importlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchspec.conformance.meaning.faults import Undecodable
from batchspec.conformance.meaning.reading import MASKS, Array, BatchColumn, Sheet, as_array

_HIDDEN = -1000
"""Added to a score, this or less leaves no attention."""


@dataclass
class DenseMask:
    """A mask with an entry for each pair of places in a row.

    Attributes:
        sees: Whether a query attends to a key, with the shape (rows, width, width).
        real: For each place, whether it sees itself. The others are padding.
        parents: For each place, the last one before it that it sees, or -1.
        sees_more: Whether it sees an earlier place that its parent does not, or sees padding.
        sees_less: Whether its parent sees an earlier place that it does not.
        blind: Whether it has no key at all, so that its softmax is undefined.
    """

    key: str
    sees: Array
    real: Array
    parents: Array
    sees_more: Array
    sees_less: Array
    blind: Array


def read_masks(sheet: Sheet) -> tuple[BatchColumn | None, DenseMask | None]:
    """The batch's mask of two dimensions, and its dense mask."""
    flat, dense = None, None
    for key in sheet.present(MASKS):
        value = sheet.batch[key]
        mask = as_array(key, _spelled_out(value, sheet) if hasattr(value, "mask_mod") else value)
        if mask.ndim <= 2:
            flat = sheet.column(key, mask)
            if (mask < 0).any():
                flat = BatchColumn(key, _attends(flat.values))
        elif sheet.width > 1 and mask.shape == (sheet.rows, 1, 1, sheet.width):
            flat = BatchColumn(key, _attends(mask).reshape(-1))
        elif sheet.size:
            dense = _read_dense(key, mask, sheet)
    return flat, dense


def _spelled_out(block_mask: Any, sheet: Sheet) -> Any:
    """Flex attention's BlockMask holds a function of the places."""
    flex = importlib.import_module("torch.nn.attention.flex_attention")
    device = block_mask.kv_indices.device
    return flex.create_mask(block_mask.mask_mod, sheet.rows, 1, sheet.width, sheet.width, device)


def _attends(mask: Array) -> Array:
    """Floats are added to the scores, and so are integers that go below 0."""
    if mask.dtype.kind == "f" or mask.min() < 0:
        return mask > _HIDDEN
    return mask.astype(bool)


def _read_dense(key: str, mask: Array, sheet: Sheet) -> DenseMask:
    rows, width = sheet.rows, sheet.width
    if mask.ndim > 4 or mask.shape[0] not in (1, rows) or mask.shape[-2:] != (width, width):
        raise sheet.misfit(key, mask.shape)
    heads = _attends(mask).reshape(mask.shape[0], -1, width, width)
    if (heads != heads[:, :1]).any():
        raise Undecodable(f"{key}, of shape {mask.shape}, differs from head to head")
    sees = np.broadcast_to(heads[:, 0], (rows, width, width))
    real = sees.diagonal(axis1=1, axis2=2)
    parents = np.empty((rows, width), np.int64)
    sees_more, sees_less = np.empty((2, rows, width), bool)
    for row in range(rows):
        earlier = np.tril(sees[row], -1)
        sees_padding = (earlier & ~real[row]).any(axis=1)
        earlier &= real[row]
        has_parent = earlier.any(axis=1)
        parent = width - 1 - earlier[:, ::-1].argmax(axis=1)
        inherited = earlier[parent]
        inherited[np.arange(width), parent] = True
        inherited &= has_parent[:, None]
        parents[row] = np.where(has_parent, row * width + parent, -1)
        sees_more[row] = (earlier & ~inherited).any(axis=1) | sees_padding
        sees_less[row] = (inherited & ~earlier).any(axis=1)
    blind: Array = np.asarray(~sees.any(axis=2))
    if hasattr(sheet.batch[key], "mask_mod"):  # Flex attention gives zeros there.
        blind[:] = False
    elif mask.min() < 0:  # A finite number, however low, gives even attention.
        blind &= np.isneginf(mask.reshape(heads.shape)[:, 0].max(axis=2))
    return DenseMask(key, sees, *(own.ravel() for own in (real, parents, sees_more, sees_less, blind)))


def unfold(mask: DenseMask, places: Array, is_target: Array) -> list[list[int]]:
    """The path from each root to each leaf, for a mask in which documents share a prefix.

    A later branch with no target of its own is padding that looks at the text, and is left out.
    """
    parents = mask.parents.tolist()
    paths, seen = [], set[int]()
    for leaf in np.setdiff1d(places, mask.parents[places]).tolist():
        path = [leaf]
        while parents[path[-1]] >= 0:
            path.append(parents[path[-1]])
        own = [place for place in path if place not in seen]
        if len(own) == len(path) or is_target[own].any():
            paths.append(path[::-1])
            seen.update(own)
    return paths
