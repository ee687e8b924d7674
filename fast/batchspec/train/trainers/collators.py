"""Making batchspec's collator do what the trainer was set to do, and accounting for the collator that it replaces."""

import copy
import inspect
import math
import reprlib
import warnings
from contextlib import suppress
from typing import Any, TypeVar, cast

import torch
from transformers import Trainer

from batchspec.fast import PreferenceCollator, SFTCollator, VisionPreferenceCollator, VisionSFTCollator
from batchspec.fast.collation.collator import Collator
from batchspec.fast.vision.collators import VisionCollator, pending_check
from batchspec.spec import BatchSpecWarning, InputError, OptionError
from batchspec.spec.columns import COLUMNS
from batchspec.spec.options.checks import as_python
from batchspec.spec.options.collation import CollatorOptions, Weighting
from batchspec.spec.options.packing import PackingOptions
from batchspec.spec.shapes import Batch, Example, GivenBatch
from batchspec.train.model.finding import find_model
from batchspec.train.model.routers import has_router
from batchspec.train.trainers.columns import (
    columns_of,
    has_images,
    not_tokenized,
    training_sets,
)
from batchspec.train.trainers.takeover import PAIR_TRAINERS, Takeover, is_a, is_stock

AnyCollator = TypeVar("AnyCollator", bound=Collator | VisionCollator)

