"""Kernels that choose the source of each row, and read its plan. ``SourceRows`` describes their arrays."""

import numpy as np

from batchspec.fast.kernels import Array, Ints, inline, kernel
from batchspec.fast.kernels.randomness import absorb, item_at, shuffle_all

NEVER = 2**63 - 1
"""A deadline after every other."""


@inline
def _last_at_most(rising: Ints, value: int) -> int:
    place, span = 0, len(rising)
    while span > 1:
        half = span >> 1
        place += half if rising[place + half] <= value else 0
        span -= half
    return place


@inline
def _put(out: Ints, piece: int, document: int, start: int, length: int) -> None:
    if piece < out.shape[1]:
        out[0, piece], out[1, piece], out[2, piece] = document, start, length


@kernel
def list_pieces(
    chosen: tuple[Ints, Ints],
    max_length: int,
    firsts: tuple[Ints, Ints, Ints],
    stream: Ints,
    stored: tuple[Array, Array, Array, Array],
    offsets: Ints,
    out: Ints,
) -> None:
    """Count the pieces of some rows, and list those that there is room for.

    Args:
        chosen: Each row's source, and its number in that source's plan.
        max_length: The tokens of a streamed row.
        firsts: Each source's first document, its number of streamed rows, and its first stored row.
        stream: The streamed tokens before each document.
        stored: The offsets of the stored rows, and their pieces' documents, starts and lengths.
        offsets: Zeros, which get the pieces before each row, and then their number.
        out: Three rows, which get the pieces' documents, starts and lengths.
    """
    sources, rows = chosen
    first_document, streamed_rows, first_stored = firsts
    stored_offsets, documents, starts, lengths = stored
    piece = 0
    for at in range(len(rows)):
        source = sources[at]
        if rows[at] < streamed_rows[source]:
            place = stream[first_document[source]] + rows[at] * max_length
            end, document = place + max_length, _last_at_most(stream, place)
            while place < end:
                if stream[document + 1] == place:  # It has no token in the stream.
                    document = _last_at_most(stream, place)
                length = min(stream[document + 1], end) - place
                _put(out, piece, document, place - stream[document], length)
                piece, place, document = piece + 1, place + length, document + 1
        else:
            row = first_stored[source] + rows[at] - streamed_rows[source]
            for kept in range(np.int64(stored_offsets[row]), np.int64(stored_offsets[row + 1])):
                _put(out, piece, first_document[source] + documents[kept], starts[kept], lengths[kept])
                piece += 1
        offsets[at + 1] = piece


@kernel
def find_groups(documents: Ints, places: Array, lengths: Array, bounds: Ints, out: Ints) -> None:
    """Fill four rows: each document's place in its group, the group's size and first place, and the length."""
    for at in range(len(documents)):
        out[0, at], out[3, at] = places[documents[at]], lengths[documents[at]]
    for at in range(len(documents)):
        group = _last_at_most(bounds, out[0, at])
        out[0, at] -= bounds[group]
        out[1, at], out[2, at] = bounds[group + 1] - bounds[group], bounds[group]


@inline
def _row_at(turn: int, rows: int, source: int, key: np.uint64) -> np.int64:
    """The row of its plan that a source serves after `turn` others."""
    if rows == 1:
        return np.int64(0)
    return item_at(turn % rows, rows, absorb(absorb(key, turn // rows), source))


@kernel
def find_rows(
    sources: Ints, turns: Ints, rows: Ints, keys: tuple[np.uint64, np.uint64], out: Ints, trades: Array
) -> None:
    """The row of each turn of a source, and the key under which the documents of its pass trade places."""
    row_key, document_key = keys
    for at in range(len(sources)):
        source = sources[at]
        out[at] = _row_at(turns[at], rows[source], source, row_key)
        trades[at] = absorb(absorb(document_key, turns[at] // rows[source]), source)


@inline
def _most_urgent(lags: Ints, deadlines: Ints, weights: Ints, max_length: int, limit: int) -> int:
    """MIX-5. A source with no weight has the deadline `NEVER`."""
    earliest, largest = NEVER, -NEVER
    for source in range(len(lags)):
        earliest = min(earliest, deadlines[source] if lags[source] >= 0 else NEVER)
        largest = max(largest, lags[source] if deadlines[source] < NEVER else -NEVER)
    chosen = 0
    if 0 <= largest <= limit:
        while deadlines[chosen] != earliest or lags[chosen] < 0:
            chosen += 1
        return chosen
    largest = -NEVER
    for source in range(len(lags)):
        ahead = lags[source] + weights[source] * max_length
        if weights[source] > 0 and ahead > largest:
            chosen, largest = source, ahead
    return chosen


@kernel
def mix(
    steps: tuple[int, int],
    shape: tuple[int, int, int],
    stages: tuple[Ints, Ints],
    plans: tuple[Ints, Ints, Ints, Array],
    key: np.uint64,
    state: Ints,
    work: tuple[Ints, Ints, Array, Ints],
    served: Ints,
) -> tuple[int, int]:
    """Move `state` from one step on to another.

    Args:
        steps: The step that `state` is before, and the one to stop before.
        shape: The rows of a step, ``max_length``, and what a stage's weights add up to.
        stages: Their first steps and then the run's end, and their weights.
        plans: As in ``SourceRows``: `rows`, `streamed_rows`, `first_stored` and `row_tokens`.
        key: The key of the rows' shuffles, before the pass and the source.
        state: Three rows, with each source's turns, tokens and lag.
        work: Three rows of zeros with an entry for each source; for each source, room for the tokens of its
            next rows; and two arrays as long as that room.
        served: Two rows, which get the source and the turn of each row of the last step.

    Returns:
        The first step after which a source is out of bounds, and that source; or -1 twice.
    """
    first_step, end_step = steps
    rows_per_step, max_length, unit = shape
    first_steps, stage_weights = stages
    rows, streamed_rows, first_stored, row_tokens = plans
    turns, tokens, lags = state[0], state[1], state[2]
    counters, upcoming, values, waiting = work
    deadlines, used, known = counters[0], counters[1], counters[2]
    limit = max_length * unit
    stage = now = 0
    for step in range(first_step, end_step):
        begins = step == first_step
        while first_steps[stage + 1] <= step:
            stage, begins = stage + 1, True
        weights = stage_weights[stage]
        if begins:
            now = 0
            for source in range(len(lags)):
                deadlines[source] = (limit - lags[source]) // weights[source] if weights[source] else NEVER
        for place in range(rows_per_step):
            source = _most_urgent(lags, deadlines, weights, max_length, limit)
            if used[source] == known[source]:
                passes, position = divmod(turns[source], rows[source])
                sizes = upcoming[source, : rows[source] - position]
                if rows[source] == 1:
                    sizes[0] = 0
                else:
                    pass_key = absorb(absorb(key, passes), source)
                    shuffle_all(position, rows[source], pass_key, (values, waiting), sizes)
                for at in range(len(sizes)):
                    stored = sizes[at] - streamed_rows[source]
                    sizes[at] = max_length if stored < 0 else row_tokens[first_stored[source] + stored]
                used[source], known[source] = 0, len(sizes)
            size = upcoming[source, used[source]]
            served[0, place], served[1, place] = source, turns[source]
            used[source] += 1
            turns[source] += 1
            tokens[source] += size
            now += size
            for other in range(len(lags)):
                lags[other] += weights[other] * size
            lags[source] -= unit * size
            deadlines[source] = now + (limit - lags[source]) // weights[source]
        for source in range(len(lags)):
            if abs(lags[source]) > 2 * limit:
                return step, source
    return -1, -1
