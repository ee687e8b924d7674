"""The tasks of ``batchspec tokenize``. Each turns some input into shards, and leaves a receipt for each.

A receipt is filed under a digest of all that its shard depends on. So a later run finds it only if it would make the
same shard, and nothing of other inputs or options can be mixed in.
"""

import json
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pyarrow as pa

from batchspec.data.engines import Advance, Engine
from batchspec.data.manifest import hash_file
from batchspec.data.readers.corpus import no_progress
from batchspec.data.readers.finding.inputs import Found
from batchspec.data.readers.finding.mirrors import Fetching, RemoteInput, cacheable
from batchspec.data.readers.formats.plain import sampled_by
from batchspec.data.readers.schemas import widened, widest_schema
from batchspec.data.readers.shapes import Tokenized
from batchspec.data.readers.source import FileSource, SampleBy, describe_inputs
from batchspec.data.readers.spool import SourceBlock, Spool, blocks_for
from batchspec.data.readers.stores import ShardIndex, decode_schema, encode_schema, map_stream
from batchspec.data.readers.texts import Text
from batchspec.data.readers.tokens.documents import check_token_options, find_documents
from batchspec.data.remote.ahead import FetchAhead
from batchspec.data.remote.cache import Cache
from batchspec.data.writers.shelves import Shelf
from batchspec.data.writers.tables import write_arrow
from batchspec.fast.storage.stamps import require_unchanged
from batchspec.fast.storage.store import TokenStore
from batchspec.spec.shapes import JsonObject

_BATCH_BYTES = 2**24  # Opening a shard takes a moment for each of its batches.


@dataclass(frozen=True)
class LocalShare:
    """A task's parts of files that every machine sees. It also hashes the `whole` files for the manifest."""

    parts: list[FileSource]
    whole: list[FileSource]

    @contextmanager
    def open(self, folder: Path) -> Iterator["LocalShare"]:
        yield self


@dataclass(frozen=True)
class RemoteShare:
    """A task's files at URLs, which its machine fetches. It begins to fetch those of the `following` task too."""

    inputs: list[RemoteInput]
    token_type: str | None
    sample_by: SampleBy | None
    following: list[RemoteInput] = field(default_factory=list)

    @contextmanager
    def open(self, folder: Path) -> Iterator[LocalShare]:
        with ExitStack() as holds:
            whole = Found(list(self.inputs)).sources(folder, Fetching(holds, lasting=False))
            later = [
                cacheable(file) for each in self.following for file in each.files.values() if file.version
            ]
            FetchAhead(Cache.of_this_machine()).request(range(len(later)), later.__getitem__)
            if token_files := [source for source in whole if source.format == "tokens"]:
                check_token_options(token_files, None, self.token_type)
            parts = find_documents(
                whole, folder, Engine(), no_progress, separator_id=None, token_type=self.token_type, head=None
            )
            yield LocalShare(sampled_by(parts, self.sample_by), whole)


@dataclass
class Receipt:
    """What became of a run of blocks.

    Attributes:
        blocks: How many they were, and `size` their bytes of input.
        shard: Its entry in the manifest, and `schema` that of its file. A run with no sound row has neither.
        stretches: Those of its `OriginLog`.
        inputs: In the last receipt of a task, the manifest's entries for the files that it hashed.
        is_earlier: Whether an earlier run wrote it.
    """

    blocks: int
    size: int
    shard: JsonObject | None
    schema: str | None
    stretches: list[tuple[str, str, int, int]]
    bad_rows: int
    faults: list[str]
    notes: JsonObject
    used: list[str]
    columns: list[str]
    inputs: list[JsonObject] | None = None
    is_earlier: bool = False


