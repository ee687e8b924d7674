"""Which files are the input."""

import json
import shutil
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchspec import data
from batchspec.data.readers import corpus
from batchspec.spec import InputError
from tests.data import files
from tests.helpers import warnings_of, write_jsonl


def make(root, *names):
    """Files of one document each, whose token is the file's place among the names."""
    for token, name in enumerate(names):
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".parquet"):
            pq.write_table(pa.table({"input_ids": [[token]]}), path)
        elif name.endswith(".idx"):
            files.write_megatron(path, [[token]])
        elif name.endswith(".ds"):
            files.write_datatrove(path, [[token]])
        else:
            write_jsonl(path, [{"input_ids": [token]}])


def tokens(inputs, **options):
    return [token for example in data.read(inputs, **options) for token in example["input_ids"]]


HUB_LAYOUTS = [
    ("data/train-0.parquet", "data/test-0.parquet"),
    ("data/train-00000-of-00001.parquet", "data/test-00000-of-00001.parquet"),
    ("train/a.jsonl", "test/a.jsonl"),
    ("my_training_set.jsonl", "my-eval.2.jsonl"),
    ("en/train1/x/test_cases.jsonl", "en/testing/x/a.jsonl"),
]


@pytest.mark.parametrize(
    "names",
    [
        *HUB_LAYOUTS,
        ("train.idx", "test.idx"),
        ("000_train.ds", "000_test.ds"),
        ("split=train/part-0.parquet", "split=test/part-0.parquet"),
        ("corpus.jsonl", "Test.jsonl"),
        ("eval_runs/train.jsonl", "eval_runs/test.jsonl"),
    ],
)
@pytest.mark.parametrize("ending", ["", "**"])
def test_several_splits_are_refused_until_one_is_picked(tmp_path, names, ending):
    make(tmp_path, *names)
    with pytest.raises(InputError, match=r"several splits.*(train \(.*test|test \(.*train) \(.*--split"):
        data.read(tmp_path / ending)
    assert tokens(tmp_path / ending, split="train") == [0]
    assert tokens(tmp_path / ending, split="eval") == [1]
    assert sorted(tokens(tmp_path / ending, split="all")) == [0, 1]
    with pytest.raises(InputError, match="no input is in the split 'dev'. There are: t"):
        data.read(tmp_path / ending, split="dev")


@pytest.mark.parametrize(
    "names",
    [*HUB_LAYOUTS, ("data/train_sft-00000-of-00001.parquet", "data/train_gen-00000-of-00001.parquet")],
)
def test_the_splits_are_those_of_datasets(tmp_path, names):
    make(tmp_path / "set", *names)
    loaded = datasets.load_dataset(str(tmp_path / "set"), cache_dir=str(tmp_path / "cache"))
    assert len(loaded) == 2
    for split, rows in loaded.items():
        assert [tokens(tmp_path / "set", split=split)] == rows["input_ids"][:]


def test_names_that_only_look_like_splits(tmp_path):
    make(tmp_path / "test", "contest.jsonl", "latest.jsonl", "retraining.jsonl", "train.jsonl")
    assert tokens(tmp_path / "test") == [0, 1, 2, 3]
    assert tokens(tmp_path / "test/*est.jsonl", split="test") == [0, 1]


def test_a_saved_dict_of_splits(tmp_path):
    parts = {name: datasets.Dataset.from_dict({"input_ids": [[n]]}) for n, name in enumerate(["up", "down"])}
    datasets.DatasetDict(parts).save_to_disk(tmp_path / "set")
    with pytest.raises(InputError, match=r"down \(.*up \("):
        data.read(tmp_path)
    assert tokens(tmp_path / "set", split="down") == tokens(tmp_path / "set/down") == [1]


@pytest.mark.parametrize(
    ("names", "pattern"),
    [
        (("train.jsonl", "test.jsonl"), "*"),
        (("corpus.jsonl", "test.jsonl"), "*"),
        (("train/a.jsonl", "test/a.jsonl"), "*"),
        (("train/a.jsonl", "test/a.jsonl"), "*/*"),
    ],
)
def test_splits_that_a_shell_named_are_refused_until_one_is_picked(tmp_path, names, pattern):
    make(tmp_path / "in", *names)
    named = list(tmp_path.glob(f"in/{pattern}"))
    with pytest.raises(InputError, match="the inputs hold several splits.*--split"):
        data.read(named)
    assert (tokens(named, split="train"), tokens(named, split="test")) == ([0], [1])
    assert sorted(tokens(named, split="all")) == [0, 1]


def test_training_data_from_several_places_needs_no_choice(tmp_path):
    names = "a.jsonl", "train.jsonl", "dev/web/b.jsonl", "chat/data/train_sft-00000-of-00001.parquet"
    make(tmp_path / "test", *names)
    assert tokens([tmp_path / "test" / name for name in names]) == [0, 1, 2, 3]


@pytest.mark.parametrize("ending", [".incomplete", ".part", "._COPYING_", ".7z", ".zip"])
def test_the_only_copy_of_a_shard_is_not_passed_over(tmp_path, ending):
    make(tmp_path, "a.jsonl", f"b.jsonl{ending}", f"notes{ending}")
    with pytest.raises(InputError, match=f"b.jsonl{ending} is .*name the other files with a glob"):
        data.read(tmp_path)
    assert tokens(tmp_path / "*.jsonl") == [0]
    make(tmp_path, "b.jsonl")
    assert tokens(tmp_path) == [0, 0]


