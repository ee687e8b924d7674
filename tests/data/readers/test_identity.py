"""An input is one file from its first read to its last."""

import gc
import os
import pickle
import shutil
import subprocess
import sys
import time

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from batchspec import data, fast
from batchspec.cli import terminal
from batchspec.spec import InputError
from tests.data import files
from tests.helpers import ROOT, run_python, write_jsonl


def documents(token):
    return [[token] * 50] * 400


WRITERS = {
    "a.jsonl": lambda path, token: write_jsonl(path, [{"input_ids": ids} for ids in documents(token)]),
    "a.parquet": lambda path, token: pq.write_table(pa.table({"input_ids": documents(token)}), path),
    "a.arrow": lambda path, token: files.write_stream(path, pa.table({"input_ids": documents(token)})),
    "a.bin": lambda path, token: files.write_megatron(path, documents(token)),
}


def rename_over(path):
    """With the same size and time, as ``rsync`` or ``cp -p`` may leave it."""
    (other := path.parent / "other").mkdir()
    WRITERS[path.name](other / path.name, 2)
    os.utime(other / path.name, ns=(0, path.stat().st_mtime_ns))
    os.replace(other / path.name, path)
    shutil.rmtree(other)


def append(path):
    with path.open("ab") as file:
        file.write(b"\n")


@pytest.mark.parametrize("stage", ["Reading", "Writing"])
@pytest.mark.parametrize("change", [rename_over, append, os.remove])
@pytest.mark.parametrize("name", WRITERS)
def test_an_input_that_changes_gives_an_error_and_no_output(cli, tmp_path, monkeypatch, name, change, stage):
    (tmp_path / "in").mkdir()
    WRITERS[name](path := tmp_path / "in" / name, 1)
    complain = terminal.complain

    def announce(text):  # The command announces each stage as it begins.
        complain(text)
        if text == f"{stage}...":
            change(path)

    monkeypatch.setattr("batchspec.cli.terminal.complain", announce)
    result = cli("pack", path, "--max-length", 64, "--output", tmp_path / "out")
    assert (result.code, os.listdir(tmp_path)) == (2, ["in"])
    assert f"{path} {'is gone' if change is os.remove else 'has changed'} since" in result.err


CUT_WHILE_WRITING = """
import os, sys
from batchspec.cli import main
from batchspec.data.jobs import shards

gather = shards.gather_table
shards.gather_table = lambda *given, **more: os.truncate(sys.argv[2], 0) or gather(*given, **more)
main()
"""


def test_a_mapped_input_that_is_cut_leaves_no_output(cli, tmp_path):
    """The system ends the process, and the next run clears away what it left."""
    WRITERS["a.arrow"](path := tmp_path / "a.arrow", 1)
    arguments = "pack", path, "--max-length", 64, "--output", tmp_path / "out"
    assert run_python("-c", CUT_WHILE_WRITING, *arguments, check=False).returncode != 0
    assert not (tmp_path / "out").exists()
    WRITERS["a.arrow"](path, 1)
    assert (cli(*arguments).code, sorted(os.listdir(tmp_path))) == (0, ["a.arrow", "out"])


def save(folder, token):
    shutil.rmtree(folder, ignore_errors=True)
    datasets.Dataset.from_dict({"input_ids": documents(token)}).save_to_disk(folder)


OPENERS = {
    "read": data.read,
    "dataset": lambda folder: fast.TokenStore.from_arrow(datasets.load_from_disk(folder)),
    "joined": lambda folder: fast.TokenStore.concatenate([data.read(folder)] * 2),
}


@pytest.mark.parametrize("opener", OPENERS)
def test_a_folder_that_is_written_anew_under_a_store(tmp_path, opener):
    save(tmp_path / "set", 1)
    store = OPENERS[opener](tmp_path / "set")
    assert pickle.loads(pickle.dumps(store))[0] == {"input_ids": [1] * 50}
    save(tmp_path / "set", 2)
    assert store[0] == {"input_ids": [1] * 50}
    with pytest.raises(InputError, match="has changed since it was first read"):
        pickle.loads(pickle.dumps(store))


def test_a_spawned_worker_does_not_read_the_new_data(tmp_path, capfd):
    save(tmp_path / "set", 1)
    loader = torch.utils.data.DataLoader(
        data.read(tmp_path / "set"),
        collate_fn=fast.SFTCollator(0),
        num_workers=1,
        multiprocessing_context="spawn",
    )
    save(tmp_path / "set", 2)
    with pytest.raises((RuntimeError, BrokenPipeError)):
        next(iter(loader))
    assert "has changed since it was first read" in capfd.readouterr().err


@pytest.mark.parametrize("opener", OPENERS)
def test_a_file_that_is_written_into_under_a_store(tmp_path, opener):
    save(tmp_path / "set", 1)
    save(tmp_path / "other", 2)
    store = OPENERS[opener](tmp_path / "set")
    shutil.copyfile(*(next((tmp_path / name).glob("*.arrow")) for name in ("other", "set")))
    with pytest.raises(InputError, match="has changed"):
        fast.SFTCollator(0).gather(store, [0])


def test_a_pickled_store_outlives_its_input_but_not_its_spool(tmp_path):
    store = data.read(WRITERS["a.jsonl"](tmp_path / "a.jsonl", 1))
    pickled = pickle.dumps(store)
    (tmp_path / "a.jsonl").unlink()
    assert len(pickle.loads(pickled)) == 400
    del store
    gc.collect()
    with pytest.raises(InputError, match="keep the store that data.read returned"):
        pickle.loads(pickled)


def test_a_command_that_is_terminated_leaves_no_spool(tmp_path):
    command = [sys.executable, "-m", "batchspec.cli", "stats", "-", "--max-length", "8"]
    roots = os.pathsep.join(str(ROOT / root) for root in ("spec", "reference", "fast"))
    environment = os.environ | {"TMPDIR": str(tmp_path), "PYTHONPATH": roots}
    with subprocess.Popen(command, stdin=subprocess.PIPE, env=environment) as run:
        while run.poll() is None and not any(tmp_path.glob("*/piped-0")):
            time.sleep(0.01)
        run.terminate()
        assert run.wait() == 143
    assert os.listdir(tmp_path) == []
