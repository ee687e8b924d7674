import copy
import json
import pickle

import peft
import pytest
import torch
import transformers
import trl
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from batchspec import train
from batchspec.spec import InputError, OptionError
from tests.helpers import run_python, run_ranks
from tests.models import vision_pair
from tests.train.families import REFUSED, SERVED, alone, documents, gradients, packed, tiny, together
from tests.train.plain_varlen import plain_varlen, stand_in

ROWS = documents([23, 1, 9, 70]), documents([2, 40])


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=3e-5, rtol=1e-4)


@pytest.mark.parametrize("family", SERVED)
def test_each_document_gets_the_logits_and_gradients_that_it_has_alone(family):
    expected, model = alone(tiny(family, "eager"), *ROWS), tiny(family)
    assert train.use_attention(model) is model
    assert_close(together(model, *ROWS), expected)
    assert_close(together(model, *ROWS, padding_free=True), expected)


@pytest.mark.parametrize("family", REFUSED)
def test_other_families_are_refused_by_name_and_reason_and_left_alone(family):
    model = tiny(family)
    name, before = model.config._attn_implementation, model(input_ids=ROWS[0][0][None]).logits
    with pytest.raises(OptionError, match=f"{type(model).__name__} cannot attend .*({REFUSED[family][1]})"):
        train.use_attention(model)
    assert model.config._attn_implementation == name
    assert not any(module._forward_pre_hooks for module in model.modules())
    assert model(input_ids=ROWS[0][0][None]).logits.equal(before)


class Widest(TorchDispatchMode):
    """Notes the largest second-largest dimension of any tensor."""

    side = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        for tensor in tree_leaves(result):
            if torch.is_tensor(tensor) and tensor.ndim > 1:
                self.side = max(self.side, sorted(tensor.shape)[-2])
        return result


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gpt2", "opt"])
@pytest.mark.parametrize(
    "keys", [(), ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "use_cache")]
)
def test_no_tensor_has_the_size_of_the_row_squared(family, keys):
    batch = {key: value for key, value in packed(documents([100] * 10)).items() if key not in keys}

    def side(model):
        with Widest() as widest:
            model.train()(**batch | {"use_cache": False}).loss.backward()
        return widest.side

    assert side(train.use_attention(tiny(family))) < 1000 <= side(tiny(family))


def test_batches_of_other_collators():
    model, examples = train.use_attention(tiny("mistral")), [{"input_ids": ids.tolist()} for ids in ROWS[0]]
    expected = alone(model, ROWS[0])
    for collator in (
        trl.trainer.sft_trainer.DataCollatorForLanguageModeling(0, padding_free=True),
        transformers.DataCollatorWithFlattening(),  # Only positions, and it leaves the cache on.
    ):
        assert_close(gradients(model, model(**collator(examples)).logits[0]), expected)


@pytest.mark.parametrize(
    ("family", "attention"), [("mistral", "sdpa"), ("gemma2", "eager"), ("gpt2", "eager")]
)
def test_padded_batches_and_generation_are_untouched(family, attention):
    stock, ours = tiny(family, attention), train.use_attention(tiny(family, attention))
    ids, mask = torch.stack(documents([12, 12])), (torch.arange(12) >= torch.tensor([[0], [5]])).long()
    padded = {"input_ids": ids, "attention_mask": mask}
    for batch in (padded, padded | {"position_ids": (mask.cumsum(1) - 1).clamp(min=0)}, {"input_ids": ids}):
        assert ours(**batch).logits.equal(stock(**batch).logits)
    for options in ({}, {"use_cache": False}, {"cache_implementation": "static"}, {"num_beams": 2}):
        options |= {"max_new_tokens": 6, "do_sample": False}
        assert ours.generate(**padded, **options).equal(stock.generate(**padded, **options))


def test_the_saved_model_loads_without_batchspec(tmp_path):
    tiny("llama").save_pretrained(tmp_path / "stock")
    train.use_attention(tiny("llama")).save_pretrained(tmp_path / "ours")
    for path in (tmp_path / "stock").iterdir():
        assert (tmp_path / "ours" / path.name).read_bytes() == path.read_bytes()
    code = "import sys, transformers as t; print(t.AutoModel.from_pretrained(sys.argv[1]).config._attn_implementation)"
    assert run_python("-c", code, tmp_path / "ours").stdout.strip() == "sdpa"
    assert "batchspec" not in json.dumps(train.use_attention(tiny("llama")).config.to_dict())


