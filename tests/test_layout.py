import ast
import sys

import pytest

from tests.helpers import ROOT, run_python

MAY_IMPORT = {
    "spec": set(),
    "reference": {"spec"},
    "conformance": {"spec", "reference"},
    "fast": {"spec"},
    "data": {"spec", "fast"},
    "train": {"spec", "fast", "data"},
    "cli": {"spec", "reference", "conformance", "fast", "data", "train"},
}
CROSSING = ROOT / "reference/batchspec/conformance/adapters/fast.py"
PACKAGES = sorted(path.parent for path in ROOT.glob("*/batchspec/*/__init__.py"))


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, path
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("package", PACKAGES, ids=lambda path: path.name)
def test_imports_point_one_way(package):
    assert (package / "py.typed").exists()
    assert not (package.parent / "__init__.py").exists()
    for path in package.rglob("*.py"):
        for top, *rest in imports(path):
            if top == "batchspec":
                assert rest[0] in {package.name, *MAY_IMPORT[package.name]} or path == CROSSING, path
            elif package.name in ("spec", "reference"):
                assert top in sys.stdlib_module_names, path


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
