"""Training speed, through the real trainers. It runs on a GPU if there is one, and smaller on the CPU if not."""

import gc
import tempfile
import time
from math import isclose
from typing import NamedTuple

import datasets
import numpy as np
import pyarrow as pa
import torch
import transformers
import trl

from batchspec import train
from tests.benchmarks.tools import lognormal, report
from tests.models import byte_tokenizer

GPU = torch.cuda.is_available()
WARM_UP = 2


class Sizes(NamedTuple):
    hidden: int
    intermediate: int
    layers: int
    key_heads: int
    vocabulary: int
    row_lengths: tuple[int, ...]
    tokens_per_step: int
    decomposed_lengths: tuple[int, ...]
    steps: int

    @property
    def heads(self):
        return max(self.hidden // 64, self.key_heads)


ON_A_GPU = Sizes(2048, 5632, 22, 4, 32_000, (2048, 8192, 32_768), 16_384, (8192, 32_768), 12)  # 1.1B.
ON_A_CPU = Sizes(256, 704, 4, 2, 2048, (1024, 8192), 8192, (8192, 16_384), 5)
SIZES = ON_A_GPU if GPU else ON_A_CPU
COMMON = {"use_cpu": not GPU, "bf16": GPU, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}


def llama(sizes):
    config = transformers.LlamaConfig(
        vocab_size=sizes.vocabulary,
        hidden_size=sizes.hidden,
        intermediate_size=sizes.intermediate,
        num_hidden_layers=sizes.layers,
        num_attention_heads=sizes.heads,
        num_key_value_heads=sizes.key_heads,
        max_position_embeddings=2**17,
    )
    torch.manual_seed(0)
    with torch.device("cuda" if GPU else "cpu"):
        return transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16 if GPU else torch.float32
        )


def documents(lengths, sizes):
    values = np.random.default_rng(1).integers(0, sizes.vocabulary, lengths.sum(), dtype=np.int32)
    ids = pa.ListArray.from_arrays(np.r_[0, np.cumsum(lengths)].astype(np.int32), values)
    return datasets.Dataset(pa.table({"input_ids": ids, "labels": ids}))


def sft(sizes, dataset, **settings):
    """An SFTTrainer with TRL's defaults, but for gradient checkpointing, which would only scale every figure."""
    gc.collect()
    settings = {"max_length": None, "gradient_checkpointing": False, **COMMON, **settings}
    config = trl.SFTConfig(tempfile.gettempdir(), **settings)
    return quiet(
        trl.SFTTrainer(llama(sizes), config, train_dataset=dataset, processing_class=byte_tokenizer())
    )


def quiet(trainer):
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


class Clock(transformers.TrainerCallback):
    """The time at the end of each step, and the targets that it trained on."""

    def __init__(self, trainer):
        self.times, self.targets, fetch = [], [], trainer.get_batch_samples

        def counted(*arguments):
            batches, targets = fetch(*arguments)
            self.targets.append(targets)
            return batches, targets

        trainer.get_batch_samples = counted
        trainer.add_callback(self)

    def on_step_end(self, *arguments, **options):
        if GPU:
            torch.cuda.synchronize()
        self.times.append(time.perf_counter())


def targets_a_second(trainer):
    """After the warm-up. 0 if it does not fit."""
    clock = Clock(trainer)
    try:
        trainer.train()
    except torch.OutOfMemoryError:
        return 0
    targets = sum(map(int, clock.targets[WARM_UP : len(clock.times)]))
    return int(targets / (clock.times[-1] - clock.times[WARM_UP - 1]))


def packing(arguments, sizes=SIZES):
    """SFTTrainer with use_packing, against TRL's own packing, on the same documents in rows of each length."""
    print(f"  on {torch.cuda.get_device_name() if GPU else 'the CPU'}, in targets a second")
    steps, shortest = WARM_UP + sizes.steps, sizes.row_lengths[0]
    lengths = lognormal(100_000, shortest, mu=min(5.8, np.log(shortest / 3)))

    def first(tokens):
        return documents(lengths[: np.searchsorted(lengths.cumsum(), tokens)], sizes)

    def ours(dataset, length, attention="auto", **settings):
        return train.use_packing(sft(sizes, dataset, **settings), length, attention=attention)

    def theirs(dataset, length, **settings):
        return sft(sizes, dataset, packing=True, max_length=length, **settings)

    one_row, once = first(shortest * 4), {"max_steps": 1, "per_device_train_batch_size": 1}
    losses = [build(one_row, shortest * 4, **once).train().training_loss for build in (ours, theirs)]
    assert isclose(*losses, rel_tol=1e-3 if GPU else 1e-5), losses

    rates = []
    for length in sizes.row_lengths:
        rows = max(1, sizes.tokens_per_step // length)
        dataset, settings = (
            first((steps + 1) * rows * length),
            {"max_steps": steps, "per_device_train_batch_size": rows},
        )
        rates.append(targets_a_second(ours(dataset, length, **settings)))
        dense = targets_a_second(ours(dataset, length, "model", **settings))
        peer = targets_a_second(theirs(dataset, length, **settings))
        report(
            f"{rows} x {length:,}",
            rates[-1],
            "",
            at_least=1 if GPU else None,
            detail=f"{dense:,} with attention='model'",
        )
        if peer:
            target = 1.65 if GPU and length == 8192 else None
            report("  against TRL's packing", rates[-1] / peer, at_least=target, detail=f"{peer:,}")
        else:
            print("    TRL's packing runs out of memory")
    if GPU and min(rates):
        report("the fastest length over the slowest", max(rates) / min(rates), at_most=1.05)
    elif not GPU:
        report("a token's cost in the longest rows over the shortest", rates[0] / rates[-1], at_most=1.25)


def decomposition(arguments, sizes=SIZES):
    """SFTTrainer with use_decomposition, against TRL's concatenate-and-chunk, at equal tokens a step."""
    for length in sizes.decomposed_lengths:
        tokens = max(length, sizes.tokens_per_step)
        # Steps in about the shares of the paper's natural mixture, for the six longest buckets.
        steps = dict(zip((length >> shift for shift in range(5, -1, -1)), (2, 3, 4, 3, 3, 2)))
        lengths = np.repeat(list(steps), [count * tokens // piece for piece, count in steps.items()])
        dataset = documents(np.random.default_rng(0).permutation(lengths), sizes)

        # The second epoch is timed whole, so that every bucket counts by its share and is warm.
        decomposed = sft(sizes, dataset, num_train_epochs=2)
        train.use_decomposition(decomposed, tokens, min_length=min(steps), max_length=length)
        clock, epoch = Clock(decomposed), sum(steps.values())
        decomposed.train()
        assert decomposed.state.log_history[-1]["batchspec/tokens_out"] == lengths.sum()
        rate = sum(map(int, clock.targets[epoch:])) / (clock.times[-1] - clock.times[epoch - 1])
        del decomposed, clock

        wrapped = {"packing": True, "packing_strategy": "wrapped", "max_length": length}
        settings = {"max_steps": WARM_UP + sizes.steps, "per_device_train_batch_size": tokens // length}
        peer = targets_a_second(sft(sizes, dataset, **wrapped, **settings))
        detail = f"{rate:,.0f} against {peer:,} targets a second"
        report(f"up to {length:,}, against concatenate-and-chunk", rate / max(peer, 1), detail=detail)


BENCHMARKS = [packing, decomposition]
