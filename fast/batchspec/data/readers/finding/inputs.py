"""From what the user names to the files that are read."""

import os
import shutil
import stat
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from batchspec.data.readers.finding.listings import read_listing
from batchspec.data.readers.finding.mirrors import Fetching, Mirror, RemoteInput
from batchspec.data.readers.finding.splits import (
    OPTION,
    InputFiles,
    choose_split,
    describe_splits,
    splits_of_inputs,
)
from batchspec.data.readers.finding.walking import Candidate, Reason, Walk, fixed_part
from batchspec.data.readers.formats.identify import DATATROVE_SIDES, ENDINGS, identify
from batchspec.data.readers.source import FileSource, sibling
from batchspec.data.readers.tokens.layouts import side_files
from batchspec.data.remote.urls import RemoteFile, StorageOptions, Url, locate
from batchspec.fast.storage.stamps import Stamp
from batchspec.spec import InputError, OptionError

Inputs = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
_STANDARD_INPUT = "standard input"


@dataclass
class Found:
    """The files that some inputs name.

    Attributes:
        paths: The files to read, in order. None stands for standard input.
        passed_over: The other files and folders that were met, and why they are not read.
    """

    paths: list[Path | RemoteInput | None] = field(default_factory=list)
    passed_over: dict[str, Reason] = field(default_factory=dict)

    def names(self) -> list[str]:
        return [_STANDARD_INPUT if path is None else str(path) for path in self.paths]

    def passed_over_by_reason(self) -> dict[str, list[str]]:
        by_reason: dict[str, list[str]] = {}
        for path, reason in self.passed_over.items():
            by_reason.setdefault(reason.value, []).append(path)
        return by_reason

    def files(self) -> list[Path]:
        """Every local file that will be read."""
        return [file for path in self.paths if isinstance(path, Path) for file in _with_partners(path)]

    def statuses(self) -> list[os.stat_result | RemoteFile]:
        """The status of every file that will be read, and of standard input if that will."""
        piped = [os.fstat(sys.stdin.fileno())] if None in self.paths else []
        remote = [file for each in self.remote() for file in each.files.values()]
        return [*piped, *remote, *(path.stat() for path in self.files())]

    def remote(self) -> list[RemoteInput]:
        return [path for path in self.paths if isinstance(path, RemoteInput)]

    def sources(self, folder: Path, fetching: Fetching) -> list[FileSource]:
        """Stamp each file, and tell its format. What can be read only once, such as a pipe, is copied to `folder`."""
        sources = []
        fetching.fetch(self.remote(), folder / "fetched")
        for number, (path, name) in enumerate(zip(self.paths, self.names())):
            otherwise = None
            if isinstance(path, RemoteInput):
                path = folder / "fetched" / next(iter(path.files))
            elif path is None or not stat.S_ISREG(path.stat().st_mode):
                path, otherwise = _copy(path, folder / f"piped-{number}"), "csv"
            source = FileSource(path.absolute(), name, "", stamps=tuple(map(Stamp.of, _with_partners(path))))
            sources.append(replace(source, format=identify(source.path, name, otherwise)))
        return sources


def _with_partners(path: Path) -> list[Path]:
    if path.suffix.lower() == ".idx" and sibling(path, ".bin").exists():
        return [path, sibling(path, ".bin")]
    return [path, *side_files(path).values()]


def _copy(pipe: Path | None, copy: Path) -> Path:
    with copy.open("wb") as target, sys.stdin.buffer if pipe is None else pipe.open("rb") as origin:
        before = os.fstat(origin.fileno())
        shutil.copyfileobj(origin, target, 2**20)
        after = os.fstat(origin.fileno())
    if stat.S_ISREG(before.st_mode) and before.st_mtime_ns != after.st_mtime_ns:
        raise InputError("standard input changed while it was read. Let whatever writes it finish first.")
    return copy


def list_entries(inputs: Inputs, split: str | None) -> list[str]:
    """What the user names, checked."""
    if split is not None and not (isinstance(split, str) and split):
        raise OptionError(f"{OPTION} is {split!r}. Give the name of a split, such as train.")
    entries = [os.fspath(inputs)] if isinstance(inputs, str | os.PathLike) else list(map(str, inputs))
    if not entries or entries.count("-") > 1:
        raise InputError("give at least one input, and standard input at most once.")
    return entries


