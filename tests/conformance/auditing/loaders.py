"""Examples, and right batches of them. Ranks import this, so it imports little."""

import random

import numpy as np

from tests.conformance.designs import Collator, X, documents, next_fit

END = 2


def corpus(count=60, longest=40, vocabulary=50_000, shared=0):
    """Examples with a prompt and an end token. They begin with `shared` equal tokens."""
    generator, examples = random.Random(0), []
    for _ in range(count):
        ids = (
            [7] * shared
            + [generator.randrange(3, vocabulary) for _ in range(generator.randint(2, longest))]
            + [END]
        )
        prompt = len(ids) // 3
        examples.append({"input_ids": ids, "labels": [X] * prompt + ids[prompt:]})
    return examples


def packed(examples, max_length=48, left=False):
    rows = next_fit([row[0] for row in documents(examples, max_length)], max_length)
    return [Collator(None, left).lay_out(rows[at : at + 3], END) for at in range(0, len(rows), 3)]


def faults(report):
    return [finding.kind for finding in report.findings if finding.harmful]


EXAMPLES = corpus()


def padded(rows, filler=0, left=False):
    width = max(map(len, rows))
    return np.array(
        [
            [filler] * (width - len(row)) * left + list(row) + [filler] * (width - len(row)) * (not left)
            for row in rows
        ]
    )


def collate(some):
    ids = [own["input_ids"] for own in some]
    labels = [own.get("labels", own["input_ids"]) for own in some]
    return {
        "input_ids": padded(ids),
        "labels": padded(labels, X),
        "attention_mask": padded([[1] * len(own) for own in ids]),
    }


def batched(examples, collator=collate, size=4):
    return [collator(examples[at : at + size]) for at in range(0, len(examples), size)]
