import json
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest

from batchspec import reference
from tests.helpers import numbered, write_jsonl

LENGTHS = [2, 3, 4, 5, 6, 7, 9, 30] * 25


@pytest.fixture
def stats(cli, tmp_path):
    def run(rows, *flags):
        result = cli("stats", write_jsonl(tmp_path / "in.jsonl", rows), "--json", *flags)
        return json.loads(result.out) if result.code == 0 else result.err

    return run


def plain(lengths=LENGTHS):
    return [{"input_ids": ids} for ids in numbered(lengths)]


def test_the_figures(stats):
    report = stats(plain(), "--max-length", "32,8", "--max-length", 16, "--batch-size", 200)
    assert (report["documents"], report["tokens"], report["percentiles"]["50"], report["max"]) == (
        200,
        1650,
        5,
        30,
    )
    assert [(own["from"], own["documents"]) for own in report["histogram"]] == [
        (2, 50),
        (4, 100),
        (8, 25),
        (16, 25),
    ]
    assert [result["max_length"] for result in report["results"]] == [8, 16, 32]
    for result in report["results"]:
        length = result["max_length"]
        assert result["unpacked"]["padding"] == sum(min(length, 30) - min(length, n) for n in LENGTHS)
        for strategy, own in result["strategies"].items():
            plan = reference.plan_packing(LENGTHS, length, strategy=strategy)
            assert (own["rows"], own["fill"]) == (len(plan), plan.ledger.fill)
            assert own["truncated"] == plan.ledger.dropped.get("truncated", 0)
            assert own["examples_per_step"] == min(200, 200 * 200 / len(plan))  # Never more than there are.
    assert " at 32: it computes" in report["recommendation"]


def test_the_recommendation_follows_the_data(stats):
    assert "Pack with bfd_split" in stats(plain(), "--max-length", 8)["recommendation"]
    assert "gain little" in stats(plain([8] * 20), "--max-length", 8)["recommendation"]
    rows = [{**row, "completion_mask": [0] * (len(row["input_ids"]) - 1) + [1]} for row in plain()]
    report = stats(rows, "--max-length", 8)
    assert "try a larger one; drop the 50 untrainable" in report["recommendation"]
    assert report["results"][0]["strategies"]["bfd_split"]["untrainable"] == 0
    assert (
        stats(rows, "--max-length", 8, "--truncation-mode", "keep_end")["results"][0]["unpacked"][
            "untrainable"
        ]
        == 0
    )


def test_a_sample_comes_from_the_whole_input(stats):
    report = stats(plain([2] * 300 + [8] * 300), "--max-length", 8, "--sample", 100)
    assert (report["documents"], report["sampled_from"]) == (100, 600)
    assert 4 < report["mean"] < 6
    assert stats(plain(), "--max-length", 8, "--sample", 999)["sampled_from"] is None


def test_pairs(stats):
    report = stats(
        [{"prompt_ids": [1, 2], "chosen_ids": [3, 4, 5], "rejected_ids": [3]}] * 4, "--max-length", "3,8"
    )
    assert (report["documents"], report["tokens"]) == (8, 32)
    assert [result["unpacked"]["untrainable"] for result in report["results"]] == [4, 0]
    assert report["results"][1]["sharing"] == {
        "pairs": 4,
        "positions": 40,
        "tokens": 32,
        "tokens_computed": 5,
    }
    assert (
        "8, where use_sharing would compute 12% of the positions, and padding_free would save 20%"
        in report["recommendation"]
    )


def test_the_table_and_the_picture(cli, tmp_path):
    result = cli(
        "stats", write_jsonl(tmp_path / "in.jsonl", plain()), "--max-length", 32, "--plot", tmp_path / "a.svg"
    )
    assert "#" * 40 in result.out
    assert "Examples a step" in result.out
    assert "<svg" in (tmp_path / "a.svg").read_text()


def test_bad_use(stats):
    assert "no tokens" in stats([], "--max-length", 8)
    assert "max_length='2k'" in stats(plain(), "--max-length", "2k")
    assert "endings" in stats(plain(), "--max-length", 8, "--plot", "a.doc")


def test_documents_of_many_rows_are_counted_without_a_piece_for_each(cli, tmp_path):
    tokens = pa.array(np.ones(2_000_000, np.int32))
    table = pa.table({"input_ids": pa.ListArray.from_arrays(np.arange(0, 2_000_001, 1000), tokens)})
    with pa.ipc.new_stream(str(tmp_path / "in.arrow"), table.schema) as writer:
        writer.write_table(table)
    peaks = []
    for max_length in (1000, 1000, 1):  # The first loads the kernels.
        tracemalloc.start()
        report = json.loads(cli("stats", tmp_path / "in.arrow", "--max-length", max_length, "--json").out)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    strategies = report["results"][0]["strategies"]
    assert strategies["bfd_split"]["rows"] == strategies["wrapped"]["rows"] == 2_000_000
    assert peaks[2] < peaks[1] + 2**20


@pytest.mark.parametrize("overlong", ["cut", "drop"])
def test_empty_and_long_documents_count_as_in_a_plan(stats, overlong):
    lengths = [0, 1, 16, 0, 8, 7, 23, 3, 5, 9]
    report = stats(plain(lengths), "--max-length", "1,8", "--overlong", overlong, "--batch-size", 1)
    for result in report["results"]:
        assert result["unpacked"]["truncated"] == result["strategies"]["bfd"]["truncated"]
        for strategy, figures in result["strategies"].items():
            plan = reference.plan_packing(lengths, result["max_length"], strategy=strategy, overlong=overlong)
            assert (figures["rows"], figures["padding"]) == (len(plan), plan.ledger.padding)
            assert figures["examples_per_step"] == (10 - plan.ledger.documents_dropped) / len(plan)


@pytest.mark.parametrize("command", ["stats", "pack", "show", "decompose", "mix", "demo"])
def test_every_command_refuses_a_max_length_past_the_limit_before_it_looks_for_input(cli, tmp_path, command):
    absent = tmp_path / "absent.jsonl"
    arguments = {
        "pack": [absent, "--output", tmp_path / "out"],
        "mix": [f"a={absent}", "--weights", "a=1", "--rows-per-step", 1, "--steps", 1],
        "demo": [],
    }
    result = cli(command, *arguments.get(command, [absent]), "--max-length", 2**27)
    assert result.code == 2
    assert "from 1 to 67108864" in result.err
