"""Kernels that read documents' values, from arrays of any number type and from Python lists and tuples.

A document is an address and a *kind*. Lists are read through CPython's stable C interface, which is several
times faster than any conversion in Python and touches only the values that are kept. So these kernels hold
the GIL.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature

from batchspec.fast.kernels import Array, Declaration, Ints, gil_kernel, inline, intrinsic

# As in layout.py. They are repeated because Numba's cache would not notice a change there.
TARGET, LENGTH, PART, DOCUMENT, START = range(5)
PADDING = -1

_NUMBERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64", "float32", "float64")
KINDS = {np.dtype(name): kind for kind, name in enumerate(_NUMBERS)}
LIST, TUPLE, OTHER = 10, 11, 12

# What a column may hold.
IDS, LABELS, MASK, ANY = range(4)
_IGNORE = -100

_pointer = types.voidptr
_list_item = types.ExternalFunction("PyList_GetItem", _pointer(_pointer, types.intp))
_tuple_item = types.ExternalFunction("PyTuple_GetItem", _pointer(_pointer, types.intp))
_as_integer = types.ExternalFunction("PyLong_AsLongLong", types.int64(_pointer))
_as_float = types.ExternalFunction("PyFloat_AsDouble", types.float64(_pointer))


@intrinsic
def _at(_context: Context, address: types.Type) -> Declaration:
    def emit(
        context: BaseContext, builder: ir.IRBuilder, _signature: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        return builder.inttoptr(arguments[0], context.get_value_type(_pointer))

    return _pointer(types.int64), emit


@intrinsic
def _typed(_context: Context, address: types.Type, kind: types.Type) -> Declaration:
    pointer = types.CPointer(kind.instance_type)

    def emit(
        context: BaseContext, builder: ir.IRBuilder, _signature: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        return builder.inttoptr(arguments[0], context.get_value_type(pointer))

    return pointer(types.int64, kind), emit


@intrinsic
def _take_error(_context: Context) -> Declaration:
    """Whether Python has an exception pending. It is cleared."""

    def emit(
        context: BaseContext, builder: ir.IRBuilder, _signature: Signature, _arguments: Sequence[ir.Value]
    ) -> ir.Value:
        python = context.get_python_api(builder)
        pending = python.c_api_error()
        python.err_clear()
        return pending

    return types.boolean(), emit


@inline
def _widen(values: Array, start: int, out: Array) -> int:
    bits = 0
    for at in range(len(out)):
        out[at] = values[start + at]
        bits |= np.int64(values[start + at])  # type: ignore[assignment]
    return bits


@inline
def _unbox(address: int, kind: int, start: int, out: Array) -> tuple[bool, int]:
    bits = 0
    for at in range(len(out)):
        item = _list_item(_at(address), start + at) if kind == LIST else _tuple_item(_at(address), start + at)
        if out.itemsize == 4:
            real = _as_float(item)
            if real == -1 and _take_error():
                return False, 0
            out[at] = real
        else:
            whole = _as_integer(item)
            if whole == -1 and _take_error():
                return False, 0
            out[at] = whole
            bits |= whole
    return True, bits


@gil_kernel
def _read(address: int, kind: int, start: int, out: Array, allowed: int) -> bool:
    """Fill `out`, which is int64 or float32, from `start` on. False if a value is not allowed."""
    size, floats = len(out), out.itemsize == 4
    bits = 0  # Every value's bits, joined by or.
    if kind == 0:
        bits = _widen(_typed(address, np.int8), start, out)
    elif kind == 1:
        bits = _widen(_typed(address, np.uint8), start, out)
    elif kind == 2:
        bits = _widen(_typed(address, np.int16), start, out)
    elif kind == 3:
        bits = _widen(_typed(address, np.uint16), start, out)
    elif kind == 4:
        bits = _widen(_typed(address, np.int32), start, out)
    elif kind == 5:
        bits = _widen(_typed(address, np.uint32), start, out)
    elif kind == 6:
        bits = _widen(_typed(address, np.int64), start, out)
    elif kind == 7:
        bits = _widen(_typed(address, np.uint64), start, out)
        if bits < 0 and not floats:
            return False
    elif kind == 8 and floats:
        _widen(_typed(address, np.float32), start, out)
    elif kind == 9 and floats:
        _widen(_typed(address, np.float64), start, out)
    elif LIST <= kind <= TUPLE:
        sound, bits = _unbox(address, kind, start, out)
        if not sound:
            return False
    else:
        return size == 0
    if allowed == LABELS and bits < 0:
        bits = 0
        for at in range(size):
            bits |= -1 if out[at] < 0 and out[at] != _IGNORE else 0
    return allowed == ANY or (bits >> 1 == 0 if allowed == MASK else bits >= 0)


@inline
def _kind(kinds: Ints, document: int) -> Any:
    return kinds[document if len(kinds) > 1 else 0]


@gil_kernel
def read_runs(
    runs: Ints, part: int, addresses: Ints, kinds: Ints, shift: int, allowed: int, padding: float, out: Array
) -> int:
    """Fill in the runs of one part, and the padding. Returns a run with a value that is not allowed, or -1."""
    for index in range(len(runs)):
        run = runs[index]
        cells = out[run[TARGET] : run[TARGET] + run[LENGTH]]
        if run[PART] == part:
            document = run[DOCUMENT]
            if not _read(addresses[document], _kind(kinds, document), run[START] + shift, cells, allowed):
                return index
        elif run[PART] == PADDING:
            for at in range(len(cells)):
                cells[at] = padding
    return -1


@gil_kernel
def read_segments(addresses: Ints, kinds: Ints, offsets: Ints, lengths: Ints, ends: Ints) -> int:
    """Turn each document's seq_lengths into the segments' ends. Returns a document where they are off, or -1."""
    for document in range(len(lengths)):
        its_ends = ends[offsets[document] : offsets[document + 1]]
        if not _read(addresses[document], _kind(kinds, document), 0, its_ends, np.int64(IDS)):  # type: ignore[arg-type]
            return document
        total = 0
        for at in range(len(its_ends)):
            if its_ends[at] > lengths[document] - total:
                return document
            total += its_ends[at]
            its_ends[at] = total
        if total != lengths[document]:
            return document
    return -1


@gil_kernel
def read_attention(addresses: Ints, kinds: Ints, lengths: Ints, block: Ints, skips: Ints, real: Ints) -> int:
    """Find where each mask's ones begin and count them. Returns a mask that is malformed, or -1."""
    for document in range(len(lengths)):
        first, last, ones = lengths[document], -1, 0
        for start in range(0, lengths[document], len(block)):
            values = block[: min(len(block), lengths[document] - start)]
            if not _read(addresses[document], _kind(kinds, document), start, values, np.int64(MASK)):  # type: ignore[arg-type]
                return document
            for at in range(len(values)):
                ones += values[at]
                first = min(first, start + at if values[at] else first)
                last = max(last, start + at if values[at] else last)
        if ones and ones != last - first + 1:
            return document
        skips[document], real[document] = first if ones else 0, ones
    return -1