def test_copies_and_a_second_call():
    model = train.use_attention(train.use_attention(tiny("mistral")))
    assert len(model.model._forward_pre_hooks) == 1
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        with Widest() as widest:
            twin(**packed(documents([100] * 10)))
        assert widest.side < 1000
        assert_close(together(twin, *ROWS), alone(model, *ROWS))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", ["mistral", "gemma2"])
def test_gradient_checkpointing_with_another_batch_before_the_backward_pass(family, reentrant):
    model = train.use_attention(tiny(family))
    expected = alone(model, ROWS[0])
    model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    logits = model(**packed(ROWS[0])).logits[0]
    model(**packed(ROWS[1]))
    model(input_ids=ROWS[1][1][None])
    assert_close(gradients(model, logits), expected)


@pytest.mark.parametrize("adapters_first", [False, True])
def test_lora(adapters_first):
    def adapt(model):
        return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))

    model = (
        train.use_attention(adapt(tiny("llama")))
        if adapters_first
        else adapt(train.use_attention(tiny("llama")))
    )
    assert_close(together(model, *ROWS), alone(model, *ROWS))


def test_prompt_tuning_moves_the_boundaries_and_is_refused():
    model = peft.get_peft_model(
        tiny("llama"), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    )
    with pytest.raises(OptionError, match="cannot attend by segment"):
        train.use_attention(model)


@pytest.mark.parametrize(
    ("family", "checkpointing"), [("mistral", False), ("gemma2", False), ("gpt_neox", True)]
)
def test_torch_compile_makes_one_graph_for_any_boundaries(family, checkpointing):
    torch.compiler.reset()
    model = train.use_attention(tiny(family)).train()
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for number, lengths in enumerate([[30, 10], [7, 20, 13], [3, 4, 5, 28], [9, 2, 9, 9, 11]]):
        row = documents(lengths)
        with torch.compiler.set_stance("fail_on_recompile" if number > 1 else "default"):
            actual = together(compiled, row)
        assert_close(list(actual.values()), list(alone(model, row).values()))
    with pytest.raises(InputError, match="COLL-6"):
        compiled(**packed(row) | {"position_ids": torch.arange(40)[None]})


def test_flash_attention_is_left_in_place():
    model = tiny("llama")
    model.config._attn_implementation = "flash_attention_2"
    assert train.use_attention(model).config._attn_implementation == "flash_attention_2"
    assert not model.model._forward_pre_hooks


def bounds(*values):
    return dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.tensor(values, dtype=torch.int32))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (bounds(0, 9), r"COLL-6: cu_seq_lens_q is \[0, 9\], but .* \[0, 4, 9\]"),
        (bounds(0, 5, 9), "COLL-6"),
        (bounds(0, 4, 8), "COLL-6"),
        (bounds(0, 4, 12), "COLL-6"),
        (bounds(4, 9), "COLL-6"),
        (bounds(0, 9, 4, 9), "COLL-6"),
        (bounds(), "COLL-6"),
        ({"cu_seq_lens_k": torch.tensor([0, 5, 9])}, "cu_seq_lens_k differs"),
        ({"max_length_q": 4}, "a segment has 5"),
        ({"max_length_k": 4}, "a segment has 5"),
        ({"position_ids": None}, "no position_ids"),
        ({"position_ids": torch.arange(8)[None]}, "shape"),
        ({"attention_mask": torch.ones(1, 9)}, "Remove the mask"),
        ({"attention_mask": torch.ones(1, 9), "cu_seq_lens_q": None}, "Remove the mask"),
        ({"past_key_values": transformers.DynamicCache()}, "cache"),
    ],
)
def test_boundaries_that_disagree_with_the_batch(changes, message):
    with pytest.raises(InputError, match=message):
        train.use_attention(tiny("llama"))(**packed(documents([4, 5])) | changes)


@pytest.mark.parametrize("family", ["llama", "mistral", "granite", "deepseek_v3"])
def test_the_cuda_path_under_autocast(monkeypatch, family):
    """The first batch runs the check again, which must not cost that batch its gradients."""
    model = train.use_attention(tiny(family))
    expected, calls = alone(model, *ROWS), stand_in(monkeypatch)
    for checked_before in (False, True):
        calls.clear()
        with torch.autocast("cpu", torch.bfloat16):
            actual = together(model, *ROWS)
        assert (len(calls) == 2) == checked_before
        assert actual.keys() == expected.keys()
        for name, value in expected.items():
            assert (actual[name] - value).norm() < 0.1 * value.norm(), name


