"""Cutting documents into pieces whose lengths are powers of two."""

from collections.abc import Iterable, Mapping
from math import lcm

import numpy as np

from batchspec.fast.core.lengths import read_lengths
from batchspec.fast.core.rows import Plan, Rows, one_piece_each, plan_of, read_rows
from batchspec.fast.kernels import Array, Ints
from batchspec.fast.kernels import decomposition as kernels
from batchspec.fast.planning.packing import plan_rows
from batchspec.spec import Averages, Ledger
from batchspec.spec.options.checks import check_flag
from batchspec.spec.options.decomposition import DDOptions, bucket_lengths, mixture_tokens
from batchspec.spec.options.packing import PackingOptions
from batchspec.spec.results import AnyRows


def decompose(
    lengths: Iterable[int], *, min_length: int = 256, max_length: int = 8192, next_token: bool = False
) -> Plan:
    """Cut each document into adjacent pieces whose lengths are powers of two, longest first.

    Args:
        lengths: Each document's number of tokens.
        min_length: The shortest piece. What is left below it is dropped, and counted as ``tail``.
        max_length: The longest piece.
        next_token: Keep each document's last token out of the pieces, so that every token of a piece has a
            target. A collator then emits ``shift_labels``.

    Returns:
        A plan with one piece in each row, in the documents' order.
    """
    buckets = bucket_lengths(min_length, max_length)
    check_flag("next_token", next_token, "DD-3")
    checked = read_lengths(lengths)
    pieces, ledger = account(checked, buckets, next_token)
    documents, starts, sizes = (np.empty(pieces, np.int64) for _ in range(3))
    kernels.list_pieces(checked, *exponents(buckets), int(next_token), documents, starts, sizes)
    return plan_of(one_piece_each(documents, starts, sizes, next_token), ledger, pieces)


def exponents(buckets: list[int]) -> tuple[int, int]:
    return buckets[0].bit_length() - 1, buckets[-1].bit_length() - 1


def account(
    lengths: Array, buckets: list[int], next_token: bool, with_tails: bool = False
) -> tuple[int, Ledger]:
    """The number of pieces and the ledger, without listing the pieces. `with_tails` makes each tail a piece too."""
    tokens, out, last, pieces, cut, divided, dropped = kernels.account(
        lengths, *exponents(buckets), int(next_token), with_tails
    )
    return pieces, Ledger(
        tokens_in=tokens,
        tokens_out=out,
        dropped={"tail": tokens - out - last, "last_token": last},
        documents_in=len(lengths),
        documents_cut=cut,
        documents_split=divided,
        documents_dropped=dropped,
    )


def divided(lengths: Array, options: DDOptions) -> Ints:
    """The documents that become more than one piece."""
    usable = np.maximum(lengths.astype(np.int64) - options.next_token, 0)
    kept = usable & -options.min_length
    has_a_piece_and_a_tail = options.packs_tails & (kept > 0) & (kept < usable)
    return np.flatnonzero((kept > options.max_length) | (kept & (kept - 1) > 0) | has_a_piece_and_a_tail)


def pack_tails(lengths: Array, options: DDOptions) -> Rows:
    """DD-12: rows of ``min_length`` that hold what the pieces leave of these documents."""
    usable = np.maximum(lengths.astype(np.int64) - options.next_token, 0)
    rows = plan_rows(usable & (options.min_length - 1), PackingOptions(options.min_length))
    rows.starts = usable[rows.documents] - rows.lengths
    return rows


def average_lengths(rows: AnyRows | Mapping[int, int] | str) -> Averages:
    """The average sequence length and the average context length.

    Args:
        rows: Any plan or rows of pieces; a mixture as tokens by length, such as ``sampler.mixture``; or the
            name of one of the paper's presets.
    """
    if isinstance(rows, Mapping | str):
        shares = mixture_tokens(rows)
        scale = lcm(*shares)  # It makes every count of pieces whole, and cancels out.
        counts = {length: tokens * scale // length for length, tokens in shares.items()}
    else:
        counts = dict(
            zip(*(array.tolist() for array in np.unique(read_rows(rows).lengths, return_counts=True)))
        )
    tokens = sum(length * count for length, count in counts.items())
    squares = sum(length * length * count for length, count in counts.items())
    return (
        Averages(tokens / sum(counts.values()), (squares - tokens) / (2 * tokens))
        if tokens
        else Averages(0.0, 0.0)
    )
