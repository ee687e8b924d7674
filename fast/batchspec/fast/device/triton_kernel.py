"""Expanding runs with one Triton kernel, which writes all of a batch's tensors in one launch.

Each program owns a block of the batch. It finds the runs that overlap the block, collects each output in
registers, and stores it once. What to read is data, not code: a table of *channels* follows the runs.
"""

from contextlib import nullcontext
from functools import lru_cache

import numpy as np
import torch
import triton
import triton.language as tl

from batchspec.fast.device.arena import Arena, send
from batchspec.fast.device.summary import FLOAT
from batchspec.fast.kernels import Ints, layout
from batchspec.fast.layout import Batch, Recipe
from batchspec.spec.collation import IGNORE

INTERPRETED = bool(triton.knobs.runtime.interpret)
BLOCK = 1024

_RUN, _TARGET, _LENGTH, _PART = map(
    tl.constexpr, (layout.RUN_SIZE, layout.TARGET, layout.LENGTH, layout.PART)
)
_DOCUMENT, _START, _POSITION = map(tl.constexpr, (layout.DOCUMENT, layout.START, layout.POSITION))
_SEGMENT, _FLAGS, _IMAGE, _COMPLETION = map(
    tl.constexpr, (layout.SEGMENT, layout.FLAGS, layout.IMAGE, layout.COMPLETION)
)
_IGNORE, _FLOAT, _ROW = map(tl.constexpr, (IGNORE, FLOAT, layout.ROW))
_CHANNEL = tl.constexpr(7)  # The column of each of three parts, their kinds, and the padding.


