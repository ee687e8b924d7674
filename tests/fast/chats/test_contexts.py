"""CHAT-5 under the stock templates: each answer is a target once, in the context that it has at inference."""

import pickle
import re

import datasets
import pytest
from transformers import AutoTokenizer

from batchspec import data
from batchspec.data.library import RecordTokenizer
from batchspec.data.readers import formats
from batchspec.fast.chats.encoding import Tokenizing
from batchspec.fast.chats.templates import Template
from batchspec.spec import InputError
from tests.fast.chats.stock import (
    MARKED,
    STOCK,
    TEMPLATES,
    call,
    chat,
    result,
    targets,
    tokenized,
    tokenizer_for,
    tool,
)
from tests.helpers import write_jsonl

QWEN3 = tokenizer_for("qwen3")
PLAIN = chat("Ask 1", "ANSWER1", "Ask 2", "ANSWER2", "Ask 3", "ANSWER3")
AGENT = [
    *chat("Ask 1"),
    call("move", where="ANSWER1"),
    result("Moved"),
    *chat("", "ANSWER2", "Ask 3", "ANSWER3")[1:],
]
TOOLS = [tool("move", "where")]


def with_thoughts(messages, inline=False):
    def think(message):
        thought = "THOUGHT" + re.search(r"ANSWER(\d)", str(message))[1]
        if inline:
            return message | {"content": f"<think>\n{thought}\n</think>\n\n{message['content']}"}
        return message | {"reasoning_content": thought}

    return [think(message) if message["role"] == "assistant" else message for message in messages]


RECORDS = {
    "plain": {"messages": PLAIN},
    "system, and a last question": {
        "messages": chat(*(own["content"] for own in PLAIN), "Bye", system="Rules")
    },
    "thoughts in a field": {"messages": with_thoughts(PLAIN)},
    "thoughts in the text": {"messages": with_thoughts(PLAIN, inline=True)},
    "agent": {"messages": AGENT, "tools": TOOLS},
    "agent that thinks": {"messages": with_thoughts(AGENT), "tools": TOOLS},
}


def starts_of_targets(mask):
    return [at for at, is_target in enumerate(mask) if is_target and not (at and mask[at - 1])]


@pytest.mark.parametrize("name", STOCK)
def test_every_answer_is_a_target_once_after_its_generation_prompt(name):
    tokenizer, read = tokenizer_for(name), []
    for kind, record in RECORDS.items():
        try:
            examples, notices = tokenized([record], tokenizer)
        except InputError as error:
            assert re.search("template (refuses it|leaves out|has no place)|prompt allows none", str(error))
            continue
        read.append(kind)
        messages, tools = record["messages"], record.get("tools")
        learnt = [target for example in examples for target in targets(example, tokenizer)]
        words = "(?:THOUGHT|ANSWER)\\d"
        answers = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
        assert [sorted(re.findall(words, target)) for target in learnt] == [
            sorted(re.findall(words, str(messages[number]))) for number in answers
        ], kind
        assert all(target.count("</think>") <= 1 and "Ask" not in target for target in learnt), kind
        assert notices == []

        if kind == "thoughts in the text" and Template(tokenizer, TEMPLATES[name], {}).wants_reasoning_apart:
            messages = with_thoughts(PLAIN)
        contexts = [
            (own["input_ids"], at) for own in examples for at in starts_of_targets(own["assistant_masks"])
        ]
        # `Template.text` only gives the messages the form that the template takes, such as content in parts.
        ways = [{}] + [{"enable_thinking": True, "thinking": True}] * ("THOUGHT" in str(messages))
        templates = [Template(tokenizer, TEMPLATES[name], settings) for settings in ways]
        prompts = [
            [tokenizer.encode(own.text(messages[:number], True, tools)) for number in answers]
            for own in templates
        ]
        if name in MARKED:  # Markers may begin inside the generation prompt, or after a space.
            assert any(
                all(
                    ids[: len(prompt)] == prompt and at <= len(prompt) + 1
                    for (ids, at), prompt in zip(contexts, own)
                )
                for own in prompts
            ), kind
        else:
            assert [ids[:at] for ids, at in contexts] in prompts, kind

        whole = tokenizer.encode(templates[0].text(messages, False, tools))
        ends = [len(own["assistant_masks"]) - own["assistant_masks"][::-1].index(1) for own in examples]
        if all(own["input_ids"][:end] == whole[:end] for own, end in zip(examples, ends)):
            assert [own["input_ids"] for own in examples] == [whole], kind
        assert ("prefix_group" in examples[0]) == (len(examples) > 1)
    assert {"plain", "thoughts in the text"} <= set(read)


