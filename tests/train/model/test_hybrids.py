"""Recurrent and convolutional layers give each document, and each branch of a tree, what it has alone."""

import copy
import pickle
import sys
from contextlib import nullcontext

import numpy as np
import peft
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing

from batchspec import train
from batchspec.spec import InputError, OptionError
from batchspec.train.model.layers.stacks import plan_stacks
from batchspec.train.model.layout import NO_PARENT, Forest
from tests.helpers import warnings_of
from tests.models import needs_newest
from tests.strategies import quick_with
from tests.train.families import HYBRIDS, alone, documents, gradients, hybrid, packed, together
from tests.train.sharing.test_models import padded, results

pytestmark = needs_newest

ROWS = documents([23, 1, 2, 70]), documents([3, 40])
SYSTEM, PROMPT, TURN, FIRST, SECOND, ONE = (ids.tolist() for ids in documents([18, 21, 17, 9, 2, 1]))
# Three levels, with branches of one and two tokens, a trunk of one token, and a row that is a prefix of others.
TREE = [
    SYSTEM + PROMPT + TURN + FIRST,
    SYSTEM + PROMPT + TURN + ONE,
    SYSTEM + PROMPT + ONE + FIRST,
    SYSTEM + PROMPT + ONE + SECOND,
    SYSTEM + SECOND,
    SYSTEM + PROMPT,
    ONE,
]
# One of each kind of layer, and of each way in which the layout reaches it.
KINDS = ["qwen3_5_text", "falcon_h1", "lfm2", "mamba"]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5)


def serve(model):
    return train.use_sharing(train.use_attention(model))


def each_row_alone(model, rows):
    return alone(model, map(torch.tensor, rows))


def gradient_at_embeddings(model, batch, pick):
    """For each computed token, whether the picked logits have any gradient there, and the ids of those tokens."""
    seen = []
    on_device = {
        key: value.to(model.device) if torch.is_tensor(value) else value for key, value in batch.items()
    }

    def note(module, arguments, output):
        seen.append((arguments[0], output.detach().requires_grad_()))
        return seen[-1][1].clone()

    with model.get_input_embeddings().register_forward_hook(note):
        logits = pick(model(**on_device).logits)
    ids, embedded = seen[-1]
    [gradient] = torch.autograd.grad(logits.float().square().sum(), embedded)
    return gradient.flatten(0, 1).any(dim=1), ids.flatten()


def assert_isolated(model):
    low, high = torch.arange(10, 30), torch.arange(100, 140)
    for batch, pick in (
        (
            packed([low, high[:5], low[:1], high, low[:2]]),
            lambda logits: logits[0, [*range(20, 25), *range(26, 66)]],
        ),
        (padded([[*high, *low], [*high, low[3]], [*high, *high[:9]]]), lambda logits: logits[2, :49]),
    ):
        has_gradient, ids = gradient_at_embeddings(model, batch, pick)
        assert has_gradient.equal(ids >= 100)


@pytest.mark.parametrize("family", HYBRIDS)
def test_each_document_and_each_branch_gets_what_it_has_alone(family):
    stock, model = hybrid(family), train.use_attention(hybrid(family))
    expected = alone(stock, *ROWS)
    assert_close(together(model, *ROWS), expected)
    assert_close(together(model, *ROWS, padding_free=True), expected)
    assert_close(results(train.use_sharing(model), padded(TREE)), each_row_alone(stock, TREE))
    assert model.batchspec_gate.counts.tokens_computed == 18 + 21 + 17 + 9 + 1 + 1 + 9 + 2 + 2 + 1
    assert_isolated(model)


def adapted(model, adapters_first):
    def adapt(model):
        torch.manual_seed(0)
        linear = {
            name.rpartition(".")[2]
            for name, module in model.named_modules()
            if type(module) is torch.nn.Linear
        }
        targets = sorted(linear - {"lm_head", "out_proj", "dt_proj", "router"})
        return peft.get_peft_model(model, peft.LoraConfig(target_modules=targets, init_lora_weights=False))

    return {None: adapt, True: lambda model: serve(adapt(model)), False: lambda model: adapt(serve(model))}[
        adapters_first
    ](model)


def in_full(families):
    """`KINDS` in every run of the tests, and the others in ``nox -s architectures``."""
    return [
        pytest.param(name, marks=[] if name in KINDS else [pytest.mark.every_family]) for name in families
    ]


