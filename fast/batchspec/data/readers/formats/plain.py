"""Plain text: a file is one document, or each of its paragraphs or lines is."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import get_args

from batchspec.data.readers.blocks import Block, RecordBlock
from batchspec.data.readers.formats import jsonl
from batchspec.data.readers.formats.identify import format_by_name
from batchspec.data.readers.source import FileSource, SampleBy
from batchspec.data.readers.text import read_lines
from batchspec.fast.chats.limits import MAX_TEXT_BYTES, TEXT_TOO_LONG
from batchspec.fast.core.records import BadRow, Record
from batchspec.spec import OptionError
from batchspec.spec.options.checks import check_choice

_OPTION = "--sample-by (sample_by, in Python)"


def sampled_by(sources: Sequence[FileSource], sample_by: SampleBy | None) -> list[FileSource]:
    """The sources, with the user's choice. It also says that a pipe is plain text, whatever that begins with."""
    if sample_by is None:
        return list(sources)
    return [
        replace(source, format="plain", sample_by=sample_by) if _may_be_plain(source) else source
        for source in sources
    ]


def check_sample_by(sources: Sequence[FileSource], sample_by: SampleBy | None) -> None:
    if sample_by is not None:
        check_choice("sample_by", sample_by, get_args(SampleBy), None)
        if not any(map(_may_be_plain, sources)):
            raise OptionError(f"{_OPTION} is for plain text, and no input is a .txt file. Leave it out.")


def _may_be_plain(source: FileSource) -> bool:
    return source.format in ("plain", "csv", "json", "jsonl") and format_by_name(source.name) in (
        "plain",
        None,
    )


def _as_record(text: bytes) -> Record | BadRow:
    try:
        decoded = text.decode()
    except UnicodeDecodeError as error:
        return BadRow(f"its byte {error.start + 1:,} is not UTF-8, so save the file as UTF-8")
    if "\0" in decoded:
        return BadRow("it holds a NUL byte, so it is no text")
    return {
        "text": decoded.removeprefix("\ufeff").removesuffix("\r")
    }  # Files that were joined keep their marks.


class _Gathered:
    """The lines of the document that is being read. Past the limit, it is a bad row, and they are not kept."""

    def __init__(self, way_on: str) -> None:
        self.rows: list[tuple[int, Record | BadRow]] = []
        self._way_on, self._lines, self._size, self._first = way_on, list[bytes](), 0, 0

    def add(self, text: bytes | None, line: int) -> None:
        if self._size == 0:
            self._first = line
        if self._size <= MAX_TEXT_BYTES:
            self._size += MAX_TEXT_BYTES + 1 if text is None else len(text)
            self._lines.append(text or b"")
            if self._size > MAX_TEXT_BYTES:
                self.rows.append((self._first, BadRow(f"{TEXT_TOO_LONG}. {self._way_on}")))

    def end(self, strips: bytes) -> None:
        if self._size <= MAX_TEXT_BYTES and (text := b"".join(self._lines)).strip():
            self.rows.append((self._first, _as_record(text.replace(b"\r\n", b"\n").rstrip(strips))))
        self._lines, self._size = [], 0

    def block(self, name: str, size: int) -> Block:
        rows, self.rows = self.rows, []
        return RecordBlock(rows, name, size)


def read_blocks(source: FileSource, columns: Collection[str] | None) -> Iterator[Block]:
    if source.sample_by == "line":
        yield from jsonl.read_blocks(source, columns, _as_record)
        return
    is_whole, line = source.sample_by == "document", 1
    gathered = _Gathered(
        f"If each {'line or paragraph' if is_whole else 'line'} is a document, say so with {_OPTION}"
    )
    for text, size in read_lines(source):
        for piece in [text] if text is None or is_whole else text.splitlines(keepends=True):
            if is_whole or piece is None or piece.strip():
                gathered.add(piece, line)
            else:
                gathered.end(strips=b"\n")
            line += not is_whole
        yield gathered.block(source.name, size)
    gathered.end(strips=b"" if is_whole else b"\n")
    yield gathered.block(source.name, 0)


def split(source: FileSource, size: int) -> Iterator[FileSource]:
    return jsonl.split(source, size) if source.sample_by == "line" else iter([source])
