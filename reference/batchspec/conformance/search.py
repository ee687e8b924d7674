"""Running one check: its fixed cases, then a seeded search, and then shrinking what fails."""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import chain
from random import Random
from typing import Any

from hypothesis import HealthCheck, Phase, Verbosity, given, seed, settings
from hypothesis.errors import HypothesisException

from batchspec.conformance.calling import offers
from batchspec.conformance.catalog import Check, good_cases
from batchspec.conformance.scenario import Scenario
from batchspec.conformance.trial import PACKERS, Case, Trial
from batchspec.conformance.verdicts import UNJUDGED, Broken, Crash, NotReached, OffSubject
from batchspec.spec import BatchSpecError

_SHRINK_CALLS = 80
_SHRINK_CHARACTERS = 1_000_000
_SECONDS_FOR_LARGE_CASES = 4.0

Verdict = Broken | NotImplementedError | None


class _Found(Exception):
    """Tells Hypothesis that a case fails."""


def cause_of(broken: Broken) -> str:
    """Its message without what varies from case to case."""
    return re.sub(r"\[.*\]|(?<!\w)-?\d[\d,.]*", "N", str(broken).split("\n")[0])


def _is_degenerate(given: Any) -> bool:
    """Whether an input is empty, or has an empty document. A crash there is loud, and a filter avoids it."""
    if not isinstance(given, list):
        return False
    return not given or any(
        not (item.get("input_ids", True) if isinstance(item, dict) else item) for item in given
    )


def _explore(scenario: Scenario, number: int, count: int, visit: Callable[[Case], None]) -> None:
    if scenario.search is not None:
        quiet = settings(
            settings.get_profile("default"),
            max_examples=max(1, round(count * scenario.share)),
            database=None,
            deadline=None,
            phases=[Phase.generate, Phase.shrink],
            report_multiple_bugs=False,
            suppress_health_check=list(HealthCheck),
            verbosity=Verbosity.quiet,
        )
        with suppress(_Found, HypothesisException):
            seed(number)(quiet(given(scenario.search)(visit)))()


@cache
def _drawn(scenario: Scenario, number: int, count: int) -> list[Case]:
    cases = [] if scenario.draw is None else list(scenario.draw(Random(number), count))
    _explore(scenario, number, count, lambda case: cases.append(case))
    return cases


