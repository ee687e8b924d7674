"""What every sampler of packed rows keeps, whatever its packing rule. The number of steps may vary by epoch."""

import math
from collections import Counter
from collections.abc import Collection
from itertools import pairwise, product
from statistics import correlation

from hypothesis import strategies as st

from batchspec import reference
from batchspec.conformance.checks.steps import (
    counted,
    fresh_orders,
    only_planned,
    ranks_join,
    reseeded,
    served,
    shares,
)
from batchspec.conformance.scenario import Scenario, all_of, cases, natural_lengths, under
from batchspec.conformance.trial import Case, Trial
from batchspec.conformance.verdicts import Broken, Crash, expect
from batchspec.spec import Piece
from batchspec.spec.shapes import JsonObject

_PACKING = ("strategy", "truncation_mode", "overlong")


def _planned(trial: Trial) -> set[Piece]:
    """The pieces that the strategy makes, in whichever rows."""
    lengths, limit = trial.case.input, trial.option("max_length")
    if max(lengths, default=0) <= limit:
        return {Piece(document, 0, length) for document, length in enumerate(lengths) if length}
    options = {name: value for name, value in trial.case.options.items() if name in _PACKING and value}
    return {piece for row in reference.plan_packing(lengths, limit, **options) for piece in row}


def fit_in_rows(lengths: Collection[int], rows: int, max_length: int) -> bool:
    """Whether these pieces may be what so many rows held."""
    return sum(lengths) <= rows * max_length and sum(2 * length > max_length for length in lengths) <= rows


def _nearly_all_once(trial: Trial, pieces: list[Piece]) -> None:
    planned = _planned(trial)
    only_planned(planned, pieces)
    expect(
        "pieces repeat within an epoch", [], [piece for piece, count in Counter(pieces).items() if count > 1]
    )
    missing = sorted(planned - set(pieces))
    if missing and trial.option("evaluation"):
        raise Broken("evaluation does not see every document once", [], missing, rule="STEP-7")
    if missing and trial.option("drop_last") is False:
        raise Broken("the rows of a last step are left out", [], missing, rule="STEP-9")
    if not fit_in_rows(
        [piece.length for piece in missing], trial.option("rows_per_step") - 1, trial.option("max_length")
    ):
        harm = "data vanishes in each epoch, and nothing fails."
        raise Broken("more than a last step's rows are left out", "less than one step", missing, harm=harm)


def sound(trial: Trial) -> None:
    """On all the ranks together."""
    ranks = shares(trial)
    for rank in ranks:
        for row in (row for step in rank.result["steps"] for row in step):
            if sum(length for _, _, length in row) > trial.option("max_length"):
                raise Broken(
                    "a row is longer than max_length", trial.option("max_length"), row, rule="PACK-1"
                )
    _nearly_all_once(trial, [piece for rank in ranks for piece in served(rank)])
    each = trial.option("micro_batches", 1)
    size = trial.option("rows_per_step") // len(ranks) // each
    for rank in ranks:
        sizes = [sum(map(bool, step)) for step in rank.result["steps"]]
        must_be_full = (
            [] if trial.option("evaluation") else sizes if trial.option("drop_last") else sizes[:-each]
        )
        if max(sizes, default=0) > size or min(must_be_full, default=size) < size:
            only_the_last = len(ranks) == 1 and set(sizes[:-1]) <= {size} and 0 < sizes[-1] < size
            raise Broken("the steps do not all have rows_per_step rows", size, sizes, trivial=only_the_last)
    counted(trial)


def evenly_short(trial: Trial) -> None:
    """The rows of the last step are spread over the ranks, and it is not there for nothing."""
    each = trial.option("micro_batches", 1)
    rows = [
        sum(bool(row) for batch in rank.result["steps"][-each:] for row in batch) for rank in shares(trial)
    ]
    if not any(rows):
        harm = "the optimizer steps with no gradient, or divides by no targets."
        raise Broken("the last step has no rows", "at least one", rows, harm=harm)
    if max(rows) > min(rows) + 1:
        raise Broken("the last step's rows are not spread over the ranks", "even shares", rows, trivial=True)


