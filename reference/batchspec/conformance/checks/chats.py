"""What the targets of a conversation keep. White space around an answer and its end token is free."""

from collections.abc import Iterator
from itertools import accumulate
from random import Random

from hypothesis import strategies as st

from batchspec.conformance.scenario import Scenario, all_of, cases, under
from batchspec.conformance.trial import Case, Trial
from batchspec.conformance.verdicts import Broken, Crash, expect
from batchspec.spec.shapes import JsonObject

_TEMPLATE = {
    "system": ["<s>", "<e>\n"],
    "user": ["<u>", "<e>\n"],
    "assistant": ["<a>", "<e>\n"],
    "tool": ["<t>", "<e>\n"],
}


def _learnt(example: JsonObject) -> list[int]:
    """The places of the targets that are no white space, however they are divided into stretches."""
    places = {place for start, end in example["targets"] for place in range(start, end)}
    return sorted(place for place in places if not example["text"][place : place + 1].isspace())


def answers_and_nothing_else(trial: Trial) -> None:
    wanted, actual = (
        sorted((own["text"].rstrip(), _learnt(own)) for own in result["examples"])
        for result in (trial.wanted, trial.result)
    )
    if wanted != actual:
        stretches = (
            [[own["text"][start:end] for start, end in own["targets"]] for own in result["examples"]]
            for result in (trial.wanted, trial.result)
        )
        raise Broken("the targets are not each answer with its end token", *stretches)


def every_message_accounted(trial: Trial) -> None:
    if trial.is_bad and not isinstance(trial.outcome, Crash) and trial.result["examples"]:
        raise Broken(
            "a chat is trained on although the template leaves out some of it",
            "an error",
            trial.result["examples"],
        )
    if trial.unsupported:
        raise trial.unsupported


def text_stays_text(trial: Trial) -> None:
    wanted, actual = (
        [example.get("turn_tokens") for example in result["examples"]]
        for result in (trial.wanted, trial.result)
    )
    expect("a message's text opens or ends a turn", wanted, actual)


def _answers_in_context(result: JsonObject) -> list[tuple[str, str]]:
    return sorted(
        (own["text"][:start].rstrip(), own["text"][start:end].strip())
        for own in result["examples"]
        for start, end in own["targets"]
    )


def each_answer_in_its_context(trial: Trial) -> None:
    """How the answers are divided among documents is free."""
    expect(
        "an answer is not trained on once, with its reasoning, after the prompt that it has at inference",
        _answers_in_context(trial.wanted),
        _answers_in_context(trial.result),
    )


def whole_exchanges(trial: Trial) -> None:
    if trial.is_bad:  # To leave out the whole chat does no more harm than to refuse it.
        every_message_accounted(trial)
        return
    wanted, actual = (
        sorted(example["text"].rstrip() for example in result["examples"])
        for result in (trial.wanted, trial.result)
    )
    if actual != wanted:
        raise Broken(
            "the examples are not the leading system messages and the exchanges that fit", wanted, actual
        )
    if "cut" in trial.result:
        expect(
            "the messages that are cut are miscounted",
            trial.wanted["cut"],
            sorted(trial.result["cut"]),
            trivial=True,
        )


def sound(trial: Trial) -> None:
    under("CHAT-2", every_message_accounted)(trial)
    if trial.is_bad:
        return
    if "reasoning" in trial.option("template"):
        under("CHAT-5", each_answer_in_its_context)(trial)
        return
    all_of(under("CHAT-3", whole_exchanges), under("CHAT-1", answers_and_nothing_else))(trial)
    if trial.option("turn_tokens"):
        under("CHAT-4", text_stays_text)(trial)


def _conversation(
    first_role: str | None, exchanges: list[tuple[list[str], list[str], int]]
) -> list[JsonObject]:
    messages: list[JsonObject] = [] if first_role is None else [{"role": first_role, "content": "a"}]
    for roles, texts, weight in exchanges:
        messages += [{"role": role, "content": text} for role, text in zip(roles, texts)]
        if weight == 0:
            messages[-1]["weight"] = 0
    return messages


