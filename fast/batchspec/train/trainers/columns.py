"""A trainer's data sets, and what becomes of each of their columns."""

import copy
import inspect
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeAlias, cast

import numpy as np
import torch
from transformers import Trainer

from batchspec.fast import TokenStore
from batchspec.fast.collation.collator import Collator
from batchspec.fast.core.arrow import is_in_arrow, visible_columns
from batchspec.fast.datasets.windows import is_datasets_stream, read_windows
from batchspec.fast.vision.collators import VisionCollator
from batchspec.spec import InputError, faults
from batchspec.spec.columns import TARGET_MASKS, refuse_masks_in_examples
from batchspec.spec.options.checks import as_python
from batchspec.spec.shapes import Example, Indexed
from batchspec.spec.streams import WINDOW
from batchspec.train.model.finding import find_model
from batchspec.train.trainers.takeover import PAIR_TRAINERS, is_a

TrainerData: TypeAlias = "Indexed | Iterable[Example]"
"""A ``datasets`` data set or stream, a torch data set, a store or a list."""

SOURCE = "source"
"""The column that names each example's source in a mixture."""

IMAGE_COLUMNS = ("image", "images")
SAMPLE = 16
"""How many examples are looked at, where a whole data set cannot be."""

_WEIGHT_NAMES = ("weight", "sample_weight", "loss_weight")
_CANNOT_BE_LEFT_OUT = {
    "shift_labels": "Give labels, which are not shifted",
    "pixel_values": "Give images and text, with a vision collator",
    "inputs_embeds": "Give input_ids",
    **dict.fromkeys(IMAGE_COLUMNS, "Use a vision collator, or give the trainer the model's processor"),
}


def is_stream(dataset: TrainerData) -> bool:
    return isinstance(dataset, torch.utils.data.IterableDataset) or not hasattr(dataset, "__len__")


def first_examples(dataset: TrainerData, count: int) -> list[Example]:
    """Copies of the first few. Of a stream that might not start again, none."""
    if not is_stream(dataset):
        indexed = cast(Indexed, dataset)
        return [copy.deepcopy(indexed[index]) for index in range(min(count, len(indexed)))]
    if is_datasets_stream(dataset):
        return list(islice(cast(Iterable[Example], dataset), count))
    return []


def columns_of(dataset: TrainerData) -> list[str]:
    """The keys of the examples that a data set gives, as far as they can be told without using one up."""
    if isinstance(dataset, TokenStore):
        return list(dataset.present_columns())
    if is_in_arrow(dataset):
        return visible_columns(dataset)
    return list(dict.fromkeys(key for example in first_examples(dataset, 100) for key in example))


def has_images(columns: Collection[str]) -> bool:
    """Whether a processor has yet to turn these examples into tokens and pixels."""
    return any(name in columns for name in IMAGE_COLUMNS) and "input_ids" not in columns


def training_sets(trainer: Trainer) -> list[TrainerData]:
    return _listed(trainer.train_dataset)


def evaluation_sets(trainer: Trainer) -> list[TrainerData]:
    return _listed(trainer.eval_dataset)


def all_sets(trainer: Trainer) -> list[TrainerData]:
    return training_sets(trainer) + evaluation_sets(trainer)


def _listed(given: "TrainerData | Mapping[str, TrainerData] | None") -> list[TrainerData]:
    if given is None:
        return []
    return list(given.values()) if isinstance(given, Mapping) else [given]


def spent_masks(trainer: Trainer, columns: Collection[str]) -> list[str]:
    """The masks that an SFTTrainer would not apply: it has built its labels, or was told to ignore one."""
    if not is_a(trainer, "SFTTrainer"):
        return []
    if "labels" in columns:
        return [name for name in TARGET_MASKS if name in columns]
    if trainer.args.completion_only_loss is False and "completion_mask" in columns:
        return ["completion_mask"]
    return []


def without_spent_masks(trainer: Trainer, dataset: TrainerData) -> TrainerData:
    """An SFTTrainer takes only data sets and streams of ``datasets``."""
    if not hasattr(dataset, "remove_columns"):
        return dataset
    spent = spent_masks(trainer, getattr(dataset, "column_names", None) or columns_of(dataset))
    return dataset.remove_columns(spent) if spent else dataset


