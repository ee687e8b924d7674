"""The calls in which a recurrent layer can compute a forest: its paths, stacked into few dense batches."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from batchspec.fast.kernels import Ints
from batchspec.train.model.layout import NO_PARENT, Forest

_SHORTEST_TRUNK = (
    16  # A shorter stretch costs less to compute again in each branch than in a call of its own.
)
_NARROWEST = 2  # A layer takes one token after a state for a step of decoding, which has no gradient.
_FREE_PADDING = 256  # About as many tokens cost what one more call does.


@dataclass(eq=False)
class Stretch:
    """Tokens that follow each other on a path, and make one row of a call.

    Attributes:
        tokens: Their places in the batch.
        source: The stretch whose final state they start from. None at the start of a document.
        level: How many stretches lie before it.
    """

    tokens: Ints
    source: "Stretch | None"
    level: int


class Stack(NamedTuple):
    """One call of the layer.

    Attributes:
        stretches: Its rows. They all have a source, or none has.
        width: Their width. Padding lies on the right, where no real token sees it.
        is_continued: Whether later calls start from its final states. It then has no padding.
    """

    stretches: list[Stretch]
    width: int
    is_continued: bool


class StackPlan(NamedTuple):
    """The calls, in an order that puts each after its sources.

    Attributes:
        stacks: The calls.
        tokens: The token at each place of the calls, laid end to end.
        places: For each token, one such place that computes it.
    """

    stacks: list[Stack]
    tokens: Tensor
    places: Tensor


def plan_stacks(layout: Forest, carries_state: bool) -> StackPlan:
    """Without `carries_state`, each branch computes its whole path again."""
    trunks, leaves = _cut_at_branches(layout, carries_state)
    by_shape = defaultdict(list)
    for trunk in trunks:
        by_shape[trunk.level, len(trunk.tokens)].append(trunk)
    stacks = [Stack(group, width, True) for (_, width), group in sorted(by_shape.items())]
    stacks += _stack_leaves([leaf for leaf in leaves if leaf.source is None])
    stacks += _stack_leaves([leaf for leaf in leaves if leaf.source is not None])

    tokens, places, filled = [], np.empty(int(layout.host_bounds[-1]), np.int64), 0
    for stack in stacks:
        for stretch in stack.stretches:
            tokens.append(np.pad(stretch.tokens, (0, stack.width - len(stretch.tokens)), mode="edge"))
            places[stretch.tokens] = filled + np.arange(len(stretch.tokens))
            filled += stack.width
    device = layout.bounds.device
    return StackPlan(
        stacks, torch.from_numpy(np.concatenate(tokens)).to(device), torch.from_numpy(places).to(device)
    )


def _cut_at_branches(layout: Forest, carries_state: bool) -> tuple[list[Stretch], list[Stretch]]:
    """The stretches whose final state is needed, and those that end a path."""
    previous = layout.previous_tokens()
    branch_starts = [] if layout.parents is None else (layout.parents + 1).tolist()
    cuts = sorted({*layout.host_bounds.tolist(), *branch_starts})
    followed = set(previous[cuts[:-1]].tolist())

    trunks, leaves, no_tokens = [], [], np.empty(0, np.int64)
    # How a stretch begins that follows each token: from which state, and with which tokens to compute again.
    beginnings = {NO_PARENT: Stretch(no_tokens, None, 0)}
    for start, end in pairwise(cuts):
        beginning = beginnings[int(previous[start])]
        stretch = Stretch(np.r_[beginning.tokens, start:end], beginning.source, beginning.level)
        if end - 1 not in followed:
            leaves.append(stretch)
        elif carries_state and len(stretch.tokens) >= _SHORTEST_TRUNK:
            trunks.append(stretch)
            beginnings[end - 1] = Stretch(no_tokens, stretch, stretch.level + 1)
        else:
            beginnings[end - 1] = stretch
    return trunks, leaves


def _stack_leaves(leaves: list[Stretch]) -> list[Stack]:
    """From the longest down, a stack takes stretches until its padding would cost more than a further call."""
    stacks: list[Stack] = []
    padding = 0
    for leaf in sorted(leaves, key=lambda leaf: -len(leaf.tokens)):
        padding += stacks[-1].width - len(leaf.tokens) if stacks else 0
        if not stacks or padding > _FREE_PADDING:
            stacks.append(Stack([], max(len(leaf.tokens), _NARROWEST), False))
            padding = 0
        stacks[-1].stretches.append(leaf)
    return stacks
