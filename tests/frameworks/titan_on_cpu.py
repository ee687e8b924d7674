"""What torchtitan lacks on a CPU. Import this before any other part of torchtitan."""

from types import SimpleNamespace

import torch
from torch.distributed.fsdp import FSDPModule
from torch.nn.attention.flex_attention import AuxOutput, create_block_mask, create_mask
from torchtitan.tools import utils


def nothing(*_):
    pass


utils.device_type = "cpu"
utils.get_local_device = lambda: torch.device("cpu")
utils.device_module = SimpleNamespace(
    current_device=lambda: 0,
    empty_cache=nothing,
    get_device_name=lambda device: "CPU",
    get_device_properties=lambda device: SimpleNamespace(total_memory=1),
    memory_stats=lambda device: {},
    reset_peak_memory_stats=nothing,
    set_device=nothing,
    synchronize=nothing,
)
# torch 2.13 has this function only under a private name.
torch.distributed.set_timeout = torch.distributed.distributed_c10d._set_pg_timeout

set_divide_factor = FSDPModule.set_gradient_divide_factor


def sum_and_then_divide(module, factor):
    """gloo cannot scale gradients while it sums them."""
    set_divide_factor(module, factor)
    module.set_force_sum_reduction_for_comms(True)


FSDPModule.set_gradient_divide_factor = sum_and_then_divide

from torchtitan.models.common import attention  # noqa: E402


def dense_attention(query, key, value, *, block_mask, scale, enable_gqa, **_):
    """FlexAttention has no backward pass on a CPU. This follows the same mask, which torchtitan has built."""
    rows, _, width, _ = query.shape
    mask = create_mask(block_mask.mask_mod, rows, 1, width, width, device="cpu")
    output = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, mask, scale=scale, enable_gqa=enable_gqa
    )
    return output, AuxOutput()


attention.FlexAttention._compiled_flex_attn = dense_attention
attention._compiled_create_block_mask = create_block_mask
