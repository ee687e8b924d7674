import numpy as np
from hypothesis import assume, given
from hypothesis import strategies as st

from batchspec import fast, reference
from tests.strategies import exactly, packing_cases


@st.composite
def cases(draw):
    lengths, options = draw(packing_cases())
    del options["window"]
    if options["strategy"] == "bfd" and draw(st.booleans()):
        options |= {"images": draw(exactly(st.integers(0, 2), len(lengths))), "max_images": 2}
    size = draw(st.integers(1, 6))
    end = draw(st.sampled_from([{}, {"evaluation": True}, {"drop_last": True}]))
    assume(len(fast.plan_packing(lengths, **options)) >= (size if "drop_last" in end else 1))
    more = {"balanced": st.booleans(), "seed": st.integers(0, 2**64 - 1)}
    return (
        lengths,
        options,
        {"rows_per_step": size, **end, **draw(st.fixed_dictionaries(more))},
        draw(st.integers(0, 9)),
    )


def build(backend, case):
    lengths, packing, sampling, epoch = case
    sampler = backend.PackedSampler(lengths, **packing, **sampling)
    sampler.set_epoch(epoch)
    return sampler


@given(cases())
def test_fast_equals_reference(case):
    actual, expected = build(fast, case), build(reference, case)
    assert [step.rows() for step in actual] == list(expected)
    assert (actual.ledger, actual.state_dict()) == (expected.ledger, expected.state_dict())


@given(cases())
def test_no_token_repeats_and_only_drop_last_loses_one(case):
    sampler, (lengths, packing, sampling, _) = build(fast, case), case
    plan, rows = fast.plan_packing(lengths, **packing), [row for step in sampler for row in step]
    tokens = [(document, at) for row in rows for document, start, n in row for at in range(start, start + n)]
    assert len(rows) == len(sampler) * sampling["rows_per_step"]
    assert len(set(tokens)) == len(tokens) == sampler.ledger.tokens_out
    assert sampler.ledger.padding == len(rows) * packing["max_length"] - len(tokens)
    assert sampler.ledger.dropped.get("leftover", 0) == plan.ledger.tokens_out - len(tokens)
    assert all(at < lengths[document] for document, at in tokens)
    assert all(sum(packing["images"][piece[0]] for piece in row) <= 2 for row in rows if "images" in packing)
    if "evaluation" in sampling:
        assert sorted(filter(None, rows)) == sorted(plan)
    elif "drop_last" in sampling:
        assert 0 <= len(plan) - len(rows) < sampling["rows_per_step"]
    else:
        assert len(tokens) == plan.ledger.tokens_out
        assert 0 <= len(rows) - len(plan) < sampling["rows_per_step"]


@given(st.integers(1, 60), st.integers(1, 4), st.integers(1, 3), st.integers(1, 3), st.booleans())
def test_the_short_step_follows_the_full_ones_and_is_even(count, ranks, micro_batches, rows, balanced):
    lengths, size = [5 + 7 * number % 4 for number in range(count)], ranks * micro_batches * rows
    options = {"balanced": balanced, "micro_batches": micro_batches, "world_size": ranks}
    shares = [list(fast.PackedSampler(lengths, 8, size, rank=rank, **options)) for rank in range(ranks)]
    served = [piece.document for share in shares for batch in share for row in batch for piece in row]
    assert sorted(served) == list(range(count))
    assert {len(batch) for share in shares for batch in share} == {rows}
    last = [[sum(map(bool, batch)) for batch in share[-micro_batches:]] for share in shares]
    assert np.ptp(last) <= 1
    assert np.ptp(np.sum(last, axis=1)) <= 1
    if count >= size:
        dropping = fast.PackedSampler(lengths, 8, size, drop_last=True, **options)
        assert dropping.state_dict() == fast.PackedSampler(lengths, 8, size, **options).state_dict()
        assert list(dropping) == shares[0][: len(dropping)]


def test_other_documents_share_a_row_in_each_epoch(backend):
    sampler, partners = backend.PackedSampler([5, 3] * 30, 8, 2), []
    for epoch in (0, 1):
        sampler.set_epoch(epoch)
        partners.append({(first[0], second[0]) for step in sampler for first, second in step})
    assert len(partners[0] & partners[1]) < 6


def test_counts_of_images_without_a_cap_change_nothing(backend):
    assert list(backend.PackedSampler([2] * 6, 4, 1, images=range(6))) == list(
        backend.PackedSampler([2] * 6, 4, 1)
    )


def test_balanced_steps_even_out_the_ranks():
    lengths = np.random.default_rng(0).lognormal(5, 1.3, 20_000).astype(int)

    def costliest(balanced):
        sampler = fast.PackedSampler(lengths, 2048, 8, strategy="bfd_split", balanced=balanced)
        costs = np.array([[sum(n * n for _, _, n in row) for row in step] for step in sampler])
        assert abs(np.corrcoef(costs.sum(axis=1), np.arange(len(costs)))[0, 1]) < 0.2
        return (costs.max(axis=1) / costs.mean(axis=1)).mean()

    assert costliest(True) < 1.02 < 1.5 < costliest(False)
