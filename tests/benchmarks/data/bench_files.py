import json
import os
import shutil
import struct
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from batchspec import data
from tests.benchmarks.tools import best_times, cost, lognormal, report, speedup, token_lists
from tests.helpers import run_python, write_jsonl

command = partial(run_python, "-m", "batchspec.cli")
PEER = """
import sys, tempfile, datasets, trl
with tempfile.TemporaryDirectory() as cache:
    dataset = datasets.load_dataset("json", data_files=sys.argv[1], split="train", cache_dir=cache)
    trl.pack_dataset(dataset, 2048).to_parquet(sys.argv[2])
"""
PLANNING = """
import sys, numpy, batchspec.fast
batchspec.fast.plan_packing(numpy.load(sys.argv[1]), int(sys.argv[2]))
"""


def write_megatron(stem, tokens):
    lengths = lognormal(tokens // 545)
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, len(lengths), len(lengths) + 1)
    arrays = lengths.astype("<i4"), (np.cumsum(lengths) - lengths) * 2, np.arange(len(lengths) + 1)
    stem.with_suffix(".idx").write_bytes(header + b"".join(array.tobytes() for array in arrays))
    block = np.random.default_rng(0).integers(0, 50_000, 2**24, dtype=np.uint16)
    with stem.with_suffix(".bin").open("wb") as file:
        for done in range(0, lengths.sum(), len(block)):
            file.write(block[: lengths.sum() - done])
    os.sync()
    return len(lengths), int(lengths.sum())


def watched(*arguments, program=("-m", "batchspec.cli")):
    """A command's seconds, and the most heap that it was seen to hold. It needs Linux."""
    began, peak = time.perf_counter(), 0
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, *program, *map(str, arguments)], **quiet) as run:
        while run.poll() is None:
            lines = Path(f"/proc/{run.pid}/status").read_text().splitlines()
            peak = max([peak, *(int(line.split()[1]) * 1024 for line in lines if line.startswith("RssAnon"))])
            time.sleep(0.01)
    assert run.returncode == 0
    return time.perf_counter() - began, peak


def copy_file(source, target, flush):
    shutil.copyfile(source, target)
    if flush:
        with open(target, "r+b") as file:
            os.fsync(file.fileno())


def write_arrow(path, tokens):
    """As datasets writes it: a stream of batches of 1,000 documents, with 32-bit tokens."""
    batch = pa.record_batch({"input_ids": token_lists(lognormal(100_000))[1]})
    times = tokens // len(batch["input_ids"].values)
    with pa.ipc.new_stream(str(path), batch.schema) as writer:
        for _ in range(times):
            for low in range(0, len(batch), 1000):
                writer.write_batch(batch.slice(low, 1000))
    os.sync()
    return times * len(batch["input_ids"].values)


def pack_and_copy(source, tokens):
    """The best times of packing a file, of copying it with a flush and without, and the most heap."""
    out, runs = source.with_name("out"), []
    for _ in range(3):
        seconds, heap = watched(
            "pack", source, "--max-length", 2048, "--strategy", "bfd_split", "--output", out
        )
        assert data.read(out).lengths.sum() == tokens
        shutil.rmtree(out)
        copies = []
        for flush in (True, False):
            os.sync()
            copies += best_times(partial(copy_file, source, out, flush), rounds=1)
            out.unlink()
        runs.append((seconds, *copies, -heap))
    ours, flushed, unflushed, heap = np.min(runs, axis=0)
    return ours, flushed, unflushed, int(-heap)


def against_copies(tokens, ours, flushed, unflushed):
    cost(f"{tokens:,} tokens, over a flushed copy", ours, flushed, 2)
    cost("  over a copy into the page cache", ours, unflushed, 2)


