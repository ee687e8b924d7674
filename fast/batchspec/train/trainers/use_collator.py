"""Giving a trainer one of the collators, while it samples as before."""

from batchspec.fast import SFTCollator, VisionSFTCollator
from batchspec.fast.collation.collator import Collator
from batchspec.fast.vision.collators import VisionCollator
from batchspec.spec import OptionError
from batchspec.train.model.attention import AttentionChoice
from batchspec.train.model.lengths import Extent
from batchspec.train.trainers.collators import check_kind, fit_to_trainer
from batchspec.train.trainers.columns import all_sets, columns_of, longest_example, without_spent_masks
from batchspec.train.trainers.guard import ModelGuard
from batchspec.train.trainers.mixtures import refuse_unmixed_sources
from batchspec.train.trainers.overrides.attaching import attach
from batchspec.train.trainers.overrides.setup import Evaluation, Setup
from batchspec.train.trainers.screening import is_weighted, judge_data
from batchspec.train.trainers.settings import Batches, judge_settings
from batchspec.train.trainers.takeover import AnyTrainer, Takeover, global_batch_size


def use_collator(
    trainer: AnyTrainer,
    collator: Collator | VisionCollator,
    *,
    eval_packing: bool | None = None,
    attention: AttentionChoice = "auto",
) -> AnyTrainer:
    """Make a trainer use one of the collators with its own sampling, and return it.

    Args:
        trainer: A ``Trainer``, or TRL's SFT, DPO, KTO or reward trainer. A TRL configuration needs
            ``max_length=None``, so that only the collator cuts.
        collator: A text or vision collator.
        eval_packing: Whether an `SFTCollator` evaluates padding-free. By default, if it trains so.
        attention: As in `use_packing`. It bears only on packed and padding-free batches.
    """
    takeover = Takeover(trainer, "use_collator")
    attach(takeover, set_up_collator(takeover, collator, eval_packing, attention))
    return trainer


def set_up_collator(
    takeover: Takeover,
    collator: Collator | VisionCollator,
    eval_packing: bool | None,
    attention: AttentionChoice,
) -> Setup:
    """All of `use_collator` that comes before the trainer is changed."""
    trainer = takeover.trainer
    check_kind(trainer, collator)
    options, is_sft = collator.options, isinstance(collator, SFTCollator | VisionSFTCollator)
    flat_evaluation = takeover.evaluates_packed(eval_packing, default=options.padding_free)
    if flat_evaluation != options.padding_free and not isinstance(collator, SFTCollator):
        raise OptionError(
            "only an SFTCollator can evaluate in another layout than it trains. Leave eval_packing out."
        )

    refuse_unmixed_sources(takeover)
    columns = {name for dataset in all_sets(trainer) for name in columns_of(dataset)}
    flat = options.padding_free or flat_evaluation
    packed = is_sft and (flat or "seq_lengths" in columns)
    whole_rows = packed or is_weighted(collator, columns)
    judge_settings(takeover, Batches(cut=options.max_length is not None, whole_rows=whole_rows))
    collator = fit_to_trainer(takeover, collator, options.max_length)
    judge_data(takeover, collator)

    longest = widest = options.max_length or (longest_example(all_sets(trainer)) if packed else None)
    if flat and longest is not None:
        widest = longest * max(
            trainer.args.per_device_train_batch_size, trainer.args.per_device_eval_batch_size
        )
    guard = ModelGuard(attention, Extent(longest, widest))
    if packed:
        guard.check_if_ready(trainer)
    return Setup(
        feed=None,
        collator=collator,
        evaluation=Evaluation(collator.with_options(padding_free=flat_evaluation), of_pairs=not is_sft),
        guard=guard,
        settings={
            "call": takeover.call,
            "max_length": options.max_length,
            "global batch, in examples": global_batch_size(trainer),
            "seed": takeover.seed,
        },
        examples=[] if trainer.train_dataset is None else without_spent_masks(trainer, trainer.train_dataset),
    )
