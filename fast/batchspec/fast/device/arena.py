"""Narrow values on a device, and what both layers of kernels need to expand them."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from batchspec.fast.collation.layout import Recipe
from batchspec.fast.kernels import Ints
from batchspec.spec.shapes import Batch


class Arena(NamedTuple):
    """Columns in one block of a device's memory.

    Attributes:
        data: The bytes. Each column begins at a multiple of 8.
        offsets: For each column and document, the byte where its values begin.
        columns: Each column's row in `offsets`, and its kind.
    """

    data: torch.Tensor
    offsets: torch.Tensor
    columns: dict[str, tuple[int, int]]


Expand = Callable[[Arena, Ints, tuple[int, int], Recipe], Batch]
"""Writes a batch from an arena, the runs and the shape."""


def aligned(size: int) -> int:
    return -(-size // 8) * 8
