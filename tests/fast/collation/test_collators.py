"""The text collators: fast against the reference, and properties that lean on neither."""

import copy
import pickle
import tracemalloc
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from batchspec import fast, reference
from batchspec.spec import BatchSpecError, BatchSpecWarning, InputError, Ledger
from batchspec.spec.options.checks import as_python
from tests.helpers import numbered, outcome
from tests.strategies import piece_rows, preference_cases, sft_cases

X = -100
CASES = st.tuples(st.just("SFTCollator"), sft_cases()) | st.tuples(
    st.just("PreferenceCollator"), preference_cases()
)
INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64", ">i4"]


def contain(draw, values):
    """The values in any container that holds them."""
    if not isinstance(values, list):
        return draw(st.sampled_from([values, np.array(values)]))
    exact = np.array(values)
    forms = [values, tuple(values), exact, torch.from_numpy(exact), np.repeat(exact, 2, axis=0)[::2]]
    if exact.dtype.kind == "i":
        forms += [exact.astype(dtype) for dtype in INTEGERS if exact.astype(dtype).tolist() == values]
    return forms[draw(st.integers(0, len(forms) - 1))]


@given(CASES, st.sampled_from(["pt", "np"]), st.data())
def test_fast_equals_reference_and_leaves_its_input(case, tensors, data):
    kind, (examples, options) = case
    given_examples = [{key: contain(data.draw, value) for key, value in each.items()} for each in examples]
    before = copy.deepcopy(examples)
    expected = outcome(getattr(reference, kind)(**options), "__call__", examples)
    assert (
        outcome(getattr(fast, kind)(**options, return_tensors=tensors), "__call__", given_examples)
        == expected
    )
    assert outcome(getattr(reference, kind)(**options), "__call__", given_examples) == expected
    assert examples == before
    for mine, original in zip(given_examples, before):
        assert {key: np.asarray(value).tolist() for key, value in mine.items()} == original


def chunked_store(draw, examples):
    table = pa.Table.from_pylist([examples[-1], *examples])
    cut = draw(st.integers(1, len(table)))
    return fast.TokenStore.from_arrow(pa.concat_tables([table[1:cut], table[cut:]]))


@given(CASES, st.data())
def test_gather_equals_reference(case, data):
    kind, (examples, options) = case
    indices = data.draw(st.lists(st.integers(0, len(examples) - 1), min_size=1, max_size=4))
    plain = reference.TokenStore.from_examples(examples)
    expected = outcome(getattr(reference, kind)(**options), "gather", plain, indices)
    for store in (fast.TokenStore.from_examples(examples), chunked_store(data.draw, examples)):
        assert outcome(getattr(fast, kind)(**options), "gather", store, indices) == expected
        assert store.lengths.tolist() == plain.lengths


@given(CASES, st.data())
def test_gather_rows_equals_reference(case, data):
    kind, (examples, options) = case
    plain = reference.TokenStore.from_examples(examples)
    rows = data.draw(piece_rows(plain.lengths))
    actual = outcome(getattr(fast, kind)(**options), "gather_rows", chunked_store(data.draw, examples), rows)
    assert actual == outcome(getattr(reference, kind)(**options), "gather_rows", plain, rows)


@given(CASES, st.sampled_from(["keep", "drop", "error"]))
def test_screen_equals_reference_and_what_it_keeps_collates(case, policy):
    kind, (examples, options) = case

    def screen(backend):
        try:
            return getattr(backend, kind)(**options).screen(examples, untrainable=policy)
        except BatchSpecError as error:
            return None, str(error)

    kept, ledger = screen(fast)
    assert (kept, ledger) == screen(reference)
    if kept and policy == "drop":
        strict = getattr(fast, kind)(
            **{**options, "untrainable": "error", "padding_free": "label" not in examples[0]}
        )
        strict(kept)
        assert strict.ledger.tokens_out == ledger.tokens_out


@given(CASES, st.data())
def test_the_same_inputs_are_refused(case, data):
    kind, (examples, options) = case
    example = data.draw(st.sampled_from(examples))
    key = data.draw(st.sampled_from(sorted(example)))
    bad = data.draw(st.sampled_from([None, -1, -100, 2, 1.5, "a", 2**63, [1]]))
    if isinstance(example[key], list) and example[key] and data.draw(st.booleans()):
        example[key][data.draw(st.integers(0, len(example[key]) - 1))] = bad
    else:
        example[key] = bad
    actual, expected = (
        outcome(getattr(side, kind)(**options), "__call__", examples) for side in (fast, reference)
    )
    assert actual == expected or actual[0] == expected[0] == InputError


