"""From examples in the one form to ids and targets. The ids are those of TRL's preparation."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, cast

import numpy as np

from batchspec.fast.chats.conversations import Rendering
from batchspec.fast.chats.cutting import CUT_TURNS, Cut, CutTurns, NoRoom, cut_conversation, find_exchanges
from batchspec.fast.chats.limits import characters_in, check_text_size
from batchspec.fast.chats.marks import Message
from batchspec.fast.chats.rendering import ChatRenderer, RenderedRecord
from batchspec.fast.chats.spellings.layouts import ParsedRecord
from batchspec.fast.chats.spellings.messages import say
from batchspec.fast.chats.tokenizers import BatchTokenizer, Encoded, load_tokenizer
from batchspec.fast.core.notes import Notes
from batchspec.fast.core.records import BadRow
from batchspec.fast.kernels import Array
from batchspec.spec import OptionError
from batchspec.spec.options.checks import check_choice, check_integer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

AnyTokenizer: TypeAlias = "str | os.PathLike[str] | PreTrainedTokenizerBase"

_STRETCH = 16  # The exchanges that are checked together, of a longer chat that is to be cut.
_AROUND_A_MESSAGE = 12  # About what a template adds, in characters of text.


@dataclass(frozen=True, kw_only=True)
class Tokenizing:
    """How to tokenize. `tokenizer` is a name, a path or a transformers tokenizer."""

    tokenizer: AnyTokenizer
    eos_token: str | None = None
    text_column: str | None = None
    chat_template: str | None = None
    assistant_only_loss: bool = True
    whole_chats: bool = False
    cut_turns: CutTurns | None = None
    cut_length: int | None = None

    def __post_init__(self) -> None:
        if (self.cut_turns is None) != (self.cut_length is None):
            raise OptionError("cut_turns and max_length work together. Give both, or neither.", "CHAT-3")
        if self.cut_turns is not None:
            check_choice("cut_turns", self.cut_turns, CUT_TURNS, "CHAT-3")
            check_integer("max_length", self.cut_length, "CHAT-3")

    @property
    def name(self) -> str | None:
        """What loads the tokenizer again, from any folder."""
        given = self.tokenizer
        name = os.fspath(given) if isinstance(given, str | os.PathLike) else self.load().name_or_path
        return os.path.abspath(name) if os.path.exists(name) else name or None

    def load(self) -> "PreTrainedTokenizerBase":
        if isinstance(self.tokenizer, str | os.PathLike):
            return load_tokenizer(os.fspath(self.tokenizer), self.eos_token)
        return getattr(self.tokenizer, "tokenizer", self.tokenizer)

    def template(self) -> object:
        """The text of the chat template, several by name, or None. A processor may have one of its own."""
        return (
            self.chat_template or getattr(self.tokenizer, "chat_template", None) or self.load().chat_template
        )


class EncodedText(NamedTuple):
    """One document, or one side of a preference.

    Attributes:
        targets: 1 for each id that is a target.
        seam: The number of ids that are the prompt's.
    """

    rendering: Rendering
    ids: Array
    targets: Array
    seam: int


class EncodedRecord(NamedTuple):
    """A record's documents, or its sides.

    Attributes:
        is_divided: Whether a chat became several documents because the template rewrites its past.
        left_out: The numbers of the messages that ``cut_turns`` left out.
    """

    texts: list[EncodedText]
    is_divided: bool
    left_out: Sequence[int] = ()


class Encoder:
    """Renders records one by one, and tokenizes them in batches."""

    def __init__(self, how: Tokenizing) -> None:
        tokenizer = how.load()
        self._how, self._tokenizer = how, BatchTokenizer(tokenizer)
        self._chats = ChatRenderer(tokenizer, how.template())
        # A tokenizer takes longer to give these than a row takes to check.
        self._end_token, self._start_token = (
            str(how.eos_token or tokenizer.eos_token or ""),
            tokenizer.bos_token,
        )
        self._end_id, self._start_id = (
            tokenizer.convert_tokens_to_ids(self._end_token),
            tokenizer.bos_token_id,
        )
        self._count_tokens = lru_cache(maxsize=16)(
            self._tokenizer.count_tokens
        )  # Chats share their system turns.

    def render(self, parsed: ParsedRecord, place: str) -> RenderedRecord:
        """Raises `BadRow`."""
        if isinstance(parsed.first, str):
            return self._render(parsed, place)
        check_text_size(
            characters_in((parsed.first, parsed.tools)) + max(map(characters_in, (*parsed.sides, "")))
        )
        if self._how.cut_length is None:
            return self._render(parsed, place)
        messages = parsed.first
        system, exchanges = find_exchanges(_roles_of(parsed))
        self._check_room(parsed, messages[: len(system)], self._how.cut_length)
        if parsed.sides or len(exchanges) <= _STRETCH:
            return self._render(parsed, place)

        # To render a chat whole can take time as the square of its length, and this one will hardly stay whole.
        starts = [exchange.start for exchange in exchanges[::_STRETCH]]
        rendered = RenderedRecord(parsed, place, None, [], Notes(), is_whole=False)
        for start, end in zip(starts, [*starts[1:], len(messages)]):
            try:
                own = self._render(
                    replace(parsed, first=messages[: len(system)] + messages[start:end]), place
                )
            except BadRow as fault:
                skipped = f" (the count leaves out messages {len(system) + 1} to {start})" * (
                    start > len(system)
                )
                raise BadRow(f"{fault}{skipped}") from None
            rendered.renderings[:] = own.renderings[-1:]
            rendered.notes.extend(own.notes)
        return rendered

    def _check_room(self, parsed: ParsedRecord, system: list[Message], max_length: int) -> None:
        """CHAT-3: every example begins with the system messages and the tools."""
        if not (system or parsed.tools) or not {"user", "assistant"} <= set(_roles_of(parsed)):
            return
        least, tokens = replace(parsed, first=[*system, say("user", ""), say("assistant", "")], sides=()), 0
        with suppress(BadRow, UnicodeEncodeError):  # The whole chat tells what is wrong.
            text = self._chats.text_of(least)
            tokens = self._count_tokens(text) if len(text.encode()) > max_length else 0
        if tokens > max_length:
            what = " and ".join(["system turn"] * bool(system) + ["tools"] * bool(parsed.tools))
            raise NoRoom(
                f"with its {what}, even an empty exchange takes {tokens:,} tokens, so no cut brings it down to "
                f"max_length={max_length:,}. Raise max_length, or shorten its {what}"
            )

    def _render(self, parsed: ParsedRecord, place: str) -> RenderedRecord:
        if parsed.is_chat:
            rendered = self._chats.render(
                parsed,
                place,
                assistant_only_loss=self._how.assistant_only_loss,
                whole_chats=self._how.whole_chats,
            )
        else:
            rendered = self._render_text(parsed, place)
        try:
            for rendering in rendered.renderings:
                check_text_size(len(rendering.text.encode()))
        except UnicodeEncodeError:
            raise BadRow("its text holds half of a Unicode surrogate pair") from None
        return rendered

    def _render_text(self, parsed: ParsedRecord, place: str) -> RenderedRecord:
        if not self._end_token:
            raise OptionError("the tokenizer names no end token. Set its eos_token.")
        first = str(parsed.first)
        if not parsed.sides:
            return RenderedRecord(parsed, place, None, [Rendering(self._ended(first))], Notes())
        sides = [Rendering(self._ended(first + str(side))) for side in parsed.sides]
        return RenderedRecord(parsed, place, first, sides, Notes())

    def _ended(self, text: str) -> str:
        """A text with its end token, unless it has one of its own or the tokenizer would spell it out."""
        if self._tokenizer.splits_special_tokens:
            return text.removesuffix(self._end_token)
        return text if text.rstrip().endswith(self._end_token) else text + self._end_token

    def encode(self, records: Sequence[RenderedRecord], notes: Notes) -> Iterator[EncodedRecord]:
        """Tokenize the records, and add what does not reach their tokens to `notes`."""
        wholes = iter(self._tokenize([record for record in records if record.is_whole]))
        for record in records:
            notes.extend(record.notes)
            texts = next(wholes) if record.is_whole else []
            if texts and (self._fit(texts) or not record.parsed.is_chat):
                yield EncodedRecord(texts, len(texts) > 1)
            else:
                yield self._cut(record, notes)

    def encode_plain(self, records: Sequence[RenderedRecord]) -> list[Array]:
        """The ids of records that are each one plain text, all of whose tokens are targets."""
        texts = [record.renderings[0].text for record in records]
        return list(map(self._with_end_id, self._plain_ids(texts)))

    def _with_end_id(self, ids: Array) -> Array:
        """`_ended` has left the end token to this, if the tokenizer would spell it out."""
        return np.append(ids, np.int32(self._end_id)) if self._tokenizer.splits_special_tokens else ids

    def _plain_ids(self, texts: list[str]) -> list[Array]:
        encoded = self._tokenizer.encode_texts(texts)
        return [self._with_ends_once(text, own.ids) for text, own in zip(texts, encoded)]

    def _fit(self, texts: list[EncodedText]) -> bool:
        return self._how.cut_length is None or all(len(text.ids) <= self._how.cut_length for text in texts)

    def _tokenize(self, records: Sequence[RenderedRecord]) -> list[list[EncodedText]]:
        plain: list[str] = []
        chats: dict[bool, list[list[str]]] = {False: [], True: []}  # By whether they need offsets.
        for record in records:
            texts = [rendering.text for rendering in record.renderings]
            texts += [] if record.prompt is None else [record.prompt]
            if not record.parsed.is_chat:
                plain += texts
            elif (
                len(record.renderings) > 1 and record.parsed.kind == "document"
            ):  # They repeat most of their turns.
                chats[_needs_offsets(record)] += map(self._tokenizer.chunks_of, texts)
            else:
                chats[_needs_offsets(record)] += ([text] for text in texts)
        of_plain = map(Encoded, self._plain_ids(plain))
        of_chats = {needs: iter(self._tokenizer.encode_chats(texts, needs)) for needs, texts in chats.items()}
        return [
            self._texts_of(record, of_chats[_needs_offsets(record)] if record.parsed.is_chat else of_plain)
            for record in records
        ]

    def _with_ends_once(self, text: str, ids: Array) -> Array:
        """The tokenizer may add a start or an end token to a text that has its own."""
        if len(ids) > 2 and ids[0] == ids[1] == self._start_id and text.startswith(str(self._start_token)):
            ids = ids[1:]
        if len(ids) > 1 and ids[-2] == ids[-1] == self._end_id and text != self._end_token:
            ids = ids[:-1]
        return ids

    def _texts_of(self, record: RenderedRecord, encoded: Iterator[Encoded]) -> list[EncodedText]:
        wholes = [next(encoded) for _ in record.renderings]
        prompt = None if record.prompt is None else next(encoded).ids
        # Tokens may merge across the seam, so a completion begins where the ids part.
        seams = [0 if prompt is None else common_length(prompt, whole.ids) for whole in wholes]
        if record.parsed.kind == "pair":
            seams = [min(seams)] * 2
        texts = []
        for rendering, whole, seam in zip(record.renderings, wholes, seams):
            if not record.parsed.is_chat:
                whole = Encoded(self._with_end_id(whole.ids))
            targets = mark_targets(rendering, whole, record)
            targets[:seam] = 0
            texts.append(EncodedText(rendering, whole.ids, targets, seam))
        return texts

    def _cut(self, record: RenderedRecord, notes: Notes) -> EncodedRecord:
        """CHAT-3. After a prompt, the sides are the last answer, and only the prompt's first exchanges can go."""
        parsed, place, messages = record.parsed, record.place, cast(list[Message], record.parsed.first)
        roles, mode = _roles_of(parsed), "keep_end" if parsed.sides else str(self._how.cut_turns)
        sizes = [characters_in(own) + _AROUND_A_MESSAGE for own in (*messages, *parsed.sides[:1])]
        fitting: dict[tuple[int, ...], list[EncodedText]] = {}

        def measure(numbers: list[int]) -> int | None:
            kept = [messages[number] for number in numbers if number < len(messages)]
            try:
                [texts] = self._tokenize([self._render(replace(parsed, first=kept), place)])
            except BadRow:
                return None
            if self._fit(texts):
                fitting[tuple(numbers)] = texts
            return max(len(text.ids) for text in texts)

        cut = cut_conversation(roles, sizes, mode, int(self._how.cut_length or 0), measure)
        everything = list(range(len(roles)))
        if not record.is_whole and len(cut.examples) == 1 and cut.left_out and not cut.too_long:
            # What follows the last answer may be all that is left out, and may fit too.
            if cut.left_out[0] >= find_exchanges(roles)[1][-1].stop:
                measure(everything)
            if tuple(everything) in fitting:
                cut = Cut([everything], [], [])
        for exchange in cut.too_long:
            answers = f"{roles[exchange.start : exchange.stop].count('assistant'):,} of {roles.count('assistant'):,}"
            notes.add("exchange_too_long", f"{place}, from message {exchange.start + 1} (answers: {answers})")
        if cut.left_out:
            notes.add("turns_cut", f"{place} ({len(cut.left_out):,} of {len(roles):,})", len(cut.left_out))
        examples = [fitting[tuple(numbers)] for numbers in cut.examples]
        return EncodedRecord(
            list(chain(*examples)),
            any(len(texts) > 1 for texts in examples),
            sorted(chain(cut.left_out, *cut.too_long)),
        )


