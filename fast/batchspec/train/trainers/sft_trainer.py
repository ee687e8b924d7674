"""TRL's ``SFTTrainer``, with batchspec's batches."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import trl

from batchspec.fast import SFTCollator, VisionSFTCollator
from batchspec.fast.feed.screening import only_dropped
from batchspec.spec import InputError, Ledger, OptionError
from batchspec.spec.options.collation import Policy
from batchspec.spec.streams import WINDOW
from batchspec.train.trainers.chats import holds_chats, tokenize_chats
from batchspec.train.trainers.collators import find_pad_token
from batchspec.train.trainers.columns import (
    columns_of,
    first_examples,
    has_images,
    is_stream,
    without_spent_masks,
)
from batchspec.train.trainers.overrides.attaching import attach
from batchspec.train.trainers.settings import APPLIED_BY_OUR_TRAINER
from batchspec.train.trainers.takeover import Takeover
from batchspec.train.trainers.use_collator import set_up_collator
from batchspec.train.trainers.use_packing import use_packing
from batchspec.train.upstream.trl import OpenPreparation

_KEYWORDS = list(inspect.signature(use_packing).parameters)[2:]
_WITHOUT_PACKING = (
    "truncation_mode",
    "untrainable",
    "eval_packing",
    "pad_token_id",
    "attention",
    "weighting",
)


class SFTTrainer(OpenPreparation, trl.SFTTrainer):  # type: ignore[misc]
    """TRL's ``SFTTrainer``, with batchspec's batches. Changing the import is the whole change.

    It applies the configuration's ``max_length``, ``packing``, ``packing_strategy``, ``eval_packing``,
    ``padding_free`` and ``truncation_mode`` itself, and logs what they cut. Setting one of them chooses the cut.
    Chats go through batchspec's reader, so ``assistant_only_loss`` works under any template, and every answer's
    reasoning is trained on.

    Args:
        model: As in TRL, like every other argument of TRL's.
        args: An unchanged ``SFTConfig``.
        **options: Beside TRL's keywords, those of `use_packing`. Without ``packing=True`` there are no rows to plan,
            so ``strategy``, ``overlong``, ``balanced``, ``weights``, ``max_passes``, ``skip``, ``window``, ``share``
            and ``fixed_shape`` are refused.
    """

    data_collator: Any
    train_dataset: Any

    def __init__(self, model: Any, args: Any = None, *arguments: Any, **options: Any) -> None:
        self.check_preparation()
        ours = {name: options.pop(name) for name in _KEYWORDS if name in options}
        self._answers_only = getattr(args, "assistant_only_loss", False)
        with _set_aside(args, APPLIED_BY_OUR_TRAINER | {"assistant_only_loss": False}):
            super().__init__(model, args, *arguments, **options)
        with _set_aside(self.args, APPLIED_BY_OUR_TRAINER) as configured:
            ours.setdefault("eval_packing", configured["eval_packing"])
            has_own_collator = options.get("data_collator", next(iter(arguments), None)) is not None
            self._take_over(configured, ours, has_own_collator)

    def prepare_dataset(self, dataset: Any, processor: Any, args: Any, formatting: Any, name: str) -> Any:
        if formatting is None and holds_chats(dataset):
            return tokenize_chats(
                dataset, getattr(processor, "tokenizer", processor), args, self._answers_only
            )
        if self._answers_only and not {"labels", "assistant_masks"} & set(columns_of(dataset)):
            raise InputError(
                "assistant_only_loss needs chats, and no formatting_func or transform. Turn one of them off.",
                "COLL-2",
            )
        with _set_aside(args, {"max_length": None}):
            return super().prepare_dataset(dataset, processor, args, formatting, name)

    def _take_over(
        self, configured: Mapping[str, Any], options: dict[str, Any], has_own_collator: bool
    ) -> None:
        max_length, columns = configured["max_length"], columns_of(self.train_dataset)
        packs = configured["packing"] and "seq_lengths" not in columns
        collator: SFTCollator | VisionSFTCollator
        if not has_images(columns):
            pad_token_id = find_pad_token(self, options.get("pad_token_id"))
            collator = SFTCollator(pad_token_id, padding_free=configured["padding_free"])
        elif configured["padding_free"] and not packs:
            raise OptionError(
                "examples with images cannot be padding_free. Set packing=True instead.", "VIS-6"
            )
        else:
            collator = VisionSFTCollator(self.processing_class, assistant_only_loss=self._answers_only)
        if not has_own_collator:
            self.data_collator = (
                collator  # The calls then compare no batches with those of a collator that is gone.
            )

        if not packs:
            self._use_collator(collator, max_length, options)
            return
        if max_length is None:
            raise OptionError("packing=True needs a max_length. Set one in the SFTConfig.", "PACK-11")
        if options.get("overlong") is None:
            options["overlong"] = "cut"  # packing=True has chosen the cut.
        use_packing(self, max_length, **options)

    def _use_collator(
        self, collator: SFTCollator | VisionSFTCollator, max_length: int | None, options: Mapping[str, Any]
    ) -> None:
        if unusable := [
            name for name in options if name not in _WITHOUT_PACKING and options[name] is not None
        ]:
            raise OptionError(f"{' and '.join(unusable)} can apply only to packed rows. Set packing=True.")
        takeover = Takeover(self, "use_collator")
        mode = options.get("truncation_mode") or self.args.truncation_mode
        collator = collator.with_options(
            max_length=max_length, truncation_mode=mode, weighting=options.get("weighting")
        )
        screened = Ledger()
        if isinstance(collator, SFTCollator) and max_length is not None:
            # The default is one object, and a 1024 that the user wrote is another.
            is_chosen = max_length is not type(self.args).max_length or mode != "keep_start"
            screened = self._screen(collator, options.get("untrainable", "drop"), is_chosen)
        if self._repeats_prefixes():
            takeover.notice(
                "The template gives some chats a document for each answer, and each is computed whole. With "
                "packing=True, what they share is computed once."
            )
        setup = set_up_collator(takeover, collator, options["eval_packing"], options.get("attention", "auto"))
        setup.screened = screened
        attach(takeover, setup)

    def _repeats_prefixes(self) -> bool:
        if is_stream(self.train_dataset) or "prefix_group" not in columns_of(self.train_dataset):
            return False
        return len(self.train_dataset.unique("prefix_group")) < len(self.train_dataset)

    def _screen(self, collator: SFTCollator, untrainable: Policy, is_chosen: bool) -> Ledger:
        """As TRL does, leave out the examples that the cut leaves with no target. Returns their counts."""
        examples = without_spent_masks(self, self.train_dataset)
        is_streamed = is_stream(examples)
        if is_streamed:
            examples = first_examples(examples, WINDOW)
        kept, ledger = collator.screen(examples, untrainable=untrainable)
        lost = ledger.tokens_in - ledger.tokens_out
        if not is_chosen and 10 * lost > ledger.tokens_in:
            limit = collator.options.max_length
            raise OptionError(
                f"the SFTConfig's default max_length would lose {lost:,} of {ledger.tokens_in:,} tokens. Choose one "
                f"there: a higher max_length, None for no limit, or max_length={limit} for this cut.",
                "STEP-10",
            )
        if is_streamed:
            return Ledger()
        self.train_dataset = kept
        return only_dropped(ledger, len(examples) - len(kept))  # type: ignore[arg-type]


@contextmanager
def _set_aside(args: object, neutral: Mapping[str, object]) -> Iterator[dict[str, Any]]:
    """Give some settings of an ``SFTConfig`` other values for a while. Yields the user's own."""
    own = {name: getattr(args, name) for name in neutral} if isinstance(args, trl.SFTConfig) else {}
    for name in own:
        setattr(args, name, neutral[name])
    try:
        yield own
    finally:
        for name, value in own.items():
            setattr(args, name, value)
