"""Writing documents as they are read into a store, which ``data.read`` maps."""

import hashlib
import json
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from batchspec.data.engines import Engine, start_engine
from batchspec.data.jobs.job import Running, describe_reading, reader_notes
from batchspec.data.jobs.tokenizing import LocalShare, Receipt, RemoteShare, TokenizingTask, conform_shard
from batchspec.data.manifest import MANIFEST, MANIFEST_FORMAT, STORE_FORMAT, input_hash
from batchspec.data.readers.corpus import ReadOptions, check_masks_of_token_files, settle_columns
from batchspec.data.readers.detection import detect_shape, has_rows
from batchspec.data.readers.finding.inputs import Found, Inputs, find_files
from batchspec.data.readers.finding.mirrors import Fetching, RemoteInput
from batchspec.data.readers.formats import split
from batchspec.data.readers.formats.plain import check_sample_by, sampled_by
from batchspec.data.readers.origins import StretchRead, place_stretches
from batchspec.data.readers.shapes import Tokenized
from batchspec.data.readers.source import FileSource, bundles_of_files
from batchspec.data.readers.spool import SHOWN_FAULTS
from batchspec.data.readers.stores import decode_schema, encode_schema, map_stream
from batchspec.data.readers.texts import Text
from batchspec.data.readers.tokens.documents import check_token_options, find_documents
from batchspec.data.remote.urls import Location
from batchspec.data.writers.shelves import Shelving, shelving
from batchspec.data.writers.tables import dataset_files
from batchspec.fast.core.notes import Notes
from batchspec.fast.storage.stamps import Stamp
from batchspec.spec import CONTRACT_VERSION, BatchSpecError, InputError, Ledger, OptionError
from batchspec.spec.shapes import JsonObject


class WrittenStore(NamedTuple):
    """A store's manifest, the reader's notes, and how many shards an earlier run had finished."""

    manifest: JsonObject
    notes: JsonObject
    earlier_shards: int


class _Division(NamedTuple):
    """The input, divided among tasks. `facts` tell for each share whether it is still the same."""

    shape: Tokenized | Text
    shares: Sequence[LocalShare | RemoteShare]
    facts: Sequence[object]
    size: int


def write_store(
    inputs: Inputs,
    output: Location,
    reading: ReadOptions,
    running: Running,
    shard_bytes: int,
    overwrite: bool,
) -> WrittenStore:
    """Go on from the shards that an earlier run with the same inputs and options has finished."""
    if output.suffix.lower() in (".parquet", ".arrow", ".jsonl", ".json", ".bin"):
        raise OptionError(f"a store is a folder, and {output} says otherwise. Name a folder.")
    found = find_files(inputs, reading.split, reading.storage_options)
    with (
        shelving(output, found.statuses(), overwrite) as job,
        start_engine(running.engine, job.work, running.ray_address, running.workers) as engine,
        ExitStack() as holds,
    ):
        remote = found.remote()
        # Files that only a separator divides are read together, since a document may go on in the next.
        if len(remote) == len(found.paths) and reading.separator_id is None:
            division = _divide_remote(remote, reading, shard_bytes, job.work, engine)
        else:
            sources = found.sources(job.work, Fetching(holds, uses_cache=engine.local))
            division = _divide_local(sources, found, reading, shard_bytes, job.work, engine, running)
        recipe = _recipe(division.shape, reading, shard_bytes)
        tasks = (
            TokenizingTask(
                number,
                _digest([recipe, number, facts]),
                share,
                division.shape,
                reading.skip_bad_rows,
                shard_bytes,
                job.work,
                job.shelf,
            )
            for number, (share, facts) in enumerate(zip(division.shares, division.facts))
        )
        try:
            of_tasks = engine.run(tasks, running.progress("Reading", division.size))
        except (BatchSpecError, OSError) as error:
            error.add_note("Any finished shards are kept, and the same command goes on from them.")
            raise
        receipts = [receipt for of_task in of_tasks for receipt in of_task]
        return _assemble(receipts, division.shape, found, reading, job, engine, running)


