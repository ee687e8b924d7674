import pickle

import pytest

from batchspec.spec import InputError, Ledger, MissingExtraError
from batchspec.spec.errors import require


def test_ledgers_add_up():
    first = Ledger(tokens_in=5, tokens_out=3, dropped={"truncated": 2, "tail": 0}, padding=1)
    second = Ledger(tokens_in=4, tokens_out=1, dropped={"truncated": 1, "tail": 2}, documents_in=2)
    assert first.dropped == {"truncated": 2}
    assert first + second == Ledger(
        tokens_in=9, tokens_out=4, dropped={"truncated": 3, "tail": 2}, padding=1, documents_in=2
    )
    assert (first.fill, Ledger().fill) == (0.75, 0.0)
    assert Ledger(**first.to_dict()) == first


def test_a_ledger_must_balance():
    with pytest.raises(AssertionError, match="does not balance"):
        Ledger(tokens_in=2, tokens_out=1)


def test_errors_cross_processes_whole():
    error = pickle.loads(pickle.dumps(InputError("bad", "PACK-12")))
    assert (str(error), error.rule) == ("PACK-12: bad", "PACK-12")
    assert isinstance(error, ValueError)


def test_a_missing_extra_is_named():
    with pytest.raises(MissingExtraError, match=r'pip install "\.\[plot\]"'):
        require("not_installed.pyplot", "plot")
