"""What becomes of each of a trainer's settings.

Every field of a configuration is in exactly one of three tables. A test holds that for the installed libraries. At
run time, a field that is in none and was changed from its default is named in a warning.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from transformers import TrainingArguments
from transformers.trainer_pt_utils import AcceleratorConfig

from batchspec.spec import OptionError
from batchspec.train.trainers.takeover import PAIR_TRAINERS, Takeover, is_a, is_stock
from batchspec.train.upstream.transformers import EVALUATION_LOADER_METHODS, TRAINING_LOADER_METHODS

UNRELATED = frozenset(
    """
    output_dir num_train_epochs learning_rate lr_scheduler_type lr_scheduler_kwargs warmup_steps
    warmup_ratio optim optim_args weight_decay adam_beta1 adam_beta2 adam_epsilon optim_target_modules max_grad_norm
    bf16 fp16 bf16_full_eval fp16_full_eval tf32 activation_checkpointing activation_checkpointing_kwargs
    gradient_checkpointing gradient_checkpointing_kwargs activation_offloading torch_compile torch_compile_backend
    torch_compile_mode use_liger_kernel liger_kernel_config use_cache neftune_noise_alpha torch_empty_cache_steps
    logging_dir logging_strategy logging_steps logging_first_step log_on_each_node logging_nan_inf_filter log_level
    log_level_replica include_num_input_tokens_seen disable_tqdm report_to run_name project trackio_space_id
    trackio_bucket_id trackio_static_space_id eval_strategy eval_steps eval_delay eval_on_start save_only_model
    save_strategy save_steps save_on_each_node save_total_limit enable_jit_checkpoint push_to_hub hub_token
    hub_private_repo hub_model_id hub_strategy hub_always_push hub_revision load_best_model_at_end
    metric_for_best_model greater_is_better restore_callback_states_from_checkpoint full_determinism use_cpu
    ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers ddp_static_graph ddp_backend ddp_timeout fsdp
    fsdp_config debug skip_memory_metrics do_train do_eval do_predict resume_from_checkpoint local_rank
    model_init_kwargs trust_remote_code disable_dropout dataset_num_proc sync_ref_model ref_model_mixup_alpha
    ref_model_sync_steps beta loss_weights ld_alpha f_divergence_type f_alpha_divergence_coef label_smoothing
    use_weighting discopop_tau desirable_weight undesirable_weight center_rewards_coefficient
    precompute_ref_batch_size
    """.split()  # noqa: SIM905
)
"""These have no bearing on what a batch holds, or on how its tokens are counted."""

APPLIED = {
    "TRL, which has prepared the data": (
        *("chat_template_path", "dataset_kwargs", "eos_token", "pad_token", "shuffle_dataset"),
    ),
    "the trainer's own sampler, or the call": (
        *("gradient_accumulation_steps", "seed", "data_seed", "length_column_name"),
    ),
    "the trainer, or mixtures.py": ("max_steps",),
    "use_packing.py": ("packing_strategy",),
    "overrides/setup.py": (
        *("dataloader_num_workers", "dataloader_pin_memory", "dataloader_persistent_workers"),
        *("dataloader_prefetch_factor", "dataloader_multiprocessing_context"),
    ),
    "collators.py": (
        *("truncation_mode", "pad_to_multiple_of", "completion_only_loss", "assistant_only_loss"),
        *("dataset_text_field", "router_aux_loss_coef"),
    ),
    "columns.py": ("remove_unused_columns", "label_names"),
    "overrides/loss.py": ("average_tokens_across_devices", "label_smoothing_factor", "loss_type"),
    "overrides/evaluation.py": (
        *(
            "per_device_eval_batch_size",
            "prediction_loss_only",
            "eval_do_concat_batches",
            "eval_use_gather_object",
        ),
        *("eval_accumulation_steps", "include_for_metrics", "batch_eval_metrics"),
    ),
    "overrides/checkpoints.py": ("ignore_data_skip",),
}
"""These hold in every case, or are judged, in the place that is named."""


class Batches(NamedTuple):
    """What the rules need to know of the batches to come.

    Attributes:
        cut: Whether examples may be cut.
        whole_rows: Whether a row must reach the model whole, because it is packed or has weights.
    """

    cut: bool
    whole_rows: bool


def _max_length(takeover: Takeover, batches: Batches, max_length: int | None) -> None:
    if max_length is not None:
        raise OptionError(
            "the configuration's max_length cuts or drops examples first, with no count. Set max_length=None there."
        )


def _packing(takeover: Takeover, batches: Batches, packing: bool) -> None:
    if packing:
        raise OptionError("packing=True has packed the data already. Set packing=False.")


def _eval_packing(takeover: Takeover, batches: Batches, packing: bool | None) -> None:
    """False is applied, as the default of the calls' own argument."""
    if packing:
        raise OptionError("TRL's eval_packing=True packs again. Pass eval_packing to batchspec.")


