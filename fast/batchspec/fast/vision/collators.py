"""Collators for examples with images. They tokenize with a processor, and leave the rest to the text collators."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np

from batchspec.fast.chats.spellings.layouts import KEYS
from batchspec.fast.collation.composer import Draft, Judge
from batchspec.fast.collation.preference import PreferenceComposer
from batchspec.fast.collation.render import renderer_of
from batchspec.fast.collation.screening import check_screen, screen
from batchspec.fast.collation.sft import SFTComposer
from batchspec.fast.core.rows import Rows, are_pieces, check_pieces, read_rows, sound_rows
from batchspec.fast.kernels import Array, Ints
from batchspec.fast.kernels.layout import NEEDED
from batchspec.fast.storage.examples import Examples
from batchspec.fast.vision.packing import adapt, refuse_unless_right_as_loaded, require_config
from batchspec.fast.vision.processing import TOKEN_TYPES, Processing, TokenColumns
from batchspec.spec import InputError, Ledger, faults
from batchspec.spec.columns import IGNORE
from batchspec.spec.options.checks import check_flag
from batchspec.spec.options.collation import CollatorOptions, Policy, read_extra_columns
from batchspec.spec.options.packing import TruncationMode
from batchspec.spec.preferences import PAIRED
from batchspec.spec.results import AnyRows
from batchspec.spec.shapes import Batch, Example, Indexed

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, ProcessorMixin

_ALWAYS_READ = ("image", "images", *KEYS)
Raw = Sequence[tuple[int, Example]]


@contextmanager
def _reading(index: int) -> Iterator[None]:
    """Pillow's errors do not say which example they are about."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f"an image of example {index} cannot be read: {error}. Mend the file or its path, or leave it out.",
            "VIS-5",
        ) from error


class VisionCollator(ABC):
    """The base of the vision collators. `composer` has every kind of token type as an extra column."""

    def __init__(self, processing: Processing, judge: Judge) -> None:
        judge.composer.options.check_vision()
        self.processing, self._composer, self._judge = processing, judge.composer, judge

    @abstractmethod
    def _tokenize(self, examples: Raw) -> tuple[list[TokenColumns], dict[str, Array], list[str]]:
        """Examples for the text collator, the image tensors, and the token types that the processor gave."""

    @property
    def ledger(self) -> Ledger:
        """The counts of every batch so far, those made in DataLoader workers included."""
        return self._judge.ledger

    @property
    def options(self) -> CollatorOptions:
        """A copy of the checked options that bear on the tokens."""
        return replace(self._composer.options)

    def with_options(self, *, share_ledger: bool = False, **changes: object) -> Self:
        """A collator like this one, with some of those options changed. Its ledger is empty, or else this one's."""
        twin = copy.copy(self)
        VisionCollator.__init__(twin, self.processing, self._judge.with_options(share_ledger, changes))
        return twin

    @abstractmethod
    def columns_read(self) -> Sequence[str]:
        """The keys of an example that bear on the batch."""

    def __call__(self, examples: Iterable[Example]) -> Batch:
        """Make the batch of these examples."""
        listed = list(examples)
        if not listed:
            raise faults.empty_batch()
        source, draft = self._draft(list(enumerate(listed)))
        return self._judge.accept(source, np.arange(len(listed)), draft)

    def screen(self, data: Indexed, *, untrainable: Policy = "drop") -> tuple[Indexed, Ledger]:
        """Drop the examples that would lose part of an image, or every target: see `SFTCollator.screen`.

        It runs the processor on one example at a time, and keeps no pixels.
        """
        check_screen(data, untrainable)

        def verdicts() -> Iterator[Ints]:
            for index in range(len(data)):
                with _reading(index):
                    _, draft = self._draft([(index, data[index])])
                yield draft.layout.verdicts

        return screen(data, verdicts(), untrainable)

    def _draft(self, examples: Raw, rows: Rows | None = None) -> tuple[Examples, Draft]:
        for index, example in examples:
            if not isinstance(example, Mapping):
                raise faults.not_an_example(index, example)
        tokenized, images, types = self._tokenize(examples)
        source = Examples(tokenized)
        if rows is None:
            batch, layout = self._composer.compose(source, np.arange(len(tokenized)), flat=False)
        else:
            renumbered = sound_rows(rows.offsets, np.arange(len(rows.documents)), rows.starts, rows.lengths)
            batch, layout = self._composer.compose_rows(source, renumbered)
        batch = {key: value for key, value in batch.items() if key in types or key not in TOKEN_TYPES}
        return source, Draft(images | batch, layout)


