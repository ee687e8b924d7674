"""One input file, or part of one."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol, TypeVar

from batchspec.data.readers.tokens.layouts import TokenLayout, map_array, side_files
from batchspec.fast.kernels import Array, Ints
from batchspec.fast.storage.stamps import Stamp
from batchspec.spec.shapes import JsonObject

SampleBy = Literal["document", "paragraph", "line"]


@dataclass(frozen=True)
class TokenDocuments:
    """The documents of a token file. The file at `path` holds 0 and then each one's end, as int64."""

    layout: TokenLayout
    path: Path

    @property
    def count(self) -> int:
        return len(self.offsets()) - 1

    def offsets(self) -> Ints:
        return map_array(self.path, "int64")

    def tokens_of(self, document: int) -> Array:
        start, end = self.offsets()[document : document + 2]
        return self.layout.tokens()[start:end]


@dataclass(frozen=True)
class FileSource:
    """An input file.

    Attributes:
        path: Where it is. For Megatron's pair, the ``.idx``.
        name: What to call it in messages.
        format: The name of its module in ``formats``.
        start: Where this part begins, in a unit that the format chooses.
        stop: Where this part ends; None at the end of the file.
        documents: Of a token file, where its documents lie, once they have been found.
        stamps: Its files, as they were when they were first read.
        sample_by: Of plain text, what one document is.
    """

    path: Path
    name: str
    format: str
    start: int = 0
    stop: int | None = None
    documents: TokenDocuments | None = None
    stamps: tuple[Stamp, ...] = ()
    sample_by: SampleBy = "document"

    @property
    def files(self) -> list[Path]:
        if self.format == "megatron":
            return [self.path, sibling(self.path, ".bin")]
        if self.format == "tokens":
            return [self.path, *side_files(self.path).values()]
        return [self.path]

    @property
    def size(self) -> int:
        """The bytes of its files."""
        return sum(stamp.size for stamp in self.stamps)


class _HasSize(Protocol):
    @property
    def size(self) -> int: ...


File = TypeVar("File", bound=_HasSize)


def bundles_of_files(files: Sequence[File], size: int, most: int | None = None) -> list[list[File]]:
    """Neighbours that together have at most `size` bytes, and are at most `most` files."""
    bundles: list[list[File]] = []
    room = 0
    for file in files:
        if not bundles or file.size > room or len(bundles[-1]) == most:
            bundles.append([])
            room = size
        bundles[-1].append(file)
        room -= file.size
    return bundles


def describe_inputs(sources: Sequence[FileSource], digests: Sequence[str]) -> list[JsonObject]:
    """A manifest's entry for each of their files."""
    files = [(source, path) for source in sources for path in source.files]
    return [
        {"name": path.name if len(source.files) > 1 else Path(source.name).name, "sha256": digest}
        for (source, path), digest in zip(files, digests)
    ]


def sibling(path: Path, suffix: str) -> Path:
    """The file with another ending, in the case of this one's."""
    return path.with_suffix(suffix.upper() if path.suffix.isupper() else suffix)
