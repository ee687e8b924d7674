"""Hypothesis strategies that several test modules use."""

from itertools import pairwise

from hypothesis import settings
from hypothesis import strategies as st

from batchspec.spec.options.decomposition import CURRICULA
from batchspec.spec.options.packing import OVERLONG_POLICIES, TRUNCATION_MODES
from batchspec.spec.strategies import STRATEGIES


def quick_with(examples):
    """Settings for a costly property: fewer examples in the quick profile, and as many as any in the deep one."""
    return settings(max_examples=examples) if settings.default.derandomize else settings()


# The sizes straddle the words and the levels of the planner's bitsets.
WIDE = st.sampled_from([63, 64, 65, 127, 129, 4095, 4096, 4097, 131_072, 262_145])


@st.composite
def packing_cases(draw, max_lengths=None):
    """Lengths, with repeats and with edges of max_length, and the options of plan_packing."""
    max_length = draw(st.integers(1, 24) if max_lengths is None else max_lengths)
    edges = [0, 1, max_length // 2, max_length - 1, max_length, max_length + 1, 2 * max_length]
    length = st.integers(0, max_length) | st.integers(0, 3 * max_length) | st.sampled_from(edges)
    runs = draw(st.lists(st.tuples(length, st.integers(1, 4)), max_size=20))
    lengths = draw(st.permutations([length for length, times in runs for _ in range(times)]))
    options = {
        "max_length": max_length,
        "strategy": draw(st.sampled_from(list(STRATEGIES))),
        "truncation_mode": draw(st.sampled_from(TRUNCATION_MODES)),
        "window": draw(st.none() | st.integers(1, 30)),
        "segment_multiple": draw(
            st.sampled_from([None, None, *(m for m in (2, 3, 4) if max_length % m == 0)])
        ),
        "overlong": "cut",
    }
    if STRATEGIES[options["strategy"]].truncates and options["truncation_mode"] == "keep_start":
        options["overlong"] = draw(st.sampled_from(OVERLONG_POLICIES))
    if options["overlong"] == "error":  # Every case can be planned.
        lengths = [min(length, max_length) for length in lengths]
    return lengths, options


# Few distinct ids, so that rows become equal and tokens equal the padding.
IDS = st.integers(0, 3) | st.sampled_from([100, 65_535, 2**31, 2**63 - 1])
NUMBERS = st.floats(-50, 50)


def exactly(elements, size):
    return st.lists(elements, min_size=size, max_size=size)


@st.composite
def collator_options(draw, images=False):
    multiple = draw(st.none() | st.integers(1, 4))
    max_length = draw(st.none() | st.integers(1, 12 // (multiple or 1)).map(lambda n: n * (multiple or 1)))
    return {
        "pad_token_id": draw(st.sampled_from([0, 2, 50_256])),
        "max_length": max_length,
        "truncation_mode": "keep_start" if images and max_length else draw(st.sampled_from(TRUNCATION_MODES)),
        "pad_to_multiple_of": multiple,
        "untrainable": draw(st.sampled_from(["keep", "keep", "keep", "error"])),
        "extra_columns": draw(st.sampled_from([{}, {"kind": -1}, {"kind": 0, "weight": 0.1}])),
    }


def extra_values(padding):
    return NUMBERS if isinstance(padding, float) else st.integers(-5, 5)


@st.composite
def image_spans(draw, length):
    edges = sorted(draw(st.lists(st.integers(0, min(length, 6)), max_size=4)))
    return [[start, end] for start, end in zip(edges[::2], edges[1::2]) if start < end]


@st.composite
def sft_cases(draw, ids=IDS, keys=None):
    """Well-formed examples with any of the optional keys, and the options of an SFTCollator."""
    optional = [
        "labels",
        "completion_mask",
        "assistant_masks",
        "attention_mask",
        "seq_lengths",
        "image_spans",
    ]
    optional += ["example_weight", "seq_weights"]
    plain = keys is not None
    keys = draw(st.sets(st.sampled_from(optional if keys is None else keys), max_size=3))
    options = {**draw(collator_options("image_spans" in keys)), "padding_free": draw(st.booleans())}
    if not plain:
        divisors = [n for n in (1, 2, 3, 4) if (options["max_length"] or 12) % n == 0]
        options["segment_multiple"] = draw(st.sampled_from([None, None, None, *divisors]))
    options["weighting"] = draw(st.sampled_from([None, None, None, "token", "example"]))
    values = {"labels": ids | st.just(-100), "completion_mask": st.integers(0, 1)}
    values["assistant_masks"] = values["completion_mask"]
    values = {key: values[key] for key in sorted(keys) if key in values}
    values |= {name: extra_values(padding) for name, padding in options["extra_columns"].items()}
    examples = []
    for length in draw(st.lists(st.integers(0, 14), min_size=1, max_size=4)):
        left, right = draw(exactly(st.integers(0, 2 * ("attention_mask" in keys)), 2))
        columns = {"input_ids": ids, **values}
        example = {key: draw(exactly(value, left + length + right)) for key, value in columns.items()}
        if "attention_mask" in keys:
            example["attention_mask"] = [0] * left + [1] * length + [0] * right
        if "seq_lengths" in keys:
            cuts = sorted(draw(st.lists(st.integers(0, length), max_size=3)))
            example["seq_lengths"] = [end - start for start, end in pairwise([0, *cuts, length])]
            if "seq_weights" in keys and "example_weight" not in keys:
                example["seq_weights"] = draw(exactly(NUMBERS, len(cuts) + 1))
        if "example_weight" in keys:
            example["example_weight"] = draw(NUMBERS)
        if "image_spans" in keys:
            example["image_spans"] = draw(image_spans(length))
        examples.append(example)
    return examples, options


@st.composite
def preference_cases(draw, ids=IDS):
    """Well-formed examples of any one form, and the options of a PreferenceCollator."""
    parts, numbers = draw(
        st.sampled_from(
            [
                (["prompt", "chosen", "rejected"], []),
                (["prompt", "chosen", "rejected"], ["ref_chosen_logps", "ref_rejected_logps"]),
                (["chosen", "rejected"], ["margin"]),
                (["prompt", "completion"], ["label"]),
                (["prompt", "completion", "KL_completion"], ["label", "ref_logps", "ref_KL_logps"]),
            ]
        )
    )
    images = "prompt" in parts and draw(st.integers(0, 3)) == 0
    options = {**draw(collator_options(images)), "align_prompts": draw(st.booleans())}
    options |= draw(st.sampled_from([{}, {}, {"padding_free": True}, {"share_prompt": True}]))
    examples = []
    for _ in range(draw(st.integers(1, 3))):
        example = {key: draw(st.booleans() if key == "label" else NUMBERS) for key in numbers}
        head, tail = draw(exactly(st.lists(ids, max_size=4), 2))  # What the parts have in common.
        for part in parts:
            example[f"{part}_ids"] = own = draw(st.lists(ids, max_size=6))
            if draw(st.booleans()):
                own[:] = head + own[:1] + tail
            for name, padding in options["extra_columns"].items():
                example[f"{part}_{name}"] = draw(exactly(extra_values(padding), len(own)))
        if images:
            example["image_spans"] = draw(image_spans(len(example["prompt_ids"])))
        examples.append(example)
    return examples, options


@st.composite
def piece_rows(draw, lengths):
    """Any rows of pieces of documents with these lengths."""

    @st.composite
    def piece(draw):
        document = draw(st.integers(0, len(lengths) - 1))
        start = draw(st.just(0) | st.integers(0, lengths[document]))
        return document, start, lengths[document] - start - draw(st.integers(0, lengths[document] - start))

    return draw(st.lists(st.lists(piece(), max_size=3), min_size=1, max_size=3))


@st.composite
def dd_cases(draw):
    """Lengths, and options of a DDSampler that mostly work with them."""
    low = draw(st.integers(0, 2))
    high = low + draw(st.integers(0, 3))
    count = high - low + 1
    lengths = draw(st.lists(st.integers(0, 3 * 2**high), min_size=4, max_size=24))
    mixture = draw(st.sampled_from([None, None, "equal"]) | exactly(st.integers(0, 2 * 2**high), count))
    odds = st.integers(1, 9) | st.integers(1, 2**120) | st.sampled_from([2**63, 2**64 - 1, 2**64])
    return lengths, {
        "tokens_per_step": 2**high * draw(st.sampled_from([1, 1, 2, 3, 4])),
        "min_length": 2**low,
        "max_length": 2**high,
        "mixture": mixture,
        "token_budget": None if isinstance(mixture, list) else draw(st.none() | st.integers(1, 8 * 2**high)),
        "curriculum": draw(st.sampled_from(CURRICULA) | exactly(odds, count)),
        "scale_odds": draw(st.booleans()),
        "cycles": draw(st.integers(1, 4)),
        "next_token": draw(st.booleans()),
        "seed": draw(st.integers(0, 2**64 - 1)),
    }


@st.composite
def forests(draw):
    """Examples that repeat, continue and branch from earlier ones, with any targets and any prefix groups."""
    optional = ["labels", "completion_mask", "attention_mask", "example_weight", "prefix_group"]
    keys, documents, examples = draw(st.sets(st.sampled_from(optional))), [[]], []
    for _ in range(draw(st.integers(1, 12))):
        earlier = draw(st.sampled_from(documents))
        kept = draw(st.just(len(earlier)) | st.integers(0, len(earlier)))
        ids = earlier[:kept] + draw(
            st.lists(st.integers(0, 2), max_size=draw(st.sampled_from([0, 5, 5, 20])))
        )
        documents.append(ids)
        example = {"input_ids": ids}
        if "labels" in keys:
            example["labels"] = [draw(st.sampled_from([*[token] * 8, *[-100] * 8, 7])) for token in ids]
        if "completion_mask" in keys:
            example["completion_mask"] = draw(exactly(st.integers(0, 1), len(ids)))
        if "attention_mask" in keys:
            padding = [0] * draw(st.integers(0, 2))
            example = {
                key: padding + values
                for key, values in (example | {"attention_mask": [1] * len(ids)}).items()
            }
        if "example_weight" in keys:
            example["example_weight"] = draw(st.sampled_from([0.0, 0.3, 1.0, 2.0]))
        if "prefix_group" in keys:
            example["prefix_group"] = draw(st.sampled_from([None, -1, -1, -1, 2**40]))
        examples.append(example)
    return examples
