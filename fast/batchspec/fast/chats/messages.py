"""One form for a message, however a file spells it."""

import json
import re
import reprlib
from contextlib import suppress
from typing import Any

from batchspec.fast.chats.marks import REASONING, Message
from batchspec.fast.core.records import BadRow, Record
from batchspec.spec.shapes import JsonObject

IS_TARGET = "batchspec_is_target"
"""A message's key. It is False where the file says not to train on it, and True where it asks to train on a message
that is no answer."""

MEDIA = ("image", "images", "video", "videos", "audio", "audios")
"""The keys under which a record or a message holds what is not text."""

ROLES = ("system", "developer", "user", "assistant", "tool")
_OTHER_NAMES = {
    "human": "user",
    **dict.fromkeys(
        ("gpt", "chatgpt", "model", "bot", "bing", "bard", "function_call", "tool_call"), "assistant"
    ),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response", "ipython"), "tool"),
}
_TEXT_PARTS = ("text", "input_text", "output_text")
_WEIGHTS = ("weight", "loss_weight", "loss_scale")
_SWITCHES = ("loss", "loss_mask", "step_loss_mask", "train", "training", "trainable")
_OPPOSITE_SWITCHES = ("masked",)
_LIKE_A_FLAG = re.compile(r"mask|weight|(^|_)(loss|train|learn)|^(ignore|skip)$")


def decoded(value: Any, name: str) -> Any:
    """Tables often hold a list or an object as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        raise BadRow(f"its {name} is the text {reprlib.repr(value)}, which is not JSON") from None


def say(role: str, text: str) -> Message:
    return {"role": role, "content": text}


def read_messages(value: Any, name: str) -> list[Message]:
    """A list of messages, or one."""
    listed = decoded(value, repr(name))
    listed = [listed] if isinstance(listed, dict) else listed
    if not isinstance(listed, list) or not listed:
        raise BadRow(f"its {name!r} must be messages, each with a 'role' and a 'content'")
    messages: list[Message] = []
    for given in listed:
        message = _read_message(given, name)
        if messages and _goes_on_with_calls(messages[-1], message):
            messages[-1]["tool_calls"] = messages[-1].get("tool_calls", []) + message["tool_calls"]
        else:
            messages.append(message)
    return messages


def text_of(message: Message) -> str:
    """A message's content, without the parts that are not text."""
    if isinstance(message["content"], str):
        return message["content"]
    return "".join(part["text"] for part in message["content"] if part["type"] == "text")


def _goes_on_with_calls(before: Message, message: Message) -> bool:
    """Some layouts give each call a message of its own. The model writes them all in one turn."""
    only_calls = "tool_calls" in message and not any(message.get(key) for key in ("content", *REASONING))
    if before["role"] != "assistant" or message["role"] != "assistant" or not only_calls:
        return False
    if before.get(IS_TARGET) != message.get(IS_TARGET):
        raise BadRow(
            "only a part of one turn of calls is to be trained on. Give its messages the same weight"
        )
    return True


