"""What the mixture and the curriculum ask of each bucket of Dataset Decomposition."""

import math
from dataclasses import dataclass
from fractions import Fraction

from batchspec.reference.packing.rows import Row
from batchspec.spec import faults
from batchspec.spec.options.decomposition import PRESETS, TAILS_WORD, Curriculum, DDOptions, Mixture


@dataclass
class Bucket:
    """The rows of one length.

    Attributes:
        length: The length of each row.
        rows: The rows of one piece each, in the documents' order. Or the rows of tails, in their plan's order.
        of_tails: Whether it is the bucket of tails (DD-12).
        taken: The tokens that the mixture takes from it (DD-6).
        steps: The steps that those fill (DD-6).
        odds: How often it is drawn while it has steps left (DD-8).
    """

    length: int
    rows: list[Row]
    of_tails: bool = False
    taken: int = 0
    steps: int = 0
    odds: int = 0

    @property
    def tokens(self) -> int:
        return self.length * len(self.rows)

    @property
    def word(self) -> int:
        """What stands for it in a key."""
        return TAILS_WORD if self.of_tails else self.length.bit_length() - 1


def apply_mixture(buckets: list[Bucket], options: DDOptions) -> None:
    """DD-6, DD-12: give each bucket its tokens and its steps. The tails count with the shortest pieces."""
    by_length = [
        Bucket(length, [row for bucket in buckets if bucket.length == length for row in bucket.rows])
        for length in options.buckets
    ]
    take_tokens(by_length, options)
    for bucket, joined in zip(buckets, by_length):
        bucket.taken = joined.taken
    if options.packs_tails and by_length[0].taken > 0:
        shortest, tails = buckets[0], buckets[-1]
        tails.taken = math.floor(shortest.taken * Fraction(tails.tokens, by_length[0].tokens))
        shortest.taken -= tails.taken
    for bucket in buckets:
        bucket.steps = bucket.taken // options.tokens_per_step
    if all(bucket.steps == 0 for bucket in buckets):
        taken, available = [bucket.taken for bucket in buckets], [bucket.tokens for bucket in buckets]
        raise faults.no_full_step(options.tokens_per_step, taken, available, options.row_lengths)


def take_tokens(buckets: list[Bucket], options: DDOptions) -> None:
    """DD-6."""
    if isinstance(options.mixture, list):
        for bucket, tokens in zip(buckets, options.mixture):
            bucket.taken = tokens
        fix = f"Ask for at most {[bucket.tokens for bucket in buckets]}"
    else:
        shares = [share_of(bucket, options.mixture) for bucket in buckets]
        largest = largest_budget(buckets, shares)
        budget = largest if options.token_budget is None else options.token_budget
        for bucket, share in zip(buckets, shares):
            if share > 0:
                bucket.taken = math.floor(budget * Fraction(share, sum(shares)))
        fix = f"Use a token_budget of at most {largest}"

    for bucket in buckets:
        if bucket.taken > bucket.tokens:
            raise faults.too_much_asked(bucket.length, bucket.taken, bucket.tokens, fix)


def share_of(bucket: Bucket, mixture: Mixture) -> int:
    """DD-6: a bucket's share under a mixture that is not a list of tokens."""
    if mixture is None:
        return bucket.tokens
    if mixture == "equal":
        return 1
    return PRESETS[str(mixture)][bucket.length]


def largest_budget(buckets: list[Bucket], shares: list[int]) -> int:
    """DD-6: all the shares, as many times as the scarcest bucket holds its own."""
    times = [bucket.tokens // share for bucket, share in zip(buckets, shares) if share > 0]
    return sum(shares) * min(times, default=0)


def apply_curriculum(buckets: list[Bucket], options: DDOptions) -> None:
    """DD-8: give each bucket that has steps its odds. The tails have those of the shortest pieces."""
    for bucket in buckets:
        if bucket.steps == 0:
            continue
        shorter = options.buckets.index(bucket.length)
        bucket.odds = odds_of(options.curriculum, shorter, longer=len(options.buckets) - 1 - shorter)
        if bucket.odds == 0:
            raise faults.never_drawn(bucket.length, bucket.steps)
        if options.scale_odds:
            bucket.odds *= bucket.steps
    total = sum(bucket.odds for bucket in buckets)
    if total >= 2**128:
        raise faults.odds_too_large(total)


def odds_of(curriculum: Curriculum, shorter: int, longer: int) -> int:
    """DD-8: the odds of a bucket that has so many shorter and longer ones in the range."""
    if not isinstance(curriculum, str):
        return curriculum[shorter]
    odds: dict[str, int] = {
        "uniform": 1,
        "grow_linear": longer + 1,
        "grow_p2": 2**longer,
        "grow_p100": 100**longer,
        "shrink_p100": 100**shorter,
    }
    return odds[curriculum]


def steps_in_cycle(bucket: Bucket, cycle: int, cycles: int) -> int:
    """DD-7."""
    return (cycle + 1) * bucket.steps // cycles - cycle * bucket.steps // cycles
