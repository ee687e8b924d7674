"""The sampler that mixes sources by tokens."""

import math
import struct
from collections.abc import Iterable, Mapping
from dataclasses import replace
from fractions import Fraction

from batchspec.reference.packing.rows import Row, Rows, tokens_in
from batchspec.reference.packing.trees import Trees, bundles_of, computed_tokens, join_trees, read_trees
from batchspec.reference.sampling.packed_sampler import attention_cost
from batchspec.reference.sampling.sampler import ListSampler
from batchspec.reference.sampling.sources import PackedSource
from batchspec.spec import Ledger, Piece, SourceUsage, mixing
from batchspec.spec.options.mixing import (
    MixedOptions,
    Phase,
    Source,
    StagedWeights,
    read_max_passes,
    read_sources,
)
from batchspec.spec.options.packing import Overlong, TruncationMode
from batchspec.spec.options.shards import check_no_trees, read_shards
from batchspec.spec.sampler import SingleRunSampler
from batchspec.spec.states import SourceIdentity, digest_of, with_shards
from batchspec.spec.strategies import StrategyName
from batchspec.spec.trees import check_packing


class MixedSampler(SingleRunSampler[Rows], ListSampler[MixedOptions]):
    """Serves packed rows from several sources, each with its share of the real tokens after every step."""

    def __init__(
        self,
        sources: Mapping[str, Iterable[int] | Trees],
        weights: StagedWeights,
        max_length: int,
        rows_per_step: int,
        *,
        steps: int,
        strategy: StrategyName | None = None,
        truncation_mode: TruncationMode = "keep_start",
        overlong: Overlong = "cut",
        segment_multiple: int | None = None,
        balanced: bool = False,
        max_passes: float | None = None,
        shard_window: int | None = None,
        shard_sizes: Iterable[int] | None = None,
        skip: Iterable[int] = (),
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
        micro_batches: int = 1,
    ) -> None:
        options = MixedOptions(
            max_length=max_length,
            rows_per_step=rows_per_step,
            steps=steps,
            strategy="bfd_split" if strategy is None else strategy,
            truncation_mode=truncation_mode,
            overlong=overlong,
            segment_multiple=segment_multiple,
            balanced=balanced,
            shard_window=shard_window,
            seed=seed,
        )
        limit = read_max_passes(max_passes)
        trees = read_sources(sources, read_trees)
        options.mix([Source(name, len(given.lengths)) for name, given in trees.items()], weights)
        super().__init__(options, rank, world_size, micro_batches, skip)
        self.identities = [identify(name, given) for name, given in trees.items()]
        shards = read_shards(
            shard_sizes, options.shard_window, [source.documents for source in options.sources]
        )
        if options.shard_window is not None:
            self.identities = with_shards(self.identities, shards)
        self._bundles = bundles_of(join_trees(trees.values()), options.max_length)
        if self._bundles is not None:  # SHARE-6
            check_packing(options, has_images=False)
            check_no_trees(options.shard_window)
            mixing.check_rows_hold_trees(self._shapes)

        self._lengths = []
        self._sources: list[PackedSource] = []
        for number, (name, given) in enumerate(trees.items()):  # MIX-1
            bundles = bundles_of(given, options.max_length)
            sizes = given.lengths if bundles is None else bundles.sizes
            whole = [Piece(document, 0, size) for document, size in enumerate(sizes, len(self._lengths))]
            self._sources.append(PackedSource(name, number, whole, given.lengths, shards[number], options))
            self._lengths += sizes

        self._run: list[Rows] = []
        self._usages = [self._usage_now()]
        for phase in options.phases():
            self._mix(phase)

        if limit is not None:  # MIX-7
            passes = {source.name: source.count_passes() for source in self._sources}
            beyond = {name: count for name, count in passes.items() if count > limit}
            if beyond:
                raise mixing.too_many_passes(beyond, max_passes)

    def _mix(self, phase: Phase) -> None:
        """MIX-5, MIX-6, MIX-12: the steps that have one `max_length`. The lags begin at 0."""
        max_length = phase.packing.max_length
        for number in phase.sources:
            self._sources[number].plan(phase.packing)
        lags = dict.fromkeys(self._sources, Fraction(0))
        for step in phase.steps:
            stage = [stage for stage in phase.stages if stage.first_step <= step][-1]  # MIX-3
            shares = {
                source: Fraction(weight, sum(stage.weights))
                for source, weight in zip(self._sources, stage.weights)
                if weight > 0
            }
            rows = []
            for _ in range(stage.rows_per_step):
                chosen = most_urgent(shares, lags, max_length)
                rows.append(chosen.next_row())
                for source, share in shares.items():
                    lags[source] += share * tokens_in(rows[-1:])
                lags[chosen] -= tokens_in(rows[-1:])
            for source, lag in lags.items():
                if abs(lag) > 2 * max_length:
                    raise mixing.out_of_bounds(source.name, step + 1, max_length)
            if self._options.balanced:
                rows = deal(sorted(rows, key=attention_cost, reverse=True))
            self._run.append(Rows(rows))
            self._usages.append(self._usage_now())

    def _list_steps(self, epoch: int) -> list[Rows]:
        return self._run

    def _usage_now(self) -> dict[str, SourceUsage]:
        return {source.name: source.usage() for source in self._sources}

    def usage(self, steps: int | None = None) -> dict[str, SourceUsage]:
        """MIX-9: each source's totals after this many steps. By default, after all."""
        return dict(self._usages[self._check_steps_done(steps)])

    @property
    def ledger(self) -> Ledger:
        """MIX-9: a source's plan counts once for each pass that it begins, and at least once."""
        planned = Ledger()
        for source in self._sources:
            for ledger in source.passes or [source.whole_pass]:
                planned += ledger
        served = sum(tokens_in(step) for step in self._run)
        whole = replace(
            planned,
            tokens_out=served,
            padding=sum(map(self._places_in, range(self.num_steps))) - served,
            dropped={**planned.dropped, "unselected": planned.tokens_out - served},
        )
        return self._less_skipped(whole, computed_tokens)


def identify(name: str, trees: Trees) -> SourceIdentity:
    """MIX-8."""
    numbers = trees.lengths + trees.order + trees.shared if any(trees.shared) else trees.lengths
    return SourceIdentity(
        name, len(trees.lengths), digest_of(struct.pack("<q", number) for number in numbers)
    )


def deal(rows: list[Row]) -> list[Row]:
    """MIX-13: deal the rows to a few hands, there and back, and then each hand in the same way."""
    if len(rows) == 1:
        return rows
    count = next(factor for factor in range(2, len(rows) + 1) if len(rows) % factor == 0)
    hands: list[list[Row]] = [[] for _ in range(count)]
    for number, row in enumerate(rows):
        turn, hand = divmod(number, count)
        hands[count - 1 - hand if turn % 2 else hand].append(row)
    return [row for hand in hands for row in deal(hand)]


def most_urgent(
    shares: dict[PackedSource, Fraction], lags: dict[PackedSource, Fraction], max_length: int
) -> PackedSource:
    """MIX-5: the source of the next row. `min` and `max` take the first of equals."""
    owed = [source for source in shares if lags[source] >= 0]
    if owed and all(lags[source] <= max_length for source in owed):
        return min(owed, key=lambda source: math.floor((max_length - lags[source]) / shares[source]))
    return max(shares, key=lambda source: lags[source] + shares[source] * max_length)
