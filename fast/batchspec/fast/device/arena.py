"""Narrow values on a device, and what both layers of kernels need to expand them."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import torch

from batchspec.fast.kernels import Array, Ints
from batchspec.fast.layout import Batch, Recipe
from batchspec.spec import OptionError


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


def host_buffer(size: int, device: torch.device) -> torch.Tensor:
    """Bytes that can be copied to the device without waiting. torch reuses them only after that copy."""
    return torch.empty(size, dtype=torch.uint8, pin_memory=device.type == "cuda")


def send(array: Array, device: torch.device) -> torch.Tensor:
    """Copy a small array to the device without waiting."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def check_device(name: Any) -> torch.device:
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        raise OptionError(f"{name!r} is not a torch device. Use 'cuda', 'cuda:N' or 'cpu'.") from None
    if device.type != "cuda":
        return device
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if (device.index or 0) >= count:
        raise OptionError(
            f"{name} was asked for, but torch {torch.__version__} sees {count} CUDA devices. "
            "Use one that it sees, install a CUDA build of torch, or use 'cpu'."
        )
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def choose_layer(device: torch.device, fused: bool | None) -> Expand:
    """Triton's fused kernel on CUDA, if it is installed, and otherwise plain torch operations."""
    if fused is None:
        fused = device.type == "cuda" and find_spec("triton") is not None
    if not fused:
        from batchspec.fast.device.operations import expand

        return expand
    if find_spec("triton") is None:
        raise OptionError(
            "fused=True needs Triton, which comes with torch's CUDA builds for Linux. Leave fused out."
        )
    from batchspec.fast.device import fused as launcher
    from batchspec.fast.device.triton_kernel import INTERPRETED

    if device.type != "cuda" and not INTERPRETED:
        raise OptionError("fused=True needs a CUDA device, or TRITON_INTERPRET=1. Leave fused out.")
    return launcher.expand
