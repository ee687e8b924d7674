"""The three ways to run checks: all at once, as pytest tests, or one again."""

import os
import warnings
from functools import cached_property, partial
from typing import Any

from batchspec.conformance.adapters import load_adapter
from batchspec.conformance.calling import misnamed
from batchspec.conformance.catalog import Check, checks
from batchspec.conformance.known import names_broad_checks, read_known
from batchspec.conformance.report import (
    FAILED,
    FIXED,
    KNOWN,
    NOT_RUN,
    PASSED,
    UNREACHED,
    UNSUPPORTED,
    Report,
    Result,
)
from batchspec.conformance.search import Search, cause_of
from batchspec.conformance.trial import Case
from batchspec.conformance.values import abridged, plain
from batchspec.conformance.verdicts import Broken, Crash, NotReached
from batchspec.runtime.garbage import rare_collections
from batchspec.spec import BatchSpecWarning, rules
from batchspec.spec.errors import require
from batchspec.spec.options.checks import check_choice, check_integer
from batchspec.spec.shapes import JsonObject

KnownFailures = str | os.PathLike[str] | None
CASES = 25
_LONGEST_SNIPPET = 2000


class CheckRun:
    """An adapter's checks at one level."""

    def __init__(
        self, adapter: object, level: str, known_failures: KnownFailures, seed: int, cases: int
    ) -> None:
        self.level, self.checks = level, checks(level)
        self.known = {} if known_failures is None else read_known(known_failures)
        self._lacks_broad_checks = known_failures is not None and not names_broad_checks(known_failures)
        self.adapter, self.name = load_adapter(adapter)
        self.search = Search(
            self.adapter, check_integer("seed", seed, None, low=0), check_integer("cases", cases, None)
        )

    @cached_property
    def _known_causes(self) -> set[str]:
        results = (self.result(self.checks[name]) for name in self.known if name in self.checks)
        return {result.cause for result in results if result.status == KNOWN}

    @rare_collections()
    def result(self, check: Check, case: JsonObject | None = None) -> Result:
        known = self.known.get(check.id)
        case = case or (known or {}).get("case")
        with warnings.catch_warnings(action="ignore"):  # The inputs are awkward on purpose.
            verdict, failing = self.search.run(check, Case(**case) if case else None)
        if verdict is None:
            return Result(check.id, check.rule, PASSED if known is None else FIXED)
        if not isinstance(verdict, Broken) or failing is None:
            status = UNREACHED if isinstance(verdict, NotReached) else UNSUPPORTED
            return Result(check.id, check.rule, status, str(verdict))

        cause = cause_of(verdict)
        if not verdict.trivial:  # A packer, a collator and a sampler are other code.
            cause = f"{check.scenario.function.split('_')[0]}: {cause}"
        is_known = known is not None
        if not is_known and self._lacks_broad_checks and check.scenario.broad:
            is_known = cause in self._known_causes  # The file could not have named this check.
        rule, found = verdict.rule or check.rule, failing.to_dict()
        crashed = isinstance(verdict, Crash)
        return Result(
            check.id,
            rule,
            KNOWN if is_known else FAILED,
            str(verdict),
            found,
            abridged(plain(verdict.expected)),
            abridged(plain(verdict.actual)),
            self._snippet(check, found),
            harm="the job stops on such input." if crashed else verdict.harm or rules()[rule].harm,
            trivial=verdict.trivial,
            cause=cause,
        )

    def _snippet(self, check: Check, case: JsonObject) -> str:
        arguments = [self.name or "adapter", repr(check.id)]
        if len(repr(case)) < _LONGEST_SNIPPET:
            arguments.append(repr(case))
        call = f"reproduce({', '.join(arguments)}, level={self.level!r})"
        return f"from batchspec.conformance import reproduce\n{call}"


def check(
    adapter: object,
    *,
    level: str = "safe",
    known_failures: KnownFailures = None,
    seed: int = 0,
    cases: int = CASES,
) -> Report:
    """Check an implementation against the contract.

    Args:
        adapter: A module or an object with any of the adapter functions; or a file, a module's name, or the
            name of a built-in adapter.
        level: ``"safe"`` judges only what a model would learn. ``"exact"`` also asks for the reference's
            very results.
        known_failures: A file of checks that are known to fail.
        seed: It decides the search.
        cases: How many inputs are drawn for each scenario.
    """
    run = CheckRun(adapter, level, known_failures, seed, cases)
    results = [run.result(each) for each in run.checks.values()]
    unsupported = {result.check for result in results if result.status in NOT_RUN}
    stale = [name for name in run.known if name in unsupported or name not in checks("exact")]
    name = run.name.strip("'\"") or getattr(adapter, "__name__", type(adapter).__name__)
    functions = {each.scenario.function for each in checks("exact").values()}
    return Report(name, level, results, stale, misnamed(run.adapter, functions))


def reproduce(adapter: object, check: str, case: JsonObject | None = None, *, level: str = "safe") -> None:
    """Run one check, beginning with `case`. Raises AssertionError unless it passes."""
    run = CheckRun(adapter, level, None, 0, CASES)
    result = run.result(run.checks[check_choice("check", check, run.checks, None)], case)
    if result.status != PASSED:
        raise AssertionError(str(result))


def parametrize_with_checks(
    adapter: object,
    *,
    level: str = "safe",
    known_failures: KnownFailures = None,
    seed: int = 0,
    cases: int = CASES,
) -> Any:
    """A pytest decorator that makes one test of each check. The arguments are those of `check`.

    The test takes the argument ``check``, and calls it. What is not supported is skipped, a known failure is an
    expected failure, and one more test fails if nothing was supported.
    """
    pytest = require("pytest", "conformance")
    run = CheckRun(adapter, level, known_failures, seed, cases)

    def one(each: Check) -> None:
        result = run.result(each)
        if result.status == FIXED:
            warnings.warn(
                f"{each.id} now passes. Remove it from the known failures.", BatchSpecWarning, stacklevel=2
            )
        outcome = {FAILED: partial(pytest.fail, pytrace=False), KNOWN: pytest.xfail}
        outcome |= dict.fromkeys(NOT_RUN, pytest.skip)
        if result.status in outcome:
            outcome[result.status](str(result) if result.status == FAILED else result.message)

    def anything() -> None:
        if all(run.result(each).status in NOT_RUN for each in run.checks.values()):
            pytest.fail("nothing was checked: the adapter has none of the adapter functions", pytrace=False)

    tests = [pytest.param(partial(one, each), id=each.id) for each in run.checks.values()]
    return pytest.mark.parametrize("check", [*tests, pytest.param(anything, id="something-is-checked")])
