"""Planted faults: adapters that are the reference but for one mistake, each with the rule that must catch it."""

from itertools import accumulate, pairwise
from types import SimpleNamespace

import numpy as np

from batchspec.conformance.adapters import reference as right
from batchspec.conformance.values import plain
from batchspec.spec import BatchSpecError

X = -100
FAULTS = {}


def plant(rule, name, function, wrong, **more):
    """`wrong` takes the right function, the input and the options."""

    def faulty(data, **options):
        def correct(given=data, **changes):
            return {
                key: value
                for key, value in plain(getattr(right, function)(given, **options | changes)).items()
                if key != "ledger"
            }

        return wrong(correct, data, SimpleNamespace(get=options.get, **options))

    assert name not in FAULTS
    FAULTS[name] = rule, SimpleNamespace(**{function: faulty}, **more)


def edited(key, change):
    """The right result, with one key's rows changed."""

    def wrong(correct, data, options):
        result = correct()
        return result | ({key: [change(row) for row in result[key]]} if key in result else {})

    return wrong


def ignoring(**defaults):
    return lambda correct, data, options: correct(
        **{name: value for name, value in defaults.items() if options.get(name) is not None}
    )


def without(*keys):
    return lambda correct, data, options: correct(
        [{k: v for k, v in each.items() if k not in keys} for each in data]
    )


def lenient(correct, data, options):
    try:
        return correct()
    except BatchSpecError:
        return {"input_ids": [], "seq_lengths": []}


def rows_changed(change):
    return lambda correct, data, options: {key: change(rows) for key, rows in correct().items()}


def split_at_zero(correct, data, options):
    rows = correct()["input_ids"]
    ends = [sorted({0, len(row), *(at + 1 for at, token in enumerate(row) if token == 0)}) for row in rows]
    return {"input_ids": rows, "seq_lengths": [[b - a for a, b in pairwise(own)] for own in ends]}


def empty_segments(correct, data, options):
    result = correct()
    return result | {"seq_lengths": [row + [0] * data.count([]) for row in result.get("seq_lengths", [])]}


def alone(correct, data, options):
    parts = [correct([ids]) for ids in data]
    return {key: [row for part in parts for row in part[key]] for key in correct()}


for rule, name, wrong in [
    ("PACK-1", "one token too many", lambda c, d, o: c(max_length=o.max_length + 1)),
    ("PACK-2", "drops the last row", rows_changed(lambda rows: rows[:-1] or rows)),
    ("PACK-2", "repeats a row", rows_changed(lambda rows: rows + rows[3:4])),
    ("PACK-2", "takes token 0 for padding", lambda c, d, o: c([[t for t in ids if t] for ids in d])),
    (
        "PACK-2",
        "merges equal documents",
        lambda c, d, o: c([list(ids) for ids in dict.fromkeys(map(tuple, d))]),
    ),
    (
        "PACK-2",
        "stores ids in 16 bits",
        edited("input_ids", lambda row: np.array(row).astype(np.uint16).tolist()),
    ),
    ("PACK-2", "loses all after 2,000 documents", lambda c, d, o: c(d[:2000])),
    ("PACK-3", "keeps empty segments", empty_segments),
    (
        "PACK-3",
        "crashes on only empty documents",
        lambda c, d, o: c() | {"longest": max(len(ids) for ids in d if ids)},
    ),
    ("PACK-4", "finds boundaries by value", split_at_zero),
    ("PACK-4", "one segment a row", edited("seq_lengths", lambda row: [sum(row)])),
    ("PACK-4", "lengths in another order", edited("seq_lengths", sorted)),
    ("PACK-5", "packing ignores keep_end", ignoring(truncation_mode="keep_start")),
    ("PACK-6", "never combines", alone),
    (
        "PACK-6",
        "nothing combined above a power of two",
        lambda c, d, o: alone(c, d, o) if o.max_length in (9, 17, 33) else c(),
    ),
    ("PACK-7", "splitting cuts", lambda c, d, o: c(strategy=o.strategy.removesuffix("_split"))),
    ("PACK-8", "wrapping reorders", lambda c, d, o: c(sorted(d, key=len))),
    ("PACK-9", "a hidden window of 1,000", lambda c, d, o: c(window=o.get("window", 1000))),
    ("PACK-9", "ignores the window", ignoring(window=None)),
]:
    plant(rule, name, "pack", wrong)
