import pytest

from batchspec import conformance
from batchspec.conformance.catalog import checks
from batchspec.conformance.runner import CASES, CheckRun
from batchspec.spec import rules
from tests.conformance import others, planted_mixing  # noqa: F401 (it plants its faults)
from tests.conformance.planted_plans import FAULTS
from tests.conformance.trainers.libraries import LIBRARIES, SCRIPTS
from tests.conformance.trainers.page import PAGE, fault_heading, paragraph


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught_under_its_rule(name):
    rule, adapter = FAULTS[name]
    run = CheckRun(adapter, "safe", None, 0, CASES)
    results = (run.result(check) for check in run.checks.values() if check.rule == rule)
    failure = next(result for result in results if result.status in ("failed", "harmless"))
    assert "the adapter raised" not in failure.message or "crash" in name or name == "adds arrays"
    with pytest.raises(AssertionError, match=rule):
        exec(failure.snippet, {"adapter": adapter})


def test_every_rule_has_a_check_and_a_planted_fault():
    assert {check.rule for check in checks("safe").values()} == set(rules())
    assert {rule for rule, _ in FAULTS.values()} == set(rules())
    assert checks("safe").keys() < checks("exact").keys()


@pytest.mark.parametrize("level", ["safe", "exact"])
@pytest.mark.parametrize("name", ["reference", "fast"])
def test_our_back_ends_pass_every_check(name, level):
    assert [
        str(result) for result in conformance.check(name, level=level).results if result.status != "passed"
    ] == []


@pytest.mark.parametrize("adapter", [others.FirstFit, others.NumpySampler])
def test_other_right_implementations_are_safe_but_not_exact(adapter):
    for seed in range(3):
        report = conformance.check(adapter, seed=seed)
        assert list(map(str, report.failures)) == []
        assert sum(result.status == "passed" for result in report.results) > 15
    differing = [
        own
        for own in conformance.check(adapter, level="exact").failures
        if "not the contract's" in own.message
    ]
    assert differing


def test_it_finds_trls_faults_and_gives_the_same_verdict_again():
    report = conformance.check("trl")
    assert LIBRARIES["trl"].surprises(report.to_dict()["results"]) == []
    results = {result.check: result for result in report.results}
    wide, floats = results["TRUNC-2/pairs-cut-and-multiple"], results["COLL-12/empty-examples"]
    assert len(wide.actual[0]) > wide.case["options"]["max_length"]
    assert len(wide.case["input"]) == 1
    assert "float32" in floats.message
    assert (results["PACK-5/bfd-keep-end"].status, results["PACK-2/bfd"].status) == (
        "not supported",
        "passed",
    )
    assert conformance.check("trl") == report


def test_it_finds_the_published_faults_of_transformers_and_no_others():
    library, results = LIBRARIES["transformers"], conformance.check("transformers").to_dict()["results"]
    assert library.surprises(results) == []
    assert len(library.surprises([])) == len(library.faults) > 0
    unknown = {"check": "COLL-2/labels", "status": "failed", "message": "a new failure"}
    assert library.surprises([*results, unknown]) == ["no fault explains COLL-2/labels: a new failure"]


@pytest.mark.parametrize("name", LIBRARIES)
def test_the_results_page_has_every_fault_of_a_profile(name):
    page = PAGE.read_text("utf-8")
    for fault in LIBRARIES[name].faults:
        assert (SCRIPTS / name / fault.script).is_file()
        assert f"{fault_heading(LIBRARIES[name], fault)}\n\n{paragraph(fault.text)}" in page, (
            "run: nox -s trainers"
        )


def test_failures_are_shrunk():
    def failing(name, check):
        run = CheckRun(FAULTS[name][1], "safe", None, 0, CASES)
        return run.result(run.checks[check]).case

    assert failing("one token too many", "PACK-1/bfd") == {"input": [[1, 2]], "options": {"max_length": 1}}
    assert len(failing("loses all after 2,000 documents", "PACK-2/thousands")["input"]) == 2001