def _padding_free(takeover: Takeover, batches: Batches, padding_free: bool) -> None:
    if padding_free:
        raise OptionError("padding_free=True would be ignored. Set it on a batchspec collator.")


def _precompute_ref_log_probs(takeover: Takeover, batches: Batches, precompute: bool) -> None:
    if precompute and batches.cut:
        raise OptionError(
            "the reference log-probabilities were computed on uncut examples, and would not match the cut ones. "
            "Set precompute_ref_log_probs=False.",
            "TRUNC-6",
        )


def _batch_size(takeover: Takeover, batches: Batches, size: int) -> None:
    if takeover.call == "use_decomposition" and size != TrainingArguments.per_device_train_batch_size:
        takeover.notice(
            f"per_device_train_batch_size={size} has no effect here: tokens_per_step sets the batch."
        )


def _auto_find_batch_size(takeover: Takeover, batches: Batches, find: bool) -> None:
    if find and takeover.sampled:
        raise OptionError("auto_find_batch_size cannot change the sampler's steps. Turn it off.")


def _sampling_strategy(takeover: Takeover, batches: Batches, strategy: str) -> None:
    if strategy != "random" and takeover.sampled:
        raise OptionError("train_sampling_strategy would be ignored. Leave it at 'random'.")


def _drop_last(takeover: Takeover, batches: Batches, drop_last: bool) -> None:
    """In training it is applied, by the sampler."""
    if drop_last and takeover.trainer.eval_dataset is not None and not is_a(takeover.trainer, *PAIR_TRAINERS):
        takeover.notice(
            "dataloader_drop_last=True does not apply to evaluation, which sees every example once."
        )


def _in_order(takeover: Takeover, batches: Batches, in_order: bool) -> None:
    if not in_order and takeover.sampled:
        raise OptionError("dataloader_in_order=False would mix the sampler's steps up. Leave it at True.")


def _accelerator(takeover: Takeover, batches: Batches, config: AcceleratorConfig) -> None:
    if takeover.trainer.args.n_gpu > 1:
        raise OptionError(
            "DataParallel would divide a batch's boundaries. Start one process a GPU, with torchrun."
        )
    if config.split_batches or config.dispatch_batches:
        raise OptionError("split_batches and dispatch_batches would cut batches apart. Turn them off.")


def _parallelism(takeover: Takeover, batches: Batches, config: object) -> None:
    """Tensor parallelism is applied, by `ranks_of`. The accelerator also knows what a launcher has set."""
    for parallelism in (config, getattr(takeover.trainer.accelerator, "parallelism_config", None)):
        for size in ("cp_size", "sp_size"):
            _refuse_divided_rows(
                takeover, batches, f"parallelism_config's {size}", getattr(parallelism, size, 1)
            )


def _deepspeed(takeover: Takeover, batches: Batches, config: object) -> None:
    """Its autotp_size is applied, by `ranks_of`."""
    loaded = getattr(takeover.setting("hf_deepspeed_config"), "config", {})
    _refuse_divided_rows(
        takeover, batches, "DeepSpeed's sequence_parallel_size", loaded.get("sequence_parallel_size", 1)
    )


