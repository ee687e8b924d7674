"""Planning micro-batches of whole documents.

A group, or a bundle of its documents, goes by the number of its first document: its leader.
"""

from collections.abc import Collection, Iterable
from itertools import chain
from typing import Any, Protocol, TypeVar

import numpy as np

from batchspec.fast.core.lengths import offsets_of, read_lengths
from batchspec.fast.core.rows import Plan
from batchspec.fast.core.trees import Trees
from batchspec.fast.kernels import Ints
from batchspec.fast.kernels.trees import APART
from batchspec.fast.planning.balancing import deal, fewest_turns, place, totals
from batchspec.fast.planning.bundles import divide_trees
from batchspec.fast.planning.placing import stable_order
from batchspec.spec import InputError, Ledger, faults
from batchspec.spec.options.checks import as_integer, as_python
from batchspec.spec.options.micro_batches import MicroBatchOptions
from batchspec.spec.trees import groups_beside_a_store

Result = TypeVar("Result")


class HasTrees(Protocol):
    """A `TokenStore`."""

    def trees(self, share: bool | None = None) -> Trees: ...


class MicroBatches(Plan):
    """A plan whose rows are micro-batches of whole documents. A rank takes ``plan[rank::world_size]``.

    Attributes:
        tokens: Each micro-batch's number of tokens, with each shared prefix counted once.
    """

    def __init__(
        self,
        offsets: Ints,
        documents: Ints,
        starts: Ints,
        lengths: Ints,
        ledger: Ledger,
        lower_bound: int,
        tokens: list[int],
    ) -> None:
        super().__init__(offsets, documents, starts, lengths, ledger, lower_bound)
        self.tokens = tokens

    def restore(self, results: Iterable[Collection[Result]]) -> list[Result]:
        """Put results back in the order in which the documents were given.

        Args:
            results: For every micro-batch of the plan, in order, a list, array or tensor with one entry for each
                of its documents.
        """
        listed = list(results)
        if len(listed) != len(self):
            raise faults.wrong_result_lists(len(listed), len(self))
        for micro_batch, documents in enumerate(np.diff(self.offsets).tolist()):
            if len(listed[micro_batch]) != documents:
                raise faults.wrong_results(micro_batch, len(listed[micro_batch]), documents)
        flat = list(chain.from_iterable(listed))
        return [flat[piece] for piece in np.argsort(self.documents).tolist()]


