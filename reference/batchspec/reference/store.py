"""Examples that batches are gathered from."""

from collections.abc import Iterable
from typing import Any

from batchspec.reference.examples import Example
from batchspec.spec import faults
from batchspec.spec.collation import preference_form
from batchspec.spec.options import as_integer, as_python


class TokenStore(list[Example]):
    """A list of examples."""

    @classmethod
    def from_examples(cls, examples: Iterable[Example]) -> "TokenStore":
        return cls(examples)

    @classmethod
    def from_arrow(cls, table: Any) -> "TokenStore":
        return cls(table.to_pylist())

    @property
    def lengths(self) -> list[int]:
        """The tokens of each example: of all its rows, if it makes several."""
        return [length_of(example) for example in self]

    def _example(self, index: int) -> Example:
        if as_integer(index) is None or not 0 <= index < len(self):
            raise faults.bad_index(as_python(index), len(self))
        return self[index]


def length_of(example: Example) -> int:
    if example.get("attention_mask") is not None:
        return int(sum(as_python(example["attention_mask"])))
    if example.get("input_ids") is not None:
        return len(example["input_ids"])
    form = preference_form([key for key in example if example[key] is not None])
    prompt = len(example["prompt_ids"]) if form.prompt else 0
    return sum(prompt + len(example[f"{side}_ids"]) for side in form.sides)
