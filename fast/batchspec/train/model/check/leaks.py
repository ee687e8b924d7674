"""Whether a document sees a stranger. If it does not, the gradient between them is exactly zero, in any precision."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from batchspec.spec.shapes import Batch
from batchspec.train.model.check.probes import Prober
from batchspec.train.model.finding import is_sharded
from batchspec.train.model.layers.audit import noise_like
from batchspec.train.model.layout import Unservable


def gradient_at_strangers(prober: Prober, batch: Batch) -> tuple[float, str | None]:
    """The size of the gradient from the other real tokens' outputs to the strangers' embeddings.

    Returns:
        That size, and the first layer through which it passes, if that can be told.
    """
    embeddings: list[tuple[Tensor, Tensor]] = []
    layers: list[tuple[str, Tensor, Tensor]] = []

    def note_embedding(module: torch.nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor:
        embeddings.append((prober.is_stranger(arguments[0]), output.detach().requires_grad_()))
        return embeddings[-1][1].clone()

    def note_layer(
        name: str, module: torch.nn.Module, arguments: tuple[Any, ...], options: Batch, output: Any
    ) -> None:
        first = next(iter((*arguments, *options.values())), None)
        result = output[0] if isinstance(output, tuple) and output else output
        if all(isinstance(tensor, Tensor) and tensor.requires_grad for tensor in (first, result)):
            layers.append((f"{name} ({type(module).__name__})", first, result))

    with ExitStack() as hooks, torch.enable_grad():
        hooks.enter_context(prober.model.get_input_embeddings().register_forward_hook(note_embedding))
        for name, module in prober.model.named_modules():
            hooks.enter_context(module.register_forward_hook(partial(note_layer, name), with_kwargs=True))
        hidden = prober.run(batch)
    if not hidden.requires_grad or not embeddings:
        raise Unservable("no gradient reaches its input embeddings, so nothing proves what a token sees")

    is_judged = ~prober.is_stranger(batch["input_ids"]) & (batch.get("attention_mask", 1) != 0)
    is_stranger, embedded = max(embeddings, key=lambda found: found[0].numel())
    sizes = _gradient_sizes(hidden, is_judged, embedded)
    if not (sizes.isfinite().all() and sizes.any()):
        raise Unservable("its gradients are all zero or not finite, so nothing proves what a token sees")
    leak = float(sizes[is_stranger].sum())
    # A sharded layer has given its weights back, so it cannot be asked.
    for name, first, result in layers if leak and not is_sharded(prober.model) else []:
        has_tokens = first.shape[:2] == result.shape[:2] == is_stranger.shape
        if has_tokens and _gradient_sizes(result, ~is_stranger, first)[is_stranger.to(first.device)].any():
            return leak, name
    return leak, None


def _gradient_sizes(effect: Tensor, is_judged: Tensor, cause: Tensor) -> Tensor:
    """For each token of `cause`, the size of the gradient from the judged tokens of `effect`."""
    upstream = noise_like(effect)
    upstream[~is_judged.to(effect.device)] = 0
    [gradient] = torch.autograd.grad(effect, cause, upstream, retain_graph=True, materialize_grads=True)
    return gradient.abs().reshape(*gradient.shape[:2], -1).amax(dim=2).double()
