"""The tokens and the odds of the buckets of Dataset Decomposition."""

from batchspec.spec import faults
from batchspec.spec.options.decomposition import PRESETS, DDOptions


def tokens_to_take(options: DDOptions, available: list[int]) -> list[int]:
    """DD-6, DD-12: the tokens to take from each bucket, given those that each has."""
    if options.packs_tails:
        shortest, *longer, tails = available
        taken = _by_mixture(options, [shortest + tails, *longer])
        of_tails = taken[0] * tails // max(1, shortest + tails)
        taken = [taken[0] - of_tails, *taken[1:], of_tails]
    else:
        taken = _by_mixture(options, available)
    if max(taken) < options.tokens_per_step:
        raise faults.no_full_step(options.tokens_per_step, taken, available, options.row_lengths)
    return taken


def _by_mixture(options: DDOptions, available: list[int]) -> list[int]:
    if isinstance(options.mixture, list):
        wanted, fix = options.mixture, f"Ask for at most {available}"
    else:
        shares = available
        if options.mixture == "equal":
            shares = [1] * len(available)
        elif isinstance(options.mixture, str):
            shares = list(PRESETS[options.mixture].values())
        unit = min((tokens // share for tokens, share in zip(available, shares) if share), default=0)
        budget = unit * sum(shares) if options.token_budget is None else options.token_budget
        wanted = [budget * share // max(1, sum(shares)) for share in shares]
        fix = f"Use a token_budget of at most {unit * sum(shares)}"
    for length, tokens, has in zip(options.buckets, wanted, available):
        if tokens > has:
            raise faults.too_much_asked(length, tokens, has, fix)
    return list(wanted)


def bucket_odds(options: DDOptions, steps: list[int]) -> list[int]:
    """DD-8: each bucket's odds, given its steps in an epoch. A bucket with no steps gets 0."""
    rising = range(len(options.buckets))
    falling = rising[::-1]
    curriculum = options.curriculum
    if isinstance(curriculum, str):
        curriculum = {
            "uniform": [1] * len(rising),
            "grow_linear": [longer + 1 for longer in falling],
            "grow_p2": [1 << longer for longer in falling],
            "grow_p100": [100**longer for longer in falling],
            "shrink_p100": [100**shorter for shorter in rising],
        }[curriculum]
    if options.packs_tails:
        curriculum = [*curriculum, curriculum[0]]
    for length, odds, count in zip(options.row_lengths, curriculum, steps):
        if count and not odds:
            raise faults.never_drawn(length, count)
    scaled = [
        odds * (count if options.scale_odds else min(count, 1)) for odds, count in zip(curriculum, steps)
    ]
    if sum(scaled) >= 2**128:
        raise faults.odds_too_large(sum(scaled))
    return scaled
