"""The check of a path that the user gives."""

import os
import re

from batchspec.spec.errors import OptionError

# A Path keeps only one of the two slashes. One letter is a drive of Windows, and fsspec chains its schemes with ::.
_URL = re.compile(r"((?:[a-z][a-z0-9+.-]+::)*[a-z][a-z0-9+.-]+):[/\\]{1,2}(.*)", re.IGNORECASE | re.DOTALL)


def refuse_url(path: str | os.PathLike[str]) -> None:
    """The system would take a URL for a path, and its scheme for a folder here."""
    if url := _URL.fullmatch(os.fspath(path)):
        raise OptionError(
            f"{url[1]}://{url[2]} is a URL, and batchspec reads and writes only local files. "
            "Give a local path: copy the files, or mount their storage."
        )
