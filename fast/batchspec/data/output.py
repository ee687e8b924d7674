"""Outputs that appear whole or not at all."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from batchspec.spec import OptionError


def _refuse_existing(output: Path) -> OptionError:
    return OptionError(f"{output} exists already. Pass --overwrite to replace it, or choose another output.")


@contextmanager
def drafting(output: Path, inputs: Iterable[Path], overwrite: bool) -> Iterator[Path]:
    """Give a work folder beside `output`. What the block leaves there as ``draft`` then becomes the output.

    The folder is removed afterwards. If the process is killed, the next run for this output removes it.
    """
    target = output.resolve()
    for path in inputs:
        if target.exists() and (path.samefile(target) or target in path.resolve().parents):
            raise OptionError(f"the output {output} is also an input, or holds one. Choose another output.")
    if target.exists() and not overwrite:
        raise _refuse_existing(output)
    target.parent.mkdir(parents=True, exist_ok=True)
    home = target.with_name(f".{target.name}.batchspec")
    home.mkdir(exist_ok=True)
    lock = FileLock(home / "lock", blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise OptionError(
            f"another run is writing {output}. Wait for it, or choose another output."
        ) from None
    try:
        work = home / "work"
        shutil.rmtree(work, ignore_errors=True)
        work.mkdir()
        yield work
        _publish(work / "draft", target, overwrite)
    finally:
        shutil.rmtree(home, ignore_errors=True)
        lock.release()


def _publish(draft: Path, target: Path, overwrite: bool) -> None:
    with draft.open("r+b") as file:
        os.fsync(file.fileno())
    if target.exists() and not overwrite:
        raise _refuse_existing(target)
    os.replace(draft, target)
