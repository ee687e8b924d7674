"""Faults fail the safe level wherever they hide."""

import random
from itertools import accumulate
from types import SimpleNamespace

import numpy as np
import pytest

from batchspec.conformance.adapters import reference as right
from tests.conformance import designs
from tests.conformance.designs import Collator, Repacking, X, offsets, only, sampler_of, sees
from tests.conformance.running import result_of


def changed(key, change):
    return Collator(lambda batch: batch | {key: change(batch)})


class Buffered(Collator):
    def __init__(self):
        buffers = {}

        def present(batch):
            for key, values in batch.items():
                buffers.setdefault((key, values.shape), values)[:] = values
            return {key: buffers[key, values.shape] for key, values in batch.items()}

        super().__init__(present)


def wrong_when(function, applies, **changes):
    """The reference, with other options where `applies` says so."""

    def faulty(data, **options):
        return getattr(right, function)(data, **options | (changes if applies(options) else {}))

    return SimpleNamespace(**{function: faulty})


def forgets_when_flat(examples, **options):
    if options.get("padding_free"):
        examples = [{key: own[key] for key in own if key != "completion_mask"} for own in examples]
    return right.collate_sft(examples, **options)


def first_image_only(examples, **options):
    return right.collate_sft([own | {"image_spans": own["image_spans"][:1]} for own in examples], **options)


def images_backwards(examples, **options):
    order = [
        [number, image] for number, own in enumerate(examples) for image in range(len(own["image_spans"]))
    ]
    return right.collate_sft(examples, **options) | {"image_order": order[::-1]}


def only_chosen_sorted(examples, **options):
    batch, count = right.collate_preference(examples, **options), len(examples)
    order = [*np.argsort(np.sum(batch["attention_mask"][:count], axis=1)), *range(count, 2 * count)]
    return batch | {
        key: np.array(batch[key])[order] for key in ("input_ids", "attention_mask", "completion_mask")
    }


def weights_stay_behind(examples, **options):
    packed = right.pack_weighted(examples, **options)
    return packed | {"seq_weights": [sorted(row) for row in packed["seq_weights"]]}


def loses_a_full_last_piece(documents, **options):
    limit = options["max_length"]
    cut = [ids[:-limit] if len(ids) > 2 * limit and not len(ids) % limit else ids for ids in documents]
    return right.pack(cut, **options)


def replays_a_finished_epoch(lengths, stop, changes, **options):
    steps = right.dd_steps(lengths, **options | changes)["steps"]
    return steps[stop % len(steps) :]


class EpochOnRankZero(Repacking):
    def set_epoch(self, epoch):
        super().set_epoch(epoch if self.rank == 0 else 0)


class SkipsInEveryEpoch(Repacking):
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        skip = self.skip
        yield from super().__iter__()
        self.skip = skip


class CountsFromTheRestart(Repacking):
    def __iter__(self):
        for self.done, step in enumerate(list(super().__iter__()), 1):
            yield step


class CachedLength(Repacking):
    def steps(self):
        first = Repacking(self.lengths, self.max_length, self.rows_per_step, self.seed, 0, 1)
        return super().steps()[: len(first.steps())]


class ShufflesInPlace(Repacking):
    def shuffled(self, pieces):
        self.order = super().shuffled(getattr(self, "order", pieces))
        return self.order


class DropsBeforeShuffling(Repacking):
    def shuffled(self, pieces):
        return super().shuffled(pieces[: len(pieces) - len(pieces) % self.rows_per_step])


class TwoOrders(Repacking):
    def shuffled(self, pieces):
        return random.Random(f"{self.seed} {self.epoch % 2}").sample(pieces, len(pieces))


class GlobalGenerator(Repacking):
    def __iter__(self):
        steps, shared = self.steps(), GlobalGenerator.shared
        shared.seed(self.epoch)
        while steps:
            yield steps.pop(shared.randrange(len(steps)))

    shared = random.Random()


