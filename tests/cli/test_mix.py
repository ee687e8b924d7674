import json

import datasets
import numpy as np
import pyarrow.parquet as pq
import pytest

from batchspec import data, fast
from tests.helpers import write_jsonl

RUN = ["--max-length", 8, "--rows-per-step", 2, "--steps", 20, "--separator-id", 9, "--token-type", "uint16"]
STAGES = ["--weights", "web=3, code=1", "--weights", "10:code=1"]


@pytest.fixture
def sources(tmp_path):
    np.array([token for n in range(1, 12) for token in [1] * n + [9]], np.uint16).tofile(tmp_path / "web.bin")
    rows = [{"input_ids": [70_000] * n, "completion_mask": [0] + [1] * (n - 1), "id": n} for n in range(2, 7)]
    write_jsonl(tmp_path / "code.jsonl", rows)
    return [f"web={tmp_path / 'web.bin'}", f"code={tmp_path / 'code.jsonl'}"]


@pytest.mark.parametrize("output", ["mixed.parquet", "mixed"])
def test_the_rows_and_the_table_are_the_samplers(cli, tmp_path, sources, output):
    shards = ["--shard-tokens", 50] if output == "mixed" else []
    result = cli("mix", *sources, *STAGES, *RUN, *shards, "--output", tmp_path / output, "--json")
    stores = {
        "web": data.read(tmp_path / "web.bin", separator_id=9, token_type="uint16"),
        "code": data.read(tmp_path / "code.jsonl"),
    }
    lengths = {name: store.lengths for name, store in stores.items()}
    sampler = fast.MixedSampler(lengths, [(0, {"web": 3, "code": 1}), (10, {"code": 1})], 8, 2, steps=20)
    if shards:
        rows = datasets.load_from_disk(tmp_path / output).to_list()
    else:
        rows = pq.read_table(tmp_path / output).to_pylist()
    collator = fast.SFTCollator(0, untrainable="keep")
    assert len(rows) == 40
    for number, step in enumerate(fast.Feed(stores, sampler, collator)):
        written = collator(rows[2 * number : 2 * number + 2])
        assert all(
            written[key].equal(step.batches[0][key]) for key in ("input_ids", "labels", "position_ids")
        )

    report = json.loads(result.out)["sources"]
    code = sum(token == 70_000 for row in rows for token in row["input_ids"])
    assert (report["code"]["tokens"], report["code"]["passes"], report["code"]["unused"]) == (
        code,
        code / 20,
        0,
    )
    assert report["code"]["columns_left_out"] == ["id"]
    assert data.read_manifest(tmp_path / output)["options"]["sources"]["code"]["tokens"] == code


def test_the_table_and_the_picture(cli, tmp_path, sources):
    result = cli("mix", *sources, *STAGES, *RUN, "--plot", tmp_path / "stages.svg")
    assert ["web", "75.0%", "0.0%"] in [line.split() for line in result.out.splitlines()]
    assert "code: Columns left out: 'id'." in result.out
    assert "<svg" in (tmp_path / "stages.svg").read_text()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--weights", "web=1,book=1"], "'book'"),
        (["--weights", "web=-1"], "'web' has the weight -1"),
        (["--weights", "web=nan"], "'web' has the weight nan"),
        (["--weights", "web=0"], "all the weights are 0"),
        (["--weights", "web=0,7"], "'7' in --weights web=0,7 is not NAME=WEIGHT"),
        (["--weights", "web=1,web=2"], "twice"),
        (["--weights", "web=1", "--weights", "code=1"], "rising order"),
        (["--weights", "code=1", "--max-passes", 2], "passes over source 'code'"),
        (["--weights", "code=1", "more.jsonl"], "NAME=INPUT"),
    ],
)
def test_refusals(cli, tmp_path, sources, arguments, words):
    result = cli("mix", *sources, *RUN, *arguments, "--output", tmp_path / "mixed")
    assert (result.code, words in result.err) == (2, True), result.err
    assert not (tmp_path / "mixed").exists()


def test_no_default_parts_an_answer_from_its_question(cli, tmp_path):
    chat = {"input_ids": list(range(84)), "completion_mask": [0] * 78 + [1] * 6}
    chats = write_jsonl(
        tmp_path / "chats.jsonl", [{"input_ids": [1, 2], "completion_mask": [0, 1]}, chat, chat]
    )
    mix = [
        "mix",
        f"chat={chats}",
        "--weights",
        "chat=1",
        "--max-length",
        76,
        "--rows-per-step",
        3,
        "--steps",
        1,
    ]
    decompose = ["decompose", chats, "--min-length", 4, "--max-length", 64, "--tokens-per-step", 64]
    output = ["--output", tmp_path / "out", "--overwrite", "--json"]
    for command, way_on in ((decompose, ["--divide-prompts"]), (mix, ["--strategy", "bfd_split"])):
        result = cli(*command, *output)
        assert (result.code, "MIX-11: document 1" in result.err, " ".join(way_on) in result.err) == (
            2,
            True,
            True,
        )
        assert cli(*command, *output, *way_on).code == 0
    assert json.loads(cli(*mix, *output, "--strategy", "bfd").out)["ledger"]["untrainable"] == 2
    assert data.read_manifest(tmp_path / "out")["ledger"]["untrainable"] == 2


def test_a_stage_sets_the_size_of_its_steps(cli, tmp_path, sources):
    stages = ["--weights", "web=3,code=1", "--weights", "10:web=1, code=1:max_length=16, rows-per-step=3"]
    result = cli("mix", *sources, *stages, *RUN, "--output", tmp_path / "mixed.parquet")
    assert "20 steps of 2 or 3 rows" in result.out
    assert "Wrote 50 rows" in result.out
    widths = [len(ids) for ids in pq.read_table(tmp_path / "mixed.parquet")["input_ids"].to_pylist()]
    assert (len(widths), max(widths[:20]), max(widths[20:])) == (50, 8, 16)
    shapes = data.read_manifest(tmp_path / "mixed.parquet")["options"]["shapes"]
    assert shapes[1] == {"first_step": 10, "rows_per_step": 3, "max_length": 16}
    assert "Did you mean 'max_length'?" in cli("mix", *sources, *stages[:3], "10:web=1:max_len=16", *RUN).err
