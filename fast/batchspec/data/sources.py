"""Finding the input files, and telling their formats."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from batchspec.spec import InputError

Inputs = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


@dataclass(frozen=True)
class Source:
    """One input file, or the part of it from `start` up to `stop`, in a unit that its format chooses."""

    path: Path
    name: str
    format: str
    start: int = 0
    stop: int | None = None


def find_sources(inputs: Inputs) -> list[Source]:
    """The files to read, in the order given."""
    sources = []
    for entry in [inputs] if isinstance(inputs, str | os.PathLike) else inputs:
        path = Path(entry)
        if not path.is_file():
            raise InputError(f"{entry} is not a file. Check the path.")
        with path.open("rb") as file:
            sources.append(
                Source(path.absolute(), str(entry), "parquet" if file.read(4) == b"PAR1" else "jsonl")
            )
    return sources
