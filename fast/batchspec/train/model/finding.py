"""Finding the parts of a transformers model inside whatever wraps it, and the conditions that it runs under."""

import inspect
from typing import NamedTuple

import torch
from transformers import GenerationMixin, PreTrainedModel

from batchspec.spec import OptionError


def find_model(wrapped: torch.nn.Module) -> PreTrainedModel:
    """The transformers model inside PEFT, DDP, FSDP or ``torch.compile``."""
    if isinstance(wrapped, torch.nn.Module):
        for module in wrapped.modules():
            if isinstance(module, PreTrainedModel):
                return module
    raise OptionError(f"{type(wrapped).__name__} is not a transformers model. Pass a loaded language model.")


def find_backbones(model: PreTrainedModel) -> list[torch.nn.Module]:
    """The models below the head that a batch can enter by, from the outside in. A fused loss calls one directly."""
    embeddings = model.get_input_embeddings()
    backbones = [
        module
        for module in model.modules()
        if isinstance(module, PreTrainedModel)
        and not isinstance(module, GenerationMixin)
        and module is not model
        and embeddings in module.modules()
        and "input_ids" in argument_names(module)  # BART's only wraps its decoder.
    ]
    return backbones or [model]


def argument_names(module: torch.nn.Module) -> list[str]:
    """Those of its class's ``forward``, whatever has been put in the place of that."""
    return list(inspect.signature(type(module).forward).parameters)[1:]


def has_weights(model: torch.nn.Module) -> bool:
    """False while FSDP has left weights on the meta device, or ZeRO-3 has emptied them."""
    return not any(weight.is_meta or weight.numel() == 0 for weight in model.parameters())


def is_sharded(model: torch.nn.Module) -> bool:
    """Whether FSDP or ZeRO-3 gathers some of the weights only for the call that needs them."""
    by_fsdp = any(
        hasattr(module, "unshard") or hasattr(module, "summon_full_params") for module in model.modules()
    )
    return by_fsdp or is_partitioned(model)


def is_partitioned(model: torch.nn.Module) -> bool:
    """Whether ZeRO-3 gathers its weights, at each call of each module."""
    return any(hasattr(weight, "ds_id") for weight in model.parameters())


class Conditions(NamedTuple):
    """What decides the kernels that a model runs on. A check holds only for the conditions that it ran under."""

    device_type: str
    dtype: torch.dtype

    @classmethod
    def of(cls, model: PreTrainedModel, device: torch.device) -> "Conditions":
        if torch.is_autocast_enabled(device.type):
            return cls(device.type, torch.get_autocast_dtype(device.type))
        return cls(device.type, next(model.get_input_embeddings().parameters()).dtype)
