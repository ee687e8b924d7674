"""The variable-length curriculum sampler."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import accumulate, islice

from batchspec.reference.packing.decomposition import decompose
from batchspec.reference.packing.rows import Rows, read_lengths, tokens_in
from batchspec.reference.packing.trees import computed_tokens
from batchspec.reference.randomness import draw, permutation, wide_numbers
from batchspec.reference.sampling.buckets import Bucket, apply_curriculum, apply_mixture, steps_in_cycle
from batchspec.reference.sampling.sampler import ListSampler
from batchspec.reference.sampling.sources import divide, divide_within
from batchspec.spec import BucketShare, Ledger, Piece, SourceUsage, mixing
from batchspec.spec.options.decomposition import Curriculum, DDOptions, Mixture
from batchspec.spec.options.mixing import Source, Sources, Weights, read_sources
from batchspec.spec.sampler import PIECES, SCHEDULE, SOURCE_PIECES, STEP_ROWS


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
        self._plan = decompose(
            self._lengths, min_length=options.min_length, max_length=options.max_length, next_token=next_token
        )
        pieces = [piece for [piece] in self._plan if self._has_weight(piece)]
        self._buckets = [
            Bucket(length, [piece for piece in pieces if piece.length == length])
            for length in options.buckets
        ]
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

    def _has_weight(self, piece: Piece) -> bool:
        """MIX-10: a source of weight 0 puts nothing in the buckets."""
        weights = self._options.weights
        return not weights or weights[self._source_of[piece.document]] > 0

    def _by_source(self, pieces: Iterable[Piece]) -> list[list[Piece]]:
        listed: list[list[Piece]] = [[] for _ in self._options.names]
        for piece in pieces:
            listed[self._source_of[piece.document]].append(piece)
        return listed

    def _wanted_and_given(self, bucket: Bucket) -> tuple[list[int], list[int]]:
        """MIX-10: the pieces that each source's weight asks for in an epoch, and those that it serves."""
        held = [len(pieces) for pieces in self._by_source(bucket.pieces)]
        weights = list(self._options.weights) or held
        served = bucket.steps * self._options.tokens_per_step // bucket.length
        return divide(served, weights), divide_within(served, weights, held)

    def _list_steps(self, epoch: int) -> list[Rows]:
        """DD-4, DD-5: each step takes the next pieces of its bucket's order."""
        options = self._options
        queues = {
            bucket.length: self._mixed(bucket, epoch)
            if options.sources
            else iter(self._shuffled(bucket, epoch))
            for bucket in self._buckets
        }
        steps: list[Rows] = []
        for cycle in range(options.cycles):
            for bucket in self._draw_buckets(epoch, cycle):
                pieces = list(islice(queues[bucket.length], options.tokens_per_step // bucket.length))
                if options.sources:  # MIX-10
                    order = permutation(len(pieces), options.seed, STEP_ROWS, epoch, len(steps))
                    pieces = [pieces[place] for place in order]
                steps.append(
                    Rows([[piece] for piece in pieces], decomposed=True, next_token=options.next_token)
                )
        return steps

    def _shuffled(self, bucket: Bucket, epoch: int) -> list[Piece]:
        """DD-5."""
        exponent = bucket.length.bit_length() - 1
        order = permutation(len(bucket.pieces), self._options.seed, PIECES, epoch, exponent)
        return [bucket.pieces[place] for place in order]

    def _mixed(self, bucket: Bucket, epoch: int) -> Iterator[Piece]:
        """MIX-10: step by step, each source adds the pieces that bring it up to its part."""
        options = self._options
        exponent, rows = bucket.length.bit_length() - 1, options.tokens_per_step // bucket.length
        shuffles = []
        for source, pieces in enumerate(self._by_source(bucket.pieces)):
            order = permutation(len(pieces), options.seed, SOURCE_PIECES, epoch, exponent, source)
            shuffles.append([pieces[place] for place in order])
        _, given = self._wanted_and_given(bucket)
        for step in range(bucket.steps):
            before, after = divide(step * rows, given), divide((step + 1) * rows, given)
            for source, pieces in enumerate(shuffles):
                yield from pieces[before[source] : after[source]]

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
        return [tokens_in(step) // len(step) for step in self._steps()]

    @property
    def mixture(self) -> dict[int, int]:
        """The tokens that an epoch serves, by length. Lengths with no step are absent."""
        return {
            bucket.length: bucket.steps * self._options.tokens_per_step
            for bucket in self._buckets
            if bucket.steps > 0
        }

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
        served = self._by_source(piece for step in done for [piece] in step)
        planned = self._by_source(piece for [piece] in self._plan)
        usage = {}
        for source, name in enumerate(self._options.names):
            tokens = tokens_in([served[source]])
            available = sum(
                length for length, owner in zip(self._lengths, self._source_of) if owner == source
            )
            usage[name] = SourceUsage(
                tokens=tokens,
                passes=tokens / tokens_in([planned[source]]) if tokens > 0 else 0.0,
                available=available,
                unused=available - tokens,
            )
        return usage

    @property
    def ledger(self) -> Ledger:
        """DD-6: the decomposition's ledger, less what the mixture leaves out and what fills no step."""
        planned = self._plan.ledger
        taken = sum(bucket.taken for bucket in self._buckets)
        served = sum(self.mixture.values())
        unserved = {"unselected": planned.tokens_out - taken, "leftover": taken - served}
        whole = replace(planned, tokens_out=served, dropped={**planned.dropped, **unserved})
        return self._less_skipped(whole, computed_tokens)
