"""Runs the code of every guide and of the README, as it is written today and as it was released."""

import shlex

import datasets
import numpy as np
import pytest

from tests.compatibility.released_guides import RELEASED, TODAY, blocks_by_page, up_to_the_last_change
from tests.fast.chats.stock import chat, tokenizer_for
from tests.helpers import ROOT, run_ranks, write_jsonl
from tests.models import byte_tokenizer, llama, picture, vision_pair

PAGES = blocks_by_page(TODAY)
for name, released in blocks_by_page(sorted(RELEASED.iterdir())).items():
    if blocks := up_to_the_last_change(released, PAGES.get(name, [])):
        PAGES[f"{name}-as-released"] = blocks


@pytest.fixture
def reader(tmp_path, monkeypatch):
    """A folder with the files that the guides suppose."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    llama().save_pretrained("my-model")
    byte_tokenizer().save_pretrained("my-model")
    random = np.random.default_rng(0)
    write_jsonl(
        tmp_path / "train.jsonl",
        [{"input_ids": random.integers(0, 256, n).tolist()} for n in random.integers(2, 400, 60)],
    )
    write_jsonl(tmp_path / "text.jsonl", [{"text": "Some text. " * n} for n in range(9)])
    chats = [
        [{"role": "user", "content": f"Count to {n}."}, {"role": "assistant", "content": "1 " * n}]
        for n in range(1, 50)
    ]
    write_jsonl(tmp_path / "chats.jsonl", [{"messages": messages} for messages in chats])
    llama().save_pretrained("my-reasoning-model")
    tokenizer_for("qwen3").save_pretrained("my-reasoning-model")
    turns = [
        own | {"reasoning_content": "Hm"} if at % 2 else own
        for at, own in enumerate(chat("Hi", "Yo", "So?", "Bye"))
    ]
    write_jsonl(tmp_path / "agent.jsonl", [{"messages": turns}] * 12)
    write_jsonl(tmp_path / "held_out.jsonl", [{"messages": messages} for messages in chats[:3]])
    write_jsonl(
        tmp_path / "pairs.jsonl",
        [{"prompt": "Well? " * n, "chosen": "Yes.", "rejected": "No!" * n} for n in range(1, 9)],
    )
    write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": "Well? " * n} for n in range(1, 9)])
    return tmp_path


def write_pictures(folder):
    processor, model, _ = vision_pair("smolvlm")
    for part in (processor, model):
        part.save_pretrained("my-vision-model")
    picture(0).save("red.png")
    prompt, answer = {"role": "user", "content": "Which colour?"}, {"role": "assistant", "content": "Red."}
    records = [{"images": ["red.png"] * n, "prompt": [prompt], "completion": [answer]} for n in (1, 1, 2, 40)]
    write_jsonl(folder / "pictures.jsonl", records)


@pytest.mark.parametrize("page", PAGES)
def test_the_page_runs(page, reader, cli):
    names = {}
    if any("pictures.jsonl" in block.code for block in PAGES[page]):
        write_pictures(reader)
    for language, title, code in PAGES[page]:
        if title:
            (reader / title).write_text(code)
        elif language == "python":
            exec(compile(code, page, "exec"), names)
        else:
            for command in code.replace("\\\n", "").splitlines():
                if command.startswith("batchspec "):
                    result = cli(*shlex.split(command)[1:])
                    assert result.code == 0, result.out + result.err
                elif command.startswith("torchrun "):
                    _, _, ranks, script, *arguments = shlex.split(command)
                    run_ranks(int(ranks), reader / script, *arguments)


def test_a_released_block_runs_unless_todays_page_has_it():
    assert len(blocks_by_page(RELEASED.iterdir())) > 10
    assert up_to_the_last_change(["a", "b", "c"], ["a", "new", "b", "c"]) == []
    assert up_to_the_last_change(["a", "b", "c"], ["a", "B", "c"]) == ["a", "b"]
    assert up_to_the_last_change(["a", "b", "c"], []) == ["a", "b", "c"]


def test_ci_runs_the_readmes_test_command():
    assert (ROOT / ".ci/run").read_text().splitlines()[-1] in (ROOT / "README.md").read_text(
        "utf-8"
    ).splitlines()
