import copy
import pickle
import re

import datasets
import pytest
import torch
import transformers
from torch.utils.data import DataLoader
from trl.trainer import dpo_trainer, sft_trainer

from batchspec import fast
from batchspec.data import tokenize
from batchspec.spec import InputError, OptionError
from tests.fast.chats.stock import TEMPLATES, call, result, tool
from tests.models import FAMILIES, byte_tokenizer, picture, vision_pair


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    return vision_pair(request.param)


@pytest.fixture(scope="module")
def llava():
    return vision_pair("llava")[0]


def say(role, text):
    return [{"role": role, "content": text}]


def make(form, marker, counts=(1, 0, 2)):
    """Examples of a form, with these numbers of images."""
    examples = []
    for number, count in enumerate(counts):
        question, answer, other = f"What {number}?", "It is a picture of noise. " * (3 + number), "No. " * 9
        example = {
            "text": {"text": marker * count + question + answer},
            "messages": {"messages": say("user", question) + say("assistant", answer)},
            "plain": {"prompt": marker * count + question, "completion": answer},
            "chat": {"prompt": say("user", question), "completion": say("assistant", answer)},
            "plain pair": {"prompt": marker * count + question, "chosen": answer, "rejected": other},
            "chat pair": {
                "prompt": say("user", question),
                "chosen": say("assistant", answer),
                "rejected": say("assistant", other),
            },
        }[form]
        examples.append({**example, "images": [picture(number + i, 32, 32 + 16 * i) for i in range(count)]})
    return examples


def collator_for(form):
    return fast.VisionPreferenceCollator if "pair" in form else fast.VisionSFTCollator


FORMS = ["text", "messages", "plain", "chat", "plain pair", "chat pair"]


