"""What the collators of every back end share: their options, and the forms of examples."""

import operator
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from batchspec.spec import faults
from batchspec.spec.errors import InputError, OptionError
from batchspec.spec.options import (
    MAX_INT64,
    MAX_LENGTH_LIMIT,
    TRUNCATION_MODES,
    check_choice,
    check_flag,
    check_integer,
    check_multiple,
)

IGNORE = -100
"""The label of a token that is no target."""

TARGET_MASKS = ("completion_mask", "assistant_masks")
WEIGHTS = ("example_weight", "seq_weights")
LOWEST_FLOAT32 = -3.4028234663852886e38
POLICIES = ("keep", "drop", "error")
ExtraColumns = Mapping[str, int | float] | Iterable[str]

_TAKEN = {
    *("input_ids", "labels", "shift_labels", "attention_mask", "position_ids", "seq_idx", "use_cache"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_lengths", "image_spans"),
    *("cu_seq_lens_unpadded", "side_ids", "num_pairs", "loss_weights", "example_weight", "seq_weights"),
}


@dataclass(kw_only=True)
class CollatorOptions:
    """The checked options of a collator."""

    pad_token_id: int
    max_length: int | None = None
    truncation_mode: str = "keep_start"
    padding_free: bool = False
    pad_to_multiple_of: int | None = None
    untrainable: str = "keep"
    align_prompts: bool = False
    share_prompt: bool = False
    shared_mask: str = "additive"
    segment_multiple: int | None = None
    weighting: str | None = None
    extra_columns: dict[str, int | float] = field(default_factory=dict)
    return_tensors: str = "pt"

    def __post_init__(self) -> None:
        if self.pad_token_id is None:
            raise OptionError(
                "pad_token_id is None: the tokenizer has no pad token. Use its eos_token_id, which is safe "
                "because padding is masked by position.",
                "COLL-1",
            )
        self.pad_token_id = check_integer("pad_token_id", self.pad_token_id, "COLL-1", low=0)
        if self.max_length is not None:
            self.max_length = check_integer("max_length", self.max_length, "TRUNC-3", high=MAX_LENGTH_LIMIT)
        check_choice("truncation_mode", self.truncation_mode, TRUNCATION_MODES, "TRUNC-3")
        check_flag("padding_free", self.padding_free, "COLL-8")
        check_flag("align_prompts", self.align_prompts, "TRUNC-7")
        if self.pad_to_multiple_of is not None:
            self.pad_to_multiple_of = check_multiple(
                "pad_to_multiple_of", self.pad_to_multiple_of, self.max_length, "COLL-3"
            )
        if check_flag("share_prompt", self.share_prompt, "COLL-18"):
            self.padding_free = self.align_prompts = True
        check_choice("shared_mask", self.shared_mask, ("additive", "block"), "COLL-18")
        if self.shared_mask == "block" and self.return_tensors != "pt":
            raise OptionError("a BlockMask is made of tensors. Use return_tensors='pt'.", "COLL-18")
        if self.segment_multiple is not None:
            self.segment_multiple = check_multiple(
                "segment_multiple", self.segment_multiple, self.max_length, "COLL-16"
            )
        if self.weighting is not None:
            check_choice("weighting", self.weighting, ("token", "example"), "COLL-19")
        if self.untrainable == "drop":
            raise OptionError(
                "a collator cannot drop examples: a batch could become empty and leave ranks uneven. "
                "Drop them before sampling, with collator.screen(dataset).",
                "TRUNC-9",
            )
        check_choice("untrainable", self.untrainable, ("keep", "error"), "TRUNC-8")
        check_choice("return_tensors", self.return_tensors, ("pt", "np"), "COLL-12")

    def check_width(self, width: int) -> None:
        """COLL-16."""
        if self.max_length is not None and width > self.max_length and not self.padding_free:
            raise InputError(
                f"with its segments padded, a row is {width} wide, past max_length={self.max_length}. "
                f"Pack with segment_multiple={self.segment_multiple} too.",
                "COLL-16",
            )

    def check_form(self, form: "PreferenceForm") -> None:
        """COLL-17, COLL-18."""
        if self.share_prompt and form is not PAIRED:
            raise InputError(
                "share_prompt needs pairs with a prompt. Turn it off for these examples.", "COLL-18"
            )
        if self.padding_free and len(form.sides) != 2:
            raise InputError("padding_free needs pairs. Turn it off for unpaired examples.", "COLL-17")

    def check_vision(self) -> None:
        """VIS-1."""
        if self.max_length is not None and self.truncation_mode == "keep_end":
            raise OptionError(
                "truncation_mode='keep_end' would cut off the images, which sit in the prompt. "
                "Use 'keep_start', or max_length=None.",
                "VIS-1",
            )


def read_extra_columns(columns: ExtraColumns) -> dict[str, int | float]:
    """Each further column's padding. A bare name is padded with the integer 0."""
    if isinstance(columns, str) or not isinstance(columns, Iterable):
        raise OptionError(
            f"extra_columns={columns!r} is not allowed. Use a list of names, or a dict.", "TRUNC-4"
        )
    padding: dict[str, int | float] = dict.fromkeys(columns, 0)
    if isinstance(columns, Mapping):
        padding.update(columns)
    for name, value in padding.items():
        if not isinstance(name, str) or name in _TAKEN:
            raise OptionError(f"{name!r} cannot be an extra column. Give the column another name.", "TRUNC-4")
        if not isinstance(value, float):
            padding[name] = check_integer(f"extra_columns[{name!r}]", value, "TRUNC-4", low=-MAX_INT64)
    return padding


@dataclass(frozen=True)
class PreferenceForm:
    """One of the forms of COLL-10 and COLL-11.

    Attributes:
        prompt: Whether there is a prompt, and so a ``completion_mask``.
        sides: What comes before ``_ids`` in the name of each completion.
        numbers: The keys with one number for each example that are passed on.
    """

    prompt: bool
    sides: tuple[str, ...]
    numbers: tuple[str, ...]


PAIRED = PreferenceForm(True, ("chosen", "rejected"), ("ref_chosen_logps", "ref_rejected_logps", "margin"))
REWARD = PreferenceForm(False, PAIRED.sides, PAIRED.numbers)
UNPAIRED = PreferenceForm(True, ("completion",), ("label", "ref_logps", "ref_KL_logps"))
MISMATCHED = PreferenceForm(True, ("KL_completion",), ())


def preference_keys(options: CollatorOptions) -> list[str]:
    """Every key that a preference collator reads."""
    parts = ("prompt", *PAIRED.sides, *UNPAIRED.sides, *MISMATCHED.sides)
    lists = [f"{part}_{column}" for part in parts for column in ("ids", *options.extra_columns)]
    return [*lists, *PAIRED.numbers, *UNPAIRED.numbers, "image_spans"]


def preference_form(keys: Collection[str]) -> PreferenceForm:
    """The form of examples with these keys."""
    if "chosen_ids" in keys or "completion_ids" not in keys:
        form, needed = PAIRED if "prompt_ids" in keys else REWARD, ["chosen_ids", "rejected_ids"]
    else:
        form, needed = UNPAIRED, ["prompt_ids", "label"]
    for name in needed:
        if name not in keys:
            raise faults.missing_column(name, keys, "COLL-14")
    return form


def is_sound(column: str, value: object, padding: int | float | None = None) -> bool:
    """COLL-14: whether a kept value is allowed. `padding` is given for an extra column."""
    if isinstance(padding, float) and hasattr(value, "__float__"):
        return True
    try:
        number = operator.index(value)  # type: ignore[arg-type]
    except TypeError:
        return False
    if column in (*TARGET_MASKS, "attention_mask"):
        return number in (0, 1)
    least = 0 if padding is None else -MAX_INT64 - 1
    return least <= number <= MAX_INT64 or (column == "labels" and number == IGNORE)


def unsound(
    example: int, column: str, position: int, value: object, padding: int | float | None
) -> InputError:
    """The error for a value that `is_sound` refuses."""
    if value is None:
        return faults.null_token(example, column, position, "COLL-14")
    if column in (*TARGET_MASKS, "attention_mask"):
        fix = "A mask holds the integers 0 and 1."
    elif padding is not None:
        fix = f"The column holds 64-bit integers, or floats if you pass extra_columns={{{column!r}: 0.0}}."
    else:
        fix = f"A token id is an integer of 0 or more{', and a label may be -100' if column == 'labels' else ''}."
    return InputError(
        f"example {example} has {value!r} at position {position} of {column!r}. {fix}", "COLL-14"
    )
