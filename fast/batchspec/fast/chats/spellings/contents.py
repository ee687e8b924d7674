"""One form for the parts of a message's content, however a file spells them."""

import json
import reprlib
from dataclasses import dataclass, field
from typing import Any

from batchspec.fast.chats.marks import Message
from batchspec.fast.chats.spellings.tools import CALL_ID
from batchspec.fast.core.records import BadRow, decoded, first_of
from batchspec.spec.shapes import JsonObject

PART_KINDS = {
    **dict.fromkeys(("reasoning", "thinking", "thought", "reasoningContent"), "reasoning"),
    **dict.fromkeys(("text", "input_text", "output_text"), "text"),
    **dict.fromkeys(("tool_call", "tool_use", "toolUse", "functionCall", "function_call"), "call"),
    **dict.fromkeys(("tool_result", "toolResult", "functionResponse", "function_response"), "result"),
}
"""What a part is, by its ``type`` or else by one of its keys."""

_TEXT = ("text", "value", "content", "thinking", "reasoning", "reasoningContent", "reasoningText")


@dataclass
class MessageContent:
    """What a message's content holds.

    Attributes:
        parts: Its text, and what is neither text nor one of the others. That keeps its type.
        results: The tools' messages that it holds.
        written: Its parts of text, reasoning and calls, as the file has them.
    """

    parts: list[JsonObject] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[Any] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)
    written: list[JsonObject] = field(default_factory=list)


def read_content(content: Any, role: str) -> MessageContent:
    """Of a content that is not plain text."""
    if role == "tool" and not _is_parts(content):
        return MessageContent([{"type": "text", "text": _as_json(content)}])
    if not isinstance(content, list) or not all(isinstance(part, str | dict) for part in content):
        raise BadRow(f"a message's content is {reprlib.repr(content)}, and must be text or a list of parts")
    read = MessageContent()
    for given in content:
        part = {"text": given} if isinstance(given, str) else given
        part = {key: value for key, value in part.items() if value is not None}
        name = _type_of(part)
        kind = PART_KINDS.get(name)
        if kind in ("reasoning", "call") and role != "assistant":
            raise BadRow(
                f"a message of the {role} has a part of the type {name!r}, which only an answer may have"
            )
        if kind in ("text", "reasoning", "call"):
            read.written.append(part)
        if kind == "call":
            read.calls.append(first_of(part, (name, "value")) or part)
        elif kind == "result":
            read.results.append(_result(decoded(first_of(part, (name, "value")) or part, "tool result")))
        elif kind is None:
            read.parts.append(part)
        elif (read.calls or (kind == "reasoning" and read.parts)) and _text_of(part).strip():
            raise BadRow(
                f"a message has {kind} after {'a call' if read.calls else 'its text'}, and a template takes "
                "reasoning, text and calls in that order. Divide the message"
            )
        elif kind == "reasoning":
            read.reasoning.append(_text_of(part))
        else:
            read.parts.append({"type": "text", "text": _text_of(part)})
    return read


def _is_parts(content: Any) -> bool:
    """A tool's result may be any list, so its parts must be plain to see."""
    return isinstance(content, list) and all(
        isinstance(part, dict) and ("type" in part or (len(part) == 1 and part.keys() <= PART_KINDS.keys()))
        for part in content
    )


def _type_of(part: JsonObject) -> str:
    name = part.get("type") or next((key for key in PART_KINDS if part.get(key, False) is not False), None)
    if not part:
        raise BadRow("a part of a message is empty, or has a null text")
    if not isinstance(name, str):
        raise BadRow(
            f"a part of a message has {', '.join(map(repr, part))}, and needs a 'text' or a 'type'. "
            "Give a picture the type 'image', and use a vision collator"
        )
    return name


def _text_of(part: JsonObject) -> str:
    text: Any = part
    while isinstance(text, dict):
        text = first_of(text, _TEXT)
    if not isinstance(text, str):
        raise BadRow(f"a part of a message is {reprlib.repr(part)}, and needs a 'text'")
    return text


def _result(given: Any) -> Message:
    """A tool's message, as it would be written on its own."""
    result = given if isinstance(given, dict) else {}
    content = first_of(result, ("content", "response", "output"))
    if isinstance(content, list) and all(isinstance(part, dict) and "json" in part for part in content):
        content = "".join(_as_json(part["json"]) for part in content)
    if content is None and not first_of(result, CALL_ID):
        raise BadRow(f"a tool's result is {reprlib.repr(given)}, and needs a 'content'")
    message = {"role": "tool", "name": result.get("name"), "tool_call_id": first_of(result, CALL_ID)}
    return message | {"content": "" if content is None else content}


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
