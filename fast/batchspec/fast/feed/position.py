"""A place in a run, and what tells one run's data from another's."""

import hashlib
import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from batchspec.fast.core.arrow import is_in_arrow
from batchspec.fast.storage.store import TokenStore
from batchspec.spec import Ledger
from batchspec.spec.columns import IMPLIED, TARGET_COLUMNS, Role, column_names
from batchspec.spec.options.checks import as_python
from batchspec.spec.shapes import Batch, Example, Indexed

_DIGESTED_EXAMPLES = 256
# Not the reference log-probabilities, which a trainer computes anew, with other rounding.
_DIGESTED_COLUMNS = (
    *column_names(Role.TOKENS),
    *TARGET_COLUMNS,
    *("seq_lengths", "text", "messages", "prompt", "completion"),
)


@dataclass(frozen=True)
class Position:
    """The place between two steps.

    Attributes:
        epoch: The epoch.
        next_step: How many of its steps lie behind, skipped ones included.
        finished: Whether it has no step left to serve.
        digest: Of a stream, a digest of what was read so far in this epoch.
        ledger: Of a stream, the counts so far in this epoch.
    """

    epoch: int
    next_step: int = 0
    finished: bool = False
    digest: str = ""
    ledger: Ledger = field(default_factory=Ledger)


class LoadedStep(NamedTuple):
    """This rank's micro-batches of one step, and the position after that step."""

    batches: list[Batch]
    after: Position


def digest_examples(examples: Indexed) -> str | None:
    """A digest of some examples, spread evenly. None for a container that may give other tokens at each reading."""
    if isinstance(examples, TokenStore):
        return examples.remember("digest", lambda: _digest(_some(examples, range(len(examples)))))
    if is_in_arrow(examples) or isinstance(examples, list):
        return _digest(_some(examples, range(len(examples))))
    return None


def identify_tokens(store: TokenStore, documents: range) -> dict[str, str]:
    """What tells a source's documents from others that have the same lengths, whatever else the store has joined."""
    identity = store.identity_of(documents)
    return {"sample": _digest_sample(store, documents)} if identity is None else {"identity": identity}


def same_tokens(saved: Mapping[str, object], store: TokenStore, documents: range) -> bool:
    """Whether nothing in what `identify_tokens` once gave speaks against these documents."""
    if "sample" in saved:
        return saved["sample"] == _digest_sample(store, documents)
    return "identity" not in saved or store.identity_of(documents) in (None, saved["identity"])


def _digest_sample(store: TokenStore, documents: range) -> str:
    return store.remember(
        ("sample", documents), lambda: _digest(map(_without_implied, _some(store, documents)))
    )


def _some(examples: Indexed, among: range) -> Iterable[Example]:
    return (examples[index] for index in among[:: max(1, math.ceil(len(among) / _DIGESTED_EXAMPLES))])


def _without_implied(example: Example) -> Example:
    """Joining shows a column that only other sources have, with values that say nothing."""
    ids = example.get("input_ids") or []
    return {
        name: value
        for name, value in example.items()
        if name not in IMPLIED or value != (ids if name == "labels" else [1] * len(ids))
    }


def _digest(examples: Iterable[Example]) -> str:
    digest = hashlib.sha256()
    for example in examples:
        for name, value in sorted(example.items()):
            if name in _DIGESTED_COLUMNS and value is not None:
                digest.update(json.dumps([name, as_python(value)], default=lambda other: None).encode())
    return digest.hexdigest()[:16]
