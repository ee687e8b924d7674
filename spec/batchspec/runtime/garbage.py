"""Keeping Python's garbage collector from taking a job's time."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_OBJECTS_BETWEEN_COLLECTIONS = 100_000


@contextmanager
def rare_collections() -> Iterator[None]:
    """Collect garbage seldom during work that holds many small objects.

    Those outlive the young generations, and so set off full collections. Each walks all that transformers and torch
    have made, and together they can take as long as the work does.
    """
    young, *older = gc.get_threshold()
    if not 0 < young < _OBJECTS_BETWEEN_COLLECTIONS:  # It is rare or off already, perhaps by another thread.
        yield
        return
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS, *older)
    try:
        yield
    finally:
        gc.set_threshold(young, *older)
