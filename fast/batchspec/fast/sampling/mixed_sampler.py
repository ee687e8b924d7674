"""The sampler that mixes sources by tokens."""

from collections.abc import Iterable, Iterator, Mapping
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from batchspec.fast.core.lengths import length_bytes
from batchspec.fast.core.randomness import hash_words
from batchspec.fast.core.rows import Rows
from batchspec.fast.core.trees import Trees, flat_trees, join_trees, read_documents, shares_anything
from batchspec.fast.kernels import Ints
from batchspec.fast.kernels.mixing import find_rows, mix
from batchspec.fast.planning.bundles import Bundles, bundles_of, count_documents
from batchspec.fast.planning.packing import refuse_overlong
from batchspec.fast.sampling.source_rows import SourceRows
from batchspec.spec import Ledger, SourceUsage, mixing
from batchspec.spec.options.mixing import (
    MixedOptions,
    Source,
    StagedWeights,
    read_max_passes,
    read_sources,
    weight_unit,
)
from batchspec.spec.options.packing import Overlong, TruncationMode
from batchspec.spec.sampler import SOURCE_DOCUMENTS, SOURCE_ROWS, SingleRunSampler
from batchspec.spec.strategies import StrategyName
from batchspec.spec.trees import check_packing

_BOOKMARKS = 2**17  # The most bookmarks, times the sources.
_ROWS_BETWEEN_BOOKMARKS = 2048  # At least.
_MOST_READ_AHEAD = 256  # The rows of a source that are shuffled together.


class _Position(NamedTuple):
    """The run after some steps.

    Attributes:
        steps: How many.
        state: Three rows, with each source's turns, tokens and lag.
        served: Two rows, with the source and the turn of each row of the last step.
    """

    steps: int
    state: Ints
    served: Ints


def _pack_sources(
    sources: Mapping[str, object], lengths: Mapping[str, Ints], options: MixedOptions
) -> tuple[Bundles | None, SourceRows]:
    """MIX-4, SHARE-6: the plans hold bundles in place of documents if any source has trees."""
    bundles = None
    if any(map(shares_anything, sources.values())):
        parts = [
            given if isinstance(given, Trees) else flat_trees(lengths[name])
            for name, given in sources.items()
        ]
        bundles = bundles_of(join_trees(parts), options.max_length)
    if bundles is None:
        return None, SourceRows(lengths, options)

    check_packing(options, has_images=False)
    for name, documents in lengths.items():
        refuse_overlong([documents], options, where=f"source {name!r}")  # So that a refusal names a document.
    ends = np.searchsorted(bundles.lowest, np.cumsum([len(documents) for documents in lengths.values()]))
    plans = SourceRows(dict(zip(lengths, np.split(bundles.sizes, ends[:-1]))), options)
    plans.ledgers = list(map(count_documents, plans.ledgers, lengths.values()))
    return bundles, plans


