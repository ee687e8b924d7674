"""Recognising a row's layout from its keys, and turning it into one form."""

import re
import reprlib
from dataclasses import dataclass, field, replace
from os.path import commonprefix
from typing import Any, Literal, TypeAlias

from batchspec.fast.chats.marks import Message
from batchspec.fast.chats.messages import decoded, read_messages, read_tools, say
from batchspec.fast.core.records import BadRow, Record
from batchspec.spec.shapes import JsonObject

Part: TypeAlias = str | list[Message]

_CONVERSATION = ("messages", "conversations", "conversation")
_INSTRUCTION = ("instruction", "question", "query", "prompt")
_INPUT, _OUTPUT = ("input", "context"), ("output", "response", "answer")
_PREFERRED = ("preferred_output", "preferred_completion")
_CHOSEN = ("chosen", "chosen_messages", "chosen_response")
_REJECTED = ("rejected", "rejected_messages", "rejected_response")
_SYSTEM, _LABEL = ("system", "system_prompt"), ("label", "kto_tag")
KEYS = (
    *("text", "completion", "history", "tools", "functions", "chat_template_kwargs", *_CHOSEN, *_REJECTED),
    *(*_CONVERSATION, *_INSTRUCTION, *_INPUT, *_OUTPUT, *_SYSTEM, *_LABEL),
    *(*_PREFERRED, *(f"non_{key}" for key in _PREFERRED)),
)
"""Every key that some layout reads."""

KNOWN = (
    "'text'; 'messages' or 'conversations'; 'prompt' with 'completion'; 'instruction' with 'output'; "
    "'chosen' with 'rejected'; or 'input' with 'preferred_output'"
)
_HH_TURN = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")
_NO_SETTINGS = re.compile(
    r"chat_template|messages|conversations?|tokenize|tokenizer_kwargs|add_generation_prompt|continue_final_message"
    r"|sanitize_control_tokens|return_(dict|tensors|assistant_tokens_mask)|(bos|eos|pad|unk|image)_token"
)
_TRUTH = {"true": True, "false": False, "1": True, "0": False}


@dataclass(frozen=True)
class ParsedRecord:
    """The one form. Its parts are all text, or all messages.

    Attributes:
        first: The whole text or conversation, or else the prompt.
        sides: What follows a prompt: one completion, or a chosen and a rejected one.
        label: Whether a completion is a good one, if the row says.
        tools: The tools that the model may call.
        settings: The template's own variables, such as ``enable_thinking``.
    """

    first: Part
    sides: tuple[Part, ...] = ()
    label: bool | None = None
    tools: list[JsonObject] | None = None
    settings: JsonObject = field(default_factory=dict)

    @property
    def is_chat(self) -> bool:
        return not isinstance(self.first, str)

    @property
    def kind(self) -> Literal["document", "pair", "labelled example"]:
        if len(self.sides) == 2:
            return "pair"
        return "document" if self.label is None else "labelled example"


class UnknownLayout(BadRow):
    """No layout has the row's keys."""


