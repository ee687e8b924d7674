"""Past a limit there is a refusal, and below it the work grows as the text does. Work is counted, and not timed."""

import copy
from functools import cache
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Regex, normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer

from batchspec import data
from batchspec.fast.chats import encoding, limits, long_texts, tokenizers
from batchspec.fast.chats.cutting import cut_conversation
from batchspec.fast.chats.templates import Template
from batchspec.spec import InputError
from tests.fast.chats.stock import call, chat, tokenized, tokenizer_for, tool
from tests.helpers import write_jsonl

QWEN, QWEN3 = tokenizer_for("qwen2_5"), tokenizer_for("qwen3")
LONG = "a" * (limits.MAX_TEXT_BYTES + 1)


def thinking(answers, *rest):
    turns = chat(*["Question", "Answer"] * answers, *rest, system="Rules")
    return [own | {"reasoning_content": "Hm"} if own["role"] == "assistant" else own for own in turns]


@pytest.mark.parametrize(
    "row",
    [
        {"text": LONG},
        {"text": "é" * (len(LONG) // 2)},
        {"messages": chat("Hi", LONG)},
        {"messages": [*chat("Hi"), call("say", word=LONG)]},
        {"prompt": "Hi", "chosen": "Yo", "rejected": LONG},
    ],
    ids=range(5),
)
def test_a_text_past_the_limit_never_reaches_the_tokenizer(tmp_path, monkeypatch, row):
    monkeypatch.delattr(tokenizers, "_encode")
    with pytest.raises(InputError, match="a.jsonl, line 1: its text is longer than the limit of 4 MiB"):
        data.read(write_jsonl(tmp_path / "a.jsonl", [row]), tokenizer=QWEN)


def test_long_texts_are_tokenized_apart_and_alike(monkeypatch):
    rows = [{"messages": chat("Hi " * size, "Yö 🙂" * size)} for size in (1, 30, 2, 1)] + [
        {"text": "Plain " * 90}
    ]
    wanted = tokenized(rows, QWEN)
    monkeypatch.setattr(tokenizers, "_CHARACTERS_AT_ONCE", 400)
    monkeypatch.setattr(tokenizers, "_MOST_PAIRS", 200)
    monkeypatch.setattr(long_texts, "_CHARACTERS", 300)
    assert tokenized(rows, QWEN) == wanted


def test_a_chat_that_needs_too_many_renderings_is_refused_and_the_advice_works():
    rows = [{"messages": thinking(limits.MAX_RENDERINGS + 1)}]
    with pytest.raises(InputError, match="each of its 1,001 answers .* --cut-turns split, or --whole-chats"):
        data.tokenize(rows, QWEN3)
    assert len(tokenized(rows, QWEN3, whole_chats=True)[0]) == 1


@pytest.mark.parametrize("cut_turns", ["split", "keep_start", "keep_end"])
def test_ten_times_the_turns_render_ten_times_the_messages(monkeypatch, cut_turns):
    counts, render = [], Template.text

    def counted(self, messages, *others):
        counts[-1] += len(messages)
        return render(self, messages, *others)

    monkeypatch.setattr(Template, "text", counted)
    for answers in (18, 180):
        counts.append(0)
        examples, _ = tokenized([{"messages": thinking(answers)}], QWEN3, cut_turns=cut_turns, max_length=160)
    assert counts[1] < 12 * counts[0]
    assert len(examples) == (180 if cut_turns == "split" else 3)


@pytest.mark.parametrize("cut_turns", ["split", "keep_start", "keep_end"])
@pytest.mark.parametrize("max_length", [150, 295, 1000])
def test_a_chat_that_is_checked_in_stretches_is_cut_alike(monkeypatch, cut_turns, max_length):
    rows, options = [{"messages": thinking(6, "And?")}], {"cut_turns": cut_turns, "max_length": max_length}
    results = []
    for stretch in (100, 2):
        monkeypatch.setattr(encoding, "_STRETCH", stretch)
        examples, notices = tokenized(rows, QWEN3, **options)
        results.append(([(own["input_ids"], own["assistant_masks"], len(own)) for own in examples], notices))
    assert results[0] == results[1]


@given(st.lists(st.integers(1, 9), min_size=2, max_size=40), st.integers(1, 60), st.data())
def test_the_guesses_never_change_the_cut(lengths, max_length, draws):
    roles = [("user", "assistant")[number % 2] for number in range(len(lengths))]
    guesses = draws.draw(st.lists(st.integers(1, 200), min_size=len(lengths), max_size=len(lengths)))

    def measure(numbers):
        return sum(lengths[number] for number in numbers)

    cut = cut_conversation(roles, guesses, "split", max_length, measure)
    assert cut == cut_conversation(roles, lengths, "split", max_length, measure)
    for example in cut.examples:
        following = [example[-1] + 1, example[-1] + 2]
        assert measure(example) <= max_length
        assert following[1] >= len(lengths) or measure(example + following) > max_length


@pytest.mark.parametrize(
    ("beside", "what"),
    [({"system": "Rules " * 99}, "system turn"), ({"tools": [tool("move", "steps")]}, "tools")],
)
def test_what_leaves_no_room_for_an_exchange_is_named(tmp_path, beside, what):
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": chat(*"QA" * 100)} | beside])
    with pytest.raises(InputError, match=f"a.jsonl, line 1: with its {what}, .* max_length=300. Raise"):
        data.read(path, tokenizer=QWEN, cut_turns="split", max_length=300)


@cache
def real_tokenizer(name):
    if name == "one start and end token":
        backend = copy.deepcopy(real_tokenizer("distilbert/distilgpt2"))
        backend.post_processor = processors.TemplateProcessing("<s> $A </s>", None, [("<s>", 1), ("</s>", 2)])
    elif name == "digits by threes":  # Where a word ends then depends on where its number began.
        backend = copy.deepcopy(real_tokenizer("distilbert/distilgpt2"))
        threes = pre_tokenizers.Split(Regex(r"\d{1,3}"), "isolated")
        backend.pre_tokenizer = pre_tokenizers.Sequence([threes, backend.pre_tokenizer])
    elif name == "a space before each text":
        backend = copy.deepcopy(real_tokenizer("distilbert/distilgpt2"))
        backend.normalizer = normalizers.Prepend(" ")
    else:
        backend = AutoTokenizer.from_pretrained(name).backend_tokenizer
    return backend


TOKENIZERS = [
    *("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    *("one start and end token", "digits by threes", "a space before each text"),
]
WORDS = [
    "so",
    " on",
    " ",
    "\n",
    "1",
    "1234",
    "'s",
    "é",
    "🙂",
    "漢字",
    "...",
    "<|endoftext|>",
    "antidisestablish",
]


def by_stretches(backend, text):
    with mock.patch.multiple(long_texts, _CHARACTERS=120, _OVERLAP=4):
        return long_texts.encode_by_stretches(backend.encode, text)


@pytest.mark.parametrize("name", TOKENIZERS)
@given(runs=st.lists(st.tuples(st.sampled_from(WORDS), st.sampled_from([1, 1, 2, 7, 50])), min_size=20))
def test_stretches_give_the_tokens_of_the_whole_text_or_none(name, runs):
    backend, text = real_tokenizer(name), "".join(word * count for word, count in runs)
    if (stretched := by_stretches(backend, text)) is not None:
        whole = backend.encode(text)
        assert stretched[0].tolist() == whole.ids
        real = np.array(whole.sequence_ids) == 0
        assert stretched[1][real].tolist() == np.array(whole.offsets)[real].tolist()


@pytest.mark.parametrize("name", TOKENIZERS[:4])
def test_a_text_of_words_is_tokenized_by_stretches(name):
    backend, text = real_tokenizer(name), "It's 1234567 miles, and so on.\n" * 100
    assert by_stretches(backend, text)[0].tolist() == backend.encode(text).ids
