import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchspec import fast, reference
from batchspec.spec import InputError, OptionError
from tests.strategies import WIDE, packing_cases

CASES = packing_cases(st.integers(1, 24) | WIDE)


@given(CASES)
def test_fast_equals_reference(case):
    lengths, options = case
    actual, expected = fast.plan_packing(lengths, **options), reference.plan_packing(lengths, **options)
    assert actual.rows() == expected.rows()
    assert actual.ledger == expected.ledger


@pytest.mark.parametrize("strategy", ["bfd", "bfd_split", "wrapped"])
def test_fast_equals_reference_on_thousands_of_documents(strategy):
    lengths = np.random.default_rng(0).lognormal(4, 1, 4000).astype(int)
    assert fast.plan_packing(lengths, 300, strategy=strategy) == reference.plan_packing(
        lengths, 300, strategy=strategy
    )


@given(packing_cases())
def test_rows_are_bounded_and_every_token_is_kept_once_or_counted(backend, case):
    lengths, options = case
    plan = backend.plan_packing(lengths, **options)
    assert all(0 < sum(length for _, _, length in row) <= options["max_length"] for row in plan)
    kept = [(document, at) for row in plan for document, start, n in row for at in range(start, start + n)]
    assert len(set(kept)) == len(kept) == plan.ledger.tokens_out
    assert all(0 <= at < lengths[document] for document, at in kept)
    cuts = options["strategy"] not in ("bfd_split", "wrapped")
    lost = sum(max(0, length - options["max_length"]) for length in lengths) if cuts else 0
    assert sum(plan.ledger.dropped.values()) == lost == sum(lengths) - len(kept)


def test_offsets_are_64_bit(backend):
    plan = backend.plan_packing([2**40, 3], 2**26, truncation_mode="keep_end")
    assert plan.rows() == [[(0, 2**40 - 2**26, 2**26)], [(1, 0, 3)]]
    assert backend.plan_packing([2**32 + 1], 2**26, strategy="wrapped")[-1] == [(0, 2**32, 1)]


@given(packing_cases(), st.slices(12))
def test_a_plan_reads_like_its_rows(case, part):
    plan = fast.plan_packing(case[0], **case[1])
    rows = plan.rows()
    assert list(plan) == rows == [plan[index] for index in range(-len(plan), 0)]
    assert plan[part] == rows[part]
    assert plan != [*rows, []]


@pytest.mark.parametrize(
    "make", [tuple, iter, pa.array, lambda x: pa.chunked_array([x[:1], x[1:]]), lambda x: np.array(x, ">u2")]
)
def test_lengths_may_be_any_integers(make):
    assert fast.plan_packing(make([3, 1, 2]), np.int32(4)).rows() == [[(0, 0, 3), (1, 0, 1)], [(2, 0, 2)]]


@pytest.mark.parametrize(
    ("lengths", "message"),
    [
        ([1, -2], "document 1 has length -2"),
        (np.array([1, -2]), "document 1 has length"),
        ([1, 2.5], "document 1 has length 2.5"),
        (np.array([1.5]), "document 0 has length"),
        ([1, None], "document 1 has length None"),
        ([True], "document 0 has length True"),
        ([[1, 2]], "document 0 has length"),
        (5, "flat sequence"),
        ([2**62, 1], "more than 2\\^62"),
        ([2**70], "more than 2\\^62"),
        (np.array([2**63], np.uint64), "more than 2\\^62"),
    ],
)
def test_bad_lengths(backend, lengths, message):
    with pytest.raises(InputError, match=message):
        backend.plan_packing(lengths, 4)


def test_null_lengths_in_arrow():
    with pytest.raises(InputError, match="document 1 has length None"):
        fast.plan_packing(pa.array([1, None]), 4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_length": 0}, "from 1 to 67108864"),
        ({"max_length": 10**15}, "from 1 to 67108864"),
        ({"max_length": 4.0}, "max_length=4.0"),
        ({"max_length": None}, "max_length=None"),
        ({"strategy": "bfd-split"}, "Did you mean 'bfd_split'"),
        ({"truncation_mode": "end"}, "Did you mean 'keep_end'"),
        ({"window": 0}, "window=0 is not allowed. Use an integer of 1 or more"),
    ],
)
def test_bad_options(backend, options, message):
    with pytest.raises(OptionError, match=message):
        backend.plan_packing([1], **{"max_length": 4, **options})