@given(CASES)
def test_no_row_is_wider_than_max_length(backend, case):
    kind, (examples, options) = case
    batch, *_ = outcome(getattr(backend, kind)(**options), "__call__", examples)
    if isinstance(batch, dict):
        bound = options["max_length"] or 100
        [width] = {len(row) for key in ("input_ids", *options["extra_columns"]) for row in batch[key]}
        assert width % (options["pad_to_multiple_of"] or 1) == 0
        if options.get("padding_free") or options.get("share_prompt"):
            assert all(end - start <= bound for start, end in pairwise(batch.get("cu_seq_lens_q", ())))
            assert max(batch["position_ids"][0]) < bound
        else:
            assert width <= bound


@given(sft_cases(keys=["seq_lengths"]))
def test_all_columns_agree_and_the_chosen_end_is_kept(backend, case):
    examples, options = case
    for example, ids in zip(examples, numbered([len(example["input_ids"]) for example in examples])):
        example |= {"input_ids": ids, "labels": [i + 1000 for i in ids], "kind": [-i for i in ids]}
        example["completion_mask"] = [i % 2 for i in ids]
        example.pop("weight", None)
    options |= {"pad_token_id": 0, "extra_columns": ["kind"], "untrainable": "keep"}
    batch, ledger = outcome(backend.SFTCollator(**options), "__call__", examples)
    ids = np.array(batch["input_ids"])
    inside = np.array(batch.get("position_ids", 1)) > 0
    assert batch["kind"] == (-ids).tolist()
    assert batch["labels"] == np.where((ids % 2 == 1) & inside, ids + 1000, X).tolist()
    most = options["max_length"] or 100
    window = slice(most) if options["truncation_mode"] == "keep_start" else slice(-most, None)
    assert ids[ids > 0].tolist() == [i for example in examples for i in example["input_ids"][window]]
    assert (ledger.tokens_out, ledger.padding) == ((ids > 0).sum(), (ids == 0).sum())


def test_screen_keeps_the_container_and_adds_up_what_it_drops(backend):
    cut = {"input_ids": [9, 9, 9], "image_spans": [[0, 3]]}
    examples = [{"input_ids": [1, 2], "image_spans": []}, cut, cut]
    collator = backend.SFTCollator(0, max_length=2)
    for data in (examples, backend.TokenStore.from_arrow(pa.Table.from_pylist(examples))):
        kept, ledger = collator.screen(data)
        assert (type(kept), list(kept)) == (type(data), examples[:1])
        assert (ledger.tokens_out, ledger.dropped) == (2, {"image_cut": 6})
    assert collator.screen([]) == ([], Ledger())


def test_numbers_past_float32_become_infinite(backend):
    examples = [{"chosen_ids": [1], "rejected_ids": [2], "margin": margin} for margin in (1e39, -1e39)]
    assert as_python(backend.PreferenceCollator(0)(examples)["margin"]) == [np.inf, -np.inf]


def test_an_integer_column_keeps_its_padding_exactly(backend):
    collator = backend.SFTCollator(0, pad_to_multiple_of=2, extra_columns={"kind": 2**40 + 1})
    assert as_python(collator([{"input_ids": [1], "kind": [1]}])["kind"]) == [[1, 2**40 + 1]]


def test_a_segment_multiple_of_one_pads_nothing(backend):
    batch = backend.SFTCollator(0, segment_multiple=1)([{"input_ids": [1, 2, 3], "seq_lengths": [2, 1]}])
    assert as_python(batch["cu_seq_lens_unpadded"]) == as_python(batch["cu_seq_lens_q"]) == [0, 2, 3]


def test_narrow_arrays_get_whole_labels(backend):
    examples = [{"input_ids": np.array(ids, np.uint16)} for ids in ([5, 6, 7], [8])]
    assert as_python(backend.SFTCollator(0)(examples)["labels"]) == [[5, 6, 7], [8, X, X]]


@pytest.mark.parametrize("make", [np.array, torch.tensor])
def test_arrays_are_joined_not_added(backend, make):
    pair = {"prompt_ids": make([1, 2]), "chosen_ids": make([30, 40]), "rejected_ids": make([5, 6])}
    assert as_python(backend.PreferenceCollator(0)([pair])["input_ids"][0]) == [1, 2, 30, 40]


