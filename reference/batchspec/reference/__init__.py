"""The meaning of the contract, in plain Python. It is written to be read, and is slow on purpose."""

from batchspec.reference.columns import gather
from batchspec.reference.packing import plan_packing
from batchspec.reference.preference import PreferenceCollator
from batchspec.reference.sft import SFTCollator
from batchspec.reference.store import TokenStore

__all__ = ["PreferenceCollator", "SFTCollator", "TokenStore", "gather", "plan_packing"]