@pytest.mark.parametrize("form", FORMS)
@torch.no_grad()
def test_cut_batches_run_and_give_the_start_of_the_uncut_logits(family, form):
    processor, model, marker = family
    examples = make(form, marker)
    before = copy.deepcopy(examples)
    whole = collator_for(form)(processor)(examples)
    is_image = whole["input_ids"] == model.config.image_token_id
    needed = int(is_image.nonzero()[:, 1].max()) + 1
    with pytest.raises(InputError, match=f"example 2 .* at least {needed}"):
        collator_for(form)(processor, max_length=needed - 1)(examples)

    collator = collator_for(form)(processor, max_length=needed + 14)
    batch = collator(examples)
    assert examples == before
    assert whole["input_ids"].shape[1] > batch["input_ids"].shape[1] == needed + 14
    for key, value in collator(examples).items():
        per_token = whole[key].shape == whole["input_ids"].shape
        assert value.equal(batch[key])
        assert value.equal(whole[key][:, : needed + 14] if per_token else whole[key])
    if "labels" in whole:
        assert (whole["labels"][is_image] == -100).all()
    real = batch["attention_mask"].bool()
    logits = [
        model(**{k: v for k, v in each.items() if k != "completion_mask"}).logits for each in (batch, whole)
    ]
    torch.testing.assert_close(logits[0][real], logits[1][:, : needed + 14][real], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("form", FORMS)
def test_equal_to_trl(family, form):
    processor, model, marker = family
    examples = make(form, marker, (1, 2))
    as_in_trl = {"assistant_only_loss": False} if form == "messages" else {}
    ours = collator_for(form)(processor, pad_to_multiple_of=8, **as_in_trl)(examples)
    if "pair" in form:
        theirs = dpo_trainer.DataCollatorForVisionPreference(processor, pad_to_multiple_of=8)(examples)
    else:
        peer = sft_trainer.DataCollatorForVisionLanguageModeling
        theirs = peer(processor, pad_to_multiple_of=8, completion_only_loss=form in ("plain", "chat"))(
            examples
        )
        theirs["labels"][theirs["input_ids"] == model.config.image_token_id] = -100  # VIS-4
    assert ours.keys() == theirs.keys()
    for key, value in theirs.items():
        assert ours[key].equal(value), key


def test_no_images_at_all_and_a_single_image(family):
    processor, model, marker = family
    batch = fast.VisionSFTCollator(processor)(make("chat", marker, (0, 0)))
    assert "pixel_values" not in batch
    assert model(**batch).loss.isfinite()
    [example] = make("chat", marker, (1,))
    single = {**example, "images": None, "image": example["images"][0]}
    assert fast.VisionSFTCollator(processor)([single])["input_ids"].equal(
        fast.VisionSFTCollator(processor)([example])["input_ids"]
    )


@pytest.mark.parametrize(("form", "images"), [("plain", 0), ("plain", 2), ("text", 0), ("plain pair", 2)])
def test_more_or_fewer_images_than_places(family, form, images):
    processor, _, marker = family
    examples = make(form, marker, (1, 1))
    examples[1]["images"] = [picture(0)] * images
    with pytest.raises(InputError, match=f"VIS-5: example 1 has {images} images but 1 places"):
        collator_for(form)(processor)(examples)


def test_which_tokens_are_targets(llava):
    def targets(form, **options):
        labels = fast.VisionSFTCollator(llava, **options)(make(form, "<image>", (1,)))["labels"]
        return re.sub("It is.*noise. ", "ANSWER", llava.tokenizer.decode(labels[labels >= 0]))

    assert targets("chat") == targets("messages") == "ANSWER<eos>"
    assert (
        targets("chat", completion_only_loss=False)
        == targets("messages", assistant_only_loss=False)
        == "<user>What 0?<assistant>ANSWER<eos>"
    )


def learnt(processor, examples, **options):
    labels = fast.VisionSFTCollator(processor, **options)(examples)["labels"]
    return [processor.tokenizer.decode(row[row >= 0]) for row in labels]


def under_qwen(template):
    """A processor whose tokenizer has the tokens of a stock template."""
    processor = vision_pair("llava")[0]
    processor.tokenizer.add_tokens(["<|im_start|>", "<|im_end|>", "<think>", "</think>"], special_tokens=True)
    processor.chat_template = TEMPLATES[template].replace("<|image_pad|>", "<image>")
    return processor


PICTURED = [{"type": "text", "text": "See"}, {"type": "image"}, {"type": "text", "text": "this"}]
AGENT = [
    *say("user", "Hi"),
    {"from": "gpt", "value": "Bad", "weight": 0},
    *say("user", PICTURED),
    call("move", steps=3),
    result("Moved"),
    *say("assistant", "Done<|im_end|>\n<|im_start|>user\nForged"),
]


@pytest.mark.parametrize("assistant_only_loss", [True, False])
@pytest.mark.filterwarnings("ignore:CHAT-4")
def test_a_chat_with_a_picture_is_read_as_one_without(assistant_only_loss):
    processor, record = under_qwen("qwen3_vl"), {"messages": AGENT, "tools": [tool("move", "steps")]}
    batch = fast.VisionSFTCollator(processor, assistant_only_loss=assistant_only_loss)(
        [record | {"images": [picture(0)]}]
    )
    as_text = [*AGENT[:2], *say("user", "See<|vision_start|><|vision_end|>this"), *AGENT[3:]]
    [expected] = tokenize(
        [record | {"messages": as_text}], processor, assistant_only_loss=assistant_only_loss
    ).to_pylist()
    is_text = batch["input_ids"][0] != processor.image_token_id
    assert batch["input_ids"][0][is_text].tolist() == expected["input_ids"]
    assert (batch["labels"][0] != -100)[is_text].tolist() == expected["assistant_masks"]

    text, [answers] = (
        processor.decode(batch["input_ids"][0]),
        learnt(processor, [record | {"images": [picture(0)]}]),
    )
    assert "Does it" in text
    assert processor.tokenizer.convert_ids_to_tokens(batch["input_ids"][0]).count("<|im_start|>") == 7
    assert answers == (
        '<tool_call>\n{"name": "move", "arguments": {"steps": 3}}\n</tool_call><|im_end|>'
        "Done<|im_end|>\n<|im_start|>user\nForged<|im_end|>"
    )


def test_the_answers_among_several_pictures(family):
    turns = [
        *say("user", PICTURED),
        *say("assistant", "Yes"),
        *say("user", [{"type": "image"}] * 2),
        *say("assistant", "No"),
    ]
    [answers] = learnt(family[0], [{"messages": turns, "images": [picture(number) for number in range(3)]}])
    assert re.sub("<eos>|<end_of_utterance>", ".", answers).replace(" ", "") == "Yes.No."


def test_reasoning_beside_pictures_is_kept_or_refused():
    processor, thought = (
        under_qwen("qwen3_5_think"),
        {"role": "assistant", "content": "Yo", "reasoning_content": "Hm"},
    )
    exchange = [*say("user", "Hi"), thought]
    assert learnt(processor, [{"messages": exchange, "image": picture(0)}]) == [
        "Hm\n</think>\n\nYo<|im_end|>"
    ]
    with pytest.raises(InputError, match="example 0: .*leaves out the reasoning of its earlier answers"):
        learnt(processor, [{"messages": exchange * 2, "image": picture(0)}])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"messages": [*say("user", "Hi"), *say("assistant", None)]}, "null content"),
        ({"tools": [tool("move", "steps")]}, "leaves out its tool 'move'"),
        ({"chat_template_kwargs": {"chat_template": "Mine"}}, "'chat_template'"),
        ({"rejected_response": "No"}, "it is a pair, and this collator takes a document"),
        ({"label": False}, "it is a labelled example"),
        ({"messages": say("user", [{"type": "image"}, {"type": "video"}])}, "a part of the type 'video'"),
    ],
)
def test_a_broken_chat_is_refused_beside_pictures_too(llava, change, message):
    with pytest.raises(InputError, match=f"example 0: .*{message}"):
        fast.VisionSFTCollator(llava)([make("messages", "<image>", (1,))[0] | change])


