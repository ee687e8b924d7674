"""The steps of a mixture that have one ``max_length`` (MIX-12)."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from batchspec.fast.core.lengths import offsets_of
from batchspec.fast.core.randomness import hash_words
from batchspec.fast.core.rows import Rows, join_rows, take_rows
from batchspec.fast.kernels import Array, Ints
from batchspec.fast.kernels.mixing import find_rows, mix
from batchspec.fast.planning.packing import plan_rows
from batchspec.fast.sampling.passes import Progress
from batchspec.fast.sampling.source_rows import SourceRows
from batchspec.spec import mixing
from batchspec.spec.options.mixing import MixedOptions, Phase, weight_unit
from batchspec.spec.sampler import SOURCE_DOCUMENTS, SOURCE_ROWS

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


def _row_sizes(plans: SourceRows) -> tuple[Ints, Ints, Array]:
    return plans.streamed_rows, plans.first_stored, plans.row_tokens


class PhaseRows:
    """The rows of one phase. It is walked once when it is made, and any step is then a short walk from a bookmark.

    Here a *source* is a place in the phase's own list of sources, and a *number* is a place in the run's.

    Args:
        phase: Its stages and sources.
        plans: The plans of those sources, at its length.
        firsts: By number, each source's first document in the run, and then the number of documents.
        earlier: The phases before it.
        options: The run's options.
    """

    def __init__(
        self,
        phase: Phase,
        plans: SourceRows,
        firsts: Ints,
        earlier: Sequence["PhaseRows"],
        options: MixedOptions,
    ) -> None:
        self.steps, self.plans, self._phase, self._names = phase.steps, plans, phase, options.names
        self.sources = phase.sources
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
        self._plan_rests(earlier)
        self._passes[:, _NUMBER], self._passes[:, _ROWS] = phase.sources, plans.rows
        self._passes[:, _FIRST_PASS] = [self._at_start[number].finished for number in phase.sources]
        self._walk_the_phase()

    def _plan_rests(self, earlier: Sequence["PhaseRows"]) -> None:
        """MIX-12: pack again what each pass that is under way has not served."""
        packing, rests = self._phase.packing, {}
        for source, number in enumerate(self.sources):
            if self._at_start[number].under_way is None:
                continue
            last = next(phase for phase in reversed(earlier) if number in phase.sources)
            rest = last.unserved(number)
            if packing.overlong == "drop" and rest.lengths.min() > packing.max_length:
                emptied = self._at_start[number].with_rest(plan_rows(rest.lengths, packing).ledger)
                self._at_start[number] = emptied.after(0, self.plans.ledgers[source])
            else:
                rests[source] = rest
        self._rests = self.plans  # With no rest, nothing reads it.
        if not rests:
            return
        self._rests = SourceRows({str(source): rest.lengths for source, rest in rests.items()}, packing)
        self._rest_documents = np.concatenate([rest.documents for rest in rests.values()])
        self._rest_starts = np.concatenate([rest.starts for rest in rests.values()])
        self._passes[list(rests), _REST] = range(len(rests))
        self._passes[list(rests), _REST_ROWS] = self._rests.rows
        for source, ledger in zip(rests, self._rests.ledgers):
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
        firsts = self.steps[:: self._interval]
        self._bookmarks = np.zeros((len(firsts) + 1, 3, sources), np.int64)
        for bookmark, first in enumerate(firsts):
            end = min(first + self._interval, self.steps.stop)
            self._latest = self._walk(self._bookmarks[bookmark], first, end)
            self._bookmarks[bookmark + 1] = self._latest.state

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
            _row_sizes(self.plans),
            _row_sizes(self._rests),
            self._keys[0],
            state,
            work,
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
        if self._rests is self.plans:
            return self._of_whole_passes(sources, rows, trades)
        in_rest = turns < self._passes[sources, _REST_ROWS]
        of_rests = self._rests.take(self._passes[sources[in_rest], _REST], rows[in_rest], trades[in_rest])
        of_rests.starts += self._rest_starts[of_rests.documents]
        of_rests.documents = self._rest_documents[of_rests.documents]
        others = self._of_whole_passes(sources[~in_rest], rows[~in_rest], trades[~in_rest])
        places = np.where(in_rest, np.cumsum(in_rest), len(of_rests) + np.cumsum(~in_rest)) - 1
        return take_rows(join_rows([of_rests, others]), places)

    def _of_whole_passes(self, sources: Ints, rows: Ints, trades: Array) -> Rows:
        taken = self.plans.take(sources, rows, trades)
        if self._shifts[-1]:  # They only rise.
            taken.documents += self._shifts[sources].repeat(np.diff(taken.offsets))
        return taken

    def most_pieces(self) -> int:
        return max(plans.most_pieces() for plans in {self.plans, self._rests})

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
