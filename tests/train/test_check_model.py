import json

import pytest
import torch

from batchspec import train
from batchspec.train.models import load_model
from tests.models import llama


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


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_real_weights(cli, dtype):
    result = cli("check-model", "distilbert/distilgpt2", "--dtype", dtype, "--attn-implementation", "eager")
    assert (result.code, result.out.splitlines()[0]) == (
        0,
        "GPT2LMHeadModel with eager attention isolates packed documents.",
    )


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
