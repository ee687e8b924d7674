"""Runs a script of the Lightning guide, records its steps, and stops it when asked to.

As a rank, it takes several runs, since starting is slow. Each is a JSON list: a folder, a stop and the command.
"""

import json
import runpy
import sys
from contextlib import chdir, suppress
from pathlib import Path
from unittest.mock import patch

import lightning as L
import torch

from tests.frameworks.runs import Stopped, documents_in, record


class Watch(L.Callback):
    def __init__(self, stop):
        self.stop = stop

    def on_train_batch_start(self, trainer, module, step, number):
        if self.stop and trainer.global_step == self.stop:
            raise Stopped
        self.rows = [
            row for batch in step.batches for row in documents_in(batch["input_ids"], batch["position_ids"])
        ]

    def on_before_optimizer_step(self, trainer, module, optimizer):
        norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in module.parameters()])
        record(trainer.global_rank, self.rows, float(norm))

    def on_train_end(self, trainer, module):
        if trainer.is_global_zero:
            torch.save(module.model.state_dict(), "weights.pt")


def watch(script, *arguments, stop=0, **changes):
    """Run the script in this process and the current folder. `changes` replace options of its ``Trainer``.

    It crashes after `stop` steps, unless that is 0.
    """
    real = L.Trainer

    def make_trainer(**options):
        options |= changes
        return real(**options | {"callbacks": [options["callbacks"], Watch(stop)]}, enable_progress_bar=False)

    with (
        patch.object(L, "Trainer", make_trainer),
        patch.object(sys, "argv", [script, *map(str, arguments)]),
        patch.object(sys, "path", [str(Path.cwd()), *sys.path]),
        suppress(Stopped),
    ):
        runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    for folder, stop, *command in map(json.loads, sys.argv[1:]):
        with chdir(folder):
            watch(*command, stop=stop)
