"""Kernels that summarize tokens once, and then judge batches without them."""

from batchspec.fast.kernels import Ints, inline, kernel

# As in layout.py. They are repeated because Numba's cache would not notice a change there.
LENGTH, PART, DOCUMENT, START, POSITION, FLAGS, EXAMPLE = 1, 2, 3, 4, 5, 7, 9
PADDING, IMAGE, TRAINS = -1, 2, 3


@inline
def _targets_before(edges: Ints, totals: Ints, position: int) -> int:
    low, high = 0, len(edges)
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if edges[middle] <= position else (low, middle)
    count: int = totals[low >> 1] + (position - edges[low - 1] if low & 1 else 0)
    return count


@kernel
def count_targets(runs: Ints, offsets: Ints, edges: Ints, totals: Ints, shift: int, verdicts: Ints) -> None:
    """Add up each example's targets.

    With the documents end to end at `offsets`, `edges` are where stretches of targets begin and end, and
    `totals` count the targets before each stretch.
    """
    every_token = totals[-1] == offsets[-1]
    for at in range(len(runs)):
        if runs[at, PART] != PADDING and not runs[at, FLAGS] & IMAGE:
            first, end = 1 if shift or runs[at, POSITION] == 0 else 0, runs[at, LENGTH] + shift
            if not every_token:
                start = offsets[runs[at, DOCUMENT]] + runs[at, START]
                first = _targets_before(edges, totals, start + first)
                end = _targets_before(edges, totals, start + end)
            verdicts[TRAINS, runs[at, EXAMPLE]] += end - first


@inline
def _from_end(prompt: Ints, completion: Ints, back: int) -> int:
    value: int = completion[-1 - back] if back < len(completion) else prompt[len(completion) - 1 - back]
    return value


@kernel
def measure_common(values: tuple[Ints, Ints, Ints], offsets: Ints, common: Ints) -> None:
    """How many tokens each pair's two uncut rows share at the start, and at the end."""
    for pair in range(len(common)):
        prompt = values[0][offsets[0, pair] : offsets[0, pair + 1]]
        chosen = values[1][offsets[1, pair] : offsets[1, pair + 1]]
        rejected = values[2][offsets[2, pair] : offsets[2, pair + 1]]
        shorter, head, tail = min(len(chosen), len(rejected)), 0, 0
        while head < shorter and chosen[head] == rejected[head]:
            head += 1
        while tail < len(prompt) + shorter and _from_end(prompt, chosen, tail) == _from_end(
            prompt, rejected, tail
        ):
            tail += 1
        common[pair, 0], common[pair, 1] = len(prompt) + head, tail
