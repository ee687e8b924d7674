"""The inputs on which collators are tried."""

from collections.abc import Callable, Sequence

from hypothesis import strategies as st

from batchspec.conformance.checks.batches import IMAGE, PAD, judges, repeatable, sound
from batchspec.conformance.scenario import Invariant, Scenario, all_of, cases, documents, fill
from batchspec.conformance.trial import Case, Trial
from batchspec.conformance.verdicts import expect
from batchspec.spec.shapes import JsonObject


def _one_shape(trial: Trial) -> None:
    rows, width = len(trial.case.input["rows"]), trial.option("max_length")
    wanted = {
        "width": width,
        "boundaries": rows * (trial.option("max_segments") + 1) + 1,
        "max_length_q": width,
    }
    actual = {
        "width": len(trial.result["input_ids"][0]),
        "boundaries": len(trial.result.get("cu_seq_lens_q", range(wanted["boundaries"]))),
        "max_length_q": trial.result.get("max_length_q", width),
    }
    expect("the batch's shape depends on its rows", wanted, actual)


fixed_shape = all_of(_one_shape, sound)


def _examples(make: Callable[[list[int]], JsonObject], least: int = 1) -> st.SearchStrategy[list[JsonObject]]:
    return documents(least, 9, 3).map(lambda given: [make(ids) for ids in given])


def _plain(ids: list[int]) -> JsonObject:
    return {"input_ids": ids}


def _labelled(ids: list[int]) -> JsonObject:
    return {"input_ids": ids, "labels": [-100 if at % 3 == 1 else token + 1 for at, token in enumerate(ids)]}


def _masked(name: str) -> Callable[[list[int]], JsonObject]:
    return lambda ids: {"input_ids": ids, name: [int(2 * at >= len(ids)) for at in range(len(ids))]}


