"""A sharing model gives the padded batch's logits and gradients."""

import copy
import pickle

import peft
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from batchspec import train
from batchspec.spec import InputError, OptionError
from tests.helpers import warnings_of
from tests.strategies import quick_with
from tests.train.families import REFUSED, SERVED, documents, gradients, longrope, packed, tiny
from tests.train.plain_varlen import plain_varlen, stand_in

PROMPT, SYSTEM, FIRST, SECOND, THIRD = (ids.tolist() for ids in documents([70, 6, 9, 4, 12]))
ROWS = [
    SYSTEM + PROMPT + FIRST,
    SYSTEM + THIRD,
    SYSTEM + PROMPT + SECOND,
    SYSTEM + PROMPT + FIRST,  # An identical row.
    SYSTEM + PROMPT,  # A prefix of another.
    FIRST,
]
NODES = 6 + 70 + 9 + 4 + 12 + 9


def padded(rows=ROWS, side="right", device="cpu"):
    """On both sides, each row begins in column 2."""
    width = max(map(len, rows)) + (4 if side == "both" else 0)
    ids, mask = torch.zeros(2, len(rows), width, dtype=torch.long)
    for number, row in enumerate(rows):
        first = {"right": 0, "left": width - len(row), "both": 2}[side]
        ids[number, first : first + len(row)] = torch.tensor(row)
        mask[number, first : first + len(row)] = 1
    return {"input_ids": ids.to(device), "attention_mask": mask.to(device)}


def results(model, batch):
    logits = model(**batch).logits
    assert logits.shape[:2] == batch["input_ids"].shape
    return gradients(model, logits[batch["attention_mask"] == 1])


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-4)


def widths_seen(module):
    seen = []
    module.register_forward_hook(
        lambda module, arguments, output: seen.append(arguments[0].shape[:2].numel())
    )
    return seen


@pytest.mark.parametrize("family", SERVED)
def test_logits_and_gradients_equal_the_padded_batchs(family):
    attention = "eager" if family == "gemma2" else None  # Older versions' sdpa leaves out its cap.
    stock, model = tiny(family, attention), train.use_sharing(tiny(family, attention))
    for batch in (padded(), padded(side="left"), padded(side="both"), padded([FIRST, SECOND, THIRD])):
        assert_same(results(model, batch), results(stock, batch))
    embedded = widths_seen(model.get_input_embeddings())
    model(**padded())
    assert embedded == [NODES]


MISTRAL = tiny("mistral", "eager"), train.use_sharing(tiny("mistral", "eager"))


@quick_with(40)
@given(st.data(), st.integers(1, 5), st.integers(1, 9), st.booleans())
def test_any_mask_and_any_positions(data, rows, width, gives_positions):
    def table(values):
        row = st.lists(values, min_size=width, max_size=width)
        return torch.tensor(data.draw(st.lists(row, min_size=rows, max_size=rows)))

    batch = {"input_ids": table(st.integers(3, 4)), "attention_mask": table(st.sampled_from([1, 1, 1, 0]))}
    if gives_positions:
        batch["position_ids"] = table(st.integers(0, 1)).cumsum(1)
    is_real = batch["attention_mask"] == 1
    assert_same(*(model(**batch).logits[is_real] for model in MISTRAL))


def test_the_head_runs_once_for_each_node():
    stock, model = tiny("llama"), train.use_sharing(tiny("llama"))
    seen, batch = widths_seen(model.lm_head), padded(ROWS[:1] * 4)
    assert_same(model(**batch, logits_to_keep=5).logits, stock(**batch, logits_to_keep=5).logits)
    model(**padded())
    assert seen == [5, NODES + 1]


@pytest.mark.parametrize("family", sorted(set(REFUSED) - {"falcon"}))
def test_other_families_are_refused_by_name_and_left_alone(family):
    model = tiny(family)
    attention, expected = model.config._attn_implementation, model(**padded()).logits
    with pytest.raises(
        OptionError, match=f"{type(model).__name__} cannot share prefixes: .* Leave use_sharing out"
    ):
        train.use_sharing(model)
    assert model.config._attn_implementation == attention
    assert torch.equal(model(**padded()).logits, expected)


def test_the_loss_the_hidden_states_and_the_balancing_loss():
    def outputs(model):
        batch = padded()
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        output = model(**batch, labels=labels, output_hidden_states=True, output_router_logits=True)
        return output.loss, output.aux_loss, [hidden[labels != -100] for hidden in output.hidden_states]

    assert_same(outputs(train.use_sharing(tiny("qwen3_moe"))), outputs(tiny("qwen3_moe")))


