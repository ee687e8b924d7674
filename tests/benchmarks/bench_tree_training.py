"""Training on packed trees, beside flat packed rows. It runs on a GPU if there is one, and smaller if not."""

import time
from functools import partial
from math import isclose
from typing import NamedTuple

import datasets
import numpy as np
import pyarrow as pa
import torch

from batchspec import data, fast, train
from tests.benchmarks.bench_training import GPU, SIZES, llama, sft
from tests.benchmarks.tools import best_times, cost, report


def made_up_runs(runs, row):
    """A document for each answer, shaped like an agent's runs: a long system turn, and thirteen answers."""
    random, examples = np.random.default_rng(0), []
    system = random.integers(0, 50_000, row // 12).tolist()
    for run in range(runs):
        past = system
        for _ in range(13):
            asked, answer = (random.integers(0, 50_000, row // part).tolist() for part in (70, 180))
            past = past + asked
            examples.append(
                {"input_ids": past + answer, "labels": [-100] * len(past) + answer, "prefix_group": run}
            )
            past = past + answer[4:]  # The template removes the thought.
    return fast.TokenStore.from_examples(examples)


def first_runs(arguments, row, runs, vocabulary):
    """The documents of some runs of --runs, or of made-up ones, with ids that the model has."""
    given = getattr(arguments, "runs", None)
    store = data.read(given) if given else made_up_runs(runs, row)
    groups = store.read_column("prefix_group")
    wanted = set(list(dict.fromkeys(groups))[:runs])
    collator, rows = fast.SFTCollator(0, return_tensors="np"), []
    for number in (number for number, group in enumerate(groups) if group in wanted):
        batch = collator.gather(store, [number])
        ids = batch["input_ids"][0] % vocabulary
        rows.append(
            {
                "input_ids": ids,
                "labels": np.where(batch["labels"][0] < 0, -100, ids),
                "prefix_group": groups[number],
            }
        )
    return datasets.Dataset(pa.Table.from_pylist(rows))


class Epoch(NamedTuple):
    seconds: float
    tokens: int
    loss: float


def one_epoch(trainer):
    """The tokens are those that were computed, and the loss is the mean over the targets."""
    totals, step = np.zeros(3), trainer.training_step

    def counted(model, batch, *others):
        targets, places = int((batch["labels"][:, 1:] != -100).sum()), batch["labels"].numel()
        loss = step(model, batch, *others)
        totals[:] += places, targets, float(loss) * targets
        return loss

    trainer.training_step, began = counted, time.perf_counter()
    trainer.train()
    return Epoch(time.perf_counter() - began, int(totals[0]), totals[2] / totals[1])


def epochs(arguments, sizes=SIZES, row=16_384, runs=24 if GPU else 3):
    """An epoch over agent runs as packed trees, beside flat rows with attention by segment and TRL's packing."""
    dataset = first_runs(arguments, row, runs, sizes.vocabulary)
    settings = {"num_train_epochs": 1, "learning_rate": 0.0, "per_device_train_batch_size": 1}
    build = partial(sft, sizes, **settings)
    one_epoch(train.use_packing(build(dataset.select(range(2))), row))  # It warms the kernels up.
    ours, flat = (one_epoch(train.use_packing(build(dataset), row, share=share)) for share in (True, False))
    assert isclose(ours.loss, flat.loss, rel_tol=1e-2 if GPU else 1e-4), (ours, flat)
    detail = (
        f"{ours.seconds:.1f} s for {ours.tokens:,} tokens, against {flat.seconds:.1f} s for {flat.tokens:,}"
    )
    report(
        f"{len(dataset)} answers, against flat rows", flat.seconds / ours.seconds, at_least=6, detail=detail
    )

    # A CPU takes a minute for a row under TRL's dense mask, so the time of one row stands for them all.
    theirs = one_epoch(build(dataset, packing=True, max_length=row, max_steps=-1 if GPU else 1))
    seconds = theirs.seconds * flat.tokens / theirs.tokens
    detail = f"{theirs.seconds:.1f} s for {theirs.tokens:,} tokens"
    report("  against TRL's packing", seconds / ours.seconds, detail=detail)


def memory(arguments, sizes=SIZES, row=16_384):
    """What the backward pass keeps of the fullest row of trees, over that of the fullest flat row, for each token."""
    store = fast.TokenStore.from_arrow(first_runs(arguments, row, 8, sizes.vocabulary))
    model, kept = train.use_attention(llama(sizes)), []
    for share in (True, False):
        rows = max(fast.PackedSampler(store.trees(share), row, 1), key=lambda rows: rows.lengths.sum())
        batch, storages = fast.SFTCollator(0).gather_rows(store, rows), {}

        def note(saved, storages=storages):
            storages[saved.untyped_storage().data_ptr()] = saved.untyped_storage().nbytes()
            return saved

        with torch.no_grad():
            train.target_log_probs(model, batch)  # The model's check is no part of it.
        with torch.autograd.graph.saved_tensors_hooks(note, lambda saved: saved):
            scores = train.target_log_probs(model, batch)
        kept.append(sum(storages.values()) / batch["labels"].numel())
        del scores
    report("a row of trees over a flat row", kept[0] / kept[1], at_most=1.5)


def nothing_to_share(arguments, sizes=SIZES, row=4096):
    """share=True on documents that have no prefix in common, over share=False."""
    ids = np.random.default_rng(0).integers(0, sizes.vocabulary, (16, row // 8))
    dataset = datasets.Dataset.from_dict({"input_ids": ids, "labels": ids})

    def run(share):
        trainer = sft(sizes, dataset, num_train_epochs=1, per_device_train_batch_size=1)
        return train.use_packing(trainer, row, share=share).train().training_loss

    assert run(True) == run(False)
    cost("the whole run", *best_times(partial(run, True), partial(run, False), rounds=3), at_most=1.03)


BENCHMARKS = [epochs, memory, nothing_to_share]
