"""What both collators do with the verdict on each example: count it, warn, refuse or drop."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from batchspec.reference.examples import Example, Token
from batchspec.reference.layout import Batch, Grid
from batchspec.reference.store import TokenStore
from batchspec.spec import BatchSpecWarning, Ledger, faults
from batchspec.spec.collation import POLICIES, CollatorOptions
from batchspec.spec.options import check_choice

Numbered = list[tuple[int, Example]]


@dataclass(frozen=True)
class Verdict:
    """What the cut does to one example."""

    example: int
    tokens_in: int
    tokens_out: int
    untrainable: bool
    needed: int | None  # The max_length that its images need, if it lost part of one.
    shared: int = 0

    def kept(self) -> Ledger:
        return Ledger(
            tokens_in=self.tokens_in,
            tokens_out=self.tokens_out,
            dropped={
                "truncated": self.tokens_in - self.tokens_out - self.shared,
                "shared_prompt": self.shared,
            },
            documents_in=1,
            documents_cut=int(0 < self.tokens_out < self.tokens_in - self.shared),
            documents_dropped=int(self.tokens_out == 0),
            untrainable=int(self.untrainable),
        )

    def dropped(self, reason: str) -> Ledger:
        return Ledger(
            tokens_in=self.tokens_in,
            dropped={reason: self.tokens_in},
            documents_in=1,
            documents_dropped=1,
            untrainable=int(reason == "untrainable"),
        )


def needed_for_images(whole: list[Token], kept: list[Token]) -> int | None:
    """VIS-3."""
    ends = [position + 1 for position, token in enumerate(whole) if token.image]
    return ends[-1] if len(ends) > sum(token.image for token in kept) else None


class Collator(ABC):
    """The base of the collators. They build new lists, and never change an example (COLL-13)."""

    def __init__(self, options: CollatorOptions) -> None:
        self._options = options
        self.ledger = Ledger()

    @abstractmethod
    def _collate(self, examples: Numbered) -> tuple[Batch, Grid, list[Verdict]]:
        """The batch, and the verdict on each example."""

    def __call__(self, examples: Iterable[Example]) -> Batch:
        return self._accept(*self._collate(not_empty(list(enumerate(examples)))))

    def gather(self, store: TokenStore, indices: Iterable[int]) -> Batch:
        return self._accept(*self._collate(not_empty([(index, store._example(index)) for index in indices])))

    def _accept(self, batch: Batch, grid: Grid, verdicts: list[Verdict]) -> Batch:
        """COLL-16, VIS-3, TRUNC-8."""
        self._options.check_width(len(grid[0]))
        for verdict in verdicts:
            if verdict.needed is not None:
                raise faults.image_cut(verdict.example, verdict.needed)
        untrainable = [verdict.example for verdict in verdicts if verdict.untrainable]
        if untrainable and self._options.untrainable == "error":
            raise faults.untrainable(untrainable[0])
        if untrainable and not self.ledger.untrainable:
            warnings.warn(str(faults.untrainable(untrainable[0])), BatchSpecWarning, stacklevel=3)
        padding = sum(cell.token is None for row in grid for cell in row)
        self.ledger = sum((verdict.kept() for verdict in verdicts), self.ledger + Ledger(padding=padding))
        return batch

    def screen(self, data: Sequence[Example], *, untrainable: str = "drop") -> tuple[list[Example], Ledger]:
        """TRUNC-9, VIS-3: the examples to train on, and what collating them will keep."""
        check_choice("untrainable", untrainable, POLICIES, "TRUNC-9")
        kept, ledger = TokenStore() if isinstance(data, TokenStore) else [], Ledger()
        for verdict in self._collate(list(enumerate(data)))[2] if data else []:
            if verdict.needed is not None and untrainable == "error":
                raise faults.image_cut(verdict.example, verdict.needed)
            if verdict.untrainable and untrainable == "error":
                raise faults.untrainable(verdict.example)
            if verdict.needed is not None:
                ledger += verdict.dropped("image_cut")
            elif verdict.untrainable and untrainable == "drop":
                ledger += verdict.dropped("untrainable")
            else:
                ledger += verdict.kept()
                kept.append(data[verdict.example])
        return kept, ledger


def not_empty(examples: Numbered) -> Numbered:
    if not examples:
        raise faults.empty_batch()
    return examples
