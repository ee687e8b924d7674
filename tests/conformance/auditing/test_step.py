"""audit_step on real trainers, and on trainers with one fault between the batch and the gradient."""

import copy
import json
import random

import datasets
import numpy as np
import pytest
import torch
import transformers as tf
from torch.nn.functional import cross_entropy

from batchspec import fast, train
from batchspec.conformance import audit_step
from batchspec.conformance.stepping import documents
from batchspec.spec import InputError, OptionError
from tests.helpers import run_ranks
from tests.models import byte_tokenizer, llama, needs_newest
from tests.train.families import hybrid, tiny

X = -100


def examples(count=24, weighted=False):
    generator, made = random.Random(0), []
    for number in range(count):
        ids = [generator.randrange(3, 250) for _ in range(generator.randint(4, 30))]
        prompt = len(ids) // 3
        made.append({"input_ids": ids, "labels": [X] * prompt + ids[prompt:]})
        made[-1] |= {"example_weight": 1.0 + number % 3} if weighted else {}
    return made


PADDED, FLAT = fast.SFTCollator(0), fast.SFTCollator(0, padding_free=True)


@pytest.fixture
def trainer(tmp_path):
    def make(kind=tf.Trainer, collator=PADDED, model=None, data=None, **options):
        options = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2} | options
        options.setdefault("remove_unused_columns", False)
        arguments = tf.TrainingArguments(tmp_path, use_cpu=True, report_to=[], save_strategy="no", **options)
        data = datasets.Dataset.from_list(data or examples())
        return kind(model or llama(), arguments, train_dataset=data, data_collator=collator)

    return make


