"""The sums of one pass of evaluation, and the gathering of its predictions."""

from typing import Any

import torch
from accelerate.utils import gather_object, recursively_apply
from torch import Tensor
from transformers import Trainer

from batchspec.train.trainers.takeover import ranks_of


class Totals:
    """One pass of evaluation.

    Attributes:
        loss_and_weight: The sums of this rank's weighted losses, and of their weights.
        rows: The rows so far on all ranks.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._ranks = trainer, ranks_of(trainer)
        self.loss_and_weight = torch.zeros(2, dtype=torch.float64)
        self._real_rows: list[int] = []
        self.rows = 0

    def begin_step(self, real_rows: list[int]) -> None:
        """`real_rows` is empty for a loader of the user's own."""
        self._real_rows = real_rows
        self.rows += sum(real_rows)

    def add(self, mean_loss: Tensor, weight: Tensor) -> None:
        is_dummy = bool(self._real_rows) and self._real_rows[self._ranks.rank] == 0
        if not is_dummy and weight != 0:  # The loss of no targets may be NaN.
            self.loss_and_weight += torch.tensor(
                [float(mean_loss) * float(weight), float(weight)], dtype=torch.float64
            )

    def include(self, other: "Totals") -> None:
        self.loss_and_weight += other.loss_and_weight
        self.rows += other.rows

    def mean_loss(self) -> float | None:
        """The mean over all targets. The trainer's mean over batches would depend on the packing."""
        accelerator = self._trainer.accelerator
        loss, weight = accelerator.reduce(self.loss_and_weight.float().to(accelerator.device), "sum").tolist()
        return float(loss / weight) if weight else None

    def gather(self, values: Any) -> Any:
        """The rows of this step's examples on all ranks, in order, without dummies and without replicas."""
        accelerator, size = self._trainer.accelerator, self._trainer.args.per_device_eval_batch_size
        if not self._real_rows:
            return accelerator.gather(values)
        counts = [
            self._real_rows[process // self._ranks.replicas] if process % self._ranks.replicas == 0 else 0
            for process in range(accelerator.num_processes)
        ]
        if self._trainer.args.eval_use_gather_object and not torch.is_tensor(values):
            return gather_object(list(values[: counts[accelerator.process_index]]))
        kept = [process * size + row for process, count in enumerate(counts) for row in range(count)]

        def gather_rows(rows: Tensor) -> Tensor:
            if rows.ndim == 0 or len(rows) > size:  # Not one row for each example, such as a router's logits.
                return (
                    rows
                    if accelerator.num_processes == 1
                    else accelerator.gather(accelerator.pad_across_processes(rows))
                )
            filled = torch.cat([rows, rows.new_zeros(size - len(rows), *rows.shape[1:])])
            return accelerator.gather(filled)[kept]

        return recursively_apply(gather_rows, values)
