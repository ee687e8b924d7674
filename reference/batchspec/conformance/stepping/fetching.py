"""One step's micro-batches, fetched as the trainer would, and read as documents."""

import math
from collections.abc import Iterator, Mapping, Sized
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader

from batchspec.conformance.auditing import kinds
from batchspec.conformance.auditing.auditor import audit
from batchspec.conformance.auditing.inspection import label_faults
from batchspec.conformance.auditing.report import Finding
from batchspec.conformance.meaning import reading
from batchspec.conformance.meaning.decoding import Decoded, decode
from batchspec.conformance.meaning.faults import Undecodable
from batchspec.conformance.meaning.forms import Naming
from batchspec.conformance.stepping.causes import NotJudged
from batchspec.conformance.stepping.documents import takes
from batchspec.conformance.stepping.restoring import keep
from batchspec.spec import InputError, OptionError


@dataclass
class FetchedStep:
    """A step's micro-batches.

    Attributes:
        items: The trainer's ``num_items_in_batch``.
        examples: What its collator was given for them, where that can be seen.
    """

    batches: list[Any]
    items: Any
    examples: list[Any]


def fetch_step(trainer: Any, step: int, stack: ExitStack) -> FetchedStep:
    if isinstance(trainer.train_dataset, Iterator):
        raise NotJudged("the training set is an iterator, and a look at it would use up its first examples")
    loader, each = trainer.get_train_dataloader(), trainer.args.gradient_accumulation_steps
    plain, examples = (
        vars(loader).get("base_dataloader", loader) if hasattr(loader, "__dict__") else loader,
        list[Any](),
    )
    if isinstance(plain, DataLoader):
        for owner in (loader, plain, plain.sampler, plain.batch_sampler):
            keep(owner, stack, 1)
        collate = plain.collate_fn

        def note_and_collate(some: Any) -> Any:
            examples.extend(
                dict(own) if isinstance(own, Mapping) else own for own in some if isinstance(some, list)
            )
            return collate(some)

        # In this process, what the collator and the data set change in themselves can be put back.
        vars(plain).update(collate_fn=note_and_collate, num_workers=0, persistent_workers=False, timeout=0)
    batches, first = iter(loader), _first_batch(loader, step, each)
    for _ in islice(batches, first):
        del examples[: -4 * each * trainer.args.per_device_train_batch_size]
    samples, items = trainer.get_batch_samples(batches, each, trainer.args.device)
    if not samples:
        raise NotJudged(f"the loader has no batch for step {step}")
    return FetchedStep(samples, items, examples)


def _first_batch(loader: Any, step: int, each: int) -> int:
    if step >= 0:
        return step * each
    with suppress(TypeError):
        if isinstance(loader, Sized) and (steps := math.ceil(len(loader) / each)) >= -step:
            return (steps + step) * each
    raise OptionError(
        f"step={step} counts from the end of an epoch that is shorter, or has no length. Count from 0."
    )


def read_step(fetched: FetchedStep, model: Any) -> tuple[list[Decoded], list[str]]:
    """The batches as documents, and the further keys that the model takes for each token."""
    try:
        decoded = [_read(Naming().of_batch(batch)) for batch in fetched.batches]
    except Undecodable as error:
        raise NotJudged(f"a batch cannot be decoded: {error}") from None
    sheet = decoded[0].sheet
    keys = [
        key for key, value in sheet.batch.items() if hasattr(value, "shape") and key not in reading.UNDERSTOOD
    ]
    keys = [key for key in keys if takes(model, key)]
    if others := [key for key in keys if tuple(sheet.batch[key].shape) != (sheet.rows, sheet.width)]:
        raise NotJudged(
            f"the batches have {', '.join(others)}, which cannot be divided among their documents"
        )
    return decoded, keys


def _read(batch: dict[str, Any]) -> Decoded:
    """Labels that are shifted already are read as such. It is for the gradient to show whether the loss does so too."""
    batch = {key: value.clone() if hasattr(value, "clone") else value for key, value in batch.items()}
    decoded = decode(batch)
    wrong = label_faults(decoded)
    if wrong and wrong[0].kind is kinds.SHIFTED and not decoded.sheet.present(reading.SHIFTED_LABELS):
        decoded = decode({key if key != "labels" else "shift_labels": value for key, value in batch.items()})
    decoded.faults += label_faults(decoded)
    return decoded


def lost_boundaries(fetched: FetchedStep, decoded: list[Decoded], dataset: Any) -> Finding | None:
    """Documents that were joined before the batch was made show only against the examples."""
    if "seq_lengths" in (getattr(dataset, "column_names", None) or ()) and not any(
        own.signals for own in decoded
    ):
        kind, case = kinds.JOINED, "The training set has seq_lengths, and the batches have no boundaries."
        return Finding(kind.name, kind.rule, kind.message, "In every batch", case, kind.harm)
    if fetched.examples:
        with suppress(InputError):  # The collator may be the one that tokenizes.
            for finding in audit([own.sheet.batch for own in decoded], fetched.examples).findings:
                if finding.message == kinds.JOINED.message and len(finding.examples) > 1:
                    case = f"{finding.case.partition(':')[0]} holds several of the collator's examples as one document."
                    return Finding(
                        finding.kind, finding.rule, finding.message, finding.extent, case, kinds.JOINED.harm
                    )
    return None
