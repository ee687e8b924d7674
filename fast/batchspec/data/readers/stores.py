"""Opening what ``batchspec tokenize`` wrote, from its manifest alone."""

import base64
import os
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from batchspec.data.manifest import STORE_FORMAT, hash_file, read_store_manifest
from batchspec.data.readers.finding.listings import LISTS
from batchspec.data.readers.finding.splits import InputFiles, choose_split
from batchspec.data.readers.finding.walking import Reason
from batchspec.data.readers.formats import reading
from batchspec.data.readers.formats.identify import format_by_name
from batchspec.data.remote.ahead import FetchAhead
from batchspec.data.remote.cache import SIZE_VARIABLE, Cache, Cacheable
from batchspec.data.remote.urls import CorruptTransfer, Location, Url, transfer
from batchspec.fast.core.lengths import offsets_of
from batchspec.fast.core.notes import passed_over_sentences
from batchspec.fast.kernels import Ints
from batchspec.fast.storage.origins import FileStretch, Origin, find_origin
from batchspec.fast.storage.sharded import MappedShard, ShardedStore
from batchspec.fast.storage.stamps import Stamp, Watch, require_unchanged
from batchspec.fast.storage.store import TokenStore
from batchspec.spec import BatchSpecWarning, InputError
from batchspec.spec.shapes import JsonObject

_MOST_MAPPED = 2**14  # A process can map only some 65,000 files.
_SOON_BATCHES, _MOST_REFETCHES = 16, 8
_WINDOWS = ", or give the sampler a shard_window, so that a batch needs only a few shards"


class ShardIndex(NamedTuple):
    """What is known of a shard without its tokens: two arrays in NumPy's format, one after the other in one file."""

    lengths: Ints
    runs: Ints

    def write(self, path: Path) -> None:
        with path.open("wb") as file:
            np.save(file, self.lengths.astype(np.min_scalar_type(self.lengths.max())))
            np.save(file, self.runs)

    @classmethod
    def read(cls, path: Path) -> "ShardIndex":
        with path.open("rb") as file:
            return cls(np.load(file), np.load(file))


def encode_schema(schema: pa.Schema) -> str:
    return base64.b64encode(schema.serialize()).decode()


def decode_schema(text: str) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text)))


def map_stream(path: Path) -> list[pa.RecordBatch]:
    with pa.memory_map(str(path)) as file:
        return list(pa.ipc.open_stream(file.read_buffer()))