@triton.jit
def _read(
    data,
    offsets,
    documents,
    runs,
    first,
    last,
    places,
    channel,
    shift,
    AS_FLOAT: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """A channel's values at `places`. Floats travel as their bits."""
    value = tl.full([BLOCK], 0, tl.int64) + tl.load(channel + 6)
    index = first
    while index < last:
        run = runs + index * _RUN
        part = tl.load(run + _PART)
        if part >= 0:
            kind = tl.load(channel + 3 + part)
            base = data + tl.load(offsets + tl.load(channel + part) * documents + tl.load(run + _DOCUMENT))
            within = places - tl.load(run + _TARGET)
            own = (within >= 0) & (within < tl.load(run + _LENGTH))
            at = within + tl.load(run + _START) + shift
            if kind == 0:
                found = tl.load(base.to(tl.pointer_type(tl.int8)) + at, own, 0).to(tl.int64)
            elif kind == 1:
                found = tl.load(base + at, own, 0).to(tl.int64)
            elif kind == 2:
                found = tl.load(base.to(tl.pointer_type(tl.int16)) + at, own, 0).to(tl.int64)
            elif kind == 3:
                found = tl.load(base.to(tl.pointer_type(tl.uint16)) + at, own, 0).to(tl.int64)
            elif kind == 5:
                found = tl.load(base.to(tl.pointer_type(tl.int64)) + at, own, 0)
            else:
                found = tl.load(base.to(tl.pointer_type(tl.int32)) + at, own, 0).to(tl.int64)
            if AS_FLOAT:
                found = tl.where(
                    kind == _FLOAT, found, found.to(tl.float32).to(tl.int32, bitcast=True).to(tl.int64)
                )
            value = tl.where(own, found, value)
        index += 1
    return value


@triton.jit(do_not_specialize=["documents", "count"])
def expand_runs(
    data,
    offsets,
    runs,
    wide,
    narrow,
    documents,
    count,
    size,
    INTEGERS: tl.constexpr,
    FLOATS: tl.constexpr,
    LABELS: tl.constexpr,
    MASKS: tl.constexpr,
    LABELS_ARE_IDS: tl.constexpr,
    MASK_FIRST: tl.constexpr,
    ATTENTION: tl.constexpr,
    COMPLETION: tl.constexpr,
    POSITIONS: tl.constexpr,
    SIDES: tl.constexpr,
    SEGMENTS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Fill the rows of `wide` (int64) and `narrow` (int32), in the order of `_outputs`."""
    begin = tl.program_id(0).to(tl.int64) * BLOCK
    places = begin + tl.arange(0, BLOCK)
    inside = places < size
    count = count.to(tl.int64)
    channels = runs + count * _RUN

    first, high = begin * 0, count
    while high - first > 1:
        middle = (first + high) >> 1
        before = tl.load(runs + middle * _RUN + _TARGET) <= begin
        first, high = tl.where(before, middle, first), tl.where(before, high, middle)

    position = tl.full([BLOCK], 0, tl.int64)
    segment = tl.full([BLOCK], 0, tl.int32)
    row = tl.full([BLOCK], 0, tl.int64)
    flags = tl.full([BLOCK], 0, tl.int32)  # -1 on padding.
    last, reached = first, begin
    while (last < count) & (reached < begin + BLOCK):
        run = runs + last * _RUN
        target = tl.load(run + _TARGET)
        position = tl.where(places >= target, places - target + tl.load(run + _POSITION), position)
        segment = tl.where(places >= target, tl.load(run + _SEGMENT).to(tl.int32), segment)
        row = tl.where(places >= target, tl.load(run + _ROW), row)
        own_flags = tl.where(tl.load(run + _PART) < 0, -1, tl.load(run + _FLAGS)).to(tl.int32)
        flags = tl.where(places >= target, own_flags, flags)
        reached = target + tl.load(run + _LENGTH)
        last += 1

    out = wide + places
    ids = _read(data, offsets, documents, runs, first, last, places, channels, 0, False, BLOCK)
    tl.store(out, ids, inside)
    for number in tl.static_range(1, INTEGERS):
        out += size
        channel = channels + number * _CHANNEL
        tl.store(
            out, _read(data, offsets, documents, runs, first, last, places, channel, 0, False, BLOCK), inside
        )
    for shift in tl.static_range(LABELS):
        channel = channels + (INTEGERS + FLOATS) * _CHANNEL
        if LABELS_ARE_IDS and shift == 0:
            labels = ids
        else:
            labels = _read(data, offsets, documents, runs, first, last, places, channel, shift, False, BLOCK)
        kept = (flags & _IMAGE) == 0
        if MASK_FIRST and shift == 0:
            kept = kept & (position != 0)
        for _ in tl.static_range(MASKS):
            channel += _CHANNEL
            kept = kept & (
                _read(data, offsets, documents, runs, first, last, places, channel, shift, False, BLOCK) != 0
            )
        out += size
        tl.store(out, tl.where(kept, labels, _IGNORE), inside)
    if ATTENTION:
        out += size
        tl.store(out, (flags >= 0).to(tl.int64), inside)
    if COMPLETION:
        out += size
        tl.store(out, ((flags >= 0) & ((flags & _COMPLETION) != 0)).to(tl.int64), inside)
    if POSITIONS:
        out += size
        tl.store(out, position, inside)
    if SIDES:
        out += size
        tl.store(out, tl.where((flags & _COMPLETION) != 0, row, -1), inside)

    small = narrow + places
    for number in tl.static_range(INTEGERS, INTEGERS + FLOATS):
        channel = channels + number * _CHANNEL
        bits = _read(data, offsets, documents, runs, first, last, places, channel, 0, True, BLOCK)
        tl.store(small, bits.to(tl.int32), inside)
        small += size
    if SEGMENTS:
        tl.store(small, segment, inside)


@lru_cache(maxsize=64)
def _outputs(
    recipe: Recipe, _float_paddings: tuple[bool, ...]
) -> tuple[list[str], list[str], dict[str, int]]:
    """The names of the wide and of the narrow outputs, and the kernel's constants. (As keys, 0 equals 0.0.)"""
    floats = [output.name for output in recipe.outputs if isinstance(output.padding, float)]
    integers = [output.name for output in recipe.outputs if output.name not in floats]
    labels = ["labels", "shift_labels"][: 0 if recipe.labels is None else 1 + recipe.shift]
    derived = {
        "ATTENTION": "attention_mask",
        "COMPLETION": "completion_mask",
        "POSITIONS": "position_ids",
        "SIDES": "side_ids",
    }
    constants = {
        "INTEGERS": len(integers),
        "FLOATS": len(floats),
        "LABELS": len(labels),
        "MASKS": len(recipe.masks),
        "LABELS_ARE_IDS": recipe.labels == "input_ids",
        "MASK_FIRST": recipe.mask_first,
        "SEGMENTS": "seq_idx" in recipe.derived,
        **{constant: name in recipe.derived for constant, name in derived.items()},
    }
    wide = [*integers, *labels, *(name for name in derived.values() if name in recipe.derived)]
    return wide, [*floats, *["seq_idx"] * constants["SEGMENTS"]], constants


def _channel(arena: Arena, sources: tuple[str | None, ...], padding: float) -> list[int]:
    rows, kinds = zip(*(arena.columns[name] if name else (0, 0) for name in (*sources, None, None)[:3]))
    return [*rows, *kinds, int(np.float32(padding).view(np.int32)) if isinstance(padding, float) else padding]


def expand(arena: Arena, runs: Ints, shape: tuple[int, int], recipe: Recipe) -> Batch:
    device, size = arena.data.device, shape[0] * shape[1]
    wide_names, narrow_names, constants = _outputs(
        recipe, tuple(isinstance(own.padding, float) for own in recipe.outputs)
    )
    read = [own[1:] for own in sorted(recipe.outputs, key=lambda own: isinstance(own.padding, float))]
    read += [((name,), 0) for name in (recipe.labels, *recipe.masks) if name]
    channels = np.array([entry for own in read for entry in _channel(arena, *own)], np.int64)
    table = send(np.concatenate([runs.ravel(), channels]), device)

    wide = torch.empty((len(wide_names), *shape), dtype=torch.int64, device=device)
    narrow = (
        torch.empty((len(narrow_names), *shape), dtype=torch.int32, device=device) if narrow_names else None
    )
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        expand_runs[(-(-size // BLOCK),)](
            *(arena.data, arena.offsets, table, wide, wide if narrow is None else narrow),
            *(arena.offsets.shape[1], len(runs), size),
            **constants,
            BLOCK=BLOCK,
        )
    batch = dict(zip(wide_names, wide.unbind()))
    for name, out in zip(narrow_names, () if narrow is None else narrow.unbind()):
        batch[name] = out if name == "seq_idx" else out.view(torch.float32)
    return batch
