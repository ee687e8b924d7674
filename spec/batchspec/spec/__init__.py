"""The contract: its rules, and the result types and errors that every back end shares."""

from batchspec.spec.contract import CONTRACT_VERSION, Rule, rules
from batchspec.spec.errors import (
    BatchSpecError,
    BatchSpecWarning,
    InputError,
    MissingExtraError,
    OptionError,
    UntrainableError,
)
from batchspec.spec.results import Ledger, Plan, Rows

__all__ = [
    "CONTRACT_VERSION",
    "BatchSpecError",
    "BatchSpecWarning",
    "InputError",
    "Ledger",
    "MissingExtraError",
    "OptionError",
    "Plan",
    "Rows",
    "Rule",
    "UntrainableError",
    "rules",
]
