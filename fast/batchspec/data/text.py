"""Reading text files as UTF-8, whatever their compression, encoding and line ends."""

import codecs
import gzip
from collections.abc import Generator, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import pyarrow as pa

from batchspec.data.limits import MAX_ROW_BYTES
from batchspec.data.source import Source

_CHUNK_BYTES = 2**23
_GZIP = b"\x1f\x8b"
_ZSTD = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")  # A frame, and the skippable one that pzstd begins with.


def _encoding(head: bytes) -> str:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    # With no mark: JSON and a table's header begin with ASCII.
    zeros = "".join("x" if byte else "0" for byte in head[:4])
    return {"x0x0": "utf-16-le", "0x0x": "utf-16-be"}.get(zeros, "utf-8")


def is_plain(path: Path) -> bool:
    """Whether the file is uncompressed UTF-8."""
    with path.open("rb") as file:
        head = file.read(4)
    return _encoding(head) == "utf-8" and not head.startswith((_GZIP, *_ZSTD))


def read_chunks(source: Source) -> Generator[tuple[bytes, int]]:
    """The text in pieces, each with the bytes of the file that it used up."""
    with source.path.open("rb") as file:
        head = b"" if source.start else file.read(4)
        file.seek(done := source.start)
        stream: Any = file
        if head.startswith(_GZIP):
            stream = gzip.GzipFile(fileobj=file)
        elif head.startswith(_ZSTD):
            stream = pa.CompressedInputStream(pa.PythonFile(file, "r"), "zstd")
        decoder, first = None, not source.start
        # The first piece is small, because telling a file's format and shape reads only that.
        while chunk := stream.read(min(2**16 if first else _CHUNK_BYTES, (source.stop or 2**62) - done)):
            if first and _encoding(chunk) != "utf-8":
                decoder = codecs.getincrementaldecoder(_encoding(chunk))()
            if decoder:
                chunk = decoder.decode(chunk).encode()
            before, done = done, file.tell()
            yield chunk.removeprefix(codecs.BOM_UTF8) if first else chunk, done - before
            first = False
        if decoder:
            decoder.decode(b"", final=True)


def read_lines(source: Source) -> Iterator[tuple[bytes | None, int]]:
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
def lines_before(source: Source) -> int:
    """The lines before a part of a plain file. Only a message needs them, so they are counted late."""
    with source.path.open("rb") as file:
        reads = range(0, source.start, _CHUNK_BYTES)
        return sum(file.read(min(_CHUNK_BYTES, source.start - done)).count(b"\n") for done in reads)
