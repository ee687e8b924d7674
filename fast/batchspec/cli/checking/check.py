"""``batchspec check``."""

import re
import sys
from contextlib import redirect_stdout
from typing import Annotated

import typer
from typer import Argument, Option

from batchspec.cli import flags
from batchspec.cli.terminal import say, show_json
from batchspec.spec import OptionError

_OUR_JUNIT = re.compile(rb'<testsuite [^>]*><testcase classname="([A-Z]+-\d+)?"|$')
"""How a JUnit file of this command begins, or an empty file."""


def check(
    adapter: Annotated[
        str, Argument(help="A .py file, a module, or a built-in adapter, such as reference, fast or trl.")
    ],
    level: Annotated[
        str, Option(help="safe: only what a model would learn. exact: the reference's results.")
    ] = "safe",
    known_failures: Annotated[
        flags.Location | None, flags.location("A file of checks that are known to fail.")
    ] = None,
    update_known_failures: Annotated[
        bool, Option("--update-known-failures", help="Record this run's failures in that file.")
    ] = False,
    junit: Annotated[
        flags.Location | None, flags.location("Also write the result to this file, as JUnit XML.")
    ] = None,
    seed: Annotated[int, Option(help="It decides the search.")] = 0,
    cases: Annotated[int, Option(help="How many inputs are drawn for each scenario.")] = 25,
    storage_options: flags.StorageOptions = None,
    json: flags.Json = False,
) -> None:
    """Check an implementation against the contract. Exits with 1 if a check fails, or none could run."""
    if update_known_failures and known_failures is None:
        raise OptionError("--update-known-failures needs --known-failures, to name the file.")

    from batchspec.conformance.known import write_known
    from batchspec.conformance.runner import CheckRun
    from batchspec.data.writers.copies import local_copy

    with local_copy(junit) as junit_file, local_copy(known_failures) as known_file:
        if junit_file is not None and junit_file.is_file() and not _OUR_JUNIT.match(junit_file.read_bytes()):
            raise OptionError(
                f"{junit} was not written by batchspec, so it is not replaced. Choose another name."
            )
        known = None if update_known_failures and known_file and not known_file.exists() else known_file
        with redirect_stdout(sys.stderr):  # An adapter may print.
            run = CheckRun(adapter, level, known, seed, cases)
            report = run.report()
            if update_known_failures and known_file:
                write_known(known_file, run.as_known(report))
        if junit_file is not None:
            junit_file.write_text(report.to_junit(), encoding="utf-8")
    if json:
        show_json(report.to_dict())
    else:
        say(str(report))
    if not report.ok and not (update_known_failures and report.failures):
        raise typer.Exit(1)
