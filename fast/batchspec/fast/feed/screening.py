"""A store as a sampler gets it, and the count of what will not be trained on."""

from typing import NamedTuple

import numpy as np

from batchspec.fast.collation.collator import Collator
from batchspec.fast.kernels import Ints
from batchspec.fast.planning.packing import refuse_overlong
from batchspec.fast.planning.stored import PlanCache
from batchspec.fast.storage.store import TokenStore
from batchspec.spec import Ledger
from batchspec.spec.columns import TARGET_COLUMNS
from batchspec.spec.options.collation import Policy
from batchspec.spec.options.packing import PackingOptions


class ScreenedStore(NamedTuple):
    """The examples that are kept, and a ledger of those that were dropped or are untrainable."""

    store: TokenStore
    ledger: Ledger


class _StoredVerdict(NamedTuple):
    """`kept` is None if no example was dropped."""

    ledger: Ledger
    kept: Ints | None


def refuse_overlong_examples(store: TokenStore, packing: PackingOptions, where: str) -> None:
    """PACK-18. That a store has passed is kept with its plans."""
    if packing.overlong == "error":
        cache = PlanCache.of(store.identity).under(packing.max_length)
        cache.value("none too long", lambda: refuse_overlong([store.lengths], packing, where=where))


def screen_store(
    store: TokenStore, collator: Collator, packing: PackingOptions, untrainable: Policy
) -> ScreenedStore:
    """TRUNC-8, for what the strategy leaves of each example.

    Under ``overlong="drop"``, long examples stay and are not judged: the sampler drops and counts them. The verdict
    is kept with the store's plans, so that its tokens are read only once.
    """
    if store.identity is None:
        return _screen(store, collator, packing, untrainable)

    def judge() -> _StoredVerdict:
        screened = _screen(store, collator, packing, untrainable)
        return _StoredVerdict(
            screened.ledger, None if screened.store is store else screened.store.indices_in(store)
        )

    cache = PlanCache.of(store.identity).under(
        type(collator).__name__, collator.options, packing, untrainable
    )
    ledger, kept = cache.record(_StoredVerdict, judge)
    return ScreenedStore(store if kept is None else store.take_examples(kept), ledger)


def _screen(
    store: TokenStore, collator: Collator, packing: PackingOptions, untrainable: Policy
) -> ScreenedStore:
    if untrainable == "keep" and not any(name in store.present_columns() for name in TARGET_COLUMNS):
        lengths = store.lengths  # They tell, so a large corpus of plain tokens is not read.
        if packing.overlong == "drop":
            lengths = lengths[lengths <= packing.max_length]
        return ScreenedStore(store, Ledger(untrainable=int(np.sum(lengths.clip(max=packing.max_length) < 2))))

    cutting = collator.with_options(
        max_length=packing.max_length if packing.truncates else None,
        truncation_mode=packing.truncation_mode,
        max_segments=None,
    )
    if packing.overlong == "drop":
        kept, ledger = cutting.screen_up_to(store, packing.max_length, untrainable)
    else:
        kept, ledger = cutting.screen(store, untrainable=untrainable)
    dropped = len(store) - len(kept)
    return ScreenedStore(kept if dropped else store, only_dropped(ledger, dropped))


def only_dropped(screened: Ledger, examples: int) -> Ledger:
    """The part of a screening that the sampler will not see. It counts the cuts itself."""
    dropped = {reason: tokens for reason, tokens in screened.dropped.items() if reason != "truncated"}
    return Ledger(
        tokens_in=sum(dropped.values()),
        dropped=dropped,
        documents_in=examples,
        documents_dropped=examples,
        untrainable=screened.untrainable,
    )
