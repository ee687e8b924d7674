import json
import re

import pytest

from batchspec import data
from tests.fast.chats.stock import TEMPLATES, chat, tokenizer_for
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


def thinking(*texts):
    return {
        "messages": [
            own | {"reasoning_content": "Hm"} if at % 2 else own for at, own in enumerate(chat(*texts))
        ]
    }


THINKING = [
    thinking("Hi", "Yo", "More", "Sure", "Last", "Bye"),
    thinking("One", "Two"),
    thinking("A", "B", "C", "D"),
]


@pytest.fixture
def qwen3(tmp_path):
    (tmp_path / "qwen3.jinja").write_text(TEMPLATES["qwen3"])
    return "--chat-template", tmp_path / "qwen3.jinja"


def test_a_chat_of_several_documents_is_drawn_as_one_tree(run, qwen3):
    result = run("show", THINKING, *qwen3)
    assert re.findall(r"^Example \d(?:, as \d documents)?", result.out, re.MULTILINE) == [
        "Example 1, as 3 documents",
        "Example 2",
        "Example 3, as 2 documents",
    ]
    first = result.out.split("\n\n")[0]
    assert re.findall(r"(?:context|TARGET) +(?:: )?\| [A-Z]\w+(?=<)|Document .* (?=--)", first) == [
        "context | Hi",
        "Document 1 branches off ",
        "TARGET  : | Yo",
        "Document 3 goes on ",
        "context | Yo",
        "context | More",
        "Document 2 branches off ",
        "TARGET  : | Sure",
        "Document 3 goes on ",
        "context | Sure",
        "context | Last",
        "TARGET  | Bye",
    ]
    assert "became several documents: 2. See" in result.out
    assert "Example 3, as 2" in run("show", THINKING, *qwen3, "--first", 3).out
    assert "Example 3, document 2" in run("show", THINKING, *qwen3, "--packed", "--max-length", 999).out
    assert "cut off" in run("show", THINKING, *qwen3, "--max-length", 90).out
    assert (
        "Document 3. Piece 2"
        in run("show", THINKING, *qwen3, "--max-length", 90, "--strategy", "bfd_split").out
    )
    assert "documents" not in run("show", THINKING, *qwen3, "--whole-chats").out


def test_stats_tell_what_sharing_would_save(run, cli, qwen3, tmp_path):
    table = data.tokenize(THINKING, tokenizer_for("qwen3_instruct_2507"), chat_template=TEMPLATES["qwen3"])
    documents = table.to_pylist()
    starts = {
        (own["prefix_group"], *own["input_ids"][: end + 1])
        for own in documents
        for end in range(len(own["input_ids"]))
    }
    tokens = sum(len(own["input_ids"]) for own in documents)
    report = json.loads(run("stats", THINKING, *qwen3, "--max-length", 256, "--json").out)
    assert report["repetition"] == {
        "groups": 3,
        "documents": 6,
        "tokens": tokens,
        "distinct_tokens": len(starts),
    }
    assert report["results"][0]["strategies"]["bfd"]["examples_per_step"] == 6
    assert (
        f"up to {tokens / len(starts):.1f} times fewer"
        in run("stats", THINKING, *qwen3, "--max-length", 256).out
    )

    rows = [{"input_ids": [1] * 50 + [own], "completion_mask": [0] * 50 + [1]} for own in range(9)]
    assert "share=True" in cli("stats", write_jsonl(tmp_path / "b.jsonl", rows), "--max-length", 64).out


def test_the_documents_of_trees_are_packed_and_mixed_flat(run, cli, qwen3, tmp_path):
    assert run("pack", THINKING, *qwen3, "--max-length", 256, "--output", tmp_path / "out").code == 0
    manifest = data.read_manifest(tmp_path / "out")
    assert (manifest["notes"], "prefix_group" in manifest["columns"]) == ({"divided_chats": 2}, False)
    sources = f"a={tmp_path / 'a.jsonl'}", f"b={write_jsonl(tmp_path / 'b.jsonl', THINKING[1:2])}"
    options = (
        "--max-length",
        256,
        "--weights",
        "a=1,b=1",
        "--steps",
        2,
        "--rows-per-step",
        1,
        "--output",
        tmp_path / "mixed",
    )
    result = cli("mix", *sources, "--tokenizer", tmp_path / "tokenizer", *qwen3, *options)
    assert result.code == 0, result.err
