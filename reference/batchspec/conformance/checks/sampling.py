"""What every DD sampler keeps, whatever its random generator."""

import math
from collections import Counter
from itertools import pairwise
from statistics import correlation
from typing import Any

from hypothesis import strategies as st

from batchspec import reference
from batchspec.conformance.checks.steps import (
    counted,
    few_shards_at_a_time,
    fresh_orders,
    no_repeats,
    ranks_join,
    reseeded,
    seeds_do_not_collide,
    served,
)
from batchspec.conformance.scenario import Scenario, all_of, cases, natural_lengths, under
from batchspec.conformance.trial import Case, Trial
from batchspec.conformance.verdicts import Broken, expect
from batchspec.reference.packing.decomposition import tails_of
from batchspec.reference.sampling.buckets import Bucket, apply_curriculum
from batchspec.spec import Piece
from batchspec.spec.options.decomposition import DDOptions
from batchspec.spec.shapes import JsonObject

_NOT_OPTIONS = ("epoch", "rank", "world_size", "micro_batches")


def _options(trial: Trial) -> DDOptions:
    return DDOptions(
        **{name: value for name, value in trial.case.options.items() if name not in _NOT_OPTIONS}
    )


def _step_lengths(result: JsonObject) -> list[int]:
    return [step[0][0][2] if step else 0 for step in result["steps"]]


def all_pieces(trial: Trial) -> None:
    expect("the pieces are not the decomposition", sorted(trial.wanted["rows"]), sorted(trial.result["rows"]))


def tail(trial: Trial) -> None:
    kept = sum(length for row in trial.result["rows"] for _, _, length in row)
    expect("the tail is not what is left below min_length", trial.wanted["ledger"]["tokens_out"], kept)
    if "ledger" in trial.result:
        expect(
            "the tail is miscounted",
            trial.wanted["ledger"]["dropped"],
            trial.result["ledger"].get("dropped"),
            trivial=True,
        )


def real_pieces(trial: Trial) -> None:
    options = _options(trial)
    plan = reference.decompose(
        trial.case.input,
        min_length=options.min_length,
        max_length=options.max_length,
        next_token=options.next_token,
    )
    expect(
        "a step holds pieces that are not in the decomposition",
        [],
        sorted(set(served(trial)) - {row[0] for row in plan}),
    )


def full_steps(trial: Trial) -> None:
    tokens = (
        trial.option("tokens_per_step") // trial.option("world_size", 1) // trial.option("micro_batches", 1)
    )
    for step in trial.result["steps"]:
        lengths = [[length for _, _, length in row] for row in step]
        if sum(map(sum, lengths)) != tokens or any(row != lengths[0][:1] for row in lengths):
            raise Broken("a step does not have tokens_per_step tokens in rows of one length", tokens, lengths)


def packed_tails(trial: Trial) -> None:
    """Each step has pieces of one length, or whole tails in rows that they fit. Less than a step of tails is lost."""
    options = _options(trial)
    tails = {
        tail for tail in tails_of(trial.case.input, options.min_length, options.next_token) if tail.length
    }
    unserved = tails - set(served(trial))
    for step in trial.result["steps"]:
        rows = [[Piece(*piece) for piece in row] for row in step]
        if not any(piece.length < options.min_length for row in rows for piece in row):
            continue
        strange = [piece for row in rows for piece in row if piece not in tails]
        expect("a step of tails holds pieces that are no tails", [], strange)
        expect(
            "a step of tails has the wrong number of rows",
            options.tokens_per_step // options.min_length,
            len(rows),
        )
        if (longest := max(sum(piece.length for piece in row) for row in rows)) > options.min_length:
            raise Broken("a row of tails is longer than min_length", options.min_length, longest)
    if sum(tail.length for tail in unserved) >= options.tokens_per_step:
        raise Broken(
            "tails that would fill a step are not served", "less than a step of them", sorted(unserved)
        )


def step_counts(trial: Trial) -> None:
    """A bucket's steps may be rounded down to whole cycles."""
    wanted, actual = (Counter(_step_lengths(result)) for result in (trial.wanted, trial.result))
    spare = trial.option("cycles", 1) * trial.option("micro_batches", 1)
    if actual not in (wanted, Counter({length: steps - steps % spare for length, steps in wanted.items()})):
        raise Broken("the buckets have the wrong numbers of steps", dict(wanted), dict(actual))


