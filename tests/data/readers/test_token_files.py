import gzip
import hashlib
import json
import pickle
import tempfile
import tracemalloc
import warnings
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from batchspec import data, fast
from batchspec.data.readers.tokens import boundaries
from batchspec.spec import BatchSpecWarning, InputError, OptionError
from tests.data import files
from tests.helpers import run_python, write_jsonl

END = 9
# The first token spells "{", as if the file were JSON.
DOCUMENTS = [[123, 2, END], [END], [50000, 4, 5, 6, END], [7, END]]
BARE = {"token_type": "uint16", "separator_id": END}


def ids_of(store):
    return [example["input_ids"] for example in store]


def write(kind, folder):
    """Write the documents into a folder. Returns the options that read them, and what those give."""
    folder.mkdir()
    tokens = files.flat(DOCUMENTS, "uint16")
    if kind == "datatrove":
        files.write_datatrove(folder / "a.ds", DOCUMENTS)
        return {}, DOCUMENTS
    if kind == "dolma":
        files.write_dolma(folder / "a.npy", DOCUMENTS, "uint32")
        return {"token_type": "uint32"}, DOCUMENTS
    if kind == "nanogpt":
        tokens.tofile(folder / "a.bin")
        return BARE, DOCUMENTS
    if kind == "numpy":
        np.save(folder / "a.npy", tokens.astype(np.int64))
        return {"separator_id": END}, DOCUMENTS
    opened = [[END, *ids[:-1]] for ids in DOCUMENTS]
    files.write_llmc(folder / "a_1.bin", files.flat(opened, "uint16")[:6])
    files.write_llmc(folder / "a_2.bin", files.flat(opened, "uint16")[6:])
    return {"separator_id": END}, opened


KINDS = ["datatrove", "dolma", "nanogpt", "numpy", "llmc"]


@pytest.mark.parametrize("kind", KINDS)
def test_each_layout_from_a_folder_a_glob_and_a_pickle(tmp_path, kind):
    options, documents = write(kind, tmp_path / "in")
    with warnings.catch_warnings(action="error", category=BatchSpecWarning):
        store = data.read(tmp_path / "in", **options)
    assert ids_of(store) == ids_of(pickle.loads(pickle.dumps(store))) == documents
    assert ids_of(data.read(tmp_path / "in/*", **options)) == documents
    assert fast.SFTCollator(0).gather(store, [2])["input_ids"].tolist() == [documents[2]]


@pytest.mark.parametrize("kind", KINDS)
def test_the_commands(tmp_path, cli, kind):
    options, documents = write(kind, tmp_path / "in")
    given = [tmp_path / "in", *(f"--{name.replace('_', '-')}={value}" for name, value in options.items())]
    for command, *flags in (
        ("stats", "--max-length", 8),
        ("stats", "--max-length", 8, "--sample", 2),
        ("show",),
        ("decompose", "--min-length", 2, "--max-length", 8, "--output", tmp_path / "buckets"),
        ("pack", "--max-length", 8, "--output", tmp_path / "out"),
    ):
        result = cli(command, *given, *flags)
        assert not result.code, result.err
        assert "passed over" not in result.out
    packed = [token for ids in ids_of(data.read(tmp_path / "out")) for token in ids]
    assert sorted(packed) == sorted(files.flat(documents, int))
    manifest = data.read_manifest(tmp_path / "out")
    assert {name: manifest["options"][name] for name in BARE if name in manifest["options"]} == options
    assert {file["name"]: file["sha256"] for file in manifest["inputs"]} == {
        path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in (tmp_path / "in").iterdir()
    }


def test_a_spawned_worker(tmp_path):
    options, documents = write("llmc", tmp_path / "in")
    loader = torch.utils.data.DataLoader(
        data.read(tmp_path / "in", **options),
        collate_fn=fast.SFTCollator(0),
        num_workers=1,
        multiprocessing_context="spawn",
    )
    assert [batch["input_ids"][0].tolist() for batch in loader] == documents


