"""Folders that list their own shards: outputs of batchspec, and data sets that ``datasets`` saved."""

import json
import os
from pathlib import Path
from typing import NamedTuple

from batchspec.data.manifest import MANIFEST, UNFINISHED, describe_shard, has_manifest, read_manifest
from batchspec.data.writers.tables import DATASET_FILES
from batchspec.spec import InputError
from batchspec.spec.shapes import JsonObject

LISTS = (MANIFEST, UNFINISHED, *DATASET_FILES)


class Listing(NamedTuple):
    """A folder's shards.

    Attributes:
        shards: For each shard's path, in order, what the list says of it.
        is_output: Whether batchspec wrote it.
        is_unfinished: Whether it is being uploaded, or that was stopped. Its shards are then those that have arrived.
    """

    folder: str
    shards: dict[str, JsonObject]
    is_output: bool
    is_unfinished: bool = False

    def require_whole(self, is_hollow: bool = False) -> None:
        """Of hollow files, only the sizes are known."""
        if self.is_unfinished:
            raise InputError(
                f"{self.folder} is an output of batchspec that is not finished: it has no manifest yet. "
                "Wait for the command that writes it, or run that again."
            )
        for path, described in self.shards.items():
            name, unit = os.path.relpath(path, self.folder), "bytes" if is_hollow else "rows"
            if not os.path.isfile(path):
                raise InputError(f"{self.folder} lacks its shard {name}. Copy the whole folder again.")
            if (wanted := described.get(unit)) is None:
                continue
            if (found := os.path.getsize(path) if is_hollow else describe_shard(Path(path)).rows) != wanted:
                raise InputError(
                    f"{path} has {found:,} {unit}, and its manifest says {wanted:,}. It belongs to another output, "
                    f"or was changed. Write {self.folder} again."
                )


def read_listing(folder: str) -> Listing | None:
    """The folder's own list, or its part of the list of an output of buckets that it lies in."""
    if has_manifest(Path(folder)):
        return Listing(folder, _shards_by_path(folder, folder), is_output=True)
    above, name = os.path.split(os.path.abspath(folder))
    if name.startswith("length-") and has_manifest(Path(above)):
        return Listing(folder, _shards_by_path(above, folder), is_output=True)
    if Path(folder, UNFINISHED).is_file() or (
        name.startswith("length-") and Path(above, UNFINISHED).is_file()
    ):
        arrived = [
            os.path.join(inside, file) for inside, _, files in os.walk(folder) for file in sorted(files)
        ]
        shards: dict[str, JsonObject] = {
            path: {} for path in arrived if path.endswith((".arrow", ".parquet"))
        }
        return Listing(
            folder, shards or {os.path.join(folder, UNFINISHED): {}}, is_output=True, is_unfinished=True
        )
    state = Path(folder, "state.json")
    if not (state.is_file() and Path(folder, "dataset_info.json").is_file()):
        return None
    try:
        paths = [
            os.path.join(folder, file["filename"]) for file in json.loads(state.read_bytes())["_data_files"]
        ]
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{state} is damaged. Save the data set again.") from None
    return Listing(folder, {path: {} for path in paths}, is_output=False)


def _shards_by_path(output: str, folder: str) -> dict[str, JsonObject]:
    shards = {}
    for shard in read_manifest(output)["shards"]:
        name = os.path.relpath(os.path.join(output, shard["file"]), folder)
        if output == folder or not name.startswith(os.pardir):
            shards[os.path.join(folder, name)] = shard
    return shards
