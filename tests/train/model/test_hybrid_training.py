"""Sixty steps of a hybrid in the real trainers have the losses of the padded run."""

import datasets
import numpy as np
import pytest
import torch
import trl

from batchspec import fast, train
from tests.models import byte_tokenizer, needs_newest
from tests.train.families import HYBRIDS, hybrid
from tests.train.runs import examples, make
from tests.train.sharing.test_trainers import COMMON

pytestmark = needs_newest
SETTINGS = {"max_steps": 60, "optim": "adamw_torch", "learning_rate": 2e-3, "gradient_checkpointing": False}
FAMILIES = [
    pytest.param(name, marks=[] if name == "lfm2" else [pytest.mark.every_family]) for name in HYBRIDS
]


def losses(trainer):
    trainer.train()
    found = [log["loss"] for log in trainer.state.log_history if "loss" in log]
    assert len(found) == 60
    assert np.mean(found[-5:]) < 0.8 * found[0]
    return found


@pytest.mark.parametrize("family", FAMILIES)
def test_sft(tmp_path, family):
    """Each step has all the documents, so that the two runs take the same steps."""
    rows = examples([12, 4, 9, 2, 16, 3, 6, 5])
    stock = make("SFTTrainer", tmp_path, rows, hybrid(family), per_device_train_batch_size=8, **SETTINGS)
    ours = make("SFTTrainer", tmp_path, rows, hybrid(family), per_device_train_batch_size=2, **SETTINGS)
    assert losses(train.use_packing(ours, 32)) == pytest.approx(losses(stock), rel=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_dpo(tmp_path, family):
    pairs = [
        {"prompt": f"Is the number {n} even?", "chosen": " Yes.", "rejected": " No" + "!" * n}
        for n in range(4)
    ]

    def build():
        args = trl.DPOConfig(tmp_path, **COMMON | SETTINGS, per_device_train_batch_size=2)
        parts = {"train_dataset": datasets.Dataset.from_list(pairs), "processing_class": byte_tokenizer()}
        return trl.DPOTrainer(hybrid(family), hybrid(family), args, **parts)

    assert losses(train.use_sharing(build())) == pytest.approx(losses(build()), rel=1e-3)


@pytest.mark.parametrize("packs", [True, False])
@pytest.mark.parametrize("kind", ["Trainer", "SFTTrainer"])
def test_a_micro_batch_of_padding_adds_nothing_even_to_the_balancing_loss(tmp_path, kind, packs):
    model = hybrid("qwen3_next", output_router_logits=True, router_aux_loss_coef=0.1).train()
    trainer = make(kind, tmp_path, model=model, max_steps=1)
    train.use_packing(trainer, 16) if packs else train.use_collator(trainer, fast.SFTCollator(0))
    trainer.train()
    store, collator = fast.TokenStore.from_examples(examples()), fast.SFTCollator(0)
    batch = collator.gather_rows(store, [[], []]) if packs else collator.gather(store, [])
    loss = trainer.training_step(model, batch, torch.tensor(5))
    assert loss == 0
    assert all(weight.grad is None or not weight.grad.any() for weight in model.parameters())
