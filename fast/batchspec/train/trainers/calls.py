"""Putting batchspec's batches into a transformers or TRL trainer that is already built."""

import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from transformers import Trainer

from batchspec.fast import (
    DDSampler,
    Feed,
    MixedSampler,
    PackedSampler,
    SFTCollator,
    TokenStore,
    VisionSFTCollator,
)
from batchspec.fast.collation.collator import Collator
from batchspec.fast.planning.packer import packing_notices
from batchspec.fast.vision.collators import VisionCollator
from batchspec.spec import InputError, Ledger, OptionError, faults
from batchspec.spec.columns import WEIGHTS
from batchspec.spec.options.checks import check_choice, check_flag
from batchspec.spec.options.collation import POLICIES, Policy, Weighting
from batchspec.spec.options.mixing import StagedWeights
from batchspec.spec.options.packing import Overlong, PackingOptions, TruncationMode
from batchspec.spec.strategies import StrategyName
from batchspec.train.model.attention import AttentionChoice
from batchspec.train.model.lengths import Extent
from batchspec.train.trainers.checkpoints import Resumption
from batchspec.train.trainers.collators import (
    check_kind,
    fit_to_trainer,
    judge_replaced_collator,
    sample_of,
    sampled_collator,
    truncation_mode_of,
)
from batchspec.train.trainers.columns import (
    TrainerData,
    column_judge,
    columns_of,
    evaluation_sets,
    longest_example,
    require_length,
    store_of,
    training_sets,
    without_spent_masks,
)
from batchspec.train.trainers.evaluation import Evaluation
from batchspec.train.trainers.guard import ModelGuard
from batchspec.train.trainers.hooks import Setup, attach
from batchspec.train.trainers.loss import judge_loss
from batchspec.train.trainers.mixtures import (
    judge_mixture,
    note_unused_sources,
    refuse_unmixed_sources,
    screen_sources,
    sources_of,
)
from batchspec.train.trainers.overlong import LengthLimit
from batchspec.train.trainers.screening import (
    count_untrainable,
    decomposition_notices,
    note_unreached_lengths,
    screen_examples,
)
from batchspec.train.trainers.settings import Batches, judge_settings
from batchspec.train.trainers.takeover import PAIR_TRAINERS, Takeover, is_a, ranks_of

AnyTrainer = TypeVar("AnyTrainer", bound=Trainer)


