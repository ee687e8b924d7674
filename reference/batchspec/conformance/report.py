"""The results of a run, and the forms in which they are written."""

import json
import re
import textwrap
from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any
from xml.etree import ElementTree

from batchspec.conformance.values import printable
from batchspec.conformance.verdicts import UNJUDGED
from batchspec.spec import CONTRACT_VERSION, rules
from batchspec.spec.shapes import JsonObject

PASSED, FAILED, UNSUPPORTED, KNOWN, FIXED = "passed", "failed", "not supported", "known failure", "now passes"
UNREACHED, HARMLESS = "not reached", "harmless"
NOT_RUN = (UNSUPPORTED, UNREACHED)
_SHOWN = 400
_NAMED = 4


@dataclass(frozen=True)
class Result:
    """The outcome of one check.

    Attributes:
        check: Its ID, such as ``PACK-1/bfd``.
        rule: The ID of the rule that it checks, or of another that it found broken.
        status: ``"passed"``, ``"failed"``, ``"harmless"`` for what fails at the safe level and leaves the model as
            it is, ``"not supported"``, ``"not reached"`` if no case held what the check is about, ``"known failure"``,
            or ``"now passes"`` for a known failure that does.
        message: What went wrong, or what is not supported.
        case: The smallest input found that fails, with its options.
        expected: What the rule asks for there.
        actual: What the adapter gave.
        snippet: Python that reproduces the failure.
        harm: What the failure does to training.
        trivial: Whether it leaves what the model learns as it is.
        cause: A text that failures of one cause have in common.
    """

    check: str
    rule: str
    status: str
    message: str = ""
    case: JsonObject | None = None
    expected: Any = None
    actual: Any = None
    snippet: str = ""
    harm: str = ""
    trivial: bool = False
    cause: str = ""

    def __str__(self) -> str:
        if self.case is None:
            return f"{self.check}: {self.status}. {self.message}".strip()
        rule = rules()[self.rule]
        facts = {
            "Input": self.case["input"],
            "Options": self.case["options"],
            "Arrays": self.case.get("arrays"),
            "Expected": self.expected,
            "Actual": self.actual,
        }
        shown = {name: str(value) for name, value in facts.items() if value is not None}
        lines = [
            f"{self.check}: {self.message}",
            f"  Rule:     {rule.id}. {rule.title}",
            f"  Harm:     {self.harm or rule.harm}",
            *(
                f"  {name + ':':<9} {text[:_SHOWN]}{' ...' * (len(text) > _SHOWN)}"
                for name, text in shown.items()
            ),
            "  To reproduce it:",
            *(f"    {line}" for line in self.snippet.splitlines()),
        ]
        return printable("\n".join(lines))


