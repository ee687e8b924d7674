"""A prompt with a picture is computed once, its encoder included, and the results stay the stock model's."""

import copy
import pickle

import datasets
import peft
import pytest
import torch
import trl

from batchspec import fast, train
from batchspec.spec import BatchSpecWarning
from tests.models import needs_newest, picture, vision_pair
from tests.train.sharing.test_trainers import COMMON, assert_same, reward, run

pytestmark = [needs_newest, pytest.mark.filterwarnings("error::batchspec.spec.BatchSpecWarning")]
FAMILIES = ["llava", "llava_next", "smolvlm", "gemma3", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5"]
A, B, C = picture(0, 32, 64), picture(1, 32, 64), picture(2, 48, 32)
NEARLY_A = A.copy()
NEARLY_A.paste((9, 9, 9), (13, 29, 17, 33))


def say(role, text):
    return [{"role": role, "content": text}]


def pair(pictures, question="What is it that this picture shows, in a word or two?"):
    sides = {"chosen": say("assistant", "Noise."), "rejected": say("assistant", "No idea")}
    return {"images": pictures, "prompt": say("user", question), **sides}


def batch_of(processor, pairs):
    batch = fast.VisionPreferenceCollator(processor)(pairs)
    del batch["completion_mask"]
    return batch


def tower_of(model):
    return next(
        getattr(model.model, name)
        for name in ("visual", "vision_tower", "vision_model")
        if hasattr(model.model, name)
    )


def encoded_by(model, only_in_training=False):
    """How many patches or tiles each call of the model's vision encoder gets."""
    counts = []

    def count(tower, arguments, options):
        if not only_in_training or (tower.training and torch.is_grad_enabled()):
            counts.append(len(arguments[0] if arguments else options["pixel_values"]))

    tower_of(model).register_forward_pre_hook(count, with_kwargs=True)
    return counts


def results(model, batch):
    """The logits at real tokens, and the gradients of a loss that weighs each row differently."""
    model.zero_grad()
    is_real = batch["attention_mask"].bool()
    logits = model(**batch).logits[is_real]
    weights = torch.rand(len(logits), generator=torch.Generator().manual_seed(0))
    (logits.log_softmax(dim=1)[:, 7] * weights).mean().backward()
    return logits, {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


def assert_exact(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_distinct_picture_is_encoded_once_and_nothing_changes(family):
    processor, model, _ = vision_pair(family)
    counts = encoded_by(model)
    model(
        **fast.VisionSFTCollator(processor)(
            [{"images": [A, B, C], "messages": say("user", "") + say("assistant", "No")}]
        )
    )
    batch = batch_of(processor, [pair([A]), pair([B]), pair([C, A]), pair([])])
    expected = results(model, batch)
    train.use_sharing(model)
    assert_exact(results(model, batch), expected)
    assert counts[-1] == counts[0] < counts[1]
    saved = model.batchspec_gate.counts
    assert saved.tokens_computed < 0.6 * saved.tokens


@pytest.mark.parametrize("family", ["llava", "gemma3", "qwen3_vl"])
@pytest.mark.parametrize("other", [B, NEARLY_A])
def test_equal_tokens_with_different_pictures_are_never_shared(family, other):
    processor, model, _ = vision_pair(family)
    batch = batch_of(processor, [pair([A]), pair([other])])
    assert batch["input_ids"][0].equal(batch["input_ids"][1])
    expected = results(model, batch)
    train.use_sharing(model)
    assert_exact(results(model, batch), expected)
    computed = model.batchspec_gate.counts.tokens_computed
    results(model, batch_of(processor, [pair([A])]))
    of_one_pair = model.batchspec_gate.counts.tokens_computed - computed
    before_the_picture = int((batch["input_ids"][0] == model.config.image_token_id).nonzero()[0])
    assert computed == 2 * of_one_pair - before_the_picture


def test_different_pictures_with_equal_features_keep_their_own_gradients():
    processor, model, _ = vision_pair("llava")
    torch.nn.init.zeros_(model.model.multi_modal_projector.linear_2.weight)
    batch = batch_of(processor, [pair([A]), pair([B])])
    expected = results(model, batch)
    assert_exact(results(train.use_sharing(model), batch), expected)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_padding_on_the_left_and_batches_of_text_alone(family):
    processor, model, marker = vision_pair(family)
    model.set_attn_implementation("eager")
    texts = [f"{marker}{'Why? ' * length}{answer}" for length in (9, 12) for answer in "ab"]
    left = processor(images=[[A]] * 4, text=texts, padding=True, padding_side="left", return_tensors="pt")
    batches = [dict(left), batch_of(processor, [pair([])])]
    expected = [results(model, batch) for batch in batches]
    train.use_sharing(model)
    assert_exact([results(model, batch) for batch in batches], expected)
    assert model.batchspec_gate.counts.tokens_computed < 0.7 * model.batchspec_gate.counts.tokens


def test_generating_copying_and_saving_are_as_before():
    processor, model, _ = vision_pair("qwen3_vl")
    batch, keys = batch_of(processor, [pair([A])]), list(model.state_dict())
    generated, expected = model.generate(**batch, max_new_tokens=3), results(model, batch)
    results(train.use_sharing(model), batch)
    assert model.generate(**batch, max_new_tokens=3).equal(generated)
    assert list(model.state_dict()) == keys
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        counts = encoded_by(twin)
        assert_exact(results(twin, batch), expected)
        assert counts == [len(batch["pixel_values"]) // 2]


def mix_pictures(model, batch):
    model.model.multi_modal_projector.register_forward_hook(lambda _, __, own: own + 1e-4 * own.mean(dim=0))


def normalize_over_the_batch(model, batch):
    projector = model.model.multi_modal_projector
    projector.act = torch.nn.BatchNorm1d(4)


def ask_for_the_pixels_gradient(model, batch):
    batch["pixel_values"].requires_grad_()


def tell_rows_apart(model, batch):
    def by_row(module, arguments, options):
        embeddings = options["inputs_embeds"]
        if len(embeddings) > 1 and (embeddings.shape[1] == batch["input_ids"].shape[1]):
            options["inputs_embeds"] = embeddings + 1e-4 * torch.arange(len(embeddings))[:, None, None]

    model.model.language_model.register_forward_pre_hook(by_row, with_kwargs=True)


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (mix_pictures, "other features beside another image"),
        (normalize_over_the_batch, "batch normalization"),
        (ask_for_the_pixels_gradient, "a gradient of its own"),
        (tell_rows_apart, "reach its language model with different inputs"),
    ],
)
def test_what_cannot_be_proved_is_computed_whole(spoil, reason):
    processor, model, _ = vision_pair("llava")
    batch = batch_of(processor, [pair([A]), pair([A]), pair([B])])
    spoil(model, batch)
    expected = results(model, batch)
    train.use_sharing(model)
    with pytest.warns(BatchSpecWarning, match=reason):
        torch.testing.assert_close(results(model, batch), expected, atol=0, rtol=0)


def test_features_that_were_encoded_beforehand_are_not_taken_for_equal():
    processor, model, _ = vision_pair("llava")
    batch = batch_of(processor, [pair([A]), pair([B])])
    with torch.no_grad():
        batch["mm_encoder_outputs"] = {"image": model.get_image_features(batch.pop("pixel_values"))}
    expected = results(model, batch)
    with pytest.warns(BatchSpecWarning, match="mm_encoder_outputs"):
        assert_exact(results(train.use_sharing(model), batch), expected)


def build(name, folder, family, lora=False, **settings):
    processor, model, _ = vision_pair(family)
    rows, parts = [pair([picture(number)]) for number in range(6)], {}
    if name == "DPO":
        settings |= {"per_device_train_batch_size": 2, "max_length": None}
        if not lora:
            parts["ref_model"] = vision_pair(family, spread=0.25)[1]
    else:
        rows = [{"images": row["images"], "prompt": row["prompt"]} for row in rows]
        generation = {"eos_token_id": list(range(0, 256, 6)), "suppress_tokens": list(range(256, 300))}
        settings |= {"per_device_train_batch_size": 4, "num_generations": 4, "gradient_accumulation_steps": 2}
        settings |= {"max_completion_length": 4, "beta": 0.0, "generation_kwargs": generation}
        parts["reward_funcs"] = reward
    if lora:
        parts["peft_config"] = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    torch.manual_seed(0)
    return model, getattr(trl, f"{name}Trainer")(
        model=model,
        args=getattr(trl, f"{name}Config")(folder, **COMMON, **settings),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=processor,
        **parts,
    )


@pytest.mark.parametrize(
    ("name", "family", "lora"),
    [
        ("DPO", "qwen2_5_vl", False),
        ("DPO", "qwen3_vl", True),
        ("DPO", "gemma3", False),
        ("GRPO", "qwen3_5", False),
        ("RLOO", "llava", False),
    ],
)
def test_the_losses_are_the_stock_trainers(tmp_path, name, family, lora):
    model, trainer = build(name, tmp_path, family, lora)
    stock_counts = encoded_by(model, only_in_training=True)
    expected = run(trainer)
    model, trainer = build(name, tmp_path, family, lora)
    counts = encoded_by(model, only_in_training=True)
    assert_same(run(train.use_sharing(trainer)), expected)
    copies = 2 if name == "DPO" else 4
    assert counts
    assert [count * copies for count in counts] == stock_counts
    log = trainer.state.log_history[-1]
    assert log["batchspec/tokens_computed"] < 0.65 * log["batchspec/tokens"]
