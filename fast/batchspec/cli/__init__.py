"""The ``batchspec`` command. Each command imports what it needs when it runs, so that ``--help`` is quick."""

import gc
import shlex
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from batchspec.cli import flags
from batchspec.cli.ab import ab
from batchspec.cli.checking.check import check
from batchspec.cli.checking.check_model import check_model
from batchspec.cli.checking.rule import rule
from batchspec.cli.checking.vectors import vectors
from batchspec.cli.decompose import decompose
from batchspec.cli.demo import demo
from batchspec.cli.locate import locate
from batchspec.cli.mix import mix
from batchspec.cli.pack import pack
from batchspec.cli.show import show
from batchspec.cli.stats import stats
from batchspec.cli.terminal import complain
from batchspec.cli.tokenize import tokenize
from batchspec.runtime.garbage import rare_collections
from batchspec.spec import CONTRACT_VERSION, BatchSpecError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (
    demo,
    show,
    stats,
    tokenize,
    pack,
    decompose,
    mix,
    locate,
    ab,
    check,
    check_model,
    rule,
    vectors,
):
    app.command()(flags.locating(command))


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"batchspec {version('batchspec')}, contract {CONTRACT_VERSION}")
        raise typer.Exit


@app.callback()
def _root(
    version: bool = typer.Option(
        False, "--version", callback=_show_version, help="Show the version and exit."
    ),
) -> None:
    """Turn tokenized data into training batches, with every token accounted for."""


@contextmanager
def _as_a_command() -> Iterator[None]:
    """Warnings are plain lines, and SIGTERM unwinds as Ctrl-C does, so that temporary files are removed."""
    earlier = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *details, **more: complain(f"Warning: {message}")
            yield
    finally:
        signal.signal(signal.SIGTERM, earlier)


@rare_collections()  # Importing Numba makes many objects, none of them garbage.
def main() -> None:
    """Run the command. It exits with 0, with 1 if a check failed, or with 2 for bad use or input."""
    try:
        with _as_a_command():
            app(prog_name="batchspec")
    except (BatchSpecError, OSError) as error:
        for line in (f"Error: {error}", *getattr(error, "__notes__", ())):
            complain(line)
        if flags := getattr(error, "flags", None):
            complain("So this command reads them:")
            complain(shlex.join(["batchspec", *sys.argv[1:], *flags]))
        sys.exit(2)
    except MemoryError:
        complain("Error: out of memory. Use a smaller input, or a machine with more memory.")
        sys.exit(2)
    finally:
        if "torch" not in sys.modules:  # Triton would report leaks.
            gc.freeze()  # Spares the collection at exit.
