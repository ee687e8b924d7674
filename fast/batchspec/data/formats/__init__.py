"""The file formats. Each module turns a source into blocks of rows."""

import importlib
from collections.abc import Collection, Iterator

import pyarrow as pa

from batchspec.data.blocks import Block
from batchspec.data.sources import Source
from batchspec.spec import InputError


def read_blocks(source: Source, columns: Collection[str] | None = None) -> Iterator[Block]:
    """The rows of a source. A format may leave out what is not among `columns`."""
    module = importlib.import_module(f"{__name__}.{source.format}")
    try:
        yield from module.read_blocks(source, columns)
    except (pa.ArrowException, OSError, EOFError) as error:
        raise InputError(
            f"{source.name} cannot be read: {str(error).strip().rstrip('.')}. "
            "If the file is cut short or damaged, copy or write it again."
        ) from None
