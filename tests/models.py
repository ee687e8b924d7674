"""Tiny random models, and real processors to go with them."""

import numpy as np
import pytest
import torch
import transformers as tf
from packaging.version import Version
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

OLD = Version(tf.__version__) < Version("5.27")
needs_newest = pytest.mark.skipif(
    OLD, reason="it compares with transformers' own results, which are wrong in older ones"
)

TEXT = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}
VISION = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
FAMILIES = ["llava", "gemma3", "qwen2_vl", "smolvlm"]

TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}>"
    "{% if message.content is string %}{% set parts = [{'type': 'text', 'text': message.content}] %}"
    "{% else %}{% set parts = message.content %}{% endif %}"
    "{% if message.role == 'assistant' %}{% generation %}{{ parts[0].text }}<eos>{% endgeneration %}"
    "{% else %}{% for part in parts %}{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)


def llama(seed=0, vocab_size=300, **options):
    torch.manual_seed(seed)
    return tf.LlamaForCausalLM(tf.LlamaConfig(vocab_size=vocab_size, **{**TEXT, **options})).eval()


def byte_tokenizer(**special):
    """A real tokenizer with one token for each byte."""
    backend = Tokenizer(
        models.BPE({char: i for i, char in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = tf.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<eos>", pad_token="<pad>", extra_special_tokens=special
    )
    tokenizer.add_tokens(["<user>", "<assistant>"], special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    return tokenizer


def picture(seed, width=32, height=32):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


class ImagesOnly:
    """The video part of Qwen's processors needs torchvision."""

    def __init__(self, image_processor, tokenizer, chat_template=None):
        self.image_token, self.image_token_id = tokenizer.image_token, tokenizer.image_token_id
        self.video_token, self.video_token_id = "<video>", -1
        self.vision_start_token, self.vision_end_token = (
            tokenizer.vision_start_token,
            tokenizer.vision_end_token,
        )
        tf.ProcessorMixin.__init__(self, image_processor, tokenizer, chat_template=chat_template)


class Qwen2VLImagesOnly(ImagesOnly, tf.Qwen2VLProcessor):
    pass


class Qwen25VLImagesOnly(ImagesOnly, tf.Qwen2_5_VLProcessor):
    pass


class Qwen3VLImagesOnly(ImagesOnly, tf.Qwen3VLProcessor):
    pass


_QWEN3_TOWER = {"depth": 2, "hidden_size": 16, "intermediate_size": 32, "out_hidden_size": 32}
_QWEN25_TOWER = _QWEN3_TOWER | {"window_size": 32, "fullatt_block_indexes": [1]}
_QWEN3_TOWER |= {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
_DELTA = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
_DELTA |= {"linear_num_value_heads": 2, "layer_types": ["linear_attention", "full_attention"]}
QWENS = {
    "qwen2_vl": (Qwen2VLImagesOnly, {"depth": 1, "embed_dim": 16, "hidden_size": 32}, {}),
    "qwen2_5_vl": (Qwen25VLImagesOnly, _QWEN25_TOWER, {}),
    "qwen3_vl": (Qwen3VLImagesOnly, _QWEN3_TOWER, {"head_dim": 16}),
    "qwen3_5": (Qwen3VLImagesOnly, _QWEN3_TOWER, {"head_dim": 16, **_DELTA}),
}


def vision_pair(family, language_model="llama", spread=0.3):
    """A processor, a model that fits it, and the text that stands for an image."""
    torch.manual_seed(0)
    square = {"height": 16, "width": 16}
    text = {**TEXT, "vocab_size": 300}
    if family == "llava":
        marker, tokenizer = "<image>", byte_tokenizer(image_token="<image>")
        images = tf.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=square)
        processor = tf.LlavaProcessor(images, tokenizer, 8, "default", num_additional_image_tokens=1)
        vision = tf.CLIPVisionConfig(image_size=16, patch_size=8, **VISION)
        config = tf.LlavaConfig(
            vision_config=vision,
            text_config=tf.AutoConfig.for_model(language_model, **text),
            image_token_id=tokenizer.image_token_id,
        )
    elif family == "llava_next":
        marker, tokenizer = "<image>", byte_tokenizer(image_token="<image>")
        grids = {"image_grid_pinpoints": [[16, 32], [32, 16], [32, 32]]}
        images = tf.LlavaNextImageProcessorPil(size={"shortest_edge": 16}, crop_size=square, **grids)
        processor = tf.LlavaNextProcessor(images, tokenizer, 8, "default", num_additional_image_tokens=1)
        config = tf.LlavaNextConfig(
            vision_config=tf.CLIPVisionConfig(image_size=16, patch_size=8, **VISION),
            text_config=tf.LlamaConfig(**text),
            image_token_index=tokenizer.image_token_id,
            **grids,
        )
    elif family == "gemma3":
        marker, tokenizer = (
            "<boi>",
            byte_tokenizer(image_token="<soft>", boi_token="<boi>", eoi_token="<eoi>"),
        )
        processor = tf.Gemma3Processor(tf.Gemma3ImageProcessorPil(size=square), tokenizer, image_seq_length=4)
        layers = {
            "head_dim": 16,
            "sliding_window": 12,
            "layer_types": ["sliding_attention", "full_attention"],
        }
        config = tf.Gemma3Config(
            text_config={**text, **layers},
            vision_config={"image_size": 16, "patch_size": 4, **VISION},
            mm_tokens_per_image=4,
            image_token_index=tokenizer.image_token_id,
        )
    elif family in QWENS:
        marker = "<start><image><end>"
        tokenizer = byte_tokenizer(
            image_token="<image>", vision_start_token="<start>", vision_end_token="<end>"
        )
        images = tf.Qwen2VLImageProcessorPil(patch_size=8, size={"shortest_edge": 256, "longest_edge": 4096})
        kind, tower, layers = QWENS[family]
        processor = kind(images, tokenizer)
        rope = {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 100.0}
        if family == "qwen3_5":
            rope |= {"partial_rotary_factor": 1.0}
            spread /= 3  # Its norms scale by 1 plus their weights, so its logits would be far larger.
        config = tf.AutoConfig.for_model(
            family,
            text_config={**text, **layers, "rope_parameters": rope, "bos_token_id": 0, "eos_token_id": 0},
            vision_config={**tower, "num_heads": 2, "patch_size": 8},
            image_token_id=tokenizer.image_token_id,
            vision_start_token_id=tokenizer.vision_start_token_id,
        )
    else:
        marker = "<image>"
        processor = tf.AutoProcessor.from_pretrained("HuggingFaceTB/SmolVLM-256M-Instruct", image_seq_len=4)
        processor.image_processor.size = {"longest_edge": 32}
        processor.image_processor.max_image_size = {"longest_edge": 16}
        config = tf.Idefics3Config(
            text_config={
                **text,
                "model_type": language_model,
                "vocab_size": len(processor.tokenizer),
                "pad_token_id": 2,
            },
            vision_config={"image_size": 16, "patch_size": 4, **VISION},
            image_token_id=processor.image_token_id,
            pad_token_id=2,
        )
    if family != "smolvlm":
        processor.chat_template = TEMPLATE.replace("IMAGE", marker)
    model = tf.AutoModelForImageTextToText.from_config(config).eval()
    for parameter in model.parameters():  # Some start as zeros, which would hide the images.
        torch.nn.init.normal_(parameter, std=spread)
    return processor, model, marker
