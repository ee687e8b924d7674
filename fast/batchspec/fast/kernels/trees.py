"""Kernels that divide trees into bundles, and that write a batch of trees."""

import numpy as np

from batchspec.fast.kernels import Array, Ints, allocating_kernel, inline, kernel

APART = -1
"""The link of a document that begins a tree, or a bundle."""

NO_PARENT = -1
_IGNORE = -100


@allocating_kernel
def _first_fit(sizes: Ints, capacity: int) -> Ints:
    """Each size's bin: the first that holds it. A tree over the bins has the most space below each of its nodes."""
    leaves = 1
    while leaves < len(sizes):
        leaves *= 2
    space, bins = np.full(2 * leaves, capacity), np.empty_like(sizes)
    for item in range(len(sizes)):
        node = 1
        while node < leaves:
            node = 2 * node if space[2 * node] >= sizes[item] else 2 * node + 1
        bins[item] = node - leaves
        space[node] -= sizes[item]
        while node > 1:
            node //= 2
            space[node] = max(space[2 * node], space[2 * node + 1])
    return bins


@allocating_kernel
def _join(firsts: Ints, tokens: Ints, depth: int, capacity: int, leaders: Ints, links: Ints) -> int:
    """Join the bundles that meet at a depth. Those that remain move to the front, in order. Returns their number."""
    bins = np.zeros_like(firsts)
    if (tokens - depth).sum() > capacity - depth:
        heaviest_first = np.argsort(-tokens, kind="mergesort")
        bins[heaviest_first] = _first_fit(tokens[heaviest_first] - depth, capacity - depth)
    slots, count = np.full(len(firsts), -1), 0
    for at in range(len(firsts)):
        slot = slots[bins[at]]
        if slot < 0:
            slots[bins[at]], firsts[count], tokens[count] = count, firsts[at], tokens[at]
            count += 1
        else:
            leaders[firsts[at]], links[firsts[at]] = firsts[slot], depth
            tokens[slot] += tokens[at] - depth
    return count


@allocating_kernel
def divide_trees(lengths: Ints, given: Ints, capacity: int, leaders: Ints, links: Ints, work: Ints) -> None:
    """SHARE-5: find the first place of each place's bundle, and its link to the place before it in that bundle.

    `work` has four rows: a stack of bundles, as their first places and their tokens, and a stack of the branch points
    above them, as their depths and where their bundles begin.
    """
    firsts, tokens, depths, begins = work[0], work[1], work[2], work[3]
    count = points = 0
    for place in range(len(lengths)):
        leaders[place], links[place], firsts[count], tokens[count] = place, APART, place, lengths[place]
        begin, count = count, count + 1
        following = given[place + 1] if place + 1 < len(lengths) else APART
        while points and depths[points - 1] > following:
            points -= 1
            begin = begins[points]
            count = begin + _join(
                firsts[begin:count], tokens[begin:count], depths[points], capacity, leaders, links
            )
        if following == APART:
            count = 0
        elif not points or depths[points - 1] < following:
            depths[points], begins[points] = following, begin
            points += 1
    for place in range(len(lengths)):
        leaders[place] = leaders[leaders[place]]


@inline
def _is_plain(ids: Ints, labels: Ints, at: int) -> bool:
    return bool(labels[at] == ids[at] or labels[at] == _IGNORE)


@kernel
def confirm_shared(ids: Ints, labels: Ints, bounds: Ints, shared: Ints) -> None:
    """SHARE-7: lower what each piece shares to what it truly has in common with the one before.

    Piece p has the tokens from ``bounds[p]`` on. The first piece of each row must share nothing already.
    """
    for piece in range(1, len(shared)):
        before, own = bounds[piece - 1], bounds[piece]
        most, count = min(shared[piece], own - before, bounds[piece + 1] - own), 0
        while count < most and ids[before + count] == ids[own + count]:
            if not (_is_plain(ids, labels, before + count) and _is_plain(ids, labels, own + count)):
                break
            count += 1
        shared[piece] = count


@kernel
def write_trees(
    flat: tuple[Ints, Ints, Array],
    pieces: tuple[Ints, Ints, Ints, Ints],
    out: tuple[Ints, Ints, Ints, Array],
    parents: Ints,
    path: Ints,
) -> None:
    """SHARE-7, SHARE-8: write each piece's run, and add its targets to the nodes of its path.

    Args:
        flat: The ids, labels and weights of the whole pieces, end to end.
        pieces: Their bounds there, the tokens that each shares and those that it stores, and its place in `out`.
        out: The ids, the positions, labels that are all ignored, and weights that are all 0.
        parents: It gets the token that each piece's run follows.
        path: Room for the places of the longest piece's labels.
    """
    flat_ids, flat_labels, flat_weights = flat
    bounds, shared, stored, places = pieces
    ids, positions, labels, weights = out
    for piece in range(len(shared)):
        first, length = bounds[piece], bounds[piece + 1] - bounds[piece]
        start = length - stored[piece]
        parents[piece] = path[start - 1] if start else NO_PARENT
        for position in range(start, length):
            place = places[piece] + position - start
            ids[place], positions[place] = flat_ids[first + position], position
            if position >= shared[piece]:  # The copy of the last shared token holds no label.
                path[position] = place
        for position in range(length):
            if flat_labels[first + position] != _IGNORE:
                labels[path[position]] = flat_labels[first + position]
                weights[path[position]] += flat_weights[first + position]
