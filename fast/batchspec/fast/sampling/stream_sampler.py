"""The sampler of a stream."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice

from batchspec.fast.core.lengths import read_lengths
from batchspec.fast.core.randomness import permutation
from batchspec.fast.core.rows import Rows, join_rows, read_rows, spread_rows, take_rows
from batchspec.fast.kernels import Ints
from batchspec.fast.planning.packing import plan_rows, refuse_overlong
from batchspec.spec import Ledger, faults
from batchspec.spec.options.packing import check_cut
from batchspec.spec.sampler import WINDOW_ROWS
from batchspec.spec.streams import StreamStep, WindowSampler


class StreamSampler(WindowSampler):
    """Serves packed rows of a stream, whose lengths are not known beforehand. Give it to a `Feed` with the stream.

    It packs each window of documents alone, and shuffles that window's rows. Every rank reads the whole stream and
    takes its share of each step, so the steps are the same at any world size.

    Args:
        max_length: The most tokens in a row.
        rows_per_step: The rows of an optimizer step, on all ranks together.
        window: How many documents are packed together. The other arguments are as in `PackedSampler`.
    """

    def steps(self, lengths: Iterable[int], epoch: int = 0) -> Iterator[StreamStep[Rows]]:
        """One epoch's steps of the documents with these lengths, which are read as they are needed."""
        unread = iter(lengths)
        windows = iter(lambda: list(islice(unread, self.window)), [])
        return self.steps_of_windows(map(read_lengths, windows), epoch)

    def steps_of_windows(self, windows: Iterable[Ints], epoch: int) -> Iterator[StreamStep[Rows]]:
        """`steps`, for lengths that come a window at a time."""
        size, share = self.options.rows_per_step, self.options.rows_per_step // self.world_size
        plans = self._plans(windows, epoch)
        waiting, planned = read_rows([]), Ledger()
        steps = served = 0
        while True:
            # Two steps' rows tell whether this step is the last, with or without drop_last.
            while len(waiting) < 2 * size and (window := next(plans, None)):
                waiting, planned = join_rows([waiting, window[0]]), window[1]
            if not len(waiting) or (len(waiting) < size and self.options.drop_last):
                raise faults.too_few_rows(len(waiting), size, planned.dropped)
            rows, waiting = spread_rows(waiting[:size], size), waiting[size:]
            is_last = len(waiting) < (size if self.options.drop_last else 1)
            steps, served = steps + 1, served + int(rows.lengths.sum())
            unserved = planned.tokens_out - served
            ledger = replace(
                planned,
                tokens_in=planned.tokens_in - (0 if is_last else unserved),
                tokens_out=served,
                padding=steps * size * self.max_length - served,
                dropped={**planned.dropped, "leftover": unserved if is_last else 0},
            )
            yield StreamStep(rows[self.rank * share : (self.rank + 1) * share], ledger, is_last)
            if is_last:
                return

    def _plans(self, windows: Iterable[Ints], epoch: int) -> Iterator[tuple[Rows, Ledger]]:
        """Each window's shuffled rows, and the ledger of all the windows so far."""
        planned = Ledger()
        for number, lengths in enumerate(windows):
            refuse_overlong([lengths], self.options, planned.documents_in, "its window of the stream")
            plan = plan_rows(lengths, self.options)
            rows = take_rows(plan, permutation(len(plan), self.options.seed, WINDOW_ROWS, epoch, number))
            rows.documents += planned.documents_in
            planned += plan.ledger
            check_cut(planned, self.max_length, self._named_cut)
            yield rows, planned
