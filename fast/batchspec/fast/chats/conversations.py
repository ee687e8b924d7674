"""CHAT-1, CHAT-2 and CHAT-5: a conversation as the text of its documents, with their targets.

A template may render the past otherwise once a chat goes on. Most often, it removes earlier reasoning. Each answer then
needs a rendering of its own, which takes time in proportion to the chat. So that is done only where it is needed.
"""

from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from batchspec.fast.chats.limits import check_renderings, check_text_size
from batchspec.fast.chats.marks import END_THINK, REASONING, THINK, Lost, Message, Span, locate, stands_in
from batchspec.fast.chats.spellings.flags import IS_TARGET
from batchspec.fast.chats.spellings.messages import text_of
from batchspec.fast.chats.targets import Answer, as_marked, find_answers, last_tag
from batchspec.fast.chats.templates import Template
from batchspec.fast.core.records import BadRow
from batchspec.spec.shapes import JsonObject

_OTHER_WAY = "or train on every token with --no-assistant-only-loss"
_WITHOUT_IT = "or train without it by --whole-chats"
_KEPT_KINDS = 2**16


class Rendering(NamedTuple):
    """One document, or one side of a pair, as text.

    Attributes:
        targets: The start and the end of each stretch of characters to train on. None stands for all.
        others: The text of the other roles' messages, which is never a target.
    """

    text: str
    targets: list[tuple[int, int]] | None = None
    others: tuple[Span, ...] = ()


class _Survey(NamedTuple):
    """A rendering of a chat's first messages, and what stands where in it.

    Attributes:
        answers: None if they cannot be found.
        marked: The same, as the template's generation markers have them, if it has any.
    """

    text: str
    spans: list[Span]
    answers: list[Answer] | None
    marked: list[Answer] | None
    lost: list[Lost]


def reasoning_of(message: Message, template: Template) -> str:
    """An answer's reasoning, from a field of its own or from its text."""
    for key in REASONING:
        if isinstance(message.get(key), str) and message[key].strip():
            return str(message[key]).strip()
    thought, end, _ = text_of(message).partition(END_THINK)
    return thought.strip().removeprefix(THINK).strip() if end and template.knows_think_tags else ""


