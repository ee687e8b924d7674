"""No file that batchspec did not write ever changes."""

import contextlib
import itertools
import os
import random
import resource
import shutil
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchspec import data
from batchspec.data.writers import output
from tests.helpers import ROOT, run_python, write_jsonl

SAMPLES = ROOT / "tests/compatibility/samples"
ROWS = [{"input_ids": [1, 2, 3]}, {"input_ids": [4, 5]}]


def state(root):
    """Each file's content, and each link's target."""
    paths = [Path(folder, name) for folder, folders, names in os.walk(root) for name in folders + names]
    return {
        path: os.readlink(path) if path.is_symlink() else path.read_bytes()
        for path in paths
        if path.is_symlink() or path.is_file()
    }


@pytest.fixture
def pack(cli, tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", ROWS)
    return lambda out, *flags: cli("pack", source, "--max-length", 4, "--output", out, "--overwrite", *flags)


def keep_one_row(path):
    table = pq.read_table(path).slice(1)
    pq.write_table(table.replace_schema_metadata(pq.read_metadata(path).metadata), path)


def other_tokens(path):
    pq.write_table(pq.read_table(path).set_column(0, "input_ids", pa.array([[7], [8]])), path)


CHANGES = {
    "notes": ("out", lambda out: (out / "notes.txt").write_text("mine")),
    "hidden": ("out", lambda out: (out / ".git").mkdir() or (out / ".git/HEAD").write_text("mine")),
    "link": ("out", lambda out: (out / "link").symlink_to("..")),
    "info": ("out", lambda out: (out / "dataset_info.json").write_text('{"description": "mine"}')),
    "cache": ("out", lambda out: datasets.load_from_disk(out).map(lambda row: {"mine": 1})),
    "manifest": ("out", lambda out: (out / "_manifest.json").write_text('{"format": 1, "shards": []}')),
    "shard": ("shards", lambda out: other_tokens(out / "data-00000.parquet")),
    "filtered": ("out.parquet", keep_one_row),
    "replaced": ("out.parquet", lambda out: pq.write_table(pa.Table.from_pylist(ROWS), out)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_an_output_that_the_user_has_changed_stays(tmp_path, pack, change):
    name, act = CHANGES[change]
    flags = ["--format", "parquet"] if name == "shards" else []
    assert pack(tmp_path / name, *flags).code == pack(tmp_path / name, *flags).code == 0
    act(tmp_path / name)
    before = state(tmp_path)
    assert "not written by batchspec" in pack(tmp_path / name).err
    assert state(tmp_path) == before


@pytest.mark.parametrize("name", ["packed-1", "packed-1.parquet", "shards-1", "decomposed-1"])
def test_outputs_of_the_first_release_can_be_replaced(tmp_path, pack, name):
    shutil.copytree(SAMPLES, tmp_path / "samples")
    assert pack(tmp_path / "samples" / name).code == 0
    assert data.read(tmp_path / "samples" / name).lengths.sum() == 5


def test_standard_input_is_an_input(tmp_path, cli):
    source, out = write_jsonl(tmp_path / "in.jsonl", ROWS), tmp_path / "x.parquet"
    arguments = "--max-length", 4, "--strategy", "wrapped", "--output", out, "--overwrite"
    cli("pack", source, *arguments)
    before = state(tmp_path)
    with out.open("rb") as file:
        result = run_python("-m", "batchspec.cli", "pack", "-", *arguments, stdin=file, check=False)
    assert "also an input" in result.stderr
    assert state(tmp_path) == before


@pytest.mark.parametrize("name", ["p.png", "p.svg", "p.pdf"])
def test_only_our_own_pictures_are_drawn_over(tmp_path, cli, name):
    arguments = (
        "stats",
        write_jsonl(tmp_path / "in.jsonl", ROWS),
        "--max-length",
        4,
        "--plot",
        tmp_path / name,
    )
    assert cli(*arguments).code == cli(*arguments).code == 0
    (tmp_path / name).write_text("mine")
    assert (cli(*arguments).code, (tmp_path / name).read_text()) == (2, "mine")


def test_only_our_own_junit_file_is_replaced(tmp_path, cli):
    (adapter := tmp_path / "adapter.py").write_text("def pack(documents, max_length):\n    return []\n")
    arguments = "check", adapter, "--cases", 1, "--junit"
    assert cli(*arguments, tmp_path / "a.xml").code == cli(*arguments, tmp_path / "a.xml").code == 1
    assert "not written by batchspec" in cli(*arguments, adapter).err
    assert adapter.read_text().startswith("def pack")


def test_vectors_replace_only_vectors(tmp_path, cli):
    shutil.copytree(SAMPLES / "vectors-1", tmp_path / "out")
    assert cli("vectors", "--output", tmp_path / "out", "--overwrite").code == 0
    (tmp_path / "out/schema.json").write_text('{"title": "mine"}')
    assert "not written by" in cli("vectors", "--output", tmp_path / "out", "--overwrite").err


@pytest.mark.parametrize("command", ["pack", "stats"])
def test_a_lack_of_room_names_the_place_and_the_way_out(tmp_path, command):
    source = write_jsonl(tmp_path / "in.jsonl", [{"input_ids": [1] * 1000}] * 1000)
    place, flags = (tmp_path / "out", ["--output", tmp_path / "out"]) if command == "pack" else (tmp_path, [])
    result = run_python(
        *("-m", "batchspec.cli", command, source, "--max-length", 1000, *flags),
        env={"TMPDIR": str(tmp_path)},
        check=False,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6)),
    )
    assert f"cannot write to {place}: File too large. Raise the limit" in result.stderr
    assert (result.returncode, os.listdir(tmp_path)) == (2, ["in.jsonl"])


def test_a_full_disk_is_named():
    with (
        pytest.raises(OSError, match="cannot write to here: No space left on device. Free some"),
        output.writing_to(Path("here"), output.TMPDIR_ADVICE),
        pa.OSFile("/dev/full", "wb") as file,
    ):
        file.write(b"a")


FOLDERS = ["", "a", "b", "a/b", "a/length-2", ".a.batchspec", "x.parquet"]
FILES = ["in.jsonl", "x.parquet", "data-00000.arrow", "_manifest.json", "state.json", "p.svg", "notes.txt"]


def some_path(draw, root):
    """Half the time it is an earlier output, if there is one."""
    outputs = sorted(path.parent for path in root.rglob("_manifest.json"))
    if outputs and draw.random() < 0.5:
        return draw.choice(outputs)
    return root / draw.choice(FOLDERS) / draw.choice(["", "", *FILES[:2]])


def act_as_a_user(draw, root, ours):
    """Write a file, or make a link. What the user writes is theirs, wherever it is."""
    path = some_path(draw, root) / draw.choice(FILES)
    kind = draw.choice(["file", "file", "link", "hard link"])
    with contextlib.suppress(OSError):
        if kind == "link":
            some_path(draw, root).symlink_to(some_path(draw, root))
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        ours.discard(path.resolve())
        if kind == "hard link":
            os.link(root / "first.jsonl", path)
        elif path.suffix == ".parquet":
            pq.write_table(pa.Table.from_pylist(ROWS), path)
        else:
            write_jsonl(path, ROWS[:1])


def some_command(draw, root):
    source = draw.choice([root / "first.jsonl"] * 3 + [some_path(draw, root), root, root / "**"])
    return [
        *draw.choice(
            [
                ["pack", source],
                ["pack", source, "--strategy", "wrapped"],
                ["pack", source, "--format", "parquet"],
                ["decompose", source, "--min-length", 2],
                ["mix", f"a={source}", "--weights", "a=1", "--rows-per-step", 1, "--steps", 2],
            ]
        ),
        *("--max-length", 4, "--output", some_path(draw, root), "--overwrite"),
    ]


@contextlib.contextmanager
def failing_at(monkeypatch, number):
    """The run is interrupted at one of the steps by which it publishes."""
    calls = itertools.count()

    def interrupting(function):
        def step(*arguments):
            if next(calls) == number:
                raise KeyboardInterrupt
            return function(*arguments)

        return step

    with monkeypatch.context() as patch:
        for name in ("check_target", "flush"):
            patch.setattr(output, name, interrupting(getattr(output, name)))
        patch.setattr(
            output.os, "replace", interrupting(output.os.replace)
        )  # The earlier output is aside then.
        yield


@settings(max_examples=settings().max_examples // 5)
@given(seed=st.integers(0, 2**32))
def test_whatever_is_run_and_however_it_ends(tmp_path_factory, cli, monkeypatch, seed):
    draw, root, ours = random.Random(seed), tmp_path_factory.mktemp("tree") / "root", set()
    root.mkdir()
    write_jsonl(root / "first.jsonl", ROWS)
    for _ in range(10):
        for _ in range(draw.randrange(3)):
            act_as_a_user(draw, root, ours)
        before = state(root.parent)
        with failing_at(monkeypatch, draw.randrange(16)):
            code = cli(*some_command(draw, root)).code
        after = state(root.parent)
        assert code in (0, 2, 130)
        assert code == 0 or after == before
        assert all(after.get(path) == content for path, content in before.items() if path not in ours)
        ours |= after.keys() - before.keys()
