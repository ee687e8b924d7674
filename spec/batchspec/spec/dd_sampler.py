"""The constructor and the counts of a DD sampler. Each back end supplies the buckets and the steps."""

import math
from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import replace

from batchspec.spec.decomposition import Curriculum, DDOptions, Mixture
from batchspec.spec.results import Ledger
from batchspec.spec.sampling import Sampler, Step


class DDSamplerBase(Sampler[Step]):
    """The base of the DD samplers."""

    def __init__(
        self,
        lengths: Iterable[int],
        tokens_per_step: int,
        *,
        min_length: int = 256,
        max_length: int = 8192,
        mixture: Mixture = None,
        token_budget: int | None = None,
        curriculum: Curriculum = "grow_p2",
        scale_odds: bool = False,
        cycles: int = 1,
        next_token: bool = False,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
        micro_batches: int = 1,
    ) -> None:
        super().__init__(rank, world_size, micro_batches)
        self._options: DDOptions = DDOptions(
            tokens_per_step=tokens_per_step,
            min_length=min_length,
            max_length=max_length,
            mixture=mixture,
            token_budget=token_budget,
            curriculum=curriculum,
            scale_odds=scale_odds,
            cycles=cycles,
            next_token=next_token,
            seed=seed,
        )
        options, parts = self._options, self.world_size * self.micro_batches
        self._available = [
            pieces * length for pieces, length in zip(self._count_pieces(lengths), options.buckets)
        ]
        self._taken = options.tokens_to_take(self._available)
        self._bucket_steps = [tokens // options.tokens_per_step for tokens in self._taken]
        self._odds = options.odds(self._bucket_steps)
        self.num_steps = sum(self._bucket_steps)
        longest = max(self.mixture)
        fix = f"Use a tokens_per_step that is a multiple of {math.lcm(longest * parts, options.max_length)}."
        self._check_rows(options.tokens_per_step // longest, f"a step of length {longest}", fix)

    @abstractmethod
    def _count_pieces(self, lengths: Iterable[int]) -> list[int]:
        """Keep the lengths, and return each bucket's number of pieces."""

    @abstractmethod
    def _decomposition_ledger(self) -> Ledger:
        """The ledger that ``decompose`` would give."""

    @property
    def mixture(self) -> dict[int, int]:
        """The tokens that an epoch serves, by length. Lengths with no step are absent."""
        served = zip(self._options.buckets, self._bucket_steps)
        return {length: steps * self._options.tokens_per_step for length, steps in served if steps}

    @property
    def batch_shapes(self) -> list[tuple[int, int]]:
        """Every ``(rows, length)`` that iteration yields, to warm up or compile a model with."""
        tokens = self._options.tokens_per_step // (self.world_size * self.micro_batches)
        return [(tokens // length, length) for length in self.mixture]

    @property
    def cycle_boundaries(self) -> list[int]:
        """The first step of each cycle, and then `num_steps`."""
        cycles = self._options.cycles
        return [sum(cycle * steps // cycles for steps in self._bucket_steps) for cycle in range(cycles + 1)]

    @property
    def ledger(self) -> Ledger:
        """Where the tokens go in one epoch, on all ranks together. It counts documents as ``decompose`` does."""
        ledger, served = self._decomposition_ledger(), self.num_steps * self._options.tokens_per_step
        unserved = {
            "unselected": sum(self._available) - sum(self._taken),
            "leftover": sum(self._taken) - served,
        }
        return replace(ledger, tokens_out=served, dropped={**ledger.dropped, **unserved})
