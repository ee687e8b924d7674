"""use_packing on a stream."""

import datasets
import pytest
import torch

from batchspec import train
from batchspec.spec import InputError, OptionError, StateError
from tests.train.runs import HELD_OUT, LENGTHS, assert_close, examples, make, unpacked_step


def stream(rows=None):
    return datasets.Dataset.from_list(rows or examples()).to_iterable_dataset()


class Opaque(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(examples())


@pytest.mark.parametrize(
    ("kind", "source"), [("Trainer", stream), ("SFTTrainer", stream), ("Trainer", Opaque)]
)
def test_a_step_and_an_evaluation_equal_the_unpacked(tmp_path, kind, source):
    settings = {"max_steps": 1, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 3}
    trainer = train.use_packing(
        make(kind, tmp_path, source(), None, stream(HELD_OUT), **settings), 16, window=4
    )
    loss = trainer.train().training_loss
    assert trainer.state.log_history[0]["batchspec/tokens_out"] == sum(LENGTHS)
    ours = {"weights": trainer.model.state_dict(), "loss": loss, "eval_loss": trainer.evaluate()["eval_loss"]}
    assert_close(ours, unpacked_step(examples()))


def streamed_run(folder, rows=None, checkpoint=None, size=2, **settings):
    """Seven steps, of which an epoch has five."""
    settings |= {"max_steps": 7, "learning_rate": 0.1, "save_strategy": "steps", "save_steps": 1}
    shuffled = stream(rows).shuffle(seed=3, buffer_size=5)
    trainer = train.use_packing(
        make("Trainer", folder, shuffled, per_device_train_batch_size=size, **settings), 16, window=5
    )
    assert trainer.train(checkpoint and str(checkpoint)).global_step == 7
    counts = [log["batchspec/tokens_out"] for log in trainer.state.log_history if "loss" in log]
    return {"weights": trainer.model.state_dict(), "counts": counts}


def test_it_resumes_at_every_step_and_only_on_the_same_stream(tmp_path):
    whole = streamed_run(tmp_path, dataloader_num_workers=2)
    assert sum(LENGTHS) in whole["counts"][:-1]
    for step in range(1, 7):
        again = streamed_run(tmp_path / "again", None, tmp_path / f"checkpoint-{step}")
        torch.testing.assert_close(again, whole, atol=0, rtol=0)
    with pytest.raises(StateError, match="not those that the state was saved after"):
        streamed_run(tmp_path / "other", examples(seed=1), tmp_path / "checkpoint-2")


def test_examples_with_no_target_are_dropped_and_counted_on_request(tmp_path):
    rows = [*examples(), {"input_ids": [1, 2, 3], "labels": [-100] * 3}]
    trainer = make("Trainer", tmp_path, stream(rows), max_steps=1)
    train.use_packing(trainer, 16, untrainable="drop").train()
    assert trainer.state.log_history[0]["batchspec/dropped_untrainable"] == 3


@pytest.mark.parametrize(
    ("max_length", "options", "error", "words"),
    [
        (8, {}, OptionError, "would cut"),
        (8, {"overlong": "error"}, InputError, "its window of the stream"),
        (16, {"balanced": True}, OptionError, "does not go with a stream"),
    ],
)
def test_refusals_come_at_the_call(tmp_path, max_length, options, error, words):
    with pytest.raises(error, match=words):
        train.use_packing(make("Trainer", tmp_path, stream(), max_steps=1), max_length, **options)
