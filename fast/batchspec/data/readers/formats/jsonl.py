"""JSON Lines.

A kernel parses whole blocks, or Arrow if they hold floats. When something in a block is off, Python parses it
line by line.
"""

import codecs
import json
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
import pyarrow as pa
import pyarrow.json

from batchspec.data.readers.blocks import Block
from batchspec.data.readers.formats.jsonl_kernel import parse
from batchspec.data.readers.limits import MAX_NESTING, MAX_OBJECTS, TOO_DEEP, TOO_LONG, TOO_MANY
from batchspec.data.readers.source import FileSource
from batchspec.data.readers.text import is_plain, lines_before, read_lines
from batchspec.fast.chats.spellings.messages import has_speaker
from batchspec.fast.core.arrow import from_numpy, list_array, numpy_type
from batchspec.fast.core.records import BadRow, Record
from batchspec.fast.kernels import Ints

_MOST_KEYS = 256  # In a block that the kernel parses.
_STRING = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"?', re.DOTALL)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


def passed_limit(text: bytes) -> str | None:
    """Which limit on its structure JSON text passes, in words."""
    if text.count(b"[") + text.count(b"{") <= MAX_NESTING and text.count(b'"') <= MAX_OBJECTS:
        return None
    bare, strings = _STRING.subn(b"", text, count=MAX_OBJECTS + 1)
    if strings > MAX_OBJECTS:
        return TOO_MANY
    brackets = np.frombuffer(bare.translate(None, _NOT_BRACKETS), np.uint8)[: 2 * MAX_OBJECTS + 2]
    steps = (brackets & 2).view(np.int8) - 1  # That bit is set in [ and {, and not in ] and }.
    if np.cumsum(steps, dtype=np.int32).max(initial=0) > MAX_NESTING:
        return TOO_DEEP
    return TOO_MANY if strings + len(brackets) // 2 > MAX_OBJECTS else None


def _unique(pairs: list[tuple[str, object]]) -> Record:
    record = dict(pairs)
    if len(record) < len(pairs):
        keys = sorted(key for key, _ in pairs)
        twice = next(key for key, after in zip(keys, keys[1:]) if key == after)  # noqa: RUF007
        raise ValueError(f"the key {twice!r} appears twice")
    return record


DECODER = json.JSONDecoder(object_pairs_hook=_unique)


def parse_record(text: bytes) -> Record | BadRow:
    """One JSON object, or what is wrong with it."""
    if limit := passed_limit(text):
        return BadRow(limit)
    try:
        # Files that were joined keep their byte-order marks.
        record = DECODER.decode(text.removeprefix(codecs.BOM_UTF8).decode())
    except UnicodeDecodeError as error:
        return BadRow(f"its byte {error.start + 1} is not UTF-8, so save the file as UTF-8")
    except json.JSONDecodeError as error:
        return BadRow(f"it is not valid JSON ({error.msg.removesuffix(' at')} at character {error.pos + 1})")
    except ValueError as error:
        return BadRow(str(error))
    return as_record(record)


def as_record(value: object) -> Record | BadRow:
    """A bare list of messages is a conversation."""
    if isinstance(value, list) and value and has_speaker(value[0]):
        return {"messages": value}
    return (
        value if isinstance(value, dict) else BadRow('it is not a JSON object such as {"input_ids": [1, 2]}')
    )


