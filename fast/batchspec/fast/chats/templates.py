"""A tokenizer's chat template, asked in the way that it understands."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from typing import TYPE_CHECKING, NamedTuple

from batchspec.fast.chats.marks import END_THINK, TAG, THINK, Message, tags_in
from batchspec.fast.chats.spellings.flags import IS_TARGET
from batchspec.fast.chats.spellings.messages import say
from batchspec.fast.chats.targets import ANSWER, CALL, QUESTION, RESULT, Frame, learn_frame
from batchspec.fast.core.records import BadRow
from batchspec.spec.errors import require
from batchspec.spec.shapes import JsonObject

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_OF_REASONING = re.compile("think|thought|reason|channel", re.IGNORECASE)


class Habits(NamedTuple):
    """How a template wants its messages. Templates differ in each of these, and fail in silence on the other way."""

    wants_parts: bool = False
    wants_ids: bool = False
    wants_null_beside_calls: bool = False
    wants_arguments_as_text: bool = False


@dataclass(eq=False)
class Template:
    """One template, with the settings that a row's ``chat_template_kwargs`` give it.

    Attributes:
        unchanged: The kinds of chat that it was seen to render without rewriting their past.
    """

    tokenizer: "PreTrainedTokenizerBase"
    source: str
    settings: JsonObject
    unchanged: set[object] = field(default_factory=set)

    def text(self, messages: Sequence[Message], asks: bool, tools: list[JsonObject] | None = None) -> str:
        """`asks` adds the generation prompt. Raises `BadRow`."""
        try:
            return self._render(self._habits, tools, list(messages), asks)
        except Exception as error:  # A template is a program, and may raise anything.
            raise _refusal(error) from None

    def marked_text(
        self, messages: list[Message], tools: list[JsonObject] | None
    ) -> tuple[str, list[tuple[int, int]] | None]:
        """The text, and the stretches between the template's generation markers if it has any. Raises `BadRow`."""
        if not self._has_markers:
            return self.text(messages, False, tools), None
        render = require("transformers.utils.chat_template_utils", "tokenizers").render_jinja_template
        try:
            [text], [marked] = render(
                [_adapt(messages, self._habits)],
                tools=tools,
                chat_template=self.source,
                return_assistant_tokens_mask=True,
                **self.tokenizer.special_tokens_map | self.settings,
            )
        except Exception as error:
            raise _refusal(error) from None
        return text, [(start, end) for start, end in marked if start < end]

    def mentions(self, word: str) -> bool:
        return re.search(rf"""['".]{re.escape(word)}\b""", self.source) is not None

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

    @property
    def wants_parts(self) -> bool:
        return self._habits.wants_parts

    @cached_property
    def frame(self) -> Frame | None:
        return learn_frame(self.text)

    @cached_property
    def tags(self) -> re.Pattern[str] | None:
        return tags_in(self.source)

    @cached_property
    def opens_reasoning(self) -> bool:
        """Whether the generation prompt ends in ``<think>``."""
        return self.frame is not None and self.frame.after_user.rstrip().endswith(THINK)

    @cached_property
    def knows_think_tags(self) -> bool:
        """Whether an answer's text may hold reasoning, which the template sets apart."""
        return END_THINK in self.source or self.opens_reasoning

    @cached_property
    def wants_reasoning_apart(self) -> bool:
        """Whether it would write an empty thought before one that stands in an answer's text."""
        with suppress(BadRow):
            text = self.text([QUESTION, say("assistant", f"{THINK}Thought{END_THINK}Answer")], False)
            return text.partition("Question")[2].count(END_THINK) > 1
        return False

    @cached_property
    def turn_tokens(self) -> re.Pattern[str]:
        """CHAT-4: the tokens that open or end a turn. An answer may still write those of reasoning and of calls."""
        tokenizer, written = self.tokenizer, list[str]()
        with suppress(BadRow):
            written.append(self.text([say("system", "Rules"), QUESTION], False).partition("Rules")[0])
        with suppress(BadRow):
            after_answer = self.text([QUESTION, ANSWER, QUESTION], False).partition("Answer")[2]
            written.append(after_answer.partition("Question")[0])
        if self.frame is not None:
            written += [self.frame.after_user, *self.frame.text_ends, *self.frame.call_ends]
        tokens = {tag for tag in TAG.findall(" ".join(written)) if not _OF_REASONING.search(tag)}
        tokens |= {str(tokenizer.bos_token), str(tokenizer.eos_token), str(tokenizer.pad_token)}
        if any(
            getattr(tokenizer, name, False) for name in ("split_special_tokens", "sanitize_control_tokens")
        ):
            tokens |= {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        known = sorted(tokens.intersection(tokenizer.get_added_vocab()), reverse=True)
        return re.compile("|".join(map(re.escape, known)) or "(?!)")

    @cached_property
    def _has_markers(self) -> bool:
        return re.search(r"\{%[-+]?\s*generation\s*[-+]?%\}", self.source) is not None


def _refusal(error: Exception) -> BadRow:
    return BadRow(f"the chat template refuses it ({str(error).rstrip('.')})")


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
