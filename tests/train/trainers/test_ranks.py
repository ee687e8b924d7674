"""Two real gloo ranks. As a module, this is one of them."""

import sys
from pathlib import Path

import accelerate
import datasets
import numpy as np
import pytest
import torch
import transformers
import trl
from datasets.distributed import split_dataset_by_node

from batchspec import fast, train
from batchspec.spec import InputError
from tests.helpers import run_ranks
from tests.models import OLD, llama, needs_newest
from tests.train.runs import (
    HELD_OUT,
    LENGTHS,
    WEIGHTED,
    assert_close,
    examples,
    losses,
    make,
    mixed_run,
    one_step,
    resumed,
    unpacked_step,
)
from tests.train.trainers.test_sft_trainer import LAYOUTS, build, outcome
from tests.train.trainers.test_short_steps import check_an_epoch
from tests.train.trainers.test_streamed_runs import stream, streamed_run
from tests.train.trainers.test_trees import WEIGHTED_FOREST, flat_step, tree_step

KINDS = ["Trainer", "SFTTrainer"]
BESIDE_TRL = ["padded", "padding-free", "bfd"]
ONE_ROW = examples([12, 4])
STREAMED = examples([*LENGTHS, 5])


def streamed(folder, layout):
    rows, size = stream(STREAMED), 8
    if layout == "packed":
        rows, size = fast.pack_dataset(rows, 34), 2
    trainer = make("Trainer", folder, rows, max_steps=1, per_device_train_batch_size=size)
    loss = (
        train.use_collator(trainer, fast.SFTCollator(0, padding_free=layout == "padding-free"))
        .train()
        .training_loss
    )
    return {"weights": trainer.model.state_dict(), "loss": loss, "eval_loss": trainer.evaluate()["eval_loss"]}


def predicted(folder):
    trainer = train.use_packing(
        make("Trainer", folder, per_device_train_batch_size=1, per_device_eval_batch_size=3), 16
    )
    return trainer.predict(datasets.Dataset.from_list(HELD_OUT)).label_ids.tolist()


def two_epochs(folder, rows, checkpoint=None):
    settings = {"num_train_epochs": 2, "learning_rate": 0.1, "save_strategy": "steps", "save_steps": 1}
    trainer = train.use_packing(make("Trainer", folder, per_device_train_batch_size=rows, **settings), 16)
    trainer.train(checkpoint)
    return trainer.model.state_dict()


def shared_after_an_evaluation(folder):
    """The weights of both ranks."""
    parts = {"data_collator": fast.SFTCollator(0)}
    trainer = make("Trainer", folder, parts=parts, max_steps=1, per_device_train_batch_size=2)
    train.use_sharing(trainer).evaluate()
    trainer.train()
    return accelerate.utils.gather_object([trainer.model.state_dict()])


def counted_by_the_feed():
    store, rank = fast.TokenStore.from_examples(examples()), torch.distributed.get_rank()
    sampler = fast.PackedSampler(store.lengths, 16, 8, rank=rank, world_size=2, micro_batches=2)
    return [int(step.targets) for step in fast.Feed(store, sampler, fast.SFTCollator(0))]


def tensor_parallel(folder):
    accelerate.Accelerator.multi_device = True  # Otherwise it allows tensor parallelism only on accelerators.
    model = transformers.AutoModelForCausalLM.from_pretrained(Path(folder, "model"), tp_plan="auto")
    trainer = make("Trainer", folder, model=model, max_steps=1, per_device_train_batch_size=8)
    loss = train.use_packing(trainer, 16).train().training_loss
    return {"loss": loss, "eval_loss": trainer.evaluate()["eval_loss"]}


def refusals_of_a_split_stream(folder):
    rank = torch.distributed.get_rank()
    own = split_dataset_by_node(stream(), rank, 2)
    with pytest.raises(InputError) as in_a_trainer:
        train.use_packing(make("Trainer", folder, own, max_steps=1), 16)
    with pytest.raises(InputError) as in_a_loop:
        next(iter(fast.Feed(own, fast.StreamSampler(16, 2, rank=rank, world_size=2), fast.SFTCollator(0))))
    with pytest.raises(InputError) as of_a_data_set:
        train.use_packing(make("Trainer", folder, examples(seed=rank)), 16)
    return [str(refusal.value) for refusal in (in_a_trainer, in_a_loop, of_a_data_set)]


def epochs_of_random_runs():
    """The property of test_short_steps.py, on runs that both ranks draw alike."""
    random = np.random.default_rng(0)
    for _ in range(12):
        shapes = random.integers([1, 0], [16, 6], (random.integers(1, 20), 2)).tolist()
        check_an_epoch(shapes, int(random.integers(1, 5)), int(random.integers(1, 4)))
    return True


def beside_trl(folder, layout):
    """Two steps of one row a rank, or one step of all the packed rows, which TRL would fill with repeats."""
    fields = {"per_device_train_batch_size": 1, "max_steps": 2}
    if layout == "bfd":
        fields = {"per_device_train_batch_size": 2, "max_length": 48}
    runs = [
        outcome(build(library, folder, logging_steps=1, **LAYOUTS[layout] | fields))
        for library in (trl, train)
    ]
    return [{"loss": run["loss"], "weights": run["weights"]} for run in runs]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    llama().save_pretrained(folder / "model")
    return folder


