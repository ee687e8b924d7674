import json

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from transformers import AutoTokenizer

from batchspec import data, reference
from tests.helpers import numbered, run_python, write_jsonl

DOCUMENTS = numbered([5, 2, 3, 1])


@pytest.fixture
def source(tmp_path):
    return write_jsonl(tmp_path / "in.jsonl", [{"input_ids": ids, "id": "x"} for ids in DOCUMENTS])


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.parquet"


@pytest.mark.parametrize("strategy", ["bfd", "bfd_split", "wrapped"])
def test_the_output_loads_and_equals_the_reference(cli, source, output, tmp_path, strategy):
    result = cli("pack", source, "--max-length", 4, "--output", output, "--strategy", strategy, "--json")
    plan = reference.plan_packing(map(len, DOCUMENTS), 4, strategy=strategy)
    expected = reference.gather(plan, {"input_ids": DOCUMENTS})
    if strategy == "wrapped":
        del expected["seq_lengths"]
    loaded = datasets.load_dataset("parquet", data_files=str(output), cache_dir=str(tmp_path / "cache"))
    assert loaded["train"].to_dict() == expected
    report = json.loads(result.out)
    assert (result.code, report["rows"]) == (0, len(plan))
    assert report["ledger"] == {**plan.ledger.to_dict(), "untrainable": 1}  # The document of one token.


def test_untrainable_documents(cli, source, output):
    arguments = "pack", source, "--max-length", 4, "--output", output, "--untrainable"
    assert "example 3 is untrainable" in cli(*arguments, "error").err
    assert not output.exists()
    assert json.loads(cli(*arguments, "drop", "--json").out)["ledger"]["dropped"] == {
        "truncated": 1,
        "untrainable": 1,
    }


def test_long_documents_are_dropped_counted_and_recorded(cli, source, output):
    result = cli("pack", source, "--max-length", 4, "--output", output, "--overlong", "drop")
    assert "Tokens dropped: overlong" in result.out
    assert "raise --max-length" in result.out
    assert pq.read_table(output)["input_ids"].to_pylist() == [[8, 9, 10, 11], [6, 7]]
    manifest = data.read_manifest(output)
    assert (manifest["options"]["overlong"], manifest["ledger"]["dropped"]) == ("drop", {"overlong": 5})
    assert (manifest["ledger"]["documents_dropped"], manifest["ledger"]["documents_cut"]) == (1, 0)


@pytest.mark.parametrize("name", ["out.parquet", "shards"])
def test_long_documents_are_counted_over_all_groups_and_nothing_is_written(cli, tmp_path, monkeypatch, name):
    monkeypatch.setattr("batchspec.data.jobs.pack.GROUP_DOCUMENTS", 2)
    source = write_jsonl(tmp_path / "in.jsonl", [{"input_ids": ids} for ids in numbered([2, 2, 3, 5, 2, 9])])
    result = cli(
        "pack", source, "--max-length", 4, "--output", tmp_path / name, "--overlong", "error", "--window", 2
    )
    assert result.code != 0
    for part in ("document 3 has 5 tokens", "first of 2", "at least 9"):
        assert part in result.err
    assert list(tmp_path.iterdir()) == [source]


def test_the_summary(cli, source, output):
    result = cli("pack", source, "--max-length", 4, "--output", output)
    for part in ("3 rows", "83.33%", "Tokens dropped: truncated   1", "Columns left out: 'id'"):
        assert part in result.out
    assert "Reading" in result.err


def test_several_inputs_of_different_types_with_per_token_columns(cli, tmp_path, output):
    first = write_jsonl(
        tmp_path / "a.jsonl", [{"input_ids": [2**40], "labels": [-100], "w": [0.5], "tags": []}]
    )
    second = tmp_path / "b.parquet"
    ids = pa.array([[7, 8]], pa.large_list(pa.uint16()))
    pq.write_table(pa.table({"input_ids": ids, "labels": [[7, 8]], "w": [[1, 2]]}), second)
    assert cli("pack", first, second, "--max-length", 4, "--output", output).code == 0
    assert pq.read_table(output).to_pylist() == [
        {"input_ids": [7, 8, 2**40], "labels": [7, 8, -100], "w": [1, 2, 0.5], "seq_lengths": [2, 1]}
    ]