@pytest.mark.parametrize("family", in_full(HYBRIDS))
def test_lora_under_checkpointing_with_other_batches_before_the_backward_pass(family):
    stock = adapted(hybrid(family), None)
    expected = alone(stock, ROWS[0]), each_row_alone(stock, TREE)
    for reentrant in (False, True):
        model = adapted(hybrid(family), adapters_first=reentrant).train()
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model.enable_input_require_grads()
        batch = padded(TREE)
        logits = model(**packed(ROWS[0])).logits[0], model(**batch).logits[batch["attention_mask"] == 1]
        model(**packed(ROWS[1]))
        assert_close([gradients(model, each) for each in logits], list(expected))


@pytest.mark.parametrize("family", in_full(HYBRIDS))
def test_bfloat16_is_as_close_to_float32_as_the_stock_model(family):
    def error(found, expected):
        """Medians, since rounding sends a few tokens to other experts."""
        logits, *others = ((found[name] - value).abs().flatten() for name, value in expected.items())
        return torch.stack([logits.median(), torch.cat(others).median()])

    stock, model = hybrid(family).bfloat16(), serve(hybrid(family).bfloat16())
    expected = alone(hybrid(family), *ROWS)
    assert (error(together(model, *ROWS), expected) <= 2 * error(alone(stock, *ROWS), expected)).all()
    expected = each_row_alone(hybrid(family), TREE)
    assert (
        error(results(model, padded(TREE)), expected) <= 2 * error(each_row_alone(stock, TREE), expected)
    ).all()
    assert_isolated(model)


@pytest.mark.parametrize("family", in_full(HYBRIDS))
def test_generation_copies_and_the_saved_model_are_as_before(family, tmp_path):
    stock, model, batch = hybrid(family), serve(hybrid(family)), padded(TREE[3:], side="left")
    assert torch.equal(*(one.generate(**batch, max_new_tokens=3, do_sample=False) for one in (model, stock)))
    model.save_pretrained(tmp_path / "ours")
    stock.save_pretrained(tmp_path / "stock")
    for path in (tmp_path / "stock").iterdir():
        assert path.read_bytes() == (tmp_path / "ours" / path.name).read_bytes()
    expected = alone(stock, ROWS[1])
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_close(together(twin, ROWS[1]), expected)


def rows_given_to(module):
    seen = []
    module.register_forward_hook(lambda module, arguments, output: seen.append(arguments[0].shape[:2]))
    return seen


@pytest.mark.parametrize(("family", "carries_state"), [("granitemoehybrid", True), ("jamba", False)])
def test_a_prompt_is_computed_once_unless_the_layer_ignores_a_given_state(family, carries_state):
    model = train.use_sharing(hybrid(family))
    seen = rows_given_to(model.model.layers[0].mamba.in_proj)
    model(**padded([PROMPT + FIRST, PROMPT + TURN[:9]]))
    assert seen == ([(1, 21), (2, 9)] if carries_state else [(2, 30)])


@pytest.mark.parametrize("holds", ["always", "in evaluation"])
def test_a_kernel_that_takes_boundaries_is_used_where_it_holds(monkeypatch, holds):
    """The stand-in has the meaning of the causal-conv1d package's ``seq_idx``."""
    model = hybrid("lfm2")
    expected, mixer = alone(model, *ROWS), model.model.layers[0].conv
    source = sys.modules[type(mixer).__module__]
    plain = source.causal_conv1d_fn

    def with_boundaries(inputs, *arguments, seq_idx=None, **options):
        if seq_idx is None or (mixer.training and holds != "always"):
            return plain(inputs, *arguments, **options)
        parts = inputs.split(seq_idx.unique_consecutive(return_counts=True)[1].tolist(), dim=-1)
        return torch.cat([plain(part, *arguments, **options) for part in parts], dim=-1)

    monkeypatch.setattr(source, "causal_conv1d_fn", with_boundaries)
    seen = rows_given_to(train.use_attention(model).model.layers[0].conv.in_proj)
    for training in (False, True):
        seen.clear()
        assert_close(together(model.train(training), *ROWS), expected)
        assert (seen == [(1, 192)]) == (holds == "always" or not training)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_fresh_jamba_fails_the_check_however_little_it_leaks(dtype):
    model = hybrid("jamba", initializer_range=0.002).to(dtype)
    verdict = train.check_model(model)
    assert not verdict
    assert 0 < verdict.leak < 0.01
    assert "see each other, through model.layers.0.mamba (JambaMambaMixer)" in verdict.message
    assert train.check_model(train.use_attention(model)).leak == 0


