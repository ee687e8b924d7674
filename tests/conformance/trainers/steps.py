"""Runs audit_step on stock trainers, and measures each step first by real training, without batchspec.

Usage: python -m tests.conformance.trainers.steps OUTPUT.json
"""

import json
import sys
from importlib.metadata import version
from itertools import product
from pathlib import Path

from tests.conformance.trainers.reproductions.steps.small_trainers import FAMILIES, compare, make_trainer


def distance_or_refusal(settings):
    try:
        return compare(*settings)
    except ValueError as error:
        return str(error)


def examine():
    settings = list(product(("Trainer", "SFTTrainer"), FAMILIES, (False, True), (1, 2)))
    measured = [distance_or_refusal(own) for own in settings]
    assert not [module for module in sys.modules if module.startswith("batchspec")]

    from batchspec.conformance import audit_step

    steps = []
    for own, distance in zip(settings, measured):
        found = audit_step(make_trainer(*own))
        steps.append(
            {
                "settings": own,
                "measured": distance,
                "verdict": found.verdict,
                "error": found.gradient_error,
                "kind": found.findings[0].kind if found.findings else found.obstacle,
                "report": str(found),
            }
        )
    return {"versions": {package: version(package) for package in ("transformers", "trl")}, "steps": steps}


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(examine()), encoding="utf-8")
