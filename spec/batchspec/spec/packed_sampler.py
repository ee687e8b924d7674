"""The constructor and the counts of a sampler of packed rows. Each back end supplies the plan and the steps."""

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, replace

from batchspec.spec.errors import OptionError
from batchspec.spec.options import PackingOptions, check_flag, check_integer
from batchspec.spec.results import Ledger, Plan
from batchspec.spec.sampling import Sampler, Step


@dataclass(kw_only=True)
class PackedOptions(PackingOptions):
    """The checked options that decide the global steps. The defaults are frozen: see STEP-4."""

    rows_per_step: int
    evaluation: bool = False
    balanced: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.rows_per_step = check_integer("rows_per_step", self.rows_per_step, "STEP-5")
        check_flag("evaluation", self.evaluation, "STEP-7")
        check_flag("balanced", self.balanced, "STEP-8")
        self.seed = check_integer("seed", self.seed, "RAND-1", low=0, high=2**64 - 1)


class PackedSamplerBase(Sampler[Step]):
    """The base of the samplers of packed rows."""

    def __init__(
        self,
        lengths: Iterable[int],
        max_length: int,
        rows_per_step: int,
        *,
        strategy: str = "bfd",
        truncation_mode: str = "keep_start",
        segment_multiple: int | None = None,
        images: Iterable[int] | None = None,
        max_images: int | None = None,
        evaluation: bool = False,
        balanced: bool = False,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
        micro_batches: int = 1,
    ) -> None:
        super().__init__(rank, world_size, micro_batches)
        self._options: PackedOptions = PackedOptions(
            max_length=max_length,
            rows_per_step=rows_per_step,
            strategy=strategy,
            truncation_mode=truncation_mode,
            segment_multiple=segment_multiple,
            max_images=max_images,
            evaluation=evaluation,
            balanced=balanced,
            seed=seed,
        )
        size, parts = self._options.rows_per_step, self.world_size * self.micro_batches
        self._check_rows(size, "a step", f"Use a rows_per_step of {-(-size // parts) * parts}.")
        plan = self._make_plan(lengths, images)
        self._planned = plan.ledger
        self.num_steps = -(-len(plan) // size) if evaluation else len(plan) // size
        if self.num_steps == 0:
            fix = (
                f"Use a rows_per_step of at most {len(plan)}"
                if len(plan)
                else "Check that the data has tokens"
            )
            raise OptionError(
                f"the data packs into {len(plan)} rows, too few for a step of {size}. {fix}.", "STEP-5"
            )

    @abstractmethod
    def _make_plan(self, lengths: Iterable[int], images: Iterable[int] | None) -> Plan:
        """Plan the rows, and keep what the steps need."""

    @abstractmethod
    def _leftover_tokens(self) -> int:
        """The tokens in the rows that the current epoch does not serve."""

    @property
    def ledger(self) -> Ledger:
        """Where the tokens go in the current epoch, on all ranks together. It counts documents as the plan does."""
        options, leftover = self._options, self._leftover_tokens()
        served = self._planned.tokens_out - leftover
        padding = self.num_steps * options.rows_per_step * options.max_length - served
        return replace(
            self._planned,
            tokens_out=served,
            padding=padding,
            dropped={**self._planned.dropped, "leftover": leftover},
        )
