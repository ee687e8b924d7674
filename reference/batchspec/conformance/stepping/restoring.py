"""Preparing a trainer for one step with no randomness, and leaving it as it was."""

import random
import re
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

_NOISE = re.compile(r"dropout|pdrop|layerdrop|drop_path|drop_prob|jitter")
_BALANCING = re.compile(r"aux_loss_(coef|alpha)|z_loss_coef")
_SEARCHED_ITEMS = 100


def keep(value: Any, stack: ExitStack, depth: int, into_objects: bool = True) -> None:
    """Put a value back as it is now when the stack closes: in place, and with what it holds down to a depth."""
    items: Any = ()
    if isinstance(value, dict | set):
        stack.callback(_refill, value, value.update, value.copy())
        items = value.values() if isinstance(value, dict) else ()
    elif isinstance(value, list | deque):
        stack.callback(_refill, value, value.extend, value.copy())
        items = value
    elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        stack.callback(value.setstate, value.getstate())
    elif isinstance(value, np.random.Generator):
        stack.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
    elif isinstance(value, np.random.RandomState | torch.Generator):
        stack.callback(value.set_state, value.get_state())
    elif type(value) is np.ndarray and value.flags.writeable and value.size <= _SEARCHED_ITEMS:
        stack.callback(np.copyto, value, value.copy())
    elif into_objects and hasattr(value, "__dict__") and not _is_code(value):
        keep(vars(value), stack, depth)
    if depth and len(items) <= 10 * _SEARCHED_ITEMS:
        for item in list(items):
            keep(item, stack, depth - 1, into_objects)


def _is_code(value: object) -> bool:
    return isinstance(value, type | ModuleType | FunctionType | torch.nn.Module)


def _refill(container: Any, fill: Any, items: Any) -> None:
    """A dict is never emptied on the way, since it may hold an object's attributes."""
    if isinstance(container, dict):
        for key in container.keys() - items.keys():
            del container[key]
    else:
        container.clear()
    fill(items)


def _set(owner: object, name: str, value: object, stack: ExitStack) -> None:
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def _switch_off(pattern: re.Pattern[str], owners: list[Any], stack: ExitStack) -> bool:
    """Set to zero each rate whose name matches, and say whether there was one."""
    rates = [
        (owner, name)
        for owner in owners
        for name, value in vars(owner).items()
        if isinstance(value, float)
        and value
        and pattern.search(f"{type(owner).__name__.lower()}.{name}" if name == "p" else name)
    ]
    for owner, name in rates:
        _set(owner, name, 0.0, stack)
    return bool(rates)


def _checkpoint_as_in_training(trainer: Any, stack: ExitStack) -> None:
    """It decides the memory of a step, and whether the model makes a cache."""
    model, settings = trainer.model, vars(trainer.args)
    name = "activation_checkpointing" if "activation_checkpointing" in settings else "gradient_checkpointing"
    if not settings.get(name) or getattr(model, f"is_{name}", True):
        return
    keep(vars(model.get_input_embeddings()), stack, 1, into_objects=False)  # Enabling it leaves a hook there.
    options = dict(settings.get(f"{name}_kwargs") or {})
    own = {key: options.pop(key) for key in ("every_n_layers", "offload") if key in options}
    getattr(model, f"{name}_enable")(options or None, **own)
    stack.callback(getattr(model, f"{name}_disable"))


@contextmanager
def left_as_it_was(trainer: Any) -> Iterator[tuple[ExitStack, bool]]:
    """Yields the stack that restores it, and whether a router's balancing loss was switched off."""
    model, device = trainer.model, trainer.args.device
    accelerators = {} if device.type == "cpu" else {"devices": [device], "device_type": device.type}
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(**accelerators or {"devices": []}))
        stack.enter_context(torch.enable_grad())
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        for owner in (trainer, trainer.state, trainer.accelerator, trainer.accelerator.gradient_state):
            keep(vars(owner), stack, 3, into_objects=False)
        for owner in (trainer.data_collator, trainer.train_dataset):
            keep(owner, stack, 3)
        for parameter in model.parameters():
            _set(parameter, "grad", None, stack)
        for buffer in model.buffers():
            stack.callback(buffer.data.copy_, buffer.detach().cpu().clone())
        modules = list(model.modules())
        for module in modules:
            _set(module, "training", True, stack)
        configs = {id(module.config): module.config for module in modules if hasattr(module, "config")}
        owners = [*modules, *(config for config in configs.values() if hasattr(config, "__dict__"))]
        _switch_off(_NOISE, owners, stack)
        _checkpoint_as_in_training(trainer, stack)
        yield stack, _switch_off(_BALANCING, [trainer, *owners], stack)
