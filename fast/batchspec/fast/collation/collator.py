"""The calls that every text collator offers."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from batchspec.fast.collation.composer import Draft, Judge
from batchspec.fast.collation.screening import Data, check_screen, excuse_longer, screen
from batchspec.fast.core.arrow import is_in_arrow
from batchspec.fast.core.rows import read_rows
from batchspec.fast.kernels import Ints
from batchspec.fast.storage.examples import Examples
from batchspec.fast.storage.picked import needs_picking, picking
from batchspec.fast.storage.selection import Selection, read_indices
from batchspec.fast.storage.source import ColumnSource
from batchspec.fast.storage.store import TokenStore
from batchspec.spec import InputError, Ledger, faults
from batchspec.spec.options.collation import CollatorOptions, Policy
from batchspec.spec.results import AnyRows
from batchspec.spec.shapes import Batch, Example

_SCREEN_EXAMPLES = 256


class Collator:
    """The base of the text collators."""

    def __init__(self, judge: Judge) -> None:
        self._composer, self._judge = judge.composer, judge

    @property
    def ledger(self) -> Ledger:
        """The counts of every batch so far, those made in DataLoader workers included."""
        return self._judge.ledger

    @property
    def options(self) -> CollatorOptions:
        """A copy of the checked options."""
        return replace(self._composer.options)

    def with_options(self, *, share_ledger: bool = False, **changes: object) -> Self:
        """A collator like this one, with some options changed. Its ledger is empty, or else this one's."""
        twin = copy.copy(self)
        Collator.__init__(twin, self._judge.with_options(share_ledger, changes))
        return twin

    def columns_read(self) -> Sequence[str]:
        """The keys of an example that bear on the batch."""
        return self._composer.columns

    def __call__(self, examples: Iterable[Example]) -> Batch:
        """Make the batch of these examples."""
        if isinstance(examples, Selection):
            return (self.gather_rows if examples.pieces else self.gather)(examples.store, examples.batch)
        listed = list(examples)
        if not listed:
            raise faults.empty_batch()
        source, indices = Examples(listed), np.arange(len(listed))
        draft = self._composer.compose(source, indices, self._composer.options.padding_free)
        return self._judge.accept(source, indices, draft)

    def gather(self, store: TokenStore, indices: Iterable[int]) -> Batch:
        """Make the batch of the store's examples at `indices`, on the store's device. Of none, it is all padding."""
        checked = read_indices(indices, len(as_store(store)))
        return self._judge.accept(
            store, checked, self._compose(store, checked, self._composer.options.padding_free)
        )

    def gather_rows(self, store: TokenStore, rows: AnyRows) -> Batch:
        """Make the batch of rows of ``(document, start, length)``, such as a sampler's step."""
        rows = read_rows(rows)
        if not len(rows):
            raise faults.empty_batch()
        if not needs_picking(as_store(store)):
            return self._judge.accept(store, rows.documents, self._composer.compose_rows(store, rows))
        renumbered = copy.copy(rows)
        with picking(store, rows.documents) as (source, renumbered.documents):
            draft = self._composer.compose_rows(source, renumbered)
        return self._judge.accept(store, rows.documents, draft)

    def _compose(self, source: ColumnSource, indices: Ints, flat: bool) -> Draft:
        if not (isinstance(source, TokenStore) and needs_picking(source)):
            return self._composer.compose(source, indices, flat)
        with picking(source, indices) as (picked, numbers):
            return self._composer.compose(picked, numbers, flat)

    def screen(self, data: Data, *, untrainable: Policy = "drop") -> tuple[Data, Ledger]:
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

    def screen_up_to(
        self, store: TokenStore, max_length: int, untrainable: Policy
    ) -> tuple[TokenStore, Ledger]:
        """`screen`, but longer examples are kept and not judged, since a plan will drop them (PACK-18)."""
        return screen(store, excuse_longer(self._verdicts(store), max_length), untrainable)

    def _verdicts(self, data: Any) -> Iterator[Ints]:
        source: ColumnSource
        if isinstance(data, TokenStore):
            source = data.with_placement(None)
        elif is_in_arrow(data):
            source = TokenStore.from_arrow(data)
        else:
            source = Examples([data[index] for index in range(len(data))])
        for low in range(0, len(data), _SCREEN_EXAMPLES):
            indices = np.arange(low, min(low + _SCREEN_EXAMPLES, len(data)))
            yield self._compose(source, indices, flat=True).layout.verdicts


def as_store(store: object) -> TokenStore:
    if not isinstance(store, TokenStore):
        raise InputError(f"{type(store).__name__} is not a TokenStore. Make one with TokenStore.from_arrow.")
    store.look_at_files()
    return store
