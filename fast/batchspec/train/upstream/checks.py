"""Checking, at the user's call, that another library has what batchspec needs of it."""

import pkgutil
import sys
from dataclasses import dataclass

from packaging.version import Version

from batchspec.spec import MissingExtraError


@dataclass(frozen=True)
class Library:
    """A library that batchspec trains with.

    Attributes:
        name: What it is imported and installed as.
        lowest: The lowest release that works.
        newest: The newest release that batchspec was tested with.
    """

    name: str
    lowest: str
    newest: str

    def check(self, *names: str) -> None:
        """Refuse a release that is too old, or that lacks one of `names`, such as ``"trl:SFTTrainer.log"``."""
        found = getattr(sys.modules.get(self.name), "__version__", None)
        if found is not None and Version(found).release < Version(self.lowest).release:
            raise MissingExtraError(
                f"this needs {self.name} {self.lowest} or later, and {found} is installed. "
                f'Run pip install "{self.name}>={self.lowest}".'
            )
        self._refuse([name.replace(":", ".") for name in names if not _exists(name)])

    def check_attributes(self, owner: object, *names: str) -> None:
        """Refuse a release whose object, such as a trainer, lacks one of these attributes."""
        self._refuse([f"{type(owner).__name__}.{name}" for name in names if not hasattr(owner, name)])

    def _refuse(self, missing: list[str]) -> None:
        if missing:
            found = getattr(sys.modules.get(self.name), "__version__", "as installed")
            raise MissingExtraError(
                f"{self.name} {found} has no {', '.join(missing)}, which batchspec needs. Its releases from "
                f'{self.lowest} to {self.newest} work. Run pip install "{self.name}=={self.newest}.*", or upgrade '
                "batchspec."
            )


TRANSFORMERS = Library("transformers", "5.5", "5.27")
ACCELERATE = Library("accelerate", "1.11", "1.16")
DATASETS = Library("datasets", "4.0", "5.2")
TRL = Library("trl", "1.9", "1.20")
PEFT = Library("peft", "0.18", "0.22")


def _exists(name: str) -> bool:
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True
