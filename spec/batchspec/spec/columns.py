"""What each column of an example means. The reader, the stores and the collators all take it from here."""

import operator
import re
from collections.abc import Collection, Sequence, Sized
from dataclasses import dataclass
from enum import Enum, auto

from batchspec.spec import faults
from batchspec.spec.errors import InputError
from batchspec.spec.options.checks import MAX_INT64, as_python
from batchspec.spec.shapes import Example

IGNORE = -100
"""The label of a token that is no target."""


class Role(Enum):
    """What a column does to a batch."""

    TOKENS = auto()  # What the model reads.
    LABELS = auto()  # What it is trained to predict, in place of the tokens.
    TARGET_MASK = auto()  # Where it is 0, a token is no target (COLL-2).
    PADDING_MASK = auto()  # Where it is 0, a value is no token (COLL-9).
    BOUNDARIES = auto()  # The lengths of the segments of a packed row.
    IMAGES = auto()  # Where the placeholders of images lie (VIS-5).
    GROUP = auto()  # Examples with equal values may begin with the same tokens.
    WEIGHT = auto()  # A factor on the loss (COLL-19).
    PASSED_ON = auto()  # It reaches the batch as it is.


class Scope(Enum):
    """What one value of a column belongs to."""

    TOKEN = auto()  # A token of input_ids.
    PART = auto()  # A token of one part of a preference example, such as its prompt.
    SEGMENT = auto()
    IMAGE = auto()
    EXAMPLE = auto()
    PAIR = auto()


@dataclass(frozen=True)
class Values:
    """The values that a column may hold.

    Attributes:
        called: One such value, in words.
        advice: What an error says of them. ``{name}`` stands for the column.
        least: The lowest integer.
        most: The highest integer.
        exception: One integer below `least` that is allowed too.
        floats: Whether any number is allowed.
    """

    called: str
    advice: str
    least: int = 0
    most: int = MAX_INT64
    exception: int | None = None
    floats: bool = False

    def allow(self, value: object) -> bool:
        """COLL-14."""
        if self.floats and hasattr(value, "__float__"):
            return True
        try:
            number = operator.index(value)  # type: ignore[arg-type]
        except TypeError:
            return False
        return self.least <= number <= self.most or number == self.exception


_EXTRA_ADVICE = "The column holds 64-bit integers, or floats if you pass extra_columns={{{name!r}: 0.0}}."
TOKEN_IDS = Values("a token id", "A token id is an integer of 0 or more.")
LABEL_IDS = Values(
    "a token id", "A token id is an integer of 0 or more, and a label may be -100.", exception=IGNORE
)
BITS = Values("0 or 1", "A mask holds the integers 0 and 1.", most=1)
COUNTS = Values("a count of tokens", "A count of tokens is an integer of 0 or more.")
INTEGERS = Values("an integer", _EXTRA_ADVICE, least=-MAX_INT64 - 1)
GROUPS = Values("an integer", "A prefix group is a 64-bit integer.", least=-MAX_INT64 - 1)
NUMBERS = Values("a number", _EXTRA_ADVICE, least=-MAX_INT64 - 1, floats=True)


@dataclass(frozen=True)
class Column:
    """One column of an example.

    Attributes:
        name: Its key.
        role: What it does to a batch.
        scope: What one of its values belongs to.
        values: What it may hold.
        padding: What a per-token column holds on padding. In labels and target masks, that marks no target.
    """

    name: str
    role: Role
    scope: Scope
    values: Values
    padding: int | float = 0

    @property
    def is_list(self) -> bool:
        """Whether an example holds a list of values, and not one."""
        return self.scope not in (Scope.EXAMPLE, Scope.PAIR)


COLUMNS = {
    column.name: column
    for column in (
        Column("input_ids", Role.TOKENS, Scope.TOKEN, TOKEN_IDS),
        Column("labels", Role.LABELS, Scope.TOKEN, LABEL_IDS, padding=IGNORE),
        Column("completion_mask", Role.TARGET_MASK, Scope.TOKEN, BITS),
        Column("assistant_masks", Role.TARGET_MASK, Scope.TOKEN, BITS),
        Column("attention_mask", Role.PADDING_MASK, Scope.TOKEN, BITS),
        Column("seq_lengths", Role.BOUNDARIES, Scope.SEGMENT, COUNTS),
        Column("image_spans", Role.IMAGES, Scope.IMAGE, COUNTS),
        Column("example_weight", Role.WEIGHT, Scope.EXAMPLE, NUMBERS),
        Column("prefix_group", Role.GROUP, Scope.EXAMPLE, GROUPS),
        Column("seq_weights", Role.WEIGHT, Scope.SEGMENT, NUMBERS),
        Column("prompt_ids", Role.TOKENS, Scope.PART, TOKEN_IDS),
        Column("chosen_ids", Role.TOKENS, Scope.PART, TOKEN_IDS),
        Column("rejected_ids", Role.TOKENS, Scope.PART, TOKEN_IDS),
        Column("completion_ids", Role.TOKENS, Scope.PART, TOKEN_IDS),
        Column("KL_completion_ids", Role.TOKENS, Scope.PART, TOKEN_IDS),
        Column("ref_chosen_logps", Role.PASSED_ON, Scope.PAIR, NUMBERS),
        Column("ref_rejected_logps", Role.PASSED_ON, Scope.PAIR, NUMBERS),
        Column("margin", Role.PASSED_ON, Scope.PAIR, NUMBERS),
        Column("label", Role.PASSED_ON, Scope.EXAMPLE, BITS),
        Column("ref_logps", Role.PASSED_ON, Scope.EXAMPLE, NUMBERS),
        Column("ref_KL_logps", Role.PASSED_ON, Scope.EXAMPLE, NUMBERS),
    )
}


