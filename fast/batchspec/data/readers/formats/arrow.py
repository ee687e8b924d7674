"""Arrow's stream format, which ``datasets`` writes, and its file format. Both are memory-mapped."""

from collections.abc import Collection, Iterator

import pyarrow as pa

from batchspec.data.readers.blocks import Block, TableBlock
from batchspec.data.readers.source import FileSource

_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def map_batches(source: FileSource) -> tuple[pa.Buffer, Iterator[pa.RecordBatch]]:
    """The mapped file, and its batches, unchecked."""
    with pa.memory_map(str(source.path)) as file:
        whole = file.read_buffer()
    if whole[:6].to_pybytes() == b"ARROW1":
        reader = pa.ipc.open_file(whole)
        return whole, map(reader.get_batch, range(reader.num_record_batches))
    if whole[-8:].to_pybytes() != _END_OF_STREAM:  # Arrow would take a cut between batches for the end.
        raise EOFError("its end marker is missing")
    return whole, iter(pa.ipc.open_stream(whole))


def read_blocks(source: FileSource, columns: Collection[str] | None) -> Iterator[Block]:
    whole, batches = map_batches(source)
    first = 0
    for batch in batches:
        size, names = batch.get_total_buffer_size(), batch.schema.names
        if columns is not None:
            batch = batch.select([at for at, name in enumerate(batch.schema.names) if name in columns])
        batch.validate(full=True)
        buffers = [
            buffer for column in batch.columns for buffer in column.buffers() if buffer and buffer.size
        ]
        # Compressed buffers are copies.
        mapped = all(0 <= buffer.address - whole.address < whole.size for buffer in buffers)
        yield TableBlock(pa.Table.from_batches([batch]), source.name, first, size, mapped, columns=names)
        first += len(batch)


def map_table(source: FileSource, columns: list[str]) -> pa.Table | None:
    """The columns of a file whose blocks were all mapped and sound."""
    batches = [batch.select(columns) for batch in map_batches(source)[1]]
    return pa.Table.from_batches(batches) if batches else None
