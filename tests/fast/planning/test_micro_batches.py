import pickle
from itertools import groupby

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from batchspec import fast, reference
from batchspec.conformance.values import plain
from batchspec.spec import InputError, OptionError
from tests.helpers import numbered
from tests.strategies import forests


@st.composite
def problems(draw):
    """The arguments of a plan. Small scales make ties, and the largest would overflow careless sums."""
    scale = draw(st.sampled_from([3, 12, 1000, 2**55]))
    count = draw(st.integers(0, 48))

    def each(values):
        return draw(st.lists(values, min_size=count, max_size=count))

    problem = {"lengths": each(st.integers(1, scale)), "world_size": draw(st.integers(1, 5))}
    if draw(st.booleans()):
        groups = problem["groups"] = each(st.integers(0, draw(st.integers(0, 20))))
        if draw(st.booleans()):
            prompts = {group: draw(st.integers(1, scale)) for group in sorted(set(groups))}
            problem["prompt_lengths"] = [prompts[group] for group in groups]
            problem["lengths"] = [prompts[group] + n - 1 for group, n in zip(groups, problem["lengths"])]
    spare = draw(st.integers(0, scale * draw(st.sampled_from([1, 4, 50]))))
    return problem | {"max_tokens": max(problem["lengths"], default=1) + spare}


def rollouts(seed, max_tokens, grouped):
    random = np.random.default_rng(seed)
    prompts, answers = random.lognormal(5.8, 1, (2, 256)).astype(int).clip(1, 2048)
    problem = {"lengths": answers, "max_tokens": max_tokens, "world_size": 8}
    if grouped:
        groups = random.permutation(256) // 8
        problem |= {"lengths": prompts[groups] + answers, "groups": groups, "prompt_lengths": prompts[groups]}
    return problem


def facts(plan):
    return plan.rows(), plan.tokens, plan.ledger, plan.lower_bound


def sequences_of(plan):
    return [[piece.document for piece in row] for row in plan]


def labels_of(problem):
    return problem.get("groups", range(len(problem["lengths"])))


def distinct_tokens(problem, sequences):
    labels, lengths = labels_of(problem), problem["lengths"]
    prompts = problem.get("prompt_lengths", [0] * len(lengths))
    shared = {(labels[sequence], prompts[sequence]) for sequence in sequences}
    answers = sum(lengths[sequence] - prompts[sequence] for sequence in sequences)
    return answers + sum(prompt for _, prompt in shared)


@given(problems())
@example({"lengths": [2] * 3, "max_tokens": 2, "world_size": 2, "groups": [0] * 3, "prompt_lengths": [2] * 3})
@example({"lengths": [2**61, 2**60, 2**60], "max_tokens": 2**63 - 1, "world_size": 2})
def test_the_back_ends_agree(problem):
    assert facts(fast.plan_micro_batches(**problem)) == facts(reference.plan_micro_batches(**problem))


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("max_tokens", [4096, 8192, 32768])
def test_the_back_ends_agree_on_rollouts(max_tokens, grouped):
    for seed in range(8):
        problem = rollouts(seed, max_tokens, grouped)
        assert facts(fast.plan_micro_batches(**problem)) == facts(reference.plan_micro_batches(**problem))


@pytest.mark.parametrize(("lighter", "more"), [(255, 2), (256, 3)])
def test_a_fit_tries_only_the_256_lightest_partners(backend, lighter, more):
    """The last five fill two micro-batches, after a trade between those. No 16 can trade, and each is tried first."""
    assert len(backend.plan_micro_batches([16] * lighter + [10, 8, 7, 6, 3], 17)) == lighter + more


def test_the_back_ends_agree_where_lighter_ranks_must_trade_first():
    for seed in range(20):
        lengths = np.random.default_rng(seed).integers(2000, 6000, 30).tolist()
        plans = [own.plan_micro_batches(lengths, 8192, world_size=10) for own in (fast, reference)]
        assert facts(plans[0]) == facts(plans[1])


@given(problem=problems())
def test_every_sequence_is_served_once_within_the_limits(backend, problem):
    plan, lengths = backend.plan_micro_batches(**problem), problem["lengths"]
    assert sorted(piece for row in plan for piece in row) == [(i, 0, n) for i, n in enumerate(lengths)]
    assert plan.ledger.tokens_out == sum(lengths)
    assert plan.tokens == [distinct_tokens(problem, row) for row in sequences_of(plan)]
    assert max(plan.tokens, default=0) <= problem["max_tokens"]
    assert len(plan) % problem["world_size"] == 0
    assert plan.lower_bound <= len(plan) < len(lengths) + problem["world_size"]
    assert plan.tokens.count(0) == max(0, len(plan) - len(lengths))
    assert plan.restore(sequences_of(plan)) == list(range(len(lengths)))


@given(problem=problems())
def test_a_group_that_fits_is_divided_only_to_fill_a_last_turn(backend, problem):
    labels, rows = labels_of(problem), sequences_of(backend.plan_micro_batches(**problem))
    runs = [[label for label, _ in groupby(labels[sequence] for sequence in row)] for row in rows]
    assert all(len(row) == len(set(row)) for row in runs)
    needless = 0
    for label in set(labels):
        group = [sequence for sequence, other in enumerate(labels) if other == label]
        if distinct_tokens(problem, group) <= problem["max_tokens"]:
            needless += sum(label in row for row in runs) - 1
    if needless:
        assert needless < problem["world_size"]
        assert max(map(len, runs)) == 1