def column_names(role: Role | None = None, scope: Scope | None = None) -> tuple[str, ...]:
    """The columns that have a role, a scope, or both."""
    return tuple(
        column.name
        for column in COLUMNS.values()
        if role in (None, column.role) and scope in (None, column.scope)
    )


PER_TOKEN = column_names(scope=Scope.TOKEN)
TARGET_MASKS = column_names(Role.TARGET_MASK)
TARGET_COLUMNS = (*column_names(Role.LABELS), *TARGET_MASKS)
"""The columns that tell which tokens are targets."""

WEIGHTS = column_names(Role.WEIGHT)
IMPLIED = (*TARGET_COLUMNS, *column_names(Role.PADDING_MASK), "example_weight")
"""The columns whose absence has a meaning: masks of ones, labels that equal the tokens, and a weight of 1."""

SFT_COLUMNS = (*PER_TOKEN, *WEIGHTS, *column_names(Role.BOUNDARIES), *column_names(Role.IMAGES))
"""What an SFT collator reads, besides its extra columns."""


def extra_column(name: str, padding: int | float) -> Column:
    """TRUNC-4: a per-token column that moves with the tokens. Its padding tells its type."""
    if isinstance(padding, float):
        values = NUMBERS
    elif name in TARGET_MASKS:
        values = BITS
    else:
        values = INTEGERS
    return Column(name, Role.PASSED_ON, Scope.TOKEN, values, padding)


def describe_column(name: str) -> Column:
    """A stored column. One that batchspec does not know may hold any number for each token."""
    return COLUMNS.get(name) or extra_column(name, 0.0)


def empty_example(present: Collection[str], used: Collection[str]) -> Example:
    """COLL-22: a filler with no token, in the columns that are both `present` and `used`."""
    return {name: [] if describe_column(name).is_list else 0 for name in used if name in present}


def unsound(example: int, name: str, position: int, value: object, values: Values) -> InputError:
    """The error for a value that a column may not hold. `name` is what the example calls the column."""
    if value is None:
        return faults.null_token(example, name, position, "COLL-14")
    return InputError(
        f"example {example} has {value!r} at position {position} of {name!r}. {values.advice.format(name=name)}",
        "COLL-14",
    )


_OTHER_MEANINGS = {
    *("attention", "special", "type", "types", "position", "positions", "segment", "seq", "pad", "padding"),
    *("image", "images", "vision", "pixel", "video", "audio"),
}


def may_be_mask(name: str) -> bool:
    """COLL-20: whether a column's name leaves open that it says which tokens are targets."""
    return _OTHER_MEANINGS.isdisjoint(re.split("[^a-z]+", name.lower()))


def looks_like_mask(name: str, values: Collection[object], per_token: bool) -> bool:
    """COLL-20: whether leaving out a column that is not applied would seem to train other tokens.

    Args:
        name: The column's name.
        values: The distinct numbers in its lists. Those other than 0, 1 and -100 may all be given as 2.
        per_token: Whether each of its lists is as long as its example's ``input_ids``.
    """
    name, held = name.lower(), set(values)
    if not may_be_mask(name) or not (per_token or "mask" in name):
        return False
    if IGNORE in held:
        return True
    if "weight" in name:
        return not held <= {1}
    if "mask" in name:
        return 0 in held
    return held == {0, 1} and not name.endswith("ids")


def refuse_masks_in_examples(
    examples: Sequence[Example], used: Collection[str], carry: str = "name it in extra_columns"
) -> None:
    """COLL-20: refuse the first column, other than those `used`, that looks like a mask."""
    for name in sorted(set().union(*examples).difference(used), key=str):
        if not isinstance(name, str) or not may_be_mask(name):
            continue
        held: set[object] = set()
        per_token = True
        for example in examples:
            if example.get(name) is None:
                continue
            values, tokens = as_python(example[name]), example.get("input_ids")
            if not isinstance(values, list | tuple) or (values and not isinstance(values[0], int | float)):
                break
            per_token = per_token and isinstance(tokens, Sized) and len(tokens) == len(values)
            held.update(value for value in values if isinstance(value, int | float))
        else:
            if looks_like_mask(name, held, per_token):
                raise faults.unknown_mask(name, "input_ids" in examples[0], carry)