class TakesAnyData(Repacking):
    def identity(self):
        return [len(self.lengths), self.max_length, self.rows_per_step]


class CrossingPipeline(designs.Pipeline):
    def present(self, batch):
        return super().present(batch | {"labels": np.where(batch["segment_ids"], batch["input_ids"], X)})


class LosingPipeline(designs.Pipeline):
    sampler = CachedLength


def scatters_when_alone(lengths, **options):
    return right.plan_micro_batches(
        lengths, **{key: options[key] for key in options if key in ("max_tokens", "world_size")}
    )


def weights_by_position(sources, weights, **options):
    if isinstance(weights, dict) and len(weights) == len(sources):
        weights = dict(zip(sources, weights.values()))
    return right.mixed_steps(sources, weights=weights, **options)


def forgets_weights_when_cutting(messages, **options):
    if "max_length" in options:
        messages = [{"role": own["role"], "content": own["content"]} for own in messages]
    return right.render_chat(messages, **options)


def one(function, faulty, **more):
    return SimpleNamespace(**{function: faulty}, **more)


class DropsTheShortest(Repacking):
    def shuffled(self, pieces):
        longest = sorted(super().shuffled(pieces), key=lambda piece: -piece[2])
        return super().shuffled(longest[: len(pieces) - len(pieces) % self.rows_per_step])


def floats_in_half(documents, **options):
    packed = right.pack_columns(documents, **options)
    return packed | {"weight": [np.float16(row).tolist() for row in packed["weight"]]}


def skips_empty_answers(messages, **options):
    return right.render_chat([own if own["content"] else own | {"weight": 0} for own in messages], **options)


def weights_are_not_cut(examples, **options):
    """The segments that keep_end leaves get the weights of the first ones."""
    moved = []
    for example in examples:
        if "seq_weights" in example and options.get("truncation_mode") == "keep_end":
            cut = len(example["input_ids"]) - (options["max_length"] or 10**9)
            gone = sum(end <= cut for end in accumulate(example["seq_lengths"]))
            example = example | {"seq_weights": np.roll(example["seq_weights"], gone).tolist()}
        moved.append(example)
    return right.collate_sft(moved, **options)


def skips_steps_of_filler(examples, **options):
    return [
        batch for batch in right.epoch_batches(examples, **options) if np.any(np.array(batch["labels"]) != X)
    ]


def keeps_the_weights_of_empty_segments(examples, **options):
    def without_empty(example):
        lengths = [length for length in example["seq_lengths"] if length]
        return example | {"seq_lengths": lengths, "seq_weights": example["seq_weights"][: len(lengths)]}

    return right.collate_sft(
        [without_empty(own) if "seq_weights" in own else own for own in examples], **options
    )


def spans_count_padding(examples, **options):
    def moved(example):
        shift = example.get("attention_mask", [1]).index(1)
        spans = [[start - shift, end - shift] for start, end in example["image_spans"] if start >= shift]
        return example | {"image_spans": spans}

    return right.collate_vision_sft(list(map(moved, examples)), **options)


def columns_are_not_aligned(examples, **options):
    if options.get("align_prompts") and "prompt_score" in examples[0]:
        examples = [own | {"prompt_score": own["prompt_score"][::-1]} for own in examples]
    return right.collate_preference(examples, **options)


def weights_of_the_first_window(documents, **options):
    weights = [own["example_weight"] for own in documents[:1000]]
    moved = [own | {"example_weight": weights[number % 1000]} for number, own in enumerate(documents)]
    return right.pack_weighted(moved, **options)


def balances_before_dropping(lengths, **options):
    if options.get("balanced"):
        shortest = sorted(lengths)[: len(lengths) % options["rows_per_step"]]
        lengths = [0 if length in shortest else length for length in lengths]
    return right.packed_steps(lengths, **options)


class PipelineDropsTheShortest(designs.Pipeline):
    sampler = DropsTheShortest


