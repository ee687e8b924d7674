"""One input to an adapter, and what comes of it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from batchspec.conformance.adapters import reference
from batchspec.conformance.calling import call
from batchspec.conformance.values import plain
from batchspec.conformance.verdicts import Crash
from batchspec.spec import BatchSpecError
from batchspec.spec.shapes import JsonObject

PACKERS = ("pack", "pack_columns", "pack_weighted")
_KEY_OF_A_LIST = {
    **dict.fromkeys(("decompose", "plan_packing", "plan_micro_batches", "plan_tree_micro_batches"), "rows"),
    "restore_order": "results",
    "render_chat": "examples",
}


@dataclass(frozen=True)
class Case:
    """An adapter function's input and options, as JSON values. `arrays` is a NumPy type to pass lists as."""

    input: Any
    options: JsonObject = field(default_factory=dict)
    arrays: str | None = None

    def to_dict(self) -> JsonObject:
        return {key: value for key, value in json.loads(self.text).items() if value is not None}

    @cached_property
    def text(self) -> str:
        return json.dumps({"input": self.input, "options": self.options, "arrays": self.arrays})

    def data(self) -> Any:
        """A fresh copy of the input."""
        data = json.loads(self.text)["input"]
        if self.arrays is None:
            return data
        return [{key: self._as_array(values) for key, values in example.items()} for example in data]

    def _as_array(self, values: Any) -> Any:
        is_integers = isinstance(values, list) and all(type(value) is int for value in values)
        return np.array(values, self.arrays) if is_integers else values


def normalize(function: str, raw: Any) -> JsonObject:
    """A result in the form that the vectors have, from any of the forms that an adapter may give."""
    if hasattr(raw, "column_names"):  # An Arrow table, or a Dataset.
        raw = raw.to_pydict() if hasattr(raw, "to_pydict") else raw.to_dict()
    if isinstance(raw, Mapping):
        result = plain(raw)
    elif function in PACKERS:
        rows = plain(raw)
        result = {
            key: [row[key] for row in rows] for key in (rows[0] if rows else ("input_ids", "seq_lengths"))
        }
    else:
        result = {_KEY_OF_A_LIST.get(function, "steps"): [plain(item) for item in raw]}
    if function in PACKERS and "rows" in result:  # A packer may keep its rows beside its ledger.
        result |= normalize(function, result.pop("rows"))
    if "steps" in result:
        result["steps"] = [_rows(step) for step in result["steps"]]
    if "rows" in result:
        result["rows"] = _rows(result["rows"])
    return dict(result)


def _rows(rows: list[Any]) -> list[Any]:
    """A bare piece is a row of one piece."""
    return [[row] if row and isinstance(row[0], int) else row for row in rows]


@lru_cache(maxsize=4096)
def _of_the_reference(function: str, case_text: str) -> JsonObject:
    case = Case(**json.loads(case_text))
    return normalize(function, getattr(reference, function)(case.data(), **case.options))


@dataclass
class Trial:
    """An adapter's function on one case. The adapter is called once, however many checks look at the result.

    Attributes:
        others: The adapter's trials so far, by function and case.
        notes: What checks have worked out about this one, for other checks to use.
    """

    adapter: object
    function: str
    case: Case
    others: dict[tuple[str, str], "Trial"] = field(default_factory=dict, repr=False, compare=False)
    notes: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)

    @cached_property
    def _outcome(self) -> tuple[Any, Any]:
        data = self.case.data()
        try:
            return call(self.adapter, self.function, data, self.case.options), data
        except (Crash, NotImplementedError) as error:
            return error, data

    @property
    def raw(self) -> Any:
        """What the adapter returned."""
        if isinstance(self._outcome[0], Exception):
            raise self._outcome[0].with_traceback(None)
        return self._outcome[0]

    @property
    def outcome(self) -> Any:
        """What the adapter returned or raised."""
        return self._outcome[0]

    @property
    def unsupported(self) -> NotImplementedError | None:
        return self._outcome[0] if isinstance(self._outcome[0], NotImplementedError) else None

    @property
    def input_afterwards(self) -> Any:
        return plain(self._outcome[1])

    @cached_property
    def result(self) -> JsonObject:
        return normalize(self.function, self.raw)

    @cached_property
    def wanted(self) -> JsonObject:
        """The reference's result. It raises a BatchSpecError where the input is to be refused."""
        if self.adapter is reference and not isinstance(self._outcome[0], Exception):
            return self.result
        return _of_the_reference(self.function, self.case.text)

    @property
    def is_bad(self) -> bool:
        """Whether the reference refuses the case."""
        try:
            return not self.wanted
        except BatchSpecError:
            return True

    def option(self, name: str, default: Any = None) -> Any:
        return self.case.options.get(name, default)

    @property
    def cuts_its_own_way(self) -> bool:
        """Whether the case needs a cut, and the adapter says that it has its own rule for that."""
        if not getattr(self.adapter, "own_truncation", False):
            return False
        return self.is_bad or "truncated" in self.wanted["ledger"]["dropped"]

    def other(self, function: str, case: Case) -> "Trial":
        """The adapter's trial of another function or case."""
        return self.others.setdefault((function, case.text), Trial(self.adapter, function, case, self.others))

    def varied(self, **changes: object) -> "Trial":
        """The same with other options."""
        return self.other(self.function, replace(self.case, options=self.case.options | changes))

    def again(self) -> "Trial":
        """The same, with a new call of the adapter."""
        return Trial(self.adapter, self.function, self.case, self.others)
