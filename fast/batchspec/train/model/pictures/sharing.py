"""Sharing in a batch with pictures.

The model's outer part gets the padded batch, and finds the places and positions of the pictures itself. Its encoder
gets each distinct picture once. Its language model gets the prefix tree, in which a placeholder stands for its feature.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial, update_wrapper
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from batchspec.fast.kernels import Ints
from batchspec.fast.vision.processing import TOKEN_TYPES
from batchspec.spec.shapes import Batch
from batchspec.train.model import prefixes
from batchspec.train.model.check.isolation import describe_failure, share_of, tolerance_of
from batchspec.train.model.check.probes import Prober, probing
from batchspec.train.model.finding import Conditions, argument_names
from batchspec.train.model.layers.interface import switch_attention
from batchspec.train.model.layout import LAYOUT, Unservable, empty_mask
from batchspec.train.model.notices import SharingNotices
from batchspec.train.model.pictures.encoder import PIXELS, EncoderCall
from batchspec.train.model.pictures.tree import TreeInputs
from batchspec.train.model.prefixes import SharedRow
from batchspec.train.model.replacements import Replacements
from batchspec.train.upstream.transformers import CACHE_ARGUMENTS

_ENCODE = "get_image_features"
_BATCH_NORMS = torch.nn.BatchNorm1d, torch.nn.BatchNorm2d, torch.nn.BatchNorm3d, torch.nn.SyncBatchNorm


class TreePlanner(Protocol):
    """What the gate does for any padded batch."""

    notices: SharingNotices

    def plan_tree(self, backbone: PreTrainedModel, batch: Batch) -> SharedRow | None: ...

    def count_padded(self, batch: Batch, row: SharedRow | None) -> None: ...


@dataclass
class _Call:
    """A batch on its way from the model's outer part through its language model.

    Attributes:
        batch: What the outer part got.
        is_probe: Whether this is the check, in which an obstacle is an error.
        features: The numbers of the pictures' features, once they are encoded.
        row: The tree, if the language model got one.
    """

    batch: Batch
    is_probe: bool = False
    features: Ints | None = None
    row: SharedRow | None = None


class PictureSharing:
    """Stands around the encoder and the language model of a backbone. It acts only on a batch that it was given."""

    def __init__(self, outer: PreTrainedModel, inner: PreTrainedModel, planner: TreePlanner) -> None:
        self._outer, self._planner = outer, planner
        self._call: _Call | None = None
        self._reasons: dict[tuple[Conditions, bool], str | None] = {}
        method = getattr(outer, _ENCODE)
        self._inputs = {PIXELS, *TOKEN_TYPES, "position_ids", *inspect.signature(method).parameters}
        self._inputs.discard("inputs_embeds")
        self._replaced = Replacements()
        self._replaced.set(outer, _ENCODE, update_wrapper(partial(self._encode, method), method))
        self._hooks = [
            inner.register_forward_pre_hook(self._enter, with_kwargs=True),
            inner.register_forward_hook(self._leave, prepend=True),
            outer.register_forward_hook(self._finish, always_call=True),
        ]

    @classmethod
    def around(cls, backbones: list[PreTrainedModel], planner: TreePlanner) -> "PictureSharing | None":
        """None for a model that has no encoder of pictures above its language model."""
        outer = backbones[0]
        takes_pictures = hasattr(outer, _ENCODE) and getattr(outer.config, "image_token_id", None) is not None
        return cls(outer, backbones[-1], planner) if takes_pictures and len(backbones) > 1 else None

    def remove(self) -> None:
        self._replaced.undo()
        for hook in self._hooks:
            hook.remove()

    def take(self, backbone: PreTrainedModel, batch: Batch) -> bool:
        """Whether this padded batch has pictures or their token types, and no other input. It is then shared here."""
        others = {name: value for name, value in batch.items() if name not in self._inputs}
        if backbone is not self._outer or prefixes.other_input(backbone, others) is not None:
            return False
        if all(batch.get(name) is None for name in (PIXELS, *TOKEN_TYPES)):
            return False
        reason = self._why_not(batch)
        if reason is None:
            self._call = _Call(batch)
        else:
            self._give_up(reason)
            self._planner.count_padded(batch, None)
        return True

    def _why_not(self, batch: Batch) -> str | None:
        pixels, device = batch.get(PIXELS), batch["input_ids"].device
        if getattr(pixels, "requires_grad", False):
            return "each copy of an image needs a gradient of its own"
        if pixels is not None and any(
            isinstance(module, _BATCH_NORMS) and module.training for module in self._outer.modules()
        ):
            return "its batch normalization counts each copy of an image"
        kind = Conditions.of(self._outer, device), pixels is None
        if kind not in self._reasons:
            self._reasons[kind] = self._check(batch, device)
        return self._reasons[kind]

    def _check(self, batch: Batch, device: torch.device) -> str | None:
        """Run the first batch of its kind both ways. Without its mask, no padding can keep it from being shared."""
        batch = batch | {"attention_mask": torch.ones_like(batch["input_ids"]), "use_cache": False}
        try:
            with probing(self._outer, device):
                expected = self._outer.forward(**batch)[0].float()
                self._call = _Call(batch, is_probe=True)
                actual = self._outer.forward(**batch)[0].float()
        except torch.OutOfMemoryError:
            raise
        except Unservable as error:
            return error.reason
        except Exception as error:  # If the batch itself is at fault, the real call now says so.
            return describe_failure(self._outer, error)
        finally:
            self._call = None
        tolerance = tolerance_of(Prober(self._outer, self._outer, device))
        if share_of(actual - expected, expected - expected.roll(1, dims=1)) > tolerance:
            return "it gives a shared image other results than a padded batch"
        return None

    def _give_up(self, reason: str) -> None:
        if self._call is not None and self._call.is_probe:
            raise Unservable(reason)
        self._planner.notices.say(
            reason, f"the tokens of a batch with images are computed whole, since {reason}. It stays exact."
        )

    def _encode(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        if self._call is None:
            return method(*arguments, **options)
        return self._encode_once(self._call, method, arguments, options)

    @torch.compiler.disable
    def _encode_once(
        self, call: _Call, method: Callable[..., Any], arguments: tuple[Any, ...], options: Batch
    ) -> Any:
        try:
            encoder = EncoderCall(method, arguments, options)
            if call.is_probe:
                encoder.refuse_mixing()
            output, call.features = encoder.encode_once()
        except Unservable as error:
            self._give_up(error.reason)
            return method(*arguments, **options)
        return output

    @torch.compiler.disable
    def _enter(
        self, inner: PreTrainedModel, arguments: tuple[Any, ...], options: Batch
    ) -> tuple[tuple[Any, ...], Batch] | None:
        call = self._call
        if call is None:
            return None
        tree = None
        try:
            tree = self._as_tree(call, inner, dict(zip(argument_names(inner), arguments)) | options)
        except Unservable as error:
            self._give_up(error.reason)
        if not call.is_probe:
            self._planner.count_padded(call.batch, call.row)
        return None if tree is None else ((), tree)

    def _as_tree(self, call: _Call, inner: PreTrainedModel, batch: Batch) -> Batch | None:
        positions = batch.get("position_ids")
        described = {
            "input_ids": self._identities(call),
            "attention_mask": call.batch.get("attention_mask"),
            "position_ids": positions if positions is None or positions.ndim == 2 else positions.amax(dim=0),
        }
        row = self._planner.plan_tree(inner, described)
        if row is None:
            return None
        inputs, mask = TreeInputs(row), batch.get("attention_mask")
        batch = {name: value for name, value in batch.items() if name not in CACHE_ARGUMENTS}
        batch |= inputs.of(batch, argument_names(inner)) | {"use_cache": False, "return_dict": True}
        if mask is None or getattr(mask, "ndim", None) == 2:
            switch_attention(inner)
            batch |= {LAYOUT: row.layout, "attention_mask": empty_mask(row.ids)}
        elif not call.is_probe and not inputs.dense_masks_pay(inner.config.hidden_size):
            return None
        elif isinstance(mask, Mapping):
            batch["attention_mask"] = {kind: inputs.dense_mask(own) for kind, own in mask.items()}
        else:
            batch["attention_mask"] = inputs.dense_mask(mask)
        call.row = row
        return batch

    def _identities(self, call: _Call) -> Tensor:
        """The batch's ids, with a negative number for its feature in the place of each placeholder."""
        ids: Tensor = call.batch["input_ids"]
        if call.batch.get(PIXELS) is None:
            return ids
        is_placeholder = ids == self._outer.config.image_token_id
        if call.features is None or len(call.features) != is_placeholder.count_nonzero():
            raise Unservable("its images' features do not stand one for one in the place of their tokens")
        return ids.masked_scatter(is_placeholder, torch.from_numpy(np.invert(call.features)).to(ids))

    @torch.compiler.disable
    def _leave(self, inner: PreTrainedModel, arguments: object, output: Any) -> Any:
        call = self._call
        if call is None or call.row is None:
            return output
        return call.row.spread_output(output, None, prefixes.expects_cache(inner, call.batch))

    @torch.compiler.disable
    def _finish(self, outer: PreTrainedModel, arguments: object, output: object) -> None:
        self._call = None
