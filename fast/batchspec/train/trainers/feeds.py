"""Turning a trainer's settings and its training set into a feed of packed rows."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

from batchspec.fast import (
    Feed,
    MixedSampler,
    PackedSampler,
    SFTCollator,
    StreamSampler,
    TokenStore,
    VisionSFTCollator,
)
from batchspec.fast.datasets.windows import is_datasets_stream
from batchspec.fast.feed.sampled import trees_or_store
from batchspec.fast.feed.screening import ScreenedStore, refuse_overlong_examples, screen_store
from batchspec.fast.feed.streamed import ScreenedStream
from batchspec.fast.vision.collators import MeasuredExamples
from batchspec.spec import Ledger, OptionError
from batchspec.spec.options.collation import Policy
from batchspec.spec.options.mixing import MixedOptions, Source, StagedWeights
from batchspec.spec.options.packing import PackingOptions, named_cut
from batchspec.spec.sampler import steps_spanned
from batchspec.spec.streams import WINDOW
from batchspec.train.trainers.columns import (
    JudgedStream,
    TrainerData,
    column_judge,
    require_length,
    store_of,
    without_spent_masks,
)
from batchspec.train.trainers.mixtures import (
    first_rows_per_step,
    judge_mixture,
    note_unused_sources,
    screened_lengths,
    sources_of,
)
from batchspec.train.trainers.overrides.setup import loading_options
from batchspec.train.trainers.screening import screen_images
from batchspec.train.trainers.takeover import Takeover, global_batch_size, refuse_unequal_ranks, sharding_of


class BuiltFeed(NamedTuple):
    """A feed, and what is known of its data.

    Attributes:
        feed: The training batches.
        examples: What tells this run's data from another's.
        screened: The counts of the examples that were judged before the feed got them.
        foreseen: The counts of all that can be known at the call.
    """

    feed: Feed
    examples: TrainerData
    screened: Ledger
    foreseen: Ledger


@dataclass(frozen=True)
class FeedBuilder:
    """Turns a trainer's settings and its kind of training set into a feed. `packing` has the longest rows."""

    takeover: Takeover
    collator: SFTCollator | VisionSFTCollator
    packing: PackingOptions
    untrainable: Policy
    balanced: bool
    share: bool | None
    skip: tuple[int, ...]
    fixed_shape: bool
    shard_window: int | None

    def of_data_set(self) -> BuiltFeed:
        trainer = self.takeover.trainer
        examples = require_length(trainer.train_dataset)
        store: TokenStore | MeasuredExamples
        if isinstance(self.collator, VisionSFTCollator):
            store, screened = screen_images(examples, self.collator, self.packing, self.untrainable)
        else:
            store, screened = self._screen(store_of(trainer, examples), "the training set", self.packing)
            examples = store
        sampler = PackedSampler(
            trees_or_store(store, self.share) if isinstance(store, TokenStore) else store.lengths,
            segment_multiple=self.packing.segment_multiple,
            images=getattr(store, "images", None),
            balanced=self.balanced,
            shard_window=self.shard_window,
            skip=self.skip,
            drop_last=trainer.args.dataloader_drop_last,
            **self._sampling(),
            **self._cut(),
        )
        return BuiltFeed(self._feed(store, sampler), examples, screened, sampler.ledger + screened)

    def of_sources(self, weights: StagedWeights, first_length: int, max_passes: float | None) -> BuiltFeed:
        trainer = self.takeover.trainer
        judge_mixture(trainer, self.collator)
        stores, steps = sources_of(trainer), steps_spanned(trainer.args.max_steps, self.skip)
        first_shape: dict[str, Any] = {
            "max_length": first_length,
            "rows_per_step": first_rows_per_step(self.takeover, weights),
        }
        options = MixedOptions(steps=steps, **first_shape, **self._cut())
        options.mix([Source(name, len(store)) for name, store in stores.items()], weights)
        sources = {
            name: self._screen(stores[name], f"source {name!r}", replace(self.packing, max_length=length))
            for name, length in screened_lengths(options, self.untrainable).items()
        }
        lengths = {name: trees_or_store(source.store, self.share) for name, source in sources.items()}
        sampler = MixedSampler(
            lengths,
            weights,
            steps=steps,
            segment_multiple=self.packing.segment_multiple,
            balanced=self.balanced,
            shard_window=self.shard_window,
            max_passes=max_passes,
            skip=self.skip,
            **self._sampling() | first_shape,
            **self._cut(),
        )
        note_unused_sources(self.takeover, sampler)
        store = TokenStore.concatenate([source.store for source in sources.values()])
        screened = sum((source.ledger for source in sources.values()), Ledger())
        return BuiltFeed(self._feed(store, sampler), store, screened, sampler.ledger + screened)

    def of_stream(self, cut: dict[str, Any], window: int | None) -> BuiltFeed:
        trainer = self.takeover.trainer
        for name, is_given in (
            ("balanced", self.balanced),
            ("skip", self.skip),
            ("shard_window", self.shard_window),
        ):
            if is_given:
                raise OptionError(
                    f"{name} needs every length first, so it does not go with a stream. Leave it out."
                )
        sampler = StreamSampler(
            segment_multiple=self.packing.segment_multiple,
            drop_last=trainer.args.dataloader_drop_last,
            window=WINDOW if window is None else window,
            **self._sampling(),
            **cut,
        )
        examples: Any = without_spent_masks(trainer, trainer.train_dataset)
        foreseen = Ledger()
        if is_datasets_stream(examples):
            # It can start again, so its first step shows its faults at the call.
            trial = Feed(ScreenedStream(examples, self.untrainable), sampler, self.collator)
            next(trial.uncounted_steps())
            refuse_unequal_ranks(trainer, trial)
            foreseen = trial.ledger
        else:
            examples = JudgedStream(examples, column_judge(trainer, self.collator))
        return BuiltFeed(
            self._feed(ScreenedStream(examples, self.untrainable), sampler), examples, Ledger(), foreseen
        )

    def _screen(self, store: TokenStore, where: str, packing: PackingOptions) -> ScreenedStore:
        refuse_overlong_examples(store, packing, where)
        collator = cast(SFTCollator, self.collator.with_options())
        collator.gather_rows(store, [[]])  # Any batch checks the columns of the whole store.
        return screen_store(store, collator, packing, self.untrainable)

    def _sampling(self) -> dict[str, Any]:
        trainer = self.takeover.trainer
        size = {"max_length": self.packing.max_length, "rows_per_step": global_batch_size(trainer)}
        return {**size, "seed": self.takeover.seed, **sharding_of(trainer)}

    def _cut(self) -> dict[str, Any]:
        """All three are named to the sampler, since the call judges the cut together with the screening."""
        return named_cut(self.packing.strategy, self.packing.truncation_mode, self.packing.overlong)

    def _feed(self, data: Any, sampler: PackedSampler | MixedSampler | StreamSampler) -> Feed:
        trainer = self.takeover.trainer
        collator = self.collator
        if getattr(sampler, "serves_trees", False):  # A router finds their padding in another way.
            collator = collator.with_options(segment_multiple=None)
        return Feed(
            data,
            sampler,
            collator,
            device=trainer.args.device,
            fixed_shape=self.fixed_shape,
            **loading_options(trainer),
        )
