"""Kernels that work out a batch from lengths alone, and fill in what follows from that.

A batch is a table of *runs*. A run is adjacent values of one document, or padding, and the runs tile the
batch's rows laid end to end. The host and the devices fill their outputs from the same table.

The kernels that allocate take no views in their loops: there each one costs an atomic count of references.
"""

import numpy as np

from batchspec.fast.kernels import Array, Ints, allocating_kernel, inline, kernel, view

# The columns of a run.
TARGET = 0  # Where it begins in the batch.
LENGTH = 1
PART = 2  # Which of the example's lists it reads, or PADDING.
DOCUMENT = 3
START = 4  # Where it begins in that list.
POSITION = 5  # Of its first token, in its segment.
SEGMENT = 6
FLAGS = 7
ROW = 8  # The row that it has, or would have if the batch were not padding-free.
EXAMPLE = 9  # Its place among the verdicts.
STORED_SEGMENT = 10  # Its place among all the examples' seq_lengths.
RUN_SIZE = 11

PADDING = -1
BEGINS, IMAGE, COMPLETION = 1, 2, 4
RESUMES = 8  # Its POSITION is set already.

# The rows of the verdicts, which have a column for each example.
TOKENS_IN, TOKENS_OUT, NEEDED, TRAINS, SHARED = range(5)
VERDICT_SIZE = 5


@inline
def _put(
    runs: Ints, at: int, row: int, example: int, part: int, document: int, start: int, length: int, flags: int
) -> None:
    runs[at, ROW], runs[at, EXAMPLE], runs[at, PART], runs[at, DOCUMENT] = row, example, part, document
    runs[at, START], runs[at, LENGTH], runs[at, FLAGS] = start, length, flags


@inline
def _span(offsets: Ints, document: int) -> tuple[int, int]:
    """Where a document's part of ragged values lies. Without offsets, no document has any."""
    return (offsets[document], offsets[document + 1]) if len(offsets) else (0, 0)


@inline
def _needed(offsets: Ints, edges: Ints, document: int, begin: int, end: int) -> int:
    """The length that a document's images need, if the window loses part of one. Otherwise 0."""
    low, high = _span(offsets, document)
    return edges[high - 1] if low < high and (begin > edges[low] or end < edges[high - 1]) else 0


@allocating_kernel
def cut_rows(
    offsets: Ints,
    documents: Ints,
    starts: Ints,
    lengths: Ints,
    skips: Ints,
    segment_offsets: Ints,
    segment_ends: Ints,
    image_offsets: Ints,
    image_edges: Ints,
    max_length: int,
    keep_end: bool,
) -> tuple[Ints, Ints]:
    """Cut rows of pieces, and divide them where a segment or an image begins or ends."""
    room = len(documents)
    for document in documents:
        segment, segments = _span(segment_offsets, document)
        edge, edges = _span(image_offsets, document)
        room += segments - segment + edges - edge
    runs = np.empty((room, RUN_SIZE), np.int64)
    verdicts = np.zeros((VERDICT_SIZE, len(documents)), np.int64)
    count = 0
    for row in range(len(offsets) - 1):
        total = 0
        for piece in range(offsets[row], offsets[row + 1]):
            total += lengths[piece]
        ahead, left = max(0, total - max_length) if keep_end else 0, max_length
        for piece in range(offsets[row], offsets[row + 1]):
            document, passed = documents[piece], min(ahead, lengths[piece])
            at, kept = starts[piece] + passed, min(left, lengths[piece] - passed)
            ahead, left, end = ahead - passed, left - kept, at + kept
            verdicts[TOKENS_IN, piece], verdicts[TOKENS_OUT, piece] = lengths[piece], kept
            verdicts[NEEDED, piece] = _needed(image_offsets, image_edges, document, at, end)
            skip = skips[document] if len(skips) else 0
            segment, segments = _span(segment_offsets, document)
            edge, edges = _span(image_offsets, document)
            flags, image = BEGINS, 0
            while at < end:
                while segment < segments and segment_ends[segment] <= at:
                    segment, flags = segment + 1, BEGINS
                while edge < edges and image_edges[edge] <= at:
                    edge, image = edge + 1, image ^ IMAGE
                stop = min(end, segment_ends[segment]) if segment < segments else end
                stop = min(stop, image_edges[edge]) if edge < edges else stop
                _put(runs, count, row, piece, 0, document, skip + at, stop - at, flags | image)
                runs[count, STORED_SEGMENT] = segment
                count += 1
                at, flags = stop, 0
    return runs[:count], verdicts


