"""The shape of rows that need tokenizing."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from batchspec.data.readers.shapes import WEIGHT, check_number, filled_keys, keys_of
from batchspec.fast.chats.encoding import Encoder, Rendered, Tokenizing, Tokens
from batchspec.fast.chats.layouts import KEYS, KNOWN, Example, Row, UnknownLayout, read_example
from batchspec.fast.core.arrow import from_numpy, list_array, numpy_type
from batchspec.fast.core.lengths import offsets_of
from batchspec.fast.core.notes import Notes
from batchspec.fast.core.records import BadRow, Record
from batchspec.spec import InputError, OptionError
from batchspec.spec.preferences import PAIR_IDS, PAIRED, UNPAIRED

_IDS, _MASK = pa.list_(pa.int32()), pa.list_(pa.int8())
_NUMBERS = {
    "document": (WEIGHT,),
    "pair": PAIRED.numbers,
    "labelled example": tuple(name for name in UNPAIRED.numbers if name != "label"),
}


class TextRow(NamedTuple):
    """A checked row, and the columns that it was made from."""

    rendered: Rendered
    numbers: dict[str, float]
    used: set[str]


@dataclass(frozen=True)
class Text:
    """Rows of text or messages, in any layouts that give the same kind of example.

    Attributes:
        kind: That of the first rows.
        mask: The column that says which tokens of a document are targets, if they are not all.
        numbers: The columns with a number for each row that are passed on.
        spellings: Of keys that the first rows spell otherwise, as a table's header may, the usual spelling.
    """

    how: Tokenizing
    kind: str
    mask: str | None
    numbers: tuple[str, ...]
    spellings: dict[str, str]

    @property
    def keys(self) -> tuple[str, ...]:
        """Every column that is looked at."""
        return (*KEYS, *_NUMBERS[self.kind], *self.spellings, self.how.text_column or "text")

    @property
    def schema(self) -> pa.Schema:
        if self.kind == "pair":
            fields = [(name, _IDS) for name in PAIR_IDS]
        elif self.kind == "document":
            fields = [("input_ids", _IDS)] if self.mask is None else [("input_ids", _IDS), (self.mask, _MASK)]
        else:
            fields = [("prompt_ids", _IDS), ("completion_ids", _IDS), ("label", pa.int8())]
        return pa.schema(fields + [(name, pa.float64()) for name in self.numbers])

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self.how)

    @cached_property
    def _has_template(self) -> bool:
        return bool(self.how.template())

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_encoder"}

    def read(self, record: Record) -> tuple[Example, Row]:
        if self.spellings:
            record = {self.spellings.get(key, key): value for key, value in record.items()}
        row = Row(record)
        return read_example(row, self._has_template, self.how.text_column), row

    def check(self, record: Record, place: str) -> TextRow:
        """What `convert` needs of a row. Raises `BadRow`."""
        example, row = self.read(record)
        if example.kind != self.kind:
            raise BadRow(
                f"it is a {example.kind}, and the first rows are each a {self.kind}. Keep them in two files"
            )
        if self.kind == "document" and self.mask is None and _mask_of(example, self.how):
            raise BadRow(
                "only part of it is to be trained on, and the first rows are trained on whole. Put it first"
            )
        numbers = {name: _number(name, row.take(name)) for name in self.numbers}
        for name in _NUMBERS[self.kind]:
            if name not in self.numbers and row.find(name):
                raise BadRow(f"it has {name!r}, which the first rows lack")
        used = row.used | {key for key, usual in self.spellings.items() if usual in row.used}
        return TextRow(self._encoder.render(example, place), numbers, used)

    def convert(self, rows: Sequence[TextRow], notes: Notes) -> pa.Table:
        """Checked rows as a table."""
        columns: dict[str, list[Any]] = {name: [] for name in self.schema.names}
        for index, tokens in self._encoder.encode([row.rendered for row in rows], notes):
            values = self._lists(tokens) | rows[index].numbers | {"label": rows[index].rendered.example.label}
            for name, column in columns.items():
                column.append(values[name])
        return pa.Table.from_arrays(
            [_as_arrow(columns[field.name], field.type) for field in self.schema], schema=self.schema
        )

    def _lists(self, tokens: Tokens) -> dict[str, Any]:
        if self.kind == "document":
            return {"input_ids": tokens.wholes[0], self.mask or "": tokens.targets}
        names = PAIR_IDS[1:] if self.kind == "pair" else ["completion_ids"]
        sides = {name: ids[tokens.seam :] for name, ids in zip(names, tokens.wholes)}
        return {"prompt_ids": tokens.wholes[0][: tokens.seam], **sides}


def _number(name: str, value: object) -> float:
    if isinstance(value, str):  # As in CSV.
        with suppress(ValueError):
            value = float(value)
    return check_number(name, value)


def _as_arrow(values: list[Any], kind: pa.DataType) -> pa.Array:
    """Quicker than Arrow's own conversion."""
    if kind not in (_IDS, _MASK):
        return from_numpy(np.array(values, numpy_type(kind)))
    offsets = offsets_of(np.fromiter(map(len, values), np.int64, len(values)))
    if kind == _MASK:
        return list_array(offsets, from_numpy(np.concatenate([np.empty(0, np.int8), *values])))
    return list_array(offsets, from_numpy(np.fromiter(chain.from_iterable(values), np.int32, offsets[-1])))


