import ast
import sys
from collections import Counter, defaultdict
from graphlib import TopologicalSorter
from typing import get_args

import pytest

from batchspec.fast.planning.strategies import PLACERS as fast_placers
from batchspec.reference.packing.strategies import PLACERS as reference_placers
from batchspec.spec.strategies import STRATEGIES, StrategyName
from tests.helpers import ROOT, run_python

PACKAGES = sorted(path.parent for path in ROOT.glob("*/batchspec/*/__init__.py"))


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, path
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_imports_follow_the_arrows():
    """The contracts are in pyproject.toml."""
    code = "from importlinter.cli import lint_imports; raise SystemExit(lint_imports(no_cache=True))"
    assert ", 0 broken" in run_python("-c", code, cwd=ROOT).stdout


@pytest.mark.parametrize("package", PACKAGES, ids=lambda path: path.name)
def test_each_package_stands_alone_and_imports_no_private_name(package):
    assert (package / "py.typed").exists()
    assert not (package.parent / "__init__.py").exists()
    for path in package.rglob("*.py"):
        for top, *rest in imports(path):
            if top == "batchspec":
                assert not any(name.startswith("_") for name in rest), path
            elif package.name in ("spec", "runtime", "reference"):
                assert top in sys.stdlib_module_names, path


def source_modules():
    """Each module's path, by its name."""
    return {
        ".".join(path.relative_to(package.parents[1]).with_suffix("").parts).removesuffix(".__init__"): path
        for package in PACKAGES
        for path in package.rglob("*.py")
    }


def test_no_modules_import_each_other():
    """Not through others either, and not inside a function or for an annotation."""
    modules = source_modules()

    def imported(path):
        for parts in imports(path):
            whole, parent = ".".join(parts), ".".join(parts[:-1])
            yield whole if whole in modules else parent

    TopologicalSorter({name: set(imported(path)) - {name} for name, path in modules.items()}).prepare()


def test_a_class_name_has_one_meaning():
    """Only a class of the reference and its fast twin share one."""
    homes = defaultdict(list)
    for module, path in source_modules().items():
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ClassDef):
                homes[node.name].append(module)

    def are_twins(modules):
        return sorted(module.split(".")[1] for module in modules) == ["fast", "reference"]

    assert {name: modules for name, modules in homes.items() if modules[1:] and not are_twins(modules)} == {}


def test_no_folder_is_crowded():
    sizes = Counter(
        path.parent for root in ("spec", "reference", "fast", "tests") for path in (ROOT / root).rglob("*.py")
    )
    assert {folder: size for folder, size in sizes.items() if size > 15} == {}


def test_every_strategy_has_one_entry_in_each_table():
    assert list(STRATEGIES) == list(get_args(StrategyName)) == list(reference_placers) == list(fast_placers)


def test_no_kernel_is_parallel():
    for path in (ROOT / "fast").rglob("*.py"):
        nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        assert not any(isinstance(node, ast.keyword) and node.arg == "parallel" for node in nodes), path


def test_the_library_imports_no_extra():
    code = "import sys, batchspec.fast, batchspec.data, batchspec.reference; print(*sys.modules)"
    loaded = set(run_python("-c", code).stdout.split())
    assert "numba" in loaded
    assert not loaded & {"torch", "datasets", "transformers", "hypothesis", "matplotlib", "ray", "pandas"}


def test_kernels_work_where_no_cache_can_be_written(tmp_path):
    (tmp_path / "file").touch()
    env = {
        "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator",
        "NUMBA_CACHE_DIR": str(tmp_path / "file" / "cache"),
    }
    code = "from batchspec import fast; print(fast.plan_packing([3, 2], 4, strategy='wrapped').rows())"
    assert run_python("-c", code, env=env).stdout.strip() == "[[(0, 0, 3), (1, 0, 1)], [(1, 1, 1)]]"