class _StoreFiles:
    """The part of `ShardFiles` that is the same wherever the files lie."""

    def __init__(self, folder: Location, manifest: JsonObject) -> None:
        self._folder, self._shards = folder, manifest["shards"]
        self.schema, self._tokenizer = decode_schema(manifest["schema"]), manifest["tokenizer"]
        self.identity, self.tokens = manifest["identity"], manifest["tokens"]
        self.firsts = offsets_of(np.array([shard["rows"] for shard in self._shards], np.int64))
        self._mapped: dict[int, MappedShard] = {}
        self._runs: dict[int, Ints] = {}
        self.location = str(folder.absolute() if isinstance(folder, Path) else folder)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_mapped": {}}

    def _map(self, number: int, path: Path) -> MappedShard:
        described = self._shards[number]
        name = str(self._folder / described["file"])
        with reading(name):
            batches = map_stream(path)
            for batch in batches:
                batch.validate()
        if sum(map(len, batches)) != described["rows"] or batches[0].schema != self.schema:
            raise _not_as_described(name)
        if len(self._mapped) >= _MOST_MAPPED:
            self._mapped = dict(list(self._mapped.items())[_MOST_MAPPED // 2 :])
        self._mapped[number] = shard = MappedShard(name, batches)
        return shard

    def _index(self, number: int) -> ShardIndex:
        raise NotImplementedError

    def lengths(self) -> Ints:
        lengths = np.empty(self.firsts[-1], np.int64)

        def fill(number: int) -> None:
            lengths[self.firsts[number] : self.firsts[number + 1]] = self._index(number).lengths

        transfer(fill, range(len(self._shards)))
        return lengths

    def origin(self, row: int) -> Origin:
        number = int(self.firsts.searchsorted(row, side="right")) - 1
        stretches = [FileStretch(**stretch) for stretch in self._shards[number]["sources"]]
        if number not in self._runs:
            self._runs[number] = self._index(number).runs
        return find_origin(self._runs[number], stretches, row - int(self.firsts[number]), self._tokenizer)


def _not_as_described(name: object) -> InputError:
    return InputError(f"{name} has changed since its store was written. Copy or write the store again.")


class _LocalFiles(_StoreFiles):
    """Shards that are mapped where they lie."""

    is_remote = False

    def __init__(self, folder: Path, manifest: JsonObject) -> None:
        super().__init__(folder, manifest)
        self._path, stamps = folder.absolute(), []
        for shard in self._shards:
            try:
                stamps.append(Stamp.of(os.path.join(self._path, shard["file"])))
            except FileNotFoundError:
                raise _lacks(folder, shard["file"]) from None
            if stamps[-1].size != shard["bytes"]:
                raise _not_as_described(folder / shard["file"])
        self.watch = Watch(stamps)

    def fetch(self, numbers: list[int], wait: bool) -> None:
        pass

    def shard(self, number: int) -> MappedShard:
        if (shard := self._mapped.get(number)) is not None:
            return shard
        require_unchanged([stamp := self.watch.stamps[number]])
        return self._map(number, Path(stamp.path))

    def _index(self, number: int) -> ShardIndex:
        described = self._shards[number]["index"]
        if not (path := self._path / described["file"]).exists():
            raise _lacks(self._folder, described["file"])
        if hash_file(path) != described["sha256"]:
            raise _not_as_described(path)
        return ShardIndex.read(path)


def _lacks(folder: Location, name: str) -> InputError:
    return InputError(f"{folder} lacks its shard {name}. Copy the whole folder again.")


class _RemoteFiles(_StoreFiles):
    """Shards that are mapped in the cache. They are filed by their content, so a warm cache needs no request."""

    is_remote = True

    def __init__(self, folder: Url, manifest: JsonObject) -> None:
        super().__init__(folder, manifest)
        self._url, self._cache, self.watch = folder, Cache.of_this_machine(), Watch(())
        self._ahead = FetchAhead(self._cache)
        self._files: dict[int, Stamp] = {}
        self._used, self._tidy_at = set[int](), 0.0
        self._batches = self._refetches = 0
        self._lost_at: dict[int, int] = {}

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_files": {}, "_used": set(), "_tidy_at": 0.0}

    def _cacheable(self, described: JsonObject) -> Cacheable:
        url = self._url / described["file"]
        download: Callable[[Path], None] = partial(url.download, check=partial(_check_content, described))
        return Cacheable(str(url), described["sha256"], described["bytes"], download)

    def shard(self, number: int) -> MappedShard:
        while (shard := self._mapped.get(number)) is None:
            self.fetch([number], wait=True)
        return shard

    def fetch(self, numbers: list[int], wait: bool) -> None:
        if not wait:
            self._ahead.request(numbers, lambda number: self._cacheable(self._shards[number]))
            return
        self._used.update(numbers)
        self._batches += 1
        is_missing = not all(map(self._mapped.__contains__, numbers))
        if is_missing or time.perf_counter() > self._tidy_at:
            self._tidy()
        if missing := [number for number in numbers if number not in self._mapped]:
            self._notice_refetching(missing)
            wanted = {number: self._cacheable(self._shards[number]) for number in numbers}
            with self._cache.holding(list(wanted.values()), _WINDOWS):
                for number, path in zip(missing, transfer(self._cache.fetch, [wanted[at] for at in missing])):
                    self._files[number] = Stamp.of(path)
                    self._map(number, path)
            self._tidy()

    def _notice_refetching(self, missing: list[int]) -> None:
        since = self._batches - _SOON_BATCHES
        if any(self._lost_at.get(number, since) > since for number in missing):
            self._refetches += 1
            if self._refetches == _MOST_REFETCHES:
                message = f"The shards of {self._url} are fetched again and again, which is slow. Raise {SIZE_VARIABLE}"
                warnings.warn(f"{message}{_WINDOWS}.", BatchSpecWarning, stacklevel=2)

    def _tidy(self) -> None:
        """Tell the cache what was used, and let go of what it has removed, whose room a map would keep."""
        began, used, self._used = time.perf_counter(), self._used, set()
        for number in list(self._mapped):
            mapped, inode = self._files[number], None
            with suppress(FileNotFoundError):
                inode = os.stat(mapped.path).st_ino
                if number in used:
                    os.utime(os.path.dirname(mapped.path))
            if inode != mapped.inode:
                self._mapped.pop(number, None)
                self._lost_at[number] = self._batches
        self._tidy_at = began + 100 * (time.perf_counter() - began)

    def _index(self, number: int) -> ShardIndex:
        wanted = self._cacheable(self._shards[number]["index"])
        with suppress(FileNotFoundError):
            return ShardIndex.read(self._cache.path_of(wanted))
        with self._cache.holding([wanted], ""):
            return ShardIndex.read(self._cache.fetch(wanted))


def _check_content(described: JsonObject, path: Path) -> None:
    if hash_file(path) != described["sha256"]:
        raise CorruptTransfer("it has changed since its store was written, or it arrived damaged")


def open_stores(folders: list[Location], split: str | None) -> TokenStore | None:
    """The stores end to end, if that is what all the inputs are."""
    manifests = {}
    for folder in folders:
        if format_by_name(folder.name) or (manifest := read_store_manifest(folder)) is None:
            return None
        manifests[str(folder)] = manifest
    wanted = choose_split({name: InputFiles(name, [os.path.join(name, "")]) for name in manifests}, split)
    stores = [_open_store(folder, manifests[str(folder)]) for folder in folders if wanted[str(folder)]]
    if len(stores) > 1:
        return TokenStore.concatenate(stores)
    return stores[0] if stores else None


def _open_store(folder: Location, manifest: JsonObject) -> TokenStore:
    if manifest.get("store_format") != STORE_FORMAT:
        raise InputError(f"{folder} is a store from a later release. Upgrade batchspec.")
    try:
        files = _RemoteFiles(folder, manifest) if isinstance(folder, Url) else _LocalFiles(folder, manifest)
    except (KeyError, TypeError, pa.ArrowException):
        raise InputError(f"{folder} has no sound manifest. Write it again with batchspec tokenize.") from None
    if isinstance(folder, Path):
        others = set(os.listdir(folder)).difference(LISTS, (shard["file"] for shard in manifest["shards"]))
        if unlisted := [str(folder / name) for name in sorted(others) if format_by_name(name)]:
            [sentence] = passed_over_sentences({Reason.UNLISTED.value: unlisted})
            warnings.warn(sentence, BatchSpecWarning, stacklevel=4)
    return ShardedStore(files)
