"""The variable-length curriculum sampler."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from batchspec.fast.core.lengths import length_bytes, offsets_of
from batchspec.fast.core.randomness import hash_words, shuffled, shuffled_in_windows
from batchspec.fast.core.rows import Rows
from batchspec.fast.core.trees import computed_tokens
from batchspec.fast.kernels import Array, Ints
from batchspec.fast.kernels.curriculum import schedule
from batchspec.fast.kernels.randomness import shuffle_in_groups
from batchspec.fast.planning.decomposition import account, divided
from batchspec.fast.planning.stored import PlanCache
from batchspec.fast.sampling.bucket_index import BucketIndex, TailRows
from batchspec.fast.sampling.buckets import bucket_odds, tokens_to_take
from batchspec.fast.sampling.inputs import LengthsOrStore, SourceLengths, shards_of
from batchspec.fast.sampling.source_pieces import SourcePieces
from batchspec.spec import BucketShare, Ledger, SourceUsage, mixing
from batchspec.spec.options.decomposition import TAILS_WORD, Curriculum, DDOptions, Mixture, Tails
from batchspec.spec.options.mixing import Source, Weights, read_sources
from batchspec.spec.sampler import PIECES, SCHEDULE, SHARDS, SOURCE_PIECES, STEP_ROWS, Sampler
from batchspec.spec.states import SourceIdentity, with_shards

_ROWS_COUNTED_AT_ONCE = 2**20


class _Schedule(NamedTuple):
    """Each step's bucket in an epoch, and how many steps that bucket had before."""

    epoch: int
    buckets: Array
    turns: Ints


