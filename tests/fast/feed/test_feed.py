import json
from itertools import islice

import pytest
import torch

from batchspec import fast
from batchspec.spec import BatchSpecError, InputError, OptionError, StateError
from tests.helpers import ROOT, numbered

STORE = fast.TokenStore.from_examples({"input_ids": ids} for ids in numbered([4, 3, 1, 2, 2, 4, 3, 4] * 3))


def feed(**loading):
    sampler = fast.PackedSampler(STORE.lengths, 4, 4, micro_batches=2)
    return fast.Feed(STORE, sampler, fast.SFTCollator(0), device="cpu", **loading)


def ids(steps):
    return [[batch["input_ids"].tolist() for batch in step.batches] for step in steps]


def test_a_step_holds_its_micro_batches_and_counts_their_targets():
    source = feed()
    steps = list(source)
    assert len(steps) == len(source) == 5
    for number, step in enumerate(steps):
        assert [len(batch["input_ids"]) for batch in step.batches] == [2, 2]
        targets = sum(piece.length - 1 for row in source.sampler.step(number) for piece in row)
        assert (step.targets.item(), step.weight.item(), step.targets.dtype) == (
            targets,
            targets,
            torch.int64,
        )


def test_a_step_sums_its_weights_and_counts_shifted_targets():
    sampler = fast.DDSampler(STORE.lengths, 4, min_length=2, max_length=2, next_token=True)
    step = next(iter(fast.Feed(STORE, sampler, fast.SFTCollator(0, weighting="example"))))
    assert (step.targets.item(), step.weight.item()) == (4, 2)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("stop", range(6))
def test_the_state_is_what_was_consumed_however_far_workers_read(stop, workers):
    first, second = feed(num_workers=workers), feed(num_workers=workers)
    first.set_epoch(1)
    whole = ids(first)
    first.set_epoch(1)
    steps = iter(first)
    for _ in range(stop):
        next(steps)
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert second.epoch == 1
    assert ids(second) == whole[stop:]
    assert second.state_dict()["next_step"] == 5


def test_refusals():
    sampler, collator = fast.PackedSampler(STORE.lengths, 4, 2, world_size=2), fast.SFTCollator(0)
    with pytest.raises(InputError, match="not a TokenStore"):
        fast.Feed([], sampler, collator)
    with pytest.raises(OptionError, match="not a batchspec sampler"):
        fast.Feed(STORE, [[0]], collator)
    with pytest.raises(OptionError, match="init_process_group"):
        next(iter(fast.Feed(STORE, sampler, collator)))
    halfway = feed()
    next(iter(halfway.sampler))
    with pytest.raises(StateError, match="middle of a step"):
        feed().load_state_dict(halfway.sampler.state_dict())


def mixture(**options):
    sampler = fast.MixedSampler({"a": STORE.lengths}, {"a": 1}, 4, 2, steps=7)
    return fast.Feed(STORE, sampler, fast.SFTCollator(0), **options)


@pytest.mark.parametrize("build", [feed, mixture])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_loop_that_was_left_goes_on(build, workers):
    source = build(num_workers=workers)
    assert ids(islice(source, 3)) + ids(source) == ids(build())


def test_the_next_loop_is_the_next_epoch_but_a_mixture_stays_ended():
    source, second = feed(), feed()
    second.set_epoch(1)
    assert ids(source) != ids(source) == ids(second)
    assert source.epoch == 1
    ended = mixture()
    list(ended)
    ended.set_epoch(0)
    assert list(ended) == []
    with pytest.raises(OptionError, match="MIX-8"):
        ended.set_epoch(1)


def test_every_evaluation_sees_all_the_rows():
    source = fast.Feed(STORE, fast.PackedSampler(STORE.lengths, 4, 4, evaluation=True), fast.SFTCollator(0))
    whole = ids(source)
    next(iter(source))
    assert ids(source) == whole


@pytest.mark.parametrize("workers", [0, 2])
def test_a_state_that_is_loaded_inside_the_loop_holds_from_the_next_step(workers):
    source, seen, whole = feed(num_workers=workers), [], ids(feed())
    for step in source:
        seen += ids([step])
        if len(seen) == 1:
            state = source.state_dict()
        if len(seen) == 3:
            source.load_state_dict(state)
    assert seen == whole[:3] + whole[1:]