@pytest.mark.parametrize("vocabulary", [100, 70_000])
def test_datatroves_own_pipeline(tmp_path, vocabulary):
    from datatrove.data import Document
    from datatrove.pipeline.tokens.merger import DocumentTokenizerMerger
    from datatrove.pipeline.tokens.tokenizer import DocumentTokenizer
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({f"w{token}": token for token in range(vocabulary)}, "w1"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    random = np.random.default_rng(0)
    documents = [random.integers(0, vocabulary, size).tolist() for size in random.integers(2, 30, 60)]
    texts = [" ".join(f"w{token}" for token in ids) for ids in documents]
    DocumentTokenizer(
        str(tmp_path / "shards"),
        str(tmp_path / "tokenizer.json"),
        eos_token="w0",
        save_loss_metadata=True,
        max_tokens_per_file=200,
        seed=0,
    ).run(Document(text, "id", metadata={"no_loss_ranges": [(0, text.index(" ") + 1)]}) for text in texts)
    DocumentTokenizerMerger(
        str(tmp_path / "shards"), str(tmp_path / "merged"), "all", 300, save_loss_metadata=True, seed=0
    ).run()
    for folder in ("shards", "merged"):
        store = data.read(tmp_path / folder)
        assert sorted(ids_of(store)) == sorted([*ids, 0] for ids in documents)
        for example in store:
            assert example["completion_mask"] == [0] + [1] * (len(example["input_ids"]) - 1)


def test_datatroves_mask_decides_the_targets(tmp_path):
    path = files.write_datatrove(tmp_path / "a.ds", [[1, 2, 3, 4]], masks=[[1, 1, 0, 1]])
    assert fast.SFTCollator(0).gather(data.read(path), [0])["labels"].tolist()[0][1:] == [2, -100, 4]
    files.write_datatrove(tmp_path / "b.ds", [[5]])
    with pytest.raises(InputError, match="a.ds has a .loss file, and .*b.ds has none"):
        data.read(tmp_path)
    assert list(data.read(tmp_path, columns=["input_ids"])) == [
        {"input_ids": [1, 2, 3, 4]},
        {"input_ids": [5]},
    ]


def test_datatrove_without_its_side_files(tmp_path):
    path = files.write_datatrove(tmp_path / "a.ds", DOCUMENTS, 4)
    Path(f"{path}.metadata").write_text("gpt2\n11\n11.0 T")
    with pytest.raises(InputError, match="width of the tokens in .*a.ds is unknown.*--token-type"):
        data.read(path)
    Path(f"{path}.metadata").unlink()
    with pytest.raises(InputError, match="a.ds disagrees with its index"):
        data.read(path, token_type="uint16")
    assert ids_of(data.read(path, token_type="uint32")) == DOCUMENTS
    Path(f"{path}.index").unlink()
    assert ids_of(data.read(path, token_type="uint32", separator_id=END)) == DOCUMENTS


def test_a_lost_shard_is_noticed(tmp_path):
    files.write_datatrove(tmp_path / "a.ds", DOCUMENTS)
    files.write_datatrove(tmp_path / "b.ds", DOCUMENTS).unlink()
    with pytest.raises(InputError, match="b.ds.index only describes b.ds"):
        data.read(tmp_path)


def test_stored_boundaries_come_first_among_mixed_inputs(tmp_path):
    files.write_datatrove(tmp_path / "a.ds", [[1, END, 2], []])
    files.write_datatrove(tmp_path / "b.ds", [])
    files.write_dolma(tmp_path / "c.npy", [[END, 3], [], [4]])
    files.write_dolma(tmp_path / "d.npy", [])
    files.write_megatron(tmp_path / "e", [[5, END, 6]], "int32")
    files.flat([[7, END, 8, END]], "uint16").tofile(tmp_path / "f.bin")
    np.save(tmp_path / "g.npy", np.array([[END, 1], [2, 3]], np.uint16))
    write_jsonl(tmp_path / "h.jsonl", [{"input_ids": [70_000]}])
    assert ids_of(data.read(tmp_path, **BARE)) == [
        *([1, END, 2], [], [END, 3], [], [4], [5, END, 6]),
        *([7, END], [8, END], [END, 1], [2, 3], [70_000]),
    ]


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32", "uint64", "int16", "int32", "int64"])
def test_tokens_after_the_last_separator_are_kept_and_named(tmp_path, dtype):
    np.array([1, 0, 2, 3], dtype).tofile(tmp_path / "a.bin")
    with pytest.warns(BatchSpecWarning, match="the last 2 tokens of .*a.bin, which may be cut short"):
        store = data.read(tmp_path, token_type=dtype, separator_id=0)
    assert fast.SFTCollator(0).gather(store, [0, 1])["input_ids"].tolist() == [[1, 0], [2, 3]]


@given(st.lists(st.lists(st.sampled_from([END, 1, 2]), max_size=6), min_size=1, max_size=5), st.booleans())
def test_llmc_documents_do_not_depend_on_the_shards(shards, wide):
    shards[-1].append(END)
    stream = [token for shard in shards for token in shard]
    cuts = sorted({0, len(stream), *(at for at, token in enumerate(stream) if token == END)})
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(boundaries, "BLOCK", 4)
        for number, shard in enumerate(shards, 8):
            files.write_llmc(Path(folder, f"train_{number}.bin"), shard, "uint32" if wide else "uint16")
        found = ids_of(data.read(folder, separator_id=END))
    assert found == [stream[start:end] for start, end in pairwise(cuts)]


@pytest.mark.parametrize("names", [("val_0", "train_1"), ("train_1", "train_3"), ("train_2", "train_1")])
def test_only_neighbouring_shards_are_joined(tmp_path, names):
    paths = [tmp_path / f"{name}.bin" for name in names]
    files.write_llmc(paths[0], [END, 1])
    files.write_llmc(paths[1], [2, 3, END, 4])
    (tmp_path / "train_2.bin").touch()
    with pytest.warns(BatchSpecWarning, match=f"the first 2 tokens of .*{names[1]}"):
        assert ids_of(data.read(paths, separator_id=END, split="all")) == [[END, 1], [2, 3], [END, 4]]


def test_show_reads_only_the_files_that_it_needs(tmp_path, cli):
    files.write_dolma(tmp_path / "a.npy", DOCUMENTS * 50)
    files.write_dolma(tmp_path / "b.npy", DOCUMENTS, spans=[(1, 2)])
    assert not cli("show", tmp_path, "--token-type", "uint16").code


def test_the_command_tells_of_a_missing_separator(tmp_path):
    np.array([1, END, 2], np.uint16).tofile(tmp_path / "a.bin")
    flags = "--token-type", "uint16", "--separator-id", END, "--max-length", 8, "--json"
    result = run_python("-m", "batchspec.cli", "pack", tmp_path / "a.bin", *flags, "--output", tmp_path / "o")
    assert json.loads(result.stdout)["ledger"]["tokens_out"] == 3
    assert "the last 1 tokens" in result.stderr


def test_tokens_are_neither_copied_nor_listed(tmp_path, monkeypatch):
    (tmp_path / "spools").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "spools"))
    tokens = np.ones((32, 2**20), np.uint16)
    tokens[:, -1] = END
    tokens.tofile(tmp_path / "a.bin")
    data.read(files.write_datatrove(tmp_path / "warm.ds", DOCUMENTS))
    tracemalloc.start()
    store = data.read(tmp_path / "a.bin", **BARE)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < tokens.nbytes // 16
    assert sum(path.stat().st_size for path in (tmp_path / "spools").glob("*/*/*")) < 1000
    assert files.mapped_from(store) == {str(tmp_path / "a.bin")}