plant("PACK-10", "labels stay behind", "pack_columns", edited("labels", sorted))
plant("PACK-11", "takes a length of -1", "pack", lenient, refuses_bad_input=True)
plant(
    "PACK-12",
    "lets nulls pass",
    "pack",
    lambda c, d, o: c([[t or 0 for t in ids] for ids in d]),
    refuses_bad_input=True,
)
plant("PACK-13", "packs packed rows", "pack_columns", without("seq_lengths"), refuses_bad_input=True)


def pads_past_the_bound(correct, data, options):
    batch = correct(pad_to_multiple_of=None)
    spare = -len(batch["input_ids"][0]) % options.get("pad_to_multiple_of", 1)
    return batch | {"input_ids": [row + [0] * spare for row in batch["input_ids"]]}


def masks_by_value(correct, data, options):
    batch = correct()
    return batch | {
        "labels": [[X if t == options.pad_token_id else t for t in row] for row in batch["labels"]]
    }


def pads_on_the_left(correct, data, options):
    batch = correct()
    counts = [sum(mask) for mask in batch["attention_mask"]]
    return {key: [row[n:] + row[:n] for row, n in zip(rows, counts)] for key, rows in batch.items()}


def taken_from(key, **changes):
    """The right result, but for one key, which was made under other options."""
    return lambda correct, data, options: correct() | {key: correct(**changes)[key]}


def merges_short_segments(correct, data, options):
    batch = correct()
    if "cu_seq_lens_q" in batch:
        bounds = batch["cu_seq_lens_q"]
        batch["cu_seq_lens_q"] = [0, *(b for a, b in pairwise(bounds) if b - a > 1 or b == bounds[-1])]
    return batch


def unmasked_boundaries(correct, data, options):
    batch = correct()
    if "position_ids" in batch:
        rows = zip(batch["input_ids"], batch["labels"], batch["position_ids"])
        batch["labels"] = [[t if p == 0 else y for t, y, p in zip(*row)] for row in rows]
    return batch


def all_ones_mask(correct, data, options):
    batch = correct()
    return {"attention_mask": [[1] * len(row) for row in batch["input_ids"]]} | batch


def floats_when_empty(correct, data, options):
    batch = correct()
    return batch | {
        "input_ids": np.array(
            batch["input_ids"], float if any(not len(e["input_ids"]) for e in data) else int
        )
    }


def keeps_the_type(correct, data, options):
    batch = correct()
    return batch | {"labels": np.array(batch["labels"]).astype(getattr(data[0]["input_ids"], "dtype", int))}


def changes_its_input(correct, data, options):
    batch = correct()
    data[0].pop("labels", None)
    return batch


for rule, name, wrong in [
    ("TRUNC-1", "ignores keep_end", ignoring(truncation_mode="keep_start")),
    ("TRUNC-2", "ignores max_length", ignoring(max_length=None)),
    ("TRUNC-2", "pads past max_length", pads_past_the_bound),
    ("TRUNC-4", "cuts labels from the other end", taken_from("labels", truncation_mode="keep_start")),
    (
        "TRUNC-5",
        "cuts rows but not segments",
        lambda c, d, o: c() | {"position_ids": c(truncation_mode="keep_start").get("position_ids")},
    ),
    ("TRUNC-8", "trains on nothing", ignoring(untrainable="keep")),
    ("COLL-1", "masks the end token", masks_by_value),
    ("COLL-1", "keeps the first label under left padding", pads_on_the_left),
    ("COLL-2", "ignores completion_mask", without("completion_mask")),
    ("COLL-2", "shifts the labels", edited("labels", lambda row: [*row[1:], X])),
    ("COLL-3", "ignores the multiple", ignoring(pad_to_multiple_of=None)),
    ("COLL-4", "positions run on", edited("position_ids", lambda row: list(range(len(row))))),
    ("COLL-5", "unmasked boundaries", unmasked_boundaries),
    ("COLL-6", "merges one-token segments", merges_short_segments),
    ("COLL-6", "max_length_q too small", lambda c, d, o: c() | {"max_length_q": 1}),
    ("COLL-7", "an all-ones mask", all_ones_mask),
    ("COLL-8", "ignores padding_free", ignoring(padding_free=False)),
    ("COLL-9", "trains on supplied padding", without("attention_mask")),
    ("COLL-12", "float ids", floats_when_empty),
    ("COLL-12", "labels in uint16", keeps_the_type),
    ("COLL-13", "changes its input", changes_its_input),
]:
    plant(rule, name, "collate_sft", wrong)
