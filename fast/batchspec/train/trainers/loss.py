"""The loss, where the trainer's own would ignore ``loss_weights``, or ``shift_labels`` when it smooths labels."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, pad
from transformers import Trainer
from transformers.utils import ModelOutput

from batchspec.spec import OptionError
from batchspec.spec.columns import IGNORE
from batchspec.spec.shapes import Batch
from batchspec.train.model.finding import find_model
from batchspec.train.trainers.takeover import Takeover, is_a, is_stock


def applies_weights_itself(trainer: Trainer) -> bool:
    """Whether the user has code of their own that gets the weights."""
    takes_them = "loss_weights" in inspect.signature(find_model(trainer.model).forward).parameters
    return takes_them or not is_stock(trainer.compute_loss)


def judge_loss(takeover: Takeover, weighted: bool, shifted: bool) -> None:
    """Refuse or name a loss of the user's own that might not heed the batches' weights or shifted labels."""
    trainer = takeover.trainer
    if _has_users_function(trainer):
        if weighted:
            raise OptionError(
                "compute_loss_func cannot see the loss_weights. Leave it out, or override compute_loss and apply "
                "them there.",
                "COLL-19",
            )
        if shifted:
            raise OptionError(
                "compute_loss_func cannot see the shift_labels of next_token=True. Leave one of the two out.",
                "DD-11",
            )
    if weighted and applies_weights_itself(trainer):
        takeover.notice("The batches have loss_weights, which your own compute_loss or model must apply.")


def _has_users_function(trainer: Trainer) -> bool:
    return trainer.compute_loss_func is not None and not is_stock(trainer.compute_loss_func)


def needs_our_loss(trainer: Trainer, batch: Batch) -> bool:
    if "labels" not in batch or _has_users_function(trainer):
        return False
    return "loss_weights" in batch or ("shift_labels" in batch and trainer.args.label_smoothing_factor > 0)


def next_tokens(batch: Batch) -> Tensor:
    """For each place, the label that it is trained to predict."""
    if "shift_labels" in batch:
        return batch["shift_labels"]
    return pad(batch["labels"][:, 1:], (0, 1), value=IGNORE)


def weighted_sum(trainer: Trainer, outputs: ModelOutput, batch: Batch) -> Tensor:
    """COLL-19: the sum of each target's loss times its weight."""
    labels = next_tokens(batch)
    smoothing = trainer.args.label_smoothing_factor
    is_dft = getattr(trainer.args, "loss_type", None) == "dft"
    if getattr(outputs, "log_probs", None) is not None:  # TRL's fused head, which makes no logits.
        losses = -pad(outputs.log_probs, (0, labels.shape[1] - outputs.log_probs.shape[1]))
    else:
        logits = outputs.logits.float().flatten(0, 1)
        losses = cross_entropy(
            logits,
            labels.flatten().to(logits.device),
            reduction="none",
            label_smoothing=0 if is_dft else smoothing,
        ).view_as(labels)
    if is_dft:
        losses = losses * (-losses).exp().detach()
    weights = labels != IGNORE
    if "loss_weights" in batch:
        weights = (
            batch["loss_weights"] if "shift_labels" in batch else pad(batch["loss_weights"][:, 1:], (0, 1))
        )
    return (losses * weights.to(losses.device)).sum()


def router_loss(trainer: Trainer, outputs: ModelOutput) -> Tensor | float:
    """The balancing loss of a mixture of experts, times its coefficient."""
    if getattr(outputs, "aux_loss", None) is None:
        return 0.0
    in_config = getattr(find_model(trainer.model).config.get_text_config(), "router_aux_loss_coef", 0.0)
    return outputs.aux_loss * getattr(trainer, "router_aux_loss_coef", in_config)


def without_targets(batch: Batch) -> Batch:
    return {
        key: value for key, value in batch.items() if key not in ("labels", "shift_labels", "loss_weights")
    }


@contextmanager
def masks_past_the_trainer(model: torch.nn.Module, batch: Batch) -> Iterator[Batch]:
    """The batch to show a trainer. TRL counts tokens by the mask, and cannot read one for each kind of layer."""
    masks = batch.get("attention_mask")
    if not isinstance(masks, Mapping):
        yield batch
        return
    hook = model.register_forward_pre_hook(
        lambda module, arguments, options: (arguments, options | {"attention_mask": masks}), with_kwargs=True
    )
    try:
        yield {key: value for key, value in batch.items() if key != "attention_mask"}
    finally:
        hook.remove()


def run_model(
    trainer: Trainer, model: torch.nn.Module, batch: Batch, stock_loss: Callable[[Batch], object]
) -> ModelOutput:
    """The model's outputs for a batch: logits, or the log-probabilities of TRL's fused head."""
    inputs = {key: value for key, value in batch.items() if key != "loss_weights"}
    has_fused_head = is_a(trainer, "SFTTrainer") and hasattr(
        sys.modules.get("trl.trainer.utils"), "add_fused_lm_head"
    )
    if not has_fused_head:
        if getattr(trainer, "aux_loss_enabled", False):
            inputs["output_router_logits"] = True
        return model(**without_targets(inputs))

    # SFTTrainer's own loss runs, for its metrics. Its first call of the model is the one that has gradients.
    seen: list[ModelOutput] = []
    hook = model.register_forward_hook(lambda module, arguments, outputs: seen.append(outputs))
    try:
        stock_loss(inputs)
    finally:
        hook.remove()
    return seen[0]


def divides_by_accumulation(trainer: Trainer, num_items_in_batch: object) -> bool:
    """Whether the trainer will take the loss for the mean of one micro-batch, and divide it by their number."""
    stated = getattr(trainer, "loss_is_scaled_for_ga", None)
    if stated is not None:
        return not stated
    counts_targets = trainer.model_accepts_loss_kwargs and num_items_in_batch is not None
    return not counts_targets and trainer.compute_loss_func is None
