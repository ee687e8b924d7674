"""The words for malformed input. Each back end finds a fault by its own means, and reports it from here."""

import reprlib
from collections.abc import Iterable

from batchspec.spec.errors import InputError

MAX_TOKENS = 2**62
"""The most tokens in one input, so that every count and offset fits 64 bits."""


def not_lengths(lengths: object) -> InputError:
    return InputError(
        f"lengths is {reprlib.repr(lengths)}. Pass a flat sequence with one integer for each document.",
        "PACK-12",
    )


def bad_length(document: int, value: object) -> InputError:
    return InputError(
        f"document {document} has length {reprlib.repr(value)}. A length is a count of tokens: "
        "pass an integer of 0 or more.",
        "PACK-12",
    )


def too_many_tokens() -> InputError:
    return InputError("the lengths add up to more than 2^62 tokens. Check that they are lengths.", "PACK-12")


def missing_column(name: str, present: Iterable[str]) -> InputError:
    listed = ", ".join(map(repr, present)) or "none"
    return InputError(
        f"there is no column {name!r}. The columns present are: {listed}. Add it, or rename one.", "PACK-12"
    )


def not_a_list(document: int, column: str, value: object, rule: str = "PACK-12") -> InputError:
    return InputError(
        f"example {document} has {reprlib.repr(value)} as its {column!r}. Give it a flat list with one "
        "number for each token, or remove the column.",
        rule,
    )


def null_token(document: int, column: str, position: int, rule: str = "PACK-12") -> InputError:
    return InputError(
        f"example {document} has a null at position {position} of {column!r}. "
        "Tokenize it again, or filter it out.",
        rule,
    )


def unequal_lengths(
    document: int, first: tuple[str, int], other: tuple[str, int], rule: str = "PACK-12"
) -> InputError:
    return InputError(
        f"example {document} has {first[1]} values in {first[0]!r} but {other[1]} in {other[0]!r}. "
        "Per-token columns need equal lengths: mend the example, or remove the column.",
        rule,
    )


def unequal_documents(first: tuple[str, int], other: tuple[str, int]) -> InputError:
    return InputError(
        f"{first[0]!r} has {first[1]} examples but {other[0]!r} has {other[1]}. "
        "Give every column one list for each example.",
        "PACK-12",
    )


def bad_piece(piece: object, documents: int) -> InputError:
    return InputError(
        f"the piece {piece} (document, start, length) is outside the data, which has {documents} documents. "
        "Plan from the lengths of the same data that you gather.",
        "PACK-12",
    )


def already_packed() -> InputError:
    return InputError(
        "the data has a 'seq_lengths' column, so it is packed already, and packing it again would merge "
        "its documents. Pack the original data.",
        "PACK-13",
    )