def _divide_local(
    sources: list[FileSource],
    found: Found,
    reading: ReadOptions,
    shard_bytes: int,
    folder: Path,
    engine: Engine,
    running: Running,
) -> _Division:
    engine.require_visible([stamp for source in sources for stamp in source.stamps])
    check_token_options(sources, reading.separator_id, reading.token_type)
    check_sample_by(sources, reading.sample_by)
    sources = sampled_by(sources, reading.sample_by)
    separator_id, token_type = reading.separator_id, reading.token_type
    documented = find_documents(
        sources, folder, engine, running.progress, separator_id=separator_id, token_type=token_type, head=None
    )
    shape = detect_shape(
        documented, reading.tokenizing, reading.columns, reading.skip_bad_rows, reading.rename
    )
    check_masks_of_token_files(documented, reading)

    versions = {
        source.path: _remote_facts(path)
        if isinstance(path, RemoteInput)
        else list(map(_local_facts, source.stamps))
        for source, path in zip(sources, found.paths)
    }
    of_all = _digest(list(versions.values())) if reading.separator_id is not None else None
    ends = {source.path: at for at, source in enumerate(sources, 1)}
    all_parts = [part for source in documented for part in split(source, shard_bytes)]
    bundles = bundles_of_files(all_parts, shard_bytes)  # A part has the size of its whole file.
    shares, facts, hashed = [], [], 0
    for parts in bundles:
        end = (
            len(sources) if parts is bundles[-1] else max(hashed, *(ends.get(part.path, 0) for part in parts))
        )
        shares.append(LocalShare(parts, whole := sources[hashed:end]))
        facts.append(
            [of_all, *((each.name, each.start, each.stop, versions.get(each.path)) for each in parts + whole)]
        )
        hashed = end
    return _Division(shape, shares, facts, sum(source.size for source in sources))


def _local_facts(stamp: Stamp) -> object:
    return stamp.path, stamp.size, stamp.modified, stamp.status_changed


def _remote_facts(remote: RemoteInput) -> object:
    return [(str(file.url), file.size, file.version or uuid.uuid4().hex) for file in remote.files.values()]


def _divide_remote(
    remote: list[RemoteInput], reading: ReadOptions, shard_bytes: int, folder: Path, engine: Engine
) -> _Division:
    """Only the first file that has rows is fetched here."""
    for first in remote:
        with (
            tempfile.TemporaryDirectory(dir=folder) as scratch,
            RemoteShare([first], reading.token_type, reading.sample_by).open(Path(scratch)) as share,
        ):
            if first is remote[-1] or has_rows(share.parts[0], reading.skip_bad_rows):
                check_token_options(share.whole, None, reading.token_type)
                check_sample_by(share.whole, reading.sample_by)
                shape = detect_shape(
                    share.parts, reading.tokenizing, reading.columns, reading.skip_bad_rows, reading.rename
                )
                break
    bundles = bundles_of_files(remote, shard_bytes)
    shares = [
        RemoteShare(bundle, reading.token_type, reading.sample_by, following if engine.local else [])
        for bundle, following in zip(bundles, [*bundles[1:], []])
    ]
    facts = [list(map(_remote_facts, bundle)) for bundle in bundles]
    return _Division(shape, shares, facts, sum(each.size for each in remote))


def _recipe(shape: Tokenized | Text, reading: ReadOptions, shard_bytes: int) -> str:
    """A digest of how rows become tokens. A tokenizer counts by its content, since its name may mean another by now."""
    facts: list[object] = [
        STORE_FORMAT,
        CONTRACT_VERSION,
        repr(shape),
        describe_reading(replace(reading, skip_bad_rows=False)),  # A receipt tells whether that mattered.
        shard_bytes,
    ]
    for package in ("batchspec", "transformers", "tokenizers"):
        with suppress(PackageNotFoundError):
            facts.append(version(package))
    if isinstance(shape, Text):
        facts += list(_tokenizer_facts(shape))
    return _digest(facts)


