"""Targets under the stock templates."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoProcessor, AutoTokenizer

from batchspec import data, fast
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
from tests.models import byte_tokenizer, picture
from tests.strategies import quick_with

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = chat("PROMPT: say Yes", "Yes", "PROMPT two", "Two\nlines", "PROMPT three", "Last")
ANSWERS = ["Yes", "Two\nlines", "Last"]


def in_parts(messages):
    return [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]


def applied(tokenizer, messages, **options):
    """What transformers gives, from whichever form of content the template takes."""
    for form in (messages, in_parts(messages)):
        try:
            output = tokenizer.apply_chat_template(form, **options)
        except Exception:
            continue
        if "PROMPT" in tokenizer.decode(output["input_ids"]):
            return output
    raise AssertionError("the template takes neither form")


@pytest.mark.parametrize("name", STOCK)
def test_each_answer_of_a_whole_chat_and_its_end_token_and_nothing_else(name):
    tokenizer = tokenizer_for(name)
    [example], notices = tokenized([{"messages": CHAT}], tokenizer, whole_chats=True)
    # GLM ends a turn only by beginning the next.
    ending = tokenizer.encode("<|user|>") if name.startswith("glm") else []
    assert (example["input_ids"], notices) == (applied(tokenizer, CHAT)["input_ids"] + ending, [])
    assert tokenized([{"messages": in_parts(CHAT)}], tokenizer, whole_chats=True)[0] == [example]
    if name in MARKED:
        assert (
            example["assistant_masks"]
            == applied(tokenizer, CHAT, return_assistant_tokens_mask=True)["assistant_masks"]
        )
        return

    for answer, target in zip(ANSWERS, targets(example, tokenizer), strict=True):
        before, after = target.split(answer)
        assert re.fullmatch(r"(<[^<>]+>|\s|final|to=user)*", before)
        assert re.fullmatch(r"(<[^<>]+>){1,2}", after)


@pytest.mark.parametrize(
    "name", [name for name in STOCK if name not in MARKED and f"{name}_training" in TEMPLATES]
)
def test_the_targets_agree_with_trls_marked_twin(name):
    """Apart from the differences that docs/differences.md lists."""

    def essence(target):
        target = re.sub(r"</?think>|\s", "", target).replace("<|end|><eos>", "<|end|>")
        if name.startswith("glm"):
            return target.removesuffix("<|user|>")
        return target.replace("<eos>", "<|im_end|>") if name.startswith("olmo3_instruct") else target

    tokenizer = tokenizer_for(name)
    twin = applied(
        tokenizer, CHAT, chat_template=TEMPLATES[f"{name}_training"], return_assistant_tokens_mask=True
    )
    [example], _ = tokenized([{"messages": CHAT}], tokenizer, whole_chats=True)
    assert list(map(essence, targets(example, tokenizer))) == list(map(essence, targets(twin, tokenizer)))


WITH_TOOLS = [
    *chat("PROMPT one", system="PROMPT of the system"),
    call("move", where="North", steps=3),
    result("PROMPT result"),
    call("say", word="Arrived"),
    result("PROMPT again"),
    *chat("", "Done", "PROMPT two", "Last")[1:],
]


@pytest.mark.parametrize("name", STOCK)
def test_a_tool_call_is_a_target_or_is_refused_and_its_result_never_is(name):
    tokenizer, tools = tokenizer_for(name), [tool("move", "where"), tool("say", "word")]
    try:
        text = tokenizer.decode(applied(tokenizer, WITH_TOOLS, tools=tools)["input_ids"])
    except AssertionError:
        text = ""
    try:
        examples, notices = tokenized([{"messages": WITH_TOOLS, "tools": tools}], tokenizer)
    except InputError as error:
        assert re.match("example 0: the chat template (refuses it|leaves out)", str(error))
        assert not all(word in text for word in ("of the system", "Does it", "North", "Arrived", "again"))
        return
    learnt = "|".join(target for example in examples for target in targets(example, tokenizer))
    assert ("PROMPT" in learnt, "Does it" in learnt, notices) == (False, False, [])
    assert re.findall("North|Arrived|Done|Last", learnt) == ["North", "Arrived", "Done", "Last"]
    assert all(
        word in tokenizer.decode(examples[-1]["input_ids"]) for word in ("of the system", "Does it", "again")
    )


TEXTS = st.lists(
    st.sampled_from(["a", " ", "\n", "é", '"', "\\", "<b>", "assistant", "{{ x }}"]), max_size=4
).map("".join)


@quick_with(150)
@given(
    st.sampled_from(STOCK),
    st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=5),
    st.sampled_from([None, "keep_start", "keep_end", "split"]),
    st.integers(20, 200),
)
def test_no_prompt_is_a_target_no_answer_is_missing_and_nothing_is_too_long(name, turns, cut_turns, room):
    tokenizer = tokenizer_for(name)
    texts = [
        text
        for number, (ask, answer) in enumerate(turns)
        for text in (f"{ask}PROMPT{ask}", f"{answer}ANSWER{number}{answer}")
    ]
    [shortest], _ = tokenized([{"messages": chat("P", "A")}], tokenizer)
    options = (
        {} if cut_turns is None else {"cut_turns": cut_turns, "max_length": len(shortest["input_ids"]) + room}
    )
    examples, notices = tokenized([{"messages": chat(*texts)}], tokenizer, **options)

    learnt = [target for example in examples for target in targets(example, tokenizer)]
    numbers = [int(number) for target in learnt for number in re.findall(r"ANSWER(\d)", target)]
    assert not any("PROMPT" in target for target in learnt)
    assert all(
        texts[2 * number + 1].strip() in target for number, target in zip(numbers, learnt, strict=True)
    )
    assert numbers == sorted(set(numbers))
    assert (len(numbers) < len(turns)) == any("CHAT-3" in notice for notice in notices)
    assert all(len(example["input_ids"]) <= options.get("max_length", 10**6) for example in examples)
    if cut_turns in ("keep_start", "keep_end"):
        assert (
            numbers
            == list(range(len(turns)))[:: 1 if cut_turns == "keep_start" else -1][: len(numbers)][
                :: 1 if cut_turns == "keep_start" else -1
            ]
        )


def test_real_tokenizers_whose_tokens_merge_across_the_edge():
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    [example], notices = tokenized([{"messages": chat("Say Yo", "Yo", "Again", "\n\nYo")}], tokenizer)
    assert ([target.strip() for target in targets(example, tokenizer)], notices) == (["Yo<|im_end|>"] * 2, [])

    joined = "{% for m in messages %}{{ m.content }}"
    joined += "{% if m.role == 'assistant' %}{{ eos_token }}{% endif %}{% endfor %}"
    [example], [notice] = tokenized(
        [{"messages": chat("The sk", "y is blue")}], tokenizer, chat_template=joined
    )
    assert targets(example, tokenizer) == [" is blue<|im_end|>"]
    assert "share a token" in notice


def test_smolvlms_own_template_with_and_without_images():
    processor = AutoProcessor.from_pretrained("HuggingFaceTB/SmolVLM-256M-Instruct", do_image_splitting=False)
    messages, expected = chat("Say Yo", "Yo", "Again", "Yo"), [" Yo<end_of_utterance>"] * 2
    [example], notices = tokenized([{"messages": messages}], processor)
    assert (targets(example, processor.tokenizer), notices) == (expected, [])

    batch = fast.VisionSFTCollator(processor)([{"messages": messages, "images": [picture(0)]}])
    example = {
        "input_ids": batch["input_ids"][0].tolist(),
        "assistant_masks": (batch["labels"][0] != -100).tolist(),
    }
    assert targets(example, processor.tokenizer) == expected


def test_reasoning_that_is_kept_is_a_target():
    tokenizer, answer = (
        tokenizer_for("qwen3"),
        {"role": "assistant", "content": "Yo", "reasoning_content": "Hm"},
    )
    for messages in (chat("Hi", "<think>\nHm\n</think>\n\nYo"), [*chat("Hi"), answer]):
        [example], notices = tokenized([{"messages": messages}], tokenizer)
        assert (targets(example, tokenizer), notices) == (["<think>\nHm\n</think>\n\nYo<|im_end|>"], [])


def test_a_result_inside_a_completion_is_no_target():
    tokenizer = tokenizer_for("qwen2_5")
    completion = [call("move", steps=3), result("RESULT"), {"role": "assistant", "content": "Done"}]
    [example], _ = tokenized([{"prompt": chat("Hi", "Earlier", "Go"), "completion": completion}], tokenizer)
    assert targets(example, tokenizer) == [
        '<tool_call>\n{"name": "move", "arguments": {"steps": 3}}\n</tool_call><|im_end|>',
        "Done<|im_end|>",
    ]


def test_an_end_token_is_a_target_even_outside_the_markers_and_none_at_all_is_refused():
    def read(answer):
        template = "{% for m in messages %}{{ m.role }}: "
        template += "{% if m.role == 'user' %}{{ m.content }}\n{% else %}ANSWER{% endif %}{% endfor %}"
        template += "{% if add_generation_prompt %}assistant: {% endif %}"
        return tokenized(
            [{"messages": chat("Hi", "Yo")}], tokenizer, chat_template=template.replace("ANSWER", answer)
        )

    tokenizer = byte_tokenizer()
    [example], notices = read("{% generation %}{{ m.content }}{% endgeneration %}<eos>")
    assert (targets(example, tokenizer), notices) == (["Yo<eos>"], [])
    with pytest.raises(InputError, match="message 2 no end token.*--no-assistant-only-loss"):
        read("{{ m.content }}\n")


def test_targets_that_cannot_be_proved_are_refused():
    template = "{% for m in messages %}{{ m.content | length }}:{{ m.content }}<eos>{% endfor %}"
    with pytest.raises(InputError, match="example 0: its answers cannot be found.*generation markers"):
        data.tokenize([{"messages": chat("Hi", "Yo")}], byte_tokenizer(), chat_template=template)


def test_cutting_keeps_the_system_turn_and_a_call_with_its_result():
    tokenizer = tokenizer_for("qwen2_5")
    messages = [
        *chat("One", system="Rules"),
        call("move", steps=3),
        result("Moved"),
        *chat("", "First", "Two", "Second", "x" * 400, "Lost")[1:],
    ]
    examples, [notice] = tokenized([{"messages": messages}], tokenizer, max_length=140, cut_turns="split")
    assert [example["input_ids"] for example in examples] == [
        tokenizer.apply_chat_template(part)["input_ids"]
        for part in (messages[:5], [messages[0], *messages[5:7]])
    ]
    assert "even alone: 1. See example 0, from message 8" in notice


def test_cutting_a_pair_drops_the_first_exchanges_of_its_prompt():
    tokenizer, sides = tokenizer_for("qwen2_5"), {"chosen": "Yes", "rejected": "No, never"}
    [short], _ = tokenized([{"prompt": chat("Well?", system="S"), **sides}], tokenizer)
    length = len(short["prompt_ids"] + short["rejected_ids"])
    row = {"prompt": chat("Hi", "Yo", "Well?", system="S"), **sides}
    examples, [notice] = tokenized([row], tokenizer, max_length=length, cut_turns="split")
    assert examples == [short]
    assert "cut_turns leaves out: 2" in notice
