"""What a token file says of itself: where its tokens lie, how wide they are, and what parts its documents."""

import math
import re
import struct
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from tokenize import TokenError
from typing import Literal, get_args

import numpy as np
import pyarrow as pa

from batchspec.fast.kernels import Array
from batchspec.spec import InputError, OptionError

TokenType = Literal["uint8", "uint16", "uint32", "uint64", "int16", "int32", "int64"]
TOKEN_TYPES = get_args(TokenType)
TOKEN_ENDINGS = (".ds", ".bin", ".npy")
TYPE_OPTION = "--token-type (token_type, in Python)"
SEPARATOR_OPTION = "--separator-id (separator_id, in Python)"

_LLMC_HEADER = struct.Struct("<4sii1012x")  # The magic, the version and the number of tokens.
_LLMC_GPT2, _LLMC_LLAMA3 = struct.pack("<i", 20240520), struct.pack("<i", 20240801)
_LLMC_TYPES = {(_LLMC_GPT2, 1): "uint16", (_LLMC_LLAMA3, 7): "uint32"}
_NUMPY_MAGIC = b"\x93NUMPY"
TOKEN_MAGIC = (_LLMC_GPT2, _LLMC_LLAMA3, _NUMPY_MAGIC)


class Boundaries(Enum):
    """What tells one document from the next."""

    INDEX = auto()  # datatrove's list of ends.
    TABLE = auto()  # dolma's table of starts and ends.
    ROWS = auto()  # The rows of a NumPy matrix.
    SEPARATOR_AFTER = auto()
    SEPARATOR_BEFORE = auto()


@dataclass(frozen=True, kw_only=True)
class TokenLayout:
    """The tokens of one file.

    Attributes:
        header: The number of bytes before the first token.
        index: The file that holds the boundaries.
        row_length: The tokens in each row of a matrix.
        mask: The file that holds one byte for each token, which is 0 where it is no target.
    """

    path: Path
    name: str
    token_type: str
    count: int
    boundaries: Boundaries
    header: int = 0
    index: Path | None = None
    row_length: int = 0
    mask: Path | None = None

    @property
    def needs_separator(self) -> bool:
        return self.boundaries in (Boundaries.SEPARATOR_AFTER, Boundaries.SEPARATOR_BEFORE)

    def tokens(self) -> Array:
        tokens = map_array(self.path, self.token_type, self.header)
        if len(tokens) != self.count:
            raise InputError(f"{self.name} has changed since it was read. Read it again.")
        return tokens


def map_array(path: Path, dtype: str, header: int = 0) -> Array:
    """A view of the numbers in a file. Arrow's maps keep no file open, so there can be thousands."""
    with pa.memory_map(str(path)) as file:
        whole = file.read_buffer()
    count = (whole.size - header) // np.dtype(dtype).itemsize
    return np.frombuffer(whole, dtype, count, header) if count > 0 else np.empty(0, dtype)


def side_files(path: Path) -> dict[str, Path]:
    """The files that describe a token file and are there, by their last ending."""
    candidates = []
    if path.suffix.lower() == ".ds":
        candidates = [path.with_name(path.name + ending) for ending in (".index", ".metadata", ".loss")]
    elif path.suffix.lower() == ".npy":
        candidates = [path.with_suffix(".csv.gz")]
    return {candidate.suffix: candidate for candidate in candidates if candidate.is_file()}


def damaged(name: str, what: str) -> InputError:
    return InputError(f"{name} cannot be read: {what}. Copy or write it again, with any files beside it.")


def read_layout(path: Path, name: str, token_type: str | None) -> TokenLayout:
    """The layout of a file, checked against its size. `token_type` serves where the file stores none."""
    with path.open("rb") as file:
        head = file.read(_LLMC_HEADER.size)
    if path.suffix.lower() == ".ds":
        layout = _datatrove(path, name, token_type)
    elif head.startswith(_NUMPY_MAGIC):
        layout = _numpy(path, name)
    elif head.startswith((_LLMC_GPT2, _LLMC_LLAMA3)):
        layout = _llmc(path, name, head)
    else:
        layout = _bare(path, name, token_type)
    if token_type not in (None, layout.token_type):
        raise OptionError(
            f"{name} says that its tokens are {layout.token_type}, not {token_type}. Leave out {TYPE_OPTION}."
        )
    size, needed = path.stat().st_size, layout.header + layout.count * np.dtype(layout.token_type).itemsize
    if size != needed:
        raise damaged(
            name, f"it has {size:,} bytes, but {layout.count:,} tokens of {layout.token_type} need {needed:,}"
        )
    return layout


