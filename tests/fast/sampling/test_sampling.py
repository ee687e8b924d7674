"""Ranks, epochs and resuming, for every sampler."""

import json
import pickle
from itertools import islice

import numpy as np
import pytest
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from batchspec import fast
from batchspec.spec import InputError, OptionError, StateError
from tests.helpers import numbered, run_ranks

LENGTHS = np.random.default_rng(0).integers(0, 14, 30).tolist()
KINDS = {
    "DDSampler": {"tokens_per_step": 16, "min_length": 1, "max_length": 4, "cycles": 2},
    "PackedSampler": {"rows_per_step": 4, "max_length": 4, "strategy": "bfd_split"},
}


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


def make(backend, kind, lengths=LENGTHS, epoch=0, **options):
    sampler = getattr(backend, kind)(lengths, **{**KINDS[kind], **options})
    if epoch:
        sampler.set_epoch(epoch)
    return sampler


def joined(samplers):
    """The global steps that these ranks make together."""
    shares = [list(sampler) for sampler in samplers]
    each = samplers[0].micro_batches
    assert len({len(share) for share in shares}) == 1
    return [
        [row for share in shares for batch in share[first : first + each] for row in batch]
        for first in range(0, len(shares[0]), each)
    ]


@pytest.mark.parametrize(("world_size", "micro_batches"), [(2, 1), (4, 1), (1, 4), (2, 2)])
def test_the_shares_join_to_the_one_rank_step(backend, kind, world_size, micro_batches):
    ranks = [
        make(backend, kind, rank=r, world_size=world_size, micro_batches=micro_batches)
        for r in range(world_size)
    ]
    whole = make(backend, kind)
    assert joined(ranks) == joined([whole])
    assert len(ranks[-1]) == len(whole) * micro_batches
    assert [row for sampler in ranks for row in sampler.step(1)] == whole.step(1)


def test_seeds_and_epochs_give_other_orders_of_the_same_size(backend, kind):
    runs = [joined([make(backend, kind, seed=seed, epoch=epoch)]) for seed in (0, 1) for epoch in (0, 1)]
    assert len({str(run) for run in runs}) == 4
    assert len({len(run) for run in runs}) == 1


@pytest.mark.parametrize("world_size", [1, 2])
def test_resuming_at_every_step_of_the_second_epoch(backend, kind, world_size):
    original = make(backend, kind, epoch=1)
    expected = joined([original])
    batches = iter(original)
    ranks = [
        make(backend, kind, rank=rank, world_size=world_size, micro_batches=2) for rank in range(world_size)
    ]
    for done in range(len(expected) + 1):
        state = json.loads(json.dumps(original.state_dict()))
        assert state == original.state_dict(next_step=done)
        for sampler in ranks:
            sampler.load_state_dict(state)
            sampler.set_epoch(1)
        assert joined(ranks) == expected[done:]
        next(batches, None)
    assert joined(ranks) == expected


def test_resuming_between_micro_batches(backend, kind):
    original, resumed = (make(backend, kind, micro_batches=4) for _ in range(2))
    rest = list(original)[5:]
    list(islice(original, 5))
    resumed.load_state_dict(original.state_dict())
    assert list(resumed) == rest
    with pytest.raises(StateError, match="middle of a step"):
        make(backend, kind).load_state_dict(original.state_dict())


def test_another_epoch_forgets_a_loaded_position(backend, kind):
    sampler = make(backend, kind)
    sampler.load_state_dict(sampler.state_dict(next_step=2))
    sampler.set_epoch(1)
    assert sampler.state_dict()["next_step"] == 0
    assert list(pickle.loads(pickle.dumps(sampler))) == list(make(backend, kind, epoch=1))


def test_a_new_sampler_and_each_iterator_begin_at_the_start(backend, kind):
    sampler = getattr(backend, kind)(LENGTHS, **KINDS[kind])
    assert (sampler.epoch, sampler.state_dict()["next_step"]) == (0, 0)
    first, second = iter(sampler), iter(sampler)
    assert next(first) == next(second) == sampler.step(0)


def test_only_the_end_of_the_epoch_before_is_the_start_of_this_one(backend, kind):
    saved = make(backend, kind, epoch=1)
    end = saved.num_steps
    for epoch, step, expected in ((2, end, (2, 0)), (2, 1, (1, 1)), (0, end, (1, end)), (3, end, (1, end))):
        sampler = make(backend, kind, epoch=epoch)
        sampler.load_state_dict(saved.state_dict(next_step=step))
        assert (sampler.epoch, sampler.state_dict()["next_step"]) == expected


def test_foreign_and_damaged_states(backend, kind):
    sampler = make(backend, kind)
    state = sampler.state_dict()
    sampler.load_state_dict(make(fast, kind, np.array(LENGTHS, np.uint8), seed=0).state_dict())
    for other in (make(backend, kind, seed=1), make(backend, kind, LENGTHS[::-1])):
        with pytest.raises(StateError, match="STEP-4"):
            other.load_state_dict(state)
    for damage in ({"format": 3}, {"epoch": -1}, {"next_step": sampler.num_steps + 1}, {"next_step": None}):
        with pytest.raises(StateError, match="STEP-3"):
            sampler.load_state_dict({**state, **damage})
    for call in (sampler.step, sampler.state_dict, sampler.set_epoch):
        with pytest.raises(OptionError):
            call(-1)
    with pytest.raises(OptionError):
        sampler.step(sampler.num_steps)


