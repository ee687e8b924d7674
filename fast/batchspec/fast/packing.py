"""Planning packed rows."""

from collections.abc import Iterable

import numpy as np

from batchspec.fast.kernels import Ints
from batchspec.fast.kernels import packing as kernels
from batchspec.fast.plan import Plan, read_lengths
from batchspec.spec import Ledger
from batchspec.spec.options import PackingOptions


def plan_packing(
    lengths: Iterable[int],
    max_length: int,
    *,
    strategy: str = "bfd",
    truncation_mode: str = "keep_start",
    window: int | None = None,
) -> Plan:
    """Plan rows of at most `max_length` tokens, in time linear in the documents.

    Args:
        lengths: Each document's number of tokens: a sequence, or a NumPy, Arrow or torch array.
        max_length: The most tokens in a row.
        strategy: ``"bfd"`` truncates long documents and ``"bfd_split"`` divides them, before both place them
            by best fit. ``"wrapped"`` concatenates and chunks.
        truncation_mode: The end of a long document that ``"bfd"`` keeps: ``"keep_start"`` or ``"keep_end"``.
        window: Pack each run of this many documents apart. By default all are packed at once.
    """
    options = PackingOptions(max_length, strategy, truncation_mode, window)
    return plan_rows(read_lengths(lengths), options)


def plan_rows(lengths: Ints, options: PackingOptions) -> Plan:
    """`plan_packing`, for lengths and options that are checked."""
    max_length = options.max_length
    window = max(1, min(options.window or len(lengths), len(lengths)))
    tokens, excess, long, empty, extra = kernels.measure(lengths, max_length)
    pieces = len(lengths) - empty
    truncated = cut = divided = 0
    if options.strategy == "wrapped":
        arrays = _blank_plan(pieces + tokens // max_length)
        rows, divided = kernels.wrap(lengths, max_length, window, arrays)
    elif options.strategy == "bfd_split":
        arrays = _blank_plan(pieces + extra)
        rows, divided = _best_fit(lengths, options, window, arrays), long
    else:
        arrays = _blank_plan(pieces)
        rows, truncated, cut = _best_fit(lengths, options, window, arrays), excess, long

    pieces = int(arrays[0][rows])
    for array, size in zip(arrays, (rows + 1, pieces, pieces, pieces)):
        array.resize(size, refcheck=False)
    ledger = Ledger(
        tokens_in=tokens,
        tokens_out=tokens - truncated,
        dropped={"truncated": truncated},
        padding=rows * max_length - (tokens - truncated),
        documents_in=len(lengths),
        documents_cut=cut,
        documents_split=divided,
        documents_dropped=empty,
    )
    return Plan(*arrays, ledger)


def _blank_plan(pieces: int) -> tuple[Ints, Ints, Ints, Ints]:
    """Room for a row for each piece. Zeros that are never written take no memory."""
    return (
        np.zeros(pieces + 1, np.int64),
        np.empty(pieces, np.int64),
        np.zeros(pieces, np.int64),
        np.empty(pieces, np.int64),
    )


def _best_fit(
    lengths: Ints, options: PackingOptions, window: int, plan: tuple[Ints, Ints, Ints, Ints]
) -> int:
    index = np.int32 if window < 2**31 else np.int64
    size = options.max_length + 1
    return kernels.best_fit(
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