def use_packing(
    trainer: AnyTrainer,
    max_length: int,
    *,
    strategy: StrategyName = "bfd",
    truncation_mode: TruncationMode = "keep_start",
    overlong: Overlong = "cut",
    untrainable: Policy = "keep",
    balanced: bool = False,
    eval_packing: bool | None = None,
    pad_token_id: int | None = None,
    attention: AttentionChoice = "auto",
    weighting: Weighting | None = None,
    weights: StagedWeights | None = None,
    max_passes: float | None = None,
) -> AnyTrainer:
    """Make a ``Trainer`` or an ``SFTTrainer`` train on packed rows of its data set, and return it.

    The batch size then counts rows. Each of the trainer's settings and columns, and its collator, is applied, named
    in a warning, or refused. A refusal leaves the trainer as it was. Arguments not listed here are as in
    `PackedSampler`.

    Args:
        trainer: A trainer with a tokenized training set, or with images and the model's processor. An
            ``SFTConfig`` needs ``max_length=None``.
        overlong: ``"cut"``, ``"drop"`` or ``"error"``, for examples longer than `max_length`, in training and in
            evaluation. ``predict`` drops none: under ``"drop"`` it refuses them.
        untrainable: ``"keep"``, ``"drop"`` or ``"error"``, for examples with no target left.
        eval_packing: Whether evaluation is packed too. By default it is. Its loss is the same either way.
        pad_token_id: By default, the tokenizer's or the model's pad token, or else its end token.
        attention: ``"auto"`` calls `use_attention` where that is proved right for the model, and otherwise warns
            once. ``"model"`` leaves the model's attention alone.
        weighting: ``"example"`` makes the loss a mean over examples, and not over tokens. A column
            ``example_weight`` scales each example either way.
        weights: Mix sources by tokens for ``max_steps`` steps, as `MixedSampler` does. The training set is then a
            dict of data sets by name, or one data set with a column ``source``.
        max_passes: As in `MixedSampler`.
    """
    takeover = Takeover(trainer, "use_packing")
    packing = PackingOptions(max_length, strategy, truncation_mode, overlong=overlong)
    packing = replace(packing, truncation_mode=truncation_mode_of(takeover, truncation_mode))
    check_choice("untrainable", untrainable, POLICIES, "TRUNC-9")
    guard = ModelGuard(attention, Extent.of_rows(packing.max_length))
    packed = _evaluates_packed(takeover, eval_packing, default=True)
    takeover.mixed = weights is not None
    if max_passes is not None and weights is None:
        raise OptionError("max_passes limits a mixture. Pass weights too, or leave it out.", "MIX-7")
    _judge_sampled(takeover)
    collator = sampled_collator(takeover, pad_token_id, weighting, packing)
    _judge_data(takeover, collator, shifted=False)

    micro_batches, ranks = trainer.args.gradient_accumulation_steps, ranks_of(trainer)
    rows_per_step = trainer.args.per_device_train_batch_size * micro_batches * ranks.world_size
    sampling: dict[str, Any] = {
        "max_length": max_length,
        "rows_per_step": rows_per_step,
        "strategy": strategy,
        "truncation_mode": packing.truncation_mode,
        "overlong": overlong,
        "seed": _seed(trainer),
        "rank": ranks.rank,
        "world_size": ranks.world_size,
        "micro_batches": micro_batches,
    }
    sampler: PackedSampler | MixedSampler
    if weights is None:
        data = screen_examples(trainer, collator, packing, untrainable)
        segment_multiple = collator.options.segment_multiple
        sampler = PackedSampler(
            data.store.lengths,
            segment_multiple=None if segment_multiple == 1 else segment_multiple,
            images=getattr(data.store, "images", None),
            balanced=balanced,
            **sampling,
        )
    else:
        mixing = judge_mixture(trainer, collator, balanced)
        data, lengths = screen_sources(trainer, mixing, packing, untrainable)
        sampler = MixedSampler(
            lengths, weights, steps=trainer.args.max_steps, max_passes=max_passes, **sampling
        )
        note_unused_sources(takeover, sampler)
    has_images = isinstance(collator, VisionSFTCollator)
    for notice in packing_notices(sampler.ledger + data.ledger, packing, may_divide=not has_images):
        takeover.notice(f"{notice} The log has the counts.")

    limit = None
    if packing.truncates:
        limit = LengthLimit(packing, collator)
        for dataset in evaluation_sets(trainer):  # Now, and not after hours of training.
            limit.apply(trainer, dataset, "evaluation", takeover.notice)
    evaluation = Evaluation(collator.with_options(), packing, packed, limit, takeover.mixed)
    if has_images:
        # Padded, since packing would run the processor twice.
        evaluation = Evaluation(collator.with_options(), limit=limit)
    settings = {"max_length": packing.max_length, "global batch, in rows": rows_per_step}
    setup = Setup(
        feed=Feed(data.store, sampler, collator),
        collator=collator,
        evaluation=evaluation,
        ledger=_by_epoch(sampler, data.ledger),
        guard=guard,
        resumption=Resumption({"call": takeover.call, **settings}, data.examples, sampler),
        mixed=takeover.mixed,
    )
    guard.check_if_ready(trainer)
    attach(takeover, setup)
    return trainer


