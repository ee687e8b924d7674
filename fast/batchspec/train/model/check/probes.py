"""Small batches, and what a model makes of one document in them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import GradientCheckpointingLayer, PreTrainedModel

from batchspec.fast import SFTCollator, TokenStore
from batchspec.fast.kernels import Ints
from batchspec.spec.shapes import Batch
from batchspec.train.model.finding import argument_names, find_backbones

PADDING = 3
"""How much padding a padded probe has on each side."""


class Prober:
    """Makes documents of ordinary tokens, and runs them through a model.

    A *stranger* is a document that the others must not see. It has ids of its own, which are lower than theirs.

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
            for name, value in (vars(model.config) | vars(self.config)).items()
            if name.endswith(("token_id", "token_index")) and isinstance(value, int)
        }
        tokens = [token for token in range(min(self.config.vocab_size, 2000)) if token not in special]
        self._strangers, self._tokens = tokens[: len(tokens) // 2], tokens[len(tokens) // 2 :]
        self._random = np.random.default_rng(0)

    def document(self, length: int) -> Ints:
        return self._random.choice(self._tokens, length)

    def stranger(self, length: int) -> Ints:
        return self._random.choice(self._strangers, length)

    def is_stranger(self, ids: Tensor) -> Tensor:
        return ids < self._tokens[0]

    def pack(self, *rows: Sequence[Ints], padding_free: bool = False) -> Batch:
        """The batch that a collator makes of these rows of documents."""
        examples = [{"input_ids": np.concatenate(row), "seq_lengths": list(map(len, row))} for row in rows]
        collator = SFTCollator(self._tokens[0], padding_free=padding_free)
        batch = collator.gather(TokenStore.from_examples(examples), range(len(rows)))
        del batch["labels"]
        return batch

    def pad(self, *rows: Sequence[Ints], before: int = PADDING) -> Batch:
        """A padded batch, each of whose rows joins some documents with no boundary between them."""
        joined = [np.concatenate(row) for row in rows]
        ids = np.full((len(rows), before + max(map(len, joined)) + PADDING), self._tokens[0])
        mask = np.zeros_like(ids)
        for number, row in enumerate(joined):
            ids[number, before : before + len(row)], mask[number, before : before + len(row)] = row, 1
        return {
            "input_ids": torch.from_numpy(ids),
            "attention_mask": torch.from_numpy(mask),
            "use_cache": False,
        }

    def plain(self, *documents: Ints) -> Batch:
        """The documents as one sequence, with no boundary between them."""
        return {"input_ids": torch.from_numpy(np.concatenate(documents))[None], "use_cache": False}

    def run(self, batch: Batch) -> Tensor:
        """The batch's last hidden states. They decide the logits, which could take more memory than training does."""
        inputs = {
            key: value.to(self.device) if torch.is_tensor(value) else value for key, value in batch.items()
        }
        if "logits_to_keep" in argument_names(self.model) and self.model not in find_backbones(self.model):
            inputs["logits_to_keep"] = 1
        outputs = []
        with ExitStack() as hooks:
            for backbone in find_backbones(self.model):
                hooks.enter_context(
                    backbone.register_forward_hook(lambda _, __, output: outputs.append(output))
                )
            output = self.forward(**inputs)
        if hasattr(output, "last_hidden_state") and not hasattr(output, "logits"):
            return output.last_hidden_state.float()
        return (outputs[-1] if outputs else output)[0].float()

    def embed(self, batch: Batch) -> Tensor | None:
        """What the first block is given for the batch's last row, if that is a vector for each token."""
        found = []
        with ExitStack() as hooks:
            for module in self.model.modules():
                if isinstance(module, GradientCheckpointingLayer):
                    hooks.enter_context(
                        module.register_forward_pre_hook(lambda _, given: found.append(given[:1]))
                    )
            self.run(batch)
        return found[0][0][-1].float() if found and found[0] and found[0][0].ndim == 3 else None


class _Probing(TorchFunctionMode):  # type: ignore[misc]
    """Sees each call of torch in a probe."""

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        # On CUDA, this would be an assertion on the device, which ends the process.
        if function is torch.nn.functional.embedding and args[0].numel() and args[0].max() >= len(args[1]):
            raise IndexError(
                f"it looks up entry {int(args[0].max())} in a table of {len(args[1])} embeddings"
            )
        if (
            torch.is_grad_enabled()
        ):  # Autograd refuses the weights of a model that was loaded in inference mode.
            args = [arg.clone() if torch.is_tensor(arg) and arg.is_inference() else arg for arg in args]
        return function(*args, **kwargs or {})


@contextmanager
def probing(model: torch.nn.Module, device: torch.device) -> Iterator[None]:
    """Run a model with the kernels of training, but without dropout or compiling, and leave no trace on it."""
    modes = {module: module.training for module in model.modules()}
    # Weights that autocast cached without gradients would get none in the training step that follows.
    uncached = torch.autocast(
        device.type,
        dtype=torch.get_autocast_dtype(device.type),
        enabled=torch.is_autocast_enabled(device.type),
        cache_enabled=False,
    )
    generators = torch.random.fork_rng(devices=[device] if device.type == "cuda" else [])
    model.train()  # `eval` would choose the Hub's kernels for inference, which need not have gradients.
    for module in modes:
        module.training = False
    try:
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            uncached,
            generators,
            torch.compiler.set_stance("force_eager"),
            _Probing(),
        ):
            yield
    finally:
        model.train(modes[model])
        for module, training in modes.items():
            module.training = training
