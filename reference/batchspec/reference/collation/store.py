"""Examples that batches are gathered from."""

from collections.abc import Iterable
from typing import Protocol

from batchspec.reference.collation.examples import has, keys_of
from batchspec.reference.collation.finding import find_trees
from batchspec.reference.packing.trees import Trees, read_trees
from batchspec.spec import faults
from batchspec.spec.options.checks import as_integer, as_python
from batchspec.spec.preferences import preference_form
from batchspec.spec.shapes import Example
from batchspec.spec.trees import looks_for_trees


class Table(Protocol):
    """An Arrow table, as far as the reference reads it."""

    def to_pylist(self) -> list[Example]: ...


class TokenStore(list[Example]):
    """A list of examples."""

    @classmethod
    def from_examples(cls, examples: Iterable[Example]) -> "TokenStore":
        return cls(examples)

    @classmethod
    def from_arrow(cls, table: Table) -> "TokenStore":
        return cls(table.to_pylist())

    @property
    def lengths(self) -> list[int]:
        """The tokens of each example: of all its rows, if it makes several."""
        return [length_of(example) for example in self]

    def trees(self, share: bool | None = None) -> Trees:
        """SHARE-4: within each ``prefix_group``, by content (True), or none (False)."""
        if not self or not looks_for_trees(share, {key for example in self for key in keys_of(example)}):
            return read_trees(self.lengths)
        return find_trees(self, by_content=share is True)


def example_at(store: TokenStore, index: int) -> Example:
    """COLL-15."""
    if as_integer(index) is None or not 0 <= index < len(store):
        raise faults.bad_index(as_python(index), len(store))
    return store[index]


def length_of(example: Example) -> int:
    if has(example, "attention_mask"):
        return int(sum(as_python(example["attention_mask"])))
    if has(example, "input_ids"):
        return len(example["input_ids"])
    form = preference_form(keys_of(example))
    prompt = len(example["prompt_ids"]) if form.prompt else 0
    return sum(prompt + len(example[f"{side}_ids"]) for side in form.sides)
