"""The shape of rows that need tokenizing."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from batchspec.data.readers.hints import find_rename, unknown_keys
from batchspec.data.readers.shapes import (
    GROUP,
    OTHER_WEIGHTS,
    WEIGHT,
    check_number,
    check_rename,
    filled_keys,
    keys_of,
    named_as_mask,
)
from batchspec.fast.chats.encoding import EncodedText, Encoder, Tokenizing
from batchspec.fast.chats.limits import characters_in
from batchspec.fast.chats.rendering import RenderedRecord
from batchspec.fast.chats.spellings.layouts import KEYS, ParsedRecord, Row, UnknownLayout, read_example
from batchspec.fast.chats.spellings.messages import INSIDE_MESSAGES, MEDIA, is_message
from batchspec.fast.core.arrow import from_numpy, list_array, numpy_type
from batchspec.fast.core.lengths import offsets_of
from batchspec.fast.core.notes import DIVIDED, Notes
from batchspec.fast.core.records import BadRow, Record, renamed
from batchspec.spec import InputError, OptionError
from batchspec.spec.columns import IGNORE, TARGET_COLUMNS
from batchspec.spec.preferences import PAIR_IDS, PAIRED, UNPAIRED

_IDS, _MASK = pa.list_(pa.int32()), pa.list_(pa.int8())
_NUMBERS = {
    "document": (WEIGHT, GROUP),
    "pair": PAIRED.numbers,
    "labelled example": tuple(name for name in UNPAIRED.numbers if name != "label"),
}
_ONE_COLUMN = "To read one column alone, name it with --text-column"


class TextRow(NamedTuple):
    """A checked row, and the columns that it was made from.

    Attributes:
        number: Tells it from the other rows of the input, however they are divided among tasks.
    """

    rendered: RenderedRecord
    numbers: dict[str, float]
    used: set[str]
    number: int = 0

    @property
    def characters(self) -> int:
        if not self.rendered.is_whole:
            return characters_in(self.rendered.parsed.first)
        return sum(len(rendering.text) for rendering in self.rendered.renderings)


@dataclass(frozen=True)
class Text:
    """Rows of text or messages, in any layouts that give the same kind of example.

    Attributes:
        kind: That of the first rows.
        mask: The column that says which tokens of a document are targets, if in the first rows they are not all.
        numbers: The columns with a number for each row that are passed on.
        rename: The user's new names, and the usual spelling of keys that a table's header spells otherwise.
        watched: The columns that are not applied, and may make a row a broken one.
        may_divide: Whether a row may become several documents of one ``prefix_group``.
    """

    how: Tokenizing
    kind: str
    mask: str | None
    numbers: tuple[str, ...]
    rename: dict[str, str]
    watched: tuple[str, ...] = ()
    may_divide: bool = False

    @property
    def keys(self) -> tuple[str, ...]:
        """Every column that is looked at."""
        return (*KEYS, *_NUMBERS[self.kind], *self.rename, *self.watched, self.how.text_column or "text")

    @property
    def schema(self) -> pa.Schema:
        return self._schema_with(self.mask)

    def _schema_with(self, mask: str | None) -> pa.Schema:
        if self.kind == "pair":
            fields = [(name, _IDS) for name in PAIR_IDS]
        elif self.kind == "document":
            fields = [("input_ids", _IDS)] if mask is None else [("input_ids", _IDS), (mask, _MASK)]
        else:
            fields = [("prompt_ids", _IDS), ("completion_ids", _IDS), ("label", pa.int8())]
        fields += [(name, pa.float64()) for name in self.numbers if name != GROUP]
        return pa.schema(fields + [(GROUP, pa.int64())] * (self.may_divide or GROUP in self.numbers))

    def needless(self, notes: Notes) -> list[str]:
        """The columns that say nothing, once all the rows are read. Without them, the data is what TRL would make."""
        return [] if GROUP in self.numbers or DIVIDED in notes.counts else [GROUP]

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self.how)

    @cached_property
    def _has_template(self) -> bool:
        return bool(self.how.template())

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_encoder"}

    @cached_property
    def _renames(self) -> tuple[dict[str, str], dict[str, str]]:
        """For a record's own keys, and inside its messages. The new name tells which is meant."""
        inside = {old: new for old, new in self.rename.items() if new in INSIDE_MESSAGES}
        return {old: new for old, new in self.rename.items() if old not in inside or new in KEYS}, inside

    def read(self, record: Record) -> tuple[ParsedRecord, Row]:
        outside, inside = self._renames
        row = Row(renamed(record, outside), inside)
        return read_example(row, self._has_template, self.how.text_column), row

    def used_keys(self, record: Record, row: Row) -> set[str]:
        """What the row used, under the names that the record has."""
        if not self.rename:
            return row.used
        taken = {old: new for old, new in self._renames[0].items() if old in record and new in row.used}
        replaced = {new for old, new in taken.items() if record[old] is not None and new in record}
        return (row.used - replaced) | taken.keys()

    def check(self, record: Record, place: str) -> TextRow:
        """What `convert` needs of a row. Raises `BadRow`."""
        example, row = self.read(record)
        if example.kind != self.kind:
            way_on = "Keep them in two files"
            if "pair" not in (example.kind, self.kind) and row.find("label"):
                key = next((old for old, new in self.rename.items() if new == "label"), "label")
                way_on += (
                    f". If its {key!r} is a class, and does not judge the answer, pass --rename {key}=class"
                )
            raise BadRow(f"it is a {example.kind}, and the first rows are each a {self.kind}. {way_on}")
        numbers = {name: _number(name, row.take(name)) for name in self.numbers}
        for name in _NUMBERS[self.kind]:
            if name not in self.numbers and row.find(name):
                raise BadRow(f"it has {name!r}, which the first rows lack")
        if self.how.text_column is None:
            if not example.is_chat and is_message(row.record):
                raise BadRow(
                    f"it is one message. Write each conversation as one list of messages. {_ONE_COLUMN}"
                )
            for name in row.record.keys() - row.used:
                _check_left_out(name, row.record[name], example)
        return TextRow(self._encoder.render(example, place), numbers, self.used_keys(record, row))

    def convert(self, rows: Sequence[TextRow], notes: Notes, counts: list[int] | None = None) -> pa.Table:
        """Checked rows as a table. It has a mask if they need one, even if the first rows did not.

        `counts` gets the number of examples that each row has become.
        """
        if self.schema.names == ["input_ids"] and not any(
            row.rendered.parsed.is_chat or row.rendered.parsed.sides for row in rows
        ):
            if counts is not None:
                counts += [1] * len(rows)
            ids = self._encoder.encode_plain([row.rendered for row in rows])
            return pa.Table.from_arrays([_as_arrow(ids, _IDS)], schema=self.schema)
        examples: list[dict[str, Any]] = []
        mask = self.mask
        for row, encoded in zip(rows, self._encoder.encode([row.rendered for row in rows], notes)):
            rendered, texts = row.rendered, encoded.texts
            if counts is not None:
                counts.append(len(texts) if self.kind == "document" else min(len(texts), 1))
            if self.kind != "document":
                examples += [_sides(texts) | row.numbers | {"label": rendered.parsed.label}] if texts else []
                continue
            if mask is None and not all(text.targets.all() for text in texts):
                mask = "assistant_masks"
            if encoded.is_divided:
                notes.add(DIVIDED, rendered.place)
            numbers = ({GROUP: _group_of(row)} if self.may_divide else {}) | row.numbers
            examples += [{"input_ids": text.ids, "mask": text.targets} | numbers for text in texts]
        schema = self._schema_with(mask)
        columns = [
            _as_arrow(
                [example["mask" if field.name == mask else field.name] for example in examples], field.type
            )
            for field in schema
        ]
        return pa.Table.from_arrays(columns, schema=schema)


