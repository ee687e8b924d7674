"""Planning holds one plan at a time, and max_length has one limit."""

import tracemalloc

import numpy as np
import pytest

from batchspec import fast, reference
from batchspec.fast.core.rows import read_rows
from batchspec.fast.planning.strategies import Workload, by_window
from batchspec.spec import OptionError

LIMIT = 2**26


def peak_of(lengths, max_length, **options):
    fast.plan_packing(lengths, max_length, **options)  # Loads the kernels.
    tracemalloc.start()
    fast.plan_packing(lengths, max_length, **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


@pytest.mark.parametrize(("max_length", "window"), [(2048, None), (2048, 50_000), (131_072, None)])
def test_tight_reserves_little_more_than_bfd(max_length, window):
    lengths = (max_length * np.random.default_rng(0).lognormal(-1.2, 0.3, 300_000)).astype(np.int64)
    tight, bfd = (peak_of(lengths, max_length, strategy=name, window=window) for name in ("tight", "bfd"))
    assert tight < 1.4 * bfd


def test_windows_may_have_more_pieces_than_documents():
    lengths = np.array([9, 0, 1, 30, 4, 4, 17])
    rows = by_window(
        Workload(lengths, 2, None),
        lambda part: read_rows(reference.plan_packing(lengths[part], 4, strategy="bfd_split")),
    )
    assert rows == reference.plan_packing(lengths, 4, strategy="bfd_split", window=2).rows()


def unread():
    raise AssertionError("the lengths were read before the refusal")
    yield


CALLS = {
    "plan_packing": lambda backend, lengths, size: backend.plan_packing(lengths, size, strategy="tight"),
    "decompose": lambda backend, lengths, size: backend.decompose(lengths, max_length=size),
    "PackedSampler": lambda backend, lengths, size: backend.PackedSampler(lengths, size, 1),
    "DDSampler": lambda backend, lengths, size: backend.DDSampler(lengths, size, max_length=size),
    "MixedSampler": lambda backend, lengths, size: backend.MixedSampler(
        {"a": lengths}, {"a": 1}, size, 1, steps=1
    ),
    "SFTCollator": lambda backend, lengths, size: backend.SFTCollator(0, max_length=size),
    "PreferenceCollator": lambda backend, lengths, size: backend.PreferenceCollator(0, max_length=size),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("backend", [fast, reference])
def test_the_limit_on_max_length(backend, call):
    CALLS[call](backend, [LIMIT], LIMIT)
    for size in (2 * LIMIT, 2**70):
        with pytest.raises(OptionError, match=f"max_length={size} .* from 1 to {LIMIT}"):
            CALLS[call](backend, unread(), size)