def _tokenizer_facts(shape: Text) -> Iterator[object]:
    tokenizer = shape.how.load()
    backend = getattr(tokenizer, "backend_tokenizer", None)
    yield sorted(tokenizer.get_vocab().items()) if backend is None else backend.to_str()
    yield tokenizer.special_tokens_map, getattr(tokenizer, "split_special_tokens", None), shape.how.template()


def _digest(facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, default=str).encode()).hexdigest()


def _assemble(
    receipts: list[Receipt],
    shape: Tokenized | Text,
    found: Found,
    reading: ReadOptions,
    job: Shelving,
    engine: Engine,
    running: Running,
) -> WrittenStore:
    """Give the shards one schema, and draft the manifest."""
    notes, seen, used = Notes(), dict[str, None](), set[str]()
    for receipt in receipts:
        notes.extend(Notes.from_dict(receipt.notes))
        seen |= dict.fromkeys(receipt.columns)
        used.update(receipt.used)
    faults = [fault for receipt in receipts for fault in receipt.faults][:SHOWN_FAULTS]
    bad_rows = sum(receipt.bad_rows for receipt in receipts)
    placed = place_stretches([[StretchRead(*each) for each in receipt.stretches] for receipt in receipts])
    shards: list[JsonObject] = [
        receipt.shard | {"sources": [stretch._asdict() for stretch in stretches]}
        for receipt, stretches in zip(receipts, placed)
        if receipt.shard is not None
    ]
    if bad_rows and not shards:
        raise InputError(f"every row is bad. {faults[0]}.", "PACK-12")

    schemas = [decode_schema(receipt.schema) for receipt in receipts if receipt.schema is not None]
    schema, left_out = settle_columns(shape, schemas, notes, seen, used)
    if unlike := [at for at, its_schema in enumerate(schemas) if its_schema != schema]:
        tasks = (
            partial(conform_shard, shards[at], encode_schema(schema), job.work, job.shelf) for at in unlike
        )
        for at, shard in zip(unlike, engine.run(tasks, running.progress("Writing", len(unlike)))):
            shards[at] = shard

    def first_shard() -> pa.Table:
        files = [job.shelf.local_file(shard["file"], job.work / "first") for shard in shards[:1]]
        return pa.Table.from_batches([batch for file in files for batch in map_stream(file)], schema)

    if isinstance(shape, Tokenized) and reading.columns is None:
        shape.refuse_masks(first_shard, left_out)  # A collator looks at the others.

    inputs = [entry for receipt in receipts for entry in receipt.inputs or ()]
    rows, tokens = (sum(shard[key] for shard in shards) for key in ("rows", "tokens"))
    manifest = {
        "format": MANIFEST_FORMAT,
        "contract": CONTRACT_VERSION,
        "command": "tokenize",
        "store_format": STORE_FORMAT,
        "identity": input_hash([shard["sha256"] for shard in shards]),
        "tokenizer": shape.how.name if isinstance(shape, Text) else None,
        "options": describe_reading(reading),
        "inputs": inputs,
        "input_hash": input_hash([entry["sha256"] for entry in inputs]),
        "columns": schema.names,
        "schema": encode_schema(schema),
        "rows": rows,
        "tokens": tokens,
        "shards": shards,
        "ledger": Ledger(tokens_in=tokens, tokens_out=tokens, documents_in=rows, bad_rows=bad_rows).to_dict(),
        "notes": dict(notes.counts),
    }
    (draft := job.work / "draft").mkdir()
    for name, text in (dataset_files(manifest) | {MANIFEST: json.dumps(manifest, indent=2) + "\n"}).items():
        (draft / name).write_text(text)
    job.kept.update(file["file"] for shard in shards for file in (shard, shard["index"]))
    earlier = sum(receipt.is_earlier and receipt.shard is not None for receipt in receipts)
    return WrittenStore(manifest, reader_notes(found, left_out, faults, notes), earlier)
