"""Packed trees: runs of tokens, each of which follows one earlier token or none."""

import numpy as np

from batchspec.conformance.meaning import faults, reading
from batchspec.conformance.meaning.boundaries import changes
from batchspec.conformance.meaning.faults import Fault, Undecodable
from batchspec.conformance.meaning.reading import Array, Sheet


def read_runs(sheet: Sheet, real: Array, found: list[Fault]) -> tuple[Array, Array, Array]:
    """Each place's parent; the places on the path from each root to each leaf; and which of those begin a path."""
    if len(sheet.present(reading.RUNS)) < 2:
        raise Undecodable("it has only one of run_lengths and run_parents")
    lengths, followed = (np.concatenate(sheet.lists(key)) for key in reading.RUNS)
    if len(lengths) != len(followed) or (lengths < 0).any() or lengths.sum() != sheet.size:
        raise Undecodable(
            f"{len(lengths)} run_lengths of {lengths.sum():,} tokens, with {len(followed)} run_parents, "
            f"do not tile its {sheet.size:,} places"
        )
    lengths, followed = lengths[lengths > 0], np.maximum(followed[lengths > 0], -1)
    starts = np.cumsum(lengths) - lengths
    if (ahead := followed >= starts).any():
        found.append(Fault(faults.FUTURE, int(starts[ahead][0]), detail="a run's parent is not before it"))
        followed[ahead] = -1
    parents = np.arange(-1, sheet.size - 1)
    parents[starts] = followed

    paths: list[Array] = []
    parent_runs = np.searchsorted(starts, followed, "right") - 1
    for start, length, parent, run in zip(starts, lengths, followed, parent_runs):
        path = np.arange(start, start + length)
        if parent >= 0:
            path = np.append(paths[run][paths[run] <= parent], path)
        paths.append(path)
    is_leaf = ~np.isin(starts + lengths - 1, followed)
    leaves = [path[real[path]] for path, chosen in zip(paths, is_leaf) if chosen]
    numbers = np.repeat(np.arange(len(leaves)), [len(path) for path in leaves])
    return parents, np.concatenate([np.zeros(0, np.int64), *leaves]), changes(numbers)
