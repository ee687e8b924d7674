"""CHAT-2: where each message's text stands in a rendered conversation.

A template is a program, so it is asked. The conversation is rendered once more, with marks around every text. If that
is the real rendering but for the marks, they prove where each text went, and which went nowhere.
"""

import hashlib
import json
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from batchspec.spec.shapes import JsonObject

Message = JsonObject
"""A ``role`` and a ``content`` that is text or parts. Tool calls hold their arguments as an object."""

REASONING = ("reasoning_content", "thinking", "reasoning")
TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
"""What control tokens look like."""

THINK, END_THINK = "<think>", "</think>"


class Span(NamedTuple):
    """Characters of the rendering that are a message's own."""

    start: int
    end: int
    message: int
    of_call: bool


class Lost(NamedTuple):
    """Something of a message that the template leaves out or changes: its text, its reasoning or a tool call."""

    message: int
    what: str


class Located(NamedTuple):
    """A rendering. Its `spans` are in order, or None if the template treats marked text otherwise."""

    text: str
    spans: list[Span] | None
    lost: list[Lost]


class _MarkedText(NamedTuple):
    text: str
    message: int
    what: str


def tags_in(template: str) -> re.Pattern[str] | None:
    """A template may divide a text at the tags that it mentions, such as ``</think>``. So each side is marked."""
    tags = sorted(set(TAG.findall(template)))
    return re.compile(f"({'|'.join(map(re.escape, tags))})") if tags else None


def locate(
    messages: Sequence[Message],
    text: str,
    render: Callable[[list[Message]], str],
    tags: re.Pattern[str] | None,
    first: int = 0,
) -> Located:
    """Find the messages from the number `first` on in `text`, which is the rendering of all."""
    stem = "qzj"  # Letters pass through every filter unchanged.
    if stem in text:
        stem += hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
    for thorough in (True, False):
        marker = _Marker(stem, tags, thorough)
        marked = list(messages)
        marked[first:] = map(marker.message, range(first, len(messages)), messages[first:])
        try:
            parts = re.split(f"{stem}([0-9]+[az])", render(marked))
        except Exception:  # A template may raise anything.
            continue
        if "".join(parts[::2]) == text:
            return _read_marks(text, parts, marker.runs)
    lost = [Lost(run.message, run.what) for run in marker.runs if not stands_in(run.text, text)]
    return Located(text, None, list(dict.fromkeys(lost)))


def stands_in(own: str, text: str) -> bool:
    """Whether a text is there, as it is or as JSON writes it."""
    return own in text or any(
        json.dumps(own, ensure_ascii=escapes)[1:-1] in text for escapes in (False, True)
    )


def _read_marks(text: str, parts: list[str], runs: list[_MarkedText]) -> Located:
    places: dict[str, int] = {}
    place = 0
    for before, mark in zip(parts[::2], parts[1::2]):
        place += len(before)
        places.setdefault(mark, place)  # A tool's result may repeat the name of its call.

    spans, lost = [], []
    for number, run in enumerate(runs):
        start, end = places.get(f"{number}a"), places.get(f"{number}z")
        found = [place for place in (start, end) if place is not None]
        if found:
            spans.append(Span(min(found), max(found), run.message, run.what == "tool call"))
        # A call's values are written in the template's own syntax, so they only have to be there.
        if run.text and (
            len(found) < 2 or (run.what != "tool call" and not stands_in(run.text, text[start:end]))
        ):
            lost.append(Lost(run.message, run.what))
    return Located(text, sorted(spans), list(dict.fromkeys(lost)))


class _Marker:
    """Puts marks inside a text's outer white space, which a template may trim.

    Args:
        thorough: Also mark where there is no plain text: empty answers, outer tags, and a call's arguments.
    """

    def __init__(self, stem: str, tags: re.Pattern[str] | None, thorough: bool) -> None:
        self._stem, self._tags, self._thorough = stem, tags, thorough
        self.runs: list[_MarkedText] = []

    def message(self, number: int, message: Message) -> Message:
        marked, content = dict(message), message["content"]
        # A template reads one of these, so they count as one text.
        reasoning = next((message[key] for key in REASONING if isinstance(message.get(key), str)), "")
        if reasoning.strip():
            own = self._text(reasoning, number, "reasoning")
            marked |= {key: own for key in REASONING if message.get(key) == reasoning}
        is_answer = message["role"] == "assistant" and not message.get("tool_calls")
        if isinstance(content, list):
            marked["content"] = [self._part(part, number) for part in content]
        elif content.strip() or (is_answer and self._thorough):
            thinks = message["role"] == "assistant" and not reasoning
            marked["content"] = self._text(content, number, "text", thinks)
        if message.get("tool_calls"):
            marked["tool_calls"] = [self._call(call, number) for call in message["tool_calls"]]
        return marked

    def _part(self, part: JsonObject, number: int) -> JsonObject:
        if not part.get("text", "").strip():
            return part
        return part | {"text": self._text(part["text"], number, "text")}

    def _call(self, call: JsonObject, number: int) -> JsonObject:
        function = call["function"] | {"name": self._run(call["function"]["name"], number, "tool call")}
        if self._thorough:
            function["arguments"] = self._values(function.get("arguments", {}), number)
        return call | {"function": function}

    def _values(self, value: Any, number: int) -> Any:
        if isinstance(value, dict):
            return {key: self._values(item, number) for key, item in value.items()}
        if isinstance(value, list):
            return [self._values(item, number) for item in value]
        return self._run(value, number, "tool call") if isinstance(value, str) and value.strip() else value

    def _text(self, text: str, number: int, what: str, thinks: bool = False) -> str:
        """`thinks` says that what comes before a ``</think>`` is reasoning."""
        parts = [text] if self._tags is None else self._tags.split(text)
        if not "".join(parts[::2]).strip():
            return self._run(text, number, what)
        end_of_thought = parts.index(END_THINK) if thinks and END_THINK in parts else 0
        for index in range(0, len(parts), 2):
            if parts[index].strip() or (self._thorough and index in (0, len(parts) - 1)):
                parts[index] = self._run(
                    parts[index], number, "reasoning" if index < end_of_thought else what
                )
        return "".join(parts)

    def _run(self, text: str, number: int, what: str) -> str:
        core, mark = text.strip(), f"{self._stem}{len(self.runs)}"
        self.runs.append(_MarkedText(core, number, what))
        first = len(text) - len(text.lstrip())
        return f"{text[:first]}{mark}a{core}{mark}z{text[first + len(core) :]}"
