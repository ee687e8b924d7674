"""The collator for preference pairs, reward pairs and unpaired examples."""

from collections.abc import Collection

import numpy as np

from batchspec.fast.attention import additive, additive_mask, block_mask, hidden_from
from batchspec.fast.collator import Collator, renderer_of
from batchspec.fast.columns import check_pieces
from batchspec.fast.kernels import Ints
from batchspec.fast.kernels.layout import cut_sides
from batchspec.fast.layout import Batch, Layout, Output, Recipe, boundaries, lay_out, share_prompts
from batchspec.fast.plan import Rows
from batchspec.fast.source import NOTHING, Source
from batchspec.fast.store import TokenStore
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
        self._used = preference_keys(self._options)

    def _collate(self, source: Source, indices: Ints, flat: bool) -> tuple[Batch, Layout]:
        keys = source._keys(self._used)
        form = preference_form(keys)
        self._options.check_form(form)
        if "image_spans" in keys:
            self._options.check_vision()
        batch, layout = self._render(source, keys, indices, form, flat)
        if form is UNPAIRED and "KL_completion_ids" in keys:
            mismatched = self._render(source, keys, indices, MISMATCHED, flat)[0]
            batch |= {f"KL_{key}": value for key, value in mismatched.items()}
        for key in form.numbers:
            if key in keys:
                batch[key] = source._numbers(key)[indices]
        return batch, layout

    def _collate_rows(self, store: TokenStore, rows: Rows) -> tuple[Batch, Layout]:
        lengths = store.lengths
        check_pieces(rows, lengths)
        for piece in np.flatnonzero(rows.lengths != lengths[rows.documents])[:1]:
            raise faults.partial_pair(rows._piece(piece))
        return self._collate(store, store._read_indices(rows.documents), self._options.padding_free)

    def _render(
        self, source: Source, keys: Collection[str], indices: Ints, form: PreferenceForm, flat: bool
    ) -> tuple[Batch, Layout]:
        options = self._options
        parts = ("prompt" if form.prompt else None, *form.sides)
        ids = tuple(part and f"{part}_ids" for part in parts)
        outputs = [Output("input_ids", ids, options.pad_token_id)]
        for name, padding in options.extra_columns.items():
            outputs.append(Output(name, tuple(part and f"{part}_{name}" for part in parts), padding))
            for part in filter(None, parts):
                source._lists(f"{part}_{name}", like=f"{part}_ids")

        prompts, firsts, seconds = (
            source._lists(name).lengths if name else NOTHING for name in (*ids, None)[:3]
        )
        images = source._images(keys, prompts)
        cut = cut_sides(indices, prompts, firsts, seconds, *images, *self._window, options.align_prompts)
        layout = lay_out(
            share_prompts(*cut) if options.share_prompt else cut,
            len(indices) * len(form.sides),
            flat,
            options,
        )
        derived: tuple[str, ...] = (
            ("position_ids", "seq_idx", "side_ids") if options.padding_free else ("attention_mask",)
        )
        derived = (*derived, "completion_mask") if form.prompt else derived
        recipe = Recipe(tuple(outputs), derived, paired=len(form.sides) == 2, keep_end=self._window[1])
        batch = renderer_of(source).render(layout, recipe)
        if options.padding_free:
            batch |= {"num_pairs": len(indices)} | (
                {"use_cache": False} if options.share_prompt else boundaries(layout)
            )
        return batch, layout

    def _finish(self, batch: Batch) -> Batch:
        if not self._options.share_prompt:
            return batch
        if self._options.return_tensors == "np":
            return batch | {
                "attention_mask": additive(hidden_from(batch, np.arange(batch["seq_idx"].shape[1])))
            }
        return batch | {
            "attention_mask": (block_mask if self._options.shared_mask == "block" else additive_mask)(batch)
        }
