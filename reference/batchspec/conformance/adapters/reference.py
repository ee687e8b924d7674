"""The adapter of ``batchspec.reference``."""

from collections.abc import Sequence

from batchspec import reference
from batchspec.conformance.adapters.backend import Backend
from batchspec.reference import chats, randomness
from batchspec.reference.collation.prompts import first_with_prompt
from batchspec.reference.packing import prefixes
from batchspec.reference.packing.rows import Rows
from batchspec.spec import mixing
from batchspec.spec.shapes import JsonObject

_BACKEND = Backend(reference, randomness)


def plan_prefixes(data: JsonObject) -> JsonObject:
    return prefixes.plan_prefixes(data["ids"], data["positions"])._asdict()


def tree_batch(data: JsonObject, **options: object) -> JsonObject:
    return _BACKEND.gather_rows(data | {"rows": Rows(data["rows"], shared=data["shared"])}, **options)


def feed_mixture(
    sources: JsonObject, max_length: int, strategy: str | None = None, **options: object
) -> JsonObject:
    stores = {name: reference.TokenStore(examples) for name, examples in sources.items()}
    joined = reference.TokenStore(example for store in stores.values() for example in store)
    too_long = [document for document, length in enumerate(joined.lengths) if length > max_length]
    document = first_with_prompt(joined, too_long)
    if strategy is None and document is not None:
        raise mixing.prompt_parted_by_mixing(f"document {document}", max_length)
    lengths = {name: store.lengths for name, store in stores.items()}
    return _BACKEND.mixed_steps(lengths, max_length=max_length, strategy=strategy, **options)


def render_chat(
    messages: list[JsonObject],
    template: chats.Table,
    max_length: int | None = None,
    cut_turns: str = "",
    whole_chats: bool = False,
    turn_tokens: Sequence[str] = (),
) -> JsonObject:
    chats.check_messages(messages, template, whole_chats)
    parts = [list(range(len(messages)))]
    if max_length is not None:
        parts = chats.cut_turns(messages, template, max_length, cut_turns, whole_chats)
    examples = []
    for numbers in parts:
        kept = [messages[number] for number in numbers]
        for document in chats.documents(kept, template, whole_chats):
            examples.append({"text": document.text, "targets": document.targets})
            if turn_tokens:
                examples[-1]["turn_tokens"] = chats.turn_tokens(
                    kept[: document.messages], template, turn_tokens
                )
    cut = [number for number in range(len(messages)) if not any(number in numbers for numbers in parts)]
    return {"examples": examples, "cut": cut}


def __getattr__(name: str) -> object:
    return getattr(_BACKEND, name)
