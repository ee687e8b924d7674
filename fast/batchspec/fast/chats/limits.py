"""Limits on the text of one record. A tokenizer that runs out of memory ends the process, so they come first."""

from batchspec.fast.core.records import BadRow

MAX_TEXT_BYTES = 2**22
"""The longest document, in UTF-8: about a million tokens. A tokenizer needs up to 450 bytes for each byte."""

MAX_RENDERINGS, MAX_RENDERED_CHARACTERS = 1000, 2**28
"""Of a chat that is rendered once for each answer: the most answers, and the most that times its length."""

TEXT_TOO_LONG = f"its text is longer than the limit of {MAX_TEXT_BYTES >> 20} MiB for one document"


def characters_in(value: object) -> int:
    """Of all the text in some messages."""
    if isinstance(value, str):
        return len(value)
    if isinstance(value, dict):
        return sum(map(characters_in, value.values()))
    return sum(map(characters_in, value)) if isinstance(value, list | tuple) else 0


def check_text_size(size: int) -> None:
    if size > MAX_TEXT_BYTES:
        raise BadRow(f"{TEXT_TOO_LONG}. Divide it")


def check_renderings(answers: int, characters: int) -> None:
    if answers > MAX_RENDERINGS or answers * characters > MAX_RENDERED_CHARACTERS:
        raise BadRow(
            f"the chat template rewrites its past, so each of its {answers:,} answers needs a rendering of up to "
            f"{characters:,} characters. The limit is {MAX_RENDERINGS:,} answers, and {MAX_RENDERED_CHARACTERS:,} "
            "for their number times that length. Pass --cut-turns split, or --whole-chats"
        )
