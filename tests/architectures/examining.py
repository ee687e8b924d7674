"""What batchspec does with one architecture, judged against the stock model and without batchspec's own check."""

import re
from typing import NamedTuple

import torch

from batchspec import train
from batchspec.spec import OptionError
from tests.architectures.building import build
from tests.train.families import alone, documents, gradients, packed
from tests.train.sharing.test_models import padded, results

ROWS = documents([23, 1, 2, 45]), documents([3, 30])
SYSTEM, PROMPT, FIRST, SECOND, ONE = (ids.tolist() for ids in documents([18, 21, 9, 2, 1]))
TREE = [SYSTEM + PROMPT + FIRST, SYSTEM + PROMPT + ONE, SYSTEM + SECOND, SYSTEM + PROMPT, FIRST]
TOLERANCE = 1e-4

BY_SEGMENT, OWN_ATTENTION, SHARES, REFUSED, WRONG = "by segment", "own attention", "yes", "refused", "WRONG"


class Outcome(NamedTuple):
    verdict: str
    reason: str = ""


class Examination(NamedTuple):
    """The outcomes are None if no tiny model could be built and run."""

    name: str
    packing: Outcome | None = None
    sharing: Outcome | None = None
    failure: str = ""

    def is_wrong(self):
        return not self.failure and WRONG in (self.packing.verdict, self.sharing.verdict)


def examine(name, dtype=torch.float32):
    try:
        stock = build(name, dtype)
        each_alone = alone(stock, *ROWS)
        batches = [padded(TREE, side) | {"use_cache": False} for side in ("right", "both")]
        as_padded = [(batch, results(stock, batch)) for batch in batches]
    except Exception as error:
        return Examination(name, failure=describe(error))
    found = Examination(name, pack(build(name, dtype), each_alone), share(build(name, dtype), as_padded))
    if (
        found.is_wrong() and dtype == torch.float32
    ):  # Rounding can put a value on the other side of a ReLU's kink.
        precise = examine(name, torch.float64)
        return found if precise.failure else precise
    return found


def pack(model, expected):
    """As a trainer does it: by segment, or else with the model's own attention if that passes the check."""
    outcome = Outcome(BY_SEGMENT)
    try:
        train.use_attention(model, max_length=80)
    except OptionError as error:
        outcome = Outcome(OWN_ATTENTION, reason_in(error))
        if not (verdict := train.check_model(model, max_length=80)):
            own = "it " + verdict.message.split(" attention ", 1)[1].rstrip(".")
            own = "" if outcome.reason in own else f". With its own attention, {own}"
            outcome = Outcome(REFUSED, outcome.reason + own)
    if outcome.verdict == REFUSED:
        return outcome
    return fault_in((packed_results(model, flat), expected) for flat in (False, True)) or outcome


def packed_results(model, padding_free):
    batch = packed(*ROWS, padding_free=padding_free)
    del batch["labels"]
    logits = model(**batch).logits
    lengths = [logits.shape[1]] if padding_free else [sum(map(len, row)) for row in ROWS]
    return gradients(model, torch.cat([row[:length] for row, length in zip(logits, lengths)]))


def share(model, batches):
    try:
        train.use_sharing(model)
    except OptionError as error:
        return Outcome(REFUSED, reason_in(error))
    fault = fault_in((results(model, batch), expected) for batch, expected in batches)
    counts = model.batchspec_gate.counts
    if fault is None and counts.tokens_computed >= counts.positions:
        return Outcome(WRONG, "nothing was shared")
    return fault or Outcome(SHARES)


def fault_in(pairs):
    try:
        for actual, expected in pairs:
            if actual.keys() != expected.keys():
                return Outcome(WRONG, "other weights get a gradient")
            for what, names in (("logits", ["logits"]), ("gradients", list(expected)[1:])):
                ours, theirs = (
                    torch.cat([each[name].flatten() for name in names]) for each in (actual, expected)
                )
                if not (error := (ours - theirs).norm() / theirs.norm()) <= TOLERANCE:
                    return Outcome(WRONG, f"its {what} are off by {error:.1e}")
    except Exception as error:
        return Outcome(WRONG, describe(error))
    return None


def reason_in(refusal):
    return re.search(r"(?:by segment|prefixes): (.*)\. Leave use_", str(refusal), re.DOTALL)[1]


def describe(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:150]}"
