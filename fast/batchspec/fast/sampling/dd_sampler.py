"""The variable-length curriculum sampler."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from batchspec.fast.core.lengths import length_bytes, read_lengths
from batchspec.fast.core.randomness import hash_words, shuffled
from batchspec.fast.core.rows import Rows, one_piece_each
from batchspec.fast.core.trees import computed_tokens
from batchspec.fast.kernels import Array, Ints
from batchspec.fast.kernels.curriculum import schedule
from batchspec.fast.kernels.decomposition import BLOCK, index_buckets, locate
from batchspec.fast.planning.decomposition import account, divided, exponents
from batchspec.fast.sampling.buckets import bucket_odds, tokens_to_take
from batchspec.fast.sampling.source_pieces import SourcePieces
from batchspec.spec import BucketShare, Ledger, SourceUsage, mixing
from batchspec.spec.options.decomposition import Curriculum, DDOptions, Mixture
from batchspec.spec.options.mixing import Source, Sources, Weights, read_sources
from batchspec.spec.sampler import PIECES, SCHEDULE, SOURCE_PIECES, STEP_ROWS, Sampler


class _Schedule(NamedTuple):
    """Each step's bucket in an epoch, and how many steps that bucket had before."""

    epoch: int
    buckets: Array
    turns: Ints


