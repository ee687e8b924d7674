"""Turning vision examples into tokens and image tensors, with a transformers processor."""

import copy
import warnings
from collections.abc import Sequence
from dataclasses import replace
from os.path import commonprefix
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from batchspec.fast.chats.conversations import Rendering
from batchspec.fast.chats.encoding import common_length, mark_targets
from batchspec.fast.chats.marks import Message
from batchspec.fast.chats.rendering import ChatRenderer, RenderedRecord
from batchspec.fast.chats.spellings.layouts import ParsedRecord, Row, read_example
from batchspec.fast.chats.spellings.messages import text_of
from batchspec.fast.chats.tokenizers import BREAK, BatchTokenizer
from batchspec.fast.core.notes import Notes
from batchspec.fast.core.records import BadRow
from batchspec.fast.kernels import Array
from batchspec.spec import BatchSpecWarning, InputError, OptionError
from batchspec.spec.shapes import Example, JsonObject

if TYPE_CHECKING:
    from transformers import ProcessorMixin

TokenColumns = dict[str, Any]
"""An example for a text collator: its columns as arrays."""

TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
_PER_TOKEN = ("input_ids", "attention_mask", *TOKEN_TYPES)
_AS_THEY_ARE = {"padding": True, "padding_side": "right", "truncation": False, "add_special_tokens": False}


class PicturedText(NamedTuple):
    """An example as text: what holds its pictures, and what follows that on each side."""

    number: int
    text: str
    pictures: list[object]
    completions: list[str]
    rendered: RenderedRecord