def _sides(texts: list[EncodedText]) -> dict[str, Any]:
    names = PAIR_IDS[1:] if len(texts) == 2 else ["completion_ids"]
    sides = {name: text.ids[text.seam :] for name, text in zip(names, texts)}
    return {"prompt_ids": texts[0].ids[: texts[0].seam], **sides}


def _group_of(row: TextRow) -> int:
    """A hash, so that data which was read apart can be joined. It has 52 bits, which a float holds exactly."""
    digest = hashlib.sha256(f"{row.number} {row.rendered.renderings[-1].text}".encode()).hexdigest()
    return int(digest[:13], 16)


def _check_left_out(name: str, value: object, example: ParsedRecord) -> None:
    """Refuse a row that would be trained on wrongly without one of its columns."""
    has_roles = example.is_chat or bool(example.sides)
    if name in MEDIA and has_roles and value not in (None, "", "[]", []):
        raise BadRow(
            f"it has {name!r}, and only text is read here, so its answers would lose what they are about. For "
            f"pictures, use fast.VisionSFTCollator or fast.VisionPreferenceCollator. {_ONE_COLUMN}"
        )
    is_weight = name in OTHER_WEIGHTS or (name == "weight" and has_roles)
    if is_weight and isinstance(value, int | float) and value != 1 and example.kind == "document":
        raise BadRow(
            f"its {name!r} is not applied. To scale its loss, pass --rename {name}={WEIGHT}. {_ONE_COLUMN}"
        )
    if not isinstance(value, list) or (has_roles and name in TARGET_COLUMNS):
        return
    numbers = (own for own in value if isinstance(own, int | float))
    is_mask = named_as_mask(name) or (
        name == "label" and example.is_chat
    )  # ERNIE's has a 0 or 1 for each answer.
    if (name == "labels" and IGNORE in value) or (is_mask and 0 in numbers):
        raise BadRow(
            f"its {name!r} seems to say what to train on, but is not applied to text. Write 'weight': 0 on the "
            f"answers that are no targets, or read its input_ids without a tokenizer. {_ONE_COLUMN}"
        )