def test_prefetching_on_the_device_gives_the_same_steps_and_resumes():
    first, second = feed(prefetch=3), feed(prefetch=3)
    begun = ids(islice(first, 2))
    second.load_state_dict(first.state_dict())
    assert begun + ids(second) == ids(feed())
    with pytest.raises(OptionError, match="prefetch"):
        feed(prefetch=2, num_workers=2)


def test_a_collator_that_would_cut_the_samplers_rows_is_refused():
    with pytest.raises(OptionError, match="max_length=3 is less than the sampler's 4"):
        fast.Feed(STORE, fast.PackedSampler(STORE.lengths, 4, 2), fast.SFTCollator(0, max_length=3))


def test_a_state_of_other_tokens_with_the_same_lengths_is_refused():
    other = fast.TokenStore.from_examples({"input_ids": ids} for ids in numbered(STORE.lengths, first=2))
    with pytest.raises(StateError, match="other tokens"):
        fast.Feed(other, feed().sampler, fast.SFTCollator(0)).load_state_dict(feed().state_dict())


@pytest.mark.parametrize(
    "sample",
    [
        sample
        for path in sorted(ROOT.glob("tests/compatibility/samples/feeds-*.json"))
        for sample in json.loads(path.read_text())
    ],
)
def test_a_stored_state_resumes(sample):
    store = fast.TokenStore.from_examples({"input_ids": ids} for ids in sample["documents"])
    sampler = getattr(fast, sample["sampler"])(*sample["arguments"], **sample["options"])
    source = fast.Feed(store, sampler, fast.SFTCollator(0))
    source.load_state_dict(sample["state"])
    later = sample["later_batches"]
    assert [batch for [batch] in ids(source)][: len(later)] == later
    assert source.state_dict()["format"] == 2
    source.load_state_dict(json.loads(json.dumps(source.state_dict())))


def test_no_default_parts_a_target_from_its_prompt():
    store = fast.TokenStore.from_examples(
        [{"input_ids": [1, 2, 3, 4, 5], "completion_mask": [0, 0, 0, 1, 1]}]
    )

    def build(**options):
        sampler = fast.MixedSampler({"a": store.lengths}, {"a": 1}, 3, 1, steps=2, **options)
        return fast.Feed(store, sampler, fast.SFTCollator(0))

    with pytest.raises(BatchSpecError, match="MIX-11"):
        build()
    assert len(list(build(strategy="bfd_split"))) == 2


@pytest.mark.parametrize("skip", [[0, 2], [3, 4, 5], [0, 1, 2, 3, 4, 9]])
def test_skipped_steps_are_passed_over_through_epochs_and_restarts(skip):
    def skipping():
        return fast.Feed(
            STORE, fast.PackedSampler(STORE.lengths, 4, 4, micro_batches=2, skip=skip), fast.SFTCollator(0)
        )

    whole, source, seen = feed(), skipping(), {}
    wanted = dict(enumerate(ids(whole) + ids(whole)))
    for epoch in range(2):
        source.set_epoch(epoch)
        assert len(source) == len(set(range(5 * epoch, 5 * epoch + 5)) - set(skip))
        while (step := next(iter(source), None)) is not None:
            [seen[source.last_step]], state = ids([step]), source.state_dict()
            source = skipping()
            source.load_state_dict(state)
    assert seen == {number: step for number, step in wanted.items() if number not in skip}


def test_a_source_is_known_by_its_tokens_whatever_is_joined_to_it():
    def mixing(stores):
        sampler = fast.MixedSampler(
            {name: own.lengths for name, own in stores.items()}, {"web": 1}, 4, 2, steps=3
        )
        return fast.Feed(stores, sampler, fast.SFTCollator(0))

    chats = fast.TokenStore.from_examples(
        [{"input_ids": [1, 2], "labels": [-100, 2], "completion_mask": [0, 1]}]
    )
    others = fast.TokenStore.from_examples({"input_ids": [7] * length} for length in STORE.lengths)
    state = mixing({"web": STORE}).state_dict()
    mixing({"web": STORE, "chats": chats}).load_state_dict(state)
    with pytest.raises(StateError, match="source 'web' had other tokens"):
        mixing({"web": others, "chats": chats}).load_state_dict(state)
