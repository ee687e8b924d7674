"""Machines with several GPUs, or with a Triton that cannot compile, as far as a CPU can stand in for them."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch

from batchspec.fast.core.tensors import host_buffer, send
from tests.fast.device.layers import needs_triton
from tests.helpers import run_python

BROKEN_TRITON = """
import warnings
import torch
from batchspec import fast
from batchspec.fast.device import layers

layers._suits_triton = lambda device: True  # So that a CPU is tried as a GPU is.
device = "cuda" if torch.cuda.is_available() else "cpu"
store, collator = fast.TokenStore.from_examples([{"input_ids": [1, 2]}]), fast.SFTCollator(0)
with warnings.catch_warnings(record=True, action="always") as caught:
    print(collator.gather(store.to(device), [0])["input_ids"].tolist(), caught[-1].message)
store.to(device, fused=True)
"""


@needs_triton
def test_plain_torch_serves_where_triton_does_not_run(tmp_path):
    env = {"TRITON_INTERPRET": "0", "CC": str(tmp_path / "no-compiler"), "TRITON_CACHE_DIR": str(tmp_path)}
    result = run_python("-c", BROKEN_TRITON, env=env, check=False)
    assert result.stdout.startswith("[[1, 2]] Triton does not run on")
    assert "OptionError: fused=True needs Triton, a C compiler" in result.stderr


def test_memory_is_pinned_while_the_given_gpu_is_current(monkeypatch):
    current, pinned_on = [0], []

    @contextmanager
    def device(chosen):
        current.append(chosen.index)
        yield
        current.pop()

    def pin(*arguments, **options):
        pinned_on.append(current[-1])
        return torch.zeros(1)

    monkeypatch.setattr(torch.cuda, "device", device)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current[-1])
    monkeypatch.setattr(torch, "empty", pin)
    monkeypatch.setattr(torch.Tensor, "pin_memory", pin)
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, *arguments, **options: tensor)
    send(np.zeros(1), torch.device("cuda", 3))
    host_buffer(8, torch.uint8, torch.device("cuda", 5))
    assert (pinned_on, current) == ([3, 5], [0])


LAST_GPU = """
import torch
from batchspec import fast

device = f"cuda:{torch.cuda.device_count() - 1}"
store, collator = fast.TokenStore.from_examples([{"input_ids": [1, 2]}]), fast.SFTCollator(0)
for fused in (False, True):
    collator.gather(store.to(device, fused=fused), [0])
    list(fast.DeviceLoader(store, [[0], [0]], collator, device, fused=fused))
print(torch._C._cuda_hasPrimaryContext(0))
"""


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two CUDA devices")
def test_no_context_is_opened_on_the_first_gpu():
    assert run_python("-c", LAST_GPU).stdout.strip() == "False"
