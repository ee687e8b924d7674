"""Turning text into ids with a Hugging Face tokenizer."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import pyarrow as pa

from batchspec.data.blocks import BadRow
from batchspec.data.shapes import keys_of
from batchspec.spec import InputError, OptionError
from batchspec.spec.errors import require

_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]")


@lru_cache(maxsize=2)
def load_tokenizer(name: str, eos_token: str | None = None) -> Any:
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
    return tokenizer


def encode(tokenizer: Any, texts: list[str], *, special: bool = True) -> list[list[int]]:
    """The ids of each text, uncut and unpadded whatever the tokenizer's file says."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        return [tokenizer(text, add_special_tokens=special)["input_ids"] for text in texts]
    backend.no_truncation()
    backend.no_padding()
    return [encoding.ids for encoding in backend.encode_batch_fast(texts, add_special_tokens=special)]


def _string(record: dict[str, Any], name: str) -> str:
    if name not in record:
        raise BadRow(f"it has no {name!r} (it has: {', '.join(map(repr, record)) or 'nothing'})")
    text = record[name]
    if not isinstance(text, str):
        raise BadRow(f"its {name!r} is {'null' if text is None else type(text).__name__}, not text")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise BadRow(f"its {name!r} holds half of a Unicode surrogate pair") from None
    return text


@dataclass(frozen=True)
class Text:
    """Rows that hold text."""

    tokenizer: str
    eos_token: str | None
    keys: tuple[str, ...]

    @property
    def schema(self) -> pa.Schema:
        return pa.schema([("input_ids", pa.list_(pa.int32()))])

    def check(self, record: dict[str, Any]) -> str:
        end = load_tokenizer(self.tokenizer, self.eos_token).eos_token
        return _string(record, self.keys[0]).removesuffix(end) + str(end)

    def convert(self, rows: list[str]) -> pa.Table:
        ids = encode(load_tokenizer(self.tokenizer, self.eos_token), rows)
        return pa.table({"input_ids": ids}, self.schema)


def detect_text(
    sample: Sequence[dict[str, Any]], tokenizer: str, eos_token: str | None, column: str | None, where: str
) -> Text | None:
    """The shape of rows that need tokenizing, from the first few. None if they are tokenized already."""
    present = keys_of(sample)
    if (column or "text") in present or not sample:
        load_tokenizer(tokenizer, eos_token)
        return Text(tokenizer, eos_token, (column or "text",))
    if column is None and "input_ids" in present:
        return None
    raise InputError(
        f"{where} has no column {column or 'text'!r}. The columns present are: "
        f"{', '.join(map(repr, present)) or 'none'}. Name the one to tokenize with --text-column."
    )
