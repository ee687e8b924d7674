"""Every path of every command may be a URL. These are of fsspec's file system in memory; tests/data/remote has S3."""

import gc
import json
import os
from pathlib import Path

import fsspec
import pytest

from batchspec import data
from batchspec.spec import BatchSpecWarning, InputError, OptionError
from tests.data import files
from tests.helpers import write_jsonl
from tests.models import byte_tokenizer

MIX = "mix --weights a=1 --max-length 4 --rows-per-step 1 --steps 1"
COMMANDS = [
    "pack AT/in.jsonl --max-length 8 --output AT/out",
    "pack AT/*.jsonl --max-length 8 --output AT/out.parquet",
    "show AT/in.jsonl",
    "show AT/chats --tokenizer tokenizer --chat-template AT/chats/.template",
    "stats AT/in.jsonl --max-length 4 --plot AT/out.png",
    "decompose AT/in.jsonl --min-length 2 --output AT/out",
    f"{MIX} a=AT/in.jsonl --output AT/out",
    "vectors --output AT/out",
]
DOCUMENTS = [[1, 2, 3, 4], [5, 6], [7, 8, 9, 10, 11]]
MEMORY = fsspec.filesystem("memory")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BATCHSPEC_CACHE", str(tmp_path / "cache"))
    Path("here/chats").mkdir(parents=True)
    write_jsonl(tmp_path / "here/in.jsonl", [{"input_ids": ids} for ids in DOCUMENTS])
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"}]
    write_jsonl(tmp_path / "here/chats/a.jsonl", [{"messages": chat}])
    Path("here/chats/.template").write_text(
        "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    send()
    yield
    MEMORY.rm("/there", recursive=True)


def here():
    return {
        path.relative_to("here").as_posix(): path.read_bytes()
        for path in Path("here").rglob("*")
        if path.is_file()
    }


def there():
    return {name.removeprefix("/there/"): MEMORY.cat_file(name) for name in MEMORY.find("/there")}


def send():
    for name, content in here().items():
        MEMORY.pipe_file(f"/there/{name}", content)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_does_at_a_url_what_it_does_here(cli, command):
    if "--tokenizer" in command:
        byte_tokenizer().save_pretrained("tokenizer")
    for again in ([], ["--overwrite"]) if "--output" in command else ([], []):
        local = cli(*command.replace("AT", "here").split(), *again)
        remote = cli(*command.replace("AT", "memory://there").split(), *again)
        assert (local.code, remote.code) == (0, 0), remote.err
        assert remote.out.replace("memory://there", "here") == local.out
        assert there() == here()
    assert set(os.listdir()) <= {"here", "cache", "tokenizer"}


def test_the_files_of_a_check_may_be_at_urls(cli):
    Path("adapter.py").write_text("def pack(documents, max_length):\n    return []\n")
    command = "check adapter.py --cases 1 --junit memory://there/junit.xml --update-known-failures"
    cli(*command.split(), "--known-failures", "memory://there/known.json")
    assert b"<testsuite" in there()["junit.xml"]
    assert json.loads(there()["known.json"])


@pytest.mark.parametrize("output", ["out", "out.parquet"])
def test_an_output_is_read_back_and_is_no_input_of_its_folder(cli, output):
    MEMORY.rm("/there/chats", recursive=True)
    command = ["pack", "memory://there", "--max-length", 8, "--output", f"memory://there/{output}"]
    assert cli(*command).code == 0
    assert "exists already" in cli(*command).err
    assert "outputs of batchspec" in cli(*command, "--overwrite").out
    assert data.read_manifest(f"memory://there/{output}")["ledger"]["tokens_out"] == 11
    assert data.read(f"memory://there/{output}").total_tokens == 11


@pytest.mark.parametrize(
    ("output", "words"),
    [("chats", "was not written by batchspec"), ("mine.parquet", "was not written"), ("", "also an input")],
)
def test_nothing_but_an_earlier_output_is_replaced(cli, output, words):
    MEMORY.pipe_file("/there/mine.parquet", b"precious")
    before = there()
    for command in (["pack", "--max-length", 8], ["tokenize"])[: 1 if "." in output else 2]:
        result = cli(
            *command, "memory://there/in.jsonl", "--output", f"memory://there/{output}", "--overwrite"
        )
        assert (result.code, there()) == (2, before)
        assert words in result.err


def test_a_file_of_the_user_keeps_its_output_folder(cli):
    command = ["pack", "here/in.jsonl", "--max-length", 8, "--output", "memory://there/out", "--overwrite"]
    assert cli(*command).code == 0
    MEMORY.pipe_file("/there/out/notes.txt", b"mine")
    assert "memory://there/out holds notes.txt" in cli(*command).err


def test_token_files_come_with_their_partners():
    files.write_megatron(Path("here/pair"), DOCUMENTS)
    files.write_datatrove(Path("here/trove.ds"), DOCUMENTS)
    files.write_dolma(Path("here/dolma.npy"), DOCUMENTS)
    send()
    for name in ("pair", "pair.bin", "pair.idx", "pair.*", "trove.ds", "dolma.npy"):
        options = {"token_type": "uint16"} if name == "dolma.npy" else {}
        store = data.read(f"memory://there/{name}", **options)
        assert [example["input_ids"] for example in store] == DOCUMENTS, name


def test_the_rules_of_finding_hold_and_name_urls():
    for name, row in {"train-2": 2, "train-10": 10, "test-1": 1}.items():
        MEMORY.pipe_file(f"/there/set/{name}.jsonl", files.jsonl([{"input_ids": [row]}]).encode())
    with pytest.raises(
        InputError, match=r"^memory://there/set holds several splits.*memory://there/set/test-1"
    ):
        data.read("memory://there/set")
    store = data.read(["memory://there/set", "file://here/in.jsonl"], split="train")
    assert [example["input_ids"] for example in store] == [[2], [10], *DOCUMENTS]
    assert store.origin(1)[:3] == ("memory://there/set/train-10.jsonl", "line", 1)
    with pytest.raises(InputError, match="^memory://there/none does not exist"):
        data.read("memory://there/none")


def test_only_what_a_store_maps_keeps_its_room_in_the_cache(monkeypatch):
    files.write_megatron(Path("here/pair"), DOCUMENTS)
    send()
    monkeypatch.setenv("BATCHSPEC_CACHE_SIZE", str(len(here()["pair.idx"] + here()["pair.bin"])))
    spooled, mapped = data.read("memory://there/in.jsonl"), data.read("memory://there/pair")
    assert list(spooled) == list(mapped)
    with pytest.raises(OptionError, match="is full"):
        data.read("memory://there/in.jsonl")
    del mapped
    gc.collect()
    assert len(data.read("memory://there/in.jsonl")) == 3


def test_fetching_the_same_shards_again_and_again_is_named(cli, monkeypatch):
    assert cli("tokenize", "here/in.jsonl", "--output", "memory://there/store", "--shard-size", 1).code == 0
    sizes = [shard["bytes"] for shard in data.read_manifest("memory://there/store")["shards"]]
    monkeypatch.setenv("BATCHSPEC_CACHE_SIZE", str(max(sizes)))
    store = data.read("memory://there/store")
    with pytest.warns(BatchSpecWarning, match="memory://there/store are fetched again and again"):
        assert [store[at % 3]["input_ids"] for at in range(12)] == DOCUMENTS * 4


def test_show_fetches_only_the_files_that_it_needs(cli, tmp_path):
    for number in range(5):
        MEMORY.pipe_file(f"/there/many/{number}.jsonl", here()["in.jsonl"])
    assert cli("show", "memory://there/many", "--count", 4).code == 0
    assert len(list(tmp_path.glob("cache/*/*/content"))) == 2


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("nosuch://a/b", "Protocol not known"),
        ("oci://a/b", "needs a driver.*ocifs"),
        ("memory:/a", "only one slash"),
    ],
)
def test_a_url_that_cannot_be_reached_is_refused_by_name(cli, url, words):
    with pytest.raises(OptionError, match=f"^{url}.*{words}"):
        data.read(url)
    assert url in cli("pack", "here/in.jsonl", "--max-length", 8, "--output", url).err
    assert os.listdir() == ["here"]


def test_storage_options_that_are_no_object_are_refused_and_not_shown(cli):
    result = cli("show", "here/in.jsonl", "--storage-options", "secret=abc")
    assert "not a JSON object" in result.err
    assert "abc" not in result.err


def test_a_colon_in_a_name_is_no_url(cli):
    assert cli("pack", "here/in.jsonl", "--max-length", 8, "--output", "run:1/out").code == 0
    assert data.read("run:1/out").total_tokens == 11
