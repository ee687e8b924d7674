"""Moving per-token columns by a plan."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from batchspec.reference.examples import read_number
from batchspec.spec import faults
from batchspec.spec.results import Piece

Columns = Mapping[str, Sequence[Any]]


def gather(rows: Iterable[list[Piece]], columns: Columns) -> dict[str, list[list[Any]]]:
    """PACK-10, PACK-4, COLL-19: the rows of every column, and their ``seq_lengths``."""
    weights = columns.get("example_weight")
    columns = {name: documents for name, documents in columns.items() if name != "example_weight"}
    lengths = column_lengths(columns)
    rows = list(rows)
    for row in rows:
        for piece in row:
            check_piece(piece, lengths)
    packed = {
        name: [[value for piece in row for value in read_piece(name, documents, piece)] for row in rows]
        for name, documents in columns.items()
    }
    if weights is not None:
        if len(weights) != len(lengths):
            raise faults.unequal_documents(
                (next(iter(columns)), len(lengths)), ("example_weight", len(weights))
            )
        numbers = [
            read_number(index, {"example_weight": own}, "example_weight") for index, own in enumerate(weights)
        ]
        packed["seq_weights"] = [[numbers[document] for document, _, _ in row] for row in rows]
    return {**packed, "seq_lengths": [[length for _, _, length in row] for row in rows]}


def column_lengths(columns: Columns) -> list[int]:
    """PACK-12, PACK-13: the documents' lengths, on which all columns agree."""
    if "seq_lengths" in columns or "seq_weights" in columns:
        raise faults.already_packed()
    if not columns:
        raise faults.missing_column("input_ids", columns)
    first = next(iter(columns))
    for name, documents in columns.items():
        if len(documents) != len(columns[first]):
            raise faults.unequal_documents((first, len(columns[first])), (name, len(documents)))
        for document, values in enumerate(documents):
            if not hasattr(values, "__len__") or isinstance(values, str):
                raise faults.not_a_list(document, name, values)
            length = len(columns[first][document])
            if len(values) != length:
                raise faults.unequal_lengths(document, (first, length), (name, len(values)))
    return [len(values) for values in columns[first]]


def check_piece(piece: Piece, lengths: list[int]) -> None:
    document, start, length = piece
    if not (0 <= document < len(lengths) and 0 <= start <= start + length <= lengths[document]):
        raise faults.bad_piece(piece, len(lengths))


def read_piece(name: str, documents: Sequence[Sequence[Any]], piece: Piece) -> list[Any]:
    document, start, length = piece
    values = list(documents[document][start : start + length])
    for position, value in enumerate(values, start):
        if value is None:
            raise faults.null_token(document, name, position)
    return values