@pytest.mark.parametrize("kind", ["datatrove", "dolma", "numpy", "llmc"])
def test_any_cut_is_refused_by_name(tmp_path, kind):
    options, _ = write(kind, tmp_path / "in")
    if kind == "datatrove":
        files.write_datatrove(tmp_path / "in/a.ds", DOCUMENTS, masks=[[1] * len(ids) for ids in DOCUMENTS])
    for path in (tmp_path / "in").iterdir():
        whole = path.read_bytes()
        # The last line of the metadata only repeats the count.
        size = whole.rindex(b"\n") if path.suffix == ".metadata" else len(whole)
        for kept in range(0, size, 1 + size // 200):
            path.write_bytes(whole[:kept])
            with pytest.raises(InputError, match=r"in/a(_\d)?\."):
                data.read(tmp_path / "in", **options)
        path.write_bytes(whole)


@pytest.mark.parametrize(
    ("spans", "message"),
    [
        ([(1, 11)], "row 1 of a.csv.gz leaves a gap"),
        ([(0, 3), (4, 11)], "row 2 of a.csv.gz leaves a gap"),
        ([(0, 3), (2, 11)], "row 2 of a.csv.gz overlaps"),
        ([(0, 3), (3, 2), (2, 11)], "row 2 of a.csv.gz ends before it begins"),
        ([(0, 3)], "holds 11 tokens of uint16, and .*a.csv.gz describes 3"),
        ([(0, 12)], "describes 12"),
        ([("start", "end")], "a.csv.gz cannot be read"),
        ([(0, "")], "a.csv.gz cannot be read"),
    ],
)
def test_a_table_must_cover_every_token_once(tmp_path, spans, message):
    with pytest.raises(InputError, match=message):
        data.read(files.write_dolma(tmp_path / "a.npy", DOCUMENTS, spans=spans), token_type="uint16")


def test_an_index_that_goes_backward(tmp_path):
    path = files.write_datatrove(tmp_path / "a.ds", DOCUMENTS)
    np.array([3, 2**63, 11], np.uint64).tofile(f"{path}.index")
    with pytest.raises(InputError, match="document 2 ends before it begins"):
        data.read(path)


@pytest.mark.parametrize(
    ("kind", "options", "error", "message"),
    [
        ("nanogpt", {"separator_id": END}, InputError, "a.idx is missing. Pass --token-type"),
        ("nanogpt", {"token_type": "uint16"}, InputError, "a.bin has no index .* Pass --separator-id"),
        ("nanogpt", BARE | {"token_type": "uint32"}, InputError, "a.bin ends in the middle of a token"),
        ("nanogpt", BARE | {"token_type": "float16"}, OptionError, "token_type='float16' is unknown"),
        ("nanogpt", BARE | {"separator_id": -1}, OptionError, "separator_id=-1 is not allowed"),
        ("nanogpt", BARE | {"separator_id": 2**16}, OptionError, "cannot occur in .*a.bin"),
        ("nanogpt", BARE | {"separator_id": 8}, InputError, "separator 8 never occurs in .*a.bin"),
        ("dolma", {}, InputError, "width of the tokens in .*a.npy is unknown"),
        ("dolma", {"token_type": "uint16"}, InputError, "a.npy disagrees with its index"),
        ("datatrove", {"separator_id": END}, OptionError, "--separator-id .* Leave it out"),
        ("datatrove", {"token_type": "uint32"}, OptionError, "a.ds says that its tokens are uint16"),
        ("llmc", BARE | {"token_type": "uint32"}, OptionError, "a_1.bin says that its tokens are uint16"),
        ("llmc", {}, InputError, "Pass --separator-id"),
    ],
)
def test_wrong_or_missing_options(tmp_path, kind, options, error, message):
    write(kind, tmp_path / "in")
    with pytest.raises(error, match=message):
        data.read(tmp_path / "in", **options)


@pytest.mark.parametrize("option", BARE)
def test_the_options_are_refused_for_other_formats(tmp_path, option):
    files.write_megatron(tmp_path / "a", DOCUMENTS)
    with pytest.raises(OptionError, match=f"{option}.*Leave it out"):
        data.read(tmp_path / "a.bin", **{option: BARE[option]})


@pytest.mark.parametrize(
    "array",
    [np.ones(3), np.ones(3, ">u2"), np.ones((2, 2, 2), int), np.ones((2, 3), int).T, np.array([{}], object)],
)
def test_arrays_that_are_no_tokens(tmp_path, array):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(InputError, match="a.npy holds an array of"):
        data.read(tmp_path, separator_id=1)


def test_negative_and_compressed_tokens(tmp_path):
    np.save(tmp_path / "a.npy", [1, END, -5, END])
    with pytest.raises(InputError, match="a.npy, row 2: .* -5, not a token id"):
        data.read(tmp_path / "a.npy", separator_id=END)
    (tmp_path / "b.npy.gz").write_bytes(gzip.compress(b"\1\0"))
    with pytest.raises(InputError, match="Unpack it first"):
        data.read(tmp_path / "b.npy.gz", **BARE)


def test_a_missing_shard_of_llmc_is_named(tmp_path):
    for number, tokens in enumerate([[END, 1], [2, END, 3], [4, END, 5]], 8):
        files.write_llmc(tmp_path / f"train_{number:03}.bin", tokens)
    with pytest.warns(BatchSpecWarning, match="the first 1 tokens"):  # It is left out on purpose.
        data.read([tmp_path / "train_008.bin", tmp_path / "train_010.bin"], separator_id=END)
    (tmp_path / "train_009.bin").unlink()
    with pytest.raises(InputError, match="train_009.bin is missing between .*train_008.bin and"):
        data.read(tmp_path, separator_id=END)


def test_an_index_that_gpt_neox_merged_has_a_document_for_each_sequence(tmp_path):
    index, tokens = files.megatron([[1, 2, 3], [4, 5]])
    boundaries = 26  # Where the header counts them. Only the first, 0, is left.
    index = index[:boundaries] + (1).to_bytes(8, "little") + index[boundaries + 8 : -16]
    (tmp_path / "a.idx").write_bytes(index)
    (tmp_path / "a.bin").write_bytes(tokens)
    assert [example["input_ids"] for example in data.read(tmp_path)] == [[1], [2, 3], [4], [5]]
