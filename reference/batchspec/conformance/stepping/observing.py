"""Small pictures of a gradient, and of each token's last hidden state, so that neither has to be kept whole."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

_SAMPLED = 1 << 14
DIRECTIONS = 16


def _generator() -> torch.Generator:
    return torch.Generator().manual_seed(0)


@cache
def _sampled_entries(size: int) -> Tensor:
    return torch.randint(size, (_SAMPLED,), generator=_generator())


@cache
def _directions(size: int) -> Tensor:
    return torch.randn(size, DIRECTIONS, generator=_generator())


def take_gradient(model: torch.nn.Module) -> Tensor:
    """A sample of each parameter's gradient, scaled to stand for all of it. The gradients are cleared."""
    samples = []
    for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
        size, gradient = parameter.numel(), parameter.grad
        parameter.grad = None
        if gradient is None:
            samples.append(torch.zeros(min(size, _SAMPLED)))
            continue
        values = gradient.detach().to_dense().flatten()
        sample = values if size <= _SAMPLED else values[_sampled_entries(size).to(values.device)]
        # A NaN outside the sample spreads through this product.
        samples.append((sample.float() * (size / len(sample)) ** 0.5 + 0 * values.sum().float()).cpu())
    return torch.cat(samples).double()


def _projected(states: Tensor) -> Tensor:
    """Each token's values along a few fixed directions."""
    with torch.autocast(states.device.type, enabled=False):
        directions = _directions(states.shape[-1]).to(states.device)
        return (states.detach().flatten(0, -2).float() @ directions).cpu()


@dataclass
class TokenStates:
    """For each token of a forward pass, its last hidden state and the loss's gradient by that state."""

    states: Tensor
    gradients: Tensor

    def note_gradient(self, gradient: Tensor) -> None:
        self.gradients = self.gradients + _projected(gradient)


def _watch(seen: list[TokenStates], module: object, arguments: object, output: Any) -> None:
    states = output if isinstance(output, Tensor) else output["logits"] if "logits" in output else output[0]
    if isinstance(states, Tensor) and states.requires_grad:
        projected = _projected(states)
        seen.append(TokenStates(projected, torch.zeros_like(projected)))
        states.register_hook(seen[-1].note_gradient)


@contextmanager
def watching(module: torch.nn.Module) -> Iterator[list[TokenStates]]:
    """What the module gives, in each call that has gradients."""
    seen: list[TokenStates] = []
    with module.register_forward_hook(partial(_watch, seen)):
        yield seen


@contextmanager
def tracing(model: torch.nn.Module, tap: torch.nn.Module, chosen: Tensor) -> Iterator[list[Tensor]]:
    """Lets only the gradient of the `chosen` places past `tap`. Yields which places' embeddings it then reaches.

    What they must not see gets exactly zero, whatever the weights and the precision. The list stays empty if the
    model does not compute one state for each place.
    """
    reached: list[Tensor] = []
    is_masked: list[bool] = []

    def fits(output: object) -> bool:
        return (
            isinstance(output, Tensor)
            and output.shape[:-1].numel() == len(chosen)
            and torch.is_grad_enabled()
        )

    def note(gradient: Tensor) -> None:
        if is_masked:
            reached.append((gradient != 0).flatten(0, -2).any(dim=1).cpu())

    def at_the_embeddings(module: object, arguments: object, output: Tensor) -> Tensor:
        if fits(output):
            output = output if output.requires_grad else output.detach().requires_grad_().clone()
            output.register_hook(note)
        return output

    def at_the_tap(module: object, arguments: object, output: Tensor) -> None:
        if fits(output) and output.requires_grad:
            is_masked.append(True)
            output.register_hook(
                lambda gradient: gradient * chosen.to(gradient.device).view(*gradient.shape[:-1], 1)
            )

    with (
        model.get_input_embeddings().register_forward_hook(at_the_embeddings),
        tap.register_forward_hook(at_the_tap),
    ):
        yield reached


def last_module(model: Any, device: torch.device) -> torch.nn.Module:
    """The last part of a model's backbone, which is mostly a norm. Of other modules, the module itself."""
    if not hasattr(model, "get_decoder"):
        return model
    called: list[torch.nn.Module] = [model]
    with ExitStack() as stack, torch.no_grad():
        for part in model.get_decoder().children():
            stack.enter_context(part.register_forward_hook(lambda module, *_: called.append(module)))
        model(input_ids=torch.zeros((1, 2), dtype=torch.long, device=device), use_cache=False)
    return called[-1]