@pytest.mark.parametrize(
    "name", ["qwen2_5", "llama3_1", "gemma3", "mistral", "phi3", "smollm2", "qwen3_8", "laguna"]
)
def test_a_chat_whose_past_is_never_rewritten_is_what_transformers_makes_of_it(name):
    [example], _ = tokenized([{"messages": PLAIN}], tokenizer_for(name))
    assert example["input_ids"] == tokenizer_for(name).apply_chat_template(PLAIN)["input_ids"]
    assert set(example) == {"input_ids", "assistant_masks"}


def test_such_a_chat_takes_a_few_renderings_however_long_it_is(monkeypatch):
    tokenizer, counts = tokenizer_for("qwen2_5"), []
    render = tokenizer.apply_chat_template

    def counting(*arguments, **options):
        counts[-1] += 1
        return render(*arguments, **options)

    monkeypatch.setattr(tokenizer, "apply_chat_template", counting, raising=False)
    for chats, exchanges in ((1, 3), (1, 100), (11, 100)):
        counts.append(0)
        data.tokenize([{"messages": chat(*["Hi", "Yo"] * exchanges)}] * chats, tokenizer)
    assert (counts[1] - counts[0], counts[2] - counts[1]) == (0, 10 * 3)


def learnt(record, tokenizer=QWEN3, **options):
    return [targets(example, tokenizer) for example in tokenized([record], tokenizer, **options)[0]]


THOUGHTS = [f"<think>\nTHOUGHT{number}\n</think>\n\nANSWER{number}<|im_end|>" for number in (1, 2, 3)]


def test_answers_share_a_document_for_as_long_as_the_template_keeps_their_thoughts():
    assert learnt(RECORDS["thoughts in a field"]) == [[own] for own in THOUGHTS]
    assert list(map(len, learnt(RECORDS["agent that thinks"]))) == [2, 1]
    messages = with_thoughts(PLAIN)
    assert learnt({"prompt": messages[:3], "completion": messages[3:]}) == [[own] for own in THOUGHTS[1:]]


def test_whole_chats_count_the_reasoning_that_is_lost():
    [example], [notice] = tokenized([RECORDS["thoughts in a field"]], QWEN3, whole_chats=True)
    assert example["input_ids"] == QWEN3.apply_chat_template(with_thoughts(PLAIN))["input_ids"]
    assert "leaves out of a whole chat: 2. See example 0, message 2; example 0, message 4." in notice


def test_reasoning_is_kept_when_every_token_is_a_target():
    *answers, rest = learnt(RECORDS["thoughts in a field"], assistant_only_loss=False)
    assert answers == [[own] for own in THOUGHTS]
    assert re.findall(r"Ask \d|ANSWER", "".join(rest)) == ["Ask 1", "Ask 2", "Ask 3"]
    as_in_trl = {"input_ids": QWEN3.apply_chat_template(PLAIN)["input_ids"]}
    assert tokenized([RECORDS["plain"]], QWEN3, assistant_only_loss=False) == ([as_in_trl], [])


