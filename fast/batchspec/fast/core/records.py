"""A file's row, as Python values."""

from typing import Any

Record = dict[str, Any]


class BadRow(Exception):
    """One row cannot be used. The rows after it still can."""
