"""The one way into a model: hooks around its backbone, which give each batch its layout."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from batchspec.spec import InputError, OptionError
from batchspec.spec.shapes import Batch
from batchspec.train.model import lengths, prefixes
from batchspec.train.model.boundaries import BOUNDARY_KEYS, TREE_KEYS, keep_apart, read_segments, read_trees
from batchspec.train.model.check import isolation
from batchspec.train.model.check.probes import PADDING, Prober, probing
from batchspec.train.model.finding import Conditions, argument_names, find_backbones
from batchspec.train.model.heads import WANTED, share_head
from batchspec.train.model.layers.audit import AUDIT, AttentionAudit
from batchspec.train.model.layers.interface import refuse_settings, switch_attention, switch_back
from batchspec.train.model.layers.recurrence import RecurrentBlock, Shortcuts, find_mixers
from batchspec.train.model.layout import (
    LAYOUT,
    Forest,
    Unservable,
    empty_mask,
    keywords_in,
    mask_with_keywords,
)
from batchspec.train.model.lengths import Extent
from batchspec.train.model.notices import SharingNotices
from batchspec.train.model.pictures.sharing import PictureSharing
from batchspec.train.model.prefixes import PaddedRows, SharedRow
from batchspec.train.model.replacements import Replacements
from batchspec.train.upstream import transformers as upstream

_PASSAGE = "batchspec_passage"
_WORTH_SHARING = 0.97  # A packed batch that would keep more of its tokens than this is computed as it is.


@dataclass
class SharingCounts:
    """The batches so far that had gradients."""

    positions: int = 0
    tokens: int = 0
    tokens_computed: int = 0


@dataclass(frozen=True, eq=False)
class _Passage:
    """Travels with a batch, so that an inner backbone leaves it alone. Layers get it too, so it holds no module."""

    backbone_number: int
    row: SharedRow | None = None
    is_wanted: Tensor | None = None
    expects_cache: bool = False
    wants_tuple: bool = False


def gate_of(model: PreTrainedModel) -> "Gate | None":
    gate: Gate | None = vars(model).get("batchspec_gate")
    return gate


@contextmanager
def opening(model: PreTrainedModel) -> Iterator["Gate"]:
    """The model's gate, to be set and proved. After an error, the model is as it was."""
    refuse_settings(model)
    gate = gate_of(model) or Gate(model)
    before = gate.extent, gate.shares
    try:
        yield gate
    except BaseException:
        gate.extent, gate.shares = before
        gate.remove_if_unused()
        raise


def refusal(model: PreTrainedModel, reason: str, branches: bool) -> OptionError:
    name = type(model).__name__
    if branches:
        return OptionError(f"{name} cannot share prefixes: {reason}. Leave use_sharing out.", "SHARE-3")
    return OptionError(
        f"{name} cannot attend by segment: {reason}. Leave use_attention out, and ask check_model whether its own "
        "attention keeps packed documents apart.",
        "COLL-7",
    )


