"""The variable-length curriculum sampler."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import accumulate, islice

from batchspec.reference.packing.decomposition import decompose, tails_of
from batchspec.reference.packing.rows import Row, Rows, account, read_lengths, tokens_in
from batchspec.reference.packing.trees import computed_tokens
from batchspec.reference.randomness import draw, wide_numbers
from batchspec.reference.sampling.buckets import Bucket, apply_curriculum, apply_mixture, steps_in_cycle
from batchspec.reference.sampling.sampler import ListSampler
from batchspec.reference.sampling.shards import plan_shards, renumbered, shuffled, shuffled_rows
from batchspec.reference.sampling.sources import divide, divide_within
from batchspec.spec import BucketShare, Ledger, SourceUsage, mixing
from batchspec.spec.options.decomposition import Curriculum, DDOptions, Mixture, Tails
from batchspec.spec.options.mixing import Source, Sources, Weights, read_sources
from batchspec.spec.options.packing import PackingOptions
from batchspec.spec.options.shards import read_shards
from batchspec.spec.sampler import PIECES, SCHEDULE, SHARDS, SOURCE_PIECES, STEP_ROWS
from batchspec.spec.states import with_shards


class DDSampler(ListSampler[DDOptions]):
    """Serves steps of equal tokens, each from one bucket."""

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
        options.mix(self._read(lengths), weights)
        self._plan = decompose(
            self._lengths, min_length=options.min_length, max_length=options.max_length, next_token=next_token
        )
        documents = [self._source_of.count(source) for source in range(len(options.names))]
        self._shards = read_shards(shard_sizes, options.shard_window, documents)
        if options.shard_window is not None:
            self.identities = with_shards(self.identities, self._shards)
        rows = self._with_weight(self._plan)
        self._buckets = [
            Bucket(length, [row for row in rows if row[0].length == length]) for length in options.buckets
        ]
        self._tail_rows = self._pack_tails() if options.packs_tails else []
        if options.packs_tails:
            self._buckets.append(
                Bucket(options.min_length, self._with_weight(self._tail_rows), of_tails=True)
            )
        apply_mixture(self._buckets, options)
        apply_curriculum(self._buckets, options)
        self.num_steps = sum(bucket.steps for bucket in self._buckets)
        self._check_tokens_per_step(options.tokens_per_step, longest=max(self.mixture))
        if options.weights:
            mixing.check_weights_held(self.bucket_shares, fill_in)

    def _read(self, lengths: Iterable[int] | Sources) -> list[Source]:
        """MIX-1: join the sources' lengths, and note each document's source."""
        if not isinstance(lengths, Mapping):
            self._lengths = read_lengths(lengths)
            self._source_of = [0] * len(self._lengths)
            return []
        sources = read_sources(lengths, read_lengths)
        for name, given in sources.items():
            if sum(given) == 0:
                raise mixing.empty_source(name)
        self._lengths = [length for given in sources.values() for length in given]
        self._source_of = [source for source, given in enumerate(sources.values()) for _ in given]
        return [Source(name, len(given)) for name, given in sources.items()]

    def _pack_tails(self) -> list[Row]:
        """DD-12: the tails of each source, or of each shard, are packed alone."""
        options = self._options
        tails = tails_of(self._lengths, options.min_length, options.next_token)
        sizes = [size for shards in self._shards for size in shards]
        plan = plan_shards([tail.length for tail in tails], sizes, PackingOptions(options.min_length))
        return [[tails[piece.document] for piece in row] for row in plan]

    def _with_weight(self, rows: list[Row]) -> list[Row]:
        """MIX-10: a source of weight 0 puts nothing in the buckets."""
        weights = self._options.weights
        return [row for row in rows if not weights or weights[self._source_of[row[0].document]] > 0]

    def _by_source(self, rows: Iterable[Row]) -> list[list[Row]]:
        listed: list[list[Row]] = [[] for _ in self._options.names]
        for row in rows:
            listed[self._source_of[row[0].document]].append(row)
        return listed

    def _wanted_and_given(self, bucket: Bucket) -> tuple[list[int], list[int]]:
        """MIX-10: the rows that each source's weight asks for in an epoch, and those that it serves."""
        held = [len(rows) for rows in self._by_source(bucket.rows)]
        weights = list(self._options.weights) or held
        served = bucket.steps * self._options.tokens_per_step // bucket.length
        return divide(served, weights), divide_within(served, weights, held)

    def _list_steps(self, epoch: int) -> list[Rows]:
        """DD-4, DD-5: each step takes the next rows of its bucket's order."""
        options = self._options
        queues = {bucket.word: self._in_order(bucket, epoch) for bucket in self._buckets}
        steps: list[Rows] = []
        for bucket in self._drawn(epoch):
            rows = list(islice(queues[bucket.word], options.tokens_per_step // bucket.length))
            if options.sources:  # MIX-10
                rows = shuffled(rows, (options.seed, STEP_ROWS, epoch, len(steps)))
            steps.append(Rows(rows, decomposed=not bucket.of_tails, next_token=options.next_token))
        return steps

    def _shuffled(self, rows: list[Row], source: int, epoch: int, key: tuple[int, ...]) -> list[Row]:
        """DD-5, STEP-14: one source's rows in a bucket."""
        options, first = self._options, sum(map(sum, self._shards[:source]))
        shards_key = options.seed, SHARDS, epoch, source
        own = renumbered(rows, -first)
        return renumbered(
            shuffled_rows(own, self._shards[source], options.shard_window, shards_key, key), first
        )

    def _in_order(self, bucket: Bucket, epoch: int) -> Iterator[Row]:
        """MIX-10: step by step, each source adds the rows that bring it up to its part."""
        options = self._options
        if not options.sources:
            yield from self._shuffled(bucket.rows, 0, epoch, (options.seed, PIECES, epoch, bucket.word))
            return
        shuffles = [
            self._shuffled(rows, source, epoch, (options.seed, SOURCE_PIECES, epoch, bucket.word, source))
            for source, rows in enumerate(self._by_source(bucket.rows))
        ]
        _, given = self._wanted_and_given(bucket)
        count = options.tokens_per_step // bucket.length
        for step in range(bucket.steps):
            before, after = divide(step * count, given), divide((step + 1) * count, given)
            for source, rows in enumerate(shuffles):
                yield from rows[before[source] : after[source]]

    def _drawn(self, epoch: int) -> list[Bucket]:
        return [
            bucket for cycle in range(self._options.cycles) for bucket in self._draw_buckets(epoch, cycle)
        ]

    def _draw_buckets(self, epoch: int, cycle: int) -> list[Bucket]:
        """DD-7, DD-9: the bucket of each step of a cycle. One that has run out is not drawn."""
        steps_left = [steps_in_cycle(bucket, cycle, self._options.cycles) for bucket in self._buckets]
        numbers = wide_numbers(self._options.seed, SCHEDULE, epoch, cycle)
        drawn = []
        while any(steps_left):
            odds = [bucket.odds if left > 0 else 0 for bucket, left in zip(self._buckets, steps_left)]
            chosen = draw(odds, numbers)
            drawn.append(self._buckets[chosen])
            steps_left[chosen] -= 1
        return drawn

    def step_lengths(self) -> list[int]:
        """The length of the rows at each step of the current epoch."""
        return [bucket.length for bucket in self._drawn(self.epoch)]

    @property
    def mixture(self) -> dict[int, int]:
        """The tokens that an epoch serves, for each length that has a step. A row of tails counts as full."""
        steps = {
            length: sum(bucket.steps for bucket in self._buckets if bucket.length == length)
            for length in self._options.buckets
        }
        return {length: count * self._options.tokens_per_step for length, count in steps.items() if count > 0}

    @property
    def batch_shapes(self) -> list[tuple[int, int]]:
        """Every ``(rows, length)`` that iteration yields."""
        batches_in_a_step = self.world_size * self.micro_batches
        return [
            (self._options.tokens_per_step // length // batches_in_a_step, length) for length in self.mixture
        ]

    @property
    def cycle_boundaries(self) -> list[int]:
        """DD-7: the first step of each cycle, and then `num_steps`."""
        cycles = self._options.cycles
        sizes = [
            sum(steps_in_cycle(bucket, cycle, cycles) for bucket in self._buckets) for cycle in range(cycles)
        ]
        return [0, *accumulate(sizes)]

    @property
    def bucket_shares(self) -> list[BucketShare]:
        """MIX-10: the tokens that each source's weight asks for in an epoch, and those it serves, by length."""
        shares = []
        for bucket in self._buckets:
            if bucket.steps > 0:
                for name, wanted, given in zip(self._options.names, *self._wanted_and_given(bucket)):
                    shares.append(
                        BucketShare(bucket.length, name, wanted * bucket.length, given * bucket.length)
                    )
        return shares

    def usage(self, steps: int | None = None) -> dict[str, SourceUsage]:
        """MIX-9: each source's totals after this many steps of the current epoch. By default, after all."""
        done = self._steps()[: self._check_steps_done(steps)]
        served = self._by_source(row for step in done for row in step)
        planned = self._by_source([*self._plan, *self._tail_rows])
        usage = {}
        for source, name in enumerate(self._options.names):
            tokens = tokens_in(served[source])
            available = sum(
                length for length, owner in zip(self._lengths, self._source_of) if owner == source
            )
            usage[name] = SourceUsage(
                tokens=tokens,
                passes=tokens / tokens_in(planned[source]) if tokens > 0 else 0.0,
                available=available,
                unused=available - tokens,
            )
        return usage

    @property
    def ledger(self) -> Ledger:
        """DD-6, DD-12: the decomposition's ledger, less what the mixture leaves out and what fills no step."""
        size, dropped = self._options.tokens_per_step, dict(self._plan.ledger.dropped)
        of_pieces = [bucket for bucket in self._buckets if not bucket.of_tails]
        taken = sum(bucket.taken for bucket in of_pieces)
        pieces = size * sum(bucket.steps for bucket in of_pieces)
        tails = sum(tokens_in(step) for step in self._steps() if not step.decomposed)
        dropped["tail"] = dropped.get("tail", 0) - tails
        dropped |= {"unselected": self._plan.ledger.tokens_out - taken, "leftover": taken - pieces}
        every_row = [*self._plan, *self._tail_rows]
        documents = account(self._lengths, every_row, {"tail": sum(self._lengths) - tokens_in(every_row)}, 0)
        served = pieces + tails
        whole = replace(documents, tokens_out=served, dropped=dropped, padding=self.num_steps * size - served)
        return self._less_skipped(whole, computed_tokens)
