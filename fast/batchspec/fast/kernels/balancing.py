"""MICRO-6: dealing bundles to holders, and trading them. A holder is a micro-batch or a rank.

Bundles are numbered heaviest first, and ``owners`` gives each one's holder. An offer is a row of a table: its
tokens, and then two bundles, either of which may be `NOTHING`.
"""

from batchspec.fast.kernels import Ints, inline, kernel

NOTHING = -1
MOST_FOR_PAIRS = 16
MOST_PARTNERS = 256
PAIRS = MOST_FOR_PAIRS * (MOST_FOR_PAIRS - 1) // 2


@inline
def _lighter(loads: Ints, holder: int, other: int) -> bool:
    return bool(loads[holder] < loads[other] or (loads[holder] == loads[other] and holder < other))


@inline
def _sink(heap: Ints, size: int, loads: Ints) -> None:
    """Mend a heap, lightest on top, whose top has changed."""
    holder, place = heap[0], 0
    while 2 * place + 1 < size:
        child = 2 * place + 1
        if child + 1 < size and _lighter(loads, heap[child + 1], heap[child]):
            child += 1
        if _lighter(loads, holder, heap[child]):
            break
        heap[place] = heap[child]
        place = child
    heap[place] = holder


@kernel
def deal(tokens: Ints, room: int, owners: Ints, loads: Ints, counts: Ints, heap: Ints) -> None:
    """Give each item in turn to the lightest holder that has fewer than `room` items."""
    size = len(loads)
    for holder in range(size):
        loads[holder], counts[holder], heap[holder] = 0, 0, holder
    for item in range(len(tokens)):
        holder = heap[0]
        owners[item] = holder
        loads[holder] += tokens[item]
        counts[holder] += 1
        if counts[holder] == room:
            size -= 1
            heap[0] = heap[size]
        _sink(heap, size, loads)


@kernel
def list_offers(tokens: Ints, held: Ints, offers: Ints) -> int:
    """Write the offers of a holder of the bundles `held`, and return their number."""
    offers[0, 0], offers[0, 1], offers[0, 2] = 0, NOTHING, NOTHING
    count = 1
    for bundle in held:
        offers[count, 0], offers[count, 1], offers[count, 2] = tokens[bundle], bundle, NOTHING
        count += 1
    if len(held) <= MOST_FOR_PAIRS:
        for place in range(len(held)):
            first = held[place]
            for second in held[place + 1 :]:
                offers[count, 0] = tokens[first] + tokens[second]
                offers[count, 1], offers[count, 2] = first, second
                count += 1
    return count


@kernel
def next_trade(giving: Ints, taking: Ints, gap: int, last_given: int, last_taken: int) -> tuple[int, int]:
    """The two offers of the best trade after the last one, or `NOTHING` twice. Begin with that too."""
    last_gap = -1
    if last_given != NOTHING:
        last_gap = abs(gap - 2 * (giving[last_given, 0] - taking[last_taken, 0]))
    best_gap, best_given, best_taken = gap, NOTHING, NOTHING
    for given in range(len(giving)):
        for taken in range(len(taking)):
            moved = giving[given, 0] - taking[taken, 0]
            if not 0 < moved < gap:
                continue
            new_gap = abs(gap - 2 * moved)
            if new_gap < best_gap and (new_gap, given, taken) > (last_gap, last_given, last_taken):
                best_gap, best_given, best_taken = new_gap, given, taken
                if best_gap == gap % 2:  # No trade leaves them closer.
                    return best_given, best_taken
    return best_given, best_taken


@kernel
def hand_over(offer: Ints, owners: Ints, holder: int) -> None:
    for bundle in offer[1:]:
        if bundle != NOTHING:
            owners[bundle] = holder


@inline
def _link(bundle: int, holder: int, following: Ints) -> None:
    """Put a bundle into a holder's list, which is sorted. After the bundles, `following` has each holder's first."""
    before = len(following) - 1 - holder
    while following[before] != NOTHING and following[before] < bundle:
        before = following[before]
    following[bundle], following[before] = following[before], bundle


@inline
def _move(offer: Ints, owners: Ints, holder: int, following: Ints) -> None:
    for bundle in offer[1:]:
        if bundle != NOTHING:
            before = len(following) - 1 - owners[bundle]
            while following[before] != bundle:
                before = following[before]
            following[before], owners[bundle] = following[bundle], holder
            _link(bundle, holder, following)


@inline
def _offers_of(holder: int, tokens: Ints, following: Ints, held: Ints, offers: Ints) -> int:
    """`list_offers`, for a holder's list."""
    count, bundle = 0, following[len(following) - 1 - holder]
    while bundle != NOTHING:
        held[count], count, bundle = bundle, count + 1, following[bundle]
    return list_offers(tokens, held[:count], offers)


@inline
def _enter(tournament: Ints, holder: int, entry: int, loads: Ints, lightest_wins: bool) -> None:
    """Set a holder's leaf to itself or to `NOTHING`, and play its matches again. The winner of all is at 1."""
    place = len(loads) + holder
    tournament[place] = entry
    while place > 1:
        place //= 2
        one, other = tournament[2 * place], tournament[2 * place + 1]
        one_wins = other == NOTHING or (one != NOTHING and _lighter(loads, one, other) == lightest_wins)
        tournament[place] = one if one_wins else other


@kernel
def fit(
    tokens: Ints,
    limit: int,
    owners: Ints,
    held: Ints,
    following: Ints,
    by_holder: Ints,
    tournaments: Ints,
    offers: Ints,
) -> bool:
    """Deal, and trade until no load is above `limit`. Return whether that worked.

    A trade touches only its two holders, so its cost does not grow with their number. `held` and what follows it
    are scratch. `following` has an entry for each bundle and each holder, `by_holder` has three rows with one for each
    holder, `tournaments` has two rows with two for each, and `offers` is two tables.
    """
    loads, tried, lightest, heaviest = by_holder[0], by_holder[1], tournaments[0], tournaments[1]
    deal(tokens, len(tokens) + 1, owners, loads, by_holder[1], by_holder[2])
    following[:], lightest[:], heaviest[:] = NOTHING, NOTHING, NOTHING
    for bundle in range(len(tokens) - 1, -1, -1):
        _link(bundle, owners[bundle], following)
    for holder in range(len(loads)):
        _enter(lightest, holder, holder, loads, True)
        _enter(heaviest, holder, holder, loads, False)

    while loads[heaviest[1]] > limit:
        giver, count, given, taken = heaviest[1], 0, NOTHING, NOTHING
        giving = taking = offers[0, : _offers_of(giver, tokens, following, held, offers[0])]
        while given == NOTHING:
            if count == MOST_PARTNERS:
                return False
            partner = lightest[1]
            # No trade can leave these closer, nor any heavier partner's.
            if loads[giver] - loads[partner] < 2:
                return False
            taking = offers[1, : _offers_of(partner, tokens, following, held, offers[1])]
            given, taken = next_trade(giving, taking, loads[giver] - loads[partner], NOTHING, NOTHING)
            tried[count], count = partner, count + 1
            _enter(lightest, partner, NOTHING, loads, True)
        _move(giving[given], owners, partner, following)
        _move(taking[taken], owners, giver, following)
        loads[giver] -= giving[given, 0] - taking[taken, 0]
        loads[partner] += giving[given, 0] - taking[taken, 0]
        for holder in (giver, partner):
            _enter(heaviest, holder, holder, loads, False)
        _enter(lightest, giver, giver, loads, True)
        for holder in tried[:count]:
            _enter(lightest, holder, holder, loads, True)
    return True
