"""The variable-length curriculum sampler."""

from collections.abc import Iterable, Iterator

import numpy as np

from batchspec.fast.decomposition import account, exponents
from batchspec.fast.kernels import Array, Ints
from batchspec.fast.kernels.decomposition import BLOCK, index_buckets, locate
from batchspec.fast.kernels.randomness import schedule
from batchspec.fast.plan import Rows, length_bytes, read_lengths
from batchspec.fast.randomness import hash_words, shuffled
from batchspec.spec import Ledger
from batchspec.spec.dd_sampler import DDSamplerBase
from batchspec.spec.sampling import PIECES, SCHEDULE


class DDSampler(DDSamplerBase[Rows]):
    """Serves steps of exactly `tokens_per_step` tokens, each from one bucket of Dataset Decomposition.

    It is a ``batch_sampler`` for a ``DataLoader`` over a `TokenStore`. No list of pieces and no shuffle is
    stored, so any step is as quick to reach as the first.

    Args:
        lengths: Each document's number of tokens.
        tokens_per_step: The tokens of an optimizer step, on all ranks together. `max_length` divides it.
        min_length: The shortest piece, a power of two.
        max_length: The longest piece, a power of two.
        mixture: The tokens to take from each bucket. None takes all, and ``"equal"`` as many from each. A
            preset brings its own range of lengths: ``"paper_natural"``, ``"paper_equal"``, ``"paper_1k_only"``,
            ``"paper_up_to_2k"`` or ``"paper_256_and_up"``. Or give tokens: a list, shortest first, or a dict
            by length.
        token_budget: Scale a mixture that is not explicit to this many tokens. By default, as many as fit.
        curriculum: The odds of drawing each bucket: ``"uniform"``, ``"grow_linear"``, ``"grow_p2"``,
            ``"grow_p100"``, ``"shrink_p100"``, or integers, shortest bucket first.
        scale_odds: Multiply each bucket's odds by its steps. On unequal buckets, raw uniform odds make an
            accidental curriculum.
        cycles: How many times the curriculum runs in an epoch, each time on other pieces.
        next_token: As in `decompose`.
        seed: With the epoch, it decides every draw and shuffle.
        rank: This process's number.
        world_size: The processes that share each step.
        micro_batches: Iteration yields each rank's share of a step in this many parts.
    """

    _scheduled: tuple[int, Array, Ints] | None = None

    def _count_pieces(self, lengths: Iterable[int]) -> list[int]:
        options, given = self._options, read_lengths(lengths)
        # A copy, because the index would lead a kernel astray if the caller's array changed.
        self._lengths: Array = np.empty(len(given), np.uint32 if given.max(initial=0) < 2**32 else np.int64)
        self._index = np.zeros((len(options.buckets), -(-len(given) // BLOCK) + 1), np.int64)
        low, spare = exponents(options.buckets)[0], int(options.next_token)
        index_buckets(given, low, spare, self._lengths, np.empty(BLOCK, np.int64), self._index)
        return [int(count) for count in self._index[:, -1]]

    def _decomposition_ledger(self) -> Ledger:
        return account(self._lengths, self._options.buckets, self._options.next_token)[1]

    def _length_bytes(self) -> Iterator[bytes]:
        return length_bytes(self._lengths)

    def _schedule(self) -> tuple[Array, Ints]:
        """Each step's bucket in the current epoch, and how many steps that bucket had before."""
        if self._scheduled is None or self._scheduled[0] != self.epoch:
            buckets, turns = np.empty(self.num_steps, np.uint8), np.empty(self.num_steps, np.int64)
            odds = np.array([divmod(own, 2**64) for own in self._odds], np.uint64)
            key, work = (
                hash_words(self._options.seed, SCHEDULE, self.epoch),
                np.zeros((4, len(odds)), np.uint64),
            )
            schedule(np.array(self._bucket_steps), odds, self._options.cycles, key, work, buckets, turns)
            self._scheduled = self.epoch, buckets, turns
        return self._scheduled[1:]

    def step_lengths(self) -> Ints:
        """The length of the rows at each step of the current epoch."""
        lengths: Ints = np.array(self._options.buckets)[self._schedule()[0]]
        return lengths

    def _share(self, step: int, part: int, parts: int) -> Rows:
        options = self._options
        bucket, turn = (int(array[step]) for array in self._schedule())
        length, before = options.buckets[bucket], self._index[bucket]
        count, exponent = options.tokens_per_step // length // parts, length.bit_length() - 1
        key = hash_words(options.seed, PIECES, self.epoch, exponent)
        documents, starts = (
            shuffled((turn * parts + part) * count, count, before[-1], key),
            np.empty(count, np.int64),
        )
        locate(
            self._lengths,
            before,
            exponent,
            length == options.max_length,
            int(options.next_token),
            documents,
            starts,
        )
        rows = Rows(np.arange(count + 1), documents, starts, np.full(count, length))
        rows.decomposed, rows.next_token = True, options.next_token
        return rows
