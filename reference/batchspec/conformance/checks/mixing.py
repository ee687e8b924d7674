"""What every sampler of several sources keeps, whatever its random generator and its choice of the next source."""

from collections import Counter
from fractions import Fraction
from itertools import groupby, pairwise
from typing import NamedTuple

from hypothesis import strategies as st

from batchspec import reference
from batchspec.conformance.checks.resuming import (
    adopts_or_refuses,
    resumes,
    resumes_anywhere,
    through_restarts,
)
from batchspec.conformance.checks.sampling import full_steps, step_counts
from batchspec.conformance.checks.steps import no_repeats, only_planned, ranks_join, reseeded
from batchspec.conformance.scenario import Scenario, all_of, cases, natural_lengths, refused, under
from batchspec.conformance.trial import Case, Trial
from batchspec.conformance.verdicts import Broken, expect
from batchspec.spec import Piece
from batchspec.spec.shapes import JsonObject

_PACKING = ("strategy", "truncation_mode", "overlong")


class _Row(NamedTuple):
    """A row that was served, with the source of its first piece."""

    step: int
    source: str
    pieces: list[Piece]

    @property
    def tokens(self) -> int:
        return sum(piece.length for piece in self.pieces)


def _owners(trial: Trial) -> list[str]:
    """Each document's source."""
    return [name for name, lengths in trial.case.input.items() for _ in lengths]


def _rows(trial: Trial) -> list[_Row]:
    owners = _owners(trial)
    lengths = [length for source in trial.case.input.values() for length in source]
    rows = []
    for number, step in enumerate(trial.result["steps"]):
        for row in step:
            pieces = [Piece(*piece) for piece in row]
            for document, start, length in pieces:
                if not (0 <= document < len(lengths) and 0 <= start <= lengths[document] - length):
                    raise Broken("a piece lies outside its document", lengths, [document, start, length])
            if not pieces:
                raise Broken("a row is empty", "at least one piece", step)
            rows.append(_Row(number, owners[pieces[0].document], pieces))
    return rows


def _tokens(trial: Trial) -> dict[str, int]:
    rows = _rows(trial)
    return {name: sum(row.tokens for row in rows if row.source == name) for name in trial.case.input}


def _shares(trial: Trial, step: int) -> dict[str, Fraction]:
    weights = trial.option("weights")
    if isinstance(weights, list):
        weights = [given for first_step, given in weights if first_step <= step][-1]
    exact = {name: Fraction(str(weights.get(name, 0))) for name in trial.case.input}
    return {name: weight / sum(exact.values()) for name, weight in exact.items()}


def _tokens_in_a_pass(trial: Trial, name: str) -> int:
    given = {option: value for option, value in trial.case.options.items() if option in _PACKING}
    options: JsonObject = {"strategy": "bfd_split", **given}
    return reference.plan_packing(
        trial.case.input[name], trial.option("max_length"), **options
    ).ledger.tokens_out


def only_weighted_sources(trial: Trial) -> None:
    for row in _rows(trial):
        if _shares(trial, row.step)[row.source] == 0:
            raise Broken(f"step {row.step} serves a source whose weight is 0", "another source", row.source)


def any_scale(trial: Trial) -> None:
    scaled = {name: 8 * weight for name, weight in trial.option("weights").items()}
    expect(
        "weights eight times as large give other steps",
        trial.result["steps"],
        trial.varied(weights=scaled).result["steps"],
    )


def packed_alone(trial: Trial) -> None:
    owners = _owners(trial)
    for row in _rows(trial):
        sources = sorted({owners[piece.document] for piece in row.pieces})
        expect("a row holds several sources", [row.source], sources)
        if row.tokens > trial.option("max_length"):
            raise Broken("a row is longer than max_length", trial.option("max_length"), row.tokens)


def planned_pieces(trial: Trial) -> None:
    lengths = [length for source in trial.case.input.values() for length in source]
    given = {option: value for option, value in trial.case.options.items() if option in _PACKING}
    options: JsonObject = {"strategy": "bfd_split", **given}
    planned = {
        piece
        for row in reference.plan_packing(lengths, trial.option("max_length"), **options)
        for piece in row
    }
    only_planned(planned, [piece for row in _rows(trial) for piece in row.pieces])


