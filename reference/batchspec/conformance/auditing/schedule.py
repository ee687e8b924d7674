"""What the ranks and the epochs serve, taken as a whole: their steps, their overlap and their order."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from batchspec.conformance.auditing import kinds
from batchspec.conformance.auditing.findings import Findings
from batchspec.conformance.meaning.decoding import Decoded

_TOO_FEW_TO_SHUFFLE = 8


@dataclass
class StepSize:
    """The most that one step holds.

    Attributes:
        batches: How many batches make a step, on all ranks.
        counts: The numbers of documents that the batches have, without the last of each rank.
        places: The most places that a batch has.
        width: That of the widest row. It is 0 where each batch is one row.
        packed: Whether a row has several documents.
    """

    batches: int
    counts: set[int] = field(default_factory=set)
    places: int = 0
    width: int = 0
    packed: bool = False

    def could_hold_more_than(self, documents: int, tokens: int) -> bool:
        if not self.packed or len(self.counts) == 1:
            return documents < max(self.counts, default=0) * self.batches
        return tokens <= self.places * self.batches - max(self.width, 1)


@dataclass
class RankEpoch:
    """One rank's batches in one epoch.

    Attributes:
        order: A hash of all its batches, each with its documents in any order.
        documents: The hashes of the documents that have targets.
        untrained: For each batch with no target, by its number: where it is, and the hashes of its documents that
            are more than one repeated id.
    """

    batches: int = 0
    order: int = 0
    documents: Counter[int] = field(default_factory=Counter)
    untrained: dict[int, tuple[str, set[int]]] = field(default_factory=dict)


class Schedule:
    """`accumulation` is None where it is not known which batches make a step."""

    def __init__(self, findings: Findings, world_size: int, accumulation: int | None) -> None:
        self._findings, self._accumulation = findings, accumulation
        self.step = StepSize(world_size * (accumulation or 1))
        self._ranks = [RankEpoch() for _ in range(world_size)]
        self._orders: dict[tuple[int, int], int] = {}

    def add(self, rank: int, parts: Sequence[Decoded]) -> None:
        """A batch that cannot be read has no parts."""
        own, trained, others, step = self._ranks[rank], [], set(), self.step
        for decoded in (part for part in parts if len(part.tokens)):
            data, starts = decoded.tokens.tobytes(), decoded.offsets[:-1]
            teaches = np.logical_or.reduceat(decoded.predicts, starts).tolist()
            is_text = np.minimum.reduceat(decoded.tokens, starts) < np.maximum.reduceat(
                decoded.tokens, starts
            )
            for number, (start, end) in enumerate(pairwise(decoded.offsets.tolist())):
                if teaches[number]:
                    trained.append(hash(data[8 * start : 8 * end]))
                elif is_text[number]:
                    others.add(hash(data[8 * start : 8 * end]))
            step.packed |= int(is_text.sum()) > decoded.sheet.rows
            step.width = max(step.width, decoded.sheet.width * (decoded.sheet.rows > 1))
        step.places = max(step.places, sum(part.sheet.size for part in parts))
        step.counts.add(len(trained) + len(others))
        if parts and not trained and all(part.labelled for part in parts):
            sheet = parts[0].sheet
            own.untrained[own.batches] = (
                f"{self._findings.where}, of shape {(sheet.rows, sheet.width)}.",
                others,
            )
        own.documents.update(trained)
        own.order = hash((own.order, *sorted(trained)))
        own.batches += 1

    def end_epoch(self, epoch: int, prefix: str, has_examples: bool, is_whole: bool) -> None:
        """`is_whole` says that no loader raised."""
        counts = [rank.batches for rank in self._ranks]
        if is_whole and len(set(counts)) > 1:
            self._findings.add(kinds.UNEVEN, f"{prefix}The ranks have {counts} batches.")
        self._judge_untrained()
        if not has_examples:
            self._judge_overlap(prefix)
        for number, rank in enumerate(self._ranks):
            first = self._orders.setdefault((number, rank.order), epoch)
            if first != epoch and rank.batches > 1 and len(rank.documents) >= _TOO_FEW_TO_SHUFFLE:
                self._findings.add(
                    kinds.SAME_ORDER, f"On rank {number}, epoch {epoch} has the batches of epoch {first}."
                )
        self._ranks = [RankEpoch() for _ in self._ranks]

    def _judge_untrained(self) -> None:
        """A batch with no target is a filler if it is padding, or copies, or evens out the ranks' last step."""
        ranks, each = self._ranks, self._accumulation
        for rank in ranks:
            for number, (case, documents) in rank.untrained.items():
                self._findings.batch += 1
                first = number - number % (each or 1)
                step = [
                    (own, at) for own in ranks for at in range(first, min(first + (each or 1), own.batches))
                ]
                is_empty_step = all(at in own.untrained for own, at in step)
                is_at_the_end = len(step) > 1 and all(
                    at in rank.untrained for at in range(number, rank.batches)
                )
                is_filler = all(any(document in own.documents for own in ranks) for document in documents)
                if not (is_filler or (is_at_the_end and not is_empty_step)) or not any(
                    own.documents for own in ranks
                ):
                    self._findings.add(kinds.NO_TARGETS, case)
                elif is_empty_step and each is not None:
                    self._findings.add(kinds.EMPTY_STEP, case)
                elif is_empty_step:
                    self._findings.note(
                        "Whether each batch of padding is part of a step that has targets. Pass accumulation."
                    )

    def _judge_overlap(self, prefix: str) -> None:
        """The data may have copies of its own. Those fall on one rank as often as chance has it."""
        total = sum(rank.documents.total() for rank in self._ranks)
        distinct = sum(len(rank.documents) for rank in self._ranks)
        across = distinct - len(set().union(*(rank.documents for rank in self._ranks)))
        if across > max(total / 10, 3 * len(self._ranks) * (total - distinct)):
            self._findings.add(
                kinds.OVERLAP, f"{prefix}{across:,} of {total:,} documents are also another rank's."
            )
