"""Packed trees: finding them, their steps and their batches."""

import pickle
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from batchspec import fast, reference
from batchspec.reference.packing.rows import Rows
from batchspec.spec import BatchSpecError, InputError, OptionError, StateError
from tests.helpers import outcome
from tests.strategies import exactly, forests, quick_with

X = -100
SHARE = st.sampled_from([None, True, True])
PACKING = st.fixed_dictionaries({"max_length": st.integers(2, 24)}).flatmap(
    lambda options: st.sampled_from(
        [
            {"strategy": "bfd"},
            {"strategy": "tight"},
            {"strategy": "bfd_split"},
            {"strategy": "bfd", "truncation_mode": "keep_end"},
            {"strategy": "bfd", "overlong": "drop"},
            {"strategy": "bfd", "overlong": "error"},
        ]
    ).map(options.__or__)
)
COLLATION = st.fixed_dictionaries(
    {
        "padding_free": st.booleans(),
        "weighting": st.sampled_from([None, "example"]),
        "pad_token_id": st.just(1),
    }
)


def facts(make):
    try:
        sampler = make()
    except BatchSpecError as error:
        return type(error), str(error)
    steps = []
    for rows in sampler:
        shared = rows.shared
        if isinstance(rows, Rows) and shared is not None:
            shared = [tokens for row in shared for tokens in row]
        steps.append((rows.rows(), None if shared is None else list(shared)))
    usage = sampler.usage(1) if hasattr(sampler, "usage") else None
    return steps, sampler.ledger, sampler.state_dict(), sampler.serves_trees, usage


def targets_in_context(batch):
    """The weight of each target, by the tokens that a model sees before it. It reads only the batch."""
    ids, labels, positions = (np.ravel(batch[key]).tolist() for key in ("tree_ids", "labels", "position_ids"))
    weights, paths, found = np.ravel(batch["loss_weights"]).tolist(), [], Counter()
    for length, parent in zip(batch["run_lengths"], batch["run_parents"]):
        path = () if parent < 0 else paths[parent]
        assert labels[len(paths)] == X
        for place in range(len(paths), len(paths) + length):
            assert positions[place] == len(path)
            assert labels[place] != X or weights[place] == 0
            if labels[place] != X:
                found[paths[place - 1], labels[place]] += weights[place]
            path = (*path, ids[place])
            paths.append(path)
    assert len(paths) == len(ids)
    return found


def flat_targets(store, rows, **options):
    found = Counter()
    for piece in (piece for row in rows for piece in row):
        collator = fast.SFTCollator(**options | {"weighting": options.get("weighting") or "token"})
        batch = collator.gather_rows(store, [[piece]])
        ids, labels, weights = (batch[key][0].tolist() for key in ("input_ids", "labels", "loss_weights"))
        for place, label in enumerate(labels):
            if label != X:
                found[tuple(ids[:place]), label] += weights[place]
    return found


@quick_with(100)
@given(forests(), SHARE)
def test_fast_finds_the_trees_that_the_reference_does(examples, share):
    actual, expected = (
        backend.TokenStore.from_examples(examples).trees(share) for backend in (fast, reference)
    )
    assert {key: values.tolist() for key, values in vars(actual).items()} == vars(expected)


@quick_with(100)
@given(
    forests(),
    SHARE,
    PACKING,
    st.integers(1, 3),
    st.sampled_from(["balanced", "evaluation", "drop_last", "seed"]),
)
def test_fast_serves_the_steps_that_the_reference_does(examples, share, packing, rows, flag):
    def sampler(backend):
        trees = backend.TokenStore.from_examples(examples).trees(share)
        return backend.PackedSampler(
            trees, rows_per_step=rows, **packing, **{flag: 5 if flag == "seed" else True}
        )

    assert facts(lambda: sampler(fast)) == facts(lambda: sampler(reference))


