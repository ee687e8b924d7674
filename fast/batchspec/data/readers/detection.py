"""Telling the shape of a corpus from its first rows."""

from collections.abc import Iterator, Mapping, Sequence

from batchspec.data.readers.formats import read_blocks
from batchspec.data.readers.formats.tokens import MASK
from batchspec.data.readers.shapes import Tokenized, detect_tokenized
from batchspec.data.readers.source import FileSource
from batchspec.data.readers.spool import bad_row
from batchspec.data.readers.texts import Text, detect_text
from batchspec.fast.chats.encoding import Tokenizing
from batchspec.fast.core.records import BadRow, Record
from batchspec.spec import InputError, OptionError

SAMPLE_ROWS = 100
"""The rows that tell the shape of a corpus."""

_SAMPLE_VALUES = 2**20  # Fewer rows serve if their lists hold this many values.


def detect_shape(
    sources: list[FileSource],
    tokenizing: Tokenizing | None,
    columns: Sequence[str] | None,
    skip_bad_rows: bool,
    rename: Mapping[str, str] | None,
) -> Tokenized | Text:
    """The shape of the first source that has rows."""
    for source in sources:
        if sample := list(_first_rows(source, skip_bad_rows)):
            break
    where = source.name
    if len(sample) == 1 and _is_whole_frame(sample[0]):
        raise InputError(
            f"{where} holds a whole table as one object, as pandas writes it by default. "
            'Write it with to_json(orient="records", lines=True), or as Parquet.'
        )
    text = None if tokenizing is None else detect_text(sample, tokenizing, where, rename)
    shape = text or detect_tokenized(sample, columns, where, rename)
    if sample and columns is not None and (text or "input_ids" not in shape.schema.names):
        raise OptionError(
            f"--column (columns, in Python) is for rows that have 'input_ids', and {where} holds "
            f"{'text' if text else 'pairs'}. Leave it out."
        )
    if not text and tokenizing is not None and tokenizing.cut_turns is not None:
        raise OptionError(
            f"cut_turns is for conversations, and {where} is tokenized already. Leave it out.", "CHAT-3"
        )
    return shape


def has_rows(source: FileSource, skip_bad_rows: bool) -> bool:
    return next(_first_rows(source, skip_bad_rows), None) is not None


def _first_rows(source: FileSource, skip_bad_rows: bool) -> Iterator[Record]:
    if source.format in ("megatron", "tokens"):  # Their columns are known.
        has_mask = source.documents is not None and source.documents.layout.mask is not None
        yield {"input_ids": [], MASK: []} if has_mask else {"input_ids": []}
        return
    rows = values = 0
    for block in read_blocks(source):
        for index, row in block.records():
            if isinstance(row, BadRow):
                if not skip_bad_rows:
                    raise bad_row(block.place(index), row)
                continue
            yield row
            rows += 1
            values += sum(len(value) for value in row.values() if isinstance(value, list))
            if rows == SAMPLE_ROWS or values > _SAMPLE_VALUES:
                return


def _is_whole_frame(record: Record) -> bool:
    """Whether every value is an object, as each column or row is in pandas' JSON, or it has pandas' three parts."""
    are_objects = bool(record) and all(isinstance(value, dict) for value in record.values())
    if are_objects:
        first = next(iter(record.values()))
        return all(map(str.isdecimal, first)) or all(map(str.isdecimal, record))
    return record.keys() == {"columns", "index", "data"}
