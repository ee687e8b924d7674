"""A command's work on a corpus: read it, measure it, and write rows of it."""

import json
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from threading import Thread

import numpy as np

from batchspec.data.engines import Advance, Engine, start_engine
from batchspec.data.jobs.shards import Shard, Target
from batchspec.data.manifest import MANIFEST, MANIFEST_FORMAT, hash_file, input_hash
from batchspec.data.readers.corpus import (
    Corpus,
    Progress,
    ReadOptions,
    join_corpora,
    no_progress,
    read_corpora,
)
from batchspec.data.readers.finding.inputs import Found, Inputs, find_files
from batchspec.data.readers.finding.mirrors import Fetching
from batchspec.data.readers.formats import read_blocks
from batchspec.data.readers.shapes import WEIGHT
from batchspec.data.readers.source import FileSource, describe_inputs
from batchspec.data.readers.spool import CorpusPart
from batchspec.data.writers.output import TMPDIR_ADVICE, drafting, writing_to
from batchspec.data.writers.tables import dataset_files
from batchspec.fast.core.gathering import lengths_of, read_columns
from batchspec.fast.core.notes import Notes
from batchspec.fast.core.rows import Rows, divide
from batchspec.fast.kernels import Array, Ints
from batchspec.fast.planning.packer import find_untrainable
from batchspec.fast.storage.stamps import unchanged
from batchspec.spec import CONTRACT_VERSION, InputError, Ledger, faults
from batchspec.spec.options.packing import PackingOptions
from batchspec.spec.shapes import JsonObject


@dataclass(frozen=True, kw_only=True)
class Running:
    """Where the work runs, and who hears of its progress."""

    engine: str = "local"
    ray_address: str | None = None
    workers: int | None = None
    progress: Progress = no_progress


def _measure(part: CorpusPart, packings: Sequence[PackingOptions], stem: Path, advance: Advance) -> None:
    columns = read_columns(part.table())
    np.save(f"{stem}-lengths.npy", lengths_of(columns))
    np.save(
        f"{stem}-untrainable.npy",
        np.array([find_untrainable(columns, options) for options in packings], np.bool_),
    )


def _hash(path: Path, advance: Advance) -> str:
    return hash_file(path)


@dataclass
class Job:
    """A corpus that is read, in a work folder. Only its lengths come to this process."""

    corpus: Corpus
    reading: ReadOptions
    sources: list[FileSource]
    found: Found
    folder: Path
    engine: Engine
    progress: Progress
    digests: Callable[[], list[str]]

    def notes(self) -> JsonObject:
        """What the reader read, and what it did not use."""
        return reader_notes(self.found, self.corpus.left_out, self.corpus.faults, self.corpus.notes)

    def measure(
        self, packings: Sequence[PackingOptions] = (), group: int | None = None
    ) -> Iterator[tuple[int, Ints, Array]]:
        """For each `group` documents: the first's number, the lengths, and which are untrainable in each packing."""
        self.require_documents()
        parts = {self.folder / f"part-{at}": part for at, part in enumerate(self.corpus.parts)}
        self.engine.run(
            (partial(_measure, part, packings, stem) for stem, part in parts.items()), no_progress("", 0)
        )
        total = sum(part.rows for part in parts.values())
        for low in range(0, max(total, 1), group or max(total, 1)):
            size = min(group or total, total - low)
            lengths, is_untrainable = np.empty(size, np.int64), np.empty((len(packings), size), np.bool_)
            first = -low  # Of the part, counted from the group's.
            for stem, part in parts.items():
                begin, end = max(first, 0), min(first + part.rows, size)
                if begin < end:
                    inside = slice(begin - first, end - first)
                    lengths[begin:end] = np.load(f"{stem}-lengths.npy", "r")[inside]
                    if packings:
                        is_untrainable[:, begin:end] = np.load(f"{stem}-untrainable.npy", "r")[:, inside]
                first += part.rows
            yield low, lengths, is_untrainable

    def require_documents(self) -> None:
        """Refuse rows that are packed already, or are pairs."""
        if "seq_lengths" in self.corpus.schema.names:
            raise faults.already_packed()
        if "label" in self.corpus.schema.names and "completion_ids" in self.corpus.schema.names:
            raise InputError(
                "each row has a label that says whether its answer is a good one, and packing would train on the bad "
                "ones too. Use a PreferenceCollator, or keep the good rows and remove the label."
            )
        if "input_ids" not in self.corpus.schema.names:
            raise InputError(
                "the rows are preference pairs, whose sides must stay together. Use a PreferenceCollator."
            )

    def write(
        self,
        target: Target,
        datasets: Iterable[tuple[str, Rows]],
        write_seq_lengths: bool,
        describe: Callable[[], tuple[str, JsonObject, Ledger]],
    ) -> JsonObject:
        """Gather rows into the draft, and return its manifest.

        Args:
            datasets: Rows, each under the name of a subfolder, which may be empty and may repeat.
            describe: Gives the command, its options and its ledger, once all the rows are known.
        """
        draft, listed = self.folder / "draft", list[JsonObject]()
        advance = self.progress("Writing", sum(part.rows for part in self.corpus.parts))

        columns = [
            "seq_weights" if name == WEIGHT else name
            for name in self.corpus.schema.names
            if name != "prefix_group"
        ]
        if write_seq_lengths:
            columns.append("seq_lengths")

        def manifest() -> JsonObject:
            command, options, ledger = describe()
            digests = self.digests()
            return {
                "format": MANIFEST_FORMAT,
                "contract": CONTRACT_VERSION,
                "command": command,
                "options": options | describe_reading(self.reading),
                "inputs": describe_inputs(self.sources, digests),
                "input_hash": input_hash(digests),
                "columns": columns,
                "rows": sum(shard["rows"] for shard in listed),
                "shards": listed,
                "ledger": (ledger + Ledger(bad_rows=self.corpus.bad_rows)).to_dict(),
                "notes": dict(self.corpus.notes.counts),
            }

        if target.single:
            parts = [rows for _, rows in datasets]
            listed.append({"file": target.path.name, "rows": sum(map(len, parts))})
            # Here, the inputs are still being hashed while the rows are written.
            late = manifest if self.engine.local else partial(dict, manifest())
            self.engine.run([Shard(self.corpus, parts, draft, "parquet", write_seq_lengths, late)], advance)
            return manifest()

        names: dict[str, list[str]] = {}

        def shards() -> Iterator[Shard]:
            for subfolder, rows in datasets:
                (draft / subfolder).mkdir(parents=True, exist_ok=True)
                files = names.setdefault(subfolder, [])
                for part in divide(rows, target.shard_tokens):
                    if len(part) or not files:
                        files.append(f"data-{len(files):05}.{target.format}")
                        listed.append({"file": Path(subfolder, files[-1]).as_posix(), "rows": len(part)})
                        yield Shard(
                            self.corpus,
                            [part],
                            draft / subfolder / files[-1],
                            target.format,
                            write_seq_lengths,
                        )

        draft.mkdir()
        self.engine.run(shards(), advance)
        for shard in listed:
            shard["bytes"] = (draft / shard["file"]).stat().st_size
        described = manifest()
        for name, text in dataset_files(described).items():
            (draft / name).write_text(text)
        (draft / MANIFEST).write_text(json.dumps(described, indent=2) + "\n")
        return described


