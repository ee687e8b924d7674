"""Finding trees, and packing them."""

from functools import partial

import numpy as np
import pyarrow as pa

from batchspec import data, fast
from tests.benchmarks.tools import best_times, cost, duration, report


def agent_runs(documents, system=64, turns=8):
    """One document for each answer, in a shuffled order. Later turns leave an answer's thought out."""
    random, runs = np.random.default_rng(0), documents // turns
    past = random.integers(0, 50_000, (runs, system + 16 * turns), dtype=np.uint16)
    past[:, :system] = past[0, :system]
    lengths = system + 16 * np.arange(1, turns + 1)
    tokens = np.concatenate([past[:, :length] for length in lengths], axis=1)
    for end in np.cumsum(lengths):
        tokens[:, end - 8 : end] = random.integers(0, 50_000, (runs, 8), dtype=np.uint16)
    offsets = np.append(0, np.cumsum(np.tile(lengths, runs)))
    ids = pa.LargeListArray.from_arrays(offsets, tokens.ravel())
    table = pa.table({"input_ids": ids, "prefix_group": np.arange(runs * turns) // turns})
    return table.take(random.permutation(len(table)))


def distinct_tokens(store):
    """Counted with no help from batchspec: in sorted order, a document adds what the one before lacks."""
    total, before = 0, np.empty(0, int)
    for ids in map(np.array, sorted(store.read_column("input_ids"))):
        size = min(len(ids), len(before))
        total += len(ids) - int(np.append(ids[:size] != before[:size], True).argmax())
        before = ids
    return total


def finding(arguments, documents=1_000_000):
    """Finding the trees among a million documents and planning their rows, beside a tenth of them."""
    tables = agent_runs(documents), agent_runs(documents // 10)

    def plan(table, share):
        return fast.PackedSampler(fast.TokenStore.from_arrow(table).trees(share), 4096, 8)

    for name, share in (("within prefix groups", None), ("by content", True)):
        assert plan(tables[1], share).serves_trees
        whole, tenth = best_times(*(partial(plan, table, share) for table in tables), rounds=3)
        report(f"{name}: {documents:,} documents", whole, " s", at_most=10)
        cost(f"{name}: ten times the documents", whole, tenth, at_most=20)


def computed(arguments, documents=800, max_length=16_384):
    """The tokens that rows of trees hold, over the distinct tokens. It takes --runs, or else makes runs up."""
    if getattr(arguments, "runs", None):
        store = data.read(arguments.runs)
    else:
        store = fast.TokenStore.from_arrow(agent_runs(documents, system=max_length // 16))
    distinct = distinct_tokens(store)
    report("flat documents", int(store.lengths.sum()) / distinct, detail=f"{distinct:,} are distinct")
    for name, share, target in (("within prefix groups", None, None), ("by content", True, 1.2)):
        sampler = fast.PackedSampler(store.trees(share), max_length, 1, overlong="error")
        collator = fast.SFTCollator(0, max_length=max_length, return_tensors="np")
        [seconds] = best_times(partial(collate_all, collator, store, sampler), rounds=2)
        assert collator.ledger.tokens_out == 2 * sampler.ledger.tokens_out
        each = duration(seconds / len(sampler))
        detail = f"{len(sampler)} rows, {sampler.ledger.fill:.0%} full; {each} to collate one"
        report(name, sampler.ledger.tokens_out / distinct, at_most=target, detail=detail)


def collate_all(collator, store, sampler):
    for rows in sampler:
        collator.gather_rows(store, rows)


BENCHMARKS = [finding, computed]
