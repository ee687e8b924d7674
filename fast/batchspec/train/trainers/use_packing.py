"""Giving a trainer packed rows."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

from accelerate.utils import gather_object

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
from batchspec.fast.feed.feed import ranks_disagree
from batchspec.fast.feed.screening import ScreenedStore, screen_store
from batchspec.fast.feed.streamed import ScreenedStream
from batchspec.fast.planning.packer import packing_notices
from batchspec.fast.planning.packing import refuse_overlong
from batchspec.fast.vision.collators import MeasuredExamples
from batchspec.spec import Ledger, OptionError
from batchspec.spec.options.checks import check_choice
from batchspec.spec.options.collation import POLICIES, Policy, Weighting
from batchspec.spec.options.mixing import StagedWeights
from batchspec.spec.options.packing import Overlong, PackingOptions, TruncationMode, check_cut, named_cut
from batchspec.spec.strategies import StrategyName
from batchspec.spec.streams import WINDOW
from batchspec.train.model.attention import AttentionChoice
from batchspec.train.model.lengths import Extent
from batchspec.train.trainers.collators import keeps_the_end, sampled_collator
from batchspec.train.trainers.columns import (
    JudgedStream,
    TrainerData,
    column_judge,
    evaluation_sets,
    is_stream,
    require_length,
    store_of,
    without_spent_masks,
)
from batchspec.train.trainers.guard import ModelGuard
from batchspec.train.trainers.mixtures import judge_mixture, note_unused_sources, sources_of
from batchspec.train.trainers.overlong import LengthLimit
from batchspec.train.trainers.overrides.attaching import attach
from batchspec.train.trainers.overrides.setup import Evaluation, Setup, loading_options
from batchspec.train.trainers.screening import judge_data, judge_sampled, screen_images
from batchspec.train.trainers.takeover import AnyTrainer, Takeover, global_batch_size, sharding_of


def use_packing(
    trainer: AnyTrainer,
    max_length: int,
    *,
    strategy: StrategyName | None = None,
    truncation_mode: TruncationMode | None = None,
    overlong: Overlong | None = None,
    untrainable: Policy = "keep",
    balanced: bool = False,
    eval_packing: bool | None = None,
    pad_token_id: int | None = None,
    attention: AttentionChoice = "auto",
    weighting: Weighting | None = None,
    weights: StagedWeights | None = None,
    max_passes: float | None = None,
    window: int | None = None,
) -> AnyTrainer:
    """Make a ``Trainer`` or an ``SFTTrainer`` train on packed rows of its data set, and return it.

    The batch size then counts rows. Every row is trained on once an epoch, so the last step may be short. Each of the
    trainer's settings and columns that bears on training, and its collator, is applied or refused. A refusal leaves
    the trainer as it was. Arguments not listed here are as in `PackedSampler`.

    Args:
        trainer: A trainer with a tokenized training set or stream, or with images and the model's processor. An
            ``SFTConfig`` needs ``max_length=None``.
        overlong: ``"cut"``, ``"drop"`` or ``"error"``, for examples longer than `max_length`, in training and in
            evaluation. ``predict`` drops none: under ``"drop"`` it refuses them.
        untrainable: ``"keep"``, ``"drop"`` or ``"error"``, for examples with no target left.
        eval_packing: Whether evaluation is packed too. By default it is. Its loss is the same either way.
        pad_token_id: By default, the tokenizer's or the model's pad token, or else its end token.
        attention: ``"auto"`` calls `use_attention` where that is proved right for the model, and otherwise warns
            once. ``"model"`` leaves the model's attention alone.
        weighting: ``"example"`` makes the loss a mean over examples, and not over tokens. A column
            ``example_weight`` scales each example either way.
        weights: Mix sources by tokens for ``max_steps`` steps, as `MixedSampler` does. The training set is then a
            dict of data sets by name, or one data set with a column ``source``.
        max_passes: As in `MixedSampler`.
        window: For a stream, as in `StreamSampler`.
    """
    takeover = Takeover(trainer, "use_packing", mixed=weights is not None)
    cut = _chosen_cut(takeover, named_cut(strategy, truncation_mode, overlong))
    packing = PackingOptions(max_length, **cut)
    check_choice("untrainable", untrainable, POLICIES, "TRUNC-9")
    if max_passes is not None and weights is None:
        raise OptionError("max_passes limits a mixture. Pass weights too, or leave it out.", "MIX-7")
    if window is not None and not is_stream(trainer.train_dataset):
        raise OptionError(
            "window is for a stream. A data set with a length is packed whole, so leave it out."
        )
    packed = takeover.evaluates_packed(eval_packing, default=True)
    judge_sampled(takeover)
    collator = sampled_collator(takeover, pad_token_id, weighting, packing)
    judge_data(takeover, collator)

    if (collator.options.segment_multiple or 1) > 1:
        packing = replace(packing, segment_multiple=collator.options.segment_multiple)
    builder = _FeedBuilder(takeover, collator, packing, untrainable, balanced)
    if weights is not None:
        built = builder.of_sources(weights, max_passes)
    elif is_stream(trainer.train_dataset) and isinstance(collator, SFTCollator):
        built = builder.of_stream(cut, window)
    else:
        built = builder.of_data_set()
    check_cut(built.foreseen, max_length, cut)
    for notice in packing_notices(built.foreseen, packing, may_divide=isinstance(collator, SFTCollator)):
        takeover.notice(f"{notice} The log has the counts.")

    rows_in_one = 1
    if collator.options.padding_free:
        rows_in_one = max(trainer.args.per_device_train_batch_size, trainer.args.per_device_eval_batch_size)
    setup = Setup(
        feed=built.feed,
        collator=collator,
        evaluation=_evaluation(takeover, collator, packing, packed),
        guard=ModelGuard(attention, Extent(packing.max_length, packing.max_length * rows_in_one)),
        settings={
            "call": takeover.call,
            "max_length": packing.max_length,
            "global batch, in rows": global_batch_size(trainer),
        },
        examples=built.examples,
        screened=built.screened,
        mixed=takeover.mixed,
    )
    setup.guard.check_if_ready(trainer)
    if isinstance(collator, VisionSFTCollator) and trainer.args.ddp_find_unused_parameters is None:
        trainer.args.ddp_find_unused_parameters = True  # A row of text alone leaves the vision tower unused.
    attach(takeover, setup)
    return trainer


def _chosen_cut(takeover: Takeover, named: dict[str, Any]) -> dict[str, Any]:
    """What the user chose for long documents, in the call or in the trainer's configuration."""
    configured = {"truncation_mode": "keep_end"} if keeps_the_end(takeover) else {}
    if takeover.setting("packing_strategy", "bfd") != "bfd":
        configured["strategy"] = takeover.setting("packing_strategy")
    for name, value in configured.items():
        if named.get(name, value) != value:
            raise OptionError(
                f"{name}={named[name]!r} is not the trainer's own, {value!r}. Leave one of them out."
            )
    return configured | named


