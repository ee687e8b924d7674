"""Writing batches on a device: from tokens that live there, or from tokens that are staged for each batch."""

import copy
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise

import numpy as np
import pyarrow as pa
import torch

from batchspec.fast.collation.layout import Arrangement, Recipe
from batchspec.fast.collation.render import HostRenderer
from batchspec.fast.core.arrow import ArrowColumn, is_list, is_number
from batchspec.fast.core.lengths import offsets_of
from batchspec.fast.core.tensors import check_device, host_buffer, send
from batchspec.fast.device.arena import Arena, aligned
from batchspec.fast.device.layers import choose_layer
from batchspec.fast.device.summary import (
    FLOAT,
    NARROW,
    Targets,
    doubtful,
    find_stretches,
    kind_of,
    pairs_of_equal_length,
    read_pieces,
)
from batchspec.fast.kernels import Array, Ints
from batchspec.fast.kernels.layout import DOCUMENT, LENGTH, PART, START, TRAINS
from batchspec.fast.kernels.summary import measure_common
from batchspec.fast.storage.source import ArrowSource
from batchspec.spec import InputError, OptionError
from batchspec.spec.columns import TARGET_COLUMNS, Role, describe_column
from batchspec.spec.preferences import PAIR_IDS
from batchspec.spec.shapes import Batch

_CHUNK_TOKENS = 2**23


class DeviceRenderer:
    """What the two have in common. `store` is on the host, and finds the words for a fault."""

    holds_tokens = False

    def __init__(self, store: ArrowSource, device: str | torch.device, fused: bool | None) -> None:
        self.store, self.device, self.fused = store, check_device(device), fused
        self.expand = choose_layer(self.device, fused)

    def with_store(self, store: ArrowSource) -> "DeviceRenderer":
        twin = copy.copy(self)
        twin.store = store
        return twin

    def deliver(self, batch: Batch, return_tensors: str) -> Batch:
        if return_tensors != "pt":
            raise OptionError(
                "a store on a device gives tensors. Use return_tensors='pt', or the store on the host."
            )
        arrays = {id(value): value for value in batch.values() if type(value) is np.ndarray}
        if not arrays:
            return batch
        sent = {key: send(value, self.device) for key, value in arrays.items()}
        return {key: sent.get(id(value), value) for key, value in batch.items()}

    def refuse_faults(self, layout: Arrangement, recipe: Recipe) -> None:
        """Raise the error that the host would, if any."""
        HostRenderer(self.store).render(layout._replace(verdicts=layout.verdicts.copy()), recipe)


def _reads(recipe: Recipe) -> dict[str, tuple[int, bool]]:
    """The columns that a recipe reads: the part that each belongs to, and whether it must hold integers."""
    reads = {
        name: (part, not isinstance(padding, float))
        for _, sources, padding, _ in recipe.outputs
        for part, name in enumerate(sources)
        if name is not None
    }
    return reads | {name: (0, True) for name in (recipe.labels, *recipe.masks) if name is not None}


def _chunks(lengths: Ints) -> Iterator[Ints]:
    """Adjacent documents, a few million tokens at a time."""
    offsets = offsets_of(lengths)
    cuts = np.unique([0, *np.searchsorted(offsets, np.arange(0, offsets[-1], _CHUNK_TOKENS)), len(lengths)])
    return (np.arange(low, high) for low, high in pairwise(cuts))


def _whole(column: ArrowColumn, documents: Ints) -> Array:
    return read_pieces(column, documents, np.zeros_like(documents), column.lengths[documents])