def _none_twice_before_all_once(name: str, rows: list[_Row], size: int) -> None:
    """It is judged at the end of each step, since the order of a step's rows is free."""
    times, tokens = Counter[Piece](), 0
    for step, rows_of_step in groupby(rows, key=lambda row: row.step):
        for row in rows_of_step:
            times.update(row.pieces)
            tokens += row.tokens
        distinct_tokens = sum(piece.length for piece in times)
        fewest = min(times.values()) if distinct_tokens >= size else 0
        [(piece, most)] = times.most_common(1)
        if most > fewest + 1:
            raise Broken(
                f"documents of {name!r} repeat within a pass",
                "each piece once before any comes again",
                f"after step {step}, {piece} has come {most} times, and another piece {fewest} times",
            )


def read_in_passes(trial: Trial) -> None:
    for name in trial.case.input:
        rows, size = [row for row in _rows(trial) if row.source == name], _tokens_in_a_pass(trial, name)
        _none_twice_before_all_once(name, rows, size)
        if size > 12 * trial.option("max_length"):
            documents = [piece.document for row in rows for piece in row.pieces for _ in range(piece.length)]
            passes = [documents[first : first + size] for first in range(0, len(documents), size)]
            if any(before == after and len(set(before)) > 8 for before, after in pairwise(passes)):
                raise Broken(
                    f"a pass over {name!r} replays the one before", "a fresh order", "the same order"
                )


def whole_steps(trial: Trial) -> None:
    rows = trial.option("rows_per_step") // trial.option("world_size", 1)
    sizes = [len(step) for step in trial.result["steps"]]
    expect("the run is not `steps` steps of rows_per_step rows", [rows] * trial.option("steps"), sizes)


def bounded(trial: Trial) -> None:
    rows, bound = _rows(trial), 2 * trial.option("max_length")
    lags = dict.fromkeys(trial.case.input, Fraction(0))
    for step in range(len(trial.result["steps"])):
        shares = _shares(trial, step)
        for row in rows:
            if row.step == step:
                lags = {name: lag + shares[name] * row.tokens for name, lag in lags.items()}
                lags[row.source] -= row.tokens
        for name, lag in lags.items():
            if abs(lag) > bound + Fraction(1, 1000):  # MIX-2 rounds the shares.
                message = f"after step {step}, source {name!r} is far from its share"
                raise Broken(message, f"within {bound} tokens", round(float(abs(lag)), 1))


def limited(trial: Trial) -> None:
    """The adapter's own run without a limit says whether the limit is passed."""
    tokens = _tokens(trial.varied(max_passes=None))
    limit = Fraction(str(trial.option("max_passes")))
    if any(served > limit * _tokens_in_a_pass(trial, name) for name, served in tokens.items()):
        return refused(trial)
    expect("max_passes changes a run that is within it", tokens, _tokens(trial))


def counted(trial: Trial) -> None:
    if "usage" not in trial.result:
        raise NotImplementedError("the result has no usage")
    for name, tokens in _tokens(trial).items():
        size, available = _tokens_in_a_pass(trial, name), sum(trial.case.input[name])
        wanted = {
            "tokens": tokens,
            "passes": round(tokens / size, 6),
            "available": available,
            "unused": available - min(tokens, size),
        }
        reported = trial.result["usage"][name]
        expect(
            f"the use of {name!r} is miscounted",
            wanted,
            reported | {"passes": round(reported["passes"], 6)},
            trivial=True,
        )