def test_boolean_masks_and_keys_that_are_none(backend):
    masks = [[False, True], np.array([False, True]), torch.tensor([False, True])]
    examples = [{"input_ids": range(1, 3), "completion_mask": mask, "labels": None} for mask in masks]
    collator = backend.SFTCollator(0)
    for batch in collator(examples), collator.gather(backend.TokenStore.from_examples(examples), range(3)):
        assert as_python(batch["labels"]) == [[X, 2]] * 3


@pytest.mark.parametrize("make", [list, tuple, np.array])
@pytest.mark.parametrize("mode", ["keep_start", "keep_end"])
def test_memory_follows_the_output(make, mode):
    collator = fast.SFTCollator(0, max_length=16, truncation_mode=mode, return_tensors="np")
    examples = [{"input_ids": make([1] * 10**6)}]
    collator(examples)
    tracemalloc.start()
    collator(examples)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20_000


def test_one_warning_and_a_running_ledger(backend):
    collator = backend.SFTCollator(0, max_length=2)
    with pytest.warns(BatchSpecWarning, match="example 1 is untrainable") as caught:
        for _ in range(3):
            collator([{"input_ids": [1, 2, 3]}, {"input_ids": [4]}])
    assert len(caught) == 1
    assert (collator.ledger.untrainable, collator.ledger.dropped) == (3, {"truncated": 3})
    twin = pickle.loads(pickle.dumps(collator))
    twin([{"input_ids": [1, 2]}])
    assert (collator.ledger.documents_in, twin.ledger.documents_in) == (6, 7)


def test_the_warning_points_at_the_caller(backend):
    with pytest.warns(BatchSpecWarning) as caught:
        backend.SFTCollator(0)([{"input_ids": [4]}])
    assert caught[0].filename == __file__


GOOD = {"input_ids": [1, 2]}


@pytest.mark.parametrize(
    ("examples", "message"),
    [
        ([], "no examples"),
        ([GOOD, [1, 2]], r"example 1 is \[1, 2\]"),
        ([{"tokens": [1]}], "no column 'input_ids'. The columns present are: 'tokens'"),
        ([GOOD, {"input_ids": [3, -4]}], "example 1 has -4 at position 1 of 'input_ids'"),
        ([GOOD, {"input_ids": [3, None]}], "example 1 has a null at position 1"),
        ([{"input_ids": np.array([1.0])}], "example 0 has 1.0 at position 0"),
        ([{"input_ids": "ab"}], "example 0 has 'ab' as its 'input_ids'"),
        ([{**GOOD, "labels": [1, -1]}], "has -1 at position 1 of 'labels'"),
        ([{**GOOD, "labels": [1]}], "example 0 has 2 values in 'input_ids' but 1 in 'labels'"),
        ([{**GOOD, "completion_mask": [0, 2]}], "A mask holds the integers 0 and 1"),
        ([GOOD, {**GOOD, "labels": [1, 2]}], "example 1 has 'labels' but example 0 does not"),
        ([{"input_ids": [1, 2, 3], "attention_mask": [1, 0, 1]}], "example 0 has an attention_mask with a 0"),
        ([{**GOOD, "seq_lengths": [3, -1]}], r"example 0 has seq_lengths \[3, -1\]"),
        ([{**GOOD, "image_spans": [[0, 2], [1, 2]]}], "example 0 has image_spans"),
        ([{"input_ids": [1, 9, 9, 9, 9, 2], "image_spans": [[1, 5]]}], "example 0 .* at least 5"),
    ],
)
def test_bad_examples(backend, examples, message):
    collator = backend.SFTCollator(0, max_length=3)
    with pytest.raises(InputError, match=message):
        collator(examples)
    if examples and isinstance(examples[-1], dict) and "'ab'" not in message:
        with pytest.raises(InputError, match=message):
            collator.gather(backend.TokenStore.from_examples(examples), range(len(examples)))
    assert collator.ledger.documents_in == 0


@pytest.mark.parametrize("indices", [[1], [-1], [0.0], [[0]], [0, None]])
def test_bad_indices(backend, indices):
    with pytest.raises(InputError, match="not an index of the store, which has 1 examples"):
        backend.SFTCollator(0).gather(backend.TokenStore.from_examples([GOOD]), indices)
