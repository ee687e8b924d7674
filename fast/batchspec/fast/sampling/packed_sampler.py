"""The sampler of packed rows."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from batchspec.fast.core.lengths import length_bytes, narrowest, offsets_of, read_lengths
from batchspec.fast.core.randomness import hash_words, shuffled, shuffled_in_windows
from batchspec.fast.core.rows import Rows, sound_rows, spread_rows, take_or_fill, take_rows
from batchspec.fast.core.trees import Trees, computed_tokens, read_documents
from batchspec.fast.kernels import Array, Ints
from batchspec.fast.kernels.randomness import shuffle_in_groups
from batchspec.fast.planning.bundles import bundles_of, count_documents
from batchspec.fast.planning.packing import plan_rows, refuse_overlong
from batchspec.fast.planning.placing import stable_order
from batchspec.fast.planning.stored import PlanCache
from batchspec.fast.sampling.inputs import LengthsOrStore, SourceLengths, shards_of
from batchspec.spec import Ledger, faults, mixing
from batchspec.spec.options.packing import Overlong, PackedOptions, TruncationMode, check_cut, named_cut
from batchspec.spec.options.shards import check_no_trees
from batchspec.spec.sampler import DOCUMENTS, ROWS, SHARDS, Sampler
from batchspec.spec.states import SourceIdentity, with_shards
from batchspec.spec.strategies import StrategyName
from batchspec.spec.trees import check_packing


class _PackedPlan(NamedTuple):
    """All that grows with the corpus. With no window, the corpus is one shard.

    Attributes:
        offsets: With `documents`, `starts` and `lengths`, the rows, as in `Rows`.
        keys: Each document's key. Documents of one shard that have equal keys can stand in for each other.
        by_key: The documents, group after group.
        places: Each document's place in `by_key`.
        bounds: Where each group begins, and where the last one ends.
        words: Each group's key.
        shard_rows: The number of rows of each shard.
        ledger: Where the tokens go.
    """

    offsets: Ints
    documents: Array
    starts: Array
    lengths: Array
    keys: Array
    by_key: Array
    places: Array
    bounds: Ints
    words: Ints
    shard_rows: Ints
    ledger: Ledger


def _plan_shards(
    lengths: Ints, images: Ints | None, shard_sizes: list[int], options: PackedOptions, narrow: bool
) -> _PackedPlan:
    """STEP-5, STEP-6, STEP-14. `narrow` takes time to make the plan smaller."""
    refuse_overlong([lengths], options)
    parts, ledger, pieces = [], Ledger(), 0
    for first, end in pairwise(offsets_of(np.array(shard_sizes)).tolist()):
        keys, counts = lengths[first:end], None if images is None else images[first:end]
        rows = plan_rows(keys, options, counts)
        rows.documents += first
        part = [rows.documents, rows.starts, rows.lengths]
        part = list(map(narrowest, part)) if narrow else part
        offsets, ledger, pieces = rows.offsets[:-1] + pieces, ledger + rows.ledger, pieces + len(rows.lengths)
        del rows
        if counts is not None and options.max_images is not None:
            keys = keys * (options.max_images + 1) + counts
        by_key = stable_order(keys)
        places = np.empty_like(by_key)
        places[by_key] = np.arange(first, end)
        begins = np.flatnonzero(np.diff(keys[by_key], prepend=-1))
        words = keys[by_key[begins]]
        by_key += first
        part += map(narrowest, [keys, by_key, places]) if narrow else [keys.copy(), by_key, places]
        parts.append([offsets, *part, begins + first, words, np.array([len(offsets)])])
    joined = [arrays[0] if len(arrays) == 1 else np.concatenate(arrays) for arrays in zip(*parts)]
    plan = _PackedPlan._make([*joined, ledger])
    return plan._replace(offsets=np.append(plan.offsets, pieces), bounds=np.append(plan.bounds, len(lengths)))


class PackedSampler(Sampler[Rows, PackedOptions]):
    """Serves packed rows by step, straight from a `TokenStore`, with nothing rewritten.

    It plans once. Each epoch has a fresh order, and documents of equal length trade places, so that other
    documents share a row. Arguments not listed here are as in `plan_packing` and `DDSampler`.

    Args:
        lengths: Each document's number of tokens. Given `TokenStore.trees` instead, it packs trees: a row then
            counts a prefix once, however many of its documents begin with it. Given a store that ``batchspec
            tokenize`` wrote, it keeps the plan in the cache, and other ranks and later runs map it.
        max_length: The most tokens in a row.
        rows_per_step: The rows of an optimizer step, on all ranks together.
        strategy: By default ``"bfd"``, which keeps the start of a long document. Unless you name this,
            `truncation_mode` or `overlong`, a cut of more than a tenth of the tokens is refused.
        evaluation: Serve every row once, unshuffled, and fill the last step with empty rows.
        balanced: Put rows of like attention cost in a step, so that no rank waits for another.
        drop_last: Leave out the rows that do not fill a last step, and count them as ``leftover``. By default
            they make a short step, in which they are spread evenly among empty rows.
    """

    _sorted_epoch: int | None = None

    def __init__(
        self,
        lengths: LengthsOrStore | Trees,
        max_length: int,
        rows_per_step: int,
        *,
        strategy: StrategyName | None = None,
        truncation_mode: TruncationMode | None = None,
        overlong: Overlong | None = None,
        segment_multiple: int | None = None,
        images: Iterable[int] | None = None,
        max_images: int | None = None,
        evaluation: bool = False,
        balanced: bool = False,
        drop_last: bool = False,
        shard_window: int | None = None,
        shard_sizes: Iterable[int] | None = None,
        skip: Iterable[int] = (),
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
        micro_batches: int = 1,
    ) -> None:
        named = named_cut(strategy, truncation_mode, overlong)
        options = PackedOptions(
            max_length=max_length,
            rows_per_step=rows_per_step,
            segment_multiple=segment_multiple,
            max_images=max_images,
            evaluation=evaluation,
            balanced=balanced,
            drop_last=drop_last,
            shard_window=shard_window,
            seed=seed,
            **named,
        )
        super().__init__(options, rank, world_size, micro_batches, skip)
        self._check_rows_per_step(options.rows_per_step)
        self.evaluation = options.evaluation
        source = SourceLengths(lengths, read_documents)
        self._bundles = bundles = bundles_of(lengths, options.max_length)
        if bundles is not None:
            check_packing(options, images is not None)
            check_no_trees(options.shard_window)
            refuse_overlong([source.read()], options)  # So that a refusal names a document.
        packed = source if bundles is None else SourceLengths(bundles.sizes)
        counts = None if images is None else read_lengths(images)
        options.check_images(counts, len(packed))
        [shards] = shards_of([packed], options.shard_window, shard_sizes)

        cut = options.strategy, options.truncation_mode, options.overlong, options.segment_multiple
        self._cache = PlanCache.of(source.identity if images is None else None).under(
            options.max_length, cut, shards
        )
        is_stored = self._cache.key is not None
        self._plan = plan = self._cache.record(
            _PackedPlan, lambda: _plan_shards(packed.read(), counts, shards, options, narrow=is_stored)
        )
        self._rows = sound_rows(plan.offsets, plan.documents, plan.starts, plan.lengths)
        self._planned = plan.ledger if bundles is None else count_documents(plan.ledger, source.read())
        check_cut(self._planned, options.max_length, named)
        if is_stored:
            self.identities = [SourceIdentity(mixing.ONLY_SOURCE, None, source.digest())]
        if options.shard_window is not None:
            self.identities = with_shards(self.identities, [shards])

        size = options.rows_per_step
        self._full_steps = len(self._rows) // size
        self.num_steps = self._full_steps if drop_last else -(-len(self._rows) // size)
        if self.num_steps == 0:
            raise faults.too_few_rows(len(self._rows), size, self._planned.dropped)

    def _length_bytes(self) -> Iterator[bytes]:
        yield from length_bytes(self._plan.keys)
        if self._bundles is not None:
            yield from self._bundles.described()

    @property
    def serves_trees(self) -> bool:
        """Whether its rows share prefixes, so that a collator makes batches of trees."""
        return self._bundles is not None

    @property
    def most_pieces(self) -> int:
        """The most pieces in a row of its plan."""
        return self._cache.value("most pieces", lambda: int(np.diff(self._plan.offsets).max()))

    def _order(self, first: int, count: int) -> Ints:
        """The rows at these positions of the epoch, before any balancing."""
        options = self._options
        if options.evaluation:
            return np.arange(first, min(first + count, len(self._rows)))
        key = hash_words(options.seed, ROWS, self.epoch, 0)
        if options.shard_window is None:
            return shuffled(first, count, len(self._rows), key)
        places, shards_key = np.arange(first, first + count), hash_words(options.seed, SHARDS, self.epoch, 0)
        return shuffled_in_windows(places, self._plan.shard_rows, options.shard_window, shards_key, key)

    def _by_cost(self) -> Ints:
        options = self._options
        count = (self.num_steps if options.evaluation else self._full_steps) * options.rows_per_step

        def sort() -> Ints:
            served = self._order(0, count)
            costs = np.add.reduceat(np.square(self._plan.lengths, dtype=np.int64), self._plan.offsets[:-1])
            return served[np.argsort(-costs[served], kind="stable")]

        if self._sorted_epoch != self.epoch:
            order = None if options.evaluation else (options.seed, self.epoch)
            self._sorted_epoch, self._sorted = (
                self.epoch,
                self._cache.under(order, count).value("by cost", sort),
            )
        return self._sorted

    def _part_of_step(self, step: int, part: int, parts: int) -> Rows:
        options = self._options
        if options.balanced and not options.evaluation:
            step = int(shuffled(step, 1, self._full_steps, hash_words(options.seed, ROWS, self.epoch, 1))[0])
        count = options.rows_per_step // parts
        first = (step * parts + part) * count
        chosen = self._by_cost()[first : first + count] if options.balanced else self._order(first, count)
        return take_or_fill(self._rows, chosen, count)

    def _part_of_short_step(self, part: int, parts: int) -> Rows:
        """STEP-9."""
        size = self._options.rows_per_step
        first = self._full_steps * size
        step = spread_rows(take_rows(self._rows, self._order(first, len(self._rows) - first)), size)
        return step[part * size // parts : (part + 1) * size // parts]

    def _share(self, step: int, part: int, parts: int) -> Rows:
        options = self._options
        if step != self._full_steps or options.evaluation:
            rows = self._part_of_step(step, part, parts)
        else:
            rows = self._part_of_short_step(part, parts)
        if not options.evaluation:
            plan, key = self._plan, hash_words(options.seed, DOCUMENTS, self.epoch)
            places = np.asarray(plan.places[rows.documents], np.int64)
            groups = np.searchsorted(plan.bounds, places, side="right") - 1
            shuffle_in_groups(groups, plan.bounds, plan.words, key, places)
            rows.documents = np.asarray(plan.by_key[places], np.int64)
        return rows if self._bundles is None else self._bundles.expand(rows)

    @property
    def ledger(self) -> Ledger:
        """Where the tokens go in the current epoch, on all ranks together. It counts documents as the plan does."""
        planned, rows = self._planned, self.num_steps * self._options.rows_per_step
        leftover = int(take_rows(self._rows, self._order(rows, max(0, len(self._rows) - rows))).lengths.sum())
        served = planned.tokens_out - leftover
        whole = replace(
            planned,
            tokens_out=served,
            padding=rows * self._options.max_length - served,
            dropped={**planned.dropped, "leftover": leftover},
        )
        return self._less_skipped(whole, computed_tokens)
