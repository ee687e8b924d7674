"""Planning micro-batches of whole documents."""

import math
from collections.abc import Collection, Iterable
from fractions import Fraction
from typing import NamedTuple, Protocol, TypeVar

from batchspec.reference.packing.balancing import Bundle, Holder, fit, heaviest_first, load, share_out
from batchspec.reference.packing.rows import Plan, Rows, account, read_lengths
from batchspec.reference.packing.trees import APART, Neighbours, Trees
from batchspec.spec import InputError, Ledger, Piece, faults
from batchspec.spec.options.checks import as_integer, as_python
from batchspec.spec.options.micro_batches import MicroBatchOptions
from batchspec.spec.trees import groups_beside_a_store

Result = TypeVar("Result")


class MicroBatches(Plan):
    """A plan whose rows are micro-batches, and the `tokens` of each by MICRO-5."""

    def __init__(self, rows: Rows, ledger: Ledger, lower_bound: int, tokens: list[int]) -> None:
        super().__init__(rows, ledger, lower_bound)
        self.tokens = tokens

    def restore(self, results: Iterable[Collection[Result]]) -> list[Result]:
        """MICRO-7: each micro-batch's results, as one list in the given order of the documents."""
        listed = list(results)
        if len(listed) != len(self):
            raise faults.wrong_result_lists(len(listed), len(self))
        by_document = {}
        for micro_batch, (row, row_results) in enumerate(zip(self, listed)):
            if len(row_results) != len(row):
                raise faults.wrong_results(micro_batch, len(row_results), len(row))
            for piece, result in zip(row, row_results):
                by_document[piece.document] = result
        return [by_document[document] for document in sorted(by_document)]


class HasTrees(Protocol):
    """A `TokenStore`."""

    def trees(self, share: bool | None = None) -> Trees: ...


class Rollouts(NamedTuple):
    """The documents in the order of their trees, and their links there."""

    order: list[int]
    neighbours: Neighbours

    def bundle(self, places: list[int]) -> Bundle:
        """MICRO-5."""
        return Bundle(tuple(sorted(self.order[place] for place in places)), self.neighbours.tokens(places))

    def halve(self, bundle: Bundle) -> list[Bundle]:
        """MICRO-4."""
        places = sorted(map(self.order.index, bundle.documents))
        first, second, *others = self.neighbours.heaviest_first(self.neighbours.branches(places))
        halves = [first, second]
        for branch in others:
            lighter = min(halves, key=self.neighbours.tokens)
            lighter[:] = sorted(lighter + branch)
        return [self.bundle(half) for half in halves]


def plan_micro_batches(
    lengths: Iterable[int] | HasTrees,
    max_tokens: int,
    *,
    world_size: int = 1,
    groups: Iterable[int | str] | None = None,
    prompt_lengths: Iterable[int] | None = None,
) -> MicroBatches:
    """MICRO-1, MICRO-3: serve every document whole, in the same number of micro-batches on each rank."""
    options = MicroBatchOptions(max_tokens, world_size)
    if hasattr(lengths, "trees"):  # MICRO-8
        if groups is not None or prompt_lengths is not None:
            raise groups_beside_a_store()
        trees = lengths.trees(share=True)
        checked = read_document_lengths(trees.lengths, options.max_tokens)
        order, links = trees.order, [tokens or APART for tokens in trees.shared]
    else:
        if groups is None and prompt_lengths is not None:
            raise faults.prompts_without_groups()
        checked = read_document_lengths(lengths, options.max_tokens)
        labels = read_labels(groups, len(checked))
        order, links = link_groups(labels, read_prompts(prompt_lengths, checked, labels))
    neighbours = Neighbours([checked[document] for document in order], links)
    documents = Rollouts(order, neighbours)

    whole_trees = sum(map(neighbours.tokens, neighbours.trees()))
    least_each = math.ceil(Fraction(whole_trees, options.max_tokens * options.world_size))
    parts = [part for tree in neighbours.trees() for part in neighbours.divide(tree, options.max_tokens)]
    micro_batches = arrange(list(map(documents.bundle, parts)), documents, least_each, options)

    rows = Rows(pieces_of(micro_batch, checked) for micro_batch in micro_batches)
    tokens = [load(micro_batch) for micro_batch in micro_batches]
    return MicroBatches(rows, account(checked, rows, {}, 0), least_each * options.world_size, tokens)


