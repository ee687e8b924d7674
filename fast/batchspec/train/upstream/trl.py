"""The private names of TRL that batchspec uses."""

import sys
from typing import Any

from transformers import Trainer

from batchspec.train.upstream.checks import TRL


def check_trl(trainer: Trainer) -> None:
    """Refuse a release that is too old, if the trainer is one of TRL's."""
    if any(kind.__module__.partition(".")[0] == "trl" for kind in type(trainer).__mro__):
        TRL.check()


def has_fused_head() -> bool:
    """Whether TRL's SFT trainer gets log-probabilities from its model, and no logits."""
    return hasattr(sys.modules.get("trl.trainer.utils"), "add_fused_lm_head")


class OpenPreparation:
    """Goes before TRL's ``SFTTrainer``, and gives its preparation of a data set a method of batchspec's own."""

    @staticmethod
    def check_preparation() -> None:
        TRL.check("trl:SFTTrainer._prepare_dataset")

    def prepare_dataset(self, dataset: Any, processor: Any, args: Any, formatting: Any, name: str) -> Any:
        """The data set as tokens and labels. It is never packed."""
        return super()._prepare_dataset(dataset, processor, args, False, formatting, name)  # type: ignore[misc]

    def _prepare_dataset(
        self,
        dataset: Any,
        processing_class: Any,
        args: Any,
        packing: bool,
        formatting_func: Any,
        dataset_name: str,
    ) -> Any:
        return self.prepare_dataset(dataset, processing_class, args, formatting_func, dataset_name)
