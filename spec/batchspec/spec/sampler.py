"""What the samplers of every back end share: ranks, iteration, and the stored state."""

import math
import reprlib
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from types import SimpleNamespace
from typing import Any, Generic, NamedTuple, TypeVar

from batchspec.spec import mixing, states
from batchspec.spec.errors import OptionError, StateError
from batchspec.spec.options.checks import as_integer, as_python, check_integer
from batchspec.spec.options.decomposition import DDOptions
from batchspec.spec.options.mixing import MixedOptions, StepShape
from batchspec.spec.options.packing import PackedOptions
from batchspec.spec.results import Ledger
from batchspec.spec.shapes import JsonObject
from batchspec.spec.states import STATE_FORMAT, SourceIdentity

# The purposes of RAND-1.
SCHEDULE, PIECES, ROWS, DOCUMENTS = 1, 2, 3, 4
SOURCE_ROWS, SOURCE_DOCUMENTS, SOURCE_PIECES, STEP_ROWS = 5, 6, 7, 8
WINDOW_ROWS, SHARDS = 9, 10

Share = TypeVar("Share")
Options = TypeVar("Options", PackedOptions, DDOptions, MixedOptions)


class SavedPosition(NamedTuple):
    """Where a state stands: in which epoch, before which of its steps, and after how many of that step's batches."""

    epoch: int
    next_step: int
    micro_batch: int


def read_skip(skip: object) -> tuple[int, ...]:
    """STEP-12: the numbers of the steps that are left out, in rising order."""
    steps = as_python(skip)
    if isinstance(steps, str | Mapping) or not isinstance(steps, Iterable):
        raise OptionError(
            f"skip={reprlib.repr(skip)} is not allowed. Use a list of steps, such as [7, 8].", "STEP-12"
        )
    return tuple(sorted({check_integer("a step in skip", step, "STEP-12", low=0) for step in steps}))


def steps_spanned(served: int, skip: Sequence[int]) -> int:
    """STEP-12: how many steps lie behind, skipped ones included, when this many were served. `skip` rises."""
    for step in skip:
        if step < served:
            served += 1
    return served


def skipped_past_the_end(step: int, steps: int) -> OptionError:
    return OptionError(
        f"skip has step {step}, and the run's steps are 0 to {steps - 1}. Leave that one out.", "STEP-12"
    )


class Sharded:
    """One rank's place among those that share each step (STEP-1)."""

    def __init__(self, rank: int, world_size: int, micro_batches: int) -> None:
        self.world_size = check_integer("world_size", world_size, "STEP-1")
        self.rank = check_integer("rank", rank, "STEP-1", low=0, high=self.world_size - 1)
        self.micro_batches = check_integer("micro_batches", micro_batches, "STEP-1")

    def _check_rows_per_step(self, rows: int) -> None:
        parts = self.world_size * self.micro_batches
        self._check_rows(rows, "a step", f"a rows_per_step of {rows + -rows % parts}")

    def _check_rows(self, rows: int, what: str, fix: str) -> None:
        if rows % (self.world_size * self.micro_batches):
            raise OptionError(
                f"{what} has {rows} rows, which do not divide over world_size={self.world_size} and "
                f"micro_batches={self.micro_batches}. Make their product divide {rows}. A new run may instead use "
                f"{fix}, but a saved state keeps its size of step.",
                "STEP-1",
            )


