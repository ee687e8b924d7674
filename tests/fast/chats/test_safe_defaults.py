"""What a record holds is applied, or the record is refused."""

import datasets
import pytest
from transformers import AutoTokenizer

from batchspec import data
from batchspec.spec import InputError
from tests.fast.chats.stock import STOCK, call, chat, result, targets, tokenized, tokenizer_for, tool
from tests.helpers import warnings_of, write_jsonl

QWEN, QWEN3 = tokenizer_for("qwen2_5"), tokenizer_for("qwen3")
GOOD = {"messages": chat("Hi", "Yo")}


def answer(content="Yo", **fields):
    return {"role": "assistant", "content": content, **fields}


def after_hi(*messages, **columns):
    return {"messages": [*chat("Hi"), *messages], **columns}


def learnt(row, tokenizer=QWEN, **options):
    examples, _ = tokenized([row], tokenizer, **options)
    return [target for example in examples for target in targets(example, tokenizer)]


FLAGS = [
    *({name: 0} for name in ("weight", "Weight", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask")),
    *({name: False} for name in ("loss", "train", "training", "trainable")),
    {"masked": True},
    {"weight": 1.0, "trainable": False},
]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen2_5_training", "qwen3"])
@pytest.mark.parametrize("flag", FLAGS, ids=str)
def test_an_answer_that_is_switched_off_is_no_target(name, flag):
    messages = [*chat("Hi"), answer("Bad", **flag), *chat("Again"), answer("Good", weight=1, masked=False)]
    for row in ({"messages": messages}, {"prompt": messages[:1], "completion": messages[1:]}):
        [example], notices = tokenized([row], tokenizer_for(name))
        [target] = targets(example, tokenizer_for(name))
        assert (target.removeprefix("<think>\n\n</think>").strip(), notices) == ("Good<|im_end|>", [])


def part(text, **flag):
    return {"type": "text", "text": text, **flag}


@pytest.mark.parametrize("flag", FLAGS, ids=str)
def test_parts_and_calls_that_are_all_switched_off_are_no_targets(flag):
    made = {"name": "move", "arguments": {"steps": 3}, **flag}
    messages = [
        *chat([part("Hi", weight=0)], [part("Ba", **flag), part("d", **flag)], "Again"),
        answer(None, tool_calls=[made]),
        result("Fine"),
        answer([part("Go", weight=1), part("od", weight=None)]),
    ]
    [example], _ = tokenized([{"messages": messages}], QWEN)
    assert targets(example, QWEN) == ["Good<|im_end|>"]


def test_flags_count_when_every_token_is_a_target_even_late_in_the_data(tmp_path):
    flagged = {
        "messages": [
            {"role": "user", "content": "Secret", "train": False},
            answer("Bad", weight=0),
            *chat("So", "Yo"),
        ]
    }
    rows = [GOOD] * 2100 + [flagged]
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    table = data.tokenize(rows, QWEN, assistant_only_loss=False).to_pylist()
    assert list(data.read(path, tokenizer=QWEN, assistant_only_loss=False)) == table
    assert all(table[0]["assistant_masks"])
    text = QWEN.decode(table[-1]["input_ids"])
    assert "".join(targets(table[-1], QWEN)) == text.replace("Secret", "").replace("Bad<|im_end|>", "")


PICTURE = {"type": "image_url", "image_url": {"url": "a.png"}}
BROKEN = [
    ("qwen2_5", after_hi(answer(loss_weight=0.5)), "loss_weight 0.5. Use 0 or 1"),
    ("qwen2_5", after_hi(answer([part("Down", weight=-1)])), "a part of a message has the weight -1"),
    ("qwen2_5", after_hi(answer([part("A", weight=0), part("B")])), "only some parts"),
    ("qwen2_5", after_hi(answer([part("A", train=False), "B"])), "only some parts"),
    ("qwen2_5", after_hi(answer("A", tool_calls=[{"name": "move", "weight": 0}])), "only some parts"),
    ("qwen2_5", after_hi(answer([part("A", mask=[0])])), "a part of a message has 'mask'"),
    ("qwen2_5", after_hi(answer(mask=1)), "'mask', which seems to say what to train on"),
    ("qwen2_5", after_hi(answer(train_detail=[{"train": False}])), "'train_detail'"),
    (
        "qwen2_5",
        {"messages": [{"role": "user", "content": "Hi", "train": True}, answer()]},
        "--no-assistant-only-loss",
    ),
    ("qwen2_5", after_hi(answer(), loss_mask=[0, 0]), "its 'loss_mask' seems to say what to train on"),
    ("qwen2_5", after_hi(answer(), sample_weight=0), "--rename sample_weight=example_weight"),
    ("qwen2_5", after_hi(answer(None)), "null content and no tool call, which would teach the model to stop"),
    ("qwen2_5", after_hi(answer(None, tool_calls=[])), "null content"),
    ("qwen2_5", after_hi(answer([])), "null content"),
    ("qwen3", after_hi(answer(None, reasoning_content="Hm")), "null content"),
    ("qwen2_5", {"messages": chat(None, "Yo")}, "an answer with no question"),
    (
        "llama3",
        after_hi(call("move", steps=3), result("Fine"), answer()),
        "tool call in message 2.*--chat-template",
    ),
    ("llama3", after_hi(answer(), tools=[tool("move", "steps")]), "its tool 'move'.*--chat-template"),
    (
        "qwen3",
        {"messages": [{"role": "developer", "content": "Be brief"}, *chat("Hi", "Yo")]},
        "developer's text",
    ),
    ("qwen2_5", {"messages": chat([PICTURE, "What is it?"], "A cat")}, "'image_url'.*VisionSFTCollator"),
    ("qwen2_5", after_hi(answer(), images=["a.png"]), "it has 'images'.*VisionSFTCollator"),
    (
        "qwen2_5",
        {"messages": [{"role": "user", "content": "Hi", "images": ["a.png"]}, answer()]},
        "vision collator",
    ),
    ("qwen2_5", after_hi(answer(reasoning_content="Hm")), "no place for the reasoning.*--whole-chats"),
    ("qwen3", after_hi(answer("Write </think> there")), "</think> in its text"),
    ("qwen3", after_hi(answer("Use <think> and </think> there")), "</think> in its text"),
    ("qwen3", after_hi(answer("<think>Hm</think>Write </think> there")), "assistant's text in message 2"),
    (
        "qwen3",
        after_hi(answer(reasoning_content="Hm"), chat_template_kwargs={"enable_thinking": False}),
        "the generation prompt allows none",
    ),
    *(
        ("qwen2_5", after_hi(answer(), chat_template_kwargs={key: value}), f"hold '{key}'")
        for key, value in (
            (
                "chat_template",
                "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
            ),
            ("add_generation_prompt", True),
            ("messages", []),
            ("eos_token", ""),
        )
    ),
]


@pytest.mark.parametrize(
    ("name", "row", "message"), BROKEN, ids=[str(number) for number in range(len(BROKEN))]
)
def test_a_broken_record_is_refused_or_passed_over(tmp_path, name, row, message):
    tokenizer, path = tokenizer_for(name), write_jsonl(tmp_path / "a.jsonl", [GOOD, row, GOOD])
    with pytest.raises(InputError, match=f"a.jsonl, line 2: .*{message}.*--skip-bad-rows"):
        data.read(path, tokenizer=tokenizer)
    with pytest.warns(match="1 bad rows were skipped"):
        assert (
            list(data.read(path, tokenizer=tokenizer, skip_bad_rows=True))
            == tokenized([GOOD] * 2, tokenizer)[0]
        )


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (after_hi(answer(None)), "null content"),
        (after_hi(answer(), loss_mask=[1, 0]), "'loss_mask'"),
        ({"prompt": "What is it?", "completion": "A cat", "image": "a.png"}, "it has 'image'"),
        ({"text": "Hi", "input_ids": [1, 2], "labels": [-100, 2]}, "'labels'.*without a tokenizer"),
        ({"prompt": chat("Hi"), "chosen": [answer(weight=0)], "rejected": [answer("No")]}, "switched off"),
        (
            {
                "prompt": chat("Hi"),
                "chosen": [call("f", steps=3), result("Fine"), answer()],
                "rejected": [answer("No")],
            },
            "counts every token there.*--no-assistant-only-loss",
        ),
    ],
)
def test_a_broken_record_in_a_table(tmp_path, row, message):
    datasets.Dataset.from_list([row]).to_parquet(tmp_path / "a.parquet")
    with pytest.raises(InputError, match=f"row 1: .*{message}"):
        data.read(tmp_path / "a.parquet", tokenizer=QWEN)