def _parse_integers(text: bytes, expected: pa.Schema) -> tuple[pa.Table | None, list[str]]:
    """The expected columns that the lines have, and their other keys."""
    text = text if text.endswith(b"\n") else text + b"\n"
    keys = [json.dumps(name, ensure_ascii=False)[1:].encode() for name in expected.names]
    names = np.array(keys, bytes).view(np.uint8).reshape(len(keys), -1 if keys else 1)
    values, found = np.empty((len(keys), len(text) // 2), np.int32), np.zeros(len(keys), np.int64)
    offsets = np.zeros((len(keys), len(text) // 6 + 2), np.int64)  # The shortest line is {"":0}.
    others = np.full(_MOST_KEYS, -1)
    rows = parse(np.frombuffer(text, np.uint8), names, values, offsets, found, others)
    if rows <= 0 or not set(found.tolist()) <= {0, rows}:
        return None, []
    columns = {}
    for field, parsed, ends in compress(zip(expected, values, offsets[:, : rows + 1]), found):
        narrow = parsed[: ends[-1]].astype(numpy_type(field.type.value_type))
        if narrow.itemsize < 4 and not np.array_equal(narrow, parsed[: ends[-1]]):
            return None, []
        columns[field.name] = list_array(ends, from_numpy(narrow))
    other_keys = [text[at + 1 : text.index(b'"', at + 1)].decode() for at in others[others >= 0].tolist()]
    return pa.Table.from_arrays(list(columns.values()), list(columns)), other_keys


@dataclass
class _LineBlock(Block):
    text: bytes | None  # None stands for one line that is too long.
    source: FileSource
    parse: Callable[[bytes], Record | BadRow]
    first: int
    size: int
    lines_reached: int = 0

    def __len__(self) -> int:
        return 1 if self.text is None else sum(1 for line in self.text.split(b"\n") if line.strip())

    def take(self, rows: Ints) -> "_LineBlock":
        if self.text is None:
            return self if len(rows) else replace(self, text=b"")
        lines = self.text.split(b"\n")
        wanted = set(np.flatnonzero([bool(line.strip()) for line in lines])[rows].tolist())
        return replace(self, text=b"\n".join(line if at in wanted else b"" for at, line in enumerate(lines)))

    def table(self, expected: pa.Schema) -> pa.Table | None:
        if self.text is None:
            return None
        if not self.text.isascii():
            try:
                self.text.decode()
            except UnicodeDecodeError:
                return None
        if len(expected) < 60 and all(str(field.type).startswith("list<item: int") for field in expected):
            table, self.columns = _parse_integers(self.text, expected)
            return table
        valid, self.columns = _parse_integers(self.text, pa.schema([]))  # Arrow does not tell the other keys.
        if valid is None:
            return None
        lines = [line for line in map(bytes.strip, self.text.split(b"\n")) if line]
        try:
            table = pa.json.read_json(
                pa.BufferReader(self.text),
                pa.json.ReadOptions(block_size=max(2**21, 2 * max(map(len, lines)))),
                pa.json.ParseOptions(explicit_schema=expected, unexpected_field_behavior="ignore"),
            )
        except pa.ArrowException:
            return None
        return table if len(table) == len(lines) else None

    def records(self) -> Iterator[tuple[int, Record | BadRow]]:
        if self.text is None:
            yield 0, BadRow(TOO_LONG)
            return
        for index, line in enumerate(self.text.split(b"\n")):
            if line and not line.isspace():
                yield index, self.parse(line)

    def place(self, index: int) -> str:
        before = lines_before(self.source) if self.source.start else 0
        return f"{self.source.name}, line {before + self.first + index + 1}"

    def numbers(self, count: int | None = None) -> Ints:
        if self.text is None or (count == self.lines_reached - self.first and self.text.endswith(b"\n")):
            return np.arange(self.first, self.lines_reached) + 1
        return np.flatnonzero([bool(line.strip()) for line in self.text.split(b"\n")]) + self.first + 1


def read_blocks(
    source: FileSource,
    columns: Collection[str] | None,
    parse_line: Callable[[bytes], Record | BadRow] = parse_record,
) -> Iterator[Block]:
    first = 0
    for text, size in read_lines(source):
        reached = first + (1 if text is None else text.count(b"\n"))
        if text != b"" or size:
            yield _LineBlock(text, source, parse_line, first, size, reached)
        first = reached


def split(source: FileSource, size: int) -> Iterator[FileSource]:
    """Runs of whole lines of about `size` bytes, if the file can be entered in the middle."""
    start, end = 0, source.path.stat().st_size
    if end > size and is_plain(source.path):
        with source.path.open("rb") as file:
            while start + size < end:
                file.seek(start + size)
                if not file.readline(2**24).endswith(b"\n"):
                    break
                yield replace(source, start=start, stop=file.tell())
                start = file.tell()
    yield replace(source, start=start)
