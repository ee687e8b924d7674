"""TRL's trainers give their stock losses. As a module, this is one of two gloo ranks."""

import importlib
import math
import sys
from pathlib import Path

import datasets
import peft
import pytest
import torch
import transformers
import trl

from batchspec import fast, train
from batchspec.fast.core.exiting import pause_at_exit
from batchspec.spec import BatchSpecWarning, OptionError
from tests.helpers import run_ranks, warnings_of
from tests.models import byte_tokenizer
from tests.train.families import tiny

EXPERIMENTAL = {"ORPO": "orpo", "CPO": "cpo", "OnlineDPO": "online_dpo"}
TRAINERS = ["DPO", "KTO", "Reward", "GRPO"]
PROMPTS = [f"Question {number}: {'why? ' * number}" for number in range(8)]
COMMON = {"use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
COMMON |= {
    "max_steps": 3,
    "logging_steps": 1,
    "optim": "sgd",
    "learning_rate": 0.05,
    "gradient_checkpointing": True,
}


def rows_for(name):
    if name == "KTO":
        return [
            {"prompt": prompt, "completion": "So. " * (n % 3 + 1), "label": n % 2 == 0}
            for n, prompt in enumerate(PROMPTS)
        ]
    if name in ("GRPO", "OnlineDPO"):
        return [{"prompt": prompt} for prompt in PROMPTS]
    return [
        {"prompt": prompt, "chosen": "Because.", "rejected": "Be" + "e" * n}
        for n, prompt in enumerate(PROMPTS)
    ]


def reward(completion_ids, **others):
    return [float(sum(ids) % 7) for ids in completion_ids]


def build(name, folder, lora=False, family="mistral", has_reference=True, **settings):
    tokenizer, parts = byte_tokenizer(), {}
    ids = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
    model = tiny(family, **ids)
    settings = {"per_device_train_batch_size": 2} | COMMON | settings
    if name == "Reward":
        model = tiny(family, auto=transformers.AutoModelForSequenceClassification, num_labels=1, **ids)
    elif name == "GRPO":
        generation = {"eos_token_id": list(range(0, 300, 6))}  # So that the answers differ in length.
        settings = {
            "num_generations": 4,
            "max_completion_length": 8,
            "gradient_accumulation_steps": 2,
            "generation_kwargs": generation,
        } | settings
        settings["per_device_train_batch_size"] = 4
        parts["reward_funcs"] = reward
    elif name == "OnlineDPO":
        tokenizer.padding_side = "left"
        settings |= {"max_new_tokens": 8}
        model.get_output_embeddings().weight.data[tokenizer.eos_token_id] *= (
            8  # So that some answers end early.
        )
        parts = {"reward_funcs": lambda completions, **_: [float(len(text)) for text in completions]}
        parts["ref_model"] = tiny(family, initializer_range=0.05, **ids)
    elif has_reference and not lora and name not in EXPERIMENTAL:
        parts["ref_model"] = tiny(family, initializer_range=0.05, **ids)
    if lora:
        task = "SEQ_CLS" if name == "Reward" else "CAUSAL_LM"
        parts["peft_config"] = peft.LoraConfig(task_type=task, init_lora_weights=False)
    source = (
        importlib.import_module(f"trl.experimental.{EXPERIMENTAL[name]}") if name in EXPERIMENTAL else trl
    )
    args, dataset = (
        getattr(source, f"{name}Config")(folder, **settings),
        datasets.Dataset.from_list(rows_for(name)),
    )
    torch.manual_seed(0)
    return getattr(source, f"{name}Trainer")(
        model=model, args=args, train_dataset=dataset, processing_class=tokenizer, **parts
    )


def run(trainer):
    trainer.train()
    logs = [log for log in trainer.state.log_history if "loss" in log]
    assert len(logs) >= 3
    assert all(log["grad_norm"] > 0 for log in logs)
    return [[log["loss"], log["grad_norm"]] for log in logs], trainer.model.state_dict()


def both(name, folder, **settings):
    stock = run(build(name, folder, **settings))
    trainer = train.use_sharing(build(name, folder, **settings))
    return run(trainer), stock, trainer.state.log_history[-1]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("name", TRAINERS)
def test_the_losses_are_the_stock_trainers(tmp_path, name, lora):
    ours, stock, log = both(name, tmp_path, lora=lora)
    assert_same(ours, stock)
    assert log["batchspec/positions"] > log["batchspec/tokens"] > log["batchspec/tokens_computed"] > 0


def test_the_reference_model_shares_and_a_collator_fits_beside_it(tmp_path):
    trainer = train.use_sharing(build("DPO", tmp_path, max_length=None))
    train.use_collator(trainer, fast.PreferenceCollator(0))
    rows = []
    trainer.ref_model.get_input_embeddings().register_forward_hook(
        lambda module, ids, output: rows.append(len(output))
    )
    assert_same(run(trainer), run(build("DPO", tmp_path, max_length=None)))
    assert rows == [1, 1, 1]


def prompts_in_each_micro_batch(trainer):
    counts, stock = [], trainer.compute_loss

    def compute_loss(model, inputs, **options):
        counts.append(len(inputs["prompt_ids"].unique(dim=0)))
        return stock(model, inputs, **options)

    trainer.compute_loss = compute_loss
    trainer.train()
    return counts


def test_a_batch_of_one_rollout_is_named(tmp_path):
    trainer = build("GRPO", tmp_path)
    trainer.args.per_device_train_batch_size = 1
    with pytest.warns(BatchSpecWarning, match="no two rollouts meet"):
        train.use_sharing(trainer)


def test_a_prompts_rollouts_stay_together(tmp_path):
    assert max(prompts_in_each_micro_batch(build("GRPO", tmp_path))) == 2
    assert max(prompts_in_each_micro_batch(train.use_sharing(build("GRPO", tmp_path)))) == 1


@pytest.mark.parametrize(
    "settings",
    [
        {"loss_type": "grpo", "steps_per_generation": 4, "num_iterations": 2, "max_steps": 4},
        {"loss_type": "dr_grpo", "steps_per_generation": 2, "gradient_accumulation_steps": 3, "max_steps": 5},
        {"loss_type": "bnpo"},
        {"top_entropy_quantile": 0.5},
    ],
)
def test_regrouping_never_changes_a_gradient(tmp_path, settings):
    results = []
    notices = warnings_of(lambda: results.extend(both("GRPO", tmp_path, **settings)))
    assert_same(*results[:2])
    assert ["stay shuffled" in notice for notice in notices] == (
        [] if "steps_per_generation" in settings else [True]
    )


@pytest.mark.parametrize(("name", "loss"), [("DPO", math.log(2)), ("KTO", 0.5)])
def test_precomputed_references_are_computed_as_the_policy_is(tmp_path, name, loss):
    settings = {
        "bf16": True,
        "precompute_ref_log_probs": True,
        "max_steps": 1,
        "per_device_train_batch_size": 8,
    }
    trainer = train.use_sharing(build(name, tmp_path, has_reference=False, **settings))
    assert trainer.train().training_loss == pytest.approx(loss, abs=1e-5)


@pytest.mark.parametrize("name", ["ORPO", "CPO", "OnlineDPO"])
def test_the_logged_figures_are_the_stock_trainers_or_are_named(tmp_path, name):
    def first_log(trainer):
        trainer.train()
        return trainer.state.log_history[0]

    stock, trainer = first_log(build(name, tmp_path, max_steps=1)), build(name, tmp_path, max_steps=1)
    [message] = warnings_of(lambda: train.use_sharing(trainer))
    ours = first_log(trainer)
    differing = {key for key, value in stock.items() if ours[key] != pytest.approx(value, rel=1e-3, abs=1e-5)}
    assert differing
    assert [key for key in differing if key not in message] == []


def test_a_refusal_leaves_the_trainer_as_it_was(tmp_path):
    trainer = build("DPO", tmp_path)
    trainer.ref_model = tiny("bloom")
    with pytest.raises(OptionError, match="BloomForCausalLM cannot share"):
        train.use_sharing(trainer)
    assert type(trainer) is trl.DPOTrainer
    assert not trainer.model.model._forward_pre_hooks


def test_two_ranks(tmp_path):
    run_ranks(2, "tests.train.sharing.test_trainers", tmp_path)
    for ours, stock, log in torch.load(tmp_path / "results.pt"):
        assert_same(ours, stock)
        assert log["batchspec/tokens"] > log["batchspec/tokens_computed"]


if __name__ == "__main__":
    found = [both(name, sys.argv[1]) for name in TRAINERS]
    if torch.distributed.get_rank() == 1:
        torch.save(found, Path(sys.argv[1], "results.pt"))
    torch.distributed.barrier()
    pause_at_exit()
