"""What every sampler keeps when it is stopped and started again, and when its plan changes."""

from collections import Counter
from itertools import islice
from typing import Any

from hypothesis import strategies as st

from batchspec.conformance.calling import adapter_code, call, method
from batchspec.conformance.checks.steps import content, served
from batchspec.conformance.scenario import Scenario, all_of, cases
from batchspec.conformance.trial import Case, Trial, normalize
from batchspec.conformance.verdicts import Broken, Crash, NotReached, expect
from batchspec.spec.shapes import JsonObject


def _uninterrupted(trial: Trial, **changes: object) -> Trial:
    options = {name: value for name, value in trial.case.options.items() if name not in ("stop", "changes")}
    return trial.other(trial.function.replace("resume", "steps"), Case(trial.case.input, options | changes))


def resumes(trial: Trial) -> None:
    """A state from an epoch's end may also lead to the start of the next."""
    changes, stop, actual = trial.option("changes"), trial.option("stop"), content(trial.result["steps"])
    rest = content(_uninterrupted(trial, **changes).result["steps"][stop:])
    if actual and not rest and trial.function != "mixed_resume":
        following = _uninterrupted(trial, **changes, epoch=trial.option("epoch", 0) + 1)
        if not following.unsupported and content(following.result["steps"]) == actual:
            return
    expect(f"resuming after step {stop} does not give the rest of the run", rest, actual)


