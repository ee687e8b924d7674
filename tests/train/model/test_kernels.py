"""Both paths of attention by segment equal attention under a dense mask."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from batchspec.train.model.layers import kernels
from batchspec.train.model.layers.kernels import Attention, attend
from batchspec.train.model.layout import Forest
from batchspec.train.model.prefixes import PaddedRows, SharedRow
from tests.strategies import quick_with
from tests.train.plain_varlen import stand_in

LENGTHS = st.lists(st.integers(0, 12) | st.integers(60, 150), min_size=1, max_size=6).filter(any)
ATTENTIONS = st.builds(
    Attention,
    st.sampled_from([0.1, 0.5]),
    st.none() | st.integers(1, 80),
    st.sampled_from([None, 1.5]),
    st.just(0.0),
)


def segments_of(lengths):
    return Forest.of(np.array(lengths), None, torch.device("cpu"))


def inputs(lengths, key_heads=2, size=8, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    shapes = [(sum(lengths), heads, size) for heads in (4, key_heads, key_heads)]
    return [torch.randn(shape, generator=generator).to(dtype).requires_grad_() for shape in shapes]


def dense(query, key, value, lengths, attention, sinks=None):
    owners, places = torch.repeat_interleave(torch.tensor(lengths)), torch.arange(sum(lengths))
    distance = places[:, None] - places
    visible = (owners[:, None] == owners) & (distance >= 0) & (distance < (attention.window or len(places)))
    key, value = (own.double().repeat_interleave(4 // key.shape[1], 1) for own in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query.double(), key) * attention.scale
    if attention.softcap:
        scores = attention.softcap * torch.tanh(scores / attention.softcap)
    scores = scores.masked_fill(~visible, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.double()[:, None, None].expand(-1, len(places), 1)], dim=-1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(places)], value)


def with_gradients(output, tensors):
    return [output.double(), *torch.autograd.grad(output.double().sin().sum(), tensors)]


@quick_with(60)
@given(st.lists(st.tuples(st.integers(0, 150), st.integers(1, 70)), min_size=1, max_size=5), ATTENTIONS)
def test_a_tree_attends_as_each_of_its_sequences_does(branches, attention):
    """Each sequence follows a trunk of zeros for some way, and then goes its own."""
    lengths = [trunk + branch for trunk, branch in branches]
    columns = np.arange(max(lengths)) + np.zeros((len(branches), 1), int)
    ids = np.array([(columns[0] >= trunk) * number for number, (trunk, _) in enumerate(branches, 1)])
    is_real = columns < np.array(lengths)[:, None]
    tree = SharedRow.of(PaddedRows(ids, columns, is_real), torch.device("cpu"))
    tensors, nodes = inputs([tree.ids.numel()]), tree.nodes[is_real]
    torch.testing.assert_close(
        with_gradients(attend(*tensors, tree.layout, attention)[nodes], tensors),
        with_gradients(dense(*(tensor[nodes] for tensor in tensors), lengths, attention), tensors),
    )


@quick_with(100)
@given(LENGTHS, ATTENTIONS, st.sampled_from([1, 2, 4]))
def test_the_second_path(lengths, attention, key_heads):
    tensors = inputs(lengths, key_heads)
    torch.testing.assert_close(
        with_gradients(attend(*tensors, segments_of(lengths), attention), tensors),
        with_gradients(dense(*tensors, lengths, attention), tensors),
    )


@quick_with(60)
@given(LENGTHS, st.none() | st.integers(1, 80), st.sampled_from([1, 2, 4]), st.booleans())
def test_the_arguments_of_the_cuda_path(lengths, window, key_heads, shares_heads):
    tensors, attention = inputs(lengths, key_heads, dtype=torch.float16), Attention(0.5, window)
    with pytest.MonkeyPatch.context() as monkeypatch:
        calls = stand_in(monkeypatch)
        monkeypatch.setattr(
            kernels, "_VARLEN_SHARES_KEY_HEADS", shares_heads and kernels._VARLEN_SHARES_KEY_HEADS
        )
        actual = with_gradients(attend(*tensors, segments_of(lengths), attention), tensors)
    assert len(calls) == 1
    expected = with_gradients(dense(*tensors, lengths, attention), tensors)
    torch.testing.assert_close(actual, expected, atol=0.02, rtol=0.01)


@quick_with(40)
@given(LENGTHS, ATTENTIONS, st.booleans(), st.booleans(), st.sampled_from([8, 6]))
def test_sinks_and_smaller_values_on_both_paths(lengths, attention, on_cuda, has_sinks, value_size):
    query, key, value = inputs(lengths, size=12, dtype=torch.float16 if on_cuda else torch.float64)
    sinks = torch.tensor([-1.0, 0.0, 0.5, 3.0], dtype=query.dtype, requires_grad=True) if has_sinks else None
    tensors, leaves = (query, key, value[..., :value_size]), [query, key, value, sinks][: 3 + has_sinks]
    with pytest.MonkeyPatch.context() as monkeypatch:
        calls = stand_in(monkeypatch)
        actual = with_gradients(attend(*tensors, segments_of(lengths), attention, sinks), leaves)
    assert bool(calls) == (on_cuda and attention.softcap is None)
    expected = with_gradients(dense(*tensors, lengths, attention, sinks), leaves)
    torch.testing.assert_close(actual, expected, **{"atol": 0.02, "rtol": 0.01} if on_cuda else {})


@pytest.mark.parametrize(
    ("options", "attention"),
    [
        ({"dtype": torch.float32}, Attention(1.0)),
        ({"size": 264}, Attention(1.0)),
        ({}, Attention(1.0, softcap=2.0)),
        ({}, Attention(1.0, dropout=0.1)),
    ],
)
def test_what_the_kernel_lacks_takes_the_second_path(monkeypatch, options, attention):
    calls = stand_in(monkeypatch)
    output = attend(*inputs([3, 4], **{"dtype": torch.bfloat16} | options), segments_of([3, 4]), attention)
    assert (len(output), calls) == (7, [])


@pytest.mark.parametrize("attention", [Attention(0.3), Attention(0.3, 3), Attention(0.3, softcap=2.0)])
def test_dropout_drops_and_its_gradients_follow_the_same_draw(attention):
    tensors, segments = inputs([5, 6]), segments_of([5, 6])

    def run(*tensors, seed=0):
        torch.manual_seed(seed)
        return attend(*tensors, segments, attention._replace(dropout=0.5))

    assert not run(*tensors).allclose(run(*tensors, seed=1))
    assert torch.autograd.gradcheck(run, tensors, fast_mode=True)
