"""A file's row, as Python values."""

import json
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

Record = dict[str, Any]


class BadRow(Exception):
    """One row cannot be used. The rows after it still can."""


def first_of(record: Mapping[str, Any], keys: Iterable[str]) -> Any:
    """The value of the first of these keys that is not null."""
    for key in keys:
        if record.get(key) is not None:
            return record[key]
    return None


def decoded(value: Any, name: str) -> Any:
    """Tables often hold a list or an object as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        raise BadRow(f"its {name} is the text {reprlib.repr(value)}, which is not JSON") from None


def renamed(record: Record, rename: Mapping[str, str]) -> Record:
    """The record under its new keys. A value that is not null takes the place of one that has its new key already."""
    if not rename:
        return record
    old_keys: dict[str, str] = {}
    for old, new in rename.items():
        if record.get(old) is not None and old_keys.setdefault(new, old) != old:
            raise BadRow(f"its {old_keys[new]!r} and its {old!r} would both become {new!r}")
    kept = {key: value for key, value in record.items() if key not in rename}
    return kept | {new: record[old] for new, old in old_keys.items()}
