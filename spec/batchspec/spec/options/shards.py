"""The option of shuffling by windows of shards (STEP-14)."""

import reprlib
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, pairwise

from batchspec.spec.errors import InputError, OptionError
from batchspec.spec.options.checks import as_python, check_integer

Shards = list[list[int]]
"""For each source, the number of documents in each of its shards."""


def check_shard_window(shard_window: object) -> int | None:
    return None if shard_window is None else check_integer("shard_window", shard_window, "STEP-14")


def read_shards(shard_sizes: object, shard_window: int | None, documents: Sequence[int]) -> Shards:
    """The shards of sources that have so many documents each. With no window, each source is one shard."""
    if shard_window is None:
        if shard_sizes is not None:
            raise OptionError("shard_sizes is for shard_window. Pass that too, or leave it out.", "STEP-14")
        return [[count] for count in documents]
    given = as_python(shard_sizes)
    if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
        raise OptionError(
            f"shard_window needs the shards, and shard_sizes is {reprlib.repr(shard_sizes)}. Pass a list with the "
            "number of documents in each, or give the sampler a store in place of its lengths.",
            "STEP-14",
        )
    sizes = [check_integer("a size in shard_sizes", size, "STEP-14", low=0) for size in given]
    if sum(sizes) != sum(documents):
        raise InputError(
            f"the shards hold {sum(sizes):,} documents, and there are {sum(documents):,}. Give the shards of all the "
            "sources, in order.",
            "STEP-14",
        )
    ends, shards = list(accumulate(sizes)), []
    for first, end in pairwise(accumulate(documents, initial=0)):
        cuts = sorted({cut for cut in ends if first < cut < end})
        shards.append([after - before for before, after in pairwise([first, *cuts, end])])
    return shards


def not_with_windows(what: str, reason: str) -> OptionError:
    return OptionError(f"shard_window does not go with {what}, {reason}. Leave one of them out.", "STEP-14")


def check_no_trees(shard_window: int | None) -> None:
    if shard_window is not None:
        raise not_with_windows("trees", "whose documents may lie in any shard")
