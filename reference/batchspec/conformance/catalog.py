"""Every check of a level: first the contract's vectors, then the scenarios."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial

from batchspec.conformance.checks import (
    batches,
    chats,
    collation,
    combinations,
    micro_batches,
    mixing,
    packed_steps,
    packing,
    pipelines,
    prefixes,
    resuming,
    sampling,
)
from batchspec.conformance.checks.steps import few_shards_at_a_time
from batchspec.conformance.processes import orders
from batchspec.conformance.scenario import Invariant, Scenario, all_of, refused
from batchspec.conformance.trial import PACKERS, Case, Trial
from batchspec.conformance.values import restrict, same
from batchspec.conformance.verdicts import Broken, Crash, OffSubject
from batchspec.spec import rules
from batchspec.spec.options.checks import check_choice
from batchspec.spec.shapes import JsonObject

LEVELS = ("safe", "exact")
_PAGES = (
    *(packing, collation, combinations, pipelines),
    *(packed_steps, sampling, resuming, micro_batches, prefixes, chats, mixing, orders),
)
_SCENARIOS: list[Scenario] = [scenario for page in _PAGES for scenario in page.SCENARIOS]
_OWN_GENERATOR = ("hash", "shuffle", "resume")
_ONLY_IF_GIVEN = (
    *("ledger", "lower_bound", "cycle_boundaries", "step_lengths"),
    *("stages", "usage", "bucket_shares", "state"),
)
_MEANING: dict[str, Invariant] = {
    **dict.fromkeys(PACKERS, packing.sound),
    "plan_packing": packing.sound_plan,
    "decompose": all_of(sampling.all_pieces, sampling.tail),
    "dd_steps": sampling.sound,
    "dd_batch": batches.sound,
    "gather_rows": batches.sound,
    "average_lengths": sampling.averages,
    "packed_steps": packed_steps.sound,
    "plan_micro_batches": micro_batches.sound,
    "restore_order": micro_batches.restored,
    "plan_prefixes": prefixes.sound,
    "find_trees": prefixes.truly_shared,
    "tree_steps": prefixes.sound_steps,
    "tree_batch": prefixes.sound_batch,
    "plan_tree_micro_batches": prefixes.sound_micro_batches,
    "render_chat": chats.sound,
    "mixed_steps": mixing.sound,
    "feed_mixture": mixing.keeps_plain_text,
    "mixed_resume": resuming.resumes,
    "dd_mixed_steps": mixing.sound_buckets,
}
"""What the safe level asks of each function on a vector. Every collator has ``batches.sound``."""

_MEANING_BY_RULE: dict[str, Invariant] = {
    "COLL-23": collation.fixed_shape,
    "STEP-12": resuming.skips,
    "MIX-12": resuming.resized,
    "MIX-13": resuming.dealt,
    "DD-12": sampling.sound_tails,
    "STEP-14": few_shards_at_a_time,
}
"""The same for the rules whose option changes what a function must give."""


@dataclass(frozen=True)
class Check:
    """One rule, on one vector or in one scenario."""

    id: str
    rule: str
    scenario: Scenario
    verify: Invariant


def function_for(vector: JsonObject) -> str:
    """The adapter's function for a vector. Adapters have one for each form of input, to stay simple."""
    call, given = str(vector["call"]), vector["input"]
    first = given[0] if isinstance(given, list) and given else None
    if not isinstance(first, dict) or call not in ("pack", "collate_sft", "collate_preference"):
        return call
    if call == "pack":
        return "pack_weighted" if "example_weight" in first else "pack_columns"
    if "image_spans" in first:
        return call.replace("collate", "collate_vision")
    if call == "collate_preference" and "chosen_ids" not in first:
        return "collate_unpaired"
    return "collate_reward" if call == "collate_preference" and "prompt_ids" not in first else call


def matches(expect: JsonObject, trial: Trial) -> None:
    expect = {key: value for key, value in expect.items() if key in trial.result or key not in _ONLY_IF_GIVEN}
    if not expect:
        raise NotImplementedError("the result has no ledger")
    if not same(expect, actual := restrict(trial.result, expect)):
        wrong = [key for key in expect if not same(expect[key], actual[key])]
        raise Broken(
            "the result is not the contract's",
            *({key: result[key] for key in wrong} for result in (expect, actual)),
        )


