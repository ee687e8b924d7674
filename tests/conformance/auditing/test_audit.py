from itertools import pairwise

import numpy as np
import pytest

from batchspec import fast
from batchspec.conformance import audit
from batchspec.spec import InputError, OptionError
from tests.conformance.auditing.loaders import END, EXAMPLES, corpus, faults, packed
from tests.conformance.designs import LAYOUTS, X, offsets, only, sees


@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_right_layouts_have_no_finding(layout, left):
    report = audit(map(LAYOUTS[layout], packed(EXAMPLES, left=left)), EXAMPLES, max_length=48)
    assert report.findings == []
    assert report.targets == sum(label != X for example in EXAMPLES for label in example["labels"][1:])


def kept_first_labels(batch):
    return batch | {
        "labels": np.where(
            batch["segment_ids"] * (batch["position_ids"] == 0), batch["input_ids"], batch["labels"]
        )
    }


def ones(batch):
    return np.ones_like(batch["input_ids"])


IN_THE_BATCH = {
    "first labels": ("crossing", kept_first_labels),
    "shifted first labels": ("crossing", lambda batch: LAYOUTS["shifted targets"](kept_first_labels(batch))),
    "a mask of ones": ("leak", lambda batch: only(batch, "position_ids") | {"attention_mask": ones(batch)}),
    "a causal mask": ("leak", lambda batch: batch | {"attention_mask": sees({"segment_ids": ones(batch)})}),
    "a row with no key": (
        "no key",
        lambda batch: batch | {"mask": sees(batch) & (batch["segment_ids"] > 0)[:, None, None]},
    ),
    "offsets in 64 bits": ("types", lambda batch: batch | {"cu_seq_lens_q": offsets(batch).astype(np.int64)}),
    "the cache": ("leak", lambda batch: batch | {"use_cache": True}),
    "two ids in turns": ("leak", lambda batch: only(batch) | {"segment_ids": batch["segment_ids"] % 2}),
    "a missing offset": (
        "disagreement",
        lambda batch: batch | {"cu_seq_lens_q": np.delete(offsets(batch), 1)},
    ),
    "a short longest": (
        "disagreement",
        lambda batch: batch | {"cu_seq_lens_q": offsets(batch), "max_length_q": 2},
    ),
    "positions run on": ("positions", lambda batch: batch | {"position_ids": ones(batch).cumsum(axis=1) - 1}),
    "looks ahead": ("future", lambda batch: batch | {"mask": sees(batch) | sees(batch).swapaxes(2, 3)}),
    "shifted labels": (
        "shifted",
        lambda batch: batch | {"labels": LAYOUTS["shifted targets"](batch)["targets"]},
    ),
    "other labels": ("misaligned", lambda batch: batch | {"labels": np.where(batch["labels"] == X, X, 5)}),
    "float ids": ("types", lambda batch: batch | {"input_ids": batch["input_ids"].astype(float)}),
    "nothing to learn": ("no targets", lambda batch: batch | {"labels": X * ones(batch)}),
    "masked padding is a target": (
        "padding",
        lambda batch: (
            batch
            | {
                "attention_mask": batch["segment_ids"],
                "labels": np.where(batch["segment_ids"], batch["labels"], END),
            }
        ),
    ),
}


@pytest.mark.parametrize("name", IN_THE_BATCH)
def test_faults_that_show_without_the_examples(name):
    kind, change = IN_THE_BATCH[name]
    assert kind in faults(audit(map(change, packed(EXAMPLES))))


def test_what_became_of_the_examples():
    served = [*EXAMPLES[:5], *EXAMPLES[6:], EXAMPLES[9]]
    served[2] = {key: values[:-1] for key, values in served[2].items()}
    report = audit(packed(served), EXAMPLES, max_length=48)
    assert {own.kind: own.examples for own in report.findings} == {"lost": [5], "repeated": [9], "cut": [2]}
    assert not report.ok


def test_a_cut_at_the_limit_is_reported_and_is_no_fault():
    [cut] = (report := audit(packed(EXAMPLES, 20), EXAMPLES, max_length=20)).findings
    assert (report.ok, cut.kind) == (True, "cut")
    assert cut.examples == [number for number, own in enumerate(EXAMPLES) if len(own["input_ids"]) > 20]
    assert faults(audit(packed(EXAMPLES, 20), EXAMPLES)) == ["cut"]
    assert faults(audit(packed(EXAMPLES), EXAMPLES, max_length=41)) == ["too long"]


