"""The collator for supervised fine-tuning and pre-training."""

import numpy as np

from batchspec.fast.collation.collator import Collator
from batchspec.fast.collation.composer import Composer, Draft, Judge
from batchspec.fast.collation.layout import (
    Arrangement,
    Output,
    Recipe,
    boundaries,
    fixed_boundaries,
    lay_out,
    unpadded_boundaries,
)
from batchspec.fast.collation.render import HostRenderer, renderer_of
from batchspec.fast.collation.trees import grow_trees
from batchspec.fast.collation.weights import loss_weights, segment_weights
from batchspec.fast.core.rows import Rows, check_pieces, sound_rows
from batchspec.fast.kernels import Ints
from batchspec.fast.kernels.layout import cut_rows
from batchspec.fast.kernels.read import find_restart
from batchspec.fast.storage.documents import Documents, documents_of, lists_of
from batchspec.fast.storage.source import ColumnSource
from batchspec.spec import faults, trees
from batchspec.spec.columns import SFT_COLUMNS, TARGET_MASKS, TOKEN_IDS
from batchspec.spec.options.collation import (
    CollatorOptions,
    ExtraColumns,
    Policy,
    Weighting,
    read_extra_columns,
)
from batchspec.spec.options.packing import TruncationMode
from batchspec.spec.shapes import Batch


class SFTCollator(Collator):
    """Makes padded, packed and padding-free batches that are never wider than `max_length`.

    Targets come from ``labels``, ``completion_mask`` and ``assistant_masks``. Examples with ``seq_lengths``,
    and rows of pieces, make packed batches, in which a model keeps the documents apart. The rows of a
    sampler that was given `TokenStore.trees` make batches of trees, which have ``tree_ids`` in place of ``input_ids``.

    Args:
        pad_token_id: The id that pads rows. It may be the end token.
        max_length: Cut each example to this many tokens, before padding.
        truncation_mode: ``"keep_start"`` or ``"keep_end"``.
        padding_free: Join the examples into one row.
        pad_to_multiple_of: Round the width up to this, which must divide `max_length`.
        untrainable: What to do with an example that has no target left: ``"keep"`` counts it and warns once,
            and ``"error"`` refuses it. To drop such examples, see `screen`.
        segment_multiple: Pad each segment to a multiple of this, for context parallelism. Plan with it too.
        max_segments: Give every batch one shape, for a compiled model: rows of `max_length`, and boundaries with
            room for this many segments in each. A `Feed` with ``fixed_shape=True`` finds the number itself.
        weighting: Add ``loss_weights``, under which the loss is a mean over ``"example"``s or over
            ``"token"``s. Examples that have an ``example_weight`` get them anyway, by token.
        extra_columns: Further per-token columns that move with the tokens: names, which are padded with 0, or
            a mapping from names to their padding. A float as padding makes a float32 output.
        return_tensors: ``"pt"`` for torch, or ``"np"`` for NumPy.
    """

    def __init__(
        self,
        pad_token_id: int,
        *,
        max_length: int | None = None,
        truncation_mode: TruncationMode = "keep_start",
        padding_free: bool = False,
        pad_to_multiple_of: int | None = None,
        untrainable: Policy = "keep",
        segment_multiple: int | None = None,
        max_segments: int | None = None,
        weighting: Weighting | None = None,
        extra_columns: ExtraColumns = (),
        return_tensors: str = "pt",
    ) -> None:
        options = CollatorOptions(
            pad_token_id=pad_token_id,
            max_length=max_length,
            truncation_mode=truncation_mode,
            padding_free=padding_free,
            pad_to_multiple_of=pad_to_multiple_of,
            untrainable=untrainable,
            segment_multiple=segment_multiple,
            max_segments=max_segments,
            weighting=weighting,
            extra_columns=read_extra_columns(extra_columns),
            return_tensors=return_tensors,
        )
        super().__init__(Judge(SFTComposer(options)))


