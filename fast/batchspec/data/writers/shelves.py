"""Where the finished files of a long job wait until its output is whole. They outlive a run that is killed."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from batchspec.data.remote.urls import Location, Url
from batchspec.data.writers.output import InputStatus, check_target, claiming, flush, staging
from batchspec.data.writers.ownership import own_rows
from batchspec.data.writers.tables import DATASET_FILES
from batchspec.data.writers.uploads import Upload, check_url, names_under
from batchspec.spec import InputError


@dataclass(frozen=True)
class Shelf:
    """A local folder or one at a URL, on which a file appears whole or not at all. It pickles."""

    folder: Location

    def put(self, local: Path, name: str) -> None:
        """Move a file from the work folder to the shelf."""
        target = self.folder / name
        if isinstance(target, Url):
            target.upload(local)
            local.unlink()
            return
        flush(local)
        target.parent.mkdir(parents=True, exist_ok=True)
        os.replace(local, target)

    def read(self, name: str) -> bytes | None:
        if isinstance(target := self.folder / name, Url):
            return target.read()
        return target.read_bytes() if target.exists() else None

    def size(self, name: str) -> int | None:
        if isinstance(target := self.folder / name, Url):
            return None if (file := target.file()) is None else file.size
        return target.stat().st_size if target.exists() else None

    def local_file(self, name: str, scratch: Path) -> Path:
        """The file itself, or a copy at `scratch`."""
        if not isinstance(target := self.folder / name, Url):
            return target
        if (file := target.file()) is None:
            raise InputError(f"{target} is gone since it was written. Run the command again.")
        file.download(scratch)
        return scratch


class Shelving(NamedTuple):
    """A job under way.

    Attributes:
        work: A folder that is removed afterwards. The job leaves the manifest and other small files in ``draft`` there.
        kept: The job adds the names on the shelf that belong to the output. The others are removed.
    """

    work: Path
    shelf: Shelf
    kept: set[str]


@contextmanager
def shelving(output: Location, inputs: Iterable[InputStatus], overwrite: bool) -> Iterator[Shelving]:
    """An earlier output stays whole until the block has ended."""
    if isinstance(output, Url):
        with staging(output, inputs) as work:
            claimed = [*check_url(output, overwrite, own_rows), *DATASET_FILES]
            upload = Upload(output, claimed, work)
            yield (job := Shelving(work, Shelf(output), set()))
            upload.finish(work / "draft", job.kept)
        return
    with claiming(output, inputs, overwrite, own_rows) as claim:
        yield (job := Shelving(claim.work, Shelf(claim.shelf), set()))
        check_target(claim.target, overwrite, own_rows)
        claim.shelf.mkdir(exist_ok=True)
        for name in set(names_under(claim.shelf)) - job.kept:
            (claim.shelf / name).unlink()
        for path in claim.shelf.iterdir():
            if path.is_dir() and not any(path.iterdir()):
                path.rmdir()
        for path in (claim.work / "draft").iterdir():
            path.rename(claim.shelf / path.name)
        claim.publish(claim.shelf)
