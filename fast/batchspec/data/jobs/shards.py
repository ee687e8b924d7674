"""Gathering rows of a corpus into files."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from batchspec.data.engines import Advance
from batchspec.data.manifest import MANIFEST_KEY
from batchspec.data.readers.corpus import Corpus
from batchspec.data.remote.urls import Location
from batchspec.data.writers.output import start_flush
from batchspec.data.writers.tables import write_arrow, write_parquet
from batchspec.fast.core.gathering import gather_table, read_columns
from batchspec.fast.core.rows import Rows, divide, sound_rows
from batchspec.fast.core.threads import map_ahead
from batchspec.spec import OptionError
from batchspec.spec.options.checks import check_choice, check_integer
from batchspec.spec.shapes import JsonObject

SHARD_TOKENS = 2**28
_GROUP_TOKENS = 2**22


@dataclass(frozen=True)
class Target:
    """Where a command writes: one Parquet file if `single`, and otherwise a folder of shards."""

    path: Location
    format: str
    shard_tokens: int
    single: bool
    overwrite: bool


def choose_target(
    path: Location, kind: str | None, shard_tokens: int | None, overwrite: bool, folder: bool = False
) -> Target:
    """A name that ends in ``.parquet`` is one file, unless shards are asked for. Any other is a folder."""
    ending = path.suffix.lower()
    kind = check_choice(
        "format", kind or ("parquet" if ending == ".parquet" else "arrow"), ("arrow", "parquet"), None
    )
    if ending in (".jsonl", ".json", ".csv", ".tsv", ".bin", ".gz") or (ending, kind) == (
        ".parquet",
        "arrow",
    ):
        raise OptionError(
            f"the output is Parquet or Arrow, and {path} says otherwise. Name a .parquet file, or a folder."
        )
    single = ending == ".parquet" and shard_tokens is None and not folder
    tokens = SHARD_TOKENS if shard_tokens is None else check_integer("shard_tokens", shard_tokens, None)
    return Target(path, kind, tokens, single, overwrite)


@dataclass
class Shard:
    """The task of writing one file. It holds a row group in memory at a time."""

    corpus: Corpus
    rows: list[Rows]
    path: Path
    format: str
    write_seq_lengths: bool
    manifest: Callable[[], JsonObject] | None = None

    def __call__(self, advance: Advance) -> None:
        if self.format == "arrow":
            write_arrow(self.path, self._groups(advance))
        else:
            write_parquet(self.path, self._groups(advance), self._metadata)
        start_flush(self.path)

    def _metadata(self) -> dict[str, str]:
        return {MANIFEST_KEY: json.dumps(self.manifest())} if self.manifest else {}

    def _groups(self, advance: Advance) -> Iterator[pa.Table]:
        table = self.corpus.table()
        for rows in (part for whole in self.rows for part in divide(whole, SHARD_TOKENS)):
            # Only these documents are located, so a worker's memory does not grow with the corpus.
            documents, places = np.unique(rows.documents, return_inverse=True)
            columns = {
                name: replace(column, type=pa.list_(column.type.value_type))
                for name, column in read_columns(table, documents).items()
            }
            gather = partial(
                gather_table, columns=columns, write_seq_lengths=self.write_seq_lengths, threads=1
            )
            yield from map_ahead(
                gather, divide(sound_rows(rows.offsets, places, rows.starts, rows.lengths), _GROUP_TOKENS)
            )
            advance(int(np.count_nonzero(rows.starts == 0)))
