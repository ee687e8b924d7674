"""Drawing the calls whose input is lengths, chats or sequences."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from strips import Cell, fact, strip
from tokens import Drawing

from batchspec.spec.shapes import JsonObject

_MOST_CELLS = 24  # A longer piece is drawn as one wide cell.
_MOST_DOCUMENTS = 10  # More are told in words.

Pieces = list[list[int]]


def draw_plan(vector: JsonObject, result: JsonObject | None) -> Drawing:
    """Documents by their lengths, and then rows of pieces, perhaps in steps."""
    result, expected = result or {}, vector.get("expect", {})
    rows: dict[str, Pieces] = {}
    if "steps" in expected:
        unit = "batch" if vector["options"].get("micro_batches", 1) > 1 else "step"
        first = vector["options"].get("stop") or vector["options"].get("state", {}).get("next_step", 0)
        for step, its_rows in enumerate(result["steps"], first):
            rows |= {f"{unit} {step}, row {number}": row for number, row in enumerate(its_rows)}
    elif "rows" in result:
        noun = "micro-batch" if vector["call"] == "plan_micro_batches" else "row"
        rows = {f"{noun} {number}": row for number, row in enumerate(result["rows"])}
    is_packed = vector["call"].startswith(("plan_packing", "packed", "mixed"))
    width = vector["options"].get("max_length", 0) if is_packed else 0
    drawn = [strip(label, _row(row, width)) for label, row in rows.items()]
    if "step_lengths" in expected:
        drawn.append(strip("length of each step", [Cell(length) for length in result["step_lengths"]]))
    is_whole = "rows" in result  # One rank's steps leave out what the others get.
    given = list(_documents(vector["input"], list(rows.values()) if is_whole else None))
    return Drawing(given, drawn, {"rows", "steps", "step_lengths"} if drawn else set())


def _piece(document: int, start: int, length: int, kinds: tuple[str, ...] = ()) -> list[Cell]:
    if length > _MOST_CELLS:
        text = f"{document}: places {start:,} to {start + length - 1:,}"
        return [Cell(text, document, (*kinds, "wide"), is_first=True)]
    return [Cell(document, document, kinds, place, place == start) for place in range(start, start + length)]


def _row(pieces: Pieces, width: int) -> list[Cell]:
    cells = [cell for piece in pieces for cell in _piece(*piece)]
    free = width - sum(length for _, _, length in pieces)
    if free > _MOST_CELLS:
        return [*cells, Cell(f"{free:,} free", None, ("padding", "wide"), is_first=True)]
    return cells + [Cell("", None, ("padding",), is_first=place == 0) for place in range(free)]


def _documents(given: Any, rows: list[Pieces] | None) -> Iterator[str]:
    number = 0
    for source, lengths in given.items() if isinstance(given, dict) else [("document", given)]:
        if not 0 < len(lengths) <= _MOST_DOCUMENTS or not all(type(n) is int and n >= 0 for n in lengths):
            runs = [(length, len(list(run))) for length, run in groupby(lengths)]
            told = ", ".join(f"{length}" if count == 1 else f"{count} of {length}" for length, count in runs)
            yield fact("lengths" if source == "document" else source, told or "none")
            number += len(lengths)
            continue
        for length in lengths:
            cells = _piece(number, 0, length)
            if rows is not None and length <= _MOST_CELLS:
                kept = {
                    cell.place
                    for row in rows
                    for piece in row
                    if piece[0] == number
                    for cell in _piece(*piece)
                }
                cells = [Cell(number, number, () if at in kept else ("cut",), at) for at in range(length)]
            yield strip(f"{source} {number}", cells)
            number += 1


def draw_chat(vector: JsonObject, result: JsonObject | None) -> Drawing:
    gone = (result or {}).get("cut", ())
    given = []
    for number, message in enumerate(vector["input"]):
        kinds = ("wide", "cut") if number in gone else ("wide",)
        weight = f", weight {message['weight']}" if "weight" in message else ""
        cells = [Cell(message[key], 0, kinds) for key in ("reasoning_content", "content") if key in message]
        given.append(strip(f"{number}: {message['role']}{weight}", cells))
    drawn = []
    for number, example in enumerate((result or {}).get("examples", ())):
        text = example["text"]
        is_target = [any(start <= at < end for start, end in example["targets"]) for at in range(len(text))]
        cells = []
        for are_targets, run in groupby(zip(text, is_target), lambda pair: pair[1]):
            shown = "".join(character for character, _ in run).replace("\n", "\\n")
            cells.append(Cell(shown, number, ("wide", "target") if are_targets else ("wide",)))
        drawn.append(strip(f"document {number}", cells))
    return Drawing(given, drawn, {"examples"})


def draw_prefixes(vector: JsonObject, result: JsonObject | None) -> Drawing:
    """A token that another document's piece computes has that document's colour, and is faint."""
    assert result is not None
    owners = [document for document, _, length in result["pieces"] for _ in range(length)]
    given, drawn = [], []
    for number, (ids, positions) in enumerate(zip(vector["input"]["ids"], vector["input"]["positions"])):
        nodes = result["nodes"][number]
        given.append(
            strip(f"document {number}", [Cell(token, number) for token in ids], {"position": positions})
        )
        cells = [
            Cell(token, owners[node], () if owners[node] == number else ("shared",))
            for token, node in zip(ids, nodes)
        ]
        drawn.append(strip(f"document {number}", cells, {"node": nodes}))
    return Drawing(given, drawn, {"nodes"})
