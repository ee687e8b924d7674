"""MIX-11: no default parts a target from its prompt."""

from collections.abc import Iterable

from batchspec.reference.collation.examples import has, read_tokens, without_padding
from batchspec.reference.collation.sft import label
from batchspec.reference.collation.store import TokenStore
from batchspec.spec.columns import IGNORE, PER_TOKEN


def first_with_prompt(store: TokenStore, documents: Iterable[int]) -> int | None:
    """The first of `documents` in which a target follows a token that is no target, other than the first token."""
    for document in documents:
        example = store[document]
        tokens = read_tokens(document, example, {name: name for name in PER_TOKEN if has(example, name)})
        if has(example, "attention_mask"):
            tokens = without_padding(document, tokens)
        is_target = [label(token) != IGNORE for token in tokens[1:]]
        if False in is_target and True in is_target[is_target.index(False) :]:
            return document
    return None
