import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from batchspec import fast, reference, train
from batchspec.spec import OptionError
from batchspec.spec.strategies import STRATEGIES
from tests.fast.collation.test_trees import agent_runs
from tests.helpers import numbered, outcome
from tests.models import llama

LENGTHS = st.lists(st.integers(0, 20), max_size=20).map(lambda drawn: [*drawn, 3])


def examples(lengths):
    return [{"input_ids": ids} for ids in numbered(lengths)]


def signature(batch):
    """All that a compiled graph is specialized on."""
    return [
        (key, (value.shape, value.dtype) if torch.is_tensor(value) else value) for key, value in batch.items()
    ]


@given(LENGTHS, st.integers(1, 4), st.sampled_from([None, 1, 2]), st.sampled_from([None, "example"]))
def test_fast_equals_the_reference(lengths, max_segments, multiple, weighting):
    rows = [*fast.plan_packing(lengths, 8, segment_multiple=multiple).rows()[-3:], []]
    options = {"max_segments": max_segments, "segment_multiple": multiple, "weighting": weighting}
    for method, argument in (("gather_rows", rows), ("gather", [0]), ("gather", [])):
        ours, theirs = (
            outcome(
                backend.SFTCollator(0, max_length=8, return_tensors="np", **options),
                method,
                backend.TokenStore.from_examples(examples(lengths)),
                argument,
            )
            for backend in (fast, reference)
        )
        assert ours == theirs


@given(LENGTHS, st.sampled_from(list(STRATEGIES)), st.booleans())
def test_a_feed_has_one_shape_for_each_stage_and_the_same_targets(lengths, strategy, mixes):
    store = fast.TokenStore.from_examples(examples(lengths))
    sampler = fast.PackedSampler(lengths, 8, 2, strategy=strategy)
    if mixes:
        stages = [(0, {"a": 1}), (3, {"a": 1}, {"max_length": 12})]
        sampler = fast.MixedSampler({"a": lengths}, stages, 8, 2, steps=9, strategy=strategy, skip=[3])
    plain, fixed = (
        fast.Feed(store, sampler, fast.SFTCollator(0), fixed_shape=flag) for flag in (False, True)
    )
    signatures = {}
    for step, fixed_step in zip(plain, fixed, strict=True):
        [batch], [fixed_batch] = step.batches, fixed_step.batches
        width = 12 if mixes and fixed.last_step >= 3 else 8
        assert fixed_batch["input_ids"].shape == (2, width)
        assert signatures.setdefault(width, signature(fixed_batch)) == signature(fixed_batch)
        assert step.targets == fixed_step.targets
        assert batch["labels"].equal(fixed_batch["labels"][:, : batch["labels"].shape[1]])
    assert plain.collator.ledger.tokens_out == fixed.collator.ledger.tokens_out


def test_a_model_is_compiled_once_and_gives_the_same_loss():
    store = fast.TokenStore.from_examples(examples([5, 3, 16, 2, 2, 9, 1, 7, 4, 11, 3]))
    sampler, model, graphs = fast.PackedSampler(store.lengths, 16, 2), llama(), []
    train.use_attention(model)

    def counting(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    compiled, counts = torch.compile(model, backend=counting, dynamic=False), []
    feeds = (fast.Feed(store, sampler, fast.SFTCollator(0), fixed_shape=flag) for flag in (False, True))
    for step, fixed_step in zip(*feeds):
        fast.validate_batch(fixed_step.batches[0])
        torch.testing.assert_close(compiled(**fixed_step.batches[0]).loss, model(**step.batches[0]).loss)
        counts.append(len(graphs))
    assert len(counts) > 1
    assert counts[0] == counts[-1] > 0


def test_what_has_no_fixed_shape_is_refused():
    store = fast.TokenStore.from_examples(agent_runs(1))
    for sampler in (
        fast.PackedSampler(store.trees(), 256, 1),
        fast.DDSampler(store.lengths, 16, min_length=8, max_length=16, divide_prompts=True),
        fast.StreamSampler(256, 1),
    ):
        with pytest.raises(OptionError, match="COLL-23"):
            fast.Feed(store, sampler, fast.SFTCollator(0), fixed_shape=True)
