"""The loss of training and of evaluation, and what metrics and predictions see."""

import datasets
import numpy as np
import pytest
import torch

from batchspec import fast, train
from batchspec.spec import OptionError
from tests.models import llama
from tests.train.families import tiny
from tests.train.runs import (
    HELD_OUT,
    WEIGHTED,
    assert_close,
    examples,
    make,
    mean_loss,
    one_step,
    unpacked_step,
)

KINDS = ["Trainer", "SFTTrainer"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("weighting", ["token", "example"])
@pytest.mark.parametrize(("rows", "accumulation"), [(8, 1), (2, 4)])
def test_weights_are_exact_under_accumulation(tmp_path, kind, weighting, rows, accumulation):
    ours = one_step(kind, tmp_path, rows, accumulation, data=WEIGHTED, weighting=weighting)
    assert_close(ours, unpacked_step(WEIGHTED, weighting))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("padding_free", [False, True])
def test_a_collators_weights_are_applied(tmp_path, kind, padding_free):
    trainer = make(
        kind, tmp_path, WEIGHTED, max_steps=1, per_device_train_batch_size=5, gradient_accumulation_steps=3
    )
    train.use_collator(trainer, fast.SFTCollator(0, padding_free=padding_free, weighting="example"))
    loss = trainer.train().training_loss
    ours = {"weights": trainer.model.state_dict(), "loss": loss, "eval_loss": trainer.evaluate()["eval_loss"]}
    assert_close(ours, unpacked_step(WEIGHTED, "example"))


def test_weights_reach_a_loss_of_the_users_own(tmp_path):
    trainer, seen = (
        make("Trainer", tmp_path, [row | {"example_weight": 2.0} for row in examples()], max_steps=1),
        [],
    )

    def compute_loss(model, inputs, **options):
        seen.extend(inputs.pop("loss_weights")[inputs["labels"] != -100].tolist())
        return model(**inputs).loss

    trainer.compute_loss = lambda model, inputs, **options: model(**inputs).loss
    with pytest.raises(OptionError, match="your own compute_loss never names them"):
        train.use_packing(trainer, 16)
    trainer.compute_loss = compute_loss
    train.use_packing(trainer, 16).train()
    assert set(seen) == {2.0}


def test_a_loss_function_that_cannot_see_the_weights_is_refused(tmp_path):
    trainer = make(
        "Trainer", tmp_path, WEIGHTED, parts={"compute_loss_func": lambda *arguments, **options: 0}
    )
    with pytest.raises(OptionError, match="compute_loss_func cannot see the loss_weights"):
        train.use_packing(trainer, 16)


@pytest.mark.parametrize(
    "call",
    [
        lambda trainer: train.use_packing(trainer, 16, eval_packing=False),
        lambda trainer: train.use_collator(trainer, fast.SFTCollator(0)),
    ],
)
def test_the_label_that_nothing_predicts_is_not_counted(tmp_path, call):
    rows = [{"input_ids": row["input_ids"], "labels": row["input_ids"]} for row in examples()]
    size = 15 if call(make("Trainer", tmp_path)).batchspec_feed is None else 8
    held_out = datasets.Dataset.from_list(rows)
    trainer = call(
        make(
            "Trainer",
            tmp_path,
            rows,
            without_dropout(),
            held_out,
            max_steps=1,
            per_device_train_batch_size=size,
        )
    )
    expected = mean_loss(without_dropout(), rows).item()
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, rel=1e-5)
    assert trainer.train().training_loss == pytest.approx(expected, rel=1e-5)


def without_dropout():
    return tiny("gpt2", attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)


def test_label_smoothing_keeps_the_scale_of_shifted_labels(tmp_path):
    def first_loss(smoothing):
        trainer = make("Trainer", tmp_path, examples([17] * 4), max_steps=1, label_smoothing_factor=smoothing)
        train.use_decomposition(trainer, 16, min_length=4, max_length=4, next_token=True, divide_prompts=True)
        return trainer.train().training_loss

    assert first_loss(1e-6) == pytest.approx(first_loss(0), rel=1e-5)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("pad", [0, 7])
def test_the_balancing_loss_is_that_of_the_unpacked_batch(tmp_path, kind, pad):
    def first_loss(call):
        model = tiny("mixtral", num_local_experts=4, output_router_logits=True, router_aux_loss_coef=1.0)
        coefficient = {"router_aux_loss_coef": 1.0} if kind == "SFTTrainer" else {}
        trainer = make(
            kind,
            tmp_path,
            examples([12, 2]),
            model,
            max_steps=1,
            per_device_train_batch_size=2,
            **coefficient,
        )
        return call(trainer).train().training_loss

    packed = first_loss(lambda trainer: train.use_packing(trainer, 12, pad_token_id=pad))
    assert packed == pytest.approx(
        first_loss(lambda trainer: train.use_collator(trainer, fast.SFTCollator(0))), rel=1e-5
    )


CALLS = {
    "packing": lambda trainer: train.use_packing(trainer, 16),
    "unpacked evaluation": lambda trainer: train.use_packing(trainer, 16, eval_packing=False),
    "decomposition": lambda trainer: train.use_decomposition(
        trainer, 16, min_length=2, max_length=16, divide_prompts=True
    ),
    "padding-free": lambda trainer: train.use_collator(trainer, fast.SFTCollator(0, padding_free=True)),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_metrics_and_predictions_see_each_example_once_and_in_order(tmp_path, kind, call):
    seen = []
    parts = {"compute_metrics": lambda result: seen.append(result) or {}}
    with_logits = {"loss_type": "nll"} if kind == "SFTTrainer" else {}
    trainer = call(make(kind, tmp_path, parts=parts, per_device_eval_batch_size=3, **with_logits))
    assert trainer.evaluate()["eval_loss"] == pytest.approx(mean_loss(llama(), HELD_OUT).item(), rel=1e-5)
    predicted = trainer.predict(datasets.Dataset.from_list(HELD_OUT))
    for result in (seen[0], predicted):
        assert len(result.predictions) == len(result.label_ids) == len(HELD_OUT)
        for row, logits, labels in zip(HELD_OUT, result.predictions, result.label_ids):
            alone = llama()(torch.tensor([row["input_ids"]])).logits[0].detach()
            np.testing.assert_allclose(logits[: len(alone)], alone, atol=1e-5)
            assert labels[1 : len(alone)].tolist() == row["labels"][1:]


def test_predictions_stay_within_the_bound(tmp_path):
    trainer = train.use_packing(make("Trainer", tmp_path), 8, overlong="cut")
    assert trainer.predict(datasets.Dataset.from_list(HELD_OUT)).predictions.shape[:2] == (7, 8)


def test_accelerate_does_not_divide_by_the_accumulation_again(tmp_path):
    trainer = make(
        "Trainer", tmp_path, max_steps=1, per_device_train_batch_size=4, gradient_accumulation_steps=2
    )
    trainer.accelerator.gradient_accumulation_steps = 2  # As transformers 5.5 leaves it.
    assert train.use_packing(trainer, 32).accelerator.gradient_accumulation_steps == 1