def equals_reference(trial: Trial) -> None:
    if trial.is_bad:
        return refused(trial)
    matches({key: value for key, value in trial.wanted.items() if not key.startswith("_")}, trial)


def refuses_if_it_says_so(trial: Trial) -> None:
    if not getattr(trial.adapter, "refuses_bad_input", False):
        raise NotImplementedError("the adapter does not set refuses_bad_input")
    if not isinstance(trial.outcome, Crash):
        raise Broken("bad input is not refused", "an error", trial.raw, trivial=True)


def _for_vector(vector: JsonObject, function: str, exact: bool) -> Invariant | None:
    if vector.get("refused"):
        return refused if exact else refuses_if_it_says_so
    if exact:
        return partial(matches, vector["expect"])
    if function in _OWN_GENERATOR:
        return None
    if vector["rule"] in _MEANING_BY_RULE:
        return _MEANING_BY_RULE[vector["rule"]]
    if function.startswith("collate"):
        return all_of(batches.sound, batches.repeatable) if vector["rule"] == "COLL-13" else batches.sound
    return _MEANING.get(function, partial(matches, vector["expect"]))


@cache
def good_cases(function: str) -> list[Case]:
    """The vectors of a function that must not be refused."""
    return [
        Case(vector["input"], vector["options"])
        for rule in rules().values()
        for vector in rule.vectors
        if function_for(vector) == function and not vector.get("refused")
    ]


def _something_is_too_long(trial: Trial) -> bool:
    return trial.is_bad or bool(
        trial.wanted["ledger"]["dropped"] or trial.wanted["ledger"]["documents_split"]
    )


def _documents_share_a_row(trial: Trial) -> bool:
    return not trial.is_bad and any(row.count(0) > 1 for row in trial.wanted.get("position_ids", ()))


_SUBJECTS: dict[str, tuple[Callable[[Trial], bool], str]] = {
    **dict.fromkeys(
        (
            "PACK-5",
            "PACK-7",
            "PACK-18",
            "TRUNC-1",
            "TRUNC-2",
            "TRUNC-4",
            "TRUNC-5",
            "TRUNC-6",
            "TRUNC-7",
            "VIS-3",
        ),
        (_something_is_too_long, "was longer than max_length"),
    ),
    **dict.fromkeys(
        ("COLL-4", "COLL-5", "COLL-6", "COLL-7"), (_documents_share_a_row, "put two documents in a row")
    ),
    "PACK-3": (lambda trial: [] in trial.case.input, "had an empty document"),
    "TRUNC-8": (lambda trial: trial.is_bad, "was untrainable"),
}
"""For some rules: whether a case holds what the rule is about, and that in words."""


def _where_it_applies(rule: str, invariant: Invariant, trial: Trial) -> None:
    invariant(trial)
    applies, subject = _SUBJECTS[rule]
    if not applies(trial):
        raise OffSubject(f"no input that the adapter took {subject}")


def _checks(exact: bool) -> Iterator[Check]:
    for rule in rules().values():
        for vector in rule.vectors:
            function = function_for(vector)
            if (verify := _for_vector(vector, function, exact)) is not None:
                fixed = [Case(vector["input"], vector["options"])]
                yield Check(vector["id"], rule.id, Scenario(vector["id"], function, {}, fixed=fixed), verify)
    for scenario in _SCENARIOS:
        for rule_id, invariant in scenario.invariants.items():
            if rule_id in _SUBJECTS and not scenario.broad:
                invariant = partial(_where_it_applies, rule_id, invariant)
            yield Check(f"{rule_id}/{scenario.name}", rule_id, scenario, invariant)
        if exact and not scenario.broad:
            first = next(iter(scenario.invariants))
            yield Check(f"{first}/{scenario.name}-exactly", first, scenario, equals_reference)
    for scenario in (packing.HUGE_IDS, collation.HUGE_IDS) if exact else ():
        [rule_id] = scenario.invariants
        yield Check(f"{rule_id}/{scenario.name}-exactly", rule_id, scenario, equals_reference)


@cache
def checks(level: str) -> dict[str, Check]:
    """The checks of a level, by ID. An ID never changes its meaning."""
    found = list(_checks(check_choice("level", level, LEVELS, None) == "exact"))
    by_id = {check.id: check for check in found}
    if len(by_id) < len(found):
        raise AssertionError(
            f"checks share an ID: {[check.id for check in found if by_id[check.id] is not check]}"
        )
    return by_id
