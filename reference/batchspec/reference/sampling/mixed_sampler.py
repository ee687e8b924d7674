"""The sampler that mixes sources by tokens."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from fractions import Fraction

from batchspec.reference.packing.planning import admit
from batchspec.reference.packing.rows import Rows, tokens_in
from batchspec.reference.packing.trees import Trees, bundles_of, count_documents, join_trees, read_trees
from batchspec.reference.sampling.sampler import ListSampler
from batchspec.reference.sampling.sources import PackedSource
from batchspec.spec import Ledger, SourceUsage, mixing
from batchspec.spec.options.mixing import (
    MixedOptions,
    Source,
    StagedWeights,
    read_max_passes,
    read_sources,
)
from batchspec.spec.options.packing import Overlong, TruncationMode
from batchspec.spec.sampler import SingleRunSampler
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
        max_passes: float | None = None,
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
            seed=seed,
        )
        limit = read_max_passes(max_passes)
        super().__init__(options, rank, world_size, micro_batches)
        trees = read_sources(sources, read_trees)
        options.mix([Source(name, len(given.lengths)) for name, given in trees.items()], weights)
        self._bundles = bundles_of(join_trees(trees.values()), options.max_length)
        if self._bundles is not None:  # SHARE-6
            check_packing(options, has_images=False)

        self._lengths = []
        self._sources: list[PackedSource] = []
        for number, (name, given) in enumerate(trees.items()):  # MIX-1
            admit(given.lengths, options, where=f"source {name!r}")  # So that a refusal names the source.
            bundles = bundles_of(given, options.max_length)
            sizes = given.lengths if bundles is None else bundles.sizes
            source = PackedSource(name, number, len(self._lengths), sizes, options)
            source.plan.ledger = count_documents(source.plan.ledger, given.lengths)
            self._sources.append(source)
            self._lengths += sizes
        self._run = self._mix()

        if limit is not None:  # MIX-7
            passes = {source.name: self._passes(source, self.num_steps) for source in self._sources}
            beyond = {name: count for name, count in passes.items() if count > limit}
            if beyond:
                raise mixing.too_many_passes(beyond, max_passes)

    def _mix(self) -> list[Rows]:
        """MIX-5, MIX-6: every step of the run."""
        options = self._options
        queues = {source: source.rows() for source in self._sources}
        lags = dict.fromkeys(self._sources, Fraction(0))
        run = []
        for step in range(options.steps):
            shares = self._shares_at(step)
            rows = Rows()
            for _ in range(options.rows_per_step):
                chosen = most_urgent(shares, lags, options.max_length)
                row = next(queues[chosen])
                rows.append(row)
                for source, share in shares.items():
                    lags[source] += share * tokens_in([row])
                lags[chosen] -= tokens_in([row])
            for source, lag in lags.items():
                if abs(lag) > 2 * options.max_length:
                    raise mixing.out_of_bounds(source.name, step + 1, options.max_length)
            run.append(rows)
        return run

    def _shares_at(self, step: int) -> dict[PackedSource, Fraction]:
        """MIX-3: the shares above 0 in the last stage that has begun."""
        stage = [stage for stage in self._options.stages if stage.first_step <= step][-1]
        total = sum(stage.weights)
        return {
            source: Fraction(weight, total)
            for source, weight in zip(self._sources, stage.weights)
            if weight > 0
        }

    def _list_steps(self, epoch: int) -> list[Rows]:
        return self._run

    def _served(self, source: PackedSource, steps: int) -> int:
        """The source's tokens in the first `steps` steps."""
        pieces = [piece for step in self._run[:steps] for row in step for piece in row]
        return sum(piece.length for piece in pieces if piece.document in source.documents)

    def _passes(self, source: PackedSource, steps: int) -> Fraction:
        """MIX-7."""
        return Fraction(self._served(source, steps), tokens_in(source.plan))

    def usage(self, steps: int | None = None) -> dict[str, SourceUsage]:
        """MIX-9: each source's totals after this many steps. By default, after all."""
        steps = self._check_steps_done(steps)
        usage = {}
        for source in self._sources:
            tokens, available = self._served(source, steps), source.plan.ledger.tokens_in
            seen = min(tokens, tokens_in(source.plan)) + source.plan.ledger.dropped.get("shared_prompt", 0)
            usage[source.name] = SourceUsage(
                tokens=tokens,
                passes=float(self._passes(source, steps)),
                available=available,
                unused=available - seen,
            )
        return usage

    @property
    def ledger(self) -> Ledger:
        """MIX-9: a source's plan counts once for each pass that it begins, and at least once."""
        planned = Ledger()
        for source in self._sources:
            for _ in range(max(1, math.ceil(self._passes(source, self.num_steps)))):
                planned += source.plan.ledger
        rows = [row for step in self._run for row in step]
        served = tokens_in(rows)
        return replace(
            planned,
            tokens_out=served,
            padding=len(rows) * self._options.max_length - served,
            dropped={**planned.dropped, "unselected": planned.tokens_out - served},
        )


def most_urgent(
    shares: dict[PackedSource, Fraction], lags: dict[PackedSource, Fraction], max_length: int
) -> PackedSource:
    """MIX-5: the source of the next row. `min` and `max` take the first of equals."""
    owed = [source for source in shares if lags[source] >= 0]
    if owed and all(lags[source] <= max_length for source in owed):
        return min(owed, key=lambda source: math.floor((max_length - lags[source]) / shares[source]))
    return max(shares, key=lambda source: lags[source] + shares[source] * max_length)
