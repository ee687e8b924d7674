"""``batchspec show``."""

import shutil
import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Annotated

from typer import Option

from batchspec.cli import flags
from batchspec.cli.terminal import plain, say, show_notes
from batchspec.spec import InputError, OptionError
from batchspec.spec.options.checks import check_integer
from batchspec.spec.options.packing import PackingOptions

if TYPE_CHECKING:
    from batchspec.data.jobs.show import Run, View

_PACKED_FROM = 1000  # Rows of the file.
_ENDS = 60  # The tokens that are shown from each end of a long run.
_LABELS = {"context": "context", "target": "TARGET", "cut": "cut off", "dropped": "dropped"}
_STYLES = {"context": "", "target": "bold green", "cut": "red", "dropped": "red"}


@flags.reads_corpus
def show(
    reading: flags.Reading,
    inputs: flags.Inputs,
    max_length: Annotated[int | None, Option(help="Show what this length cuts.")] = None,
    count: Annotated[int, Option(help="How many examples or rows to show.")] = 3,
    first: Annotated[int, Option(help="The number of the first one, from 1.")] = 1,
    packed: Annotated[
        bool, Option("--packed", help=f"Show packed rows of the first {_PACKED_FROM:,} examples.")
    ] = False,
    strategy: flags.Strategy = "bfd",
    truncation_mode: flags.TruncationMode = "keep_start",
    overlong: flags.Overlong = "cut",
    whole: Annotated[bool, Option("--whole", help="Do not shorten long stretches of text.")] = False,
) -> None:
    """Show a few examples as the model will see them: context, targets, boundaries and what is cut."""
    last = (
        check_integer("first", first, None, high=2**24) + check_integer("count", count, None, high=2**24) - 1
    )
    packing = None
    if max_length is not None:
        packing = PackingOptions(max_length, strategy, truncation_mode, overlong=overlong)
    elif packed or (strategy, truncation_mode, overlong) != ("bfd", "keep_start", "cut"):
        raise OptionError("--packed, --strategy, --truncation-mode and --overlong need --max-length.")

    from batchspec.data.jobs.show import view_chats, view_examples, view_rows
    from batchspec.fast import TokenStore

    with reading.open(inputs, head=max(last, _PACKED_FROM) if packed else last) as job:
        if (
            packed
            or (strategy, overlong) != ("bfd", "cut")
            or (packing and "seq_lengths" in job.corpus.schema.names)
        ):
            job.require_documents()
        store = TokenStore(job.corpus.table)
        numbers = range(first - 1, min(last, len(store)))
        has_trees = job.corpus.has_chats and "prefix_group" in job.corpus.schema.names
        if packed and packing:
            views = list(view_rows(store, numbers, packing, has_trees))
        else:
            views = list((view_chats if has_trees else view_examples)(store, numbers, packing))
        decode: Callable[[list[int]], str] = _as_numbers
        if job.reading.tokenizing is not None:
            decode = partial(job.reading.tokenizing.load().decode, clean_up_tokenization_spaces=False)
    for view in views:
        show_view(view, decode, whole)
    show_notes(job.notes())
    if not views:
        raise InputError(
            f"there is nothing to show from number {first} on. Check the input, or use a lower --first."
        )


def _as_numbers(ids: list[int]) -> str:
    return " ".join(map(str, ids))


def show_view(view: "View", decode: Callable[[list[int]], str], whole: bool) -> None:
    """Print an example, a tree or a row, under a line that counts its tokens."""
    runs = [run for segment in view.segments for run in segment.runs]
    counts = {role: sum(len(run.ids) for run in runs if run.role == role) for role in _LABELS}
    lost = "".join(f", {counts[role]:,} {_LABELS[role]}" for role in ("cut", "dropped") if counts[role])
    say(f"{view.title}: {counts['context'] + counts['target']:,} tokens, {counts['target']:,} targets{lost}")
    for segment in view.segments:
        if segment.title:
            say(f"  --------{'--' * segment.depth}+-- {segment.title} --")
        for run in segment.runs:
            _show_run(run, ": " * segment.depth, decode, whole)
    say()


def _show_run(run: "Run", indent: str, decode: Callable[[list[int]], str], whole: bool) -> None:
    """Every line of the data begins with the margin, so that no text can pass for a label."""
    from rich.cells import chop_cells

    width = max(20, shutil.get_terminal_size((100, 0)).columns - 12 - len(indent))
    parts = [run.ids] if whole or len(run.ids) <= 3 * _ENDS else [run.ids[:_ENDS], run.ids[-_ENDS:]]
    for place, ids in enumerate(parts):
        if place:
            say(f"{'':10}{indent}: {len(run.ids) - 2 * _ENDS:,} more tokens")
        for line in plain(decode(ids)).replace("\n", "\\n\n").splitlines() or [""]:
            for part in chop_cells(line, width) or [""]:
                _say_styled(f"  {_LABELS[run.role]:<8}{indent}| {part}", _STYLES[run.role])


def _say_styled(line: str, style: str) -> None:
    from rich.console import Console

    if sys.stdout.isatty():
        Console().out(line, style=style, highlight=False)
    else:
        say(line)
