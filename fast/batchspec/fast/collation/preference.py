"""The collator for preference pairs, reward pairs and unpaired examples."""

from collections.abc import Collection

import numpy as np

from batchspec.fast.collation.attention import additive, additive_mask, block_mask, hidden_from
from batchspec.fast.collation.collator import Collator
from batchspec.fast.collation.composer import Composer, Draft, Judge
from batchspec.fast.collation.layout import Output, Recipe, boundaries, lay_out, share_prompts
from batchspec.fast.collation.render import renderer_of
from batchspec.fast.core.rows import Rows, check_pieces, piece_at
from batchspec.fast.kernels import Ints
from batchspec.fast.kernels.layout import VERDICT_SIZE, cut_sides
from batchspec.fast.storage.documents import NOTHING, example_lengths, images_of, lists_of, numbers_of
from batchspec.fast.storage.examples import Examples
from batchspec.fast.storage.source import ColumnSource
from batchspec.spec import faults
from batchspec.spec.columns import TOKEN_IDS, empty_example
from batchspec.spec.options.collation import CollatorOptions, ExtraColumns, Policy, read_extra_columns
from batchspec.spec.options.packing import TruncationMode
from batchspec.spec.preferences import MISMATCHED, UNPAIRED, PreferenceForm, preference_form, preference_keys
from batchspec.spec.shapes import Batch


class PreferenceCollator(Collator):
    """Makes preference batches that are never wider than `max_length`: all chosen rows, then all rejected.

    The examples' keys tell their form: DPO pairs (``prompt_ids``, ``chosen_ids``, ``rejected_ids``), reward
    pairs (no prompt), or unpaired KTO examples (``prompt_ids``, ``completion_ids``, ``label``). Reference
    log-probabilities, margins and labels are passed on. Arguments not listed here are as in `SFTCollator`.

    Args:
        align_prompts: Under ``"keep_end"``, cut the prompt equally on both sides.
        padding_free: Join the rows of the pairs into one. `completion_logps` takes the result apart.
        share_prompt: Also store each prompt once, for both sides. It implies the two options above.
        shared_mask: The ``attention_mask`` of such a batch: ``"additive"`` for eager attention and SDPA, or
            ``"block"`` for FlexAttention.
        extra_columns: Further per-token columns. An example holds the column ``x`` as ``prompt_x``,
            ``chosen_x`` and ``rejected_x``.
    """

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
        options = CollatorOptions(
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
        super().__init__(Judge(PreferenceComposer(options)))


class PreferenceComposer(Composer):
    """Lays out preference examples of any form."""

    def __init__(self, options: CollatorOptions) -> None:
        super().__init__(options)
        self.columns, self._extras = preference_keys(options.extra_columns), options.extras

    def compose(self, source: ColumnSource, indices: Ints, flat: bool) -> Draft:
        keys = source.present_columns(self.columns)
        form = preference_form(keys)
        self.options.check_form(form)
        source.refuse_unknown_masks(self.columns)
        if not len(indices):  # COLL-22
            filler = Examples([empty_example(keys, self.columns)])
            batch, layout = self.compose(filler, np.zeros(1, np.int64), flat)
            return Draft(batch, layout._replace(verdicts=np.empty((VERDICT_SIZE, 0), np.int64)))
        if "image_spans" in keys:
            self.options.check_vision()
        draft = self._render(source, keys, indices, form, flat)
        if form is UNPAIRED and "KL_completion_ids" in keys:
            for key, value in self._render(source, keys, indices, MISMATCHED, flat).batch.items():
                draft.batch[f"KL_{key}"] = value
        for key in form.numbers:
            if key in keys:
                draft.batch[key] = numbers_of(source, key)[indices]
        return draft

    def compose_rows(self, source: ColumnSource, rows: Rows) -> Draft:
        lengths = example_lengths(source)
        check_pieces(rows, lengths)
        is_partial = rows.lengths != lengths[rows.documents]
        if is_partial.any():
            raise faults.partial_pair(piece_at(rows, int(is_partial.argmax())))
        return self.compose(source, rows.documents, self.options.padding_free)

    def _render(
        self, source: ColumnSource, keys: Collection[str], indices: Ints, form: PreferenceForm, flat: bool
    ) -> Draft:
        options = self.options
        parts = ("prompt" if form.prompt else None, *form.sides)
        ids = tuple(part and f"{part}_ids" for part in parts)
        outputs = [Output("input_ids", ids, options.pad_token_id, TOKEN_IDS)]
        for column in self._extras:
            sources = tuple(part and f"{part}_{column.name}" for part in parts)
            outputs.append(Output(column.name, sources, column.padding, column.values))
            for part in filter(None, parts):
                lists_of(source, f"{part}_{column.name}", like=f"{part}_ids")

        prompts = lists_of(source, "prompt_ids").lengths if form.prompt else NOTHING
        firsts = lists_of(source, f"{form.sides[0]}_ids").lengths
        seconds = lists_of(source, f"{form.sides[1]}_ids").lengths if form.paired else NOTHING
        images = images_of(source, keys, prompts)
        runs, verdicts = cut_sides(
            indices, prompts, firsts, seconds, *images, self.max_length, self.keep_end, options.align_prompts
        )
        if options.share_prompt:
            runs, verdicts = share_prompts(runs, verdicts)
        layout = lay_out(runs, verdicts, len(indices) * len(form.sides), flat, options)

        derived = ["position_ids", "seq_idx", "side_ids"] if options.padding_free else ["attention_mask"]
        if form.prompt:
            derived.append("completion_mask")
        recipe = Recipe(tuple(outputs), tuple(derived), paired=form.paired, keep_end=self.keep_end)
        batch = renderer_of(source).render(layout, recipe)
        if options.padding_free:
            batch["num_pairs"] = len(indices)
            batch |= {"use_cache": False} if options.share_prompt else boundaries(layout)
        return Draft(batch, layout)

    def finish(self, batch: Batch) -> Batch:
        if not self.options.share_prompt:
            return batch
        if self.options.return_tensors == "np":
            mask = additive(hidden_from(batch, np.arange(batch["seq_idx"].shape[1])))
        elif self.options.shared_mask == "block":
            mask = block_mask(batch)
        else:
            mask = additive_mask(batch)
        return batch | {"attention_mask": mask}
