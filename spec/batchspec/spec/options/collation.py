"""The options of the collators."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, get_args

from batchspec.spec.columns import SFT_COLUMNS, TARGET_MASKS, Column, extra_column
from batchspec.spec.errors import InputError, OptionError
from batchspec.spec.options.checks import (
    MAX_INT64,
    MAX_LENGTH_LIMIT,
    check_choice,
    check_flag,
    check_integer,
    check_multiple,
)
from batchspec.spec.options.packing import TRUNCATION_MODES
from batchspec.spec.preferences import PAIRED, PreferenceForm

LOWEST_FLOAT32 = -3.4028234663852886e38
Policy = Literal["keep", "drop", "error"]
POLICIES: tuple[str, ...] = get_args(Policy)
Weighting = Literal["token", "example"]
ExtraColumns = Mapping[str, int | float] | Iterable[str]

_BATCH_KEYS = {
    *("shift_labels", "position_ids", "seq_idx", "use_cache", "side_ids", "num_pairs", "loss_weights"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "cu_seq_lens_unpadded", "max_length_q", "max_length_k"),
}
_TAKEN = _BATCH_KEYS | (set(SFT_COLUMNS) - set(TARGET_MASKS))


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
    max_segments: int | None = None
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
        if self.max_segments is not None:
            self._check_fixed_shape()
        if self.weighting is not None:
            check_choice("weighting", self.weighting, get_args(Weighting), "COLL-19")
        if self.untrainable == "drop":
            raise OptionError(
                "a collator cannot drop examples: a batch could become empty and leave ranks uneven. "
                "Drop them before sampling, with collator.screen(dataset).",
                "TRUNC-9",
            )
        check_choice("untrainable", self.untrainable, ("keep", "error"), "TRUNC-8")
        check_choice("return_tensors", self.return_tensors, ("pt", "np"), "COLL-12")

    def _check_fixed_shape(self) -> None:
        if self.max_length is None or self.padding_free:
            raise OptionError(
                "batches of one fixed shape have padded rows of max_length. Set max_length, and not padding_free.",
                "COLL-23",
            )
        self.max_segments = check_integer("max_segments", self.max_segments, "COLL-23", high=MAX_LENGTH_LIMIT)

    def check_segments(self, segments: int, rows: int) -> None:
        """COLL-23. `segments` counts those of padding too."""
        if self.max_segments is not None and segments > rows * (self.max_segments + 1):
            raise InputError(
                f"a batch of {rows} rows has {segments} segments with its padding, and max_segments="
                f"{self.max_segments} leaves room for {rows * (self.max_segments + 1)}. Raise max_segments.",
                "COLL-23",
            )

    def check_trees(self) -> None:
        """COLL-23."""
        if self.max_segments is not None:
            raise OptionError("a batch of trees has no fixed shape. Pass share=False.", "COLL-23")

    @property
    def extras(self) -> list[Column]:
        """The descriptions of the extra columns."""
        return [extra_column(name, padding) for name, padding in self.extra_columns.items()]

    def check_width(self, width: int) -> None:
        """COLL-16."""
        if self.max_length is not None and width > self.max_length and not self.padding_free:
            raise InputError(
                f"with its segments padded, a row is {width} wide, past max_length={self.max_length}. "
                f"Pack with segment_multiple={self.segment_multiple} too.",
                "COLL-16",
            )

    def check_form(self, form: PreferenceForm) -> None:
        """COLL-17, COLL-18."""
        if self.share_prompt and form is not PAIRED:
            raise InputError(
                "share_prompt needs pairs with a prompt. Turn it off for these examples.", "COLL-18"
            )
        if self.padding_free and not form.paired:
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
