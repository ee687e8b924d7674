"""Reading text files in blocks of whole lines."""

from collections.abc import Iterator

from batchspec.data.limits import MAX_ROW_BYTES
from batchspec.data.sources import Source

_BLOCK_BYTES = 2**24


def read_lines(source: Source) -> Iterator[tuple[bytes | None, int]]:
    """Blocks of whole lines, each with the bytes of the file that it used up."""
    with source.path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            block += file.readline(MAX_ROW_BYTES)
            yield block, len(block)
