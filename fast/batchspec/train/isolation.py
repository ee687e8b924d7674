"""Whether a model really keeps packed documents apart."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from batchspec.fast import SFTCollator, TokenStore

_BEFORE, _PROBE = 9, 7
_LEAK = 0.01
# By the bytes of the model's type. Half precision rounds differently at another shape.
_DRIFT = {
    4: 0.01,
    2: 0.5,
}


@dataclass(frozen=True)
class Isolation:
    """The verdict on a model. It is true when the model isolates documents.

    Both figures are changes in a document's logits, as shares of the change that full attention to the document
    before it would make.

    Attributes:
        isolates: Whether a packed document gets the logits that it has alone.
        leak: The change when only the document before it is replaced. It is exactly 0 in most sound models, in any
            precision, because the shapes stay the same.
        drift: The change from running it alone. It catches positions that do not restart.
        message: The verdict in words.
    """

    isolates: bool
    leak: float
    drift: float
    message: str

    def __bool__(self) -> bool:
        return self.isolates


def check_model(model: Any) -> Isolation:
    """Run packed and padding-free batches through a loaded causal language model, as it is configured.

    It needs no tokenizer, and leaves the model's mode and the random generators as they were.
    """
    embeddings = model.get_input_embeddings()
    special = {
        value
        for name, value in vars(model.config).items()
        if name.endswith(("token_id", "token_index")) and isinstance(value, int)
    }
    usual = [
        token for token in range(min(model.config.get_text_config().vocab_size, 2000)) if token not in special
    ]
    ids = np.random.default_rng(0).choice(usual, (3, _BEFORE))
    store = TokenStore.from_examples({"input_ids": own} for own in (ids[0], ids[1], ids[2, :_PROBE]))
    probe, device = (2, 0, _PROBE), embeddings.weight.device

    def logits(batch: dict[str, Any]) -> Any:
        inputs = {
            key: value.to(device) if torch.is_tensor(value) else value
            for key, value in batch.items()
            if key != "labels"
        }
        return model(**inputs).logits[-1, -_PROBE:].float()

    name = f"{type(model).__name__} with {getattr(model.config, '_attn_implementation', None)} attention"
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            alone = logits({"input_ids": torch.tensor(ids[2:, :_PROBE])})
            joined = [
                logits({"input_ids": torch.tensor(np.append(ids[first], ids[2, :_PROBE])[None])})
                for first in (0, 1)
            ]
            leak = drift = 0.0
            for flat in (False, True):
                collator = SFTCollator(usual[0], padding_free=flat)
                try:
                    packed = [
                        logits(collator.gather_rows(store, [[probe], [(first, 0, _BEFORE), probe]]))
                        for first in (0, 1)
                    ]
                except (TypeError, ValueError) as error:
                    return Isolation(False, 1.0, 1.0, f"{name} does not take packed batches: {error}")
                leak = max(leak, _share(packed[0] - packed[1], joined[0] - joined[1]))
                drift = max(drift, _share(packed[0] - alone, joined[0] - alone))
    finally:
        for module, training in modes.items():
            module.training = training

    half = (
        embeddings.weight.element_size() < 4
        or torch.is_autocast_enabled(device.type)
        or hasattr(model, "_original_forward")
    )
    if leak > _LEAK * (10 if half else 1):
        return Isolation(False, leak, drift, f"{name} lets packed documents see each other.")
    if drift > _DRIFT[2 if half else 4]:
        return Isolation(
            False, leak, drift, f"{name} gives a packed document other logits than it has alone."
        )
    return Isolation(True, leak, drift, f"{name} isolates packed documents.")


def _share(change: Any, full: Any) -> float:
    share = float(change.abs().mean() / full.abs().mean().clamp(min=1e-30))
    return share if np.isfinite(share) else 1.0
