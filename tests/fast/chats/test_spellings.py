"""However a file spells a conversation, it gives the ids of the template. Other names get a hint that works."""

import json
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchspec import data
from batchspec.fast.chats.spellings.layouts import LAYOUTS
from batchspec.spec import InputError
from tests.fast.chats.stock import call, chat, result, targets, tokenized, tokenizer_for, tool
from tests.helpers import write_jsonl
from tests.models import byte_tokenizer

QWEN, QWEN3 = tokenizer_for("qwen2_5"), tokenizer_for("qwen3")
OTHER = {"role": "assistant", "content": "Worse"}


def spelled(messages, role="role", content="content", wrap=lambda text: text, **roles):
    return [{role: roles.get(own["role"], own["role"]), content: wrap(own["content"])} for own in messages]


def exchanges(turns):
    return [[question["content"], answer["content"]] for question, answer in zip(turns[::2], turns[1::2])]


def alpaca(turns, key="instruction"):
    return {"history": exchanges(turns[:-2]), key: turns[-2]["content"]}


def transcript(turns):
    return "".join(f"\n\nHuman: {question}\n\nAssistant: {answer}" for question, answer in exchanges(turns))


def side_by_side(turns):
    questions, answers = map(list, zip(*exchanges(turns)))
    return {"instruction": questions, "output": answers}


# For each layout, the ways to write some turns in it. A pair's other answer is OTHER.
WRITERS = {
    "OpenAI's preferences": [
        lambda turns: {
            "input": {"messages": turns[:-1]},
            "preferred_output": turns[-1:],
            "non_preferred_output": [OTHER],
        }
    ],
    "pair after a prompt": [lambda turns: {"prompt": turns[:-1], "chosen": turns[-1], "rejected": "Worse"}],
    "pair after a conversation": [
        lambda turns: {"messages": turns[:-1], "chosen_response": turns[-1:], "rejected_response": [OTHER]}
    ],
    "pair after an instruction": [
        lambda turns: alpaca(turns) | {"response_chosen": turns[-1]["content"], "response_rejected": "Worse"},
        lambda turns: {"context": spelled(turns[:-1], "from"), "chosen": turns[-1:], "rejected": [OTHER]},
    ],
    "pair alone": [
        lambda turns: {"chosen_messages": turns, "rejected_messages": [*turns[:-1], OTHER]},
        lambda turns: {"chosen": transcript(turns), "rejected": transcript([*turns[:-1], OTHER])},
    ],
    "prompt and completion": [lambda turns: {"prompt": turns[:-1], "completion": turns[-1]["content"]}],
    "OpenAI's messages": [
        lambda turns: {"messages": turns},
        lambda turns: {"messages": json.dumps(turns)},
        lambda turns: {"messages": spelled(turns, wrap=lambda text: [{"text": text}])},
        lambda turns: {"messages": spelled(turns, wrap=lambda text: [{"type": "text", "value": text}])},
        lambda turns: {
            "messages": spelled(turns, wrap=lambda text: [text[:1], {"type": "text", "text": text[1:]}])
        },
        lambda turns: {"messages": spelled(turns, content="text", user="User", assistant="Chatbot")},
    ],
    "plain text": [lambda turns: {"text": turns}],
    "other conversations": [
        lambda turns: {"conversations": spelled(turns, "from", "value", user="human", assistant="gpt")},
        lambda turns: {
            "contents": spelled(turns, "role", "parts", lambda own: [{"text": own}], assistant="model")
        },
        lambda turns: {"conversation": [{"output": own, "input": asked} for asked, own in exchanges(turns)]},
        lambda turns: {
            "conversation": [{"human": asked, "assistant": own} for asked, own in exchanges(turns)]
        },
        lambda turns: {"conversation": exchanges(turns)},
    ],
    "Alpaca": [
        lambda turns: alpaca(turns) | {"output": turns[-1]["content"]},
        lambda turns: alpaca(turns, "input") | {"output": turns[-1]["content"]},
        lambda turns: alpaca(turns, "question") | {"answer": turns[-1]["content"]},
        side_by_side,
    ],
}
SYSTEMS = [
    lambda text: {"system": text},
    lambda text: {"system": [{"text": text}]},
    lambda text: {"systemInstruction": {"role": "user", "parts": [{"text": text}]}},
]
TEXTS = st.text('ab "\\\n{é🙂', min_size=1, max_size=6)


