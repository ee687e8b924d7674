"""Measuring a corpus's lengths, and what each way of batching would make of them."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, NotRequired, TypedDict, cast

import numpy as np

from batchspec.data.jobs.job import Job
from batchspec.fast import PreferenceCollator, TokenStore
from batchspec.fast.core.lengths import offsets_of
from batchspec.fast.core.randomness import permutation
from batchspec.fast.kernels import Ints
from batchspec.fast.planning.packing import plan_rows
from batchspec.fast.planning.prefixes import plan_prefixes
from batchspec.fast.storage.documents import lists_of
from batchspec.spec import BatchSpecWarning, InputError, Ledger, OptionError
from batchspec.spec.columns import TARGET_COLUMNS
from batchspec.spec.options.packing import PackingOptions, TruncationMode
from batchspec.spec.preferences import PAIR_IDS
from batchspec.spec.shapes import JsonObject
from batchspec.spec.strategies import STRATEGIES

PERCENTILES = (1, 10, 25, 50, 75, 90, 95, 99)
_WORTH_PACKING = 1.1
_MUCH_CUT = 0.01
_SHARED_PAIRS = 2**14
_UNGROUPED_TOKENS = 2**24
_WORTH_SHARING = 1.5
_FOR_LONG_CHATS = (
    " Longer chats would end in the middle of a turn: --cut-turns split keeps each exchange whole and leaves out "
    "those that are too long alone, and --overlong drop leaves those chats out."
)


class Batching(TypedDict):
    """What one way of batching makes of the corpus."""

    rows: int
    fill: float
    padding: int
    truncated: int
    untrainable: int
    examples_per_step: float


class Sharing(TypedDict):
    """What `use_sharing` would log for batches of pairs, measured on the first of them in a random order."""

    pairs: int
    positions: int
    tokens: int
    tokens_computed: int


class Repetition(TypedDict):
    """How many tokens of some documents are distinct, if those that they begin with count once.

    Attributes:
        groups: The values of ``prefix_group``, or 0 if the corpus has no such column.
    """

    groups: int
    documents: int
    tokens: int
    distinct_tokens: int


class Comparison(TypedDict):
    """Padded batches beside each strategy, at one length."""

    max_length: int
    unpacked: Batching
    strategies: dict[str, Batching]
    sharing: NotRequired[Sharing]


class _Untrainable(NamedTuple):
    """The documents that have no target: once they are cut, and when they are kept whole."""

    cut: int
    whole: int


def describe_lengths(lengths: Ints) -> JsonObject:
    """Totals, percentiles, and a histogram whose bins double."""
    edges = [0, *(2**exponent for exponent in range(int(lengths.max()).bit_length() + 1))]
    counts = np.bincount(np.searchsorted(edges, lengths, side="right") - 1).tolist()
    bins = [
        {"from": low, "to": high - 1, "documents": count}
        for low, high, count in zip(edges, edges[1:], counts)
    ]
    values = np.percentile(lengths, PERCENTILES, method="inverted_cdf").tolist()
    return {
        "documents": len(lengths),
        "tokens": int(lengths.sum()),
        "mean": float(lengths.mean()),
        "min": int(lengths.min()),
        "max": int(lengths.max()),
        "percentiles": {str(percentile): int(value) for percentile, value in zip(PERCENTILES, values)},
        "histogram": bins[int(np.flatnonzero(counts)[0]) :],
    }


def padded_places(lengths: Ints, batch_size: int) -> int:
    """The places in batches of these lengths, in this order, each padded to its longest row."""
    firsts = np.arange(0, len(lengths), batch_size)
    return int(np.maximum.reduceat(lengths, firsts) @ np.diff(firsts, append=len(lengths)))


def _unpacked(
    lengths: Ints, max_length: int, untrainable: int, batch_size: int, rows_each: int = 1
) -> Batching:
    kept = np.minimum(lengths, max_length)
    places, tokens = padded_places(kept, batch_size * rows_each), int(kept.sum())
    return {
        "rows": len(lengths),
        "fill": tokens / max(1, places),
        "padding": places - tokens,
        "truncated": int(lengths.sum()) - tokens,
        "untrainable": untrainable,
        "examples_per_step": float(min(batch_size, len(lengths) // rows_each)),
    }


def _padded_documents(shuffled: Ints, options: PackingOptions, untrainable: int, batch_size: int) -> Batching:
    if options.overlong != "drop":
        return _unpacked(shuffled, options.max_length, untrainable, batch_size)
    fitting = shuffled[shuffled <= options.max_length]
    if not fitting.any():
        raise InputError(
            f"--overlong drop leaves nothing at {options.max_length:,}. Use a larger --max-length.", "PACK-18"
        )
    unpacked = _unpacked(fitting, options.max_length, untrainable, batch_size)
    unpacked["truncated"] += int(shuffled.sum()) - int(fitting.sum())
    return unpacked


def _count_rows(lengths: Ints, options: PackingOptions) -> tuple[int, Ledger]:
    """A plan's rows and its tokens. Long documents are not divided, as that takes memory for each of their rows."""
    size, tokens = options.max_length, int(lengths.sum())
    if options.strategy == "wrapped":
        rows = -(-tokens // size)
    elif options.strategy == "bfd_split":
        remainders = lengths % size
        rows = (tokens - int(remainders.sum())) // size + len(plan_rows(remainders, options))
    else:
        plan = plan_rows(lengths, options)
        return len(plan), plan.ledger
    return rows, Ledger(
        tokens_in=tokens,
        tokens_out=tokens,
        padding=rows * size - tokens,
        documents_in=len(lengths),
        documents_dropped=len(lengths) - int(np.count_nonzero(lengths)),
    )


def _packed(lengths: Ints, options: PackingOptions, untrainable: int, batch_size: int) -> Batching:
    rows, ledger = _count_rows(lengths, options)
    return {
        "rows": rows,
        "fill": ledger.fill,
        "padding": ledger.padding,
        "truncated": sum(ledger.dropped.values()),
        "untrainable": untrainable,
        "examples_per_step": min(batch_size, rows) * (len(lengths) - ledger.documents_dropped) / rows,
    }


def _measure(job: Job, packings: Sequence[PackingOptions]) -> tuple[Ints, list[_Untrainable]]:
    """The lengths, and the untrainable documents at each ``max_length``."""
    when_cut = [replace(options, strategy="bfd", overlong="cut") for options in packings]
    when_whole = replace(when_cut[0], strategy="bfd_split")  # It is the same at any length.
    [(_, lengths, is_untrainable)] = job.measure([*when_cut, when_whole])
    counts = []
    for options, flags in zip(packings, is_untrainable):
        if options.overlong == "drop":
            flags &= lengths <= options.max_length
        counts.append(_Untrainable(cut=int(flags.sum()), whole=int(is_untrainable[-1].sum())))
    return lengths, counts


def _document_results(
    job: Job, packings: Sequence[PackingOptions], batch_size: int
) -> tuple[Ints, list[Comparison]]:
    """Padded batches of the shuffled documents, beside each strategy."""
    lengths, counts = _measure(job, packings)
    if not lengths.any():
        raise InputError("the input holds no tokens. Check that it is the right file.")
    shuffled = lengths[permutation(len(lengths), 0)]
    padded = [
        _padded_documents(shuffled, options, untrainable.cut, batch_size)
        for options, untrainable in zip(packings, counts)
    ]
    del shuffled  # Planning needs its memory.
    results: list[Comparison] = []
    for options, untrainable, unpacked in zip(packings, counts, padded):
        strategies = {}
        for strategy, promises in STRATEGIES.items():
            if promises.truncates or options.overlong == "cut":
                count = untrainable.cut if promises.truncates else untrainable.whole
                strategies[strategy] = _packed(
                    lengths, replace(options, strategy=strategy), count, batch_size
                )
        results.append({"max_length": options.max_length, "unpacked": unpacked, "strategies": strategies})
    return lengths, results


def recommend(results: Sequence[Comparison], tokens: int, whole_examples: bool) -> str:
    """One sentence. `whole_examples` says that documents have targets of their own, and must not be divided."""
    result, caveats = _choose(results, tokens)
    unpacked, strategies, length = result["unpacked"], result["strategies"], result["max_length"]
    if (cut := unpacked["truncated"] / tokens) > _MUCH_CUT and not whole_examples:
        return f"Pack with bfd_split at {length:,}: it keeps the {cut:.1%} of tokens that cutting would lose."
    name = "tight" if strategies["tight"]["rows"] < 0.99 * strategies["bfd"]["rows"] else "bfd"
    gain = strategies[name]["fill"] / unpacked["fill"]
    if gain < _WORTH_PACKING:
        return f"Packing would gain little at {length:,}: padded batches are {unpacked['fill']:.0%} full{caveats}."
    return (
        f"Pack with {name} at {length:,}: it computes {1 - 1 / gain:.0%} fewer positions, and puts about "
        f"{strategies[name]['examples_per_step']:,.0f} examples in a step instead of "
        f"{unpacked['examples_per_step']:,.0f}, so recheck the learning rate{caveats}."
    )


def _choose(results: Sequence[Comparison], tokens: int) -> tuple[Comparison, str]:
    """The shortest length that cuts little, or else the longest, and what to add about it."""
    result = next(
        (each for each in results if each["unpacked"]["truncated"] <= _MUCH_CUT * tokens), results[-1]
    )
    cut, untrainable = result["unpacked"]["truncated"] / max(1, tokens), result["unpacked"]["untrainable"]
    caveats = (
        f"; but that length cuts {cut:.1%} of the tokens, so try a larger one" if cut > _MUCH_CUT else ""
    )
    return result, caveats + (f"; drop the {untrainable:,} untrainable examples" if untrainable else "")


def corpus_stats(job: Job, packings: Sequence[PackingOptions], batch_size: int) -> tuple[JsonObject, Ints]:
    """The report of ``batchspec stats``, and the lengths."""
    names, repetition = job.corpus.schema.names, None
    if "prompt_ids" in names:
        if packings[0].overlong != "cut":
            raise OptionError(
                "--overlong is for documents, and these rows are preferences. Leave it out.", "PACK-18"
            )
        lengths, results = _pair_results(job, packings, batch_size)
        advice = _recommend_for_pairs(results, int(lengths.sum()))
    else:
        lengths, results = _document_results(job, packings, batch_size)
        is_chat = job.corpus.has_chats or "assistant_masks" in names
        has_prompts = is_chat or bool(set(TARGET_COLUMNS) & set(names))
        advice = recommend(results, int(lengths.sum()), whole_examples=has_prompts)
        if has_prompts or "prefix_group" in names:
            repetition = _measure_repetition(TokenStore(job.corpus.table), lengths)
            advice += _recommend_sharing(repetition)
        if (
            is_chat
            and _choose(results, int(lengths.sum()))[0]["unpacked"]["truncated"]
            and packings[0].overlong == "cut"
        ):
            advice += _FOR_LONG_CHATS
    facts = {
        "sampled_from": job.corpus.sampled_from,
        "bad_rows": job.corpus.bad_rows,
        "batch_size": batch_size,
        "repetition": repetition,
    }
    return describe_lengths(lengths) | facts | {"results": results, "recommendation": advice}, lengths


def _measure_repetition(store: TokenStore, lengths: Ints) -> Repetition:
    """Within each group, as ``use_packing`` shares by default. Without groups, among the first documents."""
    if "prefix_group" in store.present_columns():
        groups, trees = len(set(store.read_column("prefix_group"))), store.trees()
    else:
        count = max(1, int(np.searchsorted(np.cumsum(lengths), _UNGROUPED_TOKENS)))
        groups, trees = 0, store.take_examples(np.arange(count)).trees(share=True)
    tokens = int(trees.lengths.sum())
    return {
        "groups": groups,
        "documents": len(trees.lengths),
        "tokens": tokens,
        "distinct_tokens": tokens - int(trees.shared.sum()),
    }


def _recommend_sharing(repetition: Repetition) -> str:
    saving = repetition["tokens"] / max(1, repetition["distinct_tokens"])
    if repetition["groups"]:
        return (
            f" Those figures are for flat rows. use_packing packs each prefix_group as a tree, which computes up to "
            f"{saving:.1f} times fewer tokens."
        )
    if saving < _WORTH_SHARING:
        return ""
    return f" Many documents begin alike, so use_packing(share=True) computes up to {saving:.1f} times fewer tokens."


def _pair_results(
    job: Job, packings: Sequence[PackingOptions], batch_size: int
) -> tuple[Ints, list[Comparison]]:
    """Pairs are not packed. Each counts as its two rows, and a labelled example as one."""
    store = TokenStore(job.corpus.table)
    prompt, *sides = (
        lists_of(store, name).lengths
        for name in (*PAIR_IDS, "completion_ids")
        if name in store.present_columns()
    )
    lengths = np.stack([prompt + side for side in sides], axis=1)[permutation(len(store), 0)].ravel()
    results: list[Comparison] = []
    for options in packings:
        mode = cast(TruncationMode, options.truncation_mode)
        collator = PreferenceCollator(
            0, max_length=options.max_length, truncation_mode=mode, return_tensors="np"
        )
        untrainable = collator.screen(store, untrainable="keep")[1].untrainable
        unpacked = _unpacked(lengths, options.max_length, untrainable, batch_size, rows_each=len(sides))
        sharing = _predict_sharing(store, collator, batch_size)
        results.append(
            {"max_length": options.max_length, "unpacked": unpacked, "strategies": {}, "sharing": sharing}
        )
    return lengths, results


def _predict_sharing(store: TokenStore, collator: PreferenceCollator, batch_size: int) -> Sharing:
    picked = permutation(len(store), 0)[:_SHARED_PAIRS]
    sharing: Sharing = {"pairs": len(picked), "positions": 0, "tokens": 0, "tokens_computed": 0}
    for first in range(0, len(picked), batch_size):
        with warnings.catch_warnings(
            action="ignore", category=BatchSpecWarning
        ):  # Untrainable pairs are counted.
            batch = collator.gather(store, picked[first : first + batch_size])
        is_real = batch["attention_mask"] == 1
        tree = plan_prefixes(
            batch["input_ids"][is_real], is_real.nonzero()[1], offsets_of(is_real.sum(axis=1))
        )
        sharing["positions"] += is_real.size
        sharing["tokens"] += len(tree.nodes)
        sharing["tokens_computed"] += int(tree.lengths.sum())
    return sharing


def _recommend_for_pairs(results: Sequence[Comparison], tokens: int) -> str:
    result, caveats = _choose(results, tokens)
    wasted, sharing = 1 - result["unpacked"]["fill"], result["sharing"]
    computed = sharing["tokens_computed"] / max(1, sharing["positions"])
    return (
        f"Use {result['max_length']:,}, where use_sharing would compute {computed:.0%} of the positions, and "
        f"padding_free would save {wasted:.0%} of them{caveats}."
    )
