"""Writes the files that are generated from the contract and the code. Tests fail when they are out of date."""

from importlib.metadata import version

from batchspec import conformance
from batchspec.conformance.adapters import BUILT_IN
from batchspec.spec import CONTRACT_VERSION, rules
from batchspec.spec.contract import export_vectors
from tests.helpers import ROOT

RESULTS = ROOT / "docs/conformance-results.md"


def verdict_table(reports):
    def cell(counts):
        ran = counts["passed"] + counts["failed"]
        return f"**fails {counts['failed']} of {ran}**" if counts["failed"] else "passes" if ran else ""

    counts = [report.by_rule() for report in reports]
    rows = [
        f"| [{rule.id}](contract/{rule.page}.md#{rule.id}). {rule.title} | "
        f"{' | '.join(cell(own[rule.id]) for own in counts)} |"
        for rule in rules().values()
    ]
    return "\n".join(
        [
            f"| Rule | {' | '.join(report.adapter for report in reports)} |",
            "| --- " * (1 + len(reports)) + "|",
            *rows,
        ]
    )


def results_page():
    reports = [conformance.check(name) for name in BUILT_IN]
    versions = ", ".join(
        f"{name} {version(name)}" for name in ("batchspec", "trl", "transformers", "datasets")
    )
    parts = [
        "# Conformance results",
        f"`batchspec check NAME` at the safe level, under contract {CONTRACT_VERSION}, with {versions}.\n"
        "`nox -s generate` writes this page. An empty cell is not supported: the library's function has no such\n"
        "option, which is no fault. A failure is a difference from this contract, which those libraries never claimed\n"
        "to follow.",
        verdict_table(reports),
    ]
    for report in filter(lambda report: report.failures, reports):
        rows = [
            f"| `{own.check}` | {own.message.split('. ')[0]} | `{own.case['input']}`, `{own.case['options']}` |"
            for own in report.failures
        ]
        parts += [
            f"## Where {report.adapter} fails",
            "\n".join(["| Check | What happens | Input and options |", "| --- | --- | --- |", *rows]),
        ]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    export_vectors()
    RESULTS.write_text(results_page(), encoding="utf-8")
