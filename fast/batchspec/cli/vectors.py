"""``batchspec vectors``."""

from pathlib import Path
from typing import Annotated

from typer import Option

from batchspec.cli import flags
from batchspec.cli.terminal import say, show_json
from batchspec.spec import CONTRACT_VERSION, OptionError
from batchspec.spec.contract import export_vectors, vector_files


def vectors(
    output: Annotated[Path, Option(help="The folder to write into.")],
    overwrite: flags.Overwrite = False,
    json: flags.Json = False,
) -> None:
    """Export the contract's test vectors and their schema as JSON, for other languages."""
    for name, text in vector_files().items():
        if (
            not overwrite
            and (output / name).exists()
            and (output / name).read_text("utf-8", "replace") != text
        ):
            raise OptionError(f"{output / name} exists already, and differs. Pass --overwrite to replace it.")
    paths = export_vectors(output)
    if json:
        show_json({"contract": CONTRACT_VERSION, "files": list(map(str, paths))})
    else:
        say(f"Wrote {len(paths)} files of contract {CONTRACT_VERSION} to {output}.")
