"""Finding the parts of a transformers model inside whatever wraps it, and the conditions that it runs under."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from batchspec.spec import OptionError

PREFIX = "batchspec_"
"""A model that attends by segment has this before the name of its own attention, as in ``batchspec_sdpa``."""


def find_model(wrapped: torch.nn.Module) -> PreTrainedModel:
    """The transformers model inside PEFT, DDP, FSDP or ``torch.compile``."""
    if isinstance(wrapped, torch.nn.Module):
        for module in wrapped.modules():
            if isinstance(module, PreTrainedModel):
                return module
    raise OptionError(f"{type(wrapped).__name__} is not a transformers model. Pass a loaded language model.")


def find_backbones(model: PreTrainedModel) -> list[torch.nn.Module]:
    """The modules below the head that a batch can enter by. A fused loss calls them without the head."""
    backbones = []
    for module in (model.base_model, model.get_decoder()):
        if not isinstance(module, PreTrainedModel) or module is model or module in backbones:
            continue
        if (
            "input_ids" in inspect.signature(type(module).forward).parameters
        ):  # BART's only wraps its decoder.
            backbones.append(module)
    return backbones or [model]


def attention_name(model: PreTrainedModel) -> str:
    """The attention that the model's text layers use now."""
    return str(model.config.get_text_config()._attn_implementation)


def name_attention(model: PreTrainedModel, name: str) -> None:
    """Only the text layers: an image encoder keeps its attention. The name is not saved with the configuration."""
    model.config.get_text_config()._attn_implementation = {"": name}


def describe(model: PreTrainedModel) -> str:
    """How messages name a model."""
    if attention_name(model).startswith(PREFIX):
        return f"{type(model).__name__} with attention by segment"
    return f"{type(model).__name__} with {attention_name(model)} attention"


def has_weights(model: torch.nn.Module) -> bool:
    """False while FSDP has left weights on the meta device, or ZeRO-3 has emptied them."""
    return not any(weight.is_meta or weight.numel() == 0 for weight in model.parameters())


class Conditions(NamedTuple):
    """What decides the kernels that a model runs on. A check holds only for the conditions that it ran under."""

    device_type: str
    dtype: torch.dtype

    @classmethod
    def of(cls, model: PreTrainedModel, device: torch.device) -> "Conditions":
        if torch.is_autocast_enabled(device.type):
            return cls(device.type, torch.get_autocast_dtype(device.type))
        return cls(device.type, next(model.get_input_embeddings().parameters()).dtype)


@contextmanager
def probing(model: torch.nn.Module, device: torch.device) -> Iterator[None]:
    """Run a model without dropout, gradients or compiling, and leave no trace on it."""
    modes = {module: module.training for module in model.modules()}
    # Weights that autocast cached without gradients would get none in the training step that follows.
    uncached = torch.autocast(
        device.type,
        dtype=torch.get_autocast_dtype(device.type),
        enabled=torch.is_autocast_enabled(device.type),
        cache_enabled=False,
    )
    generators = torch.random.fork_rng(devices=[device] if device.type == "cuda" else [])
    model.eval()
    try:
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            uncached,
            generators,
            torch.compiler.set_stance("force_eager"),
        ):
            yield
    finally:
        for module, training in modes.items():
            module.training = training
