"""The private names of transformers' ``Trainer`` that batchspec uses."""

from pathlib import Path

import torch
from transformers import Trainer
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from batchspec.spec.shapes import Batch
from batchspec.train.upstream.checks import TRANSFORMERS

TRAINING_LOADER_METHODS = ("get_train_dataloader", "_get_train_sampler", "_get_dataloader")
EVALUATION_LOADER_METHODS = ("get_eval_dataloader", "get_test_dataloader", "_get_eval_sampler")

_METHODS = (
    *("_get_num_items_in_batch", "_init_training_state", "_save_checkpoint", "_get_output_dir"),
    *("get_batch_samples", "get_tp_size", "evaluation_loop"),
)


def check_trainer(trainer: Trainer) -> None:
    TRANSFORMERS.check(*(f"transformers:Trainer.{name}" for name in _METHODS))
    TRANSFORMERS.check_attributes(
        trainer, "gather_function", "model_accepts_loss_kwargs", "compute_loss_func"
    )


def divides_by_accumulation(trainer: Trainer, num_items_in_batch: object) -> bool:
    """Whether the trainer will take the loss for the mean of one micro-batch, and divide it by their number."""
    stated = getattr(trainer, "loss_is_scaled_for_ga", None)
    if stated is not None:
        return not stated
    counts_targets = trainer.model_accepts_loss_kwargs and num_items_in_batch is not None
    return not counts_targets and trainer.compute_loss_func is None


class OpenTrainer(Trainer):  # type: ignore[misc]
    """A trainer whose private steps have methods of batchspec's own, for its subclasses to override."""

    def count_items(self, batches: list[Batch], device: torch.device) -> torch.Tensor | None:
        """The ``num_items_in_batch`` of a step, or None if the loss cannot take it."""
        return super()._get_num_items_in_batch(batches, device)

    def start_of_training(self, epoch: int, skipped_batches: int) -> tuple[int, int]:
        """The epoch to begin with, and the batches that the trainer skips in it. Its state is loaded by now."""
        return epoch, skipped_batches

    def before_saving(self, folder: Path) -> None:
        """Called on each process that writes a checkpoint, before any of its files."""

    def _get_num_items_in_batch(
        self, batch_samples: list[Batch], device: torch.device
    ) -> torch.Tensor | None:
        return self.count_items(batch_samples, device)

    def _init_training_state(self, *arguments: object, **options: object) -> tuple[int, int]:
        return self.start_of_training(*super()._init_training_state(*arguments, **options))

    def _save_checkpoint(self, model: torch.nn.Module, trial: object) -> None:
        if self.args.should_save:
            self.before_saving(
                Path(self._get_output_dir(trial), f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}")
            )
        super()._save_checkpoint(model, trial)
