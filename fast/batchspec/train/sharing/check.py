"""Whether a loaded model gives a prefix tree what it gives the padded batch."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from batchspec.fast.kernels import Ints
from batchspec.spec.shapes import Batch
from batchspec.train.model import lengths
from batchspec.train.model.audit import Audit
from batchspec.train.model.finding import probing
from batchspec.train.model.interface import AUDIT, Unservable
from batchspec.train.model.isolation import first_line, share_of, tolerances_of
from batchspec.train.model.probes import Prober

_WIDTH = 200  # Wider than one tile of the kernel.
_BRANCH, _PADDING = 7, 3

Forward = Callable[..., Any]


def check_tree(prober: Prober, shared: Forward) -> None:
    """Raise `Unservable` unless `shared` gives the hidden states of the prober's own forward, at real tokens."""
    threshold = lengths.place_threshold(prober.config)
    if threshold is not None:
        raise Unservable(f"a token's place in the row matters to it, because of its {threshold.name}")
    try:
        with probing(prober.model, prober.device):
            _compare(prober, shared)
    except (torch.OutOfMemoryError, Unservable):
        raise
    except Exception as error:  # A model that reads its mask can fail in any way on an empty one.
        raise Unservable(f"it fails on a batch that has no mask ({first_line(error)})") from error


def _compare(prober: Prober, shared: Forward) -> None:
    width = min(_WIDTH, getattr(prober.config, "max_position_embeddings", None) or _WIDTH)
    long, short = prober.document(max(1, width - _BRANCH - 2 * _PADDING)), prober.document(_BRANCH)
    audit = Audit()
    rows = [
        np.r_[long, prober.document(_BRANCH)],
        np.r_[long, short],
        np.r_[long[:2], prober.document(len(long))],
    ]
    shared(**_padded(rows, prober.device), **{AUDIT: audit})
    if audit.layers == 0:
        raise Unservable("its layers do not attend through transformers' AttentionInterface")

    # In the tree, the branch that sorts first lies between the prompt and the probe.
    siblings = sorted((prober.document(_BRANCH) for _ in range(3)), key=list)
    probe = siblings.pop()

    def run(forward: Forward, prompt: Ints, sibling: Ints) -> Tensor:
        batch = _padded([np.r_[prompt, sibling], np.r_[prompt, probe]], prober.device)
        return forward(**batch).last_hidden_state[-1, -_BRANCH - _PADDING : -_PADDING].float()

    expected, actual = run(prober.forward, short, siblings[0]), run(shared, short, siblings[0])
    full_effect = run(prober.forward, prober.document(_BRANCH), siblings[0]) - expected
    tolerances = tolerances_of(prober)
    if share_of(run(shared, short, siblings[1]) - actual, full_effect) > tolerances.leak:
        raise Unservable(
            "its tokens reach each other outside attention, as in recurrent or convolutional layers"
        )
    if share_of(actual - expected, full_effect) > tolerances.drift:
        raise Unservable("it gives a shared prefix other results than a padded batch")


def _padded(rows: list[Ints], device: torch.device) -> Batch:
    """Padding on both sides."""
    ids, mask = np.full((2, len(rows), max(map(len, rows)) + 2 * _PADDING), 0)
    for number, row in enumerate(rows):
        ids[number], ids[number, _PADDING : _PADDING + len(row)] = row[0], row
        mask[number, _PADDING : _PADDING + len(row)] = 1
    tensors = {"input_ids": torch.from_numpy(ids), "attention_mask": torch.from_numpy(mask)}
    return {name: tensor.to(device) for name, tensor in tensors.items()} | {
        "use_cache": False,
        "return_dict": True,
    }
