"""What a call has decided, for the trainer's replaced methods to carry out."""

from dataclasses import dataclass, field
from typing import Any

from transformers import Trainer

from batchspec.fast import Feed
from batchspec.fast.collation.collator import Collator
from batchspec.fast.vision.collators import VisionCollator
from batchspec.spec import Ledger
from batchspec.spec.options.packing import PackingOptions
from batchspec.spec.shapes import JsonObject
from batchspec.train.trainers.columns import TrainerData
from batchspec.train.trainers.guard import ModelGuard
from batchspec.train.trainers.overlong import LengthLimit
from batchspec.train.upstream.transformers import OpenTrainer


@dataclass(frozen=True)
class Evaluation:
    """How a trainer evaluates.

    Attributes:
        collator: It cuts examples as training does, and has a ledger of its own. It is padding-free if a loss alone
            is evaluated so.
        packing: How the samplers' data is cut into pieces. None under `use_collator`.
        packed: Whether those pieces are packed, or each has a row.
        limit: What accounts for long examples. None where they are divided or only cut by the collator.
        share: Which trees are packed, as in `use_packing`.
        of_pairs: Whether the trainer keeps its own loaders and its own loop.
    """

    collator: Collator | VisionCollator
    packing: PackingOptions | None = None
    packed: bool = False
    limit: LengthLimit | None = None
    share: bool | None = False
    of_pairs: bool = False


@dataclass(kw_only=True)
class Setup:
    """What a call has decided.

    Attributes:
        feed: The training batches, at their start. None leaves the trainer's own sampling.
        collator: The collator of training.
        evaluation: How to evaluate.
        guard: Checks the model before its first packed batch.
        settings: What a checkpoint must share with this run, by the names that a refusal gives them.
        examples: The training set, or the store that was made of it. A checkpoint must share it too.
        screened: The counts of the examples that were judged before the feed or the collator got them.
        mixed: Whether the feed mixes sources, whose tokens and passes are then logged.
    """

    feed: Feed | None
    collator: Collator | VisionCollator
    evaluation: Evaluation
    guard: ModelGuard
    settings: JsonObject
    examples: TrainerData
    screened: Ledger = field(default_factory=Ledger)
    mixed: bool = False


class TakenOver(OpenTrainer):
    """The base of the overrides.

    Attributes:
        batchspec_setup: What the call has decided.
        batchspec_feed: The feed at the position of the last optimizer step. None where the trainer samples.
    """

    batchspec_setup: Setup
    batchspec_feed: Feed | None


def loading_options(trainer: Trainer) -> dict[str, Any]:
    args = trainer.args
    return {
        "num_workers": args.dataloader_num_workers,
        "pin_memory": args.dataloader_pin_memory and not args.use_cpu,
        "persistent_workers": args.dataloader_persistent_workers,
        "prefetch_factor": args.dataloader_prefetch_factor,
        "multiprocessing_context": getattr(args, "dataloader_multiprocessing_context", None),
    }
