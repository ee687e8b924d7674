"""The options of Dataset Decomposition, and what they ask of a corpus's buckets."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from batchspec.spec.errors import OptionError
from batchspec.spec.options import MAX_LENGTH_LIMIT, check_choice, check_flag, check_integer

Mixture = str | Mapping[int, int] | Sequence[int] | None
Curriculum = str | Sequence[int]

PRESETS: dict[str, dict[int, int]] = {
    "paper_natural": dict(zip((64, 128, 256, 512, 1024, 2048, 4096, 8192), (3, 6, 10, 17, 21, 17, 13, 9))),
    "paper_equal": {2**exponent: 12 for exponent in range(6, 14)},
    "paper_1k_only": {1024: 96},
    "paper_up_to_2k": {2**exponent: 16 for exponent in range(6, 12)},
    "paper_256_and_up": {2**exponent: 16 for exponent in range(8, 14)},
}
"""Shares of tokens by length, from Table 1 of Pouransari et al., arXiv 2405.13226."""

CURRICULA = ("uniform", "grow_linear", "grow_p2", "grow_p100", "shrink_p100")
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
    """The checked options that decide a DD sampler's global steps. The defaults are frozen: see STEP-4."""

    tokens_per_step: int
    min_length: int = 256
    max_length: int = 8192
    mixture: Any = None
    token_budget: int | None = None
    curriculum: Any = "grow_p2"
    scale_odds: bool = False
    cycles: int = 1
    next_token: bool = False
    seed: int = 0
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
                f"tokens_per_step={tokens} is not a multiple of max_length={self.max_length}. Use {nearest}.",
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
        self.cycles = check_integer("cycles", self.cycles, "DD-7", high=2**20)
        self.seed = check_integer("seed", self.seed, "RAND-1", low=0, high=2**64 - 1)

    def _take_range(self, *ends: int) -> None:
        for name, default, own in zip(("min_length", "max_length"), _DEFAULT_RANGE, ends):
            if getattr(self, name) not in (default, own):
                raise OptionError(
                    f"mixture={self.mixture!r} has its own {name}, {own}. Leave {name} out.", "DD-6"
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

    def tokens_to_take(self, available: list[int]) -> list[int]:
        """DD-6: the tokens to take from each bucket, given those that each has."""
        if isinstance(self.mixture, list):
            wanted, fix = self.mixture, f"Ask for at most {available}"
        else:
            shares = available if self.mixture is None else [1] * len(available)
            if self.mixture in PRESETS:
                shares = list(PRESETS[self.mixture].values())
            unit = min((tokens // share for tokens, share in zip(available, shares) if share), default=0)
            budget = unit * sum(shares) if self.token_budget is None else self.token_budget
            wanted = [budget * share // max(1, sum(shares)) for share in shares]
            fix = f"Use a token_budget of at most {unit * sum(shares)}"
        for length, tokens, has in zip(self.buckets, wanted, available):
            if tokens > has:
                raise OptionError(
                    f"the mixture takes {tokens} tokens of length {length}, but the corpus has {has}. {fix}.",
                    "DD-6",
                )
        if max(wanted) < self.tokens_per_step:
            most = max(wanted) - max(wanted) % self.max_length
            fix = (
                f"Use a tokens_per_step of at most {most}"
                if most
                else "Use more data, or another range of lengths"
            )
            raise OptionError(
                f"no bucket fills a step of {self.tokens_per_step} tokens. The mixture takes {wanted} of the "
                f"{available} tokens that the lengths {self.buckets} have. {fix}.",
                "DD-6",
            )
        return list(wanted)

    def odds(self, steps: list[int]) -> list[int]:
        """DD-8: each bucket's odds, given its steps in an epoch. A bucket with no steps gets 0."""
        below = range(len(steps))
        above = below[::-1]
        odds = self.curriculum
        if isinstance(odds, str):
            odds = {
                "uniform": [1 for _ in below],
                "grow_linear": [longer + 1 for longer in above],
                "grow_p2": [2**longer for longer in above],
                "grow_p100": [100**longer for longer in above],
                "shrink_p100": [100**shorter for shorter in below],
            }[odds]
        for length, own, count in zip(self.buckets, odds, steps):
            if count and not own:
                raise OptionError(
                    f"length {length} has {count} steps but odds of 0, so they would never be drawn. "
                    "Give it odds of 1 or more, or no tokens in the mixture.",
                    "DD-8",
                )
        scaled = [own * (count if self.scale_odds else min(count, 1)) for own, count in zip(odds, steps)]
        if sum(scaled) >= 2**128:
            raise OptionError(
                f"the odds add up to {sum(scaled).bit_length()} bits. Keep their sum below 2^128: use smaller "
                "odds, fewer buckets, or curriculum='grow_p2'.",
                "DD-8",
            )
        return scaled