@pytest.mark.parametrize("given", ["", "**", "**/*.*"])
@pytest.mark.parametrize("relative", [False, True])
def test_what_is_not_data_is_passed_over_and_reported(tmp_path, cli, monkeypatch, given, relative):
    root = tmp_path / "in"
    unwanted = (
        "_temporary/0/a.parquet",
        ".git/a.jsonl",
        "b/.c.jsonl",
        "b/~$d.jsonl",
        "b/e.jsonl.tmp",
        "config.json",
    )
    make(root, "a.jsonl", "b/b.parquet", *unwanted)
    for output in ("packed", "packed.parquet", "b/shards"):
        flags = ["--format", "parquet"] if "shards" in output else []
        assert cli("pack", root / "a.jsonl", "--max-length", 4, "--output", root / output, *flags).code == 0
    for link, target in (("again", "."), ("b/up", ".."), ("b/out", "../.."), ("alias", "b")):
        (root / link).symlink_to(target)
    make(tmp_path, "outside.jsonl")
    monkeypatch.chdir(root)
    entry, prefix = (given or ".", "") if relative else (root / given, f"{root}/")

    report = json.loads(cli("stats", entry, "--max-length", 4, "--json").out)
    assert report["files_read"] == [f"{prefix}a.jsonl", f"{prefix}b/b.parquet"]
    for name in ("_temporary", ".git", *unwanted[2:], "packed.parquet", "again", "b/up", "b/out", "alias"):
        assert prefix + name in report["files_passed_over"]
    assert f"{prefix}packed/data-00000.arrow" in report["why_passed_over"]["outputs of batchspec"]
    assert "Passed over (hidden or temporary)" in cli("stats", entry, "--max-length", 4).out
    assert len(warnings_of(lambda: data.read(entry))) == 3


def test_a_folder_is_packed_into_itself_twice(tmp_path, cli):
    make(tmp_path, "a.jsonl", "b.jsonl")
    for _ in range(2):
        assert cli("pack", tmp_path, "--max-length", 4, "--output", tmp_path / "out", "--overwrite").code == 0
        assert tokens(tmp_path / "out") == [0, 1]


def test_what_is_asked_for_by_name_is_read(tmp_path, cli):
    make(tmp_path, "_a.jsonl", "part-0", "elsewhere/b.jsonl")
    assert tokens(tmp_path / "_a.jsonl") == tokens(tmp_path / "_*") == [0]
    assert tokens(tmp_path / "part-*") == [1]
    for name in ("a", "b"):
        cli(
            "pack", tmp_path / "_a.jsonl", "--max-length", 4, "--output", tmp_path / f"outputs/{name}.parquet"
        )
    assert tokens(tmp_path / "outputs") == [0, 0]
    (tmp_path / "links").mkdir()
    for name in ("one", "two"):
        (tmp_path / "links" / name).symlink_to("../elsewhere")
    assert tokens(tmp_path / "links") == tokens(tmp_path / "links/*/*") == [2]
    (tmp_path / "links/c.jsonl").symlink_to("gone")
    with pytest.raises(InputError, match="c.jsonl is a link to a file that is missing"):
        data.read(tmp_path / "links")


@pytest.mark.parametrize("names", [["a", "a"], ["a.bin", "a.bin"], ["a.idx", "a"], ["a.*", "a.*"], ["", ""]])
def test_an_input_named_twice_is_read_twice(tmp_path, names):
    make(tmp_path, "a.idx")
    assert tokens([tmp_path / name for name in names]) == [0, 0]


def test_a_saved_data_set_is_its_listed_shards(tmp_path):
    datasets.Dataset.from_dict({"input_ids": [[0], [1]]}).save_to_disk(tmp_path, num_shards=2)
    datasets.load_from_disk(tmp_path).map(lambda row: {"input_ids": [7]})
    for entry in (tmp_path, tmp_path / "*"):
        [warning] = warnings_of(lambda entry=entry: data.read(entry))
        assert "cache-" in warning
        assert tokens(entry) == [0, 1]


def test_the_manifest_of_another_tool_lists_nothing(tmp_path):
    make(tmp_path, "a.parquet")
    (tmp_path / "_manifest.json").write_text('{"format": "parquet", "shards": [{"file": "b.parquet"}]}')
    assert tokens(tmp_path) == [0]


@pytest.mark.parametrize("kind", ["arrow", "parquet"])
@pytest.mark.parametrize("given", ["out", "out/data-*", "out/length-1"])
def test_a_shard_with_other_rows_than_its_manifest_says(tmp_path, cli, kind, given):
    command = ["decompose", "--min-length", 1] if "length" in given else ["pack"]
    for name, rows in (("out", 2), ("other", 3)):
        source = write_jsonl(tmp_path / "a.jsonl", [{"input_ids": [1]}] * rows)
        cli(*command, source, "--max-length", 1, "--format", kind, "--output", tmp_path / name)
    assert tokens(tmp_path / given) == [1, 1]
    shutil.copy(*(next((tmp_path / name).rglob("data-0*")) for name in ("other", "out")))
    with pytest.raises(InputError, match="has 3 rows, and its manifest says 2"):
        data.read(tmp_path / given)


def test_many_small_files_are_mapped_where_they_lie(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "_MOST_TASKS", 8)
    make(tmp_path, *(f"{n}.idx" for n in range(30)))
    assert tokens(tmp_path) == list(range(30))
    store = data.read(tmp_path)
    assert {Path(stamp.path).parent for stamp in store.stamps} == {tmp_path}
    assert store.origin(17)[:3] == (str(tmp_path / "17.idx"), "row", 1)


def test_many_small_files_share_their_spools(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "_MOST_TASKS", 8)
    monkeypatch.setattr(corpus, "_MOST_MAPPED", 8)
    make(tmp_path, *(f"{n}{('.jsonl', '.parquet', '.idx')[n // 10]}" for n in range(30)))
    assert tokens(tmp_path) == list(range(30))
    assert len(files.mapped_from(data.read(tmp_path))) <= 8
