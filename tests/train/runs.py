"""Small runs of the real trainers."""

from pathlib import Path

import datasets
import numpy as np
import torch
import transformers
import trl

from batchspec import train
from tests.models import byte_tokenizer, llama
from tests.train.families import tiny

LENGTHS = [12, 4, 9, 7, 16, 10, 6, 5, 11, 8, 8, 13, 3, 14, 2]  # They fill eight rows of 16.


def examples(lengths=LENGTHS, seed=0):
    random = np.random.default_rng(seed)
    ids = [random.integers(0, 256, n).tolist() for n in lengths]
    return [{"input_ids": own, "labels": [-100] * (len(own) // 2) + own[len(own) // 2 :]} for own in ids]


HELD_OUT = examples([9, 3, 15, 2, 8, 12, 7], seed=1)
WEIGHTED = [row | {"example_weight": number % 4 / 2} for number, row in enumerate(examples())]


def mean_loss(model, rows, weighting="token"):
    """The weighted mean over all targets, or over all examples, with each example run alone."""
    total = weights = 0
    for row in rows:
        weight = row.get("example_weight", 1)
        if weighting == "token":
            weight *= sum(label != -100 for label in row["labels"][1:])
        total += weight * model(torch.tensor([row["input_ids"]]), labels=torch.tensor([row["labels"]])).loss
        weights += weight
    return total / weights


def unpacked_step(rows, weighting="token"):
    """What `one_step` must give."""
    model = llama()
    (loss := mean_loss(model, rows, weighting)).backward()
    torch.optim.SGD(model.parameters(), lr=1.0).step()
    held_out = mean_loss(model, HELD_OUT, weighting)
    return {"weights": model.state_dict(), "loss": loss.item(), "eval_loss": held_out.item()}


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-5)


def make(kind, folder, rows=None, model=None, held_out=None, parts=None, **settings):
    """A trainer. `rows` is a list or a data set, and `parts` are further arguments of the trainer itself."""
    rows = examples() if rows is None else rows
    common = {"use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    common |= {
        "optim": "sgd",
        "learning_rate": 1.0,
        "max_grad_norm": 0,
        "lr_scheduler_type": "constant",
        "logging_steps": 1,
    }
    if kind == "SFTTrainer":
        args = trl.SFTConfig(
            folder, **{**common, "max_length": None, "gradient_checkpointing": False, **settings}
        )
    else:
        args = transformers.TrainingArguments(folder, **{**common, **settings})
    trainer = getattr(trl if kind == "SFTTrainer" else transformers, kind)(
        model or llama(),
        args,
        train_dataset=datasets.Dataset.from_list(rows) if isinstance(rows, list) else rows,
        eval_dataset=datasets.Dataset.from_list(HELD_OUT) if held_out is None else held_out,
        processing_class=byte_tokenizer(),
        **(parts or {}),
    )
    trainer.accelerator.gradient_accumulation_steps = (
        1  # transformers 5.5.0 divides the gradient by it twice.
    )
    return trainer


def one_step(kind, folder, rows, accumulation, eval_packing=None, data=None, weighting=None):
    """One optimizer step over all the examples: the weights after it, its loss, and the evaluation's."""
    settings = {"per_device_train_batch_size": rows, "gradient_accumulation_steps": accumulation}
    trainer = train.use_packing(
        make(kind, folder, data, max_steps=1, per_device_eval_batch_size=1, **settings),
        16,
        eval_packing=eval_packing,
        weighting=weighting,
    )
    loss = trainer.train().training_loss
    return {"weights": trainer.model.state_dict(), "loss": loss, "eval_loss": trainer.evaluate()["eval_loss"]}


def resumed(kind, folder, method):
    """The weights after two epochs, straight through and from a checkpoint in the middle of the second."""

    def build():
        settings = {"num_train_epochs": 2, "learning_rate": 0.1, "save_strategy": "steps", "save_steps": 1}
        trainer = make(
            kind,
            folder,
            examples(LENGTHS * 2),
            per_device_train_batch_size=1,
            gradient_accumulation_steps=2,
            **settings,
        )
        if method == "packing":
            return train.use_packing(trainer, 16)
        return train.use_decomposition(
            trainer, 32, min_length=2, max_length=8, next_token=True, divide_prompts=True
        )

    whole, again = build(), build()
    steps = whole.train().global_step
    assert steps // 2 < steps * 3 // 4 < steps
    again.train(str(Path(folder, f"checkpoint-{steps * 3 // 4}")))
    return whole.model.state_dict(), again.model.state_dict()


def losses(folder, attention, family="mistral", **settings):
    """Every loss of a whole run with TRL's defaults, gradient checkpointing among them."""
    settings = {
        "gradient_checkpointing": True,
        "per_device_train_batch_size": 2,
        "learning_rate": 0.1,
    } | settings
    rows = examples(LENGTHS * 3)
    trainer = make(
        "SFTTrainer", folder, rows, tiny(family), num_train_epochs=2, eval_strategy="epoch", **settings
    )
    train.use_packing(trainer, 32, attention=attention).train()
    assert trainer.model.config._attn_implementation.startswith("batchspec") == (attention == "auto")
    return [log[key] for log in trainer.state.log_history for key in ("loss", "eval_loss") if key in log]


SOURCES = {
    name: [{"input_ids": [lowest + token % 99 for token in row["input_ids"]]} for row in examples(lengths)]
    for name, lowest, lengths in (("a", 1, LENGTHS), ("b", 100, LENGTHS[:5]))
}
MIXED = [row | {"source": name} for name, rows in SOURCES.items() for row in rows]
STAGES = [(0, {"a": 3, "b": 1}), (3, {"b": 1})]


def mixed_run(folder, rows, checkpoint=None, weights=STAGES):
    """The weights after six steps of a staged mixture."""
    settings = {"max_steps": 6, "learning_rate": 0.1, "save_strategy": "steps", "save_steps": 1}
    trainer = make("Trainer", folder, MIXED, per_device_train_batch_size=rows, **settings)
    train.use_packing(trainer, 16, weights=weights).train(checkpoint and str(checkpoint))
    return trainer.model.state_dict()


def recording(trainer):
    """The list to which each micro-batch that reaches the trainer's step is added."""
    seen, step = [], trainer.training_step

    def training_step(model, inputs, *arguments, **options):
        seen.append(dict(inputs))
        return step(model, inputs, *arguments, **options)

    trainer.training_step = training_step
    return seen


STORED_RUNS = {
    "packing": lambda trainer: train.use_packing(trainer, 16),
    "balanced": lambda trainer: train.use_packing(trainer, 16, balanced=True),
    "mixture": lambda trainer: train.use_packing(trainer, 16, weights=STAGES),
    "decomposition": lambda trainer: train.use_decomposition(trainer, 16, min_length=2, max_length=8),
}


def stored_run(folder, name):
    """A run of which tests/compatibility keeps checkpoints. Its packed rows do not fill their last step."""
    rows = {"mixture": MIXED, "decomposition": SOURCES["a"]}.get(name, examples())
    length = {"max_steps": 6} if name == "mixture" else {"num_train_epochs": 2}
    size = {} if name == "decomposition" else {"per_device_train_batch_size": 3}
    settings = {"learning_rate": 0.1, "save_strategy": "steps", "save_steps": 1, **length, **size}
    return STORED_RUNS[name](make("Trainer", folder, rows, **settings))
