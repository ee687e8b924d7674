import json
import pickle
import tracemalloc
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchspec import fast, reference
from batchspec.fast.sampling.passes import least_passes
from batchspec.spec import BatchSpecError, OptionError, StateError
from batchspec.spec.strategies import STRATEGIES

SMALL = {"books": [19], "code": [3, 5, 3, 8, 1], "web": [2, 9, 4, 4, 0, 6, 7]}
STAGES = [(0, {"web": 3, "code": 1}), (4, {"books": 1, "web": 0.5}), (9, {"books": 1, "code": 2, "web": 1})]
WEIGHTS = st.sampled_from([0, 0, 0.001, 0.1, 0.3, 1, 1, 2, 7])


@st.composite
def mixtures(draw, resized=False):
    """The arguments of a small run. Some are to be refused."""
    lengths = st.lists(st.integers(0, 30), max_size=8).map(lambda drawn: [*drawn, 3])
    sources = {f"source {number}": draw(lengths) for number in range(draw(st.integers(1, 5)))}
    steps = draw(st.integers(1, 16))
    weights = st.fixed_dictionaries(dict.fromkeys(sources, WEIGHTS)).filter(lambda drawn: any(drawn.values()))
    first_steps = sorted(draw(st.sets(st.integers(1, steps), max_size=5)) - {steps})
    multiple = draw(st.sampled_from([None, None, 2]))
    sizes = {
        "max_length": st.integers(1, 12).map(lambda length: length + length % (multiple or 1)),
        "rows_per_step": st.sampled_from([1, 2, 4, 6]),
    }
    settings = st.fixed_dictionaries({}, optional=sizes if resized else {})
    arguments = {
        "sources": sources,
        "weights": [(0, draw(weights), {}), *((step, draw(weights), draw(settings)) for step in first_steps)],
        **draw(st.fixed_dictionaries(sizes)),
        "steps": steps,
        "strategy": draw(st.sampled_from(list(STRATEGIES))),
        "segment_multiple": multiple,
        "balanced": draw(st.booleans()),
        "seed": draw(st.sampled_from([0, 1, 2**64 - 1])),
    }
    if STRATEGIES[arguments["strategy"]].truncates:
        arguments["overlong"] = draw(st.sampled_from(["cut", "cut", "drop", "error"]))
    if arguments.get("overlong", "cut") == "cut":
        arguments["truncation_mode"] = draw(st.sampled_from(["keep_start", "keep_end"]))
    return arguments


def everything(backend, arguments):
    try:
        sampler = backend.MixedSampler(**arguments)
    except BatchSpecError as error:
        return type(error), str(error)
    usage = [sampler.usage(steps) for steps in range(sampler.num_steps + 1)]
    steps = [step.rows() for step in sampler]
    return steps, usage, sampler.ledger, sampler.stages, sampler.state_dict(), sampler.plan_dict()


def random_sources(count, documents=40, longest=150):
    generator = np.random.default_rng(count)
    return {f"source {number}": generator.integers(1, longest, documents) for number in range(count)}


def tokens_by_step(sampler, sources):
    """A row for each step and a column for each source, from the pieces themselves."""
    owners = np.repeat(np.arange(len(sources)), [len(lengths) for lengths in sources.values()])
    return np.array([np.bincount(owners[step.documents], step.lengths, len(sources)) for step in sampler])


def worst_lag(sources, stages, max_length, rows_per_step, **options):
    """In rows. It also checks that no source is served while its weight is 0."""
    sampler = fast.MixedSampler(sources, stages, max_length, rows_per_step, **options)
    served = tokens_by_step(sampler, sources)
    shares = np.empty_like(served, float)
    for first_step, weights, *_ in stages:
        shares[first_step:] = [weights.get(name, 0) / sum(weights.values()) for name in sources]
    assert not served[shares == 0].any()
    assert [used.tokens for used in sampler.usage().values()] == served.sum(axis=0).tolist()
    lags = np.cumsum(shares * served.sum(axis=1, keepdims=True) - served, axis=0)
    return np.abs(lags).max() / max_length