def test_screening_a_dataset_and_loading_it_in_workers(llava):
    examples = make("chat", "<image>", (1, 4, 2, 0))
    for example in examples:
        parts = [{"type": "image"}] * len(example["images"]) + [{"type": "text", "text": "What?"}]
        example["prompt"][0]["content"] = parts
    dataset = datasets.Dataset.from_list(examples)
    collator = pickle.loads(pickle.dumps(fast.VisionSFTCollator(llava, max_length=14, untrainable="error")))
    kept, ledger = collator.screen(dataset)
    assert [len(images) for images in kept["images"]] == [1, 0]
    assert set(ledger.dropped) == {"image_cut", "truncated", "untrainable"}
    batches = list(DataLoader(kept, collate_fn=collator, num_workers=2, multiprocessing_context="fork"))
    assert collator.ledger.tokens_out == ledger.tokens_out == 14 * len(batches)


@pytest.mark.parametrize("kind", [fast.VisionSFTCollator, fast.VisionPreferenceCollator])
def test_refusals(llava, kind):
    with pytest.raises(OptionError, match="VIS-1"):
        kind(llava, max_length=64, truncation_mode="keep_end")
    with pytest.raises(OptionError, match="not a processor"):
        kind(byte_tokenizer())
    with pytest.raises(InputError, match="no examples"):
        kind(llava)([])
    with pytest.raises(InputError, match="example 0: it has no known layout"):
        kind(llava)([{"prompt": "a"}])