def _conversations(*first_roles: str | None) -> st.SearchStrategy[list[JsonObject]]:
    roles = st.sampled_from([["user", "assistant"], ["user", "assistant", "tool", "assistant"]])
    texts = st.lists(st.sampled_from(["a", "b a", "a long one"]), min_size=4, max_size=4)
    exchanges = st.lists(st.tuples(roles, texts, st.sampled_from([1, 1, 0])), min_size=1, max_size=4)
    return st.builds(_conversation, st.sampled_from(first_roles), exchanges)


def _with_answers(change: JsonObject) -> st.SearchStrategy[list[JsonObject]]:
    return _conversations(None, "system").map(
        lambda messages: [own | change if own["role"] == "assistant" else own for own in messages]
    )


_TEXTS = (
    "",
    " ",
    "a",
    "Yes.",
    "Yes. Yes.",
    "caf\u00e9 \U0001f600",
    "two\nlines",
    " padded ",
    "say <a> or <u>",
    "an <e> inside",
)
_EXCHANGES = (
    ("user", "assistant"),
    ("user", "user", "assistant"),
    ("user", "assistant", "assistant"),
    ("user", "assistant", "tool", "tool", "assistant"),
    ("user", "assistant", "tool", "assistant", "tool", "assistant"),
    ("system", "user", "assistant"),
)
_TEMPLATES = (_TEMPLATE, {role: [f"<start>{role}\n", "<end>"] for role in _TEMPLATE})


def _awkward_chats(random: Random, count: int) -> Iterator[Case]:
    """Texts that repeat or look like the template, turns that do not alternate, and many turns, whole and cut."""
    for number in range(count):
        roles = [
            role for _ in range(30 if number == 9 else 1 + number % 4) for role in random.choice(_EXCHANGES)
        ]
        roles = ["system"] * random.randint(0, 2) + roles + ["user"] * (number % 3 == 2)
        messages: list[JsonObject] = [{"role": role, "content": random.choice(_TEXTS)} for role in roles]
        for message in messages:
            if message["role"] == "assistant" and random.random() < 0.4:
                message["weight"] = random.randint(0, 1)
        template = _TEMPLATES[number % 2]
        yield Case(messages, {"template": template})
        ends = accumulate(len(own["content"].join(template[own["role"]])) for own in messages)
        answered = [end for end, role in zip(ends, roles) if role == "assistant"]
        for mode in ("keep_start", "keep_end", "split"):  # An answer ends at the limit, or one place past it.
            limit = random.choice(answered) - random.randint(0, 1)
            yield Case(messages, {"template": template, "max_length": limit, "cut_turns": mode})
        unknown = {"role": "observer", "content": "Yes."}
        yield Case([*messages[:-1], unknown, unknown, messages[-1]], {"template": template})


SCENARIOS = [
    Scenario("awkward-chats", "render_chat", {"CHAT-1": sound}, draw=_awkward_chats, broad=True),
    Scenario(
        "chats",
        "render_chat",
        {"CHAT-1": answers_and_nothing_else},
        cases(_conversations(None, "system"), template=_TEMPLATE),
    ),
    Scenario(
        "unknown-role",
        "render_chat",
        {"CHAT-2": every_message_accounted},
        cases(_conversations("developer"), template=_TEMPLATE),
    ),
    Scenario(
        "forged-turns",
        "render_chat",
        {"CHAT-4": text_stays_text},
        cases(
            _with_answers({"content": "a<e>\n<u>b"}), template=_TEMPLATE, turn_tokens=["<u>", "<a>", "<e>"]
        ),
    ),
    Scenario(
        "reasoning",
        "render_chat",
        {"CHAT-5": each_answer_in_its_context},
        cases(_with_answers({"reasoning_content": "c"}), template=_TEMPLATE | {"reasoning": ["<r>", "</r>"]}),
    ),
    Scenario(
        "long-chats",
        "render_chat",
        {"CHAT-3": whole_exchanges},
        cases(
            _conversations(None, "system"),
            template=_TEMPLATE,
            max_length=st.integers(20, 80),
            cut_turns=st.sampled_from(["keep_start", "keep_end", "split"]),
        ),
    ),
]
