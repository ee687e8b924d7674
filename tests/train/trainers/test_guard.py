"""Which attention a trainer gets, and when its model is checked."""

import copy

import peft
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from batchspec import fast, train
from batchspec.spec import OptionError
from tests.helpers import warnings_of
from tests.models import needs_newest
from tests.train.families import hybrid, llama4, longrope, tiny
from tests.train.plain_varlen import plain_varlen, stand_in
from tests.train.runs import losses, make

CALLS = {
    "packing": lambda trainer, **options: train.use_packing(trainer, 16, **options),
    "decomposition": lambda trainer, **options: train.use_decomposition(
        trainer, 16, min_length=2, max_length=8, divide_prompts=True, eval_packing=True, **options
    ),
    "collator": lambda trainer, **options: train.use_collator(
        trainer, fast.SFTCollator(0, padding_free=True), **options
    ),
}


def attention_of(trainer):
    return trainer.model.config._attn_implementation


@pytest.mark.parametrize("family", ["mistral", pytest.param("gemma2", marks=needs_newest)])
def test_a_whole_run_has_the_same_losses_with_and_without(tmp_path, family):
    ours, theirs = losses(tmp_path, "auto", family), losses(tmp_path, "model", family)
    assert len(ours) > 10
    assert ours == pytest.approx(theirs, rel=1e-4)


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_it_is_on_by_default(tmp_path, call):
    assert attention_of(call(make("Trainer", tmp_path))) == "batchspec_sdpa"
    assert attention_of(call(make("Trainer", tmp_path), attention="model")) == "sdpa"
    with pytest.raises(OptionError, match="attention='segments' is unknown"):
        call(make("Trainer", tmp_path), attention="segments")


def test_it_stays_off_where_no_batch_is_packed(tmp_path):
    assert attention_of(train.use_collator(make("Trainer", tmp_path), fast.SFTCollator(0))) == "sdpa"
    assert (
        attention_of(
            train.use_decomposition(
                make("Trainer", tmp_path), 16, min_length=2, max_length=8, divide_prompts=True
            )
        )
        == "sdpa"
    )


@needs_newest
def test_a_model_that_cannot_be_served_trains_as_before_with_one_warning(tmp_path):
    ours, theirs = (make("Trainer", tmp_path, model=tiny("falcon"), max_steps=2) for _ in range(2))
    [message] = warnings_of(lambda: train.use_packing(ours, 16).train())
    assert "FalconForCausalLM cannot attend by segment: its layers do not pass keyword arguments" in message
    assert warnings_of(lambda: train.use_packing(theirs, 16, attention="model").train()) == []
    torch.testing.assert_close(ours.model.state_dict(), theirs.model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(("build", "attention"), [(llama4, "model"), (longrope, "auto"), (longrope, "model")])
def test_the_check_runs_at_the_length_of_the_rows(tmp_path, build, attention):
    trainer = make("Trainer", tmp_path, model=build(), per_device_train_batch_size=1)
    with pytest.raises(OptionError, match="Keep max_length at 32 or less"):
        train.use_packing(trainer, 64, attention=attention)
    assert attention_of(trainer) == "sdpa"
    assert train.use_packing(trainer, 32, attention=attention).evaluate()["eval_loss"] > 0


def test_padding_free_batches_are_checked_at_the_lengths_of_the_data(tmp_path):
    assert attention_of(CALLS["collator"](make("Trainer", tmp_path, model=longrope()))) == "batchspec_sdpa"
    with pytest.raises(OptionError, match="floor_scale"):
        CALLS["collator"](make("Trainer", tmp_path, model=llama4()), attention="model")


def test_the_check_runs_under_the_trainers_autocast(tmp_path, monkeypatch):
    """Like FlashAttention, this attention refuses float32."""

    def half_only(layer, query, key, value, mask, cu_seq_lens_q=None, **options):
        if value.dtype == torch.float32:
            raise RuntimeError("FlashAttention only supports fp16 and bf16")
        rows, _, width, _ = query.shape
        bounds = torch.arange(rows + 1).int() * width if cu_seq_lens_q is None else cu_seq_lens_q
        key, value = (each.repeat_interleave(layer.num_key_value_groups, 1) for each in (key, value))
        flat = [tensor.transpose(1, 2).flatten(0, 1).to(value.dtype) for tensor in (query, key, value)]
        output = plain_varlen(*flat, bounds, bounds, width, width, window_size=(-1, 0))
        return output.unflatten(0, (rows, width)), None

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "flash_attention_2", half_only)
    trainer = make("SFTTrainer", tmp_path, model=tiny("llama"), bf16=True, max_steps=1)
    trainer.model.config._attn_implementation = "flash_attention_2"
    assert warnings_of(lambda: train.use_packing(trainer, 16).train()) == []
    assert attention_of(trainer) == "flash_attention_2"


