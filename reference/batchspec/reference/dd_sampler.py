"""The variable-length curriculum sampler."""

from collections.abc import Iterable

from batchspec.reference.decomposition import decompose
from batchspec.reference.plan import Rows, read_lengths
from batchspec.reference.randomness import draw, permutation, wide_numbers
from batchspec.reference.sampler import GlobalStep, ListSampler
from batchspec.spec import Ledger
from batchspec.spec.dd_sampler import DDSamplerBase
from batchspec.spec.sampling import PIECES, SCHEDULE


class DDSampler(DDSamplerBase[Rows], ListSampler):
    """Serves steps of equal tokens, each from one bucket."""

    def _count_pieces(self, lengths: Iterable[int]) -> list[int]:
        options = self._options
        self._lengths = read_lengths(lengths)
        self._plan = decompose(
            self._lengths,
            min_length=options.min_length,
            max_length=options.max_length,
            next_token=options.next_token,
        )
        self._buckets = [[row for row in self._plan if row[0][2] == length] for length in options.buckets]
        return [len(bucket) for bucket in self._buckets]

    def _decomposition_ledger(self) -> Ledger:
        return self._plan.ledger

    def _list_steps(self, epoch: int) -> list[GlobalStep]:
        """DD-4, DD-5: each step takes the next pieces of its bucket's shuffle."""
        options = self._options
        queues = [
            [
                bucket[item]
                for item in permutation(len(bucket), options.seed, PIECES, epoch, length.bit_length() - 1)
            ]
            for length, bucket in zip(options.buckets, self._buckets)
        ]
        steps = []
        for cycle in range(options.cycles):
            for bucket in self._draw_buckets(epoch, cycle):
                rows = options.tokens_per_step // options.buckets[bucket]
                steps.append(queues[bucket][:rows])
                del queues[bucket][:rows]
        return steps

    def _draw_buckets(self, epoch: int, cycle: int) -> list[int]:
        """DD-7, DD-9: the bucket of each step of a cycle."""
        cycles = self._options.cycles
        left = [(cycle + 1) * steps // cycles - cycle * steps // cycles for steps in self._bucket_steps]
        numbers = wide_numbers(self._options.seed, SCHEDULE, epoch, cycle)
        drawn = []
        while any(left):
            drawn.append(draw([odds if steps else 0 for odds, steps in zip(self._odds, left)], numbers))
            left[drawn[-1]] -= 1
        return drawn

    def _share(self, step: int, part: int, parts: int) -> Rows:
        return super()._share(step, part, parts)._of_decomposition(self._options.next_token)

    def step_lengths(self) -> list[int]:
        """The length of the rows at each step of the current epoch."""
        return [step[0][0][2] for step in self._steps()]
