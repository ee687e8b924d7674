"""The contract's tables as real chat templates and tokenizers, for code that takes those."""

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any

from batchspec.spec import MissingExtraError
from batchspec.spec.errors import require
from batchspec.spec.shapes import JsonObject

_CHARACTERS = 2**11
"""The characters from U+0000 on that have a token. So have the emoji."""

_JINJA = """
{%- set table = TABLE %}
{%- set recent = namespace(first=0) %}
{%- for message in messages %}
    {%- if message.role == 'user' %}{% set recent.first = loop.index %}{% endif %}
{%- endfor %}
{%- for message in messages %}
    {%- if message.role in table %}
        {{- table[message.role][0] }}
        {%- if message.reasoning_content and table.reasoning and loop.index0 >= recent.first %}
            {{- table.reasoning | join(message.reasoning_content) }}
        {%- endif %}
        {{- message.content + table[message.role][1] }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ table.assistant[0] }}{% endif %}"""


def jinja_of(table: Mapping[str, Sequence[str]]) -> str:
    return _JINJA.replace("TABLE", json.dumps(table, ensure_ascii=False))


@lru_cache(maxsize=16)
def table_tokenizer(template: str, turn_tokens: tuple[str, ...]) -> Any:
    """A transformers tokenizer with one token for each character, and for each of the `turn_tokens`."""
    try:
        transformers, tokenizers = require("transformers", "tokenizers"), require("tokenizers", "tokenizers")
    except MissingExtraError as error:
        raise NotImplementedError(str(error)) from None
    characters = map(chr, (*range(_CHARACTERS), *range(0x1F600, 0x1F650)))
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({own: at for at, own in enumerate(characters)}, []))
    backend.decoder = tokenizers.decoders.Fuse()
    backend.add_special_tokens(list(turn_tokens))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template)


def describe_document(
    tokenizer: Any, ids: list[int], mask: list[int], turn_tokens: Sequence[str]
) -> JsonObject:
    """A tokenized document in the form of ``render_chat``'s examples."""
    tokens = tokenizer.convert_ids_to_tokens(ids)
    text, targets = "", []
    for is_target, run in groupby(zip(tokens, mask), key=lambda token: token[1]):
        start = len(text)
        text += "".join(token for token, _ in run)
        if is_target:
            targets.append((start, len(text)))
    held = {"turn_tokens": [token for token in tokens if token in turn_tokens]} if turn_tokens else {}
    return {"text": text, "targets": targets} | held