class Sampler(Sharded, ABC, Generic[Share, Options]):
    """The base of the samplers.

    Attributes:
        num_steps: The steps of an epoch, skipped ones included. It is the same for all epochs and ranks.
        epoch: The current epoch.
        skip: The steps that are left out, counted from 0 and on through the epochs.
    """

    num_steps: int

    def __init__(
        self, options: Options, rank: int, world_size: int, micro_batches: int, skip: Iterable[int]
    ) -> None:
        super().__init__(rank, world_size, micro_batches)
        self._options: Options = options
        self.skip = read_skip(skip)
        if self.skip and isinstance(options, PackedOptions) and options.evaluation:
            raise OptionError("evaluation serves every row, so it takes no skip. Leave one out.", "STEP-7")
        self.epoch = 0
        self._position = 0  # The batches of this epoch that were yielded or passed over.
        self._resuming = False
        self._asked_epoch: int | None = None  # The epoch that set_epoch chose, if a state was loaded over it.
        self._under_lightning: bool | None = None  # Known once an epoch is set.

    @abstractmethod
    def _share(self, step: int, part: int, parts: int) -> Share:
        """One of equal, adjacent parts of a global step's rows."""

    @abstractmethod
    def _length_bytes(self) -> Iterator[bytes]:
        """The documents' lengths as little-endian int64."""

    @property
    @abstractmethod
    def ledger(self) -> Ledger:
        """Where the tokens go in the current epoch, on all ranks together."""

    @property
    def max_length(self) -> int:
        """The most tokens in a row."""
        return self._options.max_length

    @property
    def serves_trees(self) -> bool:
        """Whether its rows share prefixes, so that a collator makes batches of trees."""
        return False

    @property
    def sampler(self) -> SimpleNamespace:
        """Where Lightning looks for the ``set_epoch`` of a batch sampler."""
        return SimpleNamespace(set_epoch=self._set_epoch_from_lightning)

    def _set_epoch_from_lightning(self, epoch: int) -> None:
        # accelerate comes here too, but only after it has called set_epoch.
        if self._under_lightning is None:
            self._under_lightning = True
            # Workers may have begun this pass. In another order, it would repeat some rows and lose others.
            if self._position:
                return
        self.set_epoch(epoch)

    def _check_tokens_per_step(self, tokens: int, longest: int) -> None:
        """`longest` is the longest length that has a step, and so the fewest rows."""
        multiple = math.lcm(longest * self.world_size * self.micro_batches, self.max_length)
        fix = f"a tokens_per_step that is a multiple of {multiple}"
        self._check_rows(tokens // longest, f"a step of length {longest}", fix)

    def _check_steps_done(self, steps: int | None) -> int:
        if steps is None:
            return self.num_steps
        return check_integer("steps", steps, "MIX-9", low=0, high=self.num_steps)

    def _skipped_in(self, epoch: int) -> list[int]:
        """The skipped steps of an epoch, counted from its start."""
        first = epoch * self.num_steps
        within = self.skip[bisect_left(self.skip, first) : bisect_left(self.skip, first + self.num_steps)]
        return [step - first for step in within]

    def steps_from(self, epoch: int, first: int) -> Iterator[int]:
        """The steps that an epoch serves, from its step `first` on."""
        skipped = set(self._skipped_in(epoch))
        return (step for step in range(first, self.num_steps) if step not in skipped)

    def count_steps(self, epoch: int, first: int = 0) -> int:
        """How many steps an epoch serves, from its step `first` on."""
        offset, end = epoch * self.num_steps + first, (epoch + 1) * self.num_steps
        return end - offset - (bisect_left(self.skip, end) - bisect_left(self.skip, offset))

    def _places_in(self, step: int) -> int:
        """The tokens and the padding of a global step."""
        if isinstance(self._options, DDOptions):
            return self._options.tokens_per_step
        return self._options.rows_per_step * self.max_length

    def _less_skipped(self, ledger: Ledger, count_tokens: Callable[[Share], int]) -> Ledger:
        """STEP-12: the current epoch's ledger, from the one that it would have with no step skipped."""
        steps = self._skipped_in(self.epoch)
        tokens = sum(count_tokens(self._share(step, 0, 1)) for step in steps)
        return replace(
            ledger,
            tokens_out=ledger.tokens_out - tokens,
            padding=ledger.padding - (sum(map(self._places_in, steps)) - tokens),
            dropped={**ledger.dropped, "skipped": tokens},
        )

    def step(self, k: int) -> Share:
        """This rank's rows at step `k` of the current epoch. It does not move the position.

        A step keeps its number whatever is skipped before it. A skipped step is refused.
        """
        k = check_integer("step", k, "STEP-1", low=0, high=self.num_steps - 1)
        if self.skip and self.count_steps(self.epoch, k) == self.count_steps(self.epoch, k + 1):
            raise OptionError(
                f"step {self.epoch * self.num_steps + k} is skipped. Loop over the sampler, which passes over it.",
                "STEP-12",
            )
        return self._share(k, self._checked_rank(), self.world_size)

    def _checked_rank(self) -> int:
        """The rank is an attribute that a caller can set, and a part outside the step would be outside the data."""
        return check_integer("rank", self.rank, "STEP-1", low=0, high=self.world_size - 1)

    def __len__(self) -> int:
        """The batches of the current epoch: the steps that it serves, times the micro-batches."""
        return self.count_steps(self.epoch) * self.micro_batches

    def __iter__(self) -> Iterator[Share]:
        """The epoch's batches: from a position that was just loaded, and otherwise from the start."""
        if not self._resuming:
            self._position = 0
            if self._asked_epoch is not None:
                self.set_epoch(self._asked_epoch)
        return self._batches()

    def _batches(self) -> Iterator[Share]:
        # A DataLoader makes iterators that it never starts, so a loaded position is spent only here.
        first, self._resuming = self._position if self._resuming else 0, False
        first_step, done = divmod(first, self.micro_batches)
        self.check_ranks_from(first_step)
        for step in self.steps_from(self.epoch, first_step):
            for micro_batch in range(done if step == first_step else 0, self.micro_batches):
                self._position = step * self.micro_batches + micro_batch + 1
                part = self._checked_rank() * self.micro_batches + micro_batch
                yield self._share(step, part, self.world_size * self.micro_batches)

    def check_ranks_from(self, step: int) -> None:
        """Refuse to go on from this step, if a later one does not divide among the ranks (MIX-12)."""

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch. For the current epoch, the position stays."""
        epoch = check_integer("epoch", epoch, "STEP-2", low=0)
        self._asked_epoch, self._under_lightning = None, bool(self._under_lightning)
        if epoch != self.epoch:
            self.epoch, self._position, self._resuming = epoch, 0, False

    @cached_property
    def identities(self) -> list[SourceIdentity]:
        """What tells each of its sources from another."""
        sources = getattr(self._options, "sources", ())
        if not sources:
            return [SourceIdentity(mixing.ONLY_SOURCE, None, states.digest_of(self._length_bytes()))]
        digests = states.digests_in_turn(self._length_bytes(), [8 * source.documents for source in sources])
        return [
            SourceIdentity(source.name, source.documents, digest) for source, digest in zip(sources, digests)
        ]

    def plan_dict(self) -> JsonObject:
        """All that decides the run, as JSON values. A state holds only the part that its past depended on."""
        return states.describe(self._options, self.identities, self.skip, None)

    def state_dict(self, next_step: int | None = None) -> JsonObject:
        """The position, and what the steps before it depended on, as JSON values.

        Args:
            next_step: The steps of this epoch that training has consumed. A plain DataLoader with workers
                reads ahead of training, so pass it there. By default, what iteration has yielded.
        """
        if next_step is not None:
            served = check_integer("next_step", next_step, "STEP-3", low=0, high=self.count_steps(self.epoch))
            return self.state_at(
                SavedPosition(self.epoch, steps_spanned(served, self._skipped_in(self.epoch)), 0)
            )
        position = SavedPosition(self.epoch, *divmod(self._position, self.micro_batches))
        if self._under_lightning and not self.count_steps(self.epoch, position.next_step):
            # When Lightning resumes, its workers fetch the next epoch's first batches before it sets that epoch.
            position = SavedPosition(self.epoch + 1, 0, 0)
        return self.state_at(position)

    def _steps_begun(self, position: SavedPosition) -> int:
        return position.epoch * self.num_steps + position.next_step + (position.micro_batch > 0)

    def state_at(self, position: SavedPosition) -> JsonObject:
        """The state of any position. It does not move the sampler."""
        state = {"format": STATE_FORMAT, "epoch": position.epoch, "next_step": position.next_step}
        past = states.describe(self._options, self.identities, self.skip, self._steps_begun(position))
        if position.micro_batch:
            past["within_step"] = [position.micro_batch, self.micro_batches, self.world_size]
        return state | past

    def position_of(self, state: Mapping[str, Any]) -> SavedPosition:
        """Where a state stands, if this sampler has the same past. It does not move the sampler."""
        states.check_format(state)
        epoch, step = as_integer(state.get("epoch")), as_integer(state.get("next_step"))
        within = state.get("within_step")
        if epoch is None or step is None or not (0 <= epoch < 2**63 and step >= 0):
            raise _damaged_position()
        if within is not None and within not in (
            [done, self.micro_batches, self.world_size] for done in range(1, self.micro_batches)
        ):
            raise StateError(
                "the state was saved in the middle of a step, so it needs the same world_size and micro_batches. "
                "Use those, or a state from between two steps.",
                "STEP-3",
            )
        position = SavedPosition(epoch, step, within[0] if within else 0)
        begun = self._steps_begun(position)
        if state["format"] == STATE_FORMAT:
            states.check_past(state, self._options, self.identities, self.skip, begun)
        elif state.get("fingerprint") != states.fingerprint(self._options, self._length_bytes()):
            raise states.other_run_of_format_1()
        elif self.skip and self.skip[0] < begun:
            raise states.step_was_served(self.skip[0])
        if step + (within is not None) > self.num_steps:
            raise _damaged_position()
        return position

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration go on from a saved position.

        The sampler must be one that would have served the same steps so far. What comes later may differ.
        """
        epoch, step, micro_batch = self.position_of(state)
        # StatefulDataLoader loads late, after set_epoch. The end of one epoch is the start of the next.
        if not self.count_steps(epoch, step) and self.epoch == epoch + 1:
            epoch, step = self.epoch, 0
        # Its snapshot may also be from a few steps before that end. It replays those, and then iterates anew.
        not_begun = self._position == 0 and not self._resuming
        self._asked_epoch = self.epoch if not_begun and self.epoch == epoch + 1 else None
        self.epoch, self._resuming = epoch, True
        self._position = step * self.micro_batches + micro_batch


def _damaged_position() -> StateError:
    return StateError("the state's epoch or next_step is damaged. Load an earlier checkpoint.", "STEP-3")


class SingleRunSampler(Sampler[Share, MixedOptions]):
    """The base of the mixed samplers, whose one epoch is the whole run (MIX-8). `options` has its stages."""

    def __init__(
        self, options: MixedOptions, rank: int, world_size: int, micro_batches: int, skip: Iterable[int]
    ) -> None:
        super().__init__(options, rank, world_size, micro_batches, skip)
        self.num_steps = options.steps
        self._under_lightning = False  # Its end is not the start of another epoch.
        self._shapes = options.shapes()
        self._check_rows_per_step(self._shapes[-1].rows_per_step)
        if self.skip and self.skip[-1] >= self.num_steps:
            raise skipped_past_the_end(self.skip[-1], self.num_steps)

    @property
    def stages(self) -> list[tuple[int, dict[str, float]]]:
        """Each stage's first step, and every source's share in it. A stage's shares add up to 1."""
        return self._options.shares()

    @property
    def shapes(self) -> list[StepShape]:
        """``(first_step, rows_per_step, max_length)``, at the start and wherever a stage changes the last two."""
        return list(self._shapes)

    @property
    def max_length(self) -> int:
        """The most tokens in a row, in any stage."""
        return max(shape.max_length for shape in self._shapes)

    def shape_at(self, step: int) -> StepShape:
        """The one of `shapes` that holds at a step."""
        return self._shapes[bisect_left(self._shapes, step + 1, key=lambda shape: shape.first_step) - 1]

    def _places_in(self, step: int) -> int:
        shape = self.shape_at(step)
        return shape.rows_per_step * shape.max_length

    def _check_shape(self, shape: StepShape) -> None:
        parts = self.world_size * self.micro_batches
        fix = f"a rows_per_step of {shape.rows_per_step + -shape.rows_per_step % parts}"
        self._check_rows(shape.rows_per_step, f"a step of the stage at step {shape.first_step}", fix)

    def check_ranks_from(self, step: int) -> None:
        """Refuse to go on from this step, if a later one does not divide among the ranks (MIX-12)."""
        for shape in self._shapes[self._shapes.index(self.shape_at(step)) :]:
            self._check_shape(shape)

    def step(self, k: int) -> Share:
        """This rank's rows at step `k` of the run. It does not move the position.

        A step keeps its number whatever is skipped before it. A skipped step is refused.
        """
        if len(self._shapes) > 1:
            self._check_shape(
                self.shape_at(check_integer("step", k, "STEP-1", low=0, high=self.num_steps - 1))
            )
        return super().step(k)

    def set_epoch(self, epoch: int) -> None:
        """Accept epoch 0, which changes nothing. Any other would repeat data uncounted, and is refused."""
        if check_integer("epoch", epoch, "STEP-2", low=0) != 0:
            raise mixing.one_epoch(epoch)

    def position_of(self, state: Mapping[str, Any]) -> SavedPosition:
        """Where a state stands, if this sampler has the same past. It does not move the sampler."""
        states.check_format(state)
        if state.get("sampler", "MixedSampler") == "MixedSampler":
            if state.get("epoch") != 0:
                raise mixing.damaged_epoch()
            next_step = as_integer(state.get("next_step"))
            if next_step is not None and next_step > self.num_steps:
                raise mixing.past_the_end(next_step, self.num_steps)
        return super().position_of(state)
