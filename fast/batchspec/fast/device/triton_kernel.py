"""The Triton kernel that writes all of a batch's tensors in one launch.

Each program owns a block of the batch. It finds the runs that overlap the block, collects each output in
registers, and stores it once. What to read is data, not code: a table of *channels* follows the runs.
"""

import triton
import triton.language as tl

from batchspec.fast.device.summary import FLOAT
from batchspec.fast.kernels import layout
from batchspec.spec.columns import IGNORE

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
def _lane(place, begin, BLOCK: tl.constexpr):
    """A place in the batch as one in the block, or its nearer end. Only scalars need 64 bits."""
    return tl.minimum(tl.maximum(place - begin, 0), BLOCK).to(tl.int32)


@triton.jit
def _read(tokens, block, channel, shift, AS_FLOAT: tl.constexpr, BLOCK: tl.constexpr):
    """A channel's values in a block. Floats travel as their bits."""
    data, offsets, documents = tokens
    runs, index, last, begin = block
    lanes = tl.arange(0, BLOCK)
    value = tl.full([BLOCK], 0, tl.int64) + tl.load(channel + 6)
    while index < last:
        run = runs + index * _RUN
        part = tl.load(run + _PART)
        if part >= 0:
            kind = tl.load(channel + 3 + part)
            base = data + tl.load(offsets + tl.load(channel + part) * documents + tl.load(run + _DOCUMENT))
            target = tl.load(run + _TARGET)
            in_run = (lanes >= _lane(target, begin, BLOCK)) & (
                lanes < _lane(target + tl.load(run + _LENGTH), begin, BLOCK)
            )
            at = tl.load(run + _START) + shift + begin - target
            if kind == 0:
                found = tl.load(base.to(tl.pointer_type(tl.int8)) + at + lanes, in_run, 0).to(tl.int64)
            elif kind == 1:
                found = tl.load(base + at + lanes, in_run, 0).to(tl.int64)
            elif kind == 2:
                found = tl.load(base.to(tl.pointer_type(tl.int16)) + at + lanes, in_run, 0).to(tl.int64)
            elif kind == 3:
                found = tl.load(base.to(tl.pointer_type(tl.uint16)) + at + lanes, in_run, 0).to(tl.int64)
            elif kind == 5:
                found = tl.load(base.to(tl.pointer_type(tl.int64)) + at + lanes, in_run, 0)
            else:
                found = tl.load(base.to(tl.pointer_type(tl.int32)) + at + lanes, in_run, 0).to(tl.int64)
            if AS_FLOAT:
                found = tl.where(
                    kind == _FLOAT, found, found.to(tl.float32).to(tl.int32, bitcast=True).to(tl.int64)
                )
            value = tl.where(in_run, found, value)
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
    """Fill the rows of `wide` (int64) and `narrow` (int32), in the order of ``fused.Program``."""
    begin = tl.program_id(0).to(tl.int64) * BLOCK
    lanes = tl.arange(0, BLOCK)
    inside = begin + lanes < size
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
        in_run = lanes >= _lane(target, begin, BLOCK)
        position = tl.where(in_run, tl.load(run + _POSITION) + begin - target + lanes, position)
        segment = tl.where(in_run, tl.load(run + _SEGMENT).to(tl.int32), segment)
        row = tl.where(in_run, tl.load(run + _ROW), row)
        flags = tl.where(
            in_run, tl.where(tl.load(run + _PART) < 0, -1, tl.load(run + _FLAGS)).to(tl.int32), flags
        )
        reached = target + tl.load(run + _LENGTH)
        last += 1

    tokens, block = (data, offsets, documents), (runs, first, last, begin)
    out = wide + begin + lanes
    ids = _read(tokens, block, channels, 0, False, BLOCK)
    tl.store(out, ids, inside)
    for number in tl.static_range(1, INTEGERS):
        out += size
        channel = channels + number * _CHANNEL
        tl.store(out, _read(tokens, block, channel, 0, False, BLOCK), inside)
    for shift in tl.static_range(LABELS):
        channel = channels + (INTEGERS + FLOATS) * _CHANNEL
        labels = ids
        if shift == 1 or not LABELS_ARE_IDS:
            labels = _read(tokens, block, channel, shift, False, BLOCK)
        kept = (flags & _IMAGE) == 0
        if MASK_FIRST and shift == 0:
            kept = kept & (position != 0)
        for _ in tl.static_range(MASKS):
            channel += _CHANNEL
            kept = kept & (_read(tokens, block, channel, shift, False, BLOCK) != 0)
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

    small = narrow + begin + lanes
    for number in tl.static_range(INTEGERS, INTEGERS + FLOATS):
        channel = channels + number * _CHANNEL
        bits = _read(tokens, block, channel, 0, True, BLOCK)
        tl.store(small, bits.to(tl.int32), inside)
        small += size
    if SEGMENTS:
        tl.store(small, segment, inside)