@given(mixtures(resized=True), st.sampled_from([None, None, 1, 2.5]), st.sets(st.integers(0, 15), max_size=2))
def test_fast_equals_the_reference(arguments, max_passes, skip):
    arguments["skip"] = [step % arguments["steps"] for step in skip]
    arguments["max_passes"] = max_passes
    assert everything(fast, arguments) == everything(reference, arguments)


@pytest.mark.parametrize("strategy", ["bfd", "bfd_split", "wrapped"])
def test_fast_equals_the_reference_in_any_order_across_bookmarks(strategy):
    sources = random_sources(3, documents=400, longest=40)
    stages = [(0, {"source 0": 5, "source 1": 1}), (70, dict.fromkeys(sources, 1), {"max_length": 24})]
    ours, theirs = (
        backend.MixedSampler(sources, stages, 16, 32, steps=150, strategy=strategy)
        for backend in (fast, reference)
    )
    for step in np.random.default_rng(0).permutation(150):
        assert ours.step(step).rows() == theirs.step(step).rows()
    for steps in (128, 0, 64, 65, 149, 63):
        assert ours.usage(steps) == theirs.usage(steps)


@pytest.mark.parametrize("max_length", [2**16, 2**26])
def test_fast_equals_the_reference_with_huge_rows_and_documents(max_length):
    sources = {"books": [70 * max_length + 5, max_length - 1], "web": [1, 7, max_length]}
    arguments = {"sources": sources, "weights": {"books": 0.001, "web": 1}, "max_length": max_length}
    arguments |= {"rows_per_step": 500, "steps": 4, "strategy": "wrapped"}
    assert everything(fast, arguments) == everything(reference, arguments)


@given(mixtures())
def test_the_bound_holds_after_every_step(arguments):
    arguments["overlong"] = "cut"
    arguments["stages"] = arguments.pop("weights")
    assert worst_lag(**arguments) <= 2


@pytest.mark.parametrize("strategy", ["bfd", "bfd_split"])
def test_the_bound_holds_for_tiny_weights_and_a_source_of_one_document(strategy):
    sources = {**random_sources(2), "one short": [1], "one long": [1000]}
    weights = {"source 0": 0.997, "source 1": 0.001, "one short": 0.001, "one long": 0.001}
    assert worst_lag(sources, [(0, weights)], 64, 1, steps=4000, strategy=strategy) <= 1


def test_the_bound_holds_for_hundreds_of_sources():
    sources = random_sources(300, documents=5)
    falling = {name: 1 / (1 + number) for number, name in enumerate(sources)}
    few = dict.fromkeys(list(sources)[100:103], 1)
    stages = [(0, falling), (300, dict.fromkeys(sources, 1)), (500, few), (600, falling)]
    assert worst_lag(sources, stages, 64, 4, steps=900) <= 2


def test_a_warm_up_in_many_short_stages_is_served():
    sources = random_sources(3)
    stages = [(step, {"source 0": 500 - step, "source 1": step, "source 2": 0.5}) for step in range(501)]
    assert worst_lag(sources, stages, 64, 2, steps=600) <= 2


@pytest.mark.parametrize("count", [2, 5, 30])
def test_sources_may_drop_out_and_return(count):
    sources, generator = random_sources(count), np.random.default_rng(0)
    stages = []
    for first_step in range(0, 600, 2):
        names = generator.choice(list(sources), generator.integers(1, count + 1), replace=False)
        stages.append((first_step, {str(name): 10 ** generator.uniform(-3, 0) for name in names}))
    assert worst_lag(sources, stages, 64, 2, steps=600) <= 2


def test_stages_that_would_break_the_bound_are_refused(backend):
    """Each row's source loses its weight right after that row, so the last source waits ever longer."""
    names = list("abcdefghijk")
    sources, weights, stages = {name: [4] for name in names}, dict.fromkeys(names, 1), []
    for step in range(9):
        stages.append((step, dict(weights)))
        [[piece]] = backend.MixedSampler(sources, stages, 4, 1, steps=step + 1).step(step)
        del weights[names[piece.document]]
    with pytest.raises(OptionError, match=r"MIX-6: after 10 steps, source '\w' would be more than 8 tokens"):
        backend.MixedSampler(sources, [*stages, (9, weights)], 4, 1, steps=10)


