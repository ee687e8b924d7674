"""Walking a folder or a glob, by the conventions of the Hub, ``datasets`` and Spark.

Paths are strings here, because ``pathlib`` would take most of the time.
"""

import glob
import os
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

from batchspec.data.manifest import is_output_file
from batchspec.data.readers.finding.listings import LISTS, Listing, read_listing
from batchspec.data.readers.formats.identify import format_by_name
from batchspec.spec import InputError

_HIDDEN = (".", "_", "~$")
_UNFINISHED = (".part", ".partial", ".incomplete", ".crdownload", "._copying_")
_TEMPORARY = ("~", ".tmp", ".temp", ".bak", *_UNFINISHED)
_ARCHIVES = (".zip", ".7z", ".lz4")
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|notice|requirements|merges|vocab|(md5|sha\d+)sums?)\.txt", re.IGNORECASE
)
_METADATA = ("README.md", "config.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json")


class Reason(Enum):
    """Why a file or a folder is passed over."""

    METADATA = "metadata"
    HIDDEN = "hidden or temporary"
    UNKNOWN = "of no known kind"
    VISITED = "links to folders that were visited, or that hold the input"
    OUTPUT = "outputs of batchspec"
    UNLISTED = "not in their folder's list of shards"
    TEXT = "plain text beside other data"
    SPLIT = "not in the chosen split"


class Candidate(NamedTuple):
    """A data file. One with a `doubt` is read only if there is nothing better."""

    path: str
    doubt: Reason | None = None


def natural(name: str) -> tuple[list[str | int], str]:
    """A key that sorts numbers by value."""
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"([0-9]+)", name))], name


def fixed_part(pattern: str) -> tuple[str, list[str]]:
    """The folder before a pattern's first wildcard, and the pattern's parts from there on."""
    parts = Path(pattern).parts
    count = next((at for at, part in enumerate(parts) if glob.escape(part) != part), len(parts))
    return os.path.join("", *parts[:count]), list(parts[count:])


def _refuse_missing_data(path: str) -> None:
    """Refuse to pass over the only copy of a data file: one that is packed, or that is still being fetched."""
    whole, ending = os.path.splitext(path)
    if not format_by_name(whole) or os.path.exists(whole):
        return
    way_on = "To go on without it, remove it, or name the other files with a glob."
    if ending.lower() in _UNFINISHED:
        raise InputError(f"{path} is a download or a copy that has not finished. Let it finish. {way_on}")
    if ending.lower() in _ARCHIVES:
        raise InputError(f"{path} is packed in a way that batchspec does not read. Unpack it first. {way_on}")


