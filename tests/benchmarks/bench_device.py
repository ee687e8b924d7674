"""The GPU benchmarks. Their further arguments let a test run them in miniature on the CPU."""

import time
from functools import partial
from itertools import islice

import numpy as np
import pyarrow as pa
import torch

from batchspec import fast
from tests.benchmarks.tools import best_times, cost, lognormal, report, speedup, token_lists


def ready(device):
    if device == "cuda":
        print(
            f"  on {torch.cuda.get_device_name()}"
            if torch.cuda.is_available()
            else "  skipped: no CUDA device"
        )
    return device != "cuda" or torch.cuda.is_available()


def finished(function, device, calls):
    """The function called many times, and then a wait for the device."""

    def run():
        for _ in range(calls):
            function()
        if device == "cuda":
            torch.cuda.synchronize()

    return run


def device_times(device, *functions):
    calls = 50 if device == "cuda" else 1
    return [seconds / calls for seconds in best_times(*(finished(own, device, calls) for own in functions))]


def gathering(arguments, device="cuda", rows=(64, 4096), width=8192):
    """Whole gather calls for ids, mask and labels, against only filling the output."""
    if not ready(device):
        return
    random = np.random.default_rng(0)
    host = fast.TokenStore.from_arrow(
        pa.table({"input_ids": token_lists(random.integers(width // 2, 2 * width, 8192))[1]})
    )
    stores, collator = (host.to(device), host.to(device, fused=False)), fast.SFTCollator(0, max_length=width)
    for count in rows:
        indices = random.permutation(len(host))[:count]
        for key, value in collator.gather(host, indices).items():
            assert all(collator.gather(store, indices)[key].cpu().equal(value) for store in stores)
        fill = partial(torch.ones, 3, count, width, dtype=torch.int64, device=device)
        fused, plain, filling = device_times(
            device, *(partial(collator.gather, store, indices) for store in stores), fill
        )
        report(f"{count:,} x {width:,}", fused * 1e6, " us", at_most=100 if count == 64 else None)
        cost("  over filling the output", fused, filling, 1.5 if count == 4096 else None)
        speedup("  against plain torch operations", fused, plain)


def masks(arguments, device="cuda", width=65_536):
    """block_mask against torch's create_block_mask, compiled."""
    from torch.nn.attention.flex_attention import create_block_mask

    if ready(device):
        lengths = [
            length for _, _, length in fast.plan_packing(lognormal(4096), width, strategy="wrapped")[0]
        ]
        owners = torch.repeat_interleave(torch.tensor(lengths)).to(device)
        create = torch.compile(create_block_mask) if device == "cuda" else create_block_mask
        theirs = partial(
            create, lambda b, h, q, k: (k <= q) & (owners[q] == owners[k]), 1, 1, width, width, device
        )
        ours = partial(fast.block_mask, lengths, device=device)
        assert ours().to_dense().equal(theirs().to_dense())
        speedup(f"{width:,} tokens, against create_block_mask", *device_times(device, ours, theirs), 10)


def training(arguments, device="cuda", width=8192, hidden=1024, layers=24, steps=30):
    """Training a Llama of about 410M parameters on padded, packed and decomposed batches."""
    if not ready(device):
        return
    from transformers import LlamaConfig, LlamaForCausalLM

    gpu, rows = device == "cuda", 2
    lengths = lognormal(40 * steps * rows, width, mu=np.log(width / 16), sigma=1.2)
    store = fast.TokenStore.from_arrow(pa.table({"input_ids": token_lists(lengths)[1]})).to(device)
    collator, plan = fast.SFTCollator(0, max_length=width), fast.plan_packing(lengths, width)
    order = np.random.default_rng(0).permutation(len(plan))
    decomposed = fast.DDSampler(
        lengths, rows * width, min_length=width // 32, max_length=width, curriculum="uniform", scale_odds=True
    )

    def packed(step):
        batch = collator.gather_rows(store, [plan[row] for row in order[step * rows :][:rows]])
        return batch | {"attention_mask": (fast.block_mask if gpu else fast.additive_mask)(batch)}

    layouts = {
        "padded": lambda: (
            collator.gather(store, range(step * rows, (step + 1) * rows)) for step in range(steps)
        ),
        "packed": lambda: map(packed, range(steps)),
        "DD": lambda: (collator.gather_rows(store, step) for step in islice(decomposed, steps)),
    }
    shape = {
        "hidden_size": hidden,
        "intermediate_size": hidden * 11 // 4,
        "num_attention_heads": hidden // 64,
    }
    for name, batches in layouts.items():
        attention = "flex_attention" if name == "packed" and gpu else "sdpa"
        config = LlamaConfig(
            vocab_size=50_304,
            num_hidden_layers=layers,
            attn_implementation=attention,
            use_cache=False,
            **shape,
        )
        model = LlamaForCausalLM(config).to(device, torch.bfloat16 if gpu else torch.float32)
        optimizer = torch.optim.AdamW(model.parameters(), fused=gpu)

        def epoch(model=model, optimizer=optimizer, batches=batches):
            for batch in batches():
                model(**batch).loss.backward()
                optimizer.step()
                optimizer.zero_grad()

        if gpu:  # The same batches once before, to compile for their shapes.
            finished(epoch, device, 1)()
        before, began = collator.ledger.tokens_out, time.perf_counter()
        finished(epoch, device, 1)()
        rate = (collator.ledger.tokens_out - before) / (time.perf_counter() - began)
        report(
            f"{name}: real tokens a second",
            int(rate),
            "",
            detail=f"{model.num_parameters() / 1e6:.0f}M parameters",
        )


BENCHMARKS = [gathering, masks, training]
