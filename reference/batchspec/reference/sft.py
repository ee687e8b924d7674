"""The collator for supervised fine-tuning and pre-training."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from itertools import groupby, pairwise

from batchspec.reference import layout
from batchspec.reference.collator import Collator, Numbered, Verdict, needed_for_images
from batchspec.reference.columns import check_piece
from batchspec.reference.examples import (
    Example,
    Token,
    common_keys,
    float32,
    image_positions,
    read_tokens,
    segment_numbers,
    segment_weights,
    without_padding,
)
from batchspec.reference.layout import Batch, Cell, Grid, Segment
from batchspec.reference.store import TokenStore
from batchspec.spec import faults
from batchspec.spec.collation import (
    IGNORE,
    TARGET_MASKS,
    WEIGHTS,
    CollatorOptions,
    ExtraColumns,
    read_extra_columns,
)
from batchspec.spec.results import Piece

OPTIONAL = ("labels", *TARGET_MASKS, "attention_mask")
Part = tuple[int, list[Token], list[Token]]  # An example's index, its tokens, and those that go into a row.


class SFTCollator(Collator):
    """Makes padded, packed and padding-free batches."""

    def __init__(
        self,
        pad_token_id: int,
        *,
        max_length: int | None = None,
        truncation_mode: str = "keep_start",
        padding_free: bool = False,
        pad_to_multiple_of: int | None = None,
        untrainable: str = "keep",
        segment_multiple: int | None = None,
        weighting: str | None = None,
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
                weighting=weighting,
                extra_columns=read_extra_columns(extra_columns),
                return_tensors=return_tensors,
            )
        )

    def _collate(self, examples: Numbered) -> tuple[Batch, Grid, list[Verdict]]:
        tokens = self._read(examples)
        packed = self._options.padding_free or examples[0][1].get("seq_lengths") is not None
        batch, grid, verdicts = self._make_batch(
            [[(index, tokens[index], tokens[index])] for index, _ in examples], packed
        )
        return batch | self._weigh(batch, grid, examples[0][1]), grid, verdicts

    def gather_rows(self, store: TokenStore, rows: Iterable[list[Piece]]) -> Batch:
        """COLL-15, VIS-6, DD-11."""
        decomposed, next_token = getattr(rows, "decomposed", False), getattr(rows, "next_token", False)
        tokens = self._read(list(enumerate(store)))
        if decomposed and any(store[0].get(key) is not None for key in ("seq_lengths", "image_spans")):
            raise faults.not_plain()
        if next_token:
            tokens = {
                index: [replace(token, following=following) for token, following in pairwise(whole)]
                for index, whole in tokens.items()
            }
        parts: list[list[Part]] = []
        for row in rows:
            parts.append([])
            for index, start, length in row:
                check_piece((index, start, length), [len(whole) for whole in tokens.values()])
                parts[-1].append((index, tokens[index], tokens[index][start : start + length]))
        if not parts:
            raise faults.empty_batch()

        dense = decomposed and not self._options.padding_free
        batch, grid, verdicts = self._make_batch(parts, packed=not dense)
        if dense:
            batch = {key: batch[key] for key in batch if key != "attention_mask"} | layout.positions(grid)
        if next_token:
            batch["shift_labels"] = layout.column(grid, next_label, IGNORE)
        return self._accept(batch | self._weigh(batch, grid, store[0] if store else {}), grid, verdicts)

    def _weigh(self, batch: Batch, grid: Grid, example: Example) -> Batch:
        """COLL-19."""
        if self._options.weighting is None and all(example.get(key) is None for key in WEIGHTS):
            return {}
        shifted = "shift_labels" in batch
        rows = [
            list(zip(cells, labels))
            for cells, labels in zip(grid, batch["shift_labels" if shifted else "labels"])
        ]
        targets = [
            cell for row in rows for cell, value in row if value != IGNORE and (shifted or cell.position > 0)
        ]
        counts = Counter(cell.segment for cell in targets)

        def weight(cell: Cell) -> float:
            if cell.token is None or cell not in targets:
                return 0.0
            return float32(
                cell.token.weight / (counts[cell.segment] if self._options.weighting == "example" else 1)
            )

        return {"loss_weights": [list(map(weight, cells)) for cells in grid]}

    def _read(self, examples: Numbered) -> dict[int, list[Token]]:
        extra = list(self._options.extra_columns)
        keys = common_keys(
            dict(examples), ["input_ids", *OPTIONAL, *extra, *WEIGHTS, "seq_lengths", "image_spans"]
        )
        if "image_spans" in keys:
            self._options.check_vision()
        columns = ["input_ids", *(key for key in OPTIONAL if key in keys), *extra]
        return {index: read_example(index, example, columns) for index, example in examples}

    def _make_batch(self, rows: list[list[Part]], packed: bool) -> tuple[Batch, Grid, list[Verdict]]:
        segment_rows: list[list[Segment]] = []
        verdicts = []
        for row in rows:
            segment_rows.append([])
            for (index, whole, offered), kept in zip(row, cut_row(row, self._options)):
                segments = [list(tokens) for _, tokens in groupby(kept, lambda token: token.segment)]
                segment_rows[-1] += segments
                needed = needed_for_images(whole, kept)
                verdicts.append(Verdict(index, len(offered), len(kept), not has_target(segments), needed))

        grid = layout.lay_out(segment_rows, self._options)
        batch = layout.token_columns(grid, self._options)
        batch["labels"] = layout.column(grid, label, IGNORE)
        if packed:
            for cells, labels in zip(grid, batch["labels"]):
                for at, cell in enumerate(cells):
                    if cell.position == 0:  # COLL-5
                        labels[at] = IGNORE
            if self._options.segment_multiple is not None:
                batch |= layout.unpadded_boundaries(grid)
        return batch | (layout.boundaries(grid) if packed else layout.attention_mask(grid)), grid, verdicts


def read_example(index: int, example: Example, columns: list[str]) -> list[Token]:
    tokens = read_tokens(index, example, {column: column for column in columns})
    if "attention_mask" in columns:
        tokens = without_padding(index, tokens)
    if example.get("seq_lengths") is not None:
        numbers = segment_numbers(index, example["seq_lengths"], len(tokens))
        tokens = [replace(token, segment=number) for token, number in zip(tokens, numbers)]
    if (weights := segment_weights(index, example)) is not None:
        tokens = [replace(token, weight=weights[token.segment]) for token in tokens]
    if example.get("image_spans") is not None:
        images = image_positions(index, example["image_spans"], len(tokens))
        tokens = [replace(token, image=position in images) for position, token in enumerate(tokens)]
    return tokens


def cut_row(row: list[Part], options: CollatorOptions) -> list[list[Token]]:
    """TRUNC-5: what one window over the whole row leaves of each part."""
    kept = layout.cut([(number, token) for number, part in enumerate(row) for token in part[2]], options)
    return [[token for owner, token in kept if owner == number] for number in range(len(row))]


def label(token: Token) -> int:
    """COLL-2, VIS-4."""
    value: int = token.read("labels" if "labels" in token.values else "input_ids")
    masks = [token.read(mask) for mask in TARGET_MASKS if mask in token.values]
    return value if all(masks) and not token.image else IGNORE


def next_label(token: Token) -> int:
    """DD-11."""
    return IGNORE if token.following is None else label(token.following)


def has_target(segments: list[Segment]) -> bool:
    """TRUNC-8: whether some token is trained to predict the one after it."""
    inside = [label(token) for segment in segments for token in segment[1:]]
    beyond = [next_label(segment[-1]) for segment in segments]
    return any(value != IGNORE for value in inside + beyond)