class Resident(DeviceRenderer):
    """Keeps every per-token column on the device, in its narrowest type."""

    holds_tokens = True

    def __init__(self, store: ArrowSource, device: str | torch.device, fused: bool | None) -> None:
        super().__init__(store, device, fused)
        self.columns: dict[str, ArrowColumn] = {}
        for name in store.present_columns():
            kind = store.column_type(name)
            if not is_list(kind) or describe_column(name).role in (Role.BOUNDARIES, Role.IMAGES):
                continue
            if is_number(kind.value_type) or pa.types.is_null(kind.value_type):
                with suppress(InputError):  # It stays behind. A collator that needs it raises the same error.
                    self.columns[name] = store.arrow_column(name)
        self.doubts: dict[str, Array] = {}
        self.arena = self._upload({name: self._scan(name, column) for name, column in self.columns.items()})
        self.targets = self._find_targets()
        self.common = self._measure_pairs()

    def _scan(self, name: str, column: ArrowColumn) -> int:
        """Note the documents that may be refused, and return the column's kind."""
        kind, span, doubts = (
            FLOAT if column.dtype.kind == "f" else 0,
            (0, 0),
            np.zeros(len(column.lengths), np.bool_),
        )
        for documents in _chunks(column.lengths):
            values = _whole(column, documents)
            kind, span = kind_of(values, span)
            doubts[
                documents[
                    np.searchsorted(offsets_of(column.lengths[documents]), doubtful(name, values), "right")
                    - 1
                ]
            ] = True
        if len(column.nulls):
            ends = column.addresses + column.lengths * column.dtype.itemsize
            doubts |= np.searchsorted(column.nulls, column.addresses) < np.searchsorted(column.nulls, ends)
        if doubts.any():
            self.doubts[name] = doubts
        return kind

    def _upload(self, kinds: dict[str, int]) -> Arena:
        offsets, size = np.empty((len(kinds), len(self.store)), np.int64), 0
        for row, (name, kind) in enumerate(kinds.items()):
            ends = offsets_of(self.columns[name].lengths) * NARROW[kind].itemsize
            offsets[row], size = size + ends[:-1], size + aligned(int(ends[-1]))
        try:
            data = torch.empty(max(size, 8), dtype=torch.uint8, device=self.device)
            table = torch.from_numpy(offsets).to(self.device)
        except RuntimeError as error:
            if not isinstance(error, torch.OutOfMemoryError) and "allocate" not in str(error):
                raise
            raise InputError(
                f"the store needs {(size + offsets.nbytes) / 2**30:,.1f} GiB, which {self.device} does not have free. "
                "Leave it on the host, and load batches with batchspec.fast.DeviceLoader."
            ) from None
        for row, (name, kind) in enumerate(kinds.items()):
            for documents in _chunks(self.columns[name].lengths):
                with np.errstate(over="ignore"):
                    values = (
                        _whole(self.columns[name], documents).astype(NARROW[kind], copy=False).view(np.uint8)
                    )
                data[offsets[row, documents[0]] :][: len(values)].copy_(torch.from_numpy(values))
        return Arena(data, table, {name: (row, kind) for row, (name, kind) in enumerate(kinds.items())})

    def _find_targets(self) -> Targets | None:
        if "input_ids" not in self.columns:
            return None
        lengths = self.columns["input_ids"].lengths
        telling = {name: column for name, column in self.columns.items() if name in TARGET_COLUMNS}
        if not all(np.array_equal(column.lengths, lengths) for column in telling.values()):
            return None  # A collator refuses such a store before it renders.
        parts = (
            {name: _whole(column, chunk) for name, column in telling.items()} for chunk in _chunks(lengths)
        )
        return find_stretches(offsets_of(lengths), parts if telling else ())

    def _measure_pairs(self) -> Ints:
        if not self.columns.keys() >= set(PAIR_IDS[1:]):
            return np.empty((0, 2), np.int64)
        columns = [self.columns.get(name) for name in PAIR_IDS]
        lengths = np.array(
            [np.zeros(len(self.store), np.int64) if column is None else column.lengths for column in columns]
        )
        common = np.zeros((len(self.store), 2), np.int64)
        for chunk in _chunks(lengths.sum(axis=0)):
            with np.errstate(invalid="ignore"):
                prompts, chosen, rejected = (
                    chunk[:0] if each is None else _whole(each, chunk).astype(np.int64) for each in columns
                )
            offsets = np.array([offsets_of(each) for each in lengths[:, chunk]])
            measure_common((prompts, chosen, rejected), offsets, common[chunk[0] : chunk[-1] + 1])
        return common

    def render(self, layout: Arrangement, recipe: Recipe) -> Batch:
        runs = layout.runs
        for name, (_, integers) in _reads(recipe).items():
            wrong_type = name not in self.arena.columns or (integers and self.arena.columns[name][1] == FLOAT)
            if wrong_type or (name in self.doubts and self.doubts[name][runs[:, DOCUMENT]].any()):
                self.refuse_faults(layout, recipe)
                self.arena.columns.setdefault(name, (0, 0))  # None of its values is kept.
        if recipe.labels is not None and self.targets is not None:
            self.targets.judge(runs, recipe.shift, layout.verdicts)
        if recipe.paired:
            pairs, documents, lengths = pairs_of_equal_length(layout)
            layout.verdicts[TRAINS, pairs[lengths <= self.common[documents, int(recipe.keep_end)]]] = 0
        return self.expand(self.arena, runs, layout.shape, recipe)


