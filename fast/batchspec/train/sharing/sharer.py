"""Making a model's backbone compute the prefix tree of each padded batch."""

import inspect
import warnings
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel
from transformers.utils import ModelOutput

from batchspec.fast.kernels import Array, Ints
from batchspec.spec import BatchSpecWarning, InputError, OptionError
from batchspec.spec.shapes import Batch
from batchspec.train.model import lengths
from batchspec.train.model.finding import PREFIX, Conditions, attention_name, find_backbones, name_attention
from batchspec.train.model.interface import SEGMENTS, Unservable, empty_mask, refuse_settings, serve_under
from batchspec.train.model.probes import Prober
from batchspec.train.sharing.check import check_tree
from batchspec.train.sharing.heads import mark_nodes, share_head
from batchspec.train.sharing.targets import pick_targets
from batchspec.train.sharing.trees import Tree, grow_tree

_ENTERED = "batchspec_entered"
_CACHES = ("cache", "past_key_values")
_READ = ("input_ids", "attention_mask", "position_ids", "labels", "logits_to_keep")
_WATCHED_BATCHES = 16  # Reading a gradient waits for the device, so only the first ones are read.


@dataclass
class Counts:
    """The batches so far that had gradients."""

    positions: int = 0
    tokens: int = 0
    tokens_computed: int = 0


class _Entered(NamedTuple):
    """Travels with a batch from the backbone that it entered by, so that an inner one leaves it alone."""

    backbone: torch.nn.Module
    tree: Tree | None = None
    expects_cache: bool = False
    wants_tuple: bool = False


class _NoCache(DynamicCache):  # type: ignore[misc]
    """Stands where a model would have returned a cache, so that going on from it is an error."""


