"""What the samplers of every back end share: ranks, iteration, and the stored state."""

import hashlib
import json
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields
from functools import cached_property
from types import SimpleNamespace
from typing import Any, Generic, TypeVar

from batchspec.spec import mixing
from batchspec.spec.errors import OptionError, StateError
from batchspec.spec.options.checks import as_integer, check_integer
from batchspec.spec.options.decomposition import DDOptions
from batchspec.spec.options.mixing import MixedOptions
from batchspec.spec.options.packing import PackedOptions
from batchspec.spec.results import Ledger
from batchspec.spec.shapes import JsonObject

STATE_FORMAT = 1

# The purposes of RAND-1.
SCHEDULE, PIECES, ROWS, DOCUMENTS = 1, 2, 3, 4
SOURCE_ROWS, SOURCE_DOCUMENTS, SOURCE_PIECES, STEP_ROWS = 5, 6, 7, 8
WINDOW_ROWS = 9

Share = TypeVar("Share")
Options = TypeVar("Options", PackedOptions, DDOptions, MixedOptions)


def fingerprint(options: PackedOptions | DDOptions | MixedOptions, length_bytes: Iterable[bytes]) -> str:
    """STEP-4."""
    deciding = [field for field in fields(options) if field.init and field.compare]
    values = {field: getattr(options, field.name) for field in deciding}
    changed = {field.name: value for field, value in values.items() if value != field.default}
    digest = hashlib.sha256(json.dumps(changed, sort_keys=True, separators=(",", ":")).encode())
    for part in length_bytes:
        digest.update(part)
    return digest.hexdigest()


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
        num_steps: The optimizer steps of an epoch. It is the same for all epochs and ranks.
        epoch: The current epoch.
    """

    num_steps: int

    def __init__(self, options: Options, rank: int, world_size: int, micro_batches: int) -> None:
        super().__init__(rank, world_size, micro_batches)
        self._options: Options = options
        self.epoch = 0
        self._position = 0  # The batches of this epoch that were yielded.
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

    def step(self, k: int) -> Share:
        """This rank's rows at optimizer step `k` of the current epoch. It does not move the position."""
        k = check_integer("step", k, "STEP-1", low=0, high=self.num_steps - 1)
        return self._share(k, self._checked_rank(), self.world_size)

    def _checked_rank(self) -> int:
        """The rank is an attribute that a caller can set, and a part outside the step would be outside the data."""
        return check_integer("rank", self.rank, "STEP-1", low=0, high=self.world_size - 1)

    def __len__(self) -> int:
        """The batches of an epoch: `num_steps` times the micro-batches."""
        return self.num_steps * self.micro_batches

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
        for position in range(first, len(self)):
            step, micro_batch = divmod(position, self.micro_batches)
            self._position = position + 1
            part = self._checked_rank() * self.micro_batches + micro_batch
            yield self._share(step, part, self.world_size * self.micro_batches)

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch. For the current epoch, the position stays."""
        epoch = check_integer("epoch", epoch, "STEP-2", low=0)
        self._asked_epoch, self._under_lightning = None, bool(self._under_lightning)
        if epoch != self.epoch:
            self.epoch, self._position, self._resuming = epoch, 0, False

    def state_dict(self, next_step: int | None = None) -> JsonObject:
        """The position, as JSON values.

        Args:
            next_step: The steps of this epoch that training has consumed. A plain DataLoader with workers
                reads ahead of training, so pass it there. By default, what iteration has yielded.
        """
        epoch, micro_batch = self.epoch, 0
        if next_step is None:
            next_step, micro_batch = divmod(self._position, self.micro_batches)
            if self._under_lightning and next_step == self.num_steps:
                # When Lightning resumes, its workers fetch the next epoch's first batches before it sets that epoch.
                epoch, next_step = epoch + 1, 0
        next_step = check_integer("next_step", next_step, "STEP-3", low=0, high=self.num_steps)
        state = {
            "format": STATE_FORMAT,
            "fingerprint": self._fingerprint,
            "epoch": epoch,
            "next_step": next_step,
        }
        if micro_batch:
            state["within_step"] = [micro_batch, self.micro_batches, self.world_size]
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration go on from a saved position."""
        if not isinstance(state, Mapping) or state.get("format") != STATE_FORMAT:
            raise StateError(
                f"this is not a sampler state of format {STATE_FORMAT}. Pass what state_dict returned, "
                "and if a later release wrote it, upgrade batchspec.",
                "STEP-3",
            )
        if state.get("fingerprint") != self._fingerprint:
            raise StateError(
                "the state is from other lengths or options, so its position means nothing here. Build the sampler "
                "as it was: only rank, world_size and micro_batches may change.",
                "STEP-4",
            )
        epoch, step = as_integer(state.get("epoch")), as_integer(state.get("next_step"))
        within = state.get("within_step")
        last = self.num_steps if within is None else self.num_steps - 1
        if epoch is None or step is None or not (0 <= epoch < 2**63 and 0 <= step <= last):
            raise StateError(
                "the state's epoch or next_step is damaged. Load an earlier checkpoint.", "STEP-3"
            )
        if within is not None and within not in (
            [done, self.micro_batches, self.world_size] for done in range(1, self.micro_batches)
        ):
            raise StateError(
                "the state was saved in the middle of a step, so it needs the same world_size and micro_batches. "
                "Use those, or a state from between two steps.",
                "STEP-3",
            )
        # StatefulDataLoader loads late, after set_epoch. The end of one epoch is the start of the next.
        if step == self.num_steps and self.epoch == epoch + 1:
            epoch, step = self.epoch, 0
        # Its snapshot may also be from a few steps before that end. It replays those, and then iterates anew.
        not_begun = self._position == 0 and not self._resuming
        self._asked_epoch = self.epoch if not_begun and self.epoch == epoch + 1 else None
        self.epoch, self._resuming = epoch, True
        self._position = step * self.micro_batches + (within[0] if within else 0)

    @cached_property
    def _fingerprint(self) -> str:
        return fingerprint(self._options, self._length_bytes())


class SingleRunSampler(Sampler[Share, MixedOptions]):
    """The base of the mixed samplers, whose one epoch is the whole run (MIX-8)."""

    def __init__(self, options: MixedOptions, rank: int, world_size: int, micro_batches: int) -> None:
        super().__init__(options, rank, world_size, micro_batches)
        self._check_rows_per_step(options.rows_per_step)
        self.num_steps = options.steps
        self._under_lightning = False  # Its end is not the start of another epoch.

    @property
    def stages(self) -> list[tuple[int, dict[str, float]]]:
        """Each stage's first step, and every source's share in it. A stage's shares add up to 1."""
        return self._options.shares()

    def set_epoch(self, epoch: int) -> None:
        """Accept epoch 0, which changes nothing. Any other would repeat data uncounted, and is refused."""
        if check_integer("epoch", epoch, "STEP-2", low=0) != 0:
            raise mixing.one_epoch(epoch)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration go on from a saved position. The run may have other `steps` than it had."""
        if isinstance(state, Mapping) and state.get("format") == STATE_FORMAT:
            if state.get("fingerprint") != self._fingerprint:
                raise mixing.another_mixture()
            if state.get("epoch") != 0:
                raise mixing.damaged_epoch()
            next_step = as_integer(state.get("next_step"))
            if next_step is not None and next_step > self.num_steps:
                raise mixing.past_the_end(next_step, self.num_steps)
        super().load_state_dict(state)
