from collections import Counter
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchspec import fast, reference
from batchspec.spec import BatchSpecError, BucketShare, OptionError, SourceUsage, StateError
from batchspec.spec.options.decomposition import CURRICULA, PRESETS
from tests.helpers import warnings_of

RANGE = {"min_length": 2, "max_length": 8}
SMALL = {"chat": [3, 2, 6, 7] * 4, "code": [15, 9, 30], "web": [14, 23, 5] * 4}


@st.composite
def mixtures(draw):
    lengths = st.lists(st.integers(0, 40), max_size=10).map(lambda drawn: [*drawn, 7])
    sources = {f"source {number}": draw(lengths) for number in range(draw(st.integers(1, 6)))}
    weights = st.fixed_dictionaries(dict.fromkeys(sources, st.sampled_from([0, 0.001, 0.3, 1, 1, 5])))
    return {
        "lengths": sources,
        "weights": draw(st.none() | weights),
        "tokens_per_step": draw(st.sampled_from([8, 16])),
        "token_budget": draw(st.none() | st.integers(16, 120)),
        "cycles": draw(st.integers(1, 3)),
        "next_token": draw(st.booleans()),
        "seed": draw(st.integers(0, 3)),
        "fill_in": draw(st.sampled_from([True, True, False])),
        **RANGE,
    }


def everything(backend, arguments, epoch):
    try:
        warned = warnings_of(partial(backend.DDSampler, **arguments))
    except BatchSpecError as error:
        return type(error), str(error)
    sampler = backend.DDSampler(**arguments)
    sampler.set_epoch(epoch)
    usage = [sampler.usage(steps) for steps in range(sampler.num_steps + 1)]
    steps = [step.rows() for step in sampler]
    return steps, usage, warned, sampler.bucket_shares, sampler.ledger, sampler.state_dict()


def owners_of(sources):
    return [name for name, lengths in sources.items() for _ in lengths]


@given(mixtures(), st.integers(0, 1), st.booleans())
def test_fast_equals_the_reference(arguments, epoch, is_unnamed):
    if is_unnamed and arguments["weights"] is None:
        arguments["lengths"] = arguments["lengths"]["source 0"]
    assert everything(fast, arguments, epoch) == everything(reference, arguments, epoch)


@given(mixtures())
def test_steps_hold_what_bucket_shares_says_and_repeat_nothing(arguments):
    try:
        sampler = fast.DDSampler(**arguments)
    except BatchSpecError:
        return
    owners = owners_of(arguments["lengths"])
    joined = [length for lengths in arguments["lengths"].values() for length in lengths]
    plan = [piece for [piece] in fast.decompose(joined, **RANGE, next_token=arguments["next_token"])]
    served = [piece for step in sampler for [piece] in step]
    assert len(set(served)) == len(served)
    assert set(served) <= set(plan)
    counts, held = (
        Counter((piece.length, owners[piece.document]) for piece in each) for each in (served, plan)
    )
    for length, source, wanted, tokens in sampler.bucket_shares:
        assert tokens == length * counts[length, source]
        if arguments["weights"] and arguments["weights"][source] == 0:
            assert tokens == 0
        if tokens < wanted - length:  # Rounding may move a piece.
            assert counts[length, source] == held[length, source]


@pytest.mark.parametrize(("mixture", "curriculum"), list(zip(PRESETS, CURRICULA, strict=True)))
def test_the_weights_hold_in_every_bucket_after_every_step_of_the_papers_runs(mixture, curriculum):
    generator = np.random.default_rng(0)
    sources = {name: generator.integers(1, 20_000, 20_000) for name in ("books", "code", "web")}
    shares = np.array([0.05, 0.25, 0.7])
    options = {"mixture": mixture, "token_budget": 96 * 2**15, "curriculum": curriculum, "cycles": 2}
    build = partial(fast.DDSampler, sources, 2**15, weights=dict(zip(sources, shares)), **options)
    assert warnings_of(build) == []
    sampler, alone = build(), fast.DDSampler(np.concatenate(list(sources.values())), 2**15, **options)
    assert sampler.step_lengths().tolist() == alone.step_lengths().tolist()
    pieces = {length: np.zeros(3) for length in sampler.mixture}
    for length, step in zip(sampler.step_lengths(), sampler):
        pieces[length] += np.bincount(step.documents // 20_000, minlength=3)
        assert np.abs(pieces[length] - shares * pieces[length].sum()).max() <= 2


def test_a_refusal_or_a_warning_says_where_the_weights_cannot_hold(backend):
    sources = {"chat": [2] * 8, "web": [6] * 8}
    options = {"min_length": 2, "max_length": 4, "weights": {"chat": 1, "web": 1}}
    with pytest.raises(OptionError, match=r"'chat' gets 25.0% for 50.0%.* fill_in=True"):
        backend.DDSampler(sources, 8, **options)
    options["fill_in"] = True
    [warning] = warnings_of(partial(backend.DDSampler, sources, 8, **options))
    assert "MIX-10" in warning
    assert "source 'chat' has 0 of the 16 tokens wanted at length 4." in warning
    assert (
        BucketShare(4, "web", wanted=16, given=32) in backend.DDSampler(sources, 8, **options).bucket_shares
    )
    assert warnings_of(partial(backend.DDSampler, sources, 8, mixture={2: 16}, **options)) == []
    assert warnings_of(partial(backend.DDSampler, sources, 8, min_length=2, max_length=4)) == []


def test_resuming_at_every_step_on_other_ranks(backend):
    options = {"weights": {"chat": 1, "code": 2, "web": 3}, "cycles": 2, "fill_in": True, **RANGE}
    sampler = backend.DDSampler(SMALL, 16, **options)
    sampler.set_epoch(1)
    whole = [step.rows() for step in sampler]
    for stop in range(len(whole) + 1):
        ranks = [fast.DDSampler(SMALL, 16, rank=rank, world_size=2, **options) for rank in (0, 1)]
        for resumed in ranks:
            resumed.load_state_dict(sampler.state_dict(stop))
        assert [first.rows() + second.rows() for first, second in zip(*ranks)] == whole[stop:]


def test_a_state_from_other_sources_or_weights_is_refused(backend):
    joined = [length for lengths in SMALL.values() for length in lengths]
    state = backend.DDSampler(SMALL, 16, weights={"code": 1, "web": 1}, fill_in=True, **RANGE).state_dict()
    for lengths, weights in [(SMALL, {"code": 1, "web": 2}), (SMALL, None), (joined, None)]:
        with pytest.raises(StateError, match="STEP-4"):
            backend.DDSampler(lengths, 16, weights=weights, fill_in=True, **RANGE).load_state_dict(state)


def test_lengths_without_a_name_are_one_source(backend):
    sampler = backend.DDSampler([9, 8], 8, **RANGE)
    assert sampler.usage(1) == {"data": SourceUsage(tokens=8, passes=0.5, available=17, unused=9)}