@dataclass(frozen=True)
class Report:
    """The outcome of a run.

    Attributes:
        adapter: What was checked.
        level: ``"safe"`` or ``"exact"``.
        results: One for each check.
        stale: Known failures that name no check, or one that is not supported.
        misnamed: Functions of the adapter that no check calls, each with the names that may be meant.
        untied: Known failures that have no symptoms, as those of format 1, and so may hide other faults.
    """

    adapter: str
    level: str
    results: list[Result]
    stale: list[str]
    misnamed: dict[str, list[str]] = field(default_factory=dict)
    untied: list[str] = field(default_factory=list)

    @property
    def failures(self) -> list[Result]:
        """The checks that failed, other than the known failures."""
        return [result for result in self.results if result.status == FAILED]

    @property
    def ok(self) -> bool:
        """Whether nothing failed, and something was checked."""
        return not self.failures and any(result.status not in NOT_RUN for result in self.results)

    def causes(self) -> list[list[Result]]:
        """All failures, by cause. Harmful groups come first, and each begins with its smallest case."""
        groups: dict[str, list[Result]] = {}
        failed = [result for result in self.results if result.status in (FAILED, HARMLESS)]
        for failure in sorted(failed, key=_clearest_first):
            groups.setdefault(failure.cause or failure.check, []).append(failure)
        return sorted(groups.values(), key=lambda group: (group[0].trivial, -len(group)))

    def __str__(self) -> str:
        trivial = [group for group in self.causes() if group[0].trivial]
        serious = [group for group in self.causes() if not group[0].trivial and group[0].case is not None]
        lapsed = [group for group in self.causes() if group[0].case is None]
        sections = {
            "What harms training": [group for group in serious if group[0].harm != UNJUDGED],
            "What could not be read": [group for group in serious if group[0].harm == UNJUDGED],
        }
        parts = []
        for title, groups in sections.items():
            if groups:
                parts.append(f"{title} ({len(groups)}):")
            for first, *others in groups:
                parts.append(f"{first}\n  Same cause: {_names(others)}" if others else str(first))
        if lapsed:
            lines = [f"  {_names(group)}: {group[0].message}" for group in lapsed]
            parts.append("\n".join([f"What is no longer checked ({len(lapsed)}):", *lines]))
        if trivial:
            lines = [f"  {_names(group)}: {group[0].message.splitlines()[0]}" for group in trivial]
            parts.append("\n".join([f"What fails, but leaves the model as it is ({len(trivial)}):", *lines]))
        parts += ["\n".join(_by_status(self)), "\n".join(_to_tidy(self)), _summary(self)]
        return printable("\n\n".join(filter(None, parts)))

    def by_rule(self) -> dict[str, Counter[str]]:
        """How many of each rule's checks have each status."""
        counts = {rule: Counter[str]() for rule in rules()}
        for result in self.results:
            counts[result.rule][result.status] += 1
        return counts

    def to_dict(self) -> JsonObject:
        """The report as JSON values."""
        results = [
            {**asdict(result), "harm": result.harm or rules()[result.rule].harm} for result in self.results
        ]
        whole = {
            "format": 1,
            "contract": CONTRACT_VERSION,
            "adapter": self.adapter,
            "level": self.level,
            "ok": self.ok,
        }
        whole |= {
            "counts": Counter(result.status for result in self.results),
            "stale": self.stale,
            "results": results,
        }
        plain: JsonObject = json.loads(json.dumps(whole, default=repr))
        return plain

    def to_junit(self) -> str:
        """The report as JUnit XML."""
        results = (
            self.results
            if self.ok or self.failures
            else [*self.results, Result("anything", "", FAILED, "nothing was checked")]
        )
        skipped = (*NOT_RUN, KNOWN, HARMLESS)
        counts = {"tests": results, "failures": [result for result in results if result.status == FAILED]}
        counts["skipped"] = [result for result in results if result.status in skipped]
        suite = ElementTree.Element(
            "testsuite", {key: str(len(listed)) for key, listed in counts.items()}, name=self.adapter
        )
        for result in results:
            test = ElementTree.SubElement(suite, "testcase", classname=result.rule, name=result.check)
            if result.status == FAILED:
                ElementTree.SubElement(test, "failure", message=result.message).text = str(result)
            elif result.status in skipped:
                ElementTree.SubElement(test, "skipped", message=f"{result.status}: {result.message}")
        return (
            re.sub("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff]", "?", ElementTree.tostring(suite, "unicode"))
            + "\n"
        )


def _clearest_first(failure: Result) -> tuple[bool, bool, int]:
    return failure.trivial, not failure.check.startswith(f"{failure.rule}/"), len(repr(failure.case))


def _names(results: list[Result]) -> str:
    more = f" and {len(results) - _NAMED} more" if len(results) > _NAMED else ""
    return ", ".join(result.check for result in results[:_NAMED]) + more


def _by_status(report: Report) -> list[str]:
    """Which rules hold, and what was not judged."""
    counts = report.by_rule()
    failed = [result for result in report.results if result.status in (FAILED, KNOWN, HARMLESS)]
    in_doubt = {rule for result in failed for rule in (result.rule, result.check.split("/")[0])}
    holding = [rule for rule, own in counts.items() if own[PASSED] + own[FIXED] and rule not in in_doubt]
    listed = {
        "Passed": holding,
        "Known failures": [rule for rule, own in counts.items() if own[KNOWN]],
        "Not supported": [rule for rule, own in counts.items() if set(own) <= {UNSUPPORTED}],
    }
    lines = [
        textwrap.fill(f"{title}: {', '.join(names)}.", 110, subsequent_indent="  ", break_on_hyphens=False)
        for title, names in listed.items()
        if names
    ]
    unreached: dict[str, list[Result]] = {}
    for result in report.results:
        if result.status == UNREACHED:
            unreached.setdefault(result.message, []).append(result)
    return lines + [
        f"Not reached, since {reason}: {_names(results)}." for reason, results in unreached.items()
    ]


def _to_tidy(report: Report) -> list[str]:
    fixed = [result.check for result in report.results if result.status == FIXED]
    return [
        *(f"{name} now passes. Remove it from the known failures." for name in fixed),
        *(f"{name} is among the known failures, but was not checked. Remove it." for name in report.stale),
        *["Some known failures have no symptoms, and may hide new faults. Run --update-known-failures."]
        * bool(report.untied),
        *(
            f"No check calls the adapter's {name}. Did you mean {' or '.join(meant)}?"
            for name, meant in report.misnamed.items()
        ),
    ]


def _summary(report: Report) -> str:
    counts = Counter(result.status for result in report.results)
    listed = ", ".join(f"{count} {status}" for status, count in counts.items())
    line = f"{report.adapter}, at the {report.level} level: {listed}."
    if report.ok or report.failures:
        return line
    return f"{line}\nNothing was checked. Define pack, collate_sft, collate_preference or dd_steps in the adapter."
