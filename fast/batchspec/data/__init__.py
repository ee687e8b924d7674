"""Files in and out, and tokenizing."""

from batchspec.data.library import read, tokenize
from batchspec.data.locating import LocatedPiece, locate
from batchspec.data.manifest import read_manifest

__all__ = ["LocatedPiece", "locate", "read", "read_manifest", "tokenize"]
