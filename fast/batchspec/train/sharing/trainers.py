"""The call that turns sharing on, for a model or for all the models of a trainer."""

from contextlib import ExitStack
from dataclasses import asdict
from typing import TypeVar

import torch
from transformers import Trainer

from batchspec.spec import OptionError
from batchspec.train.model.finding import find_backbones, find_model, has_weights
from batchspec.train.model.interface import Unservable
from batchspec.train.sharing.rollouts import RolloutHooks, why_order_matters
from batchspec.train.sharing.sharer import Sharer, refusal
from batchspec.train.trainers.columns import IMAGE_COLUMNS, columns_of
from batchspec.train.trainers.takeover import is_a
from batchspec.train.versions import check_versions

ModelOrTrainer = TypeVar("ModelOrTrainer", bound=torch.nn.Module | Trainer)


def use_sharing(model_or_trainer: ModelOrTrainer) -> ModelOrTrainer:
    """Make a model compute no padding, and each distinct prefix of a batch once. Returns its argument.

    The model takes the same padded batches, and gives the same results at their real tokens. ``generate`` and the
    saved model stay as they were. It is checked now, and again on another kind of device or in another precision.

    Args:
        model_or_trainer: A causal transformers model with any head, or a wrapper of one such as PEFT's. Or a trainer,
            such as TRL's DPO, KTO, reward or GRPO trainer: then its reference model shares too, and its log shows what
            was saved.

    Raises:
        OptionError: If sharing would change the model's results. Everything is left as it was.
    """
    check_versions("transformers")
    if isinstance(model_or_trainer, Trainer):
        _share_in_trainer(model_or_trainer)
        return model_or_trainer
    with ExitStack() as undo:
        sharer = _share(model_or_trainer, undo, may_run=True)
        sharer.name_noise(model_or_trainer)
        undo.pop_all()
    return model_or_trainer


def _share(wrapped: torch.nn.Module, undo: ExitStack, may_run: bool) -> Sharer:
    model = find_model(wrapped)
    adapters = getattr(wrapped, "peft_config", {}).values()
    if any(getattr(adapter, "alora_invocation_tokens", None) for adapter in adapters):
        raise refusal(type(model).__name__, "its activated LoRA goes by a token's place in the padded batch")
    if not hasattr(model, "batchspec_sharer"):
        try:
            undo.callback(Sharer(model).remove, model)
        except Unservable as error:
            raise refusal(type(model).__name__, error.reason) from None
    sharer: Sharer = model.batchspec_sharer
    # FSDP gathers weights only inside the model's own call, so the check then waits for the first batch.
    is_sharded = any(hasattr(module, "unshard") for module in wrapped.modules())
    if may_run and has_weights(model) and not is_sharded and not is_a(wrapped, "FullyShardedDataParallel"):
        sharer.prove(find_backbones(model)[0], model.device)
    return sharer


def _share_in_trainer(trainer: Trainer) -> None:
    if is_a(trainer, "SharingHooks"):
        return
    _check_trainer(trainer)
    may_run = not (trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled)
    with ExitStack() as undo, trainer.accelerator.autocast():
        sharer = _share(trainer.model, undo, may_run)
        if getattr(trainer, "ref_model", None) is not None:
            _share(trainer.ref_model, undo, may_run)

        sharer.name_noise(trainer.model)
        if trainer.args.neftune_noise_alpha:
            sharer.say(
                "neftune", "a shared token gets one draw of NEFTune's noise, where each copy had its own."
            )
        if trainer.train_dataset is not None and set(IMAGE_COLUMNS) & set(columns_of(trainer.train_dataset)):
            sharer.say(
                "pixel_values", "batches with images are computed whole, with their padding. They stay exact."
            )
        if is_a(trainer, "GRPOTrainer") and trainer.args.per_device_train_batch_size == 1:
            sharer.say(
                "batch size",
                "with per_device_train_batch_size=1 no two rollouts meet, so no prompt is shared. Use a multiple of "
                "num_generations.",
            )
        hooks: list[type[Trainer]] = [SharingHooks]
        if is_a(trainer, "GRPOTrainer") and trainer.args.steps_per_generation > 1:
            setting = why_order_matters(trainer)
            if setting is None:
                hooks.append(RolloutHooks)
            else:
                sharer.say(
                    "rollouts",
                    f"under {setting}, moving rollouts between micro-batches could change the gradient. They stay "
                    "shuffled, so a prompt is shared only where its rollouts meet by chance.",
                )
        undo.pop_all()
    kind = type(trainer)
    trainer.__class__ = type(kind.__name__, (*hooks, kind), {"__module__": kind.__module__})


def _check_trainer(trainer: Trainer) -> None:
    check_versions("accelerate", "datasets")
    if any(kind.__module__.partition(".")[0] == "trl" for kind in type(trainer).__mro__):
        check_versions("trl")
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

    def log(self, logs: dict[str, float], *arguments: object, **options: object) -> None:
        if "loss" in logs or "train_loss" in logs:
            counts = asdict(find_model(self.model).batchspec_sharer.counts)
            totals = self.accelerator.reduce(
                torch.tensor(list(counts.values()), device=self.accelerator.device), "sum"
            )
            logs |= {
                f"batchspec/{name}": total // self.get_tp_size()
                for name, total in zip(counts, totals.tolist())
            }
        super().log(logs, *arguments, **options)