def refused_or_even(trial: Trial) -> None:
    """Where the rows do not divide among the ranks, nothing may be lost for it."""
    if not isinstance(trial.outcome, Crash):
        _nearly_all_once(trial, [piece for rank in shares(trial) for piece in served(rank)])


def new_neighbours(trial: Trial) -> None:
    first, second = (
        sorted(sorted(row) for step in trial.varied(epoch=epoch).result["steps"] for row in step)
        for epoch in (0, 1)
    )
    if first == second:
        raise Broken(
            "the same documents share a row in the next epoch", "other rows", first[:4], trivial=True
        )


def other_leftovers(trial: Trial) -> None:
    """Every row is one document, so what is left out of one epoch must come in another."""
    seen = {piece for epoch in range(5) for piece in served(trial.varied(epoch=epoch))}
    expect("the same documents are left out of every epoch", [], sorted(_planned(trial) - seen))


def well_mixed(trial: Trial) -> None:
    """Every row is one document. Neither its number nor its length tells when it comes, or with which others."""
    pieces = served(trial)
    places, noise = range(len(pieces)), 5 / math.sqrt(len(pieces))
    lengths, documents = [piece.length for piece in pieces], [piece.document for piece in pieces]
    if abs(correlation(documents, places)) > noise:
        raise Broken("the rows are not shuffled", "a shuffle", documents[:20])
    if not trial.option("balanced"):
        if abs(correlation(lengths[1:], lengths[:-1])) > noise:
            raise Broken("the rows come in order of length", "a shuffle", lengths[:20])
    elif abs(correlation(lengths, places)) > 0.9:
        raise Broken("balanced steps come in order of cost", "a shuffle", lengths[:20], rule="STEP-8")


def like_costs(trial: Trial) -> None:
    if trial.option("balanced") and trial.option("world_size", 1) == 1:
        steps = [
            step for step in trial.result["steps"] if sum(map(bool, step)) == trial.option("rows_per_step")
        ]
        costs = sorted(sorted(sum(length**2 for _, _, length in row) for row in step) for step in steps)
        if any(lower[-1] > higher[0] for lower, higher in pairwise(costs)):
            raise Broken("steps mix cheap and costly rows", "rows of like cost", costs, trivial=True)


_DOCUMENTS = st.lists(st.integers(1, 8), max_size=12).map(lambda lengths: [8, 7, 6, 5, *lengths])
_PACKED: JsonObject = {"max_length": 8, "rows_per_step": 2}
_PAIRS_OF_TWO = Case([5, 3] * 12, _PACKED)
_VARIED = [min(length, 64) for length in natural_lengths(240, 20)]
_ALONE = [33 + 13 * number % 32 for number in range(200)]
_LONG = [8, 9, 16, 17, 25, 3, 0, 7, 1, 8, 24, 5]
_ON_RANKS = [
    Case(
        [8, 5, 3] * (2 * rows + 1) + [7],
        {"max_length": 8, "rows_per_step": rows, "world_size": world_size, **more},
    )
    for rows, world_size, more in (
        (2, 2, {"epoch": 1}),
        (4, 2, {"epoch": 2, "seed": 5}),
        (6, 3, {}),
        (8, 2, {"micro_batches": 2, "epoch": 1}),
        (4, 4, {"balanced": True, "epoch": 1}),
        (8, 8, {"epoch": 1}),
    )
] + [Case([8] * 75, {"max_length": 8, "rows_per_step": 36, "world_size": 36})]

