"""Compiled kernels on disk. The cache only saves time, so whatever goes wrong with it, a kernel is compiled anew.

With Numba's own files, two ranks that compile at once can leave one's code filed under the other's argument types.
"""

import hashlib
import pickle
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.serialize import dumps

_CHECKSUM_BYTES = hashlib.sha256().digest_size


class _Files:
    """One file for each set of argument types. It begins with a checksum of its code, and of where that came from."""

    def __init__(self, stem: Path, source_stamp: object) -> None:
        self._stem, self._origin = stem, (numba.__version__, source_stamp)

    def _path(self, key: tuple[object, ...]) -> Path:
        types_and_processor = repr(key[:2]).encode()
        return Path(f"{self._stem}.{hashlib.sha256(types_and_processor).hexdigest()[:16]}.kernel")

    def _checksum(self, pickled: bytes) -> bytes:
        return hashlib.sha256(repr(self._origin).encode() + pickled).digest()

    def load(self, key: tuple[object, ...]) -> object:
        """What was saved under the key, or None."""
        try:
            content = self._path(key).read_bytes()
        except OSError:
            return None
        checksum, pickled = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
        if checksum != self._checksum(pickled):
            return None
        saved_key, compiled = pickle.loads(pickled)
        return compiled if saved_key == key else None

    def save(self, key: tuple[object, ...], compiled: object) -> None:
        pickled, draft = dumps((key, compiled)), Path(f"{self._stem}.{uuid.uuid4().hex}.draft")
        try:
            draft.write_bytes(self._checksum(pickled) + pickled)
            draft.replace(self._path(key))
        finally:
            draft.unlink(missing_ok=True)


class KernelCache(FunctionCache):  # type: ignore[misc]
    """Numba's cache of one function, in the folder that Numba chooses, with checked files."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        stem = Path(self.cache_path, self._impl.filename_base)
        self._cache_file = _Files(stem, self._impl.locator.get_source_stamp())

    def save_overload(self, signature: object, compiled: object) -> None:
        with suppress(OSError):
            super().save_overload(signature, compiled)
