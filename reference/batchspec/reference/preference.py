"""The collator for preference pairs, reward pairs and unpaired examples."""

from collections.abc import Iterable
from dataclasses import replace

from batchspec.reference import layout
from batchspec.reference.collator import Collator, Numbered, Verdict, needed_for_images
from batchspec.reference.columns import check_piece
from batchspec.reference.examples import (
    Example,
    Token,
    common_keys,
    image_positions,
    read_number,
    read_tokens,
)
from batchspec.reference.layout import Batch, Grid
from batchspec.reference.store import TokenStore
from batchspec.spec import faults
from batchspec.spec.collation import (
    MISMATCHED,
    UNPAIRED,
    CollatorOptions,
    ExtraColumns,
    PreferenceForm,
    preference_form,
    preference_keys,
    read_extra_columns,
)
from batchspec.spec.results import Piece


class PreferenceCollator(Collator):
    """Makes batches of COLL-10 and COLL-11."""

    def __init__(
        self,
        pad_token_id: int,
        *,
        max_length: int | None = None,
        truncation_mode: str = "keep_start",
        pad_to_multiple_of: int | None = None,
        untrainable: str = "keep",
        align_prompts: bool = False,
        padding_free: bool = False,
        share_prompt: bool = False,
        shared_mask: str = "additive",
        extra_columns: ExtraColumns = (),
        return_tensors: str = "pt",
    ) -> None:
        super().__init__(
            CollatorOptions(
                pad_token_id=pad_token_id,
                max_length=max_length,
                truncation_mode=truncation_mode,
                pad_to_multiple_of=pad_to_multiple_of,
                untrainable=untrainable,
                align_prompts=align_prompts,
                padding_free=padding_free,
                share_prompt=share_prompt,
                shared_mask=shared_mask,
                extra_columns=read_extra_columns(extra_columns),
                return_tensors=return_tensors,
            )
        )

    def gather_rows(self, store: TokenStore, rows: Iterable[list[Piece]]) -> Batch:
        """The batch of the examples that the pieces name, each of which must be whole."""
        pieces = [(index, start, length) for row in rows for index, start, length in row]
        for piece in pieces:
            check_piece(piece, store.lengths)
            if piece[2] != store.lengths[piece[0]]:
                raise faults.partial_pair(piece)
        return self.gather(store, [index for index, _, _ in pieces])

    def _collate(self, examples: Numbered) -> tuple[Batch, Grid, list[Verdict]]:
        keys = common_keys(dict(examples), preference_keys(self._options))
        form = preference_form(keys)
        self._options.check_form(form)
        if "image_spans" in keys:
            self._options.check_vision()
        batch, grid, verdicts = self._make_batch(examples, form)
        if form is UNPAIRED and "KL_completion_ids" in keys:
            batch |= {f"KL_{key}": value for key, value in self._make_batch(examples, MISMATCHED)[0].items()}
        for key in form.numbers:
            if key in keys:
                batch[key] = [read_number(index, example, key) for index, example in examples]
        return batch, grid, verdicts

    def _make_batch(self, examples: Numbered, form: PreferenceForm) -> tuple[Batch, Grid, list[Verdict]]:
        options, pairs = self._options, len(examples)
        cut_examples, verdicts = [], []
        for number, (index, example) in enumerate(examples):
            whole = self._read_sides(index, example, form)
            kept = [
                [replace(token, side=side * pairs + number if token.completion else -1) for token in tokens]
                for side, tokens in enumerate(cut_sides(whole, options))
            ]
            cut_examples.append(kept)
            shared = sum(not token.completion for token in kept[0]) if options.share_prompt else 0
            counts = sum(map(len, whole)), sum(map(len, kept)) - shared
            needed = needed_for_images(whole[0], kept[0])
            verdicts.append(Verdict(index, *counts, is_untrainable(kept, form), needed, shared))

        rows = [[sides[side]] for side in range(len(form.sides)) for sides in cut_examples]  # COLL-10
        if options.share_prompt:
            rows = [[with_one_prompt(*sides)] for sides in cut_examples]
        grid = layout.lay_out(rows, options)
        batch = layout.token_columns(grid, options)
        if form.prompt:
            batch["completion_mask"] = layout.column(grid, lambda token: int(token.completion), 0)
        if not options.padding_free:
            return batch | layout.attention_mask(grid), grid, verdicts
        batch["side_ids"] = layout.column(grid, lambda token: token.side, -1)  # COLL-17
        batch |= {"num_pairs": pairs, **layout.boundaries(grid)}
        if options.share_prompt:  # COLL-18
            batch = {key: batch[key] for key in batch if not key.endswith(("_q", "_k"))}
            batch |= layout.shared_mask(grid[0])
        return batch, grid, verdicts

    def _read_sides(self, index: int, example: Example, form: PreferenceForm) -> list[list[Token]]:
        """The prompt joined to each completion."""

        def read(part: str) -> list[Token]:
            names = {column: f"{part}_{column}" for column in self._options.extra_columns}
            return read_tokens(index, example, {"input_ids": f"{part}_ids", **names})

        prompt = read("prompt") if form.prompt else []
        if example.get("image_spans") is not None:
            images = image_positions(index, example["image_spans"], len(prompt))
            prompt = [replace(token, image=token.position in images) for token in prompt]
        return [prompt + [replace(token, completion=True) for token in read(side)] for side in form.sides]


def cut_sides(sides: list[list[Token]], options: CollatorOptions) -> list[list[Token]]:
    """TRUNC-6, TRUNC-7."""
    sides = [layout.cut(side, options) for side in sides]
    if options.align_prompts:
        prompts = [[token for token in side if not token.completion] for side in sides]
        sides = [min(prompts, key=len) + [token for token in side if token.completion] for side in sides]
    return sides


def with_one_prompt(chosen: list[Token], rejected: list[Token]) -> list[Token]:
    """COLL-18: each token keeps the position that it has in its own row."""
    return chosen + [replace(token, place=at) for at, token in enumerate(rejected) if token.completion]


def is_untrainable(sides: list[list[Token]], form: PreferenceForm) -> bool:
    """TRUNC-8."""
    ids = [[token.read("input_ids") for token in side] for side in sides]
    if len(ids) == 2 and ids[0] == ids[1]:
        return True
    if not form.prompt:
        return [] in ids
    return not any(token.completion for side in sides for token in side[1:])
