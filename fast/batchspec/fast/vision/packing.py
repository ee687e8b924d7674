"""What a vision model needs in a packed batch, beyond the tokens' boundaries."""

from typing import TYPE_CHECKING

import numpy as np

from batchspec.fast.collation.attention import additive, hidden_from
from batchspec.fast.core.rows import Rows
from batchspec.spec import OptionError
from batchspec.spec.shapes import Batch

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

# Each model's language models. The tests run the check on every one, with the attention that it is loaded with.
# Leave further models to the check: Qwen2.5-VL, for one, counts positions differently in some releases.
_RIGHT_AS_LOADED = {
    "llava": ("llama", "mistral", "qwen2"),
    "idefics3": ("llama", "mistral", "qwen2"),
    "gemma3": ("gemma3_text",),
    "qwen2_vl": ("qwen2_vl_text",),
}


def adapt(batch: Batch, rows: Rows, config: "PreTrainedConfig") -> None:
    """Give a packed batch what the processor's keys and the model's configuration call for. The check judges it."""
    if "pixel_attention_mask" in batch and batch["pixel_values"].ndim == 5:
        _join_tiles(batch, rows)
    if "token_type_ids" in batch and "sliding_attention" in (
        getattr(config.get_text_config(), "layer_types", None) or ()
    ):
        _add_masks(batch, config)
    if "mm_token_type_ids" in batch and hasattr(getattr(config, "vision_config", None), "spatial_merge_size"):
        _add_axes(batch, config)


def _join_tiles(batch: Batch, rows: Rows) -> None:
    """As in SmolVLM, the tiles of a row's examples are joined. A tile of zeros is padding."""
    real = batch["pixel_values"].any(axis=(2, 3, 4))
    count = len(batch["input_ids"])
    owners = np.repeat(
        np.arange(len(rows)) if count > 1 else np.zeros(len(rows), int), np.diff(rows.offsets)
    )[real.nonzero()[0]]
    places = np.arange(len(owners)) - np.searchsorted(owners, owners)
    for key in ("pixel_values", "pixel_attention_mask"):
        tiles = batch[key][real]
        batch[key] = np.zeros((count, places.max() + 1, *tiles.shape[1:]), tiles.dtype)
        batch[key][owners, places] = tiles


def _add_masks(batch: Batch, config: "PreTrainedConfig") -> None:
    """As in Gemma3, an image's tokens all see each other, and the model's own masks lose the boundaries."""
    images, places = batch["token_type_ids"] == 1, np.arange(batch["seq_idx"].shape[1])
    begins = images & (~np.roll(images, 1, axis=1) | (batch["position_ids"] == 0))
    numbers = np.cumsum(begins, axis=1) * images
    hidden = hidden_from(batch, places) & ~((numbers[:, :, None] == numbers[:, None, :]) & images[:, :, None])
    distant = places <= places[:, None] - config.get_text_config().sliding_window
    batch["attention_mask"] = {
        "full_attention": additive(hidden),
        "sliding_attention": additive(hidden | distant),
    }


def _add_axes(batch: Batch, config: "PreTrainedConfig") -> None:
    """As in Qwen's models: the text's positions, then those in time, height and width. All restart in each segment."""
    merge, text = config.vision_config.spatial_merge_size, batch["position_ids"].ravel()
    axes, images = np.tile(text, (3, 1)), np.flatnonzero(batch["mm_token_type_ids"].ravel() == 1)
    done, bounds = 0, batch["cu_seq_lens_q"]
    for frames, height, width in batch.get("image_grid_thw", ()):
        grid = np.indices((frames, height // merge, width // merge)).reshape(3, -1)
        start, size = images[done], grid.shape[1]
        axes[:, start : start + size] = axes[0, start] + grid
        axes[:, start + size : bounds[np.searchsorted(bounds, start, side="right")]] += grid.max() + 1 - size
        done += size
    batch["position_ids"] = np.concatenate([text[None], axes]).reshape(4, *batch["input_ids"].shape)


def require_config(config: "PreTrainedConfig | None") -> "PreTrainedConfig":
    if not hasattr(config, "model_type"):
        raise OptionError(
            "packing images depends on the model. Use the collator that train.pack_images(model, collator) returns, "
            "or pass config=model.config.",
            "VIS-6",
        )
    return config


def refuse_unless_right_as_loaded(config: "PreTrainedConfig") -> None:
    """VIS-6. A configuration cannot be run, so it is enough only for the models on which the check is known to pass."""
    model, text = require_config(config).model_type, config.get_text_config().model_type
    if text not in _RIGHT_AS_LOADED.get(model, ()):
        raise OptionError(
            f"the configuration alone does not show that {model} with {text} keeps packed examples apart. Leave config "
            "out, and call train.use_packing or train.pack_images, which check the model itself.",
            "VIS-6",
        )
