"""A store that locates only a batch's documents gives the batches of one that holds them all."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchspec import data, fast
from batchspec.data.jobs.job import Running
from batchspec.data.jobs.tokenize import write_store
from batchspec.data.readers.corpus import ReadOptions
from batchspec.spec import InputError
from tests.helpers import write_jsonl


def stored(folder, rows, **options):
    write_store(
        write_jsonl(folder / "in.jsonl", rows), folder / "out", ReadOptions(**options), Running(), 400, False
    )
    store = data.read(folder / "out")
    assert len(store.shard_sizes) > 1
    return store


def listed(batch):
    return {key: np.asarray(value).tolist() for key, value in batch.items()}


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    """Pairs of a sharded store and its like in memory."""
    random = np.random.default_rng(0)
    plain = [{"input_ids": random.integers(0, 99, length).tolist()} for length in random.integers(1, 12, 40)]
    masked = [
        row | {"completion_mask": [at % 2 for at in row["input_ids"]], "example_weight": number / 4}
        for number, row in enumerate(plain)
    ]
    first, second = (stored(tmp_path_factory.mktemp("store"), rows) for rows in (plain, masked))
    whole = fast.TokenStore.from_examples
    joined = fast.TokenStore.concatenate([first, whole(masked[:5]), second])
    like = fast.TokenStore.concatenate([whole(plain), whole(masked[:5]), whole(masked)])
    some = random.permutation(40)[:30]
    return [
        (second, whole(masked)),
        (second.take_examples(some), whole(masked).take_examples(some)),
        (joined, like),
        (joined.take_examples(some * 2), like.take_examples(some * 2)),
    ]


@settings(max_examples=60)
@given(st.data(), st.booleans())
def test_batches_are_equal(stores, draws, padding_free):
    store, like = draws.draw(st.sampled_from(stores))
    documents = st.lists(st.integers(0, len(like) - 1), max_size=5)
    rows = [
        [
            (
                document,
                start := draws.draw(st.integers(0, like.lengths[document] - 1)),
                like.lengths[document] - start,
            )
            for document in row
        ]
        for row in draws.draw(st.lists(documents, min_size=1, max_size=3))
    ]
    indices = draws.draw(documents)
    ours, theirs = (fast.SFTCollator(0, padding_free=padding_free, return_tensors="np") for _ in range(2))
    assert listed(ours.gather_rows(store, rows)) == listed(theirs.gather_rows(like, rows))
    assert listed(ours.gather(store, indices)) == listed(theirs.gather(like, indices))
    assert ours.ledger == theirs.ledger


def test_whole_stores_and_devices_agree(stores):
    collator = fast.SFTCollator(0)
    for store, like in stores:
        assert store.lengths.tolist() == like.lengths.tolist()
        assert (store.total_tokens, store.shard_sizes.sum()) == (like.total_tokens, len(like))
        assert list(store) == list(like)
        assert list(collator.screen(store)[0]) == list(collator.screen(like)[0])
        expected = listed(collator.gather(like, [20, 3, 29]))
        assert listed(collator.gather(store.to("cpu"), [20, 3, 29])) == expected
        assert list(map(listed, fast.DeviceLoader(store, [[20, 3, 29]], collator, "cpu"))) == [expected]
    assert [store.identity is None for store, _ in stores] == [False, False, True, True]
    assert stores[0][0].identity != stores[1][0].identity


def test_pairs(tmp_path):
    rows = [{"prompt_ids": [at], "chosen_ids": [1, at], "rejected_ids": [2]} for at in range(30)]
    store, like = stored(tmp_path, rows), fast.TokenStore.from_examples(rows)
    collator = fast.PreferenceCollator(0, return_tensors="np")
    assert listed(collator.gather(store, [29, 0])) == listed(collator.gather(like, [29, 0]))
    assert store.lengths.tolist() == like.lengths.tolist()


def test_what_a_whole_store_refuses_is_refused(stores, tmp_path):
    store, collator = stores[0][0], fast.SFTCollator(0, return_tensors="np")
    for piece in [(40, 0, 1), (-1, 0, 1), (7, 0, 99)]:
        with pytest.raises(InputError, match="not an index|outside the data"):
            collator.gather_rows(store, [[piece]])
    masked = stored(tmp_path, [{"input_ids": [1, 2], "loss_mask": [0, 1]}] * 30, columns=["loss_mask"])
    with pytest.raises(InputError, match="COLL-20"):
        collator.gather(masked, [0])
