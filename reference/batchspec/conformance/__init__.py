"""Checks of any implementation against the contract. They need the ``conformance`` extra."""

from batchspec.spec.errors import require

require("hypothesis", "conformance")

from batchspec.conformance.report import Report, Result  # noqa: E402
from batchspec.conformance.runner import check, parametrize_with_checks, reproduce  # noqa: E402

__all__ = ["Report", "Result", "check", "parametrize_with_checks", "reproduce"]
