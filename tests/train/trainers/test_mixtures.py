import datasets
import numpy as np
import pytest
import torch

from batchspec import fast, train
from batchspec.spec import BatchSpecWarning, InputError, OptionError, StateError
from tests.models import llama
from tests.train.runs import HELD_OUT, MIXED, SOURCES, STAGES, assert_close, make, mean_loss, mixed_run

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
    train.use_decomposition(trainer, 16, min_length=2, max_length=4, weights={"a": 1, "b": 1})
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


def test_a_run_resumes_at_every_step_and_only_as_the_same_mixture(tmp_path):
    whole = mixed_run(tmp_path, 2)
    for step in range(1, 7):
        again = mixed_run(tmp_path / "again", 2, tmp_path / f"checkpoint-{step}")
        torch.testing.assert_close(again, whole, atol=0, rtol=0)
    with pytest.raises(StateError):
        mixed_run(tmp_path, 2, tmp_path / "checkpoint-2", [STAGES[0], (3, {"a": 1, "b": 1})])


def test_a_source_with_no_weight_is_named(tmp_path):
    with pytest.warns(BatchSpecWarning, match="no token of these sources is trained on: 'b'"):
        train.use_packing(make("Trainer", tmp_path, MIXED, max_steps=2), 16, weights={"a": 1})


@pytest.mark.parametrize(
    ("data", "steps", "options", "error", "words"),
    [
        (MIXED, -1, {"weights": {"a": 1}}, OptionError, "Set max_steps"),
        (MIXED, 2, {"weights": {"c": 1}}, OptionError, "'c'"),
        (MIXED, 2, {"weights": {"a": 1}, "balanced": True}, OptionError, "balanced"),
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


def test_the_advice_on_a_further_stage_goes_on_from_the_step(tmp_path):
    def build(folder, weights, steps, **settings):
        settings |= {"learning_rate": 0.1, "save_strategy": "steps", "save_steps": 3}
        trainer = make("Trainer", folder, MIXED, per_device_train_batch_size=2, max_steps=steps, **settings)
        return train.use_packing(trainer, 16, weights=weights)

    build(tmp_path, STAGES[:1], 3).train()
    with pytest.raises(StateError, match="added stages .* ignore_data_skip=True"):
        build(tmp_path, STAGES, 6).train(str(tmp_path / "checkpoint-3"))
    whole, again = build(tmp_path / "whole", STAGES, 6), build(tmp_path, STAGES, 6, ignore_data_skip=True)
    whole.train()
    again.train(str(tmp_path / "checkpoint-3"))
    torch.testing.assert_close(again.model.state_dict(), whole.model.state_dict(), atol=0, rtol=0)
    assert logged(again, "tokens") == logged(whole, "tokens")
