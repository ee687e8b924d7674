"""The fast back end. It gives the reference's results, bit for bit."""

from batchspec.fast.attention import additive_mask, block_mask, varlen_arguments
from batchspec.fast.columns import gather
from batchspec.fast.datasets import pack_dataset
from batchspec.fast.dd_sampler import DDSampler
from batchspec.fast.decomposition import average_lengths, decompose
from batchspec.fast.loader import DeviceLoader
from batchspec.fast.logps import completion_logps
from batchspec.fast.packed_sampler import PackedSampler
from batchspec.fast.packing import plan_packing
from batchspec.fast.plan import Plan, Rows
from batchspec.fast.preference import PreferenceCollator
from batchspec.fast.sft import SFTCollator
from batchspec.fast.store import TokenStore
from batchspec.fast.validation import validate_batch
from batchspec.fast.vision import VisionPreferenceCollator, VisionSFTCollator

__all__ = [
    "DDSampler",
    "DeviceLoader",
    "PackedSampler",
    "Plan",
    "PreferenceCollator",
    "Rows",
    "SFTCollator",
    "TokenStore",
    "VisionPreferenceCollator",
    "VisionSFTCollator",
    "additive_mask",
    "average_lengths",
    "block_mask",
    "completion_logps",
    "decompose",
    "gather",
    "pack_dataset",
    "plan_packing",
    "validate_batch",
    "varlen_arguments",
]
