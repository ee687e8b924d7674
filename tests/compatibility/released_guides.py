"""The code blocks of the README and the guides, today's and those of the last release.

Running this module keeps today's as the released ones. ``nox -s release`` does that.
"""

import re
import shutil
from pathlib import Path
from typing import NamedTuple

from tests.helpers import ROOT

_FRAMEWORKS = ("lightning", "torchtitan")  # tests/frameworks runs these pages, in an environment of its own.
_PAGES = [*sorted(ROOT.glob("docs/guides/*.md")), *sorted(ROOT.glob("docs/reference/*.md"))]
_GUIDES = [page for page in _PAGES if page.stem not in _FRAMEWORKS]
TODAY = [ROOT / "README.md", *_GUIDES]
RELEASED = Path(__file__).parent / "samples" / "guides"
_BLOCK = re.compile(r'^```(python|sh)(?: title="([^"]+)")?\n(.*?)^```', re.MULTILINE | re.DOTALL)


class CodeBlock(NamedTuple):
    """A block of Python or of commands. One with a title is a file of that name."""

    language: str
    title: str
    code: str


def blocks_by_page(pages):
    """The blocks of each page that has any, by the page's name."""
    found = {page.stem: _BLOCK.findall(page.read_text("utf-8")) for page in pages}
    return {name: [CodeBlock(*block) for block in blocks] for name, blocks in found.items() if blocks}


def up_to_the_last_change(released, today):
    """The released blocks that today's page does not prove, with those before them, on which they may rest."""
    changed = [number for number, block in enumerate(released, 1) if block not in today]
    return released[: max(changed, default=0)]


def keep_as_released(pages):
    shutil.rmtree(RELEASED, ignore_errors=True)
    RELEASED.mkdir()
    for page in pages:
        if blocks := [match[0] for match in _BLOCK.finditer(page.read_text("utf-8"))]:
            (RELEASED / f"{page.stem}.txt").write_text("\n\n".join(blocks) + "\n", "utf-8")


if __name__ == "__main__":
    keep_as_released(TODAY)
