"""Telling a file's format, from its content where that can be done."""

import json
import os
import re
from contextlib import closing, suppress
from pathlib import Path

from batchspec.data.readers.formats import reading
from batchspec.data.readers.source import FileSource
from batchspec.data.readers.text import read_chunks
from batchspec.data.readers.tokens.layouts import TOKEN_ENDINGS, TOKEN_MAGIC
from batchspec.fast.chats.spellings.messages import has_speaker, is_message
from batchspec.spec import InputError

_MAGIC = {b"PAR1": "parquet", b"ARROW1": "arrow", b"\xff\xff\xff\xff": "arrow", b"MMIDIDX": "megatron"}
# Zip, 7z, lz4 and tar.
_ARCHIVE = re.compile(rb'PK\x03\x04|7z\xbc\xaf|\x04"M\x18|.{257}ustar[\0 ]', re.DOTALL)
_COMPRESSED = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd")
_OBJECTS = re.compile(rb'[\[\s]*\{\s*"')
_DOLMA_TABLE = re.compile(rb"0,[0-9]+,")  # It has no header, and its first document begins at token 0.
_MOST_IN_A_FIRST_LINE = 2**23
ENDINGS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".csv", ".tsv", ".tab"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    ".txt": "plain",
    ".idx": "megatron",
    **dict.fromkeys(TOKEN_ENDINGS, "tokens"),
}
DATATROVE_SIDES = (".ds.index", ".ds.metadata", ".ds.loss")


def format_by_name(name: str) -> str | None:
    """The format that a file's ending stands for, under any compression."""
    stem, ending = os.path.splitext(name.lower())
    if ending in _COMPRESSED:
        ending = os.path.splitext(stem)[1]
    return "tokens" if name.endswith(DATATROVE_SIDES) else ENDINGS.get(ending)


def identify(path: Path, name: str, otherwise: str | None = None) -> str:
    """The format of the file that messages call `name`. `otherwise` serves a file whose name says nothing."""
    with path.open("rb") as file:
        head = file.read(8)
    if path.suffix.lower() in TOKEN_ENDINGS or head.startswith(TOKEN_MAGIC):  # Tokens can spell any magic.
        return "tokens"
    for magic, kind in _MAGIC.items():
        if head.startswith(magic):
            return kind
    kind = format_by_name(path.name) or otherwise or ""
    is_binary = kind in ("parquet", "arrow", "megatron") and path.suffix.lower() not in _COMPRESSED
    if is_binary and head[:1] not in (b"{", b"["):
        raise InputError(f"{name} does not begin as a file of that kind does. It is damaged: write it again.")
    with reading(name):
        text = _start_of(path, name)
    if kind == "tokens" or _ARCHIVE.match(text) or text.startswith(tuple(_MAGIC)):
        raise InputError(f"{name} is an archive, or a compressed binary file. Unpack it first.")
    if name.endswith(".csv.gz") and _DOLMA_TABLE.match(text):
        raise InputError(
            f"{name} only lists the documents of {name.removesuffix('.csv.gz')}.npy, which is not among the "
            "inputs. Name that file, or copy it again if it is missing."
        )
    if kind == "plain" and not _OBJECTS.match(text):
        return kind
    if kind != "csv" or otherwise:
        if text.startswith(b"["):
            kind = "jsonl" if _begins_with_a_conversation(text) else "json"
        elif text.startswith(b"{") or not text:
            kind = "json" if re.match(rb"\{[ \t\r]*\n", text) else "jsonl"  # Its objects may span lines.
    if kind not in ("json", "jsonl", "csv"):
        raise InputError(
            f"the format of {name} is unknown. If it is plain text, name it .txt. If it is a table with a header, "
            "name it .csv or .tsv."
        )
    return kind


def _start_of(path: Path, name: str) -> bytes:
    """Its first text. Where that is a list, the whole first line, unless it is very long."""
    text = b""
    with closing(read_chunks(FileSource(path, name, ""))) as chunks:
        for chunk, _ in chunks:
            text = (text + chunk).lstrip()
            if text and (not text.startswith(b"[") or b"\n" in text or len(text) > _MOST_IN_A_FIRST_LINE):
                break
    return text


def _begins_with_a_conversation(text: bytes) -> bool:
    """Whether the first line is a list of messages. A lone array of records may have a speaker in each too."""
    line, _, rest = text.partition(b"\n")
    with suppress(ValueError, RecursionError):
        first, _ = json.JSONDecoder().raw_decode(line[1:].lstrip().decode(errors="replace"))
        has_more_lists = rest.lstrip().startswith(b"[")
        return line.rstrip().endswith(b"]") and (is_message(first) or (has_more_lists and has_speaker(first)))
    return False
