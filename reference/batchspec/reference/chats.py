"""The CHAT rules, for a template that is a table. A token is a character."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from batchspec.spec import InputError
from batchspec.spec.shapes import JsonObject

Table = Mapping[str, Sequence[str]]
"""For each role, and perhaps for ``reasoning``, the text before it and the text after it."""

SYSTEM_ROLES = ("system", "developer")


class Chat(NamedTuple):
    """A document: the rendering of a chat's first `messages`, and the start and end of each stretch of targets."""

    text: str
    targets: list[tuple[int, int]]
    messages: int


def is_target(message: JsonObject) -> bool:
    """CHAT-1."""
    return bool(message["role"] == "assistant" and message.get("weight", 1) != 0)


def check_messages(messages: Sequence[JsonObject], template: Table, whole_chats: bool) -> None:
    """CHAT-2."""
    for number, message in enumerate(messages, 1):
        if message["role"] not in template and message["content"].strip():
            raise InputError(f"the chat template leaves out message {number}.", "CHAT-2")
        has_reasoning = is_target(message) and message.get("reasoning_content")
        if has_reasoning and "reasoning" not in template and not whole_chats:
            raise InputError(
                f"the chat template has no place for the reasoning of message {number}.", "CHAT-2"
            )


def render(messages: Sequence[JsonObject], template: Table) -> Chat:
    """CHAT-1. Like many real templates, a table has reasoning only after the last user's message."""
    text, targets = "", []
    for number, message in enumerate(messages):
        if message["role"] not in template:
            continue
        before, after = template[message["role"]]
        written = message["content"]
        is_recent = all(later["role"] != "user" for later in messages[number:])
        if message.get("reasoning_content") and "reasoning" in template and is_recent:
            written = message["reasoning_content"].join(template["reasoning"]) + written
        text += before
        if is_target(message):
            targets.append((len(text), len(text + written + after.rstrip())))
        text += written + after
    return Chat(text, targets, len(messages))


def documents(messages: Sequence[JsonObject], template: Table, whole_chats: bool) -> list[Chat]:
    """CHAT-5."""
    whole = render(messages, template)
    if whole_chats or not whole.targets:
        return [whole]

    def goes_on(document: Chat, later: Chat) -> bool:
        _, end = document.targets[-1]
        return later.text.startswith(document.text[:end])

    made: list[Chat] = []
    for number, message in enumerate(messages):
        if not is_target(message):
            continue
        so_far = render(messages[: number + 1], template)
        earlier = made.pop().targets if made and goes_on(made[-1], so_far) else []
        made.append(Chat(so_far.text, [*earlier, so_far.targets[-1]], so_far.messages))
    if goes_on(made[-1], whole):
        made[-1] = Chat(whole.text, made[-1].targets, whole.messages)
    return made


def turn_tokens(messages: Sequence[JsonObject], template: Table, tokens: Sequence[str]) -> list[str]:
    """CHAT-4: those of the `tokens` that a rendering has as tokens, in order. They are the template's own."""
    written = [text for message in messages for text in template.get(message["role"], ())]
    return [token for text in written for token in re.findall("|".join(map(re.escape, tokens)), text)]


def cut_turns(
    messages: Sequence[JsonObject], template: Table, max_length: int, mode: str, whole_chats: bool
) -> list[list[int]]:
    """CHAT-3: the numbers of the messages of each example."""

    def fits(numbers: list[int]) -> bool:
        kept = [messages[number] for number in numbers]
        return all(len(own.text) <= max_length for own in documents(kept, template, whole_chats))

    system, exchanges = divide(messages)
    if system and {"user", "assistant"} <= {message["role"] for message in messages}:
        empty_exchange = [{"role": "user", "content": ""}, {"role": "assistant", "content": ""}]
        if len(render([*messages[: len(system)], *empty_exchange], template).text) > max_length:
            raise InputError("the system messages leave no room for an exchange.", "CHAT-3")
    if fits(list(range(len(messages)))):
        return [list(range(len(messages)))]
    if mode == "keep_end":
        exchanges.reverse()

    examples, current = [], list[int]()
    for exchange in exchanges:
        if not fits(system + sorted(current + exchange)):
            if mode != "split":
                break
            examples.append(current)
            current = []
        if fits(system + sorted(current + exchange)):
            current += exchange
    return [system + sorted(example) for example in [*examples, current] if example]


def divide(messages: Sequence[JsonObject]) -> tuple[list[int], list[list[int]]]:
    """The leading system messages, and the exchanges. What follows the last answer is in neither."""
    system, exchanges, current = [], list[list[int]](), list[int]()
    for number, message in enumerate(messages):
        if message["role"] in SYSTEM_ROLES and not exchanges and not current:
            system.append(number)
            continue
        current.append(number)
        next_role = messages[number + 1]["role"] if number + 1 < len(messages) else None
        if message["role"] == "assistant" and next_role not in ("assistant", "tool"):
            exchanges.append(current)
            current = []
    return system, exchanges
