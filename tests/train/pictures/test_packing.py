"""Packed examples with pictures, from real processors, against each example alone."""

import pytest
import torch
import transformers

from batchspec import fast, train
from batchspec.fast.vision import packing
from batchspec.spec import OptionError
from batchspec.train.model.gate import gate_of
from tests.helpers import run_ranks
from tests.models import byte_tokenizer, needs_newest, picture, vision_pair

pytestmark = needs_newest
SHAPES = [[(32, 64)], [], [(64, 32), (48, 48)], [(32, 32)], [(80, 32), (32, 32), (32, 48)]]
EXAMPLES = [
    {
        "images": [picture(10 * number + place, *shape) for place, shape in enumerate(shapes)],
        "prompt": [{"role": "user", "content": f"What {number}?"}],
        "completion": [{"role": "assistant", "content": "Noise. " * (number + 1)}],
    }
    for number, shapes in enumerate(SHAPES)
]
NEW_FAMILIES = ["qwen2_5_vl", "qwen3_vl", "qwen3_5"]


def gradients(model):
    found = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    model.zero_grad()
    return found


def each_alone(processor, model):
    """The logits of all examples end to end, their mean loss, and its gradients."""
    batches = [fast.VisionSFTCollator(processor)([example]) for example in EXAMPLES]
    counts = [(batch["labels"] != -100).sum() for batch in batches]
    outputs = [model(**batch) for batch in batches]
    loss = sum(output.loss * count for output, count in zip(outputs, counts)) / sum(counts)
    loss.backward()
    return torch.cat([output.logits[0] for output in outputs]), loss, gradients(model)


def packed(collator, model):
    data = collator.measure(EXAMPLES)
    pieces = [(index, 0, length) for index, length in enumerate(data.lengths)]
    output = model(**collator.gather_rows(data, [pieces[:3], pieces[3:]]))
    output.loss.backward()
    first, second = output.logits
    logits = torch.cat([first[: data.lengths[:3].sum()], second[: data.lengths[3:].sum()]])
    return logits, output.loss, gradients(model)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("family", [*NEW_FAMILIES, "qwen2_vl", "llava", "llava_next", "gemma3"])
def test_logits_and_gradients_are_those_of_each_example_alone(family):
    processor, model, _ = vision_pair(family)
    expected = each_alone(processor, model)
    collator = train.pack_images(model, fast.VisionSFTCollator(processor, max_length=256))
    assert collator.ledger.tokens_out == 0
    assert_same(packed(collator, model), expected)


@pytest.mark.parametrize(
    ("model_type", "language_model"),
    [(model, text) for model, texts in packing._RIGHT_AS_LOADED.items() for text in texts],
)
def test_a_configuration_is_enough_only_where_the_check_passes_on_the_stock_model(model_type, language_model):
    processor, model, _ = vision_pair({"idefics3": "smolvlm"}.get(model_type, model_type), language_model)
    assert (model.config.model_type, model.config.get_text_config().model_type) == (
        model_type,
        language_model,
    )
    collator = fast.VisionSFTCollator(processor, config=model.config)
    train.pack_images(model, collator, attention="model")
    assert gate_of(model) is None


def trainer_for(folder, processor, model, **settings):
    args = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
        max_steps=1,
        per_device_train_batch_size=2,
        optim="sgd",
        learning_rate=1.0,
        max_grad_norm=0,
        **settings,
    )
    return transformers.Trainer(model, args, train_dataset=EXAMPLES, processing_class=processor)


@pytest.mark.parametrize("family", NEW_FAMILIES)
def test_a_step_of_use_packing_is_that_of_each_example_alone(tmp_path, family):
    processor, model, _ = vision_pair(family)
    _, loss, expected = each_alone(processor, model)
    before = {name: model.get_parameter(name).detach().clone() for name in expected}
    trainer = train.use_packing(trainer_for(tmp_path, processor, model, gradient_checkpointing=True), 160)
    assert trainer.train().training_loss == pytest.approx(loss.item(), abs=1e-5)
    assert_same({name: weight - model.get_parameter(name) for name, weight in before.items()}, expected)


