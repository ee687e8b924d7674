"""Attention in deep trees, against a dense mask."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from batchspec.train.model.layers.branches import attend_by_branches
from batchspec.train.model.layers.kernels import Attention, attend
from batchspec.train.model.layout import Forest
from tests.train.plain_varlen import stand_in


@st.composite
def forests(draw):
    lengths = draw(st.lists(st.integers(1, 9), min_size=1, max_size=9))
    parents = [draw(st.integers(-1, sum(lengths[:number]) - 1)) for number in range(len(lengths))]
    return Forest.of(np.array(lengths), np.array(parents), torch.device("cpu"))


def dense(query, key, value, layout, window=None):
    previous = layout.previous_tokens()
    sees = torch.zeros(len(previous), len(previous), dtype=torch.bool)
    for token in range(len(previous)):
        seen = token
        while seen >= 0 and sees[token].sum() != window:
            sees[token, seen], seen = True, previous[seen]
    heads = (tensor.transpose(0, 1) for tensor in (query, key, value))
    return torch.nn.functional.scaled_dot_product_attention(*heads, sees, scale=0.4).transpose(0, 1)


def with_gradients(function, tokens, dtype=torch.float32):
    torch.manual_seed(0)
    inputs = [torch.randn(tokens, 2, 8).to(dtype).requires_grad_() for _ in range(3)]
    output = function(*inputs)
    return output, torch.autograd.grad(output, inputs, torch.randn(output.shape).to(dtype))


@given(forests())
def test_outputs_and_gradients_equal_those_under_a_mask(layout):
    tokens = int(layout.host_bounds[-1])
    ours = with_gradients(lambda *heads: attend_by_branches(*heads, layout, 0.4), tokens)
    torch.testing.assert_close(ours, with_gradients(lambda *heads: dense(*heads, layout), tokens))


@pytest.mark.parametrize(("kernel", "window"), [("cpu", None), ("cpu", 5), ("varlen", None), ("varlen", 5)])
def test_a_deep_tree_keeps_no_copy_of_its_paths(monkeypatch, kernel, window):
    layout = Forest.of(np.array([40] + [2] * 10), np.array([-1] + [39] * 10), torch.device("cpu"))
    calls = stand_in(monkeypatch) if kernel == "varlen" else [None]
    kept = []

    def ours(*heads):
        with torch.autograd.graph.saved_tensors_hooks(
            lambda saved: kept.append(saved) or saved, lambda saved: saved
        ):
            return attend(*heads, layout, Attention(0.4, window))

    expected = with_gradients(lambda *heads: dense(*heads, layout, window), 60, torch.bfloat16)
    torch.testing.assert_close(with_gradients(ours, 60, torch.bfloat16), expected, atol=0.1, rtol=0.05)
    assert calls
    assert max(saved.numel() for saved in kept) <= 60 * 2 * 8
