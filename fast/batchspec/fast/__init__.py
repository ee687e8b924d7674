"""The fast back end. It gives the reference's results, bit for bit."""

from batchspec.fast.columns import gather
from batchspec.fast.datasets import pack_dataset
from batchspec.fast.packing import plan_packing
from batchspec.fast.plan import Plan, Rows

__all__ = ["Plan", "Rows", "gather", "pack_dataset", "plan_packing"]
