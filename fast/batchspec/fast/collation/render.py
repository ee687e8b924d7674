"""Writing a batch on the host."""

from typing import Protocol, cast

import numpy as np

from batchspec.fast.collation.layout import Arrangement, Recipe
from batchspec.fast.kernels import Array, Ints, read
from batchspec.fast.kernels import layout as fill
from batchspec.fast.kernels.layout import COMPLETION, DOCUMENT, LENGTH, PART, START
from batchspec.fast.storage.documents import find_fault, lists_of
from batchspec.fast.storage.source import ColumnSource
from batchspec.spec import InputError, Piece
from batchspec.spec.columns import BITS, COLUMNS, IGNORE, INTEGERS, LABEL_IDS, NUMBERS, TOKEN_IDS, Values
from batchspec.spec.shapes import Batch

_ALLOWED = {
    TOKEN_IDS: read.IDS,
    LABEL_IDS: read.LABELS,
    BITS: read.MASK,
    INTEGERS: read.ANY,
    NUMBERS: read.ANY,
}


class Renderer(Protocol):
    """Writes batches from a layout: on the host, or on a device."""

    def render(self, layout: Arrangement, recipe: Recipe) -> Batch:
        """The per-token outputs. It also notes in the layout's verdicts what only the tokens can tell."""

    def deliver(self, batch: Batch, return_tensors: str) -> Batch:
        """The batch with its arrays in the form that was asked for."""


def renderer_of(source: ColumnSource) -> Renderer:
    """A source that is placed on a device has that device's renderer as its placement."""
    return HostRenderer(source) if source.placement is None else cast(Renderer, source.placement)


class HostRenderer:
    """Writes batches with Numba."""

    def __init__(self, source: ColumnSource) -> None:
        self.source = source

    def render(self, layout: Arrangement, recipe: Recipe) -> Batch:
        runs, shape = layout.runs, layout.shape
        size = shape[0] * shape[1]
        # One block, which the allocator hands out again for the next batch. Several would go back to the
        # system, and faulting their pages in again takes longer than filling them.
        count = len(recipe.outputs) + len(recipe.derived)
        if recipe.labels is not None:
            count += 2 if recipe.shift else 1
        block = iter(np.empty((count, size), np.int64))

        def blank(dtype: type = np.int64) -> Array:
            row: Array = next(block)
            return row if dtype is np.int64 else row.view(dtype)[:size]

        flat = {}
        for name, sources, padding, values in recipe.outputs:
            flat[name] = out = blank(np.float32 if isinstance(padding, float) else np.int64)
            self._read(runs, sources, padding, values, 0, out)
        for name in recipe.derived:
            flat[name] = out = blank(np.int32 if name == "seq_idx" else np.int64)
            if name == "position_ids":
                fill.fill_positions(runs, out)
            elif name == "seq_idx":
                fill.fill_segments(runs, out)
            elif name == "side_ids":
                fill.fill_sides(runs, out)
            else:
                fill.fill_mask(runs, out, COMPLETION if name == "completion_mask" else 0)
        if recipe.labels is not None:
            kept = np.empty(size if recipe.masks else 0, np.int64)
            for shift in range(1 + recipe.shift):
                labels = blank()
                if recipe.labels == "input_ids" and not shift:
                    fill.copy_tokens(runs, flat["input_ids"], IGNORE, labels)
                else:
                    self._read(runs, (recipe.labels,), IGNORE, COLUMNS[recipe.labels].values, shift, labels)
                for mask in recipe.masks:
                    self._read(runs, (mask,), 0, BITS, shift, kept)
                    fill.apply_mask(labels, kept, IGNORE)
                fill.finish_labels(runs, labels, IGNORE, recipe.mask_first, shift == 1, layout.verdicts)
                flat["shift_labels" if shift else "labels"] = labels
        if recipe.paired:
            fill.compare_sides(runs, flat["input_ids"], layout.verdicts)
        return {name: out.reshape(shape) for name, out in flat.items()}

    def deliver(self, batch: Batch, return_tensors: str) -> Batch:
        if return_tensors == "np":
            return batch
        import torch

        delivered = {}
        for key, value in batch.items():
            if type(value) is np.ndarray:
                value = torch.from_numpy(value)
            elif type(value) is dict:
                value = self.deliver(value, "pt")
            delivered[key] = value
        return delivered

    def _read(
        self,
        runs: Ints,
        sources: tuple[str | None, ...],
        padding: float,
        values: Values,
        shift: int,
        out: Array,
    ) -> None:
        source = self.source
        for part, name in enumerate(sources):
            if name is None:
                continue
            addresses, _, kinds = lists_of(source, name)
            if source.has_hidden_nulls(name):
                of_part = runs[runs[:, PART] == part]
                source.refuse_hidden_nulls(
                    name, of_part[:, DOCUMENT], of_part[:, START] + shift, of_part[:, LENGTH]
                )
            bad = read.read_runs(runs, part, addresses, kinds, shift, _ALLOWED[values], padding, out)
            if bad >= 0:
                example, start, length = runs[bad, [DOCUMENT, START, LENGTH]].tolist()
                fault = find_fault(source, name, Piece(example, start + shift, length), values)
                raise fault or InputError(
                    f"example {example} has values of the wrong type in {name!r}. Store it as integers.",
                    "COLL-14",
                )
