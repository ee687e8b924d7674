"""Checks of any implementation against the contract. They need the ``conformance`` extra."""

from batchspec.spec.errors import require

require("hypothesis", "conformance")

from batchspec.conformance.auditing.auditor import audit  # noqa: E402
from batchspec.conformance.auditing.report import Audit, Finding  # noqa: E402
from batchspec.conformance.report import Report, Result  # noqa: E402
from batchspec.conformance.runner import check, parametrize_with_checks, reproduce  # noqa: E402
from batchspec.conformance.stepping import audit_step  # noqa: E402

__all__ = [
    "Audit",
    "Finding",
    "Report",
    "Result",
    "audit",
    "audit_step",
    "check",
    "parametrize_with_checks",
    "reproduce",
]
