"""Telling a file's format, from its content where that can be done."""

import os
import re
from contextlib import closing
from pathlib import Path

from batchspec.data.readers.formats import reading
from batchspec.data.readers.source import FileSource
from batchspec.data.readers.text import read_chunks
from batchspec.data.readers.tokens.layouts import TOKEN_ENDINGS, TOKEN_MAGIC
from batchspec.spec import InputError

_MAGIC = {b"PAR1": "parquet", b"ARROW1": "arrow", b"\xff\xff\xff\xff": "arrow", b"MMIDIDX": "megatron"}
_ARCHIVES = {b"BZh": "bzip2", b"\xfd7zXZ": "xz", b"PK\x03\x04": "zip"}
_COMPRESSED = (".gz", ".gzip", ".zst", ".zstd")
ENDINGS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".csv", ".tsv", ".tab"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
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
    with reading(name), closing(read_chunks(FileSource(path, name, ""))) as chunks:
        text = next((chunk.lstrip() for chunk, _ in chunks if chunk.strip()), b"")
    if kind == "tokens" or head.startswith(tuple(_ARCHIVES)) or text.startswith(tuple(_MAGIC)):
        raise InputError(f"{name} is an archive, or a compressed binary file. Unpack it first.")
    if kind != "csv" or otherwise:
        # An array, or objects that span lines.
        if text.startswith(b"[") or re.match(rb"\{[ \t\r]*\n", text):
            kind = "json"
        elif text.startswith(b"{") or not text:
            kind = "jsonl"
    if kind not in ("json", "jsonl", "csv"):
        raise InputError(
            f"the format of {name} is unknown. If it is a table with a header, name it .csv or .tsv."
        )
    return kind