def with_loss(reduce, shift=1, change=dict):
    """A trainer whose loss is `reduce(each place's loss, whether it is a target, the step's targets, batch)`."""

    class Own(tf.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            inputs = change(inputs)
            logits = model(
                **{key: own for key, own in inputs.items() if key not in ("labels", "loss_weights")}
            ).logits
            labels = inputs["labels"][:, shift:]
            losses = cross_entropy(logits[:, : labels.shape[1]].transpose(1, 2), labels, reduction="none")
            return reduce(losses, labels != X, num_items_in_batch, inputs)

    return Own


def mean(losses, targets, count, batch):
    return losses.sum() / count


def without(*keys):
    return lambda batch: {key: value for key, value in batch.items() if key not in keys}


class Clearing(tf.Trainer):
    def training_step(self, model, *arguments):
        model.zero_grad()
        return super().training_step(model, *arguments)


def shifting(some):
    batch = PADDED(some)
    return batch | {"labels": torch.nn.functional.pad(batch["labels"][:, 1:], (0, 1), value=X)}


def positions_alone(some):
    return {key: FLAT(some)[key] for key in ("input_ids", "labels", "position_ids", "use_cache")}


def first_labels_kept(some):
    batch = FLAT(some)
    return batch | {"labels": torch.where(batch["position_ids"] == 0, batch["input_ids"], batch["labels"])}


FAULTS = {
    "a mean of means": (
        "micro-batches' means",
        {"kind": with_loss(lambda own, targets, *_: own.sum() / targets.sum() / 2)},
    ),
    "a mean of rows": (
        "rows' means",
        {"kind": with_loss(lambda own, targets, *_: (own.sum(1) / targets.sum(1)).mean() / 2)},
    ),
    "divided twice": ("not divided by the number", {"kind": with_loss(lambda *given: mean(*given) / 2)}),
    "padding in the denominator": (
        "a denominator of its own",
        {"kind": with_loss(lambda own, *_: own.mean() / 2)},
    ),
    "lost positions": (
        "see each other",
        {"kind": with_loss(mean, change=without("position_ids")), "collator": FLAT},
    ),
    "a mask of ones": (
        "a mask of only 0 and 1",
        {
            "collator": lambda some: (
                (batch := FLAT(some)) | {"attention_mask": torch.ones_like(batch["input_ids"])}
            )
        },
    ),
    "joined by the collator": (
        "joined with no boundary",
        {"collator": lambda some: {key: FLAT(some)[key] for key in ("input_ids", "labels")}},
    ),
    "crossing labels": ("a target crosses", {"collator": first_labels_kept}),
    "no shift": ("predict itself", {"kind": with_loss(mean, shift=0)}),
    "two shifts": ("shifted twice", {"collator": shifting}),
    "prompts": (
        "give no target are trained",
        {"kind": with_loss(mean, change=lambda own: own | {"labels": own["input_ids"]})},
    ),
    "the last row": (
        "get no gradient",
        {"kind": with_loss(lambda own, _, count, batch: own[:-1].sum() / count)},
    ),
    "weights": ("ignores the batches' weights", {"data": examples(weighted=True)}),
    "weights twice": (
        "or changes them",
        {
            "data": examples(weighted=True),
            "kind": with_loss(
                lambda own, _, count, batch: (own * batch["loss_weights"][:, 1:] ** 2).sum() / count
            ),
        },
    ),
    "cleared gradients": ("does not reach the weights", {"kind": Clearing}),
    "a NaN": ("not finite", {"kind": with_loss(lambda *given: mean(*given) * float("nan"))}),
    "looks ahead": (
        "otherwise than alone",
        {
            "kind": with_loss(
                mean,
                change=lambda own: own | {"attention_mask": torch.zeros(3, 1, *[own["labels"].shape[1]] * 2)},
            )
        },
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named_by_its_cause(name, trainer):
    words, options = FAULTS[name]
    found = audit_step(trainer(**options))
    assert (found.verdict, [words in finding.message for finding in found.findings]) == ("failed", [True]), (
        found
    )


OTHER_LOSSES = {
    "focal": lambda own, _, count, batch: (own * (1 - (-own).exp()) ** 2).sum() / count,
    "scaled by the probability": lambda own, _, count, batch: (own * (-own).exp().detach()).sum() / count,
    "squared": lambda *given: mean(*given) ** 2,
    "ranking": lambda own, *_: torch.nn.functional.logsigmoid(own[0].sum() - own[1].sum()),
}


@pytest.mark.parametrize("name", OTHER_LOSSES)
def test_another_loss_is_not_judged(name, trainer):
    found = audit_step(trainer(with_loss(OTHER_LOSSES[name])))
    assert (found.verdict, found.ok, found.findings) == ("not judged", False, [])
    assert str(found).startswith("Not judged: the loss is no plain cross-entropy")


def test_a_further_term_and_what_cannot_be_read_are_not_judged(trainer):
    model = llama()
    decayed = with_loss(lambda *given: mean(*given) + 0.01 * model.lm_head.weight.square().sum())
    assert "a further term" in audit_step(trainer(decayed, model=model)).obstacle
    assert "cannot be decoded" in audit_step(trainer(collator=lambda some: {"text": ["a"]})).obstacle
    assert "raised ZeroDivisionError" in audit_step(trainer(with_loss(lambda *_: 1 / 0))).obstacle
    classifier = tf.LlamaForSequenceClassification(model.config)
    assert "no causal language model" in audit_step(trainer(model=classifier)).obstacle
    with pytest.raises(InputError, match="trainer is a list"):
        audit_step([])
    with pytest.raises(OptionError, match="step=-9"):
        audit_step(trainer(), step=-9)


def weighted(losses, targets, count, batch):
    return (losses * batch["loss_weights"][:, 1:]).sum() / batch["loss_weights"].sum()


RIGHT = {
    "padded": dict,
    "flat": lambda: {"collator": FLAT},
    "dropout": lambda: {"model": tiny("gpt2"), "gradient_accumulation_steps": 1},
    "smoothed": lambda: {"label_smoothing_factor": 0.1},
    "checkpointed": lambda: {"gradient_checkpointing": True, "collator": FLAT},
    "mixed precision": lambda: {"bf16": True, "collator": FLAT},
    "bfloat16": lambda: {"model": llama().bfloat16(), "collator": FLAT},
    "labels that come shifted": lambda: {
        "collator": shifting,
        "kind": with_loss(lambda own, targets, *_: own.sum() / targets.sum(), 0),
        "gradient_accumulation_steps": 1,
    },
    "weights": lambda: {
        "data": examples(weighted=True),
        "kind": with_loss(weighted),
        "gradient_accumulation_steps": 1,
    },
    "experts": lambda: {"model": tiny("qwen3_moe", output_router_logits=True)},
    "workers": lambda: {"dataloader_num_workers": 1},
}


@needs_newest
@pytest.mark.parametrize("name", RIGHT)
def test_a_right_step_passes(name, trainer):
    found = audit_step(trainer(**RIGHT[name]()))
    assert found.ok, found
    assert found.gradient_error < (0.05 if "bf" in name or "precision" in name else 1e-5)


def test_half_precision_does_not_hide_a_fault(trainer):
    for name in ("a mean of rows", "lost positions", "divided twice"):
        words, options = FAULTS[name]
        assert words in str(audit_step(trainer(model=llama().bfloat16(), **options)))


def test_a_hybrid_leaks_until_batchspec_packs_it(trainer):
    [finding] = audit_step(trainer(collator=positions_alone, model=hybrid("lfm2"))).findings
    assert finding.kind == "leak"
    assert "faintly" in str(audit_step(trainer(collator=positions_alone, model=hybrid("lfm2").bfloat16())))
    packing = trainer(model=hybrid("lfm2"), collator=None)
    train.use_packing(packing, 64)
    assert audit_step(packing).ok


def test_trees_and_the_short_last_step(trainer):
    first, *others = examples(14)
    chats = [{key: first[key] + own[key] for key in own} | {"prefix_group": 1} for own in others]
    for data in (chats, examples(23)):
        packing = trainer(data=data, collator=None, per_device_train_batch_size=2)
        train.use_packing(packing, 64)
        assert ("tree_ids" in next(iter(packing.get_train_dataloader()))) == (data is chats)
        for step in (0, -1):
            assert (found := audit_step(packing, step=step)).ok, found
    by_the_setting = with_loss(lambda own, targets, *_: own.sum() / targets.sum() / 2)
    same_lengths = [{"input_ids": own["input_ids"][:4]} for own in examples(9)]
    verdicts = [audit_step(trainer(by_the_setting, data=same_lengths), step=step).verdict for step in (0, -1)]
    assert verdicts == ["passed", "failed"]


def test_logits_in_parts_give_the_same_gradient(trainer, monkeypatch):
    monkeypatch.setattr(documents, "_MOST_LOGITS", 300 * 7)
    assert audit_step(trainer(model=tiny("gemma2", final_logit_softcapping=1.0))).gradient_error < 1e-5


@pytest.mark.parametrize(
    "call",
    [
        lambda trainer: None,
        lambda trainer: train.use_packing(trainer, 64),
        lambda trainer: train.use_collator(trainer, fast.SFTCollator(0, max_length=64)),
    ],
)
def test_training_goes_on_as_if_nothing_had_happened(call, tmp_path):
    trl = pytest.importorskip("trl")

    def run(audited):
        options = {"use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no", "logging_steps": 1}
        config = trl.SFTConfig(
            tmp_path,
            max_steps=2,
            max_length=None,
            gradient_accumulation_steps=2,
            per_device_train_batch_size=2,
            disable_tqdm=True,
            **options,
        )
        model = llama(attention_dropout=0.3)
        own = trl.SFTTrainer(
            model,
            config,
            train_dataset=datasets.Dataset.from_list(examples()),
            processing_class=byte_tokenizer(),
        )
        call(own)
        if audited:
            model.lm_head.weight.grad = gradient = torch.ones_like(model.lm_head.weight)
            states = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
            ledger = copy.deepcopy(getattr(own.data_collator, "ledger", None))
            assert (found := audit_step(own)).ok, found
            assert (
                random.getstate(),
                np.random.get_state()[1].tolist(),
                torch.get_rng_state().tolist(),
            ) == states
            assert model.lm_head.weight.grad is gradient
            assert (gradient == 1).all()
            assert (model.training, model.is_gradient_checkpointing) == (False, False)
            assert getattr(own.data_collator, "ledger", None) == ledger
        own.train()
        return own.state.log_history[:2], [weight.tolist() for weight in model.parameters()]

    assert run(True) == run(False)


RANK = """
import json, sys, datasets, transformers as tf
from batchspec.conformance import audit_step
from batchspec.fast.core.exiting import pause_at_exit
from tests.conformance.auditing.test_step import PADDED, examples, llama
pause_at_exit()
found = []
for across in (True, False):
    options = {"use_cpu": True, "per_device_train_batch_size": 2, "average_tokens_across_devices": across}
    arguments = tf.TrainingArguments(sys.argv[1], gradient_accumulation_steps=2, **options)
    data = datasets.Dataset.from_list(examples())
    audit = audit_step(tf.Trainer(llama(), arguments, train_dataset=data, data_collator=PADDED))
    found.append([audit.verdict, audit.batches, [own.message for own in audit.findings]])
json.dump(found, open(f"{sys.argv[1]}/{arguments.process_index}.json", "w"))
"""


def test_on_two_ranks(tmp_path):
    (tmp_path / "rank.py").write_text(RANK)
    run_ranks(2, tmp_path / "rank.py", tmp_path)
    for rank in range(2):
        assert json.loads((tmp_path / f"{rank}.json").read_text()) == [
            ["passed", 4, []],
            ["failed", 4, ["the loss is a mean of the ranks' means"]],
        ]
