import json
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

from batchspec import conformance
from batchspec.spec.contract import vector_files
from tests.helpers import run_python

ADAPTER = """
from batchspec.conformance.adapters import reference

def pack(documents, max_length):
    print("noise")
    return reference.pack(documents, max_length=max_length + {extra})
"""


@pytest.fixture
def adapter(tmp_path):
    def write(extra, name="adapter.py"):
        (tmp_path / name).write_text(ADAPTER.format(extra=extra))
        return tmp_path / name

    return write


def test_the_table_json_and_junit(cli, adapter, tmp_path):
    assert cli("check", adapter(0, "right.py")).code == 0
    result = cli("check", adapter(1), "--junit", tmp_path / "out.xml")
    assert result.code == 1
    for part in (
        "FAILED",
        "Harm:     the model meets",
        "Expected: at most 4",
        "reproduce(",
        "Not supported: ",
    ):
        assert part in result.out
    report = json.loads(cli("check", adapter(1), "--json").out)
    suite = ElementTree.parse(tmp_path / "out.xml").getroot()
    assert len(suite.findall("*/failure")) == int(suite.get("failures")) == report["counts"]["failed"]
    assert len(suite.findall("*/skipped")) == report["counts"]["not supported"]
    failure = next(own for own in report["results"] if own["status"] == "failed")
    assert "a row is longer" in run_python("-c", failure["snippet"], check=False).stderr


def test_known_failures(cli, adapter, tmp_path):
    known = "--known-failures", tmp_path / "known.json"
    assert cli("check", adapter(1), *known).code == 2
    assert cli("check", adapter(1), *known, "--update-known-failures").code == 0
    assert cli("check", adapter(1), *known, "--cases", 1, "--seed", 5).out.count("now passes") == 0
    assert cli("check", adapter(1), *known).code == 0
    file = json.loads(known[1].read_text())
    file["known_failures"].append({"check": "PACK-1/gone"})
    known[1].write_text(json.dumps(file))
    mended = cli("check", adapter(0, "mended.py"), *known)
    assert "PACK-1/bfd now passes" in mended.out
    assert "PACK-1/gone is among the known failures" in mended.out


def test_a_run_that_checked_nothing_fails(cli):
    def unsupported(documents, **options):
        raise NotImplementedError

    for empty in (SimpleNamespace(), SimpleNamespace(pack=unsupported)):
        report = conformance.check(empty)
        assert (report.ok, {result.status for result in report.results}) == (False, {"not supported"})
        assert "nothing was checked" in report.to_junit()
    assert cli("check", "json").code == 1
    assert "cannot be loaded" in cli("check", "no_such_module").err
    assert cli("check", "tests.conformance.others:FirstFit").code == 0


@pytest.mark.parametrize(
    "broken", [lambda *_, **__: 1 / 0, lambda *_, **__: None, lambda *_, **__: {"rows": 3}]
)
def test_a_crash_or_a_strange_result_fails_only_its_checks(broken):
    from batchspec.conformance.adapters import reference

    statuses = {
        own.check: own.status
        for own in conformance.check(SimpleNamespace(pack=broken, decompose=reference.decompose)).results
    }
    assert (statuses["PACK-1/bfd"], statuses["DD-1/pieces"]) == ("failed", "passed")


def test_the_pytest_decorator(adapter, tmp_path):
    known = {"format": 1, "known_failures": [{"check": "PACK-1/wrapped"}, {"check": "PACK-1/bfd"}]}
    (tmp_path / "known.json").write_text(json.dumps(known))
    (tmp_path / "test_mine.py").write_text(
        "from batchspec.conformance import parametrize_with_checks\n"
        f"@parametrize_with_checks({str(adapter(1))!r}, known_failures='known.json')\n"
        "def test_conformance(check):\n    check()\n"
    )
    out = run_python(
        "-m", "pytest", "-q", "-rf", "-k", "PACK-1/ or something", cwd=tmp_path, check=False
    ).stdout
    assert "FAILED test_mine.py::test_conformance[PACK-1/one-too-many]" in out
    assert all(part in out.splitlines()[-1] for part in ("1 xfailed", "passed", "skipped"))


def test_vectors(cli, tmp_path):
    assert cli("vectors", "--output", tmp_path).code == 0
    assert {path.name: path.read_text(encoding="utf-8") for path in tmp_path.iterdir()} == vector_files()
    (tmp_path / "packing.json").write_text("mine")
    assert cli("vectors", "--output", tmp_path).code == 2
