"""What to tell a user whose records have no known layout.

A hint must never lead to wrong training. So one is given only if the names of the keys say what they hold, and the
first records, read under it, are whole examples that leave out nothing but ids and the like.
"""

import re
import shlex
from collections.abc import Callable, Mapping, Sequence

from batchspec.data.readers.shapes import keys_of
from batchspec.fast.chats.spellings.layouts import KEYS, ParsedRecord
from batchspec.fast.chats.spellings.messages import ROLES, has_speaker, is_message
from batchspec.fast.core.records import BadRow, Record
from batchspec.spec import InputError

Reader = Callable[[Record, Mapping[str, str]], tuple[ParsedRecord, set[str]]]
"""Reads a record under a ``rename``, and tells which of its own keys that used. Raises `BadRow`."""

_WORDS = {
    "rejected": "rejected dispreferred unpreferred loser losing worse",
    "chosen": "chosen preferred accepted winner winning better",
    "system": "system",
    "instruction": "instruction question query prompt problem input src source request user human",
    "output": "output response answer completion reply solution target tgt assistant",
    "text": "text content body document doc article story",
    "role": "role speaker author sender",
    "content": "utterance msg",
}
"""For each new name, the words in a key that tell it."""

_HOLDERS = ("data", "instances", "examples", "records", "rows", "samples", "items")
# These add nothing to another word, as in "question_text".
_PLAIN_WORDS = ("text", "content", "message", "turn")
_ASIDES = re.compile(
    r"(.*[_ ])?(id|idx|index|uuid|url|date|timestamp|title|category|domain|dataset|source|license|lang|language)"
    r"|meta(data)?|schemaversion",
    re.IGNORECASE,
)


class UnknownKeysError(InputError):
    """The records have no known layout. The command reads them once `flags` are added to it, if there are any."""

    flags: Sequence[str] = ()


def _meaning(key: str) -> str | None:
    """The new name that all the words of a key agree on."""
    words = [word.lower().removesuffix("s") for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+|[^\W_]+", key)]
    words = [word for word in words if word != "raw"]  # It says nothing, even beside a plain word.
    telling = [word for word in words if word not in _PLAIN_WORDS] or words
    names = {
        next((name for name, known in _WORDS.items() if word in known.split()), None) for word in telling
    }
    if names & {"chosen", "rejected"}:
        names.discard("output")
    if "system" in names:
        names.discard("instruction")
    return names.pop() if len(names) == 1 else None


def _is_prose(value: object) -> bool:
    if isinstance(value, list):
        return any(map(_is_prose, value))
    return isinstance(value, str) and (" " in value or not value.isascii())


def _guess(sample: Sequence[Record]) -> dict[str, str]:
    rename: dict[str, str] = {}
    for key in keys_of(sample):
        values, meaning = [record[key] for record in sample if record.get(key)], _meaning(key)
        entries = [entry for value in values if isinstance(value, list) for entry in value]
        if entries and all(isinstance(entry, dict) for entry in entries):
            inner = {own: _meaning(own) for own in keys_of(entries) if own not in ("role", "content", "text")}
            rename |= {own: name for own, name in inner.items() if name in ("role", "content")}
            if key not in KEYS and meaning is None:
                rename[key] = "messages"
            elif key not in KEYS and meaning in ("chosen", "rejected"):
                rename[key] = meaning
        elif meaning and (key not in KEYS or key in ("completion", "contents")):
            may_be_a_name = meaning in ("instruction", "text") and not any(map(_is_prose, values))
            if not may_be_a_name:
                rename[key] = meaning
    return rename


def _is_whole(example: ParsedRecord, rename: Mapping[str, str]) -> bool:
    if isinstance(example.first, str):
        return bool(example.sides) or "text" in rename.values()
    roles = {message["role"] for message in example.first} | ({"assistant"} if example.sides else set())
    return {"user", "assistant"} <= roles <= set(ROLES)


def find_rename(sample: Sequence[Record], read: Reader, has_template: bool) -> dict[str, str] | None:
    """The ``rename`` that reads the records rightly, if that is certain."""
    rename = _guess(sample)
    if not has_template:
        rename = {
            old: {"instruction": "prompt", "output": "completion"}.get(new, new)
            for old, new in rename.items()
        }
    for record in sample:
        try:
            example, used = read(record, rename)
        except BadRow:
            return None
        left_out = [key for key, value in record.items() if key not in used and value not in (None, "", [])]
        if not _is_whole(example, rename) or not all(
            _ASIDES.fullmatch(key) and key not in rename for key in left_out
        ):
            return None
    return {old: new for old, new in rename.items() if old != new} or None


def unknown_keys(where: str, sample: Sequence[Record], rename: Mapping[str, str] | None) -> UnknownKeysError:
    """The error, with the `rename` that `find_rename` gave."""
    flags = [word for old, new in (rename or {}).items() for word in ("--rename", f"{old}={new}")]
    if rename:
        way_on = f"To read them, pass {shlex.join(flags)} (in Python, rename={dict(rename)!r})."
    elif all(map(is_message, sample)):
        way_on = (
            "Each of them is one message. Write each conversation on one line, as a list of its messages."
        )
    elif len(sample) == 1 and (held := _holder_of_records(sample[0])):
        way_on = f"If the examples are the entries of {held!r}, write each of them on a line of its own."
    else:
        way_on = (
            "Say what they hold with --rename OLD=NEW (rename, in Python). NEW is 'messages' for a conversation, "
            "'instruction' and 'output' for the whole text of a question and of its answer, 'chosen' and 'rejected' "
            "for two answers to compare, or 'text' for a document that is neither a question nor an answer. What "
            "has no such key must be written into one first. In a table, the header must be the first line."
        )
    keys = ", ".join(map(repr, keys_of(sample))) or "none"
    error = UnknownKeysError(f"{where} has no known layout. The keys of its records are: {keys}. {way_on}")
    error.flags = flags
    return error


def _holder_of_records(record: Record) -> str | None:
    for key in _HOLDERS:
        entries = record.get(key)
        if (
            isinstance(entries, list)
            and entries
            and isinstance(entries[0], dict)
            and not has_speaker(entries[0])
        ):
            return key
    return None