@dataclass(frozen=True)
class MeasuredExamples:
    """A data set of examples with images, and their sizes. It is a data set for a ``DataLoader``.

    Attributes:
        data: The examples.
        lengths: Each one's tokens.
        images: Each one's number of images.
    """

    data: Indexed
    lengths: Ints
    images: Ints

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Example:
        return self.data[index]

    def __getitems__(self, batch: Sequence[Any]) -> "_Picked | list[Example]":
        return _Picked(self, batch) if are_pieces(batch) else [self.data[index] for index in batch]


@dataclass(frozen=True)
class _Picked:
    data: MeasuredExamples
    rows: AnyRows


def _types(example: Example, name: str, after: int = 0) -> Array:
    """A kind of token type, with zeros for `after` more tokens of text. All zeros if the processor has none."""
    return np.pad(example.get(name, np.zeros_like(example["input_ids"])), (0, after))


class VisionSFTCollator(VisionCollator):
    """Makes batches from examples with none, one or several images. It never emits part of an image.

    An example has ``images`` (or one ``image``), and one of: ``text``; ``messages``; or ``prompt`` and
    ``completion``, as text or as messages. Chats are read as `data.tokenize` reads them. Text holds the processor's
    image token once for each image. An ``example_weight`` gives ``loss_weights``. Arguments not listed here are as
    in `SFTCollator`.

    Args:
        processor: A transformers processor.
        truncation_mode: With a `max_length`, only ``"keep_start"``.
        completion_only_loss: Of a prompt and a completion, train on the completion alone.
        config: The model's configuration, to pack for it as it is loaded: see `measure`. That serves Llava, SmolVLM,
            Gemma3 and Qwen2-VL. `train.pack_images` serves any model that passes its check.
        assistant_only_loss: Of ``messages``, train on the answers alone.
    """

    def __init__(
        self,
        processor: "ProcessorMixin",
        *,
        max_length: int | None = None,
        truncation_mode: TruncationMode = "keep_start",
        pad_to_multiple_of: int | None = None,
        untrainable: Policy = "keep",
        completion_only_loss: bool = True,
        assistant_only_loss: bool = True,
        config: "PreTrainedConfig | None" = None,
        return_tensors: str = "pt",
    ) -> None:
        processing = Processing(processor)
        options = CollatorOptions(
            pad_token_id=processor.tokenizer.pad_token_id,
            max_length=max_length,
            truncation_mode=truncation_mode,
            pad_to_multiple_of=pad_to_multiple_of,
            untrainable=untrainable,
            extra_columns=read_extra_columns(TOKEN_TYPES),
            return_tensors=return_tensors,
        )
        super().__init__(processing, Judge(SFTComposer(options)))
        self._completion_only_loss = check_flag("completion_only_loss", completion_only_loss, "COLL-2")
        self._assistant_only_loss = check_flag("assistant_only_loss", assistant_only_loss, "COLL-2")
        self._config = config
        if config is not None:
            refuse_unless_right_as_loaded(config)

    def __call__(self, examples: Iterable[Example]) -> Batch:
        """Make the batch of these examples."""
        return (
            self.gather_rows(examples.data, examples.rows)
            if isinstance(examples, _Picked)
            else super().__call__(examples)
        )

    def columns_read(self) -> Sequence[str]:
        return (*_ALWAYS_READ, "example_weight")

    def with_targets(
        self,
        *,
        completion_only_loss: bool | None,
        assistant_only_loss: bool | None,
        chat_template: str | None,
    ) -> Self:
        """A collator like this one, which shares its ledger. None leaves a setting as it is."""
        twin = copy.copy(self)
        twin._set_targets(completion_only_loss, assistant_only_loss, chat_template)  # noqa: SLF001
        return twin

    def _set_targets(
        self, completion_only_loss: bool | None, assistant_only_loss: bool | None, chat_template: str | None
    ) -> None:
        if completion_only_loss is not None:
            self._completion_only_loss = completion_only_loss
        if assistant_only_loss is not None:
            self._assistant_only_loss = assistant_only_loss
        if chat_template is not None:
            self.processing = Processing(self.processing.processor, chat_template)

    def packing_for(self, config: "PreTrainedConfig") -> Self:
        """A collator like this one, as if it had been given `config`."""
        refuse_unless_right_as_loaded(config)
        return pending_check(self, config)

    def measure(self, data: Indexed) -> "MeasuredExamples":
        """Run the processor over a data set once, for packing. It keeps no pixels.

        Plan from the result's ``lengths`` and ``images``, and give it to `gather_rows` or to a ``DataLoader``.
        """
        check_screen(data, "keep")
        require_config(self._config)
        counts = np.zeros((2, len(data)), np.int64)
        for index in range(len(data)):
            with _reading(index):
                [tokens] = self._tokenize([(index, data[index])])[0]
            counts[:, index] = len(tokens["input_ids"]), tokens["image_count"]
        return MeasuredExamples(data, *counts)

    def gather_rows(self, data: "MeasuredExamples", rows: AnyRows) -> Batch:
        """Make a packed batch of measured examples, in which each gets the logits that it has alone."""
        config, rows = require_config(self._config), read_rows(rows)
        if not isinstance(data, MeasuredExamples):
            raise InputError("gather_rows takes the result of collator.measure(dataset).", "VIS-6")
        if not len(rows):
            raise faults.empty_batch()
        check_pieces(rows, data.lengths)
        if not len(rows.documents):
            return self._filler(data, len(rows))
        source, (batch, layout) = self._draft(
            [(index, data[index]) for index in rows.documents.tolist()], rows
        )
        if not layout.verdicts[NEEDED].any():  # Otherwise the batch is refused next.
            adapt(batch, rows, config)
        return self._judge.accept(source, rows.documents, Draft(batch, layout))

    def _filler(self, data: "MeasuredExamples", count: int) -> Batch:
        """A batch of `count` empty rows. It borrows the shortest example with a picture, as no target and uncounted.

        Every rank must run the vision tower, or the others would wait for its gradients.
        """
        index = int(np.lexsort((data.lengths, data.images == 0))[0])
        length = min(int(data.lengths[index]), self._composer.max_length)
        rows = read_rows([[(index, 0, length)]] + [[]] * (count - 1))
        source, (batch, layout) = self._draft([(index, data[index])], rows)
        if layout.verdicts[NEEDED].any():
            raise faults.image_cut(index, layout.verdicts[NEEDED, 0])
        adapt(batch, rows, self._config)
        batch["labels"][:] = IGNORE
        if "loss_weights" in batch:
            batch["loss_weights"][:] = 0
        return self._composer.finish(
            renderer_of(source).deliver(batch, self._composer.options.return_tensors)
        )

    def _tokenize(self, examples: Raw) -> tuple[list[TokenColumns], dict[str, Array], list[str]]:
        rendered = [
            self.processing.render(
                index, example, "document", self._assistant_only_loss, self._completion_only_loss
            )
            for index, example in examples
        ]
        tokenized, images = self.processing.process(rendered)
        types = [name for name in TOKEN_TYPES if name in tokenized[0]]
        for example, text, (_, raw) in zip(tokenized, rendered, examples):
            completion = self.processing.encode("".join(text.completions))
            targets = self.processing.targets(text, example["input_ids"])
            if text.completions and self._completion_only_loss:
                targets[:] = 0
            example |= {name: _types(example, name, len(completion)) for name in TOKEN_TYPES}
            example["input_ids"] = np.concatenate([example["input_ids"], completion])
            example |= {"image_count": len(text.pictures), "example_weight": raw.get("example_weight")}
            example["completion_mask"] = np.pad(targets, (0, len(completion)), constant_values=1)
            if self.processing.marks_suffix:
                example["token_type_ids"] = self._suffix(example)
        return tokenized, images, types

    def _suffix(self, example: TokenColumns) -> Array:
        """1 from the first target on. The tokens before it see each other, so no target may be among them."""
        is_target = (example["completion_mask"] != 0) & ~np.isin(
            example["input_ids"], self.processing.placeholders
        )
        suffix: Array = np.maximum.accumulate(is_target).astype(np.int64)
        return suffix


