"""Finding inputs at URLs by the rules for local files.

The objects are listed into a temporary tree of hollow files, which is then walked like any folder. Only what the walk
reads is fetched: the lists of shards, and the ends of Parquet files.
"""

import glob
import hashlib
import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from batchspec.data.manifest import MANIFEST, UNFINISHED, copy_parquet_end
from batchspec.data.readers.formats.identify import DATATROVE_SIDES, format_by_name
from batchspec.data.readers.source import sibling
from batchspec.data.remote.cache import Cache, Cacheable
from batchspec.data.remote.urls import RemoteFile, Url, transfer
from batchspec.spec import InputError


class RemoteInput(NamedTuple):
    """An input at a URL. `files` are its own and those that belong to it, by the paths that their copies take."""

    files: dict[str, RemoteFile]

    def __str__(self) -> str:
        return str(next(iter(self.files.values())).url)

    @property
    def size(self) -> int:
        return sum(file.size or 0 for file in self.files.values())


class Mirror:
    """The hollow tree in `folder`."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._schemes: dict[str, str] = {}
        self._files: dict[str, RemoteFile] = {}

    def add(self, url: Url) -> str:
        """List what a URL may name, and return the path or the pattern that stands for it."""
        scheme, slashes, rest = url.shown.partition("://")
        top = self._schemes.setdefault(
            scheme + slashes, os.path.join(self._folder, str(len(self._schemes)), "")
        )
        root, parts = url.parent, _safe_parts(url, rest.partition("::")[0])
        path = os.path.join(top, *parts)
        if (file := url.file()) is not None:
            files, folder = {url.name: file} | _partners(url, url.name), os.path.dirname(path)
        elif files := url.files():
            folder = path
        elif glob.escape(rest) == rest:  # Megatron's two files go by the start of their names.
            files, folder = _partners(url, f"{url.name}."), os.path.dirname(path)
        else:
            fixed = next(at for at, part in enumerate(parts) if glob.escape(part) != part)
            for _ in parts[fixed + 1 :]:
                root = root.parent
            files, folder = root.files(), os.path.join(top, *parts[:fixed])
            if fixed and parts[fixed - 1].startswith("length-"):  # It may lie in an output of buckets.
                self._write(os.path.dirname(folder), _present(root.parent, [MANIFEST, UNFINISHED]))
        if os.path.basename(path).startswith("length-"):
            self._write(os.path.dirname(path), _present(url.parent, [MANIFEST, UNFINISHED]))
        self._write(folder, files)
        return path

    def _write(self, folder: str, files: dict[str, RemoteFile]) -> None:
        paths = {os.path.join(folder, *_safe_parts(file.url, name)): file for name, file in files.items()}
        for above in {os.path.dirname(path) for path in paths}:
            os.makedirs(above, exist_ok=True)
        # Some tools write an empty object for each folder.
        new = {path: file for path, file in paths.items() if not os.path.exists(path)}
        transfer(lambda path: _write_hollow(Path(path), new[path]), new)
        self._files |= new

    def holds(self, path: str | Path) -> bool:
        return str(path).startswith(os.path.join(self._folder, ""))

    def remote_input(self, paths: Sequence[Path]) -> RemoteInput:
        return RemoteInput({os.path.relpath(path, self._folder): self._files[str(path)] for path in paths})

    def as_urls(self, text: str) -> str:
        """The text with a URL for each path in the tree."""
        for scheme, top in self._schemes.items():
            text = text.replace(top, scheme)
        return text

    @contextmanager
    def naming_urls(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            error.args = (self.as_urls(str(error)),)
            raise


def _safe_parts(url: Url, path: str) -> list[str]:
    if os.pardir in (parts := [part for part in path.split("/") if part not in ("", os.curdir)]):
        raise InputError(f"{url} has {os.pardir} in its name, which no local copy can have. Rename it.")
    return parts


def _partners(url: Url, name: str) -> dict[str, RemoteFile]:
    """The files that belong to a token file of this name."""
    path, names = Path(name), []
    if name.endswith("."):
        names = [f"{name}idx", f"{name}bin"]
    elif path.suffix.lower() in (".idx", ".bin"):
        names = [sibling(path, ".idx").name, sibling(path, ".bin").name]
    elif path.suffix.lower() == ".ds":
        names = [name + ending.removeprefix(".ds") for ending in DATATROVE_SIDES]
    elif path.suffix.lower() == ".npy":
        names = [path.with_suffix(".csv.gz").name]
    return _present(url.parent, names)


def _present(folder: Url, names: list[str]) -> dict[str, RemoteFile]:
    return {name: file for name in names if (file := (folder / name).file()) is not None}


def _write_hollow(path: Path, file: RemoteFile) -> None:
    if path.name in (MANIFEST, "state.json"):
        file.download(path)
    elif format_by_name(path.name) == "parquet" and file.size:
        copy_parquet_end(file, path)
    else:
        with path.open("wb") as hollow:
            hollow.truncate(file.size or 0)


def cacheable(file: RemoteFile) -> Cacheable:
    """An object whose server does not tell its version is fetched anew each time."""
    key = repr((file.url.address.partition("://")[0], str(file.url), file.size, file.version or uuid.uuid4()))
    return Cacheable(str(file.url), hashlib.sha256(key.encode()).hexdigest(), file.size or 0, file.download)


class Fetching(NamedTuple):
    """How inputs come to this machine.

    Attributes:
        holds: They stay in the cache until it is closed.
        lasting: Whether that is too long for others to wait for the room.
        uses_cache: Otherwise they are copied to the work folder, where other machines see them too.
    """

    holds: ExitStack
    lasting: bool = True
    uses_cache: bool = True

    def fetch(self, inputs: Sequence[RemoteInput], folder: Path) -> None:
        """Give each of their files its path under `folder`."""
        if not inputs:
            return
        files = {folder / name: file for each in inputs for name, file in each.files.items()}
        files = {path: file for path, file in files.items() if not path.exists()}
        for above in {path.parent for path in files}:
            above.mkdir(parents=True, exist_ok=True)
        if not self.uses_cache:
            transfer(lambda path: files[path].download(path), files)
            return
        cache, wanted = Cache.of_this_machine(), list(map(cacheable, files.values()))
        way_out = ", or write a store with batchspec tokenize, whose shards are fetched when they are needed"
        self.holds.enter_context(cache.holding(wanted, way_out if self.lasting else "", self.lasting))
        for path, fetched in zip(files, transfer(cache.fetch, wanted)):
            path.symlink_to(fetched)
