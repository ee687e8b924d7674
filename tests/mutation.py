"""Mutation testing of the reference and of option validation, with mutmut.

mutmut wants one source root, so this works on a copy in ``.mutation/``. Arguments name mutants, as mutmut's do.
"""

import ast
import os
import shutil
import subprocess
import sys

from tests.helpers import ROOT

WORK = ROOT / ".mutation"
VALIDATION = ("options/*", "columns.py", "preferences.py", "sampler.py", "states.py")
MUTATED = [
    *("src/batchspec/reference/*", "src/batchspec/reference/*/*"),
    *(f"src/batchspec/spec/{name}" for name in VALIDATION),
]
TESTS = [
    "tests/spec/test_contract.py::test_vector",
    "tests/spec/test_refusals.py",
    "tests/compatibility/test_compatibility.py::test_a_stored_state_resumes_with_the_same_steps",
    *(f"tests/fast/{folder}" for folder in ("core", "planning", "sampling")),
    "tests/fast/collation/test_collators.py",
]
LEFT_OUT = [
    # These have no reference in them.
    *("[fast", "memory_follows", "draws_follow", "rise_or_fall", "even_out", "reads_like"),
    *("loader", "gloo"),  # They start processes.
    "points_at",  # It would see mutmut's frames on the stack.
]
CONFIGURATION = f"""
[tool.pytest.ini_options]
addopts = "--import-mode=importlib"
consider_namespace_packages = true
pythonpath = [".", "src"]
filterwarnings = ["ignore::batchspec.spec.BatchSpecWarning"]

[tool.mutmut]
source_paths = ["src"]
only_mutate = {MUTATED}
disable_mutation_types = ["string.lower", "string.upper"]  # Each string is mutated once already.
pytest_add_cli_args_test_selection = {[*TESTS, "-k", "not " + " and not ".join(LEFT_OUT)]}
timeout_multiplier = 4.0
"""


def undecorate(path):
    """Spell properties out as calls, because mutmut passes over decorated functions."""
    lines = path.read_text(encoding="utf-8").splitlines()
    functions = [node for node in ast.walk(ast.parse("\n".join(lines))) if isinstance(node, ast.FunctionDef)]
    for node in sorted(functions, key=lambda node: -node.lineno):
        if (kind := "".join(map(ast.unparse, node.decorator_list))) in ("property", "cached_property"):
            lines.insert(node.end_lineno, f"    {node.name} = {kind}({node.name})")
            del lines[node.lineno - 2]
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")


if __name__ == "__main__":
    for root, target in (("spec", "src"), ("reference", "src"), ("fast", "src"), ("tests", "tests")):
        shutil.copytree(
            ROOT / root, WORK / target, ignore=shutil.ignore_patterns("*.pyc"), dirs_exist_ok=True
        )
    for pattern in MUTATED:
        for path in WORK.glob(pattern):
            if path.suffix == ".py":
                undecorate(path)
    (WORK / "pyproject.toml").write_text(CONFIGURATION)
    environment = {**os.environ, "BATCHSPEC_HYPOTHESIS_PROFILE": "mutation"}
    for command in (["run", *sys.argv[1:]], ["results"]):
        subprocess.run([sys.executable, "-m", "mutmut", *command], cwd=WORK, env=environment, check=True)
