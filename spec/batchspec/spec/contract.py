"""Reads the contract: the rules in ``rules/``, and the examples beside them, which are the vectors."""

import json
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from batchspec.spec.shapes import JsonObject

CONTRACT_VERSION = "1.3"
"""Changes whenever a rule is added or any output changes."""

VECTOR_FORMAT = 1

_HERE = Path(__file__).parent
_HEADING = re.compile(r"^### ([A-Z]+-\d+)\. (.+)$", re.MULTILINE)
_EXAMPLE = re.compile(r'^```json title="([a-z0-9-]+)"\n(.*?)^```$', re.MULTILINE | re.DOTALL)
_HARM = re.compile(r"\*Otherwise\*(.*?)(?:\n\n|\Z)", re.DOTALL)


@dataclass(frozen=True)
class Rule:
    """One rule of the contract.

    Attributes:
        id: The stable ID, such as ``PACK-3``.
        title: The rule in a few words.
        statement: What an implementation MUST do.
        harm: What happens to training when it does not.
        page: The name of the page that holds the rule.
        vectors: The rule's examples, as ``vectors/schema.json`` describes them.
    """

    id: str
    title: str
    statement: str
    harm: str
    page: str
    vectors: tuple[JsonObject, ...]


@cache
def rules() -> dict[str, Rule]:
    """Every rule, by ID."""
    found: dict[str, Rule] = {}
    for page in sorted((_HERE / "rules").glob("*.md")):
        parts = _HEADING.split(page.read_text(encoding="utf-8"))
        for rule_id, title, body in zip(parts[1::3], parts[2::3], parts[3::3]):
            harm = _HARM.search(body)
            if harm is None or rule_id in found:
                raise AssertionError(f"{rule_id} in {page.name} states no harm, or its ID is taken")
            vectors = tuple(
                {"id": f"{rule_id}/{name}", "rule": rule_id, **json.loads(text)}
                for name, text in _EXAMPLE.findall(body)
            )
            statement = " ".join(body[: harm.start()].split())
            found[rule_id] = Rule(rule_id, title, statement, " ".join(harm[1].split()), page.stem, vectors)
    return found


def rule_text(rule: Rule) -> str:
    """All that a rule's page says of it, without the examples, the links and the emphasis."""
    parts = _HEADING.split((_HERE / "rules" / f"{rule.page}.md").read_text(encoding="utf-8"))
    body = parts[parts.index(rule.id) + 2].partition("\n## ")[0]
    body = re.sub(r"\[([^][]+)\]\([^)]+\)", r"\1", _EXAMPLE.sub("", body))
    return re.sub(r"\n{3,}", "\n\n", re.sub(r"(\*+)(\w[^*]*)\1", r"\2", body)).strip()


def vector_files() -> dict[str, str]:
    """The text of each exported file, by name: one for each page of rules, and the schema."""
    pages: dict[str, list[str]] = {}
    for rule in rules().values():
        pages.setdefault(rule.page, []).extend(
            json.dumps({**vector, "harm": rule.harm}) for vector in rule.vectors
        )
    head = f'{{"format": {VECTOR_FORMAT}, "contract": "{CONTRACT_VERSION}", "vectors": [\n'
    files = {f"{page}.json": head + ",\n".join(lines) + "\n]}\n" for page, lines in pages.items()}
    return {**files, "schema.json": (_HERE / "vectors" / "schema.json").read_text(encoding="utf-8")}


def export_vectors(folder: Path = _HERE / "vectors") -> list[Path]:
    """Write the vectors and their schema into `folder`, and return the paths."""
    folder.mkdir(parents=True, exist_ok=True)
    files = {folder / name: text for name, text in vector_files().items()}
    for path, text in files.items():
        path.write_text(text, encoding="utf-8")
    return list(files)
