"""One form for a message, however a file spells it."""

import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

from batchspec.fast.chats.marks import REASONING, Message
from batchspec.fast.chats.spellings.contents import read_content
from batchspec.fast.chats.spellings.flags import FLAGS, IS_TARGET, with_flags_read
from batchspec.fast.chats.spellings.tools import read_call
from batchspec.fast.core.records import BadRow, decoded, first_of, renamed
from batchspec.spec.shapes import JsonObject

MEDIA = ("image", "images", "video", "videos", "audio", "audios")
"""The keys under which a record or a message holds what is not text."""

ROLES = ("system", "developer", "user", "assistant", "tool")
_ROLE_NAMES = {
    **{role: role for role in ROLES},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "chatbot", "ai", "bing", "bard"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response", "ipython"), "tool"),
}
_ROLE, _CONTENT = ("role", "from"), ("content", "value", "parts", "text", "message", "refusal")
_EXCHANGE = {
    "system": ("system",),
    "user": ("user", "human", "input", "instruction", "question", "prompt"),
    "assistant": ("assistant", "gpt", "bot", "output", "response", "answer"),
}
"""The keys of an object that holds a question and its answer, and no role."""

_BESIDE = {"name", "tool_call_id", *REASONING, *FLAGS}

INSIDE_MESSAGES = ("role", "content", "tool_calls", "reasoning_content", "loss", *ROLES)
"""The new names of a ``rename`` that apply to the keys and the roles of messages."""


def say(role: str, text: str) -> Message:
    return {"role": role, "content": text}


def is_message(value: object) -> bool:
    """Whether it is plainly one message, and no record."""
    if not isinstance(value, dict) or str(first_of(value, _ROLE)).lower() not in _ROLE_NAMES:
        return False
    return first_of(value, (*_CONTENT, "tool_calls")) is not None


def has_speaker(value: object) -> bool:
    """Whether it may be a message, also under names that are not known."""
    return isinstance(value, dict) and first_of(value, (*_ROLE, "speaker", "author", "sender")) is not None


def read_messages(value: Any, name: str, rename: Mapping[str, str]) -> list[Message]:
    """A list of messages or of exchanges, or one."""
    listed = decoded(value, repr(name))
    listed = [listed] if isinstance(listed, dict) else listed
    if not isinstance(listed, list) or not listed:
        raise BadRow(f"its {name!r} must be messages, each with a 'role' and a 'content'")
    messages: list[Message] = []
    for entry in listed:
        for given in _messages_in(entry, name, rename):
            for message in _read_message(given, name, rename):
                if messages and _goes_on_with_calls(messages[-1], message):
                    messages[-1].setdefault("tool_calls", []).extend(message["tool_calls"])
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


def _messages_in(entry: Any, name: str, rename: Mapping[str, str]) -> list[JsonObject]:
    """An entry of a conversation is one message, or a question with its answer."""
    if isinstance(entry, str) and entry.startswith("{"):
        entry = decoded(entry, "message")
    elif isinstance(entry, list) and len(entry) == 2 and all(isinstance(text, str) for text in entry):
        entry = {"user": entry[0], "assistant": entry[1]}
    if not isinstance(entry, dict):
        raise BadRow(
            f"its {name!r} must be messages, each with a 'role' and a 'content', and has {reprlib.repr(entry)}"
        )
    entry = renamed(entry, rename)
    if first_of(entry, _ROLE) is not None:
        return [entry]

    rest = {key: value for key, value in entry.items() if value is not None}
    texts = {role: _pop_first(rest, keys) for role, keys in _EXCHANGE.items()}
    if texts["user"] is None and texts["assistant"] is None:
        raise _no_message(entry, name)
    if texts["assistant"] is None:
        raise BadRow(f"an entry of its {name!r} has a question, but no 'role' and no 'output' or 'assistant'")
    if not texts["user"]:
        raise BadRow(f"its {name!r} has an answer with no question. Give a whole document as 'text'")
    if unread := [key for keys in _EXCHANGE.values() for key in keys if rest.get(key)]:
        raise BadRow(
            f"an exchange of its {name!r} also has {unread[0]!r}. Join that to its question or answer"
        )
    asked = [say(role, texts[role]) for role in ("system", "user") if texts[role]]
    return [*asked, rest | say("assistant", texts["assistant"])]


def _pop_first(fields: JsonObject, keys: tuple[str, ...]) -> Any:
    for key in keys:
        if key in fields:
            return fields.pop(key)
    return None


def _no_message(given: JsonObject, name: str) -> BadRow:
    """With more unknown keys than missing ones, a new name for one would leave out the others."""
    missing = [names[0] for names in (_ROLE, _CONTENT) if first_of(given, names) is None]
    unknown = {key for key, value in given.items() if value is not None} - {*_ROLE, *_CONTENT, *_BESIDE}
    way_on = "Write a call as an answer's 'tool_calls', and its result as a message of the role 'tool'"
    if len(unknown) == len(missing):
        way_on = (
            f"If that is only a matter of names, pass {' '.join(f'--rename OLD={new}' for new in missing)}"
        )
    return BadRow(
        f"its {name!r} must be messages, each with a 'role' and a 'content', and one has "
        f"{', '.join(map(repr, given)) or 'nothing'}. {way_on}"
    )


def _read_message(given: JsonObject, name: str, rename: Mapping[str, str]) -> Iterator[Message]:
    """The message, after the tools' results that some layouts put into it."""
    message = {key: value for key, value in given.items() if value is not None}
    role, content = _pop_first(message, _ROLE), _pop_first(message, _CONTENT)
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    # A table leaves a null content out. Beside an unknown key, the text is more likely under that key.
    others = message.keys() - _BESIDE
    if not isinstance(role, str) or (content is None and not calls and others and "content" not in given):
        raise _no_message(given, name)
    if role in ("function_call", "tool_call") and content is not None:
        calls, content = content, None
    role = rename.get(role, role)
    role = _ROLE_NAMES.get(role.lower(), role)
    for key in message:
        if str(key).lower() in MEDIA and message[key]:
            raise BadRow(
                f"a message has {key!r}. Give pictures as parts of its content, to a vision collator"
            )
    calls = decoded(calls or None, "tool call") or []
    calls = [decoded(call, "tool call") for call in (calls if isinstance(calls, list) else [calls])]
    listed_calls = [call for call in calls if isinstance(call, dict)]

    written: list[JsonObject] = [{}] if content and isinstance(content, str) else []
    if content is not None and not isinstance(content, str):
        read = read_content(content, role)
        written = read.written
        for result in read.results:
            yield from _read_message(result, name, {})
        if read.results and not (read.parts or read.calls):
            return
        if read.reasoning:
            message["reasoning_content"] = str(message.get("reasoning_content", "")) + "".join(read.reasoning)
        calls, content = read.calls + calls, read.parts or None
        if len(read.parts) == 1 and read.parts[0]["type"] == "text":
            content = read.parts[0]["text"]
    message = with_flags_read(message, written + listed_calls, role)
    if calls:
        message["tool_calls"] = list(map(read_call, calls))
    elif content is None and (role == "user" or (role == "assistant" and IS_TARGET not in message)):
        harm = (
            "teach the model to stop at once" if role == "assistant" else "leave an answer with no question"
        )
        raise BadRow(f"a message of the {role} has a null content and no tool call, which would {harm}")
    yield {"role": role, "content": content or "", **message}
