"""Tiny random models of many families, with windows, caps and scales small enough to bite."""

import torch
import transformers

from batchspec import fast
from batchspec.train.model.loading import shrink

VOCABULARY = 300
WINDOW = {"sliding_window": 5}
BOTH_KINDS = {**WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}

SERVED = {
    "llama": {"num_key_value_heads": 2},
    "qwen2": {"use_sliding_window": True, **BOTH_KINDS},
    "qwen3": {"num_key_value_heads": 1},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "mistral": WINDOW,
    "granite": {"attention_multiplier": 0.6},
    "gemma2": {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4, **BOTH_KINDS},
    "gemma3_text": BOTH_KINDS,
    "cohere2": BOTH_KINDS,
    "olmo3": BOTH_KINDS,
    "phi3": WINDOW,
    "starcoder2": WINDOW,
    "phimoe": {"num_local_experts": 4, **WINDOW},
    "qwen3_moe": EXPERTS,
    "gpt_neox": {},
    "gpt_bigcode": {},
    "opt": {},
    "smollm3": {},
    "gpt_oss": {"num_local_experts": 4, **BOTH_KINDS},
    "llama4_text": {
        "num_local_experts": 2,
        "intermediate_size_mlp": 64,
        "attention_chunk_size": 24,
        "layer_types": ["full_attention", "chunked_attention"],
        "no_rope_layers": [0, 1],
        "floor_scale": 20,
        "attn_scale": 1.0,
    },
    "deepseek_v3": {
        "q_lora_rank": 16,
        "kv_lora_rank": 16,
        "qk_nope_head_dim": 8,
        "qk_rope_head_dim": 16,
        "qk_head_dim": 24,
        "v_head_dim": 16,
    },
}
REFUSED = {
    "bloom": ({}, "BloomAttention fails|AttentionInterface"),
    "falcon": ({}, "keyword arguments"),
    "doge": ({}, "DogeAttention fails"),
    "deepseek_v32": (
        {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 16},
        "sparse attention has an indexer",
    ),
}

_BOTH_MIXERS = {"layer_types": ["linear_attention", "full_attention"]}
_DELTA = {
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_MAMBA2 = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 8, "mamba_chunk_size": 4}
_SMALL_EXPERTS = {**EXPERTS, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}
HYBRIDS = {
    "qwen3_5_text": _BOTH_MIXERS | _DELTA,
    "qwen3_next": _BOTH_MIXERS | _DELTA | _SMALL_EXPERTS,
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "granitemoehybrid": {**_BOTH_MIXERS, **_MAMBA2, "num_local_experts": 2, "shared_intermediate_size": 32},
    "nemotron_h": {
        "layers_block_type": ["linear_attention", "full_attention", "mlp"],
        "num_hidden_layers": 3,
        "ssm_state_size": 8,
        "mamba_num_heads": 8,
        "mamba_head_dim": 8,
        "n_groups": 1,
        "chunk_size": 4,
    },
    "falcon_h1": {**_MAMBA2, "mamba_d_ssm": 64},
    "jamba": {
        "num_experts": 2,
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "mamba_d_state": 4,
        "mamba_dt_rank": 4,
    },
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 4},
    "bamba": {**_MAMBA2, "attn_layer_indices": [1]},
    "olmo_hybrid": _BOTH_MIXERS | _DELTA,
    "qwen3_5_moe_text": _BOTH_MIXERS | _DELTA | _SMALL_EXPERTS,
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1, **_SMALL_EXPERTS},
    "recurrent_gemma": {
        "block_types": ["recurrent", "attention"],
        "lru_width": 32,
        "attention_window_size": 6,
    },
    "mamba": {"state_size": 4},
    "mamba2": {"num_heads": 8, "state_size": 8, "n_groups": 1, "chunk_size": 4},
}
"""Models with recurrent or convolutional layers, and gpt-oss with its sinks."""


def hybrid(family, **options):
    """The same model at every call, with the weights that its configuration starts from."""
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 8}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": VOCABULARY}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(family, **sizes | tokens | HYBRIDS[family] | options)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()


def tiny(family, attention=None, auto=transformers.AutoModelForCausalLM, **options):
    """The same model at every call."""
    config = shrink(transformers.AutoConfig.for_model(family))
    options = (SERVED[family] if family in SERVED else REFUSED.get(family, [{}])[0]) | options
    common = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    common |= {"num_hidden_layers": 2}
    if vars(config).get("layer_types"):
        config.layer_types = config.layer_types[:2]
    for name, value in (common | {"initializer_range": 0.1} | options).items():
        setattr(config, name, value)
    if family == "gemma2":  # An older transformers would choose SDPA, which leaves the soft cap out.
        attention = attention or "eager"
    torch.manual_seed(0)
    return auto.from_config(config, attn_implementation=attention, dtype=torch.float32).eval()


def documents(lengths):
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(3, VOCABULARY, (length,), generator=generator) for length in lengths]


def packed(*rows, device="cpu", **options):
    examples = [{"input_ids": torch.cat(row), "seq_lengths": list(map(len, row))} for row in rows]
    batch = fast.SFTCollator(0, **options)(examples)
    return {key: value.to(device) if torch.is_tensor(value) else value for key, value in batch.items()}


def gradients(model, logits):
    """The logits, and the gradients of a loss that depends on every one of them."""
    model.zero_grad()
    (logits.float().log_softmax(-1).square().mean()).backward()
    found = {
        name: weight.grad.clone() for name, weight in model.named_parameters() if weight.grad is not None
    }
    return {"logits": logits.detach(), **found}


def alone(model, *rows):
    device = next(model.parameters()).device
    each = [model(input_ids=ids[None].to(device), use_cache=False).logits[0] for row in rows for ids in row]
    return gradients(model, torch.cat(each))


def together(model, *rows, **options):
    logits = model(**packed(*rows, device=next(model.parameters()).device, **options)).logits
    if options.get("padding_free"):
        return gradients(model, logits[0])
    return gradients(model, torch.cat([logits[at, : sum(map(len, row))] for at, row in enumerate(rows)]))


def longrope():
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "original_max_position_embeddings": 32}
    rope = {"rope_type": "longrope", "rope_theta": 100.0, **factors}
    return tiny("llama", rope_parameters=rope, max_position_embeddings=128, initializer_range=0.02)


def llama4():
    options = {"attention_chunk_size": 8192, "floor_scale": 33, "attn_scale": 0.1}
    return tiny("llama4_text", initializer_range=0.02, **options)
