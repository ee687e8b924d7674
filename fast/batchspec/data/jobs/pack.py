"""Packing a corpus into files."""

from collections.abc import Collection, Iterator
from dataclasses import asdict
from itertools import chain

from batchspec.data.jobs.job import Job
from batchspec.data.jobs.shards import Target
from batchspec.fast.core.rows import Rows
from batchspec.fast.planning.packer import Packer
from batchspec.fast.planning.packing import refuse_overlong
from batchspec.spec import Ledger
from batchspec.spec.options.packing import check_cut
from batchspec.spec.shapes import JsonObject

GROUP_DOCUMENTS = 2**22
"""With a window, about this many documents are planned at a time, so the planner's memory is bounded."""


def pack_corpus(job: Job, packer: Packer, target: Target, named: Collection[str]) -> JsonObject:
    """Plan from the lengths, gather shard by shard, and return the manifest. `named` comes from ``named_cut``."""
    window, ledgers = packer.options.window, []
    documents = sum(part.rows for part in job.corpus.parts)

    def plans() -> Iterator[tuple[str, Rows]]:
        groups = job.measure([packer.options], window and window * max(1, GROUP_DOCUMENTS // window))
        for first, lengths, is_untrainable in groups:
            if packer.options.overlong == "error" and (lengths > packer.options.max_length).any():
                later = (later_lengths for _, later_lengths, _ in groups)  # They count too.
                refuse_overlong(chain([lengths], later), packer.options, first)
            plan = packer.plan_lengths(lengths, is_untrainable[0], first)
            plan.documents += first
            ledgers.append(plan.ledger)
            if first + len(lengths) == documents:  # Without a window, that is before anything is written.
                check_cut(sum(ledgers, Ledger()), packer.options.max_length, named, as_flags=True)
            yield "", plan

    options = asdict(packer.options) | {
        "untrainable": packer.untrainable,
        "write_seq_lengths": packer.write_seq_lengths,
    }
    return job.write(
        target, plans(), packer.write_seq_lengths, lambda: ("pack", options, sum(ledgers, Ledger()))
    )
