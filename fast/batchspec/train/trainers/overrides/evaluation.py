"""Evaluation that sees every example once, in order, on any number of ranks."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import torch
from torch.utils.data import DataLoader
from transformers.trainer_utils import EvalLoopOutput

from batchspec.fast import PackedSampler, TokenStore
from batchspec.fast.collation.collator import Collator
from batchspec.fast.core.rows import join_rows, one_piece_each
from batchspec.fast.feed.evaluation import REAL_ROWS, IndexedBatches, Shares, StreamedBatches, gather_padded
from batchspec.fast.feed.targets import total_weight
from batchspec.fast.planning.packing import plan_rows
from batchspec.fast.vision.collators import VisionCollator
from batchspec.spec import BatchSpecWarning
from batchspec.spec.options.packing import PackingOptions, named_cut
from batchspec.spec.shapes import Batch, Indexed
from batchspec.train.trainers.columns import (
    SOURCE,
    TrainerData,
    column_judge,
    columns_of,
    is_stream,
    store_of,
    without_spent_masks,
)
from batchspec.train.trainers.mixtures import split_by_source
from batchspec.train.trainers.overlong import Purpose
from batchspec.train.trainers.overrides.log import LogOverrides
from batchspec.train.trainers.overrides.loss import LossOverrides
from batchspec.train.trainers.overrides.setup import loading_options
from batchspec.train.trainers.overrides.totals import Totals
from batchspec.train.trainers.takeover import ranks_of
from batchspec.train.upstream.accelerate import onto_device


class EvaluationOverrides(LossOverrides, LogOverrides):
    """The loaders of evaluation and prediction, and a loss that is the mean over all their targets.

    A loader carries two facts to the loop: ``batchspec_examples`` is the number of its examples, if its rows are
    not those, and ``batchspec_by_source`` has a loader for each source.
    """

    data_collator: Any
    gather_function: Callable[[Any], Any]
    _totals: Totals | None = None  # Only during an evaluation.

    def get_eval_dataloader(self, eval_dataset: "str | TrainerData | None" = None) -> DataLoader[Batch]:
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(dataset, str):
            dataset = self.eval_dataset[dataset]
        if dataset is None or self.batchspec_setup.evaluation.of_pairs:
            return self._stock_loader(super().get_eval_dataloader, eval_dataset)
        loader = self._judged_loader(dataset, self._computes_metrics(), "evaluation")
        if self.batchspec_setup.mixed and SOURCE in columns_of(dataset):
            sources = split_by_source(self, dataset).items()
            loader.batchspec_by_source = {
                name: self._loader(store, False, "evaluation") for name, store in sources
            }
        return loader

    def get_test_dataloader(self, test_dataset: TrainerData) -> DataLoader[Batch]:
        if self.batchspec_setup.evaluation.of_pairs:
            return self._stock_loader(super().get_test_dataloader, test_dataset)
        return self._judged_loader(test_dataset, True, "prediction")

    def _stock_loader(self, make: Callable[[Any], DataLoader[Batch]], dataset: object) -> DataLoader[Batch]:
        """The trainer's own loader, with a collator that does not count into the ledger of training."""
        training, self.data_collator = self.data_collator, self.batchspec_setup.evaluation.collator
        try:
            return make(dataset)
        finally:
            self.data_collator = training

    def _judged_loader(self, dataset: TrainerData, by_example: bool, purpose: Purpose) -> DataLoader[Batch]:
        column_judge(self, self.batchspec_setup.evaluation.collator).check(without_spent_masks(self, dataset))
        return self._loader(dataset, by_example, purpose)

    def _loader(self, dataset: TrainerData, by_example: bool, purpose: Purpose) -> DataLoader[Batch]:
        """`by_example` gives each example a padded row of its own, for metrics and predictions."""
        evaluation = self.batchspec_setup.evaluation
        collator, dataset = evaluation.collator, without_spent_masks(self, dataset)
        if evaluation.limit is not None:
            dataset = evaluation.limit.apply(self, dataset, purpose)
        if evaluation.packing is not None:
            dataset = store = store_of(self, dataset)
            if not by_example:
                return self._loader_of_pieces(store, cast(Collator, collator), evaluation.packing)
            _warn_of_cuts(store, evaluation.packing)
        if by_example:
            collator = collator.with_options(share_ledger=True, padding_free=False)
        if is_stream(dataset):  # Each worker would read all of it.
            return onto_device(
                self, DataLoader(StreamedBatches(cast(Any, dataset), self._shares(collator)), None)
            )
        examples = cast(Indexed, dataset)
        return self._loader_of(range(len(examples)), partial(_collate_examples, collator, examples))

    def _loader_of_pieces(
        self, store: TokenStore, collator: Collator, packing: PackingOptions
    ) -> DataLoader[Batch]:
        """Every piece of the data once, packed or one in each row. Both give the same loss."""
        evaluation = self.batchspec_setup.evaluation
        if evaluation.packed:
            cut = named_cut(packing.strategy, packing.truncation_mode, packing.overlong)
            trees, multiple = store.trees(evaluation.share), packing.segment_multiple
            rows = PackedSampler(
                trees, packing.max_length, 1, segment_multiple=multiple, evaluation=True, **cut
            )
            if rows.serves_trees:
                collator = collator.with_options(share_ledger=True, segment_multiple=None)
            loader = self._loader_of(range(len(rows)), partial(_collate_rows, collator, store, rows))
        else:  # One piece in each row needs no boundaries, so this suits any model.
            padding = collator.with_options(padding_free=False, segment_multiple=None)
            plan = plan_rows(store.lengths, packing)
            pieces = one_piece_each(plan.documents, plan.starts, plan.lengths)
            loader = self._loader_of(pieces, partial(gather_padded, padding, store))
        loader.batchspec_examples = len(store)
        return loader

    def _loader_of(self, items: Any, collate: Callable[[Any], Batch]) -> DataLoader[Batch]:
        batches = IndexedBatches(items, self._shares(collate))
        return onto_device(self, DataLoader(batches, batch_size=None, **loading_options(self)))

    def _shares(self, collate: Callable[[Any], Batch]) -> Shares:
        ranks = ranks_of(self)
        return Shares(collate, self.args.per_device_eval_batch_size, ranks.rank, ranks.world_size)

    def prediction_step(
        self, model: torch.nn.Module, inputs: Batch, *arguments: object, **options: object
    ) -> tuple[Any, ...]:
        real_rows = inputs.pop(REAL_ROWS, [])
        self.batchspec_setup.guard.admit(self, inputs)
        weight = total_weight(inputs) if "labels" in inputs else None  # The trainer may take the labels out.
        result: tuple[Any, ...] = super().prediction_step(model, inputs, *arguments, **options)
        mean_loss = result[0]
        if self._totals is not None:
            self._totals.begin_step(real_rows)
            if mean_loss is not None and weight is not None:
                self._totals.add(mean_loss, weight)
        return result

    def evaluation_loop(
        self,
        dataloader: DataLoader[Batch],
        *arguments: object,
        metric_key_prefix: str = "eval",
        **options: object,
    ) -> EvalLoopOutput:
        evaluation, stock = self.batchspec_setup.evaluation, super().evaluation_loop
        whole = partial(stock, dataloader, *arguments, metric_key_prefix=metric_key_prefix, **options)
        output = (
            whole() if evaluation.of_pairs else self._evaluate_by_target(dataloader, whole, metric_key_prefix)
        )
        self.warn_of_cuts(evaluation.collator.ledger, "evaluation", "Its figures leave them out.")
        return output

    def _evaluate_by_target(
        self, loader: DataLoader[Batch], whole: Callable[[], EvalLoopOutput], prefix: str
    ) -> EvalLoopOutput:
        totals, losses, output = Totals(self), {}, None
        for name, of_source in getattr(loader, "batchspec_by_source", {}).items():
            with self._counting() as counted:
                output = super().evaluation_loop(of_source, f"Evaluation of {name}", True, None, prefix)
            losses[f"{prefix}_{name}_loss"] = counted.mean_loss()
            totals.include(counted)
        if output is None or self._computes_metrics():  # Metrics see all the examples together.
            with self._counting() as totals:
                output = whole()
        losses[f"{prefix}_loss"] = totals.mean_loss()
        output.metrics.update({key: value for key, value in losses.items() if value is not None})
        return output._replace(
            num_samples=getattr(loader, "batchspec_examples", totals.rows) or output.num_samples
        )

    def _computes_metrics(self) -> bool:
        return self.compute_metrics is not None and not self.args.prediction_loss_only

    @contextmanager
    def _counting(self) -> Iterator[Totals]:
        across, gather = self.args.average_tokens_across_devices, self.gather_function
        self.args.average_tokens_across_devices = False  # So that each batch's loss is its own mean.
        self._totals, self.is_evaluating = Totals(self), True
        self.gather_function = self._totals.gather
        try:
            yield self._totals
        finally:
            self._totals, self.is_evaluating = None, False
            self.args.average_tokens_across_devices, self.gather_function = across, gather


def _collate_rows(collator: Collator, store: TokenStore, rows: PackedSampler, numbers: range) -> Batch:
    return collator.gather_rows(store, join_rows([rows.step(number) for number in numbers]))


def _collate_examples(collator: Collator | VisionCollator, examples: Indexed, indices: range) -> Batch:
    if isinstance(examples, TokenStore) and isinstance(collator, Collator):
        return collator.gather(examples, indices)
    return collator([examples[index] for index in indices])


def _warn_of_cuts(store: TokenStore, packing: PackingOptions) -> None:
    excess = int((store.lengths - packing.max_length).clip(min=0).sum())
    if excess and not packing.truncates:
        warnings.warn(
            f"For metrics and predictions each example has one row of at most {packing.max_length:,} tokens, "
            f"which cuts {excess:,} tokens that training would have divided over rows.",
            BatchSpecWarning,
            stacklevel=2,
        )
