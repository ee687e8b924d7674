"""The meaning of the contract, in plain Python. It is written to be read, and is slow on purpose."""

from batchspec.reference.columns import gather
from batchspec.reference.dd_sampler import DDSampler
from batchspec.reference.decomposition import average_lengths, decompose
from batchspec.reference.packed_sampler import PackedSampler
from batchspec.reference.packing import plan_packing
from batchspec.reference.preference import PreferenceCollator
from batchspec.reference.sft import SFTCollator
from batchspec.reference.store import TokenStore

__all__ = [
    "DDSampler",
    "PackedSampler",
    "PreferenceCollator",
    "SFTCollator",
    "TokenStore",
    "average_lengths",
    "decompose",
    "gather",
    "plan_packing",
]