@quick_with(80)
@given(forests(), forests(), SHARE, PACKING)
def test_fast_mixes_the_trees_that_the_reference_does(first, second, share, packing):
    def sampler(backend):
        chats, agents = (backend.TokenStore.from_examples(examples) for examples in (first, second))
        sources = {"chats": chats.trees(True), "web": [3, 2], "agents": agents.trees(share)}
        return backend.MixedSampler(sources, dict.fromkeys(sources, 1), rows_per_step=2, steps=6, **packing)

    assert facts(lambda: sampler(fast)) == facts(lambda: sampler(reference))


@quick_with(100)
@given(forests(), COLLATION, st.sampled_from([None, 12, 24]), st.sampled_from([None, 4]), st.data())
def test_any_claim_of_sharing_keeps_the_loss_and_both_back_ends_agree(
    examples, options, limit, multiple, data
):
    store = fast.TokenStore.from_examples(examples)
    numbers = data.draw(
        st.lists(st.lists(st.integers(0, len(store) - 1), max_size=5), min_size=1, max_size=3)
    )
    pieces = [[(document, 0, int(store.lengths[document])) for document in row] for row in numbers]
    claims = [data.draw(exactly(st.sampled_from([0, 1, 2, 3, 99, 99]), len(row))) for row in numbers]
    documents = np.array([document for row in numbers for document in row], np.int64)
    arrays = np.cumsum([0, *map(len, numbers)]), documents, np.zeros_like(documents), store.lengths[documents]
    rows = fast.Rows(*arrays, shared=[tokens for row in claims for tokens in row])
    options = options | {"max_length": limit, "pad_to_multiple_of": multiple}

    actual = outcome(fast.SFTCollator(**options), "gather_rows", store, rows)
    listed = reference.TokenStore(examples), Rows(pieces, shared=claims)
    assert actual == outcome(reference.SFTCollator(**options), "gather_rows", *listed)
    if isinstance(actual[0], dict):
        assert targets_in_context(actual[0]) == pytest.approx(flat_targets(store, pieces, **options))


@quick_with(100)
@given(forests(), SHARE, st.integers(12, 30), st.integers(1, 2), COLLATION)
def test_an_epoch_of_trees_trains_every_flat_target_and_the_ledgers_agree(
    examples, share, limit, ranks, options
):
    examples = [*examples, examples[0]]
    store = fast.TokenStore.from_examples(examples)
    limit = max(limit, int(store.lengths.max()))
    if not store.lengths.any():
        return
    collator, found = fast.SFTCollator(max_length=limit, **options), Counter()
    for rank in range(ranks):
        sampler = fast.PackedSampler(store.trees(share), limit, 2 * ranks, rank=rank, world_size=ranks)
        if not sampler.serves_trees:
            return
        for rows in sampler:
            found.update(targets_in_context(collator.gather_rows(store, rows)))
    whole = [[(document, 0, length) for document, length in enumerate(store.lengths.tolist())]]
    assert found == pytest.approx(flat_targets(store, whole, **options))
    assert (collator.ledger.tokens_in, collator.ledger.dropped) == (
        store.lengths.sum(),
        sampler.ledger.dropped,
    )
    assert collator.ledger.documents_dropped == 0


def agent_runs(count, turns=6):
    """Each answer has a thought that later turns leave out, and all runs have one system prompt."""
    random, examples = np.random.default_rng(0), []
    for run in range(count):
        past = list(range(40))
        for _ in range(turns):
            question, thought, answer = (
                random.integers(100, 999, random.integers(3, 12)).tolist() for _ in range(3)
            )
            past += question
            mask = [0] * len(past) + [1] * len(thought + answer)
            examples.append(
                {"input_ids": past + thought + answer, "completion_mask": mask, "prefix_group": run}
            )
            past += answer
    return fast.TokenStore.from_examples(examples)