def _count_bare(path: Path, name: str, token_type: str) -> int:
    count, rest = divmod(path.stat().st_size, np.dtype(token_type).itemsize)
    if rest:
        raise InputError(
            f"{name} ends in the middle of a token of {token_type}. If it is cut short, copy it again. "
            f"Otherwise correct {TYPE_OPTION}."
        )
    return count


def _unknown_width(name: str, because: str) -> InputError:
    return InputError(
        f"the width of the tokens in {name} is unknown: {because}. "
        f"Pass {TYPE_OPTION}, such as uint16 or uint32, as the file was written."
    )


def _bare(path: Path, name: str, token_type: str | None) -> TokenLayout:
    if token_type is None:
        because = "it has no header"
        if path.suffix.lower() == ".bin":
            because += f", and if it is Megatron's, {path.stem}.idx is missing"
        raise _unknown_width(name, because)
    table = side_files(path).get(".gz")
    return TokenLayout(
        path=path,
        name=name,
        token_type=token_type,
        count=_count_bare(path, name, token_type),
        boundaries=Boundaries.TABLE if table else Boundaries.SEPARATOR_AFTER,
        index=table,
    )


def _datatrove(path: Path, name: str, token_type: str | None) -> TokenLayout:
    beside = side_files(path)
    count = None
    if ".metadata" in beside:
        # The tokenizer's name, with the bytes in a token after its last bar, and then the number of tokens.
        stated = re.match(rb".*?(?:\|([0-9]+))?\r?\n([0-9]{1,19})\b", beside[".metadata"].read_bytes())
        if stated is None or stated[1] not in (None, b"2", b"4"):
            raise damaged(name, f"{path.name}.metadata is not as datatrove writes it")
        count = int(stated[2])
        if stated[1] is not None:
            token_type = f"uint{8 * int(stated[1])}"
    if token_type is None:
        raise _unknown_width(name, f"{path.name}.metadata is missing, or does not state it")
    if count is None:
        count = _count_bare(path, name, token_type)
    if ".loss" in beside and (size := beside[".loss"].stat().st_size) != count:
        raise damaged(name, f"it has {count:,} tokens of {token_type}, but {path.name}.loss covers {size:,}")
    return TokenLayout(
        path=path,
        name=name,
        token_type=token_type,
        count=count,
        boundaries=Boundaries.INDEX if ".index" in beside else Boundaries.SEPARATOR_AFTER,
        index=beside.get(".index"),
        mask=beside.get(".loss"),
    )


def _llmc(path: Path, name: str, head: bytes) -> TokenLayout:
    if len(head) < _LLMC_HEADER.size:
        raise damaged(name, "it is cut short inside its header")
    magic, version, count = _LLMC_HEADER.unpack(head)
    if (magic, version) not in _LLMC_TYPES:
        raise damaged(name, f"its llm.c header has the unknown version {version}")
    return TokenLayout(
        path=path,
        name=name,
        token_type=_LLMC_TYPES[magic, version],
        count=count,
        boundaries=Boundaries.SEPARATOR_BEFORE,
        header=_LLMC_HEADER.size,
    )


def _numpy(path: Path, name: str) -> TokenLayout:
    with path.open("rb") as file:
        try:
            if np.lib.format.read_magic(file) == (1, 0):
                shape, by_column, dtype = np.lib.format.read_array_header_1_0(file)
            else:
                shape, by_column, dtype = np.lib.format.read_array_header_2_0(file)
        except (ValueError, SyntaxError, TypeError, TokenError):
            raise damaged(name, "its NumPy header is cut short or damaged") from None
        header = file.tell()
    if dtype.kind not in "iu" or not dtype.isnative or len(shape) not in (1, 2) or by_column:
        raise InputError(
            f"{name} holds an array of {dtype} with the shape {shape}, which cannot be mapped as tokens. "
            "Save little-endian integers in C order, in one or two dimensions, or leave the file out."
        )
    table = side_files(path).get(".gz")
    if table:
        boundaries = Boundaries.TABLE
    elif len(shape) == 2:
        boundaries = Boundaries.ROWS
    else:
        boundaries = Boundaries.SEPARATOR_AFTER
    return TokenLayout(
        path=path,
        name=name,
        token_type=dtype.name,
        count=math.prod(shape),
        boundaries=boundaries,
        header=header,
        index=table,
        row_length=shape[-1],
    )