def test_every_layout_has_a_writer():
    assert WRITERS.keys() == LAYOUTS.keys()


@given(st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=3), st.none() | TEXTS, st.sampled_from(SYSTEMS))
def test_a_conversation_gives_the_same_ids_in_every_layout(pairs, system, write_system):
    texts = [text for pair in pairs for text in pair]
    wanted = QWEN.apply_chat_template(chat(*texts, system=system))["input_ids"]
    beside = {} if system is None else write_system(system)
    rows = [write(chat(*texts)) | beside for writers in WRITERS.values() for write in writers]
    is_pair = ["Worse" in json.dumps(row) for row in rows]

    documents, notices = tokenized([row for row, own in zip(rows, is_pair) if not own], QWEN)
    assert ([own["input_ids"] for own in documents], notices) == ([wanted] * is_pair.count(False), [])
    for document in documents[1:]:  # After a prompt, only the last answer is a target.
        assert targets(document, QWEN) == [f"{answer}<|im_end|>" for _, answer in pairs]
    sides, notices = tokenized([row for row, own in zip(rows, is_pair) if own], QWEN)
    assert (sides, notices) == (sides[:1] * is_pair.count(True), [])
    assert sides[0]["prompt_ids"] + sides[0]["chosen_ids"] == wanted


TOOL = tool("move", "steps", "integer")
NAMED, SCHEMA = {"name": "move", "description": "Does it"}, TOOL["function"]["parameters"]
STEPS, FOUND = {"steps": 3}, {"at": 3}
AGENT = [*chat("Go"), call("move", steps=3) | {"reasoning_content": "Hm"}, result('{"at": 3}'), OTHER]


def agent(question, thought, made, answered, answer, role="user", key="content"):
    parts = ("user", [question]), ("assistant", [thought, made]), (role, [answered]), ("assistant", [answer])
    return [{"role": own, key: content} for own, content in parts]


def valued(kind, value):
    return {"type": kind, "value": value}


AGENTS = {
    "LLaMA-Factory": {
        "messages": agent(
            valued("text", "Go"),
            valued("reasoning", "Hm"),
            valued("tool_call", json.dumps({"name": "move", "arguments": STEPS})),
            valued("text", json.dumps(FOUND)),
            valued("text", "Worse"),
            role="tool",
        ),
        "tools": json.dumps([TOOL]),
    },
    "Anthropic": {
        "messages": agent(
            "Go",
            {"type": "thinking", "thinking": "Hm", "signature": "x"},
            {"type": "tool_use", "id": "1", "name": "move", "input": STEPS},
            {
                "type": "tool_result",
                "tool_use_id": "1",
                "content": [{"type": "text", "text": json.dumps(FOUND)}],
            },
            "Worse",
        ),
        "tools": [NAMED | {"input_schema": SCHEMA}],
    },
    "Gemini": {
        "contents": agent(
            {"text": "Go"},
            {"text": "Hm", "thought": True},
            {"functionCall": {"name": "move", "args": STEPS}},
            {"functionResponse": {"name": "move", "response": FOUND}},
            {"text": "Worse", "thought": False},
            key="parts",
        ),
        "tools": [{"functionDeclarations": [TOOL["function"]]}],
    },
    "Bedrock": {
        "messages": agent(
            {"text": "Go"},
            {"reasoningContent": {"reasoningText": {"text": "Hm"}}},
            {"toolUse": {"toolUseId": "1", "name": "move", "input": STEPS}},
            {"toolResult": {"toolUseId": "1", "content": [{"json": FOUND}]}},
            {"text": "Worse"},
        ),
        "toolConfig": {"tools": [{"toolSpec": NAMED | {"inputSchema": {"json": SCHEMA}}}]},
    },
}