def _index(lengths: Ints, options: DDOptions) -> tuple[Array, Ints]:
    """A copy of the lengths, and each bucket's pieces before each block of documents.

    The index would lead a kernel astray if it described the caller's array, and that changed.
    """
    copy: Array = np.empty(len(lengths), np.uint32 if lengths.max(initial=0) < 2**32 else np.int64)
    index = np.zeros((len(options.buckets), -(-len(lengths) // BLOCK) + 1), np.int64)
    low, spare = exponents(options.buckets)[0], int(options.next_token)
    index_buckets(lengths, low, spare, copy, np.empty(BLOCK, np.int64), index)
    return copy, index


def _count_pieces(lengths: Ints, options: DDOptions) -> Ints:
    _, index = _index(lengths, options)
    return index[:, -1]


class DDSampler(Sampler[Rows, DDOptions]):
    """Serves steps of exactly `tokens_per_step` tokens, each from one bucket of Dataset Decomposition.

    It is a ``batch_sampler`` for a ``DataLoader`` over a `TokenStore`. No list of pieces and no shuffle is
    stored, so any step is as quick to reach as the first.

    Args:
        lengths: Each document's number of tokens, or a dict of such lengths by the name of their source.
            Documents are numbered through the sources in order, as in `TokenStore.concatenate`.
        tokens_per_step: The tokens of an optimizer step, on all ranks together. `max_length` divides it.
        min_length: The shortest piece, a power of two.
        max_length: The longest piece, a power of two.
        weights: Each source's share of the tokens in every bucket, in any scale. A name that is left out has
            weight 0. Weights divide the tokens that `mixture` and `token_budget` take, and repeat nothing. Where a
            source has too few pieces, the others fill in. By default, each source's share is that of its pieces.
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
        fill_in: Go on even if a source then gets less than nine tenths of the tokens that its weight asks for.
        divide_prompts: Let a `Feed` or a trainer go on even if a document that has a prompt is divided.
        skip: Steps to leave out, counted from 0 and on through the epochs. The others keep their numbers and their
            rows, and the ledger counts the tokens as ``skipped``.
        seed: With the epoch, it decides every draw and shuffle.
        rank: This process's number.
        world_size: The processes that share each step.
        micro_batches: Iteration yields each rank's share of a step in this many parts.
    """

    _scheduled: _Schedule | None = None

    def __init__(
        self,
        lengths: Iterable[int] | Sources,
        tokens_per_step: int,
        *,
        min_length: int = 256,
        max_length: int = 8192,
        weights: Weights | None = None,
        mixture: Mixture = None,
        token_budget: int | None = None,
        curriculum: Curriculum = "grow_p2",
        scale_odds: bool = False,
        cycles: int = 1,
        next_token: bool = False,
        fill_in: bool = False,
        divide_prompts: bool = False,
        skip: Iterable[int] = (),
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
        micro_batches: int = 1,
    ) -> None:
        options = DDOptions(
            tokens_per_step=tokens_per_step,
            min_length=min_length,
            max_length=max_length,
            mixture=mixture,
            token_budget=token_budget,
            curriculum=curriculum,
            scale_odds=scale_odds,
            cycles=cycles,
            next_token=next_token,
            fill_in=fill_in,
            divide_prompts=divide_prompts,
            seed=seed,
        )
        super().__init__(options, rank, world_size, micro_batches, skip)
        options.mix(self._read(lengths), weights)
        weighted = self._held[:, np.array(options.weights) > 0] if options.weights else self._held
        self._taken = tokens_to_take(options, (weighted.sum(axis=1) * options.buckets).tolist())
        self._bucket_steps = [tokens // options.tokens_per_step for tokens in self._taken]
        self._odds = bucket_odds(options, self._bucket_steps)
        self.num_steps = sum(self._bucket_steps)
        self._check_tokens_per_step(options.tokens_per_step, longest=max(self.mixture))
        self._pieces = [
            SourcePieces(held, options.weights or held, steps * options.tokens_per_step // length)
            for held, steps, length in zip(self._held.tolist(), self._bucket_steps, options.buckets)
        ]
        if options.weights:
            mixing.check_weights_held(self.bucket_shares, fill_in)

    def _read(self, lengths: Iterable[int] | Sources) -> list[Source]:
        """Index the lengths, and count in `_held` the pieces of each bucket and source."""
        if not isinstance(lengths, Mapping):
            self._lengths, self._index = _index(read_lengths(lengths), self._options)
            self._held = self._index[:, -1:]
            return []
        sources = read_sources(lengths, read_lengths)
        for name, given in sources.items():
            if not given.any():
                raise mixing.empty_source(name)
        self._held = np.stack([_count_pieces(given, self._options) for given in sources.values()], axis=1)
        joined = read_lengths(np.concatenate(list(sources.values())))
        self._lengths, self._index = _index(joined, self._options)
        return [Source(name, len(given)) for name, given in sources.items()]

    @property
    def mixture(self) -> dict[int, int]:
        """The tokens that an epoch serves, by length. Lengths with no step are absent."""
        served = zip(self._options.buckets, self._bucket_steps)
        return {length: steps * self._options.tokens_per_step for length, steps in served if steps}

    @property
    def batch_shapes(self) -> list[tuple[int, int]]:
        """Every ``(rows, length)`` that iteration yields, to warm up or compile a model with."""
        tokens = self._options.tokens_per_step // (self.world_size * self.micro_batches)
        return [(tokens // length, length) for length in self.mixture]

    @property
    def cycle_boundaries(self) -> list[int]:
        """The first step of each cycle, and then `num_steps`."""
        cycles = self._options.cycles
        return [sum(cycle * steps // cycles for steps in self._bucket_steps) for cycle in range(cycles + 1)]

    @property
    def ledger(self) -> Ledger:
        """Where the tokens go in one epoch, on all ranks together. It counts documents as ``decompose`` does."""
        _, ledger = account(self._lengths, self._options.buckets, self._options.next_token)
        served = self.num_steps * self._options.tokens_per_step
        unserved = {
            "unselected": ledger.tokens_out - sum(self._taken),
            "leftover": sum(self._taken) - served,
        }
        whole = replace(ledger, tokens_out=served, dropped={**ledger.dropped, **unserved})
        return self._less_skipped(whole, computed_tokens)

    @property
    def bucket_shares(self) -> list[BucketShare]:
        """The tokens that each source's weight asks for in an epoch, and those it serves, by length."""
        options = self._options
        return [
            BucketShare(length, name, wanted * length, given * length)
            for length, steps, pieces in zip(options.buckets, self._bucket_steps, self._pieces)
            for name, wanted, given in zip(options.names, pieces.wanted, pieces.given)
            if steps
        ]

    def usage(self, steps: int | None = None) -> dict[str, SourceUsage]:
        """Each source's totals on all ranks together, after this many steps of the current epoch. By default, all.

        Lengths that came without a name are one source, ``"data"``.
        """
        options, lengths = self._options, np.array(self._options.buckets)
        turns = np.bincount(self._schedule().buckets[: self._check_steps_done(steps)], minlength=len(lengths))
        counts = (turns * (options.tokens_per_step // lengths)).tolist()
        served = lengths @ [pieces.among_first(count) for pieces, count in zip(self._pieces, counts)]
        return {
            name: SourceUsage(tokens, tokens / max(1, in_pieces), available, available - tokens)
            for name, tokens, in_pieces, available in zip(
                options.names, served.tolist(), (lengths @ self._held).tolist(), self._source_tokens
            )
        }

    def divided_unasked(self) -> Ints:
        """MIX-11: the documents that become several pieces, unless `divide_prompts` allows that."""
        return (
            np.empty(0, np.int64) if self._options.divide_prompts else divided(self._lengths, self._options)
        )

    @cached_property
    def _source_tokens(self) -> list[int]:
        ends = np.cumsum([source.documents for source in self._options.sources], dtype=np.int64)
        return [int(lengths.sum()) for lengths in np.split(self._lengths, ends[:-1])]

    def _length_bytes(self) -> Iterator[bytes]:
        return length_bytes(self._lengths)

    def _schedule(self) -> _Schedule:
        if self._scheduled is None or self._scheduled.epoch != self.epoch:
            steps = np.array(self._bucket_steps)
            buckets, turns = np.empty(steps.sum(), np.uint8), np.empty(steps.sum(), np.int64)
            odds = np.array([divmod(wide, 2**64) for wide in self._odds], np.uint64)
            key = hash_words(self._options.seed, SCHEDULE, self.epoch)
            work = np.zeros((4, len(odds)), np.uint64)
            schedule(steps, odds, self._options.cycles, key, work, buckets, turns)
            self._scheduled = _Schedule(self.epoch, buckets, turns)
        return self._scheduled

    def step_lengths(self) -> Ints:
        """The length of the rows at each step of the current epoch."""
        lengths: Ints = np.array(self._options.buckets)[self._schedule().buckets]
        return lengths

    def _share(self, step: int, part: int, parts: int) -> Rows:
        options = self._options
        scheduled = self._schedule()
        bucket, turn = int(scheduled.buckets[step]), int(scheduled.turns[step])
        length, before = options.buckets[bucket], self._index[bucket]
        rows, exponent = options.tokens_per_step // length, length.bit_length() - 1
        count = rows // parts
        if options.sources:
            places = shuffled(
                part * count, count, rows, hash_words(options.seed, STEP_ROWS, self.epoch, step)
            )
            key = hash_words(options.seed, SOURCE_PIECES, self.epoch, exponent)
            documents = self._pieces[bucket].step(turn, rows, key, places)
        else:
            key = hash_words(options.seed, PIECES, self.epoch, exponent)
            documents = shuffled(turn * rows + part * count, count, before[-1], key)
        starts = np.empty(count, np.int64)
        locate(
            self._lengths,
            before,
            exponent,
            length == options.max_length,
            int(options.next_token),
            documents,
            starts,
        )
        return one_piece_each(documents, starts, np.full(count, length), options.next_token)
