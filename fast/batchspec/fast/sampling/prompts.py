"""MIX-11: no default parts a target from its prompt."""

from collections.abc import Collection, Iterable, Mapping
from typing import Protocol

import numpy as np

from batchspec.fast.core.arrow import ArrowColumn, common_lengths
from batchspec.fast.core.lengths import length_bytes
from batchspec.fast.kernels import Ints
from batchspec.fast.kernels.read import KINDS, OTHER, find_prompt
from batchspec.fast.planning.stored import PlanCache
from batchspec.fast.sampling.dd_sampler import DDSampler
from batchspec.fast.sampling.mixed_sampler import MixedSampler
from batchspec.spec import mixing
from batchspec.spec.columns import COLUMNS, TARGET_COLUMNS
from batchspec.spec.states import digest_of

_DOCUMENTS_AT_ONCE = 2**16


class HasColumns(Protocol):
    """A `TokenStore`, as far as this module reads it."""

    @property
    def identity(self) -> str | None: ...

    def present_columns(self, used: Iterable[str] = ()) -> Collection[str]: ...

    def arrow_column(self, name: str) -> ArrowColumn: ...


def refuse_parted_prompts(store: HasColumns, sampler: object) -> None:
    """Refuse a sampler that would divide one of the store's documents that has a prompt, unless it was told to."""
    if not isinstance(sampler, MixedSampler | DDSampler):
        return  # The others divide documents only under a strategy that the user named.
    present = store.present_columns()
    if not any(name in present for name in TARGET_COLUMNS):
        return
    names = [name for name in ("input_ids", "attention_mask", *TARGET_COLUMNS) if name in present]
    divided = sampler.divided_unasked()
    if not len(divided):
        return
    cache = PlanCache.of(store.identity).under(digest_of(length_bytes(divided)))
    document = cache.value(
        "first with a prompt",
        lambda: first_with_prompt({name: store.arrow_column(name) for name in names}, divided),
    )
    if document is None:
        return
    if isinstance(sampler, DDSampler):
        raise mixing.prompt_parted_by_decomposition(document)
    shortest = min(shape.max_length for shape in sampler.shapes)
    raise mixing.prompt_parted_by_mixing(f"document {document}", shortest)


def first_with_prompt(columns: Mapping[str, ArrowColumn], documents: Ints) -> int | None:
    """The first of `documents` in which a target follows a token that is no target, other than the first token."""
    names = [name for name in TARGET_COLUMNS if name in columns]
    if not names or not len(documents):
        return None
    read = {name: columns[name] for name in ("attention_mask", *names) if name in columns}
    lengths = common_lengths({"input_ids": columns["input_ids"], **read})
    ones = np.ones(int(lengths[documents].max()), np.int8)
    blanks = np.array([0, *(COLUMNS[name].padding for name in names)])
    for low in range(0, len(documents), _DOCUMENTS_AT_ONCE):
        chosen = documents[low : low + _DOCUMENTS_AT_ONCE]
        addresses = np.full(
            (len(blanks), len(chosen)), ones.ctypes.data
        )  # Without a mask, every token is real.
        kinds = np.full_like(addresses, KINDS[ones.dtype])
        for row, column in enumerate(read.values(), len(blanks) - len(read)):
            addresses[row] = column.addresses[chosen]
            kinds[row] = KINDS.get(column.dtype, OTHER) if column.kinds is None else column.kinds[chosen]
        found = find_prompt(addresses, kinds, blanks, lengths[chosen], np.empty((len(blanks), 256), np.int64))
        if found >= 0:
            return int(chosen[found])
    return None
