"""Stores, inputs and outputs on S3."""

import json
import os
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from threading import Event

import numpy as np
import pytest

from batchspec import data, fast
from batchspec.spec import InputError, OptionError
from tests.data import files
from tests.helpers import ROOT

ROWS = [{"input_ids": list(range(number, number + 100 + number % 50))} for number in range(120)]
TOKENIZE = ["--shard-size", "16kB", "--json"]


def put_inputs(s3):
    Path("in").mkdir()
    for number in range(6):
        Path(f"in/{number}.jsonl").write_text(files.jsonl(ROWS[20 * number : 20 * number + 20]))
    s3.direct.put("in", f"{s3.url}/in", recursive=True)


@pytest.fixture
def stored(s3, cli):
    """The manifest of a store of six shards, which is both in the bucket and here."""
    put_inputs(s3)
    assert cli("tokenize", "in", "--output", "store", *TOKENIZE).code == 0
    s3.direct.put("store", f"{s3.url}/store", recursive=True)
    return data.read_manifest("store")


def feed_of(store, **options):
    sampler = fast.PackedSampler(store.lengths, 256, 2, strategy="bfd_split")
    return fast.Feed(store, sampler, fast.SFTCollator(0, padding_free=True), **options)


def steps_of(store, **options):
    return [[batch["input_ids"].tolist() for batch in step.batches] for step in feed_of(store, **options)]


def shards_fetched(s3):
    return Counter(path for method, path in s3.proxy.requests if method == "GET" and path.endswith(".arrow"))


def names_asked(s3):
    return {path.rpartition("/")[2] for _, path in s3.proxy.requests}


def cached_bytes():
    return sum(path.stat().st_size for path in Path("cache").rglob("content"))


def test_shards_come_when_needed_once_for_all_workers_and_then_stay(s3, stored):
    store = data.read(f"{s3.url}/store", storage_options=s3.options)
    assert (store.identity, len(store), names_asked(s3)) == (stored["identity"], 120, {"_manifest.json"})
    assert (store[45], store.origin(45)[:3]) == (ROWS[45], ("in/2.jsonl", "line", 6))
    assert len(shards_fetched(s3)) == 1
    expected = steps_of(data.read("store"))
    assert steps_of(store, num_workers=2) == expected
    assert list(shards_fetched(s3).values()) == [1] * 6
    s3.proxy.requests.clear()
    assert steps_of(data.read(f"{s3.url}/store", storage_options=s3.options)) == expected
    assert names_asked(s3) == {"_manifest.json"}


def test_a_loader_fetches_ahead(s3, stored):
    store = data.read(f"{s3.url}/store", storage_options=s3.options)
    loader = iter(fast.DeviceLoader(store, [[0], [1], [2], [119]], fast.SFTCollator(0), "cpu", prefetch=0))
    next(loader)
    deadline = time.monotonic() + 30
    while cached_bytes() < stored["shards"][0]["bytes"] + stored["shards"][-1]["bytes"]:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    s3.proxy.fault = lambda method, path: "error"
    assert list(loader)[-1]["input_ids"].tolist() == [ROWS[119]["input_ids"]]


def test_a_server_that_fails_at_times_gives_the_same_results(s3, stored, cli):
    faults, seen = iter(["stall", *["error", "cut", "garble"] * 99]), set()

    def fail_the_first_try(method, path):
        if path.endswith((".arrow", ".index")) and (method, path) not in seen:
            seen.add((method, path))
            return next(faults) if method == "GET" else "error"

    s3.proxy.fault = fail_the_first_try
    assert steps_of(data.read(f"{s3.url}/store", storage_options=s3.impatient)) == steps_of(
        data.read("store")
    )
    result = cli("tokenize", f"{s3.url}/in", "--output", f"{s3.url}/again", *TOKENIZE, *s3.flags)
    assert json.loads(result.out)["identity"] == stored["identity"]
    again = data.read(f"{s3.url}/again", storage_options=s3.options)
    assert (list(again), again.origin(119)[:3]) == (ROWS, (f"{s3.url}/in/5.jsonl", "line", 20))
    assert b"made-up" not in s3.direct.cat_file(f"{s3.url}/again/_manifest.json")


@pytest.mark.parametrize("fault", ["error", "cut", "garble"])
def test_a_server_that_keeps_failing_gives_an_error_that_names_the_object(s3, stored, fault):
    name = stored["shards"][2]["file"]
    s3.proxy.fault = lambda method, path: fault if path.endswith(name) else None
    store = data.read(f"{s3.url}/store", storage_options=s3.options)
    with pytest.raises(InputError, match=f"{s3.url}/store/{name} cannot be read"):
        store[45]
    assert (cached_bytes(), list(Path("cache").rglob("partial"))) == (0, [])
    s3.proxy.fault = lambda method, path: None
    assert store[45] == ROWS[45]


