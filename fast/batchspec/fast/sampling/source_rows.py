"""The rows of several sources, each packed alone, in memory that does not grow with the tokens.

A source's first rows are *streamed*: they are full, and tile a stream that holds the start of each document.
Only the running total of that stream is kept. The other rows are *stored*, in the narrowest integers that fit.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from batchspec.fast.core.lengths import offsets_of
from batchspec.fast.core.rows import Rows, sound_rows
from batchspec.fast.kernels import Array, Ints
from batchspec.fast.kernels.mixing import find_groups, list_pieces
from batchspec.fast.kernels.randomness import shuffle_each
from batchspec.fast.planning.packing import plan_rows, refuse_overlong
from batchspec.fast.planning.placing import stable_order
from batchspec.spec import Ledger, mixing
from batchspec.spec.options.packing import PackingOptions


class _Packed(NamedTuple):
    """One source: its stored rows with their pieces, and the rows before them."""

    ledger: Ledger
    streamed_rows: int
    row_tokens: Array
    row_pieces: Array
    documents: Array
    starts: Array
    lengths: Array


def _narrow(values: Array) -> Array:
    for kind in (np.uint16, np.uint32):
        if values.max(initial=0) <= np.iinfo(kind).max:
            return values.astype(kind)
    return values.astype(np.int64)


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


def _pack(name: str, lengths: Ints, options: PackingOptions) -> _Packed:
    refuse_overlong([lengths], options, where=f"source {name!r}")
    rest, divided = _unstreamed(lengths, options)
    plan = plan_rows(rest, options)
    del rest
    ledger = plan.ledger
    streamed = int(lengths.sum()) - ledger.tokens_in
    if ledger.tokens_out + streamed == 0:
        raise mixing.empty_source(name, ledger.dropped.get("overlong", 0))
    documents, sizes = _narrow(plan.documents), _narrow(plan.lengths)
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
        row_pieces=_narrow(row_pieces),
        documents=documents,
        starts=_narrow(starts),
        lengths=sizes,
    )


class SourceRows:
    """MIX-4: every source's plan.

    Attributes:
        ledgers: The ledger of one pass over each source.
        rows: Each source's number of rows.
        streamed_rows: How many of them are streamed.
        first_stored: Where each source's stored rows begin in `row_tokens`.
        row_tokens: The tokens of each stored row.
        lengths: The length of every document.
    """

    def __init__(self, sources: Mapping[str, Ints], options: PackingOptions) -> None:
        self._max_length = options.max_length
        self._first_document = offsets_of(np.array([len(lengths) for lengths in sources.values()]))
        self._store([_pack(name, lengths, options) for name, lengths in sources.items()])
        self.lengths = np.concatenate([_narrow(lengths) for lengths in sources.values()])
        self._group_by_length(sources)
        self._stream = np.zeros(len(self.lengths) + 1, np.int64)
        for first, lengths in zip(self._first_document + 1, sources.values()):
            rest, _ = _unstreamed(lengths, options)
            np.subtract(lengths, rest, out=self._stream[first : first + len(lengths)])
        np.cumsum(self._stream, out=self._stream)

    def _store(self, sources: list[_Packed]) -> None:
        self.ledgers = [source.ledger for source in sources]
        stored_rows = np.array([len(source.row_tokens) for source in sources])
        self.streamed_rows: Ints = np.array([source.streamed_rows for source in sources])
        self.rows: Ints = self.streamed_rows + stored_rows
        self.first_stored = offsets_of(stored_rows)
        self.row_tokens = np.concatenate([source.row_tokens for source in sources])
        self._offsets = _narrow(offsets_of(np.concatenate([source.row_pieces for source in sources])))
        self._documents = np.concatenate([source.documents for source in sources])
        self._starts = np.concatenate([source.starts for source in sources])
        self._piece_lengths = np.concatenate([source.lengths for source in sources])

    def _group_by_length(self, sources: Mapping[str, Ints]) -> None:
        """List the documents by source and then by length. Those in a group can stand in for each other."""
        count = len(self.lengths)
        kind = np.uint32 if count < 2**32 else np.int64
        self._by_length: Array = np.empty(count, kind)
        self._places: Array = np.empty(count, kind)
        bounds = []
        for first, lengths in zip(self._first_document, sources.values()):
            order = stable_order(lengths)
            order += first
            self._by_length[first : first + len(order)] = order
            self._places[order] = np.arange(first, first + len(order), dtype=kind)
            ordered = self.lengths[order]
            bounds += [[first], first + 1 + np.flatnonzero(ordered[1:] != ordered[:-1])]
        self._bounds = np.concatenate([*bounds, [count]])

    def most_pieces(self) -> int:
        """A number of pieces that no row goes above."""
        most = max(1, int(np.diff(self._offsets).max(initial=0)))
        begins = self._stream[:-1][np.diff(self._stream) > 0]
        _, inside_a_row = np.unique(
            begins[begins % self._max_length > 0] // self._max_length, return_counts=True
        )
        return max(most, 1 + int(inside_a_row.max(initial=0)))

    def take(self, sources: Ints, rows: Ints, keys: Array) -> Rows:
        """Row `rows[i]` of source `sources[i]`, whose documents have traded places under `keys[i]`."""
        firsts = self._first_document, self.streamed_rows, self.first_stored
        stored = self._offsets, self._documents, self._starts, self._piece_lengths
        offsets = np.zeros(len(rows) + 1, np.int64)
        fill = partial(list_pieces, (sources, rows), self._max_length, firsts, self._stream, stored, offsets)
        fill(np.empty((3, 0), np.int64))  # This only counts.
        pieces = np.empty((3, offsets[-1]), np.int64)
        fill(pieces)
        documents = self._stand_ins(pieces[0], keys.repeat(offsets[1:] - offsets[:-1]))
        return sound_rows(offsets, documents, pieces[1], pieces[2])

    def _stand_ins(self, documents: Ints, keys: Array) -> Ints:
        found = np.empty((4, len(documents)), np.int64)
        find_groups(documents, self._places, self.lengths, self._bounds, found)
        places, sizes, firsts, lengths = found
        shuffle_each(places, sizes, keys, lengths, np.empty((11, len(documents)), np.uint64))
        return np.asarray(self._by_length[firsts + places], np.int64)
