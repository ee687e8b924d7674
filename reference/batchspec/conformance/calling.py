"""Calling an adapter's function with the options that it takes."""

import copy
import difflib
import inspect
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any

from batchspec.conformance.meaning.faults import Undecodable
from batchspec.conformance.meaning.forms import Naming
from batchspec.conformance.verdicts import Broken, Crash
from batchspec.spec.shapes import JsonObject

_COLLATOR = {
    "max_length": None,
    "truncation_mode": "keep_start",
    "pad_to_multiple_of": None,
    "padding_free": False,
    "align_prompts": False,
    "untrainable": "keep",
}
_SAMPLER = {"seed": 0, "epoch": 0, "rank": 0, "world_size": 1}
_DEFAULTS: dict[str, JsonObject] = {
    "pack": {"strategy": "bfd", "truncation_mode": "keep_start", "window": None},
    "collate": _COLLATOR,
    "dd": {"mixture": None, "curriculum": "grow_p2", "cycles": 1, **_SAMPLER},
    "packed": {"strategy": "bfd", **_SAMPLER},
    "mixed": {"strategy": "bfd_split", "max_passes": None, "seed": 0, "rank": 0, "world_size": 1},
    "epoch": {
        "pad_token_id": 998,
        "rows_per_step": 1,
        "pad_to_multiple_of": None,
        "evaluation": False,
        **_SAMPLER,
    },
}
_ALWAYS = ("strategy", "max_length", "seed", "pad_token_id", "rows_per_step")
_FROM_A_SAMPLER = {
    f"{kind}_{action}": f"{kind}_sampler"
    for kind in ("dd", "packed", "mixed")
    for action in ("steps", "resume")
}


def offers(adapter: object, function: str) -> bool:
    """Whether the adapter has the function, or a sampler from which it follows."""
    return any(
        callable(getattr(adapter, name, None)) for name in (function, _FROM_A_SAMPLER.get(function, function))
    )


def misnamed(adapter: object, functions: Collection[str]) -> dict[str, list[str]]:
    """The adapter's own functions that no check calls, each with the missing ones that it may stand for."""
    known = {*functions, *_FROM_A_SAMPLER.values()}
    missing = sorted(name for name in known if not offers(adapter, name))
    home = adapter.__name__ if inspect.ismodule(adapter) else type(adapter).__module__
    guesses = {}
    for name in dir(adapter):
        member = inspect.getattr_static(adapter, name, None)
        if (
            name in known
            or name.startswith("_")
            or not inspect.isfunction(member)
            or member.__module__ != home
        ):
            continue
        if similar := difflib.get_close_matches(name, missing, n=2, cutoff=0.7):
            guesses[name] = similar
    return guesses


@contextmanager
def adapter_code() -> Iterator[None]:
    """Report what the adapter raises as its crash."""
    try:
        yield
    except (NotImplementedError, Broken):
        raise
    except (Exception, SystemExit) as error:
        raise Crash(f"the adapter raised {type(error).__name__}: {error}") from None


def call(adapter: object, function: str, data: Any, options: JsonObject) -> Any:
    """Call an adapter's function. Raises NotImplementedError if it, or an option, is not there."""
    if not offers(adapter, function):
        raise NotImplementedError(f"the adapter has no {function}")
    target = getattr(adapter, function, None)
    if not callable(target):
        return _from_a_sampler(adapter, function, data, options)
    passed = _taken(target, function, options)
    with adapter_code():
        result = target(data, **passed)
        is_lazy = hasattr(result, "__next__") or function == "epoch_batches"
        result = list(result) if is_lazy and not function.endswith("_sampler") else result
    if function == "epoch_batches":
        return [_named(batch) for batch in result]
    return _named(result) if function.startswith("collate") else result


def _named(batch: Any) -> Any:
    """A tuple or an object as a dict. What cannot be read is left for the checks to report."""
    with suppress(Undecodable):
        return batch if isinstance(batch, Mapping) or hasattr(batch, "shape") else Naming().of_batch(batch)
    return batch


def _taken(target: Any, function: str, options: JsonObject) -> JsonObject:
    defaults = {} if function == "dd_batch" else _DEFAULTS.get(function.split("_")[0], {})
    try:
        parameters = list(inspect.signature(target).parameters.values())[1:]
    except ValueError:
        parameters = [inspect.Parameter("options", inspect.Parameter.VAR_KEYWORD)]
    named = {parameter.name for parameter in parameters}
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    passed = {}
    for name, value in {**defaults, **options}.items():
        at_default = name in defaults and value == defaults[name]
        if name in named or (takes_any and (name in _ALWAYS or not at_default)):
            passed[name] = copy.deepcopy(value)
        elif not at_default:
            raise NotImplementedError(f"{function} takes no {name}")
    return passed


def method(sampler: object, name: str) -> Any:
    if not callable(found := getattr(sampler, name, None)):
        raise NotImplementedError(f"the sampler has no {name}")
    return found


def _from_a_sampler(adapter: object, function: str, data: Any, options: JsonObject) -> list[Any]:
    own = {name: value for name, value in options.items() if name not in ("epoch", "stop", "changes")}
    sampler = call(adapter, _FROM_A_SAMPLER[function], data, own)
    with adapter_code():
        if options.get("epoch") or hasattr(sampler, "set_epoch"):
            method(sampler, "set_epoch")(options.get("epoch", 0))
        if "stop" in options:
            steps = iter(sampler)
            list(islice(steps, options["stop"]))
            state = method(sampler, "state_dict")()
            sampler = call(adapter, _FROM_A_SAMPLER[function], data, own | options["changes"])
            method(sampler, "load_state_dict")(state)
        return list(sampler)