def test_an_object_that_changed_is_refused_by_name(s3, stored):
    first, second = (f"{s3.url}/store/{shard['file']}" for shard in stored["shards"][:2])
    s3.direct.pipe_file(first, s3.direct.cat_file(first).replace(b"\x07\0\0\0", b"\x08\0\0\0"))
    s3.direct.rm_file(second)
    store = data.read(f"{s3.url}/store", storage_options=s3.options)
    for document, words in [(0, f"{first} cannot be read: it has changed"), (20, f"{second} is gone")]:
        with pytest.raises(InputError, match=words):
            store[document]

    def write_meanwhile(method, path):
        if method == "GET" and path.endswith("3.jsonl"):
            s3.direct.pipe_file(f"{s3.url}/in/3.jsonl", b'{"input_ids": [1]}\n')

    s3.proxy.fault = write_meanwhile
    with pytest.raises(InputError, match=f"{s3.url}/in/3.jsonl has changed"):
        data.read(f"{s3.url}/in", storage_options=s3.options)
    assert len(data.read(f"{s3.url}/in", storage_options=s3.options)) == 101
    s3.direct.pipe_file(f"{s3.url}/in/3.jsonl", b'{"input_ids": [2]}\n')
    s3.proxy.fault = lambda method, path: None
    assert data.read(f"{s3.url}/in/*3*", storage_options=s3.options)[0] == {"input_ids": [2]}


def test_a_corpus_passes_through_a_smaller_cache(s3, stored, cli, monkeypatch):
    size = 2 * max(shard["bytes"] for shard in stored["shards"])
    monkeypatch.setenv("BATCHSPEC_CACHE_SIZE", str(size))
    store = data.read(f"{s3.url}/store", storage_options=s3.options)
    collator = fast.SFTCollator(0, return_tensors="np")
    for document in range(0, 120, 10):
        assert collator.gather(store, [document])["input_ids"].tolist() == [ROWS[document]["input_ids"]]
        assert cached_bytes() <= size
    if Path("/proc/self/maps").exists():  # A map would keep the room of a removed file.
        assert Path("/proc/self/maps").read_text().count(os.path.abspath("cache")) <= 2
    with pytest.raises(
        OptionError, match=f"the cache .* is full: with {s3.url}/store/data.*BATCHSPEC_CACHE_SIZE"
    ):
        collator.gather(store, np.arange(0, 120, 20))
    refused = cli("pack", f"{s3.url}/in", "--max-length", 256, "--output", f"{s3.url}/out", *s3.flags)
    assert f"is full: with {s3.url}/in/0.jsonl" in refused.err
    assert not s3.direct.find(f"{s3.url}/out")
    result = cli("tokenize", f"{s3.url}/in", "--output", "again", *TOKENIZE, *s3.flags)
    assert json.loads(result.out)["identity"] == stored["identity"]
    assert cached_bytes() <= size


@pytest.mark.parametrize(
    ("command", "last"),
    [
        (["tokenize", *TOKENIZE], "/data-00003"),
        (["pack", "--max-length", "256", "--shard-tokens", "5000"], "/_manifest"),
    ],
    ids=["tokenize", "pack"],
)
def test_a_killed_upload_is_never_read_and_the_next_run_finishes_it(s3, cli, command, last):
    put_inputs(s3)
    reached, command = Event(), [*command, f"{s3.url}/in", "--output", f"{s3.url}/out", *s3.flags]
    s3.proxy.fault = lambda method, path: (
        (reached.set() or "stall") if method == "PUT" and last in path else None
    )
    roots = os.pathsep.join(str(ROOT / name) for name in ("spec", "reference", "fast"))
    environment = os.environ | {"PYTHONPATH": roots, "TMPDIR": os.getcwd()}
    with subprocess.Popen([sys.executable, "-m", "batchspec.cli", *command], env=environment) as process:
        while process.poll() is None and not reached.wait(0.05):
            pass
        process.kill()
    s3.proxy.fault = lambda method, path: None
    assert len(s3.direct.glob(f"{s3.url}/out/*.arrow")) >= 3
    s3.direct.get(f"{s3.url}/out", "copied", recursive=True)
    for name in (f"{s3.url}/out", f"{s3.url}/out/*.arrow", "copied"):
        with pytest.raises(InputError, match="is not finished"):
            data.read(name, storage_options=s3.options)

    result = cli(*command)
    assert result.code == 0, result.err
    if "tokenize" in command:
        assert json.loads(result.out)["shards_reused"] == 3
    store = data.read(f"{s3.url}/out", storage_options=s3.options)
    assert sum(len(example["input_ids"]) for example in store) == sum(len(row["input_ids"]) for row in ROWS)
    assert not [
        name for name in s3.direct.find(f"{s3.url}/out") if "_receipts" in name or "_unfinished" in name
    ]


def test_a_store_is_replaced_at_once_and_leaves_nothing_behind(s3, stored, cli):
    command = ["tokenize", "in/0.jsonl", "--output", f"{s3.url}/store", "--overwrite", *s3.flags]
    s3.proxy.fault = lambda method, path: "error" if method == "PUT" and "state.json" in path else None
    assert f"{s3.url}/store/state.json cannot be written" in cli(*command).err
    assert list(data.read(f"{s3.url}/store", storage_options=s3.options)) == ROWS
    s3.proxy.fault = lambda method, path: None
    assert cli(*command).code == 0
    assert list(data.read(f"{s3.url}/store", storage_options={"s3": s3.options, "gs": {"a": 1}})) == ROWS[:20]
    assert len(s3.direct.find(f"{s3.url}/store")) == 5


def test_a_missing_bucket_is_named_and_is_not_made(s3, cli):
    Path("in.jsonl").write_text(files.jsonl(ROWS))
    result = cli("tokenize", "in.jsonl", "--output", f"{s3.url}-not/out", *s3.flags)
    assert f"{s3.url}-not/out" in result.err
    assert not s3.direct.exists(f"{s3.url}-not")