@dataclass(frozen=True)
class ColumnJudge:
    """Refuses the columns whose loss would change what is trained. It holds no trainer, so it can go to a worker.

    Attributes:
        collator: What reads the columns.
        model_inputs: The columns that the trainer would have given to the model.
        label_names: The columns that the trainer wants as labels.
    """

    collator: Collator | VisionCollator
    model_inputs: Collection[str]
    label_names: Collection[str]

    def check(self, dataset: TrainerData) -> None:
        """Masks are looked for in a whole table, and all else in the first examples."""
        read = self.collator.columns_read()
        if is_in_arrow(dataset) or isinstance(dataset, TokenStore):
            store = dataset if isinstance(dataset, TokenStore) else TokenStore.from_arrow(dataset)
            store.refuse_unknown_masks(read)
        examples = first_examples(dataset, SAMPLE)
        refuse_masks_in_examples(examples, read)
        for example in examples:
            for name, value in example.items():
                if name not in read and value is not None:
                    self._check_left_out(name, value)

    def _check_left_out(self, name: str, value: Any) -> None:
        advice = _CANNOT_BE_LEFT_OUT.get(name)
        if name in self.label_names:
            advice = "label_names asks for it. Name it in the collator's extra_columns, or leave it out of label_names"
        elif isinstance(self.collator, VisionCollator) and _holds_pictures(value):
            advice = "The model would train without its pictures. Rename it to 'images'"
        elif name in _WEIGHT_NAMES and isinstance(as_python(value), int | float) and value != 1:
            advice = "To weigh each example's loss by it, rename it to 'example_weight'. Otherwise remove it"
        elif name == "position_ids":
            if as_python(value) != list(range(len(value))):
                advice = (
                    "Positions count from 0 in each document. If a row holds several, give their seq_lengths"
                )
        elif advice is None and name in self.model_inputs and np.any(as_python(value)):
            advice = "The model takes it. Name it in the extra_columns of an SFTCollator, or remove it"
        if advice is not None:
            raise InputError(f"the column {name!r} would be lost. {advice}.", "COLL-14")


def _holds_pictures(value: object) -> bool:
    return any(hasattr(item, "getpixel") for item in (value if isinstance(value, list) else [value]))


def column_judge(trainer: Trainer, collator: Collator | VisionCollator) -> ColumnJudge:
    model_inputs: Collection[str] = ()
    if not is_a(trainer, "SFTTrainer", *PAIR_TRAINERS):  # Their collators pass on only what they know.
        model_inputs = set(inspect.signature(find_model(trainer.model).forward).parameters)
    return ColumnJudge(collator, model_inputs, trainer.args.label_names or ())


class JudgedStream(torch.utils.data.IterableDataset):  # type: ignore[misc]
    """A stream whose columns are judged at its first example, since they could not be seen at the call."""

    def __init__(self, stream: Iterable[Example], judge: ColumnJudge) -> None:
        self._stream, self._judge = stream, judge

    def __iter__(self) -> Iterator[Example]:
        for number, example in enumerate(self._stream):
            if number == 0:
                self._judge.check([example])
            yield example

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self._stream, "set_epoch"):
            self._stream.set_epoch(epoch)


def require_length(dataset: TrainerData) -> Indexed:
    if is_stream(dataset):
        raise InputError(
            "mixtures, images and Dataset Decomposition need every length first, so they take no stream. Pass a data "
            "set with a length."
        )
    return cast(Indexed, dataset)


def store_of(trainer: Trainer, dataset: TrainerData) -> TokenStore:
    """A trainer's data set as a store of documents. A stream, as for evaluation, is read to its end."""
    data = without_spent_masks(trainer, dataset)
    if isinstance(data, TokenStore):
        store = data
    elif is_in_arrow(data):
        store = TokenStore.from_arrow(data)
    elif is_stream(data):
        store = TokenStore.concatenate(list(read_windows(data, WINDOW, 0)) or [TokenStore.from_examples([])])
    else:
        indexed = cast(Indexed, data)
        store = TokenStore.from_examples(indexed[index] for index in range(len(indexed)))
    keys = store.present_columns()
    if "seq_lengths" in keys:
        raise faults.already_packed()
    if "input_ids" not in keys:
        raise not_tokenized(columns_of(dataset))
    return store


def not_tokenized(columns: Collection[str]) -> InputError:
    missing = faults.missing_column("input_ids", columns, "")
    return InputError(f"{missing} To tokenize text, use batchspec.data.tokenize.")


def longest_example(datasets: Iterable[TrainerData]) -> int | None:
    """The most tokens in any example, if that can be told without reading the data sets through."""
    longest = 1
    for dataset in datasets:
        if is_in_arrow(dataset) and "input_ids" in columns_of(dataset):
            dataset = TokenStore.from_arrow(dataset)
        if not isinstance(dataset, TokenStore):
            return None
        longest = max(longest, int(dataset.lengths.max(initial=0)))
    return longest
