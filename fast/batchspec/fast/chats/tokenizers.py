"""Loading and calling Hugging Face tokenizers."""

import copy
import os
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from batchspec.spec import OptionError
from batchspec.spec.errors import require

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]")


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


class Encoded(NamedTuple):
    """A text's ids, and the characters of each if those were asked for."""

    ids: list[int]
    offsets: Sequence[tuple[int, int]] = ()


def encode(
    tokenizer: "PreTrainedTokenizerBase", texts: list[str], *, special: bool, with_offsets: bool
) -> list[Encoded]:
    """Each text, uncut and unpadded whatever the tokenizer's file says."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        if with_offsets:
            raise OptionError(
                "the tokenizer cannot tell where its tokens lie, so the answers cannot be found. Use a fast "
                "tokenizer, or train on every token with --no-assistant-only-loss.",
                "CHAT-1",
            )
        return [Encoded(tokenizer(text, add_special_tokens=special)["input_ids"]) for text in texts]
    if (
        backend.truncation
        or backend.padding
        or backend.encode_special_tokens != tokenizer.split_special_tokens
    ):
        backend = copy.deepcopy(backend)  # Another thread may be using it.
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = tokenizer.split_special_tokens
    if with_offsets:
        return [
            Encoded(each.ids, each.offsets)
            for each in backend.encode_batch(texts, add_special_tokens=special)
        ]
    return [Encoded(each.ids) for each in backend.encode_batch_fast(texts, add_special_tokens=special)]
