"""Writing rows to files."""

from collections.abc import Iterable
from itertools import chain
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq


def write_parquet(path: Path, tables: Iterable[pa.Table]) -> None:
    """Write one or more tables of one schema, each as a row group."""
    rest = iter(tables)
    first = next(rest)
    with (
        pa.OSFile(str(path), "wb") as sink,
        pq.ParquetWriter(sink, first.schema, write_statistics=False, write_page_checksum=True) as writer,
    ):
        for table in chain([first], rest):
            if len(table):
                writer.write_table(table)
