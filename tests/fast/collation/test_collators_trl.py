"""On well-formed input, the batches equal TRL's."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from trl.trainer import dpo_trainer, kto_trainer, reward_trainer, sft_trainer

from batchspec import fast
from tests.strategies import preference_cases, sft_cases


def assert_equal(ours, theirs):
    assert ours.keys() == theirs.keys()
    for key, value in theirs.items():
        torch.testing.assert_close(ours[key], value, rtol=0, atol=0)


@given(sft_cases(keys=["labels", "seq_lengths"]))
def test_sft(case):
    examples, options = case
    examples = [
        {key: value for key, value in example.items() if key not in options["extra_columns"]}
        for example in examples
        if example["input_ids"] and 0 not in example.get("seq_lengths", ())
    ]
    options = {key: options[key] for key in ("pad_token_id", "padding_free", "pad_to_multiple_of")}
    if examples:
        ours, theirs = (
            fast.SFTCollator(**options)(examples),
            sft_trainer.DataCollatorForLanguageModeling(**options)(examples),
        )
        if "use_cache" in ours:  # The two deliberate differences.
            del ours["use_cache"]
            theirs["cu_seq_lens_q"] = theirs["cu_seq_lens_k"] = theirs["cu_seq_lens_q"].unique()
        assert_equal(ours, theirs)


@given(preference_cases(st.integers(0, 9)))
def test_preference(case):
    examples, options = case
    examples = [
        {
            key: [*value, 1] if key.endswith("_ids") else value
            for key, value in example.items()
            if key != "image_spans"
        }
        for example in examples
    ]
    names = ["pad_token_id", "pad_to_multiple_of"]
    if "label" in examples[0]:
        peer, names = kto_trainer.DataCollatorForUnpairedPreference, [*names, "max_length"]
    elif "prompt_ids" in examples[0]:
        peer, names = dpo_trainer.DataCollatorForPreference, [*names, "max_length", "truncation_mode"]
    else:
        peer = reward_trainer.DataCollatorForPreference
    options = {name: options[name] for name in names}
    assert_equal(fast.PreferenceCollator(**options)(examples), peer(**options)(examples))