def test_reasoning_that_a_template_asks_for_and_never_renders_is_kept_in_a_pair():
    tokenizer = tokenizer_for("deepseek_r1_distill")
    row = {
        "prompt": chat("Hi"),
        "chosen": "<think>\nGood\n</think>\n\nYes",
        "rejected": "<think>\nBad\n</think>\n\nNo",
    }
    [pair], _ = tokenized([row], tokenizer)
    assert (
        pair["prompt_ids"]
        == tokenizer.apply_chat_template(chat("Hi"), add_generation_prompt=True)["input_ids"]
    )
    assert tokenizer.decode(pair["chosen_ids"], skip_special_tokens=True) == "Good\n\n\nYes"


def test_a_real_tokenizer_gives_each_document_the_ids_that_it_has_alone():
    tokenizer = AutoTokenizer.from_pretrained(
        "HuggingFaceTB/SmolLM2-135M-Instruct", chat_template=TEMPLATES["qwen3"]
    )
    messages = with_thoughts(chat("Ünï ", "ANSWER1 ✓\n", " two", "ANSWER2", "\nthree", "ANSWER3"))
    examples, _ = tokenized([{"messages": messages}] * 2, tokenizer)
    expected = [tokenizer.apply_chat_template(messages[:count])["input_ids"] for count in (2, 4, 6)]
    assert [example["input_ids"] for example in examples] == expected * 2
    assert [targets(example, tokenizer) for example in examples[1:3]] == [[own] for own in THOUGHTS[1:]]


@pytest.mark.parametrize(
    ("mode", "kept"), [("keep_start", [0, 1]), ("keep_end", [1, 2]), ("split", [0, 1, 2])]
)
def test_a_path_that_is_too_long_follows_cut_turns(mode, kept):
    record = RECORDS["thoughts in a field"]
    limit = len(tokenized([record], QWEN3)[0][1]["input_ids"])
    examples, notices = tokenized([record], QWEN3, max_length=limit, cut_turns=mode)
    assert [targets(example, QWEN3) for example in examples] == [[THOUGHTS[number]] for number in kept]
    assert max(len(example["input_ids"]) for example in examples) == limit
    assert len({example["prefix_group"] for example in examples}) == 1
    assert ["cut_turns leaves out: 2" in notice for notice in notices] == [True] * (mode != "split")


def test_each_chat_has_a_group_of_its_own_across_blocks_and_files(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "PART_BYTES", 2**10)
    rows = [{"messages": PLAIN, "example_weight": 2}] * 9 + [{"messages": PLAIN[:2], "example_weight": 2}]
    store = data.read([write_jsonl(tmp_path / f"{name}.jsonl", rows) for name in "ab"], tokenizer=QWEN3)
    groups = [example["prefix_group"] for example in store]
    assert [groups.count(group) for group in dict.fromkeys(groups)] == ([3] * 9 + [1]) * 2
    assert {example["example_weight"] for example in store} == {2}


@pytest.mark.parametrize("ending", ["json", "parquet"])
def test_groups_are_read_back_whole(tmp_path, ending):
    rows = [{"input_ids": [1], "prefix_group": group} for group in (-(2**63), 2**62 + 1, 2**62)]
    getattr(datasets.Dataset.from_list(rows), f"to_{ending}")(tmp_path / f"a.{ending}")
    assert list(data.read(tmp_path / f"a.{ending}")) == rows
    [example], notices = tokenized([{"messages": PLAIN[:2], "prefix_group": 2**62 + 1}], QWEN3)
    assert (example["prefix_group"], notices) == (2**62 + 1, [])


def test_batches_of_a_stream_give_what_the_whole_gives():
    rows = [RECORDS["plain"], RECORDS["agent"], RECORDS["plain"]]
    convert = pickle.loads(pickle.dumps(RecordTokenizer(Tokenizing(tokenizer=QWEN3), rows[:1])))
    batches = [convert([row], number).to_pylist() for number, row in enumerate(rows)]
    assert sum(batches, []) == data.tokenize(rows, QWEN3).to_pylist()  # noqa: RUF017