@gil_kernel
def find_restart(
    column: tuple[Ints, Ints], skips: Ints, lengths: Ints, segments: tuple[Ints, Ints], block: Ints
) -> tuple[int, int]:
    """The first document and token whose position does not rise, where no segment begins. Otherwise -1 twice."""
    (addresses, kinds), (offsets, ends) = column, segments
    for document in range(len(lengths)):
        skip, before = skips[document] if len(skips) else 0, 0
        segment, last = (offsets[document], offsets[document + 1]) if len(offsets) else (0, 0)
        for start in range(0, lengths[document], len(block)):
            values = block[: min(len(block), lengths[document] - start)]
            if not _read(addresses[document], _kind(kinds, document), skip + start, values, np.int64(ANY)):  # type: ignore[arg-type]
                break
            for at in range(len(values)):
                if start + at > 0 and values[at] <= before:
                    while segment < last and ends[segment] < start + at:
                        segment += 1
                    if segment == last or ends[segment] != start + at:
                        return document, start + at
                before = values[at]
    return -1, -1


@gil_kernel
def find_targets(
    columns: Ints, kinds: Ints, blanks: Ints, starts: Ints, ends: Ints, blocks: Ints, found: Array
) -> None:
    """Note the documents in which some position from start to end is not blank in any of the columns.

    `columns` has a row of addresses for each column. Reading stops at the first such position.
    """
    for document in range(len(found)):
        start, hit = starts[document], False
        while start < ends[document] and not hit:
            size = min(blocks.shape[1], ends[document] - start)
            for column in range(len(columns)):
                values = blocks[column][:size]
                if not _read(columns[column, document], kinds[column], start, values, np.int64(ANY)):  # type: ignore[arg-type]
                    return
            for at in range(size):
                target = True
                for column in range(len(columns)):
                    target &= blocks[column, at] != blanks[column]
                hit |= target
            start += size
        found[document] = hit


@gil_kernel
def find_prompt(columns: Ints, kinds: Ints, blanks: Ints, lengths: Ints, blocks: Ints) -> int:
    """The first document in which a target follows a token that is no target and not its first. Otherwise -1.

    `columns` and `kinds` have a row for each column. The first is an attention mask, and the others are blank
    where a token is no target.
    """
    for document in range(len(lengths)):
        tokens, has_prompt = 0, False
        for start in range(0, lengths[document], blocks.shape[1]):
            size = min(blocks.shape[1], lengths[document] - start)
            for column in range(len(columns)):
                values, kind = blocks[column][:size], kinds[column, document]
                if not _read(columns[column, document], kind, start, values, np.int64(ANY)):  # type: ignore[arg-type]
                    return -1  # A collator refuses these values.
            for at in range(size):
                if blocks[0, at]:
                    target = True
                    for column in range(1, len(columns)):
                        target &= blocks[column, at] != blanks[column]
                    if target and has_prompt:
                        return document
                    has_prompt |= tokens > 0 and not target
                    tokens += 1
    return -1


