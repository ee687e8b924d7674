"""A trainer's loss as the mean over the targets of its step, with their weights."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, pad
from transformers import Trainer
from transformers.utils import ModelOutput

from batchspec.fast.feed.targets import count_targets, total_weight
from batchspec.spec import OptionError
from batchspec.spec.columns import IGNORE
from batchspec.spec.shapes import Batch
from batchspec.train.model.finding import find_model
from batchspec.train.trainers.overrides.setup import TakenOver
from batchspec.train.trainers.takeover import is_a, is_stock
from batchspec.train.upstream.transformers import divides_by_accumulation
from batchspec.train.upstream.trl import has_fused_head


class LossOverrides(TakenOver):
    """The trainer's own loss serves where it can, and batchspec's for weights and for smoothed shifted labels."""

    batchspec_leaves_weights: bool  # Whether the user's own code applies them.
    is_evaluating = False
    _step_weight: Tensor | None = None  # What each rank divides by in the optimizer step that is under way.

    def count_items(self, batches: list[Batch], device: torch.device) -> Tensor | None:
        """Some versions, and some models such as GPT-2, also count the label that nothing predicts."""
        if not batches or "labels" not in batches[0]:
            return super().count_items(batches, device)
        if self.is_evaluating:
            return count_targets(batches[0])
        targets = [dict.fromkeys(("labels", "shift_labels"), next_tokens(batch)) for batch in batches]
        count = super().count_items(targets, device)
        return None if count is None else count.clamp(min=1)

    def get_batch_samples(self, *arguments: object, **options: object) -> tuple[list[Batch], Tensor | None]:
        batches, count = super().get_batch_samples(*arguments, **options)
        self._step_weight = None
        has_labels = bool(batches) and "labels" in batches[0]
        if has_labels and (self._uses_our_loss(batches[0]) or divides_by_accumulation(self, count)):
            weight = (
                torch.stack([total_weight(batch).float() for batch in batches]).sum().to(self.args.device)
            )
            if self.args.average_tokens_across_devices:
                # The ranks' gradients are averaged, so each divides by the mean of their weights.
                weight = self.accelerator.reduce(weight, "mean")
            self._step_weight = torch.where(weight != 0, weight, 1)
        return batches, count

    def training_step(
        self, model: torch.nn.Module, inputs: Batch, *arguments: object, **options: object
    ) -> Tensor:
        self.batchspec_setup.guard.admit(self, inputs)
        value = super().training_step(model, inputs, *arguments, **options)
        if self.accelerator.sync_gradients:
            self._step_weight = None
        return value

    def compute_loss(
        self, model: torch.nn.Module, inputs: Batch, return_outputs: bool = False, **options: Any
    ) -> Tensor | tuple[Tensor, object]:
        with masks_past_the_trainer(model, inputs) as shown:
            if "labels" not in shown or return_outputs or not model.training or count_targets(shown) > 0:
                return self._loss_of(model, shown, return_outputs, options)
            # The rank must still run forward and backward with the others. A mean over no targets would be NaN.
            return self._loss_of(model, with_one_target(shown), False, options) * 0

    def _uses_our_loss(self, batch: Batch) -> bool:
        if "labels" not in batch or self.batchspec_leaves_weights or _has_users_function(self):
            return False
        return "loss_weights" in batch or ("shift_labels" in batch and self.args.label_smoothing_factor > 0)

    def _loss_of(
        self, model: torch.nn.Module, inputs: Batch, return_outputs: bool, options: dict[str, Any]
    ) -> Any:
        stock, step_weight = super().compute_loss, None if self.is_evaluating else self._step_weight
        micro_batches = 1 if step_weight is None else self.current_gradient_accumulation_steps
        if not self._uses_our_loss(inputs):
            if step_weight is None or return_outputs:
                return stock(model, inputs, return_outputs=return_outputs, **options)
            # This loss is the mean of one micro-batch, and the trainer would count each of those the same.
            share = total_weight(inputs) / step_weight
            return stock(model, inputs, **options) * share * micro_batches

        outputs = run_model(self, model, inputs, partial(stock, model, **options))
        weight = total_weight(inputs) if step_weight is None else step_weight
        value = weighted_sum(self, outputs, inputs) / torch.where(weight != 0, weight, 1)
        value = value + router_loss(self, outputs) / micro_batches
        if divides_by_accumulation(self, options.get("num_items_in_batch")):
            value = value * micro_batches
        if return_outputs and getattr(outputs, "logits", None) is None:
            outputs = model(**without_targets(inputs))
        return (value, outputs) if return_outputs else value


def with_one_target(batch: Batch) -> Batch:
    """A batch that has no target, with the token 0 as one."""
    changed = dict(batch)
    for key, value in (("labels", 0), ("shift_labels", 0), ("loss_weights", 1)):
        if key in batch:
            changed[key] = batch[key].clone()
            changed[key][0, -1] = value
    if (
        getattr(batch.get("attention_mask"), "ndim", None) == 2
    ):  # A router's balancing loss divides by its sum.
        changed["attention_mask"] = torch.ones_like(batch["attention_mask"])
    return changed


def applies_weights_itself(trainer: Trainer) -> bool:
    """Whether the user has code of their own that gets the weights."""
    takes_them = "loss_weights" in inspect.signature(find_model(trainer.model).forward).parameters
    return takes_them or not is_stock(trainer.compute_loss)


def judge_loss(trainer: Trainer, weighted: bool, shifted: bool) -> None:
    """Refuse a loss of the user's own that would not heed the batches' weights or shifted labels."""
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
    if weighted and ignores_weights(trainer):
        raise OptionError(
            "the batches have loss_weights, and your own compute_loss never names them, so they would be ignored. "
            "Multiply each target's loss by inputs['loss_weights'] there, or train without weights.",
            "COLL-19",
        )


def ignores_weights(trainer: Trainer) -> bool:
    """Whether a loss of the user's own would leave ``loss_weights`` out."""
    return _has_users_function(trainer) or (
        not is_stock(trainer.compute_loss) and not _reads_weights(trainer)
    )


def _reads_weights(trainer: Trainer) -> bool:
    """Whether the model's forward, or a compute_loss of the user's, has the name ``loss_weights`` in its code."""
    losses = [trainer.compute_loss, *(vars(kind).get("compute_loss") for kind in type(trainer).__mro__)]
    own = [loss for loss in losses if loss is not None and not is_stock(loss)]
    functions = [find_model(trainer.model).forward, *own]
    return any(_names_weights(getattr(inspect.unwrap(function), "__code__", None)) for function in functions)


def _names_weights(code: object) -> bool:
    if not isinstance(code, CodeType):
        return code == "loss_weights"
    return any(map(_names_weights, (*code.co_consts, *code.co_varnames)))


def _has_users_function(trainer: Trainer) -> bool:
    return trainer.compute_loss_func is not None and not is_stock(trainer.compute_loss_func)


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
    if not (is_a(trainer, "SFTTrainer") and has_fused_head()):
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
