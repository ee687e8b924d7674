"""Writes docs/conformance-results.md."""

import textwrap
from collections import Counter
from pathlib import Path

from batchspec.spec import CONTRACT_VERSION, rules
from tests.conformance.trainers.libraries import LIBRARIES

PAGE = Path(__file__).parents[3] / "docs/conformance-results.md"
EFFECTS = {
    "training": "What changes training or its measurement",
    "stops": "What stops a run",
    "minor": "What seldom matters",
}
INTRODUCTION = f"""\
# Conformance results

What `batchspec check NAME` finds in other libraries, at the safe level, under contract {CONTRACT_VERSION}. They never
claimed to follow this contract, and some of what it calls a fault is common practice. Their adapters reach different
amounts of code, so the number of faults does not rank them.

Each fault comes with a script that shows it without batchspec, and with what that script printed.
`nox -s trainers` runs the scripts and the suite on a CPU, and writes this page. It fails if a check fails that no
fault here explains."""


def paragraph(text):
    return textwrap.fill(" ".join(text.split()), 120, break_long_words=False, break_on_hyphens=False)


def rule_link(rule_id):
    return f"[{rule_id}](contract/{rules()[rule_id].page}.md#{rule_id})"


def table(heads, rows):
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [heads, ["---"] * len(heads), *rows])


def fault_heading(library, fault):
    return f"### {library.title}: {fault.title}"


def fault_section(library, fault, printed):
    script = f"reproductions/{library.name}/{fault.script}"
    return [
        fault_heading(library, fault),
        paragraph(fault.text),
        f"```text\n{printed}\n```",
        f"Rule {rule_link(fault.rule)}. Script: [{script}]({script.removesuffix('.py')}.md).",
    ]


def overview(examined):
    rows = []
    for library in LIBRARIES.values():
        effects = Counter(fault.effect for fault in library.faults)
        statuses = Counter(result["status"] for result in examined[library.name]["results"])
        version = examined[library.name]["versions"][library.versions_shown[0]]
        counts = [
            statuses["passed"] + statuses["failed"] + statuses["harmless"],
            *(effects[effect] for effect in EFFECTS),
        ]
        rows.append([f"{library.title} {version}", *map(str, counts)])
    return table(
        ["Library", "Checks that ran", "Faults that change training", "That stop a run", "Minor"], rows
    )


def what_was_checked(library, versions):
    stated = ", ".join(f"{package} {version}" for package, version in versions.items())
    parts = [
        f"### {library.title}",
        paragraph(f"`batchspec check {library.name}`, with {stated}. {library.checked}"),
    ]
    if library.designs:
        parts += ["Its own ways, which pass:", "\n".join(f"- {design.text}" for design in library.designs)]
    return parts


def verdict(results, rule_id):
    statuses = Counter(result["status"] for result in results if result["rule"] == rule_id)
    if statuses["failed"]:
        return "**fails**"
    if statuses["harmless"]:
        return "harmless"
    return "passes" if statuses["passed"] else ""


def verdict_table(examined):
    rows = []
    for rule in rules().values():
        cells = [verdict(examined[name]["results"], rule.id) for name in LIBRARIES]
        if any(cells):
            rows.append([f"{rule_link(rule.id)}. {rule.title}", *cells])
    return table(["Rule", *(library.title for library in LIBRARIES.values())], rows)


STEP_SCRIPT = "reproductions/steps/small_trainers"
STEPS = f"""\
What `audit_step` finds in transformers' `Trainer` and TRL's `SFTTrainer`, on two-layer random models in float32 on a
CPU: dense (`llama`), with experts (`qwen3_moe`) and hybrid (`lfm2`). `Trainer` packs with `DataCollatorWithFlattening`.
Each figure is the relative error of the gradient. It was measured without batchspec, by one step of real training in
[{STEP_SCRIPT}.py]({STEP_SCRIPT}.md), and the audit must agree with it."""
STEP_FAULTS = """\
- **denominator**: transformers 5.5.0 counts each row's first label, which nothing predicts. These documents are short,
  so that is 12%. With accelerate 1.16, it also divides by the number of micro-batches once too often.
- **leak**: the hybrid's convolution runs from one packed document into the next. The error is small only because the
  weights are fresh.
- **refused**: transformers raises an error, since it cannot keep these documents apart without an optional package."""


def step_surprises(steps):
    """Where the audit and real training disagree."""
    found = []
    for step in steps:
        if isinstance(step["measured"], str):
            agrees = step["measured"].rstrip(".") in step["kind"]
        else:
            verdict = "failed" if step["measured"] > 1e-4 else "passed"
            agrees = step["verdict"] == verdict and abs(step["error"] - step["measured"]) < 1e-4
        if not agrees or (step["verdict"] == "failed" and f"**{step['kind']}**" not in STEP_FAULTS):
            found.append(
                f"{step['settings']}: training gives {step['measured']}, and the audit {step['report']}"
            )
    return found


def step_cell(step):
    if isinstance(step["measured"], str):
        return "refused"
    return "passes" if step["verdict"] == "passed" else f"**{step['kind']}**, {step['measured']:.2g}"


def steps_section(audited):
    heads = [", ".join(f"{name} {version}" for name, version in own["versions"].items()) for own in audited]
    rows = []
    for steps in zip(*(own["steps"] for own in audited)):
        kind, family, packing, accumulation = steps[0]["settings"]
        rows.append(
            [f"`{kind}`", family, "yes" if packing else "no", str(accumulation), *map(step_cell, steps)]
        )
    heads = ["Trainer", "Model", "Packing", "Accumulation", *heads]
    return ["## From the batch to the gradient", STEPS, table(heads, rows), STEP_FAULTS]


def results_page(examined, audited):
    parts = [INTRODUCTION, overview(examined)]
    for effect, heading in EFFECTS.items():
        parts.append(f"## {heading}")
        for library in LIBRARIES.values():
            for fault in library.faults:
                if fault.effect == effect:
                    parts += fault_section(library, fault, examined[library.name]["printed"][fault.script])
    parts += [*steps_section(audited), "## What was checked"]
    for library in LIBRARIES.values():
        parts += what_was_checked(library, examined[library.name]["versions"])
    parts += [
        "## Rule by rule",
        "An empty cell was not checked: the adapter offers nothing that the rule is about, which is no fault.",
        verdict_table(examined),
    ]
    return "\n\n".join(parts) + "\n"
