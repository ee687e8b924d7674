import importlib.util
import os
import tempfile
import warnings
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from batchspec import data, fast
from batchspec.data.jobs.job import Running
from batchspec.data.jobs.tokenize import write_store
from batchspec.data.readers.corpus import ReadOptions
from tests.benchmarks.tools import best_times, duration, lognormal, peak_bytes, report, speedup, token_lists

MAX_LENGTH, ROWS, SHARDS = 2048, 32, 8
QUIET = {"LITDATA_DISABLE_VERSION_CHECK": "1", "LITDATA_CHECK_UPDATES": "0"}


class Loader(NamedTuple):
    """`batches` gives each batch's tokens, from the start or from a state. `state` is that of the latest loop."""

    batches: object
    state: object


def batchspec_loader(folder, shards):
    """The store lies at a URL, so every batch goes through the cache. Its batches have labels and boundaries too."""
    for number, lists in enumerate(shards):
        pq.write_table(pa.table({"input_ids": lists}), folder / f"{number}.parquet")
    write_store(f"{folder}/*.parquet", folder / "store", ReadOptions(), Running(), 1, overwrite=False)
    fsspec.filesystem("memory").put(str(folder / "store"), f"/{folder.parent.name}", recursive=True)
    latest = []

    def batches(state=None):
        store = data.read(f"memory://{folder.parent.name}")
        sampler = fast.PackedSampler(store.lengths, MAX_LENGTH, ROWS, strategy="wrapped")
        latest[:] = [feed := fast.Feed(store, sampler, fast.SFTCollator(0, padding_free=True))]
        if state is not None:
            feed.load_state_dict(state)
        return (batch["input_ids"] for [batch] in feed.uncounted_steps())

    return Loader(batches, lambda: latest[0].state_dict())


def write_chunks(folder, shards, item, **options):
    from litdata.streaming.writer import BinaryWriter

    writer = BinaryWriter(str(folder), chunk_size=options.pop("chunk_size"), **options)
    for index, document in enumerate(document for lists in shards for document in lists):
        writer[index] = item(document.values.to_numpy().copy())
    writer.done()
    writer.merge()


def litdata_loader(folder, shards):
    """Its loader for tokens, which cuts each shard into blocks and keeps no boundaries."""
    import litdata
    import torch

    size = sum(len(lists.flatten()) for lists in shards) // SHARDS
    write_chunks(folder, shards, torch.from_numpy, chunk_size=size, item_loader=litdata.TokensLoader())
    latest = []

    def batches(state=None):
        dataset = litdata.StreamingDataset(
            str(folder), item_loader=litdata.TokensLoader(MAX_LENGTH), shuffle=True
        )
        latest[:] = [loader := litdata.StreamingDataLoader(dataset, batch_size=ROWS)]
        if state is not None:
            loader.load_state_dict(state)
        return iter(loader)

    return Loader(batches, lambda: latest[0].state_dict())


def zephon_loader(folder, shards):
    """It reads documents from litdata's format, and wraps them into rows with positions."""
    from zephon import Pipeline
    from zephon.io import Dataset
    from zephon.work import StaticMixtureWorkSource

    write_chunks(folder, shards, lambda ids: {"input_ids": ids}, chunk_size=len(shards[0]))
    latest = []

    def batches(state=None):
        datasets = [Dataset.from_path("train", str(folder))]
        source = StaticMixtureWorkSource(datasets, {"train": 1.0}, chunk_size=256, shuffle_within_shard=True)
        latest[:] = [pipeline := Pipeline(source).pack_flat(MAX_LENGTH, algorithm="wrap").batch(ROWS)]
        if state is not None:
            pipeline.restore(state)
        return (batch.to_training()["input_ids"] for batch in pipeline)

    return Loader(batches, lambda: latest[0].checkpoint())


@contextmanager
def loaders(lengths):
    """batchspec's, and those of the peers that are installed, over the same documents in as many shards."""
    values, lists = token_lists(lengths)
    size = -(-len(lists) // SHARDS)
    shards = [lists[low : low + size] for low in range(0, len(lists), size)]
    makers = {"batchspec": batchspec_loader}
    if importlib.util.find_spec("litdata"):
        makers["litdata"] = litdata_loader
        if importlib.util.find_spec("zephon"):
            makers["Zephon"] = zephon_loader
    if len(makers) < 3:
        print("  Install litdata and zephon to compare with both.")
    with (
        tempfile.TemporaryDirectory() as name,
        patch.dict(os.environ, QUIET, BATCHSPEC_CACHE=f"{name}/cache"),
    ):
        for library in makers:
            Path(name, library).mkdir()
        yield values, {library: make(Path(name, library), shards) for library, make in makers.items()}


def peers(arguments, documents=40_000, rounds=2):
    """Shuffled rows of 2,048 tokens from a warm cache, in one process, against litdata and Zephon."""
    warnings.simplefilter("ignore")
    times = {}
    with loaders(lognormal(documents)) as (values, by_name):
        counts = np.bincount(values)
        for name, loader in by_name.items():
            batches = [np.asarray(batch).ravel() for batch in loader.batches()]
            served = np.bincount(np.concatenate(batches), minlength=len(counts))
            # Each library has its own order, and drops its own remainders.
            assert (served <= counts).all() and served.sum() > 0.9 * len(values), (name, served.sum())
            running = loader.batches()
            for _ in islice(running, len(batches) * 3 // 4):
                pass
            state, following = loader.state(), np.asarray(next(running))
            del running
            if not np.array_equal(next(loader.batches(state)), following):
                print(f"  {name} resumed with another batch than the one that followed.")
                assert name != "batchspec"
            epoch, first, resumed = best_times(
                partial(lambda loader: sum(1 for _ in loader.batches()), loader),
                partial(lambda loader: next(loader.batches()), loader),
                partial(lambda loader, state: next(loader.batches(state)), loader, state),
                rounds=rounds,
            )
            times[name] = epoch / served.sum(), first, resumed
            detail = f"first batch {duration(first)}, resumed at 3/4 {duration(resumed)}"
            report(f"{name}: million tokens a second", served.sum() / epoch / 1e6, "", detail=detail)
    ours = times.pop("batchspec")
    if times:
        token, first, resumed = np.min(list(times.values()), axis=0)
        report("tokens a second, against the faster peer", token / ours[0], at_least=5)
        speedup("first batch, against the faster peer", ours[1], first)
        speedup("resuming, against the faster peer", ours[2], resumed)


def opening(arguments, documents=100_000_000):
    """A store of very many documents: from its path to a batch of a few."""
    with tempfile.TemporaryDirectory() as name:
        lists = token_lists(np.full(documents // 100, 2), np.uint16)[1]
        with pa.ipc.new_stream(f"{name}/in.arrow", pa.schema([("input_ids", lists.type)])) as writer:
            writer.write_table(pa.table({"input_ids": lists}))
        write_store(
            [f"{name}/in.arrow"] * 100, Path(name, "store"), ReadOptions(), Running(), 1, overwrite=False
        )
        collator = fast.SFTCollator(0, return_tensors="np")
        chosen = np.random.default_rng(0).integers(0, documents, 32)

        def first_batch():
            return collator.gather(data.read(f"{name}/store"), chosen)

        assert first_batch()["input_ids"].tolist() == lists.take(chosen % len(lists)).to_pylist()
        report(f"seconds, at {documents:,} documents", best_times(first_batch)[0], " s", at_most=1)
        report("memory of its own", peak_bytes(first_batch) / 1e6, " MB")


BENCHMARKS = [peers, opening]
