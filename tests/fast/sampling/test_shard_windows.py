"""Shuffling shards, and then windows of them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchspec import fast, reference
from batchspec.spec import BatchSpecError, OptionError, StateError
from tests.fast.sampling.test_mixed_decomposition import everything, mixtures

LENGTHS = st.lists(st.integers(0, 12), max_size=14).map(lambda drawn: [*drawn, 2])
CUTS = st.sampled_from(
    [{"strategy": name} for name in ("bfd", "bfd_split", "wrapped")]
    + [{"strategy": "bfd", "overlong": "drop"}]
)


def windows(data, documents):
    ends = data.draw(st.lists(st.integers(0, documents), max_size=6))
    sizes = np.diff([0, *sorted(ends), documents]).tolist()
    return {"shard_sizes": sizes, "shard_window": data.draw(st.integers(1, 4))}


def served(kind, arguments, epoch=0):
    try:
        sampler = kind(**arguments)
    except BatchSpecError as error:
        return type(error), str(error)
    sampler.set_epoch(epoch)
    return [step.rows() for step in sampler], sampler.ledger, sampler.state_dict()


@given(LENGTHS, CUTS, st.integers(0, 2), st.data())
def test_packed_steps_equal_the_reference(lengths, cut, epoch, data):
    arguments = {
        "lengths": lengths,
        "max_length": 6,
        "rows_per_step": 2,
        **cut,
        **windows(data, len(lengths)),
    }
    arguments |= data.draw(st.sampled_from([{}, {"drop_last": True}, {"evaluation": True}]))
    assert served(fast.PackedSampler, arguments, epoch) == served(reference.PackedSampler, arguments, epoch)


@given(LENGTHS, LENGTHS, CUTS, st.integers(2, 9), st.data())
def test_mixed_steps_equal_the_reference_across_a_change_of_length(web, code, cut, later_length, data):
    stages = [(0, {"web": 2, "code": 1}), (3, {"web": 1, "code": 1}, {"max_length": later_length})]
    arguments = {
        "sources": {"web": web, "code": code},
        "weights": stages,
        "max_length": 6,
        "rows_per_step": 3,
    }
    arguments |= {"steps": 14, **cut, **windows(data, len(web + code))}
    assert served(fast.MixedSampler, arguments) == served(reference.MixedSampler, arguments)


@given(mixtures(), st.sampled_from(["drop", "pack"]), st.booleans(), st.data())
def test_decomposed_steps_equal_the_reference(arguments, tails, is_unnamed, data):
    lengths = [length for source in arguments["lengths"].values() for length in source]
    if is_unnamed:
        arguments |= {"lengths": lengths, "weights": None}
    arguments |= {"tails": tails, "min_length": 4, **windows(data, len(lengths))}
    assert everything(fast, arguments, 1) == everything(reference, arguments, 1)


@pytest.mark.parametrize("kind", ["packed", "mixed"])
def test_a_pass_serves_every_token_once_from_a_few_shards_at_a_time(kind):
    lengths = np.random.default_rng(0).integers(1, 40, 20_000)
    options = {"strategy": "bfd_split", "shard_window": 3, "shard_sizes": [500] * 40}
    sampler = packed = fast.PackedSampler(lengths, 32, 1, **options)
    if kind == "mixed":
        sampler = fast.MixedSampler({"web": lengths}, {"web": 1}, 32, 1, steps=packed.num_steps, **options)
    steps = [sampler.step(step) for step in range(0, sampler.num_steps, 7)]
    shards = [int(rows.documents[0]) // 500 for rows in steps]
    assert max(len(set(shards[: at + 1]) & set(shards[at:])) for at in range(len(shards))) == 3
    assert list(dict.fromkeys(shards)) != list(range(40))
    assert sampler.ledger.tokens_out == lengths.sum()


def test_a_state_of_other_shards_is_refused(backend):
    first, second = (
        backend.PackedSampler([2] * 6, 2, 1, shard_window=2, shard_sizes=sizes) for sizes in ([3, 3], [2, 4])
    )
    with pytest.raises(StateError, match="STEP-4"):
        second.load_state_dict(first.state_dict(1))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"shard_window": 2}, "needs the shards"),
        ({"shard_sizes": [2]}, "is for shard_window"),
        ({"shard_window": 0, "shard_sizes": [2]}, "shard_window=0"),
        ({"shard_window": 2, "shard_sizes": [2], "balanced": True}, "does not go with balanced"),
    ],
)
def test_what_cannot_be_applied_is_refused(backend, options, words):
    with pytest.raises(OptionError, match=words):
        backend.PackedSampler([2, 2], 2, 1, **options)


def test_trees_are_refused(backend):
    trees = backend.TokenStore.from_examples([{"input_ids": [1, 2, 3, last]} for last in range(4)]).trees(
        True
    )
    with pytest.raises(OptionError, match="does not go with trees"):
        backend.PackedSampler(trees, 8, 1, shard_window=2, shard_sizes=[2, 2])
