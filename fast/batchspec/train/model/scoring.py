"""The log-probabilities of a batch's targets, without the logits of the whole batch."""

import inspect
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, pad
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import ModelOutput

from batchspec.fast.core.tensors import move_batch
from batchspec.spec import InputError, OptionError
from batchspec.spec.columns import IGNORE
from batchspec.spec.shapes import Batch, GivenBatch
from batchspec.train.model.attention import needs_layout
from batchspec.train.model.boundaries import BOUNDARY_KEYS
from batchspec.train.model.finding import find_model
from batchspec.train.model.gate import gate_of
from batchspec.train.model.heads import WANTED

_LOGITS_AT_ONCE = 2**25
_SOFT_CAPS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")
_FACTORS = ("logit_scale", "lm_head_multiplier")
_DIVISORS = ("logits_scaling",)


def target_log_probs(model: torch.nn.Module, batch: GivenBatch, *, temperature: float = 1.0) -> Tensor:
    """The log-probability of each target, in that token's own column, and 0 elsewhere. It has gradients.

    The model runs once, and its head runs on the targets alone, a chunk at a time. So the memory for logits does not
    grow with the batch. The result is float32, has the shape of ``labels``, and lies on the model's device.

    Args:
        model: A transformers causal language model, or a wrapper of one such as PEFT's or DDP. For a packed batch,
            call `use_attention` or `use_sharing` on it first.
        batch: A batch of any collator, on any device. Its targets are its ``labels``, or else the tokens under its
            ``completion_mask``. If it has ``shift_labels``, the result is aligned with those. Columns of your own,
            such as advantages, do not go to the model.
        temperature: The logits are divided by it, as when the targets were sampled.
    """
    if not temperature > 0:
        raise OptionError(f"temperature={temperature!r} is not allowed. Use a number above 0.")
    inner = find_model(model)
    if gate_of(inner) is None and ("tree_ids" in batch or ("cu_seq_lens_q" in batch and needs_layout(inner))):
        raise OptionError(
            "the batch is packed, and the model was not checked for that. Call use_attention or use_sharing on it.",
            "COLL-7",
        )
    batch = move_batch(batch, inner.get_input_embeddings().weight.device)
    next_tokens = _next_tokens(batch)
    is_wanted = next_tokens != IGNORE
    is_wanted[0, 0] = True  # A batch with no target must still reach every weight, for the other ranks.

    inputs = _model_inputs(inner, batch) | ({} if gate_of(inner) is None else {WANTED: is_wanted})
    with ExitStack() as hooks:
        scorer = _Scorer(inner, is_wanted, next_tokens[is_wanted], temperature)
        # The scores become the model's output inside any wrapper, since DDP and FSDP follow that to its weights.
        wrapped = getattr(model, "module", model)
        hooks.enter_context(wrapped.register_forward_hook(scorer.replace_logits, prepend=True))
        hooks.callback(scorer.leave_head)
        scores = model(**inputs).logits
    by_place = scores.new_zeros(is_wanted.shape).masked_scatter(is_wanted.to(scores.device), scores)
    return by_place if "shift_labels" in batch else pad(by_place[:, :-1], (1, 0))


def _next_tokens(batch: Batch) -> Tensor:
    if "shift_labels" in batch:
        return batch["shift_labels"]
    if "labels" in batch:
        labels = batch["labels"]
    elif "completion_mask" in batch and "side_ids" not in batch:
        labels = batch["input_ids"].masked_fill(batch["completion_mask"] == 0, IGNORE)
    else:
        raise InputError(
            "the batch has no labels, and no padded rows with a completion_mask. Make it with an SFTCollator. For "
            "padding-free pairs, use completion_logps.",
            "COLL-2",
        )
    return pad(labels[:, 1:], (0, 1), value=IGNORE)


def _model_inputs(model: PreTrainedModel, batch: Batch) -> Batch:
    taken = {
        *inspect.signature(type(model).forward).parameters,
        *BOUNDARY_KEYS,
        "position_ids",
        "seq_idx",
        "tree_ids",
    }
    inputs = {key: value for key, value in batch.items() if key in taken or not torch.is_tensor(value)}
    inputs.pop("labels", None)
    return inputs | {"use_cache": False, "return_dict": True}


class _Scorer:
    """Takes the hidden states from before the model's head, and lets only a probe pass through the rest of it."""

    def __init__(
        self, model: PreTrainedModel, is_wanted: Tensor, targets: Tensor, temperature: float
    ) -> None:
        self._name, self._config = type(model).__name__, model.config.get_text_config()
        self._is_wanted, self._targets, self._temperature = is_wanted, targets, temperature
        self._head = model.get_output_embeddings()
        if self._head is None:
            raise OptionError(
                f"{self._name} has no language model's head. Pass a model for causal language modelling."
            )
        self._hooks = [
            self._head.register_forward_pre_hook(self._take_hidden_states, prepend=True),
            self._head.register_forward_hook(self._send_probe),
        ]

    def leave_head(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _take_hidden_states(self, head: torch.nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor]:
        [hidden] = arguments
        is_whole = hidden.shape[:2] == self._is_wanted.shape
        self._hidden = hidden[self._is_wanted.to(hidden.device)] if is_whole else hidden[0]
        kind = hidden.device.type
        self._autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        return (self._hidden[None, :1].detach(),)

    def _send_probe(self, head: torch.nn.Module, arguments: object, logits: Tensor) -> Tensor:
        """Logits that are large enough to show what the model does to them after its head."""
        self._probe = torch.linspace(-60, 60, logits.shape[-1], device=logits.device).to(logits.dtype)
        return self._probe.clone().expand_as(logits)

    def replace_logits(self, model: torch.nn.Module, arguments: object, output: ModelOutput) -> None:
        self.leave_head()
        expected = _after_head(self._config, self._probe.float()).to(output.logits.device)
        found = output.logits.flatten().float()
        if found.shape != expected.shape or not torch.allclose(found, expected, rtol=0.02, atol=1e-3):
            raise OptionError(
                f"{self._name} changes its logits after its head in a way that batchspec does not know. Compute the "
                "log-probabilities from its logits instead."
            )
        size = max(1, _LOGITS_AT_ONCE // len(expected))
        chunks = list(zip(self._hidden.split(size), self._targets.split(size)))
        if len(chunks) == 1 or not torch.is_grad_enabled():
            output["logits"] = torch.cat([self._score(*chunk) for chunk in chunks])
        else:  # Each chunk's logits are made again in the backward pass, and never kept.
            output["logits"] = torch.cat(
                [checkpoint(self._score, *chunk, use_reentrant=False) for chunk in chunks]
            )

    def _score(self, hidden: Tensor, targets: Tensor) -> Tensor:
        with torch.autocast(*self._autocast):
            logits = self._head(hidden[None])[0]
        logits = _after_head(self._config, logits.float()) / self._temperature
        return -cross_entropy(logits, targets.to(logits.device), reduction="none")


def _after_head(config: PreTrainedConfig, logits: Tensor) -> Tensor:
    """What a model's configuration says that it does to the output of its head."""

    def settings(names: tuple[str, ...]) -> list[Any]:
        return [getattr(config, name) for name in names if getattr(config, name, None)]

    for factor in settings(_FACTORS):
        logits = logits * factor
    for divisor in settings(_DIVISORS):
        logits = logits / divisor
    for cap in settings(_SOFT_CAPS):
        logits = torch.tanh(logits / cap) * cap
    return logits
