"""From token files to sources whose documents are known."""

import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np

from batchspec.data.engines import Advance, Engine
from batchspec.data.readers.source import FileSource, TokenDocuments
from batchspec.data.readers.tokens.boundaries import write_offsets
from batchspec.data.readers.tokens.layouts import (
    SEPARATOR_OPTION,
    TOKEN_TYPES,
    TYPE_OPTION,
    Boundaries,
    read_layout,
)
from batchspec.fast.kernels import Array
from batchspec.fast.storage.stamps import Stamp
from batchspec.spec import BatchSpecWarning, InputError, OptionError
from batchspec.spec.options.checks import check_choice, check_integer

_SHOWN_FILES = 3
_NUMBERED = re.compile(r"(.*?)([0-9]+)(\.[^./]*)?$", re.DOTALL)


def find_documents(
    sources: list[FileSource],
    folder: Path,
    engine: Engine,
    progress: Callable[[str, int], Advance],
    *,
    separator_id: int | None,
    token_type: str | None,
    head: int | None,
) -> list[FileSource]:
    """The sources, with each token file's documents found. Their offsets are written to `folder`.

    The options have passed `check_token_options`. With `head`, the files that are not needed for that many documents
    may be left out.
    """
    files = {
        at: TokenDocuments(read_layout(source.path, source.name, token_type), folder / f"offsets-{at}")
        for at, source in enumerate(sources)
        if source.format == "tokens"
    }
    if not files:
        return sources

    advance = progress("Finding documents", sum(file.layout.count for file in files.values()))
    tasks = {at: partial(write_offsets, file.layout, separator_id, file.path) for at, file in files.items()}
    if head is None:
        engine.run(tasks.values(), advance)
    else:
        for at, task in tasks.items():
            task(advance)
            head -= files[at].count - 1  # Its last document may go on in the next file.
            if head <= 0:
                sources = sources[: at + 1]
                break

    found: list[FileSource] = []
    incomplete: list[str] = []
    sources = [replace(source, documents=files.get(at)) for at, source in enumerate(sources)]
    for earlier, later in pairwise(sources):
        _refuse_gap(earlier, later, separator_id)
    for run in _runs(sources):
        shards = [source.documents for source in run if source.documents is not None]
        if not shards or not shards[0].layout.needs_separator:
            found += run
            continue
        _require_separator(shards, separator_id)
        incomplete += _incomplete(shards[0], separator_id)
        found += _join(shards, separator_id, {source.path: source.stamps for source in run})
    if incomplete:
        more = "; and more" if len(incomplete) > _SHOWN_FILES else ""
        warnings.warn(
            f"Parts of documents with no separator, which are kept as documents: {len(incomplete):,}. "
            f"See {'; '.join(incomplete[:_SHOWN_FILES])}{more}.",
            BatchSpecWarning,
            stacklevel=4,
        )
    return found


def check_token_options(
    sources: Sequence[FileSource], separator_id: int | None, token_type: str | None
) -> None:
    """Refuse an option that some source needs and lacks, or that none needs."""
    if token_type is not None:
        check_choice("token_type", token_type, TOKEN_TYPES, None)
    if separator_id is not None:
        check_integer("separator_id", separator_id, None, low=0)
    layouts = [
        read_layout(source.path, source.name, token_type) for source in sources if source.format == "tokens"
    ]
    if token_type is not None and not layouts:
        raise OptionError(f"{TYPE_OPTION} is for bare token files, and no input is one. Leave it out.")
    separated = [layout for layout in layouts if layout.needs_separator]
    if separator_id is not None and not separated:
        raise OptionError(
            f"{SEPARATOR_OPTION} is for token files that do not store where their documents end, "
            "and no input is one. Leave it out."
        )
    for layout in separated:
        if separator_id is None:
            raise InputError(
                f"{layout.name} has no index of its documents. Pass {SEPARATOR_OPTION}: "
                "the id of the token between them, such as 50256 for GPT-2."
            )
        if separator_id > np.iinfo(layout.token_type).max:
            raise OptionError(
                f"the separator {separator_id} cannot occur in {layout.name}, whose tokens are "
                f"{layout.token_type}. Correct {SEPARATOR_OPTION}, or the type."
            )


def _runs(sources: list[FileSource]) -> list[list[FileSource]]:
    """The sources in groups. Only the shards of one llm.c stream share a group."""
    runs: list[list[FileSource]] = []
    for source in sources:
        if runs and _shards_apart(runs[-1][-1], source) == 1:
            runs[-1].append(source)
        else:
            runs.append([source])
    return runs