def test_half_precision_passes_the_check(tmp_path):
    processor, model, _ = vision_pair("qwen3_5")
    loss = each_alone(processor, model)[1].item()
    trainer = train.use_packing(trainer_for(tmp_path, processor, model, bf16=True), 160)
    assert trainer.train().training_loss == pytest.approx(loss, rel=0.02)


def mix_pictures_a_little(model, monkeypatch):
    model.model.multi_modal_projector.register_forward_hook(lambda _, __, own: own + 1e-9 * own.mean(dim=0))


def mix_examples_a_little(model, monkeypatch):
    """Only in a batch with pictures, so that no check on text can find it."""

    def mix_output(module, arguments, options, output):
        if options.get("pixel_values") is not None:
            output.last_hidden_state = output.last_hidden_state + 1e-9 * output.last_hidden_state.cumsum(
                dim=1
            )

    model.model.register_forward_hook(mix_output, with_kwargs=True)


def swap_pictures(model, monkeypatch):
    model.model.multi_modal_projector.register_forward_hook(lambda _, __, own: own.flip(0))


def hide_pictures(model, monkeypatch):
    torch.nn.init.zeros_(model.model.multi_modal_projector.mm_input_projection_weight)


def leave_out_the_axes(model, monkeypatch):
    monkeypatch.setattr(packing, "_add_axes", lambda batch, config: None)


def leave_out_the_masks(model, monkeypatch):
    monkeypatch.setattr(packing, "_add_masks", lambda batch, config: batch.pop("token_type_ids"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("family", "spoil", "reason"),
    [
        ("llava", mix_pictures_a_little, "sees the image of its neighbour"),
        ("llava", swap_pictures, "sees the image of its neighbour"),
        ("llava", mix_examples_a_little, "lets packed examples with images see each other"),
        ("gemma3", hide_pictures, "no gradient reaches its images"),
        ("gemma3", leave_out_the_masks, "an image attends both ways"),
        ("qwen3_vl", leave_out_the_axes, "other positions than it has alone"),
    ],
)
def test_the_check_finds_what_no_tolerance_would(monkeypatch, family, spoil, reason, dtype):
    processor, model, _ = vision_pair(family)
    spoil(model.to(dtype), monkeypatch)
    with pytest.raises(OptionError, match=f"VIS-6: .* cannot pack examples with images: .*{reason}"):
        train.pack_images(model, fast.VisionSFTCollator(processor))
    assert gate_of(model) is None


def test_a_refusal_leaves_the_trainer_as_it_was(tmp_path):
    processor, model, _ = vision_pair("llava")
    swap_pictures(model, None)
    trainer = trainer_for(tmp_path, processor, model)
    with pytest.raises(OptionError, match="its neighbour. Train it on padded batches, with use_collator"):
        train.use_packing(trainer, 160)
    assert (type(trainer), gate_of(model)) == (transformers.Trainer, None)


def test_a_hybrid_with_its_own_attention_is_refused():
    processor, model, _ = vision_pair("qwen3_5")
    with pytest.raises(OptionError, match="COLL-7: .*Qwen3_5GatedDeltaNet"):
        train.pack_images(model, fast.VisionSFTCollator(processor), attention="model")


def test_a_processor_that_refuses_the_examples_is_named():
    images = transformers.SiglipImageProcessorPil(size={"height": 16, "width": 16})
    images.image_seq_length = 4
    tokenizer = byte_tokenizer(image_token="<image>")
    tokenizer.add_special_tokens({"bos_token": "<bos>"})
    collator = fast.VisionSFTCollator(transformers.PaliGemmaProcessor(images, tokenizer))
    with pytest.raises(OptionError, match="VIS-6: .*its processor refuses the examples of the check"):
        train.pack_images(vision_pair("llava")[1], collator)


def test_two_ranks_under_fsdp():
    assert [rank.returncode for rank in run_ranks(2, "tests.train.pictures.sharded")] == [0, 0]


def test_bad_arguments():
    processor, model, _ = vision_pair("llava")
    with pytest.raises(OptionError, match="takes a VisionSFTCollator, not a LlavaProcessor"):
        train.pack_images(model, processor)
    with pytest.raises(OptionError, match="meta device"):
        train.pack_images(model.to("meta"), fast.VisionSFTCollator(processor))
