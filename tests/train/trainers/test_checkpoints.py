import json
import shutil
from functools import partial

import pytest
import torch
import transformers

from batchspec import fast, train
from batchspec.spec import StateError
from tests.helpers import ROOT
from tests.train.families import tiny
from tests.train.runs import LENGTHS, STORED_RUNS, examples, make, recording, resumed, stored_run

SAMPLES = ROOT / "tests/compatibility/samples"


@pytest.mark.parametrize("kind", ["Trainer", "SFTTrainer"])
@pytest.mark.parametrize("method", ["packing", "decomposition"])
def test_resuming_in_the_second_epoch(tmp_path, kind, method):
    torch.testing.assert_close(*resumed(kind, tmp_path, method), atol=0, rtol=0)


def build(folder, rows=None, max_length=16, call=train.use_packing, **settings):
    settings = {"per_device_train_batch_size": 2, "learning_rate": 0.1, "num_train_epochs": 2} | settings
    return call(make("Trainer", folder, rows, save_strategy="steps", save_steps=1, **settings), max_length)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    trainer = build(folder)
    trainer.train()
    return folder, trainer.model.state_dict()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rows": examples(LENGTHS[1:])}, "number of examples"),
        ({"rows": examples(seed=5)}, "data set"),
        ({"max_length": 32}, "max_length: 16, and now 32"),
        ({"per_device_train_batch_size": 4}, "global batch, in rows: 2, and now 4"),
        ({"seed": 1}, "seed was 42, and is now 1"),
    ],
)
def test_another_run_is_refused_and_no_advice_repeats_data(run, tmp_path, changes, message):
    checkpoint = str(run[0] / "checkpoint-1")
    trainer = build(tmp_path, **changes)
    with pytest.raises(StateError, match=f"({message}).*Build the run as it was") as refusal:
        trainer.train(checkpoint)
    assert ("ignore_data_skip" in str(refusal.value)) == ("rows" in changes)
    assert trainer.state.global_step == 0
    assert build(tmp_path, ignore_data_skip=True, **changes).train(checkpoint).global_step > 1


