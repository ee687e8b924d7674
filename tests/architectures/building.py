"""A tiny model of any causal architecture in the installed transformers."""

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from batchspec.train.model.loading import shrink

NAMES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
MOST_WEIGHTS = 30_000_000
VOCABULARY = 300

# What a default configuration lacks, or what `shrink` cannot know.
_DENSE = {"head_dim": 16}
_EXPERTS = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_shared_experts": 1,
    "first_k_dense_replace": 1,
}
_INDEXER = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 256, "indexer_budget": 8}
_INDEXER |= {"indexer_compress_ratio": 4}
SETTINGS = {
    "bamba": {"attn_layer_indices": [1]},
    "dbrx": {
        "attn_config": {"rope_theta": 10_000.0, "clip_qkv": 8.0},
        "d_model": 64,
        "ffn_config": {"ffn_hidden_size": 64},
    },
    "deepseek_v2": _EXPERTS,
    "dots1": _EXPERTS,
    "granitemoehybrid": {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
    "hunyuan_v1_dense": _DENSE,
    "hunyuan_v1_moe": _DENSE,
    "lfm2": {"full_attn_idxs": [1]},
    "lfm2_moe": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "ministral": _DENSE,
    "nemotron": {"num_key_value_heads": 4},
    "qwen4_exp": {"text_config": _INDEXER},
    "qwen4_exp_text": _INDEXER,
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"]},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]},
    "zamba2": {"num_hidden_layers": 2, "layers_block_type": ["linear_attention", "hybrid"]},
    "hrm_text": {"num_layers_per_stack": 1},
    "dory": {"num_hidden_layers": 3, "n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 1},
    "xmod": {"default_language": "en_XX"},
}


def build(name, dtype=torch.float32):
    """No weight is left at zero and no window is wider than the documents, so that any fault shows."""
    config = shrink(transformers.AutoConfig.for_model(name, **SETTINGS.get(name, {})))
    if name.startswith("zamba"):  # Its shared blocks need all the layers that are set above.
        config.update(SETTINGS[name])
    text = config.get_text_config()
    for setting, value in {"sliding_window": 11, "attention_chunk_size": 24, "floor_scale": 20}.items():
        if vars(text).get(setting):
            setattr(text, setting, value)
    if "is_decoder" in vars(text):
        text.is_decoder = True
    for setting, value in list(vars(text).items()):
        if setting in ("vocab_size", "vocab_size_per_layer_input"):
            setattr(text, setting, VOCABULARY)
        elif setting in ("pad_token_id", "bos_token_id", "eos_token_id") and value not in (None, 0, 1, 2):
            setattr(text, setting, 0)

    with torch.device("meta"):
        weights = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if weights > MOST_WEIGHTS:
        raise ValueError(f"it still has {weights:,} weights")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    for weight in model.parameters():
        if weight.is_floating_point():
            weight.data += 0.03 * torch.randn_like(weight)
    return model.to(dtype)