_Packing = TypeVar("_Packing", bound=VisionSFTCollator)


def pending_check(collator: _Packing, config: "PreTrainedConfig") -> _Packing:
    """A collator like this one, which packs for a model that the caller will check before it gets a batch."""
    twin = copy.copy(collator)
    twin._config = config  # noqa: SLF001
    return twin


class VisionPreferenceCollator(VisionCollator):
    """Makes preference batches from examples with none, one or several images.

    An example has ``images`` (or one ``image``), and ``prompt``, ``chosen`` and ``rejected`` as text or as
    messages. The image tensors appear twice, as the prompts do. The arguments are as in `VisionSFTCollator`.
    """

    def __init__(
        self,
        processor: "ProcessorMixin",
        *,
        max_length: int | None = None,
        truncation_mode: TruncationMode = "keep_start",
        pad_to_multiple_of: int | None = None,
        untrainable: Policy = "keep",
        return_tensors: str = "pt",
    ) -> None:
        processing = Processing(processor)
        options = CollatorOptions(
            pad_token_id=processor.tokenizer.pad_token_id,
            max_length=max_length,
            truncation_mode=truncation_mode,
            pad_to_multiple_of=pad_to_multiple_of,
            untrainable=untrainable,
            extra_columns=read_extra_columns(TOKEN_TYPES),
            return_tensors=return_tensors,
        )
        super().__init__(processing, Judge(PreferenceComposer(options)))

    def columns_read(self) -> Sequence[str]:
        return (*_ALWAYS_READ, *PAIRED.numbers)

    def _tokenize(self, examples: Raw) -> tuple[list[TokenColumns], dict[str, Array], list[str]]:
        rendered = [self.processing.render(index, example, "pair") for index, example in examples]
        prompts, images = self.processing.process(rendered)
        pairs = []
        for (_, example), text, prompt in zip(examples, rendered, prompts):
            pair = {key: example.get(key) for key in PAIRED.numbers}
            pair |= {"prompt_ids": prompt["input_ids"], "image_spans": prompt["image_spans"]}
            pair |= {f"prompt_{name}": _types(prompt, name) for name in TOKEN_TYPES}
            for side, completion in zip(PAIRED.sides, text.completions):
                pair[f"{side}_ids"] = ids = self.processing.encode(completion)
                pair |= {f"{side}_{name}": np.zeros_like(ids) for name in TOKEN_TYPES}
                if self.processing.marks_suffix:
                    pair[f"{side}_token_type_ids"] = np.ones_like(ids)
            pairs.append(pair)
        twice = {key: np.concatenate([value, value]) for key, value in images.items()}
        return pairs, twice, [name for name in TOKEN_TYPES if name in prompts[0]]