def test_a_tree_that_is_larger_than_a_row_is_divided_between_branches():
    store = agent_runs(40)
    distinct = len(
        {tuple(ids[:end]) for ids in store.read_column("input_ids") for end in range(1, len(ids) + 1)}
    )
    sampler = fast.PackedSampler(store.trees(True), 512, 1)
    assert distinct < sampler.ledger.tokens_out < 1.2 * distinct < store.lengths.sum() / 2
    assert sampler.ledger.fill > 0.8
    for [row] in sampler:  # Each run lies whole in one row.
        assert set(Counter(piece.document // 6 for piece in row).values()) == {6}


def test_with_nothing_to_share_the_steps_and_the_state_are_those_of_the_lengths(backend):
    examples = [{"input_ids": [0, *[number] * 20], "prefix_group": 0} for number in range(1, 9)]
    store = backend.TokenStore.from_examples(examples)
    for share in (None, True, False):
        sampler = backend.PackedSampler(store.trees(share), 64, 2)
        assert facts(lambda: sampler) == facts(lambda: backend.PackedSampler(store.lengths, 64, 2))  # noqa: B023


def test_resuming_is_exact_and_other_trees_are_refused():
    store = agent_runs(9)
    first, second = (fast.PackedSampler(store.trees(), 128, 4, micro_batches=2) for _ in range(2))
    first.set_epoch(1)
    second.load_state_dict(first.state_dict(next_step=2))
    assert facts(lambda: pickle.loads(pickle.dumps(second)))[0] == facts(lambda: first)[0][4:]
    for other in (store.lengths, store.trees(True)):
        with pytest.raises(StateError, match="STEP-4"):
            fast.PackedSampler(other, 512, 4).load_state_dict(
                fast.PackedSampler(store.trees(), 512, 4).state_dict()
            )


def test_a_feed_serves_a_mixture_of_trees_and_text_on_a_device():
    stores = {
        "agents": agent_runs(4),
        "web": fast.TokenStore.from_examples([{"input_ids": np.arange(300, dtype="u2")}]),
    }
    sampler = fast.MixedSampler(
        {name: own.trees() for name, own in stores.items()}, {"agents": 1, "web": 1}, 256, 2, steps=4
    )
    joined, collator = fast.TokenStore.concatenate(stores), fast.SFTCollator(0, max_length=256)
    assert np.array_equal(joined.trees().shared[:-1], stores["agents"].trees().shared)
    for rows, step in zip(sampler, fast.Feed(stores, sampler, collator), strict=True):
        assert step.weight == sum(flat_targets(joined, rows, pad_token_id=0).values())
        torch.testing.assert_close(collator.gather_rows(joined.to("cpu"), rows), step.batches[0])


def test_a_model_that_does_not_know_trees_fails_at_once():
    transformers = pytest.importorskip("transformers")
    store = agent_runs(1)
    batch = fast.SFTCollator(0).gather_rows(store, fast.PackedSampler(store.trees(), 512, 1).step(0))
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1)
    with pytest.raises((ValueError, TypeError, AttributeError)):
        transformers.GPT2LMHeadModel(config)(**batch)


def test_what_trees_cannot_do_is_refused(backend):
    examples = [{"input_ids": [1, 2, 3, last], "kind": [5] * 4} for last in (4, 5)]
    store = backend.TokenStore.from_examples(examples)
    for options in ({"strategy": "wrapped"}, {"segment_multiple": 2}, {"images": [0, 0]}):
        with pytest.raises(OptionError, match=r"SHARE-6.* share=False"):
            backend.PackedSampler(store.trees(True), 8, 1, **options)
    rows = backend.PackedSampler(store.trees(True), 8, 1).step(0)
    with pytest.raises(OptionError, match=r"SHARE-7.* extra_columns"):
        backend.SFTCollator(0, extra_columns=["kind"]).gather_rows(store, rows)
    with pytest.raises(InputError, match="SHARE-7: a row of trees has 6 tokens"):
        backend.SFTCollator(0, max_length=5).gather_rows(store, rows)
    with pytest.raises(InputError, match="SHARE-4: trees are made of plain documents"):
        backend.TokenStore.from_examples([{"input_ids": [1], "seq_lengths": [1]}]).trees(True)
    with pytest.raises(InputError, match=r"example 0 has 0\.5 as its 'prefix_group'"):
        backend.TokenStore.from_examples([{"input_ids": [1], "prefix_group": 0.5}]).trees()
    with pytest.raises(OptionError, match="share='yes'"):
        store.trees("yes")
