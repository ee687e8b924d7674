"""Counting what an audit finds, and ordering it by cause."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from batchspec.conformance.auditing import kinds
from batchspec.conformance.auditing.kinds import Intent
from batchspec.conformance.auditing.report import Finding, counted
from batchspec.conformance.meaning.faults import Kind

_SELDOM_THE_CAUSE = ("no targets", "too long")


@dataclass
class Occurrences:
    """A kind of fault over all batches."""

    message: str
    case: str
    places: int = 0
    batches: int = 0
    last_batch: int = -1
    examples: set[int] = field(default_factory=set)

    @property
    def extent(self) -> str:
        if self.examples:
            return counted(len(self.examples), "example")
        batches = counted(self.batches, "batch", "batches")
        return f"{counted(self.places, 'place')} in {batches}" if self.places else f"In {batches}"


class Findings:
    """What was found so far, and what could not be judged.

    Attributes:
        batch: How many batches were read before the present one.
        where: The present batch, in words.
    """

    def __init__(self, intent: Intent) -> None:
        self.intent = intent
        self.batch, self.where = 0, "Batch 0"
        self.seen: dict[Kind, Occurrences] = {}
        self.not_judged: dict[str, None] = {}

    def add(
        self, kind: Kind, case: str, *, places: int = 0, examples: Iterable[int] = (), message: str = ""
    ) -> None:
        """The first case of a kind is the one that is shown."""
        own = self.seen.setdefault(kind, Occurrences(message or kind.message, case))
        own.places += places
        own.batches += own.last_batch != self.batch
        own.last_batch = self.batch
        own.examples.update(examples)

    def note(self, sentence: str) -> None:
        self.not_judged[sentence] = None

    def by_cause(self) -> list[Finding]:
        """The harmful ones first, each with those that follow from it."""
        found = [self._finding(kind, own) for kind, own in self.seen.items()]
        depth = {name: number for number, name in enumerate(kinds.CONSEQUENCES)}
        causes: list[Finding] = []
        for finding in sorted(found, key=lambda own: depth.get(own.kind, len(depth))):
            cause = next((own for own in causes if _follows(finding, own)), None)
            if cause is None:
                causes.append(replace(finding, consequences=[]))
            else:
                cause.consequences.append(finding)
        return sorted(causes, key=lambda own: (not own.harmful, own.kind in _SELDOM_THE_CAUSE))

    def _finding(self, kind: Kind, own: Occurrences) -> Finding:
        examples = sorted(own.examples)
        if self.intent.allows(kind):
            return Finding(kind.name, "", own.message, own.extent, own.case, "", False, examples)
        harm = kind.harm
        if word := kinds.word_for(kind):
            harm += f' If it is meant, add "{word}" to intended.'
        return Finding(kind.name, kind.rule, own.message, own.extent, own.case, harm, True, examples)


def _follows(finding: Finding, cause: Finding) -> bool:
    """Where both name examples, a cause explains only what befalls the same ones, or what is missing for them."""
    if not (cause.harmful and finding.harmful and finding.kind in kinds.CONSEQUENCES.get(cause.kind, ())):
        return False
    if not cause.examples or cause.kind in ("overlap", "foreign", finding.kind):
        return True
    return 2 * len(set(finding.examples) - set(cause.examples)) <= len(finding.examples)
