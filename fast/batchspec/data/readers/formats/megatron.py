"""Megatron's indexed data set: bare tokens in a ``.bin``, and their layout in an ``.idx``.

The index is little-endian and unaligned. After a header come each sequence's length as int32, its offset in
bytes as int64, the documents' boundaries as int64 sequence numbers, and perhaps one byte for each sequence.
"""

import struct
from collections.abc import Collection, Iterator

import numpy as np
import pyarrow as pa

from batchspec.data.readers.blocks import Block, mapped_blocks
from batchspec.data.readers.source import FileSource
from batchspec.fast.core.arrow import from_numpy, list_array
from batchspec.fast.core.lengths import offsets_of
from batchspec.spec import InputError

_HEADER = struct.Struct("<9sQBQQ")  # The magic, the version, the token type, sequences, and documents + 1.
_TYPES = {1: "<u1", 2: "<i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


def map_table(source: FileSource, columns: object = None) -> pa.Table:
    """The documents, each of which may span several sequences."""

    def check(sound: object, what: str) -> None:
        if not sound:
            raise InputError(f"{source.name} cannot be read: {what}. Copy or write both of its files again.")

    index, data = (pa.memory_map(str(path)).read_buffer() for path in source.files)
    check(index.size >= _HEADER.size, "it is cut short")
    magic, version, code, sequences, boundaries = _HEADER.unpack_from(index)
    check(magic == b"MMIDIDX\0\0" and version == 1, "it is not an index of version 1")
    check(code in _TYPES, f"its token type, {code}, is not an integer")
    size = _HEADER.size + 12 * sequences + 8 * boundaries
    check(
        index.size in (size, size + sequences), f"it has {index.size} bytes, but its header calls for {size}"
    )

    dtype = np.dtype(_TYPES[code])
    lengths = np.frombuffer(index, "<i4", sequences, _HEADER.size)
    pointers = np.frombuffer(index, "<i8", sequences, _HEADER.size + 4 * sequences)
    documents = np.frombuffer(index, "<i8", boundaries, _HEADER.size + 12 * sequences)
    check(lengths.min(initial=0) >= 0, "a sequence has a negative length")
    offsets = offsets_of(lengths)
    check(np.array_equal(pointers, offsets[:-1] * dtype.itemsize), "its offsets disagree with its lengths")
    needed = offsets[-1] * dtype.itemsize
    check(data.size == needed, f"it describes {needed} bytes of tokens, but the .bin has {data.size}")
    if boundaries == 1 and documents[0] == 0:
        # GPT-NeoX merges indexes without their documents, and reads each sequence as one.
        documents, boundaries = np.arange(sequences + 1), sequences + 1
    covering = boundaries and documents[0] == 0 and documents[-1] == sequences
    check(
        covering and (documents[1:] >= documents[:-1]).all(),
        "its documents do not cover its sequences in order",
    )
    values = from_numpy(np.frombuffer(data, dtype) if needed else np.empty(0, dtype))
    return pa.Table.from_arrays(
        [list_array(offsets[documents], values, pa.large_list(values.type))], ["input_ids"]
    )


def read_blocks(source: FileSource, columns: Collection[str] | None) -> Iterator[Block]:
    return mapped_blocks(map_table(source), source)
