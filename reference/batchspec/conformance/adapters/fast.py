"""The adapter of ``batchspec.fast``."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import chain, pairwise
from typing import Any

import numpy as np

from batchspec import fast
from batchspec.conformance.adapters.backend import Backend
from batchspec.conformance.adapters.tables import describe_document, jinja_of, table_tokenizer
from batchspec.fast.chats.cutting import CutTurns, NoRoom
from batchspec.fast.chats.encoding import Encoder, Tokenizing
from batchspec.fast.chats.spellings.layouts import Row, read_example
from batchspec.fast.core import randomness
from batchspec.fast.core.notes import Notes
from batchspec.fast.core.records import BadRow
from batchspec.fast.planning import prefixes
from batchspec.fast.sampling.prompts import refuse_parted_prompts
from batchspec.spec import InputError
from batchspec.spec.shapes import JsonObject

_BACKEND = Backend(fast, randomness)
_encoder = lru_cache(maxsize=64)(Encoder)


def plan_prefixes(data: JsonObject) -> JsonObject:
    ids, positions = (np.fromiter(chain.from_iterable(data[key]), np.int64) for key in ("ids", "positions"))
    offsets = np.cumsum([0, *map(len, data["ids"])])
    tree = prefixes.plan_prefixes(ids, positions, offsets)
    return {
        "pieces": np.stack([tree.documents, tree.starts, tree.lengths], axis=1).tolist(),
        "nodes": [tree.nodes[first:last].tolist() for first, last in pairwise(offsets)],
    }


def tree_batch(data: JsonObject, **options: object) -> JsonObject:
    documents, starts, lengths = np.array(list(chain.from_iterable(data["rows"])), np.int64).reshape(-1, 3).T
    offsets, shared = (
        np.cumsum([0, *map(len, data["rows"])]),
        np.fromiter(chain.from_iterable(data["shared"]), np.int64),
    )
    return _BACKEND.gather_rows(
        data | {"rows": fast.Rows(offsets, documents, starts, lengths, shared=shared)}, **options
    )


def feed_mixture(sources: JsonObject, **options: Any) -> JsonObject:
    stores = {name: fast.TokenStore.from_examples(examples) for name, examples in sources.items()}
    sampler = fast.MixedSampler({name: store.lengths for name, store in stores.items()}, **options)
    refuse_parted_prompts(fast.TokenStore.concatenate(stores), sampler)
    return {"steps": [batch.rows() for batch in sampler]}


def render_chat(
    messages: list[JsonObject],
    template: dict[str, list[str]],
    max_length: int | None = None,
    cut_turns: CutTurns | None = None,
    whole_chats: bool = False,
    turn_tokens: Sequence[str] = (),
) -> JsonObject:
    """The reader's own code, on a real tokenizer whose template does what the table says."""
    tokenizer = table_tokenizer(jinja_of(template), tuple(turn_tokens))
    how = Tokenizing(
        tokenizer=tokenizer,
        whole_chats=whole_chats,
        cut_turns=cut_turns if max_length else None,
        cut_length=max_length,
    )
    encoder = _encoder(how)
    try:
        rendered = encoder.render(read_example(Row({"messages": messages}), has_template=True), "the chat")
    except BadRow as fault:
        raise InputError(f"{fault}.", "CHAT-3" if isinstance(fault, NoRoom) else "CHAT-2") from None
    [encoded] = encoder.encode([rendered], Notes())
    examples = [
        describe_document(tokenizer, own.ids.tolist(), own.targets.tolist(), turn_tokens)
        for own in encoded.texts
    ]
    return {"examples": examples, "cut": encoded.left_out}


def __getattr__(name: str) -> object:
    return getattr(_BACKEND, name)