def _evaluation(
    takeover: Takeover, collator: SFTCollator | VisionSFTCollator, packing: PackingOptions, packed: bool
) -> Evaluation:
    limit = LengthLimit(packing, collator) if packing.truncates else None
    for dataset in evaluation_sets(takeover.trainer):  # Now, and not after hours of training.
        if limit is not None and not is_stream(dataset):
            limit.apply(takeover.trainer, dataset, "evaluation", takeover.notice)
    if isinstance(collator, VisionSFTCollator):  # Padded, since packing would run the processor twice.
        return Evaluation(collator.with_options(), limit=limit)
    return Evaluation(collator.with_options(), packing, packed, limit)


class _BuiltFeed(NamedTuple):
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
class _FeedBuilder:
    """Turns a trainer's settings and its kind of training set into a feed."""

    takeover: Takeover
    collator: SFTCollator | VisionSFTCollator
    packing: PackingOptions
    untrainable: Policy
    balanced: bool

    def of_data_set(self) -> _BuiltFeed:
        trainer = self.takeover.trainer
        examples = require_length(trainer.train_dataset)
        store: TokenStore | MeasuredExamples
        if isinstance(self.collator, VisionSFTCollator):
            store, screened = screen_images(examples, self.collator, self.packing, self.untrainable)
        else:
            store, screened = self._screen(store_of(trainer, examples), "the training set")
            examples = store
        sampler = PackedSampler(
            store.lengths,
            segment_multiple=self.packing.segment_multiple,
            images=getattr(store, "images", None),
            balanced=self.balanced,
            drop_last=trainer.args.dataloader_drop_last,
            **self._sampling(),
            **self._cut(),
        )
        return _BuiltFeed(self._feed(store, sampler), examples, screened, sampler.ledger + screened)

    def of_sources(self, weights: StagedWeights, max_passes: float | None) -> _BuiltFeed:
        trainer = self.takeover.trainer
        judge_mixture(trainer, self.collator, self.balanced)
        sources = {
            name: self._screen(store, f"source {name!r}") for name, store in sources_of(trainer).items()
        }
        lengths = {name: source.store.lengths for name, source in sources.items()}
        sampler = MixedSampler(
            lengths,
            weights,
            steps=trainer.args.max_steps,
            max_passes=max_passes,
            **self._sampling(),
            **self._cut(),
        )
        note_unused_sources(self.takeover, sampler)
        store = TokenStore.concatenate([source.store for source in sources.values()])
        screened = sum((source.ledger for source in sources.values()), Ledger())
        return _BuiltFeed(self._feed(store, sampler), store, screened, sampler.ledger + screened)

    def of_stream(self, cut: dict[str, Any], window: int | None) -> _BuiltFeed:
        trainer = self.takeover.trainer
        if self.balanced:
            raise OptionError(
                "balanced needs every length first, so it does not go with a stream. Leave it out."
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
        if is_datasets_stream(
            examples
        ):  # It can start again, so its first step shows its faults at the call.
            trial = Feed(ScreenedStream(examples, self.untrainable), sampler, self.collator)
            next(trial.uncounted_steps())
            if any(state != trial.state_dict() for state in gather_object([trial.state_dict()])):
                raise ranks_disagree()
            foreseen = trial.ledger
        else:
            examples = JudgedStream(examples, column_judge(trainer, self.collator))
        return _BuiltFeed(
            self._feed(ScreenedStream(examples, self.untrainable), sampler), examples, Ledger(), foreseen
        )

    def _screen(self, store: TokenStore, where: str) -> ScreenedStore:
        refuse_overlong([store.lengths], self.packing, where=where)
        collator = cast(SFTCollator, self.collator.with_options())
        collator.gather_rows(store, [[]])  # Any batch checks the columns of the whole store.
        return screen_store(store, collator, self.packing, self.untrainable)

    def _sampling(self) -> dict[str, Any]:
        trainer = self.takeover.trainer
        size = {"max_length": self.packing.max_length, "rows_per_step": global_batch_size(trainer)}
        return {**size, "seed": self.takeover.seed, **sharding_of(trainer)}

    def _cut(self) -> dict[str, Any]:
        """All three are named to the sampler, since the call judges the cut together with the screening."""
        return named_cut(self.packing.strategy, self.packing.truncation_mode, self.packing.overlong)

    def _feed(self, data: Any, sampler: PackedSampler | MixedSampler | StreamSampler) -> Feed:
        trainer = self.takeover.trainer
        return Feed(data, sampler, self.collator, device=trainer.args.device, **loading_options(trainer))
