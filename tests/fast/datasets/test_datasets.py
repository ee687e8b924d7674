import pickle
import warnings

import datasets
import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from batchspec import fast
from batchspec.spec import BatchSpecWarning, InputError, OptionError
from tests.helpers import numbered
from tests.strategies import quick_with

STRATEGIES = ["bfd", "bfd_split", "wrapped"]


def make(lengths):
    ids = numbered(lengths)
    return datasets.Dataset.from_dict({"input_ids": ids, "score": [[i / 2 for i in row] for row in ids]})


@quick_with(40)
@given(
    st.lists(st.integers(1, 30), min_size=1, max_size=40),
    st.integers(1, 20),
    st.sampled_from(STRATEGIES),
    st.none() | st.integers(1, 20),
)
def test_the_same_rows_as_trl(lengths, max_length, strategy, window):
    trl = pytest.importorskip("trl")
    arguments = make(lengths), max_length, strategy, {"batch_size": window}
    ours, theirs = fast.pack_dataset(*arguments), trl.pack_dataset(*arguments)
    assert ours.to_dict() == theirs.to_dict()
    assert ours.features == theirs.features


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_stream_equals_trl_at_their_default_window(strategy):
    trl = pytest.importorskip("trl")
    table = make(np.random.default_rng(0).integers(0, 40, 2500).tolist())
    stream = table.to_iterable_dataset()
    plain = datasets.IterableDataset.from_generator(lambda: iter(stream))  # It does not know its features.
    expected = list(trl.pack_dataset(table, 32, strategy))
    for source in (stream, plain):
        packed = fast.pack_dataset(source, 32, strategy)
        assert packed.ledger.tokens_in == 0
        for _ in range(2):
            assert list(packed) == expected
            assert packed.ledger.documents_in == 2500
            assert packed.ledger.tokens_out == sum(len(row["input_ids"]) for row in expected)


def test_a_stream_keeps_its_format_pickles_and_warns_once():
    stream = make([5, 5, 5]).to_iterable_dataset().with_format("torch")
    packed = fast.pack_dataset(stream, 4, map_kwargs={"batch_size": 1})
    assert packed.column_names == ["input_ids", "score", "seq_lengths"]
    with pytest.warns(BatchSpecWarning) as caught:
        rows = list(packed)
    assert len(caught) == 1
    assert isinstance(rows[0]["seq_lengths"], torch.Tensor)
    assert len(list(pickle.loads(pickle.dumps(packed)))) == 3


@pytest.mark.parametrize("workers", [1, 2])
def test_workers_do_not_change_the_rows(workers):
    packed = fast.pack_dataset(make([3, 3, 1, 1]), 4, map_kwargs={"num_proc": workers, "desc": "Packing"})
    assert packed["input_ids"][:] == [[1, 2, 3, 7], [4, 5, 6, 8]]


def test_dicts_have_a_ledger_and_one_warning():
    splits = datasets.DatasetDict(train=make([5, 2]), test=make([6]))
    with pytest.warns(BatchSpecWarning, match="cut 3 tokens from 2 documents") as caught:
        packed = fast.pack_dataset(splits, 4)
    assert [warning.filename for warning in caught] == [__file__]
    assert isinstance(packed, datasets.DatasetDict)
    assert (packed.ledger.dropped, packed["test"].ledger.dropped) == ({"truncated": 3}, {"truncated": 2})
    streams = datasets.IterableDatasetDict(train=splits["train"].to_iterable_dataset())
    assert list(fast.pack_dataset(streams, 4)["train"]) == list(packed["train"])


def test_no_warning_when_nothing_is_cut():
    with warnings.catch_warnings(action="error"):
        assert fast.pack_dataset(make([9]), 4, "bfd_split").ledger.dropped == {}


def test_the_format_is_kept():
    source = make([2, 1]).with_format("torch", columns=["input_ids"], dtype=torch.int32)
    row = fast.pack_dataset(source, 4)[0]
    assert {name: value.dtype for name, value in row.items()} == dict.fromkeys(
        ["input_ids", "seq_lengths"], torch.int32
    )
    assert source.format["columns"] == ["input_ids"]
    assert isinstance(fast.pack_dataset(make([2]).with_format("numpy"), 4)[0]["seq_lengths"], np.ndarray)