def _number(name: str, value: object) -> float:
    if isinstance(value, str):  # As in CSV.
        with suppress(ValueError):
            value = int(value) if name == GROUP else float(value)
    return check_number(name, value)


def _as_arrow(values: list[Any], kind: pa.DataType) -> pa.Array:
    """Quicker than Arrow's own conversion."""
    if kind not in (_IDS, _MASK):
        return from_numpy(np.array(values, numpy_type(kind)))
    offsets = offsets_of(np.fromiter(map(len, values), np.int64, len(values)))
    return list_array(
        offsets, from_numpy(np.concatenate([np.empty(0, numpy_type(kind.value_type)), *values]))
    )


def _mask_of(example: ParsedRecord, how: Tokenizing) -> str | None:
    if example.sides:
        return "completion_mask"
    return "assistant_masks" if example.is_chat and how.assistant_only_loss else None


def detect_text(
    sample: Sequence[Record], how: Tokenizing, where: str, rename: Mapping[str, str] | None = None
) -> Text | None:
    """The shape of rows that need tokenizing, from the first few. None if they are tokenized already."""
    given, filled = check_rename(rename), filled_keys(sample)
    others = sorted(filled - {how.text_column, *given})
    usual = {key: key.strip().lower().replace(" ", "_") for key in others}
    given |= {key: given[name] for key, name in usual.items() if name in given.keys() - filled}
    wanted = {*KEYS, WEIGHT, *PAIRED.numbers, how.text_column} - filled - set(given.values())
    names = {key: name for key, name in usual.items() if name in wanted} | given
    reader, present = Text(how, "document", None, (), names), {names.get(key, key) for key in filled}

    examples, is_known = [], not sample
    for record in sample:
        try:
            examples.append(reader.read(record)[0])
            is_known = True
        except BadRow as fault:  # It is reported when its turn comes.
            is_known |= not isinstance(fault, UnknownLayout)
    is_tokenized = how.text_column is None and bool(present & {"input_ids", "prompt_ids"})
    if is_tokenized and not (is_known and present & {"text", "messages", "completion", "chosen"}):
        return None
    if not is_known and how.text_column is not None:
        raise InputError(
            f"{where} has no column {how.text_column!r}. The columns present are: "
            f"{', '.join(map(repr, keys_of(sample))) or 'none'}. Correct --text-column, or leave it out."
        )
    if sample and not examples:
        hint = None if given or how.text_column else _find_hint(sample, how, names)
        if hint or not is_known:
            raise unknown_keys(where, sample, hint)
    _check_tokenizer(how, examples)

    [(kind, _)] = Counter(example.kind for example in examples).most_common(1) or [("document", 0)]
    masks = {_mask_of(example, how) for example in examples}
    mask = next((name for name in ("assistant_masks", "completion_mask") if name in masks), None)
    numbers = tuple(name for name in _NUMBERS[kind] if name in present)
    watched = (
        "role",
        "labels",
        "loss_mask",
        "weight",
        *OTHER_WEIGHTS,
        *filter(named_as_mask, keys_of(sample)),
    )
    if any(example.is_chat or example.sides for example in examples):  # Pictures take long to read.
        watched += MEDIA
    may_divide = kind == "document" and not how.whole_chats and any(example.is_chat for example in examples)
    return Text(how, kind, mask, numbers, names, watched, may_divide)


def _find_hint(sample: Sequence[Record], how: Tokenizing, spellings: dict[str, str]) -> dict[str, str] | None:
    def read(record: Record, rename: Mapping[str, str]) -> tuple[ParsedRecord, set[str]]:
        reader = Text(how, "document", None, (), spellings | dict(rename))
        example, row = reader.read(record)
        return example, reader.used_keys(record, row) | {WEIGHT}

    return find_rename(sample, read, bool(how.template()))


def _check_tokenizer(how: Tokenizing, examples: Sequence[ParsedRecord]) -> None:
    tokenizer, has_chats = how.load(), any(example.is_chat for example in examples)
    if how.eos_token is not None and how.eos_token not in tokenizer.get_vocab():
        raise OptionError(
            f"eos_token={how.eos_token!r} is not one of the tokenizer's tokens. Give one that is."
        )
    if how.cut_turns is not None and examples and not has_chats:
        raise OptionError(
            "cut_turns is for conversations, and these rows hold plain text. Leave it out.", "CHAT-3"
        )