def shared_buckets(trial: Trial) -> None:
    """Another way of rounding may move a piece for each source."""
    served = Counter((row.tokens, row.source) for row in _rows(trial))
    for length, source, _, given in trial.wanted["bucket_shares"]:
        if abs(served[length, source] - given // length) > len(trial.case.input):
            message = f"source {source!r} does not have its part of the pieces of length {length}"
            raise Broken(message, given // length, served[length, source])


_of_any_rank = all_of(
    under("MIX-5", whole_steps),
    under("MIX-3", only_weighted_sources),
    under("MIX-4", all_of(packed_alone, planned_pieces)),
)


def keeps_plain_text(trial: Trial) -> None:
    """MIX-11 refuses only documents that have a prompt."""
    if not any(row for step in trial.result["steps"] for row in step):
        raise Broken("documents with no prompt are not served", "some rows", trial.result["steps"])


def sound(trial: Trial) -> None:
    _of_any_rank(trial)
    if trial.option("world_size", 1) == 1:
        all_of(under("MIX-4", read_in_passes), under("MIX-6", bounded))(trial)
        if "usage" in trial.result:
            under("MIX-9", counted)(trial)


def sound_buckets(trial: Trial) -> None:
    all_of(full_steps, no_repeats, step_counts)(trial)
    if trial.option("world_size", 1) == 1:
        all_of(only_weighted_sources, shared_buckets)(trial)


_LENGTHS = st.lists(st.integers(1, 20), min_size=1, max_size=5)
_SOURCES = st.fixed_dictionaries({"books": _LENGTHS, "code": _LENGTHS, "web": _LENGTHS})
_WEIGHTS = st.fixed_dictionaries({"code": st.integers(0, 5), "web": st.integers(1, 5)})
_RUN: JsonObject = {"max_length": 8, "rows_per_step": 4, "steps": 8}
_EVEN: JsonObject = {**_RUN, "weights": {"code": 1, "web": 1}}
_STAGES = st.tuples(_WEIGHTS, _WEIGHTS).map(
    lambda drawn: [[0, drawn[0]], [3, {"books": 1}], [5, drawn[1]]],
)
_SHORT_AND_LONG = {"code": [2], "web": [8] * 14}
_SHARE = 0.3

# The names are in no order, and the weights are in another.
_UNSORTED = {"web": [8] * 9 + [5, 3] * 4, "chat": [2] * 9 + [7] * 5, "math": [19] * 5, "code": [8] * 7}
_FRACTIONS = {"math": 0.15, "code": 0.05, "web": 0.55, "chat": 0.25}
_LATER = [[0, {"web": 3, "chat": 1}], [2, {"code": 0.5, "web": 0.25}], [3, _FRACTIONS]]
_SMALL_RUN: JsonObject = {**_RUN, "weights": _LATER, "steps": 5}
_TWELVE = {f"source{number}": [8] * 6 for number in range(12)}
_TWO_BUCKETS: JsonObject = {"tokens_per_step": 8, "min_length": 1, "max_length": 2, "mixture": [40, 80]}
_THREE_SOURCES = {"web": [3] * 40, "chat": [3] * 40, "code": [3] * 40}

SCENARIOS = [
    Scenario(
        "sources",
        "mixed_steps",
        {
            "MIX-5": whole_steps,
            "MIX-1": only_weighted_sources,
            "MIX-2": all_of(only_weighted_sources, any_scale),
            "MIX-4": all_of(packed_alone, read_in_passes),
            "MIX-6": bounded,
            "MIX-9": counted,
        },
        cases(_SOURCES, weights=_WEIGHTS, seed=st.integers(0, 9), **_RUN),
        fixed=[Case(_SHORT_AND_LONG, _EVEN | {"steps": 40})],
        share=_SHARE,
    ),
    Scenario(
        "stages",
        "mixed_steps",
        {"MIX-3": only_weighted_sources, "MIX-4": read_in_passes, "MIX-6": bounded},
        cases(_SOURCES, weights=_STAGES, **_RUN),
        share=_SHARE,
    ),
    Scenario(
        "ranks",
        "mixed_steps",
        {"MIX-5": ranks_join},
        cases(_SOURCES, **_EVEN, world_size=2, rank=0),
        share=_SHARE / 2,
    ),
    Scenario(
        "limits",
        "mixed_steps",
        {"MIX-7": limited},
        fixed=[Case({"code": [8] * 8, "web": [8] * 8}, _EVEN | {"max_passes": most}) for most in (1.5, 3)],
    ),
    Scenario(
        "resuming",
        "mixed_resume",
        {"MIX-8": resumes},
        cases(
            _SOURCES,
            weights=_STAGES,
            **_RUN,
            stop=st.integers(0, 8),
            changes=st.sampled_from([{}, {"world_size": 2, "rank": 1}]),
        ),
        share=_SHARE / 2,
    ),
    Scenario(
        "buckets",
        "dd_mixed_steps",
        {"MIX-10": sound_buckets},
        fixed=[
            Case(
                {"code": [7] * 40, "web": web},
                {
                    "weights": {"code": 1, "web": 3},
                    "tokens_per_step": 8,
                    "min_length": 1,
                    "max_length": 4,
                    "mixture": [32, 64, 128],
                },
            )
            for web in ([7] * 40, [3] * 40 + [4] * 2)
        ],
    ),
    Scenario(
        "real-mixtures",
        "mixed_steps",
        {"MIX-6": sound},
        fixed=[
            Case(_UNSORTED, _RUN | {"weights": _FRACTIONS, "steps": 50}),
            Case(_UNSORTED, _RUN | {"weights": _LATER, "strategy": "bfd", "truncation_mode": "keep_end"}),
            Case(
                _UNSORTED,
                _RUN | {"weights": [[0, {"web": 9, "code": 1}], [20, {"web": 1, "code": 9}]], "steps": 30},
            ),
            Case(
                _TWELVE, _RUN | {"weights": {name: 12 - at for at, name in enumerate(_TWELVE)}, "steps": 30}
            ),
            Case(
                {"web": [8] * 100, "rare": [8] * 4},
                _RUN | {"weights": {"web": 0.996, "rare": 0.004}, "steps": 150},
            ),
            Case(
                {"web": natural_lengths(30, 3000), "code": [70_000]},
                {"weights": {"web": 2e9, "code": 1e9}, "max_length": 4096, "rows_per_step": 8, "steps": 4},
            ),
        ],
        broad=True,
    ),
    Scenario(
        "mixed-seeds",
        "mixed_steps",
        {"STEP-2": reseeded("seed")},
        fixed=[Case(_UNSORTED, _SMALL_RUN)],
        broad=True,
    ),
    Scenario(
        "many-ranks",
        "mixed_steps",
        {"MIX-5": ranks_join},
        fixed=[
            Case(_UNSORTED, _SMALL_RUN | {"rows_per_step": 6, "world_size": 3, "seed": 1}),
            Case(_UNSORTED, _SMALL_RUN | {"world_size": 2, "micro_batches": 2}),
            Case(
                _TWELVE,
                {
                    **_RUN,
                    "weights": {"source3": 1, "source10": 2},
                    "rows_per_step": 16,
                    "steps": 2,
                    "world_size": 16,
                },
            ),
        ],
        broad=True,
    ),
    Scenario(
        "limits-of-each-source",
        "mixed_steps",
        {"MIX-7": limited},
        fixed=[
            Case({"web": [8] * 40, "code": [8] * 4}, _RUN | {"weights": weights, "max_passes": most})
            for weights in ({"web": 1, "code": 1}, [[0, {"web": 1}], [4, {"code": 1}]])
            for most in (3.5, 4.6)
        ],
        broad=True,
    ),
    Scenario(
        "resuming-anywhere",
        "mixed_resume",
        {"MIX-8": resumes_anywhere},
        fixed=[
            Case(_UNSORTED, _SMALL_RUN | {"steps": 12, "stop": 1, "changes": {}}),
            Case(
                _UNSORTED,
                _SMALL_RUN | {"world_size": 2, "rank": 1, "stop": 1, "changes": {"world_size": 4, "rank": 2}},
            ),
        ],
        broad=True,
    ),
    Scenario(
        "foreign-mixture",
        "mixed_resume",
        {"MIX-8": adopts_or_refuses},
        fixed=[
            Case(_UNSORTED, _SMALL_RUN | {"stop": 2, "changes": changes})
            for changes in ({"weights": _FRACTIONS}, {"seed": 1})
        ],
        broad=True,
    ),
    Scenario(
        "restarts",
        "mixed_sampler",
        {"MIX-8": through_restarts},
        fixed=[Case(_UNSORTED, _SMALL_RUN)],
        broad=True,
    ),
    Scenario(
        "buckets-of-three-sources",
        "dd_mixed_steps",
        {"MIX-10": sound_buckets},
        fixed=[
            Case(_THREE_SOURCES, _TWO_BUCKETS | {"weights": weights, "epoch": epoch})
            for weights, epoch in (({"code": 0.6, "web": 0.1, "chat": 0.3}, 0), ({"code": 3, "web": 1}, 1))
        ],
        broad=True,
    ),
    Scenario(
        "buckets-on-ranks",
        "dd_mixed_steps",
        {"MIX-10": ranks_join},
        fixed=[
            Case(
                _THREE_SOURCES, _TWO_BUCKETS | {"weights": {"code": 3, "web": 1}, "world_size": 4, "epoch": 1}
            )
        ],
        broad=True,
    ),
]
