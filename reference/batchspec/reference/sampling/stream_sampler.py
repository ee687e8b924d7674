"""The sampler of a stream."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from batchspec.reference.packing.planning import plan_rows
from batchspec.reference.packing.rows import Row, Rows, read_lengths, tokens_in
from batchspec.reference.randomness import permutation
from batchspec.reference.sampling.packed_sampler import in_steps, short_step
from batchspec.spec import Ledger, Piece, faults
from batchspec.spec.options.packing import check_cut
from batchspec.spec.sampler import WINDOW_ROWS
from batchspec.spec.streams import StreamStep, WindowSampler


class StreamSampler(WindowSampler):
    """Packs each window of a stream alone, and serves the rows step by step."""

    def steps(self, lengths: Iterable[int], epoch: int = 0) -> Iterator[StreamStep[Rows]]:
        """STEP-11. The reference reads the whole stream first, so only its last step has a ledger."""
        size = self.options.rows_per_step
        rows, planned = self._rows(read_lengths(lengths), epoch)
        in_full_steps = len(rows) - len(rows) % size
        steps = in_steps(rows[:in_full_steps], size)
        if in_full_steps < len(rows) and not self.options.drop_last:
            steps.append(short_step(rows[in_full_steps:], size))
        if not steps:
            raise faults.too_few_rows(len(rows), size, planned.dropped)

        served = sum(tokens_in(step) for step in steps)
        ledger = replace(
            planned,
            tokens_out=served,
            padding=len(steps) * size * self.max_length - served,
            dropped={**planned.dropped, "leftover": planned.tokens_out - served},
        )
        share = size // self.world_size
        for number, step in enumerate(steps):
            is_last = number == len(steps) - 1
            own = Rows(step[self.rank * share : (self.rank + 1) * share])
            yield StreamStep(own, ledger if is_last else Ledger(), is_last)

    def _rows(self, lengths: list[int], epoch: int) -> tuple[list[Row], Ledger]:
        """Every window's rows, shuffled, one window after another."""
        if self.options.overlong == "error":
            plan_rows(lengths, self.options, None)  # PACK-18 names a document by its number in the stream.
        rows, planned = [], Ledger()
        for number, first in enumerate(range(0, len(lengths), self.window)):
            plan = plan_rows(lengths[first : first + self.window], self.options, None)
            planned += plan.ledger
            check_cut(planned, self.max_length, self._named_cut)
            for row in permutation(len(plan), self.options.seed, WINDOW_ROWS, epoch, number):
                rows.append([Piece(first + piece.document, piece.start, piece.length) for piece in plan[row]])
        return rows, planned
