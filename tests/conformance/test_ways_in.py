import json
import random
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest

from batchspec import conformance
from batchspec.conformance.adapters import reference
from batchspec.conformance.known import write_known
from batchspec.conformance.runner import CASES, CheckRun
from batchspec.spec.contract import vector_files
from tests.conformance import designs
from tests.conformance.planted import FAULTS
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
        "What harms training (",
        "Harm:     the model meets",
        "Expected: at most ",
        "Same cause: ",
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


def test_a_known_failure_hides_nothing_new(tmp_path):
    def pack(extra=1, many=10**6, longest=None):
        def pack(documents, max_length):
            if longest and any(len(ids) > max_length for ids in documents):
                raise NotImplementedError
            return designs.NextFit().pack(documents, max_length + (extra if len(documents) < many else 99))

        return SimpleNamespace(pack=pack)

    path = tmp_path / "known.json"
    run = CheckRun(pack(), "safe", None, 0, CASES)
    write_known(path, run.as_known(run.report()))
    assert json.loads(path.read_text())["format"] == 2
    assert conformance.check(pack(), known_failures=path).ok
    assert conformance.check(pack(), known_failures=path, seed=3).ok
    for changed in (pack(extra=2), pack(many=3)):
        failures = {own.check: own for own in conformance.check(changed, known_failures=path).failures}
        assert "this is not the known failure" in failures["PACK-1/bfd"].message
    for narrower in (pack(longest=True), SimpleNamespace(decompose=reference.decompose)):
        report = conformance.check(narrower, known_failures=path)
        assert not report.ok
        assert "What is no longer checked" in str(report)


def test_only_harm_fails_the_safe_level():
    class SameRows(designs.Repacking):
        def rows(self):
            pieces = [
                (at, 0, min(length, self.max_length)) for at, length in enumerate(self.lengths) if length
            ]
            return self.shuffled(designs.next_fit(pieces, self.max_length, lambda piece: piece[2]))

    report = conformance.check(designs.sampler_of(SameRows), cases=5)
    assert report.ok, str(report)
    assert "STEP-6/packed-epochs: the same documents share a row" in str(report)


def test_a_shuffle_that_differs_between_processes():
    class Hashing(designs.Repacking):
        def shuffled(self, pieces):
            return random.Random(hash(f"{self.seed} {self.epoch}")).sample(pieces, len(pieces))

    check = "STEP-2/packed-in-another-process"
    assert statuses(designs.sampler_of(Hashing), check) == ["failed"]
    assert statuses(designs.sampler_of(designs.Repacking), check) == ["passed"]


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


def test_a_report_leads_with_harm_and_groups_by_cause():
    class Crossing(designs.Collator):
        refuses_bad_input = True

    def present(batch):
        return batch | {
            "labels": np.where(
                batch["position_ids"] + (batch["segment_ids"] < 2), batch["labels"], batch["input_ids"]
            )
        }

    report = conformance.check(Crossing(present), cases=10)
    crossing, *others = report.causes()
    assert len(crossing) > 10
    assert {(own.rule, own.trivial) for own in crossing} == {("COLL-5", False)}
    assert others
    assert all(own.trivial for group in others for own in group)
    text = str(report)
    assert text.startswith("What harms training (1):")
    assert text.count("To reproduce it") == 1
    assert text.index("Harm:     the end of one document") < text.index("bad input is not refused")


def statuses(adapter, *checks):
    run = CheckRun(adapter, "safe", None, 0, CASES)
    return [run.result(run.checks[check]).status for check in checks]


def test_a_check_that_never_reached_its_case_is_no_pass():
    def fitting_only(documents, max_length):
        if any(len(ids) > max_length for ids in documents):
            raise NotImplementedError
        return designs.NextFit().pack(documents, max_length)

    def raises(data, **options):
        raise RuntimeError("not installed")

    assert statuses(SimpleNamespace(pack=fitting_only), "PACK-5/bfd", "PACK-2/bfd") == [
        "not reached",
        "passed",
    ]
    broken = SimpleNamespace(pack=raises, dd_resume=raises, collate_vision_sft=raises, refuses_bad_input=True)
    assert set(statuses(broken, "PACK-11/zero-length", "STEP-4/foreign-state", "VIS-1/images-keep-end")) == {
        "not reached"
    }


def test_a_batch_that_cannot_be_decoded_is_reported_with_its_key_and_shape():
    adapter = designs.Collator(lambda batch: batch | {"labels": batch["labels"][:, 1:]})
    with pytest.raises(
        AssertionError, match=r"cannot be decoded: labels has the shape \(2, 2\), but input_ids has \(2, 3\)"
    ):
        conformance.reproduce(adapter, "COLL-1/pad-equals-eos")


def test_an_adapters_words_stay_text():
    def raises(documents, max_length):
        raise ValueError("\x1b[2J")

    assert "ValueError: \\x1b[2J" in str(conformance.check(SimpleNamespace(pack=raises), cases=1))


def test_a_file_from_before_the_broad_checks_covers_their_failures_of_a_known_cause(tmp_path):
    def status(file, adapter):
        (tmp_path / "known.json").write_text(json.dumps(file))
        run = CheckRun(adapter, "safe", tmp_path / "known.json", 0, CASES)
        return run.result(run.checks["COLL-11/rewards-combined"]).status

    file = {"format": 1, "known_failures": [{"check": "COLL-11/reward-pair"}]}
    losing = FAULTS["loses the margin"][1]
    assert status(file, losing) == "known failure"
    assert status(file | {"broad": True}, losing) == "failed"
    assert status({"format": 1, "known_failures": []}, losing) == "failed"


def test_a_function_with_nearly_the_right_name_is_named(cli, tmp_path):
    path = tmp_path / "near.py"
    path.write_text("from os.path import join as packs\ndef collate(examples): ...\ndef tidy(rows): ...\n")
    result = cli("check", path)
    assert result.code == 1
    assert "No check calls the adapter's collate. Did you mean collate_sft" in result.out
    assert result.out.count("No check calls") == 1
