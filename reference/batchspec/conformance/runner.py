"""The three ways to run checks: all at once, as pytest tests, or one again."""

import os
import warnings
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from batchspec.conformance.adapters import load_adapter
from batchspec.conformance.calling import misnamed, offers
from batchspec.conformance.catalog import Check, checks
from batchspec.conformance.known import KnownFailure, KnownFile, read_known
from batchspec.conformance.report import (
    FAILED,
    FIXED,
    HARMLESS,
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
from batchspec.conformance.verdicts import UNJUDGED, Broken, Crash, NotReached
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
        self.known = KnownFile() if known_failures is None else read_known(known_failures)
        self.adapter, self.name = load_adapter(adapter)
        self.search = Search(
            self.adapter, check_integer("seed", seed, None, low=0), check_integer("cases", cases, None)
        )

    @cached_property
    def _known_causes(self) -> set[str]:
        results = (self.result(self.checks[name]) for name in self.known.failures if name in self.checks)
        return {result.cause for result in results if result.status == KNOWN}

    @rare_collections()
    def result(self, check: Check, case: JsonObject | None = None) -> Result:
        known = self.known.failures.get(check.id)
        case = case or (known.case if known else None)
        first = Case(**case) if case else None
        with warnings.catch_warnings(action="ignore"):  # The inputs are awkward on purpose.
            verdict, failing = self.search.run(check, first)
            if verdict is None:
                return Result(check.id, check.rule, PASSED if known is None else FIXED)
            if not isinstance(verdict, Broken) or failing is None:
                return self._not_run(check, verdict)
            result = self._failure(check, verdict, failing)
            if known is None:
                is_unnamed = check.scenario.broad and not self.known.names_broad_checks
                return (
                    replace(result, status=KNOWN)
                    if is_unnamed and result.cause in self._known_causes
                    else result
                )
            if known.symptoms is None:  # All that is known of it is its input.
                is_known = first is None or isinstance(self.search.verdict(check, first), Broken)
                return replace(result, status=KNOWN) if is_known else result
            return self._new_failure(check, known, first) or replace(result, status=KNOWN)

    def _new_failure(self, check: Check, known: KnownFailure, first: Case | None) -> Result | None:
        for case, verdict in self.search.verdicts(check, first):
            if isinstance(verdict, Broken) and not known.covers(check.scenario.function, case, verdict):
                result = self._failure(check, verdict, case)
                if result.status == FAILED:
                    return replace(
                        result, message=f"{result.message}\n  New:      this is not the known failure."
                    )
        return None

    def _not_run(self, check: Check, verdict: Exception) -> Result:
        """A check that the recorded run reached must still be reached, unless this search is another."""
        seed, cases = self.known.search
        is_as_wide = self.search.seed == seed and self.search.cases >= cases
        if check.id in self.known.reached and (
            is_as_wide or not offers(self.adapter, check.scenario.function)
        ):
            message = f"it ran when the known failures were recorded, and now {verdict}"
            return Result(check.id, check.rule, FAILED, message, harm=UNJUDGED, cause=message)
        return Result(
            check.id, check.rule, UNREACHED if isinstance(verdict, NotReached) else UNSUPPORTED, str(verdict)
        )

    def _failure(self, check: Check, verdict: Broken, case: Case) -> Result:
        cause = cause_of(verdict)
        if not verdict.trivial:  # A packer, a collator and a sampler are other code.
            cause = f"{check.scenario.function.split('_')[0]}: {cause}"
        rule, found = verdict.rule or check.rule, case.to_dict()
        return Result(
            check.id,
            rule,
            HARMLESS if verdict.trivial and self.level == "safe" else FAILED,
            str(verdict),
            found,
            abridged(plain(verdict.expected)),
            abridged(plain(verdict.actual)),
            self._snippet(check, found),
            harm="the job stops on such input."
            if isinstance(verdict, Crash)
            else verdict.harm or rules()[rule].harm,
            trivial=verdict.trivial,
            cause=cause,
        )

    def report(self) -> Report:
        results = [self.result(each) for each in self.checks.values()]
        unsupported = {result.check for result in results if result.status in NOT_RUN}
        stale = [name for name in self.known.failures if name in unsupported or name not in checks("exact")]
        untied = [name for name, entry in self.known.failures.items() if entry.symptoms is None]
        name = self.name.strip("'\"") or getattr(self.adapter, "__name__", type(self.adapter).__name__)
        functions = {each.scenario.function for each in checks("exact").values()}
        return Report(name, self.level, results, stale, misnamed(self.adapter, functions), untied)

    def as_known(self, report: Report) -> KnownFile:
        """This run's failures. Reasons that were edited stay, as does what is known of the other level's checks."""
        earlier, others = self.known.failures, checks("exact").keys() - self.checks.keys()
        failures = {name: entry for name, entry in earlier.items() if name in others}
        judged = [
            result for result in report.results if result.status in (PASSED, FIXED) or result.case is not None
        ]
        for result in judged:
            if result.status in (FAILED, KNOWN) and result.case is not None:
                check, reason = (
                    self.checks[result.check],
                    earlier[result.check].reason if result.check in earlier else "",
                )
                with warnings.catch_warnings(action="ignore"):
                    verdicts = self.search.verdicts(check, Case(**result.case))
                    failures[check.id] = KnownFailure.of(
                        check.id, check.scenario.function, reason or result.message, result.case, verdicts
                    )
        reached = (self.known.reached & others) | {result.check for result in judged}
        return KnownFile(failures, reached, (self.search.seed, self.search.cases))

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
    return CheckRun(adapter, level, known_failures, seed, cases).report()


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

    The test takes the argument ``check``, and calls it. What is not supported is skipped, a known or
    harmless failure is an expected failure, and one more test fails if nothing was supported.
    """
    pytest = require("pytest", "conformance")
    run = CheckRun(adapter, level, known_failures, seed, cases)

    def one(each: Check) -> None:
        result = run.result(each)
        if result.status == FIXED:
            warnings.warn(
                f"{each.id} now passes. Remove it from the known failures.", BatchSpecWarning, stacklevel=2
            )
        outcome = {FAILED: partial(pytest.fail, pytrace=False), KNOWN: pytest.xfail, HARMLESS: pytest.xfail}
        outcome |= dict.fromkeys(NOT_RUN, pytest.skip)
        if result.status in outcome:
            outcome[result.status](str(result) if result.status == FAILED else result.message)

    def anything() -> None:
        if all(run.result(each).status in NOT_RUN for each in run.checks.values()):
            pytest.fail("nothing was checked: the adapter has none of the adapter functions", pytrace=False)

    tests = [pytest.param(partial(one, each), id=each.id) for each in run.checks.values()]
    return pytest.mark.parametrize("check", [*tests, pytest.param(anything, id="something-is-checked")])
