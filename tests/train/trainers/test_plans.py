"""Trainers on stored plans, and on packed tails."""

from pathlib import Path

import pytest

from batchspec import data, train
from tests.fast.sampling.test_stored_plans import forbid_whole_reads, make_store
from tests.models import llama
from tests.train.runs import SOURCES, assert_close, examples, make, mean_loss, recording

UNTRAINABLE = {"input_ids": [7, 7, 7], "labels": [-100] * 3}
CALLS = {
    "packing": lambda trainer: train.use_packing(trainer, 16, untrainable="drop", overlong="error"),
    "mixture": lambda trainer: train.use_packing(trainer, 16, weights={"a": 1, "b": 1}, shard_window=1),
    "decomposition": lambda trainer: train.use_decomposition(
        trainer, 16, min_length=4, max_length=8, tails="pack", divide_prompts=True
    ),
}


@pytest.mark.parametrize("call", list(CALLS))
def test_a_second_launch_reads_no_store_whole_and_its_steps_are_located(call, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, rows in (SOURCES if call == "mixture" else {"a": [UNTRAINABLE, *examples()]}).items():
        make_store(cli, name, rows)

    def launch():
        stores = {name: data.read(name) for name in SOURCES} if call == "mixture" else data.read("a")
        size = {} if call == "decomposition" else {"per_device_train_batch_size": 1}
        return CALLS[call](
            make("Trainer", "run", stores, max_steps=3, save_strategy="steps", save_steps=1, **size)
        )

    launch().train()
    forbid_whole_reads(monkeypatch)
    seen = recording(trainer := launch())
    trainer.train("run/checkpoint-2")
    [batch] = seen
    first_row = [
        token
        for piece in data.locate(Path("run/checkpoint-1"), 2)
        if piece.row == 0
        for token in piece.tokens
    ]
    assert batch["input_ids"].flatten()[: len(first_row)].tolist() == first_row


@pytest.mark.parametrize("next_token", [False, True])
def test_a_step_of_tails_has_the_loss_of_its_documents_alone(tmp_path, next_token):
    rows = [{"input_ids": row["input_ids"], "labels": row["input_ids"]} for row in examples([5, 3, 4, 6, 2])]
    options = {"min_length": 8, "max_length": 8, "tails": "pack", "next_token": next_token}
    trainer = train.use_decomposition(
        make("Trainer", tmp_path, rows, max_steps=1), 16 if next_token else 24, **options
    )
    assert trainer.model.config._attn_implementation == "batchspec_sdpa"
    assert_close(trainer.train().training_loss, mean_loss(llama(), rows).item())
