import gc
import gzip
import json
import os
import pickle
import tempfile

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchspec import data, fast
from batchspec.data.readers import formats, text
from batchspec.spec import BatchSpecWarning, InputError
from tests.data import files
from tests.helpers import numbered, run_python, write_jsonl
from tests.models import byte_tokenizer

DOCUMENTS = numbered([5, 0, 2, 9, 1, 3])
WRITERS = files.token_writers(DOCUMENTS)
TEXTS = ["plain", 'with, "quotes"; and\ttabs|', "two\nlines", " spaced ", "ünï ✓ \u2028", ""]
ROWS = [{"id": str(n), "text": value} for n, value in enumerate(TEXTS)]
TABLES = files.text_variants(".csv", files.table_text(ROWS)) | {
    "tabs.tsv": files.table_text(ROWS, delimiter="\t").encode(),
    "semicolons.csv": files.table_text(ROWS, delimiter=";").encode(),
    "pipes.csv": files.table_text(ROWS, delimiter="|", quoting=1).encode(),
    "stated.csv": ("sep=;\n" + files.table_text(ROWS, delimiter=";")).encode(),
    "one-column.csv": files.table_text([{"text": value} for value in TEXTS]).encode(),
    "empty-rows.csv": (",\n" + files.table_text(ROWS) + ",\n").encode(),
    "capitals.csv": files.table_text(ROWS).replace("id,text", "ID,Text").encode(),
    "text.jsonl": files.jsonl(ROWS).encode(),
}


def ids_of(store):
    return [example["input_ids"] for example in store]


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_and_variant_gives_the_same_documents(tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert ids_of(data.read(tmp_path / name)) == DOCUMENTS
    assert ids_of(data.read(tmp_path)) == DOCUMENTS


@pytest.mark.parametrize("name", TABLES)
def test_every_variant_of_a_table_gives_the_same_texts(tmp_path, name):
    (tmp_path / name).write_bytes(TABLES[name])
    tokenizer = byte_tokenizer()
    assert tokenizer.batch_decode(ids_of(data.read(tmp_path / name, tokenizer=tokenizer))) == [
        f"{t}<eos>" for t in TEXTS
    ]


def test_the_order_of_inputs_folders_and_globs(tmp_path):
    (tmp_path / "b").mkdir()
    for number, name in enumerate(["a-2.jsonl", "a-10.jsonl", "b/a-1.jsonl", "c.jsonl", ".hidden.jsonl"]):
        write_jsonl(tmp_path / name, [{"input_ids": [number]}])
    files.write_megatron(tmp_path / "d", [[9]])
    assert ids_of(data.read(tmp_path)) == [[0], [1], [2], [3], [9]]
    assert ids_of(data.read([tmp_path / "d.*", tmp_path / "**/a-*"])) == [[9], [0], [1], [2]]
    assert ids_of(data.read([tmp_path / "c.jsonl", tmp_path / "d.bin", tmp_path / "d.idx"])) == [[3], [9]]


def test_standard_input(tmp_path):
    arguments = "pack", "-", "--max-length", 9, "--output", tmp_path / "out.parquet", "--json"
    result = run_python(
        "-m", "batchspec.cli", *arguments, input=files.jsonl({"input_ids": ids} for ids in DOCUMENTS)
    )
    assert json.loads(result.stdout)["ledger"]["tokens_out"] == 20


def test_mapped_inputs_are_not_copied_and_spools_go_with_the_store(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "spools"))
    os.mkdir(tempfile.tempdir)
    for name, spooled in (("saved", False), ("megatron-uint16", False), ("clean.jsonl", True)):
        WRITERS[name](tmp_path / name)
        store = data.read(tmp_path / name)
        assert any((tmp_path / "spools").rglob("*.arrow")) == spooled
        assert ids_of(pickle.loads(pickle.dumps(store))) == DOCUMENTS
        assert fast.SFTCollator(0).gather(store, [2])["input_ids"].tolist() == [DOCUMENTS[2]]
    del store
    gc.collect()
    assert os.listdir(tempfile.tempdir) == []


BROKEN = [
    b'{"input_ids": [1, 2',
    b'{"input_ids": [1]} {"input_ids": [2]}',
    b'{"input_ids": [1], "input_ids": [2]}',
    b"null",
    b'{"input_ids": [true]}',
    b'{"input_ids": [99999999999999999999]}',
    b'{"input_ids": [1], "id": "\xff"',
    b'{"other": [1]}',
    b'{"input_ids": [1], "deep": ' + b"[" * 100_000 + b"]" * 100_000 + b"}",
    b'{"input_ids": [' + b"1, " * 100_000 + b"1]}",
]