def test_selected_rows_with_a_column_added_after():
    source = make([1, 2, 3]).select([2, 0]).add_column("completion_mask", [[1, 0, 1], [0]])
    assert fast.pack_dataset(source, 4)["completion_mask"][:] == [[1, 0, 1, 0]]


def test_shuffled_rows_and_a_broken_row_that_was_filtered_out():
    source = make(list(range(20))).shuffle(seed=0)
    assert fast.pack_dataset(source, 9).to_dict() == fast.pack_dataset(source.flatten_indices(), 9).to_dict()
    broken = datasets.Dataset.from_dict({"input_ids": [[1], None, [2]]}).select([2, 0])
    assert fast.pack_dataset(broken, 4)["input_ids"][:] == [[2, 1]]


def test_list_beside_large_list():
    table = pa.table(
        {"input_ids": [[1], [2]], "completion_mask": pa.array([[0], [1]], pa.large_list(pa.int8()))}
    )
    assert fast.pack_dataset(datasets.Dataset(table), 4)[0]["completion_mask"] == [0, 1]


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("documents", [[[], []], []])
def test_no_tokens_give_no_rows(documents, strategy):
    assert len(fast.pack_dataset(datasets.Dataset.from_dict({"input_ids": documents}), 4, strategy)) == 0


def test_wrapped_writes_boundaries_only_when_asked():
    assert "seq_lengths" not in fast.pack_dataset(make([3, 3]), 4, "wrapped").column_names
    packed = fast.pack_dataset(make([3, 3]), 4, "wrapped", write_seq_lengths=True)
    assert packed["seq_lengths"][:] == [[3, 1], [2]]


def test_more_than_two_to_the_31_tokens():
    values = pa.array(np.arange(2**24, dtype=np.uint8))
    chunk = pa.ListArray.from_arrays(np.arange(0, 2**24 + 1, 2**12, dtype=np.int32), values)
    table = pa.table({"input_ids": pa.chunked_array([chunk] * 129)})
    packed = fast.pack_dataset(datasets.Dataset(table, fingerprint="large"), 2**13)
    assert packed.ledger.tokens_out == 2**31 + 2**24
    assert packed[-1] == {"input_ids": list(range(256)) * 32, "seq_lengths": [2**12, 2**12]}


def test_a_cache_file_and_removed_columns(tmp_path):
    path = str(tmp_path / "packed.arrow")
    packed = fast.pack_dataset(
        make([3, 1]), 4, map_kwargs={"cache_file_name": path, "remove_columns": "score"}
    )
    assert packed.cache_files == [{"filename": path}]
    assert packed.to_dict() == {"input_ids": [[1, 2, 3, 4]], "seq_lengths": [[3, 1]]}


def test_the_fingerprint_follows_the_data_and_the_options():
    source = make([3, 1])
    runs = [(source, 4), (source, 4), (source, 5), (source, 4, "wrapped"), (make([2, 2]), 4)]
    prints = [fast.pack_dataset(*arguments)._fingerprint for arguments in runs]
    assert prints[0] == prints[1]
    assert len(set(prints)) == 4


def test_refusals():
    packed = fast.pack_dataset(make([1, 1]), 4)
    for again in (packed, packed.to_iterable_dataset()):
        with pytest.raises(InputError, match="PACK-13"):
            fast.pack_dataset(again, 4)
    with pytest.raises(InputError, match="has 'a' as its 'text'"):
        fast.pack_dataset(make([1]).add_column("text", ["a"]), 4)
    with pytest.raises(InputError, match="not list"):
        fast.pack_dataset([[1]], 4)
    with pytest.raises(OptionError, match="drop_last_batch"):
        fast.pack_dataset(make([1]), 4, map_kwargs={"drop_last_batch": True})
    with pytest.raises(OptionError, match="max_length=-1"):
        fast.pack_dataset(make([1]), -1, "wrapped")