def _packed(ids: list[int]) -> JsonObject:
    return {
        "input_ids": ids,
        "seq_lengths": [size for size in (len(ids) // 2, 1, (len(ids) - 1) // 2) if size],
    }


def _prepadded(ids: list[int]) -> JsonObject:
    spare = len(ids) % 3
    return {"input_ids": ids + [PAD] * spare, "attention_mask": [1] * len(ids) + [0] * spare}


def _pictured(ids: list[int]) -> JsonObject:
    """Text, then an image of three tokens, then text."""
    at = len(ids) // 3
    ids = [*ids[:at], IMAGE, IMAGE, IMAGE, *ids[at:]]
    return {
        "input_ids": ids,
        "image_spans": [[at, at + 3]],
        "token_type_ids": [int(token == IMAGE) for token in ids],
    }


def _pictured_pair(ids: list[int]) -> JsonObject:
    prompt = _pictured(ids)
    return {
        "prompt_ids": prompt["input_ids"],
        "chosen_ids": [5, 6],
        "rejected_ids": [7],
        "image_spans": prompt["image_spans"],
    }


def _parts(*names: str, **numbers: Sequence[object]) -> st.SearchStrategy[list[JsonObject]]:
    def build(sizes: list[tuple[int, ...]]) -> list[JsonObject]:
        lists = iter(fill([size for parts in sizes for size in parts]))
        return [
            {f"{name}_ids": next(lists) for name in names}
            | {key: values[at] for key, values in numbers.items()}
            for at in range(len(sizes))
        ]

    return st.lists(st.tuples(*[st.integers(1, 5)] * len(names)), min_size=1, max_size=3).map(build)


def _scenario(
    function: str,
    name: str,
    invariants: dict[str, Invariant],
    inputs: st.SearchStrategy[list[JsonObject]],
    **options: object,
) -> Scenario:
    return Scenario(name, function, invariants, cases(inputs, **{"pad_token_id": PAD, **options}))


def _sft(
    name: str,
    invariants: dict[str, Invariant],
    inputs: st.SearchStrategy[list[JsonObject]],
    **options: object,
) -> Scenario:
    return _scenario("collate_sft", name, invariants, inputs, **options)


def _pairs(
    name: str,
    invariants: dict[str, Invariant],
    inputs: st.SearchStrategy[list[JsonObject]] | None = None,
    **options: object,
) -> Scenario:
    return _scenario("collate_preference", name, invariants, _PAIRS if inputs is None else inputs, **options)


_PLAIN, _PAIRS = _examples(_plain), _parts("prompt", "chosen", "rejected")
_LENGTH, _MULTIPLE = st.integers(1, 8), st.integers(2, 4)
_MODE = st.sampled_from(["keep_start", "keep_end"])
_SEGMENTS = ("COLL-4", "COLL-5", "COLL-6", "COLL-7")
_CUT = judges("TRUNC-1", "TRUNC-2", "TRUNC-4")
_AGAIN = {"COLL-13": repeatable}
_MASKS = _examples(_masked("completion_mask")) | _examples(_masked("assistant_masks"))

HUGE_IDS = Scenario(
    "huge-ids",
    "collate_sft",
    judges("COLL-12"),
    fixed=[Case([{"input_ids": [2**31 - 1, 2**31, 2**32]}], {"pad_token_id": PAD})],
)
"""No vocabulary is so large, so only the exact level tries it."""

SCENARIOS = [
    _sft(
        "padded-segments",
        judges("COLL-16"),
        _PLAIN,
        padding_free=True,
        segment_multiple=_MULTIPLE,
    ),
    _sft(
        "weights",
        judges("COLL-19"),
        _examples(lambda ids: _labelled(ids) | {"example_weight": len(ids) / 2}),
        padding_free=True,
        weighting=st.sampled_from(["example", "token"]),
    ),
    _pairs("flat-pairs", judges("COLL-17", "COLL-7"), padding_free=True, max_length=_LENGTH),
    _pairs(
        "shared-prompts",
        judges("COLL-18"),
        share_prompt=True,
        max_length=_LENGTH,
    ),
    _sft("padded", judges("COLL-1"), _PLAIN, pad_token_id=st.integers(0, 2)),
    _sft("labels", judges("COLL-2") | _AGAIN, _examples(_labelled)),
    _sft("masks", judges("COLL-2"), _MASKS),
    _sft("cut-start", _CUT, _examples(_labelled), max_length=_LENGTH),
    _sft("cut-end", _CUT, _examples(_labelled), max_length=_LENGTH, truncation_mode="keep_end"),
    _sft("cut-masks", judges("TRUNC-4"), _MASKS, max_length=_LENGTH, truncation_mode=_MODE),
    _sft("multiple", judges("COLL-3"), _PLAIN, pad_to_multiple_of=_MULTIPLE),
    _sft("cut-and-multiple", judges("TRUNC-2"), _PLAIN, max_length=_LENGTH, pad_to_multiple_of=_MULTIPLE),
    _sft("packed-rows", judges(*_SEGMENTS), _examples(_packed)),
    _sft(
        "packed-and-cut",
        judges("TRUNC-5", "TRUNC-2"),
        _examples(_packed),
        max_length=_LENGTH,
        truncation_mode=_MODE,
    ),
    _sft(
        "padding-free",
        judges("COLL-8", *_SEGMENTS) | _AGAIN,
        _examples(_labelled),
        padding_free=True,
    ),
    _sft("padding-free-cut", _CUT, _PLAIN, padding_free=True, max_length=_LENGTH),
    _sft("supplied-mask", judges("COLL-9"), _examples(_prepadded)),
    _sft(
        "empty-examples",
        judges("COLL-12"),
        _PLAIN.map(lambda given: [_plain([]), *given]),
        padding_free=st.booleans(),
    ),
    _sft(
        "narrow-arrays",
        judges("COLL-12"),
        _examples(lambda ids: _plain([i % 2**16 for i in ids])),
        arrays="uint16",
    ),
    _sft("untrainable", judges("TRUNC-8"), _MASKS, max_length=_LENGTH, untrainable="error"),
    _pairs(
        "pairs",
        judges("COLL-10", "COLL-1") | _AGAIN,
        _parts(
            "prompt",
            "chosen",
            "rejected",
            ref_chosen_logps=(-1.5, -2.0, -0.25),
            ref_rejected_logps=(-3.0, -0.5, -1.0),
        ),
        pad_token_id=st.integers(0, 2),
    ),
    _pairs(
        "pairs-cut",
        judges("TRUNC-6", "TRUNC-2", "TRUNC-4"),
        max_length=_LENGTH,
        truncation_mode=_MODE,
    ),
    _pairs("pairs-cut-and-multiple", judges("TRUNC-2"), max_length=_LENGTH, pad_to_multiple_of=_MULTIPLE),
    _pairs(
        "pairs-aligned",
        judges("TRUNC-7"),
        max_length=_LENGTH,
        truncation_mode="keep_end",
        align_prompts=True,
    ),
    _pairs("pairs-as-arrays", judges("COLL-12"), arrays="int64"),
    _scenario(
        "collate_reward",
        "reward-pairs",
        judges("COLL-11"),
        _parts("chosen", "rejected", margin=(0.5, 1.0, 2.0)),
    ),
    _scenario(
        "collate_unpaired",
        "unpaired-examples",
        judges("COLL-11"),
        _parts("prompt", "completion", label=(True, False, False)),
    ),
    _scenario(
        "collate_vision_sft",
        "images",
        judges("VIS-4") | _AGAIN,
        _examples(_pictured),
    ),
    _scenario(
        "collate_vision_sft",
        "images-cut-after",
        judges("VIS-2", "TRUNC-2"),
        _examples(_pictured),
        max_length=st.integers(6, 10),
        extra_columns={"token_type_ids": 0},
    ),
    _scenario(
        "collate_vision_sft",
        "images-cut",
        judges("VIS-3"),
        _examples(_pictured),
        max_length=_LENGTH,
    ),
    _scenario(
        "collate_vision_sft",
        "images-keep-end",
        judges("VIS-1"),
        _examples(_pictured),
        max_length=st.integers(1, 3),
        truncation_mode="keep_end",
    ),
    _scenario(
        "collate_vision_preference",
        "images-in-pairs",
        judges("VIS-3"),
        _examples(_pictured_pair),
        max_length=_LENGTH,
    ),
    Scenario(
        "one-shape",
        "gather_rows",
        {"COLL-23": fixed_shape},
        fixed=[
            Case(
                {"examples": list(map(_plain, fill([5, 3, 2]))), "rows": rows},
                {"pad_token_id": 0, "max_length": 8, "max_segments": 2},
            )
            for rows in ([[[0, 0, 5], [1, 0, 3]], [[2, 0, 2]]], [[[1, 0, 3]], [[2, 0, 2]]])
        ],
    ),
]
