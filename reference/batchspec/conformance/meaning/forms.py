"""Giving the usual names to a batch that is a tuple or an object, or whose parts lie side by side."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import numpy as np

from batchspec.conformance.meaning import reading
from batchspec.conformance.meaning.faults import Undecodable
from batchspec.conformance.meaning.reading import Array, as_array
from batchspec.spec.columns import IGNORE

Keys = Mapping[str, str] | Sequence[str] | None

_SIDES = ("chosen", "rejected")
_PART_IDS = ("{}_ids", "{}_input_ids")
_PART_MASKS = ("{}_mask", "{}_attention_mask")


@dataclass(frozen=True)
class Naming:
    """What a user says of their batches.

    Attributes:
        keys: The usual name for each of their own, or the names of a tuple's items in order.
        ignore_index: Their label for a token that is no target.
    """

    keys: Keys = None
    ignore_index: int = IGNORE

    def of_batch(self, batch: Any) -> dict[str, Any]:
        """The batch under the usual names. Raises Undecodable."""
        named = self.of_record(batch)
        for side in _SIDES:
            if isinstance(named.get(side), Mapping):
                named |= {f"{side}_{key}": value for key, value in named.pop(side).items()}
        named = _with_parts_joined(named)
        if "response_mask" in named and "completion_mask" not in named and "input_ids" in named:
            width = as_array("input_ids", named["input_ids"]).shape[-1]
            named["completion_mask"] = widened(
                as_array("response_mask", named.pop("response_mask")), width, 0
            )
        return named

    def of_record(self, record: Any, fixed: Sequence[str] = ()) -> dict[str, Any]:
        """A batch or an example as a dict. The `fixed` keys keep their names."""
        named = _as_dict(record, self)
        if isinstance(self.keys, Mapping):
            renamed = {
                self.keys[key]: named.pop(key) for key in list(named) if key in self.keys and key not in fixed
            }
            named |= renamed
        if self.ignore_index != IGNORE:
            for key in named:
                if key.endswith(("labels", *reading.SHIFTED_LABELS)) and named[key] is not None:
                    labels = as_array(key, named[key])
                    named[key] = np.where(labels == self.ignore_index, IGNORE, labels.astype(np.int64))
        return named


def widened(values: Array, width: int, filler: float) -> Array:
    """A column that covers only the end of each row, as that of a completion does, filled up on the left."""
    if values.ndim != 2 or values.shape[1] >= width:
        return values
    return np.hstack([np.full((len(values), width - values.shape[1]), filler), values])


def _as_dict(record: Any, naming: Naming) -> dict[str, Any]:
    if isinstance(record, Mapping):
        return {str(key): value for key, value in record.items()}
    if hasattr(record, "shape"):
        return {"input_ids": record}
    if is_dataclass(record):
        return {field.name: getattr(record, field.name) for field in fields(record)}
    if isinstance(record, tuple | list):
        if naming.keys is not None and not isinstance(naming.keys, Mapping):
            return _by_names(record, naming.keys)
        names = getattr(record, "_fields", None)
        return _by_content(record, naming) if names is None else dict(zip(names, record))
    if getattr(record, "__dict__", None):
        return dict(vars(record))
    raise Undecodable(f"it is a {type(record).__name__}. Give a dict, a tuple or an object with input_ids")


def _by_names(items: Sequence[Any], names: Sequence[str]) -> dict[str, Any]:
    if len(items) != len(names):
        raise Undecodable(f"it has {len(items)} items, and keys names {len(names)}")
    named: dict[str, Any] = {}
    for name, item in zip(names, items):
        named |= item if isinstance(item, Mapping) else {name: item}
    return named


def _by_content(items: Sequence[Any], naming: Naming) -> dict[str, Any]:
    """The ids come first. A second item is labels if most of it equals them, in place or shifted by one."""
    if 1 <= len(items) <= 2:
        named = dict(items[0]) if isinstance(items[0], Mapping) else {"input_ids": items[0]}
        if len(items) == 1:
            return named
        renamed = naming.of_record(named)
        key = next((key for key in reading.TOKENS if key in renamed), None)
        if key is not None and not isinstance(items[1], Mapping):
            ids, second = as_array(key, renamed[key]), as_array("its second item", items[1])
            if ids.ndim and ids.shape == second.shape:
                in_place = np.count_nonzero(second == ids)
                shifted = np.count_nonzero(second[..., :-1] == ids[..., 1:])
                counted = second[..., :-1] != naming.ignore_index
                if 2 * max(in_place, shifted) >= np.count_nonzero(counted & (second[..., :-1] >= 0)):
                    return named | {"shift_labels" if shifted > in_place else "labels": items[1]}
    raise Undecodable(
        f"it is a {type(items).__name__} of {len(items)} items that do not show what they are. "
        "Name them, as in keys=('input_ids', 'shift_labels', 'loss_mask')"
    )


def _part(batch: dict[str, Any], name: str) -> tuple[Array, Array] | None:
    """Takes a part's ids and its mask out of the batch."""
    for key in (pattern.format(name) for pattern in _PART_IDS):
        if key in batch:
            ids = np.atleast_2d(as_array(key, batch.pop(key)))
            masks = [own for pattern in _PART_MASKS if (own := pattern.format(name)) in batch]
            mask = np.atleast_2d(as_array(masks[0], batch.pop(masks[0]))) if masks else np.ones_like(ids)
            if mask.shape != ids.shape:
                raise Undecodable(f"{masks[0]} has the shape {mask.shape}, but {key} has {ids.shape}")
            return ids, mask
    return None


def _with_parts_joined(batch: dict[str, Any]) -> dict[str, Any]:
    """Prompts and completions that are padded each alone are read side by side, as a model gets them."""
    if any(key in batch for key in (*reading.TOKENS, "chosen_labels", "chosen_completion_mask")):
        return batch
    batch = dict(batch)
    prompt = _part(batch, "prompt")
    if prompt is None:
        return {
            key.replace("_ids", "_input_ids") if key in ("chosen_ids", "rejected_ids") else key: value
            for key, value in batch.items()
        }
    for name, prefix in (("completion", ""), ("chosen", "chosen_"), ("rejected", "rejected_")):
        if (part := _part(batch, name)) is not None:
            if len(part[0]) != len(prompt[0]):
                raise Undecodable(f"it has {len(prompt[0])} prompts, and {len(part[0])} rows of {name}")
            batch[f"{prefix}input_ids"] = np.hstack([prompt[0], part[0]])
            batch[f"{prefix}attention_mask"] = np.hstack([prompt[1], part[1]])
            batch[f"{prefix}completion_mask"] = np.hstack([np.zeros_like(prompt[1]), part[1]])
    return batch