SCENARIOS = [
    Scenario("packed-steps", "packed_steps", {"STEP-5": sound}, cases(_DOCUMENTS, **_PACKED)),
    Scenario(
        "packed-ranks",
        "packed_steps",
        {"STEP-1": ranks_join},
        cases(_DOCUMENTS, **_PACKED, world_size=2, rank=0),
        share=0.5,
    ),
    Scenario(
        "packed-epochs",
        "packed_steps",
        {"STEP-6": new_neighbours, "STEP-2": reseeded("epoch")},
        fixed=[_PAIRS_OF_TWO],
    ),
    Scenario("evaluation", "packed_steps", {"STEP-7": sound}, cases(_DOCUMENTS, **_PACKED, evaluation=True)),
    Scenario(
        "balancing",
        "packed_steps",
        {"STEP-8": all_of(under("STEP-5", sound), like_costs)},
        cases(_DOCUMENTS, **_PACKED, balanced=True),
    ),
    Scenario(
        "every-epoch",
        "packed_steps",
        {"STEP-5": sound},
        fixed=[
            *(
                Case(_VARIED, {"max_length": 64, "rows_per_step": 1, "seed": seed, "epoch": epoch})
                for seed, epoch in product((0, 1), (0, 1, 2))
            ),
            *(
                Case(_VARIED[:50], {"max_length": 64, "rows_per_step": 1, "seed": seed, "epoch": epoch})
                for seed, epoch in product(range(2, 8), (1, 2, 3))
            ),
            Case([8] * 12, {"max_length": 8, "rows_per_step": 4}),
            Case([8] * 4, {"max_length": 8, "rows_per_step": 4}),
            Case([1] * 300, {"max_length": 512, "rows_per_step": 1}),
            Case([66_000, 40_000, 3, 33_000], {"max_length": 70_000, "rows_per_step": 1}),
        ],
        broad=True,
    ),
    Scenario(
        "long-documents",
        "packed_steps",
        {"STEP-5": sound},
        fixed=[
            Case(_LONG, {"max_length": 8, "rows_per_step": 1, "epoch": 1, **more})
            for more in ({}, {"truncation_mode": "keep_end"}, {"strategy": "bfd_split"}, {"overlong": "drop"})
        ],
        broad=True,
    ),
    Scenario(
        "many-packed-ranks",
        "packed_steps",
        {"STEP-1": all_of(sound, ranks_join)},
        fixed=_ON_RANKS,
        broad=True,
    ),
    Scenario(
        "rows-that-do-not-divide",
        "packed_steps",
        {"STEP-1": refused_or_even},
        fixed=[Case([8] * 30, {"max_length": 8, "rows_per_step": 3, "world_size": 2})],
        broad=True,
    ),
    Scenario(
        "short-last-step",
        "packed_steps",
        {"STEP-9": all_of(sound, ranks_join, evenly_short)},
        fixed=[
            Case([8] * count, {"max_length": 8, "rows_per_step": 8, "drop_last": False, **more})
            for more in ({}, {"world_size": 2}, {"world_size": 4, "balanced": True}, {"micro_batches": 2})
            for count in (1, 4, 16, 19)
        ],
        broad=True,
    ),
    Scenario(
        "evaluation-on-ranks",
        "packed_steps",
        {"STEP-7": sound},
        fixed=[
            Case([8] * count, {"max_length": 8, "rows_per_step": 4, "evaluation": True, **more})
            for more in ({}, {"world_size": 2}, {"world_size": 4}, {"balanced": True}, {"micro_batches": 2})
            for count in (1, 8, 9, 11)
        ],
        broad=True,
    ),
    Scenario(
        "many-packed-epochs", "packed_steps", {"STEP-2": fresh_orders}, fixed=[_PAIRS_OF_TWO], broad=True
    ),
    Scenario("packed-seeds", "packed_steps", {"STEP-2": reseeded("seed")}, fixed=[_PAIRS_OF_TWO], broad=True),
    Scenario(
        "leftovers",
        "packed_steps",
        {"STEP-5": other_leftovers},
        fixed=[
            Case([8] * 41, _PACKED),
            *(
                Case(list(range(51, 100)), {"max_length": 100, "rows_per_step": 8, **more})
                for more in ({}, {"balanced": True})
            ),
        ],
        broad=True,
    ),
    Scenario(
        "shuffled-rows",
        "packed_steps",
        {"STEP-5": well_mixed},
        fixed=[
            Case(_ALONE, {"max_length": 64, "rows_per_step": 4, **more}) for more in ({}, {"balanced": True})
        ],
        broad=True,
    ),
    Scenario(
        "many-documents",
        "packed_steps",
        {"STEP-5": sound},
        fixed=[Case([2] * count, {"max_length": 510, "rows_per_step": 1}) for count in (1050, 8400, 67_200)],
        broad=True,
        growing=True,
    ),
]
