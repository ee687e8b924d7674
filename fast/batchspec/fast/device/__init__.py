"""The torch back end. Importing this package imports torch.

The host plans a batch as it does for Numba, and judges it from a summary. Only the table of runs crosses the
bus, and nothing here waits for the device.
"""

from batchspec.spec.errors import require

require("torch", "torch")
