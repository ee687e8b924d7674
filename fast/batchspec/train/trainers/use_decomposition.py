"""Giving a trainer the steps of Dataset Decomposition."""

from collections.abc import Mapping
from typing import Any, cast

from batchspec.fast import DDSampler, Feed, SFTCollator, TokenStore
from batchspec.fast.feed.screening import screen_store
from batchspec.spec import Ledger, OptionError
from batchspec.spec.options.collation import Weighting
from batchspec.spec.options.packing import PackingOptions
from batchspec.spec.sampler import steps_spanned
from batchspec.train.model.attention import AttentionChoice
from batchspec.train.model.lengths import Extent
from batchspec.train.trainers.collators import sampled_collator
from batchspec.train.trainers.columns import require_length, store_of
from batchspec.train.trainers.guard import ModelGuard
from batchspec.train.trainers.mixtures import note_unused_sources, sources_of
from batchspec.train.trainers.overrides.attaching import attach
from batchspec.train.trainers.overrides.setup import Evaluation, Setup, loading_options
from batchspec.train.trainers.screening import judge_data, judge_sampled
from batchspec.train.trainers.takeover import AnyTrainer, Takeover, sharding_of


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
        attention: As in `use_packing`. It bears only on packed tails and packed evaluation, since any other row is one
            segment. For those, the model is checked as in `use_packing`.
        weighting: As in `use_packing`. Each piece counts as an example.
        **options: Those of `DDSampler`. With ``weights``, the training set holds sources, as in `use_packing`.
    """
    takeover = Takeover(trainer, "use_decomposition")
    takeover.mixed = options.get("weights") is not None or isinstance(trainer.train_dataset, Mapping)
    if "overlong" in options:
        raise OptionError(
            "overlong does not go with Dataset Decomposition, which divides long documents. Leave it out, or use "
            "use_packing.",
            "PACK-18",
        )
    packed = takeover.evaluates_packed(eval_packing, default=False)
    judge_sampled(takeover)
    collator = cast(SFTCollator, sampled_collator(takeover, pad_token_id, weighting, None))
    judge_data(takeover, collator, shifted=bool(options.get("next_token")))

    for name, value in sharding_of(trainer).items():
        if options.setdefault(name, value) != value:
            raise OptionError(
                f"{name}={options[name]!r} is not the trainer's, {value}. Leave it out.", "STEP-1"
            )
    options.setdefault("seed", takeover.seed)
    if takeover.mixed:
        sources = sources_of(trainer)
        store = TokenStore.concatenate(sources)
        sampler = DDSampler(sources, tokens_per_step, **options)
        note_unused_sources(takeover, sampler)
    else:
        store = store_of(trainer, require_length(trainer.train_dataset))
        sampler = DDSampler(store, tokens_per_step, **options)
    packing = PackingOptions(sampler.max_length, "bfd_split")
    screened = screen_store(store, collator, packing, "keep").ledger
    packs_tails = options.get("tails") == "pack"
    for notice in _losses(sampler.ledger + screened, packs_tails):
        takeover.notice(f"{notice} The log has the counts.")
    _note_unreached_lengths(takeover, sampler)

    setup = Setup(
        feed=Feed(store, sampler, collator, device=trainer.args.device, **loading_options(trainer)),
        collator=collator,
        evaluation=Evaluation(collator.with_options(max_length=sampler.max_length), packing, packed),
        guard=ModelGuard(attention, Extent.of_rows(sampler.max_length)),
        settings={
            "call": takeover.call,
            "max_length": sampler.max_length,
            "global batch, in tokens": int(tokens_per_step),
        },
        examples=store,
        screened=screened,
        mixed=takeover.mixed,
    )
    if packed or packs_tails:
        setup.guard.check_if_ready(trainer)
    attach(takeover, setup)
    return trainer


def _losses(ledger: Ledger, packs_tails: bool) -> list[str]:
    notices = []
    if "tail" in ledger.dropped and not packs_tails:
        notices.append(
            f"DD-2: {ledger.dropped['tail']:,} of {ledger.tokens_in:,} tokens are in tails shorter than min_length, "
            "and are not trained on. A lower min_length keeps more, and tails='pack' keeps them all."
        )
    if ledger.untrainable:
        notices.append(f"TRUNC-8: {ledger.untrainable:,} documents have no target.")
    return notices


def _note_unreached_lengths(takeover: Takeover, sampler: DDSampler) -> None:
    """A curriculum that grows serves its long pieces last, and ``max_steps`` may end the run before them."""
    max_steps = takeover.trainer.args.max_steps
    spanned = steps_spanned(max_steps, sampler.skip)
    if not 0 < spanned < sampler.num_steps:
        return
    unreached = sorted(set(sampler.mixture) - set(sampler.step_lengths()[:spanned].tolist()))
    if unreached:
        takeover.notice(
            f"max_steps={max_steps} ends the run before any row of {', '.join(map(str, unreached))} tokens, since an "
            f"epoch has {sampler.num_steps:,} steps. To fit the curriculum into the run, pass token_budget or cycles."
        )
