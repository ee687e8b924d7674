"""From a record that holds messages to text and targets. The reader and the vision collators both come here."""

import json
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from batchspec.fast.chats.conversations import Conversation, Rendering, reasoning_of
from batchspec.fast.chats.marks import END_THINK, REASONING, THINK, Message
from batchspec.fast.chats.spellings.flags import IS_TARGET
from batchspec.fast.chats.spellings.layouts import ParsedRecord
from batchspec.fast.chats.spellings.messages import ROLES, say, text_of
from batchspec.fast.chats.targets import ANSWER, QUESTION
from batchspec.fast.chats.templates import Template
from batchspec.fast.chats.tokenizers import BREAK
from batchspec.fast.core.notes import Notes
from batchspec.fast.core.records import BadRow
from batchspec.spec import OptionError
from batchspec.spec.shapes import JsonObject

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_READ_BY_US = ("role", "content", "tool_calls", "tool_call_id", "id", IS_TARGET, *REASONING)
_THINKING_ON = {"enable_thinking": True, "thinking": True}
_KEPT_TEMPLATES = 64


class RenderedRecord(NamedTuple):
    """A record as text.

    Attributes:
        prompt: The prompt alone, if there is one. Its tokens are no targets.
        renderings: The whole text of each document, or of each side of a preference.
        is_whole: False if the renderings are of stretches of a long chat, which only show that it can be cut.
    """

    parsed: ParsedRecord
    place: str
    prompt: str | None
    renderings: list[Rendering]
    notes: Notes
    is_whole: bool = True


class ChatRenderer:
    """Renders records under a tokenizer's chat template.

    Args:
        source: The text of the template, several by name, or None.
        takes_pictures: Leave the places of pictures to the template, for a processor to fill.
    """

    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", source: object, takes_pictures: bool = False
    ) -> None:
        self._tokenizer, self._source, self._takes_pictures = tokenizer, source, takes_pictures
        self._templates: dict[tuple[bool, str], Template] = {}

    def render(
        self, parsed: ParsedRecord, place: str, *, assistant_only_loss: bool, whole_chats: bool
    ) -> RenderedRecord:
        """The options are those of `tokenize`. Raises `BadRow`."""
        notes, plain = Notes(), self._template(parsed, {})
        speller = _Speller(plain)
        first, *sides = (
            [
                speller.spell_message(self._readable(message, plain, notes, place))
                for message in cast(list[Message], part)
            ]
            for part in (parsed.first, *parsed.sides)
        )
        tools, settings = speller.spell(parsed.tools), speller.spell(parsed.settings)
        if speller.count:
            notes.add("spelled_tokens", place, speller.count)
        template = self._template(parsed, settings)
        answers = [message for part in sides or [first] for message in part if message["role"] == "assistant"]
        if not whole_chats and any(reasoning_of(answer, template) for answer in answers):
            template = self._for_reasoning(parsed, template)
        for message in (*first, *(message for side in sides for message in side)):
            _check_message(message, template, assistant_only_loss)

        prompt = template.text(first, True, tools) if sides else None
        if sides:  # The prompt's answers are no targets.
            first = [own | {IS_TARGET: False} if own["role"] == "assistant" else own for own in first]
        renderings = []
        for side in sides or [[]]:
            is_document = parsed.kind == "document"
            chat = Conversation(template, first + side, tools, assistant_only_loss and is_document)
            only_answers = all(own["role"] == "assistant" and IS_TARGET not in own for own in side)
            if len(side) == 1 and only_answers:
                renderings.append(Rendering(chat.check_whole(False) if whole_chats else chat.last_answer()))
            elif not is_document:
                _check_side(side, assistant_only_loss)
                renderings.append(Rendering(chat.check_whole(keeps_reasoning=not whole_chats)))
            elif not assistant_only_loss:
                renderings += chat.every_token(keeps_reasoning=not whole_chats)
            else:
                renderings += [chat.whole(keeps_reasoning=False)] if whole_chats else chat.documents()
            chat.check_tools()
            for number in chat.lost_reasoning() if whole_chats else ():
                notes.add("reasoning_left_out", f"{place}, message {number + 1}")
        return RenderedRecord(parsed, place, prompt, renderings, notes)

    def text_of(self, parsed: ParsedRecord) -> str:
        """What the template makes of a chat, unchecked. Raises `BadRow`."""
        messages = [say(own["role"], text_of(own)) for own in cast(list[Message], parsed.first)]
        return self._template(parsed, parsed.settings).text(messages, False, parsed.tools)

    def _template(self, parsed: ParsedRecord, settings: JsonObject) -> Template:
        if not self._source:
            raise OptionError(
                "the rows hold messages, but the tokenizer has no chat template. Use the tokenizer of an "
                "instruction-tuned model, or give a template with --chat-template (in Python, chat_template)."
            )
        key = bool(parsed.tools), json.dumps(settings, sort_keys=True, default=repr) if settings else ""
        if (template := self._templates.get(key)) is None:
            source = self._source
            if isinstance(source, dict):
                source = (source.get("tool_use") if parsed.tools else None) or source.get("default")
            template = Template(
                self._tokenizer, self._tokenizer.get_chat_template(source, parsed.tools), settings
            )
            if len(self._templates) >= _KEPT_TEMPLATES:
                self._templates = {own: kept for own, kept in self._templates.copy().items() if not own[1]}
            self._templates[key] = template
        return template

    def _for_reasoning(self, parsed: ParsedRecord, template: Template) -> Template:
        """Where the generation prompt allows no reasoning by default, an answer that has some was asked for it."""
        if template.settings.keys() & _THINKING_ON.keys() or _takes_reasoning(template):
            return template
        thinking = self._template(parsed, template.settings | _THINKING_ON)
        return thinking if _takes_reasoning(thinking) else template

    def _readable(self, message: Message, template: Template, notes: Notes, place: str) -> Message:
        """A message in the form that the template reads rightly."""
        for key in message:
            is_tool_name = key == "name" and message["role"] == "tool"
            if key not in _READ_BY_US and not is_tool_name and not template.mentions(key):
                notes.add("unread_field", f"{place} ({key!r})")
        if not isinstance(message["content"], str):
            message = self._without_parts(message, template)
        return _with_reasoning_placed(message, template) if message["role"] == "assistant" else message

    def _without_parts(self, message: Message, template: Template) -> Message:
        """The content as one text, unless it has pictures, or the template takes parts."""
        parts = message["content"]
        for kind in (part["type"] for part in parts if part["type"] != "text"):
            if not self._takes_pictures:
                raise BadRow(
                    f"a message has a part of the type {kind!r}, and only text, reasoning and tool calls are read "
                    "here. For pictures, use fast.VisionSFTCollator or fast.VisionPreferenceCollator"
                )
            if kind != "image":
                raise BadRow(f"a message has a part of the type {kind!r}. Give a picture the type 'image'")
        text = text_of(message)
        # A token could be divided between two parts, and so escape being spelled out.
        in_parts = template.wants_parts and len(parts) > 1 and not template.turn_tokens.search(text)
        has_picture = any(part["type"] == "image" for part in parts)
        return message | {"content": parts if in_parts or has_picture else text}


