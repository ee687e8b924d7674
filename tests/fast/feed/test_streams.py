"""A stream that is packed by windows."""

import json
import tracemalloc
from itertools import count, islice

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchspec import fast, reference
from batchspec.spec import BatchSpecError, InputError, OptionError, StateError
from batchspec.spec.strategies import STRATEGIES
from tests.helpers import numbered

LENGTHS = [4, 3, 1, 2, 2, 7, 3, 4, 0, 5] * 5
ROWS = [{"input_ids": ids, "id": str(number)} for number, ids in enumerate(numbered(LENGTHS))]


@st.composite
def options(draw):
    world_size, micro_batches, rows = (draw(st.integers(1, 3)) for _ in range(3))
    return {
        "max_length": draw(st.integers(1, 9)),
        "rows_per_step": world_size * micro_batches * rows,
        "window": draw(st.integers(1, 12)),
        "strategy": draw(st.sampled_from([None, *STRATEGIES])),
        "overlong": draw(st.sampled_from([None, None, "cut", "drop"])),
        "drop_last": draw(st.booleans()),
        "seed": draw(st.integers(0, 2**64 - 1)),
        "rank": draw(st.integers(0, world_size - 1)),
        "world_size": world_size,
        "micro_batches": micro_batches,
    }


@given(st.lists(st.integers(0, 10), max_size=40), options(), st.integers(0, 3))
def test_fast_equals_the_reference(lengths, options, epoch):
    def outcome(backend):
        try:
            steps = list(backend.StreamSampler(**options).steps(lengths, epoch))
        except BatchSpecError as error:
            return type(error), str(error)
        return [(step.rows.rows(), step.is_last) for step in steps], steps[-1].ledger

    assert outcome(fast) == outcome(reference)


@given(st.lists(st.integers(1, 10), min_size=1, max_size=40), options())
def test_the_ranks_serve_each_token_once_and_the_ledger_counts_what_they_have_served(lengths, options):
    options |= {"strategy": "bfd_split", "overlong": None, "drop_last": False}
    ranks = [fast.StreamSampler(**options | {"rank": rank}) for rank in range(options["world_size"])]
    served = []
    for steps in zip(*(sampler.steps(lengths) for sampler in ranks), strict=True):
        for piece in (piece for step in steps for row in step.rows for piece in row):
            served += [(piece.document, piece.start + token) for token in range(piece.length)]
        assert [step.ledger.tokens_out for step in steps] == [len(served)] * len(steps)
    assert sorted(served) == [
        (number, token) for number, length in enumerate(lengths) for token in range(length)
    ]


STREAMS = {
    "arrow": lambda rows=ROWS: datasets.Dataset.from_list(rows).to_iterable_dataset(num_shards=3),
    "generator": lambda rows=ROWS: datasets.IterableDataset.from_generator(lambda: iter(rows)),
    "shuffled": lambda rows=ROWS: STREAMS["arrow"](rows).map(dict).shuffle(seed=1, buffer_size=9),
    "list": lambda rows=ROWS: rows,
}


def feed(stream, loading=None, **options):
    options = {"window": 7, "strategy": "bfd_split", "micro_batches": 2} | options
    return fast.Feed(stream, fast.StreamSampler(6, 4, **options), fast.SFTCollator(0), **(loading or {}))


def ids(steps):
    return [[batch["input_ids"].tolist() for batch in step.batches] for step in steps]


@pytest.mark.parametrize("kind", STREAMS)
def test_every_token_comes_once_an_epoch_whatever_the_workers(kind):
    alone, helped = (
        feed(STREAMS[kind]()),
        feed(STREAMS[kind](), {"num_workers": 2, "persistent_workers": True}),
    )
    epochs = [ids(alone), ids(alone)]
    assert [ids(helped), ids(helped)] == epochs
    assert epochs[0] != epochs[1]
    for epoch in epochs:
        tokens = sorted(token for step in epoch for batch in step for row in batch for token in row if token)
        assert tokens == list(range(1, sum(LENGTHS) + 1))
    assert helped.ledger == alone.ledger
    assert (alone.ledger.tokens_out, alone.ledger.documents_in) == (sum(LENGTHS), len(LENGTHS))


@pytest.mark.parametrize("kind", ["arrow", "shuffled"])
def test_it_resumes_after_every_step(kind):
    first = feed(STREAMS[kind]())
    first.set_epoch(1)
    whole, states = [], [first.state_dict()]
    for step in first:
        whole += ids([step])
        states.append(first.state_dict())
    for done, state in enumerate(states):
        again = feed(STREAMS[kind]())
        again.load_state_dict(json.loads(json.dumps(state)))
        assert ids(again) == whole[done:]
        assert again.state_dict() == first.state_dict()


def test_another_stream_or_other_options_are_refused_before_any_step():
    first = feed(ROWS)
    list(islice(first, 4))
    for rows in (ROWS[::-1], ROWS[:9], [{"input_ids": ids} for ids in numbered(LENGTHS, first=2)]):
        again = feed(rows)
        again.load_state_dict(first.state_dict())
        with pytest.raises(StateError, match="not those that the state was saved after"):
            next(iter(again))
    with pytest.raises(StateError, match="window was 7, and is now 8"):
        feed(ROWS, window=8).load_state_dict(first.state_dict())
    with pytest.raises(StateError, match="damaged"):
        first.load_state_dict(first.state_dict() | {"next_step": "4"})


def test_memory_does_not_grow():
    class Endless:
        def __iter__(self):
            return ({"input_ids": [1] * (1 + number % 5)} for number in count())

    steps, used = iter(feed(Endless(), window=50)), []
    tracemalloc.start()
    for _ in range(3):
        sum(1 for _ in islice(steps, 200))
        used.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert used[2] - used[1] < 100_000


@pytest.mark.parametrize(
    ("stream", "options", "error", "words"),
    [
        (iter(ROWS), {}, InputError, "can be read again"),
        ([], {}, OptionError, "has tokens"),
        ([{"text": "a"}], {}, InputError, "input_ids"),
        ([{"input_ids": [1], "seq_lengths": [1]}], {}, InputError, "packed already"),
        ([{"input_ids": [1, 2], "loss_mask": [0, 1]}], {}, InputError, "'loss_mask'"),
        ([{"input_ids": [1] * 9}], {"strategy": None}, OptionError, "would cut 3 of 9"),
    ],
)
def test_refusals(stream, options, error, words):
    with pytest.raises(error, match=words):
        next(iter(feed(stream, **options)))
