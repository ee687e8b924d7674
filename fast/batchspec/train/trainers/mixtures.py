"""A trainer's data as the sources of a mixture."""

from collections.abc import Mapping

import numpy as np
from transformers import Trainer

from batchspec.fast import DDSampler, MixedSampler, SFTCollator, TokenStore, VisionSFTCollator
from batchspec.fast.core.arrow import is_in_arrow
from batchspec.spec import InputError, OptionError
from batchspec.train.trainers.columns import SOURCE, TrainerData, columns_of, require_length, store_of
from batchspec.train.trainers.takeover import Takeover


def refuse_unmixed_sources(takeover: Takeover) -> None:
    if isinstance(takeover.trainer.train_dataset, Mapping) and not takeover.mixed:
        raise OptionError(
            f"the training set is a dict of {', '.join(map(repr, takeover.trainer.train_dataset))}. Pick one, or "
            "mix them with use_packing(..., weights=...).",
            "MIX-1",
        )


def judge_mixture(trainer: Trainer, collator: SFTCollator | VisionSFTCollator, balanced: bool) -> SFTCollator:
    """Refuse what a `MixedSampler` would not apply."""
    if isinstance(collator, VisionSFTCollator):
        raise OptionError(
            "weights mix sources of tokens, and the training set holds images. Leave weights out."
        )
    if balanced or (collator.options.segment_multiple or 1) > 1:
        raise OptionError(
            "balanced and the collator's segment_multiple do not go with weights. Leave them out."
        )
    if trainer.args.max_steps <= 0:
        raise OptionError(
            "a mixture has no epochs, since each source repeats at its own pace. Set max_steps.", "MIX-8"
        )
    return collator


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
