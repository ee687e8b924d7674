"""Running a rank in a process of its own, where a string has another hash and no generator is seeded yet."""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import IO, Any

from batchspec.spec.errors import require

_CHILD = """
import pickle, sys
task = open(sys.argv[1], "rb")
sys.path[:], files = pickle.load(task)
from batchspec.conformance.processes.apart import serve
serve(task, files, sys.argv[2])
"""


class CannotRunApart(Exception):
    """The code cannot be sent to another process, or that process ended early."""


def _name_of_module(value: object) -> str | None:
    return (
        value.__name__ if isinstance(value, ModuleType) and sys.modules.get(value.__name__) is value else None
    )


def _dump(value: object, file: IO[bytes]) -> None:
    """Unlike pickle, dill also takes a notebook's functions. Modules go by name, to be imported anew as in a rank."""
    pickler = require("dill", "conformance").Pickler(file, recurse=True)
    pickler.persistent_id = _name_of_module
    pickler.dump(value)


def _load(file: IO[bytes]) -> Any:
    methods = {"persistent_load": staticmethod(import_module)}
    return type("Unpickler", (require("dill", "conformance").Unpickler,), methods)(file).load()


class _KnownFiles:
    """Finds the modules that the first process loaded by their paths, such as an adapter or a test."""

    def __init__(self, files: dict[str, str]) -> None:
        self._files = files

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return spec_from_file_location(name, self._files[name]) if name in self._files else None


def run_apart(task: Callable[[], Iterable[Any]], rank: int, output: Path) -> None:
    """Write what the task yields to a file, for `items_in`."""
    modules = {name: getattr(module, "__dict__", {}) for name, module in list(sys.modules.items())}
    files = {name: names["__file__"] for name, names in modules.items() if names.get("__file__")}
    sent = output.with_suffix(".task")
    with sent.open("wb") as file:
        pickle.dump((sys.path, files), file)
        try:
            _dump(task, file)
        except Exception as error:
            raise CannotRunApart(f"{type(error).__name__}: {error}") from None
    # The seeds are fixed, so that a report can be repeated. None is that of this process.
    seed = rank + 1 if os.environ.get("PYTHONHASHSEED") != str(rank + 1) else 2**31
    ended = subprocess.run(
        [sys.executable, "-c", _CHILD, str(sent), str(output)],
        env={**os.environ, "PYTHONHASHSEED": str(seed)},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
    )
    sent.unlink()
    if ended.returncode:
        raise CannotRunApart(ended.stderr.strip().rpartition("\n")[2] or f"exit code {ended.returncode}")


def serve(sent: IO[bytes], files: dict[str, str], output: str) -> None:
    """The other process's side."""
    sys.meta_path.append(_KnownFiles(files))
    task = _load(sent)
    with open(output, "wb") as file:
        for item in task():
            _dump(item, file)


def items_in(output: Path) -> Iterator[Any]:
    with output.open("rb") as file:
        while file.peek(1):
            yield _load(file)
