"""``batchspec check``."""

import sys
from collections import Counter
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from batchspec.cli import flags
from batchspec.cli.terminal import say, show_json, show_table
from batchspec.spec import OptionError, rules

if TYPE_CHECKING:
    from batchspec.conformance import Report


def check(
    adapter: Annotated[
        str, Argument(help="A .py file, a module, or one of reference, fast, trl, transformers.")
    ],
    level: Annotated[
        str, Option(help="safe: what any right implementation keeps. exact: the reference's results.")
    ] = "safe",
    known_failures: Annotated[Path | None, Option(help="A file of checks that are known to fail.")] = None,
    update_known_failures: Annotated[
        bool, Option("--update-known-failures", help="Record this run's failures in that file.")
    ] = False,
    junit: Annotated[Path | None, Option(help="Also write the result to this file, as JUnit XML.")] = None,
    seed: Annotated[int, Option(help="It decides the search.")] = 0,
    cases: Annotated[int, Option(help="How many inputs are drawn for each scenario.")] = 25,
    json: flags.Json = False,
) -> None:
    """Check an implementation against the contract. Exits with 1 if a check fails, or none could run."""
    if update_known_failures and known_failures is None:
        raise OptionError("--update-known-failures needs --known-failures, to name the file.")

    from batchspec import conformance
    from batchspec.conformance.known import write_known

    known = (
        None if update_known_failures and known_failures and not known_failures.exists() else known_failures
    )
    with redirect_stdout(sys.stderr):  # An adapter may print.
        report = conformance.check(adapter, level=level, known_failures=known, seed=seed, cases=cases)
    if update_known_failures and known_failures:
        write_known(known_failures, report)
    if junit is not None:
        junit.write_text(report.to_junit(), encoding="utf-8")
    if json:
        show_json(report.to_dict())
    else:
        _show(report)
    if not report.ok and not (update_known_failures and report.failures):
        raise typer.Exit(1)


def _show(report: "Report") -> None:
    rows, unsupported = [], []
    for rule, counts in report.by_rule().items():
        if set(counts) <= {"not supported"}:
            unsupported.append(rule)
        else:
            verdict = "FAILED" if counts["failed"] else "known" if counts["known failure"] else "ok"
            passed = counts["passed"] + counts["now passes"]
            rows.append(
                (
                    f"{rule:<8}  {rules()[rule].title}",
                    verdict,
                    f"{passed}/{counts.total() - counts['not supported']}",
                )
            )
    if rows:
        show_table(["Rule", "Verdict", "Passed"], rows)
    if unsupported:
        say(f"\nNot supported: {', '.join(unsupported)}.")
    for rule in dict.fromkeys(failure.rule for failure in report.failures):
        first, *others = (failure for failure in report.failures if failure.rule == rule)
        say(f"\n{first}")
        for other in others:
            say(f"  Also {other.check}: {other.message}")
    say()
    for name in (result.check for result in report.results if result.status == "now passes"):
        say(f"{name} now passes. Remove it from the known failures.")
    for name in report.stale:
        say(f"{name} is among the known failures, but was not checked. Remove it.")
    counts = Counter(result.status for result in report.results)
    say(
        f"{report.adapter}, at the {report.level} level: {', '.join(f'{n} {status}' for status, n in counts.items())}."
    )
    if not rows:
        say("Nothing was checked. Define pack, collate_sft, collate_preference or dd_steps in the adapter.")