def _mask_of(example: Example, how: Tokenizing) -> str | None:
    if example.sides:
        return "completion_mask"
    return "assistant_masks" if example.is_chat and how.assistant_only_loss else None


def detect_text(sample: Sequence[Record], how: Tokenizing, where: str) -> Text | None:
    """The shape of rows that need tokenizing, from the first few. None if they are tokenized already."""
    filled = filled_keys(sample)
    usual = {key: key.strip().lower().replace(" ", "_") for key in sorted(filled) if key != how.text_column}
    wanted = {*KEYS, WEIGHT, *PAIRED.numbers, how.text_column} - filled
    spellings = {key: name for key, name in usual.items() if name in wanted}
    reader = Text(how, "document", None, (), spellings)

    examples, is_known = [], not sample
    for record in sample:
        try:
            examples.append(reader.read(record)[0])
            is_known = True
        except BadRow as fault:  # It is reported when its turn comes.
            is_known |= not isinstance(fault, UnknownLayout)
    is_tokenized = how.text_column is None and bool(filled & {"input_ids", "prompt_ids"})
    if is_tokenized and not filled & {"text", "messages", "completion", "chosen"}:
        return None
    if not is_known:
        if is_tokenized:
            return None
        raise InputError(
            f"{where} has no column {how.text_column or 'text'!r}. The columns present are: "
            f"{', '.join(map(repr, keys_of(sample))) or 'none'}. Name the one to tokenize with --text-column, "
            f"or provide {KNOWN}. In a table, the header must be the first line."
        )
    _check_tokenizer(how, examples)

    [(kind, _)] = Counter(example.kind for example in examples).most_common(1) or [("document", 0)]
    masks = {_mask_of(example, how) for example in examples}
    mask = next((name for name in ("assistant_masks", "completion_mask") if name in masks), None)
    present = {spellings.get(key, key) for key in filled}
    return Text(how, kind, mask, tuple(name for name in _NUMBERS[kind] if name in present), spellings)


def _check_tokenizer(how: Tokenizing, examples: Sequence[Example]) -> None:
    tokenizer, has_chats = how.load(), any(example.is_chat for example in examples)
    if how.eos_token is not None and how.eos_token not in tokenizer.get_vocab():
        raise OptionError(
            f"eos_token={how.eos_token!r} is not one of the tokenizer's tokens. Give one that is."
        )
    if how.cut_turns is not None and examples and not has_chats:
        raise OptionError(
            "cut_turns is for conversations, and these rows hold plain text. Leave it out.", "CHAT-3"
        )
    if has_chats and getattr(tokenizer, "sanitize_control_tokens", False):
        raise OptionError("the tokenizer's sanitize_control_tokens is not supported. Turn it off.", "CHAT-1")
