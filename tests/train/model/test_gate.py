"""What the way into a model, and its check, must leave alone."""

import accelerate
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from batchspec import train
from batchspec.spec import MissingExtraError, OptionError
from batchspec.train.model.layers import kernels
from tests.models import needs_newest
from tests.train.families import alone, documents, hybrid, packed, tiny, together
from tests.train.sharing.test_models import assert_same, padded, results

ROWS = documents([23, 1, 9]), documents([2, 40])
CALLS = [train.use_attention, train.use_sharing, train.check_model]


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_other_models_are_untouched_even_if_they_share_the_configuration(attention):
    interfaces = transformers.AttentionInterface(), transformers.AttentionMaskInterface()

    def entries():
        return [
            {name: each[name] for name in each if not name.startswith("batchspec_")} for each in interfaces
        ]

    ours = tiny("mistral", attention)
    other = type(ours)(ours.config).eval()
    before = entries(), other.config.to_dict(), together(other, *ROWS), results(other, padded())
    for call in CALLS:
        call(ours)
    assert (entries(), other.config.to_dict()) == before[:2]
    assert all(
        function.__module__.startswith("transformers") for each in entries() for function in each.values()
    )
    assert other.config._attn_implementation == attention
    torch.testing.assert_close((together(other, *ROWS), results(other, padded())), before[2:], atol=0, rtol=0)


@needs_newest
def test_layers_are_given_no_module_under_a_device_map(monkeypatch):
    stock, model = hybrid("lfm2"), hybrid("lfm2")
    places = dict.fromkeys(("lm_head", *(f"model.{name}" for name, _ in model.model.named_children())), "cpu")
    accelerate.dispatch_model(model, places, force_hooks=True)
    train.use_sharing(train.use_attention(model))
    moved = []
    monkeypatch.setattr(torch.nn.Module, "to", lambda module, *_, **__: moved.append(module) or module)
    assert_same(results(model, padded()), results(stock, padded()))
    assert_same(together(model, *ROWS), alone(stock, *ROWS))
    assert moved == []


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("call", CALLS)
def test_the_check_runs_on_the_hubs_kernels_for_training_and_leaves_the_mode(monkeypatch, call, training):
    hub = pytest.importorskip("kernels")
    model = tiny("llama")
    if not hasattr(model, "kernels_mode"):
        pytest.skip("this transformers keeps no mode")
    # The Hub's kernels themselves need a GPU and a download.
    monkeypatch.setattr(transformers.modeling_utils, "kernelize", lambda *_, **__: None)
    model._use_kernels = True
    before, seen = model.train(training).kernels_mode, set()
    model.model.norm.register_forward_hook(lambda *_: seen.add(model.kernels_mode))
    call(model)
    assert (seen, model.kernels_mode, model.training) == ({hub.Mode.TRAINING}, before, training)
    assert all(weight.grad is None for weight in model.parameters())


class IndicesPastTables(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if function is torch.ops.aten.embedding.default:
            self.count += int(arguments[1].max()) >= len(arguments[0])
        return function(*arguments, **options or {})


def test_the_check_never_looks_past_a_table():
    """The configuration promises more positions than the table has, as those with an offset do."""
    model = tiny("gpt2", n_positions=64)
    model.config.n_positions = 66
    with IndicesPastTables() as past:
        assert "entry 65 in a table of 64" in train.check_model(model).message
        with pytest.raises(OptionError, match="table of 64"):
            train.use_attention(model)
        assert train.check_model(model, max_length=64)
    assert past.count == 0


def test_torch_decides_whether_a_gpu_has_the_kernel(monkeypatch):
    """This build of torch has none, whatever the card's compute capability."""
    if torch.backends.cuda.is_flash_attention_available():
        pytest.skip("this build has the kernel")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    assert not kernels.has_varlen_kernel(torch.device("cuda", 0))


def test_the_dense_path_keeps_cudnn_out_and_leaves_the_setting(monkeypatch):
    model, enabled, kernel = train.use_attention(tiny("mistral")), [], kernels.scaled_dot_product_attention

    def noted(*arguments, **options):
        enabled.append(torch.backends.cuda.cudnn_sdp_enabled())
        return kernel(*arguments, **options)

    monkeypatch.setattr(kernels, "scaled_dot_product_attention", noted)
    model(**packed(*ROWS))
    assert set(enabled) == {False}
    assert torch.backends.cuda.cudnn_sdp_enabled()


@needs_newest
def test_continuous_batching_works_between_steps():
    def generated(model):
        settings = transformers.GenerationConfig(max_new_tokens=3, do_sample=False, eos_token_id=-1)
        batching = transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=32)
        outputs = model.generate_batch([[5, 6, 7], [8, 9]], settings, continuous_batching_config=batching)
        return [output.generated_tokens for output in outputs.values()]

    stock, model = tiny("llama"), train.use_sharing(train.use_attention(tiny("llama")))
    assert generated(model) == generated(stock)
    assert list(map(len, generated(model))) == [3, 3]
    assert_same(together(model, *ROWS), alone(stock, *ROWS))


@pytest.mark.parametrize("call", CALLS)
def test_a_release_that_lacks_a_private_name_is_refused_at_the_call(monkeypatch, call):
    model = tiny("llama")
    monkeypatch.delattr(transformers.PreTrainedConfig, "_attn_implementation")
    with pytest.raises(MissingExtraError, match="has no .*_attn_implementation.* releases from"):
        call(model)
