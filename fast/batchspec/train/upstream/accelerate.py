"""What batchspec uses of accelerate."""

from collections.abc import Iterable

from torch.utils.data import DataLoader
from transformers import Trainer

from batchspec.spec.shapes import Batch, Example
from batchspec.train.upstream.checks import ACCELERATE


def check_accelerate() -> None:
    ACCELERATE.check(
        "accelerate.data_loader:prepare_data_loader", "accelerate.data_loader:IterableDatasetShard"
    )


def divide_once(trainer: Trainer) -> None:
    """The trainer scales the loss for accumulation. transformers 5.5 also asks accelerate to, which does it again."""
    if not trainer.is_deepspeed_enabled:
        trainer.accelerator.gradient_accumulation_steps = 1


def allow_data_parallel(trainer: Trainer) -> None:
    """Undo the mark of an ``evaluate`` before ``train``, under which the ranks would never average their gradients."""
    is_sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
    if trainer.args.world_size > 1 and not is_sharded and trainer.model_wrapped is trainer.model:
        vars(trainer.model).pop("_is_accelerate_prepared", None)


def onto_device(trainer: Trainer, loader: DataLoader[Batch]) -> DataLoader[Batch]:
    """As for one process: ``accelerator.prepare`` would shard the batches again, or cut a stream's apart."""
    from accelerate.data_loader import prepare_data_loader

    return prepare_data_loader(
        loader,
        trainer.accelerator.device,
        num_processes=1,
        process_index=0,
        put_on_device=True,
        dispatch_batches=False,
        non_blocking=trainer.args.accelerator_config.non_blocking,
    )


def share_of_stream(
    stream: Iterable[Example], batch_size: int, drop_last: bool, rank: int, world_size: int
) -> Iterable[Example]:
    """One rank's examples of each step. Every rank reads the whole stream, so all end together."""
    from accelerate.data_loader import IterableDatasetShard

    share: Iterable[Example] = IterableDatasetShard(stream, batch_size, drop_last, world_size, rank)
    return share
