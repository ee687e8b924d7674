"""What the host learns from tokens as they pass, so that it never has to ask the device."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from batchspec.fast.collation.layout import Arrangement
from batchspec.fast.core.arrow import ArrowColumn
from batchspec.fast.core.gathering import copy_pieces
from batchspec.fast.core.lengths import offsets_of
from batchspec.fast.core.rows import sound_rows
from batchspec.fast.kernels import Array, Ints
from batchspec.fast.kernels.layout import DOCUMENT, EXAMPLE, LENGTH, PADDING, PART, ROW, SHARED
from batchspec.fast.kernels.read import KINDS
from batchspec.fast.kernels.summary import count_targets
from batchspec.spec.columns import COLUMNS, describe_column
from batchspec.spec.options.checks import MAX_INT64

NARROW = tuple(map(np.dtype, ("int8", "uint8", "int16", "uint16", "int32", "int64", "float32")))
"""The types of values on a device. A column's *kind* is its place here."""

FLOAT = len(NARROW) - 1


def read_pieces(column: ArrowColumn, documents: Ints, starts: Ints, lengths: Ints) -> Array:
    """The values of pieces that lie inside their documents, end to end."""
    if column.kinds is None:
        rows = sound_rows(np.array([0, len(documents)]), documents, starts, lengths)
        return copy_pieces(rows, offsets_of(lengths), column)
    values = np.empty(lengths.sum(), column.dtype)
    for dtype, kind in KINDS.items():
        chosen = column.kinds[documents] == kind
        if chosen.any():
            of_one_type = replace(column, dtype=dtype, kinds=None)
            pieces = documents[chosen], starts[chosen], lengths[chosen]
            values[np.repeat(chosen, lengths)] = read_pieces(of_one_type, *pieces)
    return values


def kind_of(values: Array, at_least: tuple[int, int] = (0, 0)) -> tuple[int, tuple[int, int]]:
    """The narrowest kind that holds the values and the range `at_least`, and the range of both."""
    if values.dtype.kind == "f":
        return FLOAT, at_least
    low, high = min(int(values.min(initial=0)), at_least[0]), max(int(values.max(initial=0)), at_least[1])
    fits = (
        kind
        for kind, dtype in enumerate(NARROW[:FLOAT])
        if np.iinfo(dtype).min <= low <= high <= np.iinfo(dtype).max
    )
    return next(fits, FLOAT - 1), (low, high)


def doubtful(name: str, values: Array) -> Ints:
    """The places of values that a collator may refuse. The host's renderer then decides."""
    allowed = describe_column(name).values
    suspect = values > allowed.most if values.dtype == np.uint64 or allowed.most < MAX_INT64 else None
    if allowed.least == 0 and values.min(initial=0) < 0:
        negative = values < 0 if allowed.exception is None else (values < 0) & (values != allowed.exception)
        suspect = negative if suspect is None else suspect | negative
    return np.empty(0, np.int64) if suspect is None else np.flatnonzero(suspect)


class Targets(NamedTuple):
    """The stretches of targets in documents that lie end to end."""

    offsets: Ints
    edges: Ints
    totals: Ints

    def judge(self, runs: Ints, shift: bool, verdicts: Ints) -> None:
        count_targets(runs, self.offsets, self.edges, self.totals, int(shift), verdicts)


def find_stretches(offsets: Ints, parts: Iterable[Mapping[str, Array]]) -> Targets:
    """The targets, from adjacent parts of the columns that tell them. With no part, every token is one."""
    edges, seen = [], 0
    for columns in parts:
        hits = np.logical_and.reduce([values != COLUMNS[name].padding for name, values in columns.items()])
        edges.append(seen + np.flatnonzero(np.diff(hits, prepend=False, append=False)))
        seen += len(hits)
    joined = np.concatenate(edges) if edges else np.array([0, offsets[-1]])
    return Targets(offsets, joined, offsets_of(joined[1::2] - joined[::2]))


def pairs_of_equal_length(layout: Arrangement) -> tuple[Ints, Ints, Ints]:
    """The pairs whose rows are equally long, their documents, and that length."""
    pairs = layout.verdicts.shape[1]
    runs = layout.runs[layout.runs[:, PART] != PADDING]
    documents, lengths = np.zeros(pairs, np.int64), np.tile(layout.verdicts[SHARED], 2)
    documents[runs[:, EXAMPLE]] = runs[:, DOCUMENT]
    sided = runs[runs[:, ROW] >= 0]
    np.add.at(lengths, sided[:, ROW], sided[:, LENGTH])
    equal = np.flatnonzero(lengths[:pairs] == lengths[pairs:])
    return equal, documents[equal], lengths[equal]
