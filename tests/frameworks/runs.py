"""A reader's folder, and the record of what was trained in it."""

import json
import re
import shlex
from pathlib import Path

import numpy as np

from batchspec import data
from tests.compatibility.released_guides import blocks_by_page
from tests.helpers import ROOT, write_jsonl
from tests.models import byte_tokenizer, llama

STEPS_PER_EPOCH = 4


class Stopped(Exception):
    """Ends a run as a crash would, with no chance to save."""


def blocks_of(page):
    return blocks_by_page([ROOT / f"docs/guides/{page}.md"])[page]


def commands_of(page):
    """The ranks and the arguments of each of the page's torchrun commands."""
    lines = [line for block in blocks_of(page) if block.language == "sh" for line in block.code.splitlines()]
    return [(int(words[2]), words[3:]) for words in map(shlex.split, lines)]


def make_folder(folder, page):
    """Write the page's files, and the data and model that it supposes."""
    for language, title, code in blocks_of(page):
        if language == "python":
            (folder / title).write_text(code)
    llama().save_pretrained(folder / "my-model")
    tokenizer = byte_tokenizer()
    # Like most stock templates, this one marks no answers. torchtitan cannot parse the marks.
    tokenizer.chat_template = re.sub("{% (end)?generation %}", "", tokenizer.chat_template)
    tokenizer.save_pretrained(folder / "my-model")
    chats = [
        [{"role": "user", "content": f"Count to {n}."}, {"role": "assistant", "content": "1 " * n}]
        for n in range(1, 50)
    ]
    write_jsonl(folder / "chats.jsonl", [{"messages": messages} for messages in chats])
    write_jsonl(folder / "text.jsonl", [{"text": "Some text. " * n} for n in range(1, 9)])
    random = np.random.default_rng(0)
    documents = [random.integers(1, 256, n).tolist() for n in random.integers(2, 400, 24)]
    write_jsonl(folder / "train.jsonl", [{"input_ids": ids} for ids in documents])
    return folder


def labels_of_chats(folder):
    """Each chat's labels, by its tokens."""
    store = data.read(folder / "chats.jsonl", tokenizer=str(folder / "my-model"))
    examples = (store[index] for index in range(len(store)))
    return {
        tuple(chat["input_ids"]): np.where(chat["assistant_masks"], chat["input_ids"], -100).tolist()
        for chat in examples
    }


def documents_in(ids, positions):
    """The documents of each row, as a model sees them. Padding is the token 0, which no document begins with."""
    rows = []
    for row, places in zip(ids.tolist(), positions.tolist()):
        starts = [index for index, place in enumerate(places) if place == 0]
        rows.append([row[start:end] for start, end in zip(starts, [*starts[1:], None]) if row[start]])
    return rows


def record(rank, rows, gradient_norm):
    with Path(f"steps-{rank}.jsonl").open("a") as file:
        print(json.dumps({"rows": rows, "gradient_norm": gradient_norm}), file=file)


def take_steps(folder):
    """The steps recorded since the last call: the sorted rows that hold a document, on all ranks, and the norm."""
    ranks = []
    for path in sorted(folder.glob("steps-*.jsonl")):
        ranks.append([json.loads(line) for line in path.read_text().splitlines()])
        path.unlink()
    rows = [sorted(row for rank in step for row in rank["rows"] if row) for step in zip(*ranks, strict=True)]
    return rows, [step["gradient_norm"] for step in ranks[0]] if ranks else []


def check_epochs(steps, chats):
    """Each whole epoch holds every chat once, has an order of its own, and ends in a short step."""
    starts = range(0, len(steps) - STEPS_PER_EPOCH + 1, STEPS_PER_EPOCH)
    epochs = [steps[start : start + STEPS_PER_EPOCH] for start in starts]
    assert len(epochs) >= 2
    assert len({json.dumps(epoch) for epoch in epochs}) == len(epochs)
    for epoch in epochs:
        assert sorted(tuple(ids) for step in epoch for row in step for ids in row) == sorted(chats)
        assert 0 < len(epoch[-1]) < len(epoch[0]) == 4
