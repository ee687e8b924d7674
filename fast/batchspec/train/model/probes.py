"""Small packed batches, and what a model makes of one document in them."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from batchspec.fast import SFTCollator, TokenStore
from batchspec.fast.kernels import Ints
from batchspec.spec.shapes import Batch


class Prober:
    """Makes documents of ordinary tokens, and runs them through a model.

    Args:
        model: The transformers model, or its backbone.
        forward: Calls it, through whatever wraps it.
        device: Where its inputs go.
    """

    def __init__(self, model: PreTrainedModel, forward: Callable[..., Any], device: torch.device) -> None:
        self.model, self.forward, self.device = model, forward, device
        self.config = model.config.get_text_config()
        special = {
            value
            for name, value in vars(model.config).items()
            if name.endswith(("token_id", "token_index")) and isinstance(value, int)
        }
        self._tokens = [token for token in range(min(self.config.vocab_size, 2000)) if token not in special]
        self._random = np.random.default_rng(0)

    def document(self, length: int) -> Ints:
        return self._random.choice(self._tokens, length)

    def pack(self, *rows: Sequence[Ints], padding_free: bool = False) -> Batch:
        """The batch that a collator makes of these rows of documents."""
        examples = [{"input_ids": np.concatenate(row), "seq_lengths": list(map(len, row))} for row in rows]
        collator = SFTCollator(self._tokens[0], padding_free=padding_free)
        batch = collator.gather(TokenStore.from_examples(examples), range(len(rows)))
        del batch["labels"]
        return batch

    def plain(self, *documents: Ints) -> Batch:
        """The documents as one sequence, with no boundary between them."""
        return {"input_ids": torch.from_numpy(np.concatenate(documents))[None], "use_cache": False}

    def run(self, batch: Batch, places: Sequence[int]) -> Tensor:
        """The logits, or a backbone's hidden states, at some places of the batch's last row."""
        inputs = {
            key: value.to(self.device) if torch.is_tensor(value) else value for key, value in batch.items()
        }
        wanted = torch.tensor(list(places), device=self.device) % batch["input_ids"].shape[1]
        # The logits of a whole long row could take more memory than training does.
        if "logits_to_keep" in inspect.signature(type(self.model).forward).parameters:
            return self.forward(**inputs, logits_to_keep=wanted).logits[-1].float()
        output = self.forward(**inputs)
        values = output.logits if hasattr(output, "logits") else output.last_hidden_state
        return values[-1][wanted].float()