@pytest.mark.parametrize(("world_size", "micro_batches"), [(2, 1), (3, 2), (1, 4), (12, 1)])
def test_steps_do_not_depend_on_the_world_size(backend, world_size, micro_batches):
    whole = [step.rows() for step in backend.MixedSampler(SMALL, STAGES, 8, 12, steps=12)]
    layout = {"world_size": world_size, "micro_batches": micro_batches}
    joined = [[] for _ in whole]
    for rank in range(world_size):
        for number, batch in enumerate(
            backend.MixedSampler(SMALL, STAGES, 8, 12, steps=12, rank=rank, **layout)
        ):
            joined[number // micro_batches] += batch.rows()
    assert joined == whole


@pytest.mark.parametrize("strategy", ["bfd_split", "wrapped"])
def test_each_pass_serves_every_token_once_in_a_fresh_order(strategy):
    sources = random_sources(2, documents=30, longest=24)
    stages = [
        (0, {"source 0": 1, "source 1": 1}),
        (20, {"source 1": 1}),
        (30, {"source 0": 3, "source 1": 1}),
    ]
    sampler = fast.MixedSampler(sources, stages, 16, 4, steps=70, strategy=strategy)
    pieces = [piece for step in sampler for row in step for piece in row]
    for first, lengths in zip((0, 30), sources.values()):
        every_token = Counter(
            (first + number, at) for number, length in enumerate(lengths) for at in range(length)
        )
        served = [
            (piece.document, piece.start + at)
            for piece in pieces
            if first <= piece.document < first + 30
            for at in range(piece.length)
        ]
        size = len(every_token)
        passes = [tuple(served[start : start + size]) for start in range(0, len(served) - size + 1, size)]
        assert len(set(passes)) == len(passes) >= 4
        assert all(Counter(tokens) == every_token for tokens in passes)


def test_resuming_at_every_step_on_other_ranks(backend):
    sampler = backend.MixedSampler(SMALL, STAGES, 8, 4, steps=14)
    whole = [step.rows() for step in sampler]
    assert min(used.passes for used in sampler.usage().values()) > 2
    for stop in range(15):
        list(islice(sampler, stop))
        state = json.loads(json.dumps(sampler.state_dict(next_step=None if stop else 0)))
        ranks = [fast.MixedSampler(SMALL, STAGES, 8, 4, steps=14, rank=rank, world_size=2) for rank in (0, 1)]
        for resumed in ranks:
            resumed.load_state_dict(state)
            resumed.set_epoch(0)
        assert [first.rows() + second.rows() for first, second in zip(*ranks)] == whole[stop:]


def test_a_run_can_be_made_longer_from_its_last_state(backend):
    short, long = (backend.MixedSampler(SMALL, STAGES, 8, 4, steps=steps) for steps in (10, 14))
    whole, served = [step.rows() for step in long], [step.rows() for step in short]
    with pytest.raises(StateError, match="saved after 14 steps, but this run has steps=10"):
        short.load_state_dict(long.state_dict())
    long.load_state_dict(short.state_dict())
    assert served + [step.rows() for step in long] == whole


@pytest.mark.parametrize(
    "change",
    [
        {"weights": STAGES[:2]},
        {"weights": [STAGES[0], (5, STAGES[1][1]), STAGES[2]]},
        {"weights": [(0, {"web": 2, "code": 1}), *STAGES[1:]]},
        {"sources": dict(reversed(SMALL.items()))},
        {"sources": SMALL | {"books": [20]}},
        {"sources": SMALL | {"books": [19, 3], "code": [5, 3, 8, 1]}},
        {"seed": 1},
        {"strategy": "bfd"},
        {"rows_per_step": 2},
    ],
)
def test_a_state_from_another_past_is_refused(backend, change):
    arguments = {"sources": SMALL, "weights": STAGES, "max_length": 8, "rows_per_step": 4, "steps": 12}
    state = backend.MixedSampler(**arguments).state_dict(10)
    with pytest.raises(StateError, match="the state has another past"):
        backend.MixedSampler(**arguments | change).load_state_dict(state)


def test_the_scale_and_order_of_the_weights_do_not_matter(backend):
    first = backend.MixedSampler(SMALL, {"code": 0.3, "web": 0.7}, 8, 4, steps=3)
    second = backend.MixedSampler(SMALL, [[0, {"web": np.int64(70), "books": 0, "code": 30}]], 8, 4, steps=3)
    assert first.state_dict() == second.state_dict()
    assert first.stages == [(0, {"books": 0, "code": 0.3, "web": 0.7})]


def test_it_keeps_its_own_lengths_and_survives_pickling():
    sources = random_sources(2)
    sampler = fast.MixedSampler(sources, dict.fromkeys(sources, 1), 64, 4, steps=30)
    whole = [step.rows() for step in sampler]
    sources["source 0"][:] = 1
    assert [step.rows() for step in pickle.loads(pickle.dumps(sampler))] == whole


@pytest.mark.parametrize("strategy", ["bfd_split", "wrapped"])
def test_memory_does_not_grow_with_the_tokens(strategy):
    def build():
        sources = {"books": [10**12 + 3] * 4, "web": [5, 9]}
        return fast.MixedSampler(sources, {"books": 1, "web": 1}, 64, 8, steps=100, strategy=strategy).step(
            99
        )

    build()
    tracemalloc.start()
    build()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 200_000


def test_a_long_run_past_max_passes_is_refused_without_its_walk():
    """Its 10^12 steps would take days."""
    stages = [(0, {"web": 1}), (10**12 - 10**6, {"web": 1, "books": 1})]
    sources = {"web": [10**15, 5], "books": [19, 3]}
    with pytest.raises(OptionError, match=r"at least \d+.* passes over source 'books', above max_passes=4"):
        fast.MixedSampler(sources, stages, 8, 64, steps=10**12, max_passes=4)


@given(mixtures(), st.integers(1, 40))
def test_the_passes_that_are_known_beforehand_are_never_too_many(arguments, stretch):
    arguments |= {"overlong": "cut", "steps": arguments["steps"] * stretch}
    arguments["weights"] = [(stretch * first_step, *rest) for first_step, *rest in arguments["weights"]]
    sampler = fast.MixedSampler(**arguments)
    [phase], [rows] = sampler._options.phases(), sampler._phases
    for least, used in zip(least_passes(phase, rows.plans), sampler.usage().values(), strict=True):
        assert least <= used.passes


def test_balanced_steps_keep_their_rows_and_even_out_the_ranks():
    sources = {"books": [4096] * 50, "chats": np.random.default_rng(0).integers(5, 40, 900)}
    plain, balanced = (
        [
            step.rows()
            for step in fast.MixedSampler(sources, {"books": 1, "chats": 3}, 256, 24, steps=9, balanced=flag)
        ]
        for flag in (False, True)
    )
    assert list(map(sorted, plain)) == list(map(sorted, balanced))
    costs = np.array([[sum(piece.length**2 for piece in row) for row in step] for step in balanced])
    for ranks in (2, 4, 8):
        of_ranks = costs.reshape(9, ranks, -1).sum(axis=2)
        assert (np.ptp(of_ranks, axis=1) <= np.ptp(costs, axis=1)).all()


def test_a_stage_with_longer_rows_serves_whole_what_its_pass_has_not_begun():
    stages = [(0, {"books": 1}), (5, {"books": 1}, {"max_length": 64})]
    sampler = fast.MixedSampler({"books": [64] * 40}, stages, 8, 1, steps=30)
    begun = {piece.document for step in range(5) for [piece] in sampler.step(step)}
    later = [piece for step in range(5, 30) for row in sampler.step(step) for piece in row]
    assert all((piece.length == 64) == (piece.document not in begun) for piece in later)
