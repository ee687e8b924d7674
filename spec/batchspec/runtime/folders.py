"""Where batchspec keeps what it can fetch or compute again."""

import os
from pathlib import Path

CACHE_VARIABLE = "BATCHSPEC_CACHE"


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "batchspec")
    return Path(os.environ.get(CACHE_VARIABLE) or usual).expanduser().absolute()
