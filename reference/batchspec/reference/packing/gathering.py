"""Moving per-token columns by a plan."""

from collections.abc import Mapping, Sequence
from typing import Any

from batchspec.reference.numbers import read_number
from batchspec.reference.packing.rows import check_piece, read_rows
from batchspec.spec import Piece, faults
from batchspec.spec.columns import Scope, column_names
from batchspec.spec.results import AnyRows

Columns = Mapping[str, Sequence[Any]]


def gather(rows: AnyRows, columns: Columns) -> dict[str, list[list[Any]]]:
    """PACK-10, PACK-4, COLL-19: the rows of every column, and their ``seq_lengths``."""
    rows = read_rows(rows)
    per_token = {
        name: documents
        for name, documents in columns.items()
        if name not in ("example_weight", "prefix_group")
    }
    lengths = column_lengths(per_token)
    for row in rows:
        for piece in row:
            check_piece(piece, lengths)

    packed = {}
    for name, documents in per_token.items():
        packed[name] = [
            [value for piece in row for value in read_piece(name, documents, piece)] for row in rows
        ]
    if columns.get("example_weight") is not None:
        weights = read_weights(columns["example_weight"], per_token)
        packed["seq_weights"] = [[weights[piece.document] for piece in row] for row in rows]
    packed["seq_lengths"] = [[piece.length for piece in row] for row in rows]
    return packed


def column_lengths(columns: Columns) -> list[int]:
    """PACK-12, PACK-13: the documents' lengths, on which all columns agree."""
    if any(name in columns for name in column_names(scope=Scope.SEGMENT)):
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


def read_piece(name: str, documents: Sequence[Sequence[object]], piece: Piece) -> list[object]:
    """PACK-12: only a value that is kept must not be null."""
    values = list(documents[piece.document][piece.start : piece.start + piece.length])
    for position, value in enumerate(values, piece.start):
        if value is None:
            raise faults.null_token(piece.document, name, position)
    return values


def read_weights(weights: Sequence[object], per_token: Columns) -> list[float]:
    """COLL-19: one weight for each document."""
    first = next(iter(per_token))
    if len(weights) != len(per_token[first]):
        raise faults.unequal_documents((first, len(per_token[first])), ("example_weight", len(weights)))
    return [read_number(document, "example_weight", weight) for document, weight in enumerate(weights)]
