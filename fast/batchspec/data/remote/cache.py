"""The local cache of fetched objects. It has a bounded size, and all the processes of a machine share it.

An entry is a folder named for its key and its size, so its room is taken before its download begins. The folder's time
says when it was last used. A hold is a list of entries that must stay, and it ends with its process at the latest.
"""

import errno
import os
import re
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from batchspec.runtime.folders import CACHE_VARIABLE, cache_folder
from batchspec.spec import OptionError

SIZE_VARIABLE = "BATCHSPEC_CACHE_SIZE"
_DEFAULT_SIZE = "50GB"
_ENTRY = re.compile(r"[0-9a-f]{64}-([0-9]+)")
_RECENT_SECONDS = 30
_WAIT_SECONDS = 0.05


class Cacheable(NamedTuple):
    """An object. Its `key` is a SHA-256 that no other content has, and `download` writes it whole or raises."""

    name: str
    key: str
    size: int
    download: Callable[[Path], None]

    @property
    def entry(self) -> str:
        return f"{self.key}-{self.size}"


def parse_size(name: str, text: str) -> int:
    """The bytes of a size such as ``500MB`` or ``2GiB``."""
    match = re.fullmatch(r"\s*([0-9]+(?:\.[0-9]+)?)\s*(?:([kmgt])(i?))?b?\s*", text.lower())
    size = match and int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))
    if not size:
        raise OptionError(f"{name} is {text!r}. Give a size such as 500MB or 2GiB.")
    return size


class _NoRoomYet(Exception):
    """What takes the room will soon be given up."""


@dataclass(frozen=True)
class Cache:
    """The cache in `folder`, whose entries take at most `size` bytes."""

    folder: Path
    size: int

    @classmethod
    def of_this_machine(cls) -> "Cache":
        return cls(
            cache_folder() / "fetched-1",
            parse_size(SIZE_VARIABLE, os.environ.get(SIZE_VARIABLE) or _DEFAULT_SIZE),
        )

    def path_of(self, wanted: Cacheable) -> Path:
        """Where an object lies if it is here. A file at that path is always whole."""
        return self.folder / wanted.entry / "content"

    def fetch(self, wanted: Cacheable) -> Path:
        """The file of an object that the caller holds. Of several processes, one downloads it."""
        path = self.path_of(wanted)
        if path.exists():
            return path
        partial = path.with_name("partial")
        with self._writing(wanted), FileLock(path.with_name("lock")):
            try:
                if not path.exists():
                    wanted.download(partial)
                    with partial.open("r+b") as file:
                        os.fsync(file.fileno())
                    partial.rename(path)
            finally:
                partial.unlink(missing_ok=True)
        return path

    def fetch_if_room(self, wanted: Cacheable) -> None:
        """Fetch an object that is needed later, unless that would push out one that is in use."""
        with suppress(_NoRoomYet), ExitStack() as stack:
            self._try_to_hold([wanted], "", stack, lasting=False, spares_recent=True)
            self.fetch(wanted)

    @contextmanager
    def holding(self, wanted: Sequence[Cacheable], way_out: str, lasting: bool = False) -> Iterator[None]:
        """Make room for these objects, and keep them through the block.

        Others that need their room wait for the block to end. If it is `lasting`, they are refused instead.
        """
        with ExitStack() as stack:
            while wanted:
                with suppress(_NoRoomYet):
                    self._try_to_hold(wanted, way_out, stack, lasting)
                    break
                time.sleep(_WAIT_SECONDS)
            yield

    def _try_to_hold(
        self,
        wanted: Sequence[Cacheable],
        way_out: str,
        stack: ExitStack,
        lasting: bool,
        spares_recent: bool = False,
    ) -> None:
        entries = {each.entry for each in wanted}
        with self._writing(wanted[0]):
            (self.folder / "holds").mkdir(parents=True, exist_ok=True)
            with FileLock(self.folder / "lock"):
                held, held_for_long = self._held()
                if (needed := _size_of(entries | held_for_long)) > self.size:
                    raise self._full(wanted, needed, way_out)
                self._make_room(entries, held, spares_recent)
                for entry in entries:
                    (self.folder / entry).mkdir(exist_ok=True)
                    os.utime(self.folder / entry)
                hold = self.folder / "holds" / f"{uuid.uuid4().hex}.{'lasting' if lasting else 'brief'}"
                lock = FileLock(hold.with_suffix(".lock"), thread_local=False)
                lock.acquire()
                stack.callback(_release, lock, os.getpid())
                hold.write_text(" ".join(entries))

    def _held(self) -> tuple[set[str], set[str]]:
        """The entries that are held, and those that are held for long. Holds that have ended are removed."""
        held, held_for_long = set[str](), set[str]()
        for hold in [path for path in (self.folder / "holds").iterdir() if path.suffix != ".lock"]:
            try:
                with FileLock(hold.with_suffix(".lock"), blocking=False):
                    hold.unlink()
                hold.with_suffix(".lock").unlink(missing_ok=True)
            except Timeout:
                (held_for_long if hold.suffix == ".lasting" else held).update(hold.read_text().split())
        return held | held_for_long, held_for_long

    def _make_room(self, entries: set[str], held: set[str], spares_recent: bool) -> None:
        """Remove the entries that were used longest ago."""
        present = set(filter(_ENTRY.fullmatch, os.listdir(self.folder)))
        excess = _size_of(present | entries) - self.size
        if excess <= 0:
            return
        last_used = {entry: (self.folder / entry).stat().st_mtime for entry in present - held - entries}
        if spares_recent:
            last_used = {entry: at for entry, at in last_used.items() if at < time.time() - _RECENT_SECONDS}
        if _size_of(set(last_used)) < excess:
            raise _NoRoomYet
        for entry in sorted(last_used, key=last_used.__getitem__):
            shutil.rmtree(self.folder / entry)
            if (excess := excess - _size_of({entry})) <= 0:
                return

    def _full(self, wanted: Sequence[Cacheable], needed: int, way_out: str) -> OptionError:
        others = f" and {len(wanted) - 1:,} more" if len(wanted) > 1 else ""
        return OptionError(
            f"the cache {self.folder} is full: with {wanted[0].name}{others}, what is in use takes {needed:,} "
            f"bytes, and it may hold {self.size:,}. Raise {SIZE_VARIABLE}{way_out}."
        )

    @contextmanager
    def _writing(self, wanted: Cacheable) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            way_out = f"Free some space there, lower {SIZE_VARIABLE}, or set" if is_full else "Set"
            raise OptionError(
                f"{wanted.name} cannot be put in the cache {self.folder}: {error.strerror}. "
                f"{way_out} {CACHE_VARIABLE} to another folder."
            ) from None


def _size_of(entries: set[str]) -> int:
    return sum(int(entry.rpartition("-")[2]) for entry in entries)


def _release(lock: FileLock, owner: int) -> None:
    if os.getpid() == owner:  # A forked worker shares the lock, and must leave it alone.
        lock.release()