class Sharer:
    """Stands around a model's backbone."""

    def __init__(self, model: PreTrainedModel) -> None:
        refuse_settings(model)
        self.counts = Counts()
        self._name, self._attention_before = type(model).__name__, attention_name(model)
        self._proved: list[Conditions] = []
        self._counts_real_tokens = False  # Whether a token's position leaves padding out, or is its column.
        self._said: set[str] = set()
        self._has_trained = False
        self._watched = 0
        self._pools = any(kind.__name__.endswith("ForSequenceClassification") for kind in type(model).__mro__)
        _serve(model)

        self._hooks = []
        for backbone in find_backbones(model):
            self._hooks.append(backbone.register_forward_pre_hook(self._enter, with_kwargs=True))
            self._hooks.append(backbone.register_forward_hook(_leave, with_kwargs=True))
            self._hooks.append(backbone.register_forward_hook(self._watch_padding, with_kwargs=True))
        if model.get_output_embeddings() is not None:
            self._hooks += share_head(model.get_output_embeddings()) + pick_targets(model)
        model.batchspec_sharer = self

    def remove(self, model: PreTrainedModel) -> None:
        for hook in self._hooks:
            hook.remove()
        name_attention(model, self._attention_before)
        del model.batchspec_sharer

    def prove(self, backbone: PreTrainedModel, device: torch.device) -> None:
        """Refuse the model unless sharing is exact for it, under the present conditions."""
        if Conditions.of(backbone, device) in self._proved:
            return

        def padded(**batch: Any) -> ModelOutput:
            return backbone.forward(**batch, **{_ENTERED: _Entered(backbone)})

        def shared(**batch: Any) -> ModelOutput:
            marked = self._as_tree(backbone, batch, *self._read(batch))
            return _leave(backbone, (), marked, backbone.forward(**marked))

        reasons = []
        for counts_real_tokens in (False, True):
            self._counts_real_tokens = counts_real_tokens
            try:
                check_tree(Prober(backbone, padded, device), shared)
            except Unservable as error:
                reasons.append(error.reason)
            else:
                self._proved.append(Conditions.of(backbone, device))
                return
        raise refusal(self._name, reasons[0])

    def name_noise(self, model: torch.nn.Module) -> None:
        noisy = sorted({name for module in model.modules() for name in _noise_of(module)})
        if noisy:
            self.say(
                "noise",
                f"{self._name} has dropout or noise ({', '.join(noisy)}). A shared token gets one draw, where each "
                "of its copies had its own. Set it to 0 for the losses of the padded batch.",
            )

    def say(self, topic: str, message: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            warnings.warn(f"SHARE-3: {message}", BatchSpecWarning, stacklevel=2)

    @torch.compiler.disable
    def _enter(
        self, backbone: PreTrainedModel, arguments: tuple[Any, ...], options: Batch
    ) -> tuple[tuple[Any, ...], Batch] | None:
        names = list(inspect.signature(type(backbone).forward).parameters)[1:]
        batch = dict(zip(names, arguments)) | options
        if _ENTERED in batch:
            return None
        if _generates(backbone, batch):
            if backbone.training and torch.is_grad_enabled():
                self._name_obstacle("a cache, as in prefix tuning,")
            return None
        if not _is_padded(batch):
            return None
        tokens = batch["inputs_embeds"] if batch.get("input_ids") is None else batch["input_ids"]
        self.prove(backbone, tokens.device)
        if backbone.training and not self._has_trained:  # Adapters may have brought dropout since the call.
            self._has_trained = True
            self.name_noise(backbone)

        obstacle = _other_input(names, batch)
        if obstacle is None:
            ids, positions, is_real = self._read(batch)
            obstacle = _heeded_padding(backbone, positions, is_real)
            if self._pools and _pools_padding(backbone, ids, is_real):
                obstacle = "other padding than the model's pad_token_id, by which its head finds a row's end,"
        if obstacle is None and is_real.any():
            batch = self._as_tree(backbone, batch, ids, positions, is_real)
            computed, real = batch["input_ids"].numel(), int(is_real.sum())
        else:
            if obstacle is not None:
                self._name_obstacle(obstacle)
            batch[_ENTERED] = _Entered(backbone)
            computed = tokens.shape[0] * tokens.shape[1]
            real = computed if batch.get("attention_mask") is None else int(batch["attention_mask"].sum())
        if torch.is_grad_enabled():
            self.counts.positions += tokens.shape[0] * tokens.shape[1]
            self.counts.tokens += real
            self.counts.tokens_computed += computed
        return (), batch

    def _name_obstacle(self, obstacle: str) -> None:
        self.say(obstacle, f"a batch with {obstacle} is computed whole, with its padding. It stays exact.")

    @torch.compiler.disable
    def _watch_padding(self, backbone: PreTrainedModel, arguments: object, batch: Batch, output: Any) -> None:
        """Whatever the loss is, it has read padding if a gradient arrives there."""
        entered: _Entered | None = batch.get(_ENTERED)
        if entered is None or entered.tree is None or entered.backbone is not backbone:
            return
        hidden, padding = output[0], entered.tree.ids.numel()
        if self._watched < _WATCHED_BATCHES and hidden.requires_grad and padding in entered.tree.host_nodes:
            self._watched += 1
            hidden.register_hook(partial(self._name_read_padding, entered.tree.nodes == padding))

    def _name_read_padding(self, is_padding: Tensor, gradient: Tensor | None) -> None:
        # Not `!= 0`: an overflow in half precision leaves NaN everywhere.
        if gradient is not None and (gradient[is_padding.to(gradient.device)].abs() > 0).any():
            self.say(
                "read padding",
                "the loss reads outputs at padding, which is not computed, so it differs from the padded batch's. "
                "Give the label -100 to padding, and to the first token after left padding.",
            )

    def _read(self, batch: Batch) -> tuple[Ints, Ints, Array]:
        """The ids, the positions that the model would use, and which tokens are real, on the host."""
        ids, mask = batch["input_ids"].cpu().numpy(), batch.get("attention_mask")
        is_real = np.ones(ids.shape, np.bool_) if mask is None else (mask != 0).cpu().numpy()
        if is_real.shape != ids.shape:
            raise InputError(
                f"attention_mask has the shape {is_real.shape}, and input_ids {ids.shape}. Give each token one value.",
                "COLL-1",
            )
        if batch.get("position_ids") is not None:
            positions = batch["position_ids"].cpu().numpy()
        elif self._counts_real_tokens:
            positions = is_real.cumsum(axis=1) - 1
        else:
            positions = np.arange(ids.shape[1])
        return ids, np.broadcast_to(positions, ids.shape), is_real

    def _as_tree(
        self, backbone: PreTrainedModel, batch: Batch, ids: Ints, positions: Ints, is_real: Array
    ) -> Batch:
        _serve(backbone)  # The user may have chosen another attention since.
        tree = grow_tree(ids, positions, is_real, batch["input_ids"].device)
        wants_tuple = batch.get("return_dict") is False or not backbone.config.return_dict
        return {
            **batch,
            "input_ids": tree.ids,
            "position_ids": tree.positions,
            "attention_mask": empty_mask(tree.ids),
            "use_cache": False,
            "return_dict": True,
            SEGMENTS: tree.segments,
            _ENTERED: _Entered(backbone, tree, _expects_cache(backbone, batch), wants_tuple),
        }


def _serve(model: PreTrainedModel) -> None:
    if attention_name(model) == "eager":  # It is no registered function, so it needs another name.
        name_attention(model, PREFIX + "eager")
    serve_under(attention_name(model))


def _expects_cache(backbone: PreTrainedModel, batch: Batch) -> bool:
    """Whether the model would have returned a cache."""
    if backbone.training and getattr(backbone, "gradient_checkpointing", False):
        return False
    if batch.get("use_cache") is not None:
        return bool(batch["use_cache"])
    return bool(getattr(backbone.config.get_text_config(), "use_cache", False))


def refusal(name: str, reason: str) -> OptionError:
    return OptionError(f"{name} cannot share prefixes: {reason}. Leave use_sharing out.", "SHARE-3")


@torch.compiler.disable
def _leave(backbone: PreTrainedModel, arguments: object, batch: Batch, output: ModelOutput) -> Any:
    entered: _Entered | None = batch.get(_ENTERED)
    if entered is None or entered.tree is None or entered.backbone is not backbone:
        return output
    tree = entered.tree
    values = dict(output)
    values["last_hidden_state"] = tree.spread(output.last_hidden_state)
    mark_nodes(values["last_hidden_state"], tree.host_nodes)
    if values.get("hidden_states"):
        values["hidden_states"] = tuple(
            None if hidden is None else tree.spread(hidden) for hidden in output.hidden_states
        )
    if values.get("router_logits"):  # Each copy of a token counts in the balancing loss, as it did.
        values["router_logits"] = tuple(tree.spread(logits).flatten(0, 1) for logits in output.router_logits)
    if entered.expects_cache:
        fields = inspect.signature(type(output)).parameters
        values[next(name for name in _CACHES if name in fields)] = _NoCache()
    spread = type(output)(**values)
    return spread.to_tuple() if entered.wants_tuple else spread


def _generates(backbone: PreTrainedModel, batch: Batch) -> bool:
    caches = [batch[name] for name in _CACHES if batch.get(name) is not None]
    if any(isinstance(cache, _NoCache) for cache in caches):
        raise InputError(
            "this cache is empty, since the batch before it shared its prefixes. Pass use_cache=True to both calls, "
            "and in training mode give the first one a DynamicCache as past_key_values.",
            "SHARE-3",
        )
    return bool(caches) or bool(batch.get("use_cache") and not backbone.training)


def _is_padded(batch: Batch) -> bool:
    """False for packed batches, and for those whose mask says in full what each token sees."""
    mask, positions = batch.get("attention_mask"), batch.get("position_ids")
    if SEGMENTS in batch or batch.get("cu_seq_lens_q") is not None:
        return False
    if batch.get("input_ids") is None and batch.get("inputs_embeds") is None:
        return False
    if mask is not None:
        return getattr(mask, "ndim", None) == 2
    return positions is None or bool((positions.diff() == 1).all())


def _other_input(names: list[str], batch: Batch) -> str | None:
    """An input that could tell equal tokens apart, such as images."""
    if batch.get("output_attentions"):
        return "output_attentions"
    if batch.get("is_causal") is False:
        return "is_causal=False"
    if batch.get("position_ids") is not None and batch["position_ids"].ndim != 2:
        return "positions on several axes"
    for name in names:
        value = batch.get(name)
        if name not in _READ and (torch.is_tensor(value) or isinstance(value, list)):
            return name
    return None


def _heeded_padding(backbone: PreTrainedModel, positions: Ints, is_real: Array) -> str | None:
    """Padding that bears on the real tokens."""
    config = backbone.config.get_text_config()
    window = getattr(config, "sliding_window", None)
    if window and is_real.shape[1] > window:
        runs = np.diff(is_real.astype(np.int8), prepend=0).clip(min=0).sum(axis=1)
        if runs.max() > 1:
            return "padding inside a row, which takes room in the sliding window,"
    threshold = lengths.position_threshold(config)
    if threshold is not None and positions.max() >= max(
        threshold.length, positions[is_real].max(initial=0) + 1
    ):
        return f"padding past the model's {threshold.name}"
    return None


def _pools_padding(backbone: PreTrainedModel, ids: Ints, is_real: Array) -> bool:
    """Whether a classifier would take a row's score from padding. It goes by the ids, and not by the mask."""
    is_token = ids != backbone.config.get_text_config().pad_token_id
    last = (np.arange(ids.shape[1]) * is_token).argmax(axis=1)
    return not is_real[np.arange(len(ids)), last].all()


def _noise_of(module: torch.nn.Module) -> list[str]:
    if isinstance(module, torch.nn.Dropout):
        return ["Dropout"] if module.p > 0 else []
    return [
        name
        for name, value in vars(module).items()
        if isinstance(value, float)
        and value > 0
        and any(word in name for word in ("dropout", "layerdrop", "noise"))
    ]