class _Speller:
    """CHAT-4: breaks up the tokens that open or end a turn, wherever a record's own text has them."""

    def __init__(self, template: Template) -> None:
        self._tokens, self._knows_think_tags = template.turn_tokens, template.knows_think_tags
        self.count = 0

    def spell_message(self, message: Message) -> Message:
        """Beside a field for the reasoning, a ``</think>`` in an answer's text is only text."""
        message, text = dict(self.spell(message)), message["content"]
        if self._knows_think_tags and isinstance(text, str) and any(key in message for key in REASONING):
            self.count += text.count(END_THINK)
            message["content"] = message["content"].replace(END_THINK, _broken(END_THINK))
        return message

    def spell(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self.spell(key): self.spell(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.spell(item) for item in value]
        if not isinstance(value, str) or not self._tokens.search(value):
            return value
        value, count = self._tokens.subn(lambda token: _broken(token[0]), value)
        self.count += count
        return value


def _with_reasoning_placed(answer: Message, template: Template) -> Message:
    """Reasoning at the start of the text takes the place of an empty field, or moves to one if the template asks."""
    thought, end, rest = text_of(answer).lstrip().partition(END_THINK)
    if not end or not thought.startswith(THINK) or any(answer.get(key) for key in REASONING):
        return answer
    answer = {key: value for key, value in answer.items() if key not in REASONING}
    if template.wants_reasoning_apart:
        answer |= {"reasoning_content": thought.removeprefix(THINK).strip(), "content": rest.lstrip()}
    return answer


def _broken(token: str) -> str:
    return token[0] + BREAK + token[1:]


@lru_cache(maxsize=8)
def _takes_reasoning(template: Template) -> bool:
    """Whether an answer with reasoning can follow the generation prompt."""
    try:
        Conversation(
            template, [QUESTION, ANSWER | {"reasoning_content": "Thought"}], None, False
        ).last_answer()
    except BadRow:
        return False
    return True


def _check_message(message: Message, template: Template, assistant_only_loss: bool) -> None:
    role = message["role"]
    if role not in ROLES and not template.mentions(role):
        raise BadRow(
            f"a message has the unknown role {role!r}. Use one of {', '.join(ROLES)}, or say which it is with "
            "--rename OLD=NEW. Only the assistant's messages are trained on"
        )
    if assistant_only_loss and message.get(IS_TARGET):
        raise BadRow(
            f"a message of the {role} is marked to be trained on, and only answers are targets. Remove the mark, "
            "or pass --no-assistant-only-loss to train on every message that is not switched off"
        )
    if role != "assistant" or not template.knows_think_tags:
        return
    thought, end, _ = text_of(message).lstrip().partition(END_THINK)
    if end and not thought.startswith(THINK) and (THINK in thought or not template.opens_reasoning):
        raise BadRow(
            f"an answer has {END_THINK} in its text, and the template would take all before it for reasoning. If it "
            f"is, begin the answer with {THINK}. If it is not, add an empty 'reasoning_content' to the message"
        )


def _check_side(side: list[Message], assistant_only_loss: bool) -> None:
    """Every token of a preference's side counts in the loss."""
    if any(message.get(IS_TARGET) is False for message in side if message["role"] == "assistant"):
        raise BadRow("an answer after its prompt is switched off, but a preference counts every token there")
    if assistant_only_loss and any(message["role"] != "assistant" for message in side):
        raise BadRow(
            "it has other messages than answers after its prompt, and a preference counts every token there. To "
            "train on them too, pass --no-assistant-only-loss"
        )