for rule, name in [
    ("TRUNC-3", "takes a length of 0"),
    ("TRUNC-9", "drops in a collator"),
    ("COLL-14", "takes short labels"),
]:
    plant(rule, name, "collate_sft", lenient, refuses_bad_input=True)
plant(
    "COLL-15",
    "ignores a piece's start",
    "gather_rows",
    lambda c, d, o: c(d | {"rows": [[[i, 0, n] for i, _, n in row] for row in d["rows"]]}),
)


def interleaves(correct, data, options):
    return {
        key: [row for pair in zip(rows[: len(data)], rows[len(data) :]) for row in pair] or rows
        for key, rows in correct().items()
    }


def adds_arrays(correct, data, options):
    summed = [{**e, "prompt_ids": [], "chosen_ids": e["prompt_ids"] + e["chosen_ids"]} for e in data]
    return correct(summed) if hasattr(data[0]["prompt_ids"], "dtype") else correct()


for rule, name, wrong in [
    ("TRUNC-6", "cuts the prompt of both", lambda c, d, o: c(align_prompts=True)),
    ("TRUNC-7", "ignores align_prompts", ignoring(align_prompts=False)),
    ("COLL-10", "interleaves the sides", interleaves),
    ("COLL-10", "loses the log-probabilities", without("ref_chosen_logps")),
    ("COLL-12", "adds arrays", adds_arrays),
]:
    plant(rule, name, "collate_preference", wrong)
plant("COLL-11", "loses the margin", "collate_reward", without("margin"))

for rule, name, wrong in [
    ("VIS-1", "keeps the end with images", without("image_spans")),
    ("VIS-2", "zeroes the token types", edited("token_type_ids", lambda row: [0] * len(row))),
    ("VIS-3", "emits half an image", without("image_spans")),
    ("VIS-4", "trains on placeholders", without("image_spans")),
]:
    plant(rule, name, "collate_vision_sft", wrong)
plant(
    "VIS-5", "takes spans past the end", "collate_vision_sft", without("image_spans"), refuses_bad_input=True
)


def shortest_first(correct, data, options):
    rows = []
    for document in range(len(data)):
        sizes = sorted(length for [[own, _, length]] in correct()["rows"] if own == document)
        rows += [[[document, start, size]] for start, size in zip(accumulate(sizes, initial=0), sizes)]
    return rows


def steps_changed(change):
    return lambda correct, data, options: change(correct()["steps"])


def lengths_of(step):
    return step[0][0][2]


def takes_turns(steps):
    buckets = [
        [step for step in steps if lengths_of(step) == length]
        for length in sorted(set(map(lengths_of, steps)))
    ]
    return [bucket[turn] for turn in range(len(steps)) for bucket in buckets if turn < len(bucket)]


def float_odds(correct, data, options):
    odds = options.get("curriculum")
    return correct(curriculum=[own % 2**64 + 1 for own in odds]) if isinstance(odds, list) else correct()


plant("DD-1", "shortest piece first", "decompose", shortest_first)
plant("DD-2", "keeps the tail", "decompose", lambda c, d, o: c(min_length=1))
plant("DD-3", "reads past the document", "decompose", ignoring(next_token=False))
plant(
    "DD-10",
    "averages rows, not pieces",
    "average_lengths",
    lambda c, d, o: c([[[0, 0, sum(p[2] for p in row)]] for row in d]),
)
plant("DD-11", "shifts labels twice", "dd_batch", lambda c, d, o: c() | {"labels": c()["shift_labels"]})
for rule, name, wrong in [
    ("DD-4", "a fixed number of rows", steps_changed(lambda steps: [step[:1] for step in steps])),
    (
        "DD-5",
        "draws with replacement",
        steps_changed(lambda steps: [[step[0]] * len(step) for step in steps]),
    ),
    ("DD-6", "ignores the mixture", ignoring(mixture=None)),
    ("DD-6", "rounds the steps up", steps_changed(lambda steps: steps + steps[:1])),
    ("DD-7", "ignores the cycles", ignoring(cycles=1)),
    ("DD-8", "ignores the curriculum", ignoring(curriculum="grow_p2")),
    ("DD-8", "ignores scale_odds", ignoring(scale_odds=False)),
    ("DD-9", "buckets take turns", steps_changed(takes_turns)),
    ("DD-12", "drops the tails anyway", ignoring(tails="drop")),
    ("STEP-14", "shuffles all the shards together", ignoring(shard_window=None, shard_sizes=None)),
    ("RAND-1", "adds the epoch to the seed", lambda c, d, o: c(seed=o.seed + o.get("epoch", 0), epoch=0)),
    ("RAND-2", "loses an item just past 2^k", lambda c, d, o: c(d[:256] if len(d) == 257 else d)),
    ("RAND-2", "does not shuffle", steps_changed(sorted)),
    ("RAND-3", "odds overflow 64 bits", float_odds),
    ("STEP-1", "every rank is rank 0", ignoring(rank=0)),
    ("STEP-1", "ranks have their own seeds", lambda c, d, o: c(seed=o.seed + o.get("rank", 0))),
    ("STEP-2", "ignores the epoch", ignoring(epoch=0)),
    ("STEP-2", "ignores the seed", ignoring(seed=0)),
]:
    plant(rule, name, "dd_steps", wrong)
