"""The fast back end. It gives the reference's results, bit for bit."""

from batchspec.fast.collation.attention import additive_mask, block_mask, varlen_arguments
from batchspec.fast.collation.logps import completion_logps
from batchspec.fast.collation.preference import PreferenceCollator
from batchspec.fast.collation.sft import SFTCollator
from batchspec.fast.collation.validation import validate_batch
from batchspec.fast.core.gathering import gather
from batchspec.fast.core.rows import Plan, Rows
from batchspec.fast.core.trees import Trees
from batchspec.fast.datasets.packing import pack_dataset
from batchspec.fast.feed.feed import Feed, Step
from batchspec.fast.feed.loading import DeviceLoader
from batchspec.fast.planning.decomposition import average_lengths, decompose
from batchspec.fast.planning.micro_batches import MicroBatches, plan_micro_batches
from batchspec.fast.planning.packing import plan_packing
from batchspec.fast.sampling.dd_sampler import DDSampler
from batchspec.fast.sampling.mixed_sampler import MixedSampler
from batchspec.fast.sampling.packed_sampler import PackedSampler
from batchspec.fast.sampling.stream_sampler import StreamSampler
from batchspec.fast.storage.store import TokenStore
from batchspec.fast.vision.collators import VisionPreferenceCollator, VisionSFTCollator

__all__ = [
    "DDSampler",
    "DeviceLoader",
    "Feed",
    "MicroBatches",
    "MixedSampler",
    "PackedSampler",
    "Plan",
    "PreferenceCollator",
    "Rows",
    "SFTCollator",
    "Step",
    "StreamSampler",
    "TokenStore",
    "Trees",
    "VisionPreferenceCollator",
    "VisionSFTCollator",
    "additive_mask",
    "average_lengths",
    "block_mask",
    "completion_logps",
    "decompose",
    "gather",
    "pack_dataset",
    "plan_micro_batches",
    "plan_packing",
    "validate_batch",
    "varlen_arguments",
]
