"""A JSON array of objects, or objects that span several lines. The file is never held whole.

Python's parser reads each element, since ``json.load`` needs the file in memory and streaming parsers refuse ``NaN``.
"""

import codecs
import json
import re
from collections.abc import Collection, Iterator

from batchspec.data.readers.blocks import Block, EntryBlock
from batchspec.data.readers.formats.jsonl import DECODER, as_record, passed_limit
from batchspec.data.readers.limits import MAX_ROW_BYTES, TOO_DEEP, TOO_LONG
from batchspec.data.readers.source import FileSource
from batchspec.data.readers.text import read_chunks
from batchspec.fast.core.records import BadRow, Record
from batchspec.spec import InputError

_SPACE = re.compile(r"[ \t\r\n]*")


class _Cursor:
    """A position in text that is read as it is needed."""

    def __init__(self, source: FileSource) -> None:
        self.name, self.chunks = source.name, read_chunks(source)
        self.decoder = codecs.getincrementaldecoder("utf-8")()
        self.text, self.at, self.line, self.size = "", 0, 1, 0

    def fault(self, what: str, at: int = 0) -> InputError:
        """Where the syntax is broken, the next row cannot be found, so nothing can be skipped."""
        line = self.line + self.text.count("\n", self.at, at)
        return InputError(f"{self.name}, line {line}: {what}. Mend the file, or write it as JSON Lines.")

    def more(self) -> bool:
        """Read at least as much again as is waiting, so that a long value is parsed only a few times."""
        parts, wanted = [self.text[self.at :]], len(self.text) - self.at
        if wanted > MAX_ROW_BYTES:
            raise self.fault(TOO_LONG)
        if limit := passed_limit(parts[0].encode()):
            raise self.fault(limit)
        for chunk, size in self.chunks:
            parts.append(self.decoder.decode(chunk))
            self.size += size
            wanted -= len(chunk)
            if wanted < 0:
                break
        else:
            self.decoder.decode(b"", final=True)
        self.text, self.at = "".join(parts), 0
        return len(parts) > 1

    def move(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def peek(self) -> str:
        """The next character that is not a space; none at the end."""
        while True:
            self.move(_SPACE.match(self.text, self.at).end())  # type: ignore[union-attr]
            if self.at < len(self.text) or not self.more():
                return self.text[self.at : self.at + 1]

    def accept(self, char: str) -> bool:
        found = self.peek() == char
        self.at += found
        return found

    def record(self) -> tuple[int, Record | BadRow]:
        self.peek()
        while True:
            try:
                value, end = DECODER.raw_decode(self.text, self.at)
            except json.JSONDecodeError as error:
                failure = self.fault(f"it is not valid JSON ({error.msg.removesuffix(' at')})", error.pos)
                cut = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                if not (cut and self.more()):
                    raise failure from None
                continue
            except RecursionError:
                raise self.fault(TOO_DEEP) from None
            except ValueError as error:
                raise self.fault(str(error)) from None
            length = end - self.at
            if isinstance(value, dict) or end < len(self.text) - 16 or not self.more():  # A number may go on.
                break
        line, text = self.line, self.text[self.at : self.at + length]
        self.move(self.at + length)
        fault = TOO_LONG if length > MAX_ROW_BYTES else passed_limit(text.encode())
        return line, BadRow(fault) if fault else as_record(value)


def _records(cursor: _Cursor) -> Iterator[tuple[int, Record | BadRow]]:
    while cursor.peek():
        if not cursor.accept("["):
            yield cursor.record()
        elif not cursor.accept("]"):
            yield cursor.record()
            while cursor.accept(","):
                yield cursor.record()
            if not cursor.accept("]"):
                raise cursor.fault("a comma or a ] is missing" if cursor.peek() else "the array is cut short")


def read_blocks(source: FileSource, columns: Collection[str] | None) -> Iterator[Block]:
    cursor, rows, done, first = _Cursor(source), [], 0, 0
    for row in _records(cursor):
        rows.append(row)
        if cursor.size > done:
            yield EntryBlock(rows, source.name, cursor.size - done, first=first)
            rows, done, first = [], cursor.size, first + len(rows)
    yield EntryBlock(rows, source.name, cursor.size - done, first=first)
