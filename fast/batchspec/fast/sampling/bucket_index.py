"""All that a sampler of Dataset Decomposition knows of its corpus: where each bucket's rows lie."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from batchspec.fast.core.lengths import narrowest, offsets_of, read_lengths
from batchspec.fast.core.rows import Rows, one_piece_each, sound_rows, take_rows
from batchspec.fast.kernels import Array, Ints
from batchspec.fast.kernels.decomposition import BLOCK, index_buckets, locate
from batchspec.fast.planning.decomposition import exponents, pack_tails
from batchspec.fast.sampling.inputs import SourceLengths
from batchspec.spec import mixing
from batchspec.spec.options.decomposition import DDOptions
from batchspec.spec.options.shards import Shards


class BucketIndex(NamedTuple):
    """The pieces of the buckets, which are never listed.

    Attributes:
        lengths: A copy of the lengths. The index would lead a kernel astray if the caller could change them.
        before: Each bucket's pieces before each block of documents.
        held: Each bucket's pieces in each shard. With no window, a source is one shard.
    """

    lengths: Array
    before: Ints
    held: Ints

    @classmethod
    def of(cls, sources: Mapping[str, SourceLengths], shards: Shards, options: DDOptions) -> "BucketIndex":
        parts = [source.read() for source in sources.values()]
        for name, lengths in zip(sources, parts):
            if options.sources and not lengths.any():
                raise mixing.empty_source(name)
        lengths = parts[0] if len(parts) == 1 else read_lengths(np.concatenate(parts))
        copy, before = _index(lengths, options)
        in_shards = split_by_shard(lengths, shards)
        if len(in_shards) == 1:
            return cls(copy, before, before[:, -1:])
        return cls(copy, before, np.stack([_index(shard, options)[1][:, -1] for shard in in_shards], axis=1))

    def take(self, bucket: int, pieces: Ints, options: DDOptions) -> Rows:
        """The rows of a bucket's pieces that have these numbers. It writes over the numbers."""
        length, starts = options.buckets[bucket], np.empty_like(pieces)
        is_top, exponent = length == options.max_length, length.bit_length() - 1
        locate(self.lengths, self.before[bucket], exponent, is_top, int(options.next_token), pieces, starts)
        return one_piece_each(pieces, starts, np.full(len(pieces), length), options.next_token)


def _index(lengths: Ints, options: DDOptions) -> tuple[Array, Ints]:
    copy: Array = np.empty(len(lengths), np.uint32 if lengths.max(initial=0) < 2**32 else np.int64)
    before = np.zeros((len(options.buckets), -(-len(lengths) // BLOCK) + 1), np.int64)
    low, spare = exponents(options.buckets)[0], int(options.next_token)
    index_buckets(lengths, low, spare, copy, np.empty(BLOCK, np.int64), before)
    return copy, before


def split_by_shard(lengths: Array, shards: Shards) -> list[Array]:
    return np.split(lengths, np.cumsum([size for sizes in shards for size in sizes])[:-1])


class TailRows(NamedTuple):
    """DD-12: the rows of tails, shard after shard.

    Attributes:
        offsets: Where each row's tails begin, and where the last row's end.
        documents: Each tail's document.
        starts: Where each tail begins in its document.
        lengths: Each tail's number of tokens.
        row_tokens: The tokens of each row.
        held: The rows of each shard.
        shard_tokens: The tokens in the tails of each shard.
    """

    offsets: Ints
    documents: Array
    starts: Array
    lengths: Array
    row_tokens: Array
    held: Ints
    shard_tokens: Ints

    @classmethod
    def of(cls, lengths: Array, shards: Shards, options: DDOptions) -> "TailRows":
        parts, first = [], 0
        for shard in split_by_shard(lengths, shards):
            rows = pack_tails(shard, options)
            row_tokens = np.add.reduceat(rows.lengths, rows.offsets[:-1])
            arrays = np.diff(rows.offsets), rows.documents + first, rows.starts, rows.lengths, row_tokens
            parts.append([*map(narrowest, arrays), np.array([len(rows)]), row_tokens.sum(keepdims=True)])
            first += len(shard)
        counts, *others = map(np.concatenate, zip(*parts))
        return cls(offsets_of(counts), *others)

    def take(self, numbers: Ints, options: DDOptions) -> Rows:
        rows = take_rows(sound_rows(self.offsets, self.documents, self.starts, self.lengths), numbers)
        rows.next_token = options.next_token
        return rows