HIDDEN = {
    "an empty segment's weight stays": (
        one("collate_sft", keeps_the_weights_of_empty_segments),
        "COLL-2/packed-combined",
        "weight",
    ),
    "image spans count padding": (
        one("collate_vision_sft", spans_count_padding),
        "VIS-4/images-combined",
        "padding",
    ),
    "a column is not aligned": (
        one("collate_preference", columns_are_not_aligned),
        "COLL-10/pairs-combined",
        "score",
    ),
    "weights by the place in a window": (
        one("pack_weighted", weights_of_the_first_window),
        "COLL-19/thousands-of-weights",
        "seq_weights",
    ),
    "balances before it drops": (
        one("packed_steps", balances_before_dropping),
        "STEP-5/leftovers",
        "every epoch",
    ),
    "a pipeline drops the shortest": (PipelineDropsTheShortest(), "STEP-5/pipeline-leftovers", "every epoch"),
    "weights are not cut": (one("collate_sft", weights_are_not_cut), "COLL-2/packed-combined", "weight"),
    "a rank skips a step of filler": (
        one("epoch_batches", skips_steps_of_filler),
        "STEP-7/pipeline-evaluation",
        "unequal numbers of steps",
    ),
    "a mask with a window of 4,096": (
        changed("attention_mask", lambda batch: np.triu(sees(batch), -4095)),
        "COLL-1/real-sizes",
        "only part of its document",
    ),
    "drops the shortest rows": (sampler_of(DropsTheShortest), "STEP-5/leftovers", "every epoch"),
    "floats in half precision": (one("pack_columns", floats_in_half), "PACK-10/columns", "columns"),
    "an empty answer is no target": (
        one("render_chat", skips_empty_answers),
        "CHAT-1/awkward-chats",
        "targets",
    ),
    "positions in int16": (
        changed("position_ids", lambda batch: batch["position_ids"].astype(np.int16)),
        "COLL-4/real-sizes-packed",
        "positions do not count",
    ),
    "positions in uint16": (
        changed("position_ids", lambda batch: batch["position_ids"].astype(np.uint16)),
        "COLL-4/real-sizes-flat",
        "a target crosses",
    ),
    "segment ids in a byte": (
        changed("segment_ids", lambda batch: batch["segment_ids"].astype(np.uint8)),
        "COLL-4/real-sizes-packed",
        "two segments one id",
    ),
    "offsets in int16": (
        changed("cu_seqlens", lambda batch: offsets(batch).astype(np.int16)),
        "COLL-4/real-sizes-flat",
        "not 32-bit integers",
    ),
    "ids through float32": (
        changed("input_ids", lambda batch: batch["input_ids"].astype(np.float32).astype(int)),
        "COLL-1/padded",
        "the right tokens",
    ),
    "a mask that is not causal": (
        changed("attention_mask", lambda batch: sees(batch) | sees(batch).swapaxes(2, 3)),
        "COLL-7/packed",
        "sees later ones",
    ),
    "a mask of floats 0 and 1": (
        changed("attention_mask", lambda batch: sees(batch).astype(float)),
        "COLL-7/packed",
        "documents see each other",
    ),
    "a mask with a window": (
        changed("attention_mask", lambda batch: np.triu(sees(batch), -255)),
        "COLL-4/real-sizes-packed",
        "only part of its document",
    ),
    "the first label under left padding": (
        Collator(
            lambda batch: (
                only(batch)
                | {
                    "labels": np.where(batch["segment_ids"], batch["input_ids"], X),
                    "attention_mask": batch["segment_ids"],
                }
            ),
            left=True,
        ),
        "COLL-1/pad-equals-eos",
        "predicted from padding",
    ),
    "left padding with no mask": (Collator(only, left=True), "COLL-1/pad-equals-eos", "see padding"),
    "labels and shifted labels differ": (
        changed("shift_labels", lambda batch: batch["labels"]),
        "COLL-2/from-labels",
        "labels and the shifted labels",
    ),
    "a buffer that is used again": (Buffered(), "COLL-13/padded-again", "changes when the next"),
    "flat batches forget the mask": (
        one("collate_sft", forgets_when_flat),
        "COLL-2/flat-combined",
        "should be masked",
    ),
    "keep_end is lost beside a multiple": (
        wrong_when(
            "collate_sft", lambda options: "pad_to_multiple_of" in options, truncation_mode="keep_start"
        ),
        "COLL-2/padded-combined",
        "the right tokens",
    ),
    "only the first image is masked": (
        one("collate_vision_sft", first_image_only),
        "VIS-4/images-combined",
        "masked",
    ),
    "only the first image is kept whole": (
        one("collate_vision_sft", first_image_only),
        "VIS-3/several-images",
        "",
    ),
    "images in another order": (
        one("collate_vision_sft", images_backwards),
        "VIS-4/images-combined",
        "order",
    ),
    "only the chosen rows are sorted": (
        one("collate_preference", only_chosen_sorted),
        "COLL-10/pairs-combined",
        "sides",
    ),
    "weights stay behind": (
        one("pack_weighted", weights_stay_behind),
        "COLL-19/edges-of-weights",
        "seq_weights",
    ),
    "a full last piece is lost": (one("pack", loses_a_full_last_piece), "PACK-2/edges-of-ids", "tokens are"),
    "the epoch reaches only rank 0": (sampler_of(EpochOnRankZero), "STEP-1/many-packed-ranks", ""),
    "the seed reaches only the first ranks": (
        wrong_when("dd_steps", lambda options: options.get("rank", 0) >= 8, seed=1),
        "STEP-1/many-ranks",
        "the ranks together",
    ),
    "a finished epoch is replayed": (
        one("dd_resume", replays_a_finished_epoch, dd_steps=right.dd_steps),
        "STEP-3/dd-anywhere",
        "rest of the run",
    ),
    "every later epoch skips": (
        sampler_of(SkipsInEveryEpoch),
        "STEP-3/packed-one-sampler",
        "after a restart",
    ),
    "a state counts from the restart": (
        sampler_of(CountsFromTheRestart),
        "STEP-3/packed-one-sampler",
        "restart",
    ),
    "a cached length": (sampler_of(CachedLength), "STEP-5/every-epoch", "left out"),
    "shuffles in place": (
        sampler_of(ShufflesInPlace),
        "STEP-2/packed-one-sampler",
        "depends on the epochs before",
    ),
    "samplers share a generator": (sampler_of(GlobalGenerator), "STEP-2/packed-one-sampler", "disturb"),
    "drops before it shuffles": (sampler_of(DropsBeforeShuffling), "STEP-5/leftovers", "every epoch"),
    "two orders take turns": (sampler_of(TwoOrders), "STEP-2/many-packed-epochs", "replays"),
    "takes a state from other data": (sampler_of(TakesAnyData), "STEP-4/packed-other-data", "not refused"),
    "a pipeline's targets cross": (CrossingPipeline(), "PACK-2/pipeline", "crosses"),
    "a pipeline loses rows": (LosingPipeline(), "STEP-5/pipeline-epochs", "in no batch"),
    "scatters groups": (
        one("plan_micro_batches", scatters_when_alone),
        "MICRO-1/rollouts",
        "group that fits",
    ),
    "takes weights by position": (
        one("mixed_steps", weights_by_position),
        "MIX-6/real-mixtures",
        "far from its share",
    ),
    "a cut chat forgets weights": (
        one("render_chat", forgets_weights_when_cutting),
        "CHAT-1/awkward-chats",
        "targets",
    ),
}


@pytest.mark.parametrize("name", HIDDEN)
def test_a_hidden_fault_is_found(name):
    adapter, check, words = HIDDEN[name]
    result = result_of(adapter, check)
    assert (result.status, result.trivial) == ("failed", False)
    assert words in result.message
    assert "the adapter raised" not in result.message
