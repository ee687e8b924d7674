"""Builds the site's pages that come from elsewhere in the project, so that nothing is copied by hand."""

import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

from batchspec.spec import rules
from batchspec.spec.contract import vector_files

ROOT = Path(__file__).parent.parent


def on_files(files: Files, config: Any) -> Files:
    pages = {"index.md": _home()}
    for page in {rule.page for rule in rules().values()}:
        pages[f"contract/{page}.md"] = _contract_page(page)
    pages |= {f"contract/vectors/{name}": text for name, text in vector_files().items()}
    for name, text in pages.items():
        files.append(File.generated(config, name, content=text))
    return files


def _home() -> str:
    text = (ROOT / "README.md").read_text(encoding="utf-8")
    return text.replace("](docs/", "](").replace("](spec/batchspec/spec/rules/", "](contract/")


def _contract_page(page: str) -> str:
    text = (ROOT / f"spec/batchspec/spec/rules/{page}.md").read_text(encoding="utf-8")
    return re.sub(r"^### ([A-Z]+-\d+)\. .+$", r"\g<0> {#\1}", text, flags=re.MULTILINE)