class Staged(DeviceRenderer):
    """Gathers each batch's narrow values into pinned memory, and expands them on the device."""

    def render(self, layout: Arrangement, recipe: Recipe) -> Batch:
        runs, staged, faulty = layout.runs.copy(), {}, False
        runs[:, DOCUMENT], runs[:, START] = np.arange(len(runs)), 0  # Each run becomes a document of its own.
        for name, (part, integers) in _reads(recipe).items():
            column, in_part = self.store.arrow_column(name), layout.runs[:, PART] == part
            lengths = (runs[:, LENGTH] + recipe.shift) * in_part
            values = read_pieces(
                column, layout.runs[in_part, DOCUMENT], layout.runs[in_part, START], lengths[in_part]
            )
            staged[name] = values, offsets_of(lengths), kind_of(values)[0]
            unusual = (
                len(column.nulls) or column.lookup is not None or (integers and values.dtype.kind == "f")
            )
            faulty = faulty or bool(unusual or len(doubtful(name, values)))
        if faulty:
            self.refuse_faults(layout, recipe)
        if recipe.labels is not None:
            telling = {name: staged[name][0] for name in TARGET_COLUMNS if name in staged}
            find_stretches(staged["input_ids"][1], [telling] if telling else []).judge(
                runs, recipe.shift, layout.verdicts
            )
        if recipe.paired and len(pairs_of_equal_length(layout)[0]):
            HostRenderer(self.store).render(layout, Recipe(recipe.outputs[:1], (), paired=True))
        return self.expand(self._stage(staged, len(runs)), runs, layout.shape, recipe)

    def _stage(self, staged: dict[str, tuple[Array, Ints, int]], runs: int) -> Arena:
        """Send the table of offsets and the values in one copy."""
        head = 8 * len(staged) * runs
        begins = head + offsets_of(
            np.array([aligned(len(values) * NARROW[kind].itemsize) for values, _, kind in staged.values()])
        )
        buffer = host_buffer(int(begins[-1]), torch.uint8, self.device)
        memory = buffer.numpy()
        for row, (values, offsets, kind) in enumerate(staged.values()):
            memory[:head].view(np.int64).reshape(-1, runs)[row] = (
                begins[row] + offsets[:-1] * NARROW[kind].itemsize
            )
            with np.errstate(over="ignore"):
                memory[begins[row] : begins[row + 1]].view(NARROW[kind])[: len(values)] = values
        data = buffer.to(self.device, non_blocking=True)
        columns = {name: (row, kind) for row, (name, (_, _, kind)) in enumerate(staged.items())}
        return Arena(data, data[:head].view(torch.int64).view(-1, runs), columns)
