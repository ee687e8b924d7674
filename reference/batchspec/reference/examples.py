"""Reading examples into tokens, and refusing malformed ones."""

import math
import operator
import struct
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from batchspec.spec import faults
from batchspec.spec.collation import is_sound, unsound
from batchspec.spec.options import as_integer, as_python

Example = Mapping[str, Any]


@dataclass(frozen=True)
class Token:
    """One position of an example, with its value in every column."""

    example: int
    position: int
    values: dict[str, Any]
    names: dict[str, str]  # What the example calls each of those columns.
    segment: int = 0
    image: bool = False
    completion: bool = False
    side: int = -1  # The row of COLL-10 that a completion belongs to.
    place: int | None = None  # Its position, if not its place in the segment.
    weight: float = 1.0
    following: "Token | None" = None  # Only where next-token targets are asked for.

    def read(self, column: str, padding: int | float | None = None) -> Any:
        """COLL-14: a value is checked when it is read, and only kept tokens are read."""
        value = self.values[column]
        if not is_sound(column, value, padding):
            raise unsound(self.example, self.names[column], self.position, value, padding)
        return float32(value) if isinstance(padding, float) else int(operator.index(value))


def float32(value: float) -> float:
    """COLL-12: the nearest number that 32 bits hold."""
    try:
        return float(struct.unpack("<f", struct.pack("<f", value))[0])
    except OverflowError:
        return math.copysign(math.inf, value)


def common_keys(examples: Mapping[int, Example], used: Iterable[str]) -> list[str]:
    """COLL-14: the examples' keys. Those that are `used` must be on all of them."""
    for index, example in examples.items():
        if not isinstance(example, Mapping):
            raise faults.not_an_example(index, example)
    for key in used:
        having = [index for index, example in examples.items() if example.get(key) is not None]
        lacking = [index for index in examples if index not in having]
        if having and lacking:
            raise faults.key_on_some(key, having[0], lacking[0])
    return [key for example in list(examples.values())[:1] for key in example if example[key] is not None]


def read_tokens(index: int, example: Example, names: dict[str, str]) -> list[Token]:
    """COLL-14: the tokens of the columns that `names` gives, which have equal lengths."""
    columns = {}
    for column, name in names.items():
        if example.get(name) is None:
            raise faults.missing_column(name, [key for key in example if example[key] is not None], "COLL-14")
        columns[column] = values = as_python(example[name])
        if not isinstance(values, Sequence) or isinstance(values, str):
            raise faults.not_a_list(index, name, values, "COLL-14")
        first = names["input_ids"], len(columns["input_ids"])
        if len(values) != first[1]:
            raise faults.unequal_lengths(index, first, (name, len(values)), "COLL-14")
    return [
        Token(index, position, dict(zip(columns, values)), names)
        for position, values in enumerate(zip(*columns.values()))
    ]


def without_padding(index: int, tokens: list[Token]) -> list[Token]:
    """COLL-9."""
    real = [token for token in tokens if token.read("attention_mask")]
    if any(after.position != before.position + 1 for before, after in pairwise(real)):
        raise faults.mask_with_hole(index)
    return real


def segment_numbers(index: int, seq_lengths: Any, tokens: int) -> list[int]:
    """COLL-14: the segment of each token."""
    lengths = as_python(seq_lengths)
    if not isinstance(lengths, Sequence) or isinstance(lengths, str):
        raise faults.not_a_list(index, "seq_lengths", lengths, "COLL-14")
    if not all(is_sound("seq_lengths", length) for length in lengths) or sum(lengths) != tokens:
        raise faults.bad_segments(index, lengths, tokens)
    return [segment for segment, length in enumerate(lengths) for _ in range(length)]


def image_positions(index: int, image_spans: Any, tokens: int) -> set[int]:
    """VIS-5: the positions of the placeholders."""
    spans = as_python(image_spans)
    positions: set[int] = set()
    earliest = 0
    for span in map(as_python, spans if isinstance(spans, Sequence) else [spans]):
        pair = isinstance(span, Sequence) and len(span) == 2 and None not in map(as_integer, span)
        if not pair or not earliest <= span[0] < span[1] <= tokens:
            raise faults.bad_spans(index, spans, tokens)
        positions.update(range(*span))
        earliest = span[1]
    return positions


def segment_weights(index: int, example: Example) -> list[float] | None:
    """COLL-19: the weight of each segment, if the example has any."""
    lengths, weights = example.get("seq_lengths"), as_python(example.get("seq_weights"))
    if weights is None:
        if example.get("example_weight") is None:
            return None
        return [read_number(index, example, "example_weight")] * (1 if lengths is None else len(lengths))
    sound = isinstance(weights, Sequence) and all(is_sound("seq_weights", weight, 0.0) for weight in weights)
    if (
        not sound
        or lengths is None
        or len(weights) != len(lengths)
        or example.get("example_weight") is not None
    ):
        raise faults.bad_weights(index)
    return [float32(weight) for weight in weights]


def read_number(index: int, example: Example, key: str) -> float | bool:
    """COLL-10, COLL-11: a value that is passed on."""
    value = as_python(example[key])
    if not isinstance(value, int | float) or (key == "label" and value not in (0, 1)):
        raise faults.bad_number(index, key, value)
    return bool(value) if key == "label" else float32(value)
