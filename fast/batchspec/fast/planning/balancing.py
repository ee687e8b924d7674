"""MICRO-6: from the tokens of bundles, heaviest first, to the micro-batch of each."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from batchspec.fast.kernels import Ints
from batchspec.fast.kernels import balancing as kernels

_TRADES_TRIED = 16
_GIVERS = 8


def totals(owners: Ints, tokens: Ints, count: int) -> Ints:
    """The tokens of each owner. `np.bincount` would add them as floats."""
    sums = np.zeros(count, np.int64)
    np.add.at(sums, owners, tokens)
    return sums


def deal(tokens: Ints, holders: int, room: int) -> Ints:
    """Each item's holder: the lightest at its turn that has fewer than `room` items."""
    owners = np.empty(len(tokens), np.int64)
    kernels.deal(tokens, room, owners, *np.empty((3, holders), np.int64))
    return owners


def fit(tokens: Ints, count: int, max_tokens: int) -> Ints | None:
    """Each bundle's micro-batch among `count`, or None if one stays too full."""
    owners, held = np.empty(len(tokens), np.int64), np.empty(len(tokens), np.int64)
    following = np.empty(len(tokens) + count, np.int64)
    by_holder, tournaments = np.empty((3, count), np.int64), np.empty((2, 2 * count), np.int64)
    offers = np.empty((2, 1 + len(tokens) + kernels.PAIRS, 3), np.int64)
    fits = kernels.fit(tokens, max_tokens, owners, held, following, by_holder, tournaments, offers)
    return owners if fits else None


class Fewest(NamedTuple):
    """The number of micro-batches on each rank, and each bundle's micro-batch if the search has fitted them."""

    turns: int
    owners: Ints | None = None


def fewest_turns(tokens: Ints, least: int, world_size: int, max_tokens: int) -> Fewest:
    """The lower bound if that is enough, and otherwise what bisection finds."""
    enough, dealt_before = Fewest(-(-len(tokens) // world_size)), np.cumsum(tokens) - tokens
    if least < enough.turns and (owners := fit(tokens, least * world_size, max_tokens)) is not None:
        return Fewest(least, owners)
    while least < enough.turns:
        turns = (least + enough.turns) >> 1
        # A bundle goes to a micro-batch that holds the mean at most, so this bound spares most fits.
        if (dealt_before // (turns * world_size) <= max_tokens - tokens).all():
            enough = Fewest(turns)
        elif (owners := fit(tokens, turns * world_size, max_tokens)) is not None:
            enough = Fewest(turns, owners)
        else:
            least = turns + 1
    return enough


def place(tokens: Ints, fewest: Fewest, world_size: int, max_tokens: int) -> Ints:
    """Each bundle's micro-batch in the plan. Bundles that the search has fitted were not halved since."""
    turns, count = fewest.turns, fewest.turns * world_size
    owners = fit(tokens, count, max_tokens) if fewest.owners is None else fewest.owners
    assert owners is not None  # This count surely fits, or each bundle is alone.
    loads = totals(owners, tokens, count)
    heaviest_first = np.argsort(-loads, kind="stable")
    by_rank = heaviest_first[np.argsort(deal(loads[heaviest_first], world_size, turns), kind="stable")]
    slots = np.empty(count, np.int64)
    slots[by_rank] = np.arange(count)

    ranks = _Ranks(tokens, slots[owners], turns, world_size, max_tokens)
    mean = int(tokens.sum()) // world_size
    while (excess := int(ranks.loads.max()) - mean) > mean // 1000:
        if not ranks.trade(_GIVERS if excess > mean // 200 else 1):
            break
    return ranks.turn_of * world_size + ranks.rank_of


class _Ranks:
    """Each bundle's rank, and its micro-batch on that rank."""

    def __init__(self, tokens: Ints, slots: Ints, turns: int, world_size: int, max_tokens: int) -> None:
        self.tokens, self.turns, self.max_tokens = tokens, turns, max_tokens
        self.rank_of: Ints = slots // turns
        self.turn_of: Ints = slots % turns
        self.loads = totals(self.rank_of, tokens, world_size)

    def trade(self, givers: int) -> bool:
        """Make the first trade that one of the `givers` busiest ranks can. Return whether there is one."""
        lighter = np.argsort(self.loads, kind="stable").tolist()
        for _ in range(min(givers, len(lighter) - 1)):
            giver = lighter.pop()
            if self._relieve(giver, lighter):
                return True
        return False

    def _relieve(self, giver: int, partners: list[int]) -> bool:
        giving = self._offers(giver)
        for partner in partners:
            gap = int(self.loads[giver] - self.loads[partner])
            for given, taken in _best_trades(giving, self._offers(partner), gap):
                rank_of = self.rank_of.copy()
                kernels.hand_over(given, rank_of, partner)
                kernels.hand_over(taken, rank_of, giver)
                if self._adopt(rank_of, partner, giver):
                    return True
        return False

    def _offers(self, rank: int) -> Ints:
        held = np.flatnonzero(self.rank_of == rank)
        offers = np.empty((1 + len(held) + kernels.PAIRS, 3), np.int64)
        return offers[: kernels.list_offers(self.tokens, held, offers)]

    def _adopt(self, rank_of: Ints, *changed: int) -> bool:
        turn_of = self.turn_of.copy()
        for rank in changed:
            held = np.flatnonzero(rank_of == rank)
            owners = fit(self.tokens[held], self.turns, self.max_tokens) if len(held) >= self.turns else None
            if owners is None:
                return False
            turn_of[held] = owners
        self.rank_of, self.turn_of = rank_of, turn_of
        self.loads = totals(rank_of, self.tokens, len(self.loads))
        return True


def _best_trades(giving: Ints, taking: Ints, gap: int) -> Iterator[tuple[Ints, Ints]]:
    given = taken = kernels.NOTHING
    for _ in range(_TRADES_TRIED):
        given, taken = kernels.next_trade(giving, taking, gap, given, taken)
        if given == kernels.NOTHING:
            return
        yield giving[given], taking[taken]