def resumes_anywhere(trial: Trial) -> None:
    """At the start, in the middle, before the last step, and after it."""
    steps = len(_uninterrupted(trial).result["steps"])
    for stop in sorted({0, 1, steps // 2, max(steps - 1, 0), steps}):
        resumes(trial.varied(stop=stop))


def adopts_or_refuses(trial: Trial) -> None:
    """A sampler with other options refuses the state, or goes on with the saved run.

    With smaller steps it may also serve pieces that the saved run would have left over.
    """
    if isinstance(trial.outcome, Crash):
        if isinstance(trial.varied(changes={}).outcome, Exception):
            raise NotReached("the adapter raises on good input too, so that is no refusal")
        return
    saved, stop = _uninterrupted(trial).result["steps"], trial.option("stop")
    resumed = _pieces(saved[:stop]) + Counter(served(trial))
    if _pieces(saved) - resumed or max(resumed.values(), default=0) > 1:
        raise Broken("a foreign state is neither refused nor followed", saved[stop:], trial.result["steps"])


def _pieces(steps: list[Any]) -> Counter[tuple[int, ...]]:
    return Counter(tuple(piece) for step in steps for row in step for piece in row)


def _build(trial: Trial, lengths: Any = None) -> Any:
    return call(trial.adapter, trial.function, lengths or trial.case.data(), trial.case.options)


def _steps(steps: Any) -> list[Any]:
    """All steps are fetched before any is read, as by a loader that fetches ahead."""
    return content(normalize("dd_steps", list(steps))["steps"])


def _epoch(sampler: Any, epoch: int) -> list[Any]:
    if epoch or hasattr(sampler, "set_epoch"):
        method(sampler, "set_epoch")(epoch)
    return _steps(sampler)


def through_epochs(trial: Trial) -> None:
    """One sampler, through several epochs, gives what a new one gives for each."""
    with adapter_code():
        sampler = _build(trial)
        for epoch in range(3):
            method(sampler, "set_epoch")(epoch)
            promised = len(sampler) if hasattr(sampler, "__len__") else None
            steps = _steps(sampler)
            expect(f"epoch {epoch} depends on the epochs before it", _epoch(_build(trial), epoch), steps)
            if promised not in (None, len(steps)):
                harm = "the trainer ends the epoch early, or waits for a step that never comes."
                raise Broken("len() is not the number of steps", len(steps), promised, harm=harm)
        in_turns = [first for first, _ in zip(_build(trial), _build(trial))]
        expect("two samplers disturb each other", _epoch(_build(trial), 0), _steps(in_turns))
        method(sampler, "set_epoch")(0)
        next(iter(sampler))
        expect("an epoch that is broken off changes the next", _epoch(_build(trial), 1), _epoch(sampler, 1))


def through_restarts(trial: Trial) -> None:
    """Restart twice in an epoch, and then run the next. The saved sampler runs on, which must not change its state."""
    epoch = 0 if trial.function == "mixed_sampler" else 1
    with adapter_code():
        whole = _epoch(_build(trial), epoch)
        for sets_the_epoch in (False, True) if epoch else (False,):
            sampler, done = _build(trial), 0
            if epoch:
                method(sampler, "set_epoch")(epoch)
            for count in (2, 1):
                steps = iter(sampler)
                taken = _steps(islice(steps, count))
                expect("a restart does not give the rest of the run", whole[done : done + count], taken)
                state, done = method(sampler, "state_dict")(), done + count
                next(steps, None)
                sampler = _build(trial)
                method(sampler, "load_state_dict")(state)
                if sets_the_epoch:
                    sampler.set_epoch(epoch)
            expect("a second restart does not give the rest of the run", whole[done:], _steps(sampler))
            if epoch:
                expect("the epoch after a restart is not whole", _epoch(_build(trial), 2), _epoch(sampler, 2))


def refuses_other_data(trial: Trial) -> None:
    with adapter_code():
        sampler = _build(trial)
        next(iter(sampler))
        state = method(sampler, "state_dict")()
        method(_build(trial), "load_state_dict")(state)
    for lengths in (trial.case.input + trial.case.input[:4], trial.case.input[::-1]):
        other = _build(trial, lengths)
        try:
            other.load_state_dict(state)
            steps = _steps(other)
        except Exception:
            continue
        raise Broken("a state from other lengths is not refused", "an error", steps[:4])


def _tokens(steps: list[list[list[list[int]]]]) -> int:
    return sum(length for step in steps for row in step for _, _, length in row)


def skips(trial: Trial) -> None:
    whole = trial.varied(skip=[]).result["steps"]
    numbered = enumerate(whole, trial.option("epoch", 0) * len(whole))
    kept = [step for number, step in numbered if number not in trial.option("skip")]
    expect(
        "the steps are not those of the run without the skipped ones",
        content(kept),
        content(trial.result["steps"]),
    )
    if "dropped" in trial.result.get("ledger", {}):
        counted = trial.result["ledger"]["dropped"].get("skipped", 0)
        expect("the skipped tokens are miscounted", _tokens(whole) - _tokens(kept), counted, trivial=True)


def follows_the_stages(trial: Trial) -> None:
    size = {name: trial.option(name) for name in ("rows_per_step", "max_length")}
    settings = {first_step: dict(*third) for first_step, _, *third in trial.option("weights")}
    for number, step in enumerate(trial.result["steps"]):
        size |= settings.get(number, {})
        expect(f"step {number} does not have its stage's rows", size["rows_per_step"], len(step))
        if (longest := max(_tokens([[row]]) for row in step)) > size["max_length"]:
            raise Broken(
                f"a row of step {number} is longer than its stage allows", size["max_length"], longest
            )


def passes_go_on(trial: Trial) -> None:
    """Under a strategy that keeps every token, none comes twice before all of its source have come once."""
    first = 0
    for name, lengths in trial.case.input.items():
        times = Counter(
            {(first + number, at): 0 for number, length in enumerate(lengths) for at in range(length)}
        )
        for number, step in enumerate(trial.result["steps"]):
            for document, start, length in (piece for row in step for piece in row):
                if first <= document < first + len(lengths):
                    times.update((document, at) for at in range(start, start + length))
            if max(times.values()) > min(times.values()) + 1:
                raise Broken(
                    f"tokens of {name!r} repeat within a pass",
                    "each token once before any comes again",
                    f"after step {number}, one has come {max(times.values())} times, and one {min(times.values())}",
                )
        first += len(lengths)


def dealt(trial: Trial) -> None:
    steps = trial.result["steps"]
    unbalanced = trial.varied(balanced=False).result["steps"]
    expect("balanced moves rows to other steps", content(unbalanced), content(steps))
    for number, step in enumerate(steps):
        costs = [sum(length**2 for _, _, length in row) for row in step]
        halves = [sum(costs[: len(costs) // 2]), sum(costs[len(costs) // 2 :])]
        if abs(halves[0] - halves[1]) > max(costs) - min(costs):
            raise Broken(f"two ranks have unlike costs in step {number}", "like costs", halves, trivial=True)


resized = all_of(follows_the_stages, passes_go_on)

_SOURCES = {"code": [3, 5, 3, 8, 1, 19], "web": [2, 9, 4, 4, 6, 7, 30, 12]}
_EVEN = {"code": 1, "web": 1}
_RUN: JsonObject = {"weights": _EVEN, "max_length": 8, "rows_per_step": 4, "steps": 8}
_GROWING = [
    [0, _EVEN],
    [2, {"web": 1}, {"max_length": 16}],
    [4, _EVEN, {"rows_per_step": 6, "max_length": 4}],
]
_DD: JsonObject = {"min_length": 2, "max_length": 8, "tokens_per_step": 16}
_DD_LENGTHS = [15] * 16 + [12, 6] * 4
_CORPUS = st.lists(st.integers(0, 40), max_size=8).map(lambda lengths: [30, 15, 15, 15, *lengths])
_PACKED: JsonObject = {"max_length": 8, "rows_per_step": 4}
_PACKED_LENGTHS = [5, 3, 8, 6, 2] * 9
_SECOND_OF_TWO = {"world_size": 2, "rank": 1}
_RESTARTS: list[JsonObject] = [
    {"changes": {}},
    {"changes": {}, "epoch": 1, "seed": 3},
    {"changes": {}, "epoch": 2, **_SECOND_OF_TWO},
    {"changes": _SECOND_OF_TWO, "epoch": 1},
    {"changes": {"world_size": 1, "rank": 0}, **_SECOND_OF_TWO},
]


def _scenarios(
    kind: str, lengths: list[int], options: JsonObject, variant: JsonObject, foreign: list[JsonObject]
) -> list[Scenario]:
    """The checks of one kind of sampler. `variant` has options that give it more state."""
    restarts = [
        Case(lengths, options | {"stop": 1} | own) for own in [*_RESTARTS, {"changes": {}, **variant}]
    ]
    others = [Case(lengths, options | {"stop": 3, "changes": changes}) for changes in foreign]
    objects = [Case(lengths, options | own) for own in ({}, _SECOND_OF_TWO, variant, {"micro_batches": 2})]
    sampler = f"{kind}_sampler"
    return [
        Scenario(
            f"{kind}-anywhere", f"{kind}_resume", {"STEP-3": resumes_anywhere}, fixed=restarts, broad=True
        ),
        Scenario(
            f"{kind}-other-options", f"{kind}_resume", {"STEP-4": adopts_or_refuses}, fixed=others, broad=True
        ),
        Scenario(
            f"{kind}-one-sampler",
            sampler,
            {"STEP-2": through_epochs, "STEP-3": through_restarts},
            fixed=objects,
            broad=True,
        ),
        Scenario(
            f"{kind}-other-data", sampler, {"STEP-4": refuses_other_data}, fixed=objects[:1], broad=True
        ),
    ]


SCENARIOS = [
    Scenario(
        "resuming",
        "dd_resume",
        {"STEP-3": resumes},
        cases(
            _CORPUS,
            **_DD,
            seed=st.integers(0, 9),
            epoch=st.integers(0, 1),
            stop=st.integers(0, 3),
            changes=st.sampled_from([{}, _SECOND_OF_TWO]),
        ),
        share=0.5,
    ),
    Scenario(
        "foreign-state",
        "dd_resume",
        {"STEP-4": adopts_or_refuses},
        fixed=[Case([15] * 24, _DD | {"tokens_per_step": 8, "stop": 1, "changes": {"seed": 1}})],
    ),
    *_scenarios(
        "dd",
        _DD_LENGTHS,
        _DD,
        {"cycles": 3},
        [{"seed": 1}, {"tokens_per_step": 8}, {"curriculum": "shrink_p100"}],
    ),
    *_scenarios(
        "packed",
        _PACKED_LENGTHS,
        _PACKED,
        {"balanced": True},
        [{"seed": 1}, {"rows_per_step": 2}, {"max_length": 16}],
    ),
    Scenario(
        "skipped-rows",
        "packed_steps",
        {"STEP-12": skips},
        fixed=[
            Case(
                [5, 3, 8, 6, 2] * 4, {"max_length": 8, "rows_per_step": 2, "skip": [1, 2, 7], "epoch": epoch}
            )
            for epoch in (0, 1)
        ],
    ),
    Scenario(
        "skipped-in-a-mixture",
        "mixed_steps",
        {"STEP-12": skips},
        fixed=[Case(_SOURCES, _RUN | {"skip": [0, 4, 7]})],
    ),
    Scenario(
        "growing-steps",
        "mixed_steps",
        {"MIX-12": resized},
        fixed=[Case(_SOURCES, _RUN | {"weights": _GROWING, "seed": seed}) for seed in range(3)],
    ),
    Scenario(
        "dealt-rows", "mixed_steps", {"MIX-13": dealt}, fixed=[Case(_SOURCES, _RUN | {"balanced": True})]
    ),
    Scenario(
        "another-future",
        "mixed_resume",
        {"MIX-8": resumes},
        fixed=[
            Case(_SOURCES, _RUN | {"stop": 2, "changes": changes})
            for changes in (
                {"weights": [[0, _EVEN], [2, {"web": 1}]], "steps": 9},
                {"weights": _GROWING},
                {"skip": [2]},
            )
        ],
        broad=True,
    ),
]