def use_decomposition(
    trainer: AnyTrainer,
    tokens_per_step: int,
    *,
    eval_packing: bool | None = None,
    pad_token_id: int | None = None,
    attention: AttentionChoice = "auto",
    weighting: Weighting | None = None,
    **options: Any,
) -> AnyTrainer:
    """Make a ``Trainer`` or an ``SFTTrainer`` train on Dataset Decomposition's steps, and return it.

    `tokens_per_step` replaces the batch size. The ranks, the accumulation and the seed are the trainer's.

    Args:
        trainer: As in `use_packing`, without images.
        tokens_per_step: The tokens of an optimizer step, on all ranks together.
        eval_packing: Evaluation sees every token once, in pieces of up to ``max_length``. By default each has a
            row of its own, as in training.
        pad_token_id: As in `use_packing`.
        attention: As in `use_packing`. It bears only on packed evaluation: a training row is one segment.
        weighting: As in `use_packing`. Each piece counts as an example.
        **options: Those of `DDSampler`. With ``weights``, the training set holds sources, as in `use_packing`.
    """
    takeover = Takeover(trainer, "use_decomposition")
    if "overlong" in options:
        raise OptionError(
            "overlong does not go with Dataset Decomposition, which divides long documents. Leave it out, or use "
            "use_packing.",
            "PACK-18",
        )
    packed = _evaluates_packed(takeover, eval_packing, default=False)
    takeover.mixed = options.get("weights") is not None or isinstance(trainer.train_dataset, Mapping)
    _judge_sampled(takeover)
    collator = sampled_collator(takeover, pad_token_id, weighting, None)
    _judge_data(takeover, collator, shifted=bool(options.get("next_token")))

    ranks = ranks_of(trainer)
    given = {
        "micro_batches": trainer.args.gradient_accumulation_steps,
        "rank": ranks.rank,
        "world_size": ranks.world_size,
    }
    for name, value in given.items():
        if options.setdefault(name, value) != value:
            raise OptionError(
                f"{name}={options[name]!r} is not the trainer's, {value}. Leave it out.", "STEP-1"
            )
    options.setdefault("seed", _seed(trainer))
    if takeover.mixed:
        sources = sources_of(trainer)
        store = TokenStore.concatenate(sources)
        lengths = {name: source.lengths for name, source in sources.items()}
        sampler = DDSampler(lengths, tokens_per_step, **options)
        note_unused_sources(takeover, sampler)
    else:
        store = store_of(trainer, trainer.train_dataset)
        sampler = DDSampler(store.lengths, tokens_per_step, **options)
    packing = PackingOptions(sampler.max_length, "bfd_split")
    untrainable = Ledger(untrainable=count_untrainable(store, collator, packing))
    for notice in decomposition_notices(sampler.ledger + untrainable):
        takeover.notice(f"{notice} The log has the counts.")
    note_unreached_lengths(takeover, sampler)

    guard = ModelGuard(attention, Extent.of_rows(sampler.max_length))
    settings = {"max_length": sampler.max_length, "global batch, in tokens": int(tokens_per_step)}
    setup = Setup(
        feed=Feed(store, sampler, collator),
        collator=collator,
        evaluation=Evaluation(
            collator.with_options(max_length=sampler.max_length), packing, packed, mixed=takeover.mixed
        ),
        ledger=_by_epoch(sampler, untrainable),
        guard=guard,
        resumption=Resumption({"call": takeover.call, **settings}, store, sampler),
        mixed=takeover.mixed,
    )
    if packed:
        guard.check_if_ready(trainer)
    attach(takeover, setup)
    return trainer


