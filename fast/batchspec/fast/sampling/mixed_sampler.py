"""The sampler that mixes sources by tokens."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from fractions import Fraction
from functools import cache, partial
from itertools import chain, pairwise
from math import isqrt

import numpy as np

from batchspec.fast.core.lengths import length_bytes, offsets_of
from batchspec.fast.core.rows import Rows, take_rows
from batchspec.fast.core.trees import (
    Trees,
    computed_tokens,
    flat_trees,
    join_trees,
    read_documents,
    shares_anything,
)
from batchspec.fast.kernels import Ints
from batchspec.fast.planning.bundles import Bundles, bundles_of, count_documents
from batchspec.fast.planning.packing import refuse_overlong
from batchspec.fast.planning.stored import PlanCache
from batchspec.fast.sampling.inputs import LengthsOrStore, SourceLengths, shards_of
from batchspec.fast.sampling.passes import Progress, least_passes
from batchspec.fast.sampling.phases import PhaseRows
from batchspec.fast.sampling.source_rows import SourcePlans, SourceRows, plan_sources
from batchspec.spec import Ledger, SourceUsage, mixing
from batchspec.spec.options.mixing import (
    MixedOptions,
    Phase,
    Source,
    StagedWeights,
    read_max_passes,
    read_sources,
)
from batchspec.spec.options.packing import Overlong, TruncationMode
from batchspec.spec.options.shards import Shards, check_no_trees
from batchspec.spec.sampler import SingleRunSampler
from batchspec.spec.states import SourceIdentity, digest_of, with_shards
from batchspec.spec.strategies import StrategyName
from batchspec.spec.trees import check_packing

_ROWS_WALKED_AT_ONCE = (
    2**20
)  # A run of fewer is walked before it is refused, so the refusal has its exact passes.


def _identify(name: str, given: object, lengths: SourceLengths) -> SourceIdentity:
    """MIX-8."""
    if not isinstance(given, Trees) or not given.shared.any():
        return SourceIdentity(name, len(lengths), lengths.digest())
    arrays = [lengths.read(), given.order, given.shared]
    return SourceIdentity(name, len(lengths), digest_of(chain.from_iterable(map(length_bytes, arrays))))


def _bundle(
    sources: Mapping[str, object], lengths: Mapping[str, SourceLengths], max_length: int
) -> Bundles | None:
    """SHARE-6: None unless some source has trees."""
    if not any(map(shares_anything, sources.values())):
        return None
    parts = [
        given if isinstance(given, Trees) else flat_trees(lengths[name].read())
        for name, given in sources.items()
    ]
    return bundles_of(join_trees(parts), max_length)


@cache
def _dealt(count: int) -> Ints:
    """MIX-13: for each place in a step, the rank by cost of the row that stands there."""
    hands = np.arange(count).reshape(1, count)
    while (size := hands.shape[1]) > 1:
        factor = next((factor for factor in range(2, isqrt(size) + 1) if size % factor == 0), size)
        turns = hands.reshape(len(hands), -1, factor).copy()
        turns[:, 1::2] = turns[:, 1::2, ::-1]
        hands = turns.transpose(0, 2, 1).reshape(-1, size // factor)
    return hands.ravel()


class MixedSampler(SingleRunSampler[Rows]):
    """Serves packed rows from several sources, each with its share of the real tokens after every step.

    No source is ever more than ``2 * max_length`` tokens from its share. Each source is packed alone, and every
    pass over it has a fresh order. The whole run is one epoch, and `set_epoch` refuses any other.

    The run is walked once when the sampler is made, in time that grows with its rows and its sources. From then
    on, any step is a short walk from a bookmark. It loads the state of any run that had the same steps so far, so
    later stages, sources at the end, `steps` and `skip` may change. Other arguments are as in `PackedSampler`.

    Args:
        sources: Each source's lengths, its `TokenStore.trees` or its store, by name. Documents are numbered through
            the sources in order, as in `TokenStore.concatenate`. A prefix that a row shares counts once in the weights.
        weights: Shares of the real tokens by name, in any scale, or a list of ``(first_step, shares)`` stages
            that begins at step 0. A name that is left out has weight 0. A stage may have a third part, such as
            ``{"max_length": 8192, "rows_per_step": 16}``, which holds until a later stage sets it again.
        max_length: The most tokens in a row, in the first stage.
        rows_per_step: The rows of an optimizer step on all ranks together, in the first stage.
        steps: The steps of the run, skipped ones included.
        strategy: By default ``"bfd_split"``, which divides long documents. Unless you name it, a `Feed` refuses
            to divide one that has a prompt.
        balanced: Order the rows of each step so that the ranks get like attention costs. No row changes its step.
        max_passes: Refuse a run that would make more passes than this over any source.
    """

    def __init__(
        self,
        sources: Mapping[str, LengthsOrStore | Trees],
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
        lengths = read_sources(sources, partial(SourceLengths, read=read_documents))
        options.mix([Source(name, len(given)) for name, given in lengths.items()], weights)
        super().__init__(options, rank, world_size, micro_batches, skip)
        self._strategy_is_named = strategy is not None
        self.identities = [_identify(name, sources[name], given) for name, given in lengths.items()]
        shards = shards_of(lengths.values(), options.shard_window, shard_sizes)
        if options.shard_window is not None:
            self.identities = with_shards(self.identities, shards)
        self._cache = PlanCache.of(*(given.identity for given in lengths.values())).under(options, shards)
        self._bundles = _bundle(sources, lengths, options.max_length)
        if self._bundles is not None:
            check_packing(options, has_images=False)
            check_no_trees(options.shard_window)
            mixing.check_rows_hold_trees(self._shapes)

        # The sources' documents, or their bundles, are numbered from these.
        self._firsts = offsets_of(np.array([source.documents for source in options.sources]))
        if self._bundles is not None:
            self._firsts = np.searchsorted(self._bundles.lowest, self._firsts)
            shards = [[count] for count in np.diff(self._firsts).tolist()]
        self._phases: list[PhaseRows] = []
        self._whole_passes: dict[int, Ledger] = {}  # By source, at the last length at which it is planned.
        for phase in options.phases():
            plans = self._plan(phase, lengths, shards)
            if limit is not None and not self._phases:
                self._refuse_surely_too_many(phase, plans, limit, max_passes)
            self._whole_passes |= zip(phase.sources, plans.ledgers)
            own = self._cache.under(phase.steps.start)
            self._phases.append(PhaseRows(phase, plans, self._firsts, shards, self._phases, options, own))
        if limit is not None:
            passes = dict(zip(options.names, (source.passes for source in self._progress(self.num_steps))))
            if beyond := {name: count for name, count in passes.items() if count > limit}:
                raise mixing.too_many_passes(beyond, max_passes)

    def _plan(self, phase: Phase, lengths: Mapping[str, SourceLengths], shards: Shards) -> SourceRows:
        """MIX-4, SHARE-6: the plans hold bundles in place of documents if any source has trees."""
        names, packing = self._options.names, phase.packing
        sources = {names[number]: lengths[names[number]] for number in phase.sources}
        own_shards = [shards[number] for number in phase.sources]

        def plan() -> SourcePlans:
            documents = {name: source.read() for name, source in sources.items()}
            if self._bundles is None:
                return plan_sources(documents, own_shards, packing)
            for name, given in documents.items():
                refuse_overlong([given], packing, where=f"source {name!r}")  # So that it names a document.
            sizes = np.split(self._bundles.sizes, self._firsts[1:-1])
            plans = plan_sources(
                {names[number]: sizes[number] for number in phase.sources}, own_shards, packing
            )
            return plans._replace(ledgers=list(map(count_documents, plans.ledgers, documents.values())))

        identities = [source.identity if self._bundles is None else None for source in sources.values()]
        plans = PlanCache.of(*identities).under(packing, own_shards).record(SourcePlans, plan)
        return SourceRows(plans, packing.max_length)

    def _refuse_surely_too_many(
        self, phase: Phase, plans: SourceRows, limit: Fraction, max_passes: object
    ) -> None:
        """MIX-7, before the walk."""
        if len(phase.steps) * max(stage.rows_per_step for stage in phase.stages) > _ROWS_WALKED_AT_ONCE:
            passes, number = max(zip(least_passes(phase, plans), phase.sources))
            if passes > limit:
                raise mixing.surely_too_many_passes(self._options.names[number], passes, max_passes)

    def _phase_of(self, step: int) -> PhaseRows:
        return self._phases[bisect_right(self._phases, step, key=lambda phase: phase.steps.start) - 1]

    def _share(self, step: int, part: int, parts: int) -> Rows:
        phase, size = self._phase_of(step), self.shape_at(step).rows_per_step
        places = slice(part * size // parts, (part + 1) * size // parts)
        if self._options.balanced:
            rows = phase.rows_at(step, slice(size))
            costs = np.add.reduceat(rows.lengths**2, rows.offsets[:-1])
            share = take_rows(rows, np.argsort(-costs, kind="stable")[_dealt(size)[places]])
        else:
            share = phase.rows_at(step, places)
        return share if self._bundles is None else self._bundles.expand(share)

    def _length_bytes(self) -> Iterator[bytes]:
        """A state of format 1 is from a run of one phase, in which every source is planned."""
        yield from length_bytes(self._phases[0].plans.lengths)
        if self._bundles is not None:
            yield from self._bundles.described()

    @property
    def serves_trees(self) -> bool:
        """Whether its rows share prefixes, so that a collator makes batches of trees."""
        return self._bundles is not None

    @property
    def most_pieces(self) -> int:
        """The most pieces in a row of its plans."""
        return max(phase.most_pieces() for phase in self._phases)

    def divided_unasked(self) -> Ints:
        """MIX-11: the documents that become several pieces, unless the user named the strategy."""
        if self._strategy_is_named:
            return np.empty(0, np.int64)
        too_long = self._cache.value(
            "too long", lambda: np.unique(np.concatenate([phase.too_long() for phase in self._phases]))
        )
        return too_long if self._bundles is None else self._bundles.lowest[too_long]

    def _progress(self, steps: int) -> list[Progress]:
        return self._phase_of(max(0, steps - 1)).progress(steps)

    def usage(self, steps: int | None = None) -> dict[str, SourceUsage]:
        """Each source's running totals on all ranks together, before step `steps`. By default, after all.

        A skipped step counts here, since its rows keep their place in their pass.
        """
        usage = {}
        progress = self._progress(self._check_steps_done(steps))
        for number, (name, source) in enumerate(zip(self._options.names, progress)):
            whole = self._whole_passes[number]
            unused = whole.tokens_in - whole.dropped.get("shared_prompt", 0) - source.in_first_pass
            usage[name] = SourceUsage(source.tokens, float(source.passes), whole.tokens_in, unused)
        return usage

    @property
    def ledger(self) -> Ledger:
        """Where the tokens go in the run, on all ranks together. A source counts once for each pass it begins."""
        planned, served = Ledger(), 0
        for number, source in enumerate(self._progress(self.num_steps)):
            planned += source.begun if source.tokens else self._whole_passes[number]
            served += source.tokens
        ends = pairwise([*(shape.first_step for shape in self._shapes), self.num_steps])
        whole = replace(
            planned,
            tokens_out=served,
            padding=sum((end - first) * self._places_in(first) for first, end in ends) - served,
            dropped={**planned.dropped, "unselected": planned.tokens_out - served},
        )
        return self._less_skipped(whole, computed_tokens)
