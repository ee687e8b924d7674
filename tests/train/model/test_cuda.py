"""Attention by segment on the real kernel."""

import pytest
import torch

from batchspec import train
from batchspec.train.model.layers import kernels
from tests.fast.device.layers import needs_cuda
from tests.train.families import HYBRIDS, SERVED, alone, documents, hybrid, packed, tiny, together
from tests.train.model.test_hybrids import TREE, assert_isolated, each_row_alone, serve
from tests.train.sharing.test_models import padded, results

pytestmark = needs_cuda
ROWS = documents([230, 1, 9, 700]), documents([2, 400])


def error(actual, expected):
    return max(
        float((actual[name].float() - value).norm() / value.norm().clamp(min=1e-3))
        for name, value in expected.items()
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, "autocast"])
@pytest.mark.parametrize("family", SERVED)
def test_it_is_as_close_to_float32_as_the_models_own_attention(family, dtype, monkeypatch):
    expected, kernel, calls = alone(tiny(family, "eager").cuda(), *ROWS), kernels.varlen_attn, []
    monkeypatch.setattr(
        kernels, "varlen_attn", lambda *tensors, **options: calls.append(1) or kernel(*tensors, **options)
    )
    model = tiny(family).to("cuda", torch.float32 if dtype == "autocast" else dtype)
    with torch.autocast("cuda", torch.bfloat16, enabled=dtype == "autocast", cache_enabled=False):
        own = error(alone(model, *ROWS), expected)
        ours = error(together(train.use_attention(model), *ROWS), expected)
    assert ours <= 2 * own + 1e-3
    assert bool(calls) == (dtype != torch.float32 and family != "gemma2")


@pytest.mark.parametrize("family", SERVED)
def test_a_prefix_tree_is_as_close_to_float32_as_the_padded_batch(family):
    batch = padded(side="left", device="cuda")
    expected, model = results(tiny(family, "eager").cuda(), batch), tiny(family).to("cuda", torch.bfloat16)
    stock = error(results(model, batch), expected)
    assert error(results(train.use_sharing(model), batch), expected) <= 2 * stock + 1e-3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", HYBRIDS)
def test_a_hybrid_is_as_close_to_float32_as_the_stock_model(family, dtype):
    exact, stock = hybrid(family).cuda(), hybrid(family).to("cuda", dtype)
    model = serve(hybrid(family).to("cuda", dtype)).train()
    expected = alone(exact, *ROWS)
    assert error(together(model, *ROWS), expected) <= 2 * error(alone(stock, *ROWS), expected) + 1e-3
    expected, ours = each_row_alone(exact, TREE), results(model, padded(TREE, device="cuda"))
    assert error(ours, expected) <= 2 * error(each_row_alone(stock, TREE), expected) + 1e-3
    assert_isolated(model)


def test_a_row_of_131072_tokens_needs_no_mask():
    model = train.use_attention(tiny("llama").to("cuda", torch.bfloat16))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    model(**packed(documents([512] * 256), device="cuda")).loss.backward()
    assert torch.cuda.max_memory_allocated() - before < 131_072**2 / 4


def test_torch_compile():
    model = train.use_attention(tiny("mistral").to("cuda", torch.bfloat16))
    expected, actual = together(model, *ROWS), together(torch.compile(model), *ROWS)
    assert error(dict(zip(expected, actual.values())), expected) < 0.1
