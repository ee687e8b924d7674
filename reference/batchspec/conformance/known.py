"""An adopter's file of known failures. Each is tied to the inputs that showed it, and to how it showed."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

from batchspec.conformance.search import Verdict, cause_of
from batchspec.conformance.trial import Case
from batchspec.conformance.values import plain
from batchspec.conformance.verdicts import Broken
from batchspec.spec import InputError
from batchspec.spec.shapes import JsonObject

KNOWN_FORMAT = 2
_LONGEST_CASE = 20_000


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]


def _outcome(function: str, verdict: Verdict) -> str:
    """A packer's or a collator's wrong result is part of it. A sampler that fails may give another each time."""
    if not isinstance(verdict, Broken):
        return ""
    is_repeatable = function.startswith(("collate", "pack_")) or function == "pack"
    actual = (
        json.dumps(plain(verdict.actual), default=lambda value: type(value).__name__) if is_repeatable else ""
    )
    return _digest(cause_of(verdict) + actual)


@dataclass(frozen=True)
class KnownFailure:
    """One check's entry.

    Attributes:
        case: The smallest input that fails.
        symptoms: The messages of its failures, without their numbers. Format 1 has none.
        inputs: For a digest of each input that was tried, a digest of how it failed. That is empty if it did not.
    """

    check: str
    reason: str = ""
    case: JsonObject | None = None
    symptoms: list[str] | None = None
    inputs: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        check: str,
        function: str,
        reason: str,
        case: JsonObject | None,
        verdicts: Iterable[tuple[Case, Verdict]],
    ) -> "KnownFailure":
        tried = list(verdicts)
        symptoms = sorted({cause_of(verdict) for _, verdict in tried if isinstance(verdict, Broken)})
        inputs = {_digest(own.text): _outcome(function, verdict) for own, verdict in tried}
        is_short = len(json.dumps(case)) <= _LONGEST_CASE  # A longer case is a fixed one, which always runs.
        return cls(check, reason, case if is_short else None, symptoms, inputs)

    def covers(self, function: str, case: Case, broken: Broken) -> bool:
        """An input that was tried must fail as it did then. Any other must have a known symptom."""
        recorded = self.inputs.get(_digest(case.text))
        if recorded is None:
            return cause_of(broken) in (self.symptoms or ())
        return recorded == _outcome(function, broken)


@dataclass(frozen=True)
class KnownFile:
    """The whole file.

    Attributes:
        failures: By check.
        reached: The checks that came to a verdict in the recorded run.
        search: That run's seed and number of cases.
        names_broad_checks: Whether the release that wrote it had the checks of sizes and combinations.
    """

    failures: Mapping[str, KnownFailure] = field(default_factory=dict)
    reached: frozenset[str] = frozenset()
    search: tuple[int, int] = (0, 0)
    names_broad_checks: bool = True


def read_known(path: str | os.PathLike[str]) -> KnownFile:
    try:
        file = json.loads(Path(path).read_bytes())
        if file["format"] not in (1, KNOWN_FORMAT):
            raise ValueError(f"its format is {file['format']}, so a later release wrote it")
        failures = {}
        for entry in file["known_failures"]:
            Case(**entry.get("case") or {"input": None})
            symptoms = None if entry.get("symptoms") is None else list(entry["symptoms"])
            failures[entry["check"]] = KnownFailure(
                entry["check"],
                entry.get("reason", ""),
                entry.get("case"),
                symptoms,
                dict(entry.get("inputs", {})),
            )
        if file["format"] == 1:
            return KnownFile(failures, names_broad_checks=bool(file.get("broad")))
        return KnownFile(failures, frozenset(file["reached"]), (int(file["seed"]), int(file["cases"])))
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path} is not a file of known failures ({error}). Write one with batchspec check --update-known-failures."
        ) from None


def write_known(path: Path, known: KnownFile) -> None:
    entries = ",\n".join(json.dumps(asdict(entry)) for entry in known.failures.values())
    seed, cases = known.search
    draft = path.with_name(f".{path.name}.draft")
    draft.write_text(
        f'{{"format": {KNOWN_FORMAT}, "seed": {seed}, "cases": {cases}, "known_failures": [\n{entries}\n],\n'
        f'"reached": {json.dumps(sorted(known.reached), indent=0)}}}\n',
        encoding="utf-8",
    )
    draft.replace(path)
