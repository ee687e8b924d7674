"""Columns that a collator does not read, and batches of nothing."""

import datasets
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from batchspec import fast, reference
from batchspec.spec import InputError
from tests.helpers import outcome
from tests.strategies import exactly, preference_cases, quick_with, sft_cases

IDS = [5, 6, 7, 8]
MASKS = [
    {"loss_mask": [0, 0, 0, 1]},
    {"loss_mask": [0.0, 0.0, 0.0, 0.0]},
    {"is_answer": [False, False, True, True]},
    {"label": [-100, -100, 7, 8]},
    {"target_ids": [-100, 6, 7, 8]},
    {"loss_weights": [0.5, 1.0, 1.0, 2.0]},
    {"action_mask": [0, 1, 1]},
]
HARMLESS = [
    {"id": 0, "text": "a b", "tags": ["a", "b", "c", "d"]},
    {"token_type_ids": [0, 0, 0, 0]},
    {"token_type_ids": [0, 0, 1, 1], "special_tokens_mask": [1, 0, 0, 1], "word_ids": [0, 0, 1, 1]},
    {"loss_mask": [1, 1, 1, 1], "flags": [0, 0, 0, 0]},
    {"label": [0, 1], "scores": [0.0, 1.0, 0.5, 0.5], "position_ids": [3, 4, 5, 6]},
]


def ways_in(backend, example, **options):
    collator = backend.SFTCollator(0, return_tensors="np", **options)
    yield lambda: collator([example])
    yield lambda: collator.gather(backend.TokenStore.from_examples([example]), [0])
    yield lambda: collator.gather_rows(backend.TokenStore.from_examples([example]), [[(0, 0, 4)]])
    yield lambda: collator.screen([example])


@pytest.mark.parametrize("columns", MASKS, ids=str)
def test_a_mask_that_would_not_be_applied_is_refused(backend, columns):
    for call in ways_in(backend, {"input_ids": IDS, **columns}):
        with pytest.raises(InputError, match=f"COLL-20: the column {next(iter(columns))!r}"):
            call()


@pytest.mark.parametrize("columns", HARMLESS, ids=str)
def test_other_columns_do_no_harm(backend, columns):
    batches = [call() for call in ways_in(backend, {"input_ids": IDS, **columns})]
    assert np.array_equal(batches[0]["labels"], [IDS])


def test_a_mask_that_the_user_named_is_carried(backend):
    collator = backend.SFTCollator(0, extra_columns=["loss_mask"], return_tensors="np")
    assert np.array_equal(collator([{"input_ids": IDS, **MASKS[0]}])["loss_mask"], [[0, 0, 0, 1]])


def test_a_mask_counts_in_any_part_of_a_store_but_not_in_rows_that_are_filtered_out():
    plain, masked = {"input_ids": IDS}, {"input_ids": IDS, **MASKS[0]}
    collator, store = fast.SFTCollator(0), fast.TokenStore.from_examples
    for mixed in (store([plain, masked]), fast.TokenStore.concatenate([store([plain]), store([masked])])):
        with pytest.raises(InputError, match="COLL-20"):
            collator.gather(mixed, [0])
    rows = datasets.Dataset.from_list([masked, {"input_ids": IDS, "loss_mask": [1] * 4}])
    collator.gather(fast.TokenStore.from_arrow(rows.select([1, 1])), [0])


@pytest.mark.parametrize("stream", [False, True])
def test_pack_dataset_carries_a_mask_only_if_it_is_named(stream):
    rows = datasets.Dataset.from_list([{"input_ids": IDS, "prefix_group": 3, **MASKS[0]}])
    rows = rows.to_iterable_dataset() if stream else rows
    with pytest.raises(InputError, match="COLL-20"):
        list(fast.pack_dataset(rows, 8))
    [packed] = fast.pack_dataset(rows, 8, extra_columns=["loss_mask"])
    assert packed == {"input_ids": IDS, "seq_lengths": [4], **MASKS[0]}


@quick_with(100)
@given(sft_cases(), st.sampled_from(["position_ids", "loss_mask", "flags", "my_ids", "my_weight"]), st.data())
def test_the_back_ends_refuse_the_same_columns(case, name, data):
    examples, options = case
    values = st.sampled_from(data.draw(st.sampled_from([[0], [1], [0, 1], [0, 1, 2], [1, -100]])))
    for example in examples:
        example[name] = data.draw(exactly(values, len(example["input_ids"])))
        if name == "position_ids":
            example[name] = np.cumsum(example[name], dtype=int).tolist()
    expected = outcome(reference.SFTCollator(**options), "__call__", examples)
    assert outcome(fast.SFTCollator(**options), "__call__", examples) == expected
    store = fast.TokenStore.from_examples(examples)
    assert outcome(fast.SFTCollator(**options), "gather", store, range(len(store))) == expected


def test_positions_may_start_again_where_a_segment_begins(backend):
    example = {"input_ids": [1, 2, 3, 4, 5], "position_ids": [0, 1, 2, 0, 1]}
    collator = backend.SFTCollator(0, padding_free=True, return_tensors="np")
    assert list(collator([example | {"seq_lengths": [3, 2]}])["cu_seq_lens_q"]) == [0, 3, 5]
    for wrong in (example, example | {"seq_lengths": [2, 3]}):
        with pytest.raises(InputError, match="COLL-21: example 0 .* at token 3"):
            collator([wrong])


@quick_with(60)
@given(
    sft_cases().map(lambda case: ("SFTCollator", *case))
    | preference_cases().map(lambda case: ("PreferenceCollator", *case))
)
def test_no_work_makes_a_batch_with_no_target(case):
    kind, examples, options = case
    if isinstance(outcome(getattr(reference, kind)(**options), "__call__", examples)[0], type):
        return
    for method, nothing in (("gather", []), ("gather_rows", [[], []])):
        collator, store = getattr(fast, kind)(**options), fast.TokenStore.from_examples(examples)
        batch, ledger = actual = outcome(collator, method, store, nothing)
        assert actual == outcome(
            getattr(reference, kind)(**options), method, reference.TokenStore(examples), nothing
        )
        assert set(np.ravel(batch.get("labels", -100))) == {-100}
        assert not np.any(batch.get("completion_mask", 0))
        assert not np.any(batch.get("loss_weights", 0))
        assert ledger.documents_in == ledger.untrainable == 0


@pytest.mark.parametrize(
    "example",
    [{"input_ids": IDS, "example_weight": 2.0}, {"prompt_ids": [1], "chosen_ids": [2], "rejected_ids": [3]}],
)
def test_no_work_on_a_device(example):
    store = fast.TokenStore.from_examples([example])
    collator = fast.SFTCollator(0) if "input_ids" in example else fast.PreferenceCollator(0)
    for method, nothing in ((collator.gather, []), (collator.gather_rows, [[], []])):
        torch.testing.assert_close(method(store.to("cpu"), nothing), method(store, nothing))