@given(problem=problems())
def test_ranks_differ_by_no_more_than_a_micro_batch(problem):
    tokens, world_size = fast.plan_micro_batches(**problem).tokens, problem["world_size"]
    loads = [sum(tokens[rank::world_size]) for rank in range(world_size)]
    assert max(loads) - min(loads) <= problem["max_tokens"]


@pytest.mark.parametrize("grouped", [False, True])
def test_rollouts_are_even_and_in_few_micro_batches(grouped):
    for seed in range(20):
        plan = fast.plan_micro_batches(**rollouts(seed, 16384, grouped))
        loads = np.reshape(plan.tokens, (-1, 8)).sum(axis=0)
        assert loads.max() <= 1.01 * loads.mean()
        assert len(plan) == plan.lower_bound


@pytest.mark.parametrize("form", ["numpy", "torch", "scalar tensors", "iterators", "uids"])
def test_the_form_of_the_input_changes_nothing(backend, form):
    columns = {"lengths": [5, 4, 6, 3], "groups": [9, -2, 9, -2], "prompt_lengths": [4, 1, 4, 1]}
    if form == "uids":
        converted = columns | {"groups": np.array(["b", "a", "b", "a"], object)}
    elif form == "scalar tensors":
        converted = {name: list(pytest.importorskip("torch").tensor(own)) for name, own in columns.items()}
    else:
        convert = {"numpy": np.array, "iterators": iter}.get(form) or pytest.importorskip("torch").tensor
        converted = {name: convert(values) for name, values in columns.items()}
    plan = backend.plan_micro_batches(max_tokens=7, **converted)
    assert (sequences_of(plan), plan.tokens) == ([[0, 2], [1, 3]], [7, 6])


def test_arrow_columns_are_read_and_a_null_label_is_named():
    lengths = pa.chunked_array([[2], [3, 2]])
    assert sequences_of(fast.plan_micro_batches(lengths, 4, groups=pa.array(list("aba")))) == [[0, 2], [1]]
    with pytest.raises(InputError, match="document 1 has None as its group"):
        fast.plan_micro_batches(lengths, 4, groups=pa.array([0, None, 0]))


def test_the_input_is_left_alone_and_the_plan_crosses_processes(backend):
    problem = rollouts(0, 4096, grouped=True)
    plan = backend.plan_micro_batches(**problem)
    assert plain(problem) == plain(rollouts(0, 4096, grouped=True))
    assert facts(pickle.loads(pickle.dumps(plan))) == facts(plan)


def test_columns_travel_with_their_tokens_and_results_come_back(backend):
    lengths = [5, 3, 6, 2, 4, 7, 3]
    ids = numbered(lengths)
    columns = {
        "input_ids": ids,
        "advantages": [[token / 4 for token in tokens] for tokens in ids],
        "old_logps": [[-token / 8 for token in tokens] for tokens in ids],
    }
    store = backend.TokenStore.from_examples(
        [dict(zip(columns, values)) for values in zip(*columns.values())]
    )
    collator = backend.SFTCollator(
        0, padding_free=True, extra_columns={"advantages": 0.0, "old_logps": 0.0}, return_tensors="np"
    )
    plan = backend.plan_micro_batches(lengths, 10, world_size=2, groups=list("abcbacd"))
    gathered = backend.gather(plan, columns)

    for name, wanted in columns.items():
        results = []
        for index, sequences in enumerate(sequences_of(plan)):
            batch = collator.gather_rows(store, plan[index : index + 1])
            assert plain(batch[name]) == plain(collator.gather(store, sequences)[name])
            assert plain(batch[name]) == [plain(gathered[name])[index]]
            results.append(np.split(np.array(batch[name][0]), batch["cu_seq_lens_q"][1:-1]))
        assert plain(plan.restore(results)) == wanted


def test_tensors_are_restored_with_their_gradients(backend):
    torch = pytest.importorskip("torch")
    plan, scores = backend.plan_micro_batches([2, 4, 1], 4), torch.tensor([0.5, 1.5, 2.5], requires_grad=True)
    restored = torch.stack(plan.restore(scores[sequences] for sequences in sequences_of(plan)))
    assert torch.equal(restored, scores)
    assert restored.requires_grad


@given(forests(), st.integers(0, 30), st.integers(1, 4))
def test_a_store_is_planned_by_its_trees(examples, spare, world_size):
    examples = [
        example for example in examples if sum(example.get("attention_mask", [len(example["input_ids"])]))
    ]
    store = fast.TokenStore.from_examples(examples)
    max_tokens = int(store.lengths.max(initial=1)) + spare
    plan = fast.plan_micro_batches(store, max_tokens, world_size=world_size)
    assert facts(plan) == facts(
        reference.plan_micro_batches(reference.TokenStore(examples), max_tokens, world_size=world_size)
    )
    assert sorted(plan.documents) == list(range(len(store)))
    for row, tokens in zip(plan, plan.tokens):
        documents = [examples[document]["input_ids"][-length:] for document, _, length in row]
        distinct = {tuple(ids[: end + 1]) for ids in documents for end in range(len(ids))}
        assert len(distinct) <= tokens <= max_tokens


def test_a_tree_with_several_branch_points_stays_whole(backend):
    turns = [[1] * 10 + [first] * 10 + [second] * 2 for first in (2, 3) for second in (4, 5, 6)]
    store = backend.TokenStore.from_examples({"input_ids": ids} for ids in turns)
    assert backend.plan_micro_batches(store, 42).tokens == [42]
    assert backend.plan_micro_batches(store, 41).tokens == [26, 26]
    with pytest.raises(OptionError, match="MICRO-8"):
        backend.plan_micro_batches(store, 42, groups=[0] * 6)
