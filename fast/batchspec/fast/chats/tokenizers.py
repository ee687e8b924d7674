"""Loading and calling Hugging Face tokenizers."""

import copy
import os
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache, partial
from itertools import accumulate, chain
from operator import itemgetter
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from batchspec.fast.chats.long_texts import encode_by_stretches
from batchspec.fast.kernels import Array
from batchspec.spec import OptionError
from batchspec.spec.errors import require

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

BREAK = "qzjxspelledxjzq"
"""CHAT-4: stands inside a token that is to be spelled out. It is made of letters, which every template passes on."""

_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]")
_CHARACTERS_AT_ONCE = 2**20
_MOST_PAIRS = 2**15
_ONE_LONG_TEXT = Lock()

TokenPlaces: TypeAlias = Sequence[tuple[int, int]] | Array
"""The start and the end of each token's characters."""


@lru_cache(maxsize=2)
def load_tokenizer(name: str, eos_token: str | None = None) -> "PreTrainedTokenizerBase":
    """The tokenizer of a model's name, a folder or a ``tokenizer.json``. It has an end token."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    transformers = require("transformers", "tokenizers")
    path = Path(name)
    try:
        if not path.is_file():
            tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        elif path.name == "tokenizer.json" and path.with_name("tokenizer_config.json").exists():
            tokenizer = transformers.AutoTokenizer.from_pretrained(path.parent)
        else:
            tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=name)
    except Exception as error:  # The Rust library raises a bare Exception.
        raise OptionError(
            f"the tokenizer {name!r} cannot be loaded: {str(error).strip().partition(chr(10))[0].rstrip('.')}. "
            "Give a model's name on huggingface.co, a saved tokenizer's folder, or a tokenizer.json."
        ) from None
    if eos_token is None and tokenizer.eos_token is None:
        known = [token for token in _END_TOKENS if token in tokenizer.get_vocab()]
        if len(known) != 1:
            raise OptionError(f"the tokenizer {name!r} names no end token. Name one with --eos-token.")
        eos_token = known[0]
    if eos_token is not None:
        if eos_token not in tokenizer.get_vocab():
            raise OptionError(f"{eos_token!r} is not a token of {name!r}. Give --eos-token one that is.")
        tokenizer.add_special_tokens({"eos_token": eos_token})
    if hasattr(tokenizer, "backend_tokenizer"):
        tokenizer.backend_tokenizer.no_truncation()
        tokenizer.backend_tokenizer.no_padding()
    return tokenizer


class Offsets:
    """The characters of each token, in a text that was encoded in chunks."""

    def __init__(self, chunks: Sequence[str], offsets: Sequence[TokenPlaces]) -> None:
        self._offsets = offsets
        self._first_characters = list(accumulate(map(len, chunks), initial=0))
        self._first_tokens = list(accumulate(map(len, offsets), initial=0))

    def tokens_over(self, start: int, end: int) -> slice:
        """The tokens that hold any of these characters."""
        return slice(self._count(start, bisect_right, 1), self._count(end, bisect_left, 0))

    def _count(self, place: int, bisect: Callable[..., int], side: int) -> int:
        chunk = min(bisect_right(self._first_characters, place), len(self._offsets)) - 1
        inside = bisect(self._offsets[chunk], place - self._first_characters[chunk], key=itemgetter(side))
        return self._first_tokens[chunk] + inside


class Encoded(NamedTuple):
    """A text's ids, and the characters of each if those were asked for."""

    ids: Array
    offsets: Offsets | None = None


