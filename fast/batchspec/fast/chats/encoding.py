"""From examples in the one form to ids and targets. The ids are those of TRL's preparation."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, cast

import numpy as np

from batchspec.fast.chats.cutting import CUT_TURNS, CutTurns, cut_conversation
from batchspec.fast.chats.layouts import Example
from batchspec.fast.chats.marks import Message
from batchspec.fast.chats.messages import IS_TARGET
from batchspec.fast.chats.targets import tokens_over
from batchspec.fast.chats.templates import Rendering, Template, refusal
from batchspec.fast.chats.tokenizers import Encoded, encode, load_tokenizer
from batchspec.fast.core.notes import Notes
from batchspec.fast.core.records import BadRow
from batchspec.fast.kernels import Array
from batchspec.spec import OptionError
from batchspec.spec.options.checks import check_choice, check_integer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

AnyTokenizer: TypeAlias = "str | os.PathLike[str] | PreTrainedTokenizerBase"
_KEPT_TEMPLATES = 64


@dataclass(frozen=True, kw_only=True)
class Tokenizing:
    """How to tokenize. `tokenizer` is a name, a path or a transformers tokenizer."""

    tokenizer: AnyTokenizer
    eos_token: str | None = None
    text_column: str | None = None
    chat_template: str | None = None
    assistant_only_loss: bool = True
    cut_turns: CutTurns | None = None
    cut_length: int | None = None

    def __post_init__(self) -> None:
        if (self.cut_turns is None) != (self.cut_length is None):
            raise OptionError("cut_turns and max_length work together. Give both, or neither.", "CHAT-3")
        if self.cut_turns is not None:
            check_choice("cut_turns", self.cut_turns, CUT_TURNS, "CHAT-3")
            check_integer("max_length", self.cut_length, "CHAT-3")

    def load(self) -> "PreTrainedTokenizerBase":
        if isinstance(self.tokenizer, str | os.PathLike):
            return load_tokenizer(os.fspath(self.tokenizer), self.eos_token)
        return getattr(self.tokenizer, "tokenizer", self.tokenizer)

    def template(self) -> object:
        """The text of the chat template, several by name, or None. A processor may have one of its own."""
        return (
            self.chat_template or getattr(self.tokenizer, "chat_template", None) or self.load().chat_template
        )


class Rendered(NamedTuple):
    """An example as text.

    Attributes:
        prompt: The prompt alone, if there is one.
        wholes: The whole text or conversation, once for each side.
    """

    example: Example
    place: str
    prompt: str | None
    wholes: list[Rendering]
    notes: Notes


class Tokens(NamedTuple):
    """An example as ids.

    Attributes:
        wholes: As in `Rendered`.
        seam: The number of ids that are the prompt's.
        targets: Of the first whole, 1 for each id that is a target.
    """

    wholes: list[list[int]]
    seam: int
    targets: Array


class Encoder:
    """Renders examples one by one, and tokenizes them in batches."""

    def __init__(self, how: Tokenizing) -> None:
        self._how, self._tokenizer = how, how.load()
        # A tokenizer takes longer to give these than a row takes to check.
        self._end_token = str(how.eos_token or self._tokenizer.eos_token or "")
        self._end_id, self._start_id = (
            self._tokenizer.convert_tokens_to_ids(self._end_token),
            self._tokenizer.bos_token_id,
        )
        self._spells_tokens = bool(getattr(self._tokenizer, "split_special_tokens", False))
        self._source = how.template()
        self._templates: dict[tuple[str, str], Template] = {}

    def render(self, example: Example, place: str) -> Rendered:
        """Raises `BadRow`."""
        notes = Notes()
        prompt, wholes = (
            self._render_chat(example, place, notes) if example.is_chat else self._render_text(example)
        )
        try:
            for whole in wholes:
                whole.text.encode()
        except UnicodeEncodeError:
            raise BadRow("its text holds half of a Unicode surrogate pair") from None
        return Rendered(example, place, prompt, wholes, notes)

    def _render_text(self, example: Example) -> tuple[str | None, list[Rendering]]:
        if not self._end_token:
            raise OptionError("the tokenizer names no end token. Set its eos_token.")
        first, end = str(example.first), self._end_token
        prompt, endings = (first, list(map(str, example.sides))) if example.sides else (None, [first])
        if not self._spells_tokens:  # Otherwise its id is added later.
            endings = [ending.removesuffix(end) + end for ending in endings]
        return prompt, [Rendering((prompt or "") + ending, None, []) for ending in endings]

    def _render_chat(self, example: Example, place: str, notes: Notes) -> tuple[str | None, list[Rendering]]:
        template, tools = self._template(example), example.options.get("tools")
        first, sides = cast(list[Message], example.first), cast(Sequence[list[Message]], example.sides)
        if self._spells_tokens:
            notes.add("spelled_tokens", place)
        if not sides:
            is_chosen = any(IS_TARGET in message for message in first)
            if is_chosen and not self._how.assistant_only_loss:
                notes.add("unread_field", f"{place} (a message's weight, since every token is a target)")
            return None, [template.render(first, tools, self._how.assistant_only_loss, notes, place)]

        wholes = []
        for name, side in zip((" (chosen)", " (rejected)") if len(sides) == 2 else ("",), sides):
            has_others = any(message["role"] != "assistant" or IS_TARGET in message for message in side)
            if has_others and example.kind != "document":
                notes.add("not_only_answers", place + name)
            with_targets = has_others and example.kind == "document" and self._how.assistant_only_loss
            of_side = Notes()
            wholes.append(template.render(first + side, tools, with_targets, of_side, place))
            notes.unite(of_side)
        try:
            return template.text(template.readable(first, Notes(), place), True, tools), wholes
        except Exception as error:  # A template is a program, and may raise anything.
            raise refusal(error) from None

    def _template(self, example: Example) -> Template:
        settings = {key: value for key, value in example.options.items() if key != "tools"}
        source = settings.pop("chat_template", self._source)
        if not source:
            raise OptionError(
                "the rows hold messages, but the tokenizer has no chat template. Use the tokenizer of an "
                "instruction-tuned model, or give a template with --chat-template (in Python, chat_template)."
            )
        chosen = source if isinstance(source, str) else None
        source = self._tokenizer.get_chat_template(chosen, example.options.get("tools"))
        key = source, json.dumps(settings, sort_keys=True, default=repr)
        if key not in self._templates:
            if len(self._templates) == _KEPT_TEMPLATES:
                self._templates = {}
            self._templates[key] = Template(self._tokenizer, source, settings)
        return self._templates[key]

    def encode(self, rows: Sequence[Rendered], notes: Notes) -> Iterator[tuple[int, Tokens]]:
        """The examples of each row, with its index: one, unless its turns are cut."""
        for index, (row, tokens) in enumerate(zip(rows, self._tokenize(rows))):
            is_long = self._how.cut_length is not None and max(map(len, tokens.wholes)) > self._how.cut_length
            if is_long and row.example.is_chat:
                yield from ((index, part) for part in self._cut(row, notes))
            else:
                notes.extend(row.notes)
                yield index, tokens

    def _tokenize(self, rows: Sequence[Rendered]) -> list[Tokens]:
        groups: dict[tuple[bool, bool], list[str]] = {}
        for row in rows:
            texts = groups.setdefault(_way_of(row), [])
            texts += [whole.text for whole in row.wholes]
            if row.prompt is not None:
                texts.append(row.prompt)
        encoded = {
            (is_chat, with_offsets): iter(
                encode(self._tokenizer, texts, special=not is_chat, with_offsets=with_offsets)
            )
            for (is_chat, with_offsets), texts in groups.items()
        }
        return [self._tokens_of(row, encoded[_way_of(row)]) for row in rows]

    def _tokens_of(self, row: Rendered, encoded: Iterator[Encoded]) -> Tokens:
        wholes = [next(encoded) for _ in row.wholes]
        ids = [whole.ids for whole in wholes]
        # Tokens may merge across the seam, so a completion begins where the ids part.
        seam = 0 if row.prompt is None else _common_length([next(encoded).ids, *ids])
        if not row.example.is_chat:
            if self._spells_tokens:
                ids = [[*own, self._end_id] for own in ids]
            self._note_doubles(row, ids[0])
        targets = np.ones(len(ids[0]), np.int8)
        if row.wholes[0].targets is not None:
            targets = _mark_targets(row, wholes[0])
        targets[:seam] = 0
        return Tokens(ids, seam, targets)

    def _note_doubles(self, row: Rendered, ids: list[int]) -> None:
        text = row.wholes[0].text
        if ids[:2] == [self._start_id] * 2 and text.removesuffix(self._end_token):
            row.notes.add("doubled_start", row.place)
        ended_before = text.removesuffix(self._end_token).rstrip().endswith(self._end_token)
        if (ids[-2:] == [self._end_id] * 2 and len(ids) > 2) or (ended_before and not self._spells_tokens):
            row.notes.add("doubled_end", row.place)

    def _cut(self, row: Rendered, notes: Notes) -> list[Tokens]:
        """CHAT-3. After a prompt, the sides are the last answer, and only the prompt's first exchanges can go."""
        example, messages = row.example, cast(list[Message], row.example.first)
        roles = [message["role"] for message in messages] + ["assistant"] * bool(example.sides)
        tried: dict[tuple[int, ...], Tokens] = {}

        def fits(numbers: list[int]) -> bool:
            kept = [messages[number] for number in numbers if number < len(messages)]
            try:
                part = self.render(replace(example, first=kept), row.place)
            except BadRow:
                return False
            [tokens] = self._tokenize([part])
            tried[tuple(numbers)] = tokens
            return max(map(len, tokens.wholes)) <= (self._how.cut_length or 0)

        cut = cut_conversation(roles, "keep_end" if example.sides else str(self._how.cut_turns), fits)
        notes.extend(row.notes)
        for exchange in cut.too_long:
            notes.add("exchange_too_long", f"{row.place}, from message {exchange.start + 1}")
        if cut.left_out:
            notes.add(
                "turns_cut", f"{row.place} ({len(cut.left_out):,} of {len(roles):,})", len(cut.left_out)
            )
        return [tried[tuple(numbers)] for numbers in cut.examples]


def _way_of(row: Rendered) -> tuple[bool, bool]:
    return row.example.is_chat, row.wholes[0].targets is not None


def _mark_targets(row: Rendered, encoded: Encoded) -> Array:
    """CHAT-1. A token that holds some of an answer is a target, unless it also holds another's text."""
    rendering, targets = row.wholes[0], np.zeros(len(encoded.ids), np.int8)
    for answer in rendering.targets or ():
        tokens = tokens_over(encoded.offsets, answer.start, answer.end)
        targets[tokens.start : tokens.stop] = 1
    for span in rendering.others:
        tokens = tokens_over(encoded.offsets, span.start, span.end)
        if span.start < span.end and targets[tokens.start : tokens.stop].any():
            targets[tokens.start : tokens.stop] = 0
            row.notes.add("merged_with_prompt", f"{row.place}, message {span.message + 1}")
    return targets


def _common_length(lists: Sequence[list[int]]) -> int:
    first, *others = lists
    if all(other[: len(first)] == first for other in others):
        return len(first)
    return next((at for at, ids in enumerate(zip(*lists)) if len(set(ids)) > 1), min(map(len, lists)))
