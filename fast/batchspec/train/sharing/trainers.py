"""The call that turns sharing on, for a model or for all the models of a trainer."""

from contextlib import ExitStack
from dataclasses import asdict
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers import Trainer

from batchspec.fast.core.exiting import pause_at_exit
from batchspec.spec import OptionError
from batchspec.train.model.check.probes import Prober
from batchspec.train.model.finding import Conditions, find_model, has_weights, is_sharded
from batchspec.train.model.gate import Gate, opening, refusal
from batchspec.train.model.layout import Unservable
from batchspec.train.model.notices import SharingNotices
from batchspec.train.sharing.rollouts import RolloutHooks, why_order_matters
from batchspec.train.trainers.guard import prober_of, refuse_selective_checkpointing
from batchspec.train.trainers.takeover import is_a
from batchspec.train.upstream import trl
from batchspec.train.upstream.accelerate import allow_data_parallel
from batchspec.train.upstream.checks import ACCELERATE, DATASETS
from batchspec.train.upstream.transformers import check_model_names

# These trainers average a figure for their log over padding too. Their losses and gradients do not read it.
_FIGURES_OVER_PADDING = {
    "OnlineDPOTrainer": "objective/kl, objective/entropy, objective/non_score_reward and objective/rlhf_reward",
    "ORPOTrainer": "logits/chosen and logits/rejected",
    "CPOTrainer": "logits/chosen and logits/rejected",
}

ModelOrTrainer = TypeVar("ModelOrTrainer", bound=torch.nn.Module | Trainer)


def use_sharing(model_or_trainer: ModelOrTrainer) -> ModelOrTrainer:
    """Make a model skip a batch's padding, and compute each distinct prefix once. Returns its argument.

    The model takes the same padded batches, and gives the same results at their real tokens. A batch that cannot be
    shared, such as one with a video, is computed whole, with a warning. ``generate`` and the saved model stay as they
    were. It is checked now, and again on another kind of device or in another precision.

    Args:
        model_or_trainer: A causal transformers model with any head, or a wrapper of one such as PEFT's. Or a trainer,
            such as TRL's DPO, KTO, reward, GRPO, RLOO or distillation trainer: then its reference model and its
            teachers share too, and its log shows what was saved.

    Raises:
        OptionError: If sharing would change the model's results. Everything is left as it was.
    """
    check_model_names()
    if isinstance(model_or_trainer, Trainer):
        _share_in_trainer(model_or_trainer)
        return model_or_trainer
    model = find_model(model_or_trainer)
    with ExitStack() as undo:
        gate = _share(model_or_trainer, undo)
        # FSDP gathers weights only inside the model's own call, so the check then waits for the first batch.
        if has_weights(model) and not is_sharded(model_or_trainer):
            _prove(Prober(model, model, model.device))
        gate.notices.name_noise(model_or_trainer)
    return model_or_trainer


def _share(wrapped: torch.nn.Module, undo: ExitStack) -> Gate:
    """Turn sharing on. An error inside `undo` turns it off again."""
    model = find_model(wrapped)
    try:
        adapters = getattr(wrapped, "peft_config", {}).values()
        if any(getattr(adapter, "alora_invocation_tokens", None) for adapter in adapters):
            raise Unservable("its activated LoRA goes by a token's place in the padded batch")
        gate = undo.enter_context(opening(model))
    except Unservable as error:
        raise refusal(model, error.reason, branches=True) from None
    gate.share()
    return gate


def _prove(prober: Prober) -> None:
    gate: Gate = prober.model.batchspec_gate
    try:
        if not gate.is_proved(Conditions.of(prober.model, prober.device), branches=True):
            gate.prove(prober, branches=True)
    except Unservable as error:
        raise refusal(prober.model, error.reason, branches=True) from None


def _models_of(trainer: Trainer) -> list[torch.nn.Module]:
    return [trainer.model, *trl.scoring_models(trainer)]


