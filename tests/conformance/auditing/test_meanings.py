"""audit on pairs, rollouts, weights, trees, other forms of batches, intentions, ranks and epochs."""

import random
import tracemalloc
from collections import namedtuple
from dataclasses import make_dataclass

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchspec import fast
from batchspec.conformance import audit
from batchspec.spec import OptionError
from tests.conformance.auditing.loaders import END, EXAMPLES, batched, collate, corpus, faults, packed, padded
from tests.conformance.designs import X

PLAIN = [{"input_ids": own["input_ids"]} for own in EXAMPLES]


def messages(report):
    return [finding.message for finding in report.findings if finding.harmful]


PAIRS = [
    {
        "prompt_ids": EXAMPLES[at // 6]["input_ids"],
        "chosen_ids": EXAMPLES[20 + at // 2]["input_ids"],
        "rejected_ids": EXAMPLES[35 + at]["input_ids"],
        "ref_chosen_logps": -at / 3,
    }
    for at in range(24)
]


def swapped(some):
    return [
        own | {"chosen_ids": own["rejected_ids"], "rejected_ids": own["chosen_ids"]} if at == 1 else own
        for at, own in enumerate(some)
    ]


@pytest.mark.parametrize(
    "options", [{}, {"padding_free": True}, {"share_prompt": True}, {"max_length": 50}], ids=str
)
def test_pairs(options):
    collator = fast.PreferenceCollator(END, return_tensors="np", **options)

    def found(change):
        return audit(batched(PAIRS, change), PAIRS, max_length=options.get("max_length"))

    assert found(collator).ok, found(collator)
    report = found(lambda some: collator(swapped(some)))
    assert messages(report) == ["chosen and rejected are swapped"], report
    assert report.findings[0].examples == list(range(1, 24, 4))
    assert faults(
        found(lambda some: collator(some) | {"ref_chosen_logps": collator(some[::-1])["ref_chosen_logps"]})
    ) == ["column"]
    assert "not passed on" in str(found(lambda some: collator(some) | {"ref_chosen_logps": None}))


def test_the_rows_of_pairs():
    collator = fast.PreferenceCollator(END, return_tensors="np")

    def in_order(order):
        return batched(
            PAIRS,
            lambda some: {key: own[order] if own.ndim == 2 else own for key, own in collator(some).items()},
        )

    assert messages(audit(in_order([0, 1, 2, 3, 7, 6, 5, 4]), PAIRS)) == [
        "the two sides of a pair are not those of one example"
    ]
    turns = in_order([0, 4, 1, 5, 2, 6, 3, 7])
    assert messages(audit(turns, PAIRS)) == ["chosen and rejected rows take turns"]
    assert audit(turns, PAIRS, intended="interleaved").ok


ROLLOUTS = [
    {
        "prompt_ids": EXAMPLES[at // 4]["input_ids"],
        "completion_ids": (ids := EXAMPLES[10 + at // 2]["input_ids"]),
        "advantages": at - 11.5,
        "old_logps": [-1 / (token + at) for token in ids],
        "temperature": 0.7,
    }
    for at in range(24)
]


def rollouts(some):
    batch = {
        "advantages": np.array([own["advantages"] for own in some]),
        "old_logps": padded([own["old_logps"] for own in some]),
    }
    for part, left in (("prompt", True), ("completion", False)):
        rows = [own[f"{part}_ids"] for own in some]
        batch |= {
            f"{part}_ids": padded(rows, left=left),
            f"{part}_mask": padded([[1] * len(row) for row in rows], left=left),
        }
    return batch | {"step": 3}


def test_rollouts_and_their_columns():
    report = audit(batched(ROLLOUTS[::-1], rollouts), ROLLOUTS)
    assert report.findings == []
    assert "The examples' temperature: no batch" in str(report)
    assert "The batches' step: no example" in str(report)
    for key, axis in (("advantages", 0), ("old_logps", 1)):
        moved = [batch | {key: np.roll(batch[key], 1, axis)} for batch in batched(ROLLOUTS, rollouts)]
        assert messages(audit(moved, ROLLOUTS)) == [f"the column {key} does not have the examples' values"]
    strange = [batch | {"advantages": np.zeros((4, 2, 2))} for batch in batched(ROLLOUTS, rollouts)]
    assert "The column advantages: its shape, (4, 2, 2)" in str(audit(strange, ROLLOUTS))


def test_a_column_travels_through_packing():
    examples = [own | {"advantages": [token / 7 for token in own["input_ids"]]} for own in EXAMPLES]
    store = fast.TokenStore.from_examples(examples)
    collator = fast.SFTCollator(END, return_tensors="np", extra_columns={"advantages": 0.0})
    batch = collator.gather_rows(store, fast.plan_packing(store.lengths, 32).rows())
    assert audit([batch], examples, max_length=32).ok
    assert faults(
        audit([batch | {"advantages": np.roll(batch["advantages"], 1, 1)}], examples, max_length=32)
    ) == ["column"]


def test_weights():
    examples = [own | {"example_weight": at % 4 / 2} for at, own in enumerate(EXAMPLES)]
    by_token, by_example = (
        batched(examples, fast.SFTCollator(END, return_tensors="np", weighting=own), 5)
        for own in ("token", "example")
    )
    assert audit(by_token, examples, intended=[]).ok
    assert audit(by_example, examples).ok
    assert audit(by_example, examples, intended="example_mean").ok
    assert faults(audit(by_example, examples, intended=[])) == ["weights"]
    assert faults(audit(by_token, examples, intended="example_mean")) == ["weights"]
    assert faults(audit([batch | {"loss_weights": None} for batch in by_token], examples)) == ["weights"]
    assert faults(
        audit([batch | {"loss_weights": batch["loss_weights"] ** 2} for batch in by_token], examples)
    ) == ["weights"]


def forest():
    generator, chats = random.Random(0), []
    for group in range(6):
        ids, labels = EXAMPLES[group]["input_ids"], EXAMPLES[group]["labels"]
        for turn in generator.sample(EXAMPLES[10:], 4):
            chats.append(
                {
                    "input_ids": ids + turn["input_ids"],
                    "labels": labels + turn["labels"],
                    "prefix_group": group,
                }
            )
            ids, labels = ids + turn["input_ids"][:5], [X] * len(ids) + turn["input_ids"][:5]
    return [*chats, chats[0], {key: chats[5][key][:-3] for key in EXAMPLES[0]} | {"prefix_group": 1}]


@pytest.mark.parametrize("options", [{}, {"padding_free": True}, {"weighting": "example"}], ids=str)
def test_packed_trees(options):
    chats = forest()
    store, collator = (
        fast.TokenStore.from_examples(chats),
        fast.SFTCollator(END, return_tensors="np", **options),
    )
    batches = [collator.gather_rows(store, step) for step in fast.PackedSampler(store.trees(), 128, 2)]
    assert (report := audit(batches, chats, max_length=128)).ok, report

    def found(key, change):
        return faults(audit([batch | {key: change(batch[key])} for batch in batches], chats, max_length=128))

    assert "weights" in found("loss_weights", np.sign)
    assert "positions" in found("run_parents", lambda parents: [max(parent - 1, -1) for parent in parents])
    assert found("run_lengths", lambda lengths: lengths[:-1]) == ["undecodable"]


def test_the_short_last_step():
    store, collator = fast.TokenStore.from_examples(EXAMPLES[:9]), fast.SFTCollator(END, return_tensors="np")
    steps = fast.PackedSampler(store.lengths, 48, 8, micro_batches=8)
    batches = [collator.gather_rows(store, rows) for rows in steps]
    assert not (batches[-1]["labels"] != X).any() or not (batches[-2]["labels"] != X).any()
    for accumulation in (None, 8):
        assert audit(batches, EXAMPLES[:9], accumulation=accumulation).findings == []
    nothing = [collator.gather_rows(store, [[]])] * 8
    assert messages(audit(batches + nothing, EXAMPLES[:9], accumulation=8)) == [
        "a step has no target on any rank"
    ]


def test_other_forms_of_batches():
    record, named = (
        make_dataclass("Record", ["input_ids", "labels", "attention_mask"]),
        namedtuple("Named", "x y"),
    )

    def shifted(batch):
        return batch["input_ids"][:, :-1], batch["labels"][:, 1:]

    forms = [
        (lambda batch: record(**batch), {}),
        (shifted, {}),
        (lambda batch: [batch["input_ids"], batch["labels"]], {}),
        (lambda batch: named(*shifted(batch)), {"keys": {"x": "input_ids", "y": "shift_labels"}}),
        (lambda batch: tuple(batch.values()), {"keys": ("input_ids", "labels", "attention_mask")}),
        (lambda batch: batch | {"labels": np.maximum(batch["labels"], -1)}, {"ignore_index": -1}),
    ]
    for form, options in forms:
        assert audit(map(form, batched(EXAMPLES)), EXAMPLES, **options).findings == []
        assert faults(audit(map(form, batched(PLAIN)), EXAMPLES, **options)) == ["targets"]
    report = audit([tuple(collate(EXAMPLES).values())], EXAMPLES)
    assert (report.verdict, str(report).partition("\n")[0]) == (
        "not judged",
        "Not judged: batches cannot be decoded.",
    )


def windows(examples, size, stride, once=True):
    pieces = []
    for ids in (own["input_ids"] for own in examples):
        for start in range(0, max(len(ids) - size + stride, 1), stride):
            own, known = ids[start : start + size], (size - stride) * (start > 0 and once)
            pieces.append({"input_ids": own, "labels": [X] * known + own[known:]})
    return pieces


def test_targets_are_counted_and_not_tokens():
    assert audit(batched(windows(PLAIN, 12, 8)), PLAIN, max_length=12).findings == []
    twice = batched(windows(PLAIN, 12, 8, once=False))
    assert faults(audit(twice, PLAIN, max_length=12)) == ["repeated"]
    assert audit(twice, PLAIN, max_length=12, intended="overlap").ok
    gaps = [
        own | {"labels": [X] * 5 + own["labels"][5:]} if own["labels"][0] == X else own
        for own in windows(PLAIN, 12, 8)
    ]
    assert faults(audit(batched(gaps), PLAIN, max_length=12)) == ["targets"]
    fillers = [own | {"labels": [X] * len(own["labels"])} for own in EXAMPLES[:6]]
    for served in (EXAMPLES + fillers, fillers + EXAMPLES):
        assert audit(batched(served), EXAMPLES).findings == []
    assert faults(audit(batched(EXAMPLES[1:] + fillers), EXAMPLES)) == ["targets"]


def changed(change, examples=PLAIN):
    return batched([{"input_ids": change(own["input_ids"])} for own in examples])


def test_tokens_that_the_data_never_had():
    report = audit(changed(lambda ids: [*ids[:20][:-1], END]), PLAIN, max_length=20)
    assert messages(report) == ["a cut document ends in a target that the data never had"]
    assert messages(audit(changed(lambda ids: [*ids, END]), PLAIN)) == [
        "the first or the last token of examples is doubled"
    ]
    assert faults(audit(changed(lambda ids: ids[:10] + [1] * (len(ids) > 20) + ids[10:]), PLAIN)) == [
        "foreign"
    ]
    assert audit(changed(lambda ids: [1, *ids]), PLAIN).ok
    assert faults(audit(changed(lambda ids: [1, *ids]), PLAIN, intended=[])) == ["added"]
    assert faults(audit(changed(lambda ids: ids[:19]), PLAIN, max_length=20)) == ["cut"]
    assert audit(changed(lambda ids: ids[:10] + ids[10:][-10:]), PLAIN, max_length=20).ok


def test_what_is_not_intended_is_a_fault():
    def pieces(examples):
        return batched(
            [
                {key: values[at : at + 16] for key, values in own.items()}
                for own in examples
                for at in range(0, len(own["input_ids"]), 16)
            ]
        )

    assert audit(pieces(PLAIN), PLAIN, max_length=16).ok
    assert faults(audit(pieces(PLAIN), PLAIN, max_length=16, intended="cut")) == ["split"]
    assert 'add "split" to intended' in str(audit(pieces(EXAMPLES), EXAMPLES, max_length=16))
    assert audit(pieces(EXAMPLES), EXAMPLES, max_length=16, intended="split").ok
    for served, kinds in ((EXAMPLES[:56], ["lost"]), (EXAMPLES[:49], ["lost"]), (EXAMPLES[:56], [])):
        assert (
            faults(
                audit(
                    batched(served, size=7),
                    EXAMPLES,
                    intended="drop_last" if not kinds or len(served) < 50 else None,
                )
            )
            == kinds
        )
    stream = [token for own in PLAIN for token in own["input_ids"]]
    chunks = batched([{"input_ids": stream[at : at + 32]} for at in range(0, len(stream) - 31, 32)])
    assert faults(audit(chunks, PLAIN, max_length=32))[0] == "leak"
    assert (report := audit(chunks, PLAIN, max_length=32, intended=["joined", "split", "drop_last"])).ok, (
        report
    )
    with pytest.raises(OptionError, match="intended"):
        audit(chunks, intended="splitting")


def test_the_right_example_is_named_under_a_long_system_prompt():
    prompt = list(range(60_000, 60_300))
    examples = [{"input_ids": prompt + own["input_ids"]} for own in corpus(100)]
    for number in (0, 37, 99):
        served = [{"input_ids": prompt[:200]} if at == number else own for at, own in enumerate(examples)]
        random.Random(0).shuffle(served)
        assert [(own.kind, own.examples) for own in audit(batched(served), examples).findings] == [
            ("cut", [number])
        ]
    served = [{"input_ids": own["input_ids"][:-1]} if at == 5 else own for at, own in enumerate(examples)]
    assert [own.examples for own in audit(batched(served), examples).findings] == [[5]]


def test_a_report_leads_with_the_cause():
    shifted = [batch | {"labels": np.roll(batch["labels"], -1, axis=1)} for batch in packed(EXAMPLES)]
    [cause] = (report := audit(shifted, EXAMPLES)).findings
    assert (cause.kind, {own.kind for own in cause.consequences}) == ("shifted", {"targets", "crossing"})
    assert "It also brings: COLL-2" in str(report)
    assert "It also brings: COLL-2" in report._repr_html_()


def shards(seed=lambda epoch: epoch, count=60):
    def batches(rank, world_size, epoch):
        order = random.Random(seed(epoch)).sample(EXAMPLES[:count], count)
        return batched(order[rank::world_size], size=5)

    return batches


def test_ranks_and_epochs():
    assert audit(shards(), EXAMPLES, epochs=2).findings == []
    for examples in (EXAMPLES, None):
        assert faults(audit(shards(lambda epoch: hash(f"epoch {epoch}")), examples, world_size=2)) == [
            "overlap"
        ]
    assert faults(audit(shards(lambda epoch: 0), EXAMPLES, epochs=2)) == ["same order"]
    assert faults(audit(batched(EXAMPLES), epochs=2)) == ["same order"]
    assert audit(batched(EXAMPLES), EXAMPLES, epochs=2, intended="same_order").ok
    assert messages(audit(shards(count=57), EXAMPLES, epochs=2, intended="drop_last")) == [
        "the same examples are left out of every epoch"
    ]


def test_ranks_that_cannot_leave_this_process_say_so():
    numbers = (number for number in range(9))
    report = audit(lambda rank: batched(EXAMPLES[next(numbers) :: 2], size=5), EXAMPLES, world_size=2)
    assert report.ok
    assert "They ran in this one" in str(report)
    for batches, options, words in (
        ([], {"world_size": 2}, "one loader is one rank's"),
        (iter([]), {"epochs": 2}, "only one epoch"),
        (lambda rank: [], {"epochs": 2}, "takes no epoch"),
    ):
        with pytest.raises(OptionError, match=words):
            audit(batches, **options)


def test_memory_follows_the_examples():
    batches = packed(EXAMPLES, 20)

    def peak(times):
        tracemalloc.start()
        audit((batch for _ in range(times) for batch in batches), EXAMPLES, max_length=20)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(10) < 1.5 * peak(1)


@settings(max_examples=40)
@given(
    st.sampled_from(["bfd", "bfd_split", "wrapped"]),
    st.sampled_from([6, 40, 50_000]),
    st.sampled_from([0, 3, 20]),
    st.integers(5, 40),
    st.integers(0, 99),
)
def test_any_right_packing_passes_and_a_lost_row_does_not(strategy, vocabulary, shared, limit, seed):
    examples = corpus(40, 40, vocabulary, shared)
    store, collator = fast.TokenStore.from_examples(examples), fast.SFTCollator(END, return_tensors="np")
    batches = [
        collator.gather_rows(store, step)
        for step in fast.PackedSampler(store.lengths, limit, 3, strategy=strategy, seed=seed)
    ]
    intended = "cut" if strategy == "bfd" else "split"
    teaching = [batch for batch in batches if (batch["labels"] != X).any()]
    report = audit(batches, examples, max_length=limit, intended=intended)
    assert set(faults(report)) <= {"no targets"}, report
    if teaching:
        rest = [batch for batch in batches if batch is not teaching[0]]
        assert {"lost", "cut"} & set(faults(audit(rest, examples, max_length=limit, intended=intended)))
