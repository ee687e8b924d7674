"""One conversation gives the same ids in every layout and format."""

import json

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tokenizers import processors
from transformers import AutoTokenizer

from batchspec import data, fast
from batchspec.spec import InputError, OptionError
from tests.fast.chats.stock import call, chat, result, targets, tokenized, tokenizer_for, tool
from tests.helpers import warnings_of, write_jsonl
from tests.models import byte_tokenizer

QWEN = tokenizer_for("qwen2_5")
CHAT = chat("Hi", "Yo", "Add\n1 2", "Three", system="Be brief")
OTHER = {"role": "assistant", "content": "Four"}


def sharegpt(messages):
    names = {"user": "human", "assistant": "gpt", "system": "system"}
    return [{"from": names[message["role"]], "value": message["content"]} for message in messages]


ALPACA = {"instruction": "Add", "input": "1 2", "system": "Be brief", "history": [["Hi", "Yo"]]}
DOCUMENTS = {
    "messages": {"messages": CHAT},
    "parts": {"messages": [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in CHAT]},
    "as text": {"messages": json.dumps(CHAT)},
    "completion": {"prompt": CHAT[:-1], "completion": CHAT[-1:]},
    "completion as text": {"prompt": CHAT[:-1], "completion": "Three"},
    "sharegpt": {"conversations": sharegpt(CHAT)},
    "sharegpt with a system column": {"conversations": sharegpt(CHAT[1:]), "system": "Be brief"},
    "alpaca": ALPACA | {"output": "Three"},
}
PAIRS = {
    "prompt": {"prompt": CHAT[:-1], "chosen": CHAT[-1:], "rejected": [OTHER]},
    "whole": {"chosen": CHAT, "rejected": [*CHAT[:-1], OTHER]},
    "whole, with a prompt": {"prompt": "Hi", "chosen": CHAT, "rejected": [*CHAT[:-1], OTHER]},
    "sharegpt": {
        "conversations": sharegpt(CHAT[:-1]),
        "chosen": sharegpt(CHAT)[-1],
        "rejected": sharegpt([OTHER])[0],
    },
    "rejected messages": {"messages": CHAT, "rejected_messages": [*CHAT[:-1], OTHER]},
    "rejected response": {"messages": CHAT, "rejected_response": "Four"},
    "chosen messages": {"chosen_messages": CHAT, "rejected_messages": [*CHAT[:-1], OTHER]},
    "completion, and a rejected one": {"prompt": CHAT[:-1], "completion": CHAT[-1:], "rejected": [OTHER]},
    "alpaca, and a rejected response": ALPACA | {"response": "Three", "rejected_response": "Four"},
    "alpaca": ALPACA | {"chosen": "Three", "rejected": "Four"},
    "openai": {
        "input": {"messages": CHAT[:-1]},
        "preferred_output": CHAT[-1:],
        "non_preferred_output": [OTHER],
    },
    "hh": {
        "system": "Be brief",
        "chosen": "\n\nHuman: Hi\n\nAssistant: Yo\n\nHuman: Add\n1 2\n\nAssistant: Three",
        "rejected": "\n\nHuman: Hi\n\nAssistant: Yo\n\nHuman: Add\n1 2\n\nAssistant: Four",
    },
}
LABELLED = {
    "completion": DOCUMENTS["completion"] | {"label": False},
    "messages": {"messages": CHAT, "label": False},
    "alpaca": DOCUMENTS["alpaca"] | {"kto_tag": False},
}
WRITERS = {
    "a.jsonl": write_jsonl,
    "a.json": lambda path, rows: path.write_text(json.dumps(rows, indent=1)),
    "arrow.parquet": lambda path, rows: pq.write_table(pa.Table.from_pylist(rows), path),
    "datasets.parquet": lambda path, rows: datasets.Dataset.from_list(rows).to_parquet(path),
}


def read_in_every_format(folder, rows, tokenizer=QWEN):
    examples, notices = tokenized(rows, tokenizer)
    assert notices == []
    for name, write in WRITERS.items():
        write(folder / name, rows)
        read = []
        assert warnings_of(lambda: read.extend(data.read(folder / name, tokenizer=tokenizer))) == []  # noqa: B023
        assert read == examples, name
    assert tokenized(datasets.Dataset.from_list(rows), tokenizer) == (examples, [])
    return examples


@pytest.mark.parametrize("layout", DOCUMENTS)
def test_a_conversation(tmp_path, layout):
    [example] = read_in_every_format(tmp_path, [DOCUMENTS[layout]])
    assert example["input_ids"] == QWEN.apply_chat_template(CHAT)["input_ids"]


@pytest.mark.parametrize("layout", PAIRS)
def test_a_pair(tmp_path, layout):
    [example] = read_in_every_format(tmp_path, [PAIRS[layout]])
    assert (
        example["prompt_ids"] == QWEN.apply_chat_template(CHAT[:-1], add_generation_prompt=True)["input_ids"]
    )
    assert [QWEN.decode(example[side]) for side in ("chosen_ids", "rejected_ids")] == [
        "Three<|im_end|>\n",
        "Four<|im_end|>\n",
    ]


@pytest.mark.parametrize("layout", LABELLED)
def test_a_labelled_row_reaches_the_collator_and_is_never_packed(cli, tmp_path, layout):
    [example] = read_in_every_format(tmp_path, [LABELLED[layout]])
    assert example["prompt_ids"] + example["completion_ids"] == QWEN.apply_chat_template(CHAT)["input_ids"]
    QWEN.save_pretrained(tmp_path / "tokenizer")
    for path in (tmp_path / "a.jsonl", write_jsonl(tmp_path / "ids.jsonl", [example])):
        assert fast.PreferenceCollator(0).gather(data.read(path, tokenizer=QWEN), [0])["label"].tolist() == [
            False
        ]
        common = path, "--tokenizer", tmp_path / "tokenizer", "--max-length", 256
        assert "train on the bad ones" in cli("pack", *common, "--output", tmp_path / "out").err
        assert cli("stats", *common).code == 0
        assert "Undesirable" in cli("show", *common).out


