import json

import pytest

from batchspec.train.model.loading import load_model
from tests.helpers import write_jsonl
from tests.models import byte_tokenizer, llama


@pytest.fixture
def ab(cli, tmp_path):
    llama().save_pretrained(tmp_path / "model")
    byte_tokenizer().save_pretrained(tmp_path / "model")

    def run(rows, *flags):
        source = write_jsonl(tmp_path / "in.jsonl", rows)
        return cli(
            "ab",
            source,
            "--model",
            tmp_path / "model",
            "--max-length",
            64,
            "--output",
            tmp_path / "out",
            *flags,
        )

    return run


def test_the_report(ab, tmp_path):
    rows = [{"text": "ab" * (1 + n * n % 23)} for n in range(90)]
    flags = "--examples", 64, "--held-out", 16, "--batch-size", 4, "--learning-rate", 0.01
    assert "measured" in ab(rows, *flags).out
    report = json.loads((tmp_path / "out/report.json").read_text())
    off, on = report["runs"]["unpacked"], report["runs"]["packed"]
    assert off["tokens"] == on["tokens"] == on["curve"][-1]["tokens"]
    assert on["examples_per_step"] > off["examples_per_step"] == 4
    assert report["predicted_speedup"] == off["positions"] / on["positions"] > 1.2
    assert max(off["held_out_loss"], on["held_out_loss"]) < report["held_out_loss_before"] - 1
    assert report["input_hash"] in (tmp_path / "out/report.md").read_text()
    assert (tmp_path / "out/loss.png").read_bytes().startswith(b"\x89PNG")
    assert "--overwrite" in ab(rows, *flags).err
    again = json.loads(ab(rows, *flags, "--overwrite", "--json").out)
    assert again["runs"]["packed"]["curve"] == on["curve"]


@pytest.mark.parametrize("weight", [{}, {"example_weight": 2.0}])
def test_the_report_says_when_weights_are_ignored(ab, tmp_path, weight):
    printed = ab([{"text": "abc"} | weight] * 4).out
    for text in (printed, (tmp_path / "out/report.md").read_text()):
        assert ("ignores the data's weights" in text) == bool(weight)
    assert json.loads((tmp_path / "out/report.json").read_text())["weights_ignored"] == bool(weight)


def test_bad_input(ab, tmp_path):
    assert "the slice is empty" in ab([{"input_ids": [1]}] * 3).err
    assert "the slice is empty" in ab([]).err
    assert "Use its tokenizer" in ab([{"input_ids": [1, 999]}] * 3).err
    load_model("bloom", tiny=True).save_pretrained(tmp_path / "model")
    assert "Do not pack for it" in ab([{"input_ids": [1, 2]}] * 3).err
    assert not (tmp_path / "out").exists()
