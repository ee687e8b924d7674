"""Writing tables to files."""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from pathlib import Path, PurePosixPath

import pyarrow as pa

from batchspec.spec.shapes import JsonObject

DATASET_FILES = ("state.json", "dataset_info.json")

# A dictionary of token ids takes more than twice as long to write, for about the same size.
_PARQUET = {
    "use_dictionary": False,
    "compression": "zstd",
    "write_statistics": False,
    "write_page_checksum": True,
}


def write_arrow(path: Path, tables: Iterable[pa.Table]) -> tuple[pa.Schema, int]:
    """Write one or more tables as an Arrow stream, which is what ``datasets`` maps. Returns the schema and rows."""
    rest = iter(tables)
    first, rows = next(rest), 0
    with pa.OSFile(str(path), "wb") as sink, pa.ipc.new_stream(sink, first.schema) as writer:
        for table in chain([first], rest):
            writer.write_table(table)
            rows += len(table)
    return first.schema, rows


def write_parquet(
    path: Path, tables: Iterable[pa.Table], metadata: Callable[[], Mapping[str, str]] = dict
) -> None:
    """Write one or more tables, each as a row group. `metadata` is called at the end."""
    import pyarrow.parquet as pq

    rest = iter(tables)
    first = next(rest)
    with (
        pa.OSFile(str(path), "wb") as sink,
        pq.ParquetWriter(sink, first.schema, **_PARQUET) as writer,
    ):
        for table in filter(len, chain([first], rest)):
            writer.write_table(table)
        writer.add_key_value_metadata(metadata())


def dataset_files(manifest: JsonObject) -> dict[str, str]:
    """What ``datasets.load_from_disk`` needs beside the Arrow shards of an output: each file's text, by its path."""
    shards: dict[str, list[str]] = {}
    for shard in manifest["shards"]:
        subfolder, _, name = shard["file"].rpartition("/")
        if name.endswith(".arrow"):
            shards.setdefault(subfolder, []).append(name)
    files, described = {}, json.dumps(manifest, indent=2)
    for subfolder, names in shards.items():
        state: dict[str, object] = {
            "_data_files": [{"filename": name} for name in names],
            "_fingerprint": hashlib.sha256((subfolder + described).encode()).hexdigest()[:16],
            "_format_columns": None,
            "_format_kwargs": {},
            "_format_type": None,
            "_output_all_columns": False,
            "_split": None,
        }
        files[str(PurePosixPath(subfolder, "state.json"))] = json.dumps(state, indent=2)
        files[str(PurePosixPath(subfolder, "dataset_info.json"))] = "{}"
    return files