@dataclass
class TokenizingTask:
    """Writes a shard for about each `shard_bytes` of its share. `key` is the digest of what they depend on."""

    number: int
    key: str
    share: LocalShare | RemoteShare
    shape: Tokenized | Text
    skip_bad_rows: bool
    shard_bytes: int
    work: Path
    shelf: Shelf

    def __call__(self, advance: Advance) -> list[Receipt]:
        receipts: list[Receipt] = []
        while (receipt := self._earlier_receipt(len(receipts))) is not None:
            receipts.append(receipt)
            advance(receipt.size)
            if receipt.inputs is not None:
                return receipts
        with tempfile.TemporaryDirectory(dir=self.work) as folder, self.share.open(Path(folder)) as share:
            stamps = [stamp for source in (*share.parts, *share.whole) for stamp in source.stamps]
            # A compressed file cannot be entered in the middle, so its finished blocks are unpacked again.
            done = sum(receipt.blocks for receipt in receipts)
            runs = _BlockRuns(islice(blocks_for(self.shape, share.parts), done, None), self.shard_bytes)
            while True:
                (scratch := Path(folder, f"run-{len(receipts)}")).mkdir()
                receipt = self._write_run(len(receipts), runs, scratch, advance)
                if runs.is_over():
                    digests = [hash_file(path) for source in share.whole for path in source.files]
                    receipt.inputs = describe_inputs(share.whole, digests)
                require_unchanged(stamps, strictly=True)
                (scratch / "receipt").write_text(json.dumps(asdict(receipt)))
                self.shelf.put(scratch / "receipt", self._receipt_name(len(receipts)))
                receipts.append(receipt)
                shutil.rmtree(scratch)
                if receipt.inputs is not None:
                    return receipts

    def _receipt_name(self, run: int) -> str:
        return f"_receipts/{self.key}-{run}.json"

    def _earlier_receipt(self, run: int) -> Receipt | None:
        try:
            receipt = Receipt(
                **json.loads(self.shelf.read(self._receipt_name(run)) or b"") | {"is_earlier": True}
            )
        except (ValueError, TypeError):
            return None
        if receipt.bad_rows and not self.skip_bad_rows:
            return None
        files = [] if receipt.shard is None else [receipt.shard, receipt.shard["index"]]
        return receipt if all(self.shelf.size(file["file"]) == file["bytes"] for file in files) else None

    def _write_run(self, run: int, runs: "_BlockRuns", scratch: Path, advance: Advance) -> Receipt:
        spool = Spool([], self.shape, scratch / "spool", self.skip_bad_rows, self.number + (run << 32))
        spool.write(runs.next_run(), advance)
        shard = schema = None
        if spool.parts:
            schema, stem = (
                widest_schema([part.schema for part in spool.parts]),
                f"data-{self.number:05}-{run:03}",
            )
            batches = (batch for part in spool.parts for batch in part.table().to_batches())
            _, rows = write_arrow(scratch / "shard", _large_tables(batches, schema))
            lengths = TokenStore.from_arrow(pa.Table.from_batches(map_stream(scratch / "shard"))).lengths
            ShardIndex(lengths, np.load(spool.origins.path)).write(scratch / "index")
            shard = _shelve(scratch / "shard", stem, ".arrow", self.shelf) | {
                "rows": rows,
                "tokens": int(lengths.sum()),
                "index": _shelve(scratch / "index", f"_index/{stem}", ".index", self.shelf),
            }
        return Receipt(
            blocks=runs.blocks,
            size=runs.size,
            shard=shard,
            schema=None if schema is None else encode_schema(schema),
            stretches=list(spool.origins.stretches),
            bad_rows=spool.bad_rows,
            faults=spool.faults,
            notes=spool.notes.to_dict(),
            used=sorted(spool.used),
            columns=list(spool.columns),
        )


class _BlockRuns:
    """Blocks in runs of about `wanted` bytes of input. `blocks` and `size` count the latest run."""

    def __init__(self, blocks: Iterator[SourceBlock], wanted: int) -> None:
        self._rest, self._wanted, self._waiting = blocks, wanted, list[SourceBlock]()
        self.blocks = self.size = 0

    def next_run(self) -> Iterator[SourceBlock]:
        self.blocks = self.size = 0
        waiting, self._waiting = self._waiting, []
        for each in chain(waiting, self._rest):
            self.blocks, self.size = self.blocks + 1, self.size + each.block.size
            yield each
            if self.size >= self._wanted:
                return

    def is_over(self) -> bool:
        self._waiting = list(islice(self._rest, 1))
        return not self._waiting


def _large_tables(batches: Iterable[pa.RecordBatch], schema: pa.Schema) -> Iterator[pa.Table]:
    tables, size = [], 0
    for batch in batches:
        tables.append(widened(batch, schema))
        if (size := size + batch.nbytes) >= _BATCH_BYTES:
            yield pa.concat_tables(tables).combine_chunks()
            tables, size = [], 0
    if tables:
        yield pa.concat_tables(tables).combine_chunks()


def _shelve(path: Path, stem: str, ending: str, shelf: Shelf) -> JsonObject:
    """A file is named for its content, so that writing a store again never changes one that is being read."""
    digest, size = hash_file(path), path.stat().st_size
    shelf.put(path, name := f"{stem}-{digest[:12]}{ending}")
    return {"file": name, "bytes": size, "sha256": digest}


def conform_shard(shard: JsonObject, schema: str, work: Path, shelf: Shelf, advance: Advance) -> JsonObject:
    """Copy a shard into the columns and types of the whole store."""
    with tempfile.TemporaryDirectory(dir=work) as folder:
        batches = map_stream(shelf.local_file(shard["file"], Path(folder, "earlier")))
        write_arrow(path := Path(folder, "shard"), _large_tables(batches, decode_schema(schema)))
        advance(1)
        return shard | _shelve(path, shard["file"].rpartition("-")[0], ".arrow", shelf)