@pytest.mark.parametrize("reentrant", [False, True])
def test_lora_under_gradient_checkpointing(reentrant):
    def build(shares):
        model = train.use_sharing(tiny("mistral")) if shares else tiny("mistral")
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model.enable_input_require_grads()
        return model.train()

    assert_same(results(build(True), padded()), results(build(False), padded()))


def test_generation_copies_and_the_saved_model_are_untouched(tmp_path):
    stock, model, batch = tiny("llama"), train.use_sharing(tiny("llama")), padded(side="left")
    assert torch.equal(*(one.generate(**batch, max_new_tokens=4, do_sample=False) for one in (model, stock)))
    assert torch.equal(*(one(**batch, use_cache=True).logits for one in (model, stock)))
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), train.use_sharing(model)):
        assert_same(results(twin, batch), results(stock, batch))
    model.save_pretrained(tmp_path / "ours")
    stock.save_pretrained(tmp_path / "stock")
    for path in (tmp_path / "stock").iterdir():
        assert path.read_bytes() == (tmp_path / "ours" / path.name).read_bytes()


def test_going_on_from_a_shared_batch_is_an_error():
    model = train.use_sharing(tiny("llama"))
    cache = next(value for value in model(**padded()).values() if isinstance(value, transformers.Cache))
    with pytest.raises(InputError, match="use_cache=True"):
        model(torch.ones(6, 1, dtype=torch.long), past_key_values=cache)


@pytest.mark.parametrize(
    "calls", [(train.use_attention, train.use_sharing), (train.use_sharing, train.use_attention)]
)
def test_packed_batches_still_attend_by_segment(calls):
    stock, model = tiny("mistral"), calls[1](calls[0](tiny("mistral")))
    assert_same(*(one(**packed(documents([9, 7]))).logits for one in (model, stock)))
    assert_same(results(model, padded()), results(stock, padded()))


def test_dropout_is_named_once():
    model = tiny("gpt2")
    [message] = warnings_of(lambda: train.use_sharing(model).train()(**padded()))
    assert "dropout" in message
    later = peft.get_peft_model(train.use_sharing(tiny("llama")), peft.LoraConfig(lora_dropout=0.1))
    assert len(warnings_of(lambda: later.train()(**padded()))) == 1


def test_padding_that_changes_the_rotary_frequencies_is_computed():
    batch = padded([PROMPT[:29], PROMPT[:20]], "both")
    assert_same(results(train.use_sharing(longrope()), batch), results(longrope(), batch))


def test_torch_compile():
    compiled = torch.compile(train.use_sharing(tiny("llama", num_hidden_layers=1)), backend="aot_eager")
    expected = results(tiny("llama", num_hidden_layers=1), padded())
    assert_same(list(results(compiled, padded()).values()), list(expected.values()))


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_the_cuda_path_gets_queries_and_keys_of_unequal_length(monkeypatch, family):
    model, calls = train.use_sharing(tiny(family)), stand_in(monkeypatch)
    with torch.autocast("cpu", torch.bfloat16):
        actual = results(model, padded())
    assert calls
    for name, expected in results(tiny(family), padded()).items():
        assert (actual[name] - expected).norm() < 0.05 * expected.norm()


def test_a_kernel_that_aligns_its_mask_at_the_top_left_never_trains(monkeypatch):
    def top_left(query, key, value, query_bounds, key_bounds, *sizes, **options):
        firsts = torch.cat(
            [torch.arange(start, start + size) for start, size in zip(key_bounds, query_bounds.diff())]
        )
        return plain_varlen(query, key[firsts], value[firsts], query_bounds, query_bounds, *sizes, **options)

    model = train.use_sharing(tiny("llama"))
    stand_in(monkeypatch, top_left)
    with (
        torch.autocast("cpu", torch.bfloat16),
        pytest.raises(OptionError, match="differ from those of its eager"),
    ):
        model(**padded())


def test_a_model_with_flash_attention_shares_and_keeps_it_for_other_batches(monkeypatch):
    names = []

    def flash(layer, *arguments, **options):
        names.append(layer.config._attn_implementation)  # By which transformers finds the kernel.
        return transformers.AttentionInterface()["sdpa"](layer, *arguments, **options)

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "flash_attention_2", flash)
    masks = transformers.AttentionMaskInterface
    monkeypatch.setitem(masks._global_mapping, "flash_attention_2", masks()["sdpa"])
    model = tiny("mistral")
    model.config._attn_implementation = "flash_attention_2"
    assert_same(results(train.use_sharing(model), padded()), results(tiny("mistral"), padded()))
    names.clear()
    model(**padded(), use_cache=True)
    assert names == ["flash_attention_2"] * 2
