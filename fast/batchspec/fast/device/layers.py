"""Choosing what expands runs on a device: one Triton kernel, or plain torch operations."""

import warnings
from functools import cache
from importlib.util import find_spec

import numpy as np
import torch

from batchspec.fast.collation.layout import Output, Recipe
from batchspec.fast.device import operations
from batchspec.fast.device.arena import Arena, Expand
from batchspec.fast.kernels.layout import LENGTH, RUN_SIZE
from batchspec.spec import BatchSpecWarning, OptionError
from batchspec.spec.columns import describe_column


def choose_layer(device: torch.device, fused: bool | None) -> Expand:
    """By default Triton's kernel on CUDA, if it runs there. Both layers give the same batches."""
    if fused is False or (fused is None and not _suits_triton(device)):
        return operations.expand
    layer = _try_triton(device)
    if not isinstance(layer, str):
        return layer
    if fused:
        raise OptionError(
            f"fused=True needs Triton, a C compiler, and a CUDA device or TRITON_INTERPRET=1. "
            f"Triton does not run on {device} ({layer}). Leave fused out."
        )
    warnings.warn(
        f"Triton does not run on {device} ({layer}), so plain torch operations make the same batches, more slowly. "
        "Pass fused=False to choose those.",
        BatchSpecWarning,
        stacklevel=5,
    )
    return operations.expand


def _suits_triton(device: torch.device) -> bool:
    return device.type == "cuda" and find_spec("triton") is not None


@cache
def _try_triton(device: torch.device) -> Expand | str:
    """The fused layer, once it has made a batch of one token on the device. Otherwise what went wrong."""
    data = torch.zeros(8, dtype=torch.uint8, device=device)
    arena = Arena(data, torch.zeros((1, 1), dtype=torch.int64, device=device), {"input_ids": (0, 0)})
    runs = np.zeros((1, RUN_SIZE), np.int64)
    runs[0, LENGTH] = 1
    tokens = Output("input_ids", ("input_ids",), 0, describe_column("input_ids").values)
    try:
        from batchspec.fast.device.fused import expand

        expand(arena, runs, (1, 1), Recipe((tokens,), ()))
    except Exception as error:  # Each of its compilers fails in its own way.
        return f"{type(error).__name__}: {error}".partition("\n")[0]
    return expand