def _refuse_divided_rows(takeover: Takeover, batches: Batches, name: str, size: int | None) -> None:
    if (size or 1) > 1 and (takeover.sampled or batches.whole_rows):
        raise OptionError(
            f"{name}={size} divides each row among ranks, where context parallelism loses its boundaries and "
            "weights. Turn that off, or use use_collator with padded batches and no weights.",
            "COLL-7",
        )


RULES: dict[str, Callable[[Takeover, Batches, Any], None]] = {
    "packing": _packing,
    "eval_packing": _eval_packing,
    "padding_free": _padding_free,
    "max_length": _max_length,
    "precompute_ref_log_probs": _precompute_ref_log_probs,
    "per_device_train_batch_size": _batch_size,
    "auto_find_batch_size": _auto_find_batch_size,
    "train_sampling_strategy": _sampling_strategy,
    "dataloader_drop_last": _drop_last,
    "dataloader_in_order": _in_order,
    "accelerator_config": _accelerator,
    "parallelism_config": _parallelism,
    "deepspeed": _deepspeed,
}
"""These hold for some values or calls, and are refused or named for the others."""

APPLIED_BY_OUR_TRAINER = {"max_length": None, "packing": False, "eval_packing": None, "padding_free": False}
"""The settings by which TRL would cut or pack first, and the values at which it does not."""

CLASSIFIED = UNRELATED.union(RULES, *APPLIED.values())


def judge_settings(takeover: Takeover, batches: Batches) -> None:
    """Refuse, or note, each setting that will not be applied."""
    args = takeover.trainer.args
    checks = [
        partial(rule, takeover, batches, getattr(args, name))
        for name, rule in RULES.items()
        if hasattr(args, name)
    ]
    refusals = []
    for check in [*checks, partial(_judge_overrides, takeover)]:
        try:
            check()
        except OptionError as refusal:
            refusals.append(refusal)
    _refuse_all(takeover, refusals)
    unknown = [
        field.name
        for field in dataclasses.fields(args)
        if field.init and field.name not in CLASSIFIED and _is_changed(field, getattr(args, field.name))
    ]
    if unknown:
        takeover.notice(
            f"batchspec does not know the settings {', '.join(unknown)}. If one of them acts on the trainer's "
            "collator or sampler, it no longer has any effect."
        )


def _refuse_all(takeover: Takeover, refusals: list[OptionError]) -> None:
    """Each launch takes minutes, so one error lists every setting that must change."""
    if not refusals:
        return
    error = refusals[0]
    if len(refusals) > 1:
        lines = "".join(f"\n- {refusal}" for refusal in refusals)
        error = OptionError(f"{takeover.call} cannot apply {len(refusals)} of the trainer's settings:{lines}")
    if is_a(takeover.trainer, "SFTTrainer") and any(map(takeover.setting, APPLIED_BY_OUR_TRAINER)):
        error.add_note(
            "batchspec.train.SFTTrainer applies max_length, packing, eval_packing and padding_free itself."
        )
    raise error


def _is_changed(field: dataclasses.Field[object], value: object) -> bool:
    if field.default_factory is not dataclasses.MISSING:
        return bool(value != field.default_factory())
    return bool(value != field.default)


def _judge_overrides(takeover: Takeover) -> None:
    """The user's own methods that batchspec's loaders would pass by."""
    trainer = takeover.trainer

    def overridden(names: tuple[str, ...]) -> str:
        return " and ".join(
            name for name in names if hasattr(trainer, name) and not is_stock(getattr(trainer, name))
        )

    if not is_a(trainer, *PAIR_TRAINERS) and (names := overridden(EVALUATION_LOADER_METHODS)):
        takeover.notice(
            f"The trainer's own {names} is no longer called: {takeover.call} makes those batches."
        )
    if takeover.sampled and (names := overridden(TRAINING_LOADER_METHODS)):
        raise OptionError(
            f"the trainer's own {names} would no longer be called, since {takeover.call} chooses the batches. Remove "
            "it, or keep your sampling with use_collator."
        )