class Row:
    """A record that knows which of its keys were used."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self.used: set[str] = set()

    def find(self, *keys: str) -> str | None:
        """The first of these keys that is not null."""
        for key in keys:
            if self._record.get(key) is not None:
                return key
        return None

    def peek(self, *keys: str) -> Any:
        return self._record.get(self.find(*keys) or "")

    def take(self, *keys: str) -> Any:
        key = self.find(*keys) or keys[0]
        self.used.add(key)
        return self._record.get(key)

    def text(self, *keys: str) -> str:
        value = self.take(*keys)
        if value is not None and not isinstance(value, str):
            raise BadRow(f"its {self.find(*keys)!r} is {type(value).__name__}, not text")
        return value or ""

    def part(self, *keys: str) -> Part:
        value = self.peek(*keys)
        if isinstance(value, list | dict) or (self.find(*keys) or "").endswith(("messages", *_CONVERSATION)):
            return read_messages(self.take(*keys), self.find(*keys) or "")
        return self.text(*keys)

    def refuse(self) -> UnknownLayout:
        present = [
            repr(key) if value is not None else f"a null {key!r}" for key, value in self._record.items()
        ]
        return UnknownLayout(
            f"it has no known layout (it has: {', '.join(present) or 'nothing'}). Give it {KNOWN}"
        )


def read_example(row: Row, has_template: bool, text_column: str | None = None) -> ParsedRecord:
    """`has_template` says whether a transcript can become messages."""
    if text_column is not None:
        if row.find(text_column) is None:
            raise UnknownLayout(f"it has no {text_column!r}")
        example = ParsedRecord(row.part(text_column))
    else:
        example = _with_label(row, _with_rejected(row, _read_layout(row, has_template)))
    if isinstance(example.first, str):
        return example

    first = example.first
    if row.peek(*_SYSTEM) and first[0]["role"] != "system":
        first = [say("system", row.text(*_SYSTEM)), *first]
    elif not row.peek(*_SYSTEM) or row.peek(*_SYSTEM) == first[0]["content"]:
        row.take(*_SYSTEM)
    is_openai = bool(row.used & {"messages", "prompt"})
    tools = read_tools({key: row.take(key) for key in ("tools", "functions")}, wraps=not is_openai)
    settings = _read_settings(row.take("chat_template_kwargs"))
    tools = read_tools({"tools": settings.pop("tools", None)}, wraps=False) or example.tools or tools
    return replace(example, first=first, tools=tools, settings=settings)


def _read_settings(given: object) -> JsonObject:
    """Data never brings code, and never decides how the template is called."""
    settings = decoded(given or {}, "'chat_template_kwargs'")
    if not isinstance(settings, dict):
        raise BadRow("its 'chat_template_kwargs' must be an object")
    settings = {key: value for key, value in settings.items() if value is not None}
    for key in settings:
        if _NO_SETTINGS.fullmatch(str(key)):
            raise BadRow(
                f"its 'chat_template_kwargs' hold {key!r}, and may only set a template's own variables. Remove it. "
                "To use another template, pass --chat-template"
            )
    return settings


def _read_layout(row: Row, has_template: bool) -> ParsedRecord:
    if row.find(*_PREFERRED):
        return _openai_pair(row)
    if row.find(*_CHOSEN) and row.find(*_REJECTED):
        return _pair(row, has_template)
    if row.find("prompt") and row.find("completion"):
        return _alike(row.part("prompt"), row.part("completion"))
    if row.find("messages") or (row.find(*_CONVERSATION) and not row.find("text")):
        return ParsedRecord(row.part(*_CONVERSATION))
    if row.find("text"):
        return ParsedRecord(row.part("text"))
    if row.find(*_INSTRUCTION) and row.find(*_OUTPUT):
        return ParsedRecord([*_instruction(row), say("assistant", row.text(*_OUTPUT))])
    raise row.refuse()


def _alike(prompt: Part, *sides: Part) -> ParsedRecord:
    """Text beside messages is a message too."""
    if all(isinstance(part, str) for part in (prompt, *sides)):
        return ParsedRecord(prompt, sides)
    answers = tuple([say("assistant", side)] if isinstance(side, str) else side for side in sides)
    return ParsedRecord([say("user", prompt)] if isinstance(prompt, str) else prompt, answers)


def _instruction(row: Row) -> list[Message]:
    """Alpaca's prompt."""
    messages, history = [], decoded(row.take("history") or [], "'history'")
    for turn in history if isinstance(history, list) else [history]:
        if not isinstance(turn, list) or len(turn) != 2 or not all(isinstance(text, str) for text in turn):
            raise BadRow(
                f"its 'history' must be pairs of a question and an answer, and has {reprlib.repr(turn)}"
            )
        messages += [say("user", turn[0]), say("assistant", turn[1])]
    return [*messages, say("user", "\n".join(filter(None, (row.text(*_INSTRUCTION), row.text(*_INPUT)))))]


def _openai_pair(row: Row) -> ParsedRecord:
    key, given = row.find(*_PREFERRED), decoded(row.take("input"), "'input'")
    if not isinstance(given, dict) or not row.find(f"non_{key}"):
        raise BadRow(f"beside {key!r}, it needs 'non_{key}' and an 'input' with 'messages'")
    example = _alike(
        read_messages(given.get("messages"), "input"), row.part(str(key)), row.part(f"non_{key}")
    )
    return replace(example, tools=read_tools(given, wraps=False))


