"""Dataset Decomposition with packed tails."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchspec import data, fast, reference
from batchspec.spec import OptionError, StateError
from batchspec.spec.options.checks import as_python
from tests.fast.sampling.test_decomposition import build, working
from tests.fast.sampling.test_mixed_decomposition import everything, mixtures
from tests.helpers import outcome, write_jsonl
from tests.strategies import dd_cases, sft_cases

PACKING = dd_cases().map(lambda case: (case[0], case[1] | {"tails": "pack"}))


@given(PACKING, st.integers(0, 3), st.sampled_from([(0, 1), (1, 2)]))
def test_fast_equals_the_reference(case, epoch, share):
    options = case[1] | dict(zip(("rank", "world_size"), share), skip=[1])
    actual, expected = build(fast, case[0], options), build(reference, case[0], options)
    if isinstance(expected, str):
        assert actual == expected
        return

    def facts(sampler):
        sampler.set_epoch(epoch)
        steps = [(step.rows(), step.decomposed, step.next_token) for step in sampler]
        return steps, list(sampler.step_lengths()), sampler.mixture, sampler.ledger, sampler.state_dict()

    assert facts(actual) == facts(expected)


@given(mixtures(), st.integers(0, 1))
def test_fast_equals_the_reference_on_sources(arguments, epoch):
    arguments |= {"tails": "pack", "min_length": 4}
    assert everything(fast, arguments, epoch) == everything(reference, arguments, epoch)


@given(PACKING)
def test_no_token_repeats_and_the_ledger_counts_what_is_served(case):
    sampler, (lengths, options) = working(fast, case), case
    steps = [step.rows() for step in sampler]
    times = Counter(
        (document, at)
        for step in steps
        for row in step
        for document, start, length in row
        for at in range(start, start + length)
    )
    assert set(times.values()) == {1}
    assert all(at < lengths[document] - options["next_token"] for document, at in times)
    for step, length in zip(steps, sampler.step_lengths()):
        assert len(step) * length == options["tokens_per_step"]
        assert all(0 < sum(piece.length for piece in row) <= length for row in step)
    ledger = sampler.ledger
    assert (ledger.tokens_out, ledger.padding) == (
        len(times),
        len(steps) * options["tokens_per_step"] - len(times),
    )
    if options["mixture"] is None and options["token_budget"] is None:
        assert ledger.dropped.get("tail", 0) < options["tokens_per_step"]


@given(sft_cases(keys=["labels", "completion_mask", "attention_mask"]), st.booleans())
def test_a_batch_of_tails_equals_the_reference(case, next_token):
    examples, options = case
    lengths = reference.TokenStore.from_examples(examples).lengths

    def collate(backend):
        store = backend.TokenStore.from_examples(examples)
        settings = {"tokens_per_step": 8, "min_length": 8, "max_length": 8, "next_token": next_token}
        sampler = working(backend, (lengths, settings | {"tails": "pack"}))
        return [outcome(backend.SFTCollator(**options), "gather_rows", store, rows) for rows in sampler]

    assert collate(fast) == collate(reference)


def test_a_batch_of_tails_has_boundaries_and_no_target_across_them(backend):
    store = backend.TokenStore.from_examples([{"input_ids": [1, 2, 3]}, {"input_ids": [4, 5]}])
    [rows] = backend.DDSampler(store.lengths, 4, min_length=4, max_length=4, tails="pack", next_token=True)
    batch = backend.SFTCollator(0, pad_to_multiple_of=4).gather_rows(store, rows)
    assert as_python(batch["input_ids"]) == [[1, 2, 4, 0]]
    assert as_python(batch["shift_labels"]) == [[2, 3, 5, -100]]
    assert as_python(batch["cu_seq_lens_q"]) == [0, 2, 3, 4]


def test_nearly_every_token_is_served_and_attention_costs_less():
    lengths = np.random.default_rng(0).lognormal(6, 1.2, 50_000).astype(int)
    dropping, packing = (fast.DDSampler(lengths, 2**14, tails=tails) for tails in ("drop", "pack"))
    assert (
        dropping.ledger.tokens_out < 0.9 * lengths.sum() < 0.995 * lengths.sum() < packing.ledger.tokens_out
    )
    assert packing.ledger.fill > 0.999
    assert fast.average_lengths(packing.mixture).context < fast.average_lengths(dropping.mixture).context


def test_a_state_does_not_load_under_the_other_choice(backend):
    dropping, packing = (
        backend.DDSampler([7] * 9, 4, min_length=4, max_length=4, tails=way) for way in ("drop", "pack")
    )
    assert "tails" not in dropping.state_dict()["options"]
    with pytest.raises(StateError, match="tails was 'drop', and is now 'pack'"):
        packing.load_state_dict(dropping.state_dict(1))


def test_a_tail_is_not_parted_from_its_prompt_unasked():
    store = fast.TokenStore.from_examples([{"input_ids": [1] * 6, "completion_mask": [0, 0, 1, 1, 1, 1]}] * 2)
    options = {"min_length": 4, "max_length": 4}
    fast.Feed(store, fast.DDSampler(store, 4, **options), fast.SFTCollator(0))
    with pytest.raises(OptionError, match="MIX-11"):
        fast.Feed(store, fast.DDSampler(store, 4, tails="pack", **options), fast.SFTCollator(0))


def test_the_command_counts_and_writes_the_tails(cli, tmp_path):
    write_jsonl(tmp_path / "rows.jsonl", [{"input_ids": list(range(length))} for length in (7, 1, 6, 3)])
    flags = ["--min-length", 4, "--max-length", 4, "--tokens-per-step", 4, "--tails", "pack"]
    result = cli("decompose", tmp_path / "rows.jsonl", *flags, "--output", tmp_path / "out")
    assert "The tail, packed into 3 rows, is 9 tokens" in result.out
    rows = data.read(tmp_path / "out" / "tails")
    assert (rows[0]["input_ids"], rows[0]["seq_lengths"]) == ([4, 5, 6, 0], [3, 1])
    ledger = data.read_manifest(tmp_path / "out")["ledger"]
    assert (ledger["tokens_out"], ledger["dropped"], ledger["padding"]) == (17, {}, 3)
