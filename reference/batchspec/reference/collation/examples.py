"""Reading examples into tokens, and refusing malformed ones."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

from batchspec.reference.numbers import float32, read_number
from batchspec.spec import faults
from batchspec.spec.columns import COLUMNS, COUNTS, NUMBERS, Column, unsound
from batchspec.spec.options.checks import as_integer, as_python
from batchspec.spec.shapes import Example


class Numbered(NamedTuple):
    """An example, and the number by which an error names it."""

    number: int
    example: Example


@dataclass(frozen=True)
class Token:
    """One position of an example, with its value in every column.

    Attributes:
        example: The example's number.
        position: Where the token stands in the example's lists.
        values: Its value in each column.
        names: What the example calls each of those columns.
        segment: Which of the example's ``seq_lengths`` it falls in.
        image: Whether it is the placeholder of an image.
        completion: Whether it is part of a completion.
        side: The row of COLL-10 that its completion belongs to, or -1.
        place: Its position id, if that is not its place in the segment (COLL-18).
        weight: The weight of its segment (COLL-19).
        following: The token after it, where next-token targets are asked for (DD-11).
    """

    example: int
    position: int
    values: dict[str, Any]
    names: dict[str, str]
    segment: int = 0
    image: bool = False
    completion: bool = False
    side: int = -1
    place: int | None = None
    weight: float = 1.0
    following: "Token | None" = None

    def read(self, name: str) -> int:
        """Its value in a column of integers that the contract names."""
        return int(self.read_column(COLUMNS[name]))

    def read_column(self, column: Column) -> int | float:
        """COLL-14: a value is checked when it is read, and only kept tokens are read."""
        value = self.values[column.name]
        if not column.values.allow(value):
            raise unsound(self.example, self.names[column.name], self.position, value, column.values)
        if column.values.floats:
            return float32(value)
        return int(operator.index(value))


def has(example: Example, key: str) -> bool:
    """A key whose value is null is absent."""
    return example.get(key) is not None


def keys_of(example: Example) -> list[str]:
    return [key for key in example if has(example, key)]


def common_keys(examples: list[Numbered], used: Iterable[str]) -> list[str]:
    """COLL-14: the examples' keys. Those that are `used` must be on all of them."""
    for number, example in examples:
        if not isinstance(example, Mapping):
            raise faults.not_an_example(number, example)
    for key in used:
        having = [number for number, example in examples if has(example, key)]
        lacking = [number for number, example in examples if not has(example, key)]
        if having and lacking:
            raise faults.key_on_some(key, having[0], lacking[0])
    if not examples:
        return []
    return keys_of(examples[0].example)


def read_list(number: int, example: Example, name: str) -> Sequence[Any]:
    """COLL-14, COLL-12: a list, a tuple, an array or a tensor."""
    if not has(example, name):
        raise faults.missing_column(name, keys_of(example), "COLL-14")
    values = as_python(example[name])
    if not isinstance(values, Sequence) or isinstance(values, str):
        raise faults.not_a_list(number, name, values, "COLL-14")
    return values


def read_tokens(number: int, example: Example, names: dict[str, str]) -> list[Token]:
    """COLL-14: the tokens of some columns of equal length. `names` says what the example calls each."""
    length = len(read_list(number, example, names["input_ids"]))
    columns = {}
    for column, name in names.items():
        columns[column] = read_list(number, example, name)
        if len(columns[column]) != length:
            raise faults.unequal_lengths(
                number, (names["input_ids"], length), (name, len(columns[column])), "COLL-14"
            )
    return [
        Token(number, position, {column: values[position] for column, values in columns.items()}, names)
        for position in range(length)
    ]


def without_padding(number: int, tokens: list[Token]) -> list[Token]:
    """COLL-9."""
    real = [token for token in tokens if token.read("attention_mask")]
    if any(after.position != before.position + 1 for before, after in pairwise(real)):
        raise faults.mask_with_hole(number)
    return real


def with_segments(number: int, example: Example, tokens: list[Token]) -> list[Token]:
    """COLL-14: ``seq_lengths`` divide the tokens into segments."""
    lengths = read_list(number, example, "seq_lengths")
    if not all(map(COUNTS.allow, lengths)) or sum(lengths) != len(tokens):
        raise faults.bad_segments(number, lengths, len(tokens))
    segments = [segment for segment, length in enumerate(lengths) for _ in range(length)]
    return [replace(token, segment=segment) for token, segment in zip(tokens, segments)]


def refuse_restarts(number: int, tokens: list[Token]) -> None:
    """COLL-21: given positions rise within each segment."""
    for place, (before, token) in enumerate(pairwise(tokens), 1):
        earlier, later = as_integer(before.values["position_ids"]), as_integer(token.values["position_ids"])
        if earlier is not None and later is not None and later <= earlier and token.segment == before.segment:
            raise faults.positions_restart(number, place)


def with_weights(number: int, example: Example, tokens: list[Token]) -> list[Token]:
    """COLL-19: each token has the weight of its example, or of its segment."""
    if not has(example, "seq_weights"):
        weight = read_number(number, "example_weight", example["example_weight"])
        return [replace(token, weight=weight) for token in tokens]

    weights = as_python(example["seq_weights"])
    if has(example, "example_weight") or not has(example, "seq_lengths"):
        raise faults.bad_weights(number)
    if not isinstance(weights, Sequence) or len(weights) != len(example["seq_lengths"]):
        raise faults.bad_weights(number)
    if not all(map(NUMBERS.allow, weights)):
        raise faults.bad_weights(number)
    return [replace(token, weight=float32(weights[token.segment])) for token in tokens]


def with_images(number: int, example: Example, tokens: list[Token]) -> list[Token]:
    """VIS-5: ``image_spans`` mark the placeholders. They are in order, apart, and not empty."""
    spans = as_python(example["image_spans"])
    malformed = faults.bad_spans(number, spans, len(tokens))
    if not isinstance(spans, Sequence):
        raise malformed
    placeholders: set[int] = set()
    earliest = 0
    for span in map(as_python, spans):
        if not isinstance(span, Sequence) or len(span) != 2:
            raise malformed
        start, end = map(as_integer, span)
        if start is None or end is None or not earliest <= start < end <= len(tokens):
            raise malformed
        placeholders.update(range(start, end))
        earliest = end
    return [replace(token, image=place in placeholders) for place, token in enumerate(tokens)]
