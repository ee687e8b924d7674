"""Checks of options, shared so that every back end refuses the same things in the same words."""

import difflib
import operator
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from batchspec.spec.errors import InputError, OptionError

MAX_LENGTH_LIMIT = 2**26
"""The largest ``max_length``. Planning keeps a few tables with one entry for each length."""

MAX_INT64 = 2**63 - 1

_IMAGE_TABLE = 2**28  # Planning under max_images keeps an entry for each count of images and each length.

STRATEGIES = ("bfd", "bfd_split", "wrapped", "tight")
TRUNCATION_MODES = ("keep_start", "keep_end")


def as_integer(value: Any) -> int | None:
    """The value as an ``int``, or None unless it is of an integer type. Booleans are not."""
    try:
        return None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        return None


def as_python(value: Any) -> Any:
    """Lists and numbers in place of an array or a tensor."""
    return value.tolist() if hasattr(value, "tolist") else value


def check_integer(name: str, value: object, rule: str | None, low: int = 1, high: int = MAX_INT64) -> int:
    """Return the option as an ``int`` from `low` to `high`."""
    number = as_integer(value)
    if number is None or not low <= number <= high:
        open_ended = high == MAX_INT64 and (number is None or number < low)
        bounds = f"of {low} or more" if open_ended else f"from {low} to {high}"
        raise OptionError(f"{name}={value!r} is not allowed. Use an integer {bounds}.", rule)
    return number


def check_choice(name: str, value: object, choices: Collection[str], rule: str | None) -> str:
    """Return the option if it is one of `choices`; otherwise suggest the nearest."""
    if isinstance(value, str) and value in choices:
        return value
    text = str(value).lower()
    nearest = difflib.get_close_matches(text, choices) or [
        choice for choice in choices if choice.endswith(f"_{text}")
    ]
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    raise OptionError(f"{name}={value!r} is unknown.{hint} Use one of {', '.join(map(repr, choices))}.", rule)


def check_flag(name: str, value: object, rule: str | None) -> bool:
    """Return the option if it is a boolean: the string ``"false"`` would count as true."""
    if not isinstance(value, bool):
        raise OptionError(f"{name}={value!r} is not allowed. Use True or False.", rule)
    return value


def check_multiple(name: str, value: object, max_length: int | None, rule: str) -> int:
    """Return the option if it divides `max_length`; otherwise give the nearest lengths that it divides."""
    multiple = check_integer(name, value, rule, high=MAX_LENGTH_LIMIT)
    if max_length is not None and max_length % multiple:
        below = max_length - max_length % multiple
        nearest = " or ".join(str(length) for length in (below, below + multiple) if length)
        raise OptionError(
            f"max_length={max_length} is not a multiple of {name}={multiple}, so padding would pass it. "
            f"Use max_length={nearest}.",
            rule,
        )
    return multiple


@dataclass
class PackingOptions:
    """The checked options of ``plan_packing``."""

    max_length: int
    strategy: str = "bfd"
    truncation_mode: str = "keep_start"
    window: int | None = None
    segment_multiple: int | None = None
    max_images: int | None = None

    def __post_init__(self) -> None:
        self.max_length = check_integer("max_length", self.max_length, "PACK-11", high=MAX_LENGTH_LIMIT)
        check_choice("strategy", self.strategy, STRATEGIES, "PACK-11")
        check_choice("truncation_mode", self.truncation_mode, TRUNCATION_MODES, "PACK-11")
        if self.window is not None:
            self.window = check_integer("window", self.window, "PACK-11")
        if self.segment_multiple is not None:
            self.segment_multiple = check_multiple(
                "segment_multiple", self.segment_multiple, self.max_length, "PACK-16"
            )
        if self.max_images is not None:
            most = _IMAGE_TABLE // (self.max_length + 1) - 1
            self.max_images = check_integer("max_images", self.max_images, "PACK-17", high=most)

    def check_images(self, images: Any, documents: int) -> None:
        """PACK-17: refuse counts of images that cannot be packed."""
        if images is None:
            if self.max_images is not None:
                raise OptionError("max_images needs images: the number in each document.", "PACK-17")
            return
        if self.strategy != "bfd" and (self.max_images is not None or not self.truncates):
            raise OptionError(
                f"strategy={self.strategy!r} divides examples or ignores max_images. Use 'bfd'.", "PACK-17"
            )
        if len(images) != documents:
            raise InputError(
                f"images has {len(images)} counts for {documents} documents. Give one each.", "PACK-17"
            )
        if self.max_images is not None and documents and (most := max(images)) > self.max_images:
            raise InputError(
                f"document {list(images).index(most)} has {most} images, above max_images={self.max_images}. "
                f"Use max_images={most}, or drop such examples.",
                "PACK-17",
            )

    @property
    def truncates(self) -> bool:
        """Whether the strategy cuts long documents, rather than dividing them."""
        return self.strategy not in ("bfd_split", "wrapped")
