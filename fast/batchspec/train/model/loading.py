"""Loading causal language models for the commands."""

from pathlib import Path

import torch
import transformers

from batchspec.fast.core.tensors import check_device
from batchspec.spec import OptionError
from batchspec.spec.options.checks import check_choice

DTYPES = ("float32", "bfloat16", "float16")
# What configurations call each size, by the value that a tiny one gets. A 0 or a 1 has a meaning, and stays.
_TINY = {
    2: "num_experts_per_tok num_experts_per_token moe_k moe_topk n_group topk_group n_groups num_expert_group",
    4: "num_attention_heads num_key_value_heads num_kv_heads num_heads n_head n_heads attention_heads "
    "decoder_attention_heads swa_num_attention_heads swa_num_key_value_heads linear_num_heads linear_num_key_heads "
    "linear_num_value_heads index_n_heads indexer_n_heads num_experts num_local_experts "
    "n_routed_experts moe_num_experts zero_expert_num",
    8: "n_mamba_heads mamba_n_heads mamba_num_heads qk_nope_head_dim",
    16: "head_dim swa_head_dim global_head_dim rotary_dim d_head dim_head attention_head_size qk_rope_head_dim "
    "v_head_dim linear_head_dim linear_key_head_dim linear_value_head_dim mamba_d_head mamba_head_dim "
    "ssm_state_size state_size mamba_dt_rank time_step_rank chunk_size mamba_chunk_size q_lora_rank kv_lora_rank "
    "mamba_headdim mamba_d_state index_head_dim hidden_size_per_layer_input",
    64: "hidden_size n_embd d_model emb_dim embedding_dim embedding_size word_embed_proj_dim lru_width",
    128: "ffn_dim ffn_hidden_size expert_ffn_hidden_size decoder_ffn_dim n_inner d_inner dff dim_ff mamba_d_ssm "
    "attention_hidden_size",
}
_LAYER_COUNTS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "decoder_layers")


def shrink(config: transformers.PreTrainedConfig) -> transformers.PreTrainedConfig:
    """Make a configuration tiny, in place. It keeps one layer of each kind, and how they attend."""
    for name in config.sub_configs:
        if (inner := getattr(config, name, None)) is not None:
            shrink(inner)
    stored = vars(config)
    sizes = {name: size for size, names in _TINY.items() for name in names.split()}
    sizes |= {name: 128 for name in stored if "intermediate_size" in name}
    for name, size in sizes.items():
        stored_name = config.attribute_map.get(name, name)
        if isinstance(stored.get(stored_name), int) and stored[stored_name] > 1:
            setattr(config, stored_name, size)
    if "qk_head_dim" in stored:
        config.qk_head_dim = config.qk_nope_head_dim + config.qk_rope_head_dim
    if config.model_type == "mamba2":  # Its heads must fill twice the hidden size.
        config.num_heads = 8
    _keep_first_layers(config)
    return config


def _keep_first_layers(config: transformers.PreTrainedConfig) -> None:
    stored = vars(config)
    counts = [name for name in _LAYER_COUNTS if isinstance(stored.get(name), int)]
    if not counts:
        return
    before, layers = stored[counts[0]], 2
    kinds = list(getattr(config, "layer_types", None) or [])
    if kinds:
        layers = min(len(kinds), max(2, 1 + max(map(kinds.index, kinds))))
    for name, value in list(stored.items()):
        if isinstance(value, list) and len(value) == before and ("layer" in name or len(value) > 8):
            setattr(config, name, value[:layers])
    if stored.get("num_kv_shared_layers"):  # The layers that they would read from are gone.
        config.num_kv_shared_layers = 0
    for name in counts:
        setattr(config, name, layers)


def load_model(
    name: str,
    *,
    tiny: bool = False,
    attn_implementation: str | None = None,
    dtype: str = "float32",
    device: str | None = None,
) -> transformers.PreTrainedModel:
    """A model by name or folder. With `tiny`, only its configuration is read, and `name` may be a model type."""
    options = {
        "attn_implementation": attn_implementation,
        "dtype": getattr(torch, check_choice("dtype", dtype, DTYPES, None)),
    }
    where = check_device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    auto = transformers.AutoModelForCausalLM
    try:
        if not tiny:
            return auto.from_pretrained(name, **options).to(where)
        by_type = name in transformers.CONFIG_MAPPING and not Path(name).exists()
        config = (
            transformers.AutoConfig.for_model(name)
            if by_type
            else transformers.AutoConfig.from_pretrained(name)
        )
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return auto.from_config(shrink(config), **options).to(where)
    except (OSError, ValueError, ImportError, RuntimeError, KeyError) as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise OptionError(
            f"the model {name!r} cannot be loaded: {reason}. "
            "Give a causal language model's name on huggingface.co, or its folder."
        ) from None