def _pair(row: Row, has_template: bool) -> ParsedRecord:
    chosen, rejected = row.part(*_CHOSEN), row.part(*_REJECTED)
    if isinstance(chosen, list) and isinstance(rejected, list) and chosen[0]["role"] != "assistant":
        example = _divide(chosen, rejected)
        # These often repeat what the conversations hold. If one says anything else, it is named as left out.
        if row.peek("prompt") in (example.first, *(message["content"] for message in chosen)):
            row.take("prompt")
        elif isinstance(row.peek("prompt"), list):
            return _alike(row.part("prompt"), chosen, rejected)
        return example
    if row.find("prompt"):
        return _alike(row.part("prompt"), chosen, rejected)
    if row.find(*_CONVERSATION):
        return _alike(row.part(*_CONVERSATION), chosen, rejected)
    if row.find(*_INSTRUCTION, *_INPUT):
        return _alike(_instruction(row), chosen, rejected)
    if not isinstance(chosen, str) or not isinstance(rejected, str):
        raise BadRow("its 'chosen' and 'rejected' are answers, but it has no 'prompt'")
    if _is_transcript(chosen) and _is_transcript(rejected):
        if has_template:
            return _divide(_transcript(chosen), _transcript(rejected))
        prompt = _up_to_last(commonprefix([chosen, rejected]), "\n\nAssistant:", keeps=True)  # noqa: RUF071
    else:
        prompt = _up_to_last(commonprefix([chosen, rejected]), " ", keeps=False)  # noqa: RUF071
    return ParsedRecord(prompt, (chosen[len(prompt) :], rejected[len(prompt) :]))


def _up_to_last(text: str, separator: str, keeps: bool) -> str:
    before, found, _ = text.rpartition(separator)
    return before + found if keeps else before


def _is_transcript(text: str) -> bool:
    return text.lstrip().startswith("Human:") and "\n\nAssistant:" in text


def _transcript(text: str) -> list[Message]:
    """Anthropic's HH."""
    parts = _HH_TURN.split(text)
    return [
        say("user" if name == "Human" else "assistant", said) for name, said in zip(parts[1::2], parts[2::2])
    ]


def _divide(chosen: list[Message], rejected: list[Message]) -> ParsedRecord:
    """Two whole conversations. Their prompt is the messages that they share, and each keeps an answer."""
    limit = min(len(chosen), len(rejected)) - 1
    shared = next((number for number in range(limit) if chosen[number] != rejected[number]), limit)
    while shared > 0 and chosen[shared - 1]["role"] == "assistant":
        shared -= 1
    if shared == 0:
        raise BadRow(
            "its 'chosen' and 'rejected' are conversations that begin differently, so they have no prompt"
        )
    return ParsedRecord(chosen[:shared], (chosen[shared:], rejected[shared:]))


def _with_rejected(row: Row, example: ParsedRecord) -> ParsedRecord:
    """Beside a rejected answer or conversation, the record's own is the chosen one."""
    given = row.peek(*_REJECTED)
    if not given or not isinstance(given, str | list | dict) or len(example.sides) == 2:
        return example
    if example.sides:
        return _alike(example.first, example.sides[0], row.part(*_REJECTED))
    if isinstance(example.first, str):
        return example
    chosen, rejected = example.first, row.part(*_REJECTED)
    if isinstance(rejected, list) and rejected[0]["role"] != "assistant":
        return _divide(chosen, rejected)
    if len(chosen) < 2 or chosen[-1]["role"] != "assistant":
        raise BadRow(f"it has {row.find(*_REJECTED)!r}, but does not end in an answer to prefer")
    return _alike(chosen[:-1], chosen[-1:], rejected)


def _with_label(row: Row, example: ParsedRecord) -> ParsedRecord:
    """KTO's rows say whether their last answer is a good one."""
    label = row.peek(*_LABEL)
    label = _TRUTH.get(label.lower()) if isinstance(label, str) else label
    if label not in (0, 1) or len(example.sides) == 2 or not (example.sides or example.is_chat):
        return example
    row.take(*_LABEL)
    if example.sides:
        return replace(example, label=bool(label))
    messages = list[Any](example.first)
    if len(messages) < 2 or messages[-1]["role"] != "assistant":
        raise BadRow("it has a label, but does not end in an answer")
    return ParsedRecord(messages[:-1], (messages[-1:],), bool(label))
