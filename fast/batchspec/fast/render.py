"""Writing a batch on the host."""

import numpy as np

from batchspec.fast.kernels import Array, Ints, read
from batchspec.fast.kernels import layout as fill
from batchspec.fast.kernels.layout import COMPLETION, DOCUMENT, LENGTH, PART, START
from batchspec.fast.layout import Batch, Layout, Recipe
from batchspec.fast.source import Source
from batchspec.spec import InputError
from batchspec.spec.collation import IGNORE


class HostRenderer:
    """Writes batches with Numba. A device's renderer has the same two methods."""

    def __init__(self, source: Source) -> None:
        self.source = source

    def render(self, layout: Layout, recipe: Recipe) -> Batch:
        """The per-token outputs. It also notes in the layout's verdicts what only the tokens can tell."""
        runs, shape = layout.runs, layout.shape
        size = shape[0] * shape[1]
        # One block, which the allocator hands out again for the next batch. Several would go back to the
        # system, and faulting their pages in again takes longer than filling them.
        count = len(recipe.outputs) + len(recipe.derived) + (recipe.labels is not None) * (1 + recipe.shift)
        block = iter(np.empty((count, size), np.int64))

        def blank(dtype: type = np.int64) -> Array:
            row: Array = next(block)
            return row if dtype is np.int64 else row.view(dtype)[:size]

        flat = {}
        for name, sources, padding in recipe.outputs:
            flat[name] = out = blank(np.float32 if isinstance(padding, float) else np.int64)
            self._read(runs, sources, padding, read.IDS if name == "input_ids" else read.ANY, 0, out)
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
                    allowed = read.LABELS if recipe.labels == "labels" else read.IDS
                    self._read(runs, (recipe.labels,), IGNORE, allowed, shift, labels)
                for mask in recipe.masks:
                    self._read(runs, (mask,), 0, read.MASK, shift, kept)
                    fill.apply_mask(labels, kept, IGNORE)
                fill.finish_labels(runs, labels, IGNORE, recipe.mask_first, shift == 1, layout.verdicts)
                flat["shift_labels" if shift else "labels"] = labels
        if recipe.paired:
            fill.compare_sides(runs, flat["input_ids"], layout.verdicts)
        return {name: out.reshape(shape) for name, out in flat.items()}

    def deliver(self, batch: Batch, return_tensors: str) -> Batch:
        """The batch with its arrays in the form that was asked for."""
        if return_tensors == "np":
            return batch
        import torch

        return {
            key: torch.from_numpy(value)
            if type(value) is np.ndarray
            else self.deliver(value, "pt")
            if type(value) is dict
            else value
            for key, value in batch.items()
        }

    def _read(
        self,
        runs: Ints,
        sources: tuple[str | None, ...],
        padding: float,
        allowed: int,
        shift: int,
        out: Array,
    ) -> None:
        source = self.source
        for part, name in enumerate(sources):
            if name is None:
                continue
            addresses, _, kinds = source._lists(name)
            if source._has_nulls(name):
                own = runs[runs[:, PART] == part]
                source._check_nulls(name, own[:, DOCUMENT], own[:, START] + shift, own[:, LENGTH])
            bad = read.read_runs(runs, part, addresses, kinds, shift, allowed, padding, out)
            if bad >= 0:
                example, start, length = runs[bad, [DOCUMENT, START, LENGTH]].tolist()
                fault = source._fault(
                    name, example, start + shift, length, padding if allowed == read.ANY else None
                )
                raise fault or InputError(
                    f"example {example} has values of the wrong type in {name!r}. Store it as integers.",
                    "COLL-14",
                )
