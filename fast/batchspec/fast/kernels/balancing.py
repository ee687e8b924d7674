"""MICRO-6: dealing bundles to holders, and trading them. A holder is a micro-batch or a rank.

Bundles are numbered heaviest first, and ``owners`` gives each one's holder. An offer is a row of a table: its
tokens, and then two bundles, either of which may be `NOTHING`.
"""

from batchspec.fast.kernels import Ints, inline, kernel

NOTHING = -1
MOST_FOR_PAIRS = 16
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
    return best_given, best_taken


@kernel
def hand_over(offer: Ints, owners: Ints, holder: int) -> None:
    for bundle in offer[1:]:
        if bundle != NOTHING:
            owners[bundle] = holder


@inline
def _index(owners: Ints, begins: Ints, held: Ints) -> None:
    """List the bundles by holder. Those of holder ``h`` lie from ``begins[h]`` up to ``begins[h + 1]``."""
    begins[:] = 0
    for holder in owners:
        begins[holder] += 1
    for holder in range(1, len(begins)):
        begins[holder] += begins[holder - 1]
    for bundle in range(len(owners) - 1, -1, -1):
        begins[owners[bundle]] -= 1
        held[begins[owners[bundle]]] = bundle


@inline
def _sort_again(order: Ints, loads: Ints) -> None:
    """Heaviest first, by insertion, since a trade moves only two holders."""
    for end in range(1, len(order)):
        holder, place = order[end], end
        while place > 0 and _lighter(loads, order[place - 1], holder):
            order[place] = order[place - 1]
            place -= 1
        order[place] = holder


@kernel
def fit(
    tokens: Ints, limit: int, owners: Ints, held: Ints, loads: Ints, order: Ints, begins: Ints, offers: Ints
) -> bool:
    """Deal, and trade until no load is above `limit`. Return whether that worked.

    `held` and what follows it are scratch. `begins` has one entry more than there are holders, and `offers` is two
    tables.
    """
    deal(tokens, len(tokens) + 1, owners, loads, begins, order)
    for size in range(len(order) - 1, 0, -1):
        order[0], order[size] = order[size], order[0]
        _sink(order, size, loads)

    while loads[order[0]] > limit:
        _index(owners, begins, held)
        giver = order[0]
        giving = offers[0, : list_offers(tokens, held[begins[giver] : begins[giver + 1]], offers[0])]
        for place in range(len(order) - 1, 0, -1):
            partner = order[place]
            taking = offers[1, : list_offers(tokens, held[begins[partner] : begins[partner + 1]], offers[1])]
            given, taken = next_trade(giving, taking, loads[giver] - loads[partner], NOTHING, NOTHING)
            if given != NOTHING:
                hand_over(giving[given], owners, partner)
                hand_over(taking[taken], owners, giver)
                loads[giver] -= giving[given, 0] - taking[taken, 0]
                loads[partner] += giving[given, 0] - taking[taken, 0]
                break
        else:
            return False
        _sort_again(order, loads)
    return True
