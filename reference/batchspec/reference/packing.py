"""Planning packed rows: the PACK rules."""

from collections.abc import Callable, Iterable

from batchspec.reference.plan import Plan, account, read_lengths
from batchspec.reference.tight import fill_rows, starting_effort
from batchspec.spec.options import PackingOptions
from batchspec.spec.results import Piece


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
    """Plan rows of at most `max_length` tokens (PACK-1), from the documents' lengths."""
    options = PackingOptions(max_length, strategy, truncation_mode, window, segment_multiple, max_images)
    lengths = read_lengths(lengths)
    counts = None if images is None else read_lengths(images)
    options.check_images(counts, len(lengths))

    multiple = options.segment_multiple or 1
    sizes = [length + -length % multiple for length in lengths]  # PACK-16
    padded = [row for own in windows(sizes, options.window) for row in pack_window(own, options, counts)]
    rows = [[unpadded(piece, lengths, options) for piece in row] for row in padded]

    tokens_out = sum(length for row in rows for _, _, length in row)
    dropped = {"truncated": sum(lengths) - tokens_out}
    padding = len(rows) * options.max_length - tokens_out
    return Plan(rows, account(lengths, rows, dropped, padding), lower_bound(padded, options.max_length))


def unpadded(piece: Piece, lengths: list[int], options: PackingOptions) -> Piece:
    """PACK-16: the real tokens of a piece that was planned with its padding."""
    document, start, length = piece
    if options.truncates:
        return truncate((document, 0, lengths[document]), options.max_length, options.truncation_mode)
    return document, start, min(length, lengths[document] - start)


def lower_bound(rows: list[list[Piece]], max_length: int) -> int:
    """PACK-15."""
    lengths = [length for row in rows for _, _, length in row]
    return max(-(-sum(lengths) // max_length), sum(2 * length > max_length for length in lengths))


def windows(lengths: list[int], window: int | None) -> list[list[Piece]]:
    """PACK-9, PACK-3: the whole documents of each window, without the empty ones."""
    groups: dict[int, list[Piece]] = {}
    for document, length in enumerate(lengths):
        if length > 0:
            groups.setdefault(0 if window is None else document // window, []).append((document, 0, length))
    return list(groups.values())


def pack_window(
    documents: list[Piece], options: PackingOptions, images: list[int] | None
) -> list[list[Piece]]:
    """The rows of one window's documents."""
    if options.strategy == "wrapped":
        return wrap(documents, options.max_length)
    if options.strategy == "bfd_split":
        pieces = [piece for document in documents for piece in split(document, options.max_length)]
    else:
        pieces = [truncate(document, options.max_length, options.truncation_mode) for document in documents]
    if images is not None and (cap := options.max_images) is not None:  # PACK-17
        return best_fit_decreasing(
            pieces, options.max_length, lambda row: sum(images[own[0]] for own in row) <= cap
        )
    rows = best_fit_decreasing(pieces, options.max_length)
    return tighten(rows, pieces, options.max_length) if options.strategy == "tight" else rows


def tighten(rows: list[list[Piece]], pieces: list[Piece], max_length: int) -> list[list[Piece]]:
    """PACK-14: the rows of best fit, unless they are 0.01% over the bound and a search finds fewer."""
    if 10_000 * len(rows) <= 10_001 * lower_bound(rows, max_length):
        return rows
    filled, rest = fill_rows(pieces, max_length, starting_effort(len(pieces)))
    return min(rows, filled + best_fit_decreasing(rest, max_length), key=len)


def truncate(piece: Piece, max_length: int, truncation_mode: str) -> Piece:
    """PACK-5."""
    document, _, length = piece
    kept = min(length, max_length)
    return document, 0 if truncation_mode == "keep_start" else length - kept, kept


def split(piece: Piece, max_length: int) -> list[Piece]:
    """PACK-7."""
    document, _, length = piece
    return [(document, start, min(max_length, length - start)) for start in range(0, length, max_length)]


def best_fit_decreasing(
    pieces: list[Piece], max_length: int, allowed: Callable[[list[Piece]], bool] = lambda row: True
) -> list[list[Piece]]:
    """PACK-6. A row holds a piece if it has the space, and would then be `allowed`."""
    rows: list[list[Piece]] = []
    space: list[int] = []
    changed_at: list[int] = []
    for time, piece in enumerate(sorted(pieces, key=lambda piece: -piece[2])):
        length = piece[2]
        fitting = [row for row in range(len(rows)) if space[row] >= length and allowed([*rows[row], piece])]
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
