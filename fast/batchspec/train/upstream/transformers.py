"""The private names and conventions of transformers' models and of its ``Trainer`` that batchspec uses."""

import copy
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel, Trainer
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from batchspec.spec.shapes import Batch
from batchspec.train.upstream.checks import TRANSFORMERS

CACHE_ARGUMENTS = ("cache", "cache_params", "past_key_values")
"""What models and their layers call their cache, from one release to another."""

CHECKPOINTING = "_gradient_checkpointing_func"
"""The function through which a block runs under gradient checkpointing."""

TRAINING_LOADER_METHODS = ("get_train_dataloader", "_get_train_sampler", "_get_dataloader")
EVALUATION_LOADER_METHODS = ("get_eval_dataloader", "get_test_dataloader", "_get_eval_sampler")

_TRAINER_METHODS = (
    *("_get_num_items_in_batch", "_init_training_state", "_save_checkpoint", "_get_output_dir"),
    *("get_batch_samples", "get_tp_size", "evaluation_loop"),
)


def check_model_names() -> None:
    TRANSFORMERS.check("transformers:PreTrainedConfig._attn_implementation")


def attention_name(module: torch.nn.Module) -> str:
    """The attention that a model's text layers, or one such layer, use now."""
    return str(module.config.get_text_config()._attn_implementation)


def name_attention(module: torch.nn.Module, name: str) -> None:
    """Only the text layers: an image encoder keeps its attention. The name is not saved with the configuration."""
    module.config.get_text_config()._attn_implementation = {"": name}


def copy_configuration(model: PreTrainedModel) -> None:
    """Give a model a configuration of its own. The attention's name is kept there, and other models may share it."""
    copies: dict[int, Any] = {}
    copy.deepcopy(model.config, copies)
    for module in model.modules():
        for name, value in list(vars(module).items()):
            if isinstance(value, PreTrainedConfig) and id(value) in copies:
                setattr(module, name, copies[id(value)])


@contextmanager
def attention_named(layer: torch.nn.Module, name: str) -> Iterator[None]:
    """FlashAttention's function finds its kernel by the name in the layer's configuration."""
    before = attention_name(layer)
    name_attention(layer, name)
    try:
        yield
    finally:
        name_attention(layer, before)


def eager_attention(layer: torch.nn.Module) -> Callable[..., tuple[Tensor, Any]] | None:
    """The plain attention that defines what a layer means. transformers keeps it beside the layer's class."""
    return getattr(sys.modules[type(layer).forward.__module__], "eager_attention_forward", None)


def batches_continuously(batch: Mapping[str, Any]) -> bool:
    """Whether a batch comes from ``generate_batch``, which keeps its requests apart by itself."""
    return any(type(batch.get(name)).__name__ == "PagedAttentionCache" for name in CACHE_ARGUMENTS)


def has_own_autocast(model: torch.nn.Module) -> bool:
    """accelerate keeps the original forward when it puts autocast around a model's."""
    return hasattr(model, "_original_forward")


def warms_queries(layer: torch.nn.Module, width: int) -> bool:
    """Whether Llama 4 has scaled some queries of a row this wide by their column."""
    is_tuned = getattr(layer, "attn_temperature_tuning", False) and not layer.use_rope
    return bool(is_tuned and width >= layer.floor_scale)


def query_warmth(layer: torch.nn.Module, columns: Tensor) -> Tensor:
    """The factor on the queries of such a layer, in these columns."""
    return 1 + layer.attn_scale * torch.log1p((columns + 1) // layer.floor_scale)


StateKey = tuple[str, int, int]


class CarriedState:
    """Stands for the cache of a recurrent layer. It writes nothing in place, so gradients pass through it.

    A layer that asks it for anything else fails in the model check, and is then run without it.

    Attributes:
        given: The states that the layer starts from.
        written: The states that it ends with.
    """

    def __init__(self, given: dict[StateKey, Tensor]) -> None:
        self.given = given
        self.written: dict[StateKey, Tensor] = {}

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.given.get(("convolution", layer_idx, state_idx))

    def update_conv_state(
        self, inputs: Tensor, layer_idx: int, state_idx: int = 0, *, conv_kernel_size: int
    ) -> Tensor:
        """The convolution's inputs, after those that came before them."""
        before = self.get_conv_state(layer_idx, state_idx)
        if before is not None:
            inputs = torch.cat([before, inputs], dim=-1)
        self.written["convolution", layer_idx, state_idx] = inputs[..., -conv_kernel_size:]
        return inputs

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.given.get(("recurrence", layer_idx, state_idx))

    def update_recurrent_state(self, state: Tensor, layer_idx: int, state_idx: int = 0) -> Tensor:
        self.written["recurrence", layer_idx, state_idx] = state
        return state

    def is_recording_past(self, layer_idx: int) -> bool:
        return False

    def get_recurrent_states_to_keep(self, layer_idx: int) -> int:
        return 0


def check_trainer(trainer: Trainer) -> None:
    TRANSFORMERS.check(*(f"transformers:Trainer.{name}" for name in _TRAINER_METHODS))
    TRANSFORMERS.check_attributes(
        trainer, "gather_function", "model_accepts_loss_kwargs", "compute_loss_func"
    )


def divides_by_accumulation(trainer: Trainer, num_items_in_batch: object) -> bool:
    """Whether the trainer will take the loss for the mean of one micro-batch, and divide it by their number."""
    stated = getattr(trainer, "loss_is_scaled_for_ga", None)
    if stated is not None:
        return not stated
    counts_targets = trainer.model_accepts_loss_kwargs and num_items_in_batch is not None
    return not counts_targets and trainer.compute_loss_func is None


class OpenTrainer(Trainer):  # type: ignore[misc]
    """A trainer whose private steps have methods of batchspec's own, for its subclasses to override."""

    def count_items(self, batches: list[Batch], device: torch.device) -> torch.Tensor | None:
        """The ``num_items_in_batch`` of a step, or None if the loss cannot take it."""
        return super()._get_num_items_in_batch(batches, device)

    def start_of_training(self, epoch: int, skipped_batches: int) -> tuple[int, int]:
        """The epoch to begin with, and the batches that the trainer skips in it. Its state is loaded by now."""
        return epoch, skipped_batches

    def before_saving(self, folder: Path) -> None:
        """Called on each process that writes a checkpoint, before any of its files."""

    def _get_num_items_in_batch(
        self, batch_samples: list[Batch], device: torch.device
    ) -> torch.Tensor | None:
        return self.count_items(batch_samples, device)

    def _init_training_state(self, *arguments: object, **options: object) -> tuple[int, int]:
        return self.start_of_training(*super()._init_training_state(*arguments, **options))

    def _save_checkpoint(self, model: torch.nn.Module, trial: object) -> None:
        if self.args.should_save:
            self.before_saving(
                Path(self._get_output_dir(trial), f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}")
            )
        super()._save_checkpoint(model, trial)
