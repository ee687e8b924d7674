"""The two halves of a collator: a composer writes a batch, and a judge then refuses or counts it."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from batchspec.fast.collation.layout import Arrangement
from batchspec.fast.collation.render import renderer_of
from batchspec.fast.collation.tally import Tally, ledger_of
from batchspec.fast.core.rows import Rows
from batchspec.fast.kernels import Ints
from batchspec.fast.kernels.layout import NEEDED, judge
from batchspec.fast.storage.source import ColumnSource
from batchspec.runtime.locks import COUNTING
from batchspec.spec import BatchSpecWarning, Ledger, faults
from batchspec.spec.errors import require
from batchspec.spec.options.checks import MAX_INT64
from batchspec.spec.options.collation import CollatorOptions
from batchspec.spec.shapes import Batch


class Draft(NamedTuple):
    """A batch that is not judged yet. Its layout holds the verdict on each example."""

    batch: Batch
    layout: Arrangement


class Composer(ABC):
    """Cuts examples and lays them out.

    Attributes:
        columns: The keys of an example that it reads.
    """

    columns: Sequence[str]

    def __init__(self, options: CollatorOptions) -> None:
        if options.return_tensors == "pt":
            require("torch", "torch")
        self.options = options
        self.max_length = options.max_length or MAX_INT64
        self.keep_end = options.truncation_mode == "keep_end"

    @abstractmethod
    def compose(self, source: ColumnSource, indices: Ints, flat: bool) -> Draft:
        """The batch of some examples. `flat` joins them into one row. Of none, it is padding (COLL-22)."""

    @abstractmethod
    def compose_rows(self, source: ColumnSource, rows: Rows) -> Draft:
        """The batch of rows of pieces, with a verdict on each piece."""

    def finish(self, batch: Batch) -> Batch:
        """Add what is computed from the delivered arrays or tensors."""
        return batch


class Judge:
    """Refuses a composer's drafts, or counts and delivers them."""

    def __init__(self, composer: Composer, tally: Tally | None = None) -> None:
        self.composer, self.tally = composer, tally or Tally()

    def with_options(self, share_ledger: bool, changes: Mapping[str, Any]) -> "Judge":
        """The judge of a composer of the same kind, with some options changed."""
        composer = type(self.composer)(replace(self.composer.options, **changes))
        return Judge(composer, self.tally if share_ledger else None)

    @property
    def ledger(self) -> Ledger:
        return ledger_of(self.tally.total())

    def accept(self, source: ColumnSource, examples: Ints, draft: Draft) -> Batch:
        """COLL-16, VIS-3, TRUNC-8. `examples` are the numbers by which an error names them."""
        options, verdicts = self.composer.options, draft.layout.verdicts
        rows, width = draft.layout.shape
        options.check_width(width)
        strict = options.untrainable == "error"
        with COUNTING:
            image_cut, untrainable = judge(verdicts, rows * width, strict, self.tally.counts)
        if image_cut >= 0:
            raise faults.image_cut(examples[image_cut], verdicts[NEEDED, image_cut])
        if untrainable >= 0 and strict:
            raise faults.untrainable(examples[untrainable])
        if untrainable >= 0 and self.tally.first_warning():
            message = f"{faults.untrainable(examples[untrainable])} It is kept, and collator.ledger counts the others."
            warnings.warn(message, BatchSpecWarning, stacklevel=3)
        return self.composer.finish(renderer_of(source).deliver(draft.batch, options.return_tensors))
