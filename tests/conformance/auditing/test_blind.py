import pytest

from tests.conformance.auditing.blind import DESIGNS, FAULTS


@pytest.mark.parametrize("sentence", FAULTS, ids=[case.__name__ for case in FAULTS.values()])
def test_a_fault_fails(sentence):
    found = FAULTS[sentence]()
    assert found.verdict == "failed", f"{sentence}:\n{found}"


@pytest.mark.parametrize("sentence", DESIGNS, ids=[case.__name__ for case in DESIGNS.values()])
def test_a_right_design_passes(sentence):
    found = DESIGNS[sentence]()
    assert found.ok, f"{sentence}:\n{found}"
