"""Recognising a row's layout from its keys, and turning it into one form."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from batchspec.fast.chats.marks import Message
from batchspec.fast.chats.spellings.messages import read_messages, say
from batchspec.fast.chats.spellings.pairs import Part, divide_pair, is_whole_chat
from batchspec.fast.chats.spellings.tools import read_tools
from batchspec.fast.core.records import BadRow, Record, decoded
from batchspec.spec.shapes import JsonObject

_CONVERSATION = ("messages", "conversations", "conversation", "contents")
_INSTRUCTION = ("instruction", "question", "query", "prompt")
_INPUT, _OUTPUT = ("input", "context"), ("output", "response", "answer")
_CHOSEN = ("chosen", "chosen_messages", "chosen_response", "response_chosen")
_REJECTED = ("rejected", "rejected_messages", "rejected_response", "response_rejected")
_PREFERRED = ("preferred_output", "preferred_completion")
_NOT_PREFERRED = ("non_preferred_output", "non_preferred_completion")
_SYSTEM = ("system", "system_prompt", "systemInstruction", "system_instruction")
_TOOLS, _LABEL = ("tools", "functions", "toolConfig"), ("label", "kto_tag")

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
    """A record that knows which of its keys were used. `rename` applies to its messages' keys and roles."""

    def __init__(self, record: Record, rename: Mapping[str, str] | None = None) -> None:
        self.record, self.rename = record, rename or {}
        self.used: set[str] = set()

    def find(self, *keys: str) -> str | None:
        """The first of these keys that is not null."""
        for key in keys:
            if self.record.get(key) is not None:
                return key
        return None

    def peek(self, *keys: str) -> Any:
        return self.record.get(self.find(*keys) or "")

    def take(self, *keys: str) -> Any:
        key = self.find(*keys) or keys[0]
        self.used.add(key)
        return self.record.get(key)

    def text(self, *keys: str) -> str:
        value = self.take(*keys)
        if value is not None and not isinstance(value, str):
            raise BadRow(
                f"its {self.find(*keys)!r} is {type(value).__name__}, not text. If others of its keys "
                f"({', '.join(map(repr, self.record))}) hold the whole example, name each with --rename OLD=NEW"
            )
        return value or ""

    def messages(self, *keys: str) -> list[Message]:
        return read_messages(self.take(*keys), self.find(*keys) or keys[0], self.rename)

    def part(self, *keys: str) -> Part:
        if isinstance(self.peek(*keys), list | dict) or (self.find(*keys) or "").endswith(_CONVERSATION):
            return self.messages(*keys)
        return self.text(*keys)


def _request(row: Row, *keys: str) -> list[Message]:
    """The messages of an object that also holds their tools."""
    request = decoded(row.take(*keys), repr(keys[0]))
    if not isinstance(request, dict):
        raise BadRow(f"its {keys[0]!r} must be an object with 'messages'")
    row.record = row.record | {key: value for key, value in request.items() if value is not None}
    return row.messages("messages")


def _instruction(row: Row, *keys: str) -> list[Message]:
    """Alpaca's prompt, or the messages that stand in its place."""
    history = row.messages("history") if decoded(row.take("history") or None, "'history'") else []
    if isinstance(row.peek(*keys), list | dict):
        return history + row.messages(*keys)
    question = "\n".join(filter(None, (row.text(*_INSTRUCTION), row.text(*_INPUT))))
    if not question and not row.find(*_INSTRUCTION):
        raise BadRow(
            "it has an answer, but no question. If its answer is a whole document, rename it to 'text'"
        )
    return [*history, say("user", question)]


def _exchanges(row: Row, *keys: str) -> list[Message]:
    """An instruction and its answer, or a list of each."""
    questions, answers = row.peek(*keys), row.peek(*_OUTPUT)
    if isinstance(questions, list) and isinstance(answers, list) and len(questions) == len(answers):
        pairs = list(map(list, zip(row.take(*keys), row.take(*_OUTPUT))))
        return read_messages(pairs, str(row.find(*keys)), {})
    return [*_instruction(row, *keys), say("assistant", row.text(*_OUTPUT))]


class RecordLayout(NamedTuple):
    """A way to write an example. Each key is given as all its names, and a row must have one of them.

    Attributes:
        first: The key of the prompt, or of the whole example. A pair with none has its prompt in both sides.
        sides: The keys of what follows the prompt.
        read: Reads `first`.
        needs: A further key that `read` takes.
    """

    first: tuple[str, ...]
    sides: tuple[tuple[str, ...], ...] = ()
    read: Callable[..., Part] = Row.part
    needs: tuple[str, ...] = ()


