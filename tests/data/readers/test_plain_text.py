import datasets
import pytest

from batchspec import data
from batchspec.data.readers import formats, text
from batchspec.data.readers.formats import plain
from batchspec.spec import BatchSpecWarning, InputError, OptionError
from tests.data import files
from tests.helpers import write_jsonl
from tests.models import byte_tokenizer

TOKENIZER = byte_tokenizer()
BOOK = "[Illustration]\nIt begins, \u2028 ünï\n\n\n\n  and goes on\n\nto its end"
VARIANTS = files.text_variants(".txt", BOOK) | {
    "cr.txt": BOOK.replace("\n", "\r").encode(),
}


def texts_of(path, **options):
    store = data.read(path, tokenizer=TOKENIZER, **options)
    return [TOKENIZER.decode(example["input_ids"]).removesuffix("<eos>") for example in store]


@pytest.mark.parametrize("sample_by", ["document", "paragraph", "line"])
def test_the_documents_are_those_of_datasets_in_every_variant(tmp_path, monkeypatch, sample_by):
    monkeypatch.setattr(formats, "PART_BYTES", 20)
    monkeypatch.setattr(text, "_FIRST_CHUNK_BYTES", 20)
    monkeypatch.setattr(text, "_CHUNK_BYTES", 7)
    for name, content in VARIANTS.items():
        (tmp_path / name).write_bytes(content)
    theirs = datasets.Dataset.from_text(
        str(tmp_path / "clean.txt"), sample_by=sample_by, cache_dir=tmp_path / "c"
    )
    wanted = list(filter(None, theirs["text"]))
    for name in VARIANTS:
        read = texts_of(tmp_path / name, sample_by=sample_by)
        assert (
            [own.strip() for own in read] if name == "blank-ends.txt" and len(read) == 1 else read
        ) == wanted, name


def test_a_file_is_one_document_by_default_and_notes_beside_data_are_not_read(tmp_path):
    for name in ("a.txt", "b.txt", "LICENSE.txt"):
        (tmp_path / name).write_text(f"This is\n{name}\n")
    (tmp_path / "empty.txt").touch()
    assert texts_of(tmp_path) == ["This is\na.txt\n", "This is\nb.txt\n"]
    write_jsonl(tmp_path / "c.jsonl", [{"text": "Data"}])
    with pytest.warns(BatchSpecWarning, match="plain text beside other data.*a.txt"):
        assert texts_of(tmp_path) == ["Data"]
    assert texts_of([tmp_path / "c.jsonl", tmp_path / "a.*"], sample_by="line") == [
        "Data",
        "This is",
        "a.txt",
    ]


def test_json_in_a_text_file_is_json_unless_the_user_says_otherwise(tmp_path):
    path = write_jsonl(tmp_path / "a.txt", [{"text": "A"}])
    assert (texts_of(path), texts_of(path, sample_by="line")) == (["A"], ['{"text": "A"}'])


@pytest.mark.parametrize(("sample_by", "line", "kept"), [("paragraph", 3, ["A", "C"]), ("document", 1, [])])
@pytest.mark.parametrize(
    ("bad", "message"), [(b"long " * 9, "say so with --sample-by"), (b"caf\xe9", "not UTF-8")]
)
def test_a_bad_document_is_named_or_skipped(tmp_path, monkeypatch, sample_by, line, kept, bad, message):
    monkeypatch.setattr(plain, "MAX_TEXT_BYTES", 40)
    (tmp_path / "a.txt").write_bytes(b"A\n\nB\n" + bad + b"\n\nC")
    (tmp_path / "b.txt").write_text("D")
    with pytest.raises(InputError, match=f"a.txt, line {line}: .*{message}"):
        texts_of(tmp_path, sample_by=sample_by)
    with pytest.warns(BatchSpecWarning, match="1 bad rows"):
        assert texts_of(tmp_path, sample_by=sample_by, skip_bad_rows=True) == [*kept, "D"]


def test_sample_by_is_applied_or_refused(tmp_path):
    with pytest.raises(OptionError, match="no input is a .txt"):
        texts_of(write_jsonl(tmp_path / "a.jsonl", [{"text": "A"}]), sample_by="line")
    with pytest.raises(OptionError, match="'page' is unknown"):
        texts_of(tmp_path, sample_by="page")


@pytest.mark.parametrize("name", ["bzip2.txt.bz2", "xz.txt.xz"])
def test_a_cut_compressed_file_is_an_error(tmp_path, name):
    (tmp_path / name).write_bytes(VARIANTS[name][:-5])
    with pytest.raises(InputError, match=f"{name} cannot be read"):
        texts_of(tmp_path, skip_bad_rows=True)


def test_a_store_is_tokenized_by_the_same_choice(tmp_path, cli):
    TOKENIZER.save_pretrained(tmp_path / "tokenizer")
    (tmp_path / "a.txt").write_text("A\n\nB\nC\n")
    for source in (tmp_path / "a.txt", (tmp_path / "a.txt").as_uri()):
        options = "--tokenizer", tmp_path / "tokenizer", "--output", tmp_path / "out", "--overwrite"
        for sample_by, lines in (("line", [1, 3, 4]), ("paragraph", [1, 3])):
            assert cli("tokenize", source, *options, "--sample-by", sample_by).code == 0
            store = data.read(tmp_path / "out")
            assert [store.origin(number).record for number in range(len(store))] == lines
