"""Reading text files as UTF-8, whatever their compression, encoding and line ends."""

import codecs
import io
import json
import sys
from collections.abc import Generator, Iterator
from functools import lru_cache
from pathlib import Path
from typing import cast

from batchspec.data.readers.limits import MAX_ROW_BYTES
from batchspec.data.readers.source import FileSource

_CHUNK_BYTES = 2**23
_FIRST_CHUNK_BYTES = 2**16  # Telling a file's format and shape reads only this much.
_UTF8 = ("utf-8", "utf-8-sig")


def _unpacked(file: io.BufferedReader) -> io.BufferedReader:
    """The file itself, unless it is compressed. xopen tells that by its ending, or else by its content."""
    from xopen import xopen

    return cast(io.BufferedReader, xopen(file, "rb", threads=0))


def _encoding(stream: io.BufferedReader) -> str:
    """A table's header begins with ASCII, as JSON does, so the same rule serves both."""
    return json.detect_encoding(stream.peek(4))


def is_plain(path: Path) -> bool:
    """Whether the file is uncompressed UTF-8."""
    with path.open("rb") as file:
        return _unpacked(file) is file and _encoding(file) in _UTF8


def read_chunks(source: FileSource) -> Generator[tuple[bytes, int]]:
    """The text in pieces of UTF-8, each with the bytes of the file that it used up."""
    with source.path.open("rb") as file:
        file.seek(done := source.start)
        stream, encoding = file, "utf-8"  # Only a plain file is entered in the middle.
        if source.start == 0:
            stream = _unpacked(file)
            encoding = _encoding(stream)
        if encoding == "utf-8-sig":
            stream.read(len(codecs.BOM_UTF8))
        # UTF-8 stays undecoded, so that a wrong byte spoils only its own row.
        text = None if encoding in _UTF8 else io.TextIOWrapper(stream, encoding, newline="")

        size = _FIRST_CHUNK_BYTES
        while True:
            size = min(size, (source.stop or sys.maxsize) - done)
            try:
                chunk = stream.read(size) if text is None else text.read(size).encode()
            except MemoryError:
                raise
            except Exception as error:  # Each decompressor has errors of its own.
                raise OSError(error) from error
            if not chunk:
                return
            before, done, size = done, file.tell(), _CHUNK_BYTES
            yield chunk, done - before


def read_lines(source: FileSource) -> Iterator[tuple[bytes | None, int]]:
    """Blocks of whole lines, each with the bytes of the file that it used up. None is a line that is too long."""
    held: list[bytes] = []
    length = size = 0
    ending = None
    for chunk, used in read_chunks(source):
        size += used
        if ending is None and (b"\n" in chunk or b"\r" in chunk[:-1]):
            ending = b"\n" if b"\n" in chunk else b"\r"
        if ending == b"\r":
            chunk = chunk.replace(b"\r", b"\n")
        first, last = chunk.find(b"\n"), chunk.rfind(b"\n") + 1
        skipping = length > MAX_ROW_BYTES
        length += len(chunk) if first < 0 else first
        if length > MAX_ROW_BYTES:
            if not skipping:
                yield None, 0
            held = []
        if first >= 0:
            yield (
                b"".join([*held, memoryview(chunk)[first + 1 if length > MAX_ROW_BYTES else 0 : last]]),
                size,
            )
            held, length, size = [], len(chunk) - last, 0
        if length <= MAX_ROW_BYTES:
            held.append(chunk[last:])
    yield b"".join(held), size


@lru_cache(maxsize=1)
def lines_before(source: FileSource) -> int:
    """The lines before a part of a plain file. Only a message needs them, so they are counted late."""
    with source.path.open("rb") as file:
        reads = range(0, source.start, _CHUNK_BYTES)
        return sum(file.read(min(_CHUNK_BYTES, source.start - done)).count(b"\n") for done in reads)
