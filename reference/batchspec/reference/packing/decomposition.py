"""Cutting documents into pieces whose lengths are powers of two."""

from collections.abc import Iterable, Mapping
from fractions import Fraction

from batchspec.reference.packing.rows import Plan, Rows, account, read_lengths, read_rows
from batchspec.spec import Averages
from batchspec.spec.options.checks import check_flag
from batchspec.spec.options.decomposition import bucket_lengths, mixture_tokens
from batchspec.spec.results import AnyRows, Piece


def decompose(
    lengths: Iterable[int], *, min_length: int = 256, max_length: int = 8192, next_token: bool = False
) -> Plan:
    """DD-1, DD-2, DD-3: one row for each piece."""
    buckets = bucket_lengths(min_length, max_length)
    check_flag("next_token", next_token, "DD-3")
    lengths = read_lengths(lengths)

    rows = Rows(decomposed=True, next_token=next_token)
    dropped = {"tail": 0, "last_token": 0}
    for document, length in enumerate(lengths):
        if next_token and length > 0:
            dropped["last_token"] += 1
            length -= 1
        start = 0
        for size in reversed(buckets):
            while length - start >= size:
                rows.append([Piece(document, start, size)])
                start += size
        dropped["tail"] += length - start
    return Plan(rows, account(lengths, rows, dropped, padding=0), len(rows))


def tails_of(lengths: list[int], min_length: int, next_token: bool) -> list[Piece]:
    """DD-2: what is left of each document, which may be nothing."""
    tails = []
    for document, length in enumerate(lengths):
        usable = max(0, length - 1) if next_token else length
        tails.append(Piece(document, usable - usable % min_length, usable % min_length))
    return tails


def average_lengths(rows: AnyRows | Mapping[int, int] | str) -> Averages:
    """DD-10: the averages of rows, of tokens by length, or of a preset."""
    if isinstance(rows, Mapping | str):
        counted = [(length, Fraction(tokens, length)) for length, tokens in mixture_tokens(rows).items()]
    else:
        counted = [(piece.length, Fraction(1)) for row in read_rows(rows) for piece in row]
    tokens = sum(length * count for length, count in counted)
    if tokens == 0:
        return Averages(0.0, 0.0)
    pieces = sum(count for _, count in counted)
    pairs = sum(length * (length - 1) * count for length, count in counted)
    return Averages(float(tokens / pieces), float(pairs / (2 * tokens)))
