"""Glue for transformers and TRL. It needs the ``train`` extra."""

from batchspec.spec.errors import require

require("torch", "train")
require("transformers", "train")
require("accelerate", "train")

from batchspec.train.versions import check_versions  # noqa: E402

check_versions("transformers")  # The modules below cannot be imported with an older one.

from batchspec.train.model.attention import use_attention  # noqa: E402
from batchspec.train.model.isolation import Isolation, check_model  # noqa: E402
from batchspec.train.sharing.trainers import use_sharing  # noqa: E402
from batchspec.train.trainers.calls import use_collator, use_decomposition, use_packing  # noqa: E402

__all__ = [
    "Isolation",
    "check_model",
    "use_attention",
    "use_collator",
    "use_decomposition",
    "use_packing",
    "use_sharing",
]
