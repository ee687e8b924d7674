"""Planning packed rows."""

from collections.abc import Callable, Iterable

import numpy as np

from batchspec.fast.kernels import Ints
from batchspec.fast.kernels import packing as kernels
from batchspec.fast.placing import fill_rows, place_with_images, starting_effort
from batchspec.fast.plan import Plan, Rows, join_rows, read_lengths
from batchspec.spec import Ledger
from batchspec.spec.options import PackingOptions


def plan_packing(
    lengths: Iterable[int],
    max_length: int,
    *,
    strategy: str = "bfd",
    truncation_mode: str = "keep_start",
    window: int | None = None,
    segment_multiple: int | None = None,
    images: Iterable[int] | None = None,
    max_images: int | None = None,
) -> Plan:
    """Plan rows of at most `max_length` tokens, in time linear in the documents.

    Args:
        lengths: Each document's number of tokens: a sequence, or a NumPy, Arrow or torch array.
        max_length: The most tokens in a row.
        strategy: ``"bfd"`` truncates long documents and ``"bfd_split"`` divides them, before both place them
            by best fit. ``"wrapped"`` concatenates and chunks. ``"tight"`` cuts as ``"bfd"`` does, and
            searches for fewer rows.
        truncation_mode: The end of a long document that ``"bfd"`` keeps: ``"keep_start"`` or ``"keep_end"``.
        window: Pack each run of this many documents apart. By default all are packed at once.
        segment_multiple: Leave room to pad each piece to a multiple of this, for context parallelism.
        images: Each document's number of images.
        max_images: The most images in a row.
    """
    options = PackingOptions(max_length, strategy, truncation_mode, window, segment_multiple, max_images)
    checked, counts = read_lengths(lengths), None if images is None else read_lengths(images)
    options.check_images(counts, len(checked))
    return plan_rows(checked, options, counts)


def plan_rows(lengths: Ints, options: PackingOptions, images: Ints | None = None) -> Plan:
    """`plan_packing`, for lengths and options that are checked."""
    max_length, multiple = options.max_length, options.segment_multiple or 1
    window = max(1, min(options.window or len(lengths), len(lengths)))
    sizes = lengths if multiple == 1 else -(-lengths // multiple) * multiple
    tokens, excess, long, empty, extra = kernels.measure(sizes, max_length)
    pieces, divided = len(lengths) - empty, 0 if options.truncates else long
    if options.strategy == "wrapped":
        arrays = _blank_plan(pieces + tokens // max_length)
        count, divided = kernels.wrap(sizes, max_length, window, arrays)
        rows = _trimmed(arrays, count)
    elif images is not None and options.max_images is not None:
        rows = _by_window(sizes, window, lambda part: place_with_images(sizes[part], images[part], options))
    elif options.strategy == "tight":
        rows = _by_window(sizes, window, lambda part: _tight(sizes[part], options))
    else:
        rows = _best_fit(sizes, options, window, pieces if options.truncates else pieces + extra)

    bound = kernels.lower_bound(rows.lengths, max_length)
    if multiple > 1:
        tokens, excess = kernels.measure(lengths, max_length)[:2]
        whole = lengths[rows.documents]
        if options.truncates:
            rows.starts = np.maximum(whole - max_length, 0) * (options.truncation_mode == "keep_end")
        rows.lengths = np.minimum(rows.lengths, whole - rows.starts)
    truncated = excess if options.truncates else 0
    ledger = Ledger(
        tokens_in=tokens,
        tokens_out=tokens - truncated,
        dropped={"truncated": truncated},
        padding=len(rows) * max_length - (tokens - truncated),
        documents_in=len(lengths),
        documents_cut=long if options.truncates else 0,
        documents_split=divided,
        documents_dropped=empty,
    )
    return Plan(rows.offsets, rows.documents, rows.starts, rows.lengths, ledger, bound)


def _by_window(lengths: Ints, window: int, place: Callable[[slice], Rows]) -> Rows:
    parts = []
    for low in range(0, max(len(lengths), 1), window):
        parts.append(place(slice(low, low + window)))
        parts[-1].documents += low
    return parts[0] if len(parts) == 1 else join_rows(parts)


def _tight(lengths: Ints, options: PackingOptions) -> Rows:
    def best_fit(own: Ints) -> Rows:
        return _best_fit(own, options, max(1, len(own)), int(np.count_nonzero(own)))

    rows = best_fit(lengths)
    if 10_000 * len(rows) <= 10_001 * kernels.lower_bound(rows.lengths, options.max_length):
        return rows
    filled, left = fill_rows(lengths, options, starting_effort(len(rows.lengths)))
    searched = filled if left is None else join_rows([filled, best_fit(left)])
    return searched if len(searched) < len(rows) else rows


def _trimmed(arrays: tuple[Ints, Ints, Ints, Ints], rows: int) -> Rows:
    pieces = int(arrays[0][rows])
    for array, size in zip(arrays, (rows + 1, pieces, pieces, pieces)):
        array.resize(size, refcheck=False)
    return Rows(*arrays)


def _blank_plan(pieces: int) -> tuple[Ints, Ints, Ints, Ints]:
    """Room for a row for each piece. Zeros that are never written take no memory."""
    return (
        np.zeros(pieces + 1, np.int64),
        np.empty(pieces, np.int64),
        np.zeros(pieces, np.int64),
        np.empty(pieces, np.int64),
    )


def _best_fit(lengths: Ints, options: PackingOptions, window: int, pieces: int) -> Rows:
    plan = _blank_plan(pieces)
    index = np.int32 if window < 2**31 else np.int64
    size = options.max_length + 1
    rows = kernels.best_fit(
        lengths,
        options.max_length,
        window,
        options.strategy == "bfd_split",
        options.truncation_mode == "keep_end",
        (kernels.new_tree(size), kernels.new_tree(size)),
        (np.zeros(size, index), np.zeros(size, index), np.empty(size, index)),
        (np.empty(window, index), np.empty(window, index), np.empty(window, index)),
        plan,
    )
    return _trimmed(plan, rows)
