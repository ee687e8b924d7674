"""Over a generated grid of settings, the targets and the first loss are the stock trainer's, or we said why not."""

import dataclasses
import tempfile

import datasets
import pytest
import torch
import transformers
import trl
from hypothesis import given, settings
from hypothesis import strategies as st

from batchspec import fast, train
from batchspec.spec import BatchSpecError, OptionError
from tests.helpers import warnings_of
from tests.models import FAMILIES, byte_tokenizer, llama, needs_newest, picture, vision_pair
from tests.train.families import tiny

pytestmark = needs_newest
COMMON = {"use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
COMMON |= {"max_steps": 1, "gradient_checkpointing": False}
TURNS = [("Count to two.", "1 2"), ("Hi", "Hello there, you."), ("And?", "No"), ("Say more, please", "More.")]
few = settings(max_examples=max(20, settings().max_examples // 20))


def said(role, text):
    return [{"role": role, "content": text}]


LAYOUTS = {
    "text": lambda ask, answer: {"text": ask + answer},
    "completion": lambda ask, answer: {"prompt": ask, "completion": answer},
    "messages": lambda ask, answer: {"messages": said("user", ask) + said("assistant", answer)},
    "chat completion": lambda ask, answer: {
        "prompt": said("user", ask),
        "completion": said("assistant", answer),
    },
}


def build(name, model, rows, processor=None, **fields):
    config = getattr(trl, f"{name}Config")
    known = {field.name for field in dataclasses.fields(config)}
    fields = {key: value for key, value in (COMMON | fields).items() if key in known}
    reference = {"ref_model": model()} if name in ("DPO", "KTO") else {}
    dataset = datasets.Dataset.from_list(rows)
    with tempfile.TemporaryDirectory() as folder:
        args = config(folder, **fields)
    return getattr(trl, f"{name}Trainer")(
        model(), args=args, train_dataset=dataset, processing_class=processor or byte_tokenizer(), **reference
    )


def first_step(trainer):
    """The targets of the first step, in any order, and its loss."""
    targets, stock = [], trainer.training_step

    def training_step(model, batch, *arguments):
        if "labels" in batch:
            labels = batch["labels"][:, 1:]
            targets.extend(labels[labels != -100].tolist())
        elif "completion_mask" in batch:
            targets.extend(batch["input_ids"][:, 1:][batch["completion_mask"][:, 1:] == 1].tolist())
        return stock(model, batch, *arguments)

    trainer.training_step = training_step
    loss = trainer.train().training_loss
    return sorted(targets), pytest.approx(loss, rel=1e-4)


def assert_stock(theirs, ours, call):
    """No warning excuses a difference here: every setting of these grids is to be applied."""
    call(ours)
    (our_targets, our_loss), (their_targets, their_loss) = first_step(ours), first_step(theirs)
    assert our_targets == their_targets
    assert our_loss.expected == their_loss


@few
@given(
    layout=st.sampled_from(sorted(LAYOUTS)),
    max_length=st.sampled_from([24, 64]),
    call=st.sampled_from(["packing", "padded", "padding-free"]),
    fields=st.fixed_dictionaries(
        {},
        optional={
            "truncation_mode": st.just("keep_end"),
            "pad_to_multiple_of": st.just(8),
            "completion_only_loss": st.booleans(),
            "assistant_only_loss": st.just(True),
            "loss_type": st.sampled_from(["nll", "dft"]),
            "shuffle_dataset": st.just(True),
            "remove_unused_columns": st.just(False),
        },
    ),
)
def test_fine_tuning(layout, max_length, call, fields):
    if layout != "messages":
        fields.pop("assistant_only_loss", None)
    if "completion" not in layout:
        fields.pop("completion_only_loss", None)
    rows = [LAYOUTS[layout](*turn) for turn in [*TURNS, ("Go", "On and on, far past the bound of a row.")]]
    theirs = build("SFT", llama, rows, max_length=max_length, per_device_train_batch_size=5, **fields)
    ours = build("SFT", llama, rows, max_length=None, per_device_train_batch_size=5, **fields)
    if call == "packing":
        lengths = [len(ids) for ids in ours.train_dataset["input_ids"]]
        ours.args.per_device_train_batch_size = len(fast.plan_packing(lengths, max_length))
        assert_stock(theirs, ours, lambda trainer: train.use_packing(trainer, max_length, overlong="cut"))
    else:
        collator = fast.SFTCollator(0, max_length=max_length, padding_free=call == "padding-free")
        assert_stock(theirs, ours, lambda trainer: train.use_collator(trainer, collator))


def preference_rows(name, conversational):
    def form(role, text):
        return said(role, text) if conversational else text

    if name == "KTO":
        return [
            {"prompt": form("user", ask), "completion": form("assistant", answer), "label": number % 2 == 0}
            for number, (ask, answer) in enumerate(TURNS)
        ]
    return [
        {
            "prompt": form("user", ask),
            "chosen": form("assistant", answer),
            "rejected": form("assistant", "?" + ask),
        }
        for ask, answer in TURNS
    ]


def preference_model(name):
    if name == "Reward":
        auto = transformers.AutoModelForSequenceClassification
        return lambda: tiny("llama", auto=auto, num_labels=1, pad_token_id=byte_tokenizer().pad_token_id)
    seeds = iter([1, 0, 1, 0])  # The reference differs from the policy, so the loss depends on every token.
    return lambda: llama(next(seeds), initializer_range=0.2)


@few
@given(
    name=st.sampled_from(["DPO", "KTO", "Reward"]),
    conversational=st.booleans(),
    max_length=st.sampled_from([None, 24]),
    fields=st.fixed_dictionaries(
        {},
        optional={
            "truncation_mode": st.just("keep_end"),
            "pad_to_multiple_of": st.just(8),
            "precompute_ref_log_probs": st.just(True),
            "center_rewards_coefficient": st.just(0.1),
            "ld_alpha": st.just(0.5),
        },
    ),
)
def test_preferences(name, conversational, max_length, fields):
    if name == "Reward":
        max_length = None  # Its own max_length drops pairs, and does not cut them.
    rows, model = preference_rows(name, conversational), preference_model(name)
    ours = build(name, model, rows, max_length=None, per_device_train_batch_size=4, **fields)
    collator = fast.PreferenceCollator(byte_tokenizer().pad_token_id, max_length=max_length)
    if max_length and getattr(ours.args, "precompute_ref_log_probs", False):
        with pytest.raises(OptionError, match="precompute_ref_log_probs=False"):
            train.use_collator(ours, collator)
        return
    theirs = build(name, model, rows, max_length=max_length, per_device_train_batch_size=4, **fields)
    assert_stock(theirs, ours, lambda trainer: train.use_collator(trainer, collator))


@pytest.mark.parametrize("name", ["DPO", "KTO", "Reward"])
def test_a_layout_that_a_trainer_cannot_read_is_refused_at_the_call(name):
    trainer = build(name, preference_model(name), preference_rows(name, False), max_length=None)
    with pytest.raises(OptionError, match="takes padded pairs"):
        train.use_collator(trainer, fast.PreferenceCollator(0, padding_free=True))


def test_a_reward_model_gets_its_own_padding():
    rows, model = preference_rows("Reward", False), preference_model("Reward")
    theirs, ours = (
        build("Reward", model, rows, max_length=None, per_device_train_batch_size=4) for _ in range(2)
    )
    assert ours.model.config.pad_token_id != 7
    assert_stock(theirs, ours, lambda trainer: train.use_collator(trainer, fast.PreferenceCollator(7)))


@pytest.mark.parametrize("name", ["DPO", "KTO", "Reward"])
def test_cuts_in_the_evaluation_of_pairs_are_named(name):
    trainer = build(name, preference_model(name), preference_rows(name, False), max_length=None)
    train.use_collator(trainer, fast.PreferenceCollator(byte_tokenizer().pad_token_id, max_length=12))
    trainer.eval_dataset = trainer.train_dataset
    assert any("so far in evaluation" in notice for notice in warnings_of(trainer.evaluate))


def test_pictures_under_another_name_are_refused():
    rows = [LAYOUTS["chat completion"](*turn) | {"photo": picture(0)} for turn in TURNS]
    processor, model, _ = vision_pair("llava")
    args = transformers.TrainingArguments(use_cpu=True, report_to=[])
    trainer = transformers.Trainer(model, args, train_dataset=rows)
    with pytest.raises(BatchSpecError, match="'photo' would be lost.* Rename it to 'images'"):
        train.use_collator(trainer, fast.VisionSFTCollator(processor))


def with_images(rows):
    return [row | {"images": [picture(number)]} for number, row in enumerate(rows)]


def vision_trainers(name, family, rows, **fields):
    processor = vision_pair(family)[0]
    fields = {"max_length": None, "per_device_train_batch_size": 4} | fields
    return [
        build(name, lambda: vision_pair(family)[1], with_images(rows), processor, **fields) for _ in range(2)
    ]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("packed", [False, True])
def test_fine_tuning_on_images(family, packed):
    theirs, ours = vision_trainers("SFT", family, [LAYOUTS["chat completion"](*turn) for turn in TURNS])
    if packed:
        ours.args.per_device_train_batch_size = 1
        assert_stock(theirs, ours, lambda trainer: train.use_packing(trainer, 512))
    else:
        collator = fast.VisionSFTCollator(ours.processing_class)
        assert_stock(theirs, ours, lambda trainer: train.use_collator(trainer, collator))


@pytest.mark.parametrize(
    ("layout", "fields"),
    [
        ("messages", {"assistant_only_loss": True}),
        ("chat completion", {"completion_only_loss": False}),
        ("messages", {}),
    ],
)
def test_the_configuration_chooses_the_targets_beside_images(layout, fields):
    theirs, ours = vision_trainers("SFT", "llava", [LAYOUTS[layout](*turn) for turn in TURNS], **fields)
    collator = fast.VisionSFTCollator(ours.processing_class, assistant_only_loss=False)
    image = ours.processing_class.image_token_id
    notices = warnings_of(lambda: train.use_collator(ours, collator))
    our_targets, their_targets = first_step(ours)[0], first_step(theirs)[0]
    # TRL may train on an image's placeholders. VIS-4 does not, and a warning says so.
    assert our_targets == [token for token in their_targets if token != image]
    assert bool(notices) == (image in their_targets)


def test_preferences_on_images():
    theirs, ours = vision_trainers("DPO", "llava", preference_rows("DPO", True))
    collator = fast.VisionPreferenceCollator(ours.processing_class)
    assert_stock(theirs, ours, lambda trainer: train.use_collator(trainer, collator))


def test_images_that_a_collator_would_lose_are_refused():
    _, ours = vision_trainers("KTO", "llava", preference_rows("KTO", True))
    with pytest.raises(BatchSpecError):
        train.use_collator(ours, fast.PreferenceCollator(0))


def test_a_plain_trainer_packs_images(tmp_path):
    rows = with_images([LAYOUTS["chat completion"](*turn) for turn in TURNS])
    processor, model, _ = vision_pair("qwen2_vl")
    expected = model(**fast.VisionSFTCollator(processor)(rows)).loss.item()
    args = transformers.TrainingArguments(tmp_path, per_device_train_batch_size=1, **COMMON)
    trainer = transformers.Trainer(
        model, args, train_dataset=rows, eval_dataset=rows, processing_class=processor
    )
    train.use_packing(trainer, 512)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, rel=1e-4)
    assert trainer.train().training_loss == pytest.approx(expected, rel=1e-4)


def test_a_processors_own_labels_are_not_taken():
    images = transformers.SiglipImageProcessorPil(size={"height": 16, "width": 16})
    images.image_seq_length = 4
    tokenizer = byte_tokenizer(image_token="<image>")
    tokenizer.add_special_tokens({"bos_token": "<bos>"})
    processor = transformers.PaliGemmaProcessor(images, tokenizer)
    batch = fast.VisionSFTCollator(processor)(
        [{"images": [picture(0)], "prompt": "<image>What?", "completion": "Noise"}]
    )
    is_target = batch["labels"][0] != -100
    assert tokenizer.decode(batch["input_ids"][0][is_target]).startswith("Noise")
    assert torch.equal(batch["token_type_ids"][0] == 1, is_target)
