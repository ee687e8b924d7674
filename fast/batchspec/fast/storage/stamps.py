"""Noticing that a file is no longer the one that was first read."""

import os
import platform
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from batchspec.spec import InputError


class Stamp(NamedTuple):
    """What a file's status said when it was first read. It pickles, so that workers can hold the file to it."""

    path: str
    size: int
    modified: int
    status_changed: int
    inode: int
    machine: str

    @classmethod
    def of(cls, path: str | os.PathLike[str]) -> "Stamp":
        status = os.stat(path)
        return cls(
            os.path.abspath(path),
            status.st_size,
            status.st_mtime_ns,
            status.st_ctime_ns,
            status.st_ino,
            platform.node(),
        )

    def now(self) -> "Stamp | None":
        """The stamp of what is at the path now."""
        try:
            return Stamp.of(self.path)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def has_content_of(self, other: "Stamp") -> bool:
        """Inode numbers count only on one machine, since mounts differ in them."""
        is_same_file = self.inode == other.inode or self.machine != other.machine
        return is_same_file and (self.size, self.modified) == (other.size, other.modified)

    def changed(self) -> InputError:
        return InputError(
            f"{self.path} has changed since it was first read. Let whatever writes it finish, and read it again."
        )


def require_unchanged(stamps: Iterable[Stamp], *, strictly: bool = False) -> None:
    """Refuse files that are gone or changed. `strictly` also refuses one that was moved away and back."""
    for stamp in stamps:
        now = stamp.now()
        if now is None:
            raise InputError(
                f"{stamp.path} is gone since it was first read. Read the data again. If it was a temporary copy, "
                "keep the store that data.read returned for as long as its pickled copies are in use."
            )
        if not stamp.has_content_of(now) or (strictly and now != stamp):
            raise stamp.changed()


@contextmanager
def unchanged(stamps: Sequence[Stamp]) -> Iterator[None]:
    """Fail if a file changes during the block. That is then named as the cause of any other error too."""
    try:
        yield
    finally:
        require_unchanged(stamps, strictly=True)


class CheckOnLoad:
    """Unpickling it refuses changed files. It goes before what maps them, which ``datasets`` does as it unpickles."""

    def __init__(self, stamps: tuple[Stamp, ...]) -> None:
        self.stamps = stamps

    def __reduce__(self) -> tuple[Callable[..., None], tuple[tuple[Stamp, ...]]]:
        return require_unchanged, (self.stamps,)


class Watch:
    """Files that are mapped. A map keeps a file that is removed or replaced, but shows what is written into it."""

    def __init__(self, stamps: Iterable[Stamp]) -> None:
        self.stamps = tuple(stamps)
        self._due = 0.0

    def __reduce__(self) -> tuple[type["Watch"], tuple[tuple[Stamp, ...]]]:
        return Watch, (self.stamps,)

    def look(self) -> None:
        """Refuse a file that was written to. It looks so seldom that this takes 1% of the time at most."""
        if not self.stamps or (began := time.perf_counter()) < self._due:
            return
        for stamp in self.stamps:
            now = stamp.now()
            if now is not None and now.inode == stamp.inode and not stamp.has_content_of(now):
                raise stamp.changed()
        self._due = began + 100 * (time.perf_counter() - began)
