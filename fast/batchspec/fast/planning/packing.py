"""Planning packed rows."""

from collections.abc import Iterable

import numpy as np

from batchspec.fast.core.lengths import read_lengths
from batchspec.fast.core.rows import Plan, Rows, plan_of
from batchspec.fast.kernels import Ints
from batchspec.fast.kernels import packing as kernels
from batchspec.fast.planning.strategies import PLACERS, Workload
from batchspec.spec import Ledger, faults
from batchspec.spec.options.packing import Overlong, PackingOptions, TruncationMode
from batchspec.spec.strategies import StrategyName


def plan_packing(
    lengths: Iterable[int],
    max_length: int,
    *,
    strategy: StrategyName = "bfd",
    truncation_mode: TruncationMode = "keep_start",
    overlong: Overlong = "cut",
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
        overlong: What ``"bfd"`` and ``"tight"`` do with a document longer than `max_length`: ``"cut"`` it,
            ``"drop"`` it whole, or refuse the input with an ``"error"``.
        window: Pack each run of this many documents apart. By default all are packed at once.
        segment_multiple: Leave room to pad each piece to a multiple of this, for context parallelism.
        images: Each document's number of images.
        max_images: The most images in a row.
    """
    options = PackingOptions(
        max_length, strategy, truncation_mode, window, segment_multiple, max_images, overlong
    )
    checked, counts = read_lengths(lengths), None if images is None else read_lengths(images)
    options.check_images(counts, len(checked))
    return plan_rows(checked, options, counts)


def plan_rows(lengths: Ints, options: PackingOptions, images: Ints | None = None) -> Plan:
    """`plan_packing`, for lengths and options that are checked."""
    max_length, multiple = options.max_length, options.segment_multiple or 1
    window = max(1, min(options.window or len(lengths), len(lengths)))
    sizes = lengths if multiple == 1 else -(-lengths // multiple) * multiple  # PACK-16
    refuse_overlong([lengths], options)
    if options.overlong == "drop":  # PACK-18
        sizes = np.where(lengths > max_length, 0, sizes)
    rows = PLACERS[options.strategy](Workload(sizes, window, images), options)

    bound = kernels.lower_bound(rows.lengths, max_length)
    if multiple > 1:
        whole = lengths[rows.documents]
        if options.truncates and options.truncation_mode == "keep_end":
            rows.starts = np.maximum(whole - max_length, 0)
        rows.lengths = np.minimum(rows.lengths, whole - rows.starts)
    return plan_of(rows, _account(lengths, rows, options), bound)


def refuse_overlong(
    parts: Iterable[Ints], options: PackingOptions, first: int = 0, where: str = "the data"
) -> None:
    """PACK-18: under ``"error"``, refuse lengths above ``max_length``.

    Args:
        parts: The lengths of adjacent runs of documents. All are read, for the count.
        options: The options of packing.
        first: The number of the first document, for the message.
        where: What the message calls these documents.
    """
    if options.overlong != "error":
        return
    document = length = count = longest = 0
    for lengths in parts:
        too_long = np.flatnonzero(lengths > options.max_length)
        if len(too_long) and not count:
            document, length = first + int(too_long[0]), int(lengths[too_long[0]])
        count += len(too_long)
        longest = max(longest, int(lengths[too_long].max(initial=0)))
        first += len(lengths)
    if count:
        raise faults.overlong(
            document=document,
            length=length,
            max_length=options.max_length,
            count=count,
            longest=longest,
            where=where,
        )


def _account(lengths: Ints, rows: Rows, options: PackingOptions) -> Ledger:
    """PACK-2."""
    tokens, excess, long, empty = kernels.measure(lengths, options.max_length)
    truncated, cut, divided = excess, long, 0
    overlong, dropped = 0, empty
    if options.overlong == "drop":
        truncated, cut = 0, 0
        overlong, dropped = excess + long * options.max_length, empty + long
    if not options.truncates:
        is_divided = np.zeros(len(lengths), np.bool_)
        is_divided[rows.documents[rows.starts > 0]] = True
        truncated, cut, divided = 0, 0, int(np.count_nonzero(is_divided))
    return Ledger(
        tokens_in=tokens,
        tokens_out=int(
            rows.lengths.sum()
        ),  # From the pieces, so that a placer that loses tokens cannot balance.
        dropped={"truncated": truncated, "overlong": overlong},
        padding=len(rows) * options.max_length - (tokens - truncated - overlong),
        documents_in=len(lengths),
        documents_cut=cut,
        documents_split=divided,
        documents_dropped=dropped,
    )