for rule, name, wrong in [
    ("STEP-3", "resumes in the first epoch", lambda d, **o: right.dd_resume(d, **o | {"epoch": 0})),
    ("STEP-3", "replays a step", lambda d, **o: right.dd_resume(d, **o | {"stop": max(0, o["stop"] - 1)})),
    ("STEP-4", "takes a foreign state", lambda d, **o: right.dd_resume(d, **o | o["changes"])),
]:
    FAULTS[name] = rule, SimpleNamespace(dd_resume=wrong, dd_steps=right.dd_steps)

plant("PACK-14", "tight is worse", "pack", lambda c, d, o: alone(c, d, o) if o.strategy == "tight" else c())
plant(
    "PACK-15",
    "bounds by tokens alone",
    "plan_packing",
    lambda c, d, o: c() | {"lower_bound": -(-sum(d) // o.max_length)},
)
plant("PACK-16", "leaves no room for padding", "pack", ignoring(segment_multiple=None))
plant("PACK-17", "ignores the cap", "plan_packing", ignoring(max_images=None))
plant(
    "COLL-16",
    "gives padded offsets twice",
    "collate_sft",
    lambda c, d, o: c() | {"cu_seq_lens_unpadded": c().get("cu_seq_lens_q")},
)
plant(
    "COLL-17",
    "numbers sides by pair",
    "collate_preference",
    edited("side_ids", lambda row: [min(side, 0) for side in row]),
)
plant(
    "COLL-18",
    "a causal mask",
    "collate_preference",
    edited("attention_mask", lambda row: [np.triu(np.full(np.shape(row)[1:] or (1, 1), -1e9), 1)]),
)
plant("COLL-19", "weighs by token", "collate_sft", ignoring(weighting="token"))
plant(
    "VIS-6",
    "packs placeholders as targets",
    "gather_rows",
    lambda c, d, o: c(d | {"examples": [{"input_ids": e["input_ids"]} for e in d["examples"]]}),
)
plant("STEP-5", "a short first step", "packed_steps", steps_changed(lambda steps: [steps[0][:1], *steps[1:]]))
plant("STEP-9", "drops the last step unasked", "packed_steps", lambda c, d, o: c(drop_last=len(d) > 8))
plant("STEP-9", "gives the last step to the first rank", "packed_steps", lambda c, d, o: c(evaluation=True))
plant(
    "STEP-11",
    "drops the last rows of a stream",
    "packed_steps",
    lambda c, d, o: c(drop_last=o.get("window") == 2),
)
plant("STEP-10", "cuts unasked", "packed_steps", lambda c, d, o: c(overlong="cut"), refuses_bad_input=True)
plant("COLL-20", "ignores loss_mask", "collate_sft", without("loss_mask"), refuses_bad_input=True)
plant("COLL-21", "ignores position_ids", "collate_sft", without("position_ids"), refuses_bad_input=True)
plant(
    "COLL-22",
    "crashes on a rank with no rows",
    "gather_rows",
    lambda c, d, o: c(d | {"rows": list(filter(None, d["rows"]))}),
)
plant(
    "STEP-6",
    "only reorders rows",
    "packed_steps",
    lambda c, d, o: c(epoch=0)["steps"][:: -1 if o.get("epoch") else 1],
)
plant(
    "STEP-7",
    "repeats rows to fill a step",
    "packed_steps",
    steps_changed(lambda steps: [[row or step[0] for row in step] for step in steps]),
)
plant("STEP-8", "ignores balanced", "packed_steps", ignoring(balanced=False))