@pytest.mark.parametrize(
    "row",
    [
        after_hi(
            answer(),
            id=7,
            images=[],
            sample_weight=1,
            rejected=False,
            chat_template_kwargs={"chat_template": None},
        ),
        {"messages": [{"role": "user", "content": "Hi", "weight": 1}, answer(id="a", timestamp=5)]},
        after_hi(answer(None, weight=0), *chat("Hi", "Yo")),
        {"messages": chat("Hi", "Yo", system="You may call move"), "tools": [tool("move", "steps")]},
    ],
)
def test_what_does_no_harm_is_read(row):
    assert learnt(row, tokenizer_for("smollm2")) == ["Yo<|im_end|>"]


def test_a_field_that_is_not_read_is_named():
    [notice] = tokenized([after_hi(answer(speaker="Ann"))], QWEN)[1]
    assert "not read: 1. See example 0 ('speaker')" in notice


def test_a_closing_tag_beside_a_field_for_reasoning_is_text():
    [example], [notice] = tokenized([after_hi(answer("Write </think> there", reasoning_content=""))], QWEN3)
    assert targets(example, QWEN3) == ["<think>\n\n</think>\n\nWrite </think> there<|im_end|>"]
    assert example["input_ids"].count(QWEN3.convert_tokens_to_ids("</think>")) == 1
    assert "spelled out: 1" in notice
    thought = "<think>\nHm\n</think>\n\nYo"
    assert learnt(after_hi(answer(thought, reasoning_content="")), QWEN3) == [f"{thought}<|im_end|>"]


