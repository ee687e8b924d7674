"""Planning packed rows: the PACK rules."""

from collections.abc import Iterable

from batchspec.reference.plan import Plan, account, read_lengths
from batchspec.spec.options import PackingOptions
from batchspec.spec.results import Piece


def plan_packing(
    lengths: Iterable[int],
    max_length: int,
    *,
    strategy: str = "bfd",
    truncation_mode: str = "keep_start",
    window: int | None = None,
) -> Plan:
    """Plan rows of at most `max_length` tokens (PACK-1), from the documents' lengths."""
    options = PackingOptions(max_length, strategy, truncation_mode, window)
    lengths = read_lengths(lengths)

    rows = []
    for documents in windows(lengths, options.window):
        rows += pack_window(documents, options)

    tokens_out = sum(length for row in rows for _, _, length in row)
    dropped = {"truncated": sum(lengths) - tokens_out}
    padding = len(rows) * options.max_length - tokens_out
    return Plan(rows, account(lengths, rows, dropped, padding))


def windows(lengths: list[int], window: int | None) -> list[list[Piece]]:
    """PACK-9, PACK-3: the whole documents of each window, without the empty ones."""
    groups: dict[int, list[Piece]] = {}
    for document, length in enumerate(lengths):
        if length > 0:
            groups.setdefault(0 if window is None else document // window, []).append((document, 0, length))
    return list(groups.values())


def pack_window(documents: list[Piece], options: PackingOptions) -> list[list[Piece]]:
    if options.strategy == "wrapped":
        return wrap(documents, options.max_length)
    if options.strategy == "bfd_split":
        pieces = [piece for document in documents for piece in split(document, options.max_length)]
    else:
        pieces = [truncate(document, options.max_length, options.truncation_mode) for document in documents]
    return best_fit_decreasing(pieces, options.max_length)


def truncate(piece: Piece, max_length: int, truncation_mode: str) -> Piece:
    """PACK-5."""
    document, _, length = piece
    kept = min(length, max_length)
    return document, 0 if truncation_mode == "keep_start" else length - kept, kept


def split(piece: Piece, max_length: int) -> list[Piece]:
    """PACK-7."""
    document, _, length = piece
    return [(document, start, min(max_length, length - start)) for start in range(0, length, max_length)]


def best_fit_decreasing(pieces: list[Piece], max_length: int) -> list[list[Piece]]:
    """PACK-6."""
    rows: list[list[Piece]] = []
    space: list[int] = []
    changed_at: list[int] = []
    for time, piece in enumerate(sorted(pieces, key=lambda piece: -piece[2])):
        length = piece[2]
        fitting = [row for row in range(len(rows)) if space[row] >= length]
        if fitting:
            best = min(fitting, key=lambda row: (space[row], changed_at[row]))
            rows[best].append(piece)
            space[best] -= length
            changed_at[best] = time
        else:
            rows.append([piece])
            space.append(max_length - length)
            changed_at.append(time)
    return rows


def wrap(documents: list[Piece], max_length: int) -> list[list[Piece]]:
    """PACK-8."""
    rows: list[list[Piece]] = []
    space = 0
    for document, start, length in documents:
        while start < length:
            if space == 0:
                rows.append([])
                space = max_length
            taken = min(space, length - start)
            rows[-1].append((document, start, taken))
            start += taken
            space -= taken
    return rows
