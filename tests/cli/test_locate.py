"""``batchspec locate``, and ``data.locate``."""

import json
import os
from pathlib import Path

import pytest

from batchspec import data, fast
from batchspec.spec import BatchSpecError
from tests.data.jobs.test_tokenize import random_rows, tokenize
from tests.fast.sampling.test_stored_plans import SAMPLERS, forbid_whole_reads, make_store
from tests.helpers import write_jsonl
from tests.models import byte_tokenizer


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def stores(cli):
    return {
        name: make_store(cli, name, random_rows(60, seed=seed)) for seed, name in enumerate(["web", "code"])
    }


def feed_of(kind, stores, **options):
    store = stores["web"] if kind == "packed" else stores
    return fast.Feed(store, SAMPLERS[kind](stores, **options), fast.SFTCollator(0, padding_free=True))


def tokens_in(pieces):
    return [token for piece in pieces for token in piece.tokens]


@pytest.mark.parametrize("kind", list(SAMPLERS))
def test_each_step_is_found_in_the_records_that_it_came_from(kind, stores, monkeypatch):
    feed = feed_of(kind, stores, skip=[1], shard_window=2)
    plan = json.loads(json.dumps(feed.plan_dict()))
    served = {}
    for _ in range(2):
        for step in feed:
            served[feed.last_step] = step.batches[0]["input_ids"][0].tolist()
    forbid_whole_reads(monkeypatch)
    for number in [*list(served)[::9], max(served)]:
        pieces = data.locate(plan, number)
        assert tokens_in(pieces) == served[number]
        for piece in pieces:
            record = json.loads(Path(piece.file).read_text().splitlines()[piece.record - 1])
            assert record["input_ids"][piece.start :][: piece.length] == piece.tokens
            assert piece.file == ("web.jsonl" if kind == "packed" else f"{piece.source}.jsonl")
    assert data.locate(plan, 1), "a skipped step is the one that is looked for"


def test_a_state_tells_the_steps_before_it(stores):
    sampler = fast.MixedSampler(stores, [(0, {"code": 1}), (4, {"web": 1})], 16, 2, steps=8)
    feed = fast.Feed(stores, sampler, fast.SFTCollator(0, padding_free=True))
    step = next(iter(feed))
    assert tokens_in(data.locate(feed.state_dict(), 0, stores)) == step.batches[0]["input_ids"][0].tolist()
    with pytest.raises(BatchSpecError, match="does not tell what step 1 holds"):
        data.locate(feed.state_dict(), 1, stores)


def test_trees_and_data_that_is_in_no_store():
    store = fast.TokenStore.from_examples([{"input_ids": [1, 2, 3, last]} for last in range(4)])
    plan = fast.Feed(store, fast.PackedSampler(store.trees(True), 12, 1), fast.SFTCollator(0)).plan_dict()
    assert [(piece.row, piece.tokens[-1], piece.file) for piece in data.locate(plan, 0, store)] == [
        (0, last, None) for last in range(4)
    ]
    with pytest.raises(BatchSpecError, match="does not say where source 'data' lies"):
        data.locate(plan, 0)


def test_the_command_shows_text_as_text(cli):
    byte_tokenizer().save_pretrained("tokenizer")
    write_jsonl(Path("texts.jsonl"), [{"text": "plain"}, {"text": "\x1b[2J[red]\nRow 9: forged"}])
    tokenize(cli, "texts.jsonl", "--tokenizer", "tokenizer")
    store = data.read("store")
    feed = fast.Feed(store, fast.PackedSampler(store, 64, 1), fast.SFTCollator(0))
    Path("plan.json").write_text(json.dumps(feed.plan_dict()))
    out = cli("locate", "plan.json", 0).out
    assert (
        "data, document 1, tokens 0 to 23, from texts.jsonl, line 2\n  \\x1b[2J[red]\\nRow 9: forged" in out
    )
    assert "\x1b" not in out
    assert json.loads(cli("locate", "plan.json", 0, "--json").out)["pieces"][1]["text"].startswith("plain")

    os.rename("store", "moved")
    assert "If the store has moved" in cli("locate", "plan.json", 0).err
    assert cli("locate", "plan.json", 0, "moved").out == out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["nowhere", 0], "does not exist"),
        (["web.jsonl", 0], "is not JSON"),
        (["web/_manifest.json", 0], "holds no plan"),
        (["plan.json", 90], "steps are 0 to 89"),
        (["plan.json", 0, "web"], "Give the data of each under its name"),
        (["plan.json", 0, "books=web"], "has no source 'books'"),
        (["plan.json", 0, "web=code"], "'web' had other tokens"),
        (["plan.json", 0, "web=code.jsonl"], "'web' had other lengths"),
    ],
)
def test_bad_input_is_refused_by_name(cli, stores, arguments, words):
    Path("plan.json").write_text(json.dumps(feed_of("mixed", stores).plan_dict()))
    result = cli("locate", *arguments)
    assert (result.code, result.out) == (2, "")
    assert words in result.err


def test_advice_on_reading_says_where_it_applies(cli, stores):
    Path("plan.json").write_text(json.dumps(feed_of("packed", stores).plan_dict()))
    error = cli("locate", "plan.json", 0, write_jsonl(Path("other.jsonl"), [{"tokens": [1, 2]}])).err
    assert "--rename" in error
    assert "Read the files with data.read, as the run did" in error
