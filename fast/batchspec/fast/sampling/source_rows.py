"""The rows of several sources, each packed alone, in memory that does not grow with the tokens.

A shard's first rows are *streamed*: they are full, and tile a stream that holds the start of each document.
Only the running total of that stream is kept. The other rows are *stored*, in the narrowest integers that fit.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from batchspec.fast.core.lengths import narrowest, offsets_of
from batchspec.fast.core.rows import Rows, sound_rows
from batchspec.fast.kernels import Array, Ints
from batchspec.fast.kernels.mixing import find_groups, list_pieces
from batchspec.fast.kernels.randomness import shuffle_each
from batchspec.fast.planning.packing import plan_rows, refuse_overlong
from batchspec.fast.planning.placing import stable_order
from batchspec.spec import Ledger, mixing
from batchspec.spec.options.packing import PackingOptions
from batchspec.spec.options.shards import Shards


class _Packed(NamedTuple):
    """One shard: its stored rows with their pieces, and the rows before them."""

    ledger: Ledger
    streamed_rows: int
    row_tokens: Array
    row_pieces: Array
    documents: Array
    starts: Array
    lengths: Array


def _unstreamed(lengths: Ints, options: PackingOptions) -> tuple[Ints, int]:
    """The tokens at each document's end that the stream leaves, and how many documents it divides."""
    size = options.max_length
    if (
        options.segment_multiple or 1
    ) > 1:  # A piece that is padded to a whole row stands among the full rows.
        return lengths, 0
    if options.strategy == "bfd_split":
        return lengths % size, int(np.count_nonzero(lengths > size))
    if options.strategy == "wrapped":
        ends = np.cumsum(lengths)
        divided = int(np.count_nonzero((ends - lengths) % size + lengths > size))
        return np.clip(ends - int(lengths.sum()) // size * size, 0, lengths), divided
    return lengths, 0


def _pack(lengths: Ints, options: PackingOptions) -> _Packed:
    rest, divided = _unstreamed(lengths, options)
    plan = plan_rows(rest, options)
    del rest
    ledger = plan.ledger
    streamed = int(lengths.sum()) - ledger.tokens_in
    documents, sizes = narrowest(plan.documents), narrowest(plan.lengths)
    row_tokens, row_pieces = np.add.reduceat(plan.lengths, plan.offsets[:-1]), np.diff(plan.offsets)
    starts = plan.starts
    del plan
    if streamed:
        starts = lengths[documents] - sizes
        ledger = replace(
            ledger,
            tokens_in=ledger.tokens_in + streamed,
            tokens_out=ledger.tokens_out + streamed,
            documents_split=divided,
            documents_dropped=int(np.count_nonzero(lengths == 0)),
        )
    return _Packed(
        ledger=ledger,
        streamed_rows=streamed // options.max_length,
        row_tokens=row_tokens.astype(np.int32),
        row_pieces=narrowest(row_pieces),
        documents=documents,
        starts=narrowest(starts),
        lengths=sizes,
    )


class SourcePlans(NamedTuple):
    """MIX-4, STEP-14: the plans of some sources, shard after shard. With no window, a source is one shard.

    Attributes:
        ledgers: The ledger of one pass over each source.
        first_shard: Each source's first shard, and then the number of shards.
        first_document: Each shard's first document.
        streamed_rows: How many of each shard's rows are streamed.
        first_stored: Where each shard's stored rows begin in `row_tokens`.
        row_tokens: The tokens of each stored row.
        offsets: With `documents`, `starts` and `piece_lengths`, the stored rows. Each shard numbers its own documents.
        lengths: The length of every document.
        stream: The streamed tokens before each document.
        by_length: The documents by shard and then by length. Those in a group can stand in for each other.
        places: Each document's place in `by_length`.
        bounds: Where each group begins, and where the last one ends.
    """

    ledgers: list[Ledger]
    first_shard: Ints
    first_document: Ints
    streamed_rows: Ints
    first_stored: Ints
    row_tokens: Array
    offsets: Array
    documents: Array
    starts: Array
    piece_lengths: Array
    lengths: Array
    stream: Ints
    by_length: Array
    places: Array
    bounds: Ints


def plan_sources(sources: Mapping[str, Ints], shards: Shards, options: PackingOptions) -> SourcePlans:
    parts, packed, ledgers = list[Ints](), list[_Packed](), []
    for (name, lengths), sizes in zip(sources.items(), shards):
        refuse_overlong([lengths], options, where=f"source {name!r}")
        parts += np.split(lengths, np.cumsum(sizes)[:-1])
        packed += (_pack(part, options) for part in parts[-len(sizes) :])
        ledgers.append(sum((shard.ledger for shard in packed[-len(sizes) :]), Ledger()))
        if ledgers[-1].tokens_out == 0:
            raise mixing.empty_source(name, ledgers[-1].dropped.get("overlong", 0))
    streamed_rows = np.array([shard.streamed_rows for shard in packed])
    first_stored = offsets_of(np.array([len(shard.row_tokens) for shard in packed]))
    row_tokens, row_pieces, documents, starts, piece_lengths = (
        np.concatenate(arrays) for arrays in zip(*(shard[2:] for shard in packed))
    )
    del packed
    first_document = offsets_of(np.array([len(part) for part in parts]))
    all_lengths = np.concatenate([narrowest(part) for part in parts])
    by_length, places, bounds = _group_by_length(parts, all_lengths)
    stream = np.zeros(len(all_lengths) + 1, np.int64)
    for first, part in zip(first_document + 1, parts):
        rest, _ = _unstreamed(part, options)
        np.subtract(part, rest, out=stream[first : first + len(part)])
    np.cumsum(stream, out=stream)
    return SourcePlans(
        ledgers=ledgers,
        first_shard=offsets_of(np.array([len(sizes) for sizes in shards])),
        first_document=first_document,
        streamed_rows=streamed_rows,
        first_stored=first_stored,
        row_tokens=row_tokens,
        offsets=narrowest(offsets_of(row_pieces)),
        documents=documents,
        starts=starts,
        piece_lengths=piece_lengths,
        lengths=all_lengths,
        stream=stream,
        by_length=by_length,
        places=places,
        bounds=bounds,
    )


def _group_by_length(parts: list[Ints], all_lengths: Array) -> tuple[Array, Array, Ints]:
    count = len(all_lengths)
    kind = np.uint32 if count < 2**32 else np.int64
    by_length: Array = np.empty(count, kind)
    places: Array = np.empty(count, kind)
    bounds, first = [], 0
    for lengths in parts:
        order = stable_order(lengths)
        order += first
        by_length[first : first + len(order)] = order
        places[order] = np.arange(first, first + len(order), dtype=kind)
        ordered = all_lengths[order]
        bounds += [[first], first + 1 + np.flatnonzero(ordered[1:] != ordered[:-1])]
        first += len(order)
    return by_length, places, np.concatenate([*bounds, [count]])


class SourceRows:
    """Reads the rows of plans. A source's rows are numbered through its shards.

    Attributes:
        ledgers: The ledger of one pass over each source.
        rows: Each source's number of rows.
        lengths: The length of every document.
        sizes: What the kernel `mix` reads.
    """

    def __init__(self, plans: SourcePlans, max_length: int) -> None:
        self._plans, self._max_length = plans, max_length
        self.ledgers, self.lengths = plans.ledgers, plans.lengths
        self._first_row = offsets_of(plans.streamed_rows + np.diff(plans.first_stored))
        self.rows: Ints = np.diff(self._first_row[plans.first_shard])
        self.sizes = plans.first_shard, plans.streamed_rows, plans.first_stored, plans.row_tokens

    def shard_rows(self, source: int) -> Ints:
        """The number of rows in each of a source's shards."""
        first, end = self._plans.first_shard[source : source + 2]
        return np.diff(self._first_row[first : end + 1])

    def most_pieces(self) -> int:
        """A number of pieces that no row goes above."""
        stream = self._plans.stream
        most = max(1, int(np.diff(self._plans.offsets).max(initial=0)))
        begins = stream[:-1][np.diff(stream) > 0]
        _, inside_a_row = np.unique(
            begins[begins % self._max_length > 0] // self._max_length, return_counts=True
        )
        return max(most, 1 + int(inside_a_row.max(initial=0)))

    def take(self, sources: Ints, rows: Ints, keys: Array) -> Rows:
        """Row `rows[i]` of source `sources[i]`, whose documents have traded places under `keys[i]`."""
        plans, shards = self._plans, sources
        if len(plans.streamed_rows) > len(self.rows):
            rows = rows + self._first_row[plans.first_shard[sources]]
            shards = np.searchsorted(self._first_row, rows, side="right") - 1
            rows -= self._first_row[shards]
        firsts = plans.first_document, plans.streamed_rows, plans.first_stored
        stored = plans.offsets, plans.documents, plans.starts, plans.piece_lengths
        offsets = np.zeros(len(rows) + 1, np.int64)
        fill = partial(list_pieces, (shards, rows), self._max_length, firsts, plans.stream, stored, offsets)
        fill(np.empty((3, 0), np.int64))  # This only counts.
        pieces = np.empty((3, offsets[-1]), np.int64)
        fill(pieces)
        documents = self._stand_ins(pieces[0], keys.repeat(offsets[1:] - offsets[:-1]))
        return sound_rows(offsets, documents, pieces[1], pieces[2])

    def _stand_ins(self, documents: Ints, keys: Array) -> Ints:
        found = np.empty((4, len(documents)), np.int64)
        find_groups(documents, self._plans.places, self.lengths, self._plans.bounds, found)
        places, sizes, firsts, lengths = found
        shuffle_each(places, sizes, keys, lengths, np.empty((11, len(documents)), np.uint64))
        return np.asarray(self._plans.by_length[firsts + places], np.int64)
