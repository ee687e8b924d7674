"""The documented meaning of torch's varlen_attn, written out, for machines with no GPU."""

import inspect
from itertools import pairwise

import torch
from torch.nn.attention.varlen import varlen_attn

from batchspec.train.model.layers import kernels


def plain_varlen(*arguments, **options):
    call = inspect.signature(varlen_attn).bind(*arguments, **options)
    call.apply_defaults()
    query, key, value, query_bounds, key_bounds, max_q, max_k = list(call.arguments.values())[:7]
    assert query.dtype == key.dtype == value.dtype in (torch.float16, torch.bfloat16)
    assert query.shape[2] == value.shape[2] <= 256
    assert query.shape[2] % 8 == 0
    assert query_bounds.dtype == key_bounds.dtype == torch.int32
    assert (query_bounds[-1], key_bounds[-1]) == (len(query), len(key))
    assert max_q >= query_bounds.diff().max()
    assert max_k >= key_bounds.diff().max()
    assert call.arguments.get("enable_gqa") or query.shape[1] == key.shape[1]
    left, right = call.arguments["window_size"]
    scale = call.arguments["scale"] or query.shape[2] ** -0.5
    key, value = (own.float().repeat_interleave(query.shape[1] // key.shape[1], 1) for own in (key, value))

    outputs, log_sums = [], []
    with torch.autocast("cpu", enabled=False):
        for queries, keys in zip(pairwise(query_bounds.tolist()), pairwise(key_bounds.tolist())):
            scores = torch.einsum("qhd,khd->hqk", query[slice(*queries)].float(), key[slice(*keys)]) * scale
            # The last query is aligned with the last key.
            ahead = torch.arange(-scores.shape[2], 0) - torch.arange(-scores.shape[1], 0)[:, None]
            if left >= 0:
                scores = scores.masked_fill(ahead < -left, -torch.inf)
            if right >= 0:
                scores = scores.masked_fill(ahead > right, -torch.inf)
            outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), value[slice(*keys)]))
            log_sums.append(scores.detach().logsumexp(-1))  # The kernel's backward pass ignores it.
    output = torch.cat(outputs).to(query.dtype)
    return (output, torch.cat(log_sums, dim=1)) if call.arguments["return_aux"] else output


def stand_in(monkeypatch, kernel=plain_varlen):
    """Send half precision down the CUDA path. The result lists the options of each call."""
    calls = []

    def recorded(*arguments, **options):
        assert not torch.backends.cuda.cudnn_sdp_enabled()
        calls.append(options)
        return kernel(*arguments, **options)

    monkeypatch.setattr(kernels, "varlen_attn", recorded)
    monkeypatch.setattr(kernels, "has_varlen_kernel", lambda device: True)
    return calls
