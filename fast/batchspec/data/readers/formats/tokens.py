"""Token files, mapped in place once their documents have been found."""

from collections.abc import Collection, Iterator

import pyarrow as pa

from batchspec.data.readers.blocks import Block, mapped_blocks
from batchspec.data.readers.source import FileSource
from batchspec.data.readers.tokens.layouts import map_array
from batchspec.fast.core.arrow import from_numpy

MASK = "completion_mask"


def map_table(source: FileSource, columns: list[str] | None = None) -> pa.Table:
    """The documents from ``source.start`` up to ``source.stop``."""
    assert source.documents is not None
    layout, offsets = source.documents.layout, source.documents.offsets()
    values = {"input_ids": from_numpy(layout.tokens())}
    if layout.mask is not None:
        values[MASK] = from_numpy(map_array(layout.mask, "int8"))
    lists = {
        name: pa.LargeListArray.from_arrays(from_numpy(offsets), array) for name, array in values.items()
    }
    table = pa.Table.from_arrays(list(lists.values()), list(lists))[source.start : source.stop]
    return table if columns is None else table.select(columns)


def read_blocks(source: FileSource, columns: Collection[str] | None) -> Iterator[Block]:
    return mapped_blocks(map_table(source), source)
