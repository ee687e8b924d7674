"""Giving a trainer packed rows."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from batchspec.fast import (
    MixedSampler,
    SFTCollator,
    VisionSFTCollator,
)
from batchspec.fast.planning.packer import packing_notices
from batchspec.spec import Ledger, OptionError
from batchspec.spec.options.checks import check_choice, check_flag
from batchspec.spec.options.collation import POLICIES, Policy, Weighting
from batchspec.spec.options.mixing import StagedWeights, stage_settings
from batchspec.spec.options.packing import Overlong, PackingOptions, TruncationMode, check_cut, named_cut
from batchspec.spec.sampler import read_skip
from batchspec.spec.strategies import StrategyName
from batchspec.train.model.attention import AttentionChoice
from batchspec.train.model.lengths import Extent
from batchspec.train.trainers.collators import keeps_the_end, sampled_collator
from batchspec.train.trainers.columns import (
    evaluation_sets,
    is_stream,
)
from batchspec.train.trainers.feeds import BuiltFeed, FeedBuilder
from batchspec.train.trainers.guard import CannotShare, ModelGuard
from batchspec.train.trainers.overlong import LengthLimit
from batchspec.train.trainers.overrides.attaching import attach
from batchspec.train.trainers.overrides.loss import ignores_weights
from batchspec.train.trainers.overrides.setup import Evaluation, Setup
from batchspec.train.trainers.screening import judge_data, judge_sampled
from batchspec.train.trainers.takeover import AnyTrainer, Takeover, global_batch_size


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
    skip: Iterable[int] = (),
    window: int | None = None,
    share: bool | None = None,
    fixed_shape: bool = False,
    shard_window: int | None = None,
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
            dict of data sets by name, or one data set with a column ``source``. From a stage that sets
            ``rows_per_step`` or ``max_length`` on, the micro-batches have that size.
        max_passes: As in `MixedSampler`.
        skip: Steps to leave out, by the numbers that the log gives as ``batchspec/step``. The trainer does not count
            them, so it still makes ``max_steps`` optimizer steps.
        window: For a stream, as in `StreamSampler`.
        share: By default, the documents of each ``prefix_group`` are packed as a tree, whose shared tokens are
            computed once. True finds the trees by content, and False packs every document whole. The loss is the same.
        fixed_shape: As in `Feed`, for a compiled model. It applies to training, and not to evaluation.
        shard_window: As in `DDSampler`, for stores that ``batchspec tokenize`` wrote.
    """
    takeover = Takeover(trainer, "use_packing", mixed=weights is not None)
    cut = _chosen_cut(takeover, named_cut(strategy, truncation_mode, overlong))
    packing = PackingOptions(max_length, **cut)
    lengths = [packing.max_length, *stage_settings(weights, "max_length").values()]
    packing = replace(packing, max_length=max(lengths))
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
    against_trees = {
        "a stage with shorter rows": min(lengths) < lengths[0],
        "fixed_shape": fixed_shape,
        "shard_window": shard_window is not None,
    }
    share = _may_share(takeover, share, collator, packing, attention, against_trees)
    builder = FeedBuilder(
        takeover, collator, packing, untrainable, balanced, share, read_skip(skip), fixed_shape, shard_window
    )

    def set_up(builder: FeedBuilder) -> tuple[Setup, Ledger]:
        if weights is not None:
            built = builder.of_sources(weights, max_length, max_passes)
        elif is_stream(trainer.train_dataset) and isinstance(collator, SFTCollator):
            built = builder.of_stream(cut, window)
        else:
            built = builder.of_data_set()
        check_cut(built.foreseen, max_length, cut)
        return _checked_setup(builder, built, packed, attention), built.foreseen

    try:
        setup, foreseen = set_up(builder)
    except CannotShare as refusal:
        if share:
            raise
        takeover.notice(
            f"{refusal.finding} Each document is computed whole, which is slower and trains the same."
        )
        setup, foreseen = set_up(replace(builder, share=False))
    for notice in packing_notices(foreseen, packing, may_divide=isinstance(collator, SFTCollator)):
        takeover.notice(f"{notice} The log has the counts.")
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


def _may_share(
    takeover: Takeover,
    share: bool | None,
    collator: SFTCollator | VisionSFTCollator,
    packing: PackingOptions,
    attention: AttentionChoice,
    other_obstacles: dict[str, bool],
) -> bool | None:
    """`share`, or False if it was left to batchspec and something else that the user chose rules trees out."""
    if share is not None and not check_flag("share", share, "SHARE-4"):
        return False
    obstacles = {
        "attention='model'": attention == "model",
        **other_obstacles,
        "images": isinstance(collator, VisionSFTCollator),
        "a stream": is_stream(takeover.trainer.train_dataset),
        "strategy='wrapped'": packing.strategy == "wrapped",
        "the collator's segment_multiple": packing.segment_multiple is not None,
        "the collator's extra_columns": bool(collator.options.extra_columns),
        "a loss of your own that does not apply loss_weights": ignores_weights(takeover.trainer),
    }
    present = [obstacle for obstacle, is_present in obstacles.items() if is_present]
    if present and share:
        raise OptionError(f"share=True does not go with {present[0]}. Leave one of them out.", "SHARE-6")
    return False if present else share


def _checked_setup(builder: FeedBuilder, built: BuiltFeed, packed: bool, attention: AttentionChoice) -> Setup:
    """The last of the call's refusals come from here: those of the evaluation sets, and then of the model."""
    takeover, trainer, packing = builder.takeover, builder.takeover.trainer, builder.packing
    collator, sampler = built.feed.collator, built.feed.sampler
    trees = getattr(sampler, "serves_trees", False)
    limit = LengthLimit(packing, builder.collator) if packing.truncates else None
    for dataset in evaluation_sets(trainer):  # Now, and not after hours of training.
        if limit is not None and not is_stream(dataset):
            limit.apply(trainer, dataset, "evaluation", takeover.notice)
    evaluation = Evaluation(
        builder.collator.with_options(), packing, packed, limit, builder.share if trees else False
    )
    if isinstance(collator, VisionSFTCollator):  # Padded, since packing would run the processor twice.
        evaluation = Evaluation(collator.with_options(), limit=limit)

    extent = Extent.of_rows(packing.max_length)
    if collator.options.padding_free:
        rows = max(trainer.args.per_device_train_batch_size, trainer.args.per_device_eval_batch_size)
        if isinstance(sampler, MixedSampler):
            parts = sampler.world_size * sampler.micro_batches
            rows = max(rows, *(shape.rows_per_step // parts for shape in sampler.shapes))
        extent = Extent(packing.max_length, packing.max_length * rows)
    guard = ModelGuard(attention, extent, trees, collator)
    guard.check_if_ready(trainer)
    return Setup(
        feed=built.feed,
        collator=collator,
        evaluation=evaluation,
        guard=guard,
        settings={
            "call": takeover.call,
            "max_length": packing.max_length,
            "global batch, in rows": global_batch_size(trainer),
        },
        examples=built.examples,
        screened=built.screened,
        mixed=takeover.mixed,
    )
