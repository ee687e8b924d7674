import datasets
import numpy as np
import pytest
import torch

from batchspec import fast, train
from batchspec.spec import BatchSpecWarning, InputError, OptionError, StateError
from tests.models import llama
from tests.train.families import tiny
from tests.train.runs import (
    HELD_OUT,
    MIXED,
    SOURCES,
    STAGES,
    assert_close,
    make,
    mean_loss,
    mixed_run,
    recording,
)

LABELLED = [row | {"source": "ab"[number % 2]} for number, row in enumerate(HELD_OUT)]


def tokens_by_step(trainer):
    """Each source's tokens in the batches that reach the model. A source's ids lie in its own hundred."""
    seen, step = [], trainer.training_step

    def counting(model, inputs, *arguments, **options):
        ids = inputs["input_ids"].flatten()
        seen.append(np.bincount(ids[(ids > 0) & (ids < 200)] // 100, minlength=2))
        return step(model, inputs, *arguments, **options)

    trainer.training_step = counting
    trainer.train()
    return np.cumsum(seen, axis=0)


def logged(trainer, key):
    return [
        [log[f"batchspec/{key}/{name}"] for name in "ab"]
        for log in trainer.state.log_history
        if "loss" in log
    ]


@pytest.mark.parametrize("kind", ["Trainer", "SFTTrainer"])
def test_the_model_gets_each_sources_share_and_the_log_says_so(tmp_path, kind):
    data = MIXED
    if kind == "Trainer":
        data = {
            "a": fast.TokenStore.from_examples(SOURCES["a"]),
            "b": datasets.Dataset.from_list(SOURCES["b"]),
        }
    trainer = make(kind, tmp_path, data, max_steps=12, per_device_train_batch_size=2, learning_rate=0.01)
    seen = tokens_by_step(train.use_packing(trainer, 16, weights={"a": 1, "b": 3}))
    assert len(seen) == 12
    assert np.abs(seen[:, 0] - seen.sum(axis=1) / 4).max() <= 32
    assert logged(trainer, "tokens") == seen.tolist()
    sizes = [sum(len(row["input_ids"]) for row in rows) for rows in SOURCES.values()]
    assert logged(trainer, "passes")[-1] == pytest.approx(seen[-1] / sizes)


def test_decomposition_logs_its_sources_through_the_epochs(tmp_path):
    trainer = make("Trainer", tmp_path, MIXED, num_train_epochs=2, learning_rate=0.01)
    train.use_decomposition(trainer, 16, min_length=2, max_length=4, weights={"a": 1, "b": 1}, fill_in=True)
    assert tokens_by_step(trainer).tolist() == logged(trainer, "tokens")


@pytest.mark.parametrize("metrics", [False, True])
def test_evaluation_gives_a_loss_for_each_source(tmp_path, metrics):
    parts = {"compute_metrics": lambda found: {"rows": len(found.label_ids)}} if metrics else {}
    trainer = make("Trainer", tmp_path, MIXED, None, datasets.Dataset.from_list(LABELLED), parts, max_steps=2)
    found = train.use_packing(trainer, 16, weights={"a": 1, "b": 1}).evaluate()
    for key, rows in (
        ("eval_loss", HELD_OUT),
        ("eval_a_loss", HELD_OUT[::2]),
        ("eval_b_loss", HELD_OUT[1::2]),
    ):
        assert_close(found[key], mean_loss(llama(), rows).item())
    assert found.get("eval_rows") == (len(HELD_OUT) if metrics else None)


def test_a_run_resumes_at_every_step_and_only_with_the_same_past(tmp_path):
    whole = mixed_run(tmp_path, 2)
    for step in range(1, 7):
        again = mixed_run(tmp_path / "again", 2, tmp_path / f"checkpoint-{step}")
        torch.testing.assert_close(again, whole, atol=0, rtol=0)
    with pytest.raises(StateError, match="at step 3, the shares were"):
        mixed_run(tmp_path, 2, tmp_path / "checkpoint-4", [STAGES[0], (3, {"a": 1, "b": 1})])


def test_a_source_with_no_weight_is_named(tmp_path):
    with pytest.warns(BatchSpecWarning, match="no token of these sources is trained on: 'b'"):
        train.use_packing(make("Trainer", tmp_path, MIXED, max_steps=2), 16, weights={"a": 1})


@pytest.mark.parametrize(
    ("data", "steps", "options", "error", "words"),
    [
        (MIXED, -1, {"weights": {"a": 1}}, OptionError, "Set max_steps"),
        (MIXED, 2, {"weights": {"c": 1}}, OptionError, "'c'"),
        (MIXED, 2, {"weights": {"a": 1}, "skip": [3]}, OptionError, "skip has step 3"),
        (MIXED, 99, {"weights": {"a": 1}, "max_passes": 1}, OptionError, "passes over source 'a'"),
        (MIXED, 2, {"max_passes": 1}, OptionError, "Pass weights"),
        (SOURCES, 2, {}, OptionError, "a dict of 'a', 'b'"),
        (SOURCES["a"], 2, {"weights": {"a": 1}}, InputError, "no column 'source'"),
        ([*MIXED, MIXED[0] | {"source": None}], 2, {"weights": {"a": 1}}, InputError, "has the source None"),
    ],
)
def test_refusals(tmp_path, data, steps, options, error, words):
    with pytest.raises(error, match=words):
        train.use_packing(make("Trainer", tmp_path, data, max_steps=steps), 16, **options)


def planned(folder, data, steps, rows=2, **options):
    settings = {
        "learning_rate": 0.1,
        "save_strategy": "steps",
        "save_steps": 3,
        "lr_scheduler_type": "constant",
    }
    trainer = make("Trainer", folder, data, per_device_train_batch_size=rows, max_steps=steps, **settings)
    return train.use_packing(trainer, 16, **options)


def test_a_run_goes_on_with_a_new_source_larger_steps_and_a_skipped_one(tmp_path):
    chats = [row | {"completion_mask": [0] + [1] * (len(row["input_ids"]) - 1)} for row in SOURCES["b"]]
    first, final = {"a": SOURCES["a"]}, {"a": SOURCES["a"], "b": chats}
    larger = (5, {"a": 1, "b": 2}, {"max_length": 32, "rows_per_step": 4})
    plan = {"weights": [(0, {"a": 1}), larger], "skip": [3], "balanced": True}
    planned(tmp_path, first, 3, weights={"a": 1}, balanced=True).train()
    whole, again = planned(tmp_path / "whole", final, 6, **plan), planned(tmp_path, final, 6, **plan)
    seen = recording(again)
    whole.train()
    again.train(str(tmp_path / "checkpoint-3"))
    torch.testing.assert_close(again.model.state_dict(), whole.model.state_dict(), atol=0, rtol=0)
    assert [log["batchspec/step"] for log in again.state.log_history if "loss" in log] == [0, 1, 2, 4, 5, 6]
    assert [len(batch["input_ids"]) for batch in seen] == [2, 4, 4]
    assert seen[0]["input_ids"].shape[1] <= 16 < seen[1]["input_ids"].shape[1]

    # Once the steps have grown, the trainer's own batch may be one that suits more ranks.
    plan["weights"][0] = (0, {"a": 1}, {"rows_per_step": 2})
    with pytest.warns(BatchSpecWarning, match="the trainer's batch of 4 rows is not used"):
        assert planned(tmp_path, final, 7, 4, **plan).train(str(tmp_path / "checkpoint-6")).global_step == 7


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (
            {"data": SOURCES | {"a": SOURCES["a"] * 2}},
            "source 'a' had .* documents.*another source at the end",
        ),
        (
            {"data": SOURCES | {"b": [{"input_ids": row["input_ids"][::-1]} for row in SOURCES["b"]]}},
            "other tokens",
        ),
        ({"rows": 4}, "rows_per_step was 2, and is now 4"),
        ({"skip": [1]}, "step 1 was served"),
    ],
)
def test_a_changed_past_is_named_with_no_advice_that_repeats_data(tmp_path, changes, words):
    arguments = {"data": SOURCES, "steps": 3, "weights": {"a": 1, "b": 1}}
    planned(tmp_path, **arguments).train()
    with pytest.raises(StateError, match=words) as refusal:
        planned(tmp_path, **arguments | changes).train(str(tmp_path / "checkpoint-3"))
    assert "ignore_data_skip" not in str(refusal.value)


def test_the_model_is_checked_at_the_longest_length_of_any_stage(tmp_path):
    def build(max_length):
        rope = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 2.0}
        model = tiny("llama", rope_parameters=rope, max_position_embeddings=32)
        stages = [(0, {"a": 1}), (1, {"a": 1}, {"max_length": max_length})]
        return train.use_packing(
            make("Trainer", tmp_path, MIXED, model=model, max_steps=2), 16, weights=stages
        )

    build(24)
    with pytest.raises(OptionError, match="max_position_embeddings"):
        build(64)


def test_batches_of_a_fixed_shape_train_the_same_model(tmp_path):
    plain, fixed = (
        planned(tmp_path, SOURCES, 5, weights={"a": 1, "b": 1}, fixed_shape=flag) for flag in (False, True)
    )
    seen = recording(fixed)
    plain.train()
    fixed.train()
    torch.testing.assert_close(fixed.model.state_dict(), plain.model.state_dict(), atol=1e-5, rtol=1e-5)
    assert (
        len(
            {
                (batch["input_ids"].shape, batch["cu_seq_lens_q"].shape, batch["max_length_q"])
                for batch in seen
            }
        )
        == 1
    )
