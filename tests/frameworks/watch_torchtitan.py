"""Runs a module such as ``torchtitan.train`` on a CPU, records its steps, and stops it when asked to.

Usage: ``watch_torchtitan.py STOP -m MODULE [ARGUMENT ...]``, where a STOP of 0 never stops.
"""

import runpy
import sys
from contextlib import suppress
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import torch

from tests.frameworks import titan_on_cpu  # noqa: F401
from tests.frameworks.runs import Stopped, documents_in, record

# isort: split
from torchtitan.trainer import Trainer


def save_results(trainer, step):
    rank, [model] = torch.distributed.get_rank(), trainer.model_parts
    rows = [row for inputs, _ in step for row in documents_in(inputs["input"], inputs["positions"])]
    gradients = [parameter.grad.full_tensor() for parameter in model.parameters()]
    record(rank, rows, float(torch.nn.utils.get_total_norm(gradients)))
    if trainer.step == trainer.config.training.steps:
        weights = {name: parameter.full_tensor().detach() for name, parameter in model.named_parameters()}
        if rank == 0:
            torch.save(weights, "weights.pt")


def watch(module, *arguments, stop=0):
    """Run the module in this process and the current folder."""
    real = Trainer.train_step

    def train_step(trainer, batches):
        if stop and trainer.step > stop:
            raise Stopped
        step = list(islice(batches, trainer.gradient_accumulation_steps))
        real(trainer, iter(step))
        save_results(trainer, step)

    with (
        patch.object(Trainer, "train_step", train_step),
        patch.object(sys, "argv", [module, *map(str, arguments)]),
        patch.object(sys, "path", [str(Path.cwd()), *sys.path]),
        suppress(Stopped),
    ):
        runpy.run_module(module, run_name="__main__")


if __name__ == "__main__":
    watch(*sys.argv[3:], stop=int(sys.argv[1]))