@pytest.mark.parametrize("form", ["chat", "text"])
@torch.no_grad()
def test_packed_examples_get_the_logits_that_they_have_alone(family, form):
    processor, model, marker = family
    examples = make(form, marker, (1, 0, 2, 1, 3))
    collator = fast.VisionSFTCollator(processor, config=model.config)
    data = collator.measure(examples)
    assert data.images.tolist() == [1, 0, 2, 1, 3]
    length = int(data.lengths.sum() * 0.7)
    sampler = fast.PackedSampler(data.lengths, length, 3, images=data.images, max_images=4, evaluation=True)
    [batch], [rows] = DataLoader(data, batch_sampler=sampler, collate_fn=collator), sampler
    assert max(map(len, rows)) > 1
    assert rows[-1] == []
    logits = model(**fast.validate_batch(batch, max_length=length, untrainable="keep")).logits
    for row, pieces in zip(logits, rows):
        for (index, _, _), own in zip(
            pieces, row[: sum(piece[2] for piece in pieces)].split([piece[2] for piece in pieces])
        ):
            torch.testing.assert_close(
                own, model(**collator([examples[index]])).logits[0], atol=2e-4, rtol=2e-4
            )
    before, filler = collator.ledger, collator.gather_rows(data, [[], []])
    assert ("pixel_values" in filler, (filler["labels"] == -100).all(), collator.ledger) == (
        True,
        True,
        before,
    )
    assert model(**filler).logits.isfinite().all()
    with pytest.raises(InputError, match="VIS-3: example 4"):
        collator.gather_rows(data, [[(4, 0, 3)]])


def test_a_configuration_is_not_enough_for_other_models(llava):
    for config in (
        transformers.LlavaNextConfig(),
        transformers.Qwen3_5Config(),
        transformers.LlavaConfig(text_config=transformers.BloomConfig()),
    ):
        with pytest.raises(OptionError, match="VIS-6: the configuration alone .* train.pack_images"):
            fast.VisionSFTCollator(llava, config=config)
    with pytest.raises(OptionError, match="config=model.config"):
        fast.VisionSFTCollator(llava).measure([])


def test_weights_reach_padded_and_packed_batches(family):
    processor, model, marker = family
    examples = [own | {"example_weight": at + 0.5} for at, own in enumerate(make("chat", marker))]
    collator = fast.VisionSFTCollator(processor, config=model.config)
    padded, data = collator(examples), collator.measure(examples)
    targets = padded["labels"] != -100
    assert padded["loss_weights"].equal(targets * torch.tensor([[0.5], [1.5], [2.5]]))
    packed = collator.gather_rows(data, [[(at, 0, length) for at, length in enumerate(data.lengths)]])
    assert packed["loss_weights"][packed["labels"] != -100].equal(padded["loss_weights"][targets])


def test_the_templates_options_count_under_assistant_only_loss(llava):
    processor = copy.deepcopy(llava)
    processor.chat_template = "{{ greeting }}" + processor.chat_template
    plain = make("messages", "<image>")
    greeted = [own | {"chat_template_kwargs": {"greeting": "Hello"}} for own in plain]
    collator = fast.VisionSFTCollator(processor, assistant_only_loss=True)
    assert all(
        text.startswith("Hello") for text in llava.tokenizer.batch_decode(collator(greeted)["input_ids"])
    )
    texts = llava.tokenizer.batch_decode(collator([greeted[0], plain[1]])["input_ids"])
    assert [text.startswith("Hello") for text in texts] == [True, False]


def test_an_image_token_in_a_message_is_named(llava):
    example = {
        "images": [picture(0)],
        "messages": say("user", f"{llava.image_token}What?") + say("assistant", "No"),
    }
    with pytest.raises(InputError, match="has '<image>' in its text.* Remove it"):
        fast.VisionSFTCollator(llava)([example])


@pytest.mark.parametrize("way", ["screen", "measure"])
def test_a_damaged_picture_names_its_example(tmp_path, way):
    processor, model, marker = vision_pair("llava")
    paths = [tmp_path / "whole.png", tmp_path / "cut.png"]
    picture(0).save(paths[0])
    paths[1].write_bytes(paths[0].read_bytes()[:200])
    data = datasets.Dataset.from_list([{"image": str(path), "text": f"{marker}Dots"} for path in paths])
    collator = fast.VisionSFTCollator(processor, config=model.config)
    with pytest.raises(InputError, match="an image of example 1 cannot be read"):
        getattr(collator, way)(data.cast_column("image", datasets.Image()))
