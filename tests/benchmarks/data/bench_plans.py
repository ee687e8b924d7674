import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from batchspec import data, fast
from batchspec.data.jobs.job import Running
from batchspec.data.jobs.tokenize import write_store
from batchspec.data.readers.corpus import ReadOptions
from tests.benchmarks.tools import duration, report, token_lists

MAX_LENGTH, ROWS = 64, 64  # Documents are short too, so a step has some 500 of them, as a real one does.
SAMPLERS = {
    "PackedSampler": lambda store: fast.PackedSampler(store, MAX_LENGTH, ROWS),
    "MixedSampler": lambda store: fast.MixedSampler(
        {"web": store}, {"web": 1}, MAX_LENGTH, ROWS, steps=store.total_tokens // (MAX_LENGTH * ROWS)
    ),
    "DDSampler": lambda store: fast.DDSampler(
        store, MAX_LENGTH * ROWS, min_length=4, max_length=8, tails="pack"
    ),
}


def write_repeated_store(folder, documents, times):
    """A store of one shard, which its manifest lists so many times. Nothing that reads it can tell."""
    folder.mkdir()
    _, lists = token_lists(np.random.default_rng(0).integers(2, 16, documents), np.uint16)
    pq.write_table(pa.table({"input_ids": lists}), folder / "tokens.parquet")
    write_store(
        str(folder / "tokens.parquet"), folder / "store", ReadOptions(), Running(), 2**40, overwrite=False
    )
    path = folder / "store" / "_manifest.json"
    manifest = json.loads(path.read_text())
    manifest |= {name: times * manifest[name] for name in ("shards", "rows", "tokens")}
    path.write_text(json.dumps(manifest | {"identity": f"{times:064x}"}))
    return folder / "store"


def own_bytes():
    """The resident memory that no other process can share. It needs Linux."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("RssAnon"))


def start_a_rank(folder, kind, place):
    """In a process of its own: from opening the store to the first batch, `place` of the way through the run."""
    import torch  # noqa: F401  A trainer has it already.

    imported, began = own_bytes(), time.perf_counter()
    store = data.read(folder)
    feed = fast.Feed(store, SAMPLERS[kind](store), fast.SFTCollator(0))
    step = int(float(place) * len(feed))
    feed.load_state_dict(feed.state_dict() | {"next_step": step})
    batch = next(iter(feed)).batches[0]
    figures = {"seconds": time.perf_counter() - began, "bytes": own_bytes() - imported, "imported": imported}

    began = time.perf_counter()
    pieces = data.locate(feed.plan_dict(), step)
    figures["locate"] = time.perf_counter() - began
    first_row = [token for piece in pieces if piece.row == 0 for token in piece.tokens]
    assert batch["input_ids"][0, : len(first_row)].tolist() == first_row
    Path(folder).with_name("plan.json").write_text(json.dumps(feed.plan_dict()))
    print(json.dumps(figures | {"step": step}))


def starting(arguments, documents=10**6, repeats=(1, 100), kinds=tuple(SAMPLERS)):
    """A new process's first batch from a stored plan, after its imports, and locating that step."""
    with tempfile.TemporaryDirectory() as temporary:
        environment = os.environ | {"BATCHSPEC_CACHE": f"{temporary}/cache"}

        def run(*words):
            command = [sys.executable, "-m", *map(str, words)]
            return subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout

        for times in repeats:
            store = write_repeated_store(Path(temporary, str(times)), documents, times)
            for kind in kinds:
                planning, *starts = (json.loads(run(__name__, store, kind, place)) for place in (0, 0, 0.99))
                print(
                    f"  {times * documents:,} documents, {kind}: planned in {duration(planning['seconds'])}"
                )
                for start in starts:
                    report(f"first batch at step {start['step']:,}", start["seconds"], " s", at_most=2)
                    detail = f"the imports take {start['imported'] / 1e6:.0f} MB more"
                    report("its own memory", start["bytes"] / 1e6, " MB", at_most=300, detail=detail)
                report("data.locate", starts[-1]["locate"], " s", at_most=1)
            began = time.perf_counter()
            run("batchspec.cli", "locate", store.with_name("plan.json"), starts[-1]["step"])
            report("batchspec locate, with its imports", time.perf_counter() - began, " s", at_most=1)


BENCHMARKS = [starting]

if __name__ == "__main__":
    start_a_rank(*sys.argv[1:])
