"""The manifest: what an output was made from, and how."""

import hashlib
import json
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from batchspec.data.remote.urls import Location, RemoteFile, StorageOptions, Url, locate
from batchspec.spec import InputError
from batchspec.spec.shapes import JsonObject

MANIFEST = "_manifest.json"
"""Its name in a folder. Readers of Parquet folders pass over names that begin with an underscore."""

MANIFEST_KEY = "batchspec"
"""Its key in the metadata of a single Parquet file."""

UNFINISHED = "_unfinished.json"
"""It lies in a folder at a URL while that is being written."""

MANIFEST_FORMAT = 1
STORE_FORMAT = 1
_TAIL_BYTES = 2**14
_LEDGER_MARK = b'"tokens_out"'


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def input_hash(digests: list[str]) -> str:
    """The SHA-256 of the files' SHA-256 digests, in hexadecimal, joined in order."""
    return hashlib.sha256("".join(digests).encode()).hexdigest()


def read_manifest(output: "str | Path | Url", *, storage_options: StorageOptions | None = None) -> JsonObject:
    """The manifest of a folder or a Parquet file that a command wrote. `storage_options` go to fsspec."""
    path = locate(output, storage_options)
    return _parse_manifest(path, _text_in_folder(path) or _text_in_parquet(path))


def read_store_manifest(folder: Location) -> JsonObject | None:
    """The manifest of a folder, if ``batchspec tokenize`` wrote it."""
    text = _text_in_folder(folder)
    if text is None or b'"store_format"' not in text:
        return None
    manifest = _parse_manifest(folder, text)
    return manifest if manifest["command"] == "tokenize" else None


def _text_in_folder(folder: Location) -> bytes | None:
    if isinstance(path := folder / MANIFEST, Url):
        return path.read()
    try:
        return path.read_bytes()
    except OSError:
        return None


def _text_in_parquet(path: Location) -> bytes:
    import pyarrow.parquet as pq

    if isinstance(path, Url):
        with tempfile.TemporaryDirectory(prefix="batchspec-") as folder:
            if (file := path.file()) is not None and file.size:
                copy_parquet_end(file, Path(folder, "end"))
            return _text_in_parquet(Path(folder, "end"))
    with suppress(OSError, ValueError, KeyError, TypeError):
        return bytes(pq.read_metadata(path).metadata[MANIFEST_KEY.encode()])
    return b""


def copy_parquet_end(file: RemoteFile, copy: Path) -> None:
    """Write a hollow file of the object's size, with enough of its end to read a manifest if it has one."""
    size = file.size or 0
    end = file.url.read(max(0, size - _TAIL_BYTES)) or b""
    if _LEDGER_MARK in end and end.endswith(b"PAR1"):
        end = file.url.read(max(0, size - 8 - int.from_bytes(end[-8:-4], "little"))) or b""
    with copy.open("wb") as hollow:
        hollow.seek(max(0, size - len(end)))
        hollow.write(end)


def _parse_manifest(path: Location, text: bytes) -> JsonObject:
    try:
        manifest: JsonObject = json.loads(text)
        known = manifest["format"] == MANIFEST_FORMAT
        if not _is_manifest(manifest):
            raise TypeError
        if known and not all(isinstance(shard["file"], str) for shard in manifest["shards"]):
            raise TypeError
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} has no sound manifest. Write it again with batchspec.") from None
    if not known:
        raise InputError(
            f"{path} has a manifest of format {manifest['format']}, from a later release. Upgrade batchspec."
        )
    return manifest


def _is_manifest(content: object) -> bool:
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        return False
    return content["format"] > MANIFEST_FORMAT or {"contract", "command"} <= content.keys()


def has_manifest(folder: Path) -> bool:
    """Whether a folder has a manifest, sound or not. Other tools use the same name for theirs."""
    if not (folder / MANIFEST).is_file():
        return False
    text = (folder / MANIFEST).read_bytes()
    try:
        return _is_manifest(json.loads(text))
    except ValueError:
        return b'"contract"' in text


def is_output_file(path: str) -> bool:
    """Whether a Parquet file has a manifest. A look at its end, where the ledger would be, spares most a parse."""
    with open(path, "rb") as file:
        file.seek(max(0, os.path.getsize(path) - _TAIL_BYTES))
        if _LEDGER_MARK not in file.read():
            return False
    try:
        return read_manifest(path).get("rows") == describe_shard(Path(path)).rows
    except InputError:
        return False


class ShardContent(NamedTuple):
    """What a shard really holds."""

    rows: int
    columns: list[str]
    size: int


def describe_shard(path: Path) -> ShardContent:
    """From the metadata of an Arrow stream or a Parquet file. No token is read."""
    import pyarrow.parquet as pq

    try:
        with pa.memory_map(str(path)) as file:
            if path.suffix == ".arrow":
                stream = pa.ipc.open_stream(file)
                return ShardContent(sum(map(len, stream)), stream.schema.names, file.size())
            metadata = pq.read_metadata(file)
            return ShardContent(metadata.num_rows, metadata.schema.to_arrow_schema().names, file.size())
    except (OSError, pa.ArrowException) as error:
        raise InputError(
            f"{path} cannot be read: {str(error).rstrip('.')}. Copy or write it again."
        ) from None
