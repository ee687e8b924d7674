"""The options of mixing sources. Their names are in stored states: see STEP-3."""

import math
import numbers
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from fractions import Fraction
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple, TypeVar

from batchspec.spec.errors import InputError, OptionError
from batchspec.spec.options.checks import (
    MAX_INT64,
    MAX_LENGTH_LIMIT,
    as_integer,
    as_python,
    check_choice,
    check_flag,
    check_integer,
)
from batchspec.spec.options.packing import PackingOptions
from batchspec.spec.options.shards import check_shard_window

Sources = Mapping[str, Iterable[int]]
Weights = Mapping[str, float]
StagedWeights = Weights | Sequence[tuple[int, Weights] | tuple[int, Weights, Mapping[str, int]]]

Given = TypeVar("Given")
Lengths = TypeVar("Lengths")

MAX_PLACES = 2**60
"""The most places in all the rows of a run."""


class Source(NamedTuple):
    """A source's name, and how many documents it has."""

    name: str
    documents: int


class Stage(NamedTuple):
    """The integer weight of each source, and the shape of the steps, from a step on."""

    first_step: int
    weights: list[int]
    rows_per_step: int
    max_length: int


class StepShape(NamedTuple):
    """The size of the steps from `first_step` on."""

    first_step: int
    rows_per_step: int
    max_length: int


class Phase(NamedTuple):
    """MIX-12: adjacent stages that have one ``max_length``.

    Attributes:
        stages: Those stages.
        steps: Their steps.
        sources: The numbers of the sources that are planned at that length.
        packing: The options of those plans.
    """

    stages: list[Stage]
    steps: range
    sources: list[int]
    packing: PackingOptions


def read_sources(
    sources: Mapping[str, Given], read_lengths: Callable[[Given], Lengths]
) -> dict[str, Lengths]:
    """MIX-1: each source's lengths, as a back end reads them. A refusal names the source."""
    if not isinstance(sources, Mapping) or not sources:
        raise InputError(
            f"the sources are {reprlib.repr(sources)}. Pass a dict from each source's name to its lengths.",
            "MIX-1",
        )
    lengths = {}
    for name, given in sources.items():
        if not isinstance(name, str) or not name:
            raise InputError(f"{name!r} is not a name for a source. Use a string that is not empty.", "MIX-1")
        try:
            lengths[name] = read_lengths(given)
        except InputError as error:
            words = str(error).removeprefix(f"{error.rule}: ")
            raise InputError(f"in source {name!r}, {words}", error.rule) from None
    return lengths


def weight_unit(max_length: int) -> int:
    """MIX-2: what the integer weights add up to. A few rows' tokens times this fit in 63 bits."""
    return 1 << (58 - max_length.bit_length())


def _exact(value: object) -> Fraction | None:
    """A finite number as the decimal that it prints as, and None for anything else."""
    number = as_python(value)
    if isinstance(number, bool) or not isinstance(number, numbers.Real):
        return None
    if isinstance(number, float) and not math.isfinite(number):
        return None
    return Fraction(str(number))


