"""Moving data to torch devices. torch is imported only when one of these is called."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

import numpy as np

from batchspec.fast.kernels import Array
from batchspec.spec import OptionError
from batchspec.spec.errors import require
from batchspec.spec.shapes import Batch, GivenBatch

if TYPE_CHECKING:
    import torch


def check_device(name: "str | torch.device") -> "torch.device":
    torch = require("torch", "torch")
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


def working_on(device: "torch.device") -> AbstractContextManager[object]:
    """Make a GPU the current one. Pinning and launching use that, and in a new thread it is GPU 0."""
    import torch

    is_other = device.type == "cuda" and device.index != torch.cuda.current_device()
    context: AbstractContextManager[object] = torch.cuda.device(device) if is_other else nullcontext()
    return context


def host_buffer(size: int, dtype: "torch.dtype", device: "torch.device") -> "torch.Tensor":
    """Memory that can be copied to the device without waiting. torch reuses it only after that copy."""
    import torch

    with working_on(device):
        return torch.empty(size, dtype=dtype, pin_memory=device.type == "cuda")


def send(array: Array, device: "torch.device") -> "torch.Tensor":
    """Copy a small array to the device without waiting."""
    import torch

    tensor = torch.from_numpy(np.ascontiguousarray(array))
    if device.type != "cuda":
        return tensor.to(device)
    with working_on(device):
        return tensor.pin_memory().to(device, non_blocking=True)


def move_batch(batch: GivenBatch, device: "torch.device") -> Batch:
    """The batch with its tensors and masks on a device."""
    moved = {}
    for key, value in batch.items():
        if isinstance(value, Mapping):
            moved[key] = move_batch(value, device)
        elif hasattr(value, "record_stream"):
            # A copy to the host must finish before it is read. One to a GPU is ordered by its stream.
            moved[key] = value.to(device, non_blocking=device.type == "cuda")
        else:
            moved[key] = value
    return moved


def tensors_in(value: object) -> Iterator["torch.Tensor"]:
    """Every tensor that a batch holds: a ``BlockMask`` has some in its attributes, and some in its function."""
    if hasattr(value, "record_stream"):
        yield value
    elif isinstance(value, Mapping):
        for inner in value.values():
            yield from tensors_in(inner)
    elif hasattr(value, "mask_mod"):
        yield from tensors_in(vars(value))
        yield from tensors_in(inspect.getclosurevars(value.mask_mod).nonlocals)
