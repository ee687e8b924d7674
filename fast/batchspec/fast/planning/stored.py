"""Plans that are computed once, stored in the cache, and mapped by every process that needs them.

A plan is a folder that is named for a digest of its key, and the key holds all that the plan depends on. So a plan of
other data or other options is never found. The folder gets that name only when it is whole.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Callable
from dataclasses import asdict, dataclass, is_dataclass
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np

from batchspec.runtime.folders import CACHE_VARIABLE, cache_folder
from batchspec.spec import CONTRACT_VERSION, Ledger, OptionError
from batchspec.spec.shapes import JsonObject

PLAN_FORMAT = 1
"""It rises whenever a stored value changes its meaning."""

_DESCRIPTION = "plan.json"

Value = TypeVar("Value")
Fields = TypeVar("Fields", bound=tuple[Any, ...])


@dataclass(frozen=True)
class PlanCache:
    """The plans that depend on `key` alone. With no key, each is computed whenever it is asked for."""

    key: tuple[object, ...] | None = None

    @classmethod
    def of(cls, *identities: str | None) -> "PlanCache":
        """For the stores that have these identities. Only a store of ``batchspec tokenize`` has one."""
        return cls(None if None in identities else (identities,))

    def under(self, *options: object) -> "PlanCache":
        """For plans that also depend on these JSON values and dataclasses."""
        return self if self.key is None else PlanCache((*self.key, *options))

    def record(self, kind: type[Fields], make: Callable[[], Fields]) -> Fields:
        """As `value`, for a named tuple of such values."""
        return kind(*self.value(" ".join([kind.__name__, *cast(Any, kind)._fields]), make))

    def value(self, name: str, make: Callable[[], Value]) -> Value:
        """What `make` gives: an array, a ledger, a JSON value, or a list of those. A stored array is read-only.

        Of several processes that ask at once, one computes it and the others wait.
        """
        if self.key is None:
            return make()
        key = json.dumps([CONTRACT_VERSION, name, *self.key], default=_as_json, sort_keys=True)
        folder = cache_folder() / f"plans-{PLAN_FORMAT}" / hashlib.sha256(key.encode()).hexdigest()
        try:
            return cast(Value, _load(folder, key))
        except _NotStored:
            return cast(Value, _load_or_make(folder, key, make))


class _NotStored(Exception):
    """There is no such plan, or it was damaged after it was written."""


def _as_json(options: object) -> object:
    return asdict(cast(Any, options)) if is_dataclass(options) else cast(Any, options).tolist()


def _load_or_make(folder: Path, key: str, make: Callable[[], object]) -> object:
    from filelock import FileLock

    lock = FileLock(folder.with_suffix(".lock"))
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except (OSError, NotImplementedError) as error:
        raise _cannot_store(folder, error) from None
    try:
        try:
            return _load(folder, key)
        except _NotStored:
            _save(folder, key, make())
        return _load(folder, key)
    finally:
        lock.release()


def _load(folder: Path, key: str) -> object:
    def decode(stored: JsonObject) -> object:
        if "ledger" in stored:
            return Ledger(**stored["ledger"])
        if "array" not in stored:
            return stored
        array = np.load(folder / f"{int(stored['array'])}.npy", mmap_mode="r")
        if [array.dtype.str, list(array.shape)] != stored["type"]:
            raise _NotStored
        return np.asarray(array)

    try:
        description = json.loads((folder / _DESCRIPTION).read_bytes(), object_hook=decode)
        if description["key"] != key:
            raise _NotStored
        return description["value"]
    except (OSError, ValueError, LookupError, TypeError, EOFError, AssertionError):
        raise _NotStored from None


def _save(folder: Path, key: str, value: object) -> None:
    draft, arrays = folder.with_suffix(".partial"), []

    def encode(part: object) -> JsonObject:
        if isinstance(part, Ledger):
            return {"ledger": part.to_dict()}
        assert isinstance(part, np.ndarray)
        arrays.append(part)
        return {"array": len(arrays) - 1, "type": [part.dtype.str, part.shape]}

    try:
        for earlier in (folder, draft):  # A damaged plan, and what a killed planner has left.
            shutil.rmtree(earlier, ignore_errors=True)
        draft.mkdir()
        (draft / _DESCRIPTION).write_text(json.dumps({"key": key, "value": value}, default=encode))
        for number, array in enumerate(arrays):
            np.save(draft / f"{number}.npy", np.ascontiguousarray(array))
        for path in draft.iterdir():
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        draft.rename(folder)
    except OSError as error:
        raise _cannot_store(folder, error) from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _cannot_store(folder: Path, error: Exception) -> OptionError:
    return OptionError(
        f"the plan cannot be stored in {folder.parent}: {getattr(error, 'strerror', None) or error}. Make room there, "
        f"or set {CACHE_VARIABLE} to another folder. A sampler that is given store.lengths stores no plan."
    )