def _read_message(given: Any, name: str) -> Message:
    if isinstance(given, str) and given.startswith("{"):
        given = decoded(given, "message")
    message = (
        {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else {}
    )
    role = message.pop("role", None) or message.pop("from", None)
    content = message.pop(next((key for key in ("content", "value", "refusal") if key in message), ""), None)
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    # A table leaves a null content out. Beside an unknown key, the text is more likely under that key.
    others = message.keys() - {"name", "tool_call_id", *REASONING, *_WEIGHTS, *_SWITCHES}
    if not isinstance(role, str) or (content is None and not calls and others and "content" not in given):
        raise BadRow(
            f"its {name!r} must be messages, each with a 'role' and a 'content', or a 'from' and a 'value'"
        )
    if role in ("function_call", "tool_call") and content is not None:
        calls, content = content, None
    if role.lower() in (*ROLES, *_OTHER_NAMES):
        role = _OTHER_NAMES.get(role.lower(), role.lower())

    message = _with_flags_read(message, role)
    if calls := decoded(calls or None, "tool call"):
        message["tool_calls"] = [_read_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    elif content in (None, []) and (role == "user" or (role == "assistant" and IS_TARGET not in message)):
        harm = (
            "teach the model to stop at once" if role == "assistant" else "leave an answer with no question"
        )
        raise BadRow(f"a message of the {role} has a null content and no tool call, which would {harm}")
    return {"role": role, "content": _read_content("" if content is None else content, role), **message}


def _with_flags_read(fields: JsonObject, role: str) -> JsonObject:
    """CHAT-1: a message's other fields, with `IS_TARGET` in place of those that say whether to train on it."""
    kept: JsonObject = {}
    for key, value in fields.items():
        name = str(key).lower()
        if name in MEDIA and value:
            raise BadRow(
                f"a message has {key!r}. Give pictures as parts of its content, to a vision collator"
            )
        if name not in (*_WEIGHTS, *_SWITCHES, *_OPPOSITE_SWITCHES):
            if _LIKE_A_FLAG.search(name) and not isinstance(value, str | dict):
                raise BadRow(
                    f"a message has {key!r}, which seems to say what to train on, but is not applied. Write "
                    "'weight': 0 on the answers that are no targets, and remove it"
                )
            kept[key] = value
        elif value not in (0, 1):
            raise BadRow(
                f"a message has the {key} {reprlib.repr(value)}. Use 0 or 1, and example_weight to scale a row"
            )
        elif bool(value) == (name in _OPPOSITE_SWITCHES):
            kept[IS_TARGET] = False
        elif role != "assistant" and name not in _WEIGHTS:  # A weight of 1 asks for nothing.
            kept.setdefault(IS_TARGET, True)
    return kept


def _read_content(content: Any, role: str) -> str | list[JsonObject]:
    """Text, or several parts. A part that is not text keeps its type."""
    if isinstance(content, str):
        return content
    is_parts = isinstance(content, list) and all(
        isinstance(part, dict) and "type" in part for part in content
    )
    if role == "tool" and not is_parts:
        return json.dumps(content, ensure_ascii=False, default=str)
    if not isinstance(content, list) or not all(isinstance(part, str | dict) for part in content):
        raise BadRow(f"a message's content is {reprlib.repr(content)}, and must be text or a list of parts")
    parts = []
    for given in content:
        part = (
            {"text": given}
            if isinstance(given, str)
            else {key: value for key, value in given.items() if value is not None}
        )
        if part.get("type", "text") in _TEXT_PARTS and isinstance(part.get("text"), str):
            part = {"type": "text", "text": part["text"]}
        elif part.get("type", "text") == "text":
            raise BadRow(f"a part of a message is {reprlib.repr(given)}, and needs a 'type' or a 'text'")
        parts.append(part)
    return parts


def _read_call(given: Any) -> JsonObject:
    call = decoded(given, "tool call")
    if isinstance(call, dict) and call.get("function") is None:
        call = {
            "id": call.get("id"),
            "function": {
                "name": call.get("name"),
                "arguments": call.get("arguments", call.get("parameters")),
            },
        }
    function = decoded(call["function"], "tool call") if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow(f"a tool call is {reprlib.repr(given)}, and needs a 'name' and 'arguments'")
    arguments = function.get("arguments") or {}
    with suppress(BadRow):  # A model's call need not be sound JSON.
        arguments = decoded(arguments, "")
    others = {key: value for key, value in call.items() if value is not None}
    return {"type": "function"} | others | {"function": {"name": function["name"], "arguments": arguments}}


def read_tools(record: Record, wraps: bool) -> list[JsonObject] | None:
    """`wraps` puts a bare function into the form that OpenAI's layout and most templates have."""
    given = decoded(record.get("tools") or record.get("functions") or None, "'tools'")
    if not given:
        return None
    tools = [decoded(tool, "tool") for tool in (given if isinstance(given, list) else [given])]
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadRow("its 'tools' must be a list of objects")
    tools = list(map(_without_nulls, tools))
    if wraps or not record.get("tools"):
        return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
    return tools


def _without_nulls(schema: Any) -> Any:
    """A table gives each tool the keys of all the others, as nulls. In a schema, only these two may be null."""
    if not isinstance(schema, dict):
        return schema
    return {
        key: value if key in ("default", "const") else _without_nulls(value)
        for key, value in schema.items()
        if value is not None or key in ("default", "const")
    }