@pytest.fixture(scope="module")
def results(folder):
    run_ranks(2, "tests.train.trainers.test_ranks", folder)
    return torch.load(folder / "results.pt")


@pytest.mark.parametrize("kind", KINDS)
def test_a_step_and_an_evaluation_equal_the_unpacked(results, kind):
    assert_close(results[kind], unpacked_step(examples()))
    assert_close(results[f"weighted {kind}"], unpacked_step(WEIGHTED, "example"))


@pytest.mark.parametrize("layout", ["padding-free", "packed"])
def test_a_stream_reaches_the_ranks_in_whole_batches(results, layout):
    assert_close(results[layout], unpacked_step(STREAMED))


def test_attention_by_segment_changes_no_loss(results):
    assert_close(*results["losses"])


def test_a_run_resumes_in_the_second_epoch(results):
    torch.testing.assert_close(*results["resumed"], atol=0, rtol=0)


def test_a_run_resumes_on_another_number_of_ranks(results, folder, tmp_path):
    assert_close(two_epochs(tmp_path, 2, str(folder / "two epochs/checkpoint-6")), results["two epochs"])


def test_a_mixture_resumes_on_another_number_of_ranks(results, folder, tmp_path):
    assert_close(mixed_run(tmp_path, 2, folder / "mixed/checkpoint-2"), results["mixed"])


def test_predictions_come_once_and_in_order(results):
    assert [
        row[1 : len(example["labels"])] for row, example in zip(results["predicted"], HELD_OUT, strict=True)
    ] == [example["labels"][1:] for example in HELD_OUT]


def test_the_feed_counts_the_targets_of_all_ranks(results):
    assert results["feed"] == [sum(label != -100 for row in examples() for label in row["labels"])]


@pytest.mark.parametrize("kind", KINDS)
def test_a_short_step_in_which_a_rank_has_no_row_equals_the_unpacked(results, kind):
    assert_close(results[f"short {kind}"], unpacked_step(ONE_ROW))


@pytest.mark.parametrize("kind", KINDS)
def test_packed_trees_equal_their_flat_documents(results, kind):
    assert_close(results[f"trees {kind}"], flat_step(llama(), WEIGHTED_FOREST))


def test_the_ranks_train_together_after_an_evaluation(results):
    assert_close(*results["after an evaluation"])


def test_an_epoch_trains_each_target_once(results):
    assert results["epochs"]


def test_a_packed_stream_resumes_on_another_number_of_ranks(results, folder, tmp_path):
    assert_close(streamed_run(tmp_path), results["stream"])
    assert_close(streamed_run(tmp_path, None, folder / "stream/checkpoint-3"), results["stream"])


def test_a_stream_that_is_split_by_node_is_refused(results):
    assert ["Do not split it by node" in message for message in results["split"]] == [True] * 3


@needs_newest
@pytest.mark.parametrize("layout", BESIDE_TRL)
def test_our_sft_trainer_trains_as_trls(results, layout):
    assert_close(*results[f"beside TRL, {layout}"])


@pytest.mark.skipif(OLD, reason="tensor parallelism needs a later accelerate")
def test_the_ranks_of_one_model_get_the_same_rows(results):
    expected = unpacked_step(examples())
    assert_close(results["tensor parallel"], {key: expected[key] for key in ("loss", "eval_loss")})


if __name__ == "__main__":
    path, found = sys.argv[1], {}
    for name in KINDS:
        found[name] = one_step(name, path, 2, 2, eval_packing=name == "Trainer")
        found[f"weighted {name}"] = one_step(name, path, 2, 2, data=WEIGHTED, weighting="example")
        found[f"trees {name}"] = tree_step(llama(), WEIGHTED_FOREST, name, size=1)[0]
        found[f"short {name}"] = one_step(name, path, 2, 2, data=ONE_ROW)
    found["epochs"], found["split"] = epochs_of_random_runs(), refusals_of_a_split_stream(path)
    found["after an evaluation"] = shared_after_an_evaluation(path)
    found["stream"] = streamed_run(Path(path, "stream"), size=1)
    found |= {layout: streamed(path, layout) for layout in ("padding-free", "packed")}
    found["resumed"] = resumed("SFTTrainer", path, "packing")
    found["losses"] = losses(path, "auto"), losses(path, "model")
    found["two epochs"] = two_epochs(Path(path, "two epochs"), 1)
    found["mixed"] = mixed_run(Path(path, "mixed"), 1)
    found["predicted"], found["feed"] = predicted(path), counted_by_the_feed()
    if not OLD:
        found |= {f"beside TRL, {layout}": beside_trl(path, layout) for layout in BESIDE_TRL}
        found["tensor parallel"] = tensor_parallel(path)
    if torch.distributed.get_rank() == 1:
        torch.save(found, Path(path, "results.pt"))
    torch.distributed.barrier()
