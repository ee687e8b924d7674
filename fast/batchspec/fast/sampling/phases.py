"""The steps of a mixture that have one ``max_length`` (MIX-12)."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from batchspec.fast.core.lengths import offsets_of
from batchspec.fast.core.randomness import hash_words, shuffled_in_windows
from batchspec.fast.core.rows import Rows, join_rows, take_rows
from batchspec.fast.kernels import Array, Ints
from batchspec.fast.kernels.mixing import find_rows, mix
from batchspec.fast.planning.packing import plan_rows
from batchspec.fast.planning.stored import PlanCache
from batchspec.fast.sampling.passes import Progress
from batchspec.fast.sampling.source_rows import SourcePlans, SourceRows, plan_sources
from batchspec.spec import Ledger, mixing
from batchspec.spec.options.mixing import MixedOptions, Phase, weight_unit
from batchspec.spec.options.shards import Shards
from batchspec.spec.sampler import SHARDS, SOURCE_DOCUMENTS, SOURCE_ROWS

_BOOKMARKS = 2**17  # The most bookmarks, times the sources.
_ROWS_BETWEEN_BOOKMARKS = 2048  # At least.
_MOST_READ_AHEAD = 256  # The rows of a source that are shuffled together.

# The columns of `PhaseRows._passes`, which the kernel `mix` describes.
_NUMBER, _FIRST_PASS, _REST_ROWS, _ROWS, _REST = range(5)


class _Position(NamedTuple):
    """The phase after some steps of the run.

    Attributes:
        steps: How many.
        state: Three rows, with each source's turns, tokens and lag in this phase.
        served: Two rows, with the source and the turn of each row of the last step.
    """

    steps: int
    state: Ints
    served: Ints


class _Stretches(NamedTuple):
    """Parts of documents, which are packed as if each were a document."""

    documents: Ints
    starts: Ints
    lengths: Ints


class _Rests(NamedTuple):
    """What the passes that are under way when a phase begins have not served.

    Attributes:
        sources: The sources whose rest has rows.
        shards: For each of those, its number of stretches in each shard.
        documents: With `starts` and `lengths`, the stretches of those sources.
        emptied: Each source whose rest is dropped whole, and the ledger of that.
    """

    sources: list[int]
    shards: Shards
    documents: Ints
    starts: Ints
    lengths: Ints
    emptied: list[tuple[int, Ledger]]


class PhaseRows:
    """The rows of one phase. It is walked once when it is made, and any step is then a short walk from a bookmark.

    Here a *source* is a place in the phase's own list of sources, and a *number* is a place in the run's.

    Args:
        phase: Its stages and sources.
        plans: The plans of those sources, at its length.
        firsts: By number, each source's first document in the run, and then the number of documents.
        shards: By number, each source's shards.
        earlier: The phases before it.
        options: The run's options.
        cache: Where what it computes is kept.
    """

    def __init__(
        self,
        phase: Phase,
        plans: SourceRows,
        firsts: Ints,
        shards: Shards,
        earlier: Sequence["PhaseRows"],
        options: MixedOptions,
        cache: PlanCache,
    ) -> None:
        self.steps, self.plans, self._phase, self._names = phase.steps, plans, phase, options.names
        self.sources, self._cache = phase.sources, cache
        self._seed, self._window = options.seed, options.shard_window
        self._shards_in_a_window = min(self._window or 0, max(map(len, shards)))
        self._shards_key = hash_words(options.seed, SHARDS)
        self._keys = hash_words(options.seed, SOURCE_ROWS), hash_words(options.seed, SOURCE_DOCUMENTS)
        self._stages = (
            np.array([*(stage.first_step for stage in phase.stages), phase.steps.stop]),
            np.ascontiguousarray(np.array([stage.weights for stage in phase.stages])[:, phase.sources]),
            np.array([stage.rows_per_step for stage in phase.stages]),
        )
        self._own_firsts = offsets_of(np.diff(firsts)[phase.sources])
        self._shifts = (
            firsts[phase.sources] - self._own_firsts[:-1]
        )  # From the plans' documents to the run's.
        self._at_start = (
            earlier[-1].progress(phase.steps.start) if earlier else [Progress()] * len(self._names)
        )
        self._passes = np.zeros((len(phase.sources), 5), np.int64)
        self._plan_rests(cache.record(_Rests, lambda: self._find_rests(earlier, firsts, shards)))
        self._passes[:, _NUMBER], self._passes[:, _ROWS] = phase.sources, plans.rows
        self._passes[:, _FIRST_PASS] = [self._at_start[number].finished for number in phase.sources]
        self._walk_the_phase()

    def _find_rests(self, earlier: Sequence["PhaseRows"], firsts: Ints, shards: Shards) -> _Rests:
        packing, sources, sizes, emptied = self._phase.packing, [], [], []
        stretches = [_Stretches(*np.empty((3, 0), np.int64))]
        for source, number in enumerate(self.sources):
            if self._at_start[number].under_way is None:
                continue
            last = next(phase for phase in reversed(earlier) if number in phase.sources)
            rest = last.unserved(number)
            if packing.overlong == "drop" and rest.lengths.min() > packing.max_length:
                emptied.append((source, plan_rows(rest.lengths, packing).ledger))
                continue
            sources.append(source)
            stretches.append(rest)
            ends = np.searchsorted(rest.documents, firsts[number] + np.cumsum(shards[number]))
            sizes.append(np.diff(ends, prepend=0).tolist())
        documents, starts, lengths = map(np.concatenate, zip(*stretches))
        return _Rests(sources, sizes, documents, starts, lengths, emptied)

    def _plan_rests(self, rests: _Rests) -> None:
        """MIX-12: pack again what each pass that is under way has not served."""
        packing = self._phase.packing
        for source, ledger in rests.emptied:
            number = self.sources[source]
            self._at_start[number] = (
                self._at_start[number].with_rest(ledger).after(0, self.plans.ledgers[source])
            )
        self._rests = self.plans  # With no rest, nothing reads it.
        if not rests.sources:
            return
        parts = np.split(rests.lengths, np.cumsum([sum(sizes) for sizes in rests.shards])[:-1])
        lengths = dict(zip(map(str, rests.sources), parts))
        plans = self._cache.record(SourcePlans, lambda: plan_sources(lengths, rests.shards, packing))
        self._rests = SourceRows(plans, packing.max_length)
        self._rest_documents, self._rest_starts = rests.documents, rests.starts
        self._passes[rests.sources, _REST] = range(len(rests.sources))
        self._passes[rests.sources, _REST_ROWS] = self._rests.rows
        for source, ledger in zip(rests.sources, self._rests.ledgers):
            number = self.sources[source]
            self._at_start[number] = self._at_start[number].with_rest(ledger)

    def unserved(self, number: int) -> _Stretches:
        """What a source's pass has not served when this phase ends, in the order of the documents."""
        source = self.sources.index(number)
        turn, (rest_rows, rows) = self._bookmarks[-1, 0, source], self._passes[source, [_REST_ROWS, _ROWS]]
        turns = np.arange(turn, rest_rows if turn < rest_rows else turn + (rest_rows - turn) % rows)
        pieces = self._take(np.full(len(turns), source), turns)
        order = np.lexsort((pieces.starts, pieces.documents))
        documents, starts, lengths = pieces.documents[order], pieces.starts[order], pieces.lengths[order]
        if self._phase.packing.truncates:
            whole = self.plans.lengths[documents - self._shifts[source]]
            return _Stretches(documents, np.zeros_like(starts), whole.astype(np.int64))
        touches = (documents[1:] == documents[:-1]) & (starts[1:] == (starts + lengths)[:-1])
        begins = np.flatnonzero(np.append(True, ~touches))
        return _Stretches(documents[begins], starts[begins], np.add.reduceat(lengths, begins))

    def _walk_the_phase(self) -> None:
        """Check the bound, and leave a bookmark at every `_interval` steps and at the end."""
        sources, self._most_rows = len(self._passes), int(self._stages[2].max())
        self._interval = max(
            -(-_ROWS_BETWEEN_BOOKMARKS // self._most_rows), -(-len(self.steps) * sources // _BOOKMARKS)
        )

        def leave_bookmarks() -> Ints:
            firsts = self.steps[:: self._interval]
            bookmarks = np.zeros((len(firsts) + 1, 3, sources), np.int64)
            for bookmark, first in enumerate(firsts):
                end = min(first + self._interval, self.steps.stop)
                bookmarks[bookmark + 1] = self._walk(bookmarks[bookmark], first, end).state
            return bookmarks

        self._bookmarks = self._cache.under(self._interval).value("bookmarks", leave_bookmarks)
        self._latest = _Position(self.steps.start, self._bookmarks[0], np.empty((2, 0), np.int64))

    def _walk(self, state: Ints, first: int, end: int) -> _Position:
        max_length, sources = self._phase.packing.max_length, len(self._passes)
        state, served = state.copy(), np.empty((2, self._most_rows), np.int64)
        ahead = min(_MOST_READ_AHEAD, 1 + (end - first) * self._most_rows // (4 * sources))
        work = (
            np.zeros((3, sources), np.int64),
            np.empty((sources, ahead), np.int64),
            np.empty(ahead, np.uint64),
            np.empty(ahead, np.int64),
        )
        step, source = mix(
            (first, end),
            (max_length, weight_unit(max_length)),
            self._stages,
            self._passes,
            self.plans.sizes,
            self._rests.sizes,
            (self._keys[0], self._shards_key),
            state,
            work,
            (np.zeros((sources, 2), np.int64), np.empty(self._shards_in_a_window, np.int64)),
            served,
        )
        if step >= 0:
            raise mixing.out_of_bounds(self._names[self.sources[source]], step + 1, max_length)
        return _Position(end, state, served)

    def _after(self, steps: int) -> _Position:
        """Walk there from the last step that was served, or from a bookmark if that is nearer."""
        latest, bookmark = self._latest, max(0, steps - self.steps.start - 1) // self._interval
        marked = self.steps.start + bookmark * self._interval
        if latest.steps == steps:
            return latest
        if marked <= latest.steps < steps:
            return self._walk(latest.state, latest.steps, steps)
        return self._walk(self._bookmarks[bookmark], marked, steps)

    def rows_at(self, step: int, places: slice) -> Rows:
        """The rows at some places of a step of the run."""
        self._latest = position = self._after(step + 1)
        sources, turns = position.served[:, places]
        return self._take(sources, turns)

    def _take(self, sources: Ints, turns: Ints) -> Rows:
        """The row that each source serves at each turn."""
        rows, trades = np.empty(len(turns), np.int64), np.empty(len(turns), np.uint64)
        find_rows((sources, turns), self._passes, self._keys, rows, trades)
        if self._window is not None:
            rows = self._rows_in_windows(sources, turns, self._window)
        if self._rests is self.plans:
            return self._of_whole_passes(sources, rows, trades)
        in_rest = turns < self._passes[sources, _REST_ROWS]
        of_rests = self._rests.take(self._passes[sources[in_rest], _REST], rows[in_rest], trades[in_rest])
        of_rests.starts += self._rest_starts[of_rests.documents]
        of_rests.documents = self._rest_documents[of_rests.documents]
        others = self._of_whole_passes(sources[~in_rest], rows[~in_rest], trades[~in_rest])
        places = np.where(in_rest, np.cumsum(in_rest), len(of_rests) + np.cumsum(~in_rest)) - 1
        return take_rows(join_rows([of_rests, others]), places)

    def _rows_in_windows(self, sources: Ints, turns: Ints, window: int) -> Ints:
        """STEP-14."""
        rows = np.empty_like(turns)
        for source in np.unique(sources).tolist():
            number, first_pass, rest_rows, count, rest = self._passes[source].tolist()
            own = np.flatnonzero(sources == source)
            further, places = np.divmod(turns[own] - rest_rows, count)
            in_rest = turns[own] < rest_rows
            finished, places = (
                np.where(in_rest, 0, further + (rest_rows > 0)),
                np.where(in_rest, turns[own], places),
            )
            for done in np.unique(finished).tolist():
                counts = (
                    self._rests.shard_rows(rest) if rest_rows and not done else self.plans.shard_rows(source)
                )
                keys = (
                    hash_words(self._seed, purpose, first_pass + done, number)
                    for purpose in (SHARDS, SOURCE_ROWS)
                )
                rows[own[finished == done]] = shuffled_in_windows(
                    places[finished == done], counts, window, *keys
                )
        return rows

    def _of_whole_passes(self, sources: Ints, rows: Ints, trades: Array) -> Rows:
        taken = self.plans.take(sources, rows, trades)
        if self._shifts[-1]:  # They only rise.
            taken.documents += self._shifts[sources].repeat(np.diff(taken.offsets))
        return taken

    def most_pieces(self) -> int:
        both = {self.plans, self._rests}
        return self._cache.value("most pieces", lambda: max(plans.most_pieces() for plans in both))

    def too_long(self) -> Ints:
        """The documents of its sources that are longer than its rows."""
        documents = np.flatnonzero(self.plans.lengths > self._phase.packing.max_length)
        sources = np.searchsorted(self._own_firsts, documents, side="right") - 1
        numbered: Ints = documents + self._shifts[sources]
        return numbered

    def progress(self, steps: int) -> list[Progress]:
        """How far each of the run's sources has been read, after this many steps of the run."""
        _, tokens, _ = self._bookmarks[-1] if steps == self.steps.stop else self._after(steps).state
        progress = list(self._at_start)
        for number, served, whole in zip(self.sources, tokens.tolist(), self.plans.ledgers):
            progress[number] = progress[number].after(served, whole)
        return progress
