"""CHAT-1: the fields by which a message, or a part of one, says whether to train on it."""

import re
import reprlib
from collections.abc import Sequence

from batchspec.fast.core.records import BadRow
from batchspec.spec.shapes import JsonObject

IS_TARGET = "batchspec_is_target"
"""A message's key. It is False where the file says not to train on it, and True where it asks to train on a message
that is no answer."""

_WEIGHTS = ("weight", "loss_weight", "loss_scale")
_SWITCHES = ("loss", "loss_mask", "step_loss_mask", "train", "training", "trainable")
_OPPOSITE_SWITCHES = ("masked",)
FLAGS = (*_WEIGHTS, *_SWITCHES, *_OPPOSITE_SWITCHES)
_LIKE_A_FLAG = re.compile(r"mask|weight|(^|_)(loss|train|learn)|^(ignore|skip)$")


def with_flags_read(fields: JsonObject, parts: Sequence[JsonObject], role: str) -> JsonObject:
    """A message's fields, with `IS_TARGET` in place of its flags and of those of its parts."""
    is_target = _is_target(fields, role, "a message")
    of_parts = {_is_target(part, role, "a part of a message") for part in parts}
    if is_target is not False and len(of_parts) > 1:
        raise BadRow(
            "only some parts of a message are to be trained on, and a message is a target as a whole. Give its parts "
            "the same weight, or write its input_ids with a completion_mask"
        )
    if is_target is not False and of_parts - {None}:
        [is_target] = of_parts
    kept = {key: value for key, value in fields.items() if str(key).lower() not in FLAGS}
    return kept if is_target is None else kept | {IS_TARGET: is_target}


def _is_target(fields: JsonObject, role: str, subject: str) -> bool | None:
    """None if the flags leave it to the role."""
    is_target = None
    for key, value in fields.items():
        name = str(key).lower()
        if value is None:
            continue
        if name not in FLAGS:
            if _LIKE_A_FLAG.search(name) and not isinstance(value, str | dict):
                raise BadRow(
                    f"{subject} has {key!r}, which seems to say what to train on, but is not applied. Write "
                    "'weight': 0 on the answers that are no targets, and remove it"
                )
        elif value not in (0, 1):
            raise BadRow(
                f"{subject} has the {key} {reprlib.repr(value)}. Use 0 or 1, and example_weight to scale a row"
            )
        elif bool(value) == (name in _OPPOSITE_SWITCHES):
            is_target = False
        elif is_target is None and role != "assistant" and name not in _WEIGHTS:
            is_target = True  # A weight of 1 asks for nothing.
    return is_target
