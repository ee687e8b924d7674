"""The one reader: any input becomes memory-mapped Arrow tables of tokens."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from batchspec.data.engines import Advance, Engine
from batchspec.data.readers.detection import detect_shape
from batchspec.data.readers.formats import PART_BYTES, split
from batchspec.data.readers.formats.plain import check_sample_by, sampled_by
from batchspec.data.readers.origins import SavedOrigins
from batchspec.data.readers.schemas import conform, widest_schema
from batchspec.data.readers.shapes import Tokenized
from batchspec.data.readers.source import FileSource, SampleBy, bundles_of_files
from batchspec.data.readers.spool import SHOWN_FAULTS, CorpusPart, Spool, count_rows
from batchspec.data.readers.texts import Text
from batchspec.data.readers.tokens.documents import check_token_options, find_documents
from batchspec.data.readers.tokens.layouts import TokenType
from batchspec.data.remote.urls import StorageOptions
from batchspec.fast.chats.encoding import Tokenizing
from batchspec.fast.core.lengths import offsets_of
from batchspec.fast.core.notes import Notes
from batchspec.fast.core.randomness import hash_words, shuffled
from batchspec.fast.storage.stamps import Stamp
from batchspec.spec import InputError
from batchspec.spec.options.checks import check_integer

Progress = Callable[[str, int], Advance]
"""Called with a stage's name and size. It returns what to call with each amount of progress."""

_MOST_TASKS = 1024  # Past this many, small files are read together.
_MOST_MAPPED = (
    2**14
)  # Past this many, they are also copied together. A process can map only some 65,000 files.


def no_progress(stage: str, total: int) -> Advance:
    return lambda amount: None


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """How to get tokens from the rows of a file.

    Attributes:
        rename: The user's new names for keys.
        sample_by: Of plain text, what one document is.
        separator_id: The token between the documents of a token file that has no index.
        token_type: The type of the tokens in a file that does not state it.
        split: The split to read, of inputs that have several.
        storage_options: What fsspec needs to reach inputs at URLs.
        sample: A number of rows to pick at random.
        head: A number of rows to read from the start.
    """

    tokenizing: Tokenizing | None = None
    rename: Mapping[str, str] | None = None
    sample_by: SampleBy | None = None
    columns: Sequence[str] | None = None
    skip_bad_rows: bool = False
    separator_id: int | None = None
    token_type: TokenType | None = None
    split: str | None = None
    storage_options: StorageOptions | None = None
    sample: int | None = None
    head: int | None = None


@dataclass(frozen=True)
class Corpus:
    """The tokens of some files. It is small and pickles: the tokens stay on disk.

    Attributes:
        parts: The documents, in order.
        left_out: The input's other columns.
        faults: What is wrong with the first few of the `bad_rows` that were skipped.
        sampled_from: The rows of the input, if only some were read.
        notes: What else could not be used as it was given.
        has_chats: Whether the rows were conversations.
        origins: The records that the documents come from.
        is_text: Whether they were tokenized as they were read.
    """

    parts: list[CorpusPart]
    schema: pa.Schema
    left_out: list[str]
    bad_rows: int
    faults: list[str]
    sampled_from: int | None
    notes: Notes
    has_chats: bool
    origins: list[SavedOrigins]
    is_text: bool

    def table(self) -> pa.Table:
        """All the parts, mapped once in each process: every new mapping must fault its pages in again."""
        return self._mapped

    def stamps(self) -> list[Stamp]:
        """The files that `table` maps."""
        return list(dict.fromkeys(stamp for part in self.parts for stamp in _mapped_files(part.source)))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_mapped"}

    @cached_property
    def _mapped(self) -> pa.Table:
        tables = [pa.Table.from_arrays(part.table().columns, schema=self.schema) for part in self.parts]
        return pa.concat_tables(tables) if tables else self.schema.empty_table()


def _mapped_files(source: FileSource) -> tuple[Stamp, ...]:
    return source.stamps if source.documents is None else (*source.stamps, Stamp.of(source.documents.path))


def read_corpora(
    groups: Sequence[list[FileSource]], options: ReadOptions, folder: Path, engine: Engine, progress: Progress
) -> list[Corpus]:
    """Read each group of sources apart, spooling into `folder` what cannot be mapped as it is."""
    check_token_options(
        [source for group in groups for source in group], options.separator_id, options.token_type
    )
    check_sample_by([source for group in groups for source in group], options.sample_by)
    corpora = []
    for number, sources in enumerate(groups):
        spools = folder / f"corpus-{number}"
        spools.mkdir()
        corpora.append(
            _read_corpus(sampled_by(sources, options.sample_by), options, spools, engine, progress)
        )
    return corpora