class SFTComposer(Composer):
    """Lays out examples that have ``input_ids``."""

    def __init__(self, options: CollatorOptions) -> None:
        super().__init__(options)
        self.columns = (*SFT_COLUMNS, *options.extra_columns)
        self._outputs = (
            Output("input_ids", ("input_ids",), options.pad_token_id, TOKEN_IDS),
            *(
                Output(column.name, (column.name,), column.padding, column.values)
                for column in options.extras
            ),
        )

    def compose(self, source: ColumnSource, indices: Ints, flat: bool) -> Draft:
        documents, labels, masks = self._read(source)
        size = len(indices)
        offsets = np.arange(size + 1) if size else np.zeros(2, np.int64)
        rows = sound_rows(offsets, indices, np.zeros(size, np.int64), documents.lengths[indices])
        packed = flat or len(documents.segments.offsets) > 0
        derived = ("position_ids", "seq_idx") if packed else ("attention_mask",)
        recipe = Recipe(self._outputs, derived, labels, masks, mask_first=packed)
        return self._render(source, documents, rows, flat, recipe)

    def compose_rows(self, source: ColumnSource, rows: Rows) -> Draft:
        documents, labels, masks = self._read(source)
        if rows.shared is not None:
            flat_draft = self._flat_documents(
                source, documents, rows, Recipe(self._outputs, ("seq_idx",), labels, masks, mask_first=True)
            )
            return grow_trees(flat_draft, rows, rows.shared, self.options)
        flat = self.options.padding_free
        if rows.decomposed and (len(documents.segments.offsets) or len(documents.images.offsets)):
            raise faults.not_plain()
        check_pieces(rows, documents.lengths, beyond=int(rows.next_token))
        packed = flat or not rows.decomposed
        derived = ("position_ids", "seq_idx") if packed else ("position_ids",)
        recipe = Recipe(self._outputs, derived, labels, masks, mask_first=packed, shift=rows.next_token)
        return self._render(source, documents, rows, flat, recipe)

    def _read(self, source: ColumnSource) -> tuple[Documents, str, tuple[str, ...]]:
        """Check the examples, and find the columns that their labels come from."""
        keys = source.present_columns((*self.columns, "position_ids"))
        if "image_spans" in keys:
            self.options.check_vision()
        labels = "labels" if "labels" in keys else "input_ids"
        masks = tuple(mask for mask in TARGET_MASKS if mask in keys)
        for name in (labels, *masks, *self.options.extra_columns):
            lists_of(source, name, like="input_ids")
        source.refuse_unknown_masks(self.columns)
        documents = documents_of(source, keys)
        if "position_ids" in keys:
            source.remember("positions", lambda: _refuse_restarts(source, documents))
        return documents, labels, masks

    def _flat_documents(
        self, source: ColumnSource, documents: Documents, rows: Rows, recipe: Recipe
    ) -> Draft:
        """SHARE-7: the pieces in one row on the host, each cut and weighed as it would be alone."""
        options = self.options
        options.check_trees()
        trees.check_collation(source.present_columns(), options.extra_columns, options.segment_multiple)
        check_pieces(rows, documents.lengths)
        alone = sound_rows(np.arange(len(rows.lengths) + 1), rows.documents, rows.starts, rows.lengths)
        layout = self._arrange(documents, alone, flat=True)
        batch = HostRenderer(source).render(layout, recipe)
        weights = segment_weights(layout, documents.weights, documents.weights_by_segment)
        return Draft(
            batch | {"loss_weights": loss_weights(batch, weights, options.weighting == "example")}, layout
        )

    def _arrange(self, documents: Documents, rows: Rows, flat: bool) -> Arrangement:
        pieces = rows.offsets, rows.documents, rows.starts, rows.lengths
        runs, verdicts = cut_rows(
            *pieces, documents.skips, *documents.segments, *documents.images, self.max_length, self.keep_end
        )
        return lay_out(runs, verdicts, len(rows), flat, self.options)

    def _render(
        self, source: ColumnSource, documents: Documents, rows: Rows, flat: bool, recipe: Recipe
    ) -> Draft:
        options, layout = self.options, self._arrange(documents, rows, flat)
        extra = boundaries(layout) if "seq_idx" in recipe.derived else {}
        if extra and options.segment_multiple is not None:
            extra |= unpadded_boundaries(layout)
        if extra and options.max_segments is not None and not flat:
            extra = fixed_boundaries(extra, layout, options)
        if documents.weights is not None or options.weighting is not None:
            extra["loss_weights"] = segment_weights(layout, documents.weights, documents.weights_by_segment)
            recipe = recipe._replace(derived=tuple({*recipe.derived, "seq_idx"}))
        return Draft(renderer_of(source).render(layout, recipe) | extra, layout)

    def finish(self, batch: Batch) -> Batch:
        if "loss_weights" in batch and "seq_idx" in batch:  # So far, those of the segments.
            batch["loss_weights"] = loss_weights(
                batch, batch["loss_weights"], self.options.weighting == "example"
            )
            if "cu_seq_lens_q" not in batch:
                del batch["seq_idx"]
        return batch


def _refuse_restarts(source: ColumnSource, documents: Documents) -> None:
    """COLL-21."""
    addresses, _, kinds = lists_of(source, "position_ids", like="input_ids")
    offsets, ends = documents.segments
    example, position = find_restart(
        (addresses, kinds), documents.skips, documents.lengths, (offsets, ends), np.empty(1024, np.int64)
    )
    if example >= 0:
        raise faults.positions_restart(example, position)
