"""Proving that batchspec wrote a file. Each function takes an output's path, and gives its proven files."""

from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from batchspec.data.manifest import MANIFEST, describe_shard, hash_file, read_manifest
from batchspec.data.writers.tables import dataset_files
from batchspec.spec import InputError, OptionError
from batchspec.spec.shapes import JsonObject

Proof = Callable[[Path], Collection[Path]]

PICTURE_MARK = "Drawn by batchspec"
"""It stands in the metadata of each picture."""

PICTURE_ENDINGS = (".png", ".svg", ".pdf")
_MOST_PICTURE_BYTES = 2**26


def exists_already(target: object) -> OptionError:
    return OptionError(f"{target} exists already. Pass --overwrite to replace it, or choose another output.")


def not_ours(target: object, file: object = None) -> OptionError:
    """The refusal to replace an output, or a folder that holds this `file`."""
    if file is None:
        return OptionError(
            f"{target} was not written by batchspec, or was changed since, so it is not replaced. "
            "Choose another name, or remove it yourself."
        )
    return OptionError(
        f"{target} holds {file}, which was not written by batchspec, or was changed "
        "since, so it is not replaced. Move or remove that file, or choose another output."
    )


def own_picture(path: Path) -> list[Path]:
    if path.suffix.lower() not in PICTURE_ENDINGS or not path.is_file():
        return []
    is_marked = path.stat().st_size < _MOST_PICTURE_BYTES and PICTURE_MARK.encode() in path.read_bytes()
    return [path] if is_marked else []


def own_rows(output: Path) -> list[Path]:
    """The files of an output of rows that are as its manifest describes them."""
    try:
        manifest = read_manifest(output)
    except InputError:
        return []
    if not output.is_dir():
        return [output] if _is_as_described(output, {"rows": manifest.get("rows")}, manifest) else []
    shards = [
        output / shard["file"]
        for shard in manifest["shards"]
        if _is_as_described(output / shard["file"], shard, manifest)
    ]
    pictures = [picture for path in output.iterdir() for picture in own_picture(path)]
    for index in (shard["index"] for shard in manifest["shards"] if "index" in shard):
        if (path := output / index["file"]).is_file() and hash_file(path) == index["sha256"]:
            shards.append(path)
    return [output / MANIFEST, *shards, *_own_dataset_files(output, manifest), *pictures]


def _is_as_described(path: Path, shard: JsonObject, manifest: JsonObject) -> bool:
    try:
        found = describe_shard(path)
    except InputError:
        return False
    has_size = shard.get("bytes", found.size) == found.size
    return has_size and found.rows == shard.get("rows") and found.columns == manifest.get("columns")


def _own_dataset_files(output: Path, manifest: JsonObject) -> Iterator[Path]:
    for name, text in dataset_files(manifest).items():
        if (output / name).is_file() and (output / name).read_text("utf-8", "replace") == text:
            yield output / name
