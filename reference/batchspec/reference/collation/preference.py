"""The collator for preference pairs, reward pairs and unpaired examples."""

from collections.abc import Sequence
from dataclasses import replace

from batchspec.reference.collation import layout
from batchspec.reference.collation.collator import Collator, Draft, Verdict, needed_for_images, numbered
from batchspec.reference.collation.examples import Numbered, Token, common_keys, has, read_tokens, with_images
from batchspec.reference.collation.layout import Segment
from batchspec.reference.collation.store import TokenStore
from batchspec.reference.numbers import read_number
from batchspec.reference.packing.rows import check_piece, read_rows
from batchspec.spec import faults
from batchspec.spec.columns import empty_example, refuse_masks_in_examples
from batchspec.spec.options.collation import CollatorOptions, ExtraColumns, Policy, read_extra_columns
from batchspec.spec.options.packing import TruncationMode
from batchspec.spec.preferences import MISMATCHED, UNPAIRED, PreferenceForm, preference_form, preference_keys
from batchspec.spec.results import AnyRows
from batchspec.spec.shapes import Batch, Example

Side = list[Token]
"""A prompt joined to one of its completions."""


class PreferenceCollator(Collator):
    """Makes batches of COLL-10 and COLL-11."""

    def __init__(
        self,
        pad_token_id: int,
        *,
        max_length: int | None = None,
        truncation_mode: TruncationMode = "keep_start",
        pad_to_multiple_of: int | None = None,
        untrainable: Policy = "keep",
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

    def gather_rows(self, store: TokenStore, rows: AnyRows) -> Batch:
        """The batch of the examples that the pieces name, each of which must be whole."""
        rows = read_rows(rows)
        if not rows:
            raise faults.empty_batch()
        pieces = [piece for row in rows for piece in row]
        for piece in pieces:
            check_piece(piece, store.lengths)
        for piece in pieces:
            if piece.length != store.lengths[piece.document]:
                raise faults.partial_pair(piece)
        return self.gather(store, [piece.document for piece in pieces])

    def _columns_read(self) -> Sequence[str]:
        return preference_keys(self._options.extra_columns)

    def _draft_of_nothing(self, store: TokenStore) -> Draft:
        filler = empty_example(common_keys(numbered(store), self._columns_read()), self._columns_read())
        return replace(self._draft(numbered([filler])), verdicts=[])

    def _draft(self, examples: list[Numbered]) -> Draft:
        keys = common_keys(examples, self._columns_read())
        form = preference_form(keys)
        self._options.check_form(form)
        refuse_masks_in_examples([example for _, example in examples], self._columns_read())
        if "image_spans" in keys:
            self._options.check_vision()

        draft = draft_of_form(examples, form, self._options)
        if form is UNPAIRED and "KL_completion_ids" in keys:  # COLL-11
            for key, value in draft_of_form(examples, MISMATCHED, self._options).batch.items():
                draft.batch[f"KL_{key}"] = value
        for key in form.numbers:
            if key in keys:
                draft.batch[key] = [read_number(number, key, example[key]) for number, example in examples]
        return draft


def draft_of_form(examples: list[Numbered], form: PreferenceForm, options: CollatorOptions) -> Draft:
    cut_examples = []
    verdicts = []
    for place, (number, example) in enumerate(examples):
        whole = read_sides(number, example, form, options)
        kept = cut_sides(whole, options)
        verdicts.append(judge(number, whole, kept, form, options))
        # COLL-10: the first sides of all examples come before the second.
        cut_examples.append([in_row(side, order * len(examples) + place) for order, side in enumerate(kept)])

    if options.share_prompt:
        segments = [with_one_prompt(chosen, rejected) for chosen, rejected in cut_examples]
    else:
        segments = [sides[order] for order in range(len(form.sides)) for sides in cut_examples]
    grid = layout.lay_out([[segment] for segment in segments], options)

    batch = layout.token_columns(grid, options)
    if form.prompt:
        batch["completion_mask"] = layout.per_token(grid, lambda token: int(token.completion), 0)
    if options.padding_free:  # COLL-17
        batch["side_ids"] = layout.per_token(grid, lambda token: token.side, -1)
        batch["num_pairs"] = len(examples)
        batch |= layout.segments(grid)

    if options.share_prompt:  # COLL-18
        [cells] = grid
        batch |= layout.shared_mask(cells)
    elif options.padding_free:
        batch |= layout.boundaries(grid)
    else:
        batch |= layout.attention_mask(grid)
    return Draft(batch, layout.shape_of(grid), verdicts)


def read_sides(number: int, example: Example, form: PreferenceForm, options: CollatorOptions) -> list[Side]:
    def read_part(part: str) -> list[Token]:
        extra_names = {column: f"{part}_{column}" for column in options.extra_columns}
        return read_tokens(number, example, {"input_ids": f"{part}_ids", **extra_names})

    prompt = read_part("prompt") if form.prompt else []
    if has(example, "image_spans"):
        prompt = with_images(number, example, prompt)
    return [prompt + [replace(token, completion=True) for token in read_part(side)] for side in form.sides]


def prompt_of(side: Side) -> list[Token]:
    return [token for token in side if not token.completion]


def completion_of(side: Side) -> list[Token]:
    return [token for token in side if token.completion]


def cut_sides(sides: list[Side], options: CollatorOptions) -> list[Side]:
    """TRUNC-6: each side is cut alone. TRUNC-7: then both may keep only the shorter prompt."""
    sides = [layout.cut(side, options) for side in sides]
    if not options.align_prompts:
        return sides
    shortest_prompt = min(map(prompt_of, sides), key=len)
    return [shortest_prompt + completion_of(side) for side in sides]


def in_row(side: Side, row: int) -> Side:
    """COLL-17: a completion's tokens know the row that they have in a padded batch."""
    return prompt_of(side) + [replace(token, side=row) for token in completion_of(side)]


def with_one_prompt(chosen: Side, rejected: Side) -> Segment:
    """COLL-18: each token keeps the position that it has in its own row."""
    return chosen + [replace(token, place=place) for place, token in enumerate(rejected) if token.completion]


def judge(
    number: int, whole: list[Side], kept: list[Side], form: PreferenceForm, options: CollatorOptions
) -> Verdict:
    """Every side has the same prompt before the cut, so the first side tells of the images and the shared tokens."""
    shared = len(prompt_of(kept[0])) if options.share_prompt else 0
    return Verdict(
        example=number,
        tokens_in=sum(map(len, whole)),
        tokens_out=sum(map(len, kept)) - shared,
        untrainable=is_untrainable(kept, form),
        needed=needed_for_images(whole[0], kept[0]),
        shared=shared,
    )


def is_untrainable(sides: list[Side], form: PreferenceForm) -> bool:
    """TRUNC-8."""
    ids = [[token.read("input_ids") for token in side] for side in sides]
    if form.paired:
        chosen, rejected = ids
        if chosen == rejected:
            return True
    if not form.prompt:
        return [] in ids
    return not all(completion_of(side[1:]) for side in sides)
