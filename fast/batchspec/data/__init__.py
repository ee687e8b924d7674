"""Files in and out, and tokenizing."""

from batchspec.data.library import read, tokenize
from batchspec.data.manifest import read_manifest

__all__ = ["read", "read_manifest", "tokenize"]