def _share_in_trainer(trainer: Trainer) -> None:
    if is_a(trainer, "SharingHooks"):
        return
    _check_trainer(trainer)
    with ExitStack() as undo:
        gates = [_share(model, undo) for model in _models_of(trainer)]
        if not (trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled):
            with trainer.accelerator.autocast():
                for model in filter(has_weights, map(find_model, _models_of(trainer))):
                    _prove(Prober(model, model, model.device))
        _name_differences(trainer, gates[0].notices)
        hooks = [SharingHooks, RolloutHooks] if _regroups(trainer, gates[0].notices) else [SharingHooks]
        trl.precompute_again(trainer)
    if trainer.args.world_size > 1:
        pause_at_exit()
    kind = type(trainer)
    trainer.__class__ = type(kind.__name__, (*hooks, kind), {"__module__": kind.__module__})


def _name_differences(trainer: Trainer, notices: SharingNotices) -> None:
    notices.name_noise(trainer.model)
    if trainer.args.neftune_noise_alpha:
        notices.say(
            "neftune", "a shared token gets one draw of NEFTune's noise, where each copy had its own."
        )
    for kind, figures in _FIGURES_OVER_PADDING.items():
        if is_a(trainer, kind):
            notices.say(
                "figures",
                f"{kind} logs {figures} over padding too, which is no longer computed. Those figures differ from the "
                "stock trainer's. The loss, the gradients and the other figures do not.",
            )


def _regroups(trainer: Trainer, notices: SharingNotices) -> bool:
    """Whether a prompt's rollouts are to be brought into one micro-batch."""
    if not is_a(trainer, "GRPOTrainer", "RLOOTrainer"):
        return False
    if trainer.args.per_device_train_batch_size == 1:
        notices.say(
            "batch size",
            "with per_device_train_batch_size=1 no two rollouts meet, so no prompt is shared. Use a multiple of "
            "num_generations.",
        )
    if trainer.args.steps_per_generation == 1:
        return False
    trl.check_rollout_names(trainer)
    setting = why_order_matters(trainer)
    if setting is not None:
        notices.say(
            "rollouts",
            f"under {setting}, moving rollouts between micro-batches could change the gradient. They stay "
            "shuffled, so a prompt is shared only where its rollouts meet by chance.",
        )
    return setting is None


def _check_trainer(trainer: Trainer) -> None:
    ACCELERATE.check()
    DATASETS.check()
    trl.check_trl(trainer)
    refuse_selective_checkpointing(trainer, "leave use_sharing out")
    if trainer.model_init is not None:
        raise OptionError(
            "model_init builds the model anew. Call use_sharing on the model inside it.", "SHARE-3"
        )
    if trainer.args.n_gpu > 1:
        raise OptionError("DataParallel is not supported. Start one process a GPU, with torchrun.", "SHARE-3")
    parallelism = getattr(trainer.accelerator, "parallelism_config", None)
    for size in ("cp_size", "sp_size"):
        if (getattr(parallelism, size, 1) or 1) > 1:
            raise OptionError(
                f"parallelism_config's {size} divides each row among ranks, so none sees a whole prefix. Turn that "
                "off, or leave use_sharing out.",
                "SHARE-3",
            )


class SharingHooks(Trainer):  # type: ignore[misc]
    """Goes before the trainer's own class."""

    def train(self, *arguments: Any, **options: Any) -> Any:
        allow_data_parallel(self)
        return super().train(*arguments, **options)

    def training_step(self, *arguments: Any, **options: Any) -> Tensor:
        self._prove_sharded_models()
        return super().training_step(*arguments, **options)

    def prediction_step(self, *arguments: Any, **options: Any) -> Any:
        self._prove_sharded_models()
        return super().prediction_step(*arguments, **options)

    def _prove_sharded_models(self) -> None:
        """Between steps, since FSDP and DeepSpeed do not expect the check's backward pass inside a forward one."""
        if self.is_fsdp_enabled or self.is_deepspeed_enabled:
            with self.accelerator.autocast():
                for model in _models_of(self):
                    _prove(prober_of(self, model.module if is_a(model, "DeepSpeedEngine") else model))

    def log(self, logs: dict[str, float], *arguments: object, **options: object) -> None:
        if "loss" in logs or "train_loss" in logs:
            counts = asdict(find_model(self.model).batchspec_gate.counts)
            totals = self.accelerator.reduce(
                torch.tensor(list(counts.values()), device=self.accelerator.device), "sum"
            )
            logs |= {
                f"batchspec/{name}": total // self.get_tp_size()
                for name, total in zip(counts, totals.tolist())
            }
        super().log(logs, *arguments, **options)