def _read_corpus(
    sources: list[FileSource], options: ReadOptions, folder: Path, engine: Engine, progress: Progress
) -> Corpus:
    sources = find_documents(
        sources,
        folder,
        engine,
        progress,
        separator_id=options.separator_id,
        token_type=options.token_type,
        head=options.head,
    )
    shape = detect_shape(sources, options.tokenizing, options.columns, options.skip_bad_rows, options.rename)
    check_masks_of_token_files(sources, options)
    size = sum(source.size for source in sources)
    pieces = _bundle([piece for source in sources for piece in split(source)])
    spools = [
        Spool(piece, shape, folder / f"spool-{at}", options.skip_bad_rows, at, len(sources) > _MOST_MAPPED)
        for at, piece in enumerate(pieces)
    ]
    total = None
    if options.sample is not None:
        count = check_integer("sample", options.sample, None)
        counts = engine.run((partial(count_rows, piece) for piece in pieces), progress("Counting", size))
        if count < sum(counts):
            total = sum(counts)
            wanted = np.sort(shuffled(0, count, total, hash_words(0)))
            for spool, (low, high) in zip(spools, pairwise(offsets_of(np.array(counts)))):
                spool.wanted = wanted[(wanted >= low) & (wanted < high)] - low

    spools = (
        engine.run(spools, progress("Reading", size))
        if options.head is None
        else _read_head(spools, options.head)
    )
    notes, columns, used = Notes(), dict[str, None](), set[str]()
    for spool in spools:
        notes.extend(spool.notes)
        used |= spool.used
        columns |= spool.columns
    parts = [part for spool in spools for part in spool.parts]
    schema, left_out = settle_columns(shape, [part.schema for part in parts], notes, columns, used)
    parts = [replace(part, schema=_only(part.schema, schema.names)) for part in parts]
    parts = conform(parts, schema, folder, engine)
    faults = [fault for spool in spools for fault in spool.faults][:SHOWN_FAULTS]
    bad_rows = sum(spool.bad_rows for spool in spools)
    if bad_rows and not parts:
        raise InputError(f"every row is bad. {faults[0]}.", "PACK-12")
    origins, is_text = [spool.origins for spool in spools], isinstance(shape, Text)
    corpus = Corpus(
        parts, schema, left_out, bad_rows, faults, total, notes, "tools" in used, origins, is_text
    )
    if not isinstance(shape, Text) and options.columns is None:
        shape.refuse_masks(corpus.table, left_out)
    return corpus


def settle_columns(
    shape: Tokenized | Text,
    schemas: list[pa.Schema],
    notes: Notes,
    seen: Iterable[str],
    used: Collection[str],
) -> tuple[pa.Schema, list[str]]:
    """Once all the rows are read: the schema of the corpus, and those of the `seen` columns that are left out."""
    schema = widest_schema(schemas or [shape.schema])
    if isinstance(shape, Text):
        schema = _only(schema, set(schema.names).difference(shape.needless(notes)))
    else:
        used = shape.used_keys(schema.names)
    return schema, [name for name in seen if name not in used]


def _only(schema: pa.Schema, names: Collection[str]) -> pa.Schema:
    return pa.schema(field for field in schema if field.name in names)


def _bundle(pieces: list[FileSource]) -> list[list[FileSource]]:
    """What each task reads."""
    if len(pieces) <= _MOST_TASKS:
        return [[piece] for piece in pieces]
    return bundles_of_files(pieces, PART_BYTES, _MOST_TASKS)


def join_corpora(corpora: Sequence[Corpus], folder: Path, engine: Engine) -> Corpus:
    """The corpora end to end. Parts that differ from the rest in their types or columns are copied to `folder`."""
    schema, notes = widest_schema([corpus.schema for corpus in corpora]), Notes()
    for corpus in corpora:
        notes.extend(corpus.notes)
    return Corpus(
        parts=conform([part for corpus in corpora for part in corpus.parts], schema, folder, engine),
        schema=schema,
        left_out=list(dict.fromkeys(name for corpus in corpora for name in corpus.left_out)),
        bad_rows=sum(corpus.bad_rows for corpus in corpora),
        faults=[fault for corpus in corpora for fault in corpus.faults][:SHOWN_FAULTS],
        sampled_from=None,
        notes=notes,
        has_chats=any(corpus.has_chats for corpus in corpora),
        origins=[saved for corpus in corpora for saved in corpus.origins],
        is_text=all(corpus.is_text for corpus in corpora),
    )


def check_masks_of_token_files(sources: list[FileSource], options: ReadOptions) -> None:
    """All of them have a mask, or none."""
    layouts = [source.documents.layout for source in sources if source.documents is not None]
    masked = [layout.name for layout in layouts if layout.mask is not None]
    unmasked = [layout.name for layout in layouts if layout.mask is None]
    if masked and unmasked and options.columns is None:
        raise InputError(
            f"{masked[0]} has a .loss file, and {unmasked[0]} has none. Copy it if it is missing. "
            "To train on every token, pass --column input_ids (columns, in Python)."
        )


def _read_head(spools: list[Spool], rows: int) -> list[Spool]:
    for count, spool in enumerate(spools, 1):
        spool.wanted = np.arange(rows)
        spool(no_progress("", 0))
        rows -= spool.records or sum(part.rows for part in spool.parts)
        if rows <= 0:
            return spools[:count]
    return spools
