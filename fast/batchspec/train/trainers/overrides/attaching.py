"""The one place that changes a trainer."""

from typing import Any

from batchspec.fast.core.exiting import pause_at_exit
from batchspec.train.trainers.overrides.batches import BatchOverrides, StepCounter
from batchspec.train.trainers.overrides.checkpoints import CheckpointOverrides
from batchspec.train.trainers.overrides.evaluation import EvaluationOverrides
from batchspec.train.trainers.overrides.loss import applies_weights_itself
from batchspec.train.trainers.overrides.setup import Setup
from batchspec.train.trainers.takeover import Takeover, refuse_unequal_ranks
from batchspec.train.upstream.accelerate import divide_once


class Overrides(CheckpointOverrides, EvaluationOverrides, BatchOverrides):
    """Goes before the trainer's own class. Evaluation brings the loss and the log with it."""


def attach(takeover: Takeover, setup: Setup) -> None:
    """Warn of what the call has noted, and give the trainer what it has decided."""
    trainer: Any = takeover.trainer
    kind = type(trainer)
    if setup.feed is not None:
        refuse_unequal_ranks(trainer, setup.feed)
    takeover.warn()
    divide_once(trainer)
    if trainer.args.world_size > 1:
        pause_at_exit()
    if setup.feed is None:
        trainer.args.remove_unused_columns = False  # Or the trainer would remove seq_lengths, and the masks.
        trainer.data_collator = setup.collator
        if trainer.train_dataset is not None:
            trainer.train_dataset = setup.examples
    trainer.batchspec_leaves_weights = applies_weights_itself(trainer)
    trainer.batchspec_setup, trainer.batchspec_feed = setup, setup.feed
    trainer.__class__ = type(kind.__name__, (Overrides, kind), {"__module__": kind.__module__})
    trainer.batchspec_fixed = trainer.fixed_values()
    if setup.feed is not None:
        trainer.callback_handler.callbacks.insert(0, StepCounter(trainer))  # The others then see its epoch.
