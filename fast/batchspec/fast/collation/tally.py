"""A collator's counts, which its copies in worker processes add to."""

import multiprocessing
import os
import shutil
import tempfile
import uuid
import weakref
from contextlib import suppress
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any

import numpy as np

from batchspec.fast.kernels import Ints
from batchspec.runtime.locks import COUNTING
from batchspec.spec import Ledger

COUNTS = (
    "tokens_in",
    "tokens_out",
    "padding",
    "documents_in",
    "documents_cut",
    "documents_dropped",
    "untrainable",
    "shared",
)


def ledger_of(counts: Ints) -> Ledger:
    named = dict(zip(COUNTS, counts.tolist()))
    shared = named.pop("shared")
    return Ledger(
        dropped={"truncated": named["tokens_in"] - named["tokens_out"] - shared, "shared_prompt": shared},
        **named,
    )


def remove_folder(folder: Path, owner: int) -> None:
    """Remove a temporary folder, unless this is a forked copy of the process that owns it."""
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


class Tally:
    """Counts in memory in the process that made it. Each worker counts in a small mapped file of its own.

    Files need no lock, outlive their workers, and pickle as a path. Their folder is made by the first worker
    and removed by the owner, so a collator that never meets a worker touches no disk.
    """

    def __init__(self, counts: Ints | None = None) -> None:
        self._owner = self._process = os.getpid()
        self._folder = Path(tempfile.gettempdir(), f"batchspec-tally-{uuid.uuid4().hex}")
        self._counts = self._inherited = np.zeros(len(COUNTS), np.int64) if counts is None else counts
        self._warned = False
        weakref.finalize(self, remove_folder, self._folder, self._owner)

    @property
    def counts(self) -> Ints:
        """This process's counts, to add to. Hold ``COUNTING`` from asking for them until that is done."""
        if self._process != os.getpid():
            path = self._folder / uuid.uuid4().hex
            try:
                self._folder.mkdir(mode=0o700, exist_ok=True)
                path.write_bytes(bytes(self._inherited.nbytes))  # Or a full disk would show as a bus error.
            except OSError as error:
                raise OSError(
                    f"a worker cannot keep its collator's counts in {self._folder.parent}: {error.strerror}. Free "
                    "some space there, or set TMPDIR to a folder that can be written to."
                ) from None
            self._counts = np.asarray(np.memmap(path, np.int64, "r+"))
            self._process = os.getpid()
        return self._counts

    def total(self) -> Ints:
        with COUNTING, suppress(FileNotFoundError):
            total = self._inherited.copy()
            for path in self._folder.iterdir():
                counts = np.fromfile(path, np.int64)
                total += counts if len(counts) == len(COUNTS) else 0
        return total

    def first_warning(self) -> bool:
        """True once, among all the threads and processes."""
        with COUNTING:
            first, self._warned = not self._warned, True
        if first:
            with suppress(OSError):  # At worst, each worker warns.
                try:
                    (self._folder / "warned").touch(exist_ok=False)
                except FileExistsError:
                    return False
        return first

    def __getstate__(self) -> dict[str, Any]:
        state = {**vars(self), "_process": self._owner, "_counts": self._inherited}
        return state | {"total": self.total(), "spawning": get_spawning_popen() is not None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        total = state.pop("total")
        child = state.pop("spawning") or multiprocessing.parent_process() is not None
        if os.getpid() == state["_owner"] or not child:
            Tally.__init__(self, total)  # A copy, not a worker.
        else:
            vars(self).update(state)
