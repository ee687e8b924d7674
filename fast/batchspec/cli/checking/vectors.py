"""``batchspec vectors``."""

import re
from typing import Annotated

from batchspec.cli import flags
from batchspec.cli.terminal import say, show_json
from batchspec.spec import CONTRACT_VERSION, OptionError
from batchspec.spec.contract import export_vectors, vector_files

_EXPORTED = re.compile(r'\{"format": \d+, "contract": "[\d.]+", "vectors": \[|\{[^{]*"title": "batchspec')
"""How a page of vectors begins, and how the schema does."""


def vectors(
    output: Annotated[flags.Location, flags.location("The folder to write into.")],
    overwrite: flags.Overwrite = False,
    storage_options: flags.StorageOptions = None,
    json: flags.Json = False,
) -> None:
    """Export the contract's test vectors and their schema as JSON, for other languages."""
    from batchspec.data.writers.copies import local_copy

    with local_copy(output, list(vector_files())) as folder:
        for name, text in vector_files().items():
            if (
                not (folder / name).exists()
                or (earlier := (folder / name).read_text("utf-8", "replace")) == text
            ):
                continue
            if not overwrite:
                raise OptionError(
                    f"{output / name} exists already, and differs. Pass --overwrite to replace it."
                )
            if not _EXPORTED.match(earlier):
                raise OptionError(
                    f"{output / name} was not written by batchspec, so it is not replaced. Choose another folder."
                )
        paths = [output / path.relative_to(folder).as_posix() for path in export_vectors(folder)]
    if json:
        show_json({"contract": CONTRACT_VERSION, "files": list(map(str, paths))})
    else:
        say(f"Wrote {len(paths)} files of contract {CONTRACT_VERSION} to {output}.")
