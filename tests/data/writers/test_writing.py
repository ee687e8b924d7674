import errno
import hashlib
import json
import os
import resource
import signal
import subprocess
import sys
import time

import datasets
import numpy as np
import pyarrow.parquet as pq
import pytest

from batchspec import data, fast
from batchspec.data.jobs import pack
from batchspec.data.writers import output
from batchspec.spec import CONTRACT_VERSION, InputError, OptionError
from tests.data import files
from tests.helpers import numbered, run_python, write_jsonl

DOCUMENTS = numbered(np.random.default_rng(0).integers(0, 40, 200).tolist())


@pytest.fixture
def inputs(tmp_path):
    (tmp_path / "in").mkdir()
    write_jsonl(tmp_path / "in/a.jsonl", [{"input_ids": ids} for ids in DOCUMENTS[:70]])
    files.write_megatron(tmp_path / "in/b", DOCUMENTS[70:])
    return tmp_path / "in"


def snapshot(path):
    return {str(file.relative_to(path)): file.read_bytes() for file in path.rglob("*") if file.is_file()}


@pytest.mark.parametrize("strategy", ["bfd", "bfd_split", "wrapped"])
@pytest.mark.parametrize("window", [None, 7])
@pytest.mark.parametrize("kind", ["arrow", "parquet"])
def test_shards_equal_packing_in_memory(cli, tmp_path, inputs, monkeypatch, strategy, window, kind):
    monkeypatch.setattr(pack, "GROUP_DOCUMENTS", 30)
    out = tmp_path / "out"
    flags = [
        "--strategy",
        strategy,
        "--format",
        kind,
        "--shard-tokens",
        500,
        *(["--window", window] if window else []),
    ]
    assert cli("pack", inputs, "--max-length", 32, "--output", out, *flags).code == 0
    expected = fast.pack_dataset(
        datasets.Dataset.from_dict({"input_ids": DOCUMENTS}), 32, strategy, {"batch_size": window}
    )
    if kind == "arrow":
        loaded = datasets.load_from_disk(out)
        assert len(loaded.cache_files) > 5
    else:
        loaded = datasets.load_dataset(str(out), split="train", cache_dir=str(tmp_path / "cache"))
    assert loaded.to_dict() == expected.to_dict()
    assert list(data.read(out)) == list(expected)
    manifest = data.read_manifest(out)
    assert manifest["ledger"] == expected.ledger.to_dict()
    assert sum(shard["rows"] for shard in manifest["shards"]) == manifest["rows"] == len(expected)


@pytest.mark.parametrize("name", ["out", "out.parquet"])
def test_the_manifest(cli, tmp_path, inputs, name):
    cli("pack", inputs, "--max-length", 32, "--output", tmp_path / name)
    manifest = data.read_manifest(tmp_path / name)
    digests = [
        hashlib.sha256((inputs / file).read_bytes()).hexdigest() for file in ("a.jsonl", "b.idx", "b.bin")
    ]
    assert [file["sha256"] for file in manifest["inputs"]] == digests
    assert manifest["input_hash"] == hashlib.sha256("".join(digests).encode()).hexdigest()
    assert (manifest["format"], manifest["contract"], manifest["options"]["max_length"]) == (
        1,
        CONTRACT_VERSION,
        32,
    )
    assert (
        "packed already"
        in cli("pack", tmp_path / name, "--max-length", 64, "--output", tmp_path / "again").err
    )


def test_a_manifest_from_a_later_release(tmp_path):
    (tmp_path / "_manifest.json").write_text('{"format": 2}')
    with pytest.raises(InputError, match="Upgrade"):
        data.read(tmp_path)


def test_an_output_may_not_be_an_input_or_someone_elses_folder(cli, tmp_path, inputs):
    pq.write_table(datasets.Dataset.from_dict({"input_ids": [[1]]}).data.table, tmp_path / "a.parquet")
    (tmp_path / "link.parquet").symlink_to(tmp_path / "a.parquet")
    before = snapshot(tmp_path)
    for source, target, message in [
        (tmp_path / "a.parquet", tmp_path / "link.parquet", "also an input"),
        (inputs / "a.jsonl", inputs, "also an input"),
        (tmp_path / "a.parquet", inputs, "not written by batchspec"),
        (tmp_path / "a.parquet", tmp_path / "out.jsonl", "Parquet or Arrow"),
    ]:
        assert message in cli("pack", source, "--max-length", 4, "--output", target, "--overwrite").err
    assert snapshot(tmp_path) == before


def test_two_runs_do_not_share_an_output(tmp_path):
    with output.drafting(tmp_path / "out", [], False) as work:
        with pytest.raises(OptionError, match="another run"), output.drafting(tmp_path / "out", [], False):
            pass
        (work / "draft").write_text("first")
    assert snapshot(tmp_path) == {"out": b"first"}