def test_text_gets_the_end_token(cli, tmp_path, output):
    texts = ["Packing saves padding.", "Ünïcode ✓", ""]
    source = write_jsonl(tmp_path / "text.jsonl", [{"text": text} for text in texts])
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    expected = [token for text in texts for token in [*tokenizer(text).input_ids, tokenizer.eos_token_id]]
    tokenizer.backend_tokenizer.enable_truncation(2)
    tokenizer.backend_tokenizer.save(str(tmp_path / "bare.json"))
    for name in ("distilbert/distilgpt2", tmp_path / "bare.json"):
        flags = "--tokenizer", name, "--strategy", "wrapped", "--overwrite"
        assert cli("pack", source, "--max-length", 64, "--output", output, *flags).code == 0
        assert pq.read_table(output)["input_ids"].to_pylist() == [expected]


def test_nothing_is_replaced_without_overwrite(cli, source, output):
    cli("pack", source, "--max-length", 2, "--overlong", "cut", "--output", output)
    earlier = output.read_bytes()
    result = cli("pack", source, "--max-length", 4, "--output", output)
    assert (result.code, output.read_bytes()) == (2, earlier)
    assert "--overwrite" in result.err
    assert cli("pack", source, "--max-length", 4, "--output", output, "--overwrite").code == 0
    assert len(pq.read_table(output)) == 3


@pytest.mark.parametrize("window", [[], ["--window", 1]])
def test_a_large_cut_must_be_chosen(cli, source, output, window):
    result = cli("pack", source, "--max-length", 2, "--output", output, *window)
    assert (result.code, output.exists()) == (2, False)
    assert "STEP-10: --max-length 2 would cut 4 of 11 tokens" in result.err
    assert "--strategy bfd_split" in result.err


def test_an_empty_input_gives_no_rows(cli, tmp_path, output):
    assert (
        cli("pack", write_jsonl(tmp_path / "in.jsonl", []), "--max-length", 4, "--output", output).code == 0
    )
    assert pq.read_table(output).to_pydict() == {"input_ids": [], "seq_lengths": []}


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        ([{"input_ids": [1]}, {"input_ids": [1, None]}], [], "line 2: position 1 of its 'input_ids' is null"),
        ([{"input_ids": [1.5]}], [], "is 1.5, not a token id"),
        ([{"input_ids": [-1]}], [], "is -1, not a token id"),
        ([{"input_ids": None}], [], "is None, not a list"),
        ([{"input_ids": [1, 2], "labels": [1]}], [], "2 values in 'input_ids' but 1 in 'labels'"),
        ([{"input_ids": [1]}] * 150 + [{"input_ids": [1], "labels": [1]}], [], "line 151: it has 'labels'"),
        ([{"tokens": [1], "id": 1}], [], "The columns present are: 'tokens', 'id'"),
        ([{"text": "a"}], [], "pass --tokenizer"),
        ([{"body": "a b"}], ["--tokenizer", "distilbert/distilgpt2"], "--rename body=text"),
        ([{"text": "a"}], ["--tokenizer", "/no/such/folder"], "cannot be loaded"),
        ([{"input_ids": [1], "seq_lengths": [1]}], [], "packed already"),
        ([{"input_ids": [1]}], ["--strategy", "warped"], "Did you mean 'wrapped'"),
        ([{"input_ids": [1]}], ["--max-length", 10**12], "from 1 to 67108864"),
    ],
)
def test_bad_input_leaves_nothing_behind(cli, tmp_path, output, rows, flags, message):
    source = write_jsonl(tmp_path / "in.jsonl", rows)
    result = cli("pack", source, "--max-length", 4, "--output", output, *flags)
    assert result.code == 2
    assert message in result.err
    assert list(tmp_path.iterdir()) == [source]


def test_help_imports_neither_numba_nor_torch():
    result = run_python("-X", "importtime", "-m", "batchspec.cli", "pack", "--help")
    loaded = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "typer" in loaded
    assert not loaded & {"numba", "torch", "pyarrow"}


def test_demo(cli):
    report = json.loads(cli("demo", "--json").out)
    assert report["equals_reference"]
    assert report["ledger"]["documents_in"] > 1000
    assert report["ledger"]["padding"] < report["padding_unpacked"] / 10
    assert report["chat"]["tree_tokens"] < 0.7 * report["chat"]["flat_tokens"]
    shown = cli("demo", "--max-length", 4096).out
    assert "equal the reference" in shown
    assert shown.count("<think>") == 3
    assert shown.count("System: ") == 1