def _shards_apart(earlier: FileSource, later: FileSource) -> int:
    """Of two llm.c shards whose paths differ only in a number, how far that goes up. Of any others, 0."""
    if earlier.documents is None or later.documents is None:
        return 0
    layouts = earlier.documents.layout, later.documents.layout
    if any(layout.boundaries is not Boundaries.SEPARATOR_BEFORE for layout in layouts):
        return 0
    first, second = (_NUMBERED.fullmatch(str(layout.path)) for layout in layouts)
    if first is None or second is None or layouts[0].token_type != layouts[1].token_type:
        return 0
    return int(second[2]) - int(first[2]) if first[1] == second[1] else 0


def _refuse_gap(earlier: FileSource, later: FileSource, separator_id: int | None) -> None:
    """A shard that is there, and is not among the inputs, was left out on purpose."""
    if (
        _shards_apart(earlier, later) <= 1
        or later.documents is None
        or not _incomplete(later.documents, separator_id)
    ):
        return
    missing = _NUMBERED.sub(
        lambda name: f"{name[1]}{int(name[2]) + 1:0{len(name[2])}}{name[3] or ''}", earlier.path.name
    )
    if not earlier.path.with_name(missing).exists():
        raise InputError(
            f"{missing} is missing between {earlier.name} and {later.name}, which begins in the middle of a "
            "document. Copy it again. To go on without it, move the shards after the gap to another folder."
        )


def _require_separator(shards: list[TokenDocuments], separator_id: int | None) -> None:
    if not any(shard.count > 1 or _has_separator_at_edge(shard, separator_id) for shard in shards):
        layout = shards[0].layout
        raise InputError(
            f"the separator {separator_id} never occurs in {layout.name}, read as {layout.token_type}. "
            f"Correct {SEPARATOR_OPTION}, or the type."
        )


def _has_separator_at_edge(shard: TokenDocuments, separator_id: int | None) -> bool:
    """Whether it begins with the separator, or ends with it, as a file of whole documents does."""
    edge = 0 if shard.layout.boundaries is Boundaries.SEPARATOR_BEFORE else -1
    return shard.count > 0 and bool(shard.layout.tokens()[edge] == separator_id)


def _incomplete(shard: TokenDocuments, separator_id: int | None) -> list[str]:
    """The tokens at the edge of a file that no separator closes or opens, in words."""
    if not shard.count or _has_separator_at_edge(shard, separator_id):
        return []
    if shard.layout.boundaries is Boundaries.SEPARATOR_BEFORE:
        return [f"the first {len(shard.tokens_of(0)):,} tokens of {shard.layout.name}"]
    size = len(shard.tokens_of(shard.count - 1))
    return [f"the last {size:,} tokens of {shard.layout.name}, which may be cut short"]


def _join(
    shards: list[TokenDocuments], separator_id: int | None, stamps: dict[Path, tuple[Stamp, ...]]
) -> list[FileSource]:
    """Sources in which a document that crosses shards is whole. Only those documents are copied."""
    shards = [shard for shard in shards if shard.count]
    continued = [False, *(not _has_separator_at_edge(shard, separator_id) for shard in shards[1:]), False]
    sources: list[FileSource] = []
    pieces: list[Array] = []
    for at, shard in enumerate(shards):
        start, stop = 0, shard.count
        goes_on = continued[at + 1]
        if continued[at]:
            pieces.append(shard.tokens_of(0))
            start = 1
            if goes_on and shard.count == 1:
                continue
            sources.append(_write_seam(pieces, shard))
            pieces = []
        if goes_on:
            stop -= 1
            pieces.append(shard.tokens_of(stop))
        path = shard.layout.path
        sources.append(FileSource(path, shard.layout.name, "tokens", start, stop, shard, stamps[path]))
    return sources


def _write_seam(pieces: list[Array], last_shard: TokenDocuments) -> FileSource:
    """A token file of one document, beside the offsets of the shard in which it ends."""
    path, count = last_shard.path.with_suffix(".seam"), sum(map(len, pieces))
    with path.open("wb") as file:
        file.writelines(piece.data for piece in pieces)
    documents = TokenDocuments(
        replace(last_shard.layout, path=path, header=0, count=count), path.with_suffix(".seam-offsets")
    )
    np.array([0, count], np.int64).tofile(documents.path)
    return FileSource(path, last_shard.layout.name, "tokens", documents=documents, stamps=(Stamp.of(path),))
