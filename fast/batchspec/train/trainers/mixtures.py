"""A trainer's data as the sources of a mixture."""

from collections.abc import Mapping

import numpy as np
from transformers import Trainer

from batchspec.fast import DDSampler, MixedSampler, SFTCollator, TokenStore, VisionSFTCollator
from batchspec.fast.core.arrow import is_in_arrow
from batchspec.spec import InputError, OptionError
from batchspec.spec.options.collation import Policy
from batchspec.spec.options.mixing import MixedOptions, StagedWeights, stage_settings
from batchspec.train.trainers.columns import SOURCE, TrainerData, columns_of, require_length, store_of
from batchspec.train.trainers.takeover import Takeover, global_batch_size


def refuse_unmixed_sources(takeover: Takeover) -> None:
    if isinstance(takeover.trainer.train_dataset, Mapping) and not takeover.mixed:
        raise OptionError(
            f"the training set is a dict of {', '.join(map(repr, takeover.trainer.train_dataset))}. Pick one, or "
            "mix them with use_packing(..., weights=...).",
            "MIX-1",
        )


def judge_mixture(trainer: Trainer, collator: SFTCollator | VisionSFTCollator) -> SFTCollator:
    """Refuse what a `MixedSampler` would not apply."""
    if isinstance(collator, VisionSFTCollator):
        raise OptionError(
            "weights mix sources of tokens, and the training set holds images. Leave weights out."
        )
    if trainer.args.max_steps <= 0:
        raise OptionError(
            "a mixture has no epochs, since each source repeats at its own pace. Set max_steps.", "MIX-8"
        )
    return collator


def first_rows_per_step(takeover: Takeover, weights: StagedWeights) -> int:
    """The trainer's global batch, unless the first stage names its own."""
    configured = global_batch_size(takeover.trainer)
    rows = stage_settings(weights, "rows_per_step").get(0, configured)
    if rows != configured:
        takeover.notice(
            f"The first stage sets rows_per_step={rows}, so the trainer's batch of {configured} rows is not used."
        )
    return rows


def screened_lengths(options: MixedOptions, untrainable: Policy) -> dict[str, int]:
    """Each source is screened for the rows in which it is first drawn, so that no later stage changes the past."""
    lengths: dict[int, int] = {}
    for phase in options.phases():
        for number in phase.sources:
            first = lengths.setdefault(number, phase.packing.max_length)
            if phase.packing.max_length < first and options.truncates and untrainable != "keep":
                raise OptionError(
                    f"untrainable={untrainable!r} judges source {options.names[number]!r} at max_length={first}, and "
                    f"the stage at step {phase.steps.start} cuts it shorter. Give that stage a source of its own.",
                    "TRUNC-9",
                )
    return {name: lengths[number] for number, name in enumerate(options.names)}


def sources_of(trainer: Trainer) -> dict[str, TokenStore]:
    """The training set's sources: the entries of a dict, or the values of the column ``source``."""
    given = trainer.train_dataset
    if isinstance(given, Mapping):
        return {name: store_of(trainer, require_length(dataset)) for name, dataset in given.items()}
    if SOURCE not in columns_of(given):
        raise InputError(
            f"weights need sources, and the training set has no column {SOURCE!r}. Add one that names each "
            "example's source, or give a Trainer a dict of data sets.",
            "MIX-1",
        )
    return split_by_source(trainer, given)


def split_by_source(trainer: Trainer, dataset: TrainerData) -> dict[str, TokenStore]:
    """The examples of each source, in the order in which the sources first appear. No token is copied."""
    examples = require_length(dataset)
    store = store_of(trainer, examples)
    if isinstance(dataset, TokenStore) or is_in_arrow(dataset):
        names = store.read_column(SOURCE)
    else:
        names = [examples[index].get(SOURCE) for index in range(len(examples))]
    members: dict[str, list[int]] = {}
    for index, name in enumerate(names):
        if not isinstance(name, str):
            raise InputError(f"example {index} has the {SOURCE} {name!r}. Name it with a string.", "MIX-1")
        members.setdefault(name, []).append(index)
    return {name: store.take_examples(np.array(indices)) for name, indices in members.items()}


def note_unused_sources(takeover: Takeover, sampler: MixedSampler | DDSampler) -> None:
    unused = [repr(name) for name, usage in sampler.usage().items() if not usage.tokens]
    if unused:
        takeover.notice(
            f"MIX-9: no token of these sources is trained on: {', '.join(unused)}. Give them more weight."
        )
