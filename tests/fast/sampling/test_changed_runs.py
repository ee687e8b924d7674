"""Runs that skip steps, and runs whose plan changes between restarts."""

import json
from collections import Counter
from fractions import Fraction
from itertools import islice

import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchspec import fast, reference
from batchspec.spec import OptionError, StateError
from batchspec.spec.states import arguments_of
from tests.fast.collation.test_trees import agent_runs

LENGTHS = st.lists(st.integers(0, 30), max_size=6).map(lambda drawn: [*drawn, 3])
SETTINGS = st.fixed_dictionaries(
    {}, optional={"max_length": st.integers(2, 12), "rows_per_step": st.sampled_from([2, 4, 6])}
)


@st.composite
def histories(draw):
    """Each launch's arguments, and the step before which it is stopped. A launch keeps only the last one's past."""
    run = {
        "max_length": draw(st.integers(2, 12)),
        "rows_per_step": draw(st.sampled_from([2, 4])),
        "strategy": draw(st.sampled_from(["bfd_split", "wrapped"])),
        "balanced": draw(st.booleans()),
        "seed": draw(st.integers(0, 3)),
    }
    sources, stages, skip, done, launches = {"first": draw(LENGTHS)}, [], set(), 0, []
    for launch in range(draw(st.integers(2, 4))):
        if draw(st.booleans()):
            sources = sources | {f"added at {launch}": draw(LENGTHS)}
        weights = st.dictionaries(st.sampled_from(list(sources)), st.sampled_from([0.1, 1, 3]), min_size=1)
        steps = done + draw(st.integers(1, 8))
        future = st.sets(st.integers(done, steps - 1), max_size=2)
        stages = [stage for stage in stages if stage[0] < done] or [(0, draw(weights), {})]
        stages += [(step, draw(weights), draw(SETTINGS)) for step in sorted(draw(future) - {0})]
        stop = draw(st.integers(done + 1, steps))
        skip = {step for step in skip if step < done} | draw(future) - {stop - 1}
        launches.append((run | {"sources": sources, "weights": stages, "steps": steps, "skip": skip}, stop))
        done = stop
    return launches


def check_passes(steps, sources):
    """After every step, no token of a source has come twice more than another."""
    first = 0
    for lengths in sources.values():
        times = Counter(
            {(first + number, at): 0 for number, length in enumerate(lengths) for at in range(length)}
        )
        for step in steps:
            for document, start, length in (piece for row in step for piece in row):
                if first <= document < first + len(lengths):
                    times.update((document, at) for at in range(start, start + length))
            assert max(times.values()) - min(times.values()) <= 1
        first += len(lengths)


def check_shares(steps, plan):
    owners = [name for name, lengths in plan["sources"].items() for _ in lengths]
    stages, max_length, lags = (
        {first: rest for first, *rest in plan["weights"]},
        plan["max_length"],
        Counter(),
    )
    for number, step in enumerate(steps):
        if number in stages:
            weights, settings = stages[number]
            exact = {name: Fraction(str(weight)) for name, weight in weights.items()}
            if settings.get("max_length", max_length) != max_length:
                max_length, lags = settings["max_length"], Counter()
        for row in step:
            tokens = sum(piece.length for piece in row)
            assert tokens <= max_length
            assert owners[row[0].document] in exact
            lags.update({name: tokens * weight / sum(exact.values()) for name, weight in exact.items()})
            lags[owners[row[0].document]] -= tokens
        assert max(map(abs, lags.values())) <= 2 * max_length + 1e-9


@given(histories(), st.data())
def test_a_run_with_any_history_is_the_run_of_its_final_plan(launches, data):
    state, served, done = None, [], 0
    for arguments, stop in launches:
        backend, world_size = data.draw(st.sampled_from([(fast, 1), (fast, 2), (reference, 1)]))
        ranks = [
            backend.MixedSampler(**arguments, rank=rank, world_size=world_size) for rank in range(world_size)
        ]
        for sampler in ranks if state else ():
            sampler.load_state_dict(state)
        count = len(set(range(done, stop)) - arguments["skip"])
        for shares in zip(*(list(islice(sampler, count)) for sampler in ranks)):
            served.append([row for share in shares for row in share.rows()])
        state, done = json.loads(json.dumps(ranks[0].state_dict())), stop

    final, _ = launches[-1]
    assert served == [step.rows() for step in fast.MixedSampler(**final)][: len(served)]
    unskipped = [step.rows() for step in fast.MixedSampler(**final | {"skip": ()})]
    assert served == [step for number, step in enumerate(unskipped[:done]) if number not in final["skip"]]
    check_passes(unskipped, final["sources"])
    check_shares(unskipped, final)


