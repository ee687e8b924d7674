"""CSV and TSV with a header.

The header tells the separator. ``csv.Sniffer`` does not serve: it fails on a table with a single column of text.
"""

import csv
import re
from collections.abc import Collection, Iterator
from itertools import chain

from batchspec.data.readers.blocks import Block, RecordBlock
from batchspec.data.readers.limits import MAX_ROW_BYTES, TOO_LONG
from batchspec.data.readers.source import FileSource
from batchspec.data.readers.text import read_lines
from batchspec.fast.core.records import BadRow, Record
from batchspec.spec import InputError

_SEPARATORS = ",\t;|"
_QUOTED = re.compile(r'"[^"]*"')
_NOT_UTF8 = re.compile("[\udc80-\udcff\0]")


class _Lines:
    """The file's lines, counted. `blank_rows` collects where a row held only spaces."""

    def __init__(self, source: FileSource) -> None:
        self.source, self.number, self.size = source, 0, 0
        self.last = ""
        self.blank_rows: list[int] = []

    def fault(self, line: int, what: str) -> InputError:
        return InputError(f"{self.source.name}, line {line}: {what}.")

    def __iter__(self) -> Iterator[str]:
        for text, size in read_lines(self.source):
            if text is None:
                raise self.fault(self.number + 1, f"{TOO_LONG}. Split or remove that row")
            self.size += size
            for line in text.splitlines(keepends=True):
                self.number, self.last = self.number + 1, line.decode(errors="surrogateescape")
                yield self.last


def _separator(header: str, name: str) -> str:
    """The separator that gives the header the most columns. For a single column, the file's ending decides."""
    usual = "\t" if re.search(r"\.(tsv|tab)(\.\w+)?$", name, re.IGNORECASE) else ","
    return max(usual + _SEPARATORS, key=_QUOTED.sub("", header).count)


def _records(lines: _Lines) -> Iterator[tuple[int, Record | BadRow]]:
    rest = iter(lines)
    header = next((line for line in rest if line.strip(f"{_SEPARATORS} \r\n")), None)
    if header is None:
        return
    if stated := re.fullmatch(r'"?sep=([^"\r\n])"?[\r\n]*', header):  # As Excel writes it.
        separator, header = stated[1], next(rest, "")
    else:
        separator = _separator(header, lines.source.name)
    texts = chain([header], rest)
    if header.endswith("\r\n"):  # Then the line ends inside its texts were converted too.
        texts = chain(line.replace("\r\n", "\n") for line in texts)
    spaced = f"{separator} " in _QUOTED.sub("", header)
    reader = csv.reader(texts, delimiter=separator, strict=True, skipinitialspace=spaced)
    names: list[str] | None = None
    line = lines.number
    try:
        for fields in reader:
            if names is None:
                names = [name.strip() for name in fields]
                if len(set(filter(None, names))) < len(list(filter(None, names))):
                    raise lines.fault(line, "the header names a column twice. Rename one")
            elif [field.strip().lstrip("\ufeff") for field in fields] == names:
                yield line, BadRow("it repeats the header")
            elif "".join(fields).strip() or (len(fields) == 1 and '"' in lines.last):
                yield line, _record(names, fields, separator)
            elif any(fields):
                lines.blank_rows.append(line)
            line = lines.number + 1
    except csv.Error as error:  # An open quote swallows the rows after it, so nothing can be skipped.
        what = TOO_LONG if "field limit" in str(error) else f"its quotes do not pair up ({error})"
        raise lines.fault(line, f'{what}. Put such text in quotes, and write each " in it as ""') from None


def _record(names: list[str], fields: list[str], separator: str) -> Record | BadRow:
    if len(fields) != len(names):
        hint = ""
        if len(fields) > len(names):
            hint = f", so put text that holds {separator!r} in quotes, and nothing above the header"
        return BadRow(f"it has {len(fields)} fields but the header has {len(names)}{hint}")
    if any(map(_NOT_UTF8.search, fields)):
        return BadRow("it is not UTF-8 or holds a NUL byte, so save the file as UTF-8 text")
    return {name: field for name, field in zip(names, fields) if name}


def read_blocks(source: FileSource, columns: Collection[str] | None) -> Iterator[Block]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    lines, rows, done = _Lines(source), [], 0
    for row in _records(lines):
        rows.append(row)
        if lines.size > done:
            yield RecordBlock(rows, source.name, lines.size - done)
            rows, done = [], lines.size
    yield RecordBlock(rows, source.name, lines.size - done, lines.blank_rows)