def _roles_of(parsed: ParsedRecord) -> list[str]:
    roles = [message["role"] for message in cast(list[Message], parsed.first)]
    return roles + ["assistant"] * bool(parsed.sides)


def _needs_offsets(record: RenderedRecord) -> bool:
    return any(rendering.targets is not None for rendering in record.renderings)


def mark_targets(rendering: Rendering, encoded: Encoded, record: RenderedRecord) -> Array:
    """CHAT-1. A token that holds some of an answer is a target, unless it also holds another's text."""
    if rendering.targets is None or encoded.offsets is None:
        return np.ones(len(encoded.ids), np.int8)
    targets = np.zeros(len(encoded.ids), np.int8)
    for start, end in rendering.targets:
        targets[encoded.offsets.tokens_over(start, end)] = 1
    for span in rendering.others:
        tokens = encoded.offsets.tokens_over(span.start, span.end)
        if span.start < span.end and targets[tokens].any():
            targets[tokens] = 0
            record.notes.add("merged_with_prompt", f"{record.place}, message {span.message + 1}")
    return targets


def common_length(ids: Array, others: Array) -> int:
    """How many ids both begin with."""
    length = min(len(ids), len(others))
    differences = np.flatnonzero(ids[:length] != others[:length])
    return int(differences[0]) if len(differences) else length
