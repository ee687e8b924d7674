"""A place in a run, and what tells one run's data from another's."""

import hashlib
import json
import math
from dataclasses import dataclass, field
from typing import NamedTuple

from batchspec.fast.core.arrow import is_in_arrow
from batchspec.fast.storage.store import TokenStore
from batchspec.spec import Ledger
from batchspec.spec.columns import TARGET_COLUMNS, Role, column_names
from batchspec.spec.options.checks import as_python
from batchspec.spec.shapes import Batch, Indexed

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
        next_step: How many of its steps lie behind.
        finished: Whether those are all of them.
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
        return examples.remember("digest", lambda: _digest(examples))
    if is_in_arrow(examples) or isinstance(examples, list):
        return _digest(examples)
    return None


def _digest(examples: Indexed) -> str:
    digest = hashlib.sha256()
    for index in range(0, len(examples), max(1, math.ceil(len(examples) / _DIGESTED_EXAMPLES))):
        for name, value in sorted(examples[index].items()):
            if name in _DIGESTED_COLUMNS and value is not None:
                digest.update(json.dumps([name, as_python(value)], default=lambda other: None).encode())
    return digest.hexdigest()[:16]