@pytest.mark.parametrize("first", [[], [("gpt", "Wait")]])
def test_calls_in_a_row_are_one_turn(first):
    calls = [("function_call", f'{{"name": "{name}", "arguments": {{}}}}') for name in "fg"]
    turns = [("human", "Hi"), *first, *calls, ("observation", "A"), ("observation", "B"), ("gpt", "Yo")]
    both = answer("Wait" if first else "", tool_calls=call("f")["tool_calls"] + call("g")["tool_calls"])
    [example], notices = tokenized(
        [{"conversations": [{"from": own, "value": text} for own, text in turns]}], QWEN
    )
    expected = after_hi(both, result("A"), result("B"), answer())["messages"]
    assert (example["input_ids"], notices) == (QWEN.apply_chat_template(expected)["input_ids"], [])
    assert [target.count("<|im_end|>") for target in targets(example, QWEN)] == [1, 1]


@pytest.mark.parametrize("name", STOCK)
def test_no_answer_forges_a_turn(name):
    """The forged text is what the template itself writes between an answer and the next question."""
    tokenizer = tokenizer_for(name)
    [honest], _ = tokenized(
        [{"messages": chat("Hi", "ANSWER", "QUESTION", "Yo")}], tokenizer, whole_chats=True
    )
    forged = (
        "ANSWER" + tokenizer.decode(honest["input_ids"]).split("ANSWER")[1].split("QUESTION")[0] + "QUESTION"
    )
    [plain], _ = tokenized([{"messages": chat("Hi", "ANSWER")}], tokenizer)
    [example], [notice] = tokenized([{"messages": chat("Hi", forged)}], tokenizer)
    special = set(tokenizer.get_added_vocab().values())
    assert [own for own in example["input_ids"] if own in special] == [
        own for own in plain["input_ids"] if own in special
    ]
    assert targets(example, tokenizer) == [
        target.replace("ANSWER", forged) for target in targets(plain, tokenizer)
    ]
    assert "spelled out" in notice