def test_a_layer_that_mixes_in_another_way_is_refused_by_name():
    class Smear(torch.nn.Module):
        def forward(self, hidden):
            return hidden + 1e-9 * hidden.cumsum(dim=1)

    model = hybrid("lfm2")
    model.model.layers[1].ffn_norm = Smear()
    for call in (train.use_attention, train.use_sharing):
        with pytest.raises(OptionError, match=r"see each other, through model.layers.1.ffn_norm \(Smear\)"):
            call(model)
    assert not any(module._forward_pre_hooks or "forward" in vars(module) for module in model.modules())


def test_padding_that_a_recurrent_layer_heeds_is_computed():
    gap = padded([PROMPT + FIRST, PROMPT + TURN])
    gap["attention_mask"][0, 5] = 0
    for options, batch, is_whole in (
        ({}, padded(TREE, side="left"), False),
        ({}, gap, True),
        ({"conv_bias": True}, padded(TREE, side="left"), True),
    ):
        stock, model = hybrid("lfm2", **options), hybrid("lfm2", **options)
        for one in (stock, model) if options else ():
            torch.nn.init.ones_(one.model.layers[0].conv.in_proj.bias)
        train.use_sharing(model)
        messages = warnings_of(lambda: assert_close(results(model, batch), results(stock, batch)))  # noqa: B023
        assert ["computed whole" in message for message in messages] == [True] * is_whole


@pytest.mark.parametrize("whole_blocks", [True, False])
def test_torchs_own_checkpointing_is_right_or_refused(whole_blocks):
    model = train.use_attention(hybrid("lfm2"))
    block = model.model.layers[0]
    wrapped = type(block) if whole_blocks else type(block.conv)
    apply_activation_checkpointing(model, check_fn=lambda module: isinstance(module, wrapped))
    with nullcontext() if whole_blocks else pytest.raises(OptionError, match="checkpoint whole blocks"):
        assert_close(list(together(model, *ROWS).values()), list(alone(hybrid("lfm2"), *ROWS).values()))


def test_zero_3_is_refused_since_ranks_would_wait_for_each_other():
    model = hybrid("lfm2")
    for number, weight in enumerate(model.parameters()):
        weight.ds_id = number  # DeepSpeed's mark on a partitioned weight.
    with pytest.raises(OptionError, match="ZeRO-3 needs all ranks to call its Lfm2ShortConv equally often"):
        train.use_attention(model)


def test_a_model_without_positions_refuses_a_mask_beside_boundaries():
    with pytest.raises(InputError, match="Remove the mask"):
        train.use_attention(hybrid("mamba"))(**packed(documents([4, 5])), attention_mask=torch.ones(1, 9))


def test_torch_compile():
    torch.compiler.reset()
    model = train.use_attention(hybrid("lfm2"))
    actual = together(torch.compile(model, backend="eager"), *ROWS)
    assert_close(list(actual.values()), list(alone(model, *ROWS).values()))


@st.composite
def forests(draw):
    lengths, parents = draw(st.lists(st.integers(1, 40), min_size=1, max_size=12)), []
    for run in range(len(lengths)):
        parents.append(draw(st.integers(NO_PARENT, sum(lengths[:run]) - 1)))
    return Forest.of(np.array(lengths), np.array(parents), torch.device("cpu"))


@quick_with(100)
@given(forests(), st.booleans())
def test_in_any_forest_each_token_is_computed_after_its_path_and_nothing_else(forest, carries_state):
    plan, paths = plan_stacks(forest, carries_state), {NO_PARENT: []}
    for token, previous in enumerate(forest.previous_tokens().tolist()):
        paths[token] = [*paths[previous], token]
    assert forest.depths().tolist() == [len(paths[token]) - 1 for token in range(len(plan.places))]

    histories, states, tokens = [], {None: []}, iter(plan.tokens.tolist())
    for stack in plan.stacks:
        for stretch, start in [(stretch, states[stretch.source]) for stretch in stack.stretches]:
            row = start + [next(tokens) for _ in range(stack.width)]
            histories += [row[: end + 1] for end in range(len(start), len(row))]
            if stack.is_continued:
                states[stretch] = row
    assert [histories[place] for place in plan.places] == [paths[token] for token in range(len(plan.places))]
