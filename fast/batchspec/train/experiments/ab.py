"""A short training run on one slice, from the same weights, with packing off and then on."""

import copy
import time
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from transformers import PreTrainedModel

from batchspec.data.engines import Advance
from batchspec.data.readers.corpus import Progress
from batchspec.fast import SFTCollator, TokenStore, plan_packing
from batchspec.fast.core.randomness import permutation
from batchspec.fast.core.rows import take_rows
from batchspec.spec import InputError, OptionError
from batchspec.spec.columns import IGNORE
from batchspec.spec.options.checks import check_integer
from batchspec.spec.shapes import Batch, JsonObject
from batchspec.train.model.attention import choose_attention
from batchspec.train.model.check.probes import Prober
from batchspec.train.model.lengths import Extent


@dataclass(kw_only=True)
class Settings:
    """What both runs share."""

    model: str
    max_length: int
    examples: int
    held_out: int
    batch_size: int
    learning_rate: float
    dtype: str
    seed: int

    def __post_init__(self) -> None:
        for name in ("max_length", "examples", "held_out", "batch_size"):
            check_integer(name, getattr(self, name), None)
        check_integer("seed", self.seed, None, low=0)
        if not self.learning_rate > 0:
            raise OptionError(f"learning_rate={self.learning_rate} is not allowed. Use a number above 0.")


def _autocast(device: torch.device, settings: Settings) -> torch.autocast:
    return torch.autocast(device.type, getattr(torch, settings.dtype), enabled=settings.dtype != "float32")


class _Run:
    """A copy of the model, with weights in float32."""

    def __init__(self, model: PreTrainedModel, settings: Settings) -> None:
        self.model, self.device, self.settings = copy.deepcopy(model), model.device, settings

    def loss(self, batch: Batch) -> torch.Tensor:
        inputs = {
            key: value.to(self.device) if torch.is_tensor(value) else value for key, value in batch.items()
        }
        with _autocast(self.device, self.settings):
            return self.model(**inputs | {"use_cache": False}).loss

    @torch.no_grad()
    def held_out_loss(self, batches: list[Batch]) -> float:
        self.model.eval()
        targets = [int((batch["labels"][:, 1:] != IGNORE).sum()) for batch in batches]
        return sum(float(self.loss(batch)) * count for batch, count in zip(batches, targets)) / sum(targets)

    def train(
        self, batches: Iterable[Batch], collator: SFTCollator, settings: Settings, advance: Advance
    ) -> JsonObject:
        torch.manual_seed(settings.seed)
        optimizer = torch.optim.AdamW(self.model.train().parameters(), lr=settings.learning_rate)
        scaler = torch.amp.GradScaler(self.device.type, enabled=settings.dtype == "float16")
        curve, began = [], time.perf_counter()
        for batch in batches:
            scaler.scale(loss := self.loss(batch)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            # It waits for the device.
            curve.append({"tokens": collator.ledger.tokens_out, "loss": loss.item()})
            advance(1)
        seconds, ledger = time.perf_counter() - began, collator.ledger
        return {
            "seconds": seconds,
            "steps": len(curve),
            "tokens": ledger.tokens_out,
            "positions": ledger.tokens_out + ledger.padding,
            "tokens_per_second": ledger.tokens_out / seconds,
            "examples_per_step": ledger.documents_in / len(curve),
            "curve": curve,
        }


def compare(model: PreTrainedModel, store: TokenStore, settings: Settings, progress: Progress) -> JsonObject:
    """Train both ways for one pass over the slice, and measure. Padding is masked by position, so it is id 0."""
    length, size = settings.max_length, settings.batch_size
    store, screened = SFTCollator(0, max_length=length).screen(store)
    held = min(settings.held_out, len(store) // 2)
    if held == 0:
        raise InputError(
            f"the slice is empty: of {screened.documents_in} examples, {len(store)} have a target within "
            f"{length} tokens, and two are needed. Use more data, or raise --max-length."
        )
    order = permutation(len(store), settings.seed)
    held_out = [
        SFTCollator(0, max_length=length).gather(store, order[:held][low : low + size])
        for low in range(0, held, size)
    ]
    store = store.take_examples(order[held:][: settings.examples])
    _check_fit(
        model,
        [*held_out, SFTCollator(0, max_length=length, padding_free=True).gather(store, range(len(store)))],
        length,
    )
    # Before the runs copy the model, so that neither pays for the check.
    way_out = "Do not pack for it, or try another --attn-implementation."
    with _autocast(model.device, settings):
        choose_attention(Prober(model, model, model.device), Extent.of_rows(length), "auto", way_out)

    plan = plan_packing(store.lengths, length)
    rows = take_rows(plan, permutation(len(plan), settings.seed))
    runs, before = {}, _Run(model, settings).held_out_loss(held_out)
    for name, count in (("unpacked", len(store)), ("packed", len(rows))):
        run, collator = _Run(model, settings), SFTCollator(0, max_length=length)
        run.loss(held_out[0]).backward()  # Start-up costs belong to neither run.
        run.model.zero_grad()
        spans = [slice(low, low + size) for low in range(0, count, size)]
        batches = (
            collator.gather_rows(store, rows[span])
            if name == "packed"
            else collator.gather(store, np.arange(count)[span])
            for span in spans
        )
        runs[name] = run.train(batches, collator, settings, progress(f"Training {name}", len(spans)))
        runs[name]["held_out_loss"] = run.held_out_loss(held_out)
    return {
        "examples": len(store),
        "held_out": held,
        "ledger": screened.to_dict(),
        "weights_ignored": "loss_weights" in held_out[0],
        "held_out_loss_before": before,
        "predicted_speedup": runs["unpacked"]["positions"] / runs["packed"]["positions"],
        "measured_speedup": runs["unpacked"]["seconds"] / runs["packed"]["seconds"],
        "runs": runs,
    }


def _check_fit(model: PreTrainedModel, batches: list[Batch], max_length: int) -> None:
    config = model.config.get_text_config()
    if max_length > (most := getattr(config, "max_position_embeddings", max_length)):
        raise OptionError(f"the model has {most} positions. Use a --max-length of at most that.")
    if (
        top := max(int(batch[key].max()) for batch in batches for key in ("input_ids", "labels"))
    ) >= config.vocab_size:
        raise InputError(
            f"the data has the id {top}, but the model has {config.vocab_size} tokens. Use its tokenizer."
        )
