"""Training on packed trees, beside flat packed rows. It runs on a GPU if there is one, and smaller if not."""

import time
from functools import partial
from math import isclose

import datasets
import numpy as np
import pyarrow as pa
import torch
import transformers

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


def one_epoch(trainer):
    """Its seconds, the tokens that it computed, and the mean loss over its targets. The weights stay as they are."""
    totals, step = np.zeros(3), trainer.training_step

    def counted(model, batch, *others):
        targets, places = int((batch["labels"][:, 1:] != -100).sum()), batch["labels"].numel()
        loss = step(model, batch, *others)
        totals[:] += places, targets, float(loss) * targets
        return loss

    trainer.training_step, began = counted, time.perf_counter()
    trainer.train()
    return time.perf_counter() - began, int(totals[0]), totals[2] / totals[1]


def epochs(arguments, sizes=SIZES, row=16_384, runs=24 if GPU else 4, model=None, with_trl=True):
    """An epoch over agent runs as packed trees, beside flat rows with attention by segment and TRL's packing."""
    dataset = first_runs(arguments, row, runs, sizes.vocabulary if model is None else 2**31)
    settings = {"num_train_epochs": 1, "learning_rate": 0.0, "per_device_train_batch_size": 1}
    build = partial(sft, sizes, dataset, model=model, gradient_checkpointing=model is not None, **settings)
    one_epoch(
        train.use_packing(sft(sizes, dataset.select(range(2)), **settings), row)
    )  # It warms the kernels up.
    ours, flat = (one_epoch(train.use_packing(build(), row, share=share)) for share in (True, False))
    assert isclose(ours[2], flat[2], rel_tol=1e-2 if GPU else 1e-4), (ours, flat)
    detail = f"{ours[0]:.1f} s for {ours[1]:,} tokens, against {flat[0]:.1f} s for {flat[1]:,}"
    report(f"{len(dataset)} answers, against flat rows", flat[0] / ours[0], at_least=6, detail=detail)
    if with_trl:
        theirs = one_epoch(build(packing=True, max_length=row))
        assert isclose(ours[2], theirs[2], rel_tol=1e-2 if GPU else 1e-4), (ours, theirs)
        report(
            "  against TRL's packing",
            theirs[0] / ours[0],
            detail=f"{theirs[0]:.1f} s for {theirs[1]:,} tokens",
        )


def pretrained(arguments):
    """The same for one run on SmolLM2-135M, with gradient checkpointing. --runs must hold its tokenizer's ids."""
    if not getattr(arguments, "runs", None):
        print("  skipped. Pass --runs.")
        return
    load = partial(
        transformers.AutoModelForCausalLM.from_pretrained, dtype=torch.bfloat16 if GPU else torch.float32
    )
    epochs(arguments, runs=1, model=partial(load, "HuggingFaceTB/SmolLM2-135M-Instruct"), with_trl=False)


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


BENCHMARKS = [epochs, memory, nothing_to_share, pretrained]
