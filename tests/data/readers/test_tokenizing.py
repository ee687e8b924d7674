"""The ids equal those of TRL's own preparation."""

import gc

import datasets
import pytest
import trl
from transformers import AutoTokenizer

from batchspec import data, fast
from batchspec.spec import InputError, OptionError
from tests.helpers import write_jsonl
from tests.models import TEMPLATE, byte_tokenizer, llama


def say(role, text):
    return [{"role": role, "content": text}]


QUESTIONS = ["What is the colour of the sk", "Ünïcode? ", "Count:\n"]
ANSWERS = ["y? Blue.", "Yes ✓<|im_end|>", "\n1 2 3"]
SHAPES = {
    "text": lambda q, a: {"text": q + a},
    "completion": lambda q, a: {"prompt": q, "completion": a},
    "chat completion": lambda q, a: {"prompt": say("user", q), "completion": say("assistant", a)},
    "messages": lambda q, a: {"messages": (say("user", q) + say("assistant", a)) * 2},
    "pair": lambda q, a: {"prompt": q, "chosen": a, "rejected": " No."},
    "chat pair": lambda q, a: {
        "prompt": say("user", q),
        "chosen": say("assistant", a),
        "rejected": say("assistant", "No."),
    },
}


@pytest.mark.parametrize(
    ("shape", "assistant_only_loss"), [*((shape, False) for shape in SHAPES), ("messages", True)]
)
def test_equal_to_trl(tmp_path, shape, assistant_only_loss):
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    if assistant_only_loss:
        tokenizer.chat_template = TEMPLATE
    is_chat = "chat" in shape or shape == "messages"  # There, an end token in the text would be spelled out.
    answers = [answer.removesuffix("<|im_end|>") if is_chat else answer for answer in ANSWERS]
    rows = list(map(SHAPES[shape], QUESTIONS, answers))
    dataset, model = datasets.Dataset.from_list(rows), llama(vocab_size=len(tokenizer))
    table = data.tokenize(dataset, tokenizer, assistant_only_loss=assistant_only_loss)
    store = data.read(
        write_jsonl(tmp_path / "in.jsonl", rows), tokenizer=tokenizer, assistant_only_loss=assistant_only_loss
    )
    assert list(store) == table.to_pylist()

    common = {"output_dir": tmp_path, "use_cpu": True, "bf16": False, "max_length": None, "report_to": []}
    if "pair" in shape:
        theirs = trl.DPOTrainer(
            model, llama(), trl.DPOConfig(**common), train_dataset=dataset, processing_class=tokenizer
        )
        assert theirs.train_dataset.select_columns(table.column_names).to_dict() == table.to_pydict()
    else:
        config = trl.SFTConfig(assistant_only_loss=assistant_only_loss, **common)
        theirs = trl.SFTTrainer(model, config, train_dataset=dataset, processing_class=tokenizer)
        for index, expected in enumerate(theirs.train_dataset):
            batch = fast.SFTCollator(0).gather(store, [index])
            assert [batch[key][0].tolist() for key in ("input_ids", "labels")] == [
                expected["input_ids"],
                expected["labels"],
            ]


def test_a_weight_stays_with_its_text():
    assert data.tokenize([{"text": "a", "example_weight": 2}], byte_tokenizer())[
        "example_weight"
    ].to_pylist() == [2.0]


@pytest.mark.parametrize("header", ["text,example_weight", "TEXT,EXAMPLE_WEIGHT", "Text,Example Weight"])
def test_a_weight_in_a_table_is_read_as_a_number(tmp_path, header):
    (path := tmp_path / "in.csv").write_text(f"{header}\na,0.5\nb,2\n")
    store = data.read(path, tokenizer=byte_tokenizer())
    assert [store[at]["example_weight"] for at in range(2)] == [0.5, 2.0]
    for weight in ("heavy", "nan", ""):
        path.write_text(f"{header}\na,0.5\nb,{weight}\n")
        with pytest.raises(InputError, match="line 3: its 'example_weight' is .*, not a number"):
            data.read(path, tokenizer=byte_tokenizer())


def test_a_weight_that_the_first_rows_lack_does_not_vanish(tmp_path):
    rows = [{"text": "a", "example_weight": None}] * 200 + [{"text": "b", "example_weight": 2.0}]
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "in.parquet")
    for path in (write_jsonl(tmp_path / "in.jsonl", rows), tmp_path / "in.parquet"):
        with pytest.raises(InputError, match="201: it has 'example_weight', which the first rows lack"):
            data.read(path, tokenizer=byte_tokenizer())


@pytest.mark.parametrize("option", ["eos_token", "text_column", "chat_template"])
def test_an_option_of_tokenizing_needs_a_tokenizer(tmp_path, option):
    with pytest.raises(OptionError, match="need a tokenizer"):
        data.read(write_jsonl(tmp_path / "in.jsonl", [{"input_ids": [1]}]), **{option: "x"})


def test_columns_are_picked_from_tokenized_rows_alone(cli, tmp_path):
    def read(row):
        return data.read(write_jsonl(path, [row]), tokenizer=byte_tokenizer(), columns=["kind"])

    path = tmp_path / "in.jsonl"
    assert set(read({"input_ids": [1], "labels": [1], "kind": [2]})[0]) == {"input_ids", "kind"}
    assert "left out: 'labels'" in cli("stats", path, "--max-length", "8", "--column", "kind").out
    with pytest.raises(OptionError, match="holds text. Leave it out"):
        read({"text": "a", "kind": [2]})
    with pytest.raises(OptionError, match="holds pairs. Leave it out"):
        read({"prompt_ids": [1], "chosen_ids": [2], "rejected_ids": [3], "kind": [2]})


def test_each_error_says_what_to_do(cli, tmp_path):
    rows, tokenizer = [SHAPES["messages"]("a", "b")], byte_tokenizer()
    with pytest.raises(InputError, match=r"example 0: the chat template refuses it \(no\)"):
        data.tokenize(rows, tokenizer, chat_template="{{ raise_exception('no') }}", assistant_only_loss=False)
    with pytest.raises(InputError, match="example 1: its 'messages' must be messages"):
        data.tokenize([*rows, {"messages": [{"from": "human", "said": "Hi"}]}], tokenizer)
    with pytest.raises(OptionError, match="'<end>' is not one of the tokenizer's tokens"):
        data.tokenize([{"text": "a"}], tokenizer, eos_token="<end>")
    assert data.tokenize([{"text": ""}], tokenizer, eos_token="<pad>")[0].to_pylist() == [
        [tokenizer.pad_token_id]
    ]
    with pytest.raises(InputError, match="tokenized already"):
        data.tokenize([{"input_ids": [1]}], tokenizer)
    arguments = (
        "stats",
        write_jsonl(tmp_path / "in.jsonl", rows),
        "--max-length",
        64,
        "--tokenizer",
        "distilbert/distilgpt2",
    )
    assert "no chat template" in cli(*arguments).err
    (tmp_path / "template.jinja").write_text(TEMPLATE)
    assert cli(*arguments, "--chat-template", tmp_path / "template.jinja").code == 0


def test_the_garbage_collector_is_left_as_it_was(tmp_path):
    before, good, bad = gc.get_threshold(), {"text": "a"}, {"text": 5}
    data.read(write_jsonl(tmp_path / "good.jsonl", [good]), tokenizer=byte_tokenizer())
    assert gc.get_threshold() == before
    with pytest.raises(InputError, match="not text"):
        data.tokenize([good, bad], byte_tokenizer())
    assert gc.get_threshold() == before
