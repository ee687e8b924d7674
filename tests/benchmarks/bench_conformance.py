import subprocess
import sys
import tempfile
from functools import partial

import numpy as np

from batchspec import fast
from batchspec.conformance import adapters, audit, audit_step, check
from tests.benchmarks.tools import best_times, cost, lognormal, peak_bytes, report

MAX_LENGTH = 1024


def packed(count, strategy):
    """Examples of natural lengths, and their batches of 8 packed rows."""
    lengths = lognormal(count, most=8 * MAX_LENGTH)
    tokens = np.random.default_rng(1).integers(1, 50_000, lengths.sum())
    examples = [{"input_ids": ids} for ids in np.split(tokens, np.cumsum(lengths)[:-1])]
    store, collator = fast.TokenStore.from_examples(examples), fast.SFTCollator(0, return_tensors="np")
    rows = fast.plan_packing(lengths, MAX_LENGTH, strategy=strategy).rows()
    return examples, [
        collator.gather_rows(store, rows[first : first + 8]) for first in range(0, len(rows), 8)
    ]


def auditing(arguments):
    """The audit of packed batches with no dense mask, on about 1 and 10 million tokens."""
    for name, strategy, with_examples in (
        ("batches alone", "bfd_split", False),
        ("with examples, some cut", "bfd", True),
        ("with examples, some split", "bfd_split", True),
    ):
        calls = [
            partial(audit, batches, examples if with_examples else None, max_length=MAX_LENGTH)
            for examples, batches in (packed(2000, strategy), packed(20_000, strategy))
        ]
        few, many = (call() for call in calls)
        assert few.ok
        assert many.ok
        short, long = best_times(*calls, rounds=2)
        report(f"{name}: million tokens a second", many.tokens / long / 1e6, "", at_least=2)
        report(
            f"{name}: a token's time at 10 times the size",
            long / many.tokens / (short / few.tokens),
            at_most=2,
        )


def audit_memory(arguments):
    """What an audit reserves for about 7 million tokens, some of them split."""
    examples, batches = packed(12_500, "bfd_split")
    tokens = sum(len(example["input_ids"]) for example in examples)
    peak = peak_bytes(partial(audit, batches, examples, max_length=MAX_LENGTH))
    report("bytes for each token of the examples", peak / tokens, "", at_most=40)


def auditing_a_step(arguments):
    """audit_step on a right trainer, against one of its optimizer steps."""
    import datasets
    import torch
    import transformers

    from tests.models import llama

    lengths, generator = lognormal(64, most=512, mu=5).clip(2), np.random.default_rng(1)
    data = datasets.Dataset.from_list([{"input_ids": generator.integers(1, 4000, own)} for own in lengths])
    for name, padding_free, dtype in (
        ("padded", False, torch.float32),
        ("padding-free", True, torch.float32),
        ("padding-free, bfloat16", True, torch.bfloat16),
    ):
        model = llama(vocab_size=4000, hidden_size=256, intermediate_size=768).to(dtype)
        options = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 4, "max_steps": 1}
        options |= {"use_cpu": True, "save_strategy": "no", "disable_tqdm": True, "learning_rate": 0.0}
        with tempfile.TemporaryDirectory() as folder:
            collator = fast.SFTCollator(0, padding_free=padding_free)
            trainer = transformers.Trainer(
                model, transformers.TrainingArguments(folder, **options), collator, data
            )
            trainer.remove_callback(transformers.PrinterCallback)
            assert audit_step(trainer).ok
            cost(name, *best_times(partial(audit_step, trainer), trainer.train, rounds=2), at_most=5)


RUN = """
import sys, time
from batchspec.conformance import adapters, check
adapters.load_adapter(sys.argv[1])
began = time.perf_counter()
check(sys.argv[1])
print(time.perf_counter() - began)
"""


def default_runs(arguments):
    """A default conformance run in a new process, beyond the adapter's own imports, with compiled kernels."""
    check("fast", cases=1)
    for name in adapters.BUILT_IN:
        printed = subprocess.run(
            [sys.executable, "-c", RUN, name], capture_output=True, text=True, check=True
        )
        report(name, float(printed.stdout.split()[-1]), " s", at_most=20)


BENCHMARKS = [auditing, audit_memory, auditing_a_step, default_runs]
