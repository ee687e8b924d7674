"""Other heads, losses, adapters and options: each is exact, or named."""

from contextlib import nullcontext

import peft
import pytest
import torch
import transformers

from batchspec import train
from batchspec.spec import InputError, OptionError
from tests.helpers import warnings_of
from tests.train.families import tiny
from tests.train.sharing.test_models import NODES, assert_same, padded, results

BATCH = padded()
IS_REAL = BATCH["attention_mask"] == 1


def stock_and_sharing(family="llama", **options):
    return tiny(family, **options), train.use_sharing(tiny(family, **options))


@pytest.mark.parametrize(("side", "masks_padding"), [("left", True), ("right", False), ("right", True)])
def test_a_loss_that_reads_padding_is_refused_at_any_step(side, masks_padding):
    model = peft.get_peft_model(train.use_sharing(tiny("llama")), peft.LoraConfig(task_type="CAUSAL_LM"))
    batch = padded(side=side)
    labels = batch["input_ids"].clone()
    if masks_padding:
        labels[batch["attention_mask"] == 0] = -100
    for _ in range(20):
        results(model, padded([[5, 6], [5]]))
    is_exact = side == "right" and masks_padding
    with nullcontext() if is_exact else pytest.raises(InputError, match="reads outputs at padding"):
        model(**batch, labels=labels).loss.backward()


@pytest.mark.parametrize(("pad_token_id", "computed"), [(0, NODES), (1, IS_REAL.numel())])
def test_a_classifier_scores_the_place_that_it_did(pad_token_id, computed):
    stock, model = stock_and_sharing(
        auto=transformers.AutoModelForSequenceClassification, pad_token_id=pad_token_id
    )
    messages = warnings_of(lambda: assert_same(model(**BATCH).logits, stock(**BATCH).logits))
    assert model.batchspec_gate.counts.tokens_computed == computed
    assert len(messages) == (computed != NODES)


def test_other_hooks_on_the_head():
    models = stock_and_sharing()
    for model in models:
        model.lm_head.register_forward_pre_hook(lambda head, arguments: (2 * arguments[0],))
        model.lm_head.register_full_backward_hook(lambda *arguments: None)
    assert_same(*(results(model, BATCH) for model in models))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_hidden_states_that_are_written_to_before_the_head(mode):
    def logits(model):
        hidden = model.model(**BATCH).last_hidden_state
        hidden[0] += 1
        return model.lm_head(hidden)[IS_REAL]

    with mode():
        assert_same(*map(logits, stock_and_sharing()))


@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize("use_cache", [None, False, True])
def test_tuples_keep_their_order_in_training(use_cache, checkpoints):
    outputs = []
    for model in stock_and_sharing():
        if checkpoints:
            model.gradient_checkpointing_enable()
        outputs.append(
            model.train()(**BATCH, use_cache=use_cache, return_dict=False, output_hidden_states=True)
        )
    assert len(outputs[0]) == len(outputs[1])


def test_a_cache_in_training_is_never_silently_missing():
    stock, model = (one.train() for one in stock_and_sharing())
    ids = BATCH["input_ids"][:1]
    with pytest.raises(InputError, match="DynamicCache"):
        model(ids[:, 5:], past_key_values=model(ids[:, :5], use_cache=True).past_key_values)

    cache = transformers.DynamicCache()
    [message] = warnings_of(lambda: model(ids[:, :5], past_key_values=cache))
    assert "computed whole" in message
    assert_same(model(ids[:, 5:], past_key_values=cache).logits, stock(ids).logits[:, 5:])


def test_the_hidden_states_of_some_layers():
    expected, actual = (one(**BATCH, output_hidden_states=[1]).hidden_states for one in stock_and_sharing())
    assert [hidden is None for hidden in actual] == [hidden is None for hidden in expected]
    assert_same(actual[1][IS_REAL], expected[1][IS_REAL])


def test_a_call_that_attends_both_ways_is_computed_whole():
    stock, model = stock_and_sharing()
    batch = BATCH | {"is_causal": False}
    assert len(warnings_of(lambda: assert_same(results(model, batch), results(stock, batch)))) == 1


def test_eager_attention_chosen_afterwards():
    stock, model = stock_and_sharing()
    model.set_attn_implementation("eager")
    assert_same(results(model, BATCH), results(stock, BATCH))
    assert model.batchspec_gate.counts.tokens_computed == NODES


def test_activated_lora_is_refused():
    config = peft.LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[5, 6])
    with pytest.raises(OptionError, match="activated LoRA"):
        train.use_sharing(peft.get_peft_model(tiny("llama"), config))


def test_a_decoder_inside_a_wrapper_is_checked():
    sizes = {"decoder_layers": 1, "decoder_attention_heads": 4, "decoder_ffn_dim": 64}
    with pytest.raises(OptionError, match="BartForCausalLM cannot share prefixes"):
        train.use_sharing(tiny("bart", **sizes))
