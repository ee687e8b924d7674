"""Outputs that appear whole or not at all, and replace nothing but earlier outputs."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from batchspec.data.remote.urls import Location, RemoteFile, Url
from batchspec.data.writers.ownership import Proof, exists_already, not_ours, own_rows
from batchspec.data.writers.uploads import check_url, upload_draft
from batchspec.spec import OptionError

TMPDIR_ADVICE = "Free some space there, or set TMPDIR to a folder on a larger disk."
InputStatus = os.stat_result | RemoteFile
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, None)  # NumPy's short writes have no number.


def _entries(path: Path) -> Iterator[Path]:
    """A path and all that lies under it. No link is followed."""
    yield path
    if path.is_dir() and not path.is_symlink():
        for child in sorted(path.iterdir()):
            yield from _entries(child)


def check_target(target: Location, overwrite: bool, proof: Proof) -> None:
    """Refuse to replace anything that `proof` does not show to be ours. An empty folder or file holds nothing."""
    if isinstance(target, Url):
        check_url(target, overwrite, proof)
        return
    target = Path(os.path.realpath(target))
    if not target.exists() or (target.is_dir() and not any(target.iterdir())):
        return
    if not overwrite:
        raise exists_already(target)
    if target.is_file() and target.stat().st_size == 0:
        return
    ours = set(proof(target)) if target.is_file() or target.is_dir() else set()
    if not ours:
        raise not_ours(target)
    for entry in _entries(target):
        if entry.is_symlink() or not (entry.is_dir() or entry in ours):
            raise not_ours(target, entry.relative_to(target))


def _is_an_input(output: Location) -> OptionError:
    return OptionError(f"the output {output} is also an input, or holds one. Choose another output.")


def _refuse_inputs(output: Path, places: Iterable[Path], inputs: Iterable[InputStatus]) -> None:
    """Files are compared, and not names, so that links and a redirected standard input count too."""
    identities = {(status.st_dev, status.st_ino) for status in inputs if isinstance(status, os.stat_result)}
    for place in filter(Path.exists, places):
        for entry in _entries(place):
            with suppress(FileNotFoundError):  # Another run may be at work there.
                status = entry.lstat()
                if (status.st_dev, status.st_ino) in identities:
                    raise _is_an_input(output)


@contextmanager
def writing_to(place: Path, way_out: str) -> Iterator[None]:
    """Name the place, and what to do, when there is no room left in it."""
    try:
        yield
    except OSError as error:
        if error.errno not in _NO_ROOM or type(error) is not OSError:
            raise
        cause = str(error) if error.errno is None else os.strerror(error.errno)
        if error.errno == errno.EFBIG:
            way_out = "Raise the limit on a file's size (ulimit -f), or use another file system."
        named = OSError(f"cannot write to {place}: {cause}. {way_out}")
        named.errno = error.errno
        raise named from None


@contextmanager
def drafting(
    output: Location, inputs: Iterable[InputStatus], overwrite: bool, proof: Proof = own_rows
) -> Iterator[Path]:
    """Give a work folder. What the block leaves there as ``draft`` then becomes the output."""
    if isinstance(output, Url):
        with staging(output, inputs) as work:
            check_url(output, overwrite, proof)
            yield work
            upload_draft(work / "draft", output, check_url(output, overwrite, proof))
        return
    with claiming(output, inputs, overwrite, proof) as claim:
        yield claim.work
        check_target(claim.target, overwrite, proof)
        claim.publish(claim.work / "draft")


@contextmanager
def staging(output: Url, inputs: Iterable[InputStatus]) -> Iterator[Path]:
    """Give a temporary work folder for an output at a URL."""
    if any(isinstance(status, RemoteFile) and output.holds(status.url) for status in inputs):
        raise _is_an_input(output)
    with (
        tempfile.TemporaryDirectory(prefix="batchspec-") as work,
        writing_to(Path(work).parent, TMPDIR_ADVICE),
    ):
        yield Path(work)


class Claim(NamedTuple):
    """A local output that this run alone writes. What it leaves in `shelf` stays until some run publishes."""

    target: Path
    work: Path
    shelf: Path

    def publish(self, draft: Path) -> None:
        for path in [draft, *draft.rglob("*")]:
            if path.is_file():
                flush(path)
        if self.target.exists() and not (draft.is_file() and self.target.is_file()):
            # No rename replaces a folder. If the run ends here, the next one puts the earlier output back.
            os.rename(self.target, self.work / "previous")
        os.replace(draft, self.target)
        shutil.rmtree(self.shelf, ignore_errors=True)


@contextmanager
def claiming(output: Path, inputs: Iterable[InputStatus], overwrite: bool, proof: Proof) -> Iterator[Claim]:
    """The work folder lies beside `output`, and is removed afterwards: by the next run, if this one is killed."""
    target = Path(os.path.realpath(output))
    if target == target.parent:
        raise OptionError(f"the output cannot be {target}. Name a folder in it.")
    home = target.with_name(f".{target.name}.batchspec")
    work = home / "work"
    if os.path.lexists(home) and not _is_home(home):
        raise OptionError(f"{home} is in the way, and is not batchspec's. Move it, or choose another output.")
    _refuse_inputs(output, (target, home), inputs)
    with writing_to(output, "Free some space on that disk, or choose another output."), _locked(home, output):
        try:
            _restore(work, target)
            shutil.rmtree(work, ignore_errors=True)
            check_target(target, overwrite, proof)
            work.mkdir()
            yield Claim(target, work, home / "shelf")
        finally:
            _restore(work, target)
            shutil.rmtree(work, ignore_errors=True)


def _is_home(home: Path) -> bool:
    """Whether a folder holds only what a run leaves there."""
    if home.is_symlink() or not home.is_dir():
        return False
    return all(child.name in ("lock", "work", "shelf") and not child.is_symlink() for child in home.iterdir())


@contextmanager
def _locked(home: Path, output: Path) -> Iterator[None]:
    home.mkdir(parents=True, exist_ok=True)
    lock = FileLock(home / "lock", blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise OptionError(
            f"another run is writing {output}. Wait for it, or choose another output."
        ) from None
    except (OSError, NotImplementedError) as error:
        if isinstance(error, OSError) and error.errno not in (errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOSYS):
            raise
        if not (home / "shelf").exists():
            shutil.rmtree(home, ignore_errors=True)
        raise OptionError(
            f"the file system of {output} has no locks (flock), which keep two runs from spoiling one output. "
            "Mount it with locks, or write the output to another disk and copy it there."
        ) from None
    try:
        yield
    finally:
        if not (home / "shelf").exists():
            shutil.rmtree(home, ignore_errors=True)
        lock.release()


def start_flush(path: Path) -> None:
    """Have the system write a finished file out and forget it, so that the disk works while the next is made."""
    if hasattr(os, "posix_fadvise"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def flush(path: Path) -> None:
    """Make a file durable. A full disk may show only now."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def _restore(work: Path, target: Path) -> None:
    if (work / "previous").exists() and not target.exists():
        os.rename(work / "previous", target)