def use_collator(
    trainer: AnyTrainer,
    collator: Collator | VisionCollator,
    *,
    eval_packing: bool | None = None,
    attention: AttentionChoice = "auto",
) -> AnyTrainer:
    """Make a trainer use one of the collators with its own sampling, and return it.

    Args:
        trainer: A ``Trainer``, or TRL's SFT, DPO, KTO or reward trainer. A TRL configuration needs
            ``max_length=None``, so that only the collator cuts.
        collator: A text or vision collator.
        eval_packing: Whether an `SFTCollator` evaluates padding-free. By default, if it trains so.
        attention: As in `use_packing`. It bears only on packed and padding-free batches.
    """
    takeover = Takeover(trainer, "use_collator")
    check_kind(trainer, collator)
    options, is_sft = collator.options, isinstance(collator, SFTCollator | VisionSFTCollator)
    flat_evaluation = _evaluates_packed(takeover, eval_packing, default=options.padding_free)
    if flat_evaluation != options.padding_free and not isinstance(collator, SFTCollator):
        raise OptionError(
            "only an SFTCollator can evaluate in another layout than it trains. Leave eval_packing out."
        )

    refuse_unmixed_sources(takeover)
    datasets = _datasets(trainer)
    columns = {name for dataset in datasets for name in columns_of(dataset)}
    flat = options.padding_free or flat_evaluation
    packed = is_sft and (flat or "seq_lengths" in columns)
    judge_settings(
        takeover,
        Batches(cut=options.max_length is not None, whole_rows=packed or _is_weighted(collator, columns)),
    )
    collator = fit_to_trainer(takeover, collator, options.max_length)
    _judge_data(takeover, collator, shifted=False)

    longest = options.max_length or (longest_example(datasets) if packed else None)
    widest = longest
    if flat and longest is not None:
        widest = longest * max(
            trainer.args.per_device_train_batch_size, trainer.args.per_device_eval_batch_size
        )
    guard = ModelGuard(attention, Extent(longest, widest))
    data = None if trainer.train_dataset is None else without_spent_masks(trainer, trainer.train_dataset)
    examples_per_step = trainer.args.per_device_train_batch_size * trainer.args.gradient_accumulation_steps
    settings = {
        "call": takeover.call,
        "max_length": options.max_length,
        "global batch, in examples": examples_per_step * ranks_of(trainer).world_size,
        "seed": _seed(trainer),
    }
    setup = Setup(
        feed=None,
        collator=collator,
        evaluation=Evaluation(collator.with_options(padding_free=flat_evaluation)) if is_sft else None,
        ledger=lambda: collator.ledger,
        guard=guard,
        resumption=Resumption(settings, [] if data is None else data, None),
    )
    if packed:
        guard.check_if_ready(trainer)
    attach(takeover, setup, data)
    return trainer


def _seed(trainer: Trainer) -> int:
    return int(trainer.args.seed if trainer.args.data_seed is None else trainer.args.data_seed)


def _datasets(trainer: Trainer) -> list[TrainerData]:
    return training_sets(trainer) + evaluation_sets(trainer)


def _evaluates_packed(takeover: Takeover, given: bool | None, default: bool) -> bool:
    if given is None:
        return default and takeover.setting("eval_packing") is not False
    if check_flag("eval_packing", given, None) and takeover.trainer.compute_metrics is not None:
        takeover.notice(
            "eval_packing=True does not apply beside compute_metrics, which sees one example in each row."
        )
    return given


def _is_weighted(collator: Collator | VisionCollator, columns: Collection[str]) -> bool:
    if not isinstance(collator, SFTCollator | VisionSFTCollator):
        return False
    return collator.options.weighting is not None or any(name in columns for name in WEIGHTS)


def _judge_sampled(takeover: Takeover) -> None:
    if is_a(takeover.trainer, *PAIR_TRAINERS):
        raise OptionError("pairs cannot be packed or decomposed. Use use_collator.")
    judge_settings(takeover, Batches(cut=True, whole_rows=True))
    refuse_unmixed_sources(takeover)
    if not training_sets(takeover.trainer):
        raise InputError(f"the trainer has no train_dataset. Give it one before {takeover.call}.")
    for dataset in _datasets(takeover.trainer):
        require_length(dataset)
        if "seq_lengths" in columns_of(dataset):
            raise faults.already_packed()


def _judge_data(takeover: Takeover, collator: Collator | VisionCollator, shifted: bool) -> None:
    """Account for every column, for the collator that is replaced, and for a loss of the user's own."""
    trainer, all_columns = takeover.trainer, []
    for dataset in _datasets(trainer):
        columns = columns_of(dataset)
        all_columns += columns
        for notice in column_judge(trainer, collator, takeover.mixed).notices(columns):
            takeover.notice(notice)
    training = []
    for dataset in training_sets(trainer):
        training += sample_of(without_spent_masks(trainer, dataset))
    judge_replaced_collator(takeover, collator, training)
    judge_loss(takeover, _is_weighted(collator, all_columns), shifted)


def _by_epoch(sampler: PackedSampler | DDSampler | MixedSampler, screened: Ledger) -> Callable[[], Ledger]:
    """The ledger of the sampler's current epoch. It is counted once, since the trainer may log at every step."""
    of_epoch = functools.lru_cache(maxsize=1)(lambda epoch: sampler.ledger + screened)
    return lambda: of_epoch(sampler.epoch)
