"""Keeping a prompt's rollouts in one micro-batch. GRPOTrainer and RLOOTrainer shuffle them before they split them."""

from collections import defaultdict

import torch
from torch import Tensor
from transformers import Trainer

from batchspec.spec.shapes import Batch
from batchspec.train.trainers.takeover import is_a, is_stock
from batchspec.train.upstream.trl import take_rollouts

_NUMBER = "batchspec_rollout"
# These divide a sum over rollouts by a number that no micro-batch changes.
_SUMMED_LOSSES = ("dapo", "grpo", "dr_grpo", "cispo", "sapo", "vespo", "luspo")


def why_order_matters(trainer: Trainer) -> str | None:
    """The setting under which a step's gradient depends on which rollouts share a micro-batch."""
    if is_a(trainer, "GRPOTrainer"):  # RLOO has one loss, which is a mean over rollouts.
        if trainer.loss_type not in _SUMMED_LOSSES:
            return f"loss_type={trainer.loss_type!r}"
        if trainer.top_entropy_quantile < 1:
            return "top_entropy_quantile"
    for name in ("entropy_coef", "use_adaptive_entropy", "use_liger_kernel"):
        if getattr(trainer.args, name, None):
            return name
    if getattr(trainer, "aux_loss_enabled", False):
        return "the router's balancing loss"
    if not all(is_stock(getattr(trainer, name)) for name in ("compute_loss", "_compute_loss")):
        return "your own loss"
    return None


class RolloutHooks(Trainer):  # type: ignore[misc]
    """Goes before the trainer. A rollout moves only among the micro-batches of the optimizer steps that it was in."""

    _buffered_inputs: list[Batch]
    _rollouts: Batch | None = None  # Only from their generation until they are regrouped.
    _place_in_step = 0

    def training_step(self, *arguments: object, **options: object) -> Tensor:
        loss = super().training_step(*arguments, **options)
        self._place_in_step = 0 if self.accelerator.sync_gradients else self._place_in_step + 1
        return loss

    def _generate_and_score_completions(self, inputs: object) -> Batch:
        rollouts: Batch = super()._generate_and_score_completions(inputs)
        if not self.model.training:
            return rollouts
        self._rollouts = rollouts  # A prompt's rollouts are still side by side.
        return rollouts | {_NUMBER: torch.arange(len(rollouts["advantages"]))}

    def _prepare_inputs(self, inputs: object) -> Batch:
        batch: Batch = super()._prepare_inputs(inputs)
        rollouts, self._rollouts = self._rollouts, None
        if rollouts is None:
            return batch
        count: int = self.args.steps_per_generation
        current: int = self._step % count
        by_steps = defaultdict(list)
        for index in range(count):
            first_use = self._place_in_step + index - current
            uses = [first_use + iteration * count for iteration in range(self.num_iterations)]
            by_steps[tuple(use // self.args.gradient_accumulation_steps for use in uses)].append(index)
        for indices in by_steps.values():
            numbers = torch.cat([self._buffered_inputs[index][_NUMBER] for index in indices]).sort().values
            for index, rows in zip(indices, numbers.chunk(len(indices))):
                self._buffered_inputs[index] = take_rollouts(rollouts, rows)
        return self._buffered_inputs[current]
