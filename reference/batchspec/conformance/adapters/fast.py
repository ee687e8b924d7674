"""The adapter of ``batchspec.fast``."""

from typing import Any

from batchspec import fast
from batchspec.conformance.adapters.own import Backend

_BACKEND = Backend(fast)


def __getattr__(name: str) -> Any:
    return getattr(_BACKEND, name)
