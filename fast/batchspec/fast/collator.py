"""What all collators do: fetch, judge, count and screen."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from batchspec.fast.arrow import is_in_arrow
from batchspec.fast.examples import Examples
from batchspec.fast.kernels import Ints
from batchspec.fast.kernels.layout import NEEDED, judge
from batchspec.fast.layout import Batch, Layout
from batchspec.fast.plan import Rows, as_rows
from batchspec.fast.render import HostRenderer
from batchspec.fast.screening import check_screen, screen
from batchspec.fast.source import Renderer, Source
from batchspec.fast.store import Selection, TokenStore
from batchspec.fast.tally import Tally, ledger_of
from batchspec.spec import BatchSpecWarning, InputError, Ledger, faults
from batchspec.spec.collation import CollatorOptions
from batchspec.spec.errors import require
from batchspec.spec.options import MAX_INT64
from batchspec.spec.results import Piece

_SCREEN_EXAMPLES = 256


def renderer_of(source: Source) -> Renderer:
    return source._device or HostRenderer(source)


class Collator(ABC):
    """The base of the collators."""

    def __init__(self, options: CollatorOptions) -> None:
        if options.return_tensors == "pt":
            require("torch", "torch")
        self._options = options
        self._window = options.max_length or MAX_INT64, options.truncation_mode == "keep_end"
        self._tally = Tally()

    @abstractmethod
    def _collate(self, source: Source, indices: Ints, flat: bool) -> tuple[Batch, Layout]:
        """The batch of some examples, before it is judged."""

    @abstractmethod
    def _collate_rows(self, store: TokenStore, rows: Rows) -> tuple[Batch, Layout]:
        """The batch of rows of pieces, with a verdict on each piece."""

    @property
    def ledger(self) -> Ledger:
        """The counts of every batch so far, those made in DataLoader workers included."""
        return ledger_of(self._tally.total())

    def __call__(self, examples: Iterable[Mapping[str, Any]]) -> Batch:
        """Make the batch of these examples."""
        if isinstance(examples, Selection):
            return (self.gather_rows if examples.pieces else self.gather)(examples.store, examples.batch)
        listed = list(examples)
        if not listed:
            raise faults.empty_batch()
        source, indices = Examples(listed), np.arange(len(listed))
        return self._accept(source, indices, *self._collate(source, indices, self._options.padding_free))

    def gather(self, store: TokenStore, indices: Iterable[int]) -> Batch:
        """Make the batch of the store's examples at `indices`, on the store's device."""
        checked = as_store(store)._read_indices(indices)
        return self._accept(store, checked, *self._collate(store, checked, self._options.padding_free))

    def gather_rows(self, store: TokenStore, rows: Iterable[Sequence[Piece]]) -> Batch:
        """Make the batch of rows of ``(document, start, length)``, such as a sampler's step."""
        rows = as_rows(rows)
        if not len(rows):
            raise faults.empty_batch()
        return self._accept(store, rows.documents, *self._collate_rows(as_store(store), rows))

    def screen(self, data: Any, *, untrainable: str = "drop") -> tuple[Any, Ledger]:
        """Pass over a data set before sampling, to drop what cannot be trained on.

        Examples that would lose part of an image are dropped under ``"keep"`` too.

        Args:
            data: A list of examples, a ``datasets.Dataset``, an Arrow table or a `TokenStore`.
            untrainable: ``"drop"``, ``"keep"`` or ``"error"``.

        Returns:
            The examples that are kept, uncut and in the same kind of container, and the ledger of dropping
            the others and collating these, without padding.
        """
        check_screen(data, untrainable)
        return screen(data, self._verdicts(data), untrainable)

    def _verdicts(self, data: Any) -> Iterator[Ints]:
        source: Source
        if isinstance(data, TokenStore):
            source = data._rendered_by(None)
        elif is_in_arrow(data):
            source = TokenStore.from_arrow(data)
        else:
            source = Examples([data[index] for index in range(len(data))])
        for low in range(0, len(data), _SCREEN_EXAMPLES):
            indices = np.arange(low, min(low + _SCREEN_EXAMPLES, len(data)))
            yield self._collate(source, indices, True)[1].verdicts

    def _accept(self, source: Source, examples: Ints, batch: Batch, layout: Layout) -> Batch:
        self._options.check_width(layout.shape[1])
        strict = self._options.untrainable == "error"
        image_cut, untrainable = judge(
            layout.verdicts, layout.shape[0] * layout.shape[1], strict, self._tally.counts
        )
        if image_cut >= 0:
            raise faults.image_cut(examples[image_cut], layout.verdicts[NEEDED, image_cut])
        if untrainable >= 0 and strict:
            raise faults.untrainable(examples[untrainable])
        if untrainable >= 0 and self._tally.first_warning():
            message = f"{faults.untrainable(examples[untrainable])} It is kept, and collator.ledger counts the others."
            warnings.warn(message, BatchSpecWarning, stacklevel=3)
        return self._finish(renderer_of(source).deliver(batch, self._options.return_tensors))

    def _finish(self, batch: Batch) -> Batch:
        """Add what is computed from the delivered arrays or tensors."""
        return batch


def as_store(store: object) -> TokenStore:
    if not isinstance(store, TokenStore):
        raise InputError(f"{type(store).__name__} is not a TokenStore. Make one with TokenStore.from_arrow.")
    return store
