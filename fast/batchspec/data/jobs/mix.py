"""What a mixture takes from each source, and writing its rows."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from batchspec.data.jobs.job import Job, join_jobs
from batchspec.data.jobs.prompts import find_prompt
from batchspec.data.jobs.shards import Target
from batchspec.fast import MixedSampler
from batchspec.fast.core.rows import Rows, join_rows
from batchspec.spec import Ledger, mixing
from batchspec.spec.options.mixing import MixedOptions, Source, StagedWeights
from batchspec.spec.shapes import JsonObject


class MixedRun(NamedTuple):
    """A sampler over the sources of a command, and its ledger with the untrainable documents counted."""

    sampler: MixedSampler
    ledger: Ledger


def plan_mixture(
    jobs: Mapping[str, Job],
    stages: StagedWeights,
    max_passes: float | None,
    options: JsonObject,
    may_divide: bool,
) -> MixedRun:
    """Measure each source, and mix them. Unless `may_divide`, a long document with a prompt is refused (MIX-11)."""
    checked = MixedOptions(**options)
    checked.mix([Source(name, 0) for name in jobs], stages)
    lengths, untrainable = {}, {}
    for number, (name, job) in enumerate(jobs.items()):
        packings = [phase.packing for phase in checked.phases() if number in phase.sources]
        packing = min(packings, key=lambda own: own.max_length)  # A source is judged in its shortest rows.
        [(_, lengths[name], [is_untrainable])] = job.measure([packing])
        is_long = lengths[name] > packing.max_length
        untrainable[name] = int(np.count_nonzero(is_untrainable & ~(is_long & (packing.overlong == "drop"))))
        document = None if may_divide else find_prompt(job, np.flatnonzero(is_long))
        if document is not None:
            raise mixing.prompt_parted_by_mixing(
                f"document {document} of {name!r}", packing.max_length, as_flags=True
            )
    sampler = MixedSampler(lengths, stages, max_passes=max_passes, **options)
    # Like the other counts of documents, this one counts a source once for each pass that it begins.
    count = sum(untrainable[name] * max(1, math.ceil(used.passes)) for name, used in sampler.usage().items())
    return MixedRun(sampler, sampler.ledger + Ledger(untrainable=count))


def describe_sources(sampler: MixedSampler) -> dict[str, JsonObject]:
    """Each source's usage in the whole run, and its share of the run's tokens."""
    usages = sampler.usage()
    total = sum(usage.tokens for usage in usages.values())
    return {name: usage._asdict() | {"share": usage.tokens / total} for name, usage in usages.items()}


def describe_stages(sampler: MixedSampler) -> JsonObject:
    """The stages' shares, and the sizes of the steps if a stage changes them."""
    shapes = [shape._asdict() for shape in sampler.shapes]
    return {"stages": sampler.stages} | ({"shapes": shapes} if len(shapes) > 1 else {})


def count_rows(sampler: MixedSampler) -> int:
    ends = [*(shape.first_step for shape in sampler.shapes[1:]), sampler.num_steps]
    return sum(shape.rows_per_step * (end - shape.first_step) for shape, end in zip(sampler.shapes, ends))


def write_mixture(jobs: Sequence[Job], run: MixedRun, options: JsonObject, target: Target) -> None:
    """Write the rows of every step, in the order of training."""
    sampler = run.sampler

    def shards() -> Iterator[tuple[str, Rows]]:
        steps, tokens = [], 0
        for number in range(sampler.num_steps):
            steps.append(sampler.step(number))
            tokens += int(steps[-1].lengths.sum())
            following = sampler.shape_at(number + 1)
            if tokens + following.rows_per_step * following.max_length > target.shard_tokens:
                yield "", join_rows(steps)
                steps, tokens = [], 0
        if steps:
            yield "", join_rows(steps)

    job = join_jobs(jobs)
    described = options | describe_stages(sampler) | {"sources": describe_sources(sampler)}
    job.write(target, shards(), True, lambda: ("mix", described, run.ledger))