def test_a_folder_is_replaced_whole(cli, tmp_path, inputs):
    arguments = "pack", inputs, "--max-length", 32, "--output", tmp_path / "out"
    cli(*arguments, "--shard-tokens", 100)
    assert cli(*arguments, "--overwrite").code == 0
    assert len(list((tmp_path / "out").glob("*.arrow"))) == 1
    assert sorted(os.listdir(tmp_path)) == ["in", "out"]


def test_an_output_that_a_kill_left_aside_is_put_back(cli, tmp_path, inputs):
    arguments = "pack", inputs, "--max-length", 32, "--output", tmp_path / "out"
    cli(*arguments)
    before = snapshot(tmp_path)
    (tmp_path / ".out.batchspec/work").mkdir(parents=True)
    (tmp_path / "out").rename(tmp_path / ".out.batchspec/work/previous")
    assert "exists already" in cli(*arguments).err
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("name", ["out", "out.parquet"])
def test_a_kill_or_a_full_disk_leaves_the_earlier_output(cli, tmp_path, name):
    random = np.random.default_rng(0)
    source = write_jsonl(
        tmp_path / "in.jsonl", [{"input_ids": random.integers(0, 999, 500).tolist()} for _ in range(2000)]
    )
    out, home = tmp_path / name, tmp_path / f".{name}.batchspec"
    common = "pack", source, "--output", out, "--overwrite", "--max-length"
    command = ["-m", "batchspec.cli", *map(str, common), "1000"]

    def state():
        """The output's options, after reading all of it."""
        assert sum(len(row["input_ids"]) for row in data.read(out)) == 10**6
        return data.read_manifest(out)["options"]["max_length"]

    assert cli(*common, 500).code == 0
    full = run_python(
        *command, check=False, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))
    )
    assert (full.returncode, state(), home.exists()) == (2, 500, False)
    assert "Traceback" not in full.stderr

    for moment in ("work/corpus-0/spool-0-0.arrow", "work/part-0-lengths.npy", "work/draft"):
        with subprocess.Popen(
            [sys.executable, *command], stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL
        ) as run:
            while run.poll() is None and not (home / moment).exists():
                time.sleep(0.0005)
            run.kill()
        assert state() in (500, 1000)
        assert run.returncode == -signal.SIGKILL or moment == "work/draft"
        assert [path for path in sorted(os.listdir(tmp_path)) if not path.startswith(".")] == [
            "in.jsonl",
            name,
        ]
    assert cli(*common, 2000).code == 0
    assert (state(), home.exists()) == (2000, False)


def test_decompose(cli, tmp_path, inputs):
    arguments = "decompose", inputs, "--min-length", 4, "--max-length", 16, "--tokens-per-step", 64
    report = json.loads(
        cli(*arguments, "--json", "--output", tmp_path / "out", "--plot", tmp_path / "p.png").out
    )
    lengths = [len(ids) for ids in DOCUMENTS]
    plan = fast.decompose(lengths, min_length=4, max_length=16)
    for bucket in report["buckets"]:
        rows = [
            DOCUMENTS[document][start : start + n] for [(document, start, n)] in plan if n == bucket["length"]
        ]
        assert datasets.load_from_disk(tmp_path / f"out/length-{bucket['length']}")["input_ids"][:] == rows
        assert (bucket["pieces"], bucket["steps"]) == (len(rows), len(rows) * bucket["length"] // 64)
    assert [tail["tokens"] for tail in report["tails"]] == [
        sum(n % least for n in lengths) for least in (4, 2, 1)
    ]
    assert report["attention_cost"] == pytest.approx(
        (plan.lengths * (plan.lengths + 1)).sum() / (plan.lengths.sum() * 17)
    )
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")
    assert "Concatenate and chunk" in cli(*arguments).out
    assert "100.0% of the corpus" in cli("decompose", inputs, "--plot", tmp_path / "p.svg").out
    assert "Use 256 or 512" in cli("decompose", inputs, "--min-length", 300).err


def test_a_picture_that_fails_says_that_the_output_is_written(tmp_path, cli):
    inputs = write_jsonl(tmp_path / "in.jsonl", [{"input_ids": list(range(600))}])
    result = cli("decompose", inputs, "--output", tmp_path / "out", "--plot", inputs / "p.svg")
    assert (result.code, "out was written, and is whole. Only the picture failed" in result.err) == (2, True)
    assert data.read_manifest(tmp_path / "out")["rows"]


def test_a_file_system_with_no_locks_is_named(tmp_path, cli, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    inputs = write_jsonl(tmp_path / "in.jsonl", [{"input_ids": [1, 2]}])
    monkeypatch.setattr("fcntl.flock", refuse)
    assert "has no locks (flock)" in cli("pack", inputs, "--max-length", 4, "--output", tmp_path / "out").err
    assert os.listdir(tmp_path) == ["in.jsonl"]