def describe_reading(reading: ReadOptions) -> JsonObject:
    """The options of reading, for a manifest."""
    tokenizing = vars(reading.tokenizing) if reading.tokenizing else {}
    names = "rename", "sample_by", "separator_id", "token_type", "split"
    optional = {name: getattr(reading, name) for name in names}
    given = {name: value for name, value in optional.items() if value is not None}
    return {**tokenizing, **given, "skip_bad_rows": reading.skip_bad_rows}


def reader_notes(found: Found, left_out: list[str], faults: list[str], notes: Notes) -> JsonObject:
    return {
        "files_read": found.names(),
        "columns_left_out": left_out,
        "files_passed_over": list(found.passed_over),
        "why_passed_over": found.passed_over_by_reason(),
        "first_bad_rows": faults,
        "notes": notes.to_dict(),
    }


def join_jobs(jobs: Sequence[Job]) -> Job:
    """One job over the corpora of several that were opened together."""
    first = jobs[0]
    return replace(
        first,
        corpus=join_corpora([job.corpus for job in jobs], first.folder, first.engine),
        sources=[source for job in jobs for source in job.sources],
        digests=lambda: [digest for job in jobs for digest in job.digests()],
    )


@contextmanager
def open_jobs(
    groups: Sequence[Inputs], reading: ReadOptions, running: Running, target: Target | None = None
) -> Iterator[list[Job]]:
    """Read each group of inputs as a corpus. With a target, what a job writes is published when the block ends."""
    found = [find_files(inputs, reading.split, reading.storage_options) for inputs in groups]
    if sum(group.paths.count(None) for group in found) > 1:
        raise InputError("give standard input at most once.")
    with ExitStack() as stack:
        if target is None:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="batchspec-")))
            stack.enter_context(writing_to(folder.parent, TMPDIR_ADVICE))
        else:
            statuses = [status for group in found for status in group.statuses()]
            folder = stack.enter_context(drafting(target.path, statuses, target.overwrite))
        engine = stack.enter_context(
            start_engine(running.engine, folder, running.ray_address, running.workers)
        )
        fetching = Fetching(stack, uses_cache=engine.local)
        sources = [_sources_of(group, folder, fetching, reading.head) for group in found]
        stamps = [stamp for group in sources for source in group for stamp in source.stamps]
        engine.require_visible(stamps)
        with unchanged(stamps):
            is_eager = engine.local and target is not None
            digests = [_hashing(group, engine, is_eager) for group in sources]
            corpora = read_corpora(sources, reading, folder, engine, running.progress)
            yield [
                Job(corpus, reading, its_sources, group, folder, engine, running.progress, its_digests)
                for corpus, its_sources, group, its_digests in zip(corpora, sources, found, digests)
            ]


def _sources_of(found: Found, folder: Path, fetching: Fetching, head: int | None) -> list[FileSource]:
    """To read the first rows of files at URLs, only the files that hold them are fetched."""
    if head is None or len(found.remote()) < len(found.paths):
        return found.sources(folder, fetching)
    sources: list[FileSource] = []
    for path in found.paths:
        sources += Found([path]).sources(folder, fetching)
        if sources[-1].format != "tokens":  # The documents of those are not known yet.
            for block in read_blocks(sources[-1]):
                if (head := head - len(block)) <= 0:
                    return sources
    return sources


def _hashing(sources: list[FileSource], engine: Engine, eagerly: bool) -> Callable[[], list[str]]:
    tasks = [partial(_hash, path) for source in sources for path in source.files]
    digests = cache(partial(engine.run, tasks, no_progress("", 0)))
    return in_background(digests) if eagerly else digests


def in_background(function: Callable[[], list[str]]) -> Callable[[], list[str]]:
    """Start a function now, and return what waits for it. An error elsewhere does not wait."""
    future: Future[list[str]] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except OSError as error:
            future.set_exception(error)

    Thread(target=run, daemon=True).start()
    return future.result