WITH_EXAMPLES = {
    "joined with no boundary": ("are joined", only),
    "prompts": (
        "examples mask are targets",
        lambda batch: batch | {"labels": np.where(batch["position_ids"], batch["input_ids"], X)},
    ),
    "end tokens": (
        "the last token",
        lambda batch: batch | {"labels": np.where(batch["labels"] == END, X, batch["labels"])},
    ),
    "ids in 8 bits": (
        "in no example",
        lambda batch: (
            batch
            | {
                "input_ids": batch["input_ids"] % 256,
                "labels": np.where(batch["labels"] == X, X, batch["labels"] % 256),
            }
        ),
    ),
}


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_faults_that_show_only_with_the_examples(name):
    words, change = WITH_EXAMPLES[name]
    assert audit(map(change, packed(EXAMPLES))).ok
    report = audit(map(change, packed(EXAMPLES)), EXAMPLES, max_length=48)
    assert [words in own.message for own in report.findings if own.harmful].count(True) == 1, report
    assert len(faults(report)) == 1, report


def test_unmasked_padding_that_is_a_target():
    examples = [[5, 6, 7, 8, 9, 10], [11, 12]]
    ids = [examples[0], [11, 12, 0, 0, 0, 0]]
    assert faults(audit([{"input_ids": ids, "labels": ids}], examples)) == ["padding"]


def test_an_added_end_token_is_no_fault():
    bare = [own["input_ids"][:-1] for own in corpus(shared=12, longest=20)]
    report = audit(packed([{"input_ids": [*ids, END]} for ids in bare]), bare)
    assert [(own.kind, own.harmful) for own in report.findings] == [("added", False)]


@pytest.mark.parametrize("shape", [{}, {"vocabulary": 6}, {"shared": 20}], ids=str)
@pytest.mark.parametrize("strategy", ["bfd", "bfd_split", "wrapped", "keep_end", "decomposed", "next_token"])
def test_our_own_pieces_are_all_found(strategy, shape):
    examples = corpus(120, 70, **shape)
    store, collator = fast.TokenStore.from_examples(examples), fast.SFTCollator(END, return_tensors="np")
    if strategy in ("decomposed", "next_token"):
        rows = fast.decompose(store.lengths, min_length=1, max_length=16, next_token=strategy == "next_token")
    else:
        options = {"truncation_mode": strategy} if strategy == "keep_end" else {"strategy": strategy}
        rows = fast.plan_packing(store.lengths, 16, **options)
    report = audit([collator.gather_rows(store, rows)], examples, max_length=16, intended=["cut", "split"])
    assert report.ok, report


@pytest.mark.parametrize(("kind", "rows"), [("repeated", [*range(90), 7]), ("cut", range(1, 90))])
def test_a_row_of_like_pieces_that_is_repeated_or_lost(kind, rows):
    examples = corpus(120, 70, shared=20)
    store = fast.TokenStore.from_examples(examples)
    plan = fast.plan_packing(store.lengths, 16, strategy="wrapped").rows()
    served = [plan[row] for row in rows] + plan[90:]
    batch = fast.SFTCollator(END, return_tensors="np").gather_rows(store, served)
    assert kind in faults(audit([batch], examples, max_length=16))


@pytest.mark.parametrize(
    "options",
    [{}, {"padding_free": True}, {"share_prompt": True}, {"share_prompt": True, "shared_mask": "block"}],
    ids=str,
)
def test_our_own_pairs(options):
    pytest.importorskip("torch")
    ids = [own["input_ids"] for own in EXAMPLES]
    pairs = [
        dict(zip(("prompt_ids", "chosen_ids", "rejected_ids"), ids[at : at + 3])) for at in range(0, 24, 3)
    ]
    collator = fast.PreferenceCollator(END, pad_to_multiple_of=8, **options)
    report = audit([collator(pairs[:4]), collator(pairs[4:])], pairs, max_length=128)
    assert report.findings == []
    assert faults(audit([collator(pairs[:4])], pairs)) == ["lost"]


def test_real_data_loaders():
    transformers = pytest.importorskip("transformers")
    from tokenizers import Tokenizer, models
    from torch.utils.data import DataLoader

    examples = [{"input_ids": own["input_ids"]} for own in EXAMPLES]
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.WordLevel({"</s>": END}, "</s>")), pad_token="</s>"
    )

    def found(collator, **options):
        report = audit(DataLoader(examples, 8, collate_fn=collator, **options), examples, max_length=48)
        return [finding.message for finding in report.findings]

    flattening = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    assert found(flattening) == found(fast.SFTCollator(END), shuffle=True) == []
    assert found(flattening, drop_last=True) == ["examples are in no batch"]
    assert found(transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)) == [
        "the last token of examples is no target"
    ]


def test_a_batch_that_is_overwritten():
    def loader():
        buffer = np.zeros((1, 3), int)
        for first in (1, 4):
            buffer[0] = range(first, first + 3)
            yield {"input_ids": buffer, "labels": buffer}

    assert faults(audit(loader())) == ["overwritten"]


