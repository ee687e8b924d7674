"""Choosing what expands runs on a device: one Triton kernel, or plain torch operations."""

from importlib.util import find_spec

import torch

from batchspec.fast.device.arena import Expand
from batchspec.spec import OptionError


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