@allocating_kernel
def cut_sides(
    documents: Ints,
    prompts: Ints,
    firsts: Ints,
    seconds: Ints,
    image_offsets: Ints,
    image_edges: Ints,
    max_length: int,
    keep_end: bool,
    align: bool,
) -> tuple[Ints, Ints]:
    """Cut each prompt joined to each completion. The lengths of a part that is absent are empty."""
    sides, size = 2 if len(seconds) else 1, len(documents)
    runs = np.empty((2 * sides * size, RUN_SIZE), np.int64)
    verdicts = np.zeros((VERDICT_SIZE, size), np.int64)
    count = 0
    for side in range(sides):
        for example in range(size):
            document = documents[example]
            prompt = prompts[document] if len(prompts) else 0
            completion = seconds[document] if side else firsts[document]
            if keep_end:
                longest = max(firsts[document], seconds[document]) if align and sides == 2 else completion
                head, tail = max(0, min(prompt, max_length - longest)), min(completion, max_length)
            else:
                head = min(prompt, max_length)
                tail = min(completion, max_length - head)
            row = side * size + example
            if head:
                _put(runs, count, row, example, 0, document, prompt - head if keep_end else 0, head, BEGINS)
                count += 1
            if tail:
                start, flags = completion - tail if keep_end else 0, COMPLETION | (0 if head else BEGINS)
                _put(runs, count, row, example, 1 + side, document, start, tail, flags)
                count += 1
            verdicts[TOKENS_IN, example] += prompt + completion
            verdicts[TOKENS_OUT, example] += head + tail
            verdicts[NEEDED, example] = _needed(image_offsets, image_edges, document, 0, head)
            # Nothing predicts a row's first token. A reward pair has no targets, and needs only a token.
            trains = tail > 0 and (head + tail > 1 or len(prompts) == 0)
            verdicts[TRAINS, example] = trains and (side == 0 or verdicts[TRAINS, example] != 0)
    return runs[:count], verdicts


@allocating_kernel
def pad_segments(cut: Ints, multiple: int) -> Ints:
    """Follow each segment with the padding that brings it to a multiple."""
    runs = np.empty((2 * len(cut), RUN_SIZE), np.int64)
    count = length = 0
    for index in range(len(cut)):
        for field in range(RUN_SIZE):
            runs[count, field] = cut[index, field]
        count += 1
        length += cut[index, LENGTH]
        if index + 1 == len(cut) or cut[index + 1, FLAGS] & BEGINS:
            if length % multiple:
                _put(runs, count, cut[index, ROW], -1, PADDING, 0, 0, multiple - length % multiple, 0)
                count += 1
            length = 0
    return runs[:count]


@allocating_kernel
def place(cut: Ints, rows: int, flat: bool, multiple: int) -> tuple[Ints, int, Array, int]:
    """Place cut runs and pad the rows. Returns the runs, the width, cu_seq_lens and the longest segment."""
    rows = 1 if flat else rows
    used = np.zeros(rows, np.int64)
    width = 1
    for at in range(len(cut)):
        row = 0 if flat else cut[at, ROW]
        used[row] += cut[at, LENGTH]
        width = max(width, used[row])
    width = (width + multiple - 1) // multiple * multiple

    runs = np.empty((len(cut) + rows, RUN_SIZE), np.int64)
    count = taken = 0
    for row in range(rows):
        while taken < len(cut) and (flat or cut[taken, ROW] == row):
            for field in range(RUN_SIZE):
                runs[count, field] = cut[taken, field]
            count += 1
            taken += 1
        if used[row] < width:
            _put(runs, count, -1, -1, PADDING, 0, 0, width - used[row], BEGINS)
            count += 1

    bounds = np.zeros(count + 1, np.int32)
    target = position = segments = longest = 0
    for at in range(count):
        if runs[at, FLAGS] & BEGINS:
            position = 0
            segments += 1
        elif runs[at, FLAGS] & RESUMES:
            position = runs[at, POSITION]
        runs[at, TARGET], runs[at, POSITION], runs[at, SEGMENT] = target, position, segments - 1
        target += runs[at, LENGTH]
        position += runs[at, LENGTH]
        bounds[segments] = target
        longest = max(longest, position)
    return runs[:count], width, bounds[: segments + 1], longest


