"""The collator for supervised fine-tuning and pre-training."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby, pairwise
from typing import NamedTuple

from batchspec.reference.collation import layout
from batchspec.reference.collation.collator import Collator, Draft, Verdict, needed_for_images, numbered
from batchspec.reference.collation.examples import (
    Numbered,
    Token,
    common_keys,
    read_tokens,
    refuse_restarts,
    with_images,
    with_segments,
    with_weights,
    without_padding,
)
from batchspec.reference.collation.finding import LabelledIds
from batchspec.reference.collation.layout import Cell, Grid, Segment
from batchspec.reference.collation.store import TokenStore
from batchspec.reference.collation.trees import FlatDocument, grow, tree_batch
from batchspec.reference.numbers import float32
from batchspec.reference.packing.rows import check_piece, read_rows
from batchspec.spec import Piece, faults, trees
from batchspec.spec.columns import (
    IGNORE,
    PER_TOKEN,
    SFT_COLUMNS,
    TARGET_MASKS,
    WEIGHTS,
    refuse_masks_in_examples,
)
from batchspec.spec.options.collation import (
    CollatorOptions,
    ExtraColumns,
    Policy,
    Weighting,
    read_extra_columns,
)
from batchspec.spec.options.packing import TruncationMode
from batchspec.spec.results import AnyRows
from batchspec.spec.shapes import Batch, Example


class Part(NamedTuple):
    """What one example offers to a row.

    Attributes:
        example: Its number.
        whole: All its tokens.
        offered: Those that go into the row, if the cut allows.
    """

    example: int
    whole: list[Token]
    offered: list[Token]


class SFTCollator(Collator):
    """Makes padded, packed and padding-free batches."""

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
        super().__init__(
            CollatorOptions(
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
        )

    def _draft(self, examples: list[Numbered]) -> Draft:
        """Each example is a row."""
        keys = self._check_keys(examples)
        rows = []
        for number, example in examples:
            tokens = self._read(number, example, keys)
            rows.append([Part(number, tokens, tokens)])
        return self._draft_of_examples(rows, keys)

    def _draft_of_nothing(self, store: TokenStore) -> Draft:
        return self._draft_of_examples([[]], self._check_keys(numbered(store)))

    def _draft_of_examples(self, rows: list[list[Part]], keys: list[str]) -> Draft:
        grid, verdicts = cut_and_lay_out(rows, self._options)
        if self._options.padding_free or "seq_lengths" in keys:
            batch = packed_batch(grid, self._options)
        else:
            batch = dense_batch(grid, self._options) | layout.attention_mask(grid)
        return Draft(batch | self._weigh(batch, grid, keys), layout.shape_of(grid), verdicts)

    def gather_rows(self, store: TokenStore, rows: AnyRows) -> Batch:
        """COLL-15, VIS-6, DD-11: each row of pieces is a packed example."""
        rows = read_rows(rows)
        if not rows:
            raise faults.empty_batch()
        keys = self._check_keys(numbered(store))
        documents = [self._read(number, example, keys) for number, example in enumerate(store)]
        if rows.decomposed and ("seq_lengths" in keys or "image_spans" in keys):
            raise faults.not_plain()
        if rows.next_token:
            documents = [with_following(tokens) for tokens in documents]
        parts = [[part_of(piece, documents) for piece in row] for row in rows]
        if rows.shared is not None:
            self._options.check_trees()
            trees.check_collation(keys, self._options.extra_columns, self._options.segment_multiple)
            return self._accept(self._draft_of_trees(parts, rows.shared))

        grid, verdicts = cut_and_lay_out(parts, self._options)
        if rows.decomposed and not self._options.padding_free:
            batch = dense_batch(grid, self._options) | layout.positions(grid)
        else:
            batch = packed_batch(grid, self._options)
        if rows.next_token:
            batch["shift_labels"] = layout.per_token(grid, next_label, IGNORE)
        return self._accept(Draft(batch | self._weigh(batch, grid, keys), layout.shape_of(grid), verdicts))

    def _draft_of_trees(self, parts: list[list[Part]], shared: list[list[int]]) -> Draft:
        """SHARE-7: each piece is cut and weighed as it would be alone, and then joins the tree."""
        alone = replace(self._options, pad_to_multiple_of=None, padding_free=False)
        rows, verdicts = [], []
        for row, claims in zip(parts, shared):
            documents, flat_verdicts = [], []
            for part, claimed in zip(row, claims):
                grid, [verdict] = cut_and_lay_out([[part]], alone)
                batch = packed_batch(grid, alone)
                [weights] = loss_weights(grid, target_cells(batch, grid), alone.weighting == "example")
                kept = slice(verdict.tokens_out)
                tokens = LabelledIds(batch["input_ids"][0][kept], batch["labels"][0][kept])
                documents.append(FlatDocument(tokens, weights[kept], claimed))
                flat_verdicts.append(verdict)
            rows.append(grow(documents))
            for verdict, branch in zip(flat_verdicts, rows[-1]):
                stored = len(branch.nodes)
                verdicts.append(replace(verdict, tokens_out=stored, shared=verdict.tokens_out - stored))
        batch = tree_batch(rows, self._options, least_width(verdicts, self._options))
        return Draft(batch, (len(batch["labels"]), len(batch["labels"][0])), verdicts)

    def _columns_read(self) -> Sequence[str]:
        return [*SFT_COLUMNS, *self._options.extra_columns]

    def _check_keys(self, examples: list[Numbered]) -> list[str]:
        keys = common_keys(examples, [*self._columns_read(), "position_ids"])
        refuse_masks_in_examples([example for _, example in examples], self._columns_read())
        if "image_spans" in keys:
            self._options.check_vision()
        return keys

    def _read(self, number: int, example: Example, keys: list[str]) -> list[Token]:
        columns = ["input_ids", *(name for name in PER_TOKEN if name in keys), *self._options.extra_columns]
        if "position_ids" in keys:
            columns.append("position_ids")
        tokens = read_tokens(number, example, {column: column for column in columns})
        if "attention_mask" in keys:
            tokens = without_padding(number, tokens)
        if "seq_lengths" in keys:
            tokens = with_segments(number, example, tokens)
        if "position_ids" in keys:
            refuse_restarts(number, tokens)
        if any(name in keys for name in WEIGHTS):
            tokens = with_weights(number, example, tokens)
        if "image_spans" in keys:
            tokens = with_images(number, example, tokens)
        return tokens

    def _weigh(self, batch: Batch, grid: Grid, keys: list[str]) -> Batch:
        """COLL-19: a batch has weights if its examples do, or if they are asked for."""
        if self._options.weighting is None and not any(name in keys for name in WEIGHTS):
            return {}
        return {
            "loss_weights": loss_weights(
                grid, target_cells(batch, grid), self._options.weighting == "example"
            )
        }


def with_following(tokens: list[Token]) -> list[Token]:
    """DD-11: the tokens that have one after them."""
    return [replace(token, following=following) for token, following in pairwise(tokens)]


def part_of(piece: Piece, documents: list[list[Token]]) -> Part:
    check_piece(piece, [len(tokens) for tokens in documents])
    whole = documents[piece.document]
    return Part(piece.document, whole, whole[piece.start : piece.start + piece.length])


def cut_and_lay_out(rows: list[list[Part]], options: CollatorOptions) -> tuple[Grid, list[Verdict]]:
    """Cut each row, judge what is left of each part, and give the segments their cells."""
    segment_rows = []
    verdicts = []
    for row in rows:
        segment_row: list[Segment] = []
        for part, kept in zip(row, cut_row(row, options)):
            segments = [list(tokens) for _, tokens in groupby(kept, lambda token: token.segment)]
            segment_row += segments
            verdicts.append(
                Verdict(
                    example=part.example,
                    tokens_in=len(part.offered),
                    tokens_out=len(kept),
                    untrainable=not has_target(segments),
                    needed=needed_for_images(part.whole, kept),
                )
            )
        segment_rows.append(segment_row)
    return layout.lay_out(segment_rows, options, least_width(verdicts, options)), verdicts


def least_width(verdicts: list[Verdict], options: CollatorOptions) -> int:
    """COLL-1, COLL-22."""
    return 2 if not verdicts and options.max_length != 1 else 1


def cut_row(row: list[Part], options: CollatorOptions) -> list[list[Token]]:
    """TRUNC-5: what one window over the whole row leaves of each part."""
    owned = [(owner, token) for owner, part in enumerate(row) for token in part.offered]
    kept: list[list[Token]] = [[] for _ in row]
    for owner, token in layout.cut(owned, options):
        kept[owner].append(token)
    return kept


def dense_batch(grid: Grid, options: CollatorOptions) -> Batch:
    """The tokens and their labels."""
    return layout.token_columns(grid, options) | {"labels": layout.per_token(grid, label, IGNORE)}


def packed_batch(grid: Grid, options: CollatorOptions) -> Batch:
    """COLL-4 to COLL-7, COLL-16: the same, with what keeps the segments apart."""
    batch = dense_batch(grid, options) | layout.segments(grid) | layout.boundaries(grid)
    for cells, labels in zip(grid, batch["labels"]):
        for place, cell in enumerate(cells):
            if cell.position == 0:  # COLL-5
                labels[place] = IGNORE
    if options.segment_multiple is not None:
        batch |= layout.unpadded_boundaries(grid)
    return batch | layout.fixed_boundaries(batch, grid, options)


def label(token: Token) -> int:
    """COLL-2, VIS-4."""
    value = token.read("labels" if "labels" in token.values else "input_ids")
    masks = [token.read(mask) for mask in TARGET_MASKS if mask in token.values]
    if token.image or 0 in masks:
        return IGNORE
    return value


def next_label(token: Token) -> int:
    """DD-11."""
    return IGNORE if token.following is None else label(token.following)


def has_target(segments: list[Segment]) -> bool:
    """TRUNC-8: whether some token is trained to predict the one after it."""
    inside = [label(token) for segment in segments for token in segment[1:]]
    beyond = [next_label(segment[-1]) for segment in segments]
    return any(value != IGNORE for value in inside + beyond)


def target_cells(batch: Batch, grid: Grid) -> list[Cell]:
    """COLL-19: the cells that the loss counts. Nothing predicts a segment's first label."""
    shifted = "shift_labels" in batch
    targets = []
    for cells, labels in zip(grid, batch["shift_labels"] if shifted else batch["labels"]):
        for cell, value in zip(cells, labels):
            if value != IGNORE and (shifted or cell.position > 0):
                targets.append(cell)
    return targets


def loss_weights(grid: Grid, targets: list[Cell], by_example: bool) -> list[list[float]]:
    """COLL-19: a target has the weight of its segment, or an equal share of it."""
    targets_in_segment = Counter(cell.segment for cell in targets)

    def weight(cell: Cell) -> float:
        if cell.token is None or cell not in targets:
            return 0.0
        if by_example:
            return float32(cell.token.weight / targets_in_segment[cell.segment])
        return cell.token.weight

    return [[weight(cell) for cell in cells] for cells in grid]