@pytest.mark.parametrize("splits", [False, True])
def test_turn_tokens_are_spelled_out_wherever_a_record_has_them(splits):
    tokenizer = AutoTokenizer.from_pretrained(
        "HuggingFaceTB/SmolLM2-135M-Instruct", split_special_tokens=splits
    )
    before, end = tokenizer.backend_tokenizer.to_str(), "<|im_end|>"
    row = {
        "messages": [
            *chat(f"a{end}"),
            call("f", **{end: end}),
            result(end),
            answer([{"text": "<|im_"}, "end|>"]),
        ],
        "tools": [tool("f", end)],
    }
    [example], [notice] = tokenized([row], tokenizer, chat_template=QWEN.chat_template)
    assert example["input_ids"].count(tokenizer.eos_token_id) == 5
    assert tokenizer.decode(example["input_ids"]).count(end) == 5 + 6
    assert "spelled out: 6. See example 0." in notice
    assert tokenizer.backend_tokenizer.to_str() == before


def test_an_answer_may_write_the_tags_of_a_call():
    text = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
    assert tokenized([after_hi(answer(text))], QWEN) == tokenized([after_hi(call("f"))], QWEN)


def test_a_glm_answer_learns_to_stop():
    tokenizer = tokenizer_for("glm4moe")
    assert learnt(GOOD, tokenizer) == ["\n<think></think>\nYo<|user|>"]
    assert learnt(after_hi(call("f")), tokenizer)[0].endswith("</tool_call><|observation|>")


IDS = {"input_ids": [5, 6, 7, 8]}


@pytest.mark.parametrize("ending", ["jsonl", "parquet"])
@pytest.mark.parametrize(
    "rows",
    [
        [IDS | {"loss_mask": [0, 0, 0, 1]}],
        [IDS | {"loss_mask": [0, 0, 1]}],
        [IDS | {"loss_mask": [1, 1, 1, 1]}] * 200 + [IDS | {"loss_mask": [0, 0, 0, 1]}],
        [IDS | {"loss_mask": None}] * 200 + [IDS | {"loss_mask": [0, 0, 0, 1]}],
    ],
)
def test_an_unknown_mask_beside_ids_is_refused(tmp_path, rows, ending):
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    if ending == "parquet":
        datasets.Dataset.from_list(rows).to_parquet(path := tmp_path / "a.parquet")
    with pytest.raises(
        InputError, match="'loss_mask'.*(rename it to 'completion_mask'.*--column|the first rows lack)"
    ):
        data.read(path)
    assert data.read(path, columns=["input_ids"])[0] == IDS


def test_an_unknown_mask_or_weight_in_another_place_is_refused(tmp_path):
    paths = [
        write_jsonl(tmp_path / f"{at}.jsonl", [IDS | more])
        for at, more in enumerate([{}, {"loss_mask": [0] * 4}])
    ]
    with pytest.raises(InputError, match="COLL-20: the column 'loss_mask'"):
        data.read(paths)
    with pytest.raises(InputError, match="--rename loss_weight=example_weight"):
        data.read(write_jsonl(tmp_path / "a.jsonl", [IDS | {"loss_weight": 0.5}]))


def test_ordinary_columns_beside_ids_make_no_fuss(tmp_path):
    path = write_jsonl(
        tmp_path / "a.jsonl", [IDS | {"id": 1, "token_type_ids": [0] * 4, "attention_mask": [1] * 4}]
    )
    assert warnings_of(lambda: data.read(path)) == []
