"""SHARE-4: finding the trees among a store's documents."""

from collections.abc import Collection

import numpy as np

from batchspec.fast.core.trees import Trees, flat_trees
from batchspec.fast.kernels import Ints
from batchspec.fast.kernels import read as kernels
from batchspec.fast.storage.documents import documents_of, example_lengths, lists_of
from batchspec.fast.storage.source import ColumnSource
from batchspec.spec import trees


def find_trees(source: ColumnSource, share: bool | None) -> Trees:
    lengths, keys = example_lengths(source), source.present_columns(("labels",))
    if not len(lengths) or not trees.looks_for_trees(share, keys):
        return flat_trees(lengths)
    leaders = np.zeros_like(lengths) if share else _leaders(source)
    sorting = np.stack([np.argsort(leaders, kind="stable"), np.zeros_like(lengths)])
    bounds = np.append(np.flatnonzero(np.diff(leaders[sorting[0]], prepend=-1)), len(lengths))
    ids, blocks = _column(source, keys, "input_ids"), np.empty((2, 256), np.int64)
    kernels.sort_by_tokens(ids, lengths, bounds, sorting, np.empty_like(sorting), blocks)

    order, shared = sorting
    if "labels" in keys:
        ends = np.empty_like(lengths)
        ends[order] = np.maximum(shared, np.roll(shared, -1))  # No label past these is read.
        kernels.stop_at_other_labels(ids, _column(source, keys, "labels"), ends, blocks)
        np.minimum(shared, _least_of_neighbours(ends[order]), out=shared)
    shared[trees.LEAST_PART * shared < _least_of_neighbours(lengths[order])] = 0
    order.flags.writeable = shared.flags.writeable = False  # The kernels trust them.
    return Trees(lengths, order, shared)


def _least_of_neighbours(values: Ints) -> Ints:
    least: Ints = np.minimum(values, np.roll(values, 1))
    return least


def _column(source: ColumnSource, keys: Collection[str], name: str) -> tuple[Ints, Ints, Ints]:
    addresses, lengths, kinds = lists_of(source, name, like="input_ids")
    skips = documents_of(source, keys).skips
    return addresses, kinds, skips if len(skips) else np.zeros_like(lengths)


def _leaders(source: ColumnSource) -> Ints:
    """The first example of each one's ``prefix_group``. An example without one leads itself."""
    groups = source.read_column("prefix_group")
    if not set(map(type, groups)) <= {int, type(None)}:
        example = next(at for at, group in enumerate(groups) if type(group) not in (int, type(None)))
        raise trees.bad_group(example, groups[example])
    firsts: dict[int, int] = {}
    leaders = (at if group is None else firsts.setdefault(group, at) for at, group in enumerate(groups))
    return np.fromiter(leaders, np.int64, len(groups))