@given(histories(), histories(), st.sampled_from(["weights", "skip", "seed", "max_length", "rows_per_step"]))
def test_a_state_that_loads_has_the_same_past(launches, others, changed):
    (arguments, stop), (other, _) = launches[-1], others[-1]
    saved = fast.MixedSampler(**arguments)
    past = [step.rows() for step in islice(saved, len(set(range(stop)) - arguments["skip"]))]
    try:
        resumed = fast.MixedSampler(**arguments | {changed: other[changed]})
        own_past = [step.rows() for step in islice(resumed, len(past))]
        resumed.load_state_dict(saved.state_dict())
    except (OptionError, StateError):
        return
    assert own_past == past


def test_a_source_that_was_never_drawn_may_change(backend):
    stages = [(0, {"web": 1}), (3, {"late": 1})]
    first = backend.MixedSampler({"late": [4], "web": [4, 3, 2]}, stages, 4, 1, steps=5)
    grown = backend.MixedSampler({"late": [4, 4], "web": [4, 3, 2]}, stages, 4, 1, steps=5)
    grown.load_state_dict(first.state_dict(3))
    assert sorted(piece.document for [[piece]] in grown) == [0, 1]
    with pytest.raises(StateError, match="source 'late' had 1 documents, and now has 2"):
        grown.load_state_dict(first.state_dict(4))


def test_trees_go_on_in_longer_rows_and_refuse_shorter_ones():
    def build(backend, max_length):
        sources = {"runs": backend.TokenStore.from_examples(agent_runs(2)).trees(True), "web": [9, 70, 4]}
        stages = [(0, {"runs": 3, "web": 1}), (1, {"runs": 3, "web": 1}, {"max_length": max_length})]
        return backend.MixedSampler(sources, stages, 128, 2, steps=6, skip=[2])

    ours, theirs = build(fast, 200), build(reference, 200)
    assert ours.serves_trees
    assert [step.rows() for step in ours] == [step.rows() for step in theirs]
    assert (ours.ledger, ours.usage(), ours.state_dict()) == (
        theirs.ledger,
        theirs.usage(),
        theirs.state_dict(),
    )
    with pytest.raises(OptionError, match="MIX-12: the stage at step 1 has shorter rows than the trees"):
        build(fast, 16)


SAMPLERS = {
    "PackedSampler": {"max_length": 8, "rows_per_step": 2, "strategy": "bfd_split", "balanced": True},
    "DDSampler": {"tokens_per_step": 8, "min_length": 2, "max_length": 4},
}
CORPUS = [7, 3, 16, 9, 1, 12, 5]


@given(st.sampled_from(list(SAMPLERS)), st.sets(st.integers(0, 16), max_size=6), st.integers(1, 2), st.data())
def test_skipped_steps_are_counted_and_the_others_stay_through_epochs_and_restarts(kind, skip, parts, data):
    def build(backend, **options):
        return getattr(backend, kind)(CORPUS, **SAMPLERS[kind], micro_batches=parts, **options)

    whole, ours, theirs = build(fast), build(fast, skip=skip), build(reference, skip=skip)
    for epoch in range(3):
        for sampler in (whole, ours, theirs):
            sampler.set_epoch(epoch)
        numbered = [(epoch * whole.num_steps + at // parts, rows.rows()) for at, rows in enumerate(whole)]
        kept = [rows for number, rows in numbered if number not in skip]
        assert [rows.rows() for rows in ours] == [rows.rows() for rows in theirs] == kept
        assert len(ours) == len(kept)
        tokens = sum(piece.length for rows in kept for row in rows for piece in row)
        assert ours.ledger == theirs.ledger
        assert (
            ours.ledger.tokens_out
            == tokens
            == whole.ledger.tokens_out - ours.ledger.dropped.get("skipped", 0)
        )
        assert ours.ledger.padding == len(kept) // parts * (16 if kind == "PackedSampler" else 8) - tokens

        consumed, resumed = data.draw(st.integers(0, len(kept) // parts)), build(fast, skip=skip)
        resumed.load_state_dict(ours.state_dict(consumed))
        assert [rows.rows() for rows in resumed] == kept[consumed * parts :]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("PackedSampler", SAMPLERS["PackedSampler"] | {"drop_last": True}),
        ("DDSampler", SAMPLERS["DDSampler"] | {"weights": {"a": 0.3, "b": 0.7}, "token_budget": 32}),
        (
            "MixedSampler",
            {"weights": [(0, {"a": 0.1, "b": 0.2}), (2, {"b": 1}, {"max_length": 4})], "steps": 5}
            | {"max_length": 8, "rows_per_step": 2},
        ),
    ],
)
def test_a_plan_as_json_makes_its_sampler_again(backend, kind, options):
    lengths = {"a": CORPUS, "b": CORPUS} if "weights" in options else CORPUS
    sampler = getattr(backend, kind)(lengths, **options)
    plan = json.loads(json.dumps(sampler.plan_dict()))
    again = getattr(backend, plan["sampler"])(lengths, **arguments_of(plan))
    assert [step.rows() for step in again] == [step.rows() for step in sampler]
    assert again.plan_dict() == plan