class Gate:
    """Stands around a model's backbone. No batch gets a layout before the model is proved right for its kind.

    Attributes:
        extent: The packed batches that the model will get. None while they go to its own attention.
        shares: Whether a padded batch is computed as its prefix tree.
        counts: What that has saved.
        notices: The warnings about it.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self.extent: Extent | None = None
        self.shares = False
        self.counts, self.notices = SharingCounts(), SharingNotices(type(model).__name__)
        self._model, backbones = model, find_backbones(model)
        self._proved: list[tuple[Conditions, bool]] = []
        self._is_proving = self._has_trained = False
        self._audit: AttentionAudit | None = None
        self._counts_real_tokens = False  # Whether a token's position leaves padding out, or is its column.
        self._heeds_left_padding = False
        self._pools = any(kind.__name__.endswith("ForSequenceClassification") for kind in type(model).__mro__)

        self._hooks = []
        blocks = find_mixers(backbones[-1])
        self._recurs = bool(blocks)
        for number, backbone in enumerate(backbones):
            enter = partial(self._enter, number, argument_names(backbone))
            self._hooks.append(backbone.register_forward_pre_hook(enter, with_kwargs=True))
            self._hooks.append(backbone.register_forward_hook(partial(self._leave, number), with_kwargs=True))
        shortcuts: Shortcuts = {}
        for block, mixers in blocks.items():
            self._hooks += RecurrentBlock(block, mixers, shortcuts).hooks
        self._head_hooks: list[torch.utils.hooks.RemovableHandle] = []
        self._pictures = PictureSharing.around(backbones, self)

        # Mamba has no use for positions, so its modules pass on nothing but the mask. PEFT skips a hook on the model.
        self._needs_carrier = self._recurs and "position_ids" not in argument_names(backbones[-1])
        self._replaced = Replacements()
        if self._needs_carrier:
            self._wrap_method("forward", _carry_boundaries)
        if hasattr(model, "init_continuous_batching"):
            self._wrap_method("init_continuous_batching", partial(_with_own_attention, model))
        upstream.copy_configuration(model)
        switch_attention(model)
        model.batchspec_gate = self

    def _wrap_method(self, name: str, wrapper: Callable[..., Any]) -> None:
        method = getattr(self._model, name)
        self._replaced.set(self._model, name, update_wrapper(partial(wrapper, method), method))

    def share(self) -> None:
        self.shares = True
        self._head_hooks = self._head_hooks or share_head(self._model)

    def remove_if_unused(self) -> None:
        while self._head_hooks and not self.shares:
            self._head_hooks.pop().remove()
        if self.shares or self.extent is not None:
            return
        for hook in self._hooks:
            hook.remove()
        if self._pictures is not None:
            self._pictures.remove()
        self._replaced.undo()
        switch_back(self._model)
        del self._model.batchspec_gate

    def is_proved(self, conditions: Conditions, branches: bool) -> bool:
        return (conditions, branches) in self._proved

    def prove(self, prober: Prober, branches: bool, by_gradient: bool = True) -> None:
        """Raise `Unservable` unless the model is right on packed batches, or on trees, under the present conditions."""
        shared_before, self.shares, self._is_proving = self.shares, branches, True
        try:
            with probing(prober.model, prober.device):
                self._audit_layers(prober, branches)
                if branches:
                    self._prove_trees(prober, by_gradient)
                else:
                    verdict = isolation.judge_packing(prober, self.extent or Extent(), "it", by_gradient)
                    if not verdict:
                        raise Unservable(verdict.message.rstrip("."))
        except (torch.OutOfMemoryError, Unservable):
            raise
        except Exception as error:  # A model that reads its mask can fail in any way on an empty one.
            raise Unservable(isolation.describe_failure(prober.model, error)) from error
        finally:
            self.shares, self._is_proving, self._audit = shared_before, False, None
        self._proved.append((Conditions.of(prober.model, prober.device), branches))

    def _audit_layers(self, prober: Prober, branches: bool) -> None:
        self._audit = audit = AttentionAudit()
        prober.run(isolation.audit_batch(prober, Extent() if branches else self.extent or Extent(), branches))
        self._audit = None
        if audit.layers == 0 and not self._recurs:
            raise Unservable("its layers do not attend through transformers' AttentionInterface")

    def _prove_trees(self, prober: Prober, by_gradient: bool) -> None:
        if by_gradient:
            isolation.refuse_leaking_branches(prober)
        self._heeds_left_padding = False
        for self._counts_real_tokens in (False, True):
            if isolation.shares_rightly(prober, self._unshared, before=PADDING):
                return
        self._counts_real_tokens, self._heeds_left_padding = False, True
        if not isolation.shares_rightly(prober, self._unshared, before=0):
            raise Unservable("it gives a shared prefix other results than a padded batch")

    @contextmanager
    def _unshared(self) -> Iterator[None]:
        self.shares = False
        yield
        self.shares = True

    @torch.compiler.disable
    def _prove_in_place(
        self, number: int, backbone: PreTrainedModel, device: torch.device, branches: bool
    ) -> None:
        """Check the backbone from inside its call, where FSDP and ZeRO have gathered the weights."""

        def gather_weights() -> None:
            """FSDP takes the check's backward pass for the end of a step, and shards the weights again."""
            for module in self._model.modules():
                if hasattr(module, "unshard") and backbone in module.modules():
                    module.unshard()

        def forward(**batch: Any) -> Any:
            gather_weights()
            _, marked = self._enter(number, [], backbone, (), batch) or ((), batch)
            return self._leave(number, backbone, (), marked, backbone.forward(**marked))

        # What a token sees does not depend on the precision, so one backward pass of the whole model is enough.
        by_gradient = not any(kind == branches for _, kind in self._proved)
        try:
            self.prove(Prober(backbone, forward, device), branches, by_gradient)
        except Unservable as error:
            raise refusal(backbone, error.reason, branches) from None
        gather_weights()

    def _enter(
        self,
        number: int,
        names: list[str],
        backbone: PreTrainedModel,
        arguments: tuple[Any, ...],
        options: Batch,
    ) -> tuple[tuple[Any, ...], Batch] | None:
        batch = dict(zip(names, arguments)) | options
        if "tree_ids" in batch:
            batch["input_ids"] = batch.pop("tree_ids")
        tokens = batch.get("inputs_embeds") if batch.get("input_ids") is None else batch["input_ids"]
        if tokens is None or _PASSAGE in batch or upstream.batches_continuously(batch):
            return None
        if self._needs_carrier:
            batch |= keywords_in(batch.get("attention_mask"))
        passage = _Passage(number, is_wanted=batch.pop(WANTED, None))

        layout = None
        if "run_lengths" in batch:
            layout = read_trees(batch, tokens)
        elif self.extent is not None or self.shares:
            layout = read_segments(batch, tokens)
        if layout is not None:
            return (), self._by_layout(backbone, batch, tokens, layout, passage)
        if self.extent is not None:
            batch |= keep_apart(batch)
        if self.shares:
            return (), self._share(backbone, batch, tokens, passage)
        return (), batch if passage.is_wanted is None else batch | {_PASSAGE: passage}

    def _by_layout(
        self, backbone: PreTrainedModel, batch: Batch, tokens: Tensor, layout: Forest, passage: _Passage
    ) -> Batch:
        """A packed batch, or one of trees. Under sharing, a packed one becomes a tree if its segments begin alike."""
        self._refuse_unchecked_length(backbone, layout)
        row = self._share_segments(backbone, batch, layout) if self.shares else None
        branches = self.shares or layout.parents is not None
        self._require_proof(passage.backbone_number, backbone, tokens.device, branches)
        if row is None:
            return self._with_layout(backbone, batch, tokens, layout, passage)
        unpacked = {key: value for key, value in batch.items() if key not in (*BOUNDARY_KEYS, "seq_idx")}
        return self._with_row(backbone, unpacked, row, passage)

    @torch.compiler.disable
    def _share_segments(self, backbone: PreTrainedModel, batch: Batch, layout: Forest) -> SharedRow | None:
        places, row = int(layout.host_bounds[-1]), None
        if layout.parents is None and prefixes.other_input(backbone, batch | {"seq_idx": None}) is None:
            offsets = layout.host_bounds.unique_consecutive().long().numpy()
            row = SharedRow.of(PaddedRows.of(batch, False), layout.bounds.device, offsets)
            if row.ids.numel() > _WORTH_SHARING * places:
                row = None
        self._count(places, places, row)
        return row

    def _count(self, positions: int, tokens: int, row: SharedRow | None) -> None:
        if torch.is_grad_enabled() and not self._is_proving:
            self.counts.positions += positions
            self.counts.tokens += tokens
            self.counts.tokens_computed += positions if row is None else row.ids.numel()

    def _require_proof(
        self, number: int, backbone: PreTrainedModel, device: torch.device, branches: bool
    ) -> None:
        if not self._is_proving and not self.is_proved(Conditions.of(backbone, device), branches):
            self._prove_in_place(number, backbone, device, branches)

    def _refuse_unchecked_length(self, backbone: PreTrainedModel, layout: Forest) -> None:
        config = backbone.config.get_text_config()
        if self._is_proving or self.extent is None or lengths.position_threshold(config) is None:
            return
        longest, bound = (layout.paths or layout).longest, lengths.longest_segment(config, self.extent)
        if longest > bound:
            raise InputError(
                f"a segment has {longest} tokens, but this model changes with length and was checked up to "
                f"{bound}. Cut the batch, or call use_attention with a larger max_length.",
                "COLL-7",
            )

    def _with_layout(
        self, backbone: PreTrainedModel, batch: Batch, tokens: Tensor, layout: Forest, passage: _Passage
    ) -> Batch:
        switch_attention(backbone)
        keywords: Batch = {LAYOUT: layout} if self._audit is None else {LAYOUT: layout, AUDIT: self._audit}
        mask = mask_with_keywords(tokens, keywords) if self._needs_carrier else empty_mask(tokens)
        return batch | keywords | {"attention_mask": mask, "use_cache": False, _PASSAGE: passage}

    @torch.compiler.disable
    def _share(self, backbone: PreTrainedModel, batch: Batch, tokens: Tensor, passage: _Passage) -> Batch:
        """A padded batch as its prefix tree, if nothing stands in the way."""
        whole = batch | {_PASSAGE: passage}
        if prefixes.generates(backbone, batch):
            if backbone.training and torch.is_grad_enabled():
                self.notices.name_obstacle("a cache, as in prefix tuning,")
            return batch
        if not prefixes.is_padded(batch):
            return whole
        self._require_proof(passage.backbone_number, backbone, tokens.device, branches=True)
        if backbone.training and not self._has_trained:  # Adapters may have brought dropout since the call.
            self._has_trained = True
            self.notices.name_noise(backbone)

        if self._pictures is not None and self._pictures.take(backbone, whole):
            return whole
        row = self.plan_tree(backbone, batch)
        self.count_padded(batch, row)
        return whole if row is None else self._with_row(backbone, batch, row, passage)

    def count_padded(self, batch: Batch, row: SharedRow | None) -> None:
        tokens = batch["inputs_embeds"] if batch.get("input_ids") is None else batch["input_ids"]
        positions, mask = tokens.shape[:2].numel(), batch.get("attention_mask")
        self._count(positions, positions if mask is None else int(mask.count_nonzero()), row)

    def _with_row(self, backbone: PreTrainedModel, batch: Batch, row: SharedRow, passage: _Passage) -> Batch:
        wants_tuple = batch.get("return_dict") is False or not backbone.config.return_dict
        passage = _Passage(
            passage.backbone_number,
            row,
            passage.is_wanted,
            prefixes.expects_cache(backbone, batch),
            wants_tuple,
        )
        batch = batch | {"input_ids": row.ids, "position_ids": row.positions, "return_dict": True}
        return self._with_layout(backbone, batch, row.ids, row.layout, passage)

    def plan_tree(self, backbone: PreTrainedModel, batch: Batch) -> SharedRow | None:
        obstacle = prefixes.other_input(backbone, batch)
        if obstacle is None:
            rows = PaddedRows.of(batch, self._counts_real_tokens)
            if not self._is_proving:
                obstacle = prefixes.heeded_padding(backbone, rows, self._recurs, self._pools)
                if self._heeds_left_padding and rows.has_left_padding():
                    obstacle = "padding before real tokens, which this model does not ignore,"
        if obstacle is not None:
            self.notices.name_obstacle(obstacle)
            return None
        return SharedRow.of(rows, batch["input_ids"].device) if rows.is_real.any() else None

    def _leave(
        self, number: int, backbone: PreTrainedModel, arguments: object, batch: Batch, output: Any
    ) -> Any:
        passage: _Passage | None = batch.get(_PASSAGE)
        if passage is None or passage.backbone_number != number:
            return output
        if passage.row is not None:
            output = passage.row.spread_output(output, passage.is_wanted, passage.expects_cache)
            return output.to_tuple() if passage.wants_tuple else output
        if passage.is_wanted is not None:
            hidden = output.last_hidden_state
            output["last_hidden_state"] = hidden[passage.is_wanted.to(hidden.device)][None]
        return output


def _with_own_attention(
    model: PreTrainedModel, method: Callable[..., Any], *arguments: Any, **options: Any
) -> Any:
    """Continuous batching refuses any other name. The next batch with a layout brings ours back."""
    switch_back(model)
    return method(*arguments, **options)


def _carry_boundaries(forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Put a batch's boundaries in its mask, from which the gate takes them again."""
    positions = options.get("position_ids")
    if "tree_ids" in options:
        options["input_ids"] = options.pop("tree_ids")
    if positions is not None:
        keywords = {key: options.get(key) for key in ("attention_mask", "position_ids", *BOUNDARY_KEYS)}
        keywords |= {key: options[key] for key in TREE_KEYS if key in options}
        options["attention_mask"] = mask_with_keywords(positions, keywords)
    return forward(*arguments, **options)
