"""The order of the buckets in Dataset Decomposition: DD-7 and DD-8."""

import numpy as np

from batchspec.fast.kernels import Array, Ints, inline, kernel
from batchspec.fast.kernels.randomness import absorb

_U = np.uint64


@inline
def _smear(word: np.uint64) -> np.uint64:
    """Ones from the highest set bit down."""
    for shift in (1, 2, 4, 8, 16, 32):
        word |= word >> _U(shift)
    return word


@kernel
def schedule(
    steps: Ints, odds: Array, cycles: int, key: np.uint64, work: Array, buckets: Array, turns: Ints
) -> None:
    """Draw each step's bucket, and note how many steps that bucket had before.

    A 128-bit number is a high and a low word. `work` has four rows: the steps that each bucket has had, its
    steps by the end of this cycle, and the running totals of the odds, high and low.
    """
    done, due, highs, lows = work[0], work[1], work[2], work[3]
    step = 0
    for cycle in range(cycles):
        end = 0
        for bucket in range(len(steps)):
            due[bucket] = (cycle + 1) * steps[bucket] // cycles
            end += (cycle + 1) * steps[bucket] // cycles
        stream, counter, stale = absorb(key, cycle), 0, True
        high = low = high_mask = low_mask = _U(0)
        while step < end:
            if stale:
                high = low = _U(0)
                for bucket in range(len(steps)):
                    if done[bucket] < due[bucket]:
                        low += odds[bucket, 1]
                        high += odds[bucket, 0] + _U(low < odds[bucket, 1])
                    highs[bucket], lows[bucket] = high, low
                high_mask = _smear(high - _U(low == _U(0)))
                low_mask = ~_U(0) if high_mask else _smear(low - _U(1))
            ticket_high, ticket_low = (
                absorb(stream, counter) & high_mask,
                absorb(stream, counter + 1) & low_mask,
            )
            counter += 2
            stale = False
            for bucket in range(len(steps)):
                if ticket_high < highs[bucket] or (
                    ticket_high == highs[bucket] and ticket_low < lows[bucket]
                ):
                    buckets[step], turns[step] = bucket, done[bucket]
                    done[bucket] += _U(1)
                    stale = done[bucket] == due[bucket]
                    step += 1
                    break
