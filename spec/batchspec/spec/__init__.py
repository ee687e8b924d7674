"""The contract: its rules, and the result types and errors that every back end shares."""

from batchspec.spec.contract import CONTRACT_VERSION, Rule, rules
from batchspec.spec.errors import (
    BatchSpecError,
    BatchSpecWarning,
    InputError,
    MissingExtraError,
    OptionError,
    StateError,
    UntrainableError,
)
from batchspec.spec.results import Averages, BucketShare, Ledger, Piece, SourceUsage

__all__ = [
    "CONTRACT_VERSION",
    "Averages",
    "BatchSpecError",
    "BatchSpecWarning",
    "BucketShare",
    "InputError",
    "Ledger",
    "MissingExtraError",
    "OptionError",
    "Piece",
    "Rule",
    "SourceUsage",
    "StateError",
    "UntrainableError",
    "rules",
]
