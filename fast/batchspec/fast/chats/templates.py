"""A tokenizer's chat template, asked in the way that it understands."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from typing import TYPE_CHECKING, NamedTuple

from batchspec.fast.chats.marks import REASONING, Located, Message, Span, locate, tags_in
from batchspec.fast.chats.messages import IS_TARGET, ROLES
from batchspec.fast.chats.targets import (
    ANSWER,
    CALL,
    QUESTION,
    RESULT,
    Answer,
    Frame,
    find_answers,
    has_generation_markers,
    learn_frame,
)
from batchspec.fast.core.notes import Notes
from batchspec.fast.core.records import BadRow
from batchspec.spec.errors import require
from batchspec.spec.shapes import JsonObject

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_READ_BY_US = ("role", "content", "tool_calls", "tool_call_id", "id", IS_TARGET, *REASONING)
_TOOL = {"name": "lookup", "description": "Described", "parameters": {"type": "object", "properties": {}}}
_OTHER_WAY = "Use a template with generation markers, or train on every token with --no-assistant-only-loss"


class Habits(NamedTuple):
    """How a template wants its messages. Templates differ in each of these, and fail in silence on the other way."""

    wants_parts: bool = False
    wants_ids: bool = False
    wants_null_beside_calls: bool = False
    wants_arguments_as_text: bool = False


class Rendering(NamedTuple):
    """A conversation as text.

    Attributes:
        targets: The characters to train on. None if they were not asked for.
        others: The text of the other roles' messages.
    """

    text: str
    targets: list[Answer] | None
    others: list[Span]


@dataclass
class Template:
    """One template, with the settings that a row's ``chat_template_kwargs`` give it."""

    tokenizer: "PreTrainedTokenizerBase"
    source: str
    settings: JsonObject

    def text(self, messages: Sequence[Message], asks: bool, tools: list[JsonObject] | None = None) -> str:
        """`asks` adds the generation prompt."""
        return self._render(self._habits, tools, list(messages), asks)

    def render(
        self,
        messages: list[Message],
        tools: list[JsonObject] | None,
        with_targets: bool,
        notes: Notes,
        place: str,
    ) -> Rendering:
        """Render a conversation, and note all that does not reach the text. Raises `BadRow`."""
        self._check_roles(messages)
        messages = self.readable(messages, notes, place)
        marked = None
        try:
            if with_targets and self._has_markers:
                text, marked = self._with_markers(messages, tools)
            else:
                text = self.text(messages, False, tools)
        except Exception as error:  # A template is a program, and may raise anything.
            raise refusal(error) from None
        located = locate(messages, text, lambda own: self.text(own, False, tools), self._tags)

        whats: dict[int, list[str]] = {}
        for number, what in located.lost:
            whats.setdefault(number, []).append(what)
        for number, lost in whats.items():
            role = messages[number]["role"]
            notes.add(
                "left_out_by_template", f"{place}, message {number + 1} (the {role}'s {' and '.join(lost)})"
            )
        if tools and not self._shows_tools:
            notes.add("tools_left_out", place)
        if not with_targets:
            return Rendering(text, None, [])
        targets = self._targets(messages, located, marked)
        for answer in targets:
            if not answer.ended:
                notes.add("no_end_token", f"{place}, message {answer.message + 1}")
        others = [span for span in located.spans or () if messages[span.message]["role"] != "assistant"]
        return Rendering(text, targets, others if marked is None else [])

    def _check_roles(self, messages: list[Message]) -> None:
        for role in {message["role"] for message in messages}.difference(ROLES):
            if not self._mentions(role):
                raise BadRow(f"a message has the unknown role {role!r}. Use one of {', '.join(ROLES)}")

    def _mentions(self, word: str) -> bool:
        return re.search(rf"""['".]{re.escape(word)}\b""", self.source) is not None

    def readable(self, messages: list[Message], notes: Notes, place: str) -> list[Message]:
        """The messages without their parts that are no text, and each in one piece unless the template takes parts."""
        return [
            self._readable(message, notes, f"{place}, message {number}")
            for number, message in enumerate(messages, 1)
        ]

    def _readable(self, message: Message, notes: Notes, place: str) -> Message:
        for key in message:
            is_tool_name = key == "name" and message["role"] == "tool"
            if key not in _READ_BY_US and not is_tool_name and not self._mentions(key):
                notes.add("unread_field", f"{place} ({key!r})")
        if isinstance(message["content"], str):
            return message
        message, texts = dict(message), []
        for part in message["content"]:
            if part["type"] == "text":
                texts.append(part)
            elif part["type"] == "thinking" and isinstance(part.get("thinking"), str):
                message["reasoning_content"] = message.get("reasoning_content", "") + part["thinking"]
            else:
                notes.add("not_text", f"{place} ({part['type']})")
        in_parts = self._habits.wants_parts and len(texts) > 1
        return message | {"content": texts if in_parts else "".join(part["text"] for part in texts)}

    def _targets(
        self, messages: list[Message], located: Located, marked: list[tuple[int, int]] | None
    ) -> list[Answer]:
        untrained = {number for number, message in enumerate(messages) if not message.get(IS_TARGET, True)}
        if located.spans is None or self._frame is None:
            if marked is None or untrained:
                raise BadRow(
                    f"its answers cannot be found in what the chat template makes of it. {_OTHER_WAY}"
                )
            return [Answer(start, end, -1, True) for start, end in marked]
        answers = find_answers(
            located.text, located.spans, [message["role"] for message in messages], self._frame
        )
        if marked is not None:
            answers = _as_marked(answers, marked)
        return [answer for answer in answers if answer.message not in untrained]

    def _with_markers(
        self, messages: list[Message], tools: list[JsonObject] | None
    ) -> tuple[str, list[tuple[int, int]]]:
        """What ``apply_chat_template`` does, before it tokenizes."""
        render = require("transformers.utils.chat_template_utils", "tokenizers").render_jinja_template
        [text], [marked] = render(
            [_adapt(messages, self._habits)],
            tools=tools,
            chat_template=self.source,
            return_assistant_tokens_mask=True,
            **self.tokenizer.special_tokens_map | self.settings,
        )
        return text, [(start, end) for start, end in marked if start < end]

    def _render(
        self, habits: Habits, tools: list[JsonObject] | None, messages: list[Message], asks: bool
    ) -> str:
        options = {
            "chat_template": self.source,
            "tools": tools,
            "add_generation_prompt": asks,
        } | self.settings
        return str(self.tokenizer.apply_chat_template(_adapt(messages, habits), tokenize=False, **options))

    @cached_property
    def _habits(self) -> Habits:
        """The first way in which a small conversation arrives, and not in Python's syntax or encoded twice."""

        def arrives(habits: Habits, messages: list[Message], *words: str) -> bool:
            with suppress(Exception):
                text = self._render(habits, None, messages, False)
                return all(word in text for word in words) and "{'" not in text and '\\"key' not in text
            return False

        exchange = [QUESTION, ANSWER], "Question", "Answer"
        wants_parts = not arrives(Habits(), *exchange) and arrives(Habits(wants_parts=True), *exchange)
        for as_text, null, ids in product((False, True), repeat=3):
            habits = Habits(wants_parts, ids, null, as_text)
            if arrives(habits, [QUESTION, CALL, RESULT, ANSWER], "lookup", "Value", "Result"):
                return habits
        return Habits(wants_parts)

    @cached_property
    def _frame(self) -> Frame | None:
        return learn_frame(partial(self._render, self._habits, None))

    @cached_property
    def _shows_tools(self) -> bool:
        with suppress(Exception):
            return "lookup" in self.text([QUESTION, ANSWER], False, [{"type": "function", "function": _TOOL}])
        return True  # It reads them, if it raises.

    @cached_property
    def _has_markers(self) -> bool:
        return has_generation_markers(self.source)

    @cached_property
    def _tags(self) -> re.Pattern[str] | None:
        return tags_in(self.source)


