"""A pretrained model on real data, beside the fastest of the ways that TRL offers on the same machine."""

import gc
import tempfile
import time
from collections import Counter
from math import isclose
from typing import NamedTuple

import datasets
import numpy as np
import torch
import transformers
import trl

from batchspec import data, fast, train
from tests.benchmarks.bench_sharing import TokenizedDPO
from tests.benchmarks.bench_training import COMMON, GPU, quiet
from tests.benchmarks.tools import report

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCALE = 32 if GPU else 1


class Measured(NamedTuple):
    seconds: float
    tokens_computed: int
    loss: float


def load(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)


def one_step(config_class, batch_size, accumulation=10_000, **settings):
    """Settings under which a whole epoch is one optimizer step, so that every way has the same loss."""
    gc.collect()
    step = {"num_train_epochs": 1, "logging_steps": 1, "gradient_accumulation_steps": accumulation}
    return config_class(
        tempfile.gettempdir(), per_device_train_batch_size=batch_size, **COMMON, **step, **settings
    )


def sft(name, dataset, batch_size, max_length=None, **settings):
    config = one_step(trl.SFTConfig, batch_size, max_length=max_length, **settings)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return trl.SFTTrainer(load(name), config, train_dataset=dataset, processing_class=tokenizer)


def packed(name, dataset, row, share):
    """batchspec would fill a longer step with empty rows, so the accumulation is the number of rows."""
    rows = len(fast.PackedSampler(fast.TokenStore.from_arrow(dataset).trees(share), row, 1))
    return train.use_packing(sft(name, dataset, 1, accumulation=rows), row, share=share)


def measure(trainer):
    """The tokens are those that reach the embedding of the trained model, with any padding."""
    sizes = []
    embedding = trainer.model.get_input_embeddings()
    embedding.register_forward_hook(lambda module, inputs, output: sizes.append(inputs[0].numel()))
    began = time.perf_counter()
    loss = quiet(trainer).train().training_loss
    seconds = time.perf_counter() - began
    # DPO's first loss is log 2 whatever the model computes, so the chosen answers' loss stands for it.
    return Measured(seconds, sum(sizes), -trainer.state.log_history[0].get("logps/chosen", -loss))


def compare(ours, peers):
    """Each way is a function that builds its trainer."""
    our = measure(ours())
    report("batchspec", our.seconds, " s", detail=f"{our.tokens_computed:,} tokens, loss {our.loss:.4f}")
    for name, build in peers.items():
        peer = measure(build())
        detail = f"{peer.seconds:.1f} s, {peer.tokens_computed:,} tokens, loss {peer.loss:.4f}"
        report(f"against {name}", peer.seconds / our.seconds, detail=detail)
        assert isclose(our.loss, peer.loss, rel_tol=0.02), (our, peer)


def with_labels(examples, name):
    """Ids that the model lacks, such as the added tokens of another template, are folded into its vocabulary."""
    rows, vocabulary = [], transformers.AutoConfig.from_pretrained(name).vocab_size
    for example in examples:
        mask = example.get("assistant_masks") or example["completion_mask"]
        ids = [token % vocabulary for token in example["input_ids"]]
        rows.append({"input_ids": ids, "labels": np.where(mask, ids, -100).tolist()})
    return datasets.Dataset.from_list(rows)


def is_given(arguments, option):
    if not getattr(arguments, option, None):
        print(f"  skipped. Pass --{option}.")
    return bool(getattr(arguments, option, None))


def instructions(arguments, name=MODEL, count=16 * SCALE, row=2048):
    """Fine-tuning on the first short chats of --instructions."""
    if not is_given(arguments, "instructions"):
        return
    store = data.read(arguments.instructions, tokenizer=name)
    dataset = with_labels((store[number] for number in range(count)), name)
    compare(
        lambda: packed(name, dataset, row, share=False),
        {
            "padded batches of 8": lambda: sft(name, dataset, 8),
            "one example a batch": lambda: sft(name, dataset, 1),
            "TRL's packing": lambda: sft(name, dataset, 1, row, packing=True),
        },
    )


def preferences(arguments, name=MODEL, count=4 * SCALE, max_length=512):
    """DPO on the first pairs of --pairs whose prompt leaves room for an answer."""
    if not is_given(arguments, "pairs"):
        return
    store = data.read(arguments.pairs, tokenizer=name)
    pairs = (store[number] for number in range(len(store)))
    dataset = datasets.Dataset.from_list(
        [own for own in pairs if len(own["prompt_ids"]) < max_length][:count]
    )

    def dpo(batch_size):
        config = one_step(trl.DPOConfig, batch_size, max_length=max_length)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        return TokenizedDPO(load(name), load(name), config, train_dataset=dataset, processing_class=tokenizer)

    compare(
        lambda: train.use_sharing(dpo(4)),
        {"padded batches of 4 pairs": lambda: dpo(4), "one pair a batch": lambda: dpo(1)},
    )


def agent(arguments, name=MODEL, row=16_384):
    """The run of --runs whose size is the median. Its ids must be those of the model's tokenizer."""
    if not is_given(arguments, "runs"):
        return
    store = data.read(arguments.runs)
    groups, sizes = store.read_column("prefix_group"), Counter()
    for group, length in zip(groups, store.lengths):
        sizes[group] += length
    median = sorted(sizes, key=sizes.get)[len(sizes) // 2]
    dataset = with_labels((store[number] for number, group in enumerate(groups) if group == median), name)
    print(f"  {len(dataset)} answers")
    compare(
        lambda: packed(name, dataset, row, share=True),
        {"one answer a batch": lambda: sft(name, dataset, 1)},
    )


BENCHMARKS = [instructions, preferences, agent]
