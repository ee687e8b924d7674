"""Every format goes through the same checks of its columns."""

import json
import tracemalloc

import numpy as np
import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchspec import data
from batchspec.spec import InputError
from tests.data import files
from tests.helpers import warnings_of, write_jsonl
from tests.models import byte_tokenizer


def as_table(rows):
    names = dict.fromkeys(name for row in rows for name in row)
    return pa.table({name: [row.get(name) for row in rows] for name in names})


WRITERS = {
    "jsonl": write_jsonl,
    "json": lambda path, rows: path.write_text(json.dumps(rows)),
    "parquet": lambda path, rows: pq.write_table(as_table(rows), path),
    "arrow": lambda path, rows: files.write_stream(path, as_table(rows)),
}


@pytest.fixture(params=WRITERS)
def write(request, tmp_path):
    def write(rows, name="a"):
        WRITERS[request.param](path := tmp_path / f"{name}.{request.param}", rows)
        return path

    return write


PAIR = {"prompt_ids": [1], "chosen_ids": [2], "rejected_ids": [3]}


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
@pytest.mark.parametrize(
    ("row", "name"), [({"input_ids": [1]}, "example_weight"), (PAIR, "ref_chosen_logps"), (PAIR, "margin")]
)
def test_a_number_that_is_none(write, row, name, value):
    path = write([row | {name: 1.0}] * 150 + [row | {name: value}])
    with pytest.raises(InputError, match=f"its '{name}' is {value}, not a number"):
        data.read(path)


@pytest.mark.parametrize(
    "row", [{"input_ids": [1]}, {"input_ids": [1], "example_weight": 0.5}, {"text": "a"}, PAIR]
)
def test_a_column_of_a_later_row_or_file_is_named(write, row):
    paths = [write([row] * 300 + [row | {"late": [5]}]), write([row | {"lat": "x", "later": 1}], "b")]
    tokenizer = byte_tokenizer() if "text" in row else None
    assert warnings_of(lambda: data.read(paths, tokenizer=tokenizer)) == [
        "Columns left out: 'late', 'lat', 'later'."
    ]


@pytest.mark.parametrize("before", [0, 300])
def test_padding_goes_whichever_columns_are_kept(write, before):
    plain = {"input_ids": [1], "labels": [1]}
    padded = {"input_ids": [5, 6, 0, 0], "labels": [5, 6, -100, -100], "attention_mask": [1, 1, 0, 0]}
    store = data.read(write([plain] * before + [padded]), columns=["labels"])
    assert store[before] == {"input_ids": [5, 6], "labels": [5, 6]}


def test_pairs_of_text_keep_their_reference_log_probabilities(write):
    numbers = {"ref_chosen_logps": -1.5, "ref_rejected_logps": -2.5}
    store = data.read(
        write([{"prompt": "a", "chosen": "b", "rejected": "c"} | numbers]), tokenizer=byte_tokenizer()
    )
    assert numbers.items() <= store[0].items()


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_an_unused_time_that_python_cannot_hold(tmp_path, name):
    time = pa.array([2**62, 0], pa.timestamp("us"))
    meta = pa.StructArray.from_arrays([time], ["at"])
    table = pa.table(
        {"input_ids": [[1, 0], [2]], "attention_mask": [[1, 0], [1]], "time": time, "meta": meta}
    )
    if name == "a.arrow":
        files.write_stream(tmp_path / name, table)
    else:
        pq.write_table(table, tmp_path / name)
    assert [row["input_ids"] for row in data.read(tmp_path)] == [[1], [2]]


def test_a_row_of_spaces_is_counted(tmp_path):
    (tmp_path / "a.csv").write_text('text\na\n   \n"  "\n\nb\n')
    read = lambda: data.read(tmp_path, tokenizer=byte_tokenizer())  # noqa: E731
    assert read().lengths.tolist() == [2, 3, 2]
    [warning] = warnings_of(read)
    assert "only spaces, and are left out: 1. See" in warning
    assert warning.endswith("a.csv, line 3.")


@pytest.mark.parametrize("kind", ["megatron", "arrow", "parquet"])
def test_long_documents_do_not_become_python_lists(tmp_path, kind):
    def write(folder, tokens):
        folder.mkdir()
        table = pa.table({"input_ids": pa.FixedSizeListArray.from_arrays(tokens.ravel(), tokens.shape[1])})
        if kind == "megatron":
            files.write_megatron(folder / "a", list(tokens))
        elif kind == "arrow":
            pa.feather.write_feather(table, folder / "a.arrow", "uncompressed")
        else:
            pq.write_table(table, folder / "a.parquet")
        return folder

    data.read(write(tmp_path / "warm", np.ones((2, 2), np.uint16)))
    folder = write(tmp_path / "long", np.full((128, 150_000), 999, np.uint16))
    tracemalloc.start()
    store = data.read(folder)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert store.lengths.tolist() == [150_000] * 128
    assert peak < 2**26  # As Python lists, 100 of them take nine times as much.


@pytest.mark.parametrize("orient", ["columns", "index", "split"])
@pytest.mark.parametrize("columns", [{"input_ids": [[1], [2]]}, {"text": ["a", "b"]}])
def test_a_whole_frame_of_pandas(tmp_path, orient, columns):
    pandas.DataFrame(columns).to_json(tmp_path / "a.json", orient=orient)
    with pytest.raises(InputError, match='orient="records"'):
        data.read(tmp_path, tokenizer=byte_tokenizer())


def test_token_lists_in_a_table(tmp_path):
    pandas.DataFrame({"input_ids": [[1, 2], [3]]}).to_csv(tmp_path / "a.csv")
    with pytest.raises(InputError, match="CSV file cannot hold lists.*Parquet or JSON Lines"):
        data.read(tmp_path, skip_bad_rows=True)


def test_zstd_with_a_long_window(tmp_path):
    row = b'{"input_ids": [1]}\n'
    header = b"\x28\xb5\x2f\xfd\0" + bytes(
        [(31 - 10) << 3]
    )  # A window of 2^31, as --long=31 writes to a pipe.
    (tmp_path / "a.jsonl.zst").write_bytes(header + (len(row) << 3 | 1).to_bytes(3, "little") + row)
    assert list(data.read(tmp_path)) == [{"input_ids": [1]}]
