"""What users rely on. The samples are never rewritten."""

import inspect
import json
import shutil
from pathlib import Path

import datasets
import jsonschema
import pytest

from batchspec import conformance, data, fast, reference
from batchspec.spec import Ledger
from batchspec.spec.contract import vector_files
from tests.conformance.planted import FAULTS
from tests.helpers import check_vector

SAMPLES = Path(__file__).with_name("samples")


@pytest.mark.parametrize("name", sorted(set(reference.__all__) - {"TokenStore"}))
def test_the_back_ends_take_the_same_arguments(name):
    def arguments(backend):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(getattr(backend, name)).parameters.values()
        ]

    assert arguments(fast) == arguments(reference)


@pytest.mark.parametrize("name", [name for name in reference.__all__ if name[0].isupper()])
def test_the_references_classes_offer_nothing_that_fast_lacks(name):
    def offered(backend):
        return {member for member in dir(getattr(backend, name)) if not member.startswith("_")}

    assert offered(reference) - set(dir(list)) <= offered(fast)


def stored(name):
    return json.loads((SAMPLES / name).read_text())


@pytest.mark.parametrize("sample", stored("states-1.json") + stored("states-1-options.json"))
def test_a_stored_state_resumes_with_the_same_steps(backend, sample):
    options = sample["options"]
    if sample["sampler"] == "PackedSampler":  # These were the defaults when the samples were stored.
        options = {"overlong": "cut", "drop_last": not options.get("evaluation"), **options}
    sampler = getattr(backend, sample["sampler"])(sample["lengths"], **options)
    sampler.load_state_dict(sample["state"])
    saved = json.loads(json.dumps(sampler.state_dict()))
    assert (saved["format"], saved["epoch"], saved["next_step"]) == (2, 1, sample["state"]["next_step"])
    sampler.load_state_dict(saved)
    assert json.loads(json.dumps([step.rows() for step in sampler])) == sample["steps"]
    if "ledger" in sample:
        assert sampler.ledger == Ledger(**sample["ledger"])


@pytest.mark.parametrize("sample", stored("states-1.json") + stored("states-1-options.json"))
def test_a_stored_state_serves_its_steps_before_the_short_one(backend, sample):
    chosen = {"overlong": "cut"} if sample["sampler"] == "PackedSampler" else {}
    sampler = getattr(backend, sample["sampler"])(sample["lengths"], **chosen | sample["options"])
    sampler.load_state_dict(sample["state"])
    steps = json.loads(json.dumps([step.rows() for step in sampler]))
    assert steps[: len(sample["steps"])] == sample["steps"]
    assert len(steps) - len(sample["steps"]) in (0, sampler.micro_batches)


@pytest.mark.parametrize(
    "page", ["packing", "truncation", "collation", "vision", "decomposition", "sampling"]
)
def test_released_vectors_still_hold(backend, page):
    file = stored(f"vectors-1/{page}.json")
    jsonschema.validate(file, json.loads(vector_files()["schema.json"]))
    for vector in file["vectors"]:
        if vector["id"] == "STEP-5/odd-row":  # It was the default then.
            vector["options"]["drop_last"] = True
        if vector["id"] == "STEP-4/other-seed":  # Format 1 has its own rule now.
            vector["rule"] = "STEP-13"
        check_vector(backend, vector)


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("shards-1", "pack --max-length 4 --strategy bfd_split --format parquet --shard-tokens 8"),
        ("decomposed-1", "decompose --min-length 2 --max-length 4 --tokens-per-step 4 --divide-prompts"),
    ],
)
def test_a_command_writes_what_it_wrote_and_may_replace_that(cli, tmp_path, name, command):
    output = shutil.copytree(SAMPLES / name, tmp_path / name)
    assert cli(*command.split(), SAMPLES / "documents.jsonl", "--output", output, "--overwrite").code == 0
    assert list(data.read(output)) == list(data.read(SAMPLES / name))
    before, now = data.read_manifest(SAMPLES / name), data.read_manifest(output)
    assert before["options"].items() <= now["options"].items()
    for key in ("format", "command", "inputs", "input_hash", "columns", "rows", "ledger"):
        assert now[key] == before[key]


@pytest.mark.parametrize("name", ["packed-1", "packed-1.parquet"])
def test_stored_rows_and_their_manifest_open(name):
    rows = {"input_ids": [[1, 2, 3, 4], [8, 9, 10, 11], [6, 7]], "seq_lengths": [[4], [3, 1], [2]]}
    assert datasets.Dataset.from_list(list(data.read(SAMPLES / name))).to_dict() == rows
    assert data.read_manifest(SAMPLES / name)["ledger"]["dropped"] == {"truncated": 1}
    assert name.endswith(".parquet") or datasets.load_from_disk(SAMPLES / name).to_dict() == rows


def test_a_tokenized_store_opens():
    store = data.read(SAMPLES / "store-1")
    assert list(store) == list(data.read(SAMPLES / "documents.jsonl"))
    assert store.origin(3)[:3] == ("documents.jsonl", "line", 4)


def test_stored_known_failures_open():
    report = conformance.check(FAULTS["loses the margin"][1], known_failures=SAMPLES / "known-1.json")
    assert report.ok
    assert [own.check for own in report.results if own.status == "known failure"] == [
        "COLL-11/reward-pair",
        "COLL-11/reward-pairs",
        "COLL-11/rewards-combined",  # A later check, which finds the same cause.
    ]


def test_stored_known_failures_of_format_2_open():
    report = conformance.check(
        FAULTS["loses the margin"][1], known_failures=SAMPLES / "known-2.json", cases=2
    )
    assert report.ok, str(report)
    assert sum(own.status == "known failure" for own in report.results) == 3