@pytest.mark.parametrize("line", BROKEN, ids=range(len(BROKEN)))
@pytest.mark.parametrize("before", [1, 3000])
def test_a_broken_line_is_named_or_skipped_and_counted(tmp_path, cli, monkeypatch, line, before):
    monkeypatch.setattr(formats, "PART_BYTES", 10_000)
    monkeypatch.setattr(text, "MAX_ROW_BYTES", 250_000)
    monkeypatch.setattr(text, "_CHUNK_BYTES", 50_000)
    good = b'{"input_ids": [7, 8]}\n'
    (source := tmp_path / "in.jsonl").write_bytes(good * before + b"\n" + line + b"\n" + good)
    arguments = "pack", source, "--max-length", 4, "--output", tmp_path / "out.parquet", "--json"
    assert f"in.jsonl, line {before + 2}: " in cli(*arguments).err
    report = json.loads(cli(*arguments, "--skip-bad-rows").out)
    assert (report["ledger"]["bad_rows"], report["ledger"]["tokens_in"]) == (1, 2 * before + 2)
    assert f"line {before + 2}" in report["first_bad_rows"][0]


def test_a_broken_parquet_row(tmp_path):
    pq.write_table(
        pa.table({"input_ids": [[1], [2], [3, None], None, [4]]}), tmp_path / "a.parquet", row_group_size=2
    )
    with pytest.raises(InputError, match="a.parquet, row 3: position 1"):
        data.read(tmp_path)
    with pytest.warns(BatchSpecWarning, match="2 bad rows"):
        assert ids_of(data.read(tmp_path, skip_bad_rows=True)) == [[1], [2], [4]]


@pytest.mark.parametrize(
    "name", ["gzip.jsonl.gz", "gzip.json.gz", "clean.json", "int64.parquet", "stream.arrow", "file.arrow"]
)
def test_a_cut_file_is_an_error_even_when_skipping(tmp_path, name):
    WRITERS[name](path := tmp_path / name)
    whole = path.read_bytes()
    for size in range(2, len(whole), max(1, len(whole) // 150)):
        path.write_bytes(whole[:size])
        with pytest.raises(InputError, match=name):
            data.read(path, skip_bad_rows=True)


@pytest.mark.parametrize(("name", "around"), [("a.jsonl", "{}"), ("a.json", "[\n{}]")])
def test_the_limit_on_strings_lists_and_objects(tmp_path, name, around):
    def read(lists):
        record = '{"input_ids": [1], "note": "[[{", "other": [' + ",".join(["[0.5]"] * lists) + "]}"
        (tmp_path / name).write_text(around.format(record))
        return data.read(tmp_path / name, columns=[])

    assert len(read(2**20 - 7)) == 1
    with pytest.raises(InputError, match=f"{name}, line .: it has more than the limit of 1,048,576"):
        read(2**20 - 6)


def test_a_cut_or_changed_compressed_file(tmp_path):
    rows = files.jsonl({"input_ids": ids} for ids in numbered([50] * 2000)).encode()
    changed = bytearray(gzip.compress(rows))
    changed[-6] ^= 1
    for damaged in (files.zstd(rows)[:-9], changed):
        (tmp_path / "a.jsonl").write_bytes(damaged)
        with pytest.raises(InputError, match="cannot be read"):
            data.read(tmp_path, skip_bad_rows=True)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"id,text\n1,one, two\n", "line 2: it has 3 fields but the header has 2, so put text"),
        ("a.csv", b'id,text\n1,a\n2,"open\n3,b\n', "line 3: its quotes do not pair up"),
        ("a.csv", b"id,text\n1,caf\xe9\n", "line 2: it is not UTF-8"),
        ("a.csv", b"text,text\na,b\n", "names a column twice"),
        ("a.csv", b"id;text|x\n1;a|b\n", r"records are: 'id', 'text\|x'"),
        ("a.csv", b"text\na\ntext\nb\n", "line 3: it repeats the header"),
        ("a.json", b'[{"text": "a"},\n{"text": "b"}\n{"text": "c"}]', "line 3: a comma or a ] is missing"),
        ("a.json", b'[{"text": "a"},\n7]', "line 2: it is not a JSON object"),
        ("a.json", b'{"data": [{"text": "a"}]}', "the entries of 'data'"),
        ("a.json", b"[" * 100_000, "nests deeper than the limit of 64"),
        ("a.jsonl", b'{"text": "\\ud800"}', "surrogate"),
        ("a.md", b"some text\n", "format of .* is unknown. If it is plain text, name it .txt"),
        ("a.jsonl.lz4", pa.compress(b'{"text": "a"}', "lz4", asbytes=True), "Unpack it first"),
        ("a.jsonl.zip", b"PK\x03\x04", "Unpack it first"),
        ("a.csv.gz", gzip.compress(b"0,5,a,in.jsonl,1\n", mtime=0), r"lists the documents of .*a\.npy"),
        ("a.jsonl", b'[{"speaker": "a", "text": "b"}]\n' * 2, "line 1: .* --rename OLD=role"),
        ("a.bin", b"\1\0", "a.idx is missing"),
    ],
)
def test_an_unclear_file_gets_its_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        data.read(tmp_path / name, tokenizer=byte_tokenizer())