class BatchTokenizer:
    """Encodes texts, uncut and unpadded whatever the tokenizer's file says, and leaves the tokenizer as it is."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._tokenizer = tokenizer
        self.splits_special_tokens = bool(getattr(tokenizer, "split_special_tokens", False))
        self._copies: dict[bool, Any] = {}

    def encode_texts(self, texts: list[str]) -> list[Encoded]:
        """Plain texts, with the special tokens that the tokenizer adds."""
        if not hasattr(self._tokenizer, "backend_tokenizer"):
            return [Encoded(_as_ids(self._tokenizer(text)["input_ids"])) for text in texts]
        backend = self._backend(self.splits_special_tokens)
        return [
            Encoded(ids) for ids, _ in _encode(backend, texts, add_special_tokens=True, with_offsets=False)
        ]

    def encode_chats(self, texts: Sequence[Sequence[str]], with_offsets: bool) -> list[Encoded]:
        """Rendered chats, each in one chunk or in those of `chunks_of`. Equal chunks are encoded once."""
        distinct = list(dict.fromkeys(chunk for chunks in texts for chunk in chunks))
        ids, offsets = dict[str, Array](), dict[str, TokenPlaces]()
        if hasattr(self._tokenizer, "backend_tokenizer"):
            spells = any(BREAK in chunk for chunk in distinct)
            backend = self.spelling.backend_tokenizer if spells else self._backend(False)
            encoded = _encode(backend, distinct, add_special_tokens=False, with_offsets=with_offsets)
            for chunk, each in zip(distinct, encoded):
                ids[chunk], offsets[chunk] = each
        elif with_offsets and texts:
            raise OptionError(
                "the tokenizer cannot tell where its tokens lie, so the answers cannot be found. Use a fast "
                "tokenizer, or train on every token with --no-assistant-only-loss.",
                "CHAT-1",
            )
        else:
            for chunk in distinct:
                pieces = self._tokenizer(
                    chunk.split(BREAK), add_special_tokens=False, split_special_tokens=False
                )
                ids[chunk] = _as_ids([token for piece in pieces["input_ids"] for token in piece])
        return [
            Encoded(
                np.concatenate([ids[chunk] for chunk in chunks]),
                Offsets(chunks, [offsets[chunk] for chunk in chunks]) if with_offsets else None,
            )
            for chunks in texts
        ]

    def count_tokens(self, text: str) -> int:
        """Of a rendered chat."""
        return len(self.encode_chats([[text]], with_offsets=False)[0].ids)

    def chunks_of(self, text: str) -> list[str]:
        """A text, divided only where the tokenizer itself divides it: before a special token."""
        return self._before_special_tokens.split(text)

    @cached_property
    def spelling(self) -> "PreTrainedTokenizerBase":
        """A copy of the tokenizer that drops each `BREAK`, once it has looked for its added tokens."""
        pre_tokenizers = require("tokenizers", "tokenizers").pre_tokenizers
        tokenizer = copy.deepcopy(self._tokenizer)
        tokenizer.split_special_tokens = False
        backend = _unlimited(tokenizer.backend_tokenizer, False)
        steps = [pre_tokenizers.Split(BREAK, "removed"), backend.pre_tokenizer]
        backend.pre_tokenizer = pre_tokenizers.Sequence([step for step in steps if step is not None])
        return tokenizer

    def _backend(self, splits_special_tokens: bool) -> Any:
        backend = self._tokenizer.backend_tokenizer
        if not (
            backend.truncation or backend.padding or backend.encode_special_tokens != splits_special_tokens
        ):
            return backend
        if splits_special_tokens not in self._copies:
            self._copies[splits_special_tokens] = _unlimited(copy.deepcopy(backend), splits_special_tokens)
        return self._copies[splits_special_tokens]

    @cached_property
    def _before_special_tokens(self) -> re.Pattern[str]:
        """Some tokens depend on the text before them, and are not divided from it."""
        tokens = [
            re.escape(token.content)
            for token in self._tokenizer.added_tokens_decoder.values()
            if token.special and not (token.lstrip or token.single_word or token.normalized)
        ]
        return re.compile(f"(?={'|'.join(tokens)})" if tokens else "(?!)")


def _encode(
    backend: Any, texts: list[str], *, add_special_tokens: bool, with_offsets: bool
) -> Iterator[tuple[Array, TokenPlaces]]:
    """The tokenizer's memory is many times its text, so it is given little at once."""
    with_places = partial(backend.encode_batch, add_special_tokens=add_special_tokens)
    without_places = partial(backend.encode_batch_fast, add_special_tokens=add_special_tokens)
    encode = with_places if with_offsets else without_places
    reached, first = list(accumulate(map(len, texts), initial=0)), 0
    while first < len(texts):
        last = bisect_right(reached, reached[first] + _CHARACTERS_AT_ONCE) - 1
        if last > first + 1 or 2 * len(texts[first]) <= _CHARACTERS_AT_ONCE:
            encoded = [_kept(each, with_offsets) for each in encode(texts[first:last])]
        elif stretched := encode_by_stretches(lambda text: with_places([text])[0], texts[first]):
            encoded = [stretched]
        else:
            with _ONE_LONG_TEXT:
                encoded = [_kept(encode([texts[first]])[0], with_offsets)]
        yield from encoded
        first += len(encoded)


def _kept(encoding: Any, with_offsets: bool) -> tuple[Array, TokenPlaces]:
    """Python's own pairs take fifteen times the memory of an array, so those of a long text are not kept."""
    if not with_offsets or len(encoding) <= _MOST_PAIRS:
        return _as_ids(encoding.ids), encoding.offsets if with_offsets else ()
    places = np.fromiter(chain.from_iterable(encoding.offsets), np.int32, 2 * len(encoding))
    return _as_ids(encoding.ids), places.reshape(-1, 2)


def _unlimited(backend: Any, splits_special_tokens: bool) -> Any:
    backend.no_truncation()
    backend.no_padding()
    backend.encode_special_tokens = splits_special_tokens
    return backend


def _as_ids(ids: list[int]) -> Array:
    return np.fromiter(ids, np.int32, len(ids))
