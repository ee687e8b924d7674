"""Kernels that choose the source of each row, and read its plan. ``SourcePlans`` describes their arrays."""

import numpy as np

from batchspec.fast.kernels import Array, Ints, inline, kernel
from batchspec.fast.kernels.randomness import absorb, item_at, shuffle_all

NEVER = 2**63 - 1
"""A deadline after every other."""

_RowSizes = tuple[Ints, Ints, Ints, Array]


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
        chosen: Each row's shard, and its number in that shard's plan.
        max_length: The tokens of a streamed row.
        firsts: Each shard's first document, its number of streamed rows, and its first stored row.
        stream: The streamed tokens before each document.
        stored: The offsets of the stored rows, and their pieces' documents, starts and lengths.
        offsets: Zeros, which get the pieces before each row, and then their number.
        out: Three rows, which get the pieces' documents, starts and lengths.
    """
    shards, rows = chosen
    first_document, streamed_rows, first_stored = firsts
    stored_offsets, documents, starts, lengths = stored
    piece = 0
    for at in range(len(rows)):
        shard = shards[at]
        if rows[at] < streamed_rows[shard]:
            place = stream[first_document[shard]] + rows[at] * max_length
            end, document = place + max_length, _last_at_most(stream, place)
            while place < end:
                if stream[document + 1] == place:  # It has no token in the stream.
                    document = _last_at_most(stream, place)
                length = min(stream[document + 1], end) - place
                _put(out, piece, document, place - stream[document], length)
                piece, place, document = piece + 1, place + length, document + 1
        else:
            row = first_stored[shard] + rows[at] - streamed_rows[shard]
            for kept in range(np.int64(stored_offsets[row]), np.int64(stored_offsets[row + 1])):
                _put(out, piece, first_document[shard] + documents[kept], starts[kept], lengths[kept])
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
def _place_in_pass(turn: int, rest_rows: int, rows: int) -> tuple[int, int]:
    """The passes that a source has finished in a phase after `turn` rows, and the rows since."""
    if turn < rest_rows:
        return 0, turn
    return (turn - rest_rows) // rows + (1 if rest_rows else 0), (turn - rest_rows) % rows


@kernel
def find_rows(
    chosen: tuple[Ints, Ints], passes: Ints, keys: tuple[np.uint64, np.uint64], out: Ints, trades: Array
) -> None:
    """The row of each turn of a source, and the key under which the documents of its pass trade places.

    `chosen` has the sources and their turns, and `passes` is as in `mix`.
    """
    sources, turns = chosen
    row_key, document_key = keys
    for at in range(len(sources)):
        number, first_pass, rest_rows, rows, _ = passes[sources[at]]
        finished, position = _place_in_pass(turns[at], rest_rows, rows)
        size = rest_rows if turns[at] < rest_rows else rows
        pass_key = absorb(absorb(row_key, first_pass + finished), number)
        out[at] = 0 if size == 1 else item_at(position, size, pass_key)
        trades[at] = absorb(absorb(document_key, first_pass + finished), number)


@inline
def _rows_in(plans: _RowSizes, shard: int) -> int:
    _, streamed_rows, first_stored, _ = plans
    return int(streamed_rows[shard] + first_stored[shard + 1] - first_stored[shard])


@inline
def _tokens_in(plans: _RowSizes, shard: int, row: int, max_length: int) -> int:
    _, streamed_rows, first_stored, row_tokens = plans
    stored = row - streamed_rows[shard]
    return max_length if stored < 0 else int(row_tokens[first_stored[shard] + stored])


@inline
def _read_ahead(
    plans: _RowSizes,
    plan: int,
    position: int,
    max_length: int,
    keys: tuple[np.uint64, np.uint64],
    work: tuple[Ints, Ints, Array, Ints],
    sizes: Ints,
) -> int:
    """Put in `sizes` the tokens of a pass's rows from `position` on, and return how many it has put there.

    `work` has the number and the first position of the window that was read last, room for a window's shards, which is
    empty if there are no windows, and two arrays as long as `sizes`.
    """
    row_key, shards_key = keys
    last, shards, values, waiting = work
    first = plans[0][plan]
    if len(shards) == 0:
        count = _rows_in(plans, first)
        taken = sizes[: count - position]
        if count == 1:
            taken[0] = 0
        else:
            shuffle_all(position, count, row_key, (values, waiting), taken)
        for at in range(len(taken)):
            taken[at] = _tokens_in(plans, first, taken[at], max_length)
        return len(taken)

    if position == 0:
        last[0] = last[1] = 0
    shard_count = plans[0][plan + 1] - first
    while True:
        count, before = 0, last[0] * len(shards)
        for at in range(min(len(shards), shard_count - before)):
            shards[at] = first + item_at(before + at, shard_count, shards_key)
            count += _rows_in(plans, shards[at])
        if position < last[1] + count:
            break
        last[0] += 1
        last[1] += count
    taken = sizes[: last[1] + count - position]
    shuffle_all(position - last[1], count, absorb(row_key, last[0]), (values, waiting), taken)
    for at in range(len(taken)):
        row, member = taken[at], 0
        while row >= _rows_in(plans, shards[member]):
            row -= _rows_in(plans, shards[member])
            member += 1
        taken[at] = _tokens_in(plans, shards[member], row, max_length)
    return len(taken)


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
    scale: tuple[int, int],
    stages: tuple[Ints, Ints, Ints],
    passes: Ints,
    plans: _RowSizes,
    rests: _RowSizes,
    keys: tuple[np.uint64, np.uint64],
    state: Ints,
    work: tuple[Ints, Ints, Array, Ints],
    windows: tuple[Ints, Ints],
    served: Ints,
) -> tuple[int, int]:
    """Move `state` from one step of a phase on to another.

    Args:
        steps: The step that `state` is before, and the one to stop before.
        scale: ``max_length``, and what a stage's weights add up to.
        stages: Their first steps and then the phase's end, their weights, and the rows of their steps.
        passes: For each source: its number in the run, the pass that it is in when the phase begins, the rows
            of the rest of that pass if it is under way, the rows of a whole pass, and its place in `rests`.
        plans: As in ``SourcePlans``: `first_shard`, `streamed_rows`, `first_stored` and `row_tokens`.
        rests: The same for the rests of passes.
        keys: The keys of the shuffles of the rows and of the shards, before the pass and the source.
        state: Three rows, with each source's turns, tokens and lag.
        work: Three rows of zeros with an entry for each source; for each source, room for the tokens of its
            next rows; and two arrays as long as that room.
        windows: Two zeros for each source, and room for the shards of a window, which is empty if there are none.
        served: Two rows, which get the source and the turn of each row of the last step.

    Returns:
        The first step after which a source is out of bounds, and that source; or -1 twice.
    """
    first_step, end_step = steps
    max_length, unit = scale
    first_steps, stage_weights, stage_rows = stages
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
        for place in range(stage_rows[stage]):
            source = _most_urgent(lags, deadlines, weights, max_length, limit)
            if used[source] == known[source]:
                number, first_pass, rest_rows, rows, rest = passes[source]
                finished, position = _place_in_pass(turns[source], rest_rows, rows)
                row_key = absorb(absorb(keys[0], first_pass + finished), number)
                pass_keys = row_key, absorb(absorb(keys[1], first_pass + finished), number)
                room, sizes = (windows[0][source], windows[1], values, waiting), upcoming[source]
                if turns[source] < rest_rows:
                    known[source] = _read_ahead(rests, rest, position, max_length, pass_keys, room, sizes)
                else:
                    known[source] = _read_ahead(plans, source, position, max_length, pass_keys, room, sizes)
                used[source] = 0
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
