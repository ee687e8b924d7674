"""Loading causal language models for the commands."""

from pathlib import Path

import torch
import transformers

from batchspec.fast.core.tensors import check_device
from batchspec.spec import OptionError
from batchspec.spec.options.checks import check_choice

DTYPES = ("float32", "bfloat16", "float16")
_TINY = {
    **dict.fromkeys(("hidden_size", "n_embd", "d_model", "word_embed_proj_dim"), 64),
    **dict.fromkeys(("intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size"), 128),
    **dict.fromkeys(("ffn_dim", "ffn_hidden_size", "n_inner"), 128),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads", "num_kv_heads"), 4),
    **dict.fromkeys(("head_dim", "rotary_dim"), 16),
}


def shrink(config: transformers.PreTrainedConfig) -> transformers.PreTrainedConfig:
    """Make a configuration tiny, in place. It keeps one layer of each kind, and how they attend."""
    for name in config.sub_configs:
        if (inner := getattr(config, name, None)) is not None:
            shrink(inner)
    stored = vars(config)
    for name, size in _TINY.items():
        stored_name = config.attribute_map.get(name, name)
        if isinstance(stored.get(stored_name), int):
            setattr(config, stored_name, 1 if stored[stored_name] == 1 else size)
    layers = 2
    if kinds := stored.get("layer_types"):
        layers = min(len(kinds), max(2, 1 + max(map(kinds.index, kinds))))
        config.layer_types = kinds[:layers]
    if config.attribute_map.get("num_hidden_layers", "num_hidden_layers") in stored:
        config.num_hidden_layers = layers
    return config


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