def refusal(error: Exception) -> BadRow:
    return BadRow(f"the chat template refuses it ({str(error).rstrip('.')})")


def _as_marked(answers: list[Answer], marked: list[tuple[int, int]]) -> list[Answer]:
    """The markers decide. The answers that were found tell whose each stretch is, and whether it has the end token."""
    targets, index = [], 0
    for (start, end), following in zip(marked, [*marked[1:], None]):
        while index + 1 < len(answers) and answers[index + 1].start < end:
            index += 1
        if not answers or answers[index].start >= end:
            targets.append(Answer(start, end, -1, True))
            continue
        answer = answers[index]
        goes_on = following is not None and following[0] < answer.end
        targets.append(Answer(start, end, answer.message, goes_on or (answer.ended and end >= answer.end)))
    return targets


def _adapt(messages: list[Message], habits: Habits) -> list[Message]:
    adapted, unanswered = list[Message](), list[str]()
    for given in messages:
        message = {key: value for key, value in given.items() if key != IS_TARGET}
        if habits.wants_parts and isinstance(message["content"], str):
            message["content"] = [{"type": "text", "text": message["content"]}]
        if "tool_calls" in message:
            stem = f"c{len(adapted):04}"
            calls = [
                _adapt_call(call, f"{stem}{number:04}", habits)
                for number, call in enumerate(message["tool_calls"])
            ]
            message["tool_calls"], unanswered = calls, [call.get("id", "") for call in calls]
            if habits.wants_null_beside_calls and not given["content"]:
                message["content"] = None
        elif habits.wants_ids and message["role"] == "tool" and unanswered:
            message.setdefault("tool_call_id", unanswered.pop(0))
        adapted.append(message)
    return adapted


def _adapt_call(call: JsonObject, spare_id: str, habits: Habits) -> JsonObject:
    function = call["function"]
    if habits.wants_arguments_as_text and not isinstance(function["arguments"], str):
        call = call | {
            "function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}
        }
    return {"id": spare_id} | call if habits.wants_ids else call