@inline
def _read_any(column: tuple[Ints, Ints, Ints], document: int, start: int, out: Ints) -> bool:
    """Read a column of addresses, kinds and the padding before each document's tokens."""
    addresses, kinds, skips = column
    return _read(addresses[document], _kind(kinds, document), skips[document] + start, out, np.int64(ANY))  # type: ignore[arg-type]


@inline
def _compare(
    column: tuple[Ints, Ints, Ints], lengths: Ints, first: int, second: int, common: int, blocks: Ints
) -> tuple[int, bool]:
    """The tokens that two documents have in common, of which `common` are known, and whether they are in order."""
    end, size = min(lengths[first], lengths[second]), 4
    while common < end:
        ours, theirs = blocks[0][: min(size, end - common)], blocks[1][: min(size, end - common)]
        if not (_read_any(column, first, common, ours) and _read_any(column, second, common, theirs)):
            return common, True  # A collator refuses these values.
        for at in range(len(ours)):
            if ours[at] != theirs[at]:
                return common + at, ours[at] < theirs[at]
        common, size = common + len(ours), min(4 * size, blocks.shape[1])
    return end, lengths[first] >= lengths[second]


@gil_kernel
def sort_by_tokens(
    column: tuple[Ints, Ints, Ints], lengths: Ints, bounds: Ints, sorting: Ints, merged: Ints, blocks: Ints
) -> None:
    """Sort each group, with a document after those that continue it. Group g lies from ``bounds[g]`` on.

    `sorting` has two rows: the documents, and zeros that become each one's tokens in common with the one before.
    `merged` has room for the same. This merge sort compares only what it does not know to be equal, so it reads
    a shared prefix once and not at every level.
    """
    order, common = sorting[0], sorting[1]
    for group in range(len(bounds) - 1):
        width = 1
        while width < bounds[group + 1] - bounds[group]:
            for low in range(bounds[group], bounds[group + 1] - width, 2 * width):
                middle, high = low + width, min(low + 2 * width, bounds[group + 1])
                # Each side's next document, and its tokens in common with the last one that was taken.
                left, right, left_common, right_common = low, middle, 0, 0
                for at in range(low, high):
                    takes_left, between = left_common > right_common, min(left_common, right_common)
                    if left == middle or right == high:
                        takes_left = left < middle
                    elif left_common == right_common:
                        between, takes_left = _compare(
                            column, lengths, order[left], order[right], between, blocks
                        )
                    if takes_left:
                        merged[0, at], merged[1, at] = order[left], left_common
                        left += 1
                        left_common, right_common = common[left] if left < middle else 0, between
                    else:
                        merged[0, at], merged[1, at] = order[right], right_common
                        right += 1
                        left_common, right_common = between, common[right] if right < high else 0
                for at in range(low, high):
                    order[at], common[at] = merged[0, at], merged[1, at]
            width *= 2


@gil_kernel
def stop_at_other_labels(
    ids: tuple[Ints, Ints, Ints], labels: tuple[Ints, Ints, Ints], ends: Ints, blocks: Ints
) -> None:
    """Lower each document's end to the first of its labels that is neither ignored nor its own token."""
    for document in range(len(ends)):
        start = 0
        while start < ends[document]:
            size = min(blocks.shape[1], ends[document] - start)
            tokens, targets = blocks[0][:size], blocks[1][:size]
            if not (_read_any(ids, document, start, tokens) and _read_any(labels, document, start, targets)):
                break  # A collator refuses these values.
            for at in range(size):
                if targets[at] != tokens[at] and targets[at] != _IGNORE:
                    ends[document] = start + at
                    break
            start += size


@gil_kernel
def locate_in_shards(tables: Ints, rows: Ints, item_size: int, addresses: Ints, lengths: Ints) -> int:
    """Find each row's list in the mapped offsets of its shard. Returns the first with corrupt offsets, or -1.

    A table's address is given for each row. The table has five numbers for each batch of the shard: the row after its
    last, its first row, the address of its offsets (negated if they have 64 bits), and its values' address and count.
    """
    for at in range(len(rows)):
        table, entry = _typed(tables[at], np.int64), 0
        while table[entry] <= rows[at]:
            entry += 5
        row, offsets = rows[at] - table[entry + 1], table[entry + 2]
        if offsets < 0:
            begin, end = _typed(-offsets, np.int64)[row], _typed(-offsets, np.int64)[row + 1]
        else:
            begin, end = _typed(offsets, np.int32)[row], _typed(offsets, np.int32)[row + 1]
        if not 0 <= begin <= end <= table[entry + 4]:
            return at
        addresses[at], lengths[at] = table[entry + 3] + begin * item_size, end - begin
    return -1
