"""What one source gives to a mixture: its packed rows, or its part of a bucket."""

import math
from collections import deque
from dataclasses import replace
from fractions import Fraction

from batchspec.reference.packing.planning import admit
from batchspec.reference.packing.rows import Plan, Row, tokens_in
from batchspec.reference.packing.trees import count_documents
from batchspec.reference.randomness import permutation
from batchspec.reference.sampling.shards import plan_shards, shard_of_each, shuffled_rows
from batchspec.spec import Ledger, Piece, SourceUsage, mixing
from batchspec.spec.options.mixing import MixedOptions
from batchspec.spec.options.packing import PackingOptions
from batchspec.spec.sampler import SHARDS, SOURCE_DOCUMENTS, SOURCE_ROWS


class PackedSource:
    """MIX-4: one source, packed alone and read in passes.

    Attributes:
        name: Its name.
        passes: The ledger of each pass that it has begun, as if that pass were served to its end.
        tokens: The tokens that it has served.
    """

    def __init__(
        self,
        name: str,
        number: int,
        whole: list[Piece],
        lengths: list[int],
        shards: list[int],
        options: MixedOptions,
    ) -> None:
        """`whole` has a piece for each document, or for each bundle of trees. `lengths` are the documents'."""
        self.name, self._number, self._whole, self._lengths = name, number, whole, lengths
        self._seed, self._window, self._shard_count = options.seed, options.shard_window, len(shards)
        self._shard_of = dict(zip((piece.document for piece in whole), shard_of_each(shards)))
        self.passes: list[Ledger] = []
        self.tokens = 0
        self._waiting: deque[Row] = deque()  # The rows that the pass under way has not served.

    def plan(self, packing: PackingOptions) -> None:
        """MIX-12: from now on, serve rows of this length."""
        admit(self._lengths, packing, where=f"source {self.name!r}")  # So that a refusal names the source.
        self._packing = packing
        planned = self._plan_of(self._whole)
        if len(planned) == 0:
            raise mixing.empty_source(self.name, planned.ledger.dropped.get("overlong", 0))
        self.whole_pass = count_documents(planned.ledger, self._lengths)
        if self._waiting:
            self._plan_the_rest()

    def _shard_sizes(self, stretches: list[Piece]) -> list[int]:
        shards = [self._shard_of[stretch.document] for stretch in stretches]
        return [shards.count(shard) for shard in range(self._shard_count)]

    def _plan_of(self, stretches: list[Piece]) -> Plan:
        """STEP-14: with no window, the source is one shard."""
        return plan_shards(
            [stretch.length for stretch in stretches], self._shard_sizes(stretches), self._packing
        )

    def _plan_the_rest(self) -> None:
        """MIX-12: what the pass under way has not served is packed again, and the pass goes on with that."""
        unserved = sorted(piece for row in self._waiting for piece in row)
        if self._packing.truncates:
            documents = {piece.document for piece in unserved}
            stretches = [piece for piece in self._whole if piece.document in documents]
        else:
            stretches = joined(unserved)
        rest = self._plan_of(stretches).ledger
        dropped = dict(self.passes[-1].dropped)
        for reason, tokens in [*rest.dropped.items(), ("truncated", tokens_in([unserved]) - rest.tokens_in)]:
            dropped[reason] = dropped.get(reason, 0) + tokens
        tokens_out = self.passes[-1].tokens_out - tokens_in([unserved]) + rest.tokens_out
        self.passes[-1] = replace(self.passes[-1], tokens_out=tokens_out, dropped=dropped)
        self._waiting = self._shuffled_rows(stretches)

    def next_row(self) -> Row:
        if not self._waiting:
            self.passes.append(self.whole_pass)
            self._waiting = self._shuffled_rows(self._whole)
        row = self._waiting.popleft()
        self.tokens += tokens_in([row])
        return row

    def _shuffled_rows(self, stretches: list[Piece]) -> deque[Row]:
        """The plan of the pass under way, in a fresh order. Stretches of equal length trade places in it."""
        kinds = [(self._shard_of[stretch.document], stretch.length) for stretch in stretches]
        stand_in, pass_number = {}, len(self.passes) - 1
        for shard, length in set(kinds):
            group = [number for number, kind in enumerate(kinds) if kind == (shard, length)]
            order = permutation(len(group), self._seed, SOURCE_DOCUMENTS, pass_number, self._number, length)
            for number, place in zip(group, order):
                stand_in[number] = stretches[group[place]]

        keys = [(self._seed, purpose, pass_number, self._number) for purpose in (SHARDS, SOURCE_ROWS)]
        rows = deque[Row]()
        for row in shuffled_rows(self._plan_of(stretches), self._shard_sizes(stretches), self._window, *keys):
            rows.append(
                [
                    Piece(stand_in[number].document, stand_in[number].start + start, length)
                    for number, start, length in row
                ]
            )
        return rows

    def count_passes(self) -> Fraction:
        """MIX-7: the finished passes, and the part of the one under way that was served."""
        if not self.passes:
            return Fraction(0)
        unserved = sum(ledger.tokens_out for ledger in self.passes) - self.tokens
        return len(self.passes) - Fraction(unserved, self.passes[-1].tokens_out)

    def usage(self) -> SourceUsage:
        """MIX-9."""
        in_first_pass = min(self.tokens, self.passes[0].tokens_out) if self.passes else 0
        return SourceUsage(
            tokens=self.tokens,
            passes=float(self.count_passes()),
            available=sum(self._lengths),
            unused=tokens_in([self._whole]) - in_first_pass,
        )


def joined(pieces: list[Piece]) -> list[Piece]:
    """MIX-12: sorted pieces, of which those that touch in a document have become one."""
    stretches: list[Piece] = []
    for piece in pieces:
        last = stretches[-1] if stretches else None
        if last is not None and (last.document, last.start + last.length) == (piece.document, piece.start):
            stretches[-1] = Piece(last.document, last.start, last.length + piece.length)
        else:
            stretches.append(piece)
    return stretches


def divide(pieces: int, weights: list[int]) -> list[int]:
    """MIX-10: the first half of the sources gets its share, to the nearest piece, and each half divides its own."""
    if pieces == 0:
        return [0] * len(weights)
    if len(weights) == 1:
        return [pieces]
    first, second = weights[: len(weights) // 2], weights[len(weights) // 2 :]
    to_first = math.floor(pieces * Fraction(sum(first), sum(weights)) + Fraction(1, 2))
    return divide(to_first, first) + divide(pieces - to_first, second)


def divide_within(pieces: int, weights: list[int], held: list[int]) -> list[int]:
    """MIX-10: a source that is asked for more than it holds gives all of that, and the others divide the rest."""
    parts = divide(pieces, weights)
    short = [source for source in range(len(parts)) if parts[source] > held[source]]
    if not short:
        return parts
    other_weights = list(weights)
    for source in short:
        other_weights[source] = 0
    parts = divide_within(pieces - sum(held[source] for source in short), other_weights, held)
    for source in short:
        parts[source] = held[source]
    return parts