@dataclass
class Walk:
    """The walk of one input. Everything that it meets becomes a candidate, or is passed over for a reason."""

    root: str
    passed_over: dict[str, Reason] = field(default_factory=dict)
    _visited: set[str] = field(default_factory=set)
    _listings: dict[str, Listing | None] = field(default_factory=dict)

    def folder(self, top: str) -> list[Candidate]:
        """The data files under a folder, sorted by path."""
        found: dict[str, list[Candidate]] = {}
        for folder, files in self._folders(top, enters_listed=False):
            if (listing := self._listing(folder)) is not None:
                found[folder] = self._listed(listing)
                continue
            for file in files:
                if (candidate := self._judge(file, is_matched=False)) is not None:
                    found[file] = [candidate]
        order = sorted(
            found, key=lambda path: [natural(part) for part in path[len(top) :].lstrip(os.sep).split(os.sep)]
        )
        return [candidate for path in order for candidate in found[path]]

    def pattern(self, parts: list[str]) -> list[Candidate]:
        """The data files that a pattern below the root matches, and those under the folders that it matches."""
        matches = [self.root]
        for part in [*parts, "*"] if parts[-1] == "**" else parts:
            matches = [match for folder in matches for match in self._matches(folder, part)]
        found = []
        for match in sorted(set(matches), key=natural):
            if not os.path.isdir(match):
                candidate = self._judge(match, is_matched=True, is_named=parts[-1].startswith(_HIDDEN))
                found += [] if candidate is None else [candidate]
            elif "**" not in parts:  # Otherwise its files match too.
                found += self.folder(match)
        return found

    def _matches(self, folder: str, part: str) -> list[str]:
        if not os.path.isdir(folder or os.curdir):
            return []
        if part == "**":
            return [each for each, _ in self._folders(folder, enters_listed=True)]
        if glob.escape(part) == part:
            return [path for path in [os.path.join(folder, part)] if os.path.lexists(path)]
        matches = []
        for name in os.listdir(folder or os.curdir):
            path = os.path.join(folder, name)
            if not fnmatch(name, part):
                continue
            if name.startswith(_HIDDEN) and not part.startswith(_HIDDEN) and os.path.isdir(path):
                self.passed_over[path] = Reason.HIDDEN
            elif not self._leads_back(path):
                matches.append(path)
        return self._each_folder_once(matches)

    def _each_folder_once(self, paths: list[str]) -> list[str]:
        """Of several names for one folder, the one that is no link."""
        kept, seen = [], set()
        for path in sorted(paths, key=lambda path: (os.path.islink(path), path)):
            if os.path.isdir(path):
                if (real := os.path.realpath(path)) in seen:
                    self.passed_over[path] = Reason.VISITED
                    continue
                seen.add(real)
            kept.append(path)
        return kept

    def _leads_back(self, path: str) -> bool:
        """Whether it is a link to the root, or to a folder above it. If so, it is passed over."""
        if os.path.islink(path) and Path(os.path.realpath(self.root)).is_relative_to(os.path.realpath(path)):
            self.passed_over[path] = Reason.VISITED
            return True
        return False

    def _folders(self, top: str, enters_listed: bool) -> Iterator[tuple[str, list[str]]]:
        """Each folder under `top`, once, with its files. Links come last, so a folder goes by its own name."""
        waiting = deque([top])
        while waiting:
            folder = waiting.popleft()
            if (real := os.path.realpath(folder)) in self._visited:
                self.passed_over[folder] = Reason.VISITED
                continue
            self._visited.add(real)
            files = []
            if enters_listed or self._listing(folder) is None:
                for entry in sorted(os.scandir(folder or os.curdir), key=lambda entry: entry.name):
                    path = os.path.join(folder, entry.name)
                    if not (os.path.isdir(path) if entry.is_symlink() else entry.is_dir()):
                        files.append(path)
                    elif entry.name.startswith(_HIDDEN) or entry.name.lower().endswith(_TEMPORARY):
                        self.passed_over[path] = Reason.HIDDEN
                    elif not entry.is_symlink():
                        waiting.appendleft(path)
                    elif not self._leads_back(path):
                        waiting.append(path)
            yield folder, files

    def _listing(self, folder: str) -> Listing | None:
        if folder not in self._listings:
            self._listings[folder] = read_listing(folder)
        return self._listings[folder]

    def _listed(self, listing: Listing) -> list[Candidate]:
        if not listing.is_output:  # An output is checked once it is known to be read.
            listing.require_whole()
        for folder, inner, names in os.walk(listing.folder):
            inner[:] = [name for name in inner if not (listing.is_output and name in ("_index", "_receipts"))]
            for name in names:
                path = os.path.join(folder, name)
                if path not in listing.shards and name not in LISTS:
                    self.passed_over[path] = Reason.UNLISTED if format_by_name(name) else Reason.UNKNOWN
        return [Candidate(path, Reason.OUTPUT if listing.is_output else None) for path in listing.shards]

    def _judge(self, path: str, is_matched: bool, is_named: bool = False) -> Candidate | None:
        """A file that a pattern matched may have any ending. One that it names as hidden may be hidden."""
        folder, name = os.path.split(path)
        listing, kind = self._listing(folder), format_by_name(name)
        if name in _METADATA or _ABOUT_THE_DATA.fullmatch(name) or (listing is not None and name in LISTS):
            reason = Reason.METADATA
        elif name.startswith(_HIDDEN) and not is_named:
            reason = Reason.HIDDEN if kind else Reason.METADATA
        elif name.lower().endswith(_TEMPORARY):
            _refuse_missing_data(path)
            reason = Reason.HIDDEN
        elif kind is None and not is_matched:
            _refuse_missing_data(path)
            reason = Reason.UNKNOWN
        elif not os.path.isfile(path):
            if not os.path.exists(path):
                raise InputError(
                    f"{path} is a link to a file that is missing. Fetch that file, or remove the link."
                )
            reason = Reason.UNKNOWN
        elif listing is not None and path not in listing.shards:
            return Candidate(path, Reason.UNLISTED)
        elif listing.is_output if listing is not None else kind == "parquet" and is_output_file(path):
            return Candidate(path, Reason.OUTPUT)
        else:
            return Candidate(path, Reason.TEXT if kind == "plain" else None)
        self.passed_over[path] = reason
        return None
