"""Plans that are computed once, and then mapped."""

import errno
import os
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from batchspec import data, fast
from batchspec.fast.feed.screening import screen_store
from batchspec.fast.planning.stored import PlanCache
from batchspec.fast.storage.sharded import ShardedStore
from batchspec.spec import OptionError
from batchspec.spec.options.packing import PackingOptions
from tests.data.jobs.test_tokenize import random_rows, tokenize
from tests.helpers import write_jsonl

STAGES = [(0, {"web": 1, "code": 1}), (5, {"web": 1, "code": 3}, {"max_length": 24})]
SAMPLERS = {
    "packed": lambda sources, **more: fast.PackedSampler(sources["web"], 16, 4, strategy="bfd_split", **more),
    "mixed": lambda sources, **more: fast.MixedSampler(sources, STAGES, 16, 4, steps=90, **more),
    "decomposed": lambda sources, **more: fast.DDSampler(
        sources, 32, min_length=8, max_length=16, tails="pack", **more
    ),
}


@pytest.fixture(autouse=True)
def plans(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BATCHSPEC_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "plans-1"


def make_store(cli, name, rows):
    write_jsonl(Path(f"{name}.jsonl"), rows)
    tokenize(cli, f"{name}.jsonl", output=name)
    return data.read(name)


@pytest.fixture
def stores(cli):
    return {
        name: make_store(cli, name, random_rows(200, seed=seed)) for seed, name in enumerate(["web", "code"])
    }


def facts(sampler):
    sampler.set_epoch(0 if isinstance(sampler, fast.MixedSampler) else 1)
    more = [sampler.most_pieces] if hasattr(sampler, "most_pieces") else []
    more += [sampler.usage(3), sampler.divided_unasked().tolist()] if hasattr(sampler, "usage") else []
    return [step.rows() for step in sampler], sampler.ledger, sampler.state_dict(2), more


def forbid_whole_reads(monkeypatch):
    for name in ("lengths", "_table"):
        monkeypatch.setattr(
            ShardedStore, name, property(lambda store: pytest.fail("the whole store was read"))
        )


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {}) for kind in SAMPLERS),
        *((kind, {"shard_window": 2}) for kind in SAMPLERS),
        ("packed", {"balanced": True}),
    ],
)
def test_a_stored_plan_gives_the_same_steps_and_reads_no_length(kind, options, stores, monkeypatch):
    build, sizes = partial(SAMPLERS[kind], **options), {}
    if "shard_window" in options:
        used = ["web"] if kind == "packed" else list(stores)
        sizes = {"shard_sizes": np.concatenate([stores[name].shard_sizes for name in used])}
    expected = facts(build({name: store.lengths for name, store in stores.items()}, **sizes))
    assert facts(build(stores)) == expected
    forbid_whole_reads(monkeypatch)
    again = {name: data.read(name) for name in stores}
    assert facts(build(again)) == expected
    feed = fast.Feed(again["web"] if kind == "packed" else again, build(again), fast.SFTCollator(0))
    feed.load_state_dict(feed.state_dict())
    assert next(iter(feed)).targets > 0


def test_a_plan_of_other_data_or_options_is_never_used(cli, stores):
    fast.PackedSampler(stores["web"], 16, 4, strategy="bfd")
    os.rename("web", "before")
    for store in (make_store(cli, "web", random_rows(200, seed=7)), data.read("before")):
        for max_length, options in [
            (16, {"strategy": "bfd"}),
            (24, {"strategy": "bfd"}),
            (16, {"strategy": "wrapped"}),
            (16, {"overlong": "drop"}),
            (16, {"truncation_mode": "keep_end"}),
            (16, {"strategy": "bfd", "segment_multiple": 4}),
        ]:
            stored, plain = (
                fast.PackedSampler(given, max_length, 4, **options) for given in (store, store.lengths)
            )
            assert facts(stored) == facts(plain)


def test_each_mixture_and_each_decomposition_has_its_own_plan(stores):
    lengths = {name: store.lengths for name, store in stores.items()}
    for more in ({}, {"seed": 1}, {"strategy": "bfd"}):
        assert facts(SAMPLERS["mixed"](stores, **more)) == facts(SAMPLERS["mixed"](lengths, **more))
    for more in ({}, {"tails": "pack"}, {"next_token": True}, {"min_length": 4}):
        build = partial(fast.DDSampler, tokens_per_step=32, **{"min_length": 8, "max_length": 16} | more)
        assert facts(build(stores["web"])) == facts(build(lengths["web"]))


def test_the_verdict_on_a_stores_targets_is_stored(cli, monkeypatch):
    rows = [
        {"input_ids": [1, 2, 3], "completion_mask": [0, 0, min(1, number % 3)], "scores": [0.5] * 3}
        for number in range(30)
    ]
    store = make_store(cli, "chat", rows)
    collator = fast.SFTCollator(0, extra_columns={"scores": 0.0})
    screen = partial(screen_store, collator=collator, packing=PackingOptions(8), untrainable="drop")
    first = screen(store)
    forbid_whole_reads(monkeypatch)
    second = screen(data.read("chat"))
    assert (len(second.store), second.ledger.untrainable) == (20, 10)
    assert (first.store.identity, first.ledger) == (second.store.identity, second.ledger)
    assert second.store.origin(2).record == 5


def test_a_stored_array_is_mapped_and_not_read():
    cache = PlanCache.of("data")
    cache.value("numbers", partial(np.arange, 2**20))
    tracemalloc.start()
    numbers = cache.value("numbers", pytest.fail)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert numbers[-1] == 2**20 - 1
    assert not numbers.flags.writeable
    assert peak < numbers.nbytes / 10


@pytest.mark.parametrize("damage", [b"", b"\x93NUMPY", None])
@pytest.mark.parametrize("name", ["0.npy", "plan.json"])
def test_a_damaged_plan_is_made_again(name, damage, plans):
    make = partial(PlanCache.of("data").value, "numbers", partial(np.arange, 1000))
    make()
    [file] = plans.glob(f"*/{name}")
    file.write_bytes(file.read_bytes()[:-8] if damage is None else damage)
    assert make().tolist() == list(range(1000))


def test_a_full_cache_is_refused_by_name_and_leaves_nothing(plans, monkeypatch):
    def fail(path, array):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(np, "save", fail)
    with pytest.raises(OptionError, match=r"cannot be stored in .*plans-1: No space left.*BATCHSPEC_CACHE"):
        PlanCache.of("data").value("numbers", partial(np.arange, 9))
    assert not [path for path in plans.iterdir() if path.suffix != ".lock"]


def test_one_plans_and_the_others_wait_even_for_one_that_is_killed():
    code = (
        "import numpy as np, time; from batchspec.fast.planning.stored import PlanCache\n"
        "np.save = lambda path, array: (path.write_bytes(b'half'), print(flush=True), time.sleep(600))\n"
        "PlanCache.of('data').value('numbers', lambda: np.zeros(9))"
    )
    made = []

    def make():
        made.append(1)
        return np.arange(9)

    with (
        ThreadPoolExecutor(3) as pool,
        subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as first,
    ):
        try:
            assert first.stdout.readline()
            waiting = [pool.submit(PlanCache.of("data").value, "numbers", make) for _ in range(3)]
            with pytest.raises(TimeoutError):
                waiting[0].result(timeout=0.2)
        finally:
            first.kill()
        assert [each.result().tolist() for each in waiting] == [list(range(9))] * 3
    assert made == [1]