def integer_weights(weights: object, names: Sequence[str], max_length: int, where: str = "") -> list[int]:
    """MIX-2: the weight of each source, in the order of `names`. `where` begins each refusal."""
    if not isinstance(weights, Mapping):
        raise OptionError(
            f"{where}the weights are {reprlib.repr(weights)}. Pass a dict from names of sources to numbers.",
            "MIX-2",
        )
    exact = dict.fromkeys(names, Fraction(0))
    for name, weight in weights.items():
        check_choice(f"{where}source", name, exact, "MIX-1")
        number = _exact(weight)
        if number is None or number < 0:
            raise OptionError(
                f"{where}source {name!r} has the weight {weight!r}. Use a finite number of 0 or more.",
                "MIX-2",
            )
        exact[name] = number
    total, unit = sum(exact.values()), weight_unit(max_length)
    if total == 0:
        raise OptionError(f"{where}all the weights are 0. Give at least one source more.", "MIX-2")
    for name, number in exact.items():
        if 0 < number * unit < total:
            raise OptionError(
                f"{where}source {name!r} has less than 1/{unit} of the weight, which cannot be told from "
                "none. Use 0, or a larger weight.",
                "MIX-2",
            )
    marks = [running * unit // total for running in accumulate(exact.values(), initial=Fraction(0))]
    return [after - before for before, after in pairwise(marks)]


def read_stages(weights: object, names: Sequence[str], options: "MixedOptions") -> list[Stage]:
    """MIX-3, MIX-12: the stages of a run. Plain weights are one stage."""
    if isinstance(weights, Mapping) and any(isinstance(value, Mapping) for value in weights.values()):
        raise OptionError(
            "stages are a list of pairs, each of a first step and its weights. Pass list(stages.items()).",
            "MIX-3",
        )
    shape = StepShape(0, options.rows_per_step, options.max_length)
    if isinstance(weights, str) or not isinstance(weights, Sequence) or not weights:
        return [Stage(0, integer_weights(weights, names, shape.max_length), *shape[1:])]
    stages: list[Stage] = []
    for stage in weights:
        if isinstance(stage, str) or not isinstance(stage, Sequence) or len(stage) not in (2, 3):
            raise OptionError(
                f"{reprlib.repr(stage)} is not a stage. Use a pair such as (0, {{{names[0]!r}: 1}}).", "MIX-3"
            )
        first_step = _read_first_step(stage[0], stages, options.steps)
        where = f"in the stage at step {first_step}, "
        shape = _read_shape(stage[2] if len(stage) == 3 else {}, shape._replace(first_step=first_step), where)
        check_integer(
            "steps", options.steps, "MIX-5", high=MAX_PLACES // (shape.rows_per_step * shape.max_length)
        )
        stages.append(
            Stage(first_step, integer_weights(stage[1], names, shape.max_length, where), *shape[1:])
        )
    return stages


def _read_first_step(given: object, earlier: Sequence[Stage], steps: int) -> int:
    first_step = check_integer("first_step", given, "MIX-3", low=0)
    if not earlier and first_step > 0:
        raise OptionError(f"the first stage begins at step {first_step}. Begin it at step 0.", "MIX-3")
    if earlier and first_step <= earlier[-1].first_step:
        raise OptionError(
            f"the stage at step {first_step} comes after the one at step {earlier[-1].first_step}. "
            "List the stages in rising order of their first steps.",
            "MIX-3",
        )
    if first_step >= steps:
        raise OptionError(
            f"the stage at step {first_step} would never begin, because steps={steps}. "
            "Begin it earlier, or leave it out.",
            "MIX-3",
        )
    return first_step


def _read_shape(settings: object, before: StepShape, where: str) -> StepShape:
    """MIX-12: what a stage does not set stays as it was."""
    if not isinstance(settings, Mapping):
        raise OptionError(
            f"{where}the settings are {reprlib.repr(settings)}. Pass a dict such as {{'max_length': 8192}}.",
            "MIX-12",
        )
    shape = before._asdict()
    for name, value in settings.items():
        check_choice(f"{where}setting", name, ("rows_per_step", "max_length"), "MIX-12")
        high = MAX_LENGTH_LIMIT if name == "max_length" else MAX_INT64
        shape[name] = check_integer(f"{where}{name}", value, "MIX-12", high=high)
        if before.first_step == 0 and shape[name] != getattr(before, name):
            raise OptionError(
                f"{where}{name}={value} is not the run's own, {getattr(before, name)}. Make them the same.",
                "MIX-12",
            )
    return StepShape(**shape)


def stage_settings(weights: object, name: str) -> dict[int, int]:
    """By first step, the values that stages give to a setting. `read_stages` refuses what this passes over."""
    stages = weights if isinstance(weights, list | tuple) else ()
    return {
        first_step: value
        for stage in stages
        if isinstance(stage, list | tuple) and len(stage) == 3 and isinstance(stage[2], Mapping)
        if (first_step := as_integer(stage[0])) is not None and (value := as_integer(stage[2].get(name)))
    }


def read_max_passes(max_passes: object) -> Fraction | None:
    """MIX-7: the limit, exactly. It decides no step, and so is no part of a state."""
    if max_passes is None:
        return None
    limit = _exact(max_passes)
    if limit is None or limit <= 0:
        raise OptionError(
            f"max_passes={max_passes!r} is not allowed. Use a finite number above 0, or None.", "MIX-7"
        )
    return limit


@dataclass(kw_only=True)
class MixedOptions(PackingOptions):
    """The checked options that decide a mixed run's steps. The defaults are frozen: see STEP-3."""

    strategy: str = "bfd_split"
    rows_per_step: int
    steps: int = field(compare=False)  # No step depends on it, so a state outlives a change: see MIX-8.
    balanced: bool = False
    shard_window: int | None = None
    seed: int = 0
    sources: Sequence[Source] = ()
    stages: Sequence[Stage] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        self.rows_per_step = check_integer("rows_per_step", self.rows_per_step, "MIX-5")
        most = MAX_PLACES // (self.rows_per_step * self.max_length)
        self.steps = check_integer("steps", self.steps, "MIX-5")
        check_integer("steps", self.steps, "MIX-5", high=most)
        check_flag("balanced", self.balanced, "MIX-13")
        self.shard_window = check_shard_window(self.shard_window)
        self.seed = check_integer("seed", self.seed, "RAND-1", low=0, high=2**64 - 1)

    def mix(self, sources: Sequence[Source], weights: StagedWeights) -> None:
        """Take the sources, and check the weights against their names."""
        self.sources = sources
        self.stages = read_stages(weights, self.names, self)

    @property
    def names(self) -> list[str]:
        return [source.name for source in self.sources]

    def shares(self) -> list[tuple[int, dict[str, float]]]:
        """Each stage's first step, and every source's share in it."""
        shares = []
        for stage in self.stages:
            unit = weight_unit(stage.max_length)
            places = len(str(unit)) - 2  # Those that the integers hold, so that 0.3 comes back as 0.3.
            rounded = [round(weight / unit, places) or weight / unit for weight in stage.weights]
            shares.append((stage.first_step, dict(zip(self.names, rounded))))
        return shares

    def shapes(self) -> list[StepShape]:
        """The size of the steps, at the start and wherever it changes."""
        alike = groupby(self.stages, lambda stage: (stage.rows_per_step, stage.max_length))
        return [StepShape(next(stages).first_step, *size) for size, stages in alike]

    def phases(self) -> list[Phase]:
        """MIX-12. A source that no stage gives weight is planned in the first."""
        grouped = [list(stages) for _, stages in groupby(self.stages, lambda stage: stage.max_length)]
        ends = [*(stages[0].first_step for stages in grouped[1:]), self.steps]
        weighted = [
            {number for stage in stages for number, weight in enumerate(stage.weights) if weight}
            for stages in grouped
        ]
        weighted[0] |= set(range(len(self.sources))).difference(*weighted)
        packing = PackingOptions(**{own.name: getattr(self, own.name) for own in fields(PackingOptions)})
        return [
            Phase(
                stages,
                range(stages[0].first_step, end),
                sorted(sources),
                replace(packing, max_length=stages[0].max_length),
            )
            for stages, end, sources in zip(grouped, ends, weighted)
        ]
