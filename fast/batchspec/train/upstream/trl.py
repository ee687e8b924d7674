"""The private names of TRL that batchspec uses."""

import sys
from typing import Any

import torch
from transformers import Trainer

from batchspec.spec import OptionError
from batchspec.spec.shapes import Batch
from batchspec.train.upstream.checks import TRL


def check_trl(trainer: Trainer) -> None:
    """Refuse a release that is too old, if the trainer is one of TRL's."""
    if any(kind.__module__.partition(".")[0] == "trl" for kind in type(trainer).__mro__):
        TRL.check()


def has_fused_head() -> bool:
    """Whether TRL's SFT trainer gets log-probabilities from its model, and no logits."""
    return hasattr(sys.modules.get("trl.trainer.utils"), "add_fused_lm_head")


class OpenPreparation:
    """Goes before TRL's ``SFTTrainer``, and gives its preparation of a data set a method of batchspec's own."""

    @staticmethod
    def check_preparation() -> None:
        TRL.check("trl:SFTTrainer._prepare_dataset")

    def prepare_dataset(self, dataset: Any, processor: Any, args: Any, formatting: Any, name: str) -> Any:
        """The data set as tokens and labels. It is never packed."""
        return super()._prepare_dataset(dataset, processor, args, False, formatting, name)  # type: ignore[misc]

    def _prepare_dataset(
        self,
        dataset: Any,
        processing_class: Any,
        args: Any,
        packing: bool,
        formatting_func: Any,
        dataset_name: str,
    ) -> Any:
        return self.prepare_dataset(dataset, processing_class, args, formatting_func, dataset_name)


def checkpoints_selectively(model: torch.nn.Module) -> bool:
    """Whether ``gradient_checkpointing_kwargs={"selective": True}`` has been applied to a model."""
    methods = ("activation_checkpointing_enable", "gradient_checkpointing_enable")
    return any(hasattr(getattr(model, name, None), "_is_sac_wrapped") for name in methods)


def check_rollout_names(trainer: Trainer) -> None:
    """What ``sharing.rollouts`` overrides and reads in a trainer that generates."""
    TRL.check_attributes(
        trainer,
        "_generate_and_score_completions",
        "_prepare_inputs",
        "_compute_loss",
        "_buffered_inputs",
        "_step",
    )
    TRL.check(
        "trl.trainer.utils:split_pixel_values_by_grid", "trl.trainer.utils:unsplit_pixel_values_by_grid"
    )


def take_rollouts(rollouts: Batch, rows: torch.Tensor) -> Batch:
    """Some of the rollouts that a trainer has generated, each with its pictures, as a micro-batch."""

    def take(value: Any) -> Any:
        if isinstance(value, list):
            return [value[row] for row in rows.tolist()]
        return value[rows] if torch.is_tensor(value) and value.ndim > 0 else value

    utilities = sys.modules["trl.trainer.utils"]
    by_rollout = utilities.split_pixel_values_by_grid(rollouts)
    taken: Batch = utilities.unsplit_pixel_values_by_grid(
        {name: take(value) for name, value in by_rollout.items()}
    )
    return taken


def scoring_models(trainer: Trainer) -> list[torch.nn.Module]:
    """The reference model and the teachers of a trainer, which score the batches that its own model gets."""
    if any(kind.__name__ == "DistillationTrainer" for kind in type(trainer).__mro__) and not hasattr(
        trainer, "teacher_model"
    ):
        TRL.check_attributes(trainer, "teacher_models")
    models = [getattr(trainer, name, None) for name in ("ref_model", "teacher_model")]
    models += getattr(trainer, "teacher_models", {}).values()
    return [model for model in models if model is not None and model is not trainer.model]


_REFERENCE_COLUMNS = ("ref_chosen_logps", "ref_rejected_logps", "ref_logps", "ref_KL_logps")


def precompute_again(trainer: Trainer) -> None:
    """Have a DPO or KTO trainer precompute its reference log-probabilities in the way that its models now run.

    In half precision, two ways of computing one model differ by more than the first steps change it.
    """
    if not getattr(trainer, "precompute_ref_logps", False):
        return
    if trainer.ref_model is None and (trainer.is_fsdp_enabled or trainer.state.global_step > 0):
        raise OptionError(
            "the reference log-probabilities were precomputed without sharing, by a model that the trainer no longer "
            "has. Turn precompute_ref_log_probs off, or give the trainer a ref_model.",
            "SHARE-3",
        )
    TRL.check_attributes(trainer, "_precompute_ref_logps", "_precompute_model_hash")
    # TRL caches the figures under this.
    trainer._precompute_model_hash = f"{trainer._precompute_model_hash} with shared prefixes"  # noqa: SLF001

    def again(dataset: Any, name: str, batch_size: int) -> Any:
        if isinstance(dataset, dict):
            return {key: again(part, key, batch_size) for key, part in dataset.items()}
        bare = dataset.remove_columns(
            [column for column in _REFERENCE_COLUMNS if column in dataset.column_names]
        )
        return trainer._precompute_ref_logps(bare, name, trainer.args.precompute_ref_batch_size or batch_size)  # noqa: SLF001

    trainer.train_dataset = again(trainer.train_dataset, "train", trainer.args.per_device_train_batch_size)
    if trainer.eval_dataset is not None:
        trainer.eval_dataset = again(trainer.eval_dataset, "eval", trainer.args.per_device_eval_batch_size)
