"""What a sampler's state says about its run, and whether another sampler has the same past (STEP-3, STEP-4)."""

import hashlib
import json
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import MISSING, fields
from itertools import zip_longest
from typing import Any, NamedTuple

from batchspec.spec.errors import StateError
from batchspec.spec.options.decomposition import DDOptions
from batchspec.spec.options.mixing import MixedOptions, Stage
from batchspec.spec.options.packing import PackedOptions
from batchspec.spec.shapes import JsonObject

STATE_FORMAT = 2

SamplerOptions = PackedOptions | DDOptions | MixedOptions

AS_IT_WAS = "Build the run as it was up to that step. Only what comes later, and the ranks, may change."

_SAMPLERS = {PackedOptions: "PackedSampler", DDOptions: "DDSampler", MixedOptions: "MixedSampler"}


class SourceIdentity(NamedTuple):
    """What tells one source from another.

    Attributes:
        name: Its name.
        documents: How many it has. None for lengths that came without a name.
        digest: The SHA-256 of its lengths, as little-endian int64.
    """

    name: str
    documents: int | None
    digest: str


class OtherDataError(StateError):
    """The state is from other documents."""


def digest_of(parts: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def digests_in_turn(parts: Iterable[bytes], sizes: Iterable[int]) -> list[str]:
    """The digest of the first so many bytes, of the next so many, and so on."""
    unread, waiting, digests = iter(parts), memoryview(b""), []
    for size in sizes:
        digest, missing = hashlib.sha256(), size
        while missing:
            waiting = waiting or memoryview(next(unread))
            taken, waiting = waiting[:missing], waiting[missing:]
            digest.update(taken)
            missing -= len(taken)
        digests.append(digest.hexdigest())
    return digests


def with_shards(sources: Sequence[SourceIdentity], shards: Sequence[Sequence[int]]) -> list[SourceIdentity]:
    """STEP-14: under a window, the steps also depend on where the shards end."""
    return [
        source._replace(digest=digest_of([" ".join([source.digest, *map(str, sizes)]).encode()]))
        for source, sizes in zip(sources, shards)
    ]


def _changed_options(options: SamplerOptions, only_deciding: bool = True) -> JsonObject:
    """The options that differ from their defaults."""
    chosen = [field for field in fields(options) if field.init and (field.compare or not only_deciding)]
    return {
        field.name: getattr(options, field.name)
        for field in chosen
        if getattr(options, field.name) != field.default
    }


def fingerprint(options: SamplerOptions, length_bytes: Iterable[bytes]) -> str:
    """STEP-13: what a state of format 1 holds of its whole run."""
    changed = _changed_options(options)
    if isinstance(options, MixedOptions) and len(options.shapes()) == 1:
        changed["stages"] = [(stage.first_step, stage.weights) for stage in options.stages]
    head = json.dumps(changed, sort_keys=True, separators=(",", ":")).encode()
    return digest_of(part for parts in ([head], length_bytes) for part in parts)


def describe(
    options: SamplerOptions, sources: Sequence[SourceIdentity], skip: Sequence[int], steps: int | None
) -> JsonObject:
    """STEP-3, MIX-8: what the first `steps` steps of a run depend on. With None, all that makes the run."""
    listed = _changed_options(options, only_deciding=steps is not None)
    listed.pop("sources", None)
    kind = "StreamSampler" if "window" in listed else _SAMPLERS[type(options)]
    described: JsonObject = {"sampler": kind, "options": listed}
    held: list[JsonObject | None] = [source._asdict() for source in sources]
    if isinstance(options, DDOptions) and options.weights:
        listed["weights"] = dict(zip(options.names, options.weights))
    if isinstance(options, MixedOptions):
        stages = listed.pop("stages")
        if steps is not None:
            stages = _without_repeats([stage for stage in stages if stage.first_step < max(1, steps)])
            used = {number for stage in stages for number, weight in enumerate(stage.weights) if weight}
            held = [held[number] if number in used else None for number in range(max(used) + 1)]
        described["stages"] = [_described_stage(stage, options.names) for stage in stages]
    return described | {"sources": held, "skip": [step for step in skip if steps is None or step < steps]}


def _without_repeats(stages: Sequence[Stage]) -> list[Stage]:
    """A stage that changes nothing decides no step."""
    return [
        stage for stage, before in zip(stages, [None, *stages]) if before is None or stage[1:] != before[1:]
    ]


def _described_stage(stage: Stage, names: Sequence[str]) -> list[object]:
    weights = {name: weight for name, weight in zip(names, stage.weights) if weight}
    return [stage.first_step, weights, {"rows_per_step": stage.rows_per_step, "max_length": stage.max_length}]


def arguments_of(described: Mapping[str, Any]) -> JsonObject:
    """The keywords, but for the lengths and `skip`, of the sampler that a state or a ``plan_dict`` describes."""
    if "stages" not in described:
        return dict(described["options"])
    return {"steps": described.get("next_step"), **described["options"], "weights": described["stages"]}


def check_format(state: object) -> None:
    if not isinstance(state, Mapping) or state.get("format") not in (1, STATE_FORMAT):
        raise StateError(
            f"this is not a sampler state of format 1 or {STATE_FORMAT}. Pass what state_dict returned, "
            "and if a later release wrote it, upgrade batchspec.",
            "STEP-3",
        )


def damaged() -> StateError:
    return StateError("the state is damaged. Load an earlier checkpoint.", "STEP-3")


def other_run_of_format_1() -> StateError:
    return StateError(
        "the state has format 1, which loads only for the unchanged run, and the lengths or the options differ. "
        "Resume the run as it was and save a state. From that one, what comes later may change.",
        "STEP-13",
    )


def check_past(
    state: Mapping[str, Any],
    options: SamplerOptions,
    sources: Sequence[SourceIdentity],
    skip: Sequence[int],
    steps: int,
) -> None:
    """STEP-4: refuse a state, saved after `steps` steps, with the first thing that differs in this run."""
    ours = describe(options, sources, skip, steps)
    try:
        refusal = (
            _other_options(state, ours, options)
            or _other_sources(state["sources"], sources)
            or _other_stages(state.get("stages", []), ours.get("stages", []))
            or _other_skip(state["skip"], ours["skip"])
        )
    except (LookupError, TypeError, ValueError, AttributeError, ZeroDivisionError):
        raise damaged() from None
    if refusal is not None:
        raise refusal


def changed_past(
    what: str, fix: str = AS_IT_WAS, kind: type[StateError] = StateError, rule: str = "STEP-4"
) -> StateError:
    return kind(f"the state has another past: {what}. {fix}", rule)


def _other_options(state: Mapping[str, Any], ours: JsonObject, options: SamplerOptions) -> StateError | None:
    if state["sampler"] != ours["sampler"]:
        return changed_past(
            f"it is from a {reprlib.repr(state['sampler'])}, and this is a {ours['sampler']!r}"
        )
    defaults = {field.name: None if field.default is MISSING else field.default for field in fields(options)}
    for name in defaults | dict(state["options"]):
        before, now = (given.get(name, defaults.get(name)) for given in (state["options"], ours["options"]))
        if before != now:
            if name == "weights":
                return changed_past(f"the shares were {_shares(before)}, and are now {_shares(now)}")
            return changed_past(f"{name} was {before!r}, and is now {now!r}")
    return None


def _other_sources(
    saved: Sequence[JsonObject | None], sources: Sequence[SourceIdentity]
) -> StateError | None:
    for number, (held, now) in enumerate(zip_longest(saved, sources)):
        if held is None:
            continue
        before = SourceIdentity(**held)
        if now is None or now.name != before.name:
            found = "is missing now" if now is None else f"is now {now.name!r}"
            return changed_past(
                f"source {number} was {before.name!r}, and {found}",
                "Keep the sources in their order, and add new ones at the end. To stop using one, give it no "
                "weight in a later stage.",
            )
        if now.documents != before.documents:
            return changed_past(
                f"source {now.name!r} had {before.documents:,} documents, and now has {now.documents:,}",
                "Give it the documents that it had. To train on new ones, add them as another source at the end.",
                OtherDataError,
            )
        if now.digest != before.digest:
            whose = "the documents" if now.documents is None else f"the documents of source {now.name!r}"
            return changed_past(f"{whose} had other lengths", "Give it the data that it had.", OtherDataError)
    return None


def _other_stages(saved: Sequence[list[Any]], ours: Sequence[list[Any]]) -> StateError | None:
    if saved == ours:
        return None
    for step in sorted({first_step for first_step, _, _ in (*saved, *ours)}):
        _, old_weights, old_shape = [stage for stage in saved if stage[0] <= step][-1]
        _, weights, shape = [stage for stage in ours if stage[0] <= step][-1]
        for name, value in shape.items():
            if old_shape[name] != value:
                return changed_past(
                    f"at step {step}, {name} was {old_shape[name]}, and is now {value}", rule="MIX-8"
                )
        if old_weights != weights:
            return changed_past(
                f"at step {step}, the shares were {_shares(old_weights)}, and are now {_shares(weights)}",
                rule="MIX-8",
            )
    return None


def _shares(weights: Mapping[str, int]) -> str:
    if not weights:
        return "those of the pieces"
    total = sum(weights.values())
    return str({name: float(f"{weight / total:.12g}") for name, weight in weights.items()})


def _other_skip(saved: Sequence[int], ours: Sequence[int]) -> StateError | None:
    differing = set(saved) ^ set(ours)
    if not differing:
        return None
    step = min(differing)
    if step in saved:
        return changed_past(f"step {step} was skipped, and is now not", "Keep it in skip.")
    return step_was_served(step)


def other_tokens(source: str | None) -> StateError:
    whose = "the documents" if source is None else f"the documents of source {source!r}"
    return changed_past(
        f"{whose} had other tokens, with the same lengths", "Give it the data that it had.", OtherDataError
    )


def step_was_served(step: int) -> StateError:
    return changed_past(
        f"step {step} was served, and is now skipped", "To skip it, resume from a state from before it."
    )
