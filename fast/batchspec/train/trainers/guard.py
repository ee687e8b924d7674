"""Checking a trainer's model for packed batches, as soon as it can run as it will in training."""

import weakref

import torch
from transformers import PreTrainedModel, Trainer

from batchspec.fast import VisionSFTCollator
from batchspec.spec import OptionError
from batchspec.spec.options.checks import check_choice
from batchspec.spec.shapes import Batch
from batchspec.train.model.attention import ATTENTIONS, AttentionChoice, choose_attention, serve_trees
from batchspec.train.model.check.probes import Prober
from batchspec.train.model.finding import Conditions, find_model, has_weights
from batchspec.train.model.layers import kernels
from batchspec.train.model.layers.interface import DENSE, own_attention
from batchspec.train.model.layout import Unservable
from batchspec.train.model.lengths import Extent
from batchspec.train.model.pictures.packing import prepare_for_pictures
from batchspec.train.model.routers import has_router, mark_real_tokens, route_real_tokens
from batchspec.train.upstream.trl import checkpoints_selectively

_WAY_OUT = (
    "Train it on padded batches, with use_collator, or load it with another attn_implementation and try "
    "batchspec check-model."
)


class CannotShare(OptionError):
    """The model cannot compute trees.

    Attributes:
        finding: That, and why, as a sentence.
    """

    def __init__(self, model: str, reason: str) -> None:
        self.finding = f"{model} cannot compute packed trees: {reason}."
        super().__init__(f"{self.finding} Pass share=False.", "SHARE-3")


class ModelGuard:
    """Chooses and checks the attention of each model that a trainer runs, once.

    Args:
        attention: What the user chose.
        extent: The packed batches to come.
        trees: Whether they hold trees. A model that cannot compute those raises `CannotShare`.
        collator: What makes them. With one for images, the model is checked on those too.
    """

    def __init__(
        self, attention: AttentionChoice, extent: Extent, trees: bool = False, collator: object = None
    ) -> None:
        self._trees, self._collator = trees, collator
        self._attention, self._extent = check_choice("attention", attention, ATTENTIONS, None), extent
        self._checked: weakref.ref[PreTrainedModel] | None = None

    def check_if_ready(self, trainer: Trainer) -> None:
        """At the user's call, so that a refusal comes at once wherever it can."""
        model = find_model(trainer.model)
        changes_later = (
            trainer.is_fsdp_enabled
            or trainer.is_deepspeed_enabled
            or trainer.args.use_liger_kernel
            or trainer.model_init is not None
        )
        if not changes_later and has_weights(model) and model.device.type == trainer.args.device.type:
            self._check(trainer)

    def admit(self, trainer: Trainer, batch: Batch) -> None:
        """Make a batch ready for the trainer's step. A padded batch needs no check, and a model needs only one."""
        if "cu_seq_lens_q" not in batch and "tree_ids" not in batch:
            return
        self._check(trainer)
        if (
            "tree_ids" in batch
        ):  # The model is known to compute trees, and the trainer counts tokens by this name.
            batch["input_ids"] = batch.pop("tree_ids")
        if has_router(find_model(trainer.model)):
            mark_real_tokens(batch)

    def _check(self, trainer: Trainer) -> None:
        model = find_model(trainer.model)
        if self._checked is not None and self._checked() is model:
            return
        if self._attention == "auto" and (self._trees or own_attention(model) in DENSE):
            refuse_selective_checkpointing(trainer, "pass attention='model'")
        with trainer.accelerator.autocast():
            prober = prober_of(trainer, trainer.model)
            if isinstance(self._collator, VisionSFTCollator):
                way_out = "Train it on padded batches, with use_collator."
                prepare_for_pictures(prober, self._collator, self._extent, self._attention, way_out)
            elif not self._trees:
                choose_attention(prober, self._extent, self._attention, _WAY_OUT)
            else:
                try:
                    serve_trees(prober, self._extent)
                except Unservable as error:
                    raise CannotShare(type(model).__name__, error.reason) from None
        route_real_tokens(model)
        self._checked = weakref.ref(model)


def prober_of(trainer: Trainer, wrapped: torch.nn.Module) -> Prober:
    """Runs one of a trainer's models where it will train."""
    model = find_model(wrapped)
    is_in_place = model.device.type == trainer.args.device.type
    return Prober(model, wrapped, model.device if is_in_place else trainer.args.device)


def refuse_selective_checkpointing(trainer: Trainer, way_out: str) -> None:
    """TRL keeps the outputs of the attention operations that it knows, and ``varlen_attn`` is none of them."""
    model, device = find_model(trainer.model), trainer.args.device
    with trainer.accelerator.autocast():
        is_half = Conditions.of(model, device).dtype.itemsize < 4
    if checkpoints_selectively(model) and is_half and kernels.has_varlen_kernel(device):
        raise OptionError(
            "TRL's selective checkpointing does not know torch's varlen_attn, so it would compute all attention "
            f"again. Take 'selective' out of gradient_checkpointing_kwargs, or {way_out}."
        )