def cycles(trial: Trial) -> None:
    """The steps fall into cycles, each with its share of every bucket, rounded up or down."""
    lengths, count = _step_lengths(trial.result), trial.option("cycles", 1)
    totals = Counter(lengths)

    def is_a_cycle(steps: list[int]) -> bool:
        return all(abs(steps.count(length) - total / count) < 1 for length, total in totals.items())

    least, ends = sum(total // count for total in totals.values()), {0}
    for _ in range(count):
        spans = ((start, start + least + more) for start in ends for more in range(len(totals) + 1))
        ends = {end for start, end in spans if end <= len(lengths) and is_a_cycle(lengths[start:end])}
    if len(lengths) not in ends:
        raise Broken("the cycles do not share the steps as they should", _step_lengths(trial.wanted), lengths)


def odds(trial: Trial) -> None:
    """Throughout each cycle, every bucket's draws stay within five standard deviations of its odds."""
    options, lengths, count = _options(trial), _step_lengths(trial.result), trial.option("cycles", 1)
    buckets = [Bucket(length, [], steps=lengths.count(length)) for length in options.buckets]
    apply_curriculum(buckets, options)
    size = len(lengths) // count
    for cycle in (lengths[number * size : (number + 1) * size] for number in range(count)):
        left = Counter(cycle)
        expected, variance = dict.fromkeys(left, 0.0), dict.fromkeys(left, 0.0)
        drawn = Counter[int]()
        for step, length in enumerate(cycle, 1):
            open_odds = {bucket.length: bucket.odds for bucket in buckets if left[bucket.length]}
            left[length] -= 1
            drawn[length] += 1
            for own, weight in open_odds.items():
                share = weight / sum(open_odds.values())
                expected[own] += share
                variance[own] += share * (1 - share)
            if any(abs(drawn[own] - expected[own]) > 5 * math.sqrt(variance[own]) + 3 for own in expected):
                wanted = {own: round(value) for own, value in expected.items()}
                raise Broken(f"the first {step} draws of a cycle do not follow the odds", wanted, dict(drawn))


def independent_draws(trial: Trial) -> None:
    """Under equal odds on two buckets, about half the steps change length."""
    drawn = _step_lengths(trial.result)[: min(Counter(_step_lengths(trial.wanted)).values())]
    changes = sum(before != after for before, after in pairwise(drawn))
    if abs(changes - len(drawn) / 2) > 2.5 * math.sqrt(len(drawn)) + 2:
        raise Broken("steps are not drawn one by one", f"about {len(drawn) // 2} changes of length", changes)


def shuffled(trial: Trial) -> None:
    """One piece for each document, and all of them are served."""
    order = [piece.document for piece in served(trial)]
    expect("the shuffle loses or repeats items", [], sorted(set(range(len(trial.case.input))) - set(order)))
    rises = sum(before < after for before, after in pairwise(order))
    same_parity = sum(at % 2 == item % 2 for at, item in enumerate(order))
    if max(abs(count - len(order) / 2) for count in (rises, same_parity)) > 2.5 * math.sqrt(len(order)) + 2:
        raise Broken("the order is not well mixed", "a shuffle", order[:20])


def _by_bucket(trial: Trial) -> dict[int, list[int]]:
    """The documents of each bucket's pieces, in the order served."""
    buckets: dict[int, list[int]] = {}
    for piece in served(trial):
        buckets.setdefault(piece.length, []).append(piece.document)
    return buckets


def buckets_shuffled_whole(trial: Trial) -> None:
    """Each document has one piece in each bucket. A part that a mixture or a cycle takes is a random one."""
    count = len(trial.case.input)
    orders = [_by_bucket(own) for own in (trial, trial.varied(seed=trial.option("seed", 0) + 1))]
    for length, order in orders[0].items():
        neighbours = sum(abs(before - after) == 1 for before, after in pairwise(order))
        drift = abs(correlation(order, range(len(order))))
        off_centre = abs(sum(order) / len(order) / count - 0.5)
        if neighbours > 16 or max(drift, 3 * off_centre) > 5 / math.sqrt(len(order)):
            raise Broken("a bucket is not shuffled whole", "a shuffle", order[:20])
        if order == orders[1].get(length):
            raise Broken("the seed does not reach the shuffle of a bucket", "another order", order[:20])


def each_part_changes(trial: Trial) -> None:
    """Another epoch shuffles every bucket anew, takes another part of it, and draws other lengths."""
    later = trial.varied(epoch=trial.option("epoch", 0) + 1)
    for length, order in _by_bucket(trial).items():
        other = _by_bucket(later).get(length, [])
        if order == other or (trial.option("mixture") and set(order) == set(other)):
            raise Broken("the next epoch takes the same pieces of a bucket again", "other pieces", order[:20])
    lengths = _step_lengths(trial.result)
    if lengths == _step_lengths(later.result):
        raise Broken(
            "the next epoch has the same order of lengths", "other draws", lengths[:20], trivial=True
        )


def averages(trial: Trial) -> None:
    if not all(math.isclose(trial.result[key], value, rel_tol=1e-6) for key, value in trial.wanted.items()):
        raise Broken("the averages are off", trial.wanted, trial.result)


sound = all_of(
    under("DD-4", full_steps),
    under("DD-1", real_pieces),
    under("DD-5", no_repeats),
    under("DD-6", step_counts),
    under("DD-6", counted),
)
sound_tails = all_of(packed_tails, no_repeats, counted)

_RANGE: JsonObject = {"min_length": 2, "max_length": 8}
_LENGTHS = st.lists(st.integers(0, 40), max_size=8)
_CORPUS = _LENGTHS.map(lambda lengths: [30, 15, 15, 15, *lengths])  # Every bucket fills a step of 8.
_STEPS: JsonObject = {**_RANGE, "tokens_per_step": 8, "seed": st.integers(0, 9)}
_VALID = {"DD-4": full_steps, "DD-1": real_pieces, "DD-5": no_repeats, "DD-6": step_counts}
_FLAT = {"tokens_per_step": 1, "min_length": 1, "max_length": 1}
_EVEN = Case(
    [3] * 300 + [1] * 300, {"tokens_per_step": 2, "min_length": 1, "max_length": 2, "curriculum": "uniform"}
)
_MIXED = Case([15] * 24, {**_RANGE, "tokens_per_step": 8})


def _curriculum(name: str, rule: str, **options: Any) -> Scenario:
    lengths = [7] * 200 + [3] * 200 + [1] * 400 + [4] * 400 * ("scale_odds" in options)
    fixed = Case(lengths, {"tokens_per_step": 4, "min_length": 1, "max_length": 4, **options})
    return Scenario(name, "dd_steps", {rule: odds}, fixed=[fixed])


_SEVENS: JsonObject = {"tokens_per_step": 8, "min_length": 1, "max_length": 4}
_NATURAL = [*natural_lengths(150, 900), 70_000]
_REAL: JsonObject = {"min_length": 256, "max_length": 8192}
_ON_RANKS = [
    Case(
        [7] * 12 * world_size, _SEVENS | {"tokens_per_step": 8 * world_size, "world_size": world_size} | more
    )
    for world_size, more in (
        (2, {"epoch": 1}),
        (2, {"seed": 3, "cycles": 2}),
        (2, {"micro_batches": 2, "epoch": 2}),
        (2, {"mixture": [16, 32, 48], "epoch": 1}),
        (3, {}),
        (4, {"epoch": 2, "seed": 1}),
    )
] + [Case([1] * 70, _FLAT | {"tokens_per_step": 32, "world_size": 32, "epoch": epoch}) for epoch in (0, 1)]
_UNLIKE_BUCKETS = [
    Case(
        [15] * a + [7] * b + [3] * c + [2] * d,
        {**_RANGE, "tokens_per_step": 8, "curriculum": name, "cycles": count},
    )
    for name in ("grow_linear", "grow_p2", "uniform")
    for a, b, c, d, count in (
        (4, 0, 0, 60, 1),
        (9, 5, 30, 0, 2),
        (24, 0, 0, 0, 3),
        (17, 20, 3, 11, 4),
        (40, 7, 9, 2, 1),
    )
]

SCENARIOS = [
    Scenario("pieces", "decompose", {"DD-1": all_pieces, "DD-2": tail}, cases(_LENGTHS, **_RANGE)),
    Scenario(
        "next-token-pieces", "decompose", {"DD-3": all_pieces}, cases(_LENGTHS, **_RANGE, next_token=True)
    ),
    Scenario("steps", "dd_steps", _VALID, cases(_CORPUS, **_STEPS)),
    Scenario(
        "next-token-steps", "dd_steps", {"DD-3": real_pieces}, cases(_CORPUS, **_STEPS, next_token=True)
    ),
    Scenario(
        "packed-tails",
        "dd_steps",
        {"DD-12": sound_tails},
        cases(_CORPUS, **_STEPS | {"min_length": 4}, tails="pack"),
    ),
    Scenario(
        "mixtures",
        "dd_steps",
        {"DD-6": step_counts},
        cases(
            _CORPUS,
            **_STEPS,
            mixture=st.tuples(st.integers(0, 8), st.integers(0, 16), st.integers(8, 48)).map(list),
        ),
    ),
    Scenario(
        "cycles",
        "dd_steps",
        {"DD-7": cycles, "DD-5": no_repeats},
        cases(_CORPUS, **_STEPS, cycles=st.integers(2, 4)),
    ),
    *(
        _curriculum(name.replace("_", "-"), "DD-8", curriculum=name)
        for name in ("uniform", "grow_linear", "grow_p2", "grow_p100", "shrink_p100")
    ),
    _curriculum("scaled-odds", "DD-8", curriculum="uniform", scale_odds=True),
    _curriculum("huge-odds", "RAND-3", curriculum=[1, 2**70, 2**71]),
    Scenario("draws", "dd_steps", {"DD-9": independent_draws}, fixed=[_EVEN]),
    Scenario(
        "shuffles",
        "dd_steps",
        {"RAND-2": shuffled},
        fixed=[Case([1] * size, _FLAT) for size in (255, 256, 257, 1025)],
    ),
    Scenario(
        "ranks",
        "dd_steps",
        {"STEP-1": all_of(full_steps, ranks_join)},
        cases(_CORPUS, **_STEPS | {"tokens_per_step": 16}, world_size=2, rank=0),
    ),
    Scenario(
        "windows-of-shards",
        "dd_steps",
        {"STEP-14": all_of(few_shards_at_a_time, no_repeats, reseeded("epoch"))},
        fixed=[Case([1] * 60, _FLAT | {"shard_window": 2, "shard_sizes": [10] * 6})],
    ),
    Scenario("seeds", "dd_steps", {"STEP-2": reseeded("seed")}, fixed=[_MIXED]),
    Scenario(
        "epochs", "dd_steps", {"STEP-2": reseeded("epoch"), "RAND-1": seeds_do_not_collide}, fixed=[_MIXED]
    ),
    Scenario(
        "real-sizes",
        "decompose",
        {"DD-1": all_of(all_pieces, under("DD-2", tail))},
        fixed=[
            Case(_NATURAL, _REAL),
            Case(
                [2**power + step for power in range(1, 18) for step in (-1, 0, 1)],
                {"min_length": 1, "max_length": 2**16},
            ),
            Case(
                [2**power + step for power in range(1, 12) for step in (0, 1, 2)],
                _REAL | {"next_token": True},
            ),
        ],
        broad=True,
    ),
    Scenario(
        "real-sizes",
        "dd_steps",
        {"DD-4": all_of(sound, under("DD-7", cycles))},
        fixed=[
            Case(_NATURAL, _REAL | {"tokens_per_step": 8192}),
            Case(_NATURAL, _REAL | {"tokens_per_step": 16_384, "epoch": 1, "cycles": 2}),
            Case(_NATURAL, _REAL | {"tokens_per_step": 8192, "next_token": True, "epoch": 2}),
            Case([70_000, 66_000], {"tokens_per_step": 2**16, "min_length": 2**15, "max_length": 2**16}),
        ],
        broad=True,
    ),
    Scenario(
        "unlike-buckets", "dd_steps", {"DD-7": all_of(sound, cycles)}, fixed=_UNLIKE_BUCKETS, broad=True
    ),
    Scenario(
        "odds-later-on",
        "dd_steps",
        {"DD-8": odds},
        fixed=[
            Case([7] * 96, _SEVENS | {"tokens_per_step": 4, "curriculum": "grow_p100", "cycles": 3}),
            Case([7] * 96, _SEVENS | {"tokens_per_step": 4, "curriculum": "shrink_p100", "epoch": 1}),
            Case(
                [5] * 100 + [4] * 100 + [1] * 700, _SEVENS | {"tokens_per_step": 4, "curriculum": "grow_p2"}
            ),
        ],
        broad=True,
    ),
    Scenario(
        "shuffled-whole",
        "dd_steps",
        {"DD-5": buckets_shuffled_whole, "STEP-2": each_part_changes},
        fixed=[
            Case([3] * 256, {"tokens_per_step": 8, "min_length": 1, "max_length": 2, **more})
            for more in ({}, {"cycles": 4}, {"mixture": [128, 256]})
        ],
        broad=True,
    ),
    Scenario("many-epochs", "dd_steps", {"STEP-2": fresh_orders}, fixed=[_MIXED], broad=True),
    Scenario(
        "many-ranks", "dd_steps", {"STEP-1": all_of(full_steps, ranks_join)}, fixed=_ON_RANKS, broad=True
    ),
    Scenario(
        "many-documents",
        "dd_steps",
        {"RAND-2": all_of(no_repeats, shuffled)},
        fixed=[Case([1] * count, _FLAT | {"tokens_per_step": 64}) for count in (1024, 8320, 66_560)],
        broad=True,
        growing=True,
    ),
]