class HalvedGradient(torch.autograd.Function):
    forward = staticmethod(lambda context, tensor: tensor.clone())
    backward = staticmethod(lambda context, gradient: gradient / 2)


@pytest.mark.parametrize(
    "kernel",
    [
        lambda *tensors, **options: plain_varlen(*tensors, **options | {"window_size": (-1, -1)}),
        lambda *tensors, **options: plain_varlen(*tensors, **options | {"window_size": (-1, 0)}),
        lambda *tensors, **options: plain_varlen(*tensors, **options | {"scale": None}),
        lambda query, *rest, **options: plain_varlen(HalvedGradient.apply(query), *rest, **options),
    ],
    ids=["not causal", "no window", "no scale", "wrong gradients"],
)
def test_a_faulty_kernel_is_caught_before_the_first_batch_that_would_use_it(monkeypatch, kernel):
    model = train.use_attention(tiny("granite"))
    stand_in(monkeypatch, kernel)
    with pytest.raises(OptionError, match="of GraniteAttention differ"):
        model.bfloat16()(**packed(*ROWS))


@pytest.mark.parametrize("family", ["llama", "doge"])
def test_a_model_without_weights_is_checked_at_its_first_packed_batch(family):
    model = tiny(family)
    weights = copy.deepcopy(dict(model.named_parameters()))
    for weight in model.parameters():
        weight.data = torch.empty(0)
    train.use_attention(model)
    for name, weight in model.named_parameters():
        weight.data = weights[name].data
    if family == "llama":
        assert_close(together(model, *ROWS), alone(tiny(family), *ROWS))
    else:
        with pytest.raises(OptionError, match="DogeAttention"):
            model(**packed(*ROWS))


def test_a_model_that_fsdp_shards_afterwards():
    assert [rank.stdout.split()[-1] for rank in run_ranks(2, "tests.train.sharded")] == ["batchspec_sdpa"] * 2


def positions_alone(row):
    return {key: packed(row)[key] for key in ("input_ids", "position_ids")}


@pytest.mark.parametrize("compiled", [False, True])
def test_a_batch_with_positions_alone_never_mixes_its_documents(compiled):
    torch.compiler.reset()
    model, batch = train.use_attention(tiny("gpt2")), positions_alone(ROWS[1])
    run = torch.compile(model, backend="eager", fullgraph=True) if compiled else model
    assert_close(run(**batch).logits[0], alone(model, ROWS[1])["logits"])
    with pytest.raises(InputError, match="Remove the mask"):
        run(**batch, attention_mask=torch.ones(1, 42))
    with pytest.raises(InputError, match="Leave the cache out"):
        model(**batch, past_key_values=transformers.DynamicCache())


def test_positions_that_only_skip_ahead_are_one_document():
    batch = {"input_ids": ROWS[0][2][None], "position_ids": torch.tensor([[0, 1, 2, 3, 20, 21, 22, 23, 24]])}
    assert train.use_attention(tiny("llama"))(**batch).logits.equal(tiny("llama")(**batch).logits)


def test_positions_in_time_height_and_width_tell_no_boundaries():
    _, model, _ = vision_pair("qwen2_vl")
    batch = {
        "input_ids": ROWS[0][2][None] % 200,
        "position_ids": torch.tensor([0, 1, 1, 1, 1, 3, 4, 5, 6]).expand(3, 1, 9),
    }
    before = model(**batch).logits
    assert train.use_attention(model)(**batch).logits.equal(before)


def test_a_model_with_dynamic_frequencies_is_held_to_the_length_that_was_checked():
    rope = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}
    model = train.use_attention(tiny("llama", rope_parameters=rope, max_position_embeddings=32))
    with pytest.raises(InputError, match="checked up to 32"):
        model(**packed(documents([100, 20])))


def test_the_check_works_in_inference_mode_and_with_router_outputs():
    models = tiny("gemma2"), tiny("qwen3_moe", output_router_logits=True), tiny("qwen2_moe", num_experts=4)
    with torch.inference_mode():
        for model in models:
            assert train.use_attention(model).config._attn_implementation.startswith("batchspec")


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"auto": transformers.AutoModelForSequenceClassification}, "one value for a whole row"),
        ({"attention": "eager", "output_attentions": True}, "output_attentions"),
        ({"attention": "eager", "reorder_and_upcast_attn": True}, "reorder_and_upcast_attn"),
    ],
)
def test_settings_that_it_would_change_are_refused(options, reason):
    with pytest.raises(OptionError, match=reason):
        train.use_attention(tiny("gpt2", **options))
