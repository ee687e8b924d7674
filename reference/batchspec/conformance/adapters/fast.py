"""The adapter of ``batchspec.fast``."""

from itertools import chain, pairwise
from typing import Any

import numpy as np

from batchspec import fast
from batchspec.conformance.adapters.backend import Backend
from batchspec.fast.chats import cutting, marks, targets
from batchspec.fast.core import randomness
from batchspec.fast.planning import prefixes
from batchspec.fast.sampling.prompts import refuse_parted_prompts
from batchspec.spec.shapes import JsonObject

_BACKEND = Backend(fast, randomness)


def plan_prefixes(data: JsonObject) -> JsonObject:
    ids, positions = (np.fromiter(chain.from_iterable(data[key]), np.int64) for key in ("ids", "positions"))
    offsets = np.cumsum([0, *map(len, data["ids"])])
    tree = prefixes.plan_prefixes(ids, positions, offsets)
    return {
        "pieces": np.stack([tree.documents, tree.starts, tree.lengths], axis=1).tolist(),
        "nodes": [tree.nodes[first:last].tolist() for first, last in pairwise(offsets)],
    }


def feed_mixture(sources: JsonObject, **options: Any) -> JsonObject:
    stores = {name: fast.TokenStore.from_examples(examples) for name, examples in sources.items()}
    sampler = fast.MixedSampler({name: store.lengths for name, store in stores.items()}, **options)
    refuse_parted_prompts(fast.TokenStore.concatenate(stores), sampler)
    return {"steps": [batch.rows() for batch in sampler]}


def render_chat(
    messages: list[JsonObject],
    template: dict[str, list[str]],
    max_length: int | None = None,
    cut_turns: str = "",
) -> JsonObject:
    """The table stands for a program here: only its renderings are looked at."""

    def render(turns: list[JsonObject], asks: bool = False) -> str:
        text = "".join(
            turn["content"].join(template[turn["role"]]) for turn in turns if turn["role"] in template
        )
        return text + template["assistant"][0] if asks else text

    def fits(numbers: list[int]) -> bool:
        return max_length is None or len(render([messages[number] for number in numbers])) <= max_length

    def example(numbers: list[int]) -> JsonObject:
        turns = [messages[number] for number in numbers]
        text, spans, _ = marks.locate(turns, render(turns), render, None)
        frame = targets.learn_frame(render)
        answers = (
            targets.find_answers(text, spans, [turn["role"] for turn in turns], frame)
            if spans and frame
            else []
        )
        return {
            "text": text,
            "targets": [answer[:2] for answer in answers if turns[answer.message].get("weight", 1)],
        }

    cut = cutting.Cut([list(range(len(messages)))], [], [])
    if not fits(cut.examples[0]):
        cut = cutting.cut_conversation([message["role"] for message in messages], cut_turns, fits)
    return {
        "examples": list(map(example, cut.examples)),
        "lost": [lost.message for lost in marks.locate(messages, render(messages), render, None).lost],
        "cut": sorted(chain(cut.left_out, *cut.too_long)),
    }


def __getattr__(name: str) -> object:
    return getattr(_BACKEND, name)
