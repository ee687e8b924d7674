"""The meaning of the contract, in plain Python. It is written to be read, and is slow on purpose."""

from batchspec.reference.collation.preference import PreferenceCollator
from batchspec.reference.collation.sft import SFTCollator
from batchspec.reference.collation.store import TokenStore
from batchspec.reference.packing.decomposition import average_lengths, decompose
from batchspec.reference.packing.gathering import gather
from batchspec.reference.packing.micro_batches import plan_micro_batches
from batchspec.reference.packing.planning import plan_packing
from batchspec.reference.sampling.dd_sampler import DDSampler
from batchspec.reference.sampling.mixed_sampler import MixedSampler
from batchspec.reference.sampling.packed_sampler import PackedSampler
from batchspec.reference.sampling.stream_sampler import StreamSampler

__all__ = [
    "DDSampler",
    "MixedSampler",
    "PackedSampler",
    "PreferenceCollator",
    "SFTCollator",
    "StreamSampler",
    "TokenStore",
    "average_lengths",
    "decompose",
    "gather",
    "plan_micro_batches",
    "plan_packing",
]