TOOLS = [tool("move", "steps", "integer"), tool("say", "word")]
CALLS = [
    [*chat("Go"), made, result("Fine"), OTHER] for made in (call("move", steps=3), call("say", word="Hi"))
]


def test_tools_and_calls_with_other_keys_in_one_file(tmp_path):
    examples = read_in_every_format(tmp_path, [{"messages": messages, "tools": TOOLS} for messages in CALLS])
    assert [example["input_ids"] for example in examples] == QWEN.apply_chat_template(CALLS, tools=TOOLS)[
        "input_ids"
    ]

    function = {"name": "move", "arguments": '{"steps": 3}'}
    as_text = [
        *chat("Go"),
        {"role": "assistant", "content": None, "tool_calls": [{"function": function}]},
        *CALLS[0][2:],
    ]
    turns = [
        ("human", "Go"),
        ("function_call", '{"name": "move", "arguments": {"steps": 3}}'),
        ("observation", "Fine"),
        ("gpt", "Four"),
    ]
    rows = [
        {"messages": as_text, "tools": json.dumps(TOOLS)},
        {
            "conversations": [{"from": role, "value": text} for role, text in turns],
            "tools": json.dumps([each["function"] for each in TOOLS]),
        },
    ]
    assert tokenized(rows, QWEN) == ([examples[0]] * 2, [])


@pytest.mark.parametrize("first", ["messages", "completion"])
def test_layouts_may_change_late_in_a_file(tmp_path, first):
    rows = [DOCUMENTS[first]] * 150 + [DOCUMENTS["messages"], DOCUMENTS["completion"], {"text": "Plain"}]
    store = data.read(write_jsonl(tmp_path / "a.jsonl", rows), tokenizer=QWEN)
    assert [targets(store[number], QWEN) for number in (150, 151, 152)] == [
        ["Yo<|im_end|>", "Three<|im_end|>"],
        ["Three<|im_end|>\n"],
        ["Plain<eos>"],
    ]


@pytest.mark.parametrize(
    ("chosen", "rejected", "parts"),
    [
        ("yes ", "no", ["", "yes <eos>", "no<eos>"]),
        ("It is blue", "It is black", ["It is", " blue<eos>", " black<eos>"]),
    ],
)
def test_a_pair_of_texts_with_no_prompt(chosen, rejected, parts):
    [example], _ = tokenized([{"chosen": chosen, "rejected": rejected}], QWEN)
    assert list(map(QWEN.decode, example.values())) == parts


def test_the_end_token_is_never_spelled_out():
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2", split_special_tokens=True)
    assert tokenized([{"text": "plain"}], tokenizer) == ([{"input_ids": [25638, 50256]}], [])


@pytest.mark.parametrize(
    ("rule", "text", "expected"),
    [
        ("<bos> $A", "<bos>Hi", "<bos>Hi<eos>"),
        ("<bos> $A", "", "<bos><eos>"),
        ("$A <eos>", "Hi", "Hi<eos>"),
        ("$A", "Hi<eos>\n", "Hi<eos>\n"),
    ],
)
def test_the_start_and_the_end_token_are_never_doubled(rule, text, expected):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<bos>"})
    special = [("<bos>", tokenizer.bos_token_id), ("<eos>", tokenizer.eos_token_id)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(rule, special_tokens=special)
    [example], notices = tokenized([{"text": text}], tokenizer)
    assert (tokenizer.decode(example["input_ids"]), notices) == (expected, [])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [{"role": "narrator", "content": "Hi"}]}, "unknown role 'narrator'. Use one of system"),
        ({"title": "Hi"}, r"no known layout \(it has: 'title'\). Give it 'text'"),
        ({"messages": [{"role": "user", "said": "Hi"}]}, "'role' and a 'content'"),
        ({"messages": chat("Hi", 5)}, "content is 5"),
        ({"messages": [*chat("Hi"), OTHER | {"weight": 0.5}]}, "weight 0.5. Use 0 or 1"),
        ({"conversations": [{"from": "function_call", "value": "move()"}]}, "not JSON"),
        ({"chosen": chat("A", "B"), "rejected": chat("C", "D")}, "begin differently"),
        (PAIRS["prompt"], "it is a pair, and the first rows are each a document"),
        (LABELLED["messages"], "it is a labelled example"),
    ],
)
def test_a_bad_row_is_named_with_its_file_and_its_fix(tmp_path, row, message):
    with pytest.raises(InputError, match=f"a.jsonl, line 3: .*{message}"):
        data.read(write_jsonl(tmp_path / "a.jsonl", [DOCUMENTS["messages"]] * 2 + [row]), tokenizer=QWEN)


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        (DOCUMENTS["messages"], {"cut_turns": "split"}, "Give both"),
        (DOCUMENTS["messages"], {"max_length": 8}, "Give both"),
        (DOCUMENTS["messages"], {"cut_turns": "middle", "max_length": 8}, "'middle' is unknown"),
        ({"text": "Hi"}, {"cut_turns": "split", "max_length": 8}, "plain text"),
        ({"input_ids": [1]}, {"cut_turns": "split", "max_length": 8}, "tokenized already"),
    ],
)
def test_cut_turns_is_applied_or_refused(tmp_path, row, options, message):
    with pytest.raises(OptionError, match=message):
        data.read(write_jsonl(tmp_path / "a.jsonl", [row]), tokenizer=QWEN, **options)
