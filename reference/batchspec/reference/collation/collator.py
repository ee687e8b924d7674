"""What both collators do with the verdict on each example: count it, warn, refuse or drop."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from batchspec.reference.collation.examples import Numbered, Token
from batchspec.reference.collation.store import TokenStore, example_at
from batchspec.runtime.locks import COUNTING
from batchspec.spec import BatchSpecWarning, Ledger, faults
from batchspec.spec.options.checks import check_choice
from batchspec.spec.options.collation import POLICIES, CollatorOptions, Policy
from batchspec.spec.shapes import Batch, Example


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """What the cut does to one example.

    Attributes:
        example: Its number.
        tokens_in: Its tokens before the cut.
        tokens_out: Those that the batch holds.
        untrainable: Whether it then teaches nothing (TRUNC-8).
        needed: The max_length that its images need, if it lost part of one (VIS-3).
        shared: Its tokens that the batch holds for its other side (COLL-18), or for another example (SHARE-7).
    """

    example: int
    tokens_in: int
    tokens_out: int
    untrainable: bool
    needed: int | None
    shared: int = 0

    def kept(self) -> Ledger:
        truncated = self.tokens_in - self.tokens_out - self.shared
        return Ledger(
            tokens_in=self.tokens_in,
            tokens_out=self.tokens_out,
            dropped={"truncated": truncated, "shared_prompt": self.shared},
            documents_in=1,
            documents_cut=int(truncated > 0 and self.tokens_out + self.shared > 0),
            documents_dropped=int(self.tokens_out + self.shared == 0),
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


@dataclass(frozen=True)
class Draft:
    """A batch that is not judged yet, with its numbers of rows and columns, and the verdict on each example."""

    batch: Batch
    shape: tuple[int, int]
    verdicts: list[Verdict]


def needed_for_images(whole: list[Token], kept: list[Token]) -> int | None:
    """VIS-3: where the last image ends, if a placeholder was lost."""
    ends = [position + 1 for position, token in enumerate(whole) if token.image]
    if sum(token.image for token in kept) < len(ends):
        return max(ends)
    return None


def numbered(examples: Iterable[Example]) -> list[Numbered]:
    return [Numbered(number, example) for number, example in enumerate(examples)]


class Collator(ABC):
    """The base of the collators. They build new lists, and never change an example (COLL-13)."""

    def __init__(self, options: CollatorOptions) -> None:
        self._options = options
        self.ledger = Ledger()

    @abstractmethod
    def _draft(self, examples: list[Numbered]) -> Draft:
        """Cut the examples and lay them out."""

    @abstractmethod
    def _draft_of_nothing(self, store: TokenStore) -> Draft:
        """COLL-22: padding, with the keys that the store's batches have."""

    def __call__(self, examples: Iterable[Example]) -> Batch:
        listed = numbered(examples)
        if not listed:
            raise faults.empty_batch()
        return self._accept(self._draft(listed))

    def gather(self, store: TokenStore, indices: Iterable[int]) -> Batch:
        listed = [Numbered(index, example_at(store, index)) for index in indices]
        return self._accept(self._draft(listed) if listed else self._draft_of_nothing(store))

    def _accept(self, draft: Draft) -> Batch:
        """COLL-16, VIS-3, TRUNC-8: refuse the batch, or count it."""
        rows, width = draft.shape
        self._options.check_width(width)
        for verdict in draft.verdicts:
            if verdict.needed is not None:
                raise faults.image_cut(verdict.example, verdict.needed)

        untrainable = [verdict.example for verdict in draft.verdicts if verdict.untrainable]
        if untrainable and self._options.untrainable == "error":
            raise faults.untrainable(untrainable[0])

        counted = Ledger(padding=rows * width - sum(verdict.tokens_out for verdict in draft.verdicts))
        for verdict in draft.verdicts:
            counted += verdict.kept()
        with COUNTING:
            if untrainable and self.ledger.untrainable == 0:
                warnings.warn(str(faults.untrainable(untrainable[0])), BatchSpecWarning, stacklevel=3)
            self.ledger += counted
        return draft.batch

    def screen(
        self, data: Sequence[Example], *, untrainable: Policy = "drop"
    ) -> tuple[list[Example], Ledger]:
        """TRUNC-9, VIS-3: the examples to train on, and what collating them will keep."""
        check_choice("untrainable", untrainable, POLICIES, "TRUNC-9")
        kept: list[Example] = TokenStore() if isinstance(data, TokenStore) else []
        ledger = Ledger()
        if not data:
            return kept, ledger
        for verdict in self._draft(numbered(data)).verdicts:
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
