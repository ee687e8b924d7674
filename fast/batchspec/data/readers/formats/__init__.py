"""The file formats. Each module turns a source into blocks of rows, and some can split one into parts."""

import importlib
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import pyarrow as pa

from batchspec.data.readers.blocks import Block
from batchspec.data.readers.source import FileSource
from batchspec.fast.storage.stamps import require_unchanged
from batchspec.spec import InputError

PART_BYTES = 2**26
"""The size of the parts that workers read. It does not depend on their number."""


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Turn a library's complaint about a file into an error that names the file."""
    try:
        yield
    except (pa.ArrowException, OSError, EOFError, zlib.error, UnicodeError) as error:
        way_out = "If the file is cut short or damaged, copy or write it again."
        if isinstance(error, PermissionError):
            way_out = "Check its permissions."
        raise InputError(f"{name} cannot be read: {str(error).strip().rstrip('.')}. {way_out}") from None


def read_blocks(source: FileSource, columns: Collection[str] | None = None) -> Iterator[Block]:
    """The rows of a source. A format may leave out what is not among `columns`."""
    require_unchanged(source.stamps)
    with reading(source.name):
        yield from importlib.import_module(f"{__name__}.{source.format}").read_blocks(source, columns)
    require_unchanged(source.stamps)


def split(source: FileSource, size: int | None = None) -> list[FileSource]:
    """Parts of the source that can be read apart."""
    module = importlib.import_module(f"{__name__}.{source.format}")
    with reading(source.name):
        return list(module.split(source, size or PART_BYTES)) if hasattr(module, "split") else [source]