LAYOUTS = {
    "OpenAI's preferences": RecordLayout(("input",), (_PREFERRED, _NOT_PREFERRED), _request),
    "pair after a prompt": RecordLayout(("prompt",), (_CHOSEN, _REJECTED)),
    "pair after a conversation": RecordLayout(_CONVERSATION, (_CHOSEN, _REJECTED)),
    "pair after an instruction": RecordLayout((*_INSTRUCTION, *_INPUT), (_CHOSEN, _REJECTED), _instruction),
    "pair alone": RecordLayout((), (_CHOSEN, _REJECTED)),
    "prompt and completion": RecordLayout(("prompt",), (("completion",),)),
    "OpenAI's messages": RecordLayout(("messages",)),
    "plain text": RecordLayout(("text",)),
    "other conversations": RecordLayout(_CONVERSATION),
    "Alpaca": RecordLayout((*_INSTRUCTION, "input"), read=_exchanges, needs=_OUTPUT),
}
"""A row has the first layout whose keys it has."""

_NEEDED = [
    (own, [names for names in (*own.sides, own.first, own.needs) if names]) for own in LAYOUTS.values()
]
KEYS = (
    *dict.fromkeys(name for _, keys in _NEEDED for names in keys for name in names),
    *("history", "chat_template_kwargs", *_SYSTEM, *_TOOLS, *_LABEL),
)
"""Every key that some layout reads."""
_BESIDE_TEXT = frozenset(KEYS) - {"text"}


def read_example(row: Row, has_template: bool, text_column: str | None = None) -> ParsedRecord:
    """`has_template` says whether a transcript can become messages."""
    if text_column is not None:
        if row.find(text_column) is None:
            raise UnknownLayout(f"it has no {text_column!r}")
        example = ParsedRecord(row.part(text_column))
    elif isinstance(row.record.get("text"), str) and _BESIDE_TEXT.isdisjoint(row.record):
        # Most pre-training records are like this, and a search of the layouts would take most of their time.
        example = ParsedRecord(row.take("text"))
    else:
        example = _with_label(row, _with_rejected(row, _read_layout(row, has_template)))
    if isinstance(example.first, str):
        return example

    first = _with_system(row, example.first)
    is_openai = row.find(*_TOOLS) == "tools" and bool(row.used & {"messages", "prompt"})
    given = [row.take(key) for key in _TOOLS]
    tools = read_tools(next(filter(None, given), None), wraps=not is_openai)
    settings = _read_settings(row.take("chat_template_kwargs"))
    tools = read_tools(settings.pop("tools", None), wraps=False) or tools
    return replace(example, first=first, tools=tools, settings=settings)


def _layout_of(row: Row) -> RecordLayout:
    filled = {key for key, value in row.record.items() if value is not None}
    for layout, keys in _NEEDED:
        if not any(map(filled.isdisjoint, keys)):
            return layout
    present = [repr(key) if key in filled else f"a null {key!r}" for key in row.record]
    raise UnknownLayout(
        f"it has no known layout (it has: {', '.join(present) or 'nothing'}). Give it 'text'; 'messages'; "
        "'prompt' with 'completion'; 'instruction' with 'output'; or 'chosen' with 'rejected'. If it has "
        "them under other names, pass --rename OLD=NEW"
    )


def _read_layout(row: Row, has_template: bool) -> ParsedRecord:
    layout = _layout_of(row)
    sides = [row.part(*keys) for keys in layout.sides]
    if layout.first and not (len(sides) == 2 and all(map(is_whole_chat, sides))):
        return _alike(layout.read(row, *layout.first), *sides)
    first, *answers = divide_pair(sides[0], sides[1], has_template)
    if not first and "prompt" in row.record and row.record["prompt"] is None:
        raise BadRow("its 'prompt' is null, and its 'chosen' and 'rejected' begin differently")
    if row.find("prompt") and isinstance(sides[0], list):
        # It often repeats what the conversations hold. If it is any other text, it is named as left out.
        if row.peek("prompt") in (first, *(message["content"] for message in sides[0])):
            row.take("prompt")
        elif isinstance(row.peek("prompt"), list):
            return _alike(row.part("prompt"), *sides)
    return _alike(first, *answers)


def _alike(prompt: Part, *sides: Part) -> ParsedRecord:
    """Text beside messages is a message too."""
    if all(isinstance(part, str) for part in (prompt, *sides)):
        return ParsedRecord(prompt, sides)
    answers = tuple([say("assistant", side)] if isinstance(side, str) else side for side in sides)
    return ParsedRecord([say("user", prompt)] if isinstance(prompt, str) else prompt, answers)


def _with_system(row: Row, messages: list[Message]) -> list[Message]:
    """A system turn of the conversation's own comes first. Another beside it is named as left out."""
    if not (given := row.peek(*_SYSTEM)):
        row.take(*_SYSTEM)
        return messages
    message = given if isinstance(given, dict) else {"content": given}
    system = read_messages(message | {"role": "system"}, str(row.find(*_SYSTEM)), {})
    if messages[0]["role"] != "system":
        messages = system + messages
    if messages[0]["content"] == system[0]["content"]:
        row.take(*_SYSTEM)
    return messages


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
    if is_whole_chat(rejected):
        return _alike(*divide_pair(chosen, rejected))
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
