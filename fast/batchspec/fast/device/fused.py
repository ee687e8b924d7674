"""Expanding runs with one launch of the Triton kernel. For a small batch, the host's work is most of the time."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch

from batchspec.fast.collation.layout import Recipe
from batchspec.fast.core.tensors import host_buffer, working_on
from batchspec.fast.device.arena import Arena
from batchspec.fast.device.triton_kernel import expand_runs
from batchspec.fast.kernels import Ints
from batchspec.spec.shapes import Batch

BLOCK = 1024

_DERIVED = {
    "ATTENTION": "attention_mask",
    "COMPLETION": "completion_mask",
    "POSITIONS": "position_ids",
    "SIDES": "side_ids",
}


class Program:
    """What stays the same from one batch to the next.

    Attributes:
        wide: The names of the int64 outputs, in the kernel's order.
        narrow: Those of the 32-bit ones.
        constants: The kernel's constant arguments, in its order.
        channels: What it reads for each output, the labels and their masks.
    """

    def __init__(self, recipe: Recipe, columns: dict[str, tuple[int, int]]) -> None:
        floats = [output for output in recipe.outputs if isinstance(output.padding, float)]
        integers = [output for output in recipe.outputs if not isinstance(output.padding, float)]
        labels = ["labels", "shift_labels"][: 0 if recipe.labels is None else 1 + recipe.shift]
        derived = [name for name in _DERIVED.values() if name in recipe.derived]
        segments = ["seq_idx"] * ("seq_idx" in recipe.derived)
        self.wide = [*(output.name for output in integers), *labels, *derived]
        self.narrow = [*(output.name for output in floats), *segments]
        constants = {
            "INTEGERS": len(integers),
            "FLOATS": len(floats),
            "LABELS": len(labels),
            "MASKS": len(recipe.masks),
            "LABELS_ARE_IDS": recipe.labels == "input_ids",
            "MASK_FIRST": recipe.mask_first,
            "SEGMENTS": bool(segments),
            "BLOCK": BLOCK,
            **{constant: name in derived for constant, name in _DERIVED.items()},
        }
        self.constants = [constants[name] for name in expand_runs.arg_names if name in constants]
        reads = [(output.sources, output.padding) for output in (*integers, *floats)]
        reads += [((name,), 0) for name in (recipe.labels, *recipe.masks) if name]
        self.channels = np.array([_channel(columns, *read) for read in reads], np.int64).ravel()
        self._compiled: dict[object, Any] = {}

    def launch(self, tensors: tuple[torch.Tensor, ...], documents: int, runs: int, size: int) -> None:
        """Triton's own search for the compiled kernel takes longer than a small batch does, so keep its find."""
        # All that it specializes on. Every tensor begins an allocation, and so is aligned.
        key = tensors[0].device, documents < 2**31, runs < 2**31, size < 2**31, size % 16 == 0, size == 1
        grid, arguments = (-(-size // BLOCK), 1, 1), (*tensors, documents, runs, size, *self.constants)
        if (compiled := self._compiled.get(key)) is None:  # It stays None in the interpreter.
            self._compiled[key] = expand_runs[grid](*arguments)
        else:
            compiled[grid](*arguments)


def _channel(
    columns: dict[str, tuple[int, int]], sources: tuple[str | None, ...], padding: float
) -> list[int]:
    rows, kinds = zip(*(columns[name] if name else (0, 0) for name in (*sources, None, None)[:3]))
    return [*rows, *kinds, int(np.float32(padding).view(np.int32)) if isinstance(padding, float) else padding]


@lru_cache(maxsize=256)
def _program(recipe: Recipe, columns: tuple[tuple[str, tuple[int, int]], ...], *_paddings: str) -> Program:
    """The paddings are in the key as text, because 0, 0.0 and -0.0 are equal."""
    return Program(recipe, dict(columns))


def expand(arena: Arena, runs: Ints, shape: tuple[int, int], recipe: Recipe) -> Batch:
    device = arena.data.device
    program = _program(
        recipe, tuple(arena.columns.items()), *[str(output.padding) for output in recipe.outputs]
    )
    staging = host_buffer(runs.size + len(program.channels), torch.int64, device)
    np.concatenate((runs.ravel(), program.channels), out=staging.numpy())
    table = staging.to(device, non_blocking=True)

    wide = narrow = torch.empty((len(program.wide), *shape), dtype=torch.int64, device=device)
    if program.narrow:
        narrow = torch.empty((len(program.narrow), *shape), dtype=torch.int32, device=device)
    tensors = arena.data, arena.offsets, table, wide, narrow
    with working_on(device):
        program.launch(tensors, arena.offsets.shape[1], len(runs), shape[0] * shape[1])
    batch = dict(zip(program.wide, wide.unbind()))
    for name, out in zip(program.narrow, narrow.unbind() if program.narrow else ()):
        batch[name] = out if name == "seq_idx" else out.view(torch.float32)
    return batch
