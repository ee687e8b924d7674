"""Packing files into a file."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from batchspec.data.corpus import Progress, ReadOptions, no_progress, read_corpus
from batchspec.data.output import drafting
from batchspec.data.sources import Inputs, find_sources
from batchspec.data.write import write_parquet
from batchspec.fast.columns import divide, read_columns
from batchspec.fast.packer import Packer
from batchspec.spec import Ledger, OptionError

_GROUP_TOKENS = 2**22


@dataclass
class Packed:
    """What `pack_files` wrote."""

    rows: int
    ledger: Ledger
    columns: list[str]
    left_out: list[str]


def pack_files(
    inputs: Inputs,
    output: Path,
    packer: Packer,
    reading: ReadOptions,
    *,
    overwrite: bool = False,
    progress: Progress = no_progress,
) -> Packed:
    """Read the lengths, plan once, and gather one row group at a time."""
    if output.suffix.lower() != ".parquet" or output.is_dir():
        raise OptionError(f"the output {output} must be a file whose name ends in .parquet.")
    sources = find_sources(inputs)
    with drafting(output, [source.path for source in sources], overwrite) as work:
        corpus = read_corpus(sources, reading, work, progress)
        columns = read_columns(corpus.table)
        plan = packer.plan(columns)
        advance = progress("Writing", len(plan))

        def groups() -> Iterator[pa.Table]:
            for rows in divide(plan, _GROUP_TOKENS):
                yield packer.gather(rows, columns)
                advance(len(rows))

        write_parquet(work / "draft", groups())
    return Packed(len(plan), plan.ledger, list(columns), corpus.left_out)