@pytest.mark.parametrize("name", AGENTS)
def test_reasoning_calls_and_results_as_parts(name):
    [wanted], _ = tokenized([{"messages": AGENT, "tools": [TOOL]}], QWEN3)
    assert "Hm" in targets(wanted, QWEN3)[0]
    assert tokenized([AGENTS[name]], QWEN3) == ([wanted], [])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (
            {"messages": chat("Hi", [valued("text", "Yo"), valued("reasoning", "Hm")])},
            "reasoning after its text",
        ),
        ({"messages": chat([valued("reasoning", "Hm")], "Yo")}, "only an answer may have"),
        ({"messages": chat("Hi", [valued("reasoning", "Hm")])}, "stop at once"),
        (
            {"messages": chat([{"fileData": {"fileUri": "a.png"}}], "Yo")},
            "has 'fileData', .* vision collator",
        ),
        ({"messages": chat([valued("image_url", "a.png")], "Yo")}, "the type 'image_url'"),
        ({"conversation": [{"input": "", "output": "A whole book"}]}, "no question"),
        ({"conversation": [{"instruction": "Add", "input": "1 2", "output": "3"}]}, "also has 'instruction'"),
        ({"conversation": [{"input": "Hi", "output": None}]}, "has a question, but no"),
        ({"contents": [{"role": "user", "parts": [{"text": None}]}]}, "has a null text"),
        ({"input": "", "output": "A whole book"}, "no question"),
        ({"prompt": None, "chosen": " Yo", "rejected": " No"}, "its 'prompt' is null"),
        (side_by_side(chat("A", "B", "C", "D")) | {"label": [0, 1]}, "seems to say what to train on"),
        ({"messages": [{"role": "tool", "parameters": {}, "observation": {}}]}, "Write a call as"),
        ({"role": "user", "text": "Hi"}, "it is one message"),
    ],
)
def test_what_would_be_trained_wrongly_is_refused(row, message):
    with pytest.raises(InputError, match=message):
        data.tokenize([row], QWEN3)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.txt"])
def test_a_bare_list_of_messages_is_a_conversation(tmp_path, name):
    chats = [chat("Hi " * 30_000, "Yo"), chat("A", "B", system="C")]
    if name == "a.json":
        (tmp_path / name).write_text(json.dumps(chats))
    else:
        write_jsonl(tmp_path / name, chats)
    store = data.read(tmp_path / name, tokenizer=QWEN)
    assert [example["input_ids"] for example in store] == QWEN.apply_chat_template(chats)["input_ids"]


ASKED = chat("How far?", "A mile")
PAIR = {"prompt": ASKED[:1], "chosen": ASKED[1:], "rejected": [OTHER]}


@pytest.fixture(scope="module")
def saved_tokenizer(tmp_path_factory):
    QWEN.save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))
    return folder


@pytest.mark.parametrize(
    ("row", "meant"),
    [
        ({"id": 1, "problem": "How far?", "solution": "A mile"}, {"messages": ASKED}),
        ({"Question Text": "How far?", "targetText": "A mile"}, {"messages": ASKED}),
        ({"question": "How far?", "completion": "A mile"}, {"messages": ASKED}),
        ({"src": ["How far?"], "tgt": ["A mile"]}, {"messages": ASKED}),
        ({"dialog": spelled(ASKED, "speaker", "utterance")}, {"messages": ASKED}),
        ({"messages": spelled(ASKED, "author")}, {"messages": ASKED}),
        ({"query": "How far?", "better_answer": "A mile", "worse_answer": "Worse"}, PAIR),
        ({"url": "a", "title": "A tale", "body": "Once upon a time"}, {"text": "Once upon a time"}),
        ({"raw_content": "Once upon a time"}, {"text": "Once upon a time"}),
        ({"id": "1", "contents": "Once upon a time"}, {"text": "Once upon a time"}),
    ],
)
def test_the_command_line_in_the_error_reads_the_file_rightly(cli, tmp_path, saved_tokenizer, row, meant):
    options = "--tokenizer", saved_tokenizer
    refused = cli("show", write_jsonl(tmp_path / "it's a.jsonl", [row]), *options)
    assert refused.code == 2
    assert all(repr(key) in refused.err for key in row)
    program, *arguments = shlex.split(refused.err.splitlines()[-1])
    shown = cli(*arguments).out.partition("Columns left out")[0]
    assert (program, shown) == (
        "batchspec",
        cli("show", write_jsonl(tmp_path / "b.jsonl", [meant]), *options).out,
    )


