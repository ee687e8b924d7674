"""Giving a trainer the batches of a feed, or those of a collator over a stream."""

import copy
import math
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from torch.utils.data import DataLoader
from transformers import TrainerCallback, TrainerState, TrainingArguments

from batchspec.fast import Feed, StreamSampler
from batchspec.spec import OptionError
from batchspec.spec.sampler import skipped_past_the_end, steps_spanned
from batchspec.spec.shapes import Batch, Example
from batchspec.train.trainers.columns import JudgedStream, column_judge, is_stream
from batchspec.train.trainers.overrides.setup import TakenOver, loading_options
from batchspec.train.trainers.takeover import ranks_of, refuse_unequal_ranks
from batchspec.train.upstream.accelerate import onto_device, share_of_stream

# What a feed is built from. A later change to one of these would be ignored.
_FIXED_AT_THE_CALL = (
    *(
        "per_device_train_batch_size",
        "gradient_accumulation_steps",
        "seed",
        "data_seed",
        "dataloader_drop_last",
    ),
)


class _FeedIterator(Iterator[Batch]):
    """The micro-batches of a feed, up to the end of its epoch."""

    def __init__(self, feed: Feed) -> None:
        self.feed, self._batches = feed, chain.from_iterable(feed.uncounted_steps())

    def __next__(self) -> Batch:
        return next(self._batches)


class FeedLoader:
    """A feed in the shape of a ``DataLoader``. Each loop has a copy of it, so a look at the batches moves no run."""

    def __init__(self, feed: Feed) -> None:
        self.start, self.dataset = copy.copy(feed), feed.store

    def __len__(self) -> int:
        """The trainer takes one length for all epochs, so skipped steps count."""
        sampler = self.start.sampler
        steps = len(self.start) if isinstance(sampler, StreamSampler) else sampler.num_steps
        return steps * sampler.micro_batches

    def __iter__(self) -> Iterator[Batch]:
        return _FeedIterator(copy.copy(self.start))

    def set_epoch(self, epoch: int) -> None:
        self.start.set_epoch(epoch)


class StepCounter(TrainerCallback):  # type: ignore[misc]
    """Keeps the trainer's feed at the last step that the optimizer has taken, and takes the epoch from it."""

    def __init__(self, trainer: "BatchOverrides") -> None:
        self._trainer = trainer

    def on_step_end(self, args: object, state: TrainerState, control: object, **others: object) -> None:
        feed = self._trainer.batchspec_feed = copy.copy(self._trainer.batchspec_running)
        if feed is not None and not isinstance(feed.sampler, StreamSampler):
            state.epoch = feed.epoch + feed.next_step / feed.sampler.num_steps


class BatchOverrides(TakenOver):
    """The training loader."""

    batchspec_running: Feed | None = None  # It may be one step ahead of the optimizer.
    batchspec_fixed: dict[str, object]

    def fixed_values(self) -> dict[str, object]:
        names = [*_FIXED_AT_THE_CALL, "max_steps"] if self.batchspec_setup.mixed else _FIXED_AT_THE_CALL
        values = {name: getattr(self.args, name) for name in names}
        return values | {"data_collator": self.data_collator, "train_dataset": self.train_dataset}

    def get_train_dataloader(self) -> "FeedLoader | DataLoader[Batch]":
        feed = self.batchspec_feed if self.is_in_train else self.batchspec_setup.feed
        if feed is not None:
            self._refuse_later_changes()
            return FeedLoader(feed)
        # Left at None, accelerate would send one rank's batches of a stream to the others in slices.
        if is_stream(self.train_dataset) and self.args.accelerator_config.dispatch_batches is None:
            return self._stream_loader()
        return super().get_train_dataloader()

    def set_initial_training_values(
        self, args: TrainingArguments, *arguments: object, **options: object
    ) -> tuple[int, ...]:
        """A skipped step is no optimizer step. ``max_steps`` then reaches further, and an epoch has fewer steps."""
        epochs, *between, max_steps = super().set_initial_training_values(args, *arguments, **options)
        sampler = None if self.batchspec_feed is None else self.batchspec_feed.sampler
        if sampler is None or isinstance(sampler, StreamSampler) or not sampler.skip:
            return epochs, *between, max_steps
        spanned = steps_spanned(max_steps, sampler.skip) if args.max_steps > 0 else max_steps
        if sampler.skip[-1] >= spanned:
            raise skipped_past_the_end(sampler.skip[-1], spanned)
        for epoch in {step // sampler.num_steps for step in sampler.skip}:
            if not sampler.count_steps(epoch):
                raise OptionError(
                    f"skip has every step of epoch {epoch}, where the trainer would stop. Keep one.",
                    "STEP-12",
                )
        return math.ceil(spanned / sampler.num_steps), *between, spanned - len(sampler.skip)

    def _refuse_later_changes(self) -> None:
        for name, value in self.fixed_values().items():
            before = self.batchspec_fixed[name]
            if value != before if isinstance(value, int) else value is not before:
                raise OptionError(
                    f"{name} was changed after batchspec took the batches over. Set it before that call."
                )

    def _stream_loader(self) -> DataLoader[Batch]:
        ranks, size, drop_last = (
            ranks_of(self),
            self.args.per_device_train_batch_size,
            self.args.dataloader_drop_last,
        )
        stream: Iterable[Example] = JudgedStream(self.train_dataset, column_judge(self, self.data_collator))
        if ranks.world_size > 1:
            stream = share_of_stream(stream, size, drop_last, ranks.rank, ranks.world_size)
        loader = DataLoader(
            stream, size, collate_fn=self.data_collator, drop_last=drop_last, **loading_options(self)
        )
        return onto_device(self, loader)

    def get_batch_samples(
        self, epoch_iterator: Iterator[Batch], *arguments: object, **options: object
    ) -> Any:
        samples = super().get_batch_samples(epoch_iterator, *arguments, **options)
        if isinstance(epoch_iterator, _FeedIterator) and epoch_iterator.feed is not self.batchspec_running:
            self.batchspec_running = epoch_iterator.feed
            refuse_unequal_ranks(self, epoch_iterator.feed)  # Of a stream, each epoch's first step tells.
        return samples
