"""What Dataset Decomposition does to a corpus."""

from dataclasses import replace
from itertools import chain

import numpy as np

from batchspec.data.jobs.job import Job
from batchspec.data.jobs.prompts import find_prompt
from batchspec.data.jobs.shards import Target
from batchspec.data.readers.shapes import WEIGHT
from batchspec.fast import average_lengths, decompose, plan_packing
from batchspec.fast.core.rows import Rows, join_rows, take_rows
from batchspec.fast.kernels import Ints
from batchspec.fast.planning.decomposition import account, divided, pack_tails
from batchspec.spec import mixing
from batchspec.spec.options.decomposition import DDOptions, bucket_lengths
from batchspec.spec.shapes import JsonObject


def describe_buckets(lengths: Ints, options: DDOptions) -> JsonObject:
    """The buckets, the tail at lower minimums, and the averages beside those of packing."""
    longest = options.max_length
    plan = decompose(lengths, min_length=options.min_length, max_length=longest)
    pieces = dict(zip(*(array.tolist() for array in np.unique(plan.lengths, return_counts=True))))
    rows: Rows = plan
    ledger, packed = plan.ledger, {}
    if options.packs_tails:
        tails = pack_tails(lengths, options)
        rows, tokens = join_rows([plan, tails]), int(tails.lengths.sum())
        ledger = account(lengths, options.buckets, False, with_tails=True)[1]
        ledger = replace(ledger, padding=len(tails) * options.min_length - tokens)
        steps = len(tails) * options.min_length // options.tokens_per_step
        packed["packed_tails"] = {
            "rows": len(tails),
            "pieces": len(tails.lengths),
            "tokens": tokens,
            "steps": steps,
        }
    averages = {"decomposition": average_lengths(rows)._asdict()}
    del plan, rows
    for strategy in ("wrapped", "bfd"):
        averages[strategy] = average_lengths(plan_packing(lengths, longest, strategy=strategy))._asdict()
    minimums = [options.min_length >> halvings for halvings in range(5) if options.min_length >> halvings]
    return {
        "buckets": [
            {
                "length": length,
                "pieces": pieces.get(length, 0),
                "tokens": pieces.get(length, 0) * length,
                "steps": pieces.get(length, 0) * length // options.tokens_per_step,
            }
            for length in options.buckets
        ],
        **packed,
        "tails": [
            {
                "min_length": least,
                "tokens": account(lengths, bucket_lengths(least, longest), False)[1].dropped.get("tail", 0),
            }
            for least in minimums
        ],
        "averages": averages,
        # A token attends to itself and to its context. In a fixed row, that is (L + 1) / 2 tokens on average.
        "attention_cost": (averages["decomposition"]["context"] + 1) / ((longest + 1) / 2)
        if ledger.tokens_out
        else 0.0,
        "ledger": ledger,
    }


def decompose_corpus(job: Job, options: DDOptions, target: Target | None) -> tuple[JsonObject, Ints]:
    """Describe the buckets, and write each that has pieces as a data set. Also returns the lengths."""
    [(_, lengths, _)] = job.measure()
    report = describe_buckets(lengths, options)
    if target is not None:
        document = None if options.divide_prompts else find_prompt(job, divided(lengths, options))
        if document is not None:
            raise mixing.prompt_parted_by_decomposition(document, as_flags=True)
        ends: JsonObject = {"min_length": options.min_length, "max_length": options.max_length}
        plan = decompose(lengths, min_length=options.min_length, max_length=options.max_length)
        sizes = [bucket["length"] for bucket in report["buckets"] if bucket["pieces"]]
        buckets = (
            (f"length-{size}", take_rows(plan, np.flatnonzero(plan.lengths == size))) for size in sizes
        )
        settings: JsonObject = ends | {"tails": "pack"} if options.packs_tails else ends
        has_tails = options.packs_tails and report["packed_tails"]["rows"] > 0
        job.write(
            target,
            chain(buckets, [("tails", pack_tails(lengths, options))] if has_tails else []),
            has_tails or WEIGHT in job.corpus.schema.names,
            lambda: ("decompose", settings, report["ledger"]),
        )
    return report | {"ledger": replace(report["ledger"], bad_rows=job.corpus.bad_rows)}, lengths
