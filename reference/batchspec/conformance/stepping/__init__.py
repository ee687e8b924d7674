"""Auditing one step of a trainer. Only this file imports without torch."""

from importlib import import_module
from typing import Any

from batchspec.conformance.auditing.report import Audit
from batchspec.spec import InputError
from batchspec.spec.errors import require
from batchspec.spec.options.checks import check_integer


def audit_step(trainer: Any, *, step: int = 0) -> Audit:
    """Judge whether a trainer's step has the gradient of its documents, each run alone, as a mean over all targets.

    The step's forward and backward passes run through the trainer's own code, with dropout off. The weights, their
    gradients, the random state and the position in the data are left as they were. On several ranks, call it on each.

    Args:
        trainer: A transformers ``Trainer``, or one of its subclasses, with or without batchspec.
        step: Which optimizer step of the epoch. -1 is the last, which may be short.
    """
    require("torch", "train")
    if not isinstance(trainer, require("transformers", "train").Trainer):
        raise InputError(
            f"trainer is a {type(trainer).__name__}. Give a transformers Trainer, or audit a loader."
        )
    judge = import_module(f"{__name__}.step").judge_step
    audit: Audit = judge(trainer, check_integer("step", step, None, low=-(2**63)))
    return audit
