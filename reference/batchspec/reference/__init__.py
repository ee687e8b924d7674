"""The meaning of the contract, in plain Python. It is written to be read, and is slow on purpose."""

from batchspec.reference.columns import gather
from batchspec.reference.packing import plan_packing

__all__ = ["gather", "plan_packing"]
