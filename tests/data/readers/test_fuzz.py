"""The parsers that are written here give the right rows or a clear error, whatever the bytes."""

import json
from contextlib import contextmanager, suppress

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchspec import data
from batchspec.data.readers import text
from batchspec.data.readers.formats import read_blocks
from batchspec.data.readers.formats.jsonl import _LineBlock, passed_limit
from batchspec.data.readers.limits import TOO_DEEP
from batchspec.data.readers.source import FileSource
from batchspec.spec import InputError
from tests.data import files

DOCUMENTS = st.lists(st.lists(st.integers(0, 127), max_size=5), min_size=1, max_size=5)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=6,
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


@st.composite
def damaged(draw, content):
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(content)))
        patch = draw(
            st.binary(max_size=2) | st.sampled_from([b'"', b"\n", b",", b"]", b"{", b"-", b"\xff" * 8])
        )
        content = content[:at] + patch + content[at + draw(st.sampled_from([0, len(patch), 1, 999])) :]
    return content


@contextmanager
def in_chunks_of(size):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "_CHUNK_BYTES", size)
        yield


def records(path, kind):
    return [row for block in read_blocks(FileSource(path, path.name, kind)) for _, row in block.records()]


@given(
    st.lists(st.dictionaries(st.text(), VALUES, max_size=3), max_size=4), st.integers(1, 40), st.booleans()
)
def test_json_parses_as_python_does_at_any_chunking(folder, rows, size, ascii_only):
    lead = " " * (2**16 - 5)  # The first chunk ends just inside the data.
    for kind, content in (("json", json.dumps(rows, ensure_ascii=ascii_only)), ("jsonl", files.jsonl(rows))):
        (folder / "a").write_bytes((lead + content).encode())
        with in_chunks_of(size):
            assert records(folder / "a", kind) == rows


@given(
    st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0\r")), max_size=4),
    st.sampled_from(",;\t|"),
)
def test_csv_gives_back_what_python_wrote(folder, texts, separator):
    rows = [{"id": "7", "text": value} for value in ["first", *texts]]
    (folder / "a.csv").write_bytes(files.table_text(rows, delimiter=separator).encode())
    assert records(folder / "a.csv", "csv") == rows


@given(DOCUMENTS, st.sampled_from(["jsonl", "json"]), st.data())
def test_damaged_json_is_refused_or_read_as_python_reads_it(folder, documents, kind, draws):
    rows = [{"input_ids": ids} for ids in documents]
    content = draws.draw(damaged((files.jsonl(rows) if kind == "jsonl" else json.dumps(rows)).encode()))
    (folder / "a.json").write_bytes(content)
    with suppress(InputError):
        found = [example["input_ids"] for example in data.read(folder / "a.json")]
        rest, values = content.decode(json.detect_encoding(content)).strip(), []
        while rest:
            value, end = json.JSONDecoder().raw_decode(rest)
            values += value if isinstance(value, list) else [value]
            rest = rest[end:].strip()
        assert found == [value["input_ids"] for value in values]


@given(damaged(b'id,text\n1,"a,b"\n2,c\n'))
def test_damaged_csv_raises_nothing_else(folder, content):
    (folder / "a.csv").write_bytes(content)
    with suppress(InputError):
        assert len(records(folder / "a.csv", "csv")) <= content.count(b"\n") + content.count(b"\r")


@given(DOCUMENTS, st.sampled_from(["uint8", "uint16", "int32"]), st.data())
def test_a_damaged_index_is_refused_or_still_gives_every_token(folder, documents, dtype, draws):
    index, tokens = files.megatron(documents, dtype)
    (folder / "m.idx").write_bytes(draws.draw(damaged(index)))
    (folder / "m.bin").write_bytes(tokens)
    with suppress(InputError):
        found = [token for example in data.read(folder / "m.idx") for token in example["input_ids"]]
        assert found == [token for ids in documents for token in ids]


@pytest.mark.parametrize("change", [-2, 2])
def test_a_bin_of_the_wrong_size(folder, change):
    index, tokens = files.megatron([[1, 2, 3]])
    (folder / "m.idx").write_bytes(index)
    (folder / "m.bin").write_bytes((tokens + b"\0\0")[: len(tokens) + change])
    with pytest.raises(InputError, match="describes 6 bytes"):
        data.read(folder / "m")


@given(st.integers(60, 70), st.text('[]{}"\\a'))
def test_nesting_is_measured_outside_strings(depth, inner):
    limit = passed_limit(("[" * depth + json.dumps(inner * 9) + "]" * depth).encode())
    assert limit == (TOO_DEEP if depth > 64 else None)


@settings(max_examples=settings.default.max_examples * 3)
@given(
    st.lists(st.integers(-(2**31), 2**31), max_size=3),
    VALUES | st.floats(allow_nan=False),
    st.booleans(),
    st.data(),
)
def test_the_kernel_accepts_only_what_python_does(ids, other, harm, draws):
    separators = draws.draw(st.sampled_from([(",", ":"), (" ,\t", " : ")]))
    line = json.dumps({"other": other, "input_ids": ids, "input": None}, separators=separators).encode()
    content = draws.draw(damaged(line)) if harm else line
    table = _LineBlock(content, None, None, 0, 0).table(pa.schema([("input_ids", pa.list_(pa.int32()))]))
    if table is not None and table.column_names:
        rows = [json.loads(own.decode()) for own in content.split(b"\n") if own.strip()]
        assert table["input_ids"].to_pylist() == [row["input_ids"] for row in rows]
    elif not harm:
        assert max(map(abs, ids), default=0) == 2**31 or other in (float("inf"), -float("inf"))
