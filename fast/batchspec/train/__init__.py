"""Glue for transformers and TRL. It needs the ``train`` extra."""

from typing import TYPE_CHECKING

from batchspec.spec.errors import require

require("torch", "train")
require("transformers", "train")
require("accelerate", "train")

from batchspec.train.upstream.checks import TRANSFORMERS  # noqa: E402

TRANSFORMERS.check()  # The modules below cannot be imported with an older one.

from batchspec.train.model.attention import check_model, use_attention  # noqa: E402
from batchspec.train.model.check.isolation import Isolation  # noqa: E402
from batchspec.train.model.pictures.packing import pack_images  # noqa: E402
from batchspec.train.model.scoring import target_log_probs  # noqa: E402
from batchspec.train.sharing.trainers import use_sharing  # noqa: E402
from batchspec.train.trainers.use_collator import use_collator  # noqa: E402
from batchspec.train.trainers.use_decomposition import use_decomposition  # noqa: E402
from batchspec.train.trainers.use_packing import use_packing  # noqa: E402

if TYPE_CHECKING:
    from batchspec.train.trainers.sft_trainer import SFTTrainer as SFTTrainer

__all__ = [
    "Isolation",
    "check_model",
    "pack_images",
    "target_log_probs",
    "use_attention",
    "use_collator",
    "use_decomposition",
    "use_packing",
    "use_sharing",
]


def __getattr__(name: str) -> type:
    """`SFTTrainer` alone needs TRL, so it is imported when it is asked for, and is not in ``__all__``."""
    if name != "SFTTrainer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require("trl", "trl")
    from batchspec.train.trainers.sft_trainer import SFTTrainer

    return SFTTrainer
