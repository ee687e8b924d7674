"""The options of packing, and of the sampler of packed rows. Their names are in stored states: see STEP-3."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from batchspec.spec.errors import InputError, OptionError
from batchspec.spec.options.checks import (
    MAX_LENGTH_LIMIT,
    check_choice,
    check_flag,
    check_integer,
    check_multiple,
)
from batchspec.spec.options.shards import check_shard_window, not_with_windows
from batchspec.spec.results import Ledger
from batchspec.spec.strategies import STRATEGIES

TruncationMode = Literal["keep_start", "keep_end"]
TRUNCATION_MODES: tuple[str, ...] = get_args(TruncationMode)

Overlong = Literal["cut", "drop", "error"]
OVERLONG_POLICIES: tuple[str, ...] = get_args(Overlong)

_IMAGE_TABLE = 2**28  # Planning under max_images keeps an entry for each count of images and each length.


@dataclass
class PackingOptions:
    """The checked options of ``plan_packing``."""

    max_length: int
    strategy: str = "bfd"
    truncation_mode: str = "keep_start"
    window: int | None = None
    segment_multiple: int | None = None
    max_images: int | None = None
    overlong: str = "cut"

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
        self._check_overlong()

    def _check_overlong(self) -> None:
        if check_choice("overlong", self.overlong, OVERLONG_POLICIES, "PACK-18") == "cut":
            return
        if not self.truncates:
            raise OptionError(
                f"overlong={self.overlong!r} does not go with strategy={self.strategy!r}, which divides long "
                "documents and keeps every token. Use strategy='bfd', or leave overlong out.",
                "PACK-18",
            )
        if self.truncation_mode == "keep_end":
            raise OptionError(
                f"overlong={self.overlong!r} cuts nothing, so truncation_mode='keep_end' would have no effect. "
                "Leave one of them out.",
                "PACK-18",
            )

    def check_images(self, images: Collection[int] | None, documents: int) -> None:
        """PACK-17: refuse counts of images that cannot be packed."""
        if images is None:
            if self.max_images is not None:
                raise OptionError("max_images needs images: the number in each document.", "PACK-17")
            return
        ignores_the_limit = self.max_images is not None and not STRATEGIES[self.strategy].limits_images
        if ignores_the_limit or not self.truncates:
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
        return STRATEGIES[self.strategy].truncates

    @property
    def keeps_boundaries(self) -> bool:
        """Whether packed data records ``seq_lengths`` without being asked."""
        return STRATEGIES[self.strategy].keeps_boundaries


def named_cut(strategy: str | None, truncation_mode: str | None, overlong: str | None) -> dict[str, Any]:
    """Those of the options for long documents that the user named, as keywords of `PackingOptions`."""
    given = {"strategy": strategy, "truncation_mode": truncation_mode, "overlong": overlong}
    return {name: value for name, value in given.items() if value is not None}


def check_cut(ledger: Ledger, max_length: int, named: Collection[str], as_flags: bool = False) -> None:
    """STEP-10: refuse a cut of more than a tenth of the tokens, unless `named_cut` found an option."""
    cut = ledger.dropped.get("truncated", 0)
    if named or 10 * cut <= ledger.tokens_in:
        return

    def option(name: str, value: object) -> str:
        return f"--{name.replace('_', '-')} {value}" if as_flags else f"{name}={value!r}"

    raise OptionError(
        f"{option('max_length', max_length)} would cut {cut:,} of {ledger.tokens_in:,} tokens "
        f"({cut / ledger.tokens_in:.0%}), from {ledger.documents_cut:,} of {ledger.documents_in:,} documents. "
        f"Raise it, or choose: {option('strategy', 'bfd_split')} keeps every token of plain text in several rows, "
        f"{option('overlong', 'drop')} leaves long documents out, {option('overlong', 'cut')} keeps their start, and "
        f"{option('truncation_mode', 'keep_end')} keeps their end. Chats can also be read with "
        f"{option('cut_turns', 'split')}, which cuts between turns.",
        "STEP-10",
    )


@dataclass(kw_only=True)
class PackedOptions(PackingOptions):
    """The checked options that decide the global steps. The defaults are frozen: see STEP-3."""

    rows_per_step: int
    evaluation: bool = False
    balanced: bool = False
    shard_window: int | None = None
    seed: int = 0
    drop_last: bool = field(default=False, compare=False)  # No other step depends on it: see STEP-9.

    def __post_init__(self) -> None:
        super().__post_init__()
        self.rows_per_step = check_integer("rows_per_step", self.rows_per_step, "STEP-5")
        check_flag("evaluation", self.evaluation, "STEP-7")
        self.shard_window = check_shard_window(self.shard_window)
        if check_flag("balanced", self.balanced, "STEP-8") and self.shard_window is not None:
            raise not_with_windows("balanced", "which sorts the rows of all the shards")
        if check_flag("drop_last", self.drop_last, "STEP-9") and self.evaluation:
            raise OptionError(
                "evaluation serves every row, so it takes no drop_last. Leave one out.", "STEP-7"
            )
        self.seed = check_integer("seed", self.seed, "RAND-1", low=0, high=2**64 - 1)
