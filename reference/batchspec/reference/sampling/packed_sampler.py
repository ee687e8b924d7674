"""The sampler of packed rows."""

from collections.abc import Iterable
from dataclasses import replace

from batchspec.reference.packing.planning import admit
from batchspec.reference.packing.rows import Row, Rows, read_lengths, tokens_in
from batchspec.reference.packing.trees import Trees, bundles_of, computed_tokens, count_documents, read_trees
from batchspec.reference.randomness import permutation
from batchspec.reference.sampling.sampler import ListSampler
from batchspec.reference.sampling.shards import plan_shards, shard_of_each, shuffled_rows
from batchspec.spec import Ledger, Piece, faults
from batchspec.spec.options.packing import Overlong, PackedOptions, TruncationMode, check_cut, named_cut
from batchspec.spec.options.shards import check_no_trees, read_shards
from batchspec.spec.sampler import DOCUMENTS, ROWS, SHARDS
from batchspec.spec.states import with_shards
from batchspec.spec.strategies import StrategyName
from batchspec.spec.trees import check_packing


class PackedSampler(ListSampler[PackedOptions]):
    """Serves the rows of one plan, step by step."""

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
        trees = read_trees(lengths)
        self._bundles = bundles_of(trees, options.max_length)
        lengths = trees.lengths
        if self._bundles is not None:  # SHARE-6
            check_packing(options, images is not None)
            check_no_trees(options.shard_window)
            admit(lengths, options)  # So that a refusal names a document.
            lengths = self._bundles.sizes
        images = None if images is None else read_lengths(images)
        options.check_images(images, len(lengths))
        [self._shards] = read_shards(shard_sizes, options.shard_window, [len(lengths)])
        admit(lengths, options)  # So that a refusal counts through all the shards.
        self._plan = plan_shards(lengths, self._shards, options, images)
        self._plan.ledger = count_documents(self._plan.ledger, trees.lengths)
        check_cut(self._plan.ledger, options.max_length, named)

        # STEP-6: documents with equal keys can stand in for each other. STEP-4 takes the keys for the lengths.
        self._lengths = lengths
        if images is not None and options.max_images is not None:
            self._lengths = [
                length * (options.max_images + 1) + count for length, count in zip(lengths, images)
            ]

        if options.shard_window is not None:
            self.identities = with_shards(self.identities, [self._shards])

        self.num_steps, rows_left_over = divmod(len(self._plan), options.rows_per_step)  # STEP-5
        if rows_left_over > 0 and not options.drop_last:  # STEP-7, STEP-9
            self.num_steps += 1
        if self.num_steps == 0:
            raise faults.too_few_rows(len(self._plan), options.rows_per_step, self._plan.ledger.dropped)

    def _list_steps(self, epoch: int) -> list[Rows]:
        options, size = self._options, self._options.rows_per_step
        if options.evaluation:  # STEP-7
            rows = self._balance(self._plan.rows())
            return in_steps(rows + [[] for _ in range(-len(rows) % size)], size)

        rows = self._shuffled_rows(epoch)
        in_full_steps = len(rows) - len(rows) % size  # STEP-5
        steps = in_steps(self._balance(rows[:in_full_steps]), size)
        if options.balanced:  # STEP-8
            steps = [steps[step] for step in permutation(len(steps), options.seed, ROWS, epoch, 1)]
        if len(steps) < self.num_steps:
            steps.append(short_step(rows[in_full_steps:], size))
        return steps

    def _balance(self, rows: list[Row]) -> list[Row]:
        """STEP-8."""
        return sorted(rows, key=attention_cost, reverse=True) if self._options.balanced else rows

    def _shuffled_rows(self, epoch: int) -> list[Row]:
        """STEP-5, STEP-6: the plan's rows in a fresh order, with other documents in them."""
        stand_in, seed = self._stand_ins(epoch), self._options.seed
        keys = (seed, SHARDS, epoch, 0), (seed, ROWS, epoch, 0)
        return [
            [Piece(stand_in[piece.document], piece.start, piece.length) for piece in row]
            for row in shuffled_rows(self._plan, self._shards, self._options.shard_window, *keys)
        ]

    def _stand_ins(self, epoch: int) -> dict[int, int]:
        """STEP-6, STEP-14: the documents of each key trade places, within their shard."""
        stand_in, kinds = {}, list(zip(shard_of_each(self._shards), self._lengths))
        for shard, key in set(kinds):
            group = [document for document, kind in enumerate(kinds) if kind == (shard, key)]
            order = permutation(len(group), self._options.seed, DOCUMENTS, epoch, key)
            for document, place in zip(group, order):
                stand_in[document] = group[place]
        return stand_in

    @property
    def ledger(self) -> Ledger:
        """STEP-9: the plan's ledger, less any rows that this epoch leaves over."""
        planned = self._plan.ledger
        rows = [row for step in self._steps() for row in step]
        served = tokens_in(rows)
        whole = replace(
            planned,
            tokens_out=served,
            padding=len(rows) * self._options.max_length - served,
            dropped={**planned.dropped, "leftover": planned.tokens_out - served},
        )
        return self._less_skipped(whole, computed_tokens)


def in_steps(rows: list[Row], size: int) -> list[Rows]:
    return [Rows(rows[first : first + size]) for first in range(0, len(rows), size)]


def short_step(rows: list[Row], size: int) -> Rows:
    """STEP-9: the rows, at even distances among empty ones."""
    step = Rows([] for _ in range(size))
    for number, row in enumerate(rows):
        step[number * size // len(rows)] = row
    return step


def attention_cost(row: Row) -> int:
    """STEP-8."""
    return sum(piece.length**2 for piece in row)
