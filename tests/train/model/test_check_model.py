import json

import pytest
import torch

from batchspec import train
from batchspec.spec import InputError, OptionError
from batchspec.train.model.loading import load_model
from tests.models import llama, needs_newest
from tests.train.families import documents, llama4, longrope, packed, tiny


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("kind", "isolates"),
    [
        *(
            (kind, True)
            for kind in ("llama", "gpt2", "qwen2", "mistral", "gemma3_text", "gpt_neox", "opt", "falcon")
        ),
        *((kind, False) for kind in ("bloom", "mpt", "mamba")),
    ],
)
def test_model_families(cli, kind, isolates, dtype):
    result = cli("check-model", kind, "--tiny", "--dtype", dtype, "--json")
    assert (json.loads(result.out)["isolates"], result.code) == (isolates, 0 if isolates else 1)


# Wide rows take minutes in bfloat16 on a processor without instructions for it.
@pytest.mark.parametrize(("dtype", "width"), [("float32", []), ("bfloat16", ["--max-length", "64"])])
def test_real_weights(cli, dtype, width):
    options = ["--dtype", dtype, "--attn-implementation", "eager", *width]
    result = cli("check-model", "distilbert/distilgpt2", *options)
    assert (result.code, result.out.splitlines()[0]) == (
        0,
        "GPT2LMHeadModel with eager attention isolates packed documents.",
    )


@needs_newest
def test_the_command_says_how_a_hybrid_is_served(cli):
    result = cli("check-model", "jamba", "--tiny")
    assert result.code == 1
    assert "(JambaMambaMixer)" in result.out
    assert "call use_attention" in result.out


def test_a_folder_without_a_tokenizer_and_one_that_is_no_model(cli, tmp_path):
    assert "cannot be loaded" in cli("check-model", tmp_path).err
    llama().save_pretrained(tmp_path)
    assert cli("check-model", tmp_path).code == 0


def test_a_wrapper_that_turns_the_cache_on_leaks():
    model = llama().train()
    state = torch.get_rng_state()
    assert train.check_model(model)
    assert model.training
    assert state.equal(torch.get_rng_state())
    model.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"use_cache": True}), with_kwargs=True
    )
    assert train.check_model(model).leak > 0.5


def test_positions_that_do_not_restart_are_caught():
    model = load_model("gpt2", tiny=True)
    model.transformer.wpe.register_forward_pre_hook(lambda _, args: torch.arange(args[0].shape[1])[None])
    verdict = train.check_model(model)
    assert (verdict.isolates, verdict.leak) == (False, 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("build", "cause"), [(llama4, "floor_scale"), (longrope, "original_max_position_embeddings")]
)
def test_models_that_change_with_length(build, cause, dtype):
    model = build().to(dtype)
    assert train.check_model(model, max_length=32)
    for max_length in (None, 40):
        verdict = train.check_model(model, max_length=max_length)
        assert not verdict
        assert f"because of its {cause}. Keep max_length at 32 or less" in verdict.message


def test_attention_by_segment_is_held_to_the_length_at_which_the_frequencies_change():
    model = longrope()
    with pytest.raises(OptionError, match="original_max_position_embeddings"):
        train.use_attention(model, max_length=40)
    train.use_attention(model, max_length=32)
    with pytest.raises(InputError, match="checked up to 32"):
        model(**packed(documents([33, 2])))


def test_dynamic_frequencies_are_caught_and_left_as_they_were():
    rope = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 2.0}
    model = tiny("llama", rope_parameters=rope, max_position_embeddings=32)
    before = model.model.rotary_emb.inv_freq.clone()
    assert train.check_model(model)
    assert "max_position_embeddings" in train.check_model(model, max_length=64).message
    assert model.model.rotary_emb.inv_freq.equal(before)


def test_a_change_with_length_that_no_setting_announces():
    model = llama()
    model.model.layers[0].mlp.register_forward_hook(
        lambda _, inputs, output: output * (1 + (torch.arange(output.shape[1]) > 700))[:, None]
    )
    assert train.check_model(model, max_length=700)
    assert "at the end of a row of 800 tokens" in train.check_model(model, max_length=800).message


def test_what_cannot_be_run_is_named():
    with pytest.raises(OptionError, match="meta device"):
        train.check_model(llama().to("meta"))
    with pytest.raises(OptionError, match="Linear is not a transformers model"):
        train.use_attention(torch.nn.Linear(1, 1))