def loader(kind, loader_type, workers, epoch=0, **options):
    store = fast.TokenStore.from_examples({"input_ids": ids} for ids in numbered(LENGTHS))
    sampler = make(fast, kind, store.lengths, epoch)
    return loader_type(
        store, batch_sampler=sampler, collate_fn=fast.SFTCollator(0), num_workers=workers, **options
    )


def ids(batches):
    return [batch["input_ids"].tolist() for batch in batches]


def test_resuming_a_plain_loader_with_prefetching_workers(kind):
    first, second = loader(kind, DataLoader, 2, epoch=1), loader(kind, DataLoader, 2)
    expected = ids(first)
    assert ids(islice(first, 3)) == expected[:3]
    assert first.batch_sampler.state_dict()["next_step"] > 3
    second.batch_sampler.load_state_dict(first.batch_sampler.state_dict(next_step=3))
    assert ids(second) == expected[3:]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("done", [1, 4, None])
def test_resuming_a_stateful_loader(kind, workers, done):
    first, second = (
        loader(kind, StatefulDataLoader, workers, epoch=1),
        loader(kind, StatefulDataLoader, workers),
    )
    expected = ids(loader(kind, DataLoader, 0, epoch=1)) + ids(loader(kind, DataLoader, 0, epoch=2))
    seen = ids(islice(first, done))
    second.load_state_dict(first.state_dict())
    for epoch in (1, 2) if done else (2,):
        second.batch_sampler.set_epoch(epoch)
        seen += ids(second)
    assert seen == expected


@pytest.mark.parametrize("every", [2, 3, 4, 5])
def test_a_snapshot_from_before_the_end_of_an_epoch_leads_into_the_next(kind, every):
    first, second = (loader(kind, StatefulDataLoader, 1, 1, snapshot_every_n_steps=every) for _ in range(2))
    list(first)
    second.load_state_dict(first.state_dict())
    second.batch_sampler.set_epoch(2)
    assert ids(second) == ids(loader(kind, DataLoader, 0, epoch=2))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("ended", [False, True])
def test_epochs_and_resuming_in_the_order_of_lightnings_calls(kind, workers, ended):
    """It makes its first iterator before it sets an epoch, and does that through ``batch_sampler.sampler``."""
    first, second = (loader(kind, StatefulDataLoader, workers) for _ in range(2))
    batches = iter(first)
    first.batch_sampler.sampler.set_epoch(0)
    seen = ids(batches if ended else islice(batches, len(first)))
    second.load_state_dict(first.state_dict())
    batches = iter(second)
    second.batch_sampler.sampler.set_epoch(1)
    seen += ids(batches)
    second.batch_sampler.sampler.set_epoch(2)
    seen += ids(second)
    assert seen == [batch for epoch in range(3) for batch in ids(loader(kind, DataLoader, 0, epoch))]


def test_a_pass_that_workers_began_before_lightning_set_its_epoch_is_whole(kind):
    resumed = loader(kind, StatefulDataLoader, 1)
    batches = iter(resumed)
    resumed.batch_sampler.sampler.set_epoch(3)
    assert ids(batches) == ids(loader(kind, DataLoader, 0))


def test_a_mixture_does_not_start_again_under_lightning(backend):
    sampler = backend.MixedSampler({"web": LENGTHS}, {"web": 1}, 4, 2, steps=3)
    sampler.sampler.set_epoch(0)
    assert len(list(sampler)) == sampler.state_dict()["next_step"] == 3
    with pytest.raises(OptionError, match="max_epochs=1"):
        sampler.sampler.set_epoch(1)


def test_the_advice_for_ranks_that_do_not_divide_a_step_lets_a_state_load(backend):
    state = make(backend, "PackedSampler", rows_per_step=8).state_dict(next_step=1)
    with pytest.raises(OptionError, match="Make their product divide 8"):
        make(backend, "PackedSampler", rows_per_step=8, world_size=3)
    make(backend, "PackedSampler", rows_per_step=8, world_size=4).load_state_dict(state)


def test_a_dd_batch_has_no_padding_and_no_mask():
    for batch in loader("DDSampler", DataLoader, 0):
        assert set(batch) == {"input_ids", "labels", "position_ids"}
        assert batch["input_ids"].numel() == 16
        assert (batch["input_ids"] - batch["position_ids"] == batch["input_ids"][:, :1]).all()
    plain = loader("DDSampler", DataLoader, 0)
    with pytest.raises(InputError, match="collate_fn"):
        next(iter(DataLoader(plain.dataset, batch_sampler=plain.batch_sampler)))


def test_two_gloo_ranks_train_as_one(tmp_path):
    import torch

    from tests.fast.sampling.dd_training import train

    run_ranks(2, "tests.fast.sampling.dd_training", tmp_path)
    start, expected = train(steps=0), train()
    actual = torch.load(tmp_path / "weights.pt")
    torch.testing.assert_close(actual, expected)
    assert max((actual[name] - start[name]).abs().max() for name in start) > 0.01
