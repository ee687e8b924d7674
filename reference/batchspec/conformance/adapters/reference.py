"""The adapter of ``batchspec.reference``."""

from typing import Any

from batchspec import reference
from batchspec.conformance.adapters.own import Backend

_BACKEND = Backend(reference)


def __getattr__(name: str) -> Any:
    return getattr(_BACKEND, name)
