"""Builds the site's pages that come from elsewhere in the project, so that nothing is copied by hand."""

import re
import tempfile
import warnings
from pathlib import Path
from typing import Any

import typer
from figures import figure
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.utils import get_relative_url
from pictures import curricula
from strips import legend

from batchspec.cli import app
from batchspec.spec import rules
from batchspec.spec.contract import vector_files

ROOT = Path(__file__).parents[2]
_SPEC = ROOT / "spec/batchspec/spec"
_CODE = [
    *sorted((ROOT / "reference/batchspec/reference").rglob("[a-z]*.py")),
    *sorted(_SPEC.glob("options/[a-z]*.py")),
    *(_SPEC / f"{name}.py" for name in ("columns", "preferences", "sampler", "strategies")),
]
_REPRODUCTIONS = ROOT / "tests/conformance/trainers/reproductions"
_EXAMPLE = re.compile(r'^```json title="([^"]+)"\n(.*?)^```$', re.MULTILINE | re.DOTALL)
_HARM = re.compile(r"\s*\*Otherwise\*(.*?)(?=\n\n|\Z)", re.DOTALL)
_ID_OR_MARKUP = re.compile(r"<(a|pre|code|h\d)\b.*?</\1>|<[^>]*>|\b(?P<rule>[A-Z]+-\d+)\b", re.DOTALL)


def on_page_markdown(markdown: str, **others: Any) -> str:
    """Draw each example, on any page. Its JSON is one of the contract's calls."""
    markdown = markdown.replace("<!-- legend -->", legend())
    return _EXAMPLE.sub(lambda match: figure(match[1].replace("-", " ").capitalize(), match[2]), markdown)


def on_page_content(html: str, page: Any, **others: Any) -> str:
    """Make a link of every rule's ID that is not in one."""

    def link(match: re.Match[str]) -> str:
        if (rule := rules().get(match["rule"] or "")) is None:
            return match[0]
        url = get_relative_url(f"contract/{rule.page}.html", page.url)
        return f'<a href="{url}#{rule.id}">{rule.id}</a>'

    return _ID_OR_MARKUP.sub(link, html)


def on_files(files: Files, config: Any) -> Files:
    pages: dict[str, str | bytes] = {
        "index.md": _from_the_root("README.md"),
        "changelog.md": _from_the_root("CHANGELOG.md"),
        "commands.md": _commands(),
        "contract/rules.md": _rule_index(),
        "assets/curricula.png": _curricula(),
    }
    for page in {rule.page for rule in rules().values()}:
        pages[f"contract/{page}.md"] = _contract_page(page)
    pages |= {f"contract/vectors/{name}": text for name, text in vector_files().items()}
    for name, content in pages.items():
        files.append(File.generated(config, name, content=content))
    listings = {f"contract/code/{_name(path)}.md": _listing(f"{_name(path)}.py", path) for path in _CODE}
    for path in _REPRODUCTIONS.glob("*/*.py"):
        listings[f"reproductions/{path.parent.name}/{path.stem}.md"] = _reproduction(path)
    for name, text in listings.items():
        files.append(File.generated(config, name, content=text, inclusion=InclusionLevel.NOT_IN_NAV))
    return files


def _listing(title: str, path: Path) -> str:
    return f"---\nsearch:\n  exclude: true\n---\n# {title}\n\n````python\n{path.read_text('utf-8')}````\n"


def _reproduction(path: Path) -> str:
    page = _listing(f"{path.parent.name}/{path.name}", path)
    if "from small_parts import" in page:
        page += "\nPut [small_parts.py](small_parts.md) beside it.\n"
    return page


def _name(path: Path) -> str:
    return "/".join(path.relative_to(ROOT).with_suffix("").parts[2:])


def _from_the_root(name: str) -> str:
    return (
        (ROOT / name)
        .read_text(encoding="utf-8")
        .replace("](docs/", "](")
        .replace("](CHANGELOG", "](changelog")
    )


def _rule_index() -> str:
    head = "# Every rule\n\nAn error begins with the ID of its rule. In a terminal, `batchspec rule ID` shows it.\n\n"
    rows = [
        f"| [{rule.id}]({rule.page}.md#{rule.id}) | {rule.title} | {rule.harm} |" for rule in rules().values()
    ]
    return head + "\n".join(["| ID | Rule | Without it |", "| --- | --- | --- |", *rows])


def _contract_page(page: str) -> str:
    def heading(match: re.Match[str]) -> str:
        citing = [_name(path) for path in _CODE if re.search(rf"\b{match[1]}\b", path.read_text("utf-8"))]
        code = ", ".join(f"[{name}.py](code/{name}.md)" for name in citing)
        return f"{match[0]} {{#{match[1]}}}" + (f"\n\n<small>Code: {code}.</small>" if code else "")

    text = (ROOT / f"spec/batchspec/spec/rules/{page}.md").read_text(encoding="utf-8")
    text = _HARM.sub(lambda harm: f"\n\n**Without it,** {' '.join(harm[1].split())}\n{{: .harm}}", text)
    vectors = f"The figures are drawn from [these vectors](vectors/{page}.json).\n\n<!-- legend -->\n\n"
    text = re.sub(r"^##", lambda match: vectors + match[0], text, count=1, flags=re.MULTILINE)
    return re.sub(r"^### ([A-Z]+-\d+)\. .+$", heading, text, flags=re.MULTILINE)


def _commands() -> str:
    def table(parameters: list[Any]) -> str:
        rows = ["| Argument or flag | Default | Meaning |", "| --- | --- | --- |"]
        for parameter in parameters:
            names = (
                [*parameter.opts, *parameter.secondary_opts]
                if parameter.param_type_name == "option"
                else [parameter.metavar or parameter.name.upper()]
            )
            default = (
                "required"
                if parameter.required
                else ""
                if parameter.default in (None, False)
                else f"`{parameter.default}`"
            )
            rows.append(f"| {', '.join(f'`{name}`' for name in names)} | {default} | {parameter.help} |")
        return "\n".join(rows)

    parts, reading = ["# Commands"], []
    group: Any = typer.main.get_command(app)
    for name, command in group.commands.items():
        shared = [parameter for parameter in command.params if parameter.rich_help_panel == "Reading"]
        parts += [
            f"## batchspec {name}",
            f"{command.help} It also takes the [flags for reading](#reading)." if shared else command.help,
        ]
        parts.append(table([parameter for parameter in command.params if parameter not in shared]))
        reading = shared or reading
    return "\n\n".join(
        [*parts, "## Reading", "See [Files](reference/files.md) for the formats.", table(reading)]
    )


def _curricula() -> bytes:
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        curricula(path := Path(folder, "curricula.png"))
        return path.read_bytes()
