"""Finding the prompt of a pair whose sides each hold it."""

import re
from os.path import commonprefix
from typing import TypeAlias

from batchspec.fast.chats.marks import Message
from batchspec.fast.chats.spellings.messages import say
from batchspec.fast.core.records import BadRow

Part: TypeAlias = str | list[Message]

_HH_TURN = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")


def is_whole_chat(side: Part) -> bool:
    """Whether it is a conversation, and not only an answer."""
    return isinstance(side, list) and side[0]["role"] != "assistant"


def divide_pair(chosen: Part, rejected: Part, has_template: bool = True) -> tuple[Part, Part, Part]:
    """What both sides begin with, and the rest of each. `has_template` lets a transcript become messages."""
    if isinstance(chosen, list) and isinstance(rejected, list) and is_whole_chat(rejected):
        return _divide_chats(chosen, rejected)
    if not isinstance(chosen, str) or not isinstance(rejected, str):
        raise BadRow("its 'chosen' and 'rejected' are answers, but it has no 'prompt'")
    shared = commonprefix([chosen, rejected])  # noqa: RUF071
    if not (_is_transcript(chosen) and _is_transcript(rejected)):
        prompt = shared.rpartition(" ")[0]
    elif has_template:
        return _divide_chats(_transcript(chosen), _transcript(rejected))
    else:
        prompt = "".join(shared.rpartition("\n\nAssistant:")[:2])
    return prompt, chosen[len(prompt) :], rejected[len(prompt) :]


def _is_transcript(text: str) -> bool:
    return text.lstrip().startswith("Human:") and "\n\nAssistant:" in text


def _transcript(text: str) -> list[Message]:
    """Anthropic's HH."""
    parts = _HH_TURN.split(text)
    return [
        say("user" if name == "Human" else "assistant", said) for name, said in zip(parts[1::2], parts[2::2])
    ]


def _divide_chats(chosen: list[Message], rejected: list[Message]) -> tuple[Part, Part, Part]:
    """Their prompt is the messages that they share, and each keeps an answer."""
    limit = min(len(chosen), len(rejected)) - 1
    shared = next((number for number in range(limit) if chosen[number] != rejected[number]), limit)
    while shared > 0 and chosen[shared - 1]["role"] == "assistant":
        shared -= 1
    if shared == 0:
        raise BadRow(
            "its 'chosen' and 'rejected' are conversations that begin differently, so they have no prompt"
        )
    return chosen[:shared], chosen[shared:], rejected[shared:]
