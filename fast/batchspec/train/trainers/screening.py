"""Going through a trainer's data, settings and collator before a call changes anything."""

from collections.abc import Collection

import numpy as np
from torch.utils.data import Subset

from batchspec.fast import SFTCollator, VisionSFTCollator
from batchspec.fast.collation.collator import Collator
from batchspec.fast.feed.screening import only_dropped
from batchspec.fast.planning.packing import refuse_overlong
from batchspec.fast.vision.collators import MeasuredExamples, VisionCollator
from batchspec.spec import InputError, Ledger, OptionError, UntrainableError, faults
from batchspec.spec.columns import WEIGHTS
from batchspec.spec.options.collation import Policy
from batchspec.spec.options.packing import PackingOptions
from batchspec.spec.shapes import Indexed
from batchspec.train.trainers.collators import judge_replaced_collator
from batchspec.train.trainers.columns import (
    SAMPLE,
    all_sets,
    column_judge,
    columns_of,
    first_examples,
    training_sets,
    without_spent_masks,
)
from batchspec.train.trainers.mixtures import refuse_unmixed_sources
from batchspec.train.trainers.overrides.loss import judge_loss
from batchspec.train.trainers.settings import Batches, judge_settings
from batchspec.train.trainers.takeover import PAIR_TRAINERS, Takeover, is_a


def judge_sampled(takeover: Takeover) -> None:
    """Refuse a trainer whose batches a sampler cannot decide."""
    if is_a(takeover.trainer, *PAIR_TRAINERS):
        raise OptionError("pairs cannot be packed or decomposed. Use use_collator.")
    judge_settings(takeover, Batches(cut=True, whole_rows=True))
    refuse_unmixed_sources(takeover)
    if not training_sets(takeover.trainer):
        raise InputError(f"the trainer has no train_dataset. Give it one before {takeover.call}.")
    if any("seq_lengths" in columns_of(dataset) for dataset in all_sets(takeover.trainer)):
        raise faults.already_packed()


def judge_data(takeover: Takeover, collator: Collator | VisionCollator, shifted: bool = False) -> None:
    """Account for every column, for the collator that is replaced, and for a loss of the user's own."""
    trainer, columns = takeover.trainer, []
    for dataset in all_sets(trainer):
        columns += columns_of(dataset)
        column_judge(trainer, collator).check(without_spent_masks(trainer, dataset))
    examples = []
    for dataset in training_sets(trainer):
        examples += first_examples(without_spent_masks(trainer, dataset), SAMPLE)
    judge_replaced_collator(takeover, collator, examples)
    judge_loss(trainer, is_weighted(collator, columns), shifted)


def is_weighted(collator: Collator | VisionCollator, columns: Collection[str]) -> bool:
    if not isinstance(collator, SFTCollator | VisionSFTCollator):
        return False
    return collator.options.weighting is not None or any(name in columns for name in WEIGHTS)


def screen_images(
    dataset: Indexed, collator: VisionSFTCollator, packing: PackingOptions, untrainable: Policy
) -> tuple[MeasuredExamples, Ledger]:
    """VIS-3. The processor runs once on every example, and again on those that the cut could spoil."""
    packing.check_images([], 0)
    measured = collator.measure(dataset)
    refuse_overlong([measured.lengths], packing, where="the training set")
    is_long = measured.lengths > packing.max_length
    is_judged = is_long | (untrainable != "keep")
    if packing.overlong == "drop":
        is_judged &= ~is_long
    is_kept, ledger = np.ones(len(measured), np.bool_), Ledger()
    for index in np.flatnonzero(is_judged).tolist():
        kept, counts = collator.screen(
            [dataset[index]], untrainable="drop" if untrainable == "error" else untrainable
        )
        if untrainable == "error" and not len(kept):
            raise UntrainableError(
                f"example {index} would lose part of an image, or every target. Raise max_length, or pass "
                "untrainable='drop'.",
                "TRUNC-8",
            )
        is_kept[index] = len(kept) > 0
        ledger += only_dropped(counts, 1 - len(kept))
    examples = Subset(dataset, np.flatnonzero(is_kept).tolist())
    return MeasuredExamples(examples, measured.lengths[is_kept], measured.images[is_kept]), ledger
