"""Printing. File names and data appear as text: never as markup, and never as control codes."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from batchspec.spec import Ledger


def plain(text: str) -> str:
    """The text with what a terminal would act on spelled out."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


def say(text: str = "") -> None:
    encoding = sys.stdout.encoding or "ascii"
    print(plain(text).encode(encoding, "backslashreplace").decode(encoding))


def one_line(text: str) -> str:
    """A line break in a name would begin a line that passes for one of the command's own."""
    return plain(text).replace("\n", "\\n")


def complain(text: str) -> None:
    print(one_line(text), file=sys.stderr)


def show_json(result: object) -> None:
    print(json.dumps(result, indent=2))


def show_table(head: Sequence[str] | None, rows: Iterable[Sequence[object]]) -> None:
    """Print aligned columns: the first to the left, the others to the right."""
    cells = [[f"{cell:,}" if isinstance(cell, int) else one_line(str(cell)) for cell in row] for row in rows]
    cells = [list(head), *cells] if head else cells
    widths = [max(map(len, column)) for column in zip(*cells)]
    for first, *others in cells:
        say("  ".join(["", first.ljust(widths[0]), *map(str.rjust, others, widths[1:])]).rstrip())


def show_ledger(ledger: Ledger) -> None:
    counts = [
        ("Tokens in", ledger.tokens_in),
        ("Tokens out", ledger.tokens_out),
        *((f"Tokens dropped: {reason}", count) for reason, count in ledger.dropped.items()),
        ("Padding", ledger.padding),
        ("Documents in", ledger.documents_in),
    ]
    if_any = [
        ("Documents cut", ledger.documents_cut),
        ("Documents split", ledger.documents_split),
        ("Documents dropped", ledger.documents_dropped),
        ("Untrainable examples", ledger.untrainable),
        ("Bad rows skipped", ledger.bad_rows),
    ]
    show_table(None, [*counts, *(row for row in if_any if row[1])])


def show_notes(notes: Mapping[str, Any], prefix: str = "") -> None:
    """Print what the reader read, and what it did not use."""
    from batchspec.fast.core.notes import Notes, name_some, passed_over_sentences

    sentences = passed_over_sentences(notes["why_passed_over"])
    if sentences or len(notes["files_read"]) > 1:
        sentences.insert(0, f"Read {name_some(notes['files_read'])}.")
    if columns := notes["columns_left_out"]:
        sentences.append(f"Columns left out: {', '.join(map(repr, columns))}.")
    if {"image", "images"} & set(columns):
        sentences.append(
            "Images are not read, so their tokens are in no count. A vision collator measures them."
        )
    sentences += [f"Skipped {fault}." for fault in notes["first_bad_rows"]]
    for sentence in sentences + Notes.from_dict(notes["notes"]).sentences():
        say(one_line(prefix + sentence))


@contextmanager
def progress_bars() -> Iterator[Callable[[str, int], Callable[[int], None]]]:
    """Show each stage on standard error: as a bar on a terminal, and as a line elsewhere."""
    if not sys.stderr.isatty():

        def announce(stage: str, total: int) -> Callable[[int], None]:
            complain(f"{stage}...")
            return lambda amount: None

        yield announce
        return

    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as bars:
        yield lambda stage, total: partial(bars.advance, bars.add_task(stage, total=total))
