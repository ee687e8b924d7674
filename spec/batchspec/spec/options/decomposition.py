"""The options of Dataset Decomposition. Their names are in stored states: see STEP-3."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, get_args

from batchspec.spec import mixing
from batchspec.spec.errors import OptionError
from batchspec.spec.options.checks import MAX_LENGTH_LIMIT, check_choice, check_flag, check_integer
from batchspec.spec.options.mixing import Source, Weights, integer_weights
from batchspec.spec.options.shards import check_shard_window

Mixture = str | Mapping[int, int] | Sequence[int] | None
Curriculum = str | Sequence[int]
Tails = Literal["drop", "pack"]

PRESETS: dict[str, dict[int, int]] = {
    "paper_natural": dict(zip((64, 128, 256, 512, 1024, 2048, 4096, 8192), (3, 6, 10, 17, 21, 17, 13, 9))),
    "paper_equal": {2**exponent: 12 for exponent in range(6, 14)},
    "paper_1k_only": {1024: 96},
    "paper_up_to_2k": {2**exponent: 16 for exponent in range(6, 12)},
    "paper_256_and_up": {2**exponent: 16 for exponent in range(8, 14)},
}
"""Shares of tokens by length, from Table 1 of Pouransari et al., arXiv 2405.13226."""

CURRICULA = ("uniform", "grow_linear", "grow_p2", "grow_p100", "shrink_p100")
TAILS_WORD = 64
"""DD-12: what stands for the bucket of tails in a key, where another has the exponent of its length."""

_DEFAULT_RANGE = 256, 8192


def bucket_lengths(min_length: object, max_length: object) -> list[int]:
    """DD-1: the length of each bucket, shortest first."""
    ends = []
    for name, value in (("min_length", min_length), ("max_length", max_length)):
        ends.append(length := check_integer(name, value, "DD-1", high=MAX_LENGTH_LIMIT))
        if length & (length - 1):
            above = 1 << length.bit_length()
            raise OptionError(f"{name}={length} is not a power of two. Use {above // 2} or {above}.", "DD-1")
    if ends[0] > ends[1]:
        raise OptionError(
            f"min_length={ends[0]} is above max_length={ends[1]}. Use {ends[1]} or less.", "DD-1"
        )
    return [2**exponent for exponent in range(ends[0].bit_length() - 1, ends[1].bit_length())]


def mixture_tokens(mixture: str | Mapping[int, int]) -> dict[int, int]:
    """A preset's shares, or the checked tokens by length."""
    if isinstance(mixture, str):
        return PRESETS[check_choice("mixture", mixture, PRESETS, "DD-6")]
    return {
        check_integer("length", length, "DD-6"): check_integer(f"mixture[{length}]", tokens, "DD-6", low=0)
        for length, tokens in mixture.items()
    }


@dataclass(kw_only=True)
class DDOptions:
    """The checked options that decide a DD sampler's global steps. The defaults are frozen: see STEP-3."""

    tokens_per_step: int
    min_length: int = 256
    max_length: int = 8192
    mixture: Mixture = None
    token_budget: int | None = None
    curriculum: Curriculum = "grow_p2"
    scale_odds: bool = False
    cycles: int = 1
    next_token: bool = False
    tails: str = "drop"
    shard_window: int | None = None
    seed: int = 0
    sources: Sequence[Source] = ()
    weights: Sequence[int] = ()
    fill_in: bool = field(default=False, compare=False)  # These two only let a run go on.
    divide_prompts: bool = field(default=False, compare=False)
    buckets: list[int] = field(init=False)

    def __post_init__(self) -> None:
        if isinstance(self.mixture, str):
            check_choice("mixture", self.mixture, ["equal", *PRESETS], "DD-6")
            if self.mixture in PRESETS:
                self._take_range(min(PRESETS[self.mixture]), max(PRESETS[self.mixture]))
        self.buckets = bucket_lengths(self.min_length, self.max_length)
        self.min_length, self.max_length = self.buckets[0], self.buckets[-1]
        self.tokens_per_step = tokens = check_integer("tokens_per_step", self.tokens_per_step, "DD-4")
        if tokens % self.max_length:
            below = tokens - tokens % self.max_length
            nearest = " or ".join(str(size) for size in (below, below + self.max_length) if size)
            raise OptionError(
                f"tokens_per_step={tokens} is not a multiple of max_length={self.max_length}. Use {nearest}, "
                "or lower max_length.",
                "DD-4",
            )
        if self.token_budget is not None:
            self.token_budget = check_integer("token_budget", self.token_budget, "DD-6")
        if not isinstance(self.mixture, str | None):
            self.mixture = self._for_each_bucket("mixture", self.mixture, "DD-6")
            if self.token_budget is not None:
                raise OptionError(
                    "a mixture of explicit tokens is its own budget. Leave out token_budget.", "DD-6"
                )
        if isinstance(self.curriculum, str):
            check_choice("curriculum", self.curriculum, CURRICULA, "DD-8")
        else:
            self.curriculum = self._for_each_bucket("curriculum", self.curriculum, "DD-8")
        check_flag("scale_odds", self.scale_odds, "DD-8")
        check_flag("next_token", self.next_token, "DD-3")
        check_choice("tails", self.tails, get_args(Tails), "DD-12")
        self.shard_window = check_shard_window(self.shard_window)
        check_flag("fill_in", self.fill_in, "MIX-10")
        check_flag("divide_prompts", self.divide_prompts, "MIX-11")
        self.cycles = check_integer("cycles", self.cycles, "DD-7", high=2**20)
        self.seed = check_integer("seed", self.seed, "RAND-1", low=0, high=2**64 - 1)

    def mix(self, sources: Sequence[Source], weights: Weights | None) -> None:
        """MIX-10: take the sources, if there are any, and check the weights against their names."""
        self.sources = tuple(sources)  # With none, it equals the default, and so stays out of a state.
        if weights is None:
            return
        if not sources:
            raise mixing.weights_without_sources()
        if isinstance(weights, list | tuple):
            raise mixing.stages_in_decomposition()
        self.weights = integer_weights(weights, self.names, self.max_length)

    @property
    def packs_tails(self) -> bool:
        return self.tails == "pack"

    @property
    def row_lengths(self) -> list[int]:
        """The length of each bucket's rows. The bucket of tails, if there is one, comes last."""
        return [*self.buckets, self.min_length] if self.packs_tails else self.buckets

    @property
    def names(self) -> list[str]:
        """The names of the sources. Lengths that came without one are one source."""
        return [source.name for source in self.sources] or [mixing.ONLY_SOURCE]

    def _take_range(self, *ends: int) -> None:
        for name, default, preset in zip(("min_length", "max_length"), _DEFAULT_RANGE, ends):
            if getattr(self, name) not in (default, preset):
                raise OptionError(
                    f"mixture={self.mixture!r} has its own {name}, {preset}. Leave {name} out.", "DD-6"
                )
        self.min_length, self.max_length = ends

    def _for_each_bucket(self, name: str, values: object, rule: str) -> list[int]:
        if isinstance(values, Mapping) and set(values) <= set(self.buckets):
            listed = [values.get(length, 0) for length in self.buckets]
        else:
            listed = list(values) if isinstance(values, Iterable) and not isinstance(values, Mapping) else []
        if len(listed) != len(self.buckets):
            raise OptionError(
                f"{name}={values!r} does not match the buckets. Give {len(self.buckets)} integers, one for each "
                f"of the lengths {self.buckets}, or a dict with those lengths as keys.",
                rule,
            )
        return [check_integer(f"{name}[{at}]", value, rule, 0, 2**128 - 1) for at, value in enumerate(listed)]
