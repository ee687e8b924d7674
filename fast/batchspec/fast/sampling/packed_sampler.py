"""The sampler of packed rows."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from batchspec.fast.core.lengths import length_bytes, read_lengths
from batchspec.fast.core.randomness import hash_words, shuffled
from batchspec.fast.core.rows import Rows, spread_rows, take_or_fill, take_rows
from batchspec.fast.core.trees import Trees, computed_tokens, read_documents
from batchspec.fast.kernels import Ints
from batchspec.fast.kernels.randomness import shuffle_in_groups
from batchspec.fast.planning.bundles import bundles_of, count_documents
from batchspec.fast.planning.packing import plan_rows, refuse_overlong
from batchspec.fast.planning.placing import stable_order
from batchspec.spec import Ledger, faults
from batchspec.spec.options.packing import Overlong, PackedOptions, TruncationMode, check_cut, named_cut
from batchspec.spec.sampler import DOCUMENTS, ROWS, Sampler
from batchspec.spec.strategies import StrategyName
from batchspec.spec.trees import check_packing


class PackedSampler(Sampler[Rows, PackedOptions]):
    """Serves packed rows by step, straight from a `TokenStore`, with nothing rewritten.

    It plans once. Each epoch has a fresh order, and documents of equal length trade places, so that other
    documents share a row. Arguments not listed here are as in `plan_packing` and `DDSampler`.

    Args:
        lengths: Each document's number of tokens. Given `TokenStore.trees` instead, it packs trees: a row then
            counts a prefix once, however many of its documents begin with it.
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
        lengths: Iterable[int] | Trees,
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
            seed=seed,
            **named,
        )
        super().__init__(options, rank, world_size, micro_batches, skip)
        self._check_rows_per_step(options.rows_per_step)
        self.evaluation = options.evaluation
        checked = documents = read_documents(lengths)
        self._bundles = bundles_of(lengths, options.max_length)
        if self._bundles is not None:
            check_packing(options, images is not None)
            refuse_overlong([documents], options)  # So that a refusal names a document.
            checked = self._bundles.sizes
        counts = None if images is None else read_lengths(images)
        options.check_images(counts, len(checked))
        self._plan = plan_rows(checked, options, counts)
        self._plan.ledger = count_documents(self._plan.ledger, documents)
        check_cut(self._plan.ledger, options.max_length, named)
        size = options.rows_per_step
        self._full_steps = len(self._plan) // size
        self.num_steps = self._full_steps if drop_last else -(-len(self._plan) // size)
        if self.num_steps == 0:
            raise faults.too_few_rows(len(self._plan), size, self._plan.ledger.dropped)

        # Documents with equal keys can stand in for each other.
        self._keys = checked.copy()
        if counts is not None and options.max_images is not None:
            self._keys = checked * (options.max_images + 1) + counts
        self._by_key = stable_order(self._keys)
        self._places = np.empty_like(self._by_key)
        self._places[self._by_key] = np.arange(len(checked))
        firsts = np.flatnonzero(np.diff(self._keys[self._by_key], prepend=-1))
        self._bounds, self._words = np.append(firsts, len(checked)), self._keys[self._by_key[firsts]]

    def _length_bytes(self) -> Iterator[bytes]:
        yield from length_bytes(self._keys)
        if self._bundles is not None:
            yield from self._bundles.described()

    @property
    def serves_trees(self) -> bool:
        """Whether its rows share prefixes, so that a collator makes batches of trees."""
        return self._bundles is not None

    @property
    def most_pieces(self) -> int:
        """The most pieces in a row of its plan."""
        return int(np.diff(self._plan.offsets).max())

    def _order(self, first: int, count: int) -> Ints:
        """The rows at these positions of the epoch, before any balancing."""
        if self._options.evaluation:
            return np.arange(first, min(first + count, len(self._plan)))
        return shuffled(first, count, len(self._plan), hash_words(self._options.seed, ROWS, self.epoch, 0))

    def _by_cost(self) -> Ints:
        if self._sorted_epoch != self.epoch:
            steps = self.num_steps if self._options.evaluation else self._full_steps
            served = self._order(0, steps * self._options.rows_per_step)
            costs = np.add.reduceat(self._plan.lengths**2, self._plan.offsets[:-1])
            self._sorted_epoch, self._sorted = self.epoch, served[np.argsort(-costs[served], kind="stable")]
        return self._sorted

    def _part_of_step(self, step: int, part: int, parts: int) -> Rows:
        options = self._options
        if options.balanced and not options.evaluation:
            step = int(shuffled(step, 1, self._full_steps, hash_words(options.seed, ROWS, self.epoch, 1))[0])
        count = options.rows_per_step // parts
        first = (step * parts + part) * count
        chosen = self._by_cost()[first : first + count] if options.balanced else self._order(first, count)
        return take_or_fill(self._plan, chosen, count)

    def _part_of_short_step(self, part: int, parts: int) -> Rows:
        """STEP-9."""
        size = self._options.rows_per_step
        first = self._full_steps * size
        step = spread_rows(take_rows(self._plan, self._order(first, len(self._plan) - first)), size)
        return step[part * size // parts : (part + 1) * size // parts]

    def _share(self, step: int, part: int, parts: int) -> Rows:
        options = self._options
        if step != self._full_steps or options.evaluation:
            rows = self._part_of_step(step, part, parts)
        else:
            rows = self._part_of_short_step(part, parts)
        if not options.evaluation:
            places = self._places[rows.documents]
            groups = np.searchsorted(self._bounds, places, side="right") - 1
            shuffle_in_groups(
                groups, self._bounds, self._words, hash_words(options.seed, DOCUMENTS, self.epoch), places
            )
            rows.documents = self._by_key[places]
        return rows if self._bundles is None else self._bundles.expand(rows)

    @property
    def ledger(self) -> Ledger:
        """Where the tokens go in the current epoch, on all ranks together. It counts documents as the plan does."""
        planned, rows = self._plan.ledger, self.num_steps * self._options.rows_per_step
        leftover = int(take_rows(self._plan, self._order(rows, max(0, len(self._plan) - rows))).lengths.sum())
        served = planned.tokens_out - leftover
        whole = replace(
            planned,
            tokens_out=served,
            padding=rows * self._options.max_length - served,
            dropped={**planned.dropped, "leftover": leftover},
        )
        return self._less_skipped(whole, computed_tokens)
