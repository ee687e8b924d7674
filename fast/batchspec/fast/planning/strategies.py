"""How each strategy turns documents into rows."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from batchspec.fast.core.rows import Rows
from batchspec.fast.kernels import Ints
from batchspec.fast.kernels import packing as kernels
from batchspec.fast.planning.growing import GrowingRows
from batchspec.fast.planning.placing import fill_rows, index_type, place_with_images, starting_effort
from batchspec.spec.options.packing import PackingOptions


class Workload(NamedTuple):
    """The documents to place.

    Attributes:
        lengths: Each one's tokens. An empty one gets no piece.
        window: Each run of this many documents is packed apart. It is from 1 to their number.
        images: Each one's number of images, if they are known.
    """

    lengths: Ints
    window: int
    images: Ints | None


Placer = Callable[[Workload, PackingOptions], Rows]


def place_bfd(workload: Workload, options: PackingOptions) -> Rows:
    """PACK-5, PACK-6, PACK-17."""
    images = workload.images
    if images is None or options.max_images is None:
        return _best_fit(workload.lengths, workload.window, options)
    return by_window(workload, lambda part: place_with_images(workload.lengths[part], images[part], options))


def place_bfd_split(workload: Workload, options: PackingOptions) -> Rows:
    """PACK-7, PACK-6."""
    return _best_fit(workload.lengths, workload.window, options)


def place_wrapped(workload: Workload, options: PackingOptions) -> Rows:
    """PACK-8."""
    plan = GrowingRows(len(workload.lengths) + int(workload.lengths.sum()) // options.max_length)
    plan.keep(kernels.wrap(workload.lengths, options.max_length, workload.window, plan.room()))
    return plan.finish()


def place_tight(workload: Workload, options: PackingOptions) -> Rows:
    """PACK-14."""
    return by_window(workload, lambda part: _tight(workload.lengths[part], workload.window, options))


PLACERS: dict[str, Placer] = {
    "bfd": place_bfd,
    "bfd_split": place_bfd_split,
    "wrapped": place_wrapped,
    "tight": place_tight,
}


def by_window(workload: Workload, place: Callable[[slice], Rows]) -> Rows:
    """Place each window alone. `place` gets the window as a slice, and numbers its documents from 0."""
    if len(workload.lengths) <= workload.window:
        return place(slice(0, workload.window))
    plan = GrowingRows(len(workload.lengths))
    for first in range(0, len(workload.lengths), workload.window):
        part = place(slice(first, first + workload.window))
        part.documents += first
        plan.append(part)
        del part  # Before the next one is made.
    return plan.finish()


def _tight(lengths: Ints, window: int, options: PackingOptions) -> Rows:
    """PACK-14 in one window."""
    plain = _best_fit(lengths, window, options)
    rows, pieces = len(plain), len(plain.lengths)
    if 10_000 * rows <= 10_001 * kernels.lower_bound(plain.lengths, options.max_length):
        return plain
    del plain  # Two plans would take twice the memory, and this one is quick to make again.

    plan = GrowingRows(pieces)
    fill_rows(lengths, options, starting_effort(pieces), plan)
    if plan.pieces < pieces:
        left = lengths.copy()
        left[plan.documents()] = 0
        _add_best_fit(left, window, options, plan)
        del left
    if plan.rows < rows:
        return plan.finish()
    del plan
    return _best_fit(lengths, window, options)


def _best_fit(lengths: Ints, window: int, options: PackingOptions) -> Rows:
    """PACK-6, after cutting or dividing long documents as the strategy says."""
    pieces = len(lengths)
    if not options.truncates:
        pieces += int(lengths.sum()) // options.max_length
    plan = GrowingRows(pieces)
    _add_best_fit(lengths, window, options, plan)
    return plan.finish()


def _add_best_fit(lengths: Ints, window: int, options: PackingOptions, plan: GrowingRows) -> None:
    index, size = index_type(window), options.max_length + 1
    rows = kernels.best_fit(
        lengths,
        options.max_length,
        window,
        not options.truncates,
        options.truncation_mode == "keep_end",
        (kernels.new_tree(size), kernels.new_tree(size)),
        (np.zeros(size, index), np.zeros(size, index), np.empty(size, index)),
        (np.empty(window, index), np.empty(window, index), np.empty(window, index)),
        plan.room(),
    )
    plan.keep(rows)
