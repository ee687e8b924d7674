"""``batchspec tokenize``, and the store that it writes."""

import gzip
import json
import os
import pickle
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from batchspec import data, fast
from batchspec.data.readers import text
from batchspec.spec import InputError
from tests.data import files
from tests.helpers import ROOT, write_jsonl
from tests.models import byte_tokenizer

# It leaves out the reasoning of earlier turns, so a chat becomes a document for each answer.
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% if loop.last and m.reasoning_content %}{{ m.reasoning_content }}|"
    "{% endif %}{{ m.content }}{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)
STOPS_AT_THE_FOURTH_SHARD = """
import time
from pathlib import Path
from batchspec.cli import main
from batchspec.data.readers import text
from batchspec.data.writers.shelves import Shelf

text._CHUNK_BYTES = text._FIRST_CHUNK_BYTES = 2**15
put = Shelf.put
def put_and_wait(shelf, local, name):
    put(shelf, local, name)
    if name.startswith("data-00000-003"):
        Path("waiting").touch()
        time.sleep(600)
Shelf.put = put_and_wait
main()
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def random_rows(count, longest=30, seed=0):
    random = np.random.default_rng(seed)
    return [
        {"input_ids": random.integers(0, 999, random.integers(0, longest)).tolist()} for _ in range(count)
    ]


def tokenize(cli, *arguments, output="store", size=1000):
    result = cli("tokenize", *arguments, "--output", output, "--shard-size", size, "--json")
    assert result.code == 0, result.err
    return json.loads(result.out)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def chat(number, answers):
    turns = [
        [
            {"role": "user", "content": f"q{number}"},
            {"role": "assistant", "content": "a", "reasoning_content": "r"},
        ]
    ]
    return {"messages": [message for turn in turns * answers for message in turn]}


@pytest.mark.parametrize("answers", [[1] * 20, [1] * 15 + [3, 1, 2]], ids=["whole", "divided"])
def test_chats_are_stored_as_they_are_read(cli, tmp_path, answers):
    byte_tokenizer().save_pretrained("tokenizer")
    Path("template").write_text(TEMPLATE)
    write_jsonl(tmp_path / "in.jsonl", [chat(*each) for each in enumerate(answers)])
    assert tokenize(cli, "in.jsonl", "--tokenizer", "tokenizer", "--chat-template", "template")["shards"] > 2
    store, expected = data.read("store"), data.read("in.jsonl", tokenizer="tokenizer", chat_template=TEMPLATE)
    assert list(store.present_columns()) == list(expected.present_columns())
    for name in ("input_ids", "assistant_masks"):
        assert store.read_column(name) == expected.read_column(name)
    lines = [line for line, count in enumerate(answers, 1) for _ in range(count)]
    for each in (store, expected):
        origins = [each.origin(document) for document in range(len(each))]
        assert origins == [("in.jsonl", "line", line, str(tmp_path / "tokenizer")) for line in lines]
    if max(answers) > 1:
        groups = store.read_column("prefix_group")
        assert len(set(zip(groups, lines))) == len(set(groups)) == len(answers)


def test_shards_get_one_type_and_other_readers_take_them(cli, tmp_path):
    import datasets

    rows = [*random_rows(60), {"input_ids": [2**40]}]
    write_jsonl(tmp_path / "in.jsonl", rows)
    tokenize(cli, "in.jsonl")
    for read in (data.read("store"), data.read("store/*.arrow"), datasets.load_from_disk("store")):
        assert list(read) == rows
    packed = cli("pack", "store", "--max-length", 64, "--output", "packed")
    assert packed.code == 0
    assert "Passed over" not in packed.out
    assert (
        data.read_manifest("store")["input_hash"]
        == json.loads(cli("pack", "in.jsonl", "--max-length", 64, "--output", "direct", "--json").out)[
            "input_hash"
        ]
    )


def test_documents_that_cross_token_files_stay_whole(cli):
    files.write_llmc(Path("train_1.bin"), [0, 1, 2, 0, 3])
    files.write_llmc(Path("train_2.bin"), [4, 0, 5])
    tokenize(cli, "*.bin", "--separator-id", 0)
    assert data.read("store").read_column("input_ids") == [[0, 1, 2], [0, 3, 4], [0, 5]]
    assert len(data.read_manifest("store")["inputs"]) == 2


def test_it_goes_on_after_a_kill_in_the_middle_of_a_compressed_file(cli, monkeypatch):
    rows = random_rows(9000, longest=200)  # The decompressor reads half a MiB at a time.
    Path("in.jsonl.gz").write_bytes(gzip.compress(files.jsonl(rows).encode(), 0))
    command = [
        sys.executable,
        "-c",
        STOPS_AT_THE_FOURTH_SHARD,
        "tokenize",
        "in.jsonl.gz",
        "--output",
        "store",
    ]
    roots = os.pathsep.join(str(ROOT / name) for name in ("spec", "reference", "fast"))
    with subprocess.Popen(
        [*command, "--shard-size", "50kB"], env=os.environ | {"PYTHONPATH": roots}
    ) as process:
        while process.poll() is None and not Path("waiting").exists():
            time.sleep(0.02)
        process.kill()
    assert not Path("store").exists()
    finished = {
        path.name: path.stat().st_mtime_ns for path in sorted(Path().glob(".store*/shelf/*.arrow"))[:3]
    }

    monkeypatch.setattr(text, "_CHUNK_BYTES", 2**15)
    monkeypatch.setattr(text, "_FIRST_CHUNK_BYTES", 2**15)
    report = tokenize(cli, "in.jsonl.gz", size="50kB")
    assert 3 == report["shards_reused"] == len(finished) < report["shards"]
    assert finished == {name: Path("store", name).stat().st_mtime_ns for name in finished}
    tokenize(cli, "in.jsonl.gz", output="whole", size="50kB")
    assert contents("store") == contents("whole")
    assert list(data.read("store")) == rows
    assert not list(Path().glob(".*"))


def change_nothing():
    return [], 3


def skip_bad_rows():
    return ["--skip-bad-rows"], 3


def change_a_file_and_keep_its_size_and_time():
    before = Path("in/1.jsonl").stat()
    Path("in/1.jsonl").write_text(Path("in/1.jsonl").read_text().replace("word", "WORD"))
    os.utime("in/1.jsonl", ns=(before.st_atime_ns, before.st_mtime_ns))
    return [], 2


def change_an_option():
    return ["--text-column", "other"], 0


def change_the_tokenizer_and_keep_its_name():
    from batchspec.fast.chats.tokenizers import load_tokenizer

    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["word"])
    tokenizer.save_pretrained("tokenizer")
    load_tokenizer.cache_clear()
    return [], 0


def lose_a_shard():
    next(Path().glob(".store*/shelf/data-00002*")).unlink()
    return [], 2


@pytest.mark.parametrize(
    "change",
    [
        change_nothing,
        skip_bad_rows,
        change_a_file_and_keep_its_size_and_time,
        change_an_option,
        change_the_tokenizer_and_keep_its_name,
        lose_a_shard,
    ],
)
def test_only_shards_of_the_same_input_and_options_are_kept(cli, tmp_path, change):
    byte_tokenizer().save_pretrained("tokenizer")
    Path("in").mkdir()
    for number in range(4):
        write_jsonl(tmp_path / f"in/{number}.jsonl", [{"text": f"word {number}", "other": "o"}] * 20)
    whole = Path("in/3.jsonl").read_text()
    Path("in/3.jsonl").write_text(whole + "{\n")
    given = ["in", "--tokenizer", tmp_path / "tokenizer"]
    stopped = cli("tokenize", *given, "--output", "store", "--shard-size", 1000)
    assert "3.jsonl, line 21" in stopped.err
    assert not Path("store").exists()

    Path("in/3.jsonl").write_text(whole)
    flags, reused = change()
    assert tokenize(cli, *given, *flags)["shards_reused"] == reused
    tokenize(cli, *given, *flags, output="whole")
    assert contents("store") == contents("whole")


def test_an_earlier_store_stays_until_the_new_one_is_whole(cli, tmp_path):
    write_jsonl(tmp_path / "in.jsonl", random_rows(60))
    identity = tokenize(cli, "in.jsonl")["identity"]
    assert "exists already" in cli("tokenize", "in.jsonl", "--output", "store").err
    write_jsonl(tmp_path / "in.jsonl", [*random_rows(200, seed=1), {"input_ids": None}])
    assert cli("tokenize", "in.jsonl", "--output", "store", "--shard-size", 1000, "--overwrite").code == 2
    assert data.read("store").identity == identity
    assert tokenize(cli, "in.jsonl", "--overwrite", "--skip-bad-rows")["identity"] != identity
    assert len(data.read("store")) == 200


def test_no_rows_make_an_empty_store(cli):
    Path("in.jsonl").touch()
    tokenize(cli, "in.jsonl")
    assert data.read("store").lengths.tolist() == []


def test_a_changed_or_missing_file_of_a_store_is_named(cli, tmp_path):
    write_jsonl(tmp_path / "in.jsonl", random_rows(60))
    tokenize(cli, "in.jsonl")
    store, shard = data.read("store"), data.read_manifest("store")["shards"][1]
    Path("store", shard["index"]["file"]).write_bytes(b"other")
    with pytest.raises(InputError, match=f"{shard['index']['file']} has changed"):
        store.lengths.sum()
    Path("store", shard["file"]).write_bytes(b"other")
    for read in (lambda: list(store), lambda: data.read("store")):
        with pytest.raises(InputError, match=f"{shard['file']} has changed"):
            read()
    Path("store", shard["file"]).unlink()
    with pytest.raises(InputError, match=f"lacks its shard {shard['file']}"):
        data.read("store")


def test_corrupt_offsets_are_never_followed(cli, tmp_path):
    tokenize(cli, write_jsonl(tmp_path / "in.jsonl", [{"input_ids": [1] * 77}, {"input_ids": [2]}]))
    shard = next(Path("store").glob("*.arrow"))
    sound, corrupt = (np.array([0, middle, 78], np.int32).tobytes() for middle in (77, 2**30))
    shard.write_bytes(shard.read_bytes().replace(sound, corrupt))
    for read in (
        lambda store: fast.SFTCollator(0, return_tensors="np").gather(store, [0]),
        lambda store: store[0],
    ):
        with pytest.raises(InputError, match=f"offsets in {shard} are corrupt"):
            read(data.read("store"))


def test_stores_of_several_splits_are_not_mixed(cli, tmp_path):
    for name in ("train", "test"):
        tokenize(cli, write_jsonl(tmp_path / "in.jsonl", random_rows(len(name))), output=name)
    with pytest.raises(InputError, match="several splits"):
        data.read(["train", "test"])
    assert [len(data.read(["train", "test"], split=split)) for split in ("test", "all")] == [4, 9]
    assert data.read(["train", "test"], split="all").identity not in (None, data.read("train").identity)


def test_opening_and_one_batch_do_not_grow_with_the_store(cli):
    import pyarrow as pa

    count = 2_000_000
    ids = pa.ListArray.from_arrays(
        np.arange(0, 2 * count + 1, 2, np.int32), np.arange(2 * count, dtype=np.int32)
    )
    with pa.ipc.new_stream("in.arrow", pa.schema([("input_ids", ids.type)])) as writer:
        writer.write_table(pa.table({"input_ids": ids}), max_chunksize=2**16)
    tokenize(cli, "in.arrow", size="2MB")
    collator = fast.SFTCollator(0, return_tensors="np")
    collator.gather(data.read("store"), [0])  # Kernels are loaded.
    tracemalloc.start()
    try:
        store = pickle.loads(pickle.dumps(fast.TokenStore.concatenate([data.read("store")] * 2)))
        batch = collator.gather_rows(store, [[(5, 0, 2), (2 * count - 1, 0, 2)]])
        facts = store.identity is not None, store.total_tokens, store.shard_sizes.sum()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert batch["input_ids"].tolist() == [[10, 11, 2 * count - 2, 2 * count - 1]]
    assert facts == (True, 4 * count, 2 * count)
    assert peak < count / 2  # Half a byte for each document.