class DDSampler(Sampler[Rows, DDOptions]):
    """Serves steps of exactly `tokens_per_step` tokens, each from one bucket of Dataset Decomposition.

    It is a ``batch_sampler`` for a ``DataLoader`` over a `TokenStore`. No list of pieces and no shuffle is
    stored, so any step is as quick to reach as the first.

    Args:
        lengths: Each document's number of tokens, or a store, as in `PackedSampler`. Or a dict of either, by source.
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
        tails: ``"drop"`` leaves out what is left of each document below `min_length`, as the paper does. ``"pack"``
            packs it into rows of `min_length`, with boundaries, in steps of their own among the shortest.
        fill_in: Go on even if a source then gets less than nine tenths of the tokens that its weight asks for.
        divide_prompts: Let a `Feed` or a trainer go on even if a document that has a prompt is divided.
        shard_window: Shuffle the shards, and then the rows of so many shards at a time, so that a step reads from only
            a few. By default the rows of all the shards are shuffled together.
        shard_sizes: For `shard_window`, the number of documents in each shard. A store knows its own.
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
        lengths: LengthsOrStore | Mapping[str, LengthsOrStore],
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
        tails: Tails = "drop",
        fill_in: bool = False,
        divide_prompts: bool = False,
        shard_window: int | None = None,
        shard_sizes: Iterable[int] | None = None,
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
            tails=tails,
            fill_in=fill_in,
            divide_prompts=divide_prompts,
            shard_window=shard_window,
            seed=seed,
        )
        super().__init__(options, rank, world_size, micro_batches, skip)
        if isinstance(lengths, Mapping):
            sources = read_sources(lengths, SourceLengths)
            options.mix([Source(name, len(given)) for name, given in sources.items()], weights)
        else:
            sources = {mixing.ONLY_SOURCE: SourceLengths(lengths)}
            options.mix([], weights)
        self._plan(sources, shard_sizes)

        held, size = self._by_source(self._held), options.tokens_per_step
        weighted = held[:, np.array(options.weights) > 0] if options.weights else held
        self._taken = tokens_to_take(options, (weighted.sum(axis=1) * options.row_lengths).tolist())
        self._bucket_steps = [tokens // size for tokens in self._taken]
        self._odds = bucket_odds(options, self._bucket_steps)
        self.num_steps = sum(self._bucket_steps)
        self._check_tokens_per_step(size, longest=max(self.mixture))
        self._pieces = [
            SourcePieces(own, options.weights or own, steps * size // length)
            for own, steps, length in zip(held.tolist(), self._bucket_steps, options.row_lengths)
        ]
        if options.weights:
            mixing.check_weights_held(self.bucket_shares, fill_in)

    def _plan(self, sources: Mapping[str, SourceLengths], shard_sizes: object) -> None:
        """Index the lengths, and count in `_held` the rows of each bucket and shard."""
        options = self._options
        shards = shards_of(sources.values(), options.shard_window, shard_sizes)
        self._first_shards = offsets_of(np.array([len(sizes) for sizes in shards]))
        cache = PlanCache.of(*(source.identity for source in sources.values()))
        self._cache = cache.under(options.buckets, options.next_token, shards)
        self._index = self._cache.record(BucketIndex, lambda: BucketIndex.of(sources, shards, options))
        self._held, self._tails = self._index.held, None
        if options.packs_tails:
            self._tails = self._cache.record(
                TailRows, lambda: TailRows.of(self._index.lengths, shards, options)
            )
            self._held = np.vstack([self._held, self._tails.held])
        if cache.key is not None:
            self.identities = [
                SourceIdentity(name, len(source) if options.sources else None, source.digest())
                for name, source in sources.items()
            ]
        if options.shard_window is not None:
            self.identities = with_shards(self.identities, shards)

    def _by_source(self, by_shard: Ints) -> Ints:
        totals: Ints = np.add.reduceat(by_shard, self._first_shards[:-1], axis=-1)
        return totals

    @property
    def mixture(self) -> dict[int, int]:
        """The tokens that an epoch serves, for each length that has a step. A row of tails counts as full."""
        steps = dict.fromkeys(self._options.buckets, 0)
        for length, count in zip(self._options.row_lengths, self._bucket_steps):
            steps[length] += count
        return {length: count * self._options.tokens_per_step for length, count in steps.items() if count}

    @property
    def batch_shapes(self) -> list[tuple[int, int]]:
        """Every ``(rows, length)`` that iteration yields, to warm up or compile a model with.

        A batch of tails is narrower if none of its rows is full, unless the collator pads to that length.
        """
        tokens = self._options.tokens_per_step // (self.world_size * self.micro_batches)
        return [(tokens // length, length) for length in self.mixture]

    @property
    def cycle_boundaries(self) -> list[int]:
        """The first step of each cycle, and then `num_steps`."""
        cycles = self._options.cycles
        return [sum(cycle * steps // cycles for steps in self._bucket_steps) for cycle in range(cycles + 1)]

    @property
    def ledger(self) -> Ledger:
        """Where the tokens go in one epoch, on all ranks together. It counts documents as ``decompose`` does.

        Packed tails count as pieces of their documents. Those in rows that the epoch does not serve are ``tail``.
        """
        options, count = self._options, len(self._options.buckets)
        planned = self._cache.under(options.tails).value(
            "ledger",
            lambda: account(self._index.lengths, options.buckets, options.next_token, options.packs_tails)[1],
        )
        in_pieces = int(np.array(options.buckets) @ self._index.held.sum(axis=1))
        taken, pieces = sum(self._taken[:count]), sum(self._bucket_steps[:count]) * options.tokens_per_step
        tails = int(self._tail_tokens(self._pieces[-1].given).sum())
        unserved = {
            "tail": planned.dropped.get("tail", 0) + planned.tokens_out - in_pieces - tails,
            "unselected": in_pieces - taken,
            "leftover": taken - pieces,
        }
        whole = replace(
            planned,
            tokens_out=pieces + tails,
            dropped={**planned.dropped, **unserved},
            padding=self.num_steps * options.tokens_per_step - pieces - tails,
        )
        return self._less_skipped(whole, computed_tokens)

    def _tail_tokens(self, rows: list[int]) -> Ints:
        """The tokens in each source's first rows of tails in this epoch. It counts them or the others, if fewer."""
        tokens, tails = np.zeros(len(rows), np.int64), self._tails
        if tails is None:
            return tokens
        held, whole = self._by_source(tails.held), self._by_source(tails.shard_tokens)
        for source, count in enumerate(rows):
            counts_others = 2 * count > held[source]
            first, end = (count, held[source]) if counts_others else (0, count)
            for low in range(first, end, _ROWS_COUNTED_AT_ONCE):
                places = np.arange(low, min(end, low + _ROWS_COUNTED_AT_ONCE))
                numbers = self._rows_at(len(self._options.buckets), np.full(len(places), source), places)
                tokens[source] += tails.row_tokens[numbers].sum(dtype=np.int64)
            if counts_others:
                tokens[source] = whole[source] - tokens[source]
        return tokens

    @property
    def bucket_shares(self) -> list[BucketShare]:
        """The tokens that each source's weight asks for in an epoch, and those it serves, by length.

        The rows of packed tails come last, and count as full.
        """
        options = self._options
        return [
            BucketShare(length, name, wanted * length, given * length)
            for length, steps, pieces in zip(options.row_lengths, self._bucket_steps, self._pieces)
            for name, wanted, given in zip(options.names, pieces.wanted, pieces.given)
            if steps
        ]

    def usage(self, steps: int | None = None) -> dict[str, SourceUsage]:
        """Each source's totals on all ranks together, after this many steps of the current epoch. By default, all.

        Lengths that came without a name are one source, ``"data"``.
        """
        options, lengths = self._options, np.array(self._options.buckets)
        done = self._schedule().buckets[: self._check_steps_done(steps)]
        turns = np.bincount(done, minlength=len(self._pieces)).tolist()
        rows = [
            pieces.among_first(count * options.tokens_per_step // length)
            for pieces, count, length in zip(self._pieces, turns, options.row_lengths)
        ]
        served = lengths @ rows[: len(lengths)] + self._tail_tokens(rows[-1])
        in_a_pass = lengths @ self._index.held + (0 if self._tails is None else self._tails.shard_tokens)
        return {
            name: SourceUsage(tokens, tokens / max(1, in_rows), available, available - tokens)
            for name, tokens, in_rows, available in zip(
                options.names, served.tolist(), self._by_source(in_a_pass).tolist(), self._source_tokens
            )
        }

    def divided_unasked(self) -> Ints:
        """MIX-11: the documents that become several pieces, unless `divide_prompts` allows that."""
        if self._options.divide_prompts:
            return np.empty(0, np.int64)
        cache = self._cache.under(self._options.tails)
        return cache.value("divided", lambda: divided(self._index.lengths, self._options))

    @cached_property
    def _source_tokens(self) -> list[int]:
        ends = np.cumsum([source.documents for source in self._options.sources], dtype=np.int64)
        sources = np.split(self._index.lengths, ends[:-1])
        return self._cache.value("tokens", lambda: [int(lengths.sum()) for lengths in sources])

    def _length_bytes(self) -> Iterator[bytes]:
        return length_bytes(self._index.lengths)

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
        lengths: Ints = np.array(self._options.row_lengths)[self._schedule().buckets]
        return lengths

    def _rows_at(self, bucket: int, sources: Ints, places: Ints) -> Ints:
        """DD-5, MIX-10, STEP-14: the numbers of the bucket's rows at these places of their sources' orders."""
        options, firsts = self._options, self._pieces[bucket].firsts
        word = options.buckets[bucket].bit_length() - 1 if bucket < len(options.buckets) else TAILS_WORD
        words = options.seed, SOURCE_PIECES if options.sources else PIECES, self.epoch, word
        rows: Ints = firsts[sources] + places
        if options.shard_window is not None:
            for source in np.unique(sources).tolist():
                counts = self._held[bucket, self._first_shards[source] : self._first_shards[source + 1]]
                key = hash_words(*words, source) if options.sources else hash_words(*words)
                keys, own = (hash_words(options.seed, SHARDS, self.epoch, source), key), sources == source
                rows[own] = firsts[source] + shuffled_in_windows(
                    places[own], counts, options.shard_window, *keys
                )
        elif options.sources:
            shuffle_in_groups(sources, firsts, np.arange(len(firsts)), hash_words(*words), rows)
        else:  # The one source has no word in the key.
            shuffle_in_groups(sources, firsts, np.array(words[-1:]), hash_words(*words[:-1]), rows)
        return rows

    def _share(self, step: int, part: int, parts: int) -> Rows:
        options, scheduled = self._options, self._schedule()
        bucket, turn = int(scheduled.buckets[step]), int(scheduled.turns[step])
        rows = options.tokens_per_step // options.row_lengths[bucket]
        count = rows // parts
        if options.sources:
            key = hash_words(options.seed, STEP_ROWS, self.epoch, step)
            sources, places = self._pieces[bucket].step(turn, rows, shuffled(part * count, count, rows, key))
        else:
            sources, places = np.zeros(count, np.int64), turn * rows + part * count + np.arange(count)
        numbers = self._rows_at(bucket, sources, places)
        if self._tails is not None and bucket == len(options.buckets):
            return self._tails.take(numbers, options)
        return self._index.take(bucket, numbers, options)
