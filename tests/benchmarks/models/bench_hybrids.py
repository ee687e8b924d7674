"""Hybrid models, beside padded batches. It runs on a GPU if there is one, and smaller on the CPU if not."""

from math import isclose

import numpy as np
import torch
import transformers

from batchspec import fast, train
from tests.benchmarks.bench_sharing import DEVICE, rollouts
from tests.benchmarks.bench_training import GPU, SIZES
from tests.benchmarks.tools import best_times, lognormal, speedup

FAMILIES = {"Qwen3.5": "qwen3_5_text", "Granite 4 (Mamba-2)": "granitemoehybrid"}


def hybrid(family, sizes):
    """Three recurrent layers to each one of attention."""
    kinds = ["full_attention" if layer % 4 == 3 else "linear_attention" for layer in range(sizes.layers)]
    settings = {
        "vocab_size": sizes.vocabulary,
        "hidden_size": sizes.hidden,
        "intermediate_size": sizes.intermediate,
    }
    settings |= {"num_attention_heads": sizes.heads, "num_key_value_heads": sizes.key_heads}
    settings |= {"num_hidden_layers": sizes.layers, "layer_types": kinds}
    if family == "qwen3_5_text":
        settings |= {"head_dim": 64, "linear_key_head_dim": 64, "linear_value_head_dim": 64}
        settings |= {"linear_num_key_heads": sizes.heads // 2, "linear_num_value_heads": sizes.heads}
    else:
        settings |= {"num_local_experts": 0, "shared_intermediate_size": sizes.intermediate}
        settings |= {"mamba_n_heads": sizes.hidden // 32, "mamba_d_head": 64, "mamba_d_state": 64}
        settings |= {"mamba_chunk_size": 64}
    torch.manual_seed(0)
    with torch.device(DEVICE):
        config = transformers.AutoConfig.for_model(family, **settings)
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16 if GPU else torch.float32
        )
    if GPU:  # The plain torch scans of a padded batch would not fit otherwise.
        model.gradient_checkpointing_enable()
    return model.train()


def compare(name, ours, theirs, at_least):
    """Each side is a model and its batches, which hold the same targets."""

    def passes(model, batches):
        batches = [
            {key: value.to(DEVICE) if torch.is_tensor(value) else value for key, value in batch.items()}
            for batch in batches
        ]
        targets = sum(int((batch["labels"][:, 1:] != -100).sum()) for batch in batches)

        def run():
            total = 0
            for batch in batches:
                loss = model(**batch | {"use_cache": False}, num_items_in_batch=targets).loss
                loss.backward()
                total += loss.detach()
            model.zero_grad()
            return total.item()

        return run

    runs = passes(*ours), passes(*theirs)
    losses = [run() for run in runs]
    assert isclose(*losses, rel_tol=1e-2 if GPU else 1e-5), losses
    speedup(name, *best_times(*runs, rounds=2), at_least=at_least)


def packing(arguments, sizes=SIZES):
    """Forward and backward passes over log-normal documents: in packed rows, against padded batches of 8."""
    width = sizes.row_lengths[0]
    lengths = lognormal(8 * sizes.steps, width, mu=np.log(width / 6))
    random = np.random.default_rng(1)
    store = fast.TokenStore.from_examples(
        [{"input_ids": random.integers(0, sizes.vocabulary, n)} for n in lengths]
    )
    collator, plan = fast.SFTCollator(0), fast.plan_packing(store.lengths, width)
    padded = [collator.gather(store, range(first, first + 8)) for first in range(0, len(store), 8)]
    count = max(1, sizes.tokens_per_step // width)
    packed = [
        collator.gather_rows(store, plan[first : first + count]) for first in range(0, len(plan), count)
    ]
    for name, family in FAMILIES.items():
        compare(
            name, (train.use_attention(hybrid(family, sizes)), packed), (hybrid(family, sizes), padded), 1.7
        )


def sharing(arguments, sizes=SIZES):
    """Forward and backward passes over 8 answers to a long prompt: with use_sharing, against the padded batch."""
    examples = [
        {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}
        for prompt, answer in rollouts(sizes, 1, shared=True)
    ]
    batches = [fast.SFTCollator(0)(examples)]
    for name, family in FAMILIES.items():
        compare(
            name, (train.use_sharing(hybrid(family, sizes)), batches), (hybrid(family, sizes), batches), 2.5
        )


BENCHMARKS = [packing, sharing]