class MixedSampler(SingleRunSampler[Rows]):
    """Serves packed rows from several sources, each with its share of the real tokens after every step.

    No source is ever more than ``2 * max_length`` tokens from its share. Each source is packed alone, and every
    pass over it has a fresh order. The whole run is one epoch, and `set_epoch` refuses any other.

    The run is walked once when the sampler is made, in time that grows with its rows and its sources. From then
    on, any step is a short walk from a bookmark. Arguments not listed here are as in `PackedSampler`.

    Args:
        sources: Each source's lengths, or its `TokenStore.trees`, by name. Documents are numbered through the
            sources in order, as in `TokenStore.concatenate`. A prefix that a row shares counts once in the weights.
        weights: Shares of the real tokens by name, in any scale, or a list of ``(first_step, shares)`` stages
            that begins at step 0. A name that is left out has weight 0.
        max_length: The most tokens in a row.
        rows_per_step: The rows of an optimizer step, on all ranks together.
        steps: The optimizer steps of the run.
        strategy: By default ``"bfd_split"``, which divides long documents. Unless you name it, a `Feed` refuses
            to divide one that has a prompt.
        max_passes: Refuse a run that would make more passes than this over any source.
    """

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
        self._strategy_is_named = strategy is not None
        lengths = read_sources(sources, read_documents)
        options.mix([Source(name, len(given)) for name, given in lengths.items()], weights)
        self._bundles, self._plans = _pack_sources(sources, lengths, options)
        self._keys = hash_words(options.seed, SOURCE_ROWS), hash_words(options.seed, SOURCE_DOCUMENTS)
        self._first_steps = np.array([*(stage.first_step for stage in options.stages), options.steps])
        self._weights = np.array([stage.weights for stage in options.stages])
        self._walk_the_run()
        if limit is not None:
            used = zip(self.usage().items(), self._plans.ledgers)
            passes = {name: Fraction(usage.tokens, ledger.tokens_out) for (name, usage), ledger in used}
            if beyond := {name: count for name, count in passes.items() if count > limit}:
                raise mixing.too_many_passes(beyond, max_passes)

    def _walk_the_run(self) -> None:
        """Check the bound, and leave a bookmark at every `_interval` steps and at the end."""
        sources = len(self._options.sources)
        self._interval = max(
            -(-_ROWS_BETWEEN_BOOKMARKS // self._options.rows_per_step),
            -(-self.num_steps * sources // _BOOKMARKS),
        )
        firsts = range(0, self.num_steps, self._interval)
        self._bookmarks = np.zeros((len(firsts) + 1, 3, sources), np.int64)
        for number, first in enumerate(firsts):
            end = min(first + self._interval, self.num_steps)
            self._latest = self._walk(self._bookmarks[number], first, end)
            self._bookmarks[number + 1] = self._latest.state

    def _walk(self, state: Ints, first: int, end: int) -> _Position:
        options, plans = self._options, self._plans
        state, served = state.copy(), np.empty((2, options.rows_per_step), np.int64)
        sources = len(options.sources)
        ahead = min(_MOST_READ_AHEAD, 1 + (end - first) * options.rows_per_step // (4 * sources))
        work = (
            np.zeros((3, sources), np.int64),
            np.empty((sources, ahead), np.int64),
            np.empty(ahead, np.uint64),
            np.empty(ahead, np.int64),
        )
        step, source = mix(
            (first, end),
            (options.rows_per_step, options.max_length, weight_unit(options.max_length)),
            (self._first_steps, self._weights),
            (plans.rows, plans.streamed_rows, plans.first_stored, plans.row_tokens),
            self._keys[0],
            state,
            work,
            served,
        )
        if step >= 0:
            raise mixing.out_of_bounds(options.names[source], step + 1, options.max_length)
        return _Position(end, state, served)

    def _after(self, steps: int) -> _Position:
        """Walk there from the last step that was served, or from a bookmark if that is nearer."""
        latest, bookmark = self._latest, max(0, steps - 1) // self._interval
        if latest.steps == steps:
            return latest
        if bookmark * self._interval <= latest.steps < steps:
            return self._walk(latest.state, latest.steps, steps)
        return self._walk(self._bookmarks[bookmark], bookmark * self._interval, steps)

    def _share(self, step: int, part: int, parts: int) -> Rows:
        self._latest = position = self._after(step + 1)
        count = self._options.rows_per_step // parts
        sources, turns = position.served[:, part * count : (part + 1) * count]
        rows, trades = np.empty(count, np.int64), np.empty(count, np.uint64)
        find_rows(sources, turns, self._plans.rows, self._keys, rows, trades)
        share = self._plans.take(sources, rows, trades)
        return share if self._bundles is None else self._bundles.expand(share)

    def _length_bytes(self) -> Iterator[bytes]:
        yield from length_bytes(self._plans.lengths)
        if self._bundles is not None:
            yield from self._bundles.described()

    @property
    def serves_trees(self) -> bool:
        """Whether its rows share prefixes, so that a collator makes batches of trees."""
        return self._bundles is not None

    def divided_unasked(self) -> Ints:
        """MIX-11: the documents that become several pieces, unless the user named the strategy."""
        if self._strategy_is_named:
            return np.empty(0, np.int64)
        too_long = np.flatnonzero(self._plans.lengths > self.max_length)
        return too_long if self._bundles is None else self._bundles.lowest[too_long]

    def usage(self, steps: int | None = None) -> dict[str, SourceUsage]:
        """Each source's running totals on all ranks together, after this many steps. By default, after all."""
        steps = self._check_steps_done(steps)
        _, served, _ = self._bookmarks[-1] if steps == self.num_steps else self._after(steps).state
        return {
            name: SourceUsage(
                tokens=tokens,
                passes=tokens / ledger.tokens_out,
                available=ledger.tokens_in,
                unused=ledger.tokens_in
                - ledger.dropped.get("shared_prompt", 0)
                - min(tokens, ledger.tokens_out),
            )
            for name, tokens, ledger in zip(self._options.names, served.tolist(), self._plans.ledgers)
        }

    @property
    def ledger(self) -> Ledger:
        """Where the tokens go in the run, on all ranks together. A source counts once for each pass it begins."""
        total = Ledger()
        for usage, planned in zip(self.usage().values(), self._plans.ledgers):
            passes = max(1, -(-usage.tokens // planned.tokens_out))
            dropped = {reason: passes * tokens for reason, tokens in planned.dropped.items()}
            total += Ledger(
                tokens_in=passes * planned.tokens_in,
                tokens_out=usage.tokens,
                dropped={**dropped, "unselected": passes * planned.tokens_out - usage.tokens},
                documents_in=passes * planned.documents_in,
                documents_cut=passes * planned.documents_cut,
                documents_split=passes * planned.documents_split,
                documents_dropped=passes * planned.documents_dropped,
            )
        places = self.num_steps * self._options.rows_per_step * self.max_length
        return total + Ledger(padding=places - total.tokens_out)