def test_a_faulty_kernel_never_trains(tmp_path, monkeypatch):
    def sees_ahead(*tensors, **options):
        return plain_varlen(*tensors, **options | {"window_size": (-1, -1)})

    calls = stand_in(monkeypatch, sees_ahead)
    trainer = make("SFTTrainer", tmp_path, bf16=True, max_steps=1)
    [message] = warnings_of(lambda: train.use_packing(trainer, 16))
    assert "outputs of LlamaAttention differ" in message
    calls.clear()
    trainer.train()
    assert calls == []


class PlaceWeights:
    """Takes the weights away, and brings them back later, as FSDP and ZeRO-3 do."""

    def __init__(self, model, how):
        self.weights = copy.deepcopy(dict(model.named_parameters()))
        for weight in model.parameters():
            missing = torch.empty_like(weight, device="meta") if how == "meta" else torch.empty(0)
            torch.utils.swap_tensors(weight, torch.nn.Parameter(missing))

    def place(self, model):
        for name, weight in model.named_parameters():
            torch.utils.swap_tensors(weight, self.weights[name])


@pytest.mark.parametrize("how", ["meta", "empty"])
@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_the_check_waits_for_the_weights(tmp_path, how, family):
    trainer = make("Trainer", tmp_path, model=tiny(family), max_steps=1)
    later = PlaceWeights(trainer.model, how)
    train.use_packing(trainer, 16)
    later.place(trainer.model)
    if family == "bloom":
        with pytest.raises(OptionError, match="padded batches"):
            trainer.train()
        assert trainer.state.global_step == 0
    else:
        at_once = train.use_packing(make("Trainer", tmp_path, model=tiny(family), max_steps=1), 16)
        assert trainer.train().training_loss == at_once.train().training_loss
        assert attention_of(trainer) == "batchspec_sdpa"


def test_a_model_that_the_trainer_builds_anew_is_checked_too(tmp_path):
    trainer = make("Trainer", tmp_path, max_steps=1)
    trainer.model_init = lambda: tiny("mistral")
    train.use_packing(trainer, 16).train()
    assert (trainer.model.config.model_type, attention_of(trainer)) == ("mistral", "batchspec_sdpa")


def test_lora_in_sft(tmp_path):
    def run(attention):
        model = peft.get_peft_model(tiny("llama"), peft.LoraConfig(task_type="CAUSAL_LM"))
        trainer = make("SFTTrainer", tmp_path, model=model, max_steps=3, gradient_checkpointing=True)
        return train.use_packing(trainer, 16, attention=attention).train().training_loss

    assert run("auto") == pytest.approx(run("model"), rel=1e-5)


@needs_newest
def test_a_hybrid_is_served_unless_its_own_attention_is_chosen(tmp_path):
    with pytest.raises(
        OptionError, match="see each other, through .*JambaMambaMixer.* Leave attention='model' out"
    ):
        train.use_packing(make("Trainer", tmp_path, model=hybrid("jamba")), 16, attention="model")
    assert train.check_model(train.use_packing(make("Trainer", tmp_path, model=hybrid("jamba")), 16).model)


class AttentionCalls(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        self.count += function is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
        return function(*arguments, **options or {})


@needs_newest
def test_selective_checkpointing_keeps_attention_or_is_refused(tmp_path, monkeypatch):
    def build(selective):
        settings = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"selective": selective}}
        return make("SFTTrainer", tmp_path, bf16=True, max_steps=1, **settings)

    def attention_calls(selective):
        trainer = train.use_packing(build(selective), 16)
        with AttentionCalls() as calls:
            trainer.train()
        return calls.count

    assert 0 < 2 * attention_calls(True) == attention_calls(False)
    stand_in(monkeypatch)
    for call in (CALLS["packing"], train.use_sharing):
        with pytest.raises(OptionError, match="Take 'selective' out"):
            call(build(True))
    train.use_packing(build(True), 16, attention="model")
