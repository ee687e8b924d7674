"""Several threads on one collator."""

import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest

from batchspec import fast, reference
from batchspec.fast.storage import store as storage
from batchspec.runtime.locks import COUNTING
from batchspec.spec import Ledger
from tests.helpers import numbered, warnings_of

THREADS = 4


@pytest.fixture(autouse=True)
def frequent_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(before)


def in_threads(function):
    with ThreadPoolExecutor(THREADS) as pool:
        return [future.result() for future in [pool.submit(function) for _ in range(THREADS)]]


@pytest.mark.filterwarnings("ignore::batchspec.spec.BatchSpecWarning")
@pytest.mark.parametrize(("backend", "size", "calls"), [(fast, 20_000, 25), (reference, 4, 100)])
def test_the_ledger_is_exact(backend, size, calls):
    store = backend.TokenStore.from_examples({"input_ids": ids} for ids in numbered([1, 2, 3, 5]))
    indices = np.arange(size) % 4
    alone, shared = (backend.SFTCollator(0, max_length=4, return_tensors="np") for _ in range(2))
    expected = alone.gather(store, indices)["labels"]

    def collate():
        for _ in range(calls):
            assert np.array_equal(shared.gather(store, indices)["labels"], expected)
            ledger = shared.ledger  # It never shows a part of a batch.
            assert ledger.tokens_in * 10 == ledger.tokens_out * 11 == ledger.documents_in * 110 // 4

    assert len(warnings_of(lambda: in_threads(collate))) == 1
    assert shared.ledger == sum([alone.ledger] * (THREADS * calls), Ledger())


def test_threads_that_first_read_a_store_together_all_get_the_column_that_it_keeps(monkeypatch):
    """A kernel would read any other one after its memory was freed."""
    together, read_column = threading.Barrier(THREADS), storage.read_column

    def read_together(*arguments):
        together.wait(60)
        return read_column(*arguments)

    monkeypatch.setattr(storage, "read_column", read_together)
    store = fast.TokenStore.from_arrow(pa.table({"mask": [[True, False] * 50]}))  # Booleans are copied.
    addresses = in_threads(lambda: int(store.locate_lists("mask").addresses[0]))
    monkeypatch.undo()
    assert addresses == [store.arrow_column("mask").addresses[0]] * THREADS


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="it needs fork")
def test_a_worker_that_is_forked_while_a_thread_counts_can_count():
    collator, examples = fast.SFTCollator(0, return_tensors="np"), [{"input_ids": [1, 2]}]
    collator(examples)
    counting, forked = threading.Event(), threading.Event()

    def count():
        with COUNTING:
            counting.set()
            forked.wait(0.2)

    threading.Thread(target=count).start()
    counting.wait()
    worker = multiprocessing.get_context("fork").Process(target=collator, args=(examples,), daemon=True)
    worker.start()
    forked.set()
    worker.join(60)
    assert (worker.exitcode, collator.ledger.tokens_in) == (0, 4)
