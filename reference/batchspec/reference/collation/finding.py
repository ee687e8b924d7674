"""SHARE-4: finding the trees among examples."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from batchspec.reference.collation.examples import has, read_list
from batchspec.reference.packing.trees import Trees
from batchspec.spec import trees
from batchspec.spec.columns import IGNORE
from batchspec.spec.options.checks import as_integer
from batchspec.spec.shapes import Example


class LabelledIds(NamedTuple):
    """A document's tokens, and the label of each."""

    ids: list[int]
    labels: list[int]


def common_prefix(first: LabelledIds, second: LabelledIds) -> int:
    """The equal tokens at the start of both, up to any whose label is another token: a node has only one label."""
    count = 0
    for token, label, other_token, other_label in zip(*first, *second):
        if token != other_token or not {label, other_label} <= {token, IGNORE}:
            break
        count += 1
    return count


def find_trees(examples: Sequence[Example], by_content: bool) -> Trees:
    documents = [read_document(number, example) for number, example in enumerate(examples)]
    order, shared = [], []
    for group in [list(range(len(examples)))] if by_content else prefix_groups(examples):
        # A document comes after those that continue it.
        members = sorted(group, key=lambda number: [*documents[number].ids, math.inf])
        for place, number in enumerate(members):
            order.append(number)
            shared.append(worth_sharing(documents[members[place - 1]], documents[number]) if place else 0)
    return Trees([len(document.ids) for document in documents], order, shared)


def worth_sharing(first: LabelledIds, second: LabelledIds) -> int:
    count = common_prefix(first, second)
    return count if trees.LEAST_PART * count >= min(len(first.ids), len(second.ids)) else 0


def prefix_groups(examples: Sequence[Example]) -> list[list[int]]:
    """The groups, by their first example. An example without one is alone."""
    groups: dict[object, list[int]] = {}
    for number, example in enumerate(examples):
        key: object = ("alone", number)
        if has(example, "prefix_group"):
            key = as_integer(example["prefix_group"])
            if key is None:
                raise trees.bad_group(number, example["prefix_group"])
        groups.setdefault(key, []).append(number)
    return list(groups.values())


def read_document(number: int, example: Example) -> LabelledIds:
    ids = read_list(number, example, "input_ids")
    labels = read_list(number, example, "labels") if has(example, "labels") else ids
    mask = read_list(number, example, "attention_mask") if has(example, "attention_mask") else [1] * len(ids)
    real = [place for place in range(len(ids)) if mask[place]]
    return LabelledIds([ids[place] for place in real], [labels[place] for place in real])