class Processing:
    """Calls a processor, and never lets it cut or add a token."""

    def __init__(self, processor: "ProcessorMixin", chat_template: str | None = None) -> None:
        if not hasattr(processor, "tokenizer") or getattr(processor, "image_token", None) is None:
            raise OptionError(
                f"{type(processor).__name__} is not a processor with an image token. "
                "Pass the result of AutoProcessor.from_pretrained for a vision-language model.",
                "VIS-5",
            )
        if processor.tokenizer.pad_token_id is None:
            raise OptionError(
                "the tokenizer has no pad token. Set processor.tokenizer.pad_token to its eos_token.",
                "COLL-1",
            )
        self.processor, self._tokenizer = processor, BatchTokenizer(processor.tokenizer)
        source = chat_template or processor.chat_template
        self._chats = ChatRenderer(processor.tokenizer, source, takes_pictures=True)
        # PaliGemma's token types tell a prefix, which attends both ways, from a causal suffix.
        self.marks_suffix = type(processor).__name__.startswith("PaliGemma")
        # Gemma3's text holds the token that begins an image, which older versions do not call its image token.
        is_gemma3 = type(processor).__name__ == "Gemma3Processor"
        self.marker = str(processor.boi_token if is_gemma3 else processor.image_token)
        ids = [token for token in getattr(processor, "image_token_ids", ()) if token is not None]
        self.placeholders = ids or [processor.tokenizer.convert_tokens_to_ids(str(processor.image_token))]

    def render(
        self,
        index: int,
        example: Example,
        kind: str,
        assistant_only_loss: bool = True,
        has_prompts: bool = True,
    ) -> PicturedText:
        """An example that must be of this `kind`. Without `has_prompts`, every token of a prompt is a target too."""
        given = example.get("images") if example.get("image") is None else [example["image"]]
        pictures = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
        place = f"example {index}"
        try:
            parsed = read_example(Row(dict(example)), has_template=False)
            if parsed.kind != kind:
                raise BadRow(f"it is a {parsed.kind}, and this collator takes a {kind}")
            if not parsed.is_chat:
                texts = [str(parsed.first) + str(side) for side in parsed.sides or [""]]
                prompt = str(parsed.first) if parsed.sides else None
                rendered = RenderedRecord(parsed, place, prompt, list(map(Rendering, texts)), Notes())
            else:
                pictures = _place_pictures(index, cast(list[Message], parsed.first), pictures)
                if parsed.sides and not has_prompts:
                    whole = [*cast(list[Message], parsed.first), *cast(list[Message], parsed.sides[0])]
                    parsed, assistant_only_loss = replace(parsed, first=whole, sides=()), False
                rendered = self._render_chat(parsed, place, assistant_only_loss)
        except BadRow as fault:
            raise InputError(f"{place}: {fault}. Mend it, or filter it out.", "COLL-14") from None

        texts = [rendering.text for rendering in rendered.renderings]
        head, completions = texts[0], []
        if rendered.prompt is not None and rendered.renderings[0].targets is None:
            head = commonprefix([rendered.prompt, *texts])  # noqa: RUF071
            completions = [text[len(head) :] for text in texts]
        pictured = PicturedText(index, head, pictures, completions, rendered)
        self._check_places(pictured)
        return pictured

    def _render_chat(self, parsed: ParsedRecord, place: str, assistant_only_loss: bool) -> RenderedRecord:
        """A collator makes one document of an example, so it cannot give each answer a context of its own."""
        rendered = self._chats.render(
            parsed, place, assistant_only_loss=assistant_only_loss, whole_chats=False
        )
        if parsed.kind == "document" and len(rendered.renderings) > 1:
            rendered = self._chats.render(
                parsed, place, assistant_only_loss=assistant_only_loss, whole_chats=True
            )
            if "reasoning_left_out" in rendered.notes.counts:
                raise BadRow(
                    "the chat template leaves out the reasoning of its earlier answers. Give each answer an example "
                    "of its own, with a prompt and a completion, or remove that reasoning"
                )
        for sentence in rendered.notes.sentences():
            warnings.warn(sentence, BatchSpecWarning, stacklevel=2)
        return rendered

    def _check_places(self, example: PicturedText) -> None:
        places, messages = example.text.count(self.marker), example.rendered.parsed.first
        is_written = isinstance(messages, list) and any(self.marker in text_of(own) for own in messages)
        if places > len(example.pictures) and is_written:
            raise InputError(
                f"a message of example {example.number} has {self.marker!r} in its text, and the chat template adds "
                "its own. Remove it from the text. To place an image, give the content as parts, with "
                "{'type': 'image'}.",
                "VIS-5",
            )
        if places != len(example.pictures) or any(self.marker in text for text in example.completions):
            raise _mismatch(example.number, len(example.pictures), places, repr(self.marker))

    def process(self, examples: Sequence[PicturedText]) -> tuple[list[TokenColumns], dict[str, Array]]:
        """Of each example's `text`, the per-token columns and ``image_spans``. And the batch's image tensors."""
        processor, texts = self.processor, [example.text for example in examples]
        if any(BREAK in text for text in texts):
            processor = copy.copy(processor)
            processor.tokenizer = self._tokenizer.spelling
        pictures = [example.pictures for example in examples]
        output = processor(
            images=pictures if any(pictures) else None, text=texts, return_tensors="pt", **_AS_THEY_ARE
        )
        arrays = {key: np.asarray(value) for key, value in output.items()}
        tokenized = []
        for row, mask in enumerate(arrays["attention_mask"].astype(bool)):
            columns: TokenColumns = {key: arrays[key][row][mask] for key in _PER_TOKEN if key in arrays}
            del columns["attention_mask"]
            inside = np.isin(columns["input_ids"], self.placeholders)
            columns["image_spans"] = np.flatnonzero(np.diff(inside, prepend=False, append=False)).reshape(
                -1, 2
            )
            tokenized.append(columns)
        return tokenized, {key: value for key, value in arrays.items() if key not in (*_PER_TOKEN, "labels")}

    def targets(self, example: PicturedText, ids: Array) -> Array:
        """CHAT-1: which of the processor's `ids` are targets. They are the text's own, but each image has grown."""
        [rendering] = example.rendered.renderings
        if rendering.targets is None:
            return np.ones(len(ids), np.int8)
        [plain] = self._tokenizer.encode_chats([[example.text]], with_offsets=True)
        is_target = mark_targets(rendering, plain, example.rendered)
        if example.rendered.prompt is not None:
            is_target[: common_length(self.encode(example.rendered.prompt), plain.ids)] = 0
        # The tokens between two images are the same in both, but for the images' neighbours, which may merge.
        images = np.flatnonzero(plain.ids == self.processor.tokenizer.convert_tokens_to_ids(self.marker))
        grown, targets, done = ids.astype("<i4").tobytes(), np.zeros(len(ids), np.int8), 0
        for start, end in zip([0, *(images + 2)], [*(images - 1), len(plain.ids)]):
            end = max(start, end)
            found = grown.find(plain.ids[start:end].astype("<i4").tobytes(), 4 * done)
            if found < 0 or found % 4:
                raise InputError(
                    f"the answers of example {example.number} cannot be found in what the processor makes of it. "
                    "Give it a prompt and a completion.",
                    "CHAT-1",
                )
            targets[done : found // 4] = is_target[start - 1] if 0 < start <= len(is_target) else is_target[0]
            done = found // 4 + end - start
            targets[found // 4 : done] = is_target[start:end]
        return targets

    def encode(self, text: str) -> Array:
        """The ids of a text that has no pictures."""
        return self._tokenizer.encode_chats([[text]], with_offsets=False)[0].ids.astype(np.int64)


def _mismatch(index: int, images: int, places: int, marker: str) -> InputError:
    return InputError(
        f"example {index} has {images} images but {places} places for them. "
        f"Give its prompt one {marker} for each image, and its completions none.",
        "VIS-5",
    )


def _place_pictures(index: int, messages: list[Message], given: list[object]) -> list[object]:
    """Leave a bare place for each picture in the messages, and return the pictures in that order.

    If no message has a place for the `given` ones, they go before the text of the first user message.
    """

    def places() -> list[JsonObject]:
        contents = (message["content"] for message in messages if isinstance(message["content"], list))
        return [part for content in contents for part in content if part["type"] == "image"]

    user = next((own for own in messages if own["role"] == "user" and isinstance(own["content"], str)), None)
    if given and user is not None and not places():
        user["content"] = [*({"type": "image"} for _ in given), {"type": "text", "text": user["content"]}]
    vacant = sum("image" not in part for part in places())
    if vacant != len(given):
        raise _mismatch(index, len(given), vacant, "{'type': 'image'}")
    rest = iter(given)
    return [part.pop("image") if "image" in part else next(rest) for part in places()]
