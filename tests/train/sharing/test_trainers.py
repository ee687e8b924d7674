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
from batchspec.spec import BatchSpecWarning, OptionError
from tests.helpers import run_ranks, warnings_of
from tests.models import byte_tokenizer
from tests.train.families import tiny

EXPERIMENTAL = {"ORPO": "orpo", "CPO": "cpo", "OnlineDPO": "online_dpo", "GKD": "gkd"}
TRAINERS = ["DPO", "KTO", "Reward", "GRPO"]
ROLLOUTS = ["GRPO", "RLOO"]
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
    if name == "GKD":
        turns = [{"user": prompt, "assistant": "So. " * (n % 3 + 1)} for n, prompt in enumerate(PROMPTS)]
        return [
            {"messages": [{"role": role, "content": text} for role, text in own.items()]} for own in turns
        ]
    if name in (*ROLLOUTS, "OnlineDPO", "Distillation"):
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
    elif name in ROLLOUTS:
        generation = {"eos_token_id": list(range(0, 300, 6))}  # So that the answers differ in length.
        settings = {
            "num_generations": 4,
            "beta": 0.0,
            "max_completion_length": 8,
            "gradient_accumulation_steps": 2,
            "generation_kwargs": generation,
        } | settings
        settings["per_device_train_batch_size"] = 4
        parts["reward_funcs"] = reward
    elif name in ("Distillation", "GKD"):
        settings["max_new_tokens" if name == "GKD" else "max_completion_length"] = 8
        parts["teacher_model"] = tiny(family, initializer_range=0.05, **ids)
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
    rows = rows_seen_by(trainer.ref_model)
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


@pytest.mark.parametrize("name", ROLLOUTS)
def test_a_prompts_rollouts_stay_together(tmp_path, name):
    assert max(prompts_in_each_micro_batch(build(name, tmp_path))) == 2
    assert max(prompts_in_each_micro_batch(train.use_sharing(build(name, tmp_path)))) == 1


@pytest.mark.parametrize("settings", [{}, {"steps_per_generation": 4, "num_iterations": 2, "max_steps": 4}])
def test_rloo_has_the_stock_trainers_losses(tmp_path, settings):
    assert_same(*both("RLOO", tmp_path, **settings)[:2])


def rows_seen_by(model):
    """The number of rows in each batch that reaches the model's layers."""
    rows = []
    model.get_input_embeddings().register_forward_hook(lambda module, ids, output: rows.append(len(output)))
    return rows


@pytest.mark.parametrize(
    ("name", "settings"), [("Distillation", {}), ("GKD", {"lmbda": 0.0}), ("GKD", {"lmbda": 1.0})]
)
def test_the_teacher_shares(tmp_path, name, settings):
    stock = run(build(name, tmp_path, **settings))
    trainer = train.use_sharing(build(name, tmp_path, **settings))
    rows = rows_seen_by(getattr(trainer, "teacher_model", None) or trainer.teacher_models[None])
    assert_same(run(trainer), stock)
    assert rows == [1, 1, 1]


def test_each_of_several_teachers_shares(tmp_path):
    def build_with_two():
        teachers = {
            name: tiny("mistral", initializer_range=spread) for name, spread in (("a", 0.05), ("b", 0.1))
        }
        rows = [{"prompt": prompt, "teacher_id": "ab"[n % 2]} for n, prompt in enumerate(PROMPTS)]
        args = trl.DistillationConfig(
            tmp_path, per_device_train_batch_size=8, max_completion_length=4, **COMMON
        )
        return trl.DistillationTrainer(
            tiny("mistral"),
            teacher_model=teachers,
            args=args,
            train_dataset=datasets.Dataset.from_list(rows),
            processing_class=byte_tokenizer(),
        )

    stock, trainer = run(build_with_two()), train.use_sharing(build_with_two())
    rows = list(map(rows_seen_by, trainer.teacher_models.values()))
    assert_same(run(trainer), stock)
    assert rows == [[1, 1, 1]] * 2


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
