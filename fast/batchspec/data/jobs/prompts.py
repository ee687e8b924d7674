"""MIX-11 for a corpus: finding a document that has a prompt."""

from functools import partial

import numpy as np

from batchspec.data.engines import Advance
from batchspec.data.jobs.job import Job
from batchspec.data.readers.corpus import no_progress
from batchspec.data.readers.spool import CorpusPart
from batchspec.fast.core.gathering import read_columns
from batchspec.fast.kernels import Ints
from batchspec.fast.sampling.prompts import first_with_prompt
from batchspec.spec.columns import TARGET_COLUMNS


def find_prompt(job: Job, documents: Ints) -> int | None:
    """The first of `documents`, which are in order, that has a prompt."""
    if not len(documents) or set(job.corpus.schema.names).isdisjoint(TARGET_COLUMNS):
        return None
    tasks, first = [], 0
    for part in job.corpus.parts:
        low, high = np.searchsorted(documents, [first, first + part.rows])
        if low < high:
            tasks.append(partial(_search, part, first, documents[low:high]))
        first += part.rows
    found = job.engine.run(tasks, no_progress("", 0))
    return min((document for document in found if document is not None), default=None)


def _search(part: CorpusPart, first: int, documents: Ints, advance: Advance) -> int | None:
    found = first_with_prompt(read_columns(part.table()), documents - first)
    return None if found is None else first + found