_CHANGE_WHAT_IS_TRAINED = ("max_length", "truncation_mode", "weighting", "extra_columns")
_LAYOUT_KEYS = {
    *("attention_mask", "position_ids", "seq_idx", "use_cache"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"),
}


def find_pad_token(trainer: Trainer, given: int | None) -> int:
    tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
    if given is not None:
        return given
    for name in ("pad_token_id", "eos_token_id"):
        for owner in (tokenizer, trainer.model.config.get_text_config()):
            if isinstance(getattr(owner, name, None), int):
                return int(getattr(owner, name))
    raise OptionError("there is no pad token and no end token. Pass pad_token_id: any id will do.", "COLL-1")


def check_kind(trainer: Trainer, collator: object) -> None:
    """Refuse a collator whose batches the trainer's loss cannot read."""
    if not isinstance(collator, Collator | VisionCollator):
        raise OptionError(
            f"{type(collator).__name__} is not a batchspec collator. Pass one, such as SFTCollator."
        )
    if collator.options.return_tensors != "pt":
        raise OptionError("a trainer takes tensors. Use a collator with return_tensors='pt'.", "COLL-12")
    of_pairs = isinstance(collator, PreferenceCollator | VisionPreferenceCollator)
    if is_a(trainer, *PAIR_TRAINERS) and (not of_pairs or collator.options.padding_free):
        raise OptionError(
            f"{type(trainer).__name__} takes padded pairs. Use a PreferenceCollator without padding_free and "
            "share_prompt. To compute each prompt once, call use_sharing.",
            "COLL-10",
        )
    if is_a(trainer, "SFTTrainer") and of_pairs:
        raise OptionError("SFTTrainer takes labels. Use an SFTCollator.", "COLL-10")


def _asked_for(takeover: Takeover, name: str) -> list[Any]:
    """A setting's value in the configuration, and in the trainer's collator."""
    replaced = takeover.trainer.data_collator
    return [takeover.setting(name), getattr(getattr(replaced, "options", replaced), name, None)]


def keeps_the_end(takeover: Takeover) -> bool:
    """keep_start is every default, so whoever says keep_end has chosen it."""
    return "keep_end" in _asked_for(takeover, "truncation_mode")


def fit_to_trainer(takeover: Takeover, collator: AnyCollator, widest: int | None) -> AnyCollator:
    """The collator with the trainer's settings. It shares its ledger with the given one, which stays as it is.

    Args:
        takeover: The call.
        collator: What the user gave, or what the call would use.
        widest: The bound on a row, if there is one.
    """
    options, changes = collator.options, dict[str, object]()
    if keeps_the_end(takeover) and options.max_length is not None:
        changes["truncation_mode"] = "keep_end"
    if is_a(takeover.trainer, "RewardTrainer"):
        expected = takeover.trainer.model.config.get_text_config().pad_token_id
        if expected is not None and expected != options.pad_token_id:
            changes["pad_token_id"] = expected
            takeover.notice(
                f"Rows are padded with the model's pad_token_id={expected}, and not the collator's "
                f"{options.pad_token_id}: a reward model scores the last token that is not its own padding."
            )
    multiple = _padding_multiple(takeover, options.pad_to_multiple_of, widest)
    if multiple != options.pad_to_multiple_of:
        changes["pad_to_multiple_of"] = multiple
    if isinstance(collator, SFTCollator | VisionSFTCollator) and has_router(
        find_model(takeover.trainer.model)
    ):
        # This pads nothing, but a packed batch then says which of its tokens are real: see routers.py.
        changes["segment_multiple"] = options.segment_multiple or 1
    fitted = collator.with_options(share_ledger=True, **changes) if changes else collator
    if isinstance(fitted, VisionSFTCollator) and is_a(takeover.trainer, "SFTTrainer"):
        fitted = _with_trl_targets(takeover, fitted)
    return cast(AnyCollator, fitted)


def sampled_collator(
    takeover: Takeover, pad_token_id: int | None, weighting: Weighting | None, packing: PackingOptions | None
) -> SFTCollator | VisionSFTCollator:
    """The collator of a sampler's rows. One that the trainer was built with is the start for it."""
    trainer, columns = takeover.trainer, columns_of(training_sets(takeover.trainer)[0])
    given = trainer.data_collator
    collator: SFTCollator | VisionSFTCollator
    if packing is not None and isinstance(given, VisionSFTCollator):
        collator = pending_check(given, find_model(trainer.model).config)
    elif packing is not None and has_images(columns) and hasattr(trainer.processing_class, "tokenizer"):
        collator = VisionSFTCollator(
            trainer.processing_class, assistant_only_loss=takeover.setting("assistant_only_loss", True)
        )
        collator = pending_check(collator, find_model(trainer.model).config)
    elif packing is not None and has_images(columns):
        raise InputError(
            "the examples hold images, and the trainer has no processor. Pass processing_class=processor to it.",
            "VIS-5",
        )
    elif columns and "input_ids" not in columns:
        raise not_tokenized(columns)
    elif isinstance(given, SFTCollator):
        pad = given.options.pad_token_id if pad_token_id is None else pad_token_id
        flat = given.options.padding_free and packing is not None
        collator = given.with_options(
            pad_token_id=pad, padding_free=flat, pad_to_multiple_of=None, untrainable="keep"
        )
    else:
        collator = SFTCollator(find_pad_token(trainer, pad_token_id))

    max_length = None if packing is None else packing.max_length
    collator = collator.with_options(
        max_length=max_length,
        truncation_mode="keep_start" if packing is None else packing.truncation_mode,
        weighting=weighting or collator.options.weighting,
        return_tensors="pt",
    )
    return fit_to_trainer(takeover, collator, max_length)


def _padding_multiple(takeover: Takeover, given: int | None, widest: int | None) -> int | None:
    """TRL sets one by itself on some GPUs, to keep the shapes few. Dataset Decomposition has few already."""
    multiple = given
    for asked in _asked_for(takeover, "pad_to_multiple_of"):
        if not isinstance(asked, int) or takeover.call == "use_decomposition":
            continue
        both = math.lcm(asked, multiple or 1)
        if widest is None or widest % both == 0:
            multiple = both
        else:
            takeover.notice(
                f"pad_to_multiple_of={asked} is not applied, since padding would pass max_length={widest}. "
                f"Use a max_length that is a multiple of {both}."
            )
    return multiple


def _with_trl_targets(takeover: Takeover, collator: VisionSFTCollator) -> VisionSFTCollator:
    """TRL leaves the targets of examples with images to its collator."""
    if takeover.setting("dataset_text_field", "text") != "text":
        raise OptionError(
            f"dataset_text_field={takeover.setting('dataset_text_field')!r} would be ignored: with images, the text "
            "is read from 'text'. Rename that column."
        )
    return collator.with_targets(
        completion_only_loss=takeover.setting("completion_only_loss"),
        assistant_only_loss=takeover.setting("assistant_only_loss") or None,
        chat_template=getattr(takeover.trainer, "chat_template", None),
    )


def judge_replaced_collator(
    takeover: Takeover, collator: Collator | VisionCollator, examples: list[Example]
) -> None:
    """Run the trainer's collator beside ours on some examples, and account for what it does and ours does not."""
    replaced = takeover.trainer.data_collator
    kind = replaced if inspect.isroutine(replaced) else type(replaced)
    name = f"the trainer's data_collator, {kind.__name__},"
    uncut = collator.with_options(
        max_length=None, padding_free=False, pad_to_multiple_of=None, untrainable="keep"
    )
    with warnings.catch_warnings(action="ignore", category=BatchSpecWarning):
        ours = [uncut([example]) for example in examples]  # Malformed examples are refused here, at the call.
    if isinstance(replaced, Collator | VisionCollator):
        _judge_options(replaced.options, collator.options)
        return
    if getattr(replaced, "mlm", False):
        raise OptionError(
            f"{name} masks tokens at random (mlm=True), which batchspec does not. Set mlm=False."
        )

    limit, our_limit = getattr(replaced, "max_length", None), collator.options.max_length
    we_cut_too = limit is not None and our_limit is not None and our_limit <= limit
    difference = None
    for number, (example, batch) in enumerate(zip(examples, ours)):
        theirs = _collate_alone(takeover.trainer, example)
        if theirs is not None and (found := _difference(example, theirs, batch, may_be_cut=we_cut_too)):
            difference = f"in example {number}, {found}"
            break
    if is_stock(kind):
        if difference is not None:
            takeover.notice(
                f"The batches differ from those of {name} {difference}. "
                "batchspec's rules hold: see COLL-1, COLL-2 and VIS-4."
            )
    elif difference is not None:
        raise OptionError(
            f"{name} would be replaced, and what it does would be lost: {difference}. Do that work in the data set, "
            "with map, and build the trainer without a data_collator.",
            "COLL-2",
        )
    else:
        takeover.notice(
            f"batchspec replaces {name} and no longer calls it. If it does more than pad, do that work in the data set."
        )


def _judge_options(replaced: CollatorOptions, ours: CollatorOptions) -> None:
    """Refuse the options of a batchspec collator which the trainer was built with, if they would be lost."""
    defaults = CollatorOptions(pad_token_id=replaced.pad_token_id)
    for name in _CHANGE_WHAT_IS_TRAINED:
        value = getattr(replaced, name)
        if value not in (getattr(defaults, name), getattr(ours, name)):
            raise OptionError(
                f"the {name}={value!r} of the trainer's data_collator would be lost. Give this call the same, or "
                "leave it out there."
            )


def _collate_alone(trainer: Trainer, example: Example) -> GivenBatch | None:
    """What the trainer's collator makes of one example. None if it cannot take it."""
    whole = copy.deepcopy(dict(example))
    # The trainer may remove columns before its collator sees them.
    known = {key: value for key, value in whole.items() if key in COLUMNS}
    for attempt in (whole, known):
        # A collator is a program, and may raise anything.
        with suppress(Exception), torch.random.fork_rng(devices=[]):
            return dict(trainer.data_collator([attempt]))
    return None


def _difference(example: Example, theirs: GivenBatch, ours: Batch, may_be_cut: bool) -> str | None:
    """How two batches of one example differ in what a model would learn."""
    for key in theirs:
        if key not in ours and key not in example and key not in _LAYOUT_KEYS:
            return f"it adds {key!r}"
    for key, what in (("input_ids", "tokens"), ("labels", "targets"), ("completion_mask", "targets")):
        if key not in theirs or key not in ours:
            continue
        for their_row, our_row in zip(_real_rows(theirs, key), _real_rows(ours, key)):
            if "attention_mask" not in theirs:
                their_row = their_row[: len(our_row)]
            if may_be_cut and len(their_row) < len(our_row):
                break
            first = 0 if key == "input_ids" else 1  # Nothing predicts a row's first token.
            if their_row[first:] != our_row[first:]:
                return f"it gives the {what} {reprlib.repr(their_row)}, and batchspec {reprlib.repr(our_row)}"
    return None


def _real_rows(batch: GivenBatch, key: str) -> list[list[int]]:
    rows: list[list[int]] = as_python(batch[key])
    mask = batch.get("attention_mask")
    if mask is None or getattr(mask, "ndim", 2) != 2:
        return rows
    return [[value for value, real in zip(row, reals) if real] for row, reals in zip(rows, as_python(mask))]