def find_files(
    inputs: Inputs, split: str | None = None, storage_options: StorageOptions | None = None
) -> Found:
    """The files, in the order given. Those of a folder or a glob are sorted by path, with numbers by value."""
    entries = list_entries(inputs, split)
    located = [locate(entry, storage_options) for entry in entries]
    entries = [
        str(path) if entry.lower().startswith("file://") else entry for entry, path in zip(entries, located)
    ]
    if not any(isinstance(path, Url) for path in located):
        return _find(entries, split, is_hollow=lambda entry: False)
    with tempfile.TemporaryDirectory(prefix="batchspec-") as folder, (mirror := Mirror(folder)).naming_urls():
        entries = [mirror.add(url) if isinstance(url, Url) else entry for entry, url in zip(entries, located)]
        found = _find(entries, split, mirror.holds)
        return Found(
            [
                mirror.remote_input(_with_partners(path))
                if isinstance(path, Path) and mirror.holds(path)
                else path
                for path in found.paths
            ],
            {mirror.as_urls(path): reason for path, reason in found.passed_over.items()},
        )


def _find(entries: list[str], split: str | None, is_hollow: Callable[[str], bool]) -> Found:
    passed_over: dict[str, Reason] = {}
    met = {entry: _files_of(entry, passed_over, is_hollow(entry)) for entry in entries if entry != "-"}
    wanted = choose_split(met, split)
    chosen: list[str | None] = []
    for entry in entries:
        chosen += [None] if entry == "-" else wanted[entry]
    if not chosen:
        present = describe_splits(file for files in splits_of_inputs(met).values() for file in files.items())
        raise InputError(f"no input is in the split {split!r}. There are: {', '.join(present)}. Pick one.")
    passed_over |= {path: Reason.SPLIT for _, paths in met.values() for path in paths}
    for path in chosen:
        passed_over.pop(path or "", None)
    return Found([*_without_side_files(_one_for_each_pair(chosen))], dict(sorted(passed_over.items())))


def _files_of(entry: str, passed_over: dict[str, Reason], is_hollow: bool) -> InputFiles:
    # A name that exists is never taken as a pattern, whatever characters it has.
    if os.path.isdir(entry):
        walk = Walk(os.path.join(str(Path(entry)), "").removeprefix(os.curdir + os.sep))
        candidates = walk.folder(walk.root.rstrip(os.sep) or walk.root)
    elif os.path.exists(entry):
        return InputFiles(os.path.dirname(entry), [entry])
    elif os.path.exists(f"{entry}.idx"):
        pair = [f"{entry}.idx", f"{entry}.bin"]
        return InputFiles(os.path.dirname(entry), list(filter(os.path.exists, pair)))
    else:
        root, parts = fixed_part(entry)
        walk = Walk(root)
        candidates = walk.pattern(parts) if parts else []
        if not candidates and not walk.passed_over:
            raise InputError(f"{entry} does not exist, and matches no file. Check the path.")
    if not candidates:
        first = next((f" {path} is passed over: {why.value}." for path, why in walk.passed_over.items()), "")
        raise InputError(f"{entry} holds no data file.{first} Known endings: {', '.join(ENDINGS)}.")
    passed_over |= walk.passed_over
    return InputFiles(walk.root, _least_doubted(candidates, passed_over, is_hollow))


def _least_doubted(candidates: list[Candidate], passed_over: dict[str, Reason], is_hollow: bool) -> list[str]:
    """Outputs of batchspec are read only where there is no other data, and then they must be whole."""
    doubts = {candidate.doubt for candidate in candidates}
    least = next(doubt for doubt in (None, Reason.OUTPUT, Reason.TEXT, Reason.UNLISTED) if doubt in doubts)
    passed_over |= {path: doubt for path, doubt in candidates if doubt is not None and doubt != least}
    paths = [path for path, doubt in candidates if doubt == least]
    if least is Reason.OUTPUT:
        for listing in filter(None, map(read_listing, dict.fromkeys(map(os.path.dirname, paths)))):
            listing.require_whole(is_hollow)
    return paths


def _one_for_each_pair(names: list[str | None]) -> list[Path | None]:
    """Megatron's two files are one input, which goes by its ``.idx``. Naming one of them twice reads it twice."""
    paths: list[Path | None] = []
    named, taken = Counter[Path](), Counter[Path]()
    for name in names:
        path = None if name is None else Path(name)
        if path is not None and path.suffix.lower() in (".bin", ".idx") and sibling(path, ".idx").exists():
            file, path = path.absolute(), sibling(path, ".idx")
            named[file] += 1
            if named[file] <= taken[path.absolute()]:
                continue
            taken[path.absolute()] += 1
        paths.append(path)
    return paths


def _without_side_files(paths: list[Path | None]) -> list[Path | None]:
    """A folder or a glob also names the files that only describe its token files."""
    sides = {side.absolute() for path in paths if path is not None for side in side_files(path).values()}
    kept = []
    for path in paths:
        if path is not None and sides and path.absolute() in sides:
            continue
        if path is None or not path.name.endswith(DATATROVE_SIDES):
            kept.append(path)
        elif path.suffix != ".metadata" or len(paths) == 1:  # A merge leaves its total in one of its own.
            raise InputError(
                f"{path} only describes {path.stem}, which is not among the inputs. "
                "Name that file, or copy it again if it is missing."
            )
    return kept
