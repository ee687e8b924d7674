"""CHAT-1: the answers in a rendered conversation, with their end tokens.

What a template writes around an answer is learnt once, from small conversations. Finding the answers then takes time
in proportion to the text, also under a template that renders a turn otherwise once another follows it.
"""

import re
from collections.abc import Callable, Sequence
from itertools import groupby
from operator import attrgetter
from os.path import commonprefix
from typing import NamedTuple

from batchspec.fast.chats.marks import TAG, Message, Span, locate

Render = Callable[[list[Message], bool], str]
"""Renders messages, with the generation prompt or without."""

QUESTION: Message = {"role": "user", "content": "Question"}
ANSWER: Message = {"role": "assistant", "content": "Answer"}
CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "function": {"name": "lookup", "arguments": {"key": "Value"}}}],
}
RESULT: Message = {"role": "tool", "content": "Result"}


class Frame(NamedTuple):
    """What a template writes around an answer.

    Attributes:
        after_user: All that follows a user's text when the model is asked to answer.
        after_tool: The same for a tool's result.
        text_ends: The tokens that end an answer.
        call_ends: Those that end one whose last part is a tool call, if they are others.
    """

    after_user: str
    after_tool: str
    text_ends: tuple[str, ...]
    call_ends: tuple[str, ...]


class Answer(NamedTuple):
    """Characters that are targets. `ended` is False if the template gives them no end token."""

    start: int
    end: int
    message: int
    ended: bool


def learn_frame(render: Render) -> Frame | None:
    """None if the template does not even render a question and an answer."""

    def after(number: int, *messages: Message, asks: bool = False) -> str | None:
        """What follows a message's text, up to that of the next."""
        try:
            text = render(list(messages), asks)
        except Exception:  # A template may raise anything.
            return None
        spans = locate(messages, text, lambda marked: render(marked, asks), None).spans or []
        ends = [span.end for span in spans if span.message == number]
        if not ends:
            return None
        return text[max(ends) : next((span.start for span in spans if span.start > max(ends)), None)]

    after_user, last = after(0, QUESTION, asks=True), after(1, QUESTION, ANSWER)
    if after_user is None or last is None:
        return None
    after_tool = after(2, QUESTION, CALL, RESULT, asks=True) or after_user
    if len(TAG.findall(after_user)) > 1 and last.endswith(after_user[last_tag(after_user) :]):
        return Frame(
            after_user, after_tool, tuple(TAG.findall(last)[:1]), ()
        )  # It always asks for another answer.

    text_ends = _text_ends(after(1, QUESTION, ANSWER, QUESTION, ANSWER) or last, last)
    call_ends = _call_ends(
        after(1, QUESTION, CALL, RESULT, ANSWER), after(1, QUESTION, CALL), text_ends, last
    )
    return Frame(after_user, after_tool, text_ends, call_ends)


def last_tag(text: str) -> int:
    """Where the last tag begins, or 0."""
    return max((tag.start() for tag in TAG.finditer(text)), default=0)


def _shared(text: str, other: str) -> str:
    """Their common start, without half a tag."""
    length = len(commonprefix([text, other]))  # noqa: RUF071
    return text[
        : next((tag.start() for tag in TAG.finditer(text) if tag.start() < length < tag.end()), length)
    ]


def _first_tag(text: str) -> str:
    tag = TAG.match(text.lstrip())
    return tag[0] if tag else ""


def _text_ends(in_the_middle: str, at_the_end: str) -> tuple[str, ...]:
    """The last turn may end otherwise than the others. Some templates end a turn only by beginning the next."""
    closings = _shared(in_the_middle, at_the_end).strip() or _first_tag(in_the_middle), at_the_end.strip()
    return tuple(dict.fromkeys(closing[last_tag(closing) :] for closing in closings if closing))


def _call_ends(
    in_the_middle: str | None, at_the_end: str | None, text_ends: tuple[str, ...], after_an_answer: str
) -> tuple[str, ...]:
    if in_the_middle is None or at_the_end is None or at_the_end.rstrip().endswith(text_ends):
        return ()
    closing = _shared(in_the_middle, at_the_end)
    if not after_an_answer.strip():
        closing = _first_tag(in_the_middle[len(closing) :])
    return tuple(TAG.findall(closing)[-1:])


def find_answers(text: str, spans: Sequence[Span], roles: Sequence[str], frame: Frame) -> list[Answer]:
    """Each answer runs from the end of the generation prompt to its end token."""
    blocks = [list(block) for _, block in groupby(spans, attrgetter("message"))]
    answers, done, role_before = [], 0, ""
    for block, following in zip(blocks, [*blocks[1:], None]):
        first, last = block[0], block[-1]
        if roles[first.message] == "assistant":
            prompt = frame.after_tool if role_before == "tool" else frame.after_user
            start = done + _end_of_prompt(text[done : first.start], prompt)
            has_calls = any(span.of_call for span in block)
            gap = text[last.end : following[0].start if following else None]
            closing = _first_end(gap, frame.call_ends if has_calls else ()) or _first_end(
                gap, frame.text_ends
            )
            goes_on = following is not None and roles[following[0].message] == "assistant"
            done = last.end + (closing or (0 if following else len(gap.rstrip())))
            answers.append(Answer(start, done, first.message, ended=closing > 0 or goes_on))
        else:
            done = last.end
        role_before = roles[first.message]
    return answers


def _end_of_prompt(gap: str, prompt: str) -> int:
    """How far the generation prompt reaches into the text before an answer. All the way, if none of it is there."""
    if not prompt.strip():
        return len(_shared(gap, prompt))
    ends = []
    for tag in TAG.finditer(prompt):
        if (found := gap.rfind(tag[0])) >= 0:
            ends.append(found + len(_shared(gap[found:], prompt[tag.start() :])))
    last_words = re.split(TAG, prompt)[-1].lstrip()
    if last_words and (found := gap.rfind(last_words)) >= 0:
        ends.append(found + len(last_words))
    return max(ends, default=len(gap))


def _first_end(gap: str, tokens: Sequence[str]) -> int:
    """Where the first of these tokens ends, or 0."""
    return min((gap.index(token) + len(token) for token in tokens if token in gap), default=0)


def as_marked(text: str, answers: list[Answer], marked: list[tuple[int, int]], frame: Frame) -> list[Answer]:
    """The markers decide. The answers that were found tell whose each stretch is, and add a missing end token."""
    targets, index = [], 0
    for (start, end), following in zip(marked, [*marked[1:], None]):
        while index + 1 < len(answers) and answers[index + 1].start < end:
            index += 1
        if not answers or answers[index].start >= end:
            targets.append(Answer(start, end, -1, True))
            continue
        answer = answers[index]
        goes_on = following is not None and following[0] < answer.end
        targets.append(Answer(start, end, answer.message, goes_on or answer.ended))
        endings = [
            token for token in (*frame.text_ends, *frame.call_ends) if text.endswith(token, 0, answer.end)
        ]
        if endings and end < answer.end and not goes_on:
            targets.append(answer._replace(start=max(end, answer.end - len(endings[0]))))
    return targets
