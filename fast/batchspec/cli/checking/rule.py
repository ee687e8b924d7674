"""``batchspec rule``."""

import textwrap
from typing import Annotated

from typer import Argument

from batchspec.cli.terminal import say
from batchspec.spec import OptionError, rules
from batchspec.spec.contract import rule_text


def rule(
    name: Annotated[
        str | None,
        Argument(metavar="[ID]", help="As an error begins, such as PACK-3. Leave it out for a list."),
    ] = None,
) -> None:
    """Show the rule of the contract that an error names."""
    if name is None:
        for each in rules().values():
            say(f"{each.id:<9} {each.title}")
        return
    found = rules().get(name.strip(" :.").upper())
    if found is None:
        raise OptionError(f"there is no rule {name!r}. Run batchspec rule for a list.")
    say(f"{found.id}. {found.title}")
    for paragraph in rule_text(found).split("\n\n"):
        is_prose = not any(line.startswith(("|", "-", "1.", " ", "```")) for line in paragraph.splitlines())
        say("\n" + (textwrap.fill(paragraph, 100) if is_prose else paragraph))