def test_the_same_global_batch_may_be_divided_otherwise(run, tmp_path):
    trainer = build(tmp_path, per_device_train_batch_size=1, gradient_accumulation_steps=2)
    trainer.train(str(run[0] / "checkpoint-5"))
    torch.testing.assert_close(trainer.model.state_dict(), run[1], atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("stored", [None, "checkpoint-state-1.json", "checkpoint-state-2.json"])
def test_stored_checkpoints_resume(run, tmp_path, stored):
    """Those of the first release have no file of batchspec's."""
    checkpoint = shutil.copytree(run[0] / "checkpoint-5", tmp_path / "stored")
    (checkpoint / "batchspec_state.json").unlink()
    if stored is not None:
        shutil.copy(SAMPLES / stored, checkpoint / "batchspec_state.json")
    trainer = build(tmp_path)
    trainer.train(str(checkpoint))
    torch.testing.assert_close(trainer.model.state_dict(), run[1], atol=0, rtol=0)
    with pytest.raises(StateError, match="Build the run as it was"):
        build(tmp_path, per_device_train_batch_size=4).train(str(checkpoint))


@pytest.mark.parametrize("text", ["", "[]", json.dumps({"format": 3, "run": {}})])
def test_a_damaged_state_is_refused(run, tmp_path, text):
    checkpoint = shutil.copytree(run[0] / "checkpoint-5", tmp_path / "damaged")
    (checkpoint / "batchspec_state.json").write_text(text)
    with pytest.raises(StateError, match="damaged, or from a later release"):
        build(tmp_path).train(str(checkpoint))


def test_the_trainers_own_sampling_is_guarded_too(tmp_path):
    def call(trainer, max_length):
        return train.use_collator(trainer, fast.SFTCollator(0, max_length=max_length))

    whole, again = build(tmp_path, call=call), build(tmp_path, call=call)
    whole.train()
    again.train(str(tmp_path / "checkpoint-11"))
    torch.testing.assert_close(again.model.state_dict(), whole.model.state_dict(), atol=0, rtol=0)
    with pytest.raises(StateError, match="max_length"):
        build(tmp_path, max_length=8, call=call).train(str(tmp_path / "checkpoint-11"))


@pytest.mark.parametrize("name", STORED_RUNS)
def test_a_checkpoint_of_the_last_release_goes_on_with_the_rows_that_it_would_have_had(tmp_path, name):
    stored = json.loads((SAMPLES / "checkpoints-1.json").read_text())[name]
    later = stored.pop("later_batches")
    stored_run(tmp_path, name).train()
    for file, content in stored.items():
        (tmp_path / "checkpoint-1" / file).write_text(json.dumps(content))
    trainer = stored_run(tmp_path / "again", name)
    seen = recording(trainer)
    trainer.train(str(tmp_path / "checkpoint-1"))
    assert [batch["input_ids"].tolist() for batch in seen[: len(later)]] == later
    assert len(seen) == len(later) + (name in ("packing", "balanced"))  # The rows that it would have dropped.


def test_a_resumed_run_has_the_same_dropout_and_the_same_epochs_in_its_log(tmp_path):
    whole, again = (build(tmp_path, model=tiny("gpt2"), per_device_train_batch_size=3) for _ in range(2))
    whole.train()
    again.train(str(tmp_path / "checkpoint-4"))
    torch.testing.assert_close(again.model.state_dict(), whole.model.state_dict(), atol=0, rtol=0)
    epochs = [[log["epoch"] for log in run.state.log_history if "loss" in log] for run in (whole, again)]
    assert epochs[0] == epochs[1] == pytest.approx([step / 3 for step in range(1, 7)])


def test_new_data_that_the_steps_so_far_would_leave_untrained_is_refused(run, tmp_path):
    def resume(**settings):
        trainer = build(tmp_path, examples(seed=5), ignore_data_skip=True, **settings)
        return trainer.train(str(run[0] / "checkpoint-7")).global_step

    with pytest.raises(StateError, match="only 1 of the new data's 4 steps .* Set max_steps=11"):
        resume()
    assert resume(max_steps=11) == 11


def test_a_checkpoint_that_is_saved_after_the_run_holds_its_position(tmp_path):
    trainer = build(tmp_path, max_steps=3)
    trainer.train()
    trainer._save_checkpoint(trainer.model, None)
    assert (
        json.loads((tmp_path / "checkpoint-3/batchspec_state.json").read_text())["sampler"]["next_step"] == 3
    )
    assert len(list(trainer.get_train_dataloader())) == 4


@pytest.mark.parametrize(
    "loading", [{}, {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}]
)
def test_a_look_at_the_batches_does_not_move_the_run(run, tmp_path, loading):
    class Looks(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, train_dataloader, **others):
            next(iter(train_dataloader))

    trainer = build(tmp_path, parts={"callbacks": [Looks()]}, **loading)
    next(iter(trainer.get_train_dataloader()))
    trainer.train()
    torch.testing.assert_close(trainer.model.state_dict(), run[1], atol=0, rtol=0)


def test_a_second_run_that_is_killed_while_it_saves_leaves_no_checkpoint_that_resumes(run, tmp_path):
    folder = shutil.copytree(run[0], tmp_path / "both")
    second = build(folder, examples(seed=5))
    save_model = second.save_model

    def killed_at_the_third(*arguments, **options):
        if second.state.global_step == 3:
            raise KeyboardInterrupt
        save_model(*arguments, **options)

    second.save_model = killed_at_the_third
    with pytest.raises(KeyboardInterrupt):
        second.train()
    for ignores in (False, True):
        with pytest.raises(StateError, match="checkpoint-3 is unfinished.*last whole one, .*checkpoint-2"):
            build(folder, examples(seed=5), ignore_data_skip=ignores).train(str(folder / "checkpoint-3"))
    assert build(folder, examples(seed=5)).train(str(folder / "checkpoint-2")).global_step == 8


@pytest.mark.parametrize(
    "call",
    [train.use_packing, partial(train.use_decomposition, min_length=2, max_length=8, divide_prompts=True)],
)
@pytest.mark.parametrize("max_steps", [-1, 7])
def test_steps_are_skipped_by_the_numbers_in_the_log(tmp_path, call, max_steps):
    def batches_by_number(folder, checkpoint=None, steps=max_steps, **options):
        trainer = build(folder, call=partial(call, **options), max_steps=steps)
        seen = recording(trainer)
        trainer.train(checkpoint)
        assert trainer.state.global_step == trainer.state.max_steps
        numbers = [log["batchspec/step"] for log in trainer.state.log_history if "loss" in log]
        return dict(zip(numbers[::-1], (batch["input_ids"].tolist() for batch in seen[::-1])))

    skip = [2, 3, 5]
    whole = batches_by_number(tmp_path, steps=-1 if max_steps < 0 else max_steps + len(skip))
    assert sorted(whole) == list(range(len(whole)))
    rest = batches_by_number(tmp_path / "again", str(tmp_path / "checkpoint-2"), skip=skip)
    assert rest == {number: batch for number, batch in whole.items() if number >= 2 and number not in skip}
