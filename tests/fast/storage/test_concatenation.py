import pickle

import datasets
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchspec import data, fast, reference
from batchspec.spec import InputError, OptionError
from tests.data.files import mapped_from

TYPES = [pa.uint8(), pa.uint16(), pa.int32(), pa.int64()]
IMPLIED = {
    "labels": lambda ids: ids,
    "completion_mask": lambda ids: [1] * len(ids),
    "attention_mask": lambda ids: [1] * len(ids),
    "example_weight": lambda ids: 1.0,
}
GIVEN = {
    "labels": lambda ids: [-100, *ids[1:]],
    "completion_mask": lambda ids: [token % 2 for token in ids],
    "attention_mask": lambda ids: [1] * (len(ids) - 1) + [0],
    "example_weight": lambda ids: len(ids) / 2,
}


@st.composite
def parts(draw):
    """A store, shuffled or not, and its examples."""
    documents = draw(st.lists(st.lists(st.integers(0, 255), min_size=2, max_size=6), min_size=1, max_size=4))
    columns = {"input_ids": pa.array(documents, pa.list_(draw(st.sampled_from(TYPES))))}
    columns |= {
        name: pa.array(map(GIVEN[name], documents)) for name in draw(st.sets(st.sampled_from(list(GIVEN))))
    }
    table, order = pa.table(columns), draw(st.permutations(range(len(documents))))
    return fast.TokenStore.from_arrow(table).take_examples(np.array(order)), table.take(order).to_pylist()


def as_lists(batch):
    return {key: value.tolist() if hasattr(value, "tolist") else value for key, value in batch.items()}


@settings(max_examples=settings().max_examples // 4)
@given(st.lists(parts(), min_size=1, max_size=3), st.data())
def test_it_gives_the_batches_of_its_examples(drawn, more):
    store = fast.TokenStore.concatenate([part for part, _ in drawn])
    examples = [example for _, listed in drawn for example in listed]
    names = {name for example in examples for name in example} - {"input_ids"}
    examples = [
        {name: IMPLIED[name](example["input_ids"]) for name in names} | example for example in examples
    ]
    assert [store[index] for index in range(len(store))] == examples

    indices = more.draw(st.lists(st.integers(0, len(store) - 1), min_size=1, max_size=5))
    options = {"padding_free": more.draw(st.booleans()), "untrainable": "keep"}
    expected = as_lists(reference.SFTCollator(0, **options)([examples[index] for index in indices]))
    collator = fast.SFTCollator(0, **options)
    nested = fast.TokenStore.concatenate([store, store]).take_examples(np.arange(len(store), 2 * len(store)))
    for variant in (store, pickle.loads(pickle.dumps(nested)), store.to("cpu", fused=False)):
        assert as_lists(collator.gather(variant, indices)) == expected


def test_mapped_files_stay_mapped(tmp_path):
    np.array([1, 2, 9, 3, 9], np.uint16).tofile(tmp_path / "a.bin")
    datasets.Dataset.from_dict({"input_ids": [[70_000, 5]] * 5000}).save_to_disk(tmp_path / "b")
    first = data.read(tmp_path / "a.bin", token_type="uint16", separator_id=9)
    second = fast.TokenStore.from_arrow(datasets.load_from_disk(tmp_path / "b"))
    store = fast.TokenStore.concatenate({"a": first, "b": second})
    assert store.lengths[:3].tolist() == [3, 2, 2]
    assert len(pickle.dumps(store)) < 5000
    assert mapped_from(store) == {str(tmp_path / "a.bin"), *map(str, tmp_path.glob("b/*.arrow"))}
    assert fast.SFTCollator(0).gather(store, [0, 2])["input_ids"].tolist() == [[1, 2, 9], [70_000, 5, 0]]


def test_a_null_is_found_among_other_types():
    narrow = fast.TokenStore.from_arrow(
        pa.table({"input_ids": pa.array([[1, 2], [3, None]], pa.list_(pa.int8()))})
    )
    store = fast.TokenStore.concatenate([fast.TokenStore.from_examples([{"input_ids": [4, 5]}]), narrow])
    assert fast.SFTCollator(0).gather(store, [1])["input_ids"].tolist() == [[1, 2]]
    with pytest.raises(InputError, match="2.*position 1"):
        fast.SFTCollator(0).gather(store, [2])


def test_a_column_with_no_meaning_when_absent_must_be_in_all():
    stores = [
        fast.TokenStore.from_examples([{"input_ids": [1, 2]} | more]) for more in ({}, {"kind": [0, 2]})
    ]
    store = fast.TokenStore.concatenate(stores)
    assert fast.SFTCollator(0).gather(store, [0, 1])["input_ids"].shape == (2, 2)
    with pytest.raises(InputError, match="kind"):
        fast.SFTCollator(0, extra_columns={"kind": 0}).gather(store, [0])


def test_what_is_no_store_is_refused():
    store = fast.TokenStore.from_examples([{"input_ids": [1, 2]}])
    for stores, words in (([], "one or more"), (store, "one or more"), ([store, [1]], "store 1 is a list")):
        with pytest.raises(InputError, match=words):
            fast.TokenStore.concatenate(stores)
    with pytest.raises(InputError, match="on a device"):
        fast.TokenStore.concatenate([store.to("cpu", fused=False)])


def test_a_feed_takes_the_stores_by_name():
    stores = {
        name: fast.TokenStore.from_examples({"input_ids": [token] * length} for length in range(2, 9))
        for name, token in (("a", 1), ("b", 2))
    }
    lengths = {name: store.lengths for name, store in stores.items()}
    sampler, collator = fast.MixedSampler(lengths, {"a": 3, "b": 1}, 8, 2, steps=9), fast.SFTCollator(0)
    feed, seen = fast.Feed(dict(reversed(stores.items())), sampler, collator), np.zeros(3, int)
    for step in feed:
        seen += np.bincount(step.batches[0]["input_ids"].flatten(), minlength=3)
        assert [usage.tokens for usage in feed.usage().values()] == seen[1:].tolist()
    with pytest.raises(InputError, match="same names"):
        fast.Feed({"a": stores["a"]}, sampler, collator)
    with pytest.raises(InputError, match="the store 'b' has 5 tokens"):
        fast.Feed(stores | {"b": stores["b"].take_examples(np.arange(2))}, sampler, collator)
    with pytest.raises(OptionError, match="no sources"):
        fast.Feed(stores, fast.PackedSampler(lengths["a"], 8, 2), collator)
