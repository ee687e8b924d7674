import json
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

from batchspec.data.engines import _Worker
from tests.helpers import ROOT, write_jsonl
from tests.models import byte_tokenizer

ISOLATE = ["unshare", "-nm"] if os.name == "posix" and os.geteuid() == 0 else ["unshare", "-rnm"]


def run_on_ray(folder, commands):
    if not shutil.which("unshare") or subprocess.run([*ISOLATE, "true"], capture_output=True).returncode:
        pytest.skip("Ray is started only inside a network namespace, and none can be made here")
    (folder / "commands.json").write_text(json.dumps(commands, default=str))
    with tempfile.TemporaryDirectory() as home:  # Short, because Ray's sockets go in it.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        env = {
            **os.environ,
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_DATA_USAGE_DISABLED": "1",
            "HF_HUB_OFFLINE": "1",
        }
        command = [*ISOLATE, sys.executable, "-m", "tests.data.jobs.ray_cluster", str(folder)]
        result = subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True, timeout=500)
    assert result.returncode == 0, result.stderr
    return json.loads((folder / "results.json").read_text())


def commands_in(folder, engine):
    """Commands that succeed, by name. Each engine has a folder for their outputs."""
    source, broken, out = folder / "in.jsonl", folder / "broken.jsonl", folder / engine
    commands = {
        "killed": ["pack", source, "--max-length", 64, "--shard-tokens", 999, "--output", out / "killed"],
        "text": ["pack", broken, "--max-length", 16, "--overlong", "cut", "--window", 40, "--skip-bad-rows"],
        "store": ["tokenize", broken, "--shard-size", 4000, "--skip-bad-rows", "--output", out / "store"],
        "joining": ["stats", "in.jsonl", "--max-length", 16],
    }
    commands["text"] += ["--tokenizer", folder / "tokenizer", "--output", out / "text" / "one.parquet"]
    commands["store"] += ["--tokenizer", folder / "tokenizer"]
    if engine == "ray":
        commands["store"] += ["--workers", 1]
        commands["text"] += ["--workers", 1]
    return {name: [*map(str, command), "--json", "--engine", engine] for name, command in commands.items()}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The inputs. The second node finds another disk at ``private``."""
    folder, random = tmp_path_factory.mktemp("ray"), np.random.default_rng(0)
    for name in ("private", "traces", "ray/text", "local/text"):
        (folder / name).mkdir(parents=True)
    lengths = random.integers(0, 30, 150)
    rows = [{"input_ids": random.integers(0, 99, length).tolist()} for length in lengths]
    for name in ("in.jsonl", "private/unseen.jsonl", "private/copied.jsonl"):
        write_jsonl(folder / name, rows)
    write_jsonl(folder / "broken.jsonl", [*({"text": "ab " * length} for length in lengths), {"text": 5}])
    write_jsonl(folder / "null.jsonl", [*rows, {"input_ids": [None]}])
    byte_tokenizer().save_pretrained(folder / "tokenizer")
    return folder


@pytest.fixture(scope="module")
def on_ray(folder):
    """What each command printed. They share a cluster, since starting one takes long."""
    packing = ["pack", "--max-length", "16", "--overlong", "cut", "--engine", "ray", "--output"]
    failing = {
        "bad row": ["decompose", folder / "null.jsonl", "--engine", "ray"],
        "unseen": [*packing, folder / "refused", folder / "private" / "unseen.jsonl"],
        "copied": [*packing, folder / "refused", folder / "private" / "copied.jsonl"],
        "unseen output": [*packing, folder / "private" / "out", folder / "in.jsonl"],
    }
    return run_on_ray(folder, commands_in(folder, "ray") | failing)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


# One test, so that parallel runs of the suite start one cluster.
def test_two_nodes(cli, folder, on_ray, monkeypatch):
    monkeypatch.chdir(folder)
    check_same_bytes_as_one_process(cli, folder, on_ray)
    check_workers_were_killed(folder, on_ray)
    check_refusals(folder, on_ray)


def check_same_bytes_as_one_process(cli, folder, on_ray):
    for name, command in commands_in(folder, "local").items():
        assert on_ray[name]["out"].startswith("{"), on_ray[name]
        assert "deprecated" not in on_ray[name]["err"]
        report, expected = json.loads(on_ray[name]["out"]), json.loads(cli(*command).out)
        assert report | {"output": None} == expected | {"output": None}, name
    written = contents(folder / "ray")
    assert {path.parts[0] for path in written} == {"killed", "text", "store"}
    assert written == contents(folder / "local")


def check_workers_were_killed(folder, on_ray):
    phases = list((folder / "traces").iterdir())
    assert {len(list(phase.glob("node-*"))) for phase in phases} == {2}
    assert sum((phase / "killed").exists() for phase in phases) == 2  # In reading, and in writing.


def check_refusals(folder, on_ray):
    node, private = f"id {on_ray['second node'][:8]})", folder / "private"
    for name, words in {
        "bad row": "null.jsonl, line 151",
        "unseen": f"{node} cannot see {private / 'unseen.jsonl'}: No such file",
        "copied": f"{node} finds another file at {private / 'copied.jsonl'}",
        "unseen output": f"{node} cannot see {private}",
    }.items():
        assert on_ray[name]["out"] == ""
        assert words in on_ray[name]["err"]
    assert not (folder / "refused").exists()
    assert sorted(path.name for path in private.iterdir()) == ["copied.jsonl", "unseen.jsonl"]


def test_a_task_that_is_handed_out_again_and_again_is_given_up(tmp_path):
    """Ray hands a task out again only when its worker has died."""
    (task := tmp_path / "task").write_bytes(pickle.dumps(callable))
    answers = [_Worker(os.getcwd())({"task": [str(task)]})["done"][0] for _ in range(5)]
    *results, refusal = (pickle.loads(bytes.fromhex(answer))[-1] for answer in answers)
    assert results == [True] * 4
    assert "a Ray worker died 4 times in one task" in str(refusal)


def test_ray_flags_need_the_engine(cli, tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", [{"input_ids": [1]}])
    assert "need --engine ray" in cli("decompose", source, "--workers", 2).err
    assert "Did you mean 'ray'" in cli("decompose", source, "--engine", "rays").err
