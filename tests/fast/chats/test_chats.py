"""The reader and the reference agree."""

import tempfile
import warnings
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchspec import data
from batchspec.conformance.adapters import fast, reference
from batchspec.conformance.adapters.tables import describe_document, jinja_of, table_tokenizer
from batchspec.conformance.values import plain
from batchspec.spec import InputError
from tests.helpers import write_jsonl
from tests.strategies import quick_with

CHATML = {role: [f"<start>{role}\n", "<end>\n"] for role in ("system", "user", "assistant", "tool")}
TABLES = [
    CHATML,
    CHATML | {"reasoning": ["<r>", "</r>\n"]},
    {"user": ["[INST] ", " [/INST]"], "assistant": [" ", "</s>"], "tool": ["[RESULT]", "[/RESULT]"]},
    {
        "system": ["", "\n"],
        "user": ["User: ", "\n"],
        "assistant": ["Bot: ", "<end>\n"],
        "reasoning": ["(", ")"],
    },
]
TEXTS = st.sampled_from(["a", "a b", "<end>a", "qzj0a", "a\n", "a<end>\n<start>user\nb"])
ANSWERS = st.fixed_dictionaries(
    {"role": st.just("assistant"), "content": TEXTS},
    optional={"weight": st.just(0), "reasoning_content": TEXTS},
)
OTHERS = st.fixed_dictionaries(
    {"role": st.sampled_from(["system", "user", "user", "tool"]), "content": TEXTS}
)
CHATS = st.lists(ANSWERS | OTHERS, min_size=1, max_size=9)
MODES = st.sampled_from(["keep_start", "keep_end", "split"])


@given(CHATS, st.sampled_from(TABLES), st.none() | st.integers(1, 160), MODES, st.booleans())
def test_fast_equals_reference(messages, table, max_length, cut_turns, whole_chats):
    arguments = messages, table, max_length, cut_turns, whole_chats
    try:
        expected = plain(reference.render_chat(*arguments))
    except InputError:
        with pytest.raises(InputError, match="CHAT-2"):
            fast.render_chat(*arguments)
    else:
        assert plain(fast.render_chat(*arguments)) == expected


@quick_with(60)
@given(
    st.lists(CHATS, min_size=1, max_size=5), st.sampled_from(TABLES), st.none() | st.integers(1, 160), MODES
)
def test_a_file_gives_the_documents_of_the_reference(chats, table, max_length, cut_turns):
    """Chats share what the reader has learnt of the template, and broken ones are passed over."""
    options = {"max_length": max_length, "cut_turns": cut_turns} if max_length else {}
    turn_tokens = ("<start>", "<end>") if "<start>" in table["user"][0] and not max_length else ()
    chats = [[{"role": "user", "content": "a"}], *chats]
    expected, owners = [], []
    for number, messages in enumerate(chats):
        try:
            examples = reference.render_chat(messages, table, turn_tokens=turn_tokens, **options)["examples"]
        except InputError:
            continue
        expected += plain(examples)
        owners += [number] * len(examples)
    if not expected:
        return

    tokenizer = table_tokenizer(jinja_of(table), turn_tokens)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        path = write_jsonl(Path(folder, "a.jsonl"), [{"messages": messages} for messages in chats])
        read = list(data.read(path, tokenizer=tokenizer, skip_bad_rows=True, **options))
    described = [
        describe_document(tokenizer, own["input_ids"], own["assistant_masks"], turn_tokens) for own in read
    ]
    assert plain(described) == expected
    if "prefix_group" in read[0]:
        groups = [own["prefix_group"] for own in read]
        assert len(set(zip(groups, owners))) == len(set(groups)) == len(set(owners))
    elif not max_length:
        assert len(set(owners)) == len(owners)