@dataclass
class Search:
    """An adapter's trials. The checks of a scenario share its cases, so each is run once."""

    adapter: object
    seed: int
    cases: int
    _trials: dict[tuple[str, str], Trial] = field(default_factory=dict)
    _spare_seconds: float = _SECONDS_FOR_LARGE_CASES

    def _trial(self, function: str, case: Case) -> Trial:
        return self._trials.setdefault(
            (function, case.text), Trial(self.adapter, function, case, self._trials)
        )

    def verdict(self, check: Check, case: Case) -> Verdict:
        trial = self._trial(check.scenario.function, case)
        try:
            check.verify(trial)
        except NotReached as error:
            return trial.unsupported or error
        except Crash as crash:
            crash.trivial = _is_degenerate(case.input)
            return crash
        except (Broken, NotImplementedError) as error:
            return error
        except BatchSpecError as error:  # The reference's: a shrunk case may no longer be well-formed.
            return NotImplementedError(str(error))
        except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
            message = f"the result of {trial.function} has another form ({type(error).__name__}: {error})"
            return Broken(message, "the form that the guide gives", trial.outcome, harm=UNJUDGED)
        return trial.unsupported  # An invariant with nothing to check may not have called the adapter.

    def verdicts(self, check: Check, first: Case | None) -> Iterator[tuple[Case, Verdict]]:
        """The verdict on `first`, and on each of the check's own cases."""
        for case in chain([] if first is None else [first], self._cases(check.scenario)):
            yield case, self.verdict(check, case)

    def run(self, check: Check, first: Case | None = None) -> tuple[Verdict, Case | None]:
        """The verdict, and the smallest case found that fails. `first` is a case that failed before."""
        scenario = check.scenario
        if not offers(self.adapter, scenario.function):
            return NotImplementedError(f"the adapter has no {scenario.function}"), None
        if first is not None and isinstance(verdict := self.verdict(check, first), Broken):
            return verdict, first
        trivial: tuple[Case, Broken] | None = None
        passed: list[Case] = []
        skipped: list[NotImplementedError] = []
        for case in self._cases(scenario):
            verdict = self.verdict(check, case)
            if verdict is None:
                passed.append(case)
            elif not isinstance(verdict, Broken):
                skipped.append(verdict)
            elif verdict.trivial:  # A later case may show harm.
                trivial = trivial or (case, verdict)
            else:
                return self._shrink(check, case, verdict)
        if trivial is not None:
            return self._shrink(check, *trivial)
        reasons = [reason for reason in skipped if isinstance(reason, NotReached)]
        unreached = min(reasons, key=lambda reason: isinstance(reason, OffSubject), default=None)
        if not passed:
            return unreached or skipped[0], None
        if self._only_raises(scenario.function, passed):
            return unreached or NotReached(
                "the adapter raises on good input too, so that is no refusal"
            ), None
        return None, None

    def _cases(self, scenario: Scenario) -> Iterator[Case]:
        yield from self._affordable(scenario.fixed) if scenario.growing else scenario.fixed
        yield from _drawn(scenario, self.seed, self.cases)

    def _affordable(self, cases: Sequence[Case]) -> Iterator[Case]:
        """The first two cases, and each further one whose time, at the growth so far, is within what is left."""
        seconds: list[float] = []
        for case in cases:
            if len(seconds) >= 2 and seconds[-1] ** 2 / max(seconds[-2], 0.01) > self._spare_seconds:
                return
            began = time.process_time()
            yield case
            seconds.append(time.process_time() - began)
            if len(seconds) > 2:
                self._spare_seconds -= seconds[-1]

    def _only_raises(self, function: str, cases: list[Case]) -> bool:
        controls = good_cases(function)
        outcomes = (self._trial(function, case).outcome for case in [*cases, *controls])
        return bool(controls) and all(
            isinstance(outcome, Crash | NotImplementedError) for outcome in outcomes
        )

    def _shrink(self, check: Check, case: Case, broken: Broken) -> tuple[Broken, Case]:
        scenario = check.scenario
        if scenario.search is not None and (case not in scenario.fixed or scenario.function in PACKERS):
            return self._search_again(check, case, broken)
        if scenario.function not in PACKERS and not scenario.function.startswith("collate"):
            return broken, case  # What samplers are checked for shows only at the given size.
        return self._halve(check, case, broken) if scenario.broad or len(case.input) > 100 else (broken, case)

    def _search_again(self, check: Check, case: Case, broken: Broken) -> tuple[Broken, Case]:
        """Hypothesis shrinks the first failure that it meets, for a bounded number of calls. It may meet none."""
        failing, limit = [(broken, case)], len(self._trials) + _SHRINK_CALLS

        def visit(case: Case) -> None:
            known = (check.scenario.function, case.text) in self._trials
            verdict = self.verdict(check, case) if known or len(self._trials) < limit else None
            if isinstance(verdict, Broken) and verdict.trivial == broken.trivial:
                failing.append((verdict, case))
                raise _Found

        _explore(check.scenario, self.seed, self.cases, visit)
        return failing[-1]

    def _halve(self, check: Check, case: Case, broken: Broken) -> tuple[Broken, Case]:
        """Drop items from both ends of the input, for as long as the failure stays the same."""
        step, allowance = len(case.input) // 2, _SHRINK_CHARACTERS
        while step and allowance > 2 * len(case.text):
            for rest in (case.input[:-step], case.input[step:]):
                smaller = replace(case, input=rest)
                allowance -= len(smaller.text)
                verdict = self.verdict(check, smaller) if rest else None
                if isinstance(verdict, Broken) and cause_of(verdict) == cause_of(broken):
                    case, broken = smaller, verdict
                    break
            else:
                step //= 2
        return broken, case
