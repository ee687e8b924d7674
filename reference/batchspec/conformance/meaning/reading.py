"""Finding a batch's values by their usual names, as NumPy arrays."""

from collections.abc import Mapping, Sequence, Sized
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from batchspec.conformance.meaning.faults import Undecodable

Array = NDArray[Any]

TOKENS = ("input_ids", "tokens", "inputs", "tree_ids")
SHIFTED_LABELS = ("shift_labels", "targets")
WEIGHTS = ("loss_weights", "loss_mask", "label_mask")
MASKS = ("attention_mask", "mask")
POSITIONS = ("position_ids", "positions", "input_pos")
SEGMENT_IDS = ("segment_ids", "document_ids", "seq_idx")
OFFSETS = ("cu_seq_lens_q", "cu_seq_lens_k", "cu_seq_lens", "cu_seqlens", "cu_doc_lens", "offsets")
LONGEST = ("max_length_q", "max_length_k", "max_seqlen")
LENGTHS = ("seq_lengths", "seq_lens", "doc_lens")
RUNS = ("run_lengths", "run_parents")
UNDERSTOOD = frozenset(
    (
        *(
            TOKENS
            + SHIFTED_LABELS
            + WEIGHTS
            + MASKS
            + POSITIONS
            + SEGMENT_IDS
            + OFFSETS
            + LONGEST
            + LENGTHS
            + RUNS
        ),
        *("labels", "completion_mask", "side_ids", "num_pairs", "use_cache"),
    )
)
"""The keys that decide what a batch means."""


class BatchColumn(NamedTuple):
    """A key with a value for each place, and those values with the rows laid end to end."""

    key: str
    values: Array


def as_array(key: str, value: Any) -> Array:
    """A list, an array or a tensor on any device. It may share the value's memory."""
    if hasattr(value, "detach") and not value.is_nested:
        value = value.detach().cpu()
        value = (value.float() if value.is_floating_point() else value).numpy()
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError):
        raise Undecodable(
            f"{key} is not rectangular: {_describe(value)}. Pad its rows to one width"
        ) from None
    if array.dtype.kind not in "biuf":
        raise Undecodable(f"{key}, of shape {array.shape}, holds {array.dtype} where numbers are needed")
    return array


def _describe(value: Any) -> str:
    if not isinstance(value, Sequence):
        return f"it is a {type(value).__name__}"
    lengths = sorted({len(row) if isinstance(row, Sized) else 0 for row in value})
    return f"its shape is ({len(value)}, {' or '.join(map(str, lengths[:4]))})"


def as_mapping(batch: Any) -> Mapping[str, Any]:
    """A bare array is a batch of ids."""
    if isinstance(batch, Mapping):
        return batch
    if hasattr(batch, "shape"):
        return {"input_ids": batch}
    raise Undecodable(f"it is a {type(batch).__name__}. Give a dict with input_ids and labels")


def type_name(value: Any) -> str:
    """The type of an array's or a tensor's values, such as ``int32``. It is empty for a list."""
    return str(getattr(value, "dtype", "")).rpartition(".")[2]


def under_prefix(batch: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """The batch that lies under keys such as ``chosen_input_ids``."""
    return {key.removeprefix(prefix): value for key, value in batch.items() if str(key).startswith(prefix)}


def parts_of(batch: Any) -> list[Mapping[str, Any]]:
    """The batch, or its two sides where each has keys of its own."""
    batch = as_mapping(batch)
    if "chosen_input_ids" in batch and "input_ids" not in batch:
        return [under_prefix(batch, "chosen_"), under_prefix(batch, "rejected_")]
    return [batch]


class Sheet:
    """A batch whose shape is known."""

    def __init__(self, batch: Any) -> None:
        self.batch = as_mapping(batch)
        if not (keys := self.present(TOKENS)):
            raise Undecodable(f"it has no input_ids, only {list(self.batch)}")
        ids = as_array(keys[0], self.batch[keys[0]])
        if ids.ndim not in (1, 2):
            raise Undecodable(f"{keys[0]} has the shape {ids.shape}, not (rows, width)")
        self.rows: int = 1 if ids.ndim == 1 else ids.shape[0]
        self.width: int = ids.shape[-1]
        self.size = self.rows * self.width
        self.ids = BatchColumn(keys[0], ids.reshape(-1))

    def present(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if self.batch.get(name) is not None]

    def misfit(self, key: str, shape: object) -> Undecodable:
        return Undecodable(f"{key} has the shape {shape}, but {self.ids.key} has {(self.rows, self.width)}")

    def column(self, key: str, array: Array | None = None) -> BatchColumn:
        if array is None:
            array = as_array(key, self.batch[key])
        if key in POSITIONS and array.shape in ((1, self.width), (self.width,)):
            array = np.broadcast_to(array, (self.rows, self.width))
        if array.shape != (self.rows, self.width) and (self.rows, array.shape) != (1, (self.width,)):
            raise self.misfit(key, array.shape)
        return BatchColumn(key, array.reshape(-1))

    def columns(self, names: Sequence[str]) -> list[BatchColumn]:
        return [self.column(key) for key in self.present(names)]

    def first(self, names: Sequence[str]) -> BatchColumn | None:
        keys = self.present(names)
        return self.column(keys[0]) if keys else None

    def lists(self, key: str) -> list[Array]:
        """One list of integers, or one for each row. Those may differ in length."""
        value = self.batch[key]
        if isinstance(value, Sequence) and value and np.ndim(value[0]):
            lists = [as_array(key, row) for row in value]
        else:
            lists = list(np.atleast_2d(as_array(key, value)))
        if len(lists) not in (1, self.rows) or any(row.ndim != 1 for row in lists):
            raise self.misfit(key, (len(lists), *(lists[0].shape if lists else ())))
        return [row.astype(np.int64) for row in lists]
