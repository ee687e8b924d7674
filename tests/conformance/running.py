"""Running one check."""

from batchspec.conformance.runner import CASES, CheckRun


def result_of(adapter, check):
    run = CheckRun(adapter, "safe", None, 0, CASES)
    return run.result(run.checks[check])
