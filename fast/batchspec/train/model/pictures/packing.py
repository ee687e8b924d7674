"""The model check for pictures: examples from the real processor are run packed, and each alone.

Positions, and what each token sees, are judged exactly. A tolerance can only add a refusal.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from batchspec.fast import VisionSFTCollator
from batchspec.fast.vision.collators import pending_check
from batchspec.spec import OptionError
from batchspec.spec.options.checks import check_choice
from batchspec.spec.shapes import Batch, Example
from batchspec.train.model.attention import ATTENTIONS, AttentionChoice, choose_attention
from batchspec.train.model.check.isolation import describe_failure, share_of, tolerance_of
from batchspec.train.model.check.probes import Prober, probing
from batchspec.train.model.finding import find_backbones, find_model, has_weights
from batchspec.train.model.gate import gate_of
from batchspec.train.model.layers.audit import noise_like
from batchspec.train.model.layout import Unservable
from batchspec.train.model.lengths import Extent

# A stranger's picture has none of the values that the probe's has, so a pixel tells whose it is in any layout.
_DARK, _BRIGHT = (10, 100), (155, 245)
_WIDE, _TALL = (56, 140), (112, 56)
_WAY_OUT = "Train it on padded batches."


def pack_images(
    model: torch.nn.Module, collator: VisionSFTCollator, *, attention: AttentionChoice = "auto"
) -> VisionSFTCollator:
    """Prepare a vision-language model for packed batches, and return a collator that packs for it.

    It is what `use_packing` does, for a loop of your own. The model attends by segment where it can, as after
    `use_attention`. Then examples with pictures are run packed and alone. Call it on the device and under the
    autocast that training will use.

    Args:
        model: A loaded transformers model, or a wrapper of one such as PEFT's.
        collator: A collator with the model's processor. The result shares its ledger.
        attention: As in `use_packing`.

    Raises:
        OptionError: If a packed example would not get the logits that it has alone. The model is left as it was.
    """
    inner = find_model(model)
    check_choice("attention", attention, ATTENTIONS, None)
    if not isinstance(collator, VisionSFTCollator):
        raise OptionError(f"pack_images takes a VisionSFTCollator, not a {type(collator).__name__}.", "VIS-6")
    if not has_weights(inner):
        raise OptionError(
            f"{type(inner).__name__} has weights that are empty or on the meta device, so it cannot be checked. "
            "Load them first.",
            "VIS-6",
        )
    packing = pending_check(collator, inner.config)
    extent = Extent.of_rows(collator.options.max_length)
    prepare_for_pictures(Prober(inner, model, inner.device), packing, extent, attention, _WAY_OUT)
    return packing


def prepare_for_pictures(
    prober: Prober, collator: VisionSFTCollator, extent: Extent, attention: str, way_out: str
) -> None:
    """`choose_attention`, and then the check with pictures. A refusal leaves the model as it was."""
    gate = gate_of(prober.model)
    extent_before = None if gate is None else gate.extent
    try:
        check = _PictureCheck(prober, collator)
        text_prober = check.text_prober()
    except ValueError as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise _refusal(
            prober, f"its processor refuses the examples of the check ({cause})", way_out
        ) from error
    choose_attention(text_prober, extent, attention, way_out)
    reason = _why_not(prober, check)
    if reason is None:
        return
    if (gate := gate_of(prober.model)) is not None:
        gate.extent = extent_before
        gate.remove_if_unused()
    raise _refusal(prober, reason, way_out)


def _refusal(prober: Prober, reason: str, way_out: str) -> OptionError:
    return OptionError(
        f"{type(prober.model).__name__} cannot pack examples with images: {reason}. {way_out}", "VIS-6"
    )


def _why_not(prober: Prober, check: "_PictureCheck") -> str | None:
    try:
        with probing(prober.model, prober.device):
            check.run()
    except torch.OutOfMemoryError:
        raise
    except Unservable as error:
        return error.reason
    except Exception as error:  # A model that knows no boundaries can fail in any way on them.
        return describe_failure(prober.model, error)
    return None


class _ProberWithAxes(Prober):
    def run(self, batch: Batch) -> Tensor:
        if "cu_seq_lens_q" in batch:
            batch = batch | {"position_ids": batch["position_ids"].expand(4, -1, -1)}
        return super().run(batch)


class _Pass(NamedTuple):
    """What a model has made of a batch.

    Attributes:
        hidden: Its last hidden states.
        embeddings: What its language model got, with the pictures' features in place.
        positions: What its language model got as positions, if anything.
    """

    hidden: Tensor
    embeddings: Tensor
    positions: Tensor | None


class _PictureCheck:
    """Its *probe* is an example with a picture. A stranger with another picture goes before it in a row."""

    def __init__(self, prober: Prober, collator: VisionSFTCollator) -> None:
        self._prober = prober
        self._collator = collator.with_options(max_length=None, untrainable="keep", return_tensors="pt")
        self._random = np.random.default_rng(0)
        self._probe, self._stranger = self._example(_DARK, _WIDE), self._example(_BRIGHT, _TALL)
        self._alone = self._collator([self._probe])
        self._length = int(self._alone["attention_mask"].sum())

    def text_prober(self) -> Prober:
        """For the check on text, whose packed batches must have the axes of positions that the collator's have."""
        prober = self._prober
        has_axes = self._pack([self._example(_BRIGHT)])["position_ids"].ndim == 3
        return _ProberWithAxes(prober.model, prober.forward, prober.device) if has_axes else prober

    def run(self) -> None:
        """Raise `Unservable` at the first difference."""
        self._refuse_other_sight()
        twice, text = self._example(_BRIGHT, _TALL, _WIDE), self._example(_BRIGHT)
        other_picture = self._run(self._collator([self._example(_BRIGHT, _WIDE)])).hidden
        full_effect = (other_picture - self._run(self._alone).hidden)[0, : self._length]
        for rows in ([[self._stranger], [text, twice, self._probe]], [[text, text]]):
            packed = self._run(self._pack(*rows))
            start = 0
            for example in rows[-1]:
                start += self._refuse_other_results(packed, start, example, full_effect)

    def _example(self, values: tuple[int, int], *shapes: tuple[int, int]) -> Example:
        pictures = [self._random.integers(*values, (*shape, 3), dtype=np.uint8) for shape in shapes]
        prompt = f"See {self._collator.processing.marker} here. " * len(pictures)
        return {"images": pictures, "prompt": f"{prompt}What is it?", "completion": " It is noise."}

    def _pack(self, *rows: Sequence[Example]) -> Batch:
        measured = self._collator.measure([example for row in rows for example in row])
        pieces = iter((index, 0, length) for index, length in enumerate(measured.lengths.tolist()))
        return self._collator.gather_rows(measured, [[next(pieces) for _ in row] for row in rows])

    def _run(self, batch: Batch) -> _Pass:
        inputs = {key: self._placed(value) for key, value in batch.items() if key != "labels"}
        given: Batch = {}
        language_model = find_backbones(self._prober.model)[-1]
        with language_model.register_forward_pre_hook(
            lambda module, arguments, options: given.update(options), with_kwargs=True
        ):
            hidden = self._prober.run(inputs | {"use_cache": False})
        if given.get("inputs_embeds") is None:
            raise Unservable("its images do not enter its language model as embeddings of tokens")
        return _Pass(hidden, given["inputs_embeds"], given.get("position_ids"))

    def _placed(self, value: Any) -> Any:
        """`Prober` moves tensors, but not the masks for each kind of layer."""
        if isinstance(value, dict):
            return {name: mask.to(self._prober.device) for name, mask in value.items()}
        return value

    def _sight(self, batch: Batch, start: int, end: int) -> tuple[Tensor, Tensor]:
        """What a row's tokens from `start` to `end` see: a mask of its tokens, and the values of the pixels."""
        pixels = batch["pixel_values"].detach().requires_grad_()
        with torch.enable_grad():
            result = self._run(batch | {"pixel_values": pixels})
            judged = result.hidden[0, start:end]
        if not result.embeddings.requires_grad:
            raise Unservable("no gradient reaches its images, so nothing proves what a token sees")
        at_tokens, at_pixels = torch.autograd.grad(
            judged, (result.embeddings, pixels), noise_like(judged), materialize_grads=True
        )
        if not (at_tokens.isfinite().all() and at_pixels.isfinite().all()):
            raise Unservable("its gradients are not finite, so nothing proves what a token sees")
        return at_tokens[0].ne(0).any(dim=-1).cpu(), pixels.detach()[at_pixels != 0]

    def _refuse_other_sight(self) -> None:
        packed = self._pack([self._stranger, self._probe])
        start, length = int(packed["cu_seq_lens_q"][1]), self._length
        tokens, pixels = self._sight(packed, start, start + length)
        if not len(pixels):
            raise Unservable("no gradient reaches its images, so nothing proves what a token sees")
        if tokens[:start].any():
            raise Unservable("it lets packed examples with images see each other")
        if not torch.isin(pixels, self._alone["pixel_values"]).all():
            raise Unservable("an example sees the image of its neighbour")

        # Some models let the tokens of a picture, or of a whole prompt, see those after them.
        is_picture = torch.isin(
            self._alone["input_ids"][0], torch.tensor(self._collator.processing.placeholders)
        )
        end = int(is_picture.nonzero()[0]) + 1
        ahead_alone = self._sight(self._alone, 0, end)[0][end:length]
        ahead_packed = self._sight(packed, start, start + end)[0][start + end : start + length]
        if not ahead_packed.equal(ahead_alone):
            raise Unservable(
                "an image attends both ways, and in a packed row it sees other tokens than alone"
            )

    def _refuse_other_results(self, packed: _Pass, start: int, example: Example, full_effect: Tensor) -> int:
        """Compare an example with its place in the last row of a packed batch, and return its length."""
        batch = self._collator([example])
        alone, length = self._run(batch), int(batch["attention_mask"].sum())
        if alone.positions is not None and packed.positions is not None:
            expected = _axes(alone.positions)[..., :length]
            if (_axes(packed.positions)[..., start : start + length] != expected).any():
                raise Unservable("a packed example gets other positions than it has alone")
        change = packed.hidden[-1, start : start + length] - alone.hidden[0, :length]
        if share_of(change, full_effect) > tolerance_of(self._prober):
            raise Unservable("a packed example gets other logits than it has alone")
        return length


def _axes(positions: Tensor) -> Tensor:
    """The last row's positions, on one axis or in time, height and width. A fourth axis only marks boundaries."""
    return positions[-1:] if positions.ndim == 2 else positions[-3:, -1]
