"""No default parts a target from its prompt."""

import numpy as np
import pytest
from hypothesis import given

from batchspec import fast, reference
from batchspec.fast.sampling.prompts import first_with_prompt, refuse_parted_prompts
from batchspec.reference.collation import prompts
from batchspec.spec import OptionError
from tests.strategies import dd_cases, quick_with, sft_cases

CHAT = {"input_ids": [1] * 600, "completion_mask": [0] * 300 + [1] * 300}
TEXT = {"input_ids": [1] * 900}


@given(sft_cases(keys=["labels", "completion_mask", "assistant_masks", "attention_mask"]))
def test_fast_finds_the_prompts_that_the_reference_does(case):
    examples, _ = case
    store = fast.TokenStore.from_examples(examples)
    columns = {name: store.arrow_column(name) for name in store.present_columns()}
    for first in range(len(examples)):
        documents = np.arange(first, len(examples))
        expected = prompts.first_with_prompt(reference.TokenStore(examples), documents.tolist())
        assert first_with_prompt(columns, documents) == expected


@quick_with(50)
@given(dd_cases())
def test_a_decomposition_knows_which_documents_it_divides(case):
    lengths, options = case
    ends = {name: options[name] for name in ("min_length", "max_length", "next_token")}
    lengths = [*lengths, options["max_length"] + 1]
    pieces = np.bincount(fast.decompose(lengths, **ends).documents)
    sampler = fast.DDSampler(lengths, options["max_length"], **ends)
    assert sampler.divided_unasked().tolist() == np.flatnonzero(pieces > 1).tolist()


def test_dividing_a_chat_is_refused_unless_it_was_chosen():
    stores = {
        name: fast.TokenStore.from_examples([example]) for name, example in (("web", TEXT), ("chat", CHAT))
    }
    store, lengths = fast.TokenStore.concatenate(stores), {name: own.lengths for name, own in stores.items()}

    def mixed(max_length, **options):
        return fast.MixedSampler(lengths, {"web": 1, "chat": 1}, max_length, 1, steps=4, **options)

    def decomposed(**options):
        return fast.DDSampler(lengths, 256, min_length=256, max_length=256, **options)

    for refused, chosen in (
        (mixed(512), mixed(512, strategy="bfd_split")),
        (decomposed(), decomposed(divide_prompts=True)),
    ):
        with pytest.raises(OptionError, match="MIX-11: document 1 has a prompt"):
            refuse_parted_prompts(store, refused)
        refuse_parted_prompts(store, chosen)
        assert chosen.state_dict() == refused.state_dict()
    refuse_parted_prompts(store, mixed(600))  # Only the plain text is divided.
