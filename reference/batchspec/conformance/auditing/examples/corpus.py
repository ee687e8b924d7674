"""The examples laid end to end, with all that they say of each token."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from numbers import Number
from typing import Any, NamedTuple

import numpy as np

from batchspec.conformance.meaning import reading
from batchspec.conformance.meaning.faults import Undecodable
from batchspec.conformance.meaning.forms import Naming
from batchspec.conformance.meaning.reading import Array, as_array
from batchspec.spec import InputError
from batchspec.spec.columns import COLUMNS, IGNORE, TARGET_MASKS, Role, column_names

GAP = -1
"""Stands before and after each text, so that no match runs from one into the next."""

HIGHEST_ID = np.iinfo(np.int32).max
ID_BYTES = 4
UNPAIRED, CHOSEN, REJECTED = -1, 0, 1

_MASKS = (*TARGET_MASKS, "response_mask")
_PARTS = {
    "prompt_ids": ("prompt_ids", "prompt_input_ids"),
    "chosen_ids": ("chosen_ids", "chosen_input_ids"),
    "rejected_ids": ("rejected_ids", "rejected_input_ids"),
    "completion_ids": ("completion_ids", "completion_input_ids", "response_ids"),
}
_APPLIED = {
    *(COLUMNS.keys() - {*column_names(Role.PASSED_ON), "example_weight", "KL_completion_ids"}),
    *(name for names in _PARTS.values() for name in names),
    *(reading.TOKENS + reading.SHIFTED_LABELS + reading.WEIGHTS + reading.POSITIONS + _MASKS),
    *(f"{part}_{key}" for part in ("prompt", "chosen", "rejected") for key in ("attention_mask", "labels")),
}
_GAP_BYTES, _IGNORE_BYTES = np.int32(GAP).tobytes(), np.int32(IGNORE).tobytes()


class ExpectedText(NamedTuple):
    """What should become one document: an example, one of its segments, or a side of a pair.

    Attributes:
        columns: Further values for each token, NaN where there is none. Its weights are under ``loss_weights``.
    """

    tokens: Array
    labels: Array | None
    columns: dict[str, Array]
    side: int = UNPAIRED
    weight: float = 1.0

    def part(self, chosen: Array | slice) -> "ExpectedText":
        columns = {key: values[chosen] for key, values in self.columns.items()}
        labels = None if self.labels is None else self.labels[chosen]
        return self._replace(tokens=self.tokens[chosen], labels=labels, columns=columns)


def _column(example: Mapping[str, Any], key: str, *lengths: int) -> Array:
    values = as_array(key, example[key])
    if values.ndim != 1 or (lengths and len(values) not in lengths):
        raise Undecodable(f"{key} has the shape {values.shape}, not one value for each token")
    return values


def _at_the_end(values: Array, length: int, filler: float) -> Array:
    return values if len(values) == length else np.append(np.full(length - len(values), filler), values)


def _sides(example: Mapping[str, Any], prompt: Array | None) -> Iterator[ExpectedText]:
    for side, name in ((CHOSEN, "chosen"), (REJECTED, "rejected")):
        tokens = _column(example, f"{name}_ids")
        if f"{name}_labels" in example:  # Such a side holds its prompt.
            yield ExpectedText(tokens, _column(example, f"{name}_labels", len(tokens)), {}, side)
        elif prompt is None:
            yield ExpectedText(tokens, None, {}, side)
        else:
            whole = np.append(prompt, tokens)
            yield ExpectedText(whole, _at_the_end(tokens, len(whole), IGNORE), {}, side)


def _single(example: Mapping[str, Any], prompt: Array | None) -> ExpectedText:
    """A column may have a value for each token, for each but the first, for the completion, or for each target."""
    key = next((key for key in reading.TOKENS if key in example), "completion_ids")
    if key not in example:
        raise Undecodable(f"it has no input_ids and no chosen_ids, only {list(example)}")
    tokens, labels = _column(example, key), None
    given = len(tokens)
    if key == "completion_ids" and prompt is not None:
        tokens, labels = np.append(prompt, tokens), _at_the_end(tokens, len(prompt) + given, IGNORE)
    if "labels" in example:
        labels = _column(example, "labels", len(tokens))
    elif shifted := [key for key in reading.SHIFTED_LABELS if key in example]:
        labels = np.append(IGNORE, _column(example, shifted[0], len(tokens)))
        tokens = tokens if labels[-1] == IGNORE else np.append(tokens, labels[-1])
        labels = labels[: len(tokens)]
    columns: dict[str, Array] = {}
    for key in (*_MASKS, *reading.WEIGHTS):
        if key in example:
            factors = _at_the_end(_column(example, key, len(tokens), given), len(tokens), 0)
            labels = np.where(factors != 0, tokens if labels is None else labels, IGNORE)
            if key in reading.WEIGHTS:
                columns["loss_weights"] = columns.get("loss_weights", 1) * factors
    if labels is not None and "image_spans" in example:
        labels = labels.astype(np.int64)
        for start, end in example["image_spans"]:
            labels[start:end] = IGNORE
    for key in example.keys() - _APPLIED:
        values = _numbers(example[key])
        if values is None or values.ndim != 1:
            continue
        if len(values) in (len(tokens), len(tokens) - 1, given):
            columns[key] = _at_the_end(values, len(tokens), np.nan)
        elif labels is not None and len(values) == np.count_nonzero(labels != IGNORE):
            columns[key] = np.full(len(tokens), np.nan)
            columns[key][labels != IGNORE] = values
    return ExpectedText(tokens, labels, columns)


def _numbers(value: Any) -> Array | None:
    try:
        return None if isinstance(value, str | bytes | Mapping) else as_array("", value)
    except Undecodable:
        return None


def _texts(example: dict[str, Any]) -> list[ExpectedText]:
    for name, others in _PARTS.items():
        if name not in example and (given := next((key for key in others if key in example), None)):
            example[name] = example[given]
    prompt = _column(example, "prompt_ids") if "prompt_ids" in example else None
    if "chosen_ids" in example and "rejected_ids" in example and "input_ids" not in example:
        return list(_sides(example, prompt))
    text = _single(example, prompt)
    if "attention_mask" in example:
        text = text.part(_column(example, "attention_mask", len(text.tokens)) != 0)
    if "seq_lengths" not in example:
        return [text]
    ends = np.cumsum(_column(example, "seq_lengths")).tolist()
    weights = _column(example, "seq_weights", len(ends)) if "seq_weights" in example else np.ones(len(ends))
    return [
        text.part(slice(start, end))._replace(weight=float(weight))
        for start, end, weight in zip([0, *ends], ends, weights)
    ]


def _each(examples: Any) -> Iterator[Any]:
    if isinstance(examples, Mapping | str) or not (
        isinstance(examples, Iterable) or hasattr(examples, "__len__")
    ):
        raise InputError(
            f"examples is a {type(examples).__name__}. Give a list of examples, or one data set."
        )
    if isinstance(examples, Iterable):
        return iter(examples)
    return (examples[number] for number in range(len(examples)))


def _named(example: Any, naming: Naming) -> dict[str, Any]:
    if isinstance(example, list | tuple | range) and (not example or isinstance(example[0], Number)):
        return {"input_ids": example}
    named = naming.of_record(example, fixed=("input_ids", "labels"))
    return {key: value for key, value in named.items() if value is not None}


class ExpectedTexts:
    """All texts that have tokens. A place is an index into `tokens`.

    Attributes:
        data: The bytes of `tokens`.
        labels: Each token's label. Where an example gives none, it is the token.
        token_columns: Further values for each place, NaN where there is none.
        example_columns: Further values for each example, likewise.
        other_keys: The examples' keys that are not applied here, each with whether it holds numbers.
        starts, lengths, examples, sides, weights: For each text, its place, its size, its example's number, its
            side of a pair, and its weight.
        labelled: For each text, whether its example gives labels or a mask.
        copies: The places of the texts, by the hash of their bytes.
        packed: Whether the examples are rows with ``seq_lengths``.
        in_parts: Whether they are pairs, or prompts with completions.
    """

    def __init__(self, examples: Any, naming: Naming) -> None:
        self.data, self.label_data = bytearray(_GAP_BYTES), bytearray(_IGNORE_BYTES)
        self.copies: dict[int, list[int]] = {}
        self.other_keys: dict[str, bool] = {}
        self.packed = self.in_parts = False
        self._token_values: dict[str, bytearray] = {}
        self._example_values: dict[str, dict[int, float]] = {}
        self._facts: list[tuple[int, int, int, int, float, bool]] = []
        number = -1
        for number, example in enumerate(_each(examples)):
            try:
                self._add(number, _named(example, naming))
            except Undecodable as error:
                raise InputError(
                    f"example {number} cannot be read: {error}. Give tokenized examples."
                ) from None
        self.tokens: Array = np.frombuffer(self.data, np.int32)
        self.labels: Array = np.frombuffer(self.label_data, np.int32)
        facts = np.array(self._facts, np.float64).reshape(-1, 6).T
        self.starts, self.lengths, self.examples, self.sides = facts[:4].astype(np.int64)
        self.weights, self.labelled = facts[4].copy(), facts[5] != 0
        self.text_at = {start: text for text, start in enumerate(self.starts.tolist())}
        self.token_columns = {key: np.frombuffer(self._filled(key), np.float32) for key in self._token_values}
        self.example_columns = {key: np.full(number + 1, np.nan) for key in self._example_values}
        for key, values in self._example_values.items():
            self.example_columns[key][list(values)] = list(values.values())
        del self._facts, self._example_values

    def _add(self, number: int, example: dict[str, Any]) -> None:
        texts = _texts(example)
        self.packed |= "seq_lengths" in example
        self.in_parts |= "input_ids" not in example and ("chosen_ids" in example or "prompt_ids" in example)
        for key in example.keys() - _APPLIED:
            values = _numbers(example[key])
            self.other_keys[key] = values is not None
            if values is not None and values.size == 1 and not (texts and key in texts[0].columns):
                self._example_values.setdefault(key, {})[number] = float(values.item())
        weight = self._example_values.get("example_weight", {}).get(number, 1.0)
        for text in texts:
            if len(text.tokens):
                self._add_text(number, text._replace(weight=text.weight * weight))

    def _add_text(self, number: int, text: ExpectedText) -> None:
        if text.tokens.dtype.itemsize > ID_BYTES and text.tokens.max() > HIGHEST_ID:
            raise Undecodable(f"it has an id above {HIGHEST_ID:,}")
        start, data = len(self.data) // ID_BYTES, text.tokens.astype(np.int32).tobytes()
        for key, values in text.columns.items():
            self._filled(key).extend(values.astype(np.float32).tobytes())
        self.copies.setdefault(hash(data), []).append(start)
        self.data += data + _GAP_BYTES
        self.label_data += (
            data if text.labels is None else text.labels.astype(np.int32).tobytes()
        ) + _IGNORE_BYTES
        self._facts.append((start, len(text.tokens), number, text.side, text.weight, text.labels is not None))

    def _filled(self, key: str) -> bytearray:
        """A column's bytes, made as long as the tokens so far."""
        values = self._token_values.setdefault(key, bytearray())
        values += np.float32(np.nan).tobytes() * ((len(self.data) - len(values)) // ID_BYTES)
        return values

    def text_of(self, place: int) -> int:
        text = self.text_at.get(place)
        return int(self.starts.searchsorted(place, "right")) - 1 if text is None else text

    def example_of(self, place: int) -> int:
        return int(self.examples[self.text_of(place)])

    def weights_at(self, place: int, offsets: Array) -> Array:
        """The weights of some tokens from a place on."""
        weights = np.full(len(offsets), self.weights[self.text_of(place)])
        if "loss_weights" in self.token_columns:
            weights *= np.nan_to_num(self.token_columns["loss_weights"][place + offsets], nan=1.0)
        return weights

    @cached_property
    def _endings(self) -> Array:
        return np.unique((self.lengths << 32) + self.tokens[self.starts + self.lengths - 1])

    def lengths_that_end_as(self, tokens: Array) -> list[int]:
        """Each length at which some text ends with the token that these have there."""
        endings = (np.arange(1, len(tokens) + 1) << 32) + tokens
        nearest = self._endings[self._endings.searchsorted(endings).clip(max=len(self._endings) - 1)]
        return (1 + np.flatnonzero(nearest == endings)).tolist()

    def is_gap(self, place: int) -> bool:
        return bool(self.tokens[place] == GAP)

    def holds(self, place: int, data: bytes) -> bool:
        """Whether the tokens with these bytes stand at a place."""
        return place > 0 and self.data.startswith(data, ID_BYTES * place)

    def per_text(self, flags: Array) -> Array:
        """How many of each text's places have a flag."""
        return np.add.reduceat(flags, self.starts, dtype=np.int32) if len(self.starts) else self.starts
