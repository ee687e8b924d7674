"""MICRO-6: sharing bundles out among micro-batches and ranks."""

from collections.abc import Iterator
from itertools import combinations, product
from typing import NamedTuple

PARTNERS_IN_A_FIT = 256
MOST_BUNDLES_FOR_PAIRS = 16
TRADES_TRIED = 16
GIVING_RANKS = 8


class Bundle(NamedTuple):
    """Documents of one group that travel together, in the given order, and their tokens by MICRO-5."""

    documents: tuple[int, ...]
    tokens: int


Holder = list[Bundle]
"""The bundles of a micro-batch, or of a rank."""


class Swap(NamedTuple):
    """An offer of the giver, and one of its partner."""

    given: Holder
    taken: Holder


class Trade(NamedTuple):
    """What two holders would have after a trade."""

    giver: int
    partner: int
    giver_bundles: Holder
    partner_bundles: Holder


def load(bundles: Holder) -> int:
    return sum(bundle.tokens for bundle in bundles)


def heaviest_first(bundles: Holder) -> Holder:
    return sorted(bundles, key=lambda bundle: (-bundle.tokens, bundle.documents[0]))


def fit(bundles: Holder, count: int, max_tokens: int) -> list[Holder] | None:
    """The bundles in `count` micro-batches, or None if dealing and trading leave one too full."""
    micro_batches: list[Holder] = [[] for _ in range(count)]
    for bundle in heaviest_first(bundles):
        min(micro_batches, key=load).append(bundle)

    while max(map(load, micro_batches)) > max_tokens:
        trade = next(trades(micro_batches, givers=1, partners=PARTNERS_IN_A_FIT), None)
        if trade is None:
            return None
        micro_batches[trade.giver] = trade.giver_bundles
        micro_batches[trade.partner] = trade.partner_bundles
    return micro_batches


def share_out(micro_batches: list[Holder], world_size: int, max_tokens: int) -> list[list[Holder]]:
    """Each rank's micro-batches."""
    each = len(micro_batches) // world_size
    ranks: list[list[Holder]] = [[] for _ in range(world_size)]
    for micro_batch in sorted(micro_batches, key=lambda micro_batch: -load(micro_batch)):
        with_room = [rank for rank in ranks if len(rank) < each]
        min(with_room, key=lambda rank: load(bundles_of(rank))).append(micro_batch)

    mean = load(bundles_of(micro_batches)) // world_size
    while True:
        excess = max(load(bundles_of(rank)) for rank in ranks) - mean
        if excess <= mean // 1000:
            return ranks
        givers = GIVING_RANKS if excess > mean // 200 else 1
        traded = after_a_trade(ranks, givers, max_tokens)
        if traded is None:
            return ranks
        ranks = traded


def after_a_trade(ranks: list[list[Holder]], givers: int, max_tokens: int) -> list[list[Holder]] | None:
    """The ranks after the first trade that both sides can fit, or None if there is none."""
    each = len(ranks[0])
    for trade in trades([bundles_of(rank) for rank in ranks], givers):
        if len(trade.giver_bundles) < each or len(trade.partner_bundles) < each:
            continue
        giver = fit(trade.giver_bundles, each, max_tokens)
        partner = fit(trade.partner_bundles, each, max_tokens)
        if giver is not None and partner is not None:
            traded = list(ranks)
            traded[trade.giver] = giver
            traded[trade.partner] = partner
            return traded
    return None


def bundles_of(micro_batches: list[Holder]) -> Holder:
    return [bundle for micro_batch in micro_batches for bundle in micro_batch]


def trades(holders: list[Holder], givers: int, partners: int | None = None) -> Iterator[Trade]:
    """The trades of the `givers` heaviest holders with the `partners` lightest, or all, in the order of trying."""
    lightest_first = sorted(range(len(holders)), key=lambda holder: load(holders[holder]))
    for giver in reversed(lightest_first[-givers:]):
        for partner in lightest_first[: lightest_first.index(giver)][:partners]:
            for swap in best_swaps(holders[giver], holders[partner]):
                giver_bundles = exchange(holders[giver], swap.given, swap.taken)
                partner_bundles = exchange(holders[partner], swap.taken, swap.given)
                yield Trade(giver, partner, giver_bundles, partner_bundles)


def best_swaps(giver: Holder, partner: Holder) -> list[Swap]:
    """The swaps that leave the two loads closest, of those that leave them closer."""
    gap = load(giver) - load(partner)

    def gap_after(swap: Swap) -> int:
        return abs(gap - 2 * (load(swap.given) - load(swap.taken)))

    swaps = [Swap(given, taken) for given, taken in product(offers(giver), offers(partner))]
    closer = [swap for swap in swaps if gap_after(swap) < gap]
    return sorted(closer, key=gap_after)[:TRADES_TRIED]


def offers(bundles: Holder) -> list[Holder]:
    """Nothing, then each bundle, then each two."""
    ordered = heaviest_first(bundles)
    found: list[Holder] = [[]]
    found += [[bundle] for bundle in ordered]
    if len(ordered) <= MOST_BUNDLES_FOR_PAIRS:
        found += [list(pair) for pair in combinations(ordered, 2)]
    return found


def exchange(bundles: Holder, leaving: Holder, coming: Holder) -> Holder:
    return [bundle for bundle in bundles if bundle not in leaving] + coming
