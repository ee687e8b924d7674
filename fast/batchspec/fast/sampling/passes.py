"""Counting a source's passes, through phases that each pack it in another way."""

from collections import Counter
from dataclasses import dataclass, field, fields, replace
from fractions import Fraction

from batchspec.fast.sampling.source_rows import SourceRows
from batchspec.spec import Ledger
from batchspec.spec.options.mixing import Phase, weight_unit


@dataclass(frozen=True)
class Progress:
    """How far a source has been read.

    Attributes:
        tokens: The tokens that it has served.
        in_first_pass: Those of them that its first pass served.
        finished: The number of passes that it has finished.
        behind: The ledger of those passes.
        under_way: The ledger of the pass that is under way, as if that were served to its end. None between passes.
    """

    tokens: int = 0
    in_first_pass: int = 0
    finished: int = 0
    behind: Ledger = field(default_factory=Ledger)
    under_way: Ledger | None = None

    @property
    def passes(self) -> Fraction:
        """MIX-7."""
        if self.under_way is None:
            return Fraction(self.finished)
        return self.finished + Fraction(self.tokens - self.behind.tokens_out, self.under_way.tokens_out)

    @property
    def begun(self) -> Ledger:
        """The ledger of all the passes that it has begun."""
        return self.behind if self.under_way is None else self.behind + self.under_way

    def after(self, more: int, whole: Ledger) -> "Progress":
        """With `more` tokens served. `whole` is the ledger of a pass that begins from here on."""
        tokens, finished, behind = self.tokens + more, self.finished, self.behind
        current = self.under_way or whole
        in_first_pass = self.in_first_pass if finished else min(tokens, current.tokens_out)
        beyond = tokens - behind.tokens_out - current.tokens_out
        if beyond >= 0:
            further = beyond // whole.tokens_out
            finished, behind, current = (
                finished + 1 + further,
                behind + current + _times(whole, further),
                whole,
            )
        return Progress(
            tokens, in_first_pass, finished, behind, current if tokens > behind.tokens_out else None
        )

    def with_rest(self, rest: Ledger) -> "Progress":
        """MIX-12: with the pass under way packed again. `rest` is the ledger of packing what it has not served."""
        assert self.under_way is not None
        served = self.tokens - self.behind.tokens_out
        dropped = Counter(self.under_way.dropped)
        dropped.update(rest.dropped)
        dropped["truncated"] -= rest.tokens_in - (
            self.under_way.tokens_out - served
        )  # These are whole again.
        under_way = replace(self.under_way, tokens_out=served + rest.tokens_out, dropped=dropped)
        return replace(self, under_way=under_way)


def _times(ledger: Ledger, count: int) -> Ledger:
    counts = {own.name: count * getattr(ledger, own.name) for own in fields(ledger) if own.name != "dropped"}
    return Ledger(dropped={reason: count * tokens for reason, tokens in ledger.dropped.items()}, **counts)


def least_passes(phase: Phase, plans: SourceRows) -> list[Fraction]:
    """For each source of a run's first phase, a number of passes that it surely makes. No row is looked at.

    In a stage, a source serves at most its share and four rows more (MIX-6). Those rows touch at most two passes more
    than they fill, and so hold at most that many passes' padding. All the other places of the stage are tokens.
    """
    max_length = phase.packing.max_length
    sizes = [ledger.tokens_out for ledger in plans.ledgers]
    paddings = [rows * max_length - size for rows, size in zip(plans.rows.tolist(), sizes)]
    tokens = [Fraction(-2 * max_length)] * len(sizes)
    for stage, end in zip(
        phase.stages, [*(stage.first_step for stage in phase.stages[1:]), phase.steps.stop]
    ):
        shares = [Fraction(stage.weights[number], weight_unit(max_length)) for number in phase.sources]
        drawn = [(share, padding, size) for share, padding, size in zip(shares, paddings, sizes) if share]
        places = (end - stage.first_step) * stage.rows_per_step * max_length
        at_the_edges = sum(padding * (3 + 4 * max_length // size) for _, padding, size in drawn)
        # Rounded up to 2^-32, which keeps the fractions short.
        padding_per_token = sum(-(-share * padding * 2**32 // size) for share, padding, size in drawn)
        total = max(0, places - at_the_edges) * 2**32 // (2**32 + padding_per_token)
        tokens = [before + share * total for before, share in zip(tokens, shares)]
    return [served / size for served, size in zip(tokens, sizes)]
