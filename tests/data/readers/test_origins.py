"""Each document knows its file and record, whether it is read from the input or from a store of it."""

import gzip
import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchspec import data
from batchspec.data.readers import formats
from batchspec.fast import TokenStore
from tests.data import files


@pytest.fixture
def read_both(cli, tmp_path, monkeypatch):
    """The store of some inputs, once as they are and once tokenized. Either way, files are read in many parts."""
    monkeypatch.setattr(formats, "PART_BYTES", 300)

    def read(inputs, *flags, **options):
        result = cli("tokenize", *inputs, "--output", tmp_path / "store", "--shard-size", 300, *flags)
        assert result.code == 0, result.err
        return data.read(inputs, **options), data.read(tmp_path / "store")

    return read


def test_blank_lines_and_bad_rows_are_counted(read_both, tmp_path):
    """Each document holds the number of its line."""
    kinds = np.random.default_rng(0).choice(["row", "blank", "bad"], 300, p=[0.92, 0.05, 0.03])
    lines = [
        {"row": json.dumps({"input_ids": [line]}), "blank": " ", "bad": "{"}[kind]
        for line, kind in enumerate(kinds, 1)
    ]
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress("\r\n".join(lines).encode()))
    inputs = [str(tmp_path / name) for name in ("a.jsonl", "b.jsonl.gz", "a.jsonl")]
    expected = [(file, "line", line, None) for file in inputs for line in np.flatnonzero(kinds == "row") + 1]
    for store in read_both(inputs, "--skip-bad-rows", skip_bad_rows=True):
        assert [store.origin(document) for document in range(len(store))] == expected
        assert [example["input_ids"] for example in store] == [[origin[2]] for origin in expected]


def test_each_format_counts_in_its_own_unit(read_both, tmp_path):
    rows = [{"input_ids": [number]} for number in range(1, 41)]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "b.parquet", row_group_size=7)
    files.write_stream(tmp_path / "c.arrow", pa.Table.from_pylist(rows))
    files.write_megatron(tmp_path / "d", [row["input_ids"] for row in rows])
    units = {"a.json": "entry", "b.parquet": "row", "c.arrow": "row", "d.idx": "row"}
    expected = [
        (str(tmp_path / name), unit, number, None) for name, unit in units.items() for number in range(1, 41)
    ]
    for store in read_both([tmp_path / name for name in units]):
        assert [store.origin(document) for document in range(len(store))] == expected
        derived = pickle.loads(
            pickle.dumps(TokenStore.concatenate([store, store.take_examples(np.array([50, 3]))]))
        )
        assert [derived.origin(at) for at in (7, -2, -1)] == [expected[at] for at in (7, 50, 3)]


def test_a_store_from_memory_has_none():
    assert TokenStore.from_examples([{"input_ids": [1]}]).origin(0) is None