@pytest.mark.parametrize(
    ("row", "advice"),
    [
        ({"question": "How far?"}, "OLD=NEW"),
        ({"message_text": "How far?"}, "OLD=NEW"),
        ({"question_text": "How far?", "id": 1}, "OLD=NEW"),
        ({"frage": "Wie weit?", "antwort": "Eine Meile"}, "OLD=NEW"),
        ({"query": "How far?", "choices": ["A mile", "A yard"], "gold": 0}, "OLD=NEW"),
        ({"passage": "It is a mile", "problem": "How far?", "solution": "A mile"}, "OLD=NEW"),
        ({"problem": "How far?", "solution": "A yard", "correct": False}, "OLD=NEW"),
        ({"problem": "How far?", "wrong_answer": "A yard"}, "OLD=NEW"),
        ({"problem": "How far?", "solution": "It is a mile", "answer": "1"}, "OLD=NEW"),
        ({"article": "It is far", "summary": "Far"}, "OLD=NEW"),
        ({"user": "ann", "reply": "A mile"}, "OLD=NEW"),
        ({"dialog": ASKED[:1]}, "OLD=NEW"),
        ({"dialog": spelled(ASKED, user="caller", assistant="clerk")}, "OLD=NEW"),
        (ASKED[0], "Each of them is one message"),
        ({"type": "text_only", "instances": [{"text": "Once upon a time"}]}, "entries of 'instances'"),
    ],
)
def test_no_hint_is_a_guess(row, advice):
    with pytest.raises(InputError, match=f"no known layout.*{advice}") as error:
        data.tokenize([row], QWEN)
    assert error.value.flags == []


def test_the_hint_for_a_tokenizer_with_no_template():
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = None
    with pytest.raises(InputError, match="--rename problem=prompt --rename solution=completion"):
        data.tokenize([{"problem": "How far?", "solution": "A mile"}], tokenizer)


def test_rename_reaches_keys_of_messages_and_roles_and_names_what_it_replaces():
    row = {
        "call": spelled(ASKED, "who", "said", user="caller", assistant="clerk"),
        "messages": "3 of them",
        "w": 2,
    }
    rename = {"call": "messages", "who": "role", "said": "content", "caller": "user", "clerk": "assistant"}
    [wanted], _ = tokenized([{"messages": ASKED, "example_weight": 2}], QWEN)
    assert tokenized([row], QWEN, rename=rename | {"w": "example_weight"}) == (
        [wanted],
        ["Columns left out: 'messages'."],
    )
    assert tokenized([{"BODY": "A"}], QWEN, rename={"body": "text"}) == tokenized([{"text": "A"}], QWEN)
    with pytest.raises(InputError, match="'a' and its 'b' would both become 'text'"):
        data.tokenize([{"a": "A", "b": "B"}], QWEN, rename={"a": "text", "b": "text"})


def test_a_label_that_is_a_class_gets_a_hint_that_works():
    rows = [{"Label": label, "input": "How far?", "output": "A mile"} for label in (2, 2, 1)]
    with pytest.raises(InputError, match="example 2: .* pass --rename Label=class"):
        data.tokenize(rows, QWEN)
    wanted, _ = tokenized([{"messages": ASKED}] * 3, QWEN)
    assert tokenized(rows, QWEN, rename={"Label": "class"}) == (wanted, ["Columns left out: 'Label'."])


def test_an_answer_that_is_a_number_gets_a_hint_that_works():
    row = {"question": "How far?", "answer": 0, "targets": "A mile"}
    with pytest.raises(InputError, match="'targets'\\) hold the whole example, name each with --rename"):
        data.tokenize([row], QWEN)
    documents, notices = tokenized([row], QWEN, rename={"targets": "output"})
    assert documents == tokenized([{"messages": ASKED}], QWEN)[0]
    assert notices == ["Columns left out: 'answer'."]
