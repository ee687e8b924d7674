"""The sampler of packed rows."""

from collections.abc import Iterable

from batchspec.reference.packing import plan_packing
from batchspec.reference.plan import Plan, Rows, read_lengths
from batchspec.reference.randomness import permutation
from batchspec.reference.sampler import GlobalStep, ListSampler
from batchspec.spec.packed_sampler import PackedSamplerBase
from batchspec.spec.sampling import DOCUMENTS, ROWS


class PackedSampler(PackedSamplerBase[Rows], ListSampler):
    """Serves the rows of one plan, step by step."""

    def _make_plan(self, lengths: Iterable[int], images: Iterable[int] | None) -> Plan:
        options = self._options
        lengths, counts = read_lengths(lengths), None if images is None else read_lengths(images)
        self._plan = plan_packing(
            lengths,
            options.max_length,
            strategy=options.strategy,
            truncation_mode=options.truncation_mode,
            segment_multiple=options.segment_multiple,
            images=counts,
            max_images=options.max_images,
        )
        # STEP-6: documents with equal keys can stand in for each other. STEP-4 takes these for the lengths.
        self._lengths = lengths
        if counts is not None and options.max_images is not None:
            self._lengths = [
                length * (options.max_images + 1) + count for length, count in zip(lengths, counts)
            ]
        return self._plan

    def _list_steps(self, epoch: int) -> list[GlobalStep]:
        options, rows = self._options, self._plan.rows()
        size = options.rows_per_step
        if not options.evaluation:  # STEP-5, STEP-6
            stand_in = self._stand_ins(epoch)
            order = permutation(len(rows), options.seed, ROWS, epoch, 0)[: self.num_steps * size]
            rows = [
                [(stand_in[document], start, length) for document, start, length in rows[at]] for at in order
            ]
        if options.balanced:  # STEP-8
            rows.sort(key=lambda row: -sum(length**2 for _, _, length in row))
        rows += [[] for _ in range(-len(rows) % size)]  # STEP-7
        steps = [rows[first : first + size] for first in range(0, len(rows), size)]
        if options.balanced and not options.evaluation:
            steps = [steps[at] for at in permutation(len(steps), options.seed, ROWS, epoch, 1)]
        return steps

    def _stand_ins(self, epoch: int) -> dict[int, int]:
        """STEP-6."""
        stand_in = {}
        for key in set(self._lengths):
            group = [document for document, own in enumerate(self._lengths) if own == key]
            for document, item in zip(
                group, permutation(len(group), self._options.seed, DOCUMENTS, epoch, key)
            ):
                stand_in[document] = group[item]
        return stand_in

    def _leftover_tokens(self) -> int:
        served = sum(length for step in self._steps() for row in step for _, _, length in row)
        return self._plan.ledger.tokens_out - served