def out_of_core(arguments):
    """Packing a Megatron file of 16-bit tokens into Arrow shards, at 2,048 with bfd_split. It needs 13 GB of disk."""
    seconds = []
    for size in (3 * 10**8, 3 * 10**9):
        with tempfile.TemporaryDirectory() as name:
            documents, tokens = write_megatron(Path(name, "corpus"), size)
            *times, heap = pack_and_copy(Path(name, "corpus.bin"), tokens)
        seconds.append(times[0])
    against_copies(tokens, *times)
    report("heap", heap // 2**20, " MiB", at_most=(2**30 + 64 * documents) // 2**20)
    cost("time, over that of a tenth of them", seconds[1], seconds[0], 10)


def arrow_to_arrow(arguments):
    """The same from an Arrow file of 6 GB."""
    with tempfile.TemporaryDirectory() as name:
        source = Path(name, "corpus.arrow")
        tokens = write_arrow(source, 15 * 10**8)
        against_copies(tokens, *pack_and_copy(source, tokens)[:3])


def whole_command(arguments):
    """Tokenized JSON Lines to packed Parquet, against load_dataset, trl.pack_dataset and to_parquet."""
    with tempfile.TemporaryDirectory() as name:
        source, ours, theirs = (Path(name, file) for file in ("in.jsonl", "ours.parquet", "theirs.parquet"))
        values, lists = token_lists(lognormal(200_000, 2048))
        with source.open("w") as file:
            file.writelines(json.dumps({"input_ids": ids.as_py()}) + "\n" for ids in lists)
        flags = "--max-length", 2048, "--window", 1000, "--output", ours, "--overwrite"
        times = best_times(
            partial(command, "pack", source, *flags),
            partial(run_python, "-c", PEER, source, theirs),
            rounds=2,
        )
        assert pq.read_table(ours).cast(pq.read_schema(theirs)).equals(pq.read_table(theirs))
    speedup(f"{len(values):,} tokens", *times, 3)


def stats(arguments):
    """batchspec stats on 1M tokenized Parquet rows, at three lengths."""
    with tempfile.TemporaryDirectory() as name:
        values, lists = token_lists(lognormal(10**6, mu=5))
        pq.write_table(pa.table({"input_ids": lists}), Path(name, "in.parquet"), row_group_size=50_000)
        [seconds] = best_times(partial(command, "stats", name, "--max-length", "512,1024,2048"), rounds=2)
    report(f"{len(values):,} tokens", seconds, " s", at_most=10)


def stats_memory(arguments):
    """The heap of batchspec stats on 10M documents, over that of a process that plans them with bfd."""
    with tempfile.TemporaryDirectory() as name:
        lengths, saved = lognormal(10**7, mu=2.5), Path(name, "lengths.npy")
        np.save(saved, lengths)
        table = pa.table({"input_ids": token_lists(lengths)[1]})
        pq.write_table(table, Path(name, "in.parquet"), row_group_size=50_000)
        with pa.ipc.new_stream(f"{name}/in.arrow", table.schema) as writer:
            writer.write_table(table)
        del table
        _, planning = watched(saved, 64, program=("-c", PLANNING))
        for file, asked in (("in.arrow", "64"), ("in.arrow", "4,64,131072"), ("in.parquet", "64")):
            seconds, heap = watched("stats", Path(name, file), "--max-length", asked)
            detail = f"{heap >> 20} MiB against {planning >> 20} MiB, in {seconds:.1f} s"
            report(f"{file} at {asked}", heap / planning, at_most=2, detail=detail)


def tokenizing(arguments):
    """Reading and tokenizing JSON Lines, against the tokenizer's batch call on the texts in memory."""
    from transformers import AutoTokenizer

    from batchspec.cli.demo import docstrings

    texts = [text.decode() for text in docstrings()] * 20
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2", model_max_length=10**9)
    with tempfile.TemporaryDirectory() as name:
        ours = partial(
            data.read,
            write_jsonl(Path(name, "in.jsonl"), [{"text": text} for text in texts]),
            tokenizer=tokenizer,
        )
        assert ours()[7]["input_ids"][:-1] == tokenizer(texts[7]).input_ids
        backend = tokenizer.backend_tokenizer
        times = best_times(
            ours,
            partial(tokenizer, texts),
            lambda: [own.ids for own in backend.encode_batch_fast(texts)],
            rounds=3,
        )
    speedup("against tokenizer(texts)", times[0], times[1], 0.8)
    speedup("against the ids of the Rust encode_batch_fast", times[0], times[2], 0.8)


BENCHMARKS = [out_of_core, arrow_to_arrow, whole_command, stats, stats_memory, tokenizing]
