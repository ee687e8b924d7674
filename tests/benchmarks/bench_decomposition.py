import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from batchspec import fast
from tests.benchmarks.tools import (
    best_times,
    cost,
    histogram,
    lognormal,
    peak_bytes,
    report,
    speedup,
    token_lists,
)

STEP = 2**19


def sampler(arguments):
    """Building a DDSampler and reaching its last step, against one NumPy permutation of the pieces."""

    def late_step(lengths):
        built = fast.DDSampler(lengths, STEP)
        return built.step(built.num_steps - 1)

    lengths = lognormal(10**7)
    pieces = len(fast.decompose(lengths))
    times = best_times(
        partial(late_step, lengths), partial(np.random.default_rng(0).permutation, pieces), rounds=7
    )
    speedup(f"10M documents, {pieces:,} pieces", *times, 3)

    built = fast.DDSampler(lengths, STEP, curriculum="uniform", scale_odds=True)
    first, *_, last = np.flatnonzero(built.step_lengths() == 1024)
    cost(
        "the last step of length 1,024, over the first",
        *best_times(partial(built.step, last), partial(built.step, first), calls=200),
        1.1,
    )

    lengths = np.tile(lengths, 10)
    report(
        "100M documents, memory for each",
        peak_bytes(partial(late_step, lengths)) / len(lengths),
        " B",
        at_most=16,
    )
    lengths = np.full(2**20, 2**20 + 8191)
    [seconds] = best_times(partial(late_step, lengths))
    report(f"a schedule of {fast.DDSampler(lengths, STEP).num_steps:,} steps", seconds, " s", at_most=1)


def gathering(arguments):
    """Gathering steps of 524,288 tokens from a mapped file, against plain copies of as many tokens into int64."""
    _, lists = token_lists(lognormal(300_000), np.uint16)
    with tempfile.TemporaryDirectory() as folder:
        path, table = str(Path(folder, "tokens.arrow")), pa.table({"input_ids": lists})
        with pa.ipc.new_stream(path, table.schema) as writer:
            writer.write_table(table)
        table = pa.ipc.open_stream(pa.memory_map(path)).read_all()
        store, values = fast.TokenStore.from_arrow(table), table["input_ids"].chunk(0).values.to_numpy()
        steps, collator = list(fast.DDSampler(store.lengths, STEP)), fast.SFTCollator(0, return_tensors="np")
        document, start, length = steps[0][0][0]
        assert (
            collator.gather_rows(store, steps[0])["labels"][0].tolist()
            == store[document]["input_ids"][start:][:length]
        )

        def gather():
            for step in steps:
                collator.gather_rows(store, step)

        def copy(outputs):
            for k in range(len(steps)):
                _held = [values[k * STEP : (k + 1) * STEP].astype(np.int64) for _ in range(outputs)]

        ours, one, three = (
            time / len(steps) for time in best_times(gather, partial(copy, 1), partial(copy, 3))
        )
    speedup("three outputs, against one copy", ours, one, 0.5)
    speedup("three outputs, against three copies", ours, three, 0.5)


def wikipedia(arguments):
    """The buckets of a published length histogram."""
    if (lengths := histogram(arguments, "wikipedia_documents")) is not None:
        plan = fast.decompose(lengths)
        pieces = np.unique(plan.lengths, return_counts=True)[1].tolist()
        assert pieces == [366_991, 245_593, 147_042, 74_941, 33_147, 27_895]
        assert plan.ledger.dropped == {"tail": 125_619_340}
        assert fast.DDSampler(lengths, STEP).num_steps == 1690
        report(
            "tail at a minimum of 256",
            100 * plan.ledger.dropped["tail"] / plan.ledger.tokens_in,
            "%",
            detail=f"pieces: {pieces}",
        )


def tails(arguments):
    """An epoch of that histogram with its tails packed, against one with its tails dropped."""
    if (lengths := histogram(arguments, "wikipedia_documents")) is None:
        return
    shares, attended = {}, {}
    for way in ("drop", "pack"):
        built = fast.DDSampler(lengths, STEP, tails=way)
        served = np.concatenate([step.lengths for step in built])
        assert served.sum() == built.ledger.tokens_out
        shares[way] = 100 * served.sum() / lengths.sum()
        attended[way] = (served * (served + 1) // 2).sum() / served.sum()
    detail = f"{shares['drop']:.2f}% with tails dropped; the steps are {built.ledger.fill:.3%} full"
    report("tokens that are trained on", shares["pack"], "%", at_least=99.5, detail=detail)
    detail = f"a token attends to {attended['pack']:,.0f} against {attended['drop']:,.0f}"
    report("attention for each token", attended["pack"] / attended["drop"], at_most=1, detail=detail)


BENCHMARKS = [sampler, gathering, wikipedia, tails]
