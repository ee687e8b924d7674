"""Parquet."""

from collections.abc import Collection, Iterator
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq

from batchspec.data.readers.blocks import Block, TableBlock
from batchspec.data.readers.source import FileSource
from batchspec.spec import InputError

_BLOCK_VALUES = 2**22


def read_blocks(source: FileSource, columns: Collection[str] | None) -> Iterator[Block]:
    with (
        pa.OSFile(str(source.path)) as stream,
        pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True) as file,
    ):
        present = file.schema_arrow.names
        names = [name for name in present if columns is None or name in columns]
        groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
        if sum(group.num_rows for group in groups) != file.metadata.num_rows:
            raise InputError(f"{source.name} disagrees with itself on its number of rows. Write it again.")
        first = sum(group.num_rows for group in groups[: source.start])
        for index in range(len(groups))[source.start : source.stop]:
            rows, end = groups[index].num_rows, first + groups[index].num_rows
            chunks = [groups[index].column(column) for column in range(groups[index].num_columns)]
            weight = max([1, groups[index].total_byte_size // 4, *(chunk.num_values for chunk in chunks)])
            size = sum(chunk.total_compressed_size for chunk in chunks)
            batch_size = min(max(1, rows * _BLOCK_VALUES // weight), 2**16)
            for batch in file.iter_batches(batch_size, [index], names or None):
                table = pa.Table.from_batches([batch])
                yield TableBlock(table, source.name, first, size * len(batch) // rows, columns=present)
                first += len(batch)
            if first != end:
                raise InputError(f"row group {index} of {source.name} has the wrong size. Write it again.")


def split(source: FileSource, size: int) -> Iterator[FileSource]:
    """Runs of row groups of about `size` bytes."""
    with pa.OSFile(str(source.path)) as stream:
        metadata = pq.read_metadata(stream)
    start = total = 0
    for index in range(metadata.num_row_groups):
        if total >= size:
            yield replace(source, start=start, stop=index)
            start, total = index, 0
        total += metadata.row_group(index).total_byte_size
    yield replace(source, start=start)