def link_groups(labels: list[int | str], prompts: list[int]) -> tuple[list[int], list[int]]:
    """MICRO-4, MICRO-5: a group is a tree whose documents all branch after the prompt."""
    order = sorted(range(len(labels)), key=lambda document: labels.index(labels[document]))
    links = [APART if labels.index(labels[document]) == document else prompts[document] for document in order]
    return order, links


def arrange(
    bundles: list[Bundle], documents: Rollouts, least_each: int, options: MicroBatchOptions
) -> list[Holder]:
    """MICRO-6, MICRO-3: the micro-batches, in the order in which the ranks take them."""
    if not bundles:
        return []
    max_tokens, world_size = options.max_tokens, options.world_size
    low, high = least_each, math.ceil(Fraction(len(bundles), world_size))
    if low < high and fit(bundles, low * world_size, max_tokens) is not None:
        high = low
    while low < high:
        middle = (low + high) // 2
        if fit(bundles, middle * world_size, max_tokens) is None:
            low = middle + 1
        else:
            high = middle

    count = high * world_size
    micro_batches = fit(halve_until(count, bundles, documents), count, max_tokens)
    assert micro_batches is not None  # The search has tried this count, or each bundle is alone.
    ranks = share_out(micro_batches, world_size, max_tokens)
    return [rank[turn] for turn in range(high) for rank in ranks]


def halve_until(count: int, bundles: list[Bundle], documents: Rollouts) -> list[Bundle]:
    """MICRO-4: a bundle for each micro-batch, as far as the documents go."""
    bundles = list(bundles)
    while len(bundles) < min(count, len(documents.order)):
        heaviest = next(bundle for bundle in heaviest_first(bundles) if len(bundle.documents) > 1)
        bundles.remove(heaviest)
        bundles += documents.halve(heaviest)
    return bundles


def pieces_of(micro_batch: Holder, lengths: list[int]) -> list[Piece]:
    """MICRO-1, MICRO-4: whole documents, with those of a group side by side."""
    ordered = sorted(micro_batch, key=lambda bundle: bundle.documents[0])
    return [Piece(document, 0, lengths[document]) for bundle in ordered for document in bundle.documents]


def read_document_lengths(lengths: Iterable[int], max_tokens: int) -> list[int]:
    """MICRO-1, MICRO-2."""
    checked = read_lengths(lengths)
    if 0 in checked:
        raise faults.empty_document(checked.index(0))
    for document, length in enumerate(checked):
        if length > max_tokens:
            raise faults.document_too_long(document, length, max_tokens, max(checked))
    return checked


def read_labels(groups: Iterable[int | str] | None, count: int) -> list[int | str]:
    """MICRO-4: without groups, each document is a group of its own."""
    if groups is None:
        return list(range(count))
    listed = as_python(groups)
    if not isinstance(listed, Iterable) or isinstance(listed, str | bytes):
        raise faults.not_labels(groups)
    labels: list[int | str] = []
    for document, given in enumerate(listed):
        value = as_python(given)
        label = value if isinstance(value, str) else as_integer(value)
        if label is None:
            raise faults.bad_label(document, value)
        labels.append(label)
    if len(labels) != count:
        raise faults.not_one_each("groups", len(labels), count, "MICRO-4")
    return labels


def read_prompts(
    prompt_lengths: Iterable[int] | None, lengths: list[int], labels: list[int | str]
) -> list[int]:
    """MICRO-5: without prompt lengths, nothing is shared."""
    if prompt_lengths is None:
        return [0] * len(lengths)
    try:
        prompts = read_lengths(prompt_lengths)
    except InputError:
        raise faults.not_prompt_lengths(prompt_lengths) from None
    if len(prompts) != len(lengths):
        raise faults.not_one_each("prompt_lengths", len(prompts), len(lengths), "MICRO-5")
    for document, (prompt, length) in enumerate(zip(prompts, lengths)):
        if prompt > length:
            raise faults.prompt_too_long(document, prompt, length)
    for document, label in enumerate(labels):
        first = labels.index(label)
        if prompts[document] != prompts[first]:
            raise faults.unequal_prompts(first, prompts[first], document, prompts[document])
    return prompts
