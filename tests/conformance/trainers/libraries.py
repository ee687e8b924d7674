"""The libraries in ``profiles/``: how each is installed, what is its design, and what is a fault."""

import re
import tomllib
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

SCRIPTS = Path(__file__).parent / "reproductions"
FAILING = {"failed", "harmless"}


@dataclass(frozen=True)
class Fault:
    """A failure that the page publishes.

    Attributes:
        title: What goes wrong.
        effect: "training" if it changes what is learned or measured, "stops" if a run ends in an error, and
            "minor" otherwise.
        text: When it happens, and what it does.
        rule: The contract's rule.
        script: The file that reproduces it without batchspec.
        failures: Regular expressions for the "CHECK: message" of the failures that it causes.
    """

    title: str
    effect: str
    text: str
    rule: str
    script: str
    failures: list[str]

    def explains(self, result):
        return any(re.search(pattern, f"{result['check']}: {result['message']}") for pattern in self.failures)


@dataclass(frozen=True)
class Design:
    """A choice that is not batchspec's and is no fault. `checks` are patterns for checks that meet it."""

    text: str
    checks: list[str]


@dataclass(frozen=True)
class Library:
    """A library that is checked.

    Attributes:
        name: The name of its adapter.
        title: Its name in prose.
        checked: Which of its code the adapter calls.
        versions_shown: The packages whose versions the page states.
        install: Requirements that are installed with their dependencies.
        install_alone: Requirements that are installed without them, since they would bring GPU packages.
        left_empty: Modules that it imports and that the checked code never uses.
    """

    name: str
    title: str
    checked: str
    versions_shown: list[str]
    install: list[str]
    install_alone: list[str]
    left_empty: list[str]
    designs: list[Design]
    faults: list[Fault]

    def surprises(self, results):
        """Where the suite's results differ from what is said of this library."""
        failures = [result for result in results if result["status"] in FAILING]
        found = []
        for failure in failures:
            if not any(fault.explains(failure) for fault in self.faults):
                found.append(f"no fault explains {failure['check']}: {failure['message']}")
        for fault in self.faults:
            if not any(fault.explains(failure) for failure in failures):
                found.append(f"the suite did not find: {fault.title}")
        for design in self.designs:
            for pattern in design.checks:
                statuses = {result["status"] for result in results if fnmatchcase(result["check"], pattern)}
                if "passed" not in statuses or statuses & FAILING:
                    found.append(f"{pattern} does not pass this design: {design.text}")
        return found


def _read(path):
    fields = tomllib.loads(path.read_text(encoding="utf-8"))
    fields["designs"] = [Design(**design) for design in fields.get("designs", [])]
    fields["faults"] = [Fault(**fault) for fault in fields.get("faults", [])]
    return Library(**{"name": path.stem, "install_alone": [], "left_empty": [], **fields})


VERSIONS = {
    name: Library(
        name,
        name,
        "",
        [],
        [f"transformers=={transformers}", "datasets", "psutil"],
        [f"trl=={trl}", "accelerate==1.16.0"],
        [],
        [],
        [],
    )
    for name, transformers, trl in (("steps-lowest", "5.5.0", "1.9.0"), ("steps-newest", "5.27.1", "1.20.0"))
}
"""The environments in which stock trainers' steps are audited."""

LIBRARIES = {path.stem: _read(path) for path in sorted(Path(__file__).with_name("profiles").glob("*.toml"))}
