"""Outputs at a URL. A bucket cannot rename, so a folder there is complete once its manifest is there.

Until then it holds a note that says so, which readers heed. The note also lists the files that may be batchspec's, so
that the next run can clear away what a killed one left.
"""

import json
import re
import tempfile
import uuid
from collections.abc import Collection, Iterable
from pathlib import Path

from batchspec.data.manifest import MANIFEST, UNFINISHED, read_manifest
from batchspec.data.remote.urls import RemoteFile, Url, transfer
from batchspec.data.writers.ownership import Proof, exists_already, not_ours
from batchspec.spec import InputError, OptionError
from batchspec.spec.shapes import JsonObject

_NOTE_FORMAT = 1
_MOST_PROVEN_BYTES = 2**27
_OF_A_STORE = re.compile(
    r"(_index/)?data-[0-9]+-[0-9]+-[0-9a-f]{12}\.(arrow|index)|_receipts/[0-9a-f-]+\.json"
)
"""The names that ``batchspec tokenize`` gives, which are not known when it begins."""


def check_url(target: Url, overwrite: bool, proof: Proof) -> dict[str, RemoteFile]:
    """Refuse to replace anything that is not ours, and return the files of an earlier folder."""
    with tempfile.TemporaryDirectory(prefix="batchspec-") as scratch:
        copy = Path(scratch, target.name)
        if (file := target.file()) is not None and file.size != 0:
            if not overwrite:
                raise exists_already(target)
            file.download(copy)
            if not proof(copy):
                raise not_ours(target)
            return {}
        files = target.files()
        if files and not overwrite and (MANIFEST in files or UNFINISHED not in files):
            raise exists_already(target)
        doubted = {name: files[name] for name in files.keys() - _listed(target, files)}
        is_small = sum(file.size or 0 for file in doubted.values()) < _MOST_PROVEN_BYTES
        if doubted and is_small and not any(".." in name for name in doubted):
            for name in {*doubted, MANIFEST} & files.keys():
                (copy / name).parent.mkdir(parents=True, exist_ok=True)
                files[name].download(copy / name)
            proven = set(proof(copy))
            doubted = {name: file for name, file in doubted.items() if copy / name not in proven}
        if doubted:
            raise not_ours(target, None if len(doubted) == len(files) else min(doubted))
        return files


def _listed(target: Url, files: dict[str, RemoteFile]) -> set[str]:
    """The files that the note claims, and those that have the size that the manifest gives."""
    listed = set[str]()
    if UNFINISHED in files and (note := _read_note(target)):
        listed = {UNFINISHED, *note["files"], *filter(_OF_A_STORE.fullmatch, files)}
    try:
        shards = read_manifest(target)["shards"] if MANIFEST in files else []
    except InputError:
        return listed
    for described in [*shards, *(shard["index"] for shard in shards if "index" in shard)]:
        if described["file"] in files and files[described["file"]].size == described.get("bytes"):
            listed.add(described["file"])
    return listed


def _read_note(target: Url) -> JsonObject:
    try:
        note = json.loads((target / UNFINISHED).read() or b"")
        return {"run": note["run"], "files": list(note["files"])} if note["format"] == _NOTE_FORMAT else {}
    except (ValueError, KeyError, TypeError):
        return {}


class Upload:
    """One run's claim on a folder at a URL. A bucket has no locks, so a later run takes it over."""

    def __init__(self, target: Url, claimed: Iterable[str], scratch: Path) -> None:
        self._target, self._run, self._claimed = target, uuid.uuid4().hex, set(claimed)
        note = {"format": _NOTE_FORMAT, "run": self._run, "files": sorted(self._claimed)}
        (scratch / UNFINISHED).write_text(json.dumps(note))
        (target / UNFINISHED).upload(scratch / UNFINISHED)

    def send(self, draft: Path, name: str) -> None:
        if _read_note(self._target).get("run") != self._run:
            raise OptionError(
                f"another run is writing {self._target}. Wait for it, or choose another output."
            )
        (self._target / name).upload(draft / name)

    def finish(self, draft: Path, kept: Collection[str] = ()) -> None:
        """Send the files of `draft`, the manifest last. Then remove our files that are not of this output."""
        names = names_under(draft)
        transfer(lambda name: self.send(draft, name), [name for name in names if name != MANIFEST])
        if MANIFEST in names:
            self.send(draft, MANIFEST)
        ours = [name for name in self._target.files() if name in self._claimed or _OF_A_STORE.fullmatch(name)]
        transfer(Url.remove, [self._target / name for name in set(ours) - {UNFINISHED, *names, *kept}])
        (self._target / UNFINISHED).remove()


def names_under(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in sorted(folder.rglob("*")) if path.is_file()]


def upload_draft(draft: Path, target: Url, earlier: Collection[str]) -> None:
    """Make a file or a folder the output. `earlier` are the files of the folder that it replaces."""
    if draft.is_file():
        if earlier:
            raise OptionError(f"{target} is a folder, and the output is one file. Choose another output.")
        target.upload(draft)
        return
    if (file := target.file()) is not None and file.size != 0:
        raise OptionError(f"{target} is one file, and the output is a folder. Choose another output.")
    upload = Upload(target, [*earlier, *names_under(draft)], draft.parent)
    if MANIFEST in earlier:  # Its shards are about to be replaced by others of the same names.
        (target / MANIFEST).remove()
    upload.finish(draft)
