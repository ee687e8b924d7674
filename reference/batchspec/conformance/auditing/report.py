"""What an audit found, as text and as HTML."""

import html
from dataclasses import dataclass, field

from batchspec.conformance.meaning.reading import Array
from batchspec.conformance.values import printable

_UNREAD = ("undecodable", "empty")


@dataclass(frozen=True)
class Finding:
    """One kind of thing that an audit found.

    Attributes:
        kind: A fixed word for it, such as ``"crossing"``, ``"leak"``, ``"too long"`` or ``"lost"``.
        rule: The ID of the contract's rule on it, or an empty string.
        message: What was found.
        extent: How much of it there is, such as ``"12 places in 3 batches"``.
        case: Its first occurrence, in a few lines.
        harm: What it does to training.
        harmful: False for what was intended, such as a cut at ``max_length``.
        examples: The numbers of the examples concerned, where they are known.
        consequences: The findings that follow from this one.
    """

    kind: str
    rule: str
    message: str
    extent: str
    case: str
    harm: str
    harmful: bool = True
    examples: list[int] = field(default_factory=list, repr=False)
    consequences: list["Finding"] = field(default_factory=list, repr=False)

    def __str__(self) -> str:
        lines = [_title(self), *(f"    {line}" for line in self.case.splitlines())]
        if self.harmful:
            lines.insert(1, f"    Harm: {self.harm}")
        lines += [f"    It also brings: {_title(finding)}" for finding in self.consequences]
        return printable("\n".join(lines))


@dataclass(frozen=True, repr=False)
class Audit:
    """The outcome of `audit` or `audit_step`. Print it, or let a notebook show it.

    Attributes:
        batches: How many were read.
        tokens: Their tokens, without the padding that a mask marks.
        targets: Their targets.
        findings: The causes, the harmful ones first.
        not_judged: What the batches do not show, each as a sentence.
        gradient_error: After `audit_step`, the relative distance of the step's gradient from the right one.
        obstacle: Why nothing could be judged, if that is so.
    """

    batches: int
    tokens: int
    targets: int
    findings: list[Finding]
    not_judged: list[str]
    gradient_error: float | None = None
    obstacle: str = ""

    @property
    def verdict(self) -> str:
        """``"passed"``, ``"failed"`` or ``"not judged"``."""
        harmful = [finding.kind for finding in self.findings if finding.harmful]
        if set(harmful) - set(_UNREAD):
            return "failed"
        return "not judged" if harmful or self.obstacle else "passed"

    @property
    def ok(self) -> bool:
        """Whether it passed. What could not be judged is not ok."""
        return self.verdict == "passed"

    def __str__(self) -> str:
        parts = [_verdict(self), *(str(finding) for finding in self.findings if finding.harmful)]
        if others := [str(finding) for finding in self.findings if not finding.harmful]:
            parts.append("\n".join(["Also seen, and no fault:", *others]))
        if self.not_judged:
            parts.append(printable("\n".join(["Not judged:", *(f"  - {line}" for line in self.not_judged)])))
        return "\n\n".join(parts)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        parts = [f"<p><strong>{_text(_verdict(self))}</strong></p>"]
        for finding in self.findings:
            if finding.harmful:
                parts.append(f"<h4>{_text(_title(finding))}</h4><p>Harm: {_text(finding.harm)}</p>")
            else:
                parts.append(f"<p>No fault: {_text(_title(finding))}</p>")
            if finding.case:
                parts.append(f"<pre>{_text(finding.case)}</pre>")
            parts += [f"<p>It also brings: {_text(_title(own))}</p>" for own in finding.consequences]
        if self.not_judged:
            items = "".join(f"<li>{_text(line)}</li>" for line in self.not_judged)
            parts.append(f"<p>Not judged:</p><ul>{items}</ul>")
        return f"<div>{''.join(parts)}</div>"


def counted(number: int, thing: str, things: str = "") -> str:
    """A number with its noun."""
    return f"{number:,} {thing if number == 1 else things or thing + 's'}"


def shown(tokens: Array) -> str:
    """The first few, as a list."""
    return f"[{', '.join(map(str, tokens[:10].tolist()))}{', ...' * (len(tokens) > 10)}]"


def _text(text: str) -> str:
    return html.escape(printable(text))


def _title(finding: Finding) -> str:
    rule = f"{finding.rule}: " if finding.rule else ""
    return f"{rule}{finding.message}. {finding.extent}."


def _verdict(audit: Audit) -> str:
    faults = sum(finding.harmful for finding in audit.findings)
    read = (
        f"{counted(audit.batches, 'batch', 'batches')} ({audit.tokens:,} tokens, {audit.targets:,} targets)"
    )
    if audit.verdict == "not judged":
        return printable(f"Not judged: {audit.obstacle or audit.findings[0].message}.")
    verdict = f"{counted(faults, 'fault') if faults else 'No fault'} found in {read}."
    if audit.gradient_error is None:
        return verdict
    return f"{verdict} The gradient is {audit.gradient_error:.2g} from that of the documents alone."
