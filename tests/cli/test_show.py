import pytest

from batchspec import data
from tests.fast.chats.stock import chat, tokenizer_for
from tests.helpers import write_jsonl


@pytest.fixture
def run(cli, tmp_path):
    tokenizer_for("qwen3_instruct_2507").save_pretrained(tmp_path / "tokenizer")

    def run(command, rows, *arguments):
        return cli(
            command,
            write_jsonl(tmp_path / "a.jsonl", rows),
            "--tokenizer",
            tmp_path / "tokenizer",
            *arguments,
        )

    return run


def lines(result, label):
    assert result.code == 0, result.err
    return [line.partition("| ")[2] for line in result.out.splitlines() if line.startswith(f"  {label}")]


def test_targets_and_cuts_are_set_apart(run):
    result = run("show", [{"messages": chat("Hi", "Yo", "More", "Cut here")}], "--max-length", 51)
    assert lines(result, "TARGET") == ["Yo<|im_end|>", "Cut"]
    assert lines(result, "cut off") == [" here<|im_end|>\\n"]
    assert "Example 1: 51 tokens, 6 targets, 7 cut off" in result.out


def test_text_stays_text(run):
    result = run("show", [{"messages": chat("\x1b[31m[bold]\r\n  TARGET  | fake\u202e", "Yo")}])
    assert lines(result, "TARGET") == ["Yo<|im_end|>"]
    assert "\\x1b[31m[bold]\\r\\n" in result.out
    assert all(line.isprintable() for line in result.out.splitlines())


def test_packed_rows_show_their_boundaries(cli, tmp_path):
    path = write_jsonl(
        tmp_path / "a.jsonl", [{"input_ids": ids} for ids in ([1, 2, 3], [4, 5], [6, 7, 8, 9, 10, 11])]
    )
    assert cli("pack", path, "--max-length", 5, "--output", tmp_path / "out").code == 0
    for result in (cli("show", path, "--packed", "--max-length", 5), cli("show", tmp_path / "out")):
        assert lines(result, "context") == ["6", "1", "4"]
        assert lines(result, "TARGET") == ["7 8 9 10", "2 3", "5"]
    assert lines(cli("show", path, "--first", 3, "--max-length", 5, "--overlong", "drop"), "dropped") == [
        "6 7 8 9 10 11"
    ]
    assert "nothing to show" in cli("show", path, "--first", 4).err


def test_a_pair_shows_both_sides(run):
    result = run(
        "show",
        [{"prompt": "Well?", "chosen": " Yes", "rejected": " No"}],
        "--max-length",
        9,
        "--truncation-mode",
        "keep_end",
    )
    assert (lines(result, "TARGET"), lines(result, "cut off")) == ([" Yes<eos>", " No<eos>"], ["W"])


LONG = [{"messages": chat(*["Question", "Answer"] * turns)} for turns in (1, 2, 5)]


@pytest.mark.parametrize("flags", [[], ["--no-assistant-only-loss"]])
def test_the_advice_for_chats_keeps_answers_with_their_prompts(run, flags):
    advice = run("stats", LONG, "--max-length", 80, *flags).out.splitlines()[-1]
    assert "--cut-turns split" in advice
    assert "bfd_split" not in advice


def test_the_commands_cut_turns_and_record_it(run, tmp_path):
    result = run("pack", LONG, "--max-length", 80, "--cut-turns", "keep_end", "--output", tmp_path / "out")
    assert "cut_turns leaves out: 6. See" in result.out
    manifest = data.read_manifest(tmp_path / "out")
    assert (manifest["notes"], manifest["options"]["cut_turns"]) == ({"turns_cut": 6}, "keep_end")
    assert manifest["ledger"]["dropped"] == {}
    assert "5 documents" in run("stats", LONG, "--max-length", 80, "--cut-turns", "split").out
    assert "bfd_split" not in run("stats", LONG, "--max-length", 80, "--overlong", "drop").out
