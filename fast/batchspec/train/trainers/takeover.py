"""What batchspec knows, and what it has to tell the user, while it takes over a trainer's data path.

Settings, columns and the trainer's collator are each gone through in full. What is not applied is refused, or
noted if the model trains the same without it. Nothing touches the trainer until all of them have passed.
"""

import warnings
from typing import Any, NamedTuple, TypeVar

from accelerate.utils import gather_object
from transformers import Trainer

from batchspec.fast.feed.feed import Feed, ranks_disagree
from batchspec.spec import BatchSpecWarning, OptionError
from batchspec.spec.options.checks import check_flag
from batchspec.train.upstream.accelerate import check_accelerate
from batchspec.train.upstream.checks import DATASETS
from batchspec.train.upstream.transformers import check_trainer
from batchspec.train.upstream.trl import check_trl

AnyTrainer = TypeVar("AnyTrainer", bound=Trainer)

PAIR_TRAINERS = ("DPOTrainer", "KTOTrainer", "RewardTrainer")


class Ranks(NamedTuple):
    """This process among those that get different rows.

    Attributes:
        rank: Its data-parallel rank.
        world_size: The number of those.
        replicas: How many adjacent processes share one model by tensor parallelism, and so get the same rows.
    """

    rank: int
    world_size: int
    replicas: int


def ranks_of(trainer: Trainer) -> Ranks:
    parallelism = getattr(trainer.accelerator, "parallelism_config", None)
    replicas = max(trainer.get_tp_size(), 1 if parallelism is None else parallelism.tp_size)
    return Ranks(
        trainer.args.process_index // replicas, max(1, trainer.args.world_size // replicas), replicas
    )


def sharding_of(trainer: Trainer) -> dict[str, int]:
    """A sampler's arguments for this process."""
    ranks = ranks_of(trainer)
    return {
        "rank": ranks.rank,
        "world_size": ranks.world_size,
        "micro_batches": trainer.args.gradient_accumulation_steps,
    }


def global_batch_size(trainer: Trainer) -> int:
    """The rows of an optimizer step, on all ranks together."""
    args = trainer.args
    return int(
        args.per_device_train_batch_size * args.gradient_accumulation_steps * ranks_of(trainer).world_size
    )


def refuse_unequal_ranks(trainer: Trainer, feed: Feed) -> None:
    """Every rank calls it. Each takes its share of the same steps, so all need the same data and position."""
    if trainer.args.world_size > 1:
        own = feed.state_dict()
        if any(state != own for state in gather_object([own])):
            raise ranks_disagree()


def is_a(trainer: object, *names: str) -> bool:
    """Whether the trainer is of one of some classes, without importing TRL for it."""
    return any(kind.__name__ in names for kind in type(trainer).__mro__)


def is_stock(code: object) -> bool:
    """Whether a class, a function or a method is transformers' or TRL's, and not the user's."""
    return str(getattr(code, "__module__", "")).partition(".")[0] in ("transformers", "trl")


class Takeover:
    """One call of `use_packing`, `use_decomposition` or `use_collator`.

    Attributes:
        trainer: The trainer, which stays as it was until the end.
        call: The name of the call.
        sampled: Whether one of batchspec's samplers decides the batches.
        mixed: Whether that sampler mixes sources.
        notices: What will be named in a warning, unless something is refused.
    """

    def __init__(self, trainer: Trainer, call: str, mixed: bool = False) -> None:
        if not isinstance(trainer, Trainer):
            raise OptionError(
                f"{type(trainer).__name__} is not a trainer. Pass a Trainer, an SFTTrainer or a DPOTrainer."
            )
        check_trainer(trainer)
        check_accelerate()
        DATASETS.check()
        check_trl(trainer)
        if hasattr(trainer, "batchspec_setup"):
            raise OptionError("this trainer uses batchspec already. Build a new one.")
        if hasattr(trainer.args, "num_generations"):
            raise OptionError(
                f"{type(trainer).__name__} generates its own batches, so {call} cannot apply to it."
            )
        self.trainer, self.call, self.sampled = trainer, call, call != "use_collator"
        self.mixed = mixed
        self.notices: list[str] = []

    def setting(self, name: str, default: Any = None) -> Any:
        """A setting that not every trainer, or every version, has."""
        return getattr(self.trainer.args, name, default)

    @property
    def seed(self) -> int:
        args = self.trainer.args
        return int(args.seed if args.data_seed is None else args.data_seed)

    def evaluates_packed(self, given: bool | None, default: bool) -> bool:
        """Whether a loss alone is evaluated in packed or padding-free batches."""
        if given is None:
            return default and self.setting("eval_packing") is not False
        if check_flag("eval_packing", given, None) and self.trainer.compute_metrics is not None:
            self.notice(
                "eval_packing=True does not apply beside compute_metrics, which sees one example in each row."
            )
        return given

    def notice(self, text: str) -> None:
        if text not in self.notices:
            self.notices.append(text)

    def warn(self) -> None:
        for text in self.notices:
            warnings.warn(text, BatchSpecWarning, stacklevel=4)