def plan_micro_batches(
    lengths: Iterable[int] | HasTrees,
    max_tokens: int,
    *,
    world_size: int = 1,
    groups: Iterable[int | str] | None = None,
    prompt_lengths: Iterable[int] | None = None,
) -> MicroBatches:
    """Share whole documents out among few micro-batches, so that the ranks have about the same tokens.

    Every rank makes the same plan from the same input. Micro-batch ``i`` goes to rank ``i % world_size``.

    Args:
        lengths: Each document's number of tokens, prompt included, from 1 to `max_tokens`: a sequence, or a NumPy,
            Arrow or torch array. Or pass the `TokenStore` itself: every prefix that its documents share then
            counts once in a micro-batch, so do that only for a model that computes it once.
        max_tokens: The most tokens in a micro-batch.
        world_size: The number of ranks. Each gets the same number of micro-batches. One is empty only if there are
            fewer documents than micro-batches.
        groups: An integer or a string for each document. Documents with the same one stay in one micro-batch,
            unless they do not fit or another micro-batch would be empty.
        prompt_lengths: For each document, the length of the prefix that its whole group shares. That counts once in
            a micro-batch, so give this only for a model that computes it once.
    """
    options = MicroBatchOptions(max_tokens, world_size)
    max_tokens, world_size = options.max_tokens, options.world_size
    if hasattr(lengths, "trees"):
        if groups is not None or prompt_lengths is not None:
            raise groups_beside_a_store()
        trees = lengths.trees(share=True)
        checked = _read_lengths(trees.lengths, max_tokens)
        order, links = trees.order, np.where(trees.shared > 0, trees.shared, APART)
    else:
        if groups is None and prompt_lengths is not None:
            raise faults.prompts_without_groups()
        checked = _read_lengths(lengths, max_tokens)
        order, links = _link_groups(checked, groups, prompt_lengths)

    least = -(-int(checked.sum() - links.clip(0).sum()) // (max_tokens * world_size))
    bundles = _Bundles(checked, order, links, max_tokens)
    fewest = fewest_turns(bundles.tokens[bundles.heaviest_first()], least, world_size, max_tokens)
    count = fewest.turns * world_size
    bundles.halve_until(min(count, len(checked)))

    by_leader = np.zeros_like(checked)
    if count:
        ordered = bundles.heaviest_first()
        by_leader[ordered] = place(bundles.tokens[ordered], fewest, world_size, max_tokens)
    micro_batches = by_leader[bundles.leaders]
    documents = np.lexsort((bundles.leaders, micro_batches))
    offsets = offsets_of(np.bincount(micro_batches, minlength=count))
    served = checked[documents]
    ledger = Ledger(tokens_in=int(checked.sum()), tokens_out=int(served.sum()), documents_in=len(checked))
    tokens = totals(micro_batches, bundles.tokens, count).tolist()
    return MicroBatches(
        offsets, documents, np.zeros_like(checked), served, ledger, least * world_size, tokens
    )


class _Bundles:
    """MICRO-4: each document's leader, and each leader's tokens. Other documents have 0 there."""

    def __init__(self, lengths: Ints, order: Ints, links: Ints, max_tokens: int) -> None:
        self._order, self._lengths = order, lengths[order]
        firsts, self._links = divide_trees(self._lengths, links, max_tokens)
        self.leaders, self.tokens = np.empty_like(lengths), np.zeros_like(lengths)
        self._form(np.arange(len(order)), firsts)

    def _form(self, places: Ints, parts: Ints) -> None:
        """Make a bundle of each part of these places in the order. Their links are those within their parts."""
        documents, leaders = self._order[places], np.full(len(places), len(self._order))
        np.minimum.at(leaders, parts, documents)
        self.leaders[documents], self.tokens[documents] = leaders[parts], 0
        np.add.at(self.tokens, leaders[parts], self._lengths[places] - self._links[places].clip(0))

    def heaviest_first(self) -> Ints:
        return stable_order(self.tokens.max(initial=0) - self.tokens)[: np.count_nonzero(self.tokens)]

    def halve_until(self, count: int) -> None:
        for _ in range(count - np.count_nonzero(self.tokens)):
            has_several = np.bincount(self.leaders, minlength=len(self.leaders)) > 1
            self._halve(np.flatnonzero(self.leaders[self._order] == np.argmax(self.tokens * has_several)))

    def _halve(self, places: Ints) -> None:
        links = self._links[places]
        links[0] = depth = links[1:].min()
        branches = np.cumsum(links == depth) - 1
        own_tokens = totals(branches, self._lengths[places] - links, int(branches[-1]) + 1)
        heaviest_first = np.argsort(-own_tokens, kind="stable")
        halves = np.empty_like(own_tokens)
        halves[heaviest_first] = deal(own_tokens[heaviest_first], 2, len(halves))
        halves[heaviest_first[1]] = (
            1  # Where no branch has a token of its own, the first half would take them all.
        )
        parts = halves[branches]
        links[[parts.argmin(), parts.argmax()]] = APART
        self._links[places] = links
        self._form(places, parts)


def _link_groups(
    lengths: Ints, groups: Iterable[int | str] | None, prompt_lengths: Iterable[int] | None
) -> tuple[Ints, Ints]:
    """MICRO-4, MICRO-5: a group is a tree whose documents all branch after the prompt."""
    leaders = np.arange(len(lengths)) if groups is None else _read_leaders(groups, len(lengths))
    prompts = (
        np.zeros_like(lengths) if prompt_lengths is None else _read_prompts(prompt_lengths, lengths, leaders)
    )
    order = np.argsort(leaders, kind="stable")
    return order, np.where(leaders[order] == order, APART, prompts[order])


def _on_host(values: Any) -> Any:
    return values.detach().cpu() if hasattr(values, "detach") else values


def _read_lengths(lengths: Iterable[int], max_tokens: int) -> Ints:
    checked = read_lengths(_on_host(lengths))
    if not checked.all():
        raise faults.empty_document(int(checked.argmin()))
    too_long = checked > max_tokens
    if too_long.any():
        document = int(too_long.argmax())
        raise faults.document_too_long(document, int(checked[document]), max_tokens, int(checked.max()))
    return checked


def _read_leaders(groups: Iterable[int | str], count: int) -> Ints:
    listed = groups.to_pylist() if hasattr(groups, "to_pylist") else as_python(groups)
    if isinstance(listed, str | bytes) or not isinstance(listed, Iterable):
        raise faults.not_labels(groups)
    labels = list(listed)
    if not set(map(type, labels)) <= {int, str}:
        for document, label in enumerate(map(as_python, labels)):
            labels[document] = label if isinstance(label, str) else as_integer(label)
            if labels[document] is None:
                raise faults.bad_label(document, label)
    if len(labels) != count:
        raise faults.not_one_each("groups", len(labels), count, "MICRO-4")
    firsts: dict[int | str, int] = {}
    return np.fromiter(map(firsts.setdefault, labels, range(count)), np.int64, count)


def _read_prompts(prompt_lengths: Iterable[int], lengths: Ints, leaders: Ints) -> Ints:
    try:
        prompts = read_lengths(_on_host(prompt_lengths))
    except InputError:
        raise faults.not_prompt_lengths(prompt_lengths) from None
    if len(prompts) != len(lengths):
        raise faults.not_one_each("prompt_lengths", len(prompts), len(lengths), "MICRO-5")
    too_long = prompts > lengths
    if too_long.any():
        document = int(too_long.argmax())
        raise faults.prompt_too_long(document, int(prompts[document]), int(lengths[document]))
    unequal = prompts != prompts[leaders]
    if unequal.any():
        document = int(unequal.argmax())
        leader = int(leaders[document])
        raise faults.unequal_prompts(leader, int(prompts[leader]), document, int(prompts[document]))
    return prompts