class Conversation:
    """Messages under one template. Each method raises `BadRow` if they cannot be trained on rightly.

    Args:
        needs_ends: Refuse an answer that the template gives no end token.
    """

    def __init__(
        self, template: Template, messages: list[Message], tools: list[JsonObject] | None, needs_ends: bool
    ) -> None:
        self._template, self._messages, self._tools, self._needs_ends = template, messages, tools, needs_ends
        self._prompts: dict[int, str | None] = {}
        self._answers = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
        self._trained = [number for number in self._answers if messages[number].get(IS_TARGET, True)]

    def documents(self) -> list[Rendering]:
        """CHAT-5: each answer once, after the text that the model has when it writes that answer."""
        if self._whole.answers is None or not self._trained or self._is_never_rewritten():
            return [self.whole(keeps_reasoning=True)]
        check_renderings(len(self._trained), len(self._whole.text))
        documents: list[Rendering] = []
        before = 0
        for number in self._trained:
            own, before = self.in_context(number, before), number
            if documents and _extends(own, documents[-1]):
                last = documents.pop()
                own = Rendering(
                    own.text, [*(last.targets or ()), *(own.targets or ())], last.others + own.others
                )
            documents.append(own)
        self._refuse_losses(lost for lost in self._whole.lost if lost.message > before)
        if self._whole.text.startswith(documents[-1].text[: _end_of_targets(documents[-1])]):
            documents[-1] = documents[-1]._replace(text=self._whole.text)
        return documents

    def whole(self, keeps_reasoning: bool) -> Rendering:
        """The chat as the template renders it, with the answers as targets."""
        self.check_whole(keeps_reasoning)
        return self._with_targets(self._whole, self._trained)

    def every_token(self, keeps_reasoning: bool) -> list[Rendering]:
        """The chat with all its text as targets. If that would lose some of an answer, the answers come apart."""
        whole, documents = self._whole, list[Rendering]()
        hidden = {number for number, message in enumerate(self._messages) if not message.get(IS_TARGET, True)}
        if keeps_reasoning and any(lost.message in self._trained for lost in whole.lost):
            documents = self.documents()
            hidden.update(self._trained)
            self._refuse_losses(lost for lost in whole.lost if lost.message not in self._trained)
        else:
            self.check_whole(keeps_reasoning)
        if not hidden:
            return [Rendering(whole.text)]
        stretches: list[Answer | Span] = [*self._found(whole), *whole.spans]
        left_out = sorted((own.start, own.end) for own in stretches if own.message in hidden)
        targets, done = [], 0
        for start, end in [*left_out, (len(whole.text), len(whole.text))]:
            if done < start:
                targets.append((done, start))
            done = max(done, end)
        return [*documents, Rendering(whole.text, targets)]

    def last_answer(self) -> str:
        """The text of a prompt and of the one answer after it."""
        number = len(self._messages) - 1
        if self._whole.answers is None:
            return self.check_whole(keeps_reasoning=True)
        return self.in_context(number, 0).text

    def check_whole(self, keeps_reasoning: bool) -> str:
        """CHAT-2: the text of the whole chat, if it holds all that it must."""
        self._refuse_losses(self._whole.lost)
        if keeps_reasoning and (numbers := self.lost_reasoning()):
            raise BadRow(
                f"the chat template leaves out the reasoning of message {numbers[0] + 1}. Give each answer a "
                f"record of its own, {_WITHOUT_IT}"
            )
        return self._whole.text

    def lost_reasoning(self) -> list[int]:
        """The answers to be trained on whose reasoning is not in the text of the whole chat."""
        numbers = {lost.message for lost in self._whole.lost if lost.what == "reasoning"}
        return sorted(numbers.intersection(self._trained))

    def check_tools(self) -> None:
        """CHAT-2: the model must be told of each tool, by the template or by a message."""
        if not self._tools:
            return
        text = (self.prompt(self._trained[0]) if self._trained else None) or self._whole.text
        for tool in self._tools:
            name = (
                tool["function"].get("name") if isinstance(tool.get("function"), dict) else tool.get("name")
            )
            if isinstance(name, str) and not stands_in(name, text):
                raise BadRow(
                    f"the chat template leaves out its tool {name!r}, so the model would learn to call what it "
                    "was never told of. Pass a template that takes tools, with --chat-template"
                )

    def prompt(self, number: int) -> str | None:
        """What the model is given to write a message. None if the template refuses that, as before a greeting."""
        if number not in self._prompts:
            self._prompts[number] = None
            with suppress(BadRow):
                self._prompts[number] = self._template.text(self._messages[:number], True, self._tools)
        return self._prompts[number]

    def in_context(self, number: int, first: int) -> Rendering:
        """One answer after its generation prompt. The messages from `first` on are checked."""
        survey, prompt = self._whole, self.prompt(number)
        if number + 1 < len(self._messages):
            with suppress(BadRow):  # Some templates refuse a chat that ends in a call.
                survey = self._survey(number + 1, first)
        self._refuse_losses(lost for lost in survey.lost if lost.message == number)
        own = [answer for answer in self._found(survey) if answer.message == number]
        if not own:
            raise BadRow(
                f"the chat template leaves out message {number + 1}, an answer. Use another template"
            )
        self._check_ends(own)
        start, end = own[0].start, own[-1].end
        if prompt is None:
            prompt = survey.text[:start]
        is_last = survey is not self._whole or number + 1 == len(self._messages)
        tail = survey.text[end:] if is_last else ""
        is_lost = Lost(number, "reasoning") in survey.lost

        if survey.text.startswith(prompt):
            self._refuse_losses(lost for lost in survey.lost if first <= lost.message < number)
            if not is_lost:
                rendering = self._with_targets(survey, [number])
                targets = rendering.targets if survey.marked else [(len(prompt), end)]
                return Rendering(survey.text[:end] + tail, targets, rendering.others)
            start = len(prompt)
        else:
            self._check_prompt(prompt, number, first)
        written = self._continued(prompt, survey.text[:start], survey.text[start:end], number, is_lost)
        return Rendering(prompt + written + tail, [(len(prompt), len(prompt) + len(written))])

    def _continued(self, prompt: str, before: str, written: str, number: int, is_lost: bool) -> str:
        """What the model writes after `prompt`, of an answer that the template renders as `written` after `before`."""
        reasoning = reasoning_of(self._messages[number], self._template)
        is_open, is_closed = (prompt.rstrip().endswith(tag) for tag in (THINK, END_THINK))
        if is_lost and not is_closed and not self._template.knows_think_tags:
            raise BadRow(
                f"the chat template has no place for the reasoning of message {number + 1}. Write it into the "
                f"content, pass another template with --chat-template, {_WITHOUT_IT}"
            )
        if reasoning and not is_open and (is_closed or not before.endswith(prompt[last_tag(prompt) :])):
            raise BadRow(
                f"message {number + 1} has reasoning, but the generation prompt allows none. Turn it on in the "
                "record's 'chat_template_kwargs', or take the chat as the template renders it by --whole-chats"
            )
        if not is_lost and (not is_open or END_THINK in written):
            return written
        # Some templates ask for reasoning, but never render any: they are written for inference alone.
        opening = "" if is_open else f"{THINK}\n"
        line_break = "\n" if (prompt + opening).endswith("\n") else ""
        answer = written.partition(END_THINK)[2] if END_THINK in written else written
        return f"{opening}{reasoning}{line_break}{END_THINK}{line_break * 2}{answer.lstrip()}"

    def _is_never_rewritten(self) -> bool:
        """Whether the whole chat holds each answer as the model writes it, after the model's own prompt.

        Where no text is lost, a template's choices depend on what kinds of message follow each other. So one answer
        of each kind is tried, and only in the first chat that has just those kinds.
        """
        whole = self._whole
        if any(lost.what != "reasoning" for lost in whole.lost) or self.lost_reasoning():
            return False
        if not all(answer.ended for answer in self._found(whole)):
            return False
        if not whole.text.startswith(self.prompt(self._trained[0]) or ""):
            return False
        kinds = [self._kind_of(message) for message in self._messages]
        first_of_its_kind = dict(reversed(list(zip(zip([None, *kinds], kinds), range(len(kinds))))))
        key = frozenset(first_of_its_kind), kinds[-1], bool(self._tools)
        if key in self._template.unchanged:
            return True
        for number in sorted({*first_of_its_kind.values(), self._trained[-1]}.intersection(self._trained)):
            own = self.in_context(number, max(0, number - 1))
            if own.targets != self._with_targets(whole, [number]).targets:
                return False
            if not whole.text.startswith(own.text[: _end_of_targets(own)]):
                return False
        if len(self._template.unchanged) < _KEPT_KINDS:
            self._template.unchanged.add(key)
        return True

    def _kind_of(self, message: Message) -> object:
        text, tags = text_of(message), self._template.tags
        filled = tuple(key for key, value in message.items() if value)
        is_padded = message["role"] == "assistant" and text != text.strip()
        own_tags = frozenset(tags.findall(text)) if tags else None
        return message["role"], filled, IS_TARGET in message, is_padded, own_tags

    @cached_property
    def _whole(self) -> _Survey:
        return self._survey(len(self._messages), 0)

    def _survey(self, count: int, first: int) -> _Survey:
        template, messages, frame = self._template, self._messages[:count], self._template.frame
        text, marked = template.marked_text(messages, self._tools)
        check_text_size(len(text))
        _, spans, lost = locate(
            messages, text, lambda own: template.text(own, False, self._tools), template.tags, first
        )
        if spans is None or frame is None:
            stretches = None if marked is None else [Answer(start, end, -1, True) for start, end in marked]
            return _Survey(text, [], None, stretches, lost)
        answers = find_answers(text, spans, [message["role"] for message in messages], frame)
        if answers and not answers[-1].ended and not text[answers[-1].end :].strip():
            # Some templates end a turn only by beginning the next, so the last answer would never stop.
            last = answers[-1]
            endings = (frame.call_ends if spans[-1].of_call else ()) or frame.text_ends
            if endings:
                text = text[: last.end] + endings[0]
                answers[-1] = Answer(last.start, len(text), last.message, True)
        return _Survey(
            text, spans, answers, None if marked is None else as_marked(text, answers, marked, frame), lost
        )

    def _found(self, survey: _Survey) -> list[Answer]:
        if survey.answers is None:
            raise BadRow(
                "its answers cannot be found in what the chat template makes of it. Use a template with "
                f"generation markers, {_OTHER_WAY}"
            )
        return survey.answers

    def _with_targets(self, survey: _Survey, numbers: list[int]) -> Rendering:
        if survey.marked is not None and numbers == self._answers:
            answers = survey.marked
        else:
            found, wanted = self._found(survey), set(numbers)
            answers = [
                own for own in (found if survey.marked is None else survey.marked) if own.message in wanted
            ]
        self._check_ends(answers)
        others = (span for span in survey.spans if self._messages[span.message]["role"] != "assistant")
        return Rendering(
            survey.text, [own[:2] for own in answers], tuple(others) if survey.marked is None else ()
        )

    def _check_ends(self, answers: list[Answer]) -> None:
        for answer in answers:
            if self._needs_ends and not answer.ended:
                raise BadRow(
                    f"the chat template gives message {answer.message + 1} no end token, so the model would never "
                    f"learn to stop. Use a template that ends each answer, {_OTHER_WAY}"
                )

    def _check_prompt(self, prompt: str, number: int, first: int) -> None:
        template, messages = self._template, self._messages[:number]
        located = locate(
            messages, prompt, lambda own: template.text(own, True, self._tools), template.tags, first
        )
        self._refuse_losses(located.lost)

    def _refuse_losses(self, losses: Iterable[Lost]) -> None:
        """CHAT-2. Reasoning is left to the callers: the model does not see it again either."""
        for number, what in losses:
            if what != "reasoning":
                role = self._messages[number]["role"]
                raise BadRow(
                    f"the chat template leaves out or changes the {role}'s {what} in message {number + 1}. Pass a "
                    "template that has a place for it, with --chat-template"
                )


def _end_of_targets(rendering: Rendering) -> int:
    return rendering.targets[-1][1] if rendering.targets else 0


def _extends(rendering: Rendering, earlier: Rendering) -> bool:
    """Whether the context of a rendering's answer holds all the earlier one's answers, as they were written."""
    end = _end_of_targets(earlier)
    return rendering.text.startswith(earlier.text[:end]) and all(
        start >= end for start, _ in rendering.targets or ()
    )