def test_unclear_paths(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        data.read(tmp_path / "*.jsonl")
    with pytest.raises(InputError, match="holds no data file"):
        data.read(tmp_path)
    split = datasets.Dataset.from_dict({"input_ids": DOCUMENTS})
    datasets.DatasetDict(train=split, test=split).save_to_disk(tmp_path)
    with pytest.raises(InputError, match="several splits"):
        data.read(tmp_path)
    next((tmp_path / "test").glob("*.arrow")).unlink()
    with pytest.raises(InputError, match="lacks its shard"):
        data.read(tmp_path / "test")


def test_names_and_data_print_as_text(tmp_path, cli):
    write_jsonl(tmp_path / "a.jsonl", [{"input_ids": [1], "[red]\x1b[2J": 0}])
    (tmp_path / "[bold]\x1b[31m.txt").touch()
    (tmp_path / "b\nError: forged").touch()
    result = cli("pack", tmp_path, "--max-length", 4, "--output", tmp_path / "[/x].parquet")
    assert "\x1b" not in result.out
    for shown in ("[red]\\x1b[2J", "[bold]\\x1b[31m.txt", "[/x].parquet"):
        assert shown in result.out
    assert "b\\nError: forged" in result.out
    (tmp_path / "c\nError: forged.jsonl").write_text("{")
    assert cli("stats", tmp_path, "--max-length", 4).err.count("\nError:") == 1


TABLE_WRITERS = {
    "a.jsonl": write_jsonl,
    "a.parquet": lambda path, rows: pq.write_table(pa.Table.from_pylist(rows), path),
    "a.arrow": lambda path, rows: files.write_stream(path, pa.Table.from_pylist(rows)),
}


@pytest.mark.parametrize("name", TABLE_WRITERS)
def test_a_mask_of_floats_is_a_mask(tmp_path, name):
    row = {
        "input_ids": [5, 6, 7, 0],
        "completion_mask": [0.0, 1.0, 1.0, 0.0],
        "attention_mask": [1.0, 1.0, 1.0, 0.0],
    }
    TABLE_WRITERS[name](tmp_path / name, [row])
    assert fast.SFTCollator(0).gather(data.read(tmp_path), [0])["labels"].tolist() == [[-100, 6, 7]]
    TABLE_WRITERS[name](tmp_path / name, [row | {"completion_mask": [0.0, 0.5, 1.0, 0.0]}])
    with pytest.raises(InputError, match="position 1 of its 'completion_mask' is 0.5"):
        data.read(tmp_path)


@pytest.mark.parametrize("name", TABLE_WRITERS)
def test_tokenized_rows_are_renamed_too(tmp_path, cli, name):
    row = {"tokens": [5, 6, 7], "loss_mask": [0, 0, 1], "labels": [1, 1, 1], "input_ids": [9], "id": 1}
    TABLE_WRITERS[name](tmp_path / name, [row] * 3)
    rename = {"tokens": "input_ids", "loss_mask": "completion_mask", "labels": "other"}
    with pytest.warns(BatchSpecWarning, match="Columns left out: .*'input_ids'") as warned:
        store = data.read(tmp_path / name, rename=rename, columns=["completion_mask"])
    assert "'tokens'" not in str(warned[0].message)
    assert store[2] == {"input_ids": [5, 6, 7], "completion_mask": [0, 0, 1]}

    del row["labels"], row["input_ids"]
    TABLE_WRITERS[name](tmp_path / name, [row])
    arguments = "pack", tmp_path / name, "--max-length", 4, "--output", tmp_path / "out"
    assert "Write OLD=NEW" in cli(*arguments, "--rename", "tokens").err
    assert "COLL-20" in cli(*arguments, "--rename", "tokens=input_ids").err
    assert cli(*arguments, "--rename", "tokens=input_ids", "--rename", "loss_mask=completion_mask").code == 0
    manifest = data.read_manifest(tmp_path / "out")
    assert ("completion_mask" in manifest["columns"], manifest["options"]["rename"]["tokens"]) == (
        True,
        "input_ids",
    )


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_the_numbers_of_pairs_reach_the_batch(tmp_path, name):
    pair = {"prompt_ids": [1], "chosen_ids": [2], "rejected_ids": [3], "ref_chosen_logps": -1.5, "margin": 2}
    write_jsonl(tmp_path / "a.jsonl", [pair])
    pq.write_table(pa.Table.from_pylist([pair]), tmp_path / "a.parquet")
    batch = fast.PreferenceCollator(0).gather(data.read(tmp_path / name), [0])
    assert (batch["ref_chosen_logps"].tolist(), batch["margin"].tolist()) == ([-1.5], [2.0])


def test_a_json_array_may_hold_what_python_writes(tmp_path):
    rows = [{"input_ids": [1], "score": float("nan"), "note": "\ud83d", "id": 2**70}]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    assert ids_of(data.read(tmp_path / "a.json")) == [[1]]
