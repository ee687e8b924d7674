"""The documents of a step, and the gradient that they have when each is run alone."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from batchspec.conformance.meaning.decoding import Decoded
from batchspec.conformance.meaning.reading import Array
from batchspec.conformance.stepping.observing import (
    DIRECTIONS,
    TokenStates,
    last_module,
    take_gradient,
    watching,
)
from batchspec.spec.columns import IGNORE

_MOST_LOGITS = 1 << 26
_LEAST_FILL = 0.75


@dataclass
class StepTokens:
    """The tokens of a step's documents, laid end to end.

    Attributes:
        weights: The weight of the target that each predicts, or 0. In a tree, one path has a shared target.
        places: Where it stands in the step's batches, laid end to end.
        batches, rows, documents: The numbers of its batch, of its row there, and of its document in the step.
        columns: Further inputs of the model that have a value for each token.
    """

    tokens: Array
    targets: Array
    weights: Array
    places: Array
    batches: Array
    rows: Array
    documents: Array
    columns: dict[str, Array]

    @classmethod
    def of(cls, batches: Sequence[Decoded], keys: Sequence[str]) -> "StepTokens":
        parts, first_place, first_document = [], 0, 0
        for number, decoded in enumerate(batches):
            predictors = np.flatnonzero(decoded.predicts)
            predictors = predictors[np.unique(decoded.target_places[predictors], return_index=True)[1]]
            weights = np.zeros(len(decoded.tokens))
            weights[predictors] = decoded.weights[predictors]
            documents = first_document + np.cumsum(decoded.begins) - 1
            rows = decoded.places // max(decoded.sheet.width, 1)
            where = (first_place + decoded.places, np.full(len(rows), number), rows, documents)
            parts.append((decoded.tokens, decoded.targets, weights, *where))
            first_place, first_document = (
                first_place + decoded.sheet.size,
                first_document + decoded.begins.sum(),
            )
        tokens, targets, weights, places, numbers, rows, documents = map(np.concatenate, zip(*parts))
        columns = {
            key: np.concatenate([decoded.sheet.column(key).values[decoded.places] for decoded in batches])
            for key in keys
        }
        return cls(tokens, targets, weights, places, numbers, rows, documents, columns)

    def spans(self) -> list[range]:
        """Each document up to its last token that predicts, the longest first."""
        predictors = np.flatnonzero(self.weights)[::-1]
        documents, lasts = np.unique(self.documents[predictors], return_index=True)
        starts = np.searchsorted(self.documents, documents)
        return sorted(map(range, starts.tolist(), (predictors[lasts] + 1).tolist()), key=len, reverse=True)


class Pass(NamedTuple):
    """What came of forward and backward passes.

    Attributes:
        gradient: A sample of it.
        states, state_gradients: Those of `TokenStates`, or None if they could not be observed.
        losses: The loss of each token's target. For a trainer, the loss of each micro-batch.
    """

    gradient: Tensor
    states: Array | None
    state_gradients: Array | None
    losses: Array


class LoneRunner:
    """Runs documents with no mask, no positions and no cache.

    Those of like length go side by side, padded on the right, where a causal model cannot see it.
    """

    def __init__(self, trainer: Any, most_tokens: int) -> None:
        self._model, self._device, self._most_tokens = trainer.model, trainer.args.device, most_tokens
        self._smoothing, self._scale = trainer.args.label_smoothing_factor, loss_scale(trainer)
        self._options = {"use_cache": False} if hasattr(self._model, "get_decoder") else {}
        self.tap = last_module(self._model, self._device)

    def run(self, step: StepTokens, total_weight: float, jitter: float = 0.0) -> Pass:
        """`jitter` moves each value of the embeddings by up to that share, as rounding might."""
        states, state_gradients = np.zeros((2, len(step.tokens), DIRECTIONS))
        losses, is_observed = np.zeros(len(step.tokens)), True
        with ExitStack() as stack:
            embeddings = (own for own in self._model.modules() if isinstance(own, torch.nn.Embedding))
            for module in embeddings if jitter else ():
                stack.enter_context(module.register_forward_hook(lambda *call: _jittered(call[-1], jitter)))
            for spans in self._groups(step.spans()):
                columns = np.arange(len(spans[0]))
                real = columns < np.array([len(span) for span in spans])[:, None]
                sources = np.array([span.start for span in spans])[:, None] + columns * real
                with watching(self.tap) as seen:
                    own = self._run_group(step, sources, real, total_weight)
                losses[sources[real]] = own[real]
                is_observed &= bool(seen) and len(seen[0].states) == real.size
                if is_observed:
                    states[sources[real]], state_gradients[sources[real]] = _at(seen[0], real)
        gradient = take_gradient(self._model) / self._scale
        if not is_observed:
            return Pass(gradient, None, None, losses)
        return Pass(gradient, states, state_gradients / self._scale, losses)

    def _groups(self, spans: list[range]) -> Iterator[list[range]]:
        group: list[range] = []
        tokens = 0
        for span in spans:
            area = len(group[0]) * (len(group) + 1) if group else 0
            if area > self._most_tokens or tokens + len(span) < _LEAST_FILL * area:
                yield group
                group, tokens = [], 0
            group.append(span)
            tokens += len(span)
        if group:
            yield group

    def _logits(self, inputs: Mapping[str, Tensor]) -> Tensor:
        output = self._model(**inputs, **self._options)
        return output if isinstance(output, Tensor) else output["logits"]

    def _run_group(self, step: StepTokens, sources: Array, real: Array, total_weight: float) -> Array:
        """Forward and backward. Returns each target's loss."""
        inputs = {
            key: self._tensor(values[sources])
            for key, values in {"input_ids": step.tokens, **step.columns}.items()
        }
        weights = step.weights[sources] * real * self._scale / total_weight
        chosen = np.flatnonzero(weights)
        targets, factors = (
            self._tensor(step.targets[sources].ravel()[chosen]),
            self._tensor(weights.ravel()[chosen].astype(np.float32)),
        )
        losses = np.zeros(real.size)
        for part, logits in self._logits_at(inputs, self._tensor(chosen)):
            own = cross_entropy(
                logits.float(),
                targets[part].to(logits.device),
                ignore_index=IGNORE,
                reduction="none",
                label_smoothing=self._smoothing,
            )
            (own * factors[part].to(own.device)).sum().backward()
            losses[chosen[part]] = own.detach().cpu().numpy()
        return losses.reshape(real.shape)

    def _tensor(self, values: Array) -> Tensor:
        return torch.as_tensor(values, device=self._device)

    def _logits_at(self, inputs: dict[str, Tensor], chosen: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """A trainer may never make all logits at once, so where they are many, they come in parts.

        The head is given each part's hidden states in a run on two tokens, so that the model's own cap and scale apply.
        """
        head = self._model.get_output_embeddings() if hasattr(self._model, "get_output_embeddings") else None
        size = max(_MOST_LOGITS // getattr(head, "out_features", 1), 1)
        if head is None or inputs["input_ids"].numel() <= size:
            logits = self._logits(inputs)
            yield slice(None), logits.flatten(0, 1)[chosen.to(logits.device)]
            return
        given: list[Tensor] = []

        def swap(module: object, arguments: tuple[Tensor, ...]) -> Tensor:
            given.append(arguments[0])
            return arguments[0][:1, :1] if len(given) == 1 else leaf[None, part]

        with head.register_forward_pre_hook(swap):
            self._logits(inputs)
            states = given[0].flatten(0, 1)[chosen.to(given[0].device)]
            leaf = states.detach().requires_grad_()
            for part in (slice(first, first + size) for first in range(0, len(chosen), size)):
                yield part, self._logits({key: values[:1, :2] for key, values in inputs.items()})[0]
                del given[1:]
        if states.requires_grad:
            states.backward(leaf.grad)


def loss_scale(trainer: Any) -> float:
    """What a loss is multiplied by before the backward pass, under float16."""
    scaler = trainer.accelerator.scaler
    return 1.0 if scaler is None else float(scaler.get_scale())


def takes(model: Any, key: str) -> bool:
    """Whether a model's forward pass names an input."""
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    return key in inspect.signature(inner.forward).parameters


def _jittered(values: Tensor, jitter: float) -> Tensor:
    return (values.float() * (1 + jitter * (2 * torch.rand_like(values.float()) - 1))).to(values.dtype)


def _at(seen: TokenStates, real: Array) -> tuple[Array, Array]:
    return seen.states.numpy()[real.ravel()], seen.gradients.numpy()[real.ravel()]