@view
def _cells(run: Ints, out: Array) -> Array:
    return out[run[TARGET] : run[TARGET] + run[LENGTH]]


@inline
def _fill(cells: Array, value: int) -> None:
    for at in range(len(cells)):
        cells[at] = value


@kernel
def fill_mask(runs: Ints, out: Ints, flags: int) -> None:
    """Write 1 on the tokens that have all of `flags`, and 0 elsewhere."""
    for run in runs:
        _fill(_cells(run, out), 1 if run[PART] != PADDING and run[FLAGS] & flags == flags else 0)


@kernel
def fill_segments(runs: Ints, out: Array) -> None:
    for run in runs:
        _fill(_cells(run, out), run[SEGMENT])


@kernel
def fill_sides(runs: Ints, out: Ints) -> None:
    for run in runs:
        _fill(_cells(run, out), run[ROW] if run[FLAGS] & COMPLETION else -1)


@kernel
def fill_positions(runs: Ints, out: Ints) -> None:
    for run in runs:
        cells, first = _cells(run, out), run[POSITION]
        for at in range(len(cells)):
            cells[at] = first + at


@kernel
def copy_tokens(runs: Ints, source: Ints, padding: int, out: Ints) -> None:
    """Copy an output, with other padding."""
    for run in runs:
        values, cells = _cells(run, source), _cells(run, out)
        if run[PART] == PADDING:
            _fill(cells, padding)
        else:
            for at in range(len(cells)):
                cells[at] = values[at]


@kernel
def apply_mask(labels: Ints, mask: Ints, ignore: int) -> None:
    for at in range(len(labels)):
        labels[at] = labels[at] if mask[at] else ignore


@kernel
def finish_labels(
    runs: Ints, labels: Ints, ignore: int, mask_first: bool, shifted: bool, verdicts: Ints
) -> None:
    """Mask placeholders and perhaps each segment's first token, and note the examples that have a target."""
    for run in runs:
        cells = _cells(run, labels)
        if run[FLAGS] & IMAGE:
            _fill(cells, ignore)
        elif run[PART] != PADDING:
            first = 1 if run[POSITION] == 0 and not shifted else 0
            if first and mask_first:
                cells[0] = ignore
            for at in range(first, len(cells)):
                if cells[at] != ignore:
                    verdicts[TRAINS, run[EXAMPLE]] = 1
                    break


@allocating_kernel
def compare_sides(runs: Ints, ids: Ints, verdicts: Ints) -> None:
    """Note the pairs whose two rows are equal."""
    pairs = verdicts.shape[1]
    begins, lengths = np.zeros(2 * pairs, np.int64), np.zeros(2 * pairs, np.int64)
    for run in runs:
        if run[ROW] >= 0:  # Not padding, nor a shared prompt.
            begins[run[ROW]] = run[TARGET] - lengths[run[ROW]]
            lengths[run[ROW]] += run[LENGTH]
    for pair in range(pairs):
        if lengths[pair] == lengths[pairs + pair]:
            at = lengths[pair] - 1  # From the end: the prompts are mostly the same.
            while at >= 0 and ids[begins[pair] + at] == ids[begins[pairs + pair] + at]:
                at -= 1
            if at < 0:
                verdicts[TRAINS, pair] = 0


@kernel
def judge(verdicts: Ints, cells: int, strict: bool, counts: Ints) -> tuple[int, int]:
    """Find the first example that lost part of an image and the first untrainable one, or -1.

    Unless one of them refuses the batch, add it to `counts`, in the order of ``tally.COUNTS``.
    """
    size, untrainable = verdicts.shape[1], -1
    for example in range(size):
        if verdicts[NEEDED, example]:
            return example, -1
        if untrainable < 0 and not verdicts[TRAINS, example]:
            untrainable = example
    if untrainable < 0 or not strict:
        for example in range(size):
            tokens, kept = verdicts[TOKENS_IN, example], verdicts[TOKENS_OUT, example]
            counts[0] += tokens
            counts[1] += kept
            counts[4] += 0 < kept + verdicts[SHARED, example] < tokens
            counts[7] += verdicts[SHARED, example]
            counts[5] += kept + verdicts[SHARED, example] == 0
            counts[6] += verdicts[TRAINS, example] == 0
            cells -= kept
        counts[2] += cells
        counts[3] += size
    return -1, untrainable
