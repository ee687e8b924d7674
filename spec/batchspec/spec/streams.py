"""What the stream samplers of every back end share: their options, and the record of a step."""

from typing import Generic, NamedTuple, TypeVar

from batchspec.spec.options.checks import check_integer
from batchspec.spec.options.packing import Overlong, PackedOptions, TruncationMode, named_cut
from batchspec.spec.results import Ledger
from batchspec.spec.sampler import Sharded
from batchspec.spec.strategies import StrategyName

WINDOW = 1000
"""The documents of a stream that are packed together, by default."""

StepRows = TypeVar("StepRows")


class StreamStep(NamedTuple, Generic[StepRows]):
    """One step of a stream.

    Attributes:
        rows: This rank's rows. Documents are numbered from the start of the stream.
        ledger: The counts of the epoch so far, on all ranks together. Rows that wait for a later step are in none.
        is_last: Whether the epoch ends with it.
    """

    rows: StepRows
    ledger: Ledger
    is_last: bool


class WindowSampler(Sharded):
    """The base of the samplers of a stream (STEP-11)."""

    def __init__(
        self,
        max_length: int,
        rows_per_step: int,
        *,
        window: int = WINDOW,
        strategy: StrategyName | None = None,
        truncation_mode: TruncationMode | None = None,
        overlong: Overlong | None = None,
        segment_multiple: int | None = None,
        drop_last: bool = False,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
        micro_batches: int = 1,
    ) -> None:
        self.window = check_integer("window", window, "PACK-11")
        self._named_cut = named_cut(strategy, truncation_mode, overlong)
        self.options = PackedOptions(
            max_length=max_length,
            rows_per_step=rows_per_step,
            window=window,
            segment_multiple=segment_multiple,
            drop_last=drop_last,
            seed=seed,
            **self._named_cut,
        )
        super().__init__(rank, world_size, micro_batches)
        self._check_rows_per_step(self.options.rows_per_step)
        self.max_length = self.options.max_length
