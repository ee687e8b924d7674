import warnings
from functools import partial

import numpy as np
import pyarrow as pa
import pytest

from batchspec import fast
from batchspec.spec import OptionError
from tests.benchmarks.tools import best_times, cost, duration, lognormal, peak_bytes, report, token_lists

MAX_LENGTH, ROWS = 2048, 64
WEIGHTS = {"web": 0.6, "code": 0.3, "books": 0.1}


def corpus(documents):
    """Three sources whose documents differ in length, each with about its weight's share of the tokens."""
    return {
        "web": lognormal(documents * 79 // 100, mu=5.8),
        "code": lognormal(documents * 20 // 100, mu=6.5),
        "books": lognormal(documents // 100, mu=8.4),
    }


def throughput(arguments):
    """Tokens a second from three Arrow sources into rows of 2,048, against interleave_datasets and TRL's packing."""
    import datasets
    import trl

    warnings.simplefilter("ignore")
    lengths = corpus(200_000)
    sources = {
        name: datasets.Dataset(pa.table({"input_ids": token_lists(each)[1]}), fingerprint=name)
        for name, each in lengths.items()
    }
    # The peer mixes documents, so it is given the odds that aim at the same shares of the tokens.
    odds = np.array([WEIGHTS[name] / each.mean() for name, each in lengths.items()])

    def theirs():
        mixed = datasets.interleave_datasets(list(sources.values()), (odds / odds.sum()).tolist(), seed=0)
        packed = trl.pack_dataset(mixed, MAX_LENGTH, strategy="bfd_split")
        return sum(len(chunk.flatten()) for chunk in packed.data["input_ids"].chunks)

    their_tokens = theirs()
    steps = their_tokens // (ROWS * MAX_LENGTH)

    def ours():
        stores = {name: fast.TokenStore.from_arrow(source) for name, source in sources.items()}
        by_name = {name: store.lengths for name, store in stores.items()}
        sampler = fast.MixedSampler(by_name, WEIGHTS, MAX_LENGTH, ROWS, steps=steps)
        store = fast.TokenStore.concatenate(stores)
        collator = fast.SFTCollator(0, padding_free=True, return_tensors="np")
        return sum(collator.gather_rows(store, step)["input_ids"].size for step in sampler)

    our_tokens = ours()
    assert 0.99 * their_tokens < our_tokens <= their_tokens
    our_time, their_time = best_times(ours, theirs, rounds=3)
    our_rate, their_rate = our_tokens / our_time, their_tokens / their_time
    report(
        f"{our_tokens:,} tokens, planned and gathered",
        our_rate / their_rate,
        at_least=15,
        detail=f"{our_rate / 1e6:,.0f}M against {their_rate / 1e6:,.1f}M tokens a second",
    )


def scale(arguments):
    """A MixedSampler of ten million documents and a million steps of 64 rows."""
    sources = corpus(10**7)
    stages = [(0, WEIGHTS), (900_000, {"web": 0.2, "code": 0.5, "books": 0.3})]
    build = partial(fast.MixedSampler, weights=stages, max_length=MAX_LENGTH, rows_per_step=ROWS, steps=10**6)
    [seconds] = best_times(lambda: build(sources).step(0), rounds=2)
    report("from the lengths to the first step", seconds, " s", at_most=10)

    sampler = build(sources)

    def serve(steps):
        for step in steps:
            sampler.step(step)

    early, late = range(1000), range(10**6 - 1000, 10**6)
    times = best_times(partial(serve, late), partial(serve, early))
    cost("a step of the last thousand, over one of the first", *(time / 1000 for time in times), 1.5)
    [seconds] = best_times(partial(serve, np.random.default_rng(0).integers(0, 10**6, 1000)))
    report("a step at random, over the next step", seconds / times[1], detail=duration(seconds / 1000))

    report("peak memory for each document", peak_bytes(partial(build, sources)) / 10**7, " B", at_most=64)
    longer = {name: lengths * 101 for name, lengths in sources.items()}
    report("the same with 101 times the tokens", peak_bytes(partial(build, longer)) / 10**7, " B", at_most=64)


def many_sources(arguments):
    """The same documents and steps, as 300 sources."""
    sources = {str(number): lengths for number, lengths in enumerate(np.array_split(lognormal(10**7), 300))}
    weights = {name: 1 / (1 + number) for number, name in enumerate(sources)}
    build = partial(fast.MixedSampler, sources, weights, MAX_LENGTH, ROWS, steps=10**6)
    [seconds] = best_times(lambda: build().step(0), rounds=1)
    report("from the lengths to the first step", seconds, " s")


def steps(arguments):
    """Making a MixedSampler of ten times the steps, and refusing one of ten million steps that passes max_passes."""
    build = partial(fast.MixedSampler, corpus(10_000), WEIGHTS, MAX_LENGTH, ROWS)
    long, short = best_times(partial(build, steps=10**6), partial(build, steps=10**5), rounds=3)
    report("a million steps, over a hundred thousand", long / short, at_most=12, detail=duration(long))

    def refuse():
        with pytest.raises(OptionError, match="MIX-7"):
            build(steps=10**7, max_passes=4)

    refused, shortest = best_times(refuse, partial(build, steps=1))
    report(
        "the refusal, over making a run of one step", refused / shortest, at_most=2, detail=duration(refused)
    )


BENCHMARKS = [throughput, scale, many_sources, steps]