@pytest.mark.parametrize(
    ("batch", "words"),
    [
        (
            {"input_ids": [[1, 2, 3]], "labels": [[1, 2]]},
            "labels has the shape (1, 2), but input_ids has (1, 3)",
        ),
        ({"input_ids": [[1, 2, 3], [4]]}, "input_ids is not rectangular: its shape is (2, 1 or 3)"),
        (
            {"input_ids": [[1, 2]], "attention_mask": np.ones((1, 1, 3, 3))},
            "attention_mask has the shape (1, 1, 3, 3)",
        ),
        ({"input_ids": np.ones((1, 2, 3), int)}, "input_ids has the shape (1, 2, 3)"),
        ({"input_ids": [["a", "b"]]}, "input_ids, of shape (1, 2), holds"),
        ({"input_ids": [[1, 2]], "cu_seqlens": [[0, 1], [0, 1]]}, "cu_seqlens has the shape (2, 2)"),
        ({"text": ["a"]}, "it has no input_ids, only ['text']"),
        (([[1, 2]], [[5, 5]]), "Name them, as in keys="),
    ],
)
def test_a_batch_that_cannot_be_decoded(batch, words):
    report = audit([batch, *packed(EXAMPLES[:9])], EXAMPLES)
    assert faults(report) == ["undecodable"]
    assert words in str(report)


def test_a_loader_that_raises_or_is_empty():
    def loader():
        yield from packed(EXAMPLES)[:2]
        raise OSError("<b>\x1b[2J")

    report = audit(loader(), EXAMPLES)
    assert (faults(report), report.batches) == (["raised"], 2)
    assert "Batch 2: OSError: <b>\\x1b[2J" in str(report)
    assert "&lt;b&gt;\\x1b[2J" in report._repr_html_()
    assert faults(audit([])) == ["empty"]
    assert not audit([{"input_ids": [[]]}], EXAMPLES).ok


def test_bad_arguments():
    with pytest.raises(InputError, match="batches is a dict"):
        audit({"input_ids": [[1]]})
    with pytest.raises(InputError, match=r"example 1 cannot be read: it has no input_ids.*'text'"):
        audit([], [[1], {"text": "a"}])
    with pytest.raises(OptionError, match="max_length"):
        audit([], max_length=0)


def test_the_report_shows_the_case_the_harm_and_the_limits():
    report = audit([{"input_ids": [[5, 6, 7, 8]], "labels": [[5, 6, 7, 8]], "position_ids": [[0, 1, 0, 1]]}])
    assert report.findings[0].case.splitlines() == [
        "Batch 0, row 0, column 2:",
        "input_ids    5 6 7 8",
        "labels       5 6 7 8",
        "position_ids 0 1 0 1",
        "                 ^",
    ]
    for text in (str(report), report._repr_html_()):
        for words in (
            "1 fault found in 1 batch",
            "Harm: the end of one document",
            "Pass the examples",
            "use_cache=False",
        ):
            assert words in text


def test_an_end_of_turn_that_is_masked_as_padding():
    chats = [{"input_ids": one["input_ids"] + other["input_ids"][:-1]} for one, other in pairwise(EXAMPLES)]

    def found(is_masked):
        batches = [
            {
                "input_ids": [chat["input_ids"]],
                "labels": [np.where(is_masked(np.array(chat["input_ids"])), X, chat["input_ids"])],
            }
            for chat in chats
        ]
        return [finding.rule for finding in audit(batches, chats).findings]

    assert found(lambda ids: ids == END) == ["COLL-1"]
    assert (
        found(lambda ids: np.cumsum(ids == END) == 0) == []
    )  # A collator may choose to mask the first turn.


def test_examples_that_were_packed_or_cut_before_are_named():
    batches = packed(EXAMPLES, max_length=24)
    cut = [{key: values[:24] for key, values in example.items()} for example in EXAMPLES]
    assert "were cut before" in str(audit(batches, cut, max_length=24))
    rows = [example | {"seq_lengths": [len(example["input_ids"])]} for example in cut]
    assert "packed already" in str(audit(batches, rows, max_length=24))
    assert "before" not in str(audit(batches, EXAMPLES, max_length=24))


def test_a_decompositions_tails_are_lost_pieces():
    examples = [{"input_ids": list(range(start, start + length))} for start, length in [(100, 49), (200, 17)]]
    pieces = [range(100, 132), range(132, 148), range(200, 216)]
    [finding] = audit([{"input_ids": [list(piece)]} for piece in pieces], examples, max_length=64).findings
    assert (finding.rule, finding.examples) == ("PACK-2", [0, 1])
