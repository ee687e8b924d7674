"""``batchspec locate``."""

import os
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from batchspec.cli import flags
from batchspec.cli.terminal import say, show_json
from batchspec.spec import OptionError

if TYPE_CHECKING:
    from batchspec.data import LocatedPiece


def locate(
    checkpoint: Annotated[
        str,
        Argument(
            help="A trainer's checkpoint folder, or a JSON file with a feed's plan.", show_default=False
        ),
    ],
    step: Annotated[int, Argument(help="The step that the log gives as batchspec/step.", show_default=False)],
    inputs: Annotated[
        list[str] | None,
        Argument(
            metavar="[[NAME=]INPUT]...",
            help="The run's data, unless it is in tokenized stores that have not moved. Name each of several sources.",
            show_default=False,
        ),
    ] = None,
    tokenizer: Annotated[
        str | None, Option(metavar="NAME_OR_PATH", help="The tokenizer, if not the one that made the stores.")
    ] = None,
    characters: Annotated[
        int,
        Option(
            min=0, help="How much of each text to show. With 0, no tokenizer is loaded. JSON has it whole."
        ),
    ] = 200,
    storage_options: flags.StorageOptions = None,
    json: flags.Json = False,
) -> None:
    """Show the documents that a step of a run held, with the file and the record that each came from."""
    sources = _by_name(inputs or [])

    from batchspec import data

    pieces = data.locate(
        checkpoint,
        step,
        sources,
        tokenizer=tokenizer,
        text=characters > 0,
        storage_options=flags.read_storage_options(storage_options),
    )
    if json:
        show_json({"step": step, "pieces": [piece._asdict() for piece in pieces]})
        return
    rows, tokens = len({piece.row for piece in pieces}), sum(piece.length for piece in pieces)
    say(f"Step {step} holds {len(pieces):,} pieces of documents in {rows:,} rows, and {tokens:,} tokens.")
    for piece in pieces:
        _show(piece, characters)
    if characters and any(piece.text is None for piece in pieces):
        say("\nTo see text in place of token ids, pass --tokenizer.")


def _by_name(inputs: list[str]) -> dict[str, list[str]] | list[str] | None:
    named: dict[str, list[str]] = {}
    unnamed = []
    for given in inputs:
        name, separator, path = given.partition("=")
        if separator and "/" not in name and not os.path.exists(given):
            named.setdefault(name, []).append(path)
        else:
            unnamed.append(given)
    if named and unnamed:
        raise OptionError(f"{unnamed[0]} has no name, and other inputs have. Write it as NAME={unnamed[0]}.")
    return named or unnamed or None


def _show(piece: "LocatedPiece", characters: int) -> None:
    """Two lines. A line break in the data is spelled out, so that no text can pass for another piece."""
    origin = "" if piece.file is None else f", from {piece.file}, {piece.unit} {piece.record}"
    where = (
        f"{piece.source}, document {piece.document}, tokens {piece.start} to {piece.start + piece.length - 1}"
    )
    say("\n" + f"Row {piece.row}: {where}{origin}".replace("\n", "\\n"))
    if characters:
        text = " ".join(map(str, piece.tokens)) if piece.text is None else piece.text
        say("  " + text[:characters].replace("\n", "\\n") + ("..." if len(text) > characters else ""))
